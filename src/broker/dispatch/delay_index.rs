//! An index of delayed messages by the hash of their message id.
//!
//! A message id may be only on disk, and few queues are ever searched by id. The index is therefore
//! built on demand: each id is read once, outside the lock.

use super::entry::{EntryPosition, SortKey};
use super::entry_table::ConstrainedId;
use crate::util::collections::SortedMap;

/// Maximum number of message ids that are read between two lock acquisitions.
pub(crate) const DELAY_INDEX_BATCH_SIZE: usize = 256;

/// Each delayed message is either in `unindexed`, or in both `hashes` and `by_hash`.
#[derive(Default)]
pub(super) struct DelayIndex {
    unindexed: SortedMap<EntryPosition>,
    hashes: SortedMap<(SortKey, u64)>,
    by_hash: SortedMap<((u64, SortKey), Option<ConstrainedId>)>,
}

impl DelayIndex {
    pub(super) fn insert(&mut self, position: EntryPosition) {
        self.unindexed.insert(position);
    }

    pub(super) fn remove(&mut self, key: SortKey) {
        if self.unindexed.remove(key).is_none()
            && let Some((_, hash)) = self.hashes.remove(key)
        {
            self.by_hash.remove((hash, key));
        }
    }

    pub(super) fn iter_unindexed(&self) -> impl Iterator<Item = EntryPosition> {
        self.unindexed.iter().take(DELAY_INDEX_BATCH_SIZE).copied()
    }

    pub(super) fn set_hash(&mut self, key: SortKey, hash: u64) {
        if let Some(position) = self.unindexed.remove(key) {
            self.hashes.insert((key, hash));
            self.by_hash.insert(((hash, key), position.constrained_id));
        }
    }

    pub(super) fn find_by_hash(&self, hash: u64) -> impl Iterator<Item = EntryPosition> {
        let items = self.by_hash.iter_from((hash, SortKey::MIN));
        items
            .take_while(move |((item_hash, _), _)| *item_hash == hash)
            .map(|&((_, key), id)| EntryPosition::new(key, id))
    }
}
