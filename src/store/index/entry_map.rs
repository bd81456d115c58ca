//! A sorted map from ids to small values that uses 16 to 20 bytes per entry, even for sparse ids.
//!
//! The map is a sequence of sorted chunks, so no insertion rehashes or reallocates all entries.

use std::cell::Cell;
use std::collections::VecDeque;

const MAX_CHUNK_SLOTS: usize = 1024;

/// `live_bytes` must not be 0, which marks a removed slot. Packing keeps a slot at 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(Rust, packed(4))]
pub(crate) struct IndexValue {
    pub(crate) live_bytes: u32,
    pub(crate) packed_position: u64,
}

#[derive(Clone, Copy)]
struct IndexSlot {
    /// The id minus the chunk's `base`.
    offset: u32,
    value: IndexValue,
}

/// Always contains at least one live slot.
struct IndexChunk {
    base: u64,
    slots: Vec<IndexSlot>,
    removed_count: usize,
}

impl IndexChunk {
    /// Returns the slot index of `id`, or its insertion index as the error.
    #[inline]
    fn search_id(&self, id: u64) -> Result<usize, usize> {
        let Ok(offset) = u32::try_from(id - self.base) else {
            return Err(self.slots.len());
        };
        let dense_index = offset.wrapping_sub(self.slots[0].offset) as usize;
        match self.slots.get(dense_index) {
            Some(slot) if slot.offset == offset => Ok(dense_index),
            _ if self.last_id() < id => Err(self.slots.len()),
            _ => self.slots.binary_search_by_key(&offset, |slot| slot.offset),
        }
    }

    #[inline]
    fn last_id(&self) -> u64 {
        self.base + u64::from(self.slots[self.slots.len() - 1].offset)
    }

    fn compact_chunk(&mut self) {
        self.slots.retain(|slot| slot.value.live_bytes != 0);
        self.slots.shrink_to_fit();
        self.removed_count = 0;
    }
}

#[derive(Default)]
pub(crate) struct EntryIndexMap {
    chunks: VecDeque<IndexChunk>,
    /// The most recently used chunk, which FIFO access usually uses next.
    recent_chunk_index: Cell<usize>,
}

impl EntryIndexMap {
    /// Returns the index of the last chunk whose `base` is at most `id`.
    #[inline]
    fn find_chunk_index(&self, id: u64) -> Option<usize> {
        let starts_at_or_before_id =
            |chunk_index: usize| self.chunks.get(chunk_index).is_some_and(|chunk| chunk.base <= id);
        let recent_chunk_index = self.recent_chunk_index.get();
        if starts_at_or_before_id(recent_chunk_index)
            && !starts_at_or_before_id(recent_chunk_index + 1)
        {
            return Some(recent_chunk_index);
        }
        let chunk_index = self.chunks.partition_point(|chunk| chunk.base <= id).checked_sub(1)?;
        self.recent_chunk_index.set(chunk_index);
        Some(chunk_index)
    }

    #[inline(always)]
    fn find_slot(&self, id: u64) -> Option<(usize, usize, IndexValue)> {
        let chunk_index = self.find_chunk_index(id)?;
        let chunk = &self.chunks[chunk_index];
        let slot_index = chunk.search_id(id).ok()?;
        let value = chunk.slots[slot_index].value;
        (value.live_bytes != 0).then_some((chunk_index, slot_index, value))
    }

    #[inline]
    pub(crate) fn get(&self, id: u64) -> Option<IndexValue> {
        Some(self.find_slot(id)?.2)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: u64) -> Option<&mut IndexValue> {
        let (chunk_index, slot_index, _) = self.find_slot(id)?;
        Some(&mut self.chunks[chunk_index].slots[slot_index].value)
    }

    /// Iterates in ascending order over the ids from `first_id` on.
    pub(crate) fn iterate_ids(&self, first_id: u64) -> impl Iterator<Item = u64> {
        let chunks = self.chunks.range(self.find_chunk_index(first_id).unwrap_or(0)..);
        let ids = chunks.flat_map(|chunk| {
            let live_slots = chunk.slots.iter().filter(|slot| slot.value.live_bytes != 0);
            live_slots.map(|slot| chunk.base + u64::from(slot.offset))
        });
        ids.skip_while(move |&id| id < first_id)
    }

    /// Returns the previous value for `id`.
    #[inline]
    pub(crate) fn insert(&mut self, id: u64, value: IndexValue) -> Option<IndexValue> {
        if let Some(last) = self.chunks.back_mut()
            && last.slots.len() < last.slots.capacity()
            && last.last_id() < id
            && let Ok(offset) = u32::try_from(id - last.base)
        {
            last.slots.push(IndexSlot { offset, value });
            return None;
        }
        self.insert_with_search(id, value)
    }

    fn insert_with_search(&mut self, id: u64, value: IndexValue) -> Option<IndexValue> {
        let Some(chunk_index) = self.find_chunk_index(id) else {
            self.insert_chunk(0, id, vec![IndexSlot { offset: 0, value }]);
            return None;
        };
        let is_last = chunk_index + 1 == self.chunks.len();
        let chunk = &mut self.chunks[chunk_index];
        let len = chunk.slots.len();
        match (chunk.search_id(id), u32::try_from(id - chunk.base)) {
            (Ok(slot_index), _) => {
                let old_value = std::mem::replace(&mut chunk.slots[slot_index].value, value);
                if old_value.live_bytes != 0 {
                    return Some(old_value);
                }
                chunk.removed_count -= 1;
            }
            (Err(slot_index), Ok(offset)) if len < MAX_CHUNK_SLOTS => {
                if len == chunk.slots.capacity() {
                    let additional_slots = if is_last { MAX_CHUNK_SLOTS } else { len / 8 + 4 };
                    chunk.slots.reserve_exact(additional_slots.min(MAX_CHUNK_SLOTS - len));
                }
                chunk.slots.insert(slot_index, IndexSlot { offset, value });
            }
            (Err(slot_index), _) if slot_index < len => {
                self.split_chunk(chunk_index);
                return self.insert_with_search(id, value);
            }
            _ => {
                self.insert_chunk(chunk_index + 1, id, vec![IndexSlot { offset: 0, value }]);
                self.merge_adjacent_chunks(chunk_index);
            }
        }
        None
    }

    fn insert_chunk(&mut self, chunk_index: usize, base: u64, slots: Vec<IndexSlot>) {
        self.chunks.insert(chunk_index, IndexChunk { base, slots, removed_count: 0 });
    }

    /// Frees slots in a full chunk, by compacting it or else by splitting it.
    fn split_chunk(&mut self, chunk_index: usize) {
        let chunk = &mut self.chunks[chunk_index];
        if chunk.removed_count > 0 {
            return chunk.compact_chunk();
        }
        let mut slots = chunk.slots.split_off(MAX_CHUNK_SLOTS / 2);
        chunk.slots.shrink_to_fit();
        let shift = slots[0].offset;
        slots.iter_mut().for_each(|slot| slot.offset -= shift);
        let base = chunk.base + u64::from(shift);
        self.insert_chunk(chunk_index + 1, base, slots);
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: u64) -> Option<IndexValue> {
        let (chunk_index, slot_index, value) = self.find_slot(id)?;
        let is_last = chunk_index + 1 == self.chunks.len();
        let chunk = &mut self.chunks[chunk_index];
        chunk.slots[slot_index].value.live_bytes = 0;
        chunk.removed_count += 1;
        if chunk.removed_count == chunk.slots.len() {
            self.chunks.remove(chunk_index);
        } else if !is_last && chunk.removed_count * 5 > chunk.slots.len() + 8 {
            self.merge_adjacent_chunks(chunk_index);
        }
        Some(value)
    }

    /// Compacts a chunk, and merges it with an adjacent chunk if both are small.
    fn merge_adjacent_chunks(&mut self, chunk_index: usize) {
        self.chunks[chunk_index].compact_chunk();
        if chunk_index + 2 < self.chunks.len() {
            self.merge_with_next_chunk(chunk_index);
        }
        if chunk_index > 0 {
            self.merge_with_next_chunk(chunk_index - 1);
        }
    }

    fn merge_with_next_chunk(&mut self, chunk_index: usize) {
        let (left, right) = (&self.chunks[chunk_index], &self.chunks[chunk_index + 1]);
        if left.slots.len() + right.slots.len() <= MAX_CHUNK_SLOTS / 2
            && u32::try_from(right.last_id() - left.base).is_ok()
            && let Some(right) = self.chunks.remove(chunk_index + 1)
        {
            let left = &mut self.chunks[chunk_index];
            let shift = (right.base - left.base) as u32;
            left.slots.reserve_exact(right.slots.len());
            left.slots.extend(
                right.slots.iter().map(|&slot| IndexSlot { offset: slot.offset + shift, ..slot }),
            );
            left.compact_chunk();
        }
    }

    #[cfg(test)]
    pub(crate) fn heap_bytes(&self) -> usize {
        let slots: usize = self.chunks.iter().map(|chunk| chunk.slots.capacity()).sum();
        slots * size_of::<IndexSlot>() + self.chunks.capacity() * size_of::<IndexChunk>()
    }
}
