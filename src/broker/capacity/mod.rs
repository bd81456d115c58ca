//! Memory accounting for queues and for the broker.
//!
//! A message is charged twice: to its queue's limits, and to the broker's budget. The two differ
//! for a body that many subscriptions share, which the budget counts once.

mod budget;
mod charge;
mod grant_queue;
mod queue_capacity;
mod usage;

pub(super) use budget::{BudgetRequest, MemoryBudget};
pub(super) use charge::{CapacityCharge, MessageCharge, get_overhead_bytes};
pub(super) use grant_queue::{GrantId, GrantQueue};
pub(super) use queue_capacity::QueueCapacity;
pub(crate) use usage::TransactionUsage;
pub(super) use usage::{ResourceUsage, UsageDelta};
