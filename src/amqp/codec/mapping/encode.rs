//! Encoding of a sent `Message` as AMQP sections.

use std::borrow::Borrow;

use fe2o3_amqp_types::messaging::{Header, Priority, Properties};
use indexmap::IndexMap;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::{BinaryRef, SymbolRef, Timestamp};
use serde_amqp::serde::Serialize;

use super::body_template::expand_template;
use super::decode::decode_property;
use super::retained::{RetainedSections, iterate_entries, parse_section};
use super::*;
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::amqp::codec::compound::{LIST32, MAP32, write_compound};
use crate::amqp::codec::validate::ValidatedValue;
use crate::amqp::codec::value::{decode_value, write_value};
use crate::message::codec::write_dead_letter;
use crate::message::{Body, DEAD_LETTER_PROPERTIES, Message, UNIT_OF_ORDER, Value};
use crate::names::Destination;

/// Buffer capacity for the sections other than the body of a typical message.
const TYPICAL_OVERHEAD_BYTES: usize = 192;

/// `destination` and `reply_to` are the broker's current names for the message's destinations.
pub(crate) fn encode_message(
    message: &Message,
    destination: &Destination,
    reply_to: Option<&Destination>,
    peer: PeerCapabilities,
) -> Vec<u8> {
    let encoder = MessageEncoder::new(message, destination, reply_to, peer);
    let mut output = Vec::with_capacity(encoder.estimate_size());
    write_value(&mut output, &create_header(message, message.timestamp_millis()));
    encoder.write_sections(&mut output);
    output
}

/// Creates a header whose `ttl` is the time that remains at Unix time `now_millis`.
pub(super) fn create_header(message: &Message, now_millis: u64) -> Header {
    let expiration = Some(message.expiration_millis()).filter(|&time| time != 0);
    Header {
        durable: message.is_persistent(),
        priority: Priority(message.priority()),
        ttl: expiration.and_then(|time| time.saturating_sub(now_millis).max(1).try_into().ok()),
        ..Header::default()
    }
}

/// Encodes a message from its headers and properties. If the message arrived over AMQP, the body
/// and the unmodified annotations and properties retain their original encodings.
pub(super) struct MessageEncoder<'a> {
    message: &'a Message,
    destination: &'a Destination,
    reply_to: Option<&'a Destination>,
    peer: PeerCapabilities,
    pub retained: Option<RetainedSections<'a>>,
}

impl<'a> MessageEncoder<'a> {
    pub(super) fn new(
        message: &'a Message,
        destination: &'a Destination,
        reply_to: Option<&'a Destination>,
        peer: PeerCapabilities,
    ) -> Self {
        let retained = message.amqp_sections().and_then(RetainedSections::read_from);
        Self { message, destination, reply_to, peer, retained }
    }

    pub(super) fn estimate_size(&self) -> usize {
        let retained_bytes =
            self.message.amqp_sections().map_or(0, |sections| sections.bytes.len());
        self.message.size() + retained_bytes + TYPICAL_OVERHEAD_BYTES
    }

    /// Appends the sections that follow the header. A retained footer is omitted, because it
    /// describes the original bare message.
    pub(super) fn write_sections(&self, output: &mut Vec<u8>) {
        let body = match self.message.body() {
            Body::Empty => body_kind::EMPTY,
            Body::Text(_) => body_kind::TEXT,
            Body::Bytes(_) => body_kind::BYTES,
            Body::Map(_) => body_kind::MAP,
            Body::Stream(_) => body_kind::STREAM,
        };
        let get_kind = |destination: &Destination| get_kind_index(destination.kind()) as i8;
        let kinds = [
            (DESTINATION_KIND, Some(get_kind(self.destination))),
            (REPLY_TO_KIND, self.reply_to.map(get_kind)),
            (BODY_KIND, Some(body)),
        ];
        // A retained body has its sender's kind, which can be one that `Body` does not model.
        self.write_annotations(output, if self.retained.is_some() { &kinds[..2] } else { &kinds });
        write_value(output, &self.create_properties());
        self.write_application_properties(output);
        self.write_body(output);
    }

    /// Appends the message annotations. Each of `kinds` replaces or removes a retained annotation.
    pub(super) fn write_annotations(&self, output: &mut Vec<u8>, kinds: &[(&str, Option<i8>)]) {
        let message = self.message;
        let delay_millis = message.delay_millis();
        let delivery_time = (delay_millis > 0)
            .then(|| Value::Long((message.timestamp_millis() + delay_millis).cast_signed()));
        let extensions = self.peer.is_nookmq.then(|| create_extensions(message));
        let additions = (kinds.iter().map(|&(name, kind)| (name, kind.map(Value::Byte))))
            .chain([(DELIVERY_TIME, delivery_time)])
            .chain(extensions.into_iter().flatten())
            .filter_map(|(name, value)| Some((SymbolRef(name), value?)));
        let retained =
            iterate_entries(self.retained.unwrap_or_default().annotations).filter(|(name, _)| {
                let name = name.as_str().unwrap_or_default();
                !BROKER_ANNOTATIONS.contains(&name) && kinds.iter().all(|(kind, _)| *kind != name)
            });
        write_map_section(output, section::ANNOTATIONS, retained, additions);
    }

    fn create_properties(&self) -> Properties {
        let Self { message, peer, .. } = *self;
        let original: Properties = parse_section(self.retained.unwrap_or_default().properties)
            .and_then(|section| decode_value(section).ok())
            .unwrap_or_default();
        let to_timestamp =
            |millis: u64| (millis != 0).then(|| Timestamp::from(millis.cast_signed()));
        Properties {
            message_id: message.id().map(|id| id.with_text(id::parse_id)),
            user_id: None,
            to: Some(peer.format_address(self.destination)),
            subject: message.message_type().map(str::to_owned),
            reply_to: self.reply_to.map(|destination| peer.format_address(destination)),
            correlation_id: message.correlation_id().map(id::parse_id),
            content_type: match message.content_type() {
                Some(AMQP_CONTENT_TYPE) if self.retained.is_some() => original.content_type,
                content_type => content_type.map(Into::into),
            },
            absolute_expiry_time: to_timestamp(message.expiration_millis()),
            creation_time: to_timestamp(message.timestamp_millis()),
            group_id: message.group().map(str::to_owned),
            group_sequence: message.group_sequence().map(i32::cast_unsigned),
            ..original
        }
    }

    fn write_application_properties(&self, output: &mut Vec<u8>) {
        let message = self.message;
        let key = message.duplicate_key();
        let dead_letter = message.dead_letter_info();
        let properties = message
            .stored_properties()
            .filter(|(name, _)| match *name {
                GROUP_SEQUENCE => message.group_sequence().is_none(),
                DUPLICATE_KEY => key.is_none(),
                _ => dead_letter.is_none() || !DEAD_LETTER_PROPERTIES.contains(name),
            })
            .chain(key.map(|key| (DUPLICATE_KEY, key.into())))
            .chain(message.unit_of_order().map(|unit| (UNIT_OF_ORDER, unit.into())))
            .chain(message.dead_letter_properties());
        let Some(retained) = self.retained else {
            return write_map_section(output, section::APPLICATION_PROPERTIES, [], properties);
        };
        let mut modified: IndexMap<_, _> = properties.collect();
        let mut unmodified = Vec::new();
        for (name, value) in iterate_entries(retained.application_properties) {
            if let Some(text) = name.as_str()
                && modified.get(text).is_some_and(|current| {
                    decode_property(value).is_ok_and(|original| original == *current)
                })
            {
                modified.swap_remove(text);
                unmodified.push((name, value));
            }
        }
        write_map_section(output, section::APPLICATION_PROPERTIES, unmodified, modified);
    }

    pub(super) fn write_body(&self, output: &mut Vec<u8>) {
        let start = output.len();
        let body = self.message.body();
        if self
            .retained
            .and_then(|retained| expand_template(output, retained.body_template, body))
            .is_none()
        {
            output.truncate(start);
            write_jms_body(output, body);
        }
    }
}

/// Returns the annotations for the headers that only nookmq has.
fn create_extensions(message: &Message) -> [(&'static str, Option<Value<'static>>); 3] {
    let delay_nanos = i64::try_from(message.get_delay_nanos()).ok().filter(|&nanos| nanos > 0);
    let dead_letter = message.dead_letter_info().map(|dead_letter| {
        let mut bytes = Vec::new();
        write_dead_letter(&mut bytes, dead_letter);
        bytes.into()
    });
    [
        (DELAY_NANOS, delay_nanos.map(Value::Long)),
        (TRANSACTION, message.producer_transaction().map(|id| id.0.get().cast_signed().into())),
        (DEAD_LETTER, dead_letter),
    ]
}

pub(super) fn write_descriptor(output: &mut Vec<u8>, code: u64) {
    write_value(output, &Descriptor::Code(code));
}

fn write_jms_body(output: &mut Vec<u8>, body: Body<'_>) {
    let (code, value) = match body {
        Body::Empty => (section::VALUE, Value::Null),
        Body::Text(text) => (section::VALUE, text.into()),
        Body::Bytes(bytes) => (section::DATA, bytes.into()),
        Body::Map(map) => return write_map_section(output, section::VALUE, [], map),
        Body::Stream(values) => {
            write_descriptor(output, section::SEQUENCE);
            write_compound(output, LIST32, |items| {
                for value in values {
                    write_jms_value(items.begin_item(), value);
                }
            });
            return;
        }
    };
    write_descriptor(output, code);
    write_jms_value(output, &value);
}

/// Appends a section whose map has `encoded_entries` and then `entries`. A section other than the
/// body is omitted if its map is empty.
pub(super) fn write_map_section<'a, 'b>(
    output: &mut Vec<u8>,
    code: u64,
    encoded_entries: impl IntoIterator<Item = (ValidatedValue<'a>, ValidatedValue<'a>)>,
    entries: impl IntoIterator<Item = (impl Serialize, impl Borrow<Value<'b>>)>,
) {
    let start = output.len();
    write_descriptor(output, code);
    let item_count = write_compound(output, MAP32, |items| {
        for (key, value) in encoded_entries {
            items.begin_item().extend(key.bytes());
            items.begin_item().extend(value.bytes());
        }
        for (key, value) in entries {
            write_value(items.begin_item(), &key);
            write_jms_value(items.begin_item(), value.borrow());
        }
    });
    if item_count == 0 && code != section::VALUE {
        output.truncate(start);
    }
}

fn write_jms_value(output: &mut Vec<u8>, value: &Value<'_>) {
    match value {
        Value::Bool(value) => write_value(output, value),
        Value::Byte(value) => write_value(output, value),
        Value::Short(value) => write_value(output, value),
        Value::Int(value) => write_value(output, value),
        Value::Long(value) => write_value(output, value),
        Value::Float(value) => write_value(output, value),
        Value::Double(value) => write_value(output, value),
        Value::String(value) => write_value(output, value),
        Value::Char(value) => write_value(output, value),
        Value::Bytes(value) => write_value(output, &BinaryRef(value)),
        Value::Null => write_value(output, &()),
    }
}
