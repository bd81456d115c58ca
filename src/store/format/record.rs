//! The records of a frame, which describe its changes to entries.

use super::body::{self, BodyRole};
use crate::util::varint::{ByteReader, ByteWriter};
use std::num::NonZeroU64;
use std::ops::Range;

const PUT: u8 = 1;
const COPY: u8 = 2;
const DELIVERY_STATE: u8 = 3;
const REMOVE: u8 = 4;
// This kind and all higher kinds have length-prefixed content, which may end with optional fields.
const RETRY_STATE: u8 = 5;
const BODY: u8 = 6;
const LINK: u8 = 7;
/// A reader skips the records from this kind on that it does not know.
const FIRST_OPTIONAL_KIND: u8 = 128;

/// An upper bound on the size of an entry's records, apart from its `meta`.
pub(crate) const ENTRY_OVERHEAD_BYTES: u32 = 40;
/// An upper bound on the size of the records that describe and link a body.
const LINK_OVERHEAD_BYTES: u32 = 24;
pub(crate) const MAX_ID: u64 = 1 << 62;

/// Identifies an entry. Ids ascend in append order, and an id that reached the disk is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct EntryId(NonZeroU64);

impl EntryId {
    pub(crate) fn new(id: u64) -> Option<Self> {
        NonZeroU64::new(id).map(Self)
    }

    pub(crate) fn get(self) -> u64 {
        self.0.get()
    }

    pub(in crate::store) fn from_nonzero(id: u64) -> Self {
        Self::new(id).expect("entry id must be at least 1, got 0")
    }
}

/// The mutable part of an entry. The store does not interpret it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DeliveryState {
    pub(crate) delivery_count: u32,
    /// Unix milliseconds, or 0 if no retry is scheduled.
    pub(crate) retry_at_millis: u64,
    /// The original length of the wait that ends at `retry_at_millis`, or 0 if it is unknown.
    pub(crate) retry_delay_millis: u64,
}

#[inline(always)]
fn read_id(bytes: &mut ByteReader<'_>) -> Option<u64> {
    bytes.read_varint().filter(|id| (1..MAX_ID).contains(id))
}

#[inline]
fn read_delivery_state(bytes: &mut ByteReader<'_>) -> Option<DeliveryState> {
    Some(DeliveryState {
        delivery_count: bytes.read_varint()?.try_into().ok()?,
        retry_at_millis: bytes.read_varint()?,
        retry_delay_millis: 0,
    })
}

/// One entry of a put or a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct EntryRecord {
    pub(crate) id: u64,
    pub(crate) owner: u64,
    pub(crate) delivery_state: DeliveryState,
}

/// A reference from an entry to a body in the same frame or an earlier frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BodyLink {
    pub(crate) role: BodyRole,
    pub(crate) position: u64,
    /// The entry's share of the size of a copy of the body. It is never 0.
    pub(crate) live_bytes: u32,
}

impl BodyLink {
    /// Creates a link that accounts for `body_bytes` of the body at `position`.
    pub(crate) fn new(role: BodyRole, position: u64, body_bytes: usize) -> Self {
        let body_bytes = u32::try_from(body_bytes).unwrap_or(u32::MAX);
        Self { role, position, live_bytes: body_bytes.saturating_add(LINK_OVERHEAD_BYTES) }
    }
}

/// Writes the records of one frame.
#[derive(Default)]
pub(crate) struct RecordWriter {
    bytes: Vec<u8>,
    /// The last id in the current remove record, if that record is not yet terminated.
    last_removed_id: Option<u64>,
}

impl RecordWriter {
    pub(crate) fn write_put(
        &mut self,
        first_id: u64,
        owners: &[u64],
        meta: &[u8],
        payload_len: u64,
    ) {
        self.start_record(PUT, &[first_id, owners.len() as u64]);
        self.write_varints(owners);
        self.write_body_description(meta, payload_len);
    }

    pub(crate) fn write_copy(&mut self, entries: &[EntryRecord], meta: &[u8], payload_len: u64) {
        self.start_record(COPY, &[entries.len() as u64]);
        for &EntryRecord { id, owner, delivery_state: state } in entries {
            self.write_varints(&[id, owner, state.delivery_count.into(), state.retry_at_millis]);
        }
        self.write_body_description(meta, payload_len);
        for entry in entries.iter().filter(|entry| entry.delivery_state.retry_delay_millis != 0) {
            self.write_delivery_state(entry.id, entry.delivery_state);
        }
    }

    pub(crate) fn write_delivery_state(&mut self, id: u64, state: DeliveryState) {
        let DeliveryState { delivery_count, retry_at_millis, retry_delay_millis } = state;
        let numbers = [id, delivery_count.into(), retry_at_millis, retry_delay_millis];
        match retry_delay_millis {
            0 => self.start_record(DELIVERY_STATE, &numbers[..3]),
            _ => self.write_extensible_record(RETRY_STATE, &numbers),
        }
    }

    pub(crate) fn write_body(&mut self, payload_len: u64) {
        self.write_extensible_record(BODY, &[payload_len]);
    }

    pub(crate) fn write_link(&mut self, id: u64, link: BodyLink) {
        self.write_extensible_record(
            LINK,
            &[id, link.role as u64, link.position, link.live_bytes.into()],
        );
    }

    /// Consecutive removals share a record, which stores each id as a zigzag-encoded delta.
    pub(crate) fn write_remove(&mut self, id: u64) {
        let previous_id = self.last_removed_id.replace(id).unwrap_or_else(|| {
            self.bytes.push(REMOVE);
            0
        });
        let delta = id.wrapping_sub(previous_id) as i64;
        if delta != 0 {
            self.write_varints(&[((delta << 1) ^ (delta >> 63)) as u64]);
        }
    }

    pub(crate) fn finish(&mut self) -> &[u8] {
        if self.last_removed_id.take().is_some() {
            self.bytes.push(0);
        }
        &self.bytes
    }

    pub(crate) fn clear(&mut self) {
        self.last_removed_id = None;
        clear_buffer(&mut self.bytes);
    }

    fn start_record(&mut self, kind: u8, numbers: &[u64]) {
        self.finish();
        self.bytes.push(kind);
        self.write_varints(numbers);
    }

    /// `numbers` must encode to less than 128 bytes, so that the length prefix is one byte.
    fn write_extensible_record(&mut self, kind: u8, numbers: &[u64]) {
        self.start_record(kind, &[0]);
        let content_start = self.bytes.len();
        self.write_varints(numbers);
        self.bytes[content_start - 1] = (self.bytes.len() - content_start) as u8;
    }

    fn write_body_description(&mut self, meta: &[u8], payload_len: u64) {
        self.bytes.write_varint(payload_len);
        self.bytes.write_length_prefixed(meta);
    }

    #[inline]
    fn write_varints(&mut self, numbers: &[u64]) {
        for &number in numbers {
            self.bytes.write_varint(number);
        }
    }
}

/// Clears `buffer`, and frees its memory if a large frame grew it past `MAX_RETAINED_BYTES`.
#[inline]
pub(crate) fn clear_buffer(buffer: &mut Vec<u8>) {
    const MAX_RETAINED_BYTES: usize = 1 << 20;
    buffer.clear();
    if buffer.capacity() > MAX_RETAINED_BYTES {
        *buffer = Vec::new();
    }
}

pub(crate) enum Record<'a> {
    Put(PutRecord<'a>),
    /// The position and the payload length of a body that only links refer to.
    Body(u64, u32),
    Link(u64, BodyLink),
    DeliveryState(u64, DeliveryState),
    Remove(u64),
}

/// A body and the entries that share it, which are either new or copied by compaction.
#[derive(Clone, Copy)]
pub(crate) struct PutRecord<'a> {
    /// The position of the body in the log.
    pub(crate) body_position: u64,
    pub(crate) payload_len: u32,
    pub(crate) meta: &'a [u8],
    pub(crate) first_id: u64,
    pub(crate) entries: EntryIter<'a>,
}

impl PutRecord<'_> {
    /// Returns each entry's share of the size of a copy of this put. The value is an overestimate,
    /// so that a log that was just compacted never qualifies for compaction again.
    #[inline]
    pub(crate) fn get_live_bytes_per_entry(&self) -> u32 {
        let shared_bytes = body::get_size(self.payload_len) + self.meta.len() as u64;
        let bytes_per_entry = shared_bytes.div_ceil(self.entries.remaining_count);
        u32::try_from(bytes_per_entry + u64::from(ENTRY_OVERHEAD_BYTES)).unwrap_or(u32::MAX)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct EntryIter<'a> {
    bytes: ByteReader<'a>,
    remaining_count: u64,
    /// `Some` for new entries, whose ids are consecutive. Each copied entry stores its own id.
    next_id: Option<u64>,
}

impl Iterator for EntryIter<'_> {
    type Item = EntryRecord;

    #[inline(always)]
    fn next(&mut self) -> Option<EntryRecord> {
        let remaining_count = self.remaining_count.checked_sub(1)?;
        let bytes = &mut self.bytes;
        let id = self.next_id.or_else(|| read_id(bytes))?;
        let mut entry = EntryRecord { id, owner: bytes.read_varint()?, ..EntryRecord::default() };
        match &mut self.next_id {
            Some(next_id) => *next_id += 1,
            None => entry.delivery_state = read_delivery_state(bytes)?,
        }
        self.remaining_count = remaining_count;
        Some(entry)
    }
}

/// Reads the records of one frame, and stops at the first that is malformed.
#[derive(Clone)]
pub(crate) struct RecordReader<'a> {
    bytes: ByteReader<'a>,
    /// The positions of the bodies of the unread records.
    bodies: Range<u64>,
    are_copies: bool,
    /// Ids must ascend within a frame.
    last_id: u64,
}

impl<'a> RecordReader<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8], bodies: Range<u64>) -> Self {
        Self {
            bytes: ByteReader(bytes),
            bodies,
            are_copies: bytes.first() == Some(&COPY),
            last_id: 0,
        }
    }

    /// Whether compaction wrote this frame, which then holds no new entries.
    pub(crate) fn are_copies(&self) -> bool {
        self.are_copies
    }

    /// Calls `visit` for each record. Returns `false` if a record is malformed or a body has no record.
    #[inline(always)]
    pub(crate) fn for_each(mut self, mut visit: impl FnMut(Record<'a>)) -> bool {
        while !self.bytes.0.is_empty() {
            if self.read_record(&mut visit).is_none() {
                return false;
            }
        }
        self.bodies.is_empty()
    }

    pub(crate) fn iterate_puts(mut self) -> impl Iterator<Item = PutRecord<'a>> {
        std::iter::from_fn(move || self.read_next_put())
    }

    /// Returns the position and the payload length of each body.
    pub(crate) fn collect_bodies(self) -> Vec<(u64, u32)> {
        let mut bodies = Vec::new();
        self.for_each(|record| match record {
            Record::Put(put) => bodies.push((put.body_position, put.payload_len)),
            Record::Body(position, payload_len) => bodies.push((position, payload_len)),
            _ => {}
        });
        bodies
    }

    pub(crate) fn read_next_put(&mut self) -> Option<PutRecord<'a>> {
        let mut next_put = None;
        while next_put.is_none() {
            self.read_record(&mut |record| {
                if let Record::Put(put) = record {
                    next_put = Some(put);
                }
            })?;
        }
        next_put
    }

    #[inline(always)]
    fn read_record(&mut self, visit: &mut impl FnMut(Record<'a>)) -> Option<()> {
        match (self.bytes.read_byte()?, self.are_copies) {
            (PUT, false) | (COPY, true) => visit(Record::Put(self.read_put()?)),
            (DELIVERY_STATE, false) => visit(Record::DeliveryState(
                self.bytes.read_varint()?,
                read_delivery_state(&mut self.bytes)?,
            )),
            (REMOVE, false) => {
                let mut id = 0_u64;
                while let delta @ 1.. = self.bytes.read_varint()? {
                    id = id.wrapping_add((delta >> 1) ^ (delta & 1).wrapping_neg());
                    visit(Record::Remove(id));
                }
            }
            (kind @ RETRY_STATE.., _) => self.read_extensible_record(kind, visit)?,
            _ => return None,
        }
        Some(())
    }

    fn read_extensible_record(
        &mut self,
        kind: u8,
        visit: &mut impl FnMut(Record<'a>),
    ) -> Option<()> {
        let fields = &mut ByteReader(self.bytes.read_length_prefixed()?);
        match kind {
            RETRY_STATE => {
                let id = fields.read_varint()?;
                let mut state = read_delivery_state(fields)?;
                state.retry_delay_millis = fields.read_varint()?;
                visit(Record::DeliveryState(id, state));
            }
            BODY => {
                let payload_len = fields.read_varint()?.try_into().ok()?;
                visit(Record::Body(self.consume_body(payload_len)?, payload_len));
            }
            LINK => {
                let id = fields.read_varint()?;
                let role = *BodyRole::ALL.get(usize::from(fields.read_byte()?))?;
                let position = fields.read_varint()?;
                let live_bytes = fields.read_varint()?.try_into().ok()?;
                if live_bytes == 0 || position > self.bodies.end - body::get_size(0) {
                    return None;
                }
                visit(Record::Link(id, BodyLink { role, position, live_bytes }));
            }
            FIRST_OPTIONAL_KIND.. => {}
            _ => return None,
        }
        Some(())
    }

    /// Returns the position of the frame's next body, if the frame contains all of that body.
    #[inline(always)]
    fn consume_body(&mut self, payload_len: u32) -> Option<u64> {
        let position = self.bodies.start;
        self.bodies.start += body::get_size(payload_len);
        (self.bodies.start <= self.bodies.end).then_some(position)
    }

    #[inline(always)]
    fn read_put(&mut self) -> Option<PutRecord<'a>> {
        let next_id = if self.are_copies { None } else { Some(read_id(&mut self.bytes)?) };
        let remaining_count = self.bytes.read_varint()?;
        let entries = EntryIter { bytes: self.bytes, remaining_count, next_id };
        let mut unread_entries = entries;
        let first_id = unread_entries.next().filter(|first| first.id > self.last_id)?.id;
        self.last_id = first_id;
        while unread_entries.remaining_count > 0 {
            self.last_id = unread_entries.next().filter(|entry| entry.id > self.last_id)?.id;
        }
        self.bytes = unread_entries.bytes;
        let payload_len = self.bytes.read_varint()?.try_into().ok()?;
        let meta = self.bytes.read_length_prefixed()?;
        let body_position = self.consume_body(payload_len)?;
        Some(PutRecord { body_position, payload_len, meta, first_id, entries })
    }
}
