//! The on-disk encoding of a sent message. `docs/store-format.md` describes the layout.

use std::time::Duration;

use super::body::{LargePayload, Payload};
use super::content::{Content, ContentFlags, PackedMillis, set_destination};
use super::fields::FieldKey;
use super::value_codec::{RawValue, write_tagged, write_value};
use super::{
    AmqpSections, Body, DeadLetter, DeadLetterCause, DeadLetterProvenance, MAX_PRIORITY, Message,
};
use crate::names::{Destination, DestinationKind, QueueName, SubscriptionName};
use crate::util::varint::{ByteReader, ByteWriter};

const DESTINATION_KINDS: [DestinationKind; 4] = [
    DestinationKind::Queue,
    DestinationKind::Topic,
    DestinationKind::TemporaryQueue,
    DestinationKind::TemporaryTopic,
];

const HAS_REPLY_TO: u8 = 1;
const IS_DEAD_LETTER: u8 = 2;
const HAS_OPTIONAL_FIELDS: u8 = 4;

// The tags of optional fields. A reader skips a tag that it does not know.
const END_OF_FIELDS: u8 = 0;
const AMQP_SECTIONS: u8 = 1;
const RESENT_AMQP_SECTIONS: u8 = 2;

pub(crate) fn write_destination(output: &mut Vec<u8>, destination: &Destination) {
    write_tagged(output, destination.kind() as u8, destination.name().as_bytes());
}

/// Returns a clone of `hint` if it equals the decoded destination, which avoids an allocation.
pub(crate) fn read_destination(
    input: &mut ByteReader<'_>,
    hint: Option<&Destination>,
) -> Option<Destination> {
    let kind = *DESTINATION_KINDS.get(usize::from(input.read_byte()?))?;
    let name = input.read_length_prefixed()?;
    match hint {
        Some(hint) if hint.kind() == kind && hint.name().as_bytes() == name => Some(hint.clone()),
        _ => Some(Destination::new_unchecked(kind, std::str::from_utf8(name).ok()?)),
    }
}

pub(crate) fn write_queue_name(output: &mut Vec<u8>, name: &QueueName) {
    let mut write_subscription = |tag, subscription: &SubscriptionName| {
        write_tagged(output, tag, subscription.client_id.as_deref().unwrap_or_default().as_bytes());
        output.write_length_prefixed(subscription.name.as_bytes());
    };
    match name {
        QueueName::Durable(subscription) => write_subscription(1, subscription),
        QueueName::Shared(subscription) => write_subscription(2, subscription),
        QueueName::Queue(queue) => {
            output.write_byte(0);
            write_destination(output, queue);
        }
        QueueName::Subscriber(id) => {
            output.write_byte(3);
            output.write_varint(*id);
        }
    }
}

pub(crate) fn read_queue_name(input: &mut ByteReader<'_>) -> Option<QueueName> {
    let read_subscription = |input: &mut ByteReader<'_>| {
        let client_id = Some(input.read_str()?).filter(|id| !id.is_empty()).map(str::to_owned);
        Some(SubscriptionName { client_id, name: input.read_str()?.to_owned() })
    };
    Some(match input.read_byte()? {
        0 => QueueName::Queue(read_destination(input, None)?),
        1 => QueueName::Durable(read_subscription(input)?),
        2 => QueueName::Shared(read_subscription(input)?),
        3 => QueueName::Subscriber(input.read_varint()?),
        _ => return None,
    })
}

/// Appends the encoding of `message`, whose send headers must be set, to `output`.
pub(crate) fn encode_message(message: &Message, output: &mut Vec<u8>) {
    let content = message.content.get();
    let reply_to = message.reply_to();
    let dead_letter = message.dead_letter_info();
    let amqp_sections = message.amqp_sections();
    output.write_byte(
        reply_to.map_or(0, |_| HAS_REPLY_TO)
            | dead_letter.map_or(0, |_| IS_DEAD_LETTER)
            | amqp_sections.map_or(0, |_| HAS_OPTIONAL_FIELDS),
    );
    output.write_byte(content.priority);
    for half in content.id {
        output.write_bytes(&half.to_be_bytes());
    }
    output.write_varint(content.timestamp.get());
    output.write_varint(content.time_to_live.get());
    output.write_varint(message.delay_millis());
    write_destination(output, message.destination().expect("a stored message has been sent"));
    if let Some(reply_to) = reply_to {
        write_destination(output, reply_to);
    }
    if let Some(dead_letter) = dead_letter {
        write_dead_letter(output, dead_letter);
    }
    if let Some(sections) = amqp_sections {
        let tag = if sections.is_resent { RESENT_AMQP_SECTIONS } else { AMQP_SECTIONS };
        write_tagged(output, tag, &sections.bytes);
        output.write_byte(END_OF_FIELDS);
    }
    output.write_length_prefixed(content.fields.as_bytes());
    write_body(output, message.body());
}

/// Decodes a persistent message. Returns `None` if `bytes` is not a valid encoding.
pub(crate) fn decode_message(
    bytes: &[u8],
    destination_hint: Option<&Destination>,
) -> Option<Message> {
    let mut is_valid = false;
    let message = Message::build(|content| {
        is_valid = read_content(&mut ByteReader(bytes), content, destination_hint).is_some();
    });
    is_valid.then_some(message)
}

fn read_content(
    input: &mut ByteReader<'_>,
    content: &mut Content,
    hint: Option<&Destination>,
) -> Option<()> {
    let presence_flags = input.read_byte()?;
    content.flags = ContentFlags::SENT | ContentFlags::PERSISTENT;
    content.priority = input.read_byte().filter(|priority| *priority <= MAX_PRIORITY)?;
    for half in &mut content.id {
        *half = u64::from_be_bytes(input.read_bytes(8)?.try_into().ok()?);
    }
    content.timestamp = PackedMillis::new(input.read_varint()?);
    content.time_to_live = PackedMillis::new(input.read_varint()?);
    let delay = input.read_varint()?;
    if delay > 0 {
        content.extended_mut().delay = Duration::from_millis(delay);
    }
    set_destination(&mut content.destination, &read_destination(input, hint)?);
    if presence_flags & HAS_REPLY_TO != 0 {
        content.flags |= ContentFlags::HAS_REPLY_TO;
        content.extended_mut().reply_to = Some(read_destination(input, None)?);
    }
    if presence_flags & IS_DEAD_LETTER != 0 {
        content.extended_mut().dead_letter = Some(Box::new(read_dead_letter(input)?));
    }
    if presence_flags & HAS_OPTIONAL_FIELDS != 0 {
        read_optional_fields(input, content)?;
    }
    content.fields.write_bytes(input.read_length_prefixed()?);
    let mut fields = content.fields.iter();
    while fields.remaining_len() > 0 {
        if let (FieldKey::Header(tag), _) = fields.next()? {
            content.header_mask |= 1u8.checked_shl(tag.into())?;
        }
    }
    read_body(input, content)
}

fn read_optional_fields(input: &mut ByteReader<'_>, content: &mut Content) -> Option<()> {
    loop {
        let tag = input.read_byte()?;
        if tag == END_OF_FIELDS {
            return Some(());
        }
        let bytes = input.read_length_prefixed()?;
        if let AMQP_SECTIONS | RESENT_AMQP_SECTIONS = tag {
            let sections = AmqpSections::new(bytes, tag == RESENT_AMQP_SECTIONS);
            content.extended_mut().amqp_sections = Some(sections);
        }
    }
}

pub(crate) fn write_dead_letter(output: &mut Vec<u8>, dead_letter: &DeadLetter) {
    match &dead_letter.cause {
        DeadLetterCause::TooManyDeliveries => output.write_byte(0),
        DeadLetterCause::Expired => output.write_byte(1),
        DeadLetterCause::Rejected(reason) => write_tagged(output, 2, reason.as_bytes()),
    }
    write_queue_name(output, &dead_letter.origin);
    output.write_varint(dead_letter.deliveries.into());
}

pub(crate) fn read_dead_letter(input: &mut ByteReader<'_>) -> Option<DeadLetter> {
    let cause = match input.read_byte()? {
        0 => DeadLetterCause::TooManyDeliveries,
        1 => DeadLetterCause::Expired,
        2 => DeadLetterCause::Rejected(input.read_str()?.to_owned()),
        _ => return None,
    };
    Some(DeadLetter {
        cause,
        origin: read_queue_name(input)?,
        deliveries: input.read_varint()?.try_into().ok()?,
        provenance: DeadLetterProvenance::default(),
    })
}

fn write_body(output: &mut Vec<u8>, body: Body<'_>) {
    match body {
        Body::Empty => output.write_byte(0),
        Body::Text(text) => {
            output.write_byte(1);
            output.write_bytes(text.as_bytes());
        }
        Body::Bytes(bytes) => {
            output.write_byte(2);
            output.write_bytes(bytes);
        }
        Body::Map(map) => {
            output.write_byte(3);
            for (name, item) in map {
                output.write_length_prefixed(name.as_bytes());
                write_value(output, item);
            }
        }
        Body::Stream(items) => {
            output.write_byte(4);
            items.iter().for_each(|item| write_value(output, item));
        }
    }
}

fn read_body(input: &mut ByteReader<'_>, content: &mut Content) -> Option<()> {
    let read_item =
        |input: &mut ByteReader<'_>| Some(RawValue::read_from(input)?.decode()?.into_owned());
    match input.read_byte()? {
        0 => content.payload = Payload::Empty,
        1 => content.payload.set_text(std::str::from_utf8(input.0).ok()?.into()),
        2 => content.payload.set_bytes(input.0.into()),
        3 => {
            let map =
                read_to_end(input, |input| Some((input.read_str()?.to_owned(), read_item(input)?)));
            content.payload = LargePayload::Map(map?).into();
        }
        4 => content.payload = LargePayload::Stream(read_to_end(input, read_item)?).into(),
        _ => return None,
    }
    Some(())
}

fn read_to_end<T, C: FromIterator<T>>(
    input: &mut ByteReader<'_>,
    read_item: impl Fn(&mut ByteReader<'_>) -> Option<T>,
) -> Option<C> {
    std::iter::from_fn(|| (!input.0.is_empty()).then(|| read_item(input))).collect()
}
