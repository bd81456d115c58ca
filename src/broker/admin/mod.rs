//! Administration of queues and subscriptions. These functions may wait for the disk.

mod explain;
#[cfg(feature = "serde")]
mod export;
mod operations;
mod redrive;
mod stats;
mod unit_order;

pub use explain::Explanation;
pub(crate) use explain::explain_queue;
#[cfg(feature = "serde")]
pub(crate) use export::{ExportItem, ExportedMessage, Importer, export_items};
pub(crate) use operations::{
    browse_queue, cancel_delayed_message, delete_queue, purge_queue, resume_unit, set_paused,
};
pub use redrive::Redriven;
pub(crate) use redrive::redrive_messages;
pub use stats::{BrokerStats, QueueStats};
pub(crate) use stats::{get_broker_stats, get_queue_stats};
