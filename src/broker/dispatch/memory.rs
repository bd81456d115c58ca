//! Upper bounds on the memory that a backlog allocates for an entry's constraints.

use super::entry_table::ConstrainedEntry;
use super::groups::{DeferredScan, Group, MAX_DEFERRED_SCANS};
use super::last_values::LastValue;
use super::order_units::OrderUnit;
use super::{Entry, EntryPosition, OrderingKeys};

/// An item in a sorted map, whose chunks are half full after a split.
const POSITION_BYTES: usize = 2 * size_of::<EntryPosition>() + 1;
const DEADLINE_BYTES: usize = 2 * size_of::<(u64, EntryPosition)>() + 1;
/// One record's share of the chunk list of a table, while that list doubles.
const TABLE_OVERHEAD_BYTES: usize = 4;
/// An inline name, and its share of a hash table while that table doubles.
const NAME_BYTES: usize = 24 + 18 + TABLE_OVERHEAD_BYTES;
/// A longer name has an allocation of its own, with reference counts and padding.
const MAX_INLINE_NAME_LENGTH: usize = 23;
const NAME_ALLOCATION_OVERHEAD_BYTES: usize = 24;

/// The record, and its positions in the entry table and in a ready set.
const CONSTRAINED_ENTRY_BYTES: usize =
    size_of::<ConstrainedEntry>() - size_of::<Entry>() + TABLE_OVERHEAD_BYTES + 2 * POSITION_BYTES;
/// The deadline and the delay index. A scheduled entry is in no ready set, which offsets the rest.
const SCHEDULE_BYTES: usize = 2 * DEADLINE_BYTES;
/// The record, its deferred scans, and its id among the groups of its owner.
const GROUP_BYTES: usize =
    size_of::<Group>() + MAX_DEFERRED_SCANS * size_of::<DeferredScan>() + 2 * size_of::<u32>();

/// Returns the most that a backlog allocates for one entry beyond `size_of::<Entry>()`. An entry
/// that shares its `keys` with others costs less.
#[inline]
pub(crate) fn estimate_constraint_bytes(
    keys: &OrderingKeys<'_>,
    is_scheduled: bool,
    has_expiry: bool,
) -> u32 {
    let bytes = usize::from(is_scheduled || !keys.is_empty()) * CONSTRAINED_ENTRY_BYTES
        + usize::from(is_scheduled) * SCHEDULE_BYTES
        + usize::from(has_expiry) * DEADLINE_BYTES
        + keys.unit.map_or(0, |name| size_of::<OrderUnit>() + estimate_name_bytes(name))
        + keys.group.map_or(0, |name| GROUP_BYTES + estimate_name_bytes(name))
        + keys
            .last_value
            .as_deref()
            .map_or(0, |key| size_of::<LastValue>() + estimate_name_bytes(key));
    bytes.try_into().unwrap_or(u32::MAX)
}

/// Returns the memory of the idle group `name`.
pub(super) fn estimate_group_bytes(name: &str) -> u32 {
    (GROUP_BYTES + POSITION_BYTES + estimate_name_bytes(name)).try_into().unwrap_or(u32::MAX)
}

/// Returns the memory of the parked unit `name`. The queue's stored records have a second copy of
/// the name.
pub(super) fn estimate_parked_unit_bytes(name: &str) -> u64 {
    (size_of::<OrderUnit>() + 2 * estimate_name_bytes(name)) as u64
}

#[inline]
fn estimate_name_bytes(name: &str) -> usize {
    let is_allocated = name.len() > MAX_INLINE_NAME_LENGTH;
    NAME_BYTES + usize::from(is_allocated) * (name.len() + NAME_ALLOCATION_OVERHEAD_BYTES)
}
