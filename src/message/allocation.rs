//! Estimates of heap usage, for the memory limits.

use crate::names::Destination;

/// From this size, glibc maps whole pages for an allocation.
const MIN_MAPPED_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 4096;
/// The number of entries in a node of the standard library's `BTreeMap`.
const BTREE_NODE_CAPACITY: usize = 11;

/// Returns the heap memory that an allocation of `size` bytes occupies. It follows glibc's
/// allocator: an 8-byte header, size classes 16 bytes apart, and a minimum of 32 bytes.
#[inline]
pub(super) const fn get_allocation_bytes(size: usize) -> usize {
    match size {
        0 => 0,
        1..=24 => 32,
        25..MIN_MAPPED_BYTES => (size + 8).next_multiple_of(16),
        _ => (size + 32).next_multiple_of(PAGE_BYTES),
    }
}

/// Returns the heap memory of a `triomphe::Arc` whose value has `size` bytes.
#[inline]
pub(super) const fn get_arc_bytes(size: usize) -> usize {
    get_allocation_bytes(size_of::<usize>() + size)
}

/// Returns the heap memory of the nodes of a `BTreeMap` that was built with `collect`, which fills
/// each node before it starts the next.
pub(super) fn get_btree_bytes(entry_count: usize, entry_bytes: usize) -> usize {
    if entry_count == 0 {
        return 0;
    }
    let max_children = BTREE_NODE_CAPACITY + 1;
    let leaf_bytes = 2 * size_of::<usize>() + BTREE_NODE_CAPACITY * entry_bytes;
    let parent_bytes = leaf_bytes + max_children * size_of::<usize>();
    let mut node_count = entry_count / max_children + 1;
    let mut total_bytes = node_count * get_allocation_bytes(leaf_bytes);
    while node_count > 1 {
        node_count = node_count.div_ceil(max_children);
        total_bytes += node_count * get_allocation_bytes(parent_bytes);
    }
    total_bytes
}

pub(super) fn get_destination_bytes(destination: &Destination) -> usize {
    get_arc_bytes(size_of::<(usize, Box<str>)>()) + get_allocation_bytes(destination.name().len())
}
