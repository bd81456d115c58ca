//! The embedded broker. Each directory imports only from those before it:
//!
//! | Directory | Responsibility |
//! |---|---|
//! | [`dispatch`] | The delivery order of one queue, as a pure state machine. |
//! | [`capacity`] | Memory accounting for queues and for the broker. |
//! | [`persistence`] | The broker's records in the store. |
//! | [`queue`] | The locks and waiters around one backlog. It returns effects and applies none. |
//! | [`routing`] | Lookup of queues by name, and of subscriptions by topic. |
//! | [`engine`] | The API for sending, receiving and settling, which enforces every rule. |
//! | [`admin`] | Statistics, diagnostics and bulk operations. |
//!
//! # Lock order
//!
//! A thread acquires these locks only from left to right:
//!
//! ```text
//! session, topic route, subscriptions, deferred moves, budget pressure
//!     → apply lock → commit gate → registry → queue state
//! queue state → queue ingress buffer → budget waiters
//! queue state → queue timer
//! queue state → pending commits → store → queue records
//! ```
//!
//! Commits share the commit gate, and one commit can start another. Only a snapshot takes the gate
//! exclusively, with a timeout, and only a snapshot holds the locks of two queues, so commits across
//! destinations cannot deadlock. An append under a queue's lock only fills the log's buffer.
//! Wake-ups, disk I/O and user code run after that lock is released.

pub(crate) mod admin;
mod capacity;
pub(crate) mod dispatch;
pub(crate) mod engine;
mod persistence;
mod queue;
mod routing;

pub use admin::{BrokerStats, Explanation, QueueStats, Redriven};
pub(crate) use capacity::TransactionUsage;
pub use engine::Event;
#[cfg(feature = "serde")]
pub(crate) use persistence::SubscriptionRecord;
pub use queue::Counts;
