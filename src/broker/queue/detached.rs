//! The entries that have left a backlog and are not yet settled.

use slab::Slab;

use crate::broker::capacity::ResourceUsage;
use crate::broker::dispatch::{Entry, InFlightToken, UnitSequence};

/// The capacity that an empty table retains.
const MAX_RETAINED_ENTRIES: usize = 1024;

#[derive(Clone, Copy)]
pub(in crate::broker) struct DetachedKey(u32);

#[derive(Clone, Copy)]
pub(in crate::broker) enum DetachedRole {
    InFlight(
        #[cfg_attr(not(feature = "serde"), allow(dead_code, reason = "only an export uses it"))]
        InFlightToken,
    ),
    /// It is acknowledged, and stays in flight only to own its unit.
    Acknowledged,
    /// It is being moved to another queue. The value is its former position in its unit.
    Moving(Option<UnitSequence>),
    Discarded,
}

pub(in crate::broker) struct DetachedEntry {
    pub entry: Entry,
    pub role: DetachedRole,
}

/// Entries that are in flight or being removed. Their guards hold only keys, which keeps them small.
#[derive(Default)]
pub(in crate::broker) struct DetachedEntries {
    entries: Slab<DetachedEntry>,
    /// The usage of the entries that are being moved or discarded.
    pub evicted_usage: ResourceUsage,
    pub moving_count: usize,
}

impl DetachedEntries {
    #[inline]
    pub fn insert(&mut self, entry: Entry, role: DetachedRole) -> DetachedKey {
        if let DetachedRole::Moving(_) | DetachedRole::Discarded = role {
            self.evicted_usage += ResourceUsage::from_entry(&entry);
            self.moving_count += usize::from(matches!(role, DetachedRole::Moving(_)));
        }
        DetachedKey(self.entries.insert(DetachedEntry { entry, role }) as u32)
    }

    pub fn get_mut(&mut self, key: DetachedKey) -> &mut DetachedEntry {
        &mut self.entries[key.0 as usize]
    }

    #[inline]
    pub fn remove(&mut self, key: DetachedKey) -> Entry {
        let DetachedEntry { entry, role } = self.entries.remove(key.0 as usize);
        if let DetachedRole::Moving(_) | DetachedRole::Discarded = role {
            self.evicted_usage -= ResourceUsage::from_entry(&entry);
            self.moving_count -= usize::from(matches!(role, DetachedRole::Moving(_)));
        }
        if self.entries.is_empty() && self.entries.capacity() > MAX_RETAINED_ENTRIES {
            self.entries = Slab::new();
        }
        entry
    }

    #[cfg(feature = "serde")]
    pub fn iter(&self) -> impl Iterator<Item = &DetachedEntry> {
        self.entries.iter().map(|(_, detached)| detached)
    }
}
