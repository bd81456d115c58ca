//! Tests that span several layers and need crate-private access.

#[cfg(not(shuttle))]
mod journal;
#[cfg(not(shuttle))]
mod model;
#[cfg(not(shuttle))]
mod pool_drain;
#[cfg(shuttle)]
mod shuttle;
pub(crate) mod simulated_disk;
#[cfg(all(not(shuttle), feature = "async"))]
mod slow_disk;
