//! The encoding of the broker's records. `docs/store-format.md` describes the layout.

use std::num::NonZeroU64;

use smallvec::SmallVec;

use super::annotation::encode_annotation;
use super::optional_fields::{read_fields, write_field};
use crate::broker::dispatch::{OrderingKeys, UnitSequence};
use crate::message::{MAX_PRIORITY, Message, codec};
use crate::names::{Destination, QueueName, SubscriptionName};
use crate::selector::Selector;
use crate::settings::ResolvedPolicy;
use crate::store::{EntryId, FrameBuilder};
use crate::util::varint::{ByteReader, ByteWriter};

/// The delivery count of a message that an automatic acknowledgement has settled.
pub(in crate::broker) const CONSUMED_COUNT: u32 = u32::MAX;
/// Recovery searches a record's list of per-copy keys once for each copy, so that list is short.
const MAX_COPIES_WITH_KEYS: usize = 64;

/// No queue allocates a sequence this high.
const MAX_SEQUENCE: u64 = 1 << 58;

const MESSAGE_TAG: u8 = 0;
const QUEUE_TAG: u8 = 1;
const SUBSCRIPTION_TAG: u8 = 2;
const DUPLICATE_KEY_TAG: u8 = 3;
const PARKED_UNIT_TAG: u8 = 4;
/// These records are a length-prefixed key, a varint and optional fields.
const PAUSED_TAG: u8 = 5;
const TIMED_DUPLICATE_KEY_TAG: u8 = 6;
const SUPERSEDED_TAG: u8 = 7;
const DEAD_VALUE_TAG: u8 = 8;

const DELAY_LENGTH_FIELD: u8 = 0;
const ORIGIN_FIELD: u8 = 1;
const REDRIVEN_FIELD: u8 = 2;

const NO_LAST_VALUE_TAG: u8 = 0;
/// A last-value key without its property's name. It is ignored, since the policy may have changed.
const LAST_VALUE_KEY_TAG: u8 = 1;
const LAST_VALUE_PROPERTY_TAG: u8 = 2;

bitflags::bitflags! {
    /// The optional fields that a message record has.
    #[derive(Clone, Copy)]
    struct RecordFields: u8 {
        const EXPIRY = 1;
        const DELAY = 1 << 1;
        const UNIT = 1 << 2;
        const GROUP = 1 << 3;
        const CLOSES_GROUP = 1 << 4;
        const COPY_KEYS = 1 << 5;
        const OPTIONAL_FIELDS = 1 << 6;
    }
}

pub(in crate::broker) enum Record<'a> {
    Message(MessageSummary<'a>),
    Queue(QueueName),
    Subscription(SubscriptionRecord),
    QueueState(QueueStateRecord<'a>),
}

#[derive(Clone, Copy)]
pub(in crate::broker) enum QueueStateRecord<'a> {
    DuplicateKey {
        key: &'a str,
        inserted_at_millis: Option<u64>,
    },
    ParkedUnit(&'a str),
    Paused,
    /// A later value with `key` arrived while the message `store_id` was in flight.
    Superseded {
        key: &'a str,
        store_id: NonZeroU64,
    },
    /// The latest value with `key` is the dead letter that had the arrival `sequence`.
    DeadValue {
        key: &'a str,
        sequence: u64,
    },
}

impl<'a> QueueStateRecord<'a> {
    pub(super) fn write_to(self, frame: &mut FrameBuilder<'_>, owner: u64) -> EntryId {
        let (tag, key, number) = match self {
            Self::ParkedUnit(unit) => {
                return frame.put_entries(
                    &[owner],
                    &[&[PARKED_UNIT_TAG], unit.as_bytes()].concat(),
                    |_| (),
                );
            }
            Self::DuplicateKey { key, inserted_at_millis } => {
                (TIMED_DUPLICATE_KEY_TAG, key, inserted_at_millis.unwrap_or(0))
            }
            Self::Paused => (PAUSED_TAG, "", 0),
            Self::Superseded { key, store_id } => (SUPERSEDED_TAG, key, store_id.get()),
            Self::DeadValue { key, sequence } => (DEAD_VALUE_TAG, key, sequence),
        };
        let mut metadata = SmallVec::<u8, 64>::new();
        metadata.write_byte(tag);
        metadata.write_length_prefixed(key.as_bytes());
        metadata.write_varint(number);
        frame.put_entries(&[owner], &metadata, |_| ())
    }

    fn read_from(input: &mut ByteReader<'a>, tag: u8) -> Option<Self> {
        match tag {
            DUPLICATE_KEY_TAG => {
                return Some(Self::DuplicateKey {
                    key: str::from_utf8(input.0).ok()?,
                    inserted_at_millis: None,
                });
            }
            PARKED_UNIT_TAG => return Some(Self::ParkedUnit(str::from_utf8(input.0).ok()?)),
            _ => {}
        }
        let key = input.read_str()?;
        let number = input.read_varint()?;
        Some(match tag {
            PAUSED_TAG => Self::Paused,
            TIMED_DUPLICATE_KEY_TAG => Self::DuplicateKey { key, inserted_at_millis: Some(number) },
            SUPERSEDED_TAG => Self::Superseded { key, store_id: NonZeroU64::new(number)? },
            DEAD_VALUE_TAG => Self::DeadValue { key, sequence: number },
            _ => return None,
        })
    }
}

/// A durable subscription's definition.
pub(crate) struct SubscriptionRecord {
    pub name: SubscriptionName,
    pub topic: Destination,
    pub selector: Option<Selector>,
    pub is_shared: bool,
    pub is_no_local: bool,
}

/// What a queue needs to hold a message without its body. Times are Unix milliseconds, or zero.
#[derive(Default)]
pub(in crate::broker) struct MessageSummary<'a> {
    pub priority: u8,
    pub size: u32,
    pub expires_at: u64,
    pub delayed_until: u64,
    pub delay_millis: Option<u64>,
    /// For a dead letter: its origin's encoded name, and the highest sequence that it had there.
    pub origin: Option<(&'a [u8], u64)>,
    pub is_redrive: bool,
    pub keys: OrderingKeys<'a>,
    pub unit_sequence: Option<UnitSequence>,
    /// The name of the last-value property when the message was stored, and its value.
    last_value: Option<(&'a str, &'a str)>,
}

impl MessageSummary<'_> {
    /// Copies the stored last-value key to `keys`, if `policy` still names the same property.
    #[inline]
    pub fn apply_last_value(&mut self, policy: &ResolvedPolicy) {
        if let Some((property, key)) = self.last_value
            && policy.last_value_property.0.as_deref() == Some(property)
        {
            self.keys.last_value = Some(key.into());
        }
    }
}

/// One queue's copy of a message that is being written.
pub(in crate::broker) struct MessageCopy<'a> {
    pub owner: u64,
    pub policy: &'a ResolvedPolicy,
    pub unit_sequence: Option<UnitSequence>,
    /// Receives the copy's id in the store.
    pub store_id: &'a mut Option<NonZeroU64>,
}

pub(in crate::broker) fn convert_to_entry_id(store_id: NonZeroU64) -> EntryId {
    EntryId::new(store_id.get()).expect("store_id is not zero")
}

/// Returns the approximate number of bytes that a message adds to the store.
pub(in crate::broker) fn estimate_stored_size(
    message_size: usize,
    destination: &Destination,
    copy_count: usize,
) -> u32 {
    let size = message_size + destination.name().len() + 64 + 16 * copy_count;
    size.try_into().unwrap_or(u32::MAX)
}

pub(super) fn write_queue(frame: &mut FrameBuilder<'_>, name: &QueueName) -> EntryId {
    let mut metadata = vec![QUEUE_TAG];
    codec::write_queue_name(&mut metadata, name);
    frame.put_entries(&[0], &metadata, |_| ())
}

pub(super) fn write_subscription(
    frame: &mut FrameBuilder<'_>,
    record: &SubscriptionRecord,
) -> EntryId {
    let mut metadata = vec![SUBSCRIPTION_TAG, record.is_shared.into(), record.is_no_local.into()];
    codec::write_queue_name(&mut metadata, &QueueName::Durable(record.name.clone()));
    codec::write_destination(&mut metadata, &record.topic);
    let selector = record.selector.as_ref().map_or("", Selector::as_str);
    metadata.write_length_prefixed(selector.as_bytes());
    frame.put_entries(&[0], &metadata, |_| ())
}

/// The origin of a message that the broker moves.
#[derive(Clone, Copy)]
pub(in crate::broker) struct MoveSource {
    pub store_id: Option<NonZeroU64>,
    pub is_redrive: bool,
}

/// Returns the approximate number of bytes that a move by reference adds to the store.
pub(in crate::broker) fn estimate_move_size(message: &Message) -> u32 {
    let key_bytes: usize =
        [message.unit_of_order(), message.group()].into_iter().flatten().map(str::len).sum();
    // The origin's name is in the annotation and in the summary.
    (2 * encode_annotation(message).len() + key_bytes + 64).try_into().unwrap_or(u32::MAX)
}

/// Writes the body of `message` once for all of `copies`. A move has one copy, and refers to the
/// body of its `source` if that is stored.
pub(in crate::broker) fn write_message(
    frame: &mut FrameBuilder<'_>,
    message: &Message,
    copies: &mut [MessageCopy<'_>],
    source: Option<MoveSource>,
) {
    let has_copy_keys = copies
        .iter()
        .any(|copy| copy.unit_sequence.is_some() || copy.policy.last_value_property.0.is_some());
    let chunk_size = if has_copy_keys { MAX_COPIES_WITH_KEYS } else { usize::MAX };
    for copies in copies.chunks_mut(chunk_size) {
        let mut metadata = SmallVec::<u8, 64>::new();
        write_summary(
            &mut metadata,
            message,
            copies[0].policy,
            has_copy_keys,
            source.is_some_and(|source| source.is_redrive),
        );
        if has_copy_keys {
            for copy in &*copies {
                write_copy_keys(&mut metadata, message, copy);
            }
        }
        let owners: SmallVec<u64, 8> = copies.iter().map(|copy| copy.owner).collect();
        let source_id = source.and_then(|source| source.store_id).map(convert_to_entry_id);
        let first_id = source_id
            .and_then(|source_id| frame.move_entry(source_id, owners[0], &metadata))
            .unwrap_or_else(|| {
                frame.put_entries(&owners, &metadata, |output| {
                    codec::encode_message(message, output)
                })
            });
        if source.is_some() {
            frame.set_annotation(first_id, &encode_annotation(message));
        }
        for (copy, id) in copies.iter_mut().zip(first_id.get()..) {
            *copy.store_id = NonZeroU64::new(id);
        }
    }
}

fn write_summary(
    output: &mut impl ByteWriter,
    message: &Message,
    policy: &ResolvedPolicy,
    has_copy_keys: bool,
    is_redrive: bool,
) {
    let keys = OrderingKeys::from_message(message, policy);
    let optional_fields = encode_optional_fields(message, is_redrive);
    let mut fields = RecordFields::empty();
    fields.set(RecordFields::EXPIRY, message.expiration_millis() != 0);
    fields.set(RecordFields::DELAY, message.delay_millis() != 0);
    fields.set(RecordFields::UNIT, keys.unit.is_some());
    fields.set(RecordFields::GROUP, keys.group.is_some());
    fields.set(RecordFields::CLOSES_GROUP, keys.closes_group);
    fields.set(RecordFields::COPY_KEYS, has_copy_keys);
    fields.set(RecordFields::OPTIONAL_FIELDS, !optional_fields.is_empty());
    output.write_bytes(&[MESSAGE_TAG, fields.bits(), message.priority()]);
    output.write_varint(message.size() as u64);
    if fields.contains(RecordFields::EXPIRY) {
        output.write_varint(message.expiration_millis());
    }
    if fields.contains(RecordFields::DELAY) {
        output.write_varint(message.timestamp_millis() + message.delay_millis());
    }
    for name in [keys.unit, keys.group].into_iter().flatten() {
        output.write_length_prefixed(name.as_bytes());
    }
    if !optional_fields.is_empty() {
        output.write_length_prefixed(&optional_fields);
    }
}

fn encode_optional_fields(message: &Message, is_redrive: bool) -> Vec<u8> {
    let mut output = Vec::new();
    if message.delay_millis() != 0 {
        write_field(&mut output, DELAY_LENGTH_FIELD, |field| {
            field.write_varint(message.delay_millis())
        });
    }
    if let Some(dead_letter) = message.dead_letter_info()
        && let Some(arrival_sequence) = dead_letter.provenance.arrival_sequence
    {
        let unit_sequence =
            dead_letter.provenance.unit_sequence_bits.and_then(UnitSequence::from_bits);
        write_field(&mut output, ORIGIN_FIELD, |field| {
            field.write_varint(
                arrival_sequence.max(unit_sequence.map_or(0, UnitSequence::sequence)),
            );
            codec::write_queue_name(field, &dead_letter.origin);
        });
    }
    if is_redrive {
        write_field(&mut output, REDRIVEN_FIELD, |_| ());
    }
    output
}

fn write_copy_keys(output: &mut impl ByteWriter, message: &Message, copy: &MessageCopy<'_>) {
    output.write_varint(copy.owner);
    output.write_varint(copy.unit_sequence.map_or(0, UnitSequence::to_bits));
    let property = copy.policy.last_value_property.0.as_deref();
    match property.zip(OrderingKeys::from_message(message, copy.policy).last_value) {
        Some((property, key)) => {
            output.write_byte(LAST_VALUE_PROPERTY_TAG);
            output.write_length_prefixed(property.as_bytes());
            output.write_length_prefixed(key.as_bytes());
        }
        None => output.write_byte(NO_LAST_VALUE_TAG),
    }
}

/// Decodes the record that `owner` has in an entry's `metadata`, or returns `None` if it is invalid.
#[inline]
pub(in crate::broker) fn read_record(metadata: &[u8], owner: u64) -> Option<Record<'_>> {
    let input = &mut ByteReader(metadata);
    Some(match input.read_byte()? {
        MESSAGE_TAG => Record::Message(read_summary(input, owner)?),
        QUEUE_TAG => Record::Queue(codec::read_queue_name(input)?),
        SUBSCRIPTION_TAG => Record::Subscription(read_subscription(input)?),
        tag => Record::QueueState(QueueStateRecord::read_from(input, tag)?),
    })
}

fn read_subscription(input: &mut ByteReader<'_>) -> Option<SubscriptionRecord> {
    let is_shared = input.read_byte()? == 1;
    let is_no_local = input.read_byte()? == 1;
    let QueueName::Durable(name) = codec::read_queue_name(input)? else {
        return None;
    };
    let topic = codec::read_destination(input, None)?;
    // The selector met the limits when it was stored. Lowering them must not make a store unreadable.
    let selector = Selector::parse_with_limits(input.read_str()?, usize::MAX, usize::MAX).ok()?;
    Some(SubscriptionRecord {
        name,
        topic,
        selector: (!selector.selects_all()).then_some(selector),
        is_shared,
        is_no_local,
    })
}

#[inline]
fn read_summary<'a>(input: &mut ByteReader<'a>, owner: u64) -> Option<MessageSummary<'a>> {
    let fields = RecordFields::from_bits(input.read_byte()?)?;
    let mut summary = MessageSummary {
        priority: input.read_byte().filter(|priority| *priority <= MAX_PRIORITY)?,
        size: input.read_varint()?.try_into().ok()?,
        ..MessageSummary::default()
    };
    if fields.contains(RecordFields::EXPIRY) {
        summary.expires_at = input.read_varint()?;
    }
    if fields.contains(RecordFields::DELAY) {
        summary.delayed_until = input.read_varint()?;
    }
    if fields.contains(RecordFields::UNIT) {
        summary.keys.unit = Some(input.read_str()?);
    }
    if fields.contains(RecordFields::GROUP) {
        summary.keys.group = Some(input.read_str()?);
    }
    summary.keys.closes_group = fields.contains(RecordFields::CLOSES_GROUP);
    if fields.contains(RecordFields::OPTIONAL_FIELDS) {
        read_fields(input.read_length_prefixed()?, |tag, field| {
            match tag {
                DELAY_LENGTH_FIELD => summary.delay_millis = Some(field.read_varint()?),
                ORIGIN_FIELD => {
                    let sequence =
                        field.read_varint().filter(|sequence| *sequence < MAX_SEQUENCE)?;
                    summary.origin = Some((field.0, sequence));
                }
                REDRIVEN_FIELD => summary.is_redrive = true,
                _ => {}
            }
            Some(())
        })?;
    }
    while !input.0.is_empty() {
        let copy_owner = input.read_varint()?;
        let sequence_bits = input.read_varint()?;
        let last_value = match input.read_byte()? {
            LAST_VALUE_PROPERTY_TAG => Some((input.read_str()?, input.read_str()?)),
            LAST_VALUE_KEY_TAG => input.read_str().map(|_| None)?,
            _ => None,
        };
        if copy_owner == owner {
            summary.unit_sequence =
                (sequence_bits != 0).then_some(UnitSequence::from_bits(sequence_bits)?);
            summary.last_value = last_value;
        }
    }
    Some(summary)
}
