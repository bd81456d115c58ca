//! Runs single measurements for `peers`, with mimalloc as the global allocator.

#[allow(dead_code, reason = "only the driver uses targets and Java peers")]
mod catalogue;
#[path = "../common/mod.rs"]
mod common;
mod compaction;
mod implementations;
mod workloads;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    common::isolation::run_child_measurement(catalogue::measure);
}
