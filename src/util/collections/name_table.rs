//! A slab of records that are also indexed by name.

use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use smol_str::SmolStr;

use super::table::{Id, Table};

/// The hash table shrinks only above this capacity, so that a shallow queue does not rehash.
const MAX_RETAINED_CAPACITY: usize = 1024;

#[derive(Default)]
pub(crate) struct NameTable<T> {
    hasher: RandomState,
    /// Hashed by the record's name.
    ids: HashTable<Id<T>>,
    records: Table<(SmolStr, T)>,
}

impl<T> NameTable<T> {
    #[inline]
    pub(crate) fn find(&self, name: &str) -> Option<Id<T>> {
        let hash = self.hasher.hash_one(name);
        self.ids.find(hash, |id| self.get_name(*id) == name).copied()
    }

    #[inline]
    pub(crate) fn find_or_insert(&mut self, name: &str, create: impl FnOnce() -> T) -> Id<T> {
        let get_name = |id: &Id<T>| self.records[id.cast()].0.as_str();
        let entry = self.ids.entry(
            self.hasher.hash_one(name),
            |id| get_name(id) == name,
            |id| self.hasher.hash_one(get_name(id)),
        );
        *entry.or_insert_with(|| self.records.insert((name.into(), create())).cast()).get()
    }

    pub(crate) fn remove(&mut self, id: Id<T>) -> T {
        let (name, record) = self.records.remove(id.cast());
        let hash = self.hasher.hash_one(name.as_str());
        if let Ok(entry) = self.ids.find_entry(hash, |other| *other == id) {
            entry.remove();
        }
        if self.ids.capacity() > MAX_RETAINED_CAPACITY.max(8 * self.ids.len()) {
            let hash_id = |id: &Id<T>| self.hasher.hash_one(self.records[id.cast()].0.as_str());
            self.ids.shrink_to(2 * self.ids.len(), hash_id);
        }
        record
    }

    pub(crate) fn get(&self, id: Id<T>) -> Option<&T> {
        self.records.get(id.cast()).map(|(_, record)| record)
    }

    pub(crate) fn get_name(&self, id: Id<T>) -> &str {
        &self.records[id.cast()].0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id<T>, &T)> {
        self.records.iter().map(|(id, (_, record))| (id.cast(), record))
    }

    /// See [`Table::get_page`].
    pub(crate) fn get_page(
        &self,
        start_index: usize,
        page_size: usize,
    ) -> (impl Iterator<Item = (Id<T>, &T)>, Option<usize>) {
        let (page, next_index) = self.records.get_page(start_index, page_size);
        (page.map(|(id, (_, record))| (id.cast(), record)), next_index)
    }
}

impl<T> Index<Id<T>> for NameTable<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<T>) -> &T {
        &self.records[id.cast()].1
    }
}

impl<T> IndexMut<Id<T>> for NameTable<T> {
    #[inline]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        &mut self.records[id.cast()].1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookup_after_growth_and_removal_finds_only_remaining_records() {
        let mut table = NameTable::default();
        let ids: Vec<_> = (0..300_000)
            .map(|index: usize| table.find_or_insert(&index.to_string(), || index))
            .collect();
        for (index, id) in ids.iter().enumerate().step_by(2) {
            assert_eq!(table.remove(*id), index);
        }
        for index in 0..ids.len() {
            let record = table.find(&index.to_string()).map(|id| table[id]);
            assert_eq!(record, (index % 2 == 1).then_some(index));
        }
    }
}
