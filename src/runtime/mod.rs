//! Waiting, timers, clocks and spinning, written once for threads and tasks.

pub(crate) mod adaptive_mutex;
mod backoff;
pub(crate) mod clock;
mod executor;
mod oneshot;
mod parker;
mod spin;
mod timers;
mod wait;
mod wakers;
#[cfg(feature = "async")]
mod yield_budget;

pub(crate) use adaptive_mutex::{AdaptiveMutex, AdaptiveMutexGuard};
pub(crate) use backoff::get_backoff_delay;
pub(crate) use executor::BlockingExecutor;
pub(crate) use oneshot::Oneshot;
pub(crate) use parker::Parker;
pub(crate) use spin::{SpinMode, SpinPolicy, yield_for};
pub(crate) use timers::{TimerHandle, Timers, convert_to_nanos};
pub(crate) use wait::{Caller, Wait, WaitError, block_on};
pub(crate) use wakers::{CancellationToken, Wakeups, wake_all};
#[cfg(feature = "async")]
pub(crate) use yield_budget::YieldBudget;
