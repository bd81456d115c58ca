//! One queue as a pure state machine, without a lock, clock, thread or I/O. The caller passes the
//! current time and applies the results. A subscription is also a queue, so each delivery rule is
//! implemented once.
//!
//! [`Backlog`] is the entry point, and moves messages between the waiting and in-flight states. Its
//! `EligibilityIndex` decides which consumers may receive each waiting message. The other types
//! each index one aspect of the messages.

mod backlog;
mod browse_cursor;
mod consumers;
mod deadlines;
mod delay_index;
mod diagnostic_scan;
mod eligibility;
mod entry;
mod entry_table;
mod eviction;
mod groups;
mod idle_groups;
mod last_values;
mod memory;
mod order_units;
mod ordering_keys;
mod priority_queues;
mod reasons;
#[cfg(test)]
mod scaling_tests;
mod selector_cursor;
mod settlement;
#[cfg(test)]
mod tests;

pub(crate) use backlog::{Backlog, NextEntry};
pub(crate) use browse_cursor::BrowseCursor;
pub(crate) use consumers::{ConsumerConfig, ConsumerId, ConsumerStatus};
pub(crate) use deadlines::DeliverySchedule;
pub(crate) use delay_index::DELAY_INDEX_BATCH_SIZE;
pub(crate) use diagnostic_scan::{ClockSnapshot, DiagnosticScan};
pub(crate) use entry::{Entry, EntryCharge, EntryPosition, SortKey};
pub(crate) use eviction::{EvictedEntry, EvictionReason};
pub(crate) use idle_groups::IdleGroupBudget;
pub(crate) use last_values::LastValueState;
pub(crate) use memory::estimate_constraint_bytes;
pub(crate) use order_units::{UnitInsertPosition, UnitReservation, UnitSequence};
pub(crate) use ordering_keys::OrderingKeys;
pub use reasons::{Blocker, ConsumerInfo, Reason};
pub(crate) use settlement::{InFlightToken, InFlightTokenBatch, SettlementAction};

/// The maximum delivery count. The store uses `u32::MAX` to mean "consumed".
pub(crate) const MAX_DELIVERIES: u32 = u32::MAX - 1;

/// Maximum number of entries that one call processes, which bounds the lock hold time.
pub(crate) const MAX_ENTRIES_PER_LOCK: usize = 1024;

/// Counts entries or consumers that an operation visits, for tests of how its cost scales.
#[inline(always)]
fn record_visits(#[cfg_attr(not(test), expect(unused))] count: usize) {
    #[cfg(test)]
    scaling_tests::VISIT_COUNT.set(scaling_tests::VISIT_COUNT.get() + count);
}
