//! The groups that have an owner and no messages, bounded in number and in bytes.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::groups::GroupId;
use crate::settings::ResolvedPolicy;
use crate::util::collections::SortedMap;

/// Idle groups may use a queue's or the broker's memory limit divided by this number.
const MEMORY_LIMIT_DIVISOR: u64 = 4;
/// A queue reserves from the budget in multiples of this size, and may use one without reserving.
const RESERVATION_BYTES: u64 = 16 << 10;

/// The bytes that remain for the idle groups of all of a broker's queues.
#[derive(Clone, Default)]
pub(crate) struct IdleGroupBudget(Arc<AtomicU64>);

impl IdleGroupBudget {
    pub(crate) fn new(broker_memory_limit: u64) -> Self {
        Self(Arc::new(AtomicU64::new(broker_memory_limit / MEMORY_LIMIT_DIVISOR)))
    }

    fn try_reserve_bytes(&self, bytes: u64) -> bool {
        let subtract = |remaining: u64| remaining.checked_sub(bytes);
        self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, subtract).is_ok()
    }

    fn release_bytes(&self, bytes: u64) {
        self.0.fetch_add(bytes, Ordering::Relaxed);
    }
}

pub(super) struct IdleGroups {
    /// Least recently used first, each with its size in bytes.
    groups: SortedMap<(NonZeroU64, (GroupId, u32))>,
    last_key: NonZeroU64,
    used_bytes: u64,
    reserved_bytes: u64,
    budget: IdleGroupBudget,
}

impl IdleGroups {
    pub(super) fn new(budget: IdleGroupBudget) -> Self {
        let groups = SortedMap::default();
        Self { groups, last_key: NonZeroU64::MIN, used_bytes: 0, reserved_bytes: 0, budget }
    }

    /// Adds group `id`, whose size is `bytes`, and returns the key that removes it.
    pub(super) fn insert(&mut self, id: GroupId, bytes: u32) -> NonZeroU64 {
        self.last_key = self.last_key.saturating_add(1);
        self.groups.insert((self.last_key, (id, bytes)));
        self.used_bytes += u64::from(bytes);
        self.last_key
    }

    pub(super) fn remove(&mut self, key: NonZeroU64) {
        if let Some((_, (_, bytes))) = self.groups.remove(key) {
            self.used_bytes -= u64::from(bytes);
        }
        if self.reserved_bytes > self.used_bytes {
            let unused_bytes =
                (self.reserved_bytes - self.used_bytes).next_multiple_of(RESERVATION_BYTES);
            self.reserved_bytes -= unused_bytes;
            self.budget.release_bytes(unused_bytes);
        }
    }

    /// Returns the least recently used group if the idle groups exceed a limit.
    pub(super) fn find_excess_group(&mut self, policy: &ResolvedPolicy) -> Option<GroupId> {
        let &(_, (oldest, _)) = self.groups.first()?;
        let max_bytes = RESERVATION_BYTES.max(policy.memory_limit / MEMORY_LIMIT_DIVISOR);
        let is_within_limits = self.groups.len() <= policy.max_idle_groups
            && self.used_bytes <= max_bytes
            && self.try_reserve_used_bytes();
        (!is_within_limits).then_some(oldest)
    }

    fn try_reserve_used_bytes(&mut self) -> bool {
        let missing_bytes = self.used_bytes.saturating_sub(self.reserved_bytes + RESERVATION_BYTES);
        let bytes = missing_bytes.next_multiple_of(RESERVATION_BYTES);
        let is_reserved = bytes == 0 || self.budget.try_reserve_bytes(bytes);
        if is_reserved {
            self.reserved_bytes += bytes;
        }
        is_reserved
    }
}

impl Drop for IdleGroups {
    fn drop(&mut self) {
        self.budget.release_bytes(self.reserved_bytes);
    }
}
