//! Worker pools that run on threads or on async tasks.
//!
//! Each worker has its own session and consumer, and processes one message at a time. The broker's
//! rules for Units-of-Order and groups therefore preserve the order, and the pool adds no ordering.

mod builder;
mod job;
mod pool;
mod worker;

pub use builder::WorkerPoolBuilder;
#[cfg(feature = "async")]
pub use builder::WorkerTask;
pub use job::{Job, Outcome};
pub use pool::{Drained, WorkerPool};
