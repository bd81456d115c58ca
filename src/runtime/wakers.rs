//! Collections of wakers, and a cancellation token.

use std::task::Waker;

use slab::Slab;
use smallvec::SmallVec;

use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicBool, Ordering};

/// Wakers that are collected under a lock and woken after its release.
pub(crate) type Wakeups = SmallVec<Waker, 2>;

pub(crate) fn wake_all(wakers: impl IntoIterator<Item = Waker>) {
    for waker in wakers {
        waker.wake();
    }
}

/// The wakers of all callers that wait for one event.
#[derive(Default)]
pub(super) struct WakerSet(Mutex<Slab<Option<Waker>>>);

impl WakerSet {
    pub(crate) fn create_registration(&self) -> WakerRegistration<'_> {
        WakerRegistration { set: self, key: None }
    }

    pub(crate) fn wake_all(&self) {
        let wakers: Wakeups =
            self.0.lock().iter_mut().filter_map(|(_, waker)| waker.take()).collect();
        wake_all(wakers);
    }
}

/// One caller's entry in a [`WakerSet`], removed on drop.
pub(super) struct WakerRegistration<'a> {
    set: &'a WakerSet,
    key: Option<usize>,
}

impl WakerRegistration<'_> {
    /// Call this before checking the condition, or a wake-up between the two is lost.
    pub(crate) fn register(&mut self, waker: &Waker) {
        let mut wakers = self.set.0.lock();
        let key = *self.key.get_or_insert_with(|| wakers.insert(None));
        wakers[key] = Some(waker.clone());
    }
}

impl Drop for WakerRegistration<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            // Dropping a waker can run user code, so the binding outlives the lock.
            let _waker = self.set.0.lock().remove(key);
        }
    }
}

/// A flag that, once set, ends every wait that was given it.
#[derive(Default)]
pub(crate) struct CancellationToken {
    is_cancelled: AtomicBool,
    pub(super) waiters: WakerSet,
}

impl CancellationToken {
    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Acquire)
    }

    /// Returns `true` for the first call only.
    pub(crate) fn cancel_waits(&self) -> bool {
        let was_cancelled = self.is_cancelled.swap(true, Ordering::AcqRel);
        self.waiters.wake_all();
        !was_cancelled
    }
}
