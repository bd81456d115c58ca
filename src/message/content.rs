//! The headers, properties and body that all clones of a message share.

use std::collections::{BTreeMap, HashSet};
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use super::allocation::{get_allocation_bytes, get_arc_bytes, get_destination_bytes};
use super::body::{MAX_POOLED_BYTES, Payload};
use super::fields::{FieldKey, Fields, Header};
use super::{AmqpSections, DeadLetter, Value};
use crate::names::Destination;

/// Above this size of the field buffer, a set of hashes detects duplicate property names.
const MAX_SCANNED_BYTES: usize = 128;

bitflags::bitflags! {
    #[derive(Clone, Copy, Default)]
    pub(super) struct ContentFlags: u16 {
        /// The send headers are valid, and the `HAS_EXPLICIT_*` flags no longer apply.
        const SENT = 1;
        const PERSISTENT = 1 << 1;
        const HAS_EXPLICIT_PRIORITY = 1 << 2;
        const HAS_EXPLICIT_MODE = 1 << 3;
        const HAS_EXPLICIT_TIME_TO_LIVE = 1 << 4;
        const HAS_EXPLICIT_DELAY = 1 << 5;
        /// The Unit-of-Order is the default of the producer or the factory.
        const HAS_DEFAULT_UNIT = 1 << 6;
        const HAS_REPLY_TO = 1 << 7;
        /// While `SENT` is set: the priority before the send, which a failed send restores.
        const ORIGINAL_PRIORITY = 0xf << Self::PRIORITY_SHIFT;
    }
}

impl ContentFlags {
    const PRIORITY_SHIFT: u16 = 8;

    #[inline]
    pub(super) fn from_original_priority(priority: u8) -> Self {
        Self::from_bits_retain(u16::from(priority) << Self::PRIORITY_SHIFT)
            & Self::ORIGINAL_PRIORITY
    }

    pub(super) fn original_priority(self) -> u8 {
        ((self & Self::ORIGINAL_PRIORITY).bits() >> Self::PRIORITY_SHIFT) as u8
    }
}

/// A 48-bit millisecond count. It covers 8,900 years and keeps [`Content`] within 128 bytes.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(2))]
pub(super) struct PackedMillis {
    low: u32,
    high: u16,
}

impl PackedMillis {
    #[inline]
    pub(super) fn new(millis: u64) -> Self {
        let millis = millis.min((1 << 48) - 1);
        Self { low: millis as u32, high: (millis >> 32) as u16 }
    }

    #[inline]
    pub(super) fn get(self) -> u64 {
        u64::from(self.high) << 32 | u64::from(self.low)
    }
}

#[derive(Clone, Default)]
pub(super) struct Content {
    pub id: [u64; 2],
    pub timestamp: PackedMillis,
    /// Zero if the message never expires.
    pub time_to_live: PackedMillis,
    pub flags: ContentFlags,
    pub priority: u8,
    /// One bit for each [`Header`] that is present in `fields`.
    pub header_mask: u8,
    /// Valid while `SENT` is set. Pooled content retains it, so that producers and consumers do not
    /// contend on the destination's reference count for every message.
    pub destination: Option<Destination>,
    pub payload: Payload,
    pub fields: Fields,
    pub extended: Option<Box<ExtendedHeaders>>,
    pub queued_copy_count: QueuedCopyCount,
}

/// The number of queue entries that share one charge for the content.
#[derive(Default)]
pub(super) struct QueuedCopyCount(pub AtomicU32);

/// A clone of the content is a new allocation, which no queue references.
impl Clone for QueuedCopyCount {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// Headers that few messages have, boxed to keep [`Content`] small.
#[derive(Clone, Default)]
pub(super) struct ExtendedHeaders {
    pub delay: Duration,
    /// The part of `delay` that had elapsed when the server received the message.
    pub elapsed_delay_nanos: u64,
    pub amqp_sections: Option<AmqpSections>,
    /// Valid while `HAS_REPLY_TO` is set.
    pub reply_to: Option<Destination>,
    pub dead_letter: Option<Box<DeadLetter>>,
    /// Maps the name of each invalid property to the reason. A send returns the first as its error.
    pub invalid_properties: BTreeMap<String, &'static str>,
    #[expect(
        clippy::box_collection,
        reason = "rarely used, and unboxed it would double the size of this struct"
    )]
    pub name_hashes: Option<Box<HashSet<u64, foldhash::fast::RandomState>>>,
}

impl ExtendedHeaders {
    #[inline(never)]
    fn get_allocated_bytes(&self, destination: Option<&Destination>) -> usize {
        // An AMQP sender can name a destination in each message, so that name may not be shared.
        let amqp_bytes = self.amqp_sections.as_ref().map_or(0, |sections| {
            sections.get_allocated_bytes() + destination.map_or(0, get_destination_bytes)
        });
        get_allocation_bytes(size_of::<Self>())
            + self.reply_to.as_ref().map_or(0, get_destination_bytes)
            + self.dead_letter.as_deref().map_or(0, DeadLetter::get_allocated_bytes)
            + amqp_bytes
    }
}

impl Content {
    /// Excludes a destination that the messages of one producer share.
    #[inline(always)]
    pub(super) fn get_allocated_bytes(&self) -> usize {
        get_arc_bytes(size_of::<Self>())
            + self.payload.get_allocated_bytes()
            + self.fields.get_allocated_bytes()
            + self
                .extended
                .as_deref()
                .map_or(0, |extended| extended.get_allocated_bytes(self.destination.as_ref()))
    }

    /// Clears the content for reuse, retaining small buffers. Returns its memory usage in bytes.
    #[inline]
    pub(super) fn reset(&mut self) -> usize {
        self.time_to_live = PackedMillis::default();
        self.flags = ContentFlags::empty();
        self.header_mask = 0;
        self.queued_copy_count = QueuedCopyCount::default();
        if let Some(extended) = &mut self.extended {
            **extended = ExtendedHeaders {
                reply_to: extended.reply_to.take(),
                ..ExtendedHeaders::default()
            };
        }
        size_of::<Self>() + self.fields.clear(MAX_POOLED_BYTES) + self.payload.clear()
    }

    pub(super) fn extended_mut(&mut self) -> &mut ExtendedHeaders {
        self.extended.get_or_insert_default()
    }

    #[inline]
    pub(super) fn has_header(&self, header: Header) -> bool {
        self.header_mask & (1 << header as u8) != 0
    }

    #[inline]
    pub(super) fn get_header(&self, header: Header) -> Option<&[u8]> {
        if !self.has_header(header) {
            return None;
        }
        self.fields.get(header.into()).map(|value| value.bytes)
    }

    #[inline]
    pub(super) fn get_text_header(&self, header: Header) -> Option<&str> {
        std::str::from_utf8(self.get_header(header)?).ok()
    }

    #[inline(always)]
    pub(super) fn set_header(&mut self, header: Header, value: &Value<'_>) {
        self.remove_header(header);
        self.fields.push(header.into(), value);
        self.header_mask |= 1 << header as u8;
    }

    #[inline]
    pub(super) fn remove_header(&mut self, header: Header) {
        if self.has_header(header) {
            self.fields.remove(header.into());
            self.header_mask &= !(1 << header as u8);
        }
    }

    #[inline(always)]
    pub(super) fn set_property(&mut self, name: &str, value: &Value<'_>) {
        if !self.fields.as_bytes().is_empty() || self.extended.is_some() {
            self.remove_existing_property(name);
        }
        if !matches!(value, Value::Null) {
            self.fields.push(name.into(), value);
        }
    }

    fn remove_existing_property(&mut self, name: &str) {
        if let Some(extended) = &mut self.extended {
            extended.invalid_properties.remove(name);
        }
        let has_hashes =
            self.extended.as_ref().is_some_and(|extended| extended.name_hashes.is_some());
        let uses_hashes = has_hashes || self.fields.as_bytes().len() > MAX_SCANNED_BYTES;
        if !(uses_hashes && self.insert_name_hash(name)) {
            self.fields.remove(name.into());
        }
    }

    /// Returns `true` if `name` is definitely not present. The set makes setting n properties O(n).
    fn insert_name_hash(&mut self, name: &str) -> bool {
        let hashes = self.extended.get_or_insert_default().name_hashes.get_or_insert_with(|| {
            let mut hashes = Box::new(HashSet::with_capacity_and_hasher(
                56,
                foldhash::fast::RandomState::default(),
            ));
            for (key, _) in self.fields.iter() {
                if let FieldKey::Name(name) = key {
                    hashes.insert(hashes.hasher().hash_one(name));
                }
            }
            hashes
        });
        hashes.insert(hashes.hasher().hash_one(name.as_bytes()))
    }

    /// Turns sent content into unsent content, so that it can be sent as a new message.
    #[cold]
    pub(super) fn clear_send_headers(&mut self) {
        self.flags &= ContentFlags::HAS_REPLY_TO;
        // The key identifies the earlier send; with it, the next send would be discarded as a
        // duplicate.
        self.remove_header(Header::DuplicateKey);
        self.remove_header(Header::ForeignId);
        self.remove_header(Header::Transaction);
        if let Some(extended) = &mut self.extended {
            extended.delay = Duration::ZERO;
            extended.dead_letter = None;
        }
    }
}

/// Assigns `destination` to `target`, skipping the reference count update if it is already there.
#[inline]
pub(super) fn set_destination(target: &mut Option<Destination>, destination: &Destination) {
    if !target.as_ref().is_some_and(|current| current.is_same_allocation(destination)) {
        *target = Some(destination.clone());
    }
}
