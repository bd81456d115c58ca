//! Entries that leave a queue without being delivered.

use super::{Entry, UnitSequence};

/// Why a waiting message was removed without being delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EvictionReason {
    Expired,
    Superseded,
    Dropped,
    Purged,
    /// The message had reached `max_deliveries` when the broker stopped.
    DeliveriesExhausted,
}

pub(crate) struct EvictedEntry {
    pub entry: Entry,
    pub reason: EvictionReason,
    /// The name of the unit that the eviction parked.
    pub parked_unit: Option<String>,
    pub unit_sequence: Option<UnitSequence>,
}

impl EvictedEntry {
    /// Creates the record for an entry that has no ordering keys.
    pub(crate) fn new(entry: Entry, reason: EvictionReason) -> Self {
        Self { entry, reason, parked_unit: None, unit_sequence: None }
    }
}
