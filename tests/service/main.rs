//! Features for services: async calls, typed bodies, worker pools, requests, settings and
//! observability.

mod administration;
#[cfg(feature = "async")]
mod async_api;
#[cfg(feature = "async")]
mod cancellation;
#[path = "../common/mod.rs"]
mod common;
mod explain;
mod requests;
#[cfg(feature = "serde")]
mod settings;
mod test_support;
#[cfg(feature = "tracing")]
mod traces;
#[cfg(feature = "serde")]
mod typed;
mod watch;
mod worker_pools;
