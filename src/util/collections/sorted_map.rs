//! A sorted map with O(1) insertion at the back and removal at the front.

use std::collections::VecDeque;

const CHUNK_CAPACITY: usize = 256;

/// An item that contains its own sort key.
pub(crate) trait Keyed {
    type Key: Ord + Copy;

    fn key(&self) -> Self::Key;
}

impl<K: Ord + Copy, V> Keyed for (K, V) {
    type Key = K;

    #[inline]
    fn key(&self) -> K {
        self.0
    }
}

/// Items sorted by key, in chunks of at most `CHUNK_CAPACITY`.
///
/// Most insertions are at the back and most removals at the front, at the cost of a deque. Unlike a
/// deque, the map never reallocates or moves more than one chunk, and frees memory as it shrinks.
pub(crate) struct SortedMap<T> {
    /// The first chunk, which is empty only if the map is empty.
    head: VecDeque<T>,
    /// The other chunks, all nonempty.
    tail: VecDeque<VecDeque<T>>,
    len: usize,
}

impl<T> Default for SortedMap<T> {
    fn default() -> Self {
        Self { head: VecDeque::new(), tail: VecDeque::new(), len: 0 }
    }
}

impl<T: Keyed> SortedMap<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<&T> {
        self.head.front()
    }

    /// Returns the item at `index` if it is in the first chunk.
    #[inline]
    pub(crate) fn get_in_first_chunk(&self, index: usize) -> Option<&T> {
        self.head.get(index)
    }

    #[inline(always)]
    pub(crate) fn pop_first(&mut self) -> Option<T> {
        let item = self.head.pop_front()?;
        self.len -= 1;
        if self.head.is_empty() && self.len > 0 {
            self.advance_head_chunk();
        }
        Some(item)
    }

    #[cold]
    fn advance_head_chunk(&mut self) {
        self.head = self.tail.pop_front().unwrap_or_default();
        if self.tail.capacity() > 4 * (self.tail.len() + 4) {
            self.tail.shrink_to(2 * self.tail.len());
        }
    }

    /// Frees the unused capacity of a map that has far fewer items than its first chunk can hold.
    #[inline]
    pub(super) fn shrink_if_sparse(&mut self) {
        if self.head.capacity() > 4 * (self.len + 1) {
            self.head.extend(std::mem::take(&mut self.tail).into_iter().flatten());
            self.head.shrink_to(2 * self.len);
        }
    }

    /// Inserts `item`, replacing any item with the same key.
    #[inline(always)]
    pub(crate) fn insert(&mut self, item: T) {
        let last = self.tail.back_mut().unwrap_or(&mut self.head);
        if last.len() < CHUNK_CAPACITY && last.back().is_none_or(|back| back.key() < item.key()) {
            last.push_back(item);
            self.len += 1;
        } else {
            self.search_and_insert(item);
        }
    }

    #[inline(never)]
    fn search_and_insert(&mut self, item: T) {
        let (mut chunk_index, mut index) = self.find_lower_bound(item.key());
        let chunk = self.get_chunk_mut(chunk_index);
        match chunk.get_mut(index) {
            Some(existing) if existing.key() == item.key() => return *existing = item,
            // `item` sorts after every other item, and the last chunk is full.
            None => {
                self.tail.push_back(VecDeque::with_capacity(CHUNK_CAPACITY));
                chunk_index += 1;
                index = 0;
            }
            Some(_) => {
                if chunk.len() == CHUNK_CAPACITY {
                    let upper = chunk.split_off(CHUNK_CAPACITY / 2);
                    self.tail.insert(chunk_index, upper);
                    if index > CHUNK_CAPACITY / 2 {
                        chunk_index += 1;
                        index -= CHUNK_CAPACITY / 2;
                    }
                }
            }
        }
        self.get_chunk_mut(chunk_index).insert(index, item);
        self.len += 1;
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, key: T::Key) -> Option<T> {
        if self.first()?.key() == key { self.pop_first() } else { self.search_and_remove(key) }
    }

    #[inline(never)]
    fn search_and_remove(&mut self, key: T::Key) -> Option<T> {
        let (chunk_index, index) = self.find_lower_bound(key);
        let chunk = self.get_chunk_mut(chunk_index);
        chunk.get(index).filter(|item| item.key() == key)?;
        let item = chunk.remove(index);
        let chunk_len = chunk.len();
        self.len -= 1;
        // Merging sparse adjacent chunks keeps memory proportional to the length. A nonempty last
        // chunk is not merged, because insertions are about to refill it.
        if chunk_index > 0
            && (chunk_len == 0
                || chunk_index < self.tail.len()
                    && self.get_chunk(chunk_index - 1).len() + chunk_len <= CHUNK_CAPACITY / 2)
        {
            let mut sparse_chunk = self.tail.remove(chunk_index - 1).unwrap_or_default();
            self.get_chunk_mut(chunk_index - 1).append(&mut sparse_chunk);
        }
        item
    }

    #[inline]
    pub(crate) fn get(&self, key: T::Key) -> Option<&T> {
        let (chunk_index, index) = self.find_lower_bound(key);
        self.get_chunk(chunk_index).get(index).filter(|item| item.key() == key)
    }

    pub(crate) fn get_mut(&mut self, key: T::Key) -> Option<&mut T> {
        let (chunk_index, index) = self.find_lower_bound(key);
        self.get_chunk_mut(chunk_index).get_mut(index).filter(|item| item.key() == key)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.head.iter().chain(self.tail.iter().flatten())
    }

    /// Iterates over the items whose keys are at least `key`.
    #[inline]
    pub(crate) fn iter_from(&self, key: T::Key) -> impl Iterator<Item = &T> {
        let (chunk_index, index) = self.find_lower_bound(key);
        self.get_chunk(chunk_index).range(index..).chain(self.tail.range(chunk_index..).flatten())
    }

    /// Returns a contiguous prefix of [`iter_from`](Self::iter_from), which is empty only if the
    /// iterator is empty. The caller must not change the keys.
    #[inline]
    pub(crate) fn get_slice_from(&mut self, key: T::Key) -> &mut [T] {
        let (chunk_index, index) = self.find_lower_bound(key);
        let (front, back) = self.get_chunk_mut(chunk_index).as_mut_slices();
        match index.checked_sub(front.len()) {
            Some(index) => &mut back[index..],
            None => &mut front[index..],
        }
    }

    #[inline]
    fn get_chunk(&self, chunk_index: usize) -> &VecDeque<T> {
        chunk_index.checked_sub(1).map_or(&self.head, |index| &self.tail[index])
    }

    #[inline]
    fn get_chunk_mut(&mut self, chunk_index: usize) -> &mut VecDeque<T> {
        chunk_index.checked_sub(1).map_or(&mut self.head, |index| &mut self.tail[index])
    }

    /// Returns the chunk index and item index of the first item whose key is at least `key`, or the
    /// end of the last chunk.
    #[inline]
    fn find_lower_bound(&self, key: T::Key) -> (usize, usize) {
        let is_before = |item: &T| item.key() < key;
        let ends_before = |chunk: &VecDeque<T>| chunk.back().is_some_and(is_before);
        // Most lookups are in the first chunk or the last two, so test those before a binary search.
        let last = self.tail.len();
        let chunk_index = if last == 0 || !ends_before(&self.head) {
            0
        } else if ends_before(self.get_chunk(last - 1)) {
            last
        } else if last > 1 && ends_before(self.get_chunk(last - 2)) {
            last - 1
        } else {
            1 + self.tail.partition_point(ends_before)
        };
        let chunk = self.get_chunk(chunk_index);
        // The same applies to the first and last items of the chunk.
        let index = if !chunk.front().is_some_and(is_before) {
            0
        } else if ends_before(chunk) {
            chunk.len()
        } else if is_before(&chunk[chunk.len() - 2]) {
            chunk.len() - 1
        } else {
            chunk.partition_point(is_before)
        };
        (chunk_index, index)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn random_operations_match_btree_map_and_keep_chunks_dense() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sorted = SortedMap::default();
            let mut model = BTreeMap::new();
            for iteration in 0..20_000u32 {
                let key = random.u32(0..3000);
                let is_growing = iteration / 5000 % 2 == 0;
                match random.u8(0..10) {
                    0 => assert_eq!(sorted.pop_first(), model.pop_first()),
                    1 => {
                        assert_eq!(
                            sorted.iter_from(key).next().copied(),
                            model.range(key..).next().map(|(k, v)| (*k, *v))
                        );
                        let slice_keys: Vec<_> =
                            sorted.get_slice_from(key).iter().map(|item| item.0).collect();
                        let expected = model.range(key..).take(slice_keys.len().max(1));
                        assert!(expected.map(|item| *item.0).eq(slice_keys));
                    }
                    2..8 if is_growing => {
                        sorted.insert((key, iteration));
                        model.insert(key, iteration);
                    }
                    _ => assert_eq!(sorted.remove(key), model.remove_entry(&key)),
                }
                assert_eq!(sorted.len(), model.len());
                assert_eq!(sorted.get(key).map(|item| &item.1), model.get(&key));
            }
            assert!(sorted.iter().copied().eq(model.into_iter()));
            assert!(sorted.tail.len() <= 3 + sorted.len() / 32, "seed {seed}");
        }
    }
}
