//! A slab of records with typed 32-bit ids.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use slab::Slab;

/// The number of records in one allocation. One remaining record retains its whole chunk.
const CHUNK_CAPACITY: usize = 32;
/// These first chunks are not freed when they become empty, so that a shallow queue does not allocate.
const PERMANENT_CHUNK_COUNT: usize = 2;
/// An empty table with more chunks than this frees its chunk list.
const MAX_RETAINED_CHUNKS: usize = 32;

/// The id of a `T` in a [`Table`]. It is reused once that `T` has been removed.
pub(crate) struct Id<T>(NonZeroU32, PhantomData<fn() -> T>);

impl<T> Id<T> {
    #[inline]
    fn new(index: usize) -> Self {
        let id = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
        Self(id.expect("index must be below u32::MAX"), PhantomData)
    }

    #[inline]
    pub(super) fn cast<U>(self) -> Id<U> {
        Id(self.0, PhantomData)
    }

    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Id<T> {}

impl<T> Ord for Id<T> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl<T> PartialOrd for Id<T> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Hash for Id<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// A slab in chunks. It never moves more than one chunk as it grows, and frees each chunk that
/// becomes empty.
pub(crate) struct Table<T> {
    chunks: Vec<Slab<T>>,
    /// The indices of the chunks that are not full. Filling the lowest lets the others become empty.
    vacant_chunks: BinaryHeap<Reverse<usize>>,
    len: usize,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { chunks: Vec::new(), vacant_chunks: BinaryHeap::new(), len: 0 }
    }
}

impl<T> Table<T> {
    #[inline]
    pub(crate) fn insert(&mut self, record: T) -> Id<T> {
        let chunk_index = self.vacant_chunks.peek().map_or(self.chunks.len(), |index| index.0);
        if chunk_index == self.chunks.len() {
            self.chunks.push(Slab::new());
            self.vacant_chunks.push(Reverse(chunk_index));
        }
        let chunk = &mut self.chunks[chunk_index];
        if chunk.capacity() == 0 {
            // Most tables are small, so the first chunk grows gradually.
            chunk.reserve_exact(if chunk_index == 0 { 1 } else { CHUNK_CAPACITY });
        }
        let index = chunk_index * CHUNK_CAPACITY + chunk.insert(record);
        if chunk.len() == CHUNK_CAPACITY {
            self.vacant_chunks.pop();
        }
        self.len += 1;
        Id::new(index)
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: Id<T>) -> T {
        let chunk_index = id.index() / CHUNK_CAPACITY;
        let chunk = &mut self.chunks[chunk_index];
        let record = chunk.remove(id.index() % CHUNK_CAPACITY);
        if chunk.len() == CHUNK_CAPACITY - 1 {
            self.vacant_chunks.push(Reverse(chunk_index));
        } else if chunk.is_empty() && chunk_index >= PERMANENT_CHUNK_COUNT {
            *chunk = Slab::new();
        }
        self.len -= 1;
        if self.len == 0 && self.chunks.len() > MAX_RETAINED_CHUNKS {
            *self = Self::default();
        }
        record
    }

    #[inline]
    pub(crate) fn get(&self, id: Id<T>) -> Option<&T> {
        self.chunks.get(id.index() / CHUNK_CAPACITY)?.get(id.index() % CHUNK_CAPACITY)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id<T>, &T)> {
        self.get_page(0, usize::MAX).0
    }

    /// Returns the records of one page, which spans about `page_size` ids, and the `start_index` of
    /// the next page, or `None` after the last page. The first page has `start_index` 0.
    pub(crate) fn get_page(
        &self,
        start_index: usize,
        page_size: usize,
    ) -> (impl Iterator<Item = (Id<T>, &T)>, Option<usize>) {
        let end_index = self.chunks.len().min(start_index + page_size.div_ceil(CHUNK_CAPACITY));
        let page = (start_index..end_index).flat_map(|chunk_index| {
            let records = self.chunks[chunk_index].iter();
            records
                .map(move |(index, record)| (Id::new(chunk_index * CHUNK_CAPACITY + index), record))
        });
        (page, (end_index < self.chunks.len()).then_some(end_index))
    }
}

impl<T> Index<Id<T>> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<T>) -> &T {
        &self.chunks[id.index() / CHUNK_CAPACITY][id.index() % CHUNK_CAPACITY]
    }
}

impl<T> IndexMut<Id<T>> for Table<T> {
    #[inline]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        &mut self.chunks[id.index() / CHUNK_CAPACITY][id.index() % CHUNK_CAPACITY]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removal_frees_empty_chunks_and_insertion_reuses_lowest_chunk() {
        let mut table = Table::default();
        let mut ids: Vec<_> = (0..100 * CHUNK_CAPACITY).map(|value| table.insert(value)).collect();
        let last_id = ids.pop().unwrap();
        for (value, id) in ids.into_iter().enumerate() {
            assert_eq!(table.remove(id), value);
            assert!(table.get(id).is_none());
        }
        assert_eq!(
            table.chunks.iter().map(Slab::capacity).sum::<usize>(),
            (PERMANENT_CHUNK_COUNT + 1) * CHUNK_CAPACITY
        );

        let new_id = table.insert(7);
        assert!(new_id.index() < CHUNK_CAPACITY);
        assert!(table.iter().map(|(id, _)| id).eq([new_id, last_id]));
    }
}
