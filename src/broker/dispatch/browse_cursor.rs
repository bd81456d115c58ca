//! Paged iteration over a queue's waiting entries.

use super::Backlog;
use super::entry::{EntryPosition, SortKey};

/// Iterates in queue order over the entries that were waiting when the cursor was created.
pub(crate) struct BrowseCursor {
    /// Entries with a higher sequence are skipped, so that the iteration terminates.
    max_sequence: u64,
    next_key: SortKey,
}

impl BrowseCursor {
    pub(crate) fn new(backlog: &Backlog) -> Self {
        Self { max_sequence: backlog.last_sequence, next_key: SortKey::MIN }
    }

    /// Returns from 1 to `max_count` positions, or `None` at the end.
    pub(crate) fn read_page(
        &mut self,
        backlog: &Backlog,
        max_count: usize,
    ) -> Option<Vec<EntryPosition>> {
        let entries = &backlog.index.entries;
        let sets = [&entries.undelayed, &entries.delayed, &entries.released];
        let mut positions = Vec::new();
        while positions.len() < max_count
            && let Some(position) = entries.find_first_from(self.next_key, &sets)
        {
            self.next_key = if position.sequence() <= self.max_sequence {
                positions.push(position);
                position.sort_key.get_successor()
            } else {
                position.sort_key.get_next_priority_start()
            };
        }
        (!positions.is_empty()).then_some(positions)
    }
}
