//! Tests of the store, mostly on the simulated disk.

mod corruption;
#[cfg(unix)]
mod descriptors;
mod entry_map;
mod format;
mod full_store;
mod links;
mod model;
mod opening;
mod operations;
mod os_disk;
mod power_loss;
mod space;
