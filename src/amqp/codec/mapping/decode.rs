//! Decoding of AMQP sections into a `Message`, from JMS and non-JMS clients.

use std::borrow::Cow;
use std::num::NonZeroU64;
use std::time::Duration;

use fe2o3_amqp_types::messaging::{Header, Properties};
use serde_amqp::Value as AmqpValue;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::Timestamp;

use super::retained::RetainedSections;
use super::*;
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::amqp::codec::errors::create_malformed_error;
use crate::amqp::codec::validate::{ValidatedValue, split_validated_value};
use crate::amqp::codec::value::decode_value;
use crate::error::Error;
use crate::message::codec::read_dead_letter;
use crate::message::{
    DEAD_LETTER_PROPERTIES, DeliveryInfo, DeliveryMode, MAX_PRIORITY, Message, SendHeaders,
    UNIT_OF_ORDER, Value,
};
use crate::names::{Destination, MessageId, TransactionId};
use crate::util::varint::ByteReader;

#[derive(Default)]
pub(super) struct Sections<'a> {
    header: Header,
    pub annotations: Annotations<'a>,
    pub properties: Properties,
    application_properties: Option<ValidatedValue<'a>>,
    pub body: Vec<(u64, ValidatedValue<'a>)>,
    /// The bytes from the first body section to the last.
    pub encoded_body: &'a [u8],
    /// The other sections of the input, with an empty body template.
    pub encoded: RetainedSections<'a>,
    /// Whether the sections have the order, number and types that AMQP 1.0, section 3.2 requires.
    pub is_well_formed: bool,
}

#[derive(Default)]
pub(super) struct Annotations<'a> {
    body_kind: Option<i64>,
    pub destination_kind: Option<i64>,
    pub reply_to_kind: Option<i64>,
    delivery_time: Option<i64>,
    pub relative_delay: Option<Duration>,
    pub transaction: Option<TransactionId>,
    dead_letter: Option<&'a [u8]>,
}

/// Decodes a message that a client received from `source` at Unix time `now_millis`.
pub(crate) fn decode_message(
    bytes: &[u8],
    source: &Destination,
    peer: PeerCapabilities,
    now_millis: u64,
    max_properties: usize,
) -> Result<Message, Error> {
    let mut sections = Sections::decode_from(bytes)?;
    let mut message = sections.decode_content(source, peer, max_properties)?;
    // Other brokers forward these annotations from any sender without validation.
    let (dead_letter, transaction) = if peer.is_nookmq {
        (sections.annotations.dead_letter, sections.annotations.transaction)
    } else {
        (None, None)
    };
    let dead_letter = dead_letter.and_then(|bytes| read_dead_letter(&mut ByteReader(bytes)));
    if dead_letter.is_some() {
        for name in DEAD_LETTER_PROPERTIES {
            message.remove_property(name);
        }
    }
    let to = sections.properties.to.as_ref().map(|address| {
        resolve_destination(
            peer.split_address(address),
            sections.annotations.destination_kind,
            source,
        )
    });
    message.set_send_headers(sections.create_send_headers(
        to.as_ref().unwrap_or(source),
        0,
        now_millis,
    ));
    if let Some(transaction) = transaction {
        message.set_producer_transaction(transaction);
    }
    if dead_letter.is_some() {
        message.set_dead_letter(dead_letter);
    }
    *message.delivery_info_mut() =
        DeliveryInfo::from_count(sections.header.delivery_count.saturating_add(1));
    Ok(message)
}

fn get_section_content(section: ValidatedValue<'_>) -> Result<ValidatedValue<'_>, Error> {
    let content = section.get_content();
    content.ok_or_else(|| create_malformed_error("a message's section has no descriptor"))
}

impl<'a> Sections<'a> {
    pub(super) fn decode_from(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut sections = Self { is_well_formed: true, ..Self::default() };
        let mut remaining = bytes;
        let mut previous_code = None;
        let mut body_start = None;
        while !remaining.is_empty() {
            let start = bytes.len() - remaining.len();
            let section = split_validated_value(&mut remaining)?;
            let content = get_section_content(section)?;
            let code = match decode_value(section.descriptor())? {
                Descriptor::Code(code) => Some(code),
                Descriptor::Name(name) => (section::HEADER..)
                    .zip(section::NAMES)
                    .find_map(|(code, known)| (name.0 == known).then_some(code)),
            };
            sections.is_well_formed &= is_valid_section(previous_code, code, content);
            previous_code = code;
            match code {
                Some(section::HEADER) => {
                    sections.header = decode_value(section)?;
                    sections.encoded.is_durable = sections.header.durable;
                }
                Some(section::DELIVERY_ANNOTATIONS) => {}
                Some(section::ANNOTATIONS) => {
                    sections.annotations = Annotations::decode_from(content);
                    sections.encoded.annotations = section.bytes();
                }
                Some(section::PROPERTIES) => {
                    sections.properties = decode_value(section)?;
                    sections.encoded.properties = section.bytes();
                }
                Some(section::APPLICATION_PROPERTIES) => {
                    sections.application_properties = Some(content);
                    sections.encoded.application_properties = section.bytes();
                }
                Some(code @ section::DATA..=section::VALUE) => {
                    sections.body.push((code, section));
                    let end = bytes.len() - remaining.len();
                    sections.encoded_body = &bytes[*body_start.get_or_insert(start)..end];
                }
                Some(section::FOOTER) => sections.encoded.footer = section.bytes(),
                _ => return Err(create_malformed_error("a message has an unknown section")),
            }
        }
        Ok(sections)
    }

    /// Returns an unsent message with the body, the properties and the optional headers.
    pub(super) fn decode_content(
        &mut self,
        source: &Destination,
        peer: PeerCapabilities,
        max_properties: usize,
    ) -> Result<Message, Error> {
        let mut message = self.decode_body()?;
        let entries = self.application_properties.and_then(ValidatedValue::as_map);
        for (index, (name, value)) in entries.into_iter().flatten().enumerate() {
            if index == max_properties {
                return Err(Error::LimitExceeded {
                    what: "the number of properties",
                    size: index as u64 + 1,
                    limit: index as u64,
                });
            }
            message = apply_property(message, decode_value(name)?, decode_property(value)?);
        }
        Ok(self.apply_optional_headers(message, source, peer))
    }

    fn decode_body(&self) -> Result<Message, Error> {
        let has_only = |expected| self.body.iter().all(|(code, _)| *code == expected);
        let mut contents = self.body.iter().map(|(_, section)| section.get_content());
        let body = match self.body[..] {
            [] => Some(Message::empty()),
            [(section::VALUE, value)] => decode_value_body(get_section_content(value)?),
            [(section::DATA, data)] => {
                Some(self.decode_data_body(decode_value(get_section_content(data)?)?))
            }
            _ if has_only(section::DATA) => contents
                .map(|data| decode_value::<&[u8]>(data?).ok())
                .collect::<Option<Vec<_>>>()
                .map(|parts| self.decode_data_body(&parts.concat())),
            _ if has_only(section::SEQUENCE) => contents
                .try_fold(Vec::new(), |mut items, list| {
                    items.extend(list?.as_list()?);
                    Some(items)
                })
                .and_then(decode_stream_body),
            _ => None,
        };
        Ok(match (body, &self.properties.content_type) {
            (Some(body), Some(content_type)) => body.with_content_type(&content_type.0),
            (Some(body), None) => body,
            (None, _) => {
                let parts: Vec<_> = self.body.iter().map(|(_, part)| part.bytes()).collect();
                Message::bytes(parts.concat()).with_content_type(AMQP_CONTENT_TYPE)
            }
        })
    }

    fn decode_data_body(&self, data: &[u8]) -> Message {
        let is_text = match (self.annotations.body_kind, &self.properties.content_type) {
            (Some(kind), _) => kind == i64::from(body_kind::TEXT),
            (None, Some(content_type)) => is_utf8_text(&content_type.0),
            (None, None) => false,
        };
        match is_text.then(|| std::str::from_utf8(data)) {
            Some(Ok(text)) => Message::text(text),
            _ => Message::bytes(data),
        }
    }

    fn apply_optional_headers(
        &mut self,
        mut message: Message,
        source: &Destination,
        peer: PeerCapabilities,
    ) -> Message {
        let properties = &mut self.properties;
        if let Some(id) = properties.correlation_id.take() {
            message = message.with_correlation_id(id::format_correlation_id(id));
        }
        if let Some(message_type) = &properties.subject {
            message = message.with_message_type(message_type);
        }
        if let Some(address) = properties.reply_to.as_deref().filter(|address| !address.is_empty())
        {
            let kind = self.annotations.reply_to_kind;
            message = message.with_reply_to(resolve_destination(
                peer.split_address(address),
                kind,
                source,
            ));
        }
        if let Some(group) = properties.group_id.as_deref().filter(|group| !group.is_empty()) {
            message = message.with_group(group);
        }
        if let Some(sequence) = properties.group_sequence {
            message = message.with_group_sequence(sequence.cast_signed());
        }
        if let Some(user) = properties.user_id.as_ref().filter(|user| !user.is_empty()) {
            message.set_property(USER_ID, &*String::from_utf8_lossy(user));
        }
        message
    }

    /// `default_timestamp` applies to a message that has no creation time.
    pub(super) fn create_send_headers<'d>(
        &mut self,
        destination: &'d Destination,
        default_timestamp: u64,
        now_millis: u64,
    ) -> SendHeaders<'d> {
        let Self { header, annotations, properties, .. } = self;
        let to_positive = |millis: i64| u64::try_from(millis).ok().filter(|&millis| millis > 0);
        let to_millis = |time: &Option<Timestamp>| to_positive(time.as_ref()?.milliseconds());
        let expiration = to_millis(&properties.absolute_expiry_time)
            .or_else(|| Some(now_millis + to_positive(header.ttl?.into())?));
        // `Message` stores its expiration as a time to live, which must be positive.
        let timestamp = to_millis(&properties.creation_time).unwrap_or(default_timestamp);
        let timestamp = expiration.map_or(timestamp, |expiry| timestamp.min(expiry - 1));
        let delivery_time = annotations.delivery_time.and_then(to_positive);
        SendHeaders {
            id: properties.message_id.take().map(|id| MessageId::from(&*id::format_message_id(id))),
            destination,
            priority: header.priority.0.min(MAX_PRIORITY),
            mode: match header.durable {
                true => DeliveryMode::Persistent,
                false => DeliveryMode::NonPersistent,
            },
            timestamp,
            time_to_live: expiration.map_or(0, |expiry| expiry - timestamp),
            delay: Duration::from_millis(delivery_time.unwrap_or(0).saturating_sub(timestamp)),
            default_unit: None,
        }
    }
}

/// Returns whether the section `code` may have `content` and follow the section `previous_code`.
fn is_valid_section(
    previous_code: Option<u64>,
    code: Option<u64>,
    content: ValidatedValue<'_>,
) -> bool {
    let is_in_order = match (previous_code, code) {
        (Some(section::DATA..=section::VALUE), Some(section::DATA..=section::VALUE)) => {
            code == previous_code && code != Some(section::VALUE)
        }
        _ => code > previous_code,
    };
    is_in_order
        && match code {
            Some(section::HEADER | section::PROPERTIES | section::SEQUENCE) => {
                content.as_list().is_some()
            }
            Some(section::DATA | section::VALUE) => true,
            _ => content.is_null() || content.as_map().is_some(),
        }
}

impl<'a> Annotations<'a> {
    fn decode_from(map: ValidatedValue<'a>) -> Self {
        let mut annotations = Self::default();
        for (name, value) in map.as_map().into_iter().flatten() {
            let get_number = || i64::try_from(decode_jms_value(value)?).ok();
            let get_unsigned = || u64::try_from(get_number()?).ok();
            match name.as_str().unwrap_or_default() {
                BODY_KIND => annotations.body_kind = get_number(),
                DESTINATION_KIND => annotations.destination_kind = get_number(),
                REPLY_TO_KIND => annotations.reply_to_kind = get_number(),
                DELIVERY_TIME => annotations.delivery_time = get_number(),
                DELAY_MILLIS => {
                    annotations.relative_delay = get_unsigned().map(Duration::from_millis)
                }
                DELAY_NANOS => {
                    annotations.relative_delay = get_unsigned().map(Duration::from_nanos)
                }
                TRANSACTION => {
                    let id = get_number().and_then(|id| NonZeroU64::new(id.cast_unsigned()));
                    annotations.transaction = id.map(TransactionId);
                }
                DEAD_LETTER => annotations.dead_letter = value.get_variable_bytes(),
                _ => {}
            }
        }
        annotations
    }
}

pub(super) fn get_annotated_kind(annotation: Option<i64>) -> Option<DestinationKind> {
    Some(DESTINATION_KINDS.get(usize::try_from(annotation?).ok()?)?.0)
}

/// Checks the charset, because text in another charset can also be valid UTF-8.
fn is_utf8_text(content_type: &str) -> bool {
    let content_type = content_type.to_ascii_lowercase();
    let mut parameters = content_type.split(';').filter_map(|parameter| parameter.split_once('='));
    let charset = parameters.find(|(name, _)| name.trim() == "charset");
    let charset = charset.map(|(_, charset)| charset.trim().trim_matches('"'));
    content_type.trim_start().starts_with("text/")
        && matches!(charset, None | Some("utf-8" | "utf8" | "us-ascii"))
}

/// An address of unspecified kind defaults to a topic if `source` is a topic, else to a queue.
fn resolve_destination(
    (prefix_kind, address): (Option<DestinationKind>, &str),
    kind: Option<i64>,
    source: &Destination,
) -> Destination {
    let kind = match prefix_kind.or(get_annotated_kind(kind)) {
        Some(kind) => kind,
        None if address == source.name() => source.kind(),
        None if source.is_topic() => DestinationKind::Topic,
        None => DestinationKind::Queue,
    };
    if kind == source.kind() && address == source.name() {
        source.clone()
    } else {
        Destination::new_unchecked(kind, address)
    }
}

fn decode_value_body(value: ValidatedValue<'_>) -> Option<Message> {
    if let Some(entries) = value.as_map() {
        let entries = entries.map(|(name, value)| {
            Some((decode_value::<&str>(name).ok()?, decode_jms_value(value)?))
        });
        return Some(Message::map(entries.collect::<Option<Vec<_>>>()?));
    }
    if let Some(items) = value.as_list() {
        return decode_stream_body(items);
    }
    match decode_jms_value(value)? {
        Value::Null => Some(Message::empty()),
        Value::String(text) => Some(Message::text(text)),
        Value::Bytes(bytes) => Some(Message::bytes(bytes)),
        _ => None,
    }
}

fn decode_stream_body<'a>(items: impl IntoIterator<Item = ValidatedValue<'a>>) -> Option<Message> {
    let items: Option<Vec<_>> = items.into_iter().map(decode_jms_value).collect();
    items.map(Message::stream)
}

/// Converts the value of an application property to the closest JMS property value.
pub(super) fn decode_property(value: ValidatedValue<'_>) -> Result<Value<'_>, Error> {
    Ok(match decode_jms_value(value) {
        Some(Value::Char(character)) => character.to_string().into(),
        Some(Value::Bytes(bytes)) => hex::encode_upper(bytes).into(),
        Some(value) => value,
        None => match decode_value::<AmqpValue>(value) {
            Ok(value) => value.to_string().into(),
            Err(error) if value.is_scalar() => return Err(error),
            Err(_) => hex::encode_upper(value.bytes()).into(),
        },
    })
}

fn apply_property(mut message: Message, name: &str, value: Value<'_>) -> Message {
    match value {
        Value::String(key) if name == DUPLICATE_KEY => return message.with_duplicate_key(key),
        value => message.set_property(name, value),
    }
    // AMQP allows names that JMS reserves. Only the retained sections carry such a property.
    if name != UNIT_OF_ORDER && message.is_invalid_property(name) {
        message.remove_property(name);
    }
    message
}

/// Converts `value` to a JMS value, if that is possible without loss.
pub(super) fn decode_jms_value(value: ValidatedValue<'_>) -> Option<Value<'_>> {
    if let Some(text) = value.as_str() {
        return Some(text.into());
    }
    Some(match value.is_scalar().then(|| decode_value(value).ok())?? {
        AmqpValue::Null => Value::Null,
        AmqpValue::Bool(value) => Value::Bool(value),
        AmqpValue::Byte(value) => Value::Byte(value),
        AmqpValue::Short(value) => Value::Short(value),
        AmqpValue::Int(value) => Value::Int(value),
        AmqpValue::Long(value) => Value::Long(value),
        AmqpValue::Ubyte(value) => Value::Short(value.into()),
        AmqpValue::Ushort(value) => Value::Int(value.into()),
        AmqpValue::Uint(value) => Value::Long(value.into()),
        AmqpValue::Ulong(value) => Value::Long(value.try_into().ok()?),
        AmqpValue::Float(value) => Value::Float(value.0),
        AmqpValue::Double(value) => Value::Double(value.0),
        AmqpValue::Char(value) => Value::Char(value),
        AmqpValue::Timestamp(time) => Value::Long(time.milliseconds()),
        AmqpValue::Uuid(uuid) => uuid::Uuid::from_bytes(uuid.into_inner()).to_string().into(),
        AmqpValue::Binary(bytes) => Value::Bytes(Cow::Owned(bytes.into_vec())),
        _ => return None,
    })
}
