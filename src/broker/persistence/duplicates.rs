//! Duplicate detection by the key that a sender gives a message.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::store::EntryId;

/// The memory of a key beyond its text: its allocation, and its share of two tables that double.
const KEY_OVERHEAD_BYTES: u64 = 160;
/// The memory of a queue that stays registered only for its keys.
const WINDOW_OVERHEAD_BYTES: u64 = 4096;

pub(in crate::broker) struct DuplicateKey {
    pub text: Arc<str>,
    pub inserted_at_millis: u64,
    pub(super) store_id: Option<EntryId>,
}

/// The latest keys of one queue.
#[derive(Default)]
pub(in crate::broker) struct DuplicateWindow {
    /// Each key's index in `oldest_first`, plus `first_index`.
    indexes: HashMap<Arc<str>, u64>,
    /// A key that has been removed leaves a `None`, but never at the front.
    oldest_first: VecDeque<Option<DuplicateKey>>,
    first_index: u64,
    text_bytes: u64,
}

impl DuplicateWindow {
    pub fn is_empty(&self) -> bool {
        self.indexes.is_empty()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.indexes.contains_key(key)
    }

    /// Returns an upper bound of the memory, and of the disk space, that the keys use.
    pub fn get_used_bytes(&self) -> u64 {
        match self.oldest_first.len() as u64 {
            0 => 0,
            count => WINDOW_OVERHEAD_BYTES + self.text_bytes + count * KEY_OVERHEAD_BYTES,
        }
    }

    /// Iterates over the keys, oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &DuplicateKey> {
        self.oldest_first.iter().flatten()
    }

    /// Adds `key`, and returns the stored id of the key that it replaces or that leaves the window.
    pub fn insert(
        &mut self,
        key: &str,
        inserted_at_millis: u64,
        store_id: Option<EntryId>,
        window_size: usize,
    ) -> Option<EntryId> {
        // Only a salvaged store has a key twice.
        let replaced_id = self.remove(key);
        let text = Arc::<str>::from(key);
        self.text_bytes += key.len() as u64;
        self.indexes.insert(text.clone(), self.first_index + self.oldest_first.len() as u64);
        self.oldest_first.push_back(Some(DuplicateKey { text, inserted_at_millis, store_id }));
        if self.indexes.len() > window_size { self.remove_oldest() } else { replaced_id }
    }

    /// Removes the oldest key, and returns its stored id.
    pub(super) fn remove_oldest(&mut self) -> Option<EntryId> {
        let oldest = self.iter().next()?.text.clone();
        self.remove(&oldest)
    }

    /// Removes `key`, and returns its stored id.
    pub(super) fn remove(&mut self, key: &str) -> Option<EntryId> {
        let index = self.indexes.remove(key)? - self.first_index;
        let removed = self.oldest_first[index as usize].take()?;
        self.text_bytes -= key.len() as u64;
        while self.oldest_first.pop_front_if(|key| key.is_none()).is_some() {
            self.first_index += 1;
        }
        if self.oldest_first.len() > 2 * self.indexes.len() + 64 {
            self.oldest_first.retain(Option::is_some);
            for (key, index) in self.oldest_first.iter().flatten().zip(self.first_index..) {
                self.indexes.insert(key.text.clone(), index);
            }
        }
        if self.oldest_first.capacity() > 4 * self.oldest_first.len() {
            self.oldest_first.shrink_to_fit();
            self.indexes.shrink_to_fit();
        }
        removed.store_id
    }
}
