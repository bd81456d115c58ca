//! Edge cases in which a combination of features, a limit or a disk fault must not lose, reorder
//! or leak a message.

mod admission;
#[path = "../common/mod.rs"]
mod common;
mod dead_letter_limits;
mod deferral;
mod delays;
mod dispatch;
mod duplicate_keys;
mod duplicates;
mod errors;
mod events;
mod eviction;
#[cfg(feature = "serde")]
mod export;
mod handlers;
#[cfg(feature = "serde")]
mod import;
mod last_values;
mod memory;
mod model_findings;
mod redrive;
#[cfg(feature = "amqp")]
mod remote;
mod restart_fixture;
mod restarts;
mod settings;
mod store_files;
