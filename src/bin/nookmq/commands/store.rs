//! Opens a store in maintenance mode.

use std::path::Path;

use nookmq::{Broker, BrokerSettings, Limits, QueueName};

use super::error::{CommandError, ExitStatus, Result};
use super::progress;

/// Returns high limits, because the application that wrote the store may have raised any of them.
pub fn create_limits() -> Limits {
    Limits::new()
        .name_size(16 << 10)
        .properties(usize::MAX)
        .selector_size(16 << 20)
        .selector_depth(200)
}

/// Disables the cache, because no command reads a message twice.
pub fn create_settings() -> BrokerSettings {
    Broker::builder().cache_size(0).limits(create_limits())
}

#[derive(Clone, Copy)]
pub enum StoreAccess {
    ReadOnly,
    ReadWrite,
}

/// Opens `store`, runs `operation` and closes the store.
pub fn run_with_broker(
    store: &Path,
    access: StoreAccess,
    operation: impl FnOnce(&Broker) -> Result,
) -> Result {
    let broker = progress::run_with_indicator("Opening", || match access {
        StoreAccess::ReadOnly => create_settings().open_for_inspection(store),
        StoreAccess::ReadWrite => create_settings().open_for_maintenance(store),
    })?;
    let result = operation(&broker);
    result.and(broker.close().map_err(CommandError::from))
}

/// The library treats a missing queue as empty, which would hide a mistyped name.
pub fn check_queue_exists(broker: &Broker, queue: &QueueName) -> Result {
    if broker.stats()?.queues.iter().any(|stats| stats.name == *queue) {
        return Ok(());
    }
    Err(CommandError::new(
        ExitStatus::NotFound,
        format!("the store has no {queue}; `nookmq list` lists its queues"),
    ))
}
