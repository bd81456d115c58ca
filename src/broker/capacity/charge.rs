//! The memory that is charged for a message.

use std::ops::AddAssign;

use super::ResourceUsage;
use crate::broker::dispatch::{Entry, EntryCharge};
use crate::message::Message;

/// The memory of a message in the store's index.
const STORE_INDEX_BYTES: u32 = 12;
/// A body is charged to the budget once if that saves this much. Below it, the contended counter
/// of the copies would cost more time than the exact charge is worth.
const MIN_SHARED_SAVING_BYTES: u64 = 16 << 10;
/// A dead letter's headers need about this much, and its move cannot be rejected. With this minimum,
/// moving every message in memory at most doubles the usage.
const MIN_RESIDENT_CHARGE_BYTES: u32 = 272;

/// Returns the memory of one copy of a message without its body.
#[inline]
pub(in crate::broker) fn get_overhead_bytes(is_stored: bool, constraint_bytes: u32) -> u32 {
    size_of::<Entry>() as u32 + constraint_bytes + if is_stored { STORE_INDEX_BYTES } else { 0 }
}

/// An amount of a queue's capacity and of the broker's budget.
#[derive(Clone, Copy, Default)]
pub(in crate::broker) struct CapacityCharge {
    pub usage: ResourceUsage,
    pub budget_bytes: u64,
}

impl CapacityCharge {
    #[inline]
    pub fn new(message_count: u64, bytes: u64) -> Self {
        Self { usage: ResourceUsage::new(message_count, bytes), budget_bytes: bytes }
    }

    /// Returns what the removal of `entry` frees. Call it once for each entry.
    #[inline]
    pub fn release_entry(entry: &Entry) -> Self {
        let mut charge = Self::new(1, entry.charge.bytes.into());
        if entry.charge.has_shared_body() {
            charge.budget_bytes -= count_retained_body_bytes(entry);
        }
        charge
    }
}

/// Returns the size of the shared body of `entry` if another copy still holds it.
#[cold]
fn count_retained_body_bytes(entry: &Entry) -> u64 {
    match entry.peek_message() {
        Some(message) if !entry.content.release_queued_copy() => {
            message.get_allocated_bytes() as u64
        }
        _ => 0,
    }
}

impl AddAssign for CapacityCharge {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.usage += other.usage;
        self.budget_bytes += other.budget_bytes;
    }
}

/// The charge for the copies of one message that is being sent.
#[derive(Clone, Copy)]
pub(in crate::broker) struct MessageCharge {
    pub overhead_bytes: u32,
    body_bytes: u32,
    is_body_shared: bool,
}

impl MessageCharge {
    /// `resident_message` is `None` for a body that stays in the store.
    #[inline(always)]
    pub fn new(resident_message: Option<&Message>, overhead_bytes: u32, copy_count: usize) -> Self {
        let allocated_bytes = match resident_message {
            Some(message) => message.get_allocated_bytes() as u64,
            None => 0,
        };
        let body_bytes = allocated_bytes.min((u32::MAX - overhead_bytes).into());
        let saving_bytes = body_bytes * copy_count.saturating_sub(1) as u64;
        let is_body_shared =
            saving_bytes >= MIN_SHARED_SAVING_BYTES && body_bytes == allocated_bytes;
        let mut body_bytes = body_bytes as u32;
        if resident_message.is_some() && !is_body_shared {
            body_bytes = body_bytes.max(MIN_RESIDENT_CHARGE_BYTES.saturating_sub(overhead_bytes));
        }
        Self { overhead_bytes, body_bytes, is_body_shared }
    }

    #[inline]
    pub fn to_entry_charge(self) -> EntryCharge {
        EntryCharge::new(self.overhead_bytes + self.body_bytes, self.is_body_shared)
    }

    /// Returns the charge of the copy at `index`. The first pays the budget for a shared body, and
    /// the last to be removed releases it.
    #[inline]
    pub fn get_copy_charge(self, index: usize) -> CapacityCharge {
        let mut charge = CapacityCharge::new(1, (self.overhead_bytes + self.body_bytes).into());
        if self.is_body_shared && index > 0 {
            charge.budget_bytes = self.overhead_bytes.into();
        }
        charge
    }

    pub fn get_total_budget_bytes(self, copy_count: usize) -> u64 {
        (0..copy_count).map(|index| self.get_copy_charge(index).budget_bytes).sum()
    }
}
