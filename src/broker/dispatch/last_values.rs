//! Last-value queues: a message replaces the waiting message that has the same key.

use super::entry::EntryPosition;
use super::entry_table::ConstrainedId;
use crate::util::collections::{Id, NameTable};

pub(super) type LastValueId = Id<LastValue>;

/// The state of the newest message that has a last-value key.
#[derive(Clone, Copy)]
pub(crate) enum LastValueState {
    Waiting(EntryPosition),
    InFlight,
}

#[derive(Default)]
pub(super) struct LastValue {
    /// `None` once the newest entry is settled while an older one is still in flight.
    newest: Option<ConstrainedId>,
    reference_count: usize,
}

#[derive(Default)]
pub(super) struct LastValues {
    pub table: NameTable<LastValue>,
}

impl LastValues {
    /// Makes `entry_id` the newest entry for `key`. Returns the key's id and the superseded entry.
    pub(super) fn add_reference(
        &mut self,
        key: &str,
        entry_id: ConstrainedId,
    ) -> (LastValueId, Option<ConstrainedId>) {
        let id = self.table.find_or_insert(key, LastValue::default);
        let value = &mut self.table[id];
        value.reference_count += 1;
        (id, value.newest.replace(entry_id))
    }

    pub(super) fn find_newest(&self, key: &str) -> Option<ConstrainedId> {
        self.table[self.table.find(key)?].newest
    }

    pub(super) fn is_superseded(&self, id: LastValueId, entry_id: ConstrainedId) -> bool {
        self.table[id].newest != Some(entry_id)
    }

    pub(super) fn remove_reference(&mut self, id: LastValueId, entry_id: ConstrainedId) {
        let value = &mut self.table[id];
        value.newest.take_if(|newest| *newest == entry_id);
        value.reference_count -= 1;
        if value.reference_count == 0 {
            self.table.remove(id);
        }
    }
}
