//! One FIFO queue of unconstrained entries for each priority.

use super::entry::{Entry, EntryPosition, SortKey};
use crate::message::MAX_PRIORITY;
use crate::message::prefetch::{BODY_PREFETCH_DISTANCE, HEADER_PREFETCH_DISTANCE};
use crate::util::collections::SortedMap;

pub(super) const PRIORITY_COUNT: usize = MAX_PRIORITY as usize + 1;

#[derive(Default)]
pub(super) struct PriorityQueues {
    /// Bit `i` is set if `queues[i]` has entries.
    nonempty_mask: u16,
    len: usize,
    queues: [SortedMap<Entry>; PRIORITY_COUNT],
}

impl PriorityQueues {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry) {
        let index = entry.sort_key.get_priority_index();
        if (1..=HEADER_PREFETCH_DISTANCE).contains(&self.queues[index].len()) {
            entry.content.prefetch_headers();
        }
        self.queues[index].insert(entry);
        self.nonempty_mask |= 1 << index;
        self.len += 1;
    }

    #[inline]
    pub(super) fn get_first_position(&self) -> Option<EntryPosition> {
        let index = self.nonempty_mask.trailing_zeros() as usize;
        Some(EntryPosition::new(self.queues.get(index)?.first()?.sort_key, None))
    }

    pub(super) fn get(&self, key: SortKey) -> Option<&Entry> {
        self.queues[key.get_priority_index()].get(key)
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, key: SortKey) -> Option<Entry> {
        let queue = &mut self.queues[key.get_priority_index()];
        let entry = queue.remove(key)?;
        if queue.is_empty() {
            self.nonempty_mask &= !(1 << key.get_priority_index());
        } else {
            if let Some(later) = queue.get_in_first_chunk(HEADER_PREFETCH_DISTANCE) {
                later.content.prefetch_headers();
            }
            if let Some(later) = queue.get_in_first_chunk(BODY_PREFETCH_DISTANCE) {
                later.content.prefetch_body();
            }
        }
        self.len -= 1;
        Some(entry)
    }

    /// Iterates in queue order over the entries whose keys are at least `start_key`.
    pub(super) fn iter_from(&self, start_key: SortKey) -> impl Iterator<Item = EntryPosition> {
        let queues = self.queues.iter().skip(start_key.get_priority_index());
        let entries = queues.flat_map(move |queue| queue.iter_from(start_key));
        entries.map(|entry| EntryPosition::new(entry.sort_key, None))
    }

    /// See [`SortedMap::get_slice_from`].
    #[inline]
    pub(super) fn get_slice_from(&mut self, index: usize, start_key: SortKey) -> &mut [Entry] {
        self.queues[index].get_slice_from(start_key)
    }
}
