//! Locks, atomics, threads and `Instant`, re-exported so that the shuttle model checker can replace
//! them.

#[cfg(shuttle)]
mod checked;

#[cfg(all(shuttle, test))]
pub(crate) use checked::Backoff;
#[cfg(shuttle)]
pub(crate) use {
    checked::{Condvar, Instant, Mutex, MutexGuard, RwLock, thread},
    shuttle::{sync::atomic, thread_local},
};
#[cfg(not(shuttle))]
pub(crate) use {
    crossbeam_utils::Backoff,
    parking_lot::{Condvar, Mutex, MutexGuard, RwLock},
    std::{sync::atomic, thread, thread_local, time::Instant},
};
