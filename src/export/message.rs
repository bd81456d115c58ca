//! The JSON record of a message. Times are Unix milliseconds.

use std::borrow::Cow;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::name::NameRecord;
use super::value::{Base64, BodyRecord, ValueRecord};
use super::{Result, reject_line};
use crate::broker::admin::{ExportItem, ExportedMessage};
use crate::broker::dispatch::MAX_DELIVERIES;
use crate::broker::engine::Engine;
use crate::error::Error;
use crate::message::{
    AmqpSections, DEFAULT_PRIORITY, DeadLetter, DeadLetterCause, DeliveryMode, MAX_PRIORITY,
    MAX_REASON_BYTES, Message, SendHeaders,
};
use crate::names::{IdGenerator, MessageId, QueueName, TransactionId};
use crate::settings::Limits;
use crate::util::escape::truncate_str;

/// The range of a timestamp header, and of a duration relative to the timestamp.
const VALID_MILLIS: std::ops::Range<u64> = 1..1 << 48;

/// Defines `MessageRecord`, whose fields are all optional and omitted when `None`.
macro_rules! define_message_record {
    ($($(#[$attribute:meta])* $name:ident: $kind:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a message")]
        pub(super) struct MessageRecord<'a> {
            $($(#[$attribute])* #[serde(skip_serializing_if = "Option::is_none")] $name: Option<$kind>,)*
        }
    };
}

define_message_record! {
    #[serde(rename = "in")]
    queue: NameRecord<'a>,
    id: String,
    destination: NameRecord<'a>,
    timestamp: u64,
    priority: u8,
    expiration: u64,
    delivery_time: u64,
    deliveries: u32,
    retry_at: u64,
    correlation_id: Cow<'a, str>,
    #[serde(rename = "type")]
    message_type: Cow<'a, str>,
    content_type: Cow<'a, str>,
    reply_to: NameRecord<'a>,
    unit_of_order: Cow<'a, str>,
    group: Cow<'a, str>,
    duplicate_key: Cow<'a, str>,
    transaction: String,
    dead_letter: DeadLetterRecord<'a>,
    properties: IndexMap<Cow<'a, str>, ValueRecord<'a>>,
    body: BodyRecord<'a>,
    amqp: AmqpRecord<'a>,
}

impl<'a> MessageRecord<'a> {
    fn from_message(message: &'a Message, deliveries: u32) -> Self {
        let to_option = |millis: u64| (millis != 0).then_some(millis);
        let properties: IndexMap<_, _> =
            message.stored_properties().map(|(name, value)| (name.into(), value.into())).collect();
        Self {
            queue: None,
            id: message.id().map(|id| id.to_string()),
            destination: message.destination().map(NameRecord::from),
            timestamp: to_option(message.timestamp_millis()),
            priority: Some(message.priority()),
            expiration: to_option(message.expiration_millis()),
            delivery_time: to_option(message.timestamp_millis())
                .zip(to_option(message.delay_millis()))
                .map(|(timestamp, delay)| timestamp + delay),
            deliveries: Some(deliveries),
            retry_at: None,
            correlation_id: message.correlation_id().map(Cow::from),
            message_type: message.message_type().map(Cow::from),
            content_type: message.content_type().map(Cow::from),
            reply_to: message.reply_to().map(NameRecord::from),
            unit_of_order: message.unit_of_order().map(Cow::from),
            group: message.group().map(Cow::from),
            duplicate_key: message.duplicate_key().map(Cow::from),
            transaction: message.producer_transaction().map(|id| id.to_string()),
            dead_letter: message.dead_letter_info().map(DeadLetterRecord::from),
            properties: (!properties.is_empty()).then_some(properties),
            body: BodyRecord::from_body(message.body()),
            amqp: None,
        }
    }

    pub(super) fn from_queued_message(queue: &'a QueueName, exported: &'a ExportedMessage) -> Self {
        Self {
            queue: Some(queue.into()),
            retry_at: exported.retry_at,
            amqp: AmqpRecord::from_message(&exported.message),
            ..Self::from_message(&exported.message, exported.delivery_count)
        }
    }

    pub(super) fn into_item(mut self, engine: &Engine) -> Result<ExportItem> {
        let Some(queue) = self.queue.take() else {
            return reject_line("missing field `in`, which names the message's queue");
        };
        let queue = queue.into_persistent_queue(&engine.settings.limits)?;
        let delivery_count = self.deliveries.unwrap_or(0);
        let retry_at = self.retry_at;
        if delivery_count > MAX_DELIVERIES {
            return reject_line(format!(
                "`deliveries` must be at most {MAX_DELIVERIES}, got {delivery_count}"
            ));
        }
        let mut message = self.take_message_content(&engine.settings.limits)?;
        let amqp = self.amqp.take();
        self.apply_send_headers(&mut message, &queue, engine)?;
        if let Some(amqp) = amqp {
            amqp.attach_to(&mut message)?;
        }
        Ok(ExportItem::Message(queue, ExportedMessage { message, delivery_count, retry_at }))
    }

    fn take_message_content(&mut self, limits: &Limits) -> Result<Message> {
        type Setter<'a> = fn(Message, Cow<'a, str>) -> Message;
        let mut message = self.body.take().map_or_else(Message::empty, BodyRecord::into_message);
        for (name, value) in self.properties.take().into_iter().flatten() {
            message.set_property(name, value);
        }
        let headers: [(_, Setter<'a>); 6] = [
            (self.correlation_id.take(), Message::with_correlation_id),
            (self.message_type.take(), Message::with_message_type),
            (self.content_type.take(), Message::with_content_type),
            (self.unit_of_order.take(), Message::with_unit_of_order),
            (self.group.take(), Message::with_group),
            (self.duplicate_key.take(), Message::with_duplicate_key),
        ];
        for (text, set_header) in headers {
            if let Some(text) = text {
                message = set_header(message, text);
            }
        }
        if let Some(reply_to) = self.reply_to.take() {
            message = message.with_reply_to(reply_to.into_destination(limits)?);
        }
        message.get_send_options()?;
        limits.check_message(&message)?;
        Ok(message)
    }

    /// Sets the headers that a send assigns. Absent fields get the same defaults as in a send.
    fn apply_send_headers(
        self,
        message: &mut Message,
        queue: &QueueName,
        engine: &Engine,
    ) -> Result<()> {
        let limits = &engine.settings.limits;
        let destination = match (self.destination, queue) {
            (Some(destination), _) => destination.into_destination(limits)?,
            (None, QueueName::Queue(queue)) => queue.clone(),
            (None, _) => return reject_line("a message in a subscription needs a `destination`"),
        };
        let priority = self.priority.unwrap_or(DEFAULT_PRIORITY);
        if priority > MAX_PRIORITY {
            return Err(Error::InvalidPriority(priority).into());
        }
        let timestamp = self.timestamp.unwrap_or_else(|| engine.clock.get_unix_millis());
        if !VALID_MILLIS.contains(&timestamp) {
            return reject_line(format!(
                "`timestamp` must be a Unix time in milliseconds, got {timestamp}"
            ));
        }
        let get_offset_millis = |field, time: Option<u64>| match time {
            None => Ok(0),
            Some(time) if VALID_MILLIS.contains(&time.saturating_sub(timestamp)) => {
                Ok(time - timestamp)
            }
            Some(time) => reject_line(format!(
                "`{field}` must be a Unix time in milliseconds after the timestamp {timestamp}, got {time}"
            )),
        };
        let id = match self.id.as_deref() {
            Some(id) => limits.check_name(id).map(|()| MessageId::from(id))?,
            None => IdGenerator::new().generate_message_id(),
        };
        message.set_send_headers(SendHeaders {
            id: Some(id),
            destination: &destination,
            priority,
            mode: if engine.has_store {
                DeliveryMode::Persistent
            } else {
                DeliveryMode::NonPersistent
            },
            timestamp,
            time_to_live: get_offset_millis("expiration", self.expiration)?,
            delay: Duration::from_millis(get_offset_millis("delivery_time", self.delivery_time)?),
            default_unit: None,
        });
        if let Some(text) = &self.transaction {
            let Some(transaction) = TransactionId::parse(text) else {
                return reject_line("`transaction` must be `TX:` followed by a hexadecimal number");
            };
            message.set_producer_transaction(transaction);
        }
        if let Some(dead_letter) = self.dead_letter {
            if self.expiration.or(self.delivery_time).is_some() {
                return reject_line("a dead letter has no `expiration` or `delivery_time`");
            }
            message.set_dead_letter(Some(dead_letter.into_dead_letter(engine)?));
        }
        Ok(())
    }
}

/// Serializes the message in the export format, including its body. `deliveries` is the number of
/// deliveries before the current one.
impl Serialize for Message {
    fn serialize<S: serde::Serializer>(
        &self,
        serializer: S,
    ) -> std::result::Result<S::Ok, S::Error> {
        MessageRecord::from_message(self, self.delivery_count().saturating_sub(1))
            .serialize(serializer)
    }
}

/// The original encoding of a message that an AMQP client sent.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the AMQP sections of a message")]
struct AmqpRecord<'a> {
    sections: Base64<'a>,
    resent: bool,
    /// Detects an edit of the record, which AMQP consumers would otherwise not see.
    checksum: u32,
}

impl<'a> AmqpRecord<'a> {
    fn from_message(message: &'a Message) -> Option<Self> {
        let sections = message.amqp_sections()?;
        // The keys that are not part of the bare message may be edited.
        let mut record = MessageRecord {
            destination: None,
            priority: None,
            delivery_time: None,
            transaction: None,
            dead_letter: None,
            ..MessageRecord::from_message(message, 0)
        };
        if let Some(properties) = &mut record.properties {
            properties.sort_keys();
        }
        let mut bytes = serde_json::to_vec(&record).expect("a record has only string keys");
        bytes.extend_from_slice(&sections.bytes);
        Some(Self {
            sections: Base64(Cow::Borrowed(&sections.bytes)),
            resent: sections.is_resent,
            checksum: crc32fast::hash(&bytes),
        })
    }

    fn attach_to(self, message: &mut Message) -> Result<()> {
        message.set_amqp_sections(AmqpSections::new(&self.sections.0, self.resent));
        if AmqpRecord::from_message(message).is_none_or(|actual| actual.checksum != self.checksum) {
            return reject_line(
                "`amqp` does not match the message; remove that key after editing a message",
            );
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a dead letter's cause, origin and deliveries")]
struct DeadLetterRecord<'a> {
    cause: CauseRecord<'a>,
    origin: NameRecord<'a>,
    deliveries: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum CauseRecord<'a> {
    TooManyDeliveries,
    Expired,
    Rejected(Cow<'a, str>),
}

impl<'a> From<&'a DeadLetter> for DeadLetterRecord<'a> {
    fn from(dead_letter: &'a DeadLetter) -> Self {
        let cause = match &dead_letter.cause {
            DeadLetterCause::TooManyDeliveries => CauseRecord::TooManyDeliveries,
            DeadLetterCause::Expired => CauseRecord::Expired,
            DeadLetterCause::Rejected(reason) => CauseRecord::Rejected(reason.into()),
        };
        Self { cause, origin: (&dead_letter.origin).into(), deliveries: dead_letter.deliveries }
    }
}

impl DeadLetterRecord<'_> {
    fn into_dead_letter(self, engine: &Engine) -> Result<DeadLetter> {
        let cause = match self.cause {
            CauseRecord::TooManyDeliveries => DeadLetterCause::TooManyDeliveries,
            CauseRecord::Expired => DeadLetterCause::Expired,
            CauseRecord::Rejected(reason) => {
                DeadLetterCause::Rejected(truncate_str(&reason, MAX_REASON_BYTES).to_owned())
            }
        };
        let origin = match self.origin.into_queue(&engine.settings.limits)? {
            // Every in-memory broker numbers subscribers from 1, so a redrive to the original id
            // would reach an unrelated subscriber.
            QueueName::Subscriber(_) if !engine.has_store => QueueName::Subscriber(0),
            origin => origin,
        };
        Ok(DeadLetter {
            cause,
            origin,
            deliveries: self.deliveries,
            provenance: Default::default(),
        })
    }
}
