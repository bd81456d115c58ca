//! Tests of the public API, one module per subject. Most tests run on every embedded backend.

mod back_pressure;
#[path = "../common/mod.rs"]
mod common;
mod deep_queues;
mod dispatch;
mod duplicates;
mod expiry;
#[cfg(feature = "serde")]
mod export;
mod groups;
mod handles;
mod last_value;
mod limits;
mod listener_shutdown;
mod listeners;
mod many_listeners;
mod messages;
mod retries;
mod settlement;
mod time;
mod topics;
mod transactions;
mod unit_of_order;
mod urls;
