//! A sorted map for the many collections that usually have one item.

use std::cmp::Ordering;
use std::mem;

use super::{Keyed, SortedMap};

/// A [`SortedMap`] that stores its first item inline, so that one item needs no allocation.
pub(crate) struct SmallSortedMap<T> {
    first: Option<T>,
    others: Option<Box<SortedMap<T>>>,
}

impl<T> Default for SmallSortedMap<T> {
    fn default() -> Self {
        Self { first: None, others: None }
    }
}

impl<T: Keyed> SmallSortedMap<T> {
    pub(crate) fn len(&self) -> usize {
        self.first.iter().len() + self.others.as_deref().map_or(0, SortedMap::len)
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<&T> {
        self.first.as_ref()
    }

    /// Inserts `item`, replacing any item with the same key.
    #[inline]
    pub(crate) fn insert(&mut self, item: T) {
        let Some(first) = &mut self.first else {
            self.first = Some(item);
            return;
        };
        let later_item = match item.key().cmp(&first.key()) {
            Ordering::Equal => return *first = item,
            Ordering::Less => mem::replace(first, item),
            Ordering::Greater => item,
        };
        self.others.get_or_insert_default().insert(later_item);
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: T::Key) -> Option<T> {
        let removed = self.remove_without_shrinking(key);
        match &mut self.others {
            Some(others) if !others.is_empty() => others.shrink_if_sparse(),
            others => *others = None,
        }
        removed
    }

    /// Retains the capacity of up to one chunk.
    #[inline]
    pub(crate) fn remove_without_shrinking(&mut self, key: T::Key) -> Option<T> {
        let first = self.first.take_if(|first| first.key() == key);
        let Some(others) = &mut self.others else {
            return first;
        };
        if first.is_none() {
            return others.remove(key);
        }
        self.first = others.pop_first();
        first
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.first.iter().chain(self.others.iter().flat_map(|others| others.iter()))
    }

    /// Returns the first item whose key is at least `key`.
    pub(crate) fn find_first_from(&self, key: T::Key) -> Option<&T> {
        match self.first() {
            Some(first) if first.key() >= key => Some(first),
            _ => self.others.as_ref()?.iter_from(key).next(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn random_operations_match_btree_map() {
        let mut random = fastrand::Rng::with_seed(1);
        for key_count in [3, 20, 1000] {
            let mut map = SmallSortedMap::default();
            let mut model = BTreeMap::new();
            for iteration in 0..30_000u32 {
                let key = random.u32(0..key_count);
                let is_growing = iteration / 5000 % 2 == 0;
                if is_growing && random.bool() {
                    map.insert((key, iteration));
                    model.insert(key, iteration);
                } else {
                    assert_eq!(map.remove(key), model.remove_entry(&key));
                }
                let expected = model.range(key..).next().map(|(key, value)| (*key, *value));
                assert_eq!(map.find_first_from(key).copied(), expected);
                assert_eq!(map.len(), model.len());
                assert_eq!(map.others.is_some(), model.len() > 1);
            }
            assert!(map.iter().copied().eq(model));
        }
    }
}
