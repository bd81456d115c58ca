//! One queue's usage, and its share of the memory budget.

use super::{CapacityCharge, MemoryBudget, ResourceUsage};

/// The maximum credit that a queue reserves from the budget in advance.
const CREDIT_CHUNK_BYTES: u64 = 128 << 10;

/// Senders own it, and learn of the capacity that consumers have released only periodically.
#[derive(Default)]
pub(in crate::broker) struct QueueCapacity {
    /// The usage of messages that are queued, in flight or reserved, and of this queue's dead letters.
    pub used: ResourceUsage,
    /// The bytes that are reserved from the budget and not yet used.
    pub credit_bytes: u64,
}

impl QueueCapacity {
    /// Consumers report released capacity to senders once it exceeds this size.
    pub const MAX_UNREPORTED_BYTES: u64 = 2 * CREDIT_CHUNK_BYTES;

    /// Adds `charge`, unless `budget` is exhausted.
    #[inline]
    pub fn try_add_charge(&mut self, charge: CapacityCharge, budget: &MemoryBudget) -> bool {
        if charge.budget_bytes > self.credit_bytes {
            let extra_bytes = self.used.bytes.min(CREDIT_CHUNK_BYTES);
            match budget.reserve_credit(charge.budget_bytes - self.credit_bytes, extra_bytes) {
                Some(bytes) => self.credit_bytes += bytes,
                None => return false,
            }
        }
        self.credit_bytes -= charge.budget_bytes;
        self.used += charge.usage;
        true
    }

    /// Subtracts `released` and retains its credit, unless too much credit would be unused.
    #[inline]
    pub fn reuse_capacity(&mut self, released: &mut CapacityCharge) {
        if self.credit_bytes + released.budget_bytes <= 4 * CREDIT_CHUNK_BYTES {
            self.subtract_charge(std::mem::take(released));
        }
    }

    #[inline]
    fn subtract_charge(&mut self, released: CapacityCharge) {
        self.used -= released.usage;
        self.credit_bytes += released.budget_bytes;
    }

    /// Subtracts `released`, and returns whether any credit went back to `budget`.
    pub fn release_capacity(
        &mut self,
        released: CapacityCharge,
        budget: &MemoryBudget,
        retains_credit: bool,
    ) -> bool {
        self.subtract_charge(released);
        let retained_bytes = if retains_credit { CREDIT_CHUNK_BYTES } else { 0 };
        let surplus_bytes = self.credit_bytes.saturating_sub(retained_bytes);
        if surplus_bytes > 0 {
            self.credit_bytes -= surplus_bytes;
            budget.release_bytes(surplus_bytes);
        }
        surplus_bytes > 0
    }
}
