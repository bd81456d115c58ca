//! The live entries: their body positions, their delivery states and their total size.

use super::entry_map::{EntryIndexMap, IndexValue};
use crate::store::format::body::BodyRole;
use crate::store::format::record::{
    BodyLink, DeliveryState, ENTRY_OVERHEAD_BYTES, EntryRecord, PutRecord, Record, RecordReader,
};
use std::collections::{BTreeMap, VecDeque};

/// The low byte of a `packed_position` is the delivery count, or this value if the delivery state
/// is in `large_states`. The other 56 bits are the body's position.
const LARGE_STATE: u8 = u8::MAX;

/// The positions of an entry's bodies.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct BodyPositions {
    pub(crate) payload: u64,
    pub(crate) annotation: Option<u64>,
}

#[derive(Default)]
pub(crate) struct EntryIndex {
    /// The body of each entry's put.
    entries: EntryIndexMap,
    /// The linked bodies, indexed by `BodyRole`. Most entries have none.
    links: [EntryIndexMap; BodyRole::ALL.len()],
    /// The delivery states that do not fit in a byte.
    large_states: BTreeMap<u64, DeliveryState>,
    histogram: LiveEntryHistogram,
    live_bytes: u64,
    /// Lower ids were used by frames that have been deleted.
    min_next_id: u64,
    highest_id: u64,
    /// The number of live entries without a `BodyRole::Payload` link.
    unmoved_count: u64,
    /// The number of removals that have been applied.
    removal_count: u64,
    retention_count: usize,
    /// The entries that were removed since `retention_count` was last 0.
    retained_entries: BTreeMap<u64, BodyPositions>,
}

impl EntryIndex {
    /// `granularity_bytes`, a power of two, is the precision of [`Self::get_min_live_position`].
    pub(crate) fn new(next_id: u64, log_start: u64, granularity_bytes: u64) -> Self {
        let histogram = LiveEntryHistogram {
            shift: granularity_bytes.ilog2(),
            log_start,
            ..Default::default()
        };
        Self { histogram, min_next_id: next_id, ..Self::default() }
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.min_next_id.max(self.highest_id + 1)
    }

    /// An upper bound on the bytes that copying every live entry would write.
    pub(crate) fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    /// No live body starts below this position.
    pub(crate) fn get_min_live_position(&self) -> u64 {
        if self.histogram.counts.is_empty() {
            u64::MAX
        } else {
            self.histogram.first_bucket << self.histogram.shift
        }
    }

    pub(crate) fn unmoved_count(&self) -> u64 {
        self.unmoved_count
    }

    pub(crate) fn removal_count(&self) -> u64 {
        self.removal_count
    }

    /// Whether removed entries must stay readable, so that no range may be deleted.
    pub(crate) fn is_retaining(&self) -> bool {
        self.retention_count > 0
    }

    pub(crate) fn begin_retention(&mut self) {
        self.retention_count += 1;
    }

    /// Returns the entries that are no longer retained, so that the caller frees them unlocked.
    pub(crate) fn end_retention(&mut self) -> Option<BTreeMap<u64, BodyPositions>> {
        self.retention_count -= 1;
        (!self.is_retaining()).then(|| std::mem::take(&mut self.retained_entries))
    }

    /// Returns the bodies of a live or retained entry.
    #[inline]
    pub(crate) fn get_body_positions(&self, id: u64) -> Option<BodyPositions> {
        let Some(payload) = self.get_payload_link(id) else {
            return self.retained_entries.get(&id).copied();
        };
        let annotation = self.get_link(id, BodyRole::Annotation).map(|link| link.position);
        Some(BodyPositions { payload: payload.position, annotation })
    }

    /// Returns the link with which another entry can refer to the payload of the live entry `id`.
    #[inline]
    pub(crate) fn get_payload_link(&self, id: u64) -> Option<BodyLink> {
        self.get_link(id, BodyRole::Payload).or_else(|| {
            let IndexValue { live_bytes, packed_position } = self.entries.get(id)?;
            let live_bytes = live_bytes - ENTRY_OVERHEAD_BYTES;
            Some(BodyLink { role: BodyRole::Payload, position: packed_position >> 8, live_bytes })
        })
    }

    #[inline]
    pub(crate) fn get_link(&self, id: u64, role: BodyRole) -> Option<BodyLink> {
        let IndexValue { live_bytes, packed_position } = self.links[role as usize].get(id)?;
        Some(BodyLink { role, position: packed_position >> 8, live_bytes })
    }

    /// Iterates in id order over the links with `role` of the entries from `first_id` on.
    pub(crate) fn iterate_links(
        &self,
        role: BodyRole,
        first_id: u64,
    ) -> impl Iterator<Item = (u64, BodyLink)> {
        let ids = self.links[role as usize].iterate_ids(first_id);
        ids.filter_map(move |id| Some((id, self.get_link(id, role)?)))
    }

    /// Iterates over the live entries whose body is that of `put`, with their current states.
    #[inline(always)]
    pub(crate) fn iterate_live_entries(
        &self,
        put: &PutRecord<'_>,
    ) -> impl Iterator<Item = EntryRecord> {
        put.entries.filter_map(
            #[inline(always)]
            |entry| {
                let packed_position = self.entries.get(entry.id)?.packed_position;
                let delivery_state = match packed_position as u8 {
                    LARGE_STATE => self.large_states[&entry.id],
                    count => DeliveryState { delivery_count: count.into(), ..Default::default() },
                };
                (packed_position >> 8 == put.body_position)
                    .then_some(EntryRecord { delivery_state, ..entry })
            },
        )
    }

    /// Applies the records of one frame. Returns `false` if they are malformed.
    pub(crate) fn apply_records(&mut self, records: RecordReader<'_>) -> bool {
        let are_copies = records.are_copies();
        // Replay requires ids to ascend from each put to the next.
        let mut are_ids_ascending = true;
        let is_valid = records.for_each(
            #[inline(always)]
            |record| match record {
                Record::Put(put) if are_copies || put.first_id > self.highest_id => {
                    self.insert_put(&put)
                }
                Record::Put(_) => are_ids_ascending = false,
                Record::Body(..) => {}
                Record::Link(id, link) => self.insert_link(id, link),
                Record::DeliveryState(id, delivery_state) => {
                    self.set_delivery_state(id, delivery_state)
                }
                Record::Remove(id) => self.remove_entry(id),
            },
        );
        is_valid && are_ids_ascending
    }

    #[inline(always)]
    fn insert_put(&mut self, put: &PutRecord<'_>) {
        let live_bytes = put.get_live_bytes_per_entry();
        for EntryRecord { id, delivery_state, .. } in put.entries {
            self.highest_id = self.highest_id.max(id);
            let value = self.add_body(put.body_position, live_bytes);
            match self.entries.insert(id, value) {
                Some(old_value) => self.subtract_body(id, old_value),
                None => self.unmoved_count += 1,
            }
            if delivery_state != DeliveryState::default() {
                self.set_delivery_state(id, delivery_state);
            }
        }
    }

    fn set_delivery_state(&mut self, id: u64, delivery_state: DeliveryState) {
        let Some(value) = self.entries.get_mut(id) else {
            return;
        };
        let inline_state = match u8::try_from(delivery_state.delivery_count) {
            Ok(count)
                if delivery_state.retry_at_millis == 0
                    && delivery_state.retry_delay_millis == 0 =>
            {
                count
            }
            _ => LARGE_STATE,
        };
        if inline_state == LARGE_STATE {
            self.large_states.insert(id, delivery_state);
        } else if value.packed_position as u8 == LARGE_STATE {
            self.large_states.remove(&id);
        }
        value.packed_position = value.packed_position & !0xff | u64::from(inline_state);
    }

    fn insert_link(&mut self, id: u64, link: BodyLink) {
        if self.entries.get(id).is_none() {
            return;
        }
        let value = self.add_body(link.position, link.live_bytes);
        match self.links[link.role as usize].insert(id, value) {
            Some(old_value) => self.subtract_body(id, old_value),
            None if link.role == BodyRole::Payload => self.unmoved_count -= 1,
            None => {}
        }
    }

    #[inline]
    fn remove_entry(&mut self, id: u64) {
        if self.is_retaining()
            && let Some(positions) = self.get_body_positions(id)
        {
            self.retained_entries.insert(id, positions);
        }
        let Some(value) = self.entries.remove(id) else {
            return;
        };
        self.removal_count += 1;
        self.subtract_body(id, value);
        match self.links[BodyRole::Payload as usize].remove(id) {
            Some(value) => self.subtract_body(id, value),
            None => self.unmoved_count -= 1,
        }
        if let Some(value) = self.links[BodyRole::Annotation as usize].remove(id) {
            self.subtract_body(id, value);
        }
    }

    #[inline]
    fn add_body(&mut self, position: u64, live_bytes: u32) -> IndexValue {
        self.histogram.increment_bucket(position);
        self.live_bytes += u64::from(live_bytes);
        IndexValue { live_bytes, packed_position: position << 8 }
    }

    #[inline]
    fn subtract_body(&mut self, id: u64, old_value: IndexValue) {
        self.histogram.decrement_bucket(old_value.packed_position >> 8);
        self.live_bytes -= u64::from(old_value.live_bytes);
        if old_value.packed_position as u8 == LARGE_STATE {
            self.large_states.remove(&id);
        }
    }
}

/// The live body count for each `1 << shift` bytes of the log, from the first nonempty bucket.
#[derive(Default)]
struct LiveEntryHistogram {
    shift: u32,
    /// Replay counts a link to a deleted range here, until a later record replaces that link.
    log_start: u64,
    first_bucket: u64,
    counts: VecDeque<u32>,
}

impl LiveEntryHistogram {
    #[inline]
    fn get_bucket(&self, position: u64) -> u64 {
        position.max(self.log_start) >> self.shift
    }

    #[inline]
    fn increment_bucket(&mut self, position: u64) {
        let bucket = self.get_bucket(position);
        if self.counts.is_empty() {
            self.first_bucket = bucket;
        }
        while bucket < self.first_bucket {
            self.counts.push_front(0);
            self.first_bucket -= 1;
        }
        let bucket_index = (bucket - self.first_bucket) as usize;
        if bucket_index >= self.counts.len() {
            self.counts.resize(bucket_index + 1, 0);
        }
        self.counts[bucket_index] += 1;
    }

    #[inline]
    fn decrement_bucket(&mut self, position: u64) {
        let bucket_index = self.get_bucket(position) - self.first_bucket;
        self.counts[bucket_index as usize] -= 1;
        while self.counts.front() == Some(&0) {
            self.counts.pop_front();
            self.first_bucket += 1;
        }
    }
}
