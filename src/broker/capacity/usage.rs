//! The resources that messages and transactions use.

use std::ops::{Add, AddAssign, Sub, SubAssign};

use foldhash::HashMap;

use super::CapacityCharge;
use crate::broker::dispatch::Entry;
use crate::settings::ResolvedPolicy;

/// A transaction may replace each message that it has received by one that is this much larger,
/// until the usage is an eighth above the limit.
const MAX_HEADER_GROWTH_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::broker) struct ResourceUsage {
    pub message_count: u64,
    pub bytes: u64,
}

impl ResourceUsage {
    pub const fn new(message_count: u64, bytes: u64) -> Self {
        Self { message_count, bytes }
    }

    #[inline]
    pub fn from_entry(entry: &Entry) -> Self {
        Self::new(1, entry.charge.bytes.into())
    }

    /// Returns the typical charge of a message of `size` bytes while its body is in memory.
    pub fn estimate_resident_bytes(size: u32) -> u64 {
        u64::from(size) + 256
    }

    #[inline]
    pub fn from_policy_limits(policy: &ResolvedPolicy) -> Self {
        Self::new(policy.max_messages, policy.memory_limit)
    }

    #[inline]
    pub fn is_within(self, limit: Self) -> bool {
        self.message_count <= limit.message_count && self.bytes <= limit.bytes
    }
}

impl Add for ResourceUsage {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self::new(self.message_count + other.message_count, self.bytes + other.bytes)
    }
}

/// Saturates at zero.
impl Sub for ResourceUsage {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self::new(
            self.message_count.saturating_sub(other.message_count),
            self.bytes.saturating_sub(other.bytes),
        )
    }
}

impl AddAssign for ResourceUsage {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for ResourceUsage {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

/// The usage that a transaction adds and removes when it commits.
#[derive(Clone, Copy, Default)]
pub(in crate::broker) struct UsageDelta {
    pub added: ResourceUsage,
    pub removed: ResourceUsage,
}

impl UsageDelta {
    /// Whether `requested` would exceed `limit` even if only this transaction used capacity.
    pub fn can_never_fit(self, requested: ResourceUsage, limit: ResourceUsage) -> bool {
        !self.can_fit(self.added + self.removed, requested, limit)
    }

    /// Whether `requested` may be added to `used`. The commit that adds it also frees what the
    /// transaction has received, so a transaction that removes as much as it adds always fits.
    pub fn can_fit(
        self,
        used: ResourceUsage,
        requested: ResourceUsage,
        limit: ResourceUsage,
    ) -> bool {
        let total = used + requested - self.removed;
        let added = self.added + requested;
        let is_similar_size = added.bytes
            <= self.removed.bytes + self.removed.message_count * MAX_HEADER_GROWTH_BYTES
            && total.bytes <= limit.bytes.saturating_add(limit.bytes / 8);
        (total.message_count <= limit.message_count
            || added.message_count <= self.removed.message_count)
            && (total.bytes <= limit.bytes || added.bytes <= self.removed.bytes || is_similar_size)
    }

    /// Whether the transaction has reserved or received anything.
    pub fn holds_capacity(self) -> bool {
        self.added.message_count + self.removed.message_count > 0
    }

    pub fn is_offset_by_removals(self, requested: ResourceUsage) -> bool {
        (self.added + requested).is_within(self.removed)
    }
}

/// A transaction's deltas by queue. They are summed incrementally, and only once a limit is reached.
#[derive(Default)]
pub(crate) struct TransactionUsage {
    by_queue_id: HashMap<u64, UsageDelta>,
    pub(in crate::broker) total: UsageDelta,
    pub(in crate::broker) counted_enqueue_count: usize,
    /// The session's tag of the last delivery that has been counted.
    pub counted_delivery_tag: u64,
}

impl TransactionUsage {
    pub(in crate::broker) fn record_addition(&mut self, queue_id: u64, charge: CapacityCharge) {
        self.by_queue_id.entry(queue_id).or_default().added += charge.usage;
        self.total.added += ResourceUsage::new(1, charge.budget_bytes);
    }

    pub(in crate::broker) fn record_removal(&mut self, queue_id: u64, usage: ResourceUsage) {
        self.by_queue_id.entry(queue_id).or_default().removed += usage;
        self.total.removed += usage;
    }

    pub(in crate::broker) fn get_delta(&self, queue_id: u64) -> UsageDelta {
        self.by_queue_id.get(&queue_id).copied().unwrap_or_default()
    }
}
