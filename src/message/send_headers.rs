//! The headers that a send sets on a message, and the options that determine them.

use std::time::Duration;

use super::content::{Content, ContentFlags, PackedMillis, set_destination};
use super::fields::Header;
use super::{AmqpSections, DeadLetter, DeliveryInfo, DeliveryMode, Message, Value};
use crate::error::Error;
use crate::names::id::MessageIdRepr;
use crate::names::{Destination, MessageId, TransactionId};
use crate::runtime::clock::NANOS_PER_MILLI;
use crate::runtime::convert_to_nanos;

/// The options that are set explicitly on a message or a producer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SendOptions {
    pub priority: Option<u8>,
    pub mode: Option<DeliveryMode>,
    /// In milliseconds.
    pub time_to_live: Option<u64>,
    pub delay: Option<Duration>,
}

impl SendOptions {
    #[inline]
    pub(crate) fn with_defaults(self, defaults: &Self) -> Self {
        Self {
            priority: self.priority.or(defaults.priority),
            mode: self.mode.or(defaults.mode),
            time_to_live: self.time_to_live.or(defaults.time_to_live),
            delay: self.delay.or(defaults.delay),
        }
    }
}

/// Rounds up, because zero means "not set" and a short duration must not become zero.
pub(crate) fn round_up_to_millis(duration: Duration) -> u64 {
    let subsec_millis = u64::from(duration.subsec_nanos()).div_ceil(NANOS_PER_MILLI);
    PackedMillis::new(duration.as_secs().saturating_mul(1000).saturating_add(subsec_millis)).get()
}

/// The headers that a send sets. Integer times are in milliseconds, and zero means "not set".
pub(crate) struct SendHeaders<'a> {
    pub id: Option<MessageId>,
    pub destination: &'a Destination,
    pub priority: u8,
    pub mode: DeliveryMode,
    pub timestamp: u64,
    pub time_to_live: u64,
    pub delay: Duration,
    /// The Unit-of-Order for a message that has none.
    pub default_unit: Option<&'a str>,
}

impl Message {
    /// Returns the content if the send headers are set.
    #[inline]
    pub(super) fn sent_content(&self) -> Option<&Content> {
        let content = self.content.get();
        content.flags.contains(ContentFlags::SENT).then_some(content)
    }

    /// Returns the content for modification. A sent message becomes a new, unsent message.
    #[inline]
    pub(super) fn unsent_content_mut(&mut self) -> &mut Content {
        let content = self.content.make_mut();
        if content.flags.contains(ContentFlags::SENT) {
            self.delivery_info = DeliveryInfo::default();
            content.clear_send_headers();
        }
        content
    }

    /// Returns the options that are set explicitly for the next send, or `Error::InvalidProperty`.
    #[inline(always)]
    pub(crate) fn get_send_options(&self) -> Result<SendOptions, Error> {
        let content = self.content.get();
        if let Some((name, reason)) = content
            .extended
            .as_ref()
            .and_then(|extended| extended.invalid_properties.first_key_value())
        {
            return Err(Error::invalid_property(name, reason));
        }
        if content.flags.is_empty() || content.flags.contains(ContentFlags::SENT) {
            return Ok(SendOptions::default());
        }
        let has_flag = |flag| content.flags.contains(flag);
        Ok(SendOptions {
            priority: has_flag(ContentFlags::HAS_EXPLICIT_PRIORITY).then_some(content.priority),
            mode: self.delivery_mode(),
            time_to_live: has_flag(ContentFlags::HAS_EXPLICIT_TIME_TO_LIVE)
                .then(|| content.time_to_live.get()),
            delay: has_flag(ContentFlags::HAS_EXPLICIT_DELAY).then(|| self.get_delay()),
        })
    }

    /// Marks the message as sent. Call this last, because a later modification clears the headers.
    #[inline(always)]
    pub(crate) fn set_send_headers(&mut self, headers: SendHeaders<'_>) {
        let content = self.unsent_content_mut();
        match headers.id {
            Some(MessageId(MessageIdRepr::Native(id))) => content.id = id,
            Some(MessageId(MessageIdRepr::Foreign(text))) => {
                content.set_header(Header::ForeignId, &Value::from(&*text))
            }
            None => content.id = [0; 2],
        }
        set_destination(&mut content.destination, headers.destination);
        content.flags |= ContentFlags::from_original_priority(content.priority);
        content.priority = headers.priority;
        content.timestamp = PackedMillis::new(headers.timestamp);
        content.time_to_live = PackedMillis::new(headers.time_to_live);
        content.flags.set(ContentFlags::PERSISTENT, headers.mode == DeliveryMode::Persistent);
        content.flags |= ContentFlags::SENT;
        if !headers.delay.is_zero() || content.extended.is_some() {
            let extended = content.extended_mut();
            extended.delay = headers.delay;
            extended.elapsed_delay_nanos = 0;
            extended.name_hashes = None;
            if let Some(sections) = &mut extended.amqp_sections {
                sections.is_resent = true;
            }
        }
        if let Some(unit) = headers.default_unit
            && !content.has_header(Header::Unit)
        {
            content.set_header(Header::Unit, &unit.into());
            content.flags |= ContentFlags::HAS_DEFAULT_UNIT;
        }
    }

    /// Sets `JMSXProducerTXID` on a message whose send headers are set.
    #[inline]
    pub(crate) fn set_producer_transaction(&mut self, transaction: TransactionId) {
        self.content
            .make_mut()
            .set_header(Header::Transaction, &Value::Long(transaction.0.get().cast_signed()));
    }

    /// Restores the message's own send options after a failed send.
    pub(crate) fn restore_headers(&mut self) {
        let content = self.content.make_mut();
        if content.flags.contains(ContentFlags::HAS_DEFAULT_UNIT) {
            content.remove_header(Header::Unit);
        }
        content.remove_header(Header::Transaction);
        content.priority = content.flags.original_priority();
        content.flags -=
            ContentFlags::SENT | ContentFlags::HAS_DEFAULT_UNIT | ContentFlags::ORIGINAL_PRIORITY;
    }

    /// Marks a sent message as a dead letter, or unmarks it if `dead_letter` is `None`. Both clear
    /// the time to live and the delay.
    pub(crate) fn set_dead_letter(&mut self, dead_letter: Option<DeadLetter>) {
        let content = self.content.make_mut();
        content.time_to_live = PackedMillis::default();
        let extended = content.extended_mut();
        extended.delay = Duration::ZERO;
        extended.dead_letter = dead_letter.map(Box::new);
    }

    /// Returns `JMSTimestamp` in Unix milliseconds, or zero if it is not set.
    #[inline]
    pub(crate) fn timestamp_millis(&self) -> u64 {
        self.sent_content().map_or(0, |content| content.timestamp.get())
    }

    /// Returns `JMSExpiration` in Unix milliseconds, or zero if the message never expires.
    #[inline]
    pub(crate) fn expiration_millis(&self) -> u64 {
        match self.sent_content().map_or(0, |content| content.time_to_live.get()) {
            0 => 0,
            time_to_live => self.timestamp_millis() + time_to_live,
        }
    }

    #[inline]
    fn get_delay(&self) -> Duration {
        self.content.get().extended.as_ref().map_or(Duration::ZERO, |extended| extended.delay)
    }

    /// Returns the delay rounded up to milliseconds, as headers and stored records represent it.
    #[inline]
    pub(crate) fn delay_millis(&self) -> u64 {
        round_up_to_millis(self.get_delay())
    }

    /// Returns how long the broker that accepts the send must wait before it delivers the message.
    #[inline]
    pub(crate) fn get_delay_nanos(&self) -> u64 {
        self.content.get().extended.as_ref().map_or(0, |extended| {
            convert_to_nanos(extended.delay).saturating_sub(extended.elapsed_delay_nanos)
        })
    }

    /// Shortens the wait of a sent message without changing its delivery time.
    #[cfg(any(feature = "server", all(feature = "amqp", test)))]
    pub(crate) fn set_elapsed_delay(&mut self, elapsed: Duration) {
        self.content.make_mut().extended_mut().elapsed_delay_nanos = convert_to_nanos(elapsed);
    }

    #[inline]
    pub(crate) fn amqp_sections(&self) -> Option<&AmqpSections> {
        self.content.get().extended.as_ref()?.amqp_sections.as_ref()
    }

    /// Attaches the original encoding to a message whose send headers are set.
    #[cfg(any(feature = "server", feature = "serde", all(feature = "amqp", test)))]
    pub(crate) fn set_amqp_sections(&mut self, sections: AmqpSections) {
        self.content.make_mut().extended_mut().amqp_sections = Some(sections);
    }

    #[inline]
    pub(crate) fn is_persistent(&self) -> bool {
        self.content.get().flags.contains(ContentFlags::PERSISTENT)
    }

    /// Returns `true` if the message has a Unit-of-Order, a group or a duplicate key.
    #[inline]
    pub(crate) fn has_routing_keys(&self) -> bool {
        let content = self.content.get();
        content.has_header(Header::Unit)
            || content.has_header(Header::Group)
            || content.has_header(Header::DuplicateKey)
    }

    /// Returns the encoded size of the properties and optional headers.
    #[inline]
    pub(crate) fn field_bytes(&self) -> usize {
        self.content.get().fields.as_bytes().len()
    }
}
