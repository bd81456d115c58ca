//! A mutex for critical sections of tens of nanoseconds.
//!
//! It differs from a parking mutex in two ways that raise measured throughput. Unlocking is one
//! store. A thread under sustained contention backs off: two cores that alternate on one
//! queue exchange its cache lines constantly, and together do less than one core alone.

// Spinning would hide the broker's deadlocks from shuttle, which tests this mutex separately.
#[cfg(shuttle)]
pub(crate) use crate::util::sync::{Mutex as AdaptiveMutex, MutexGuard as AdaptiveMutexGuard};
#[cfg(not(shuttle))]
pub(crate) use spinning::{AdaptiveMutex, AdaptiveMutexGuard};

#[cfg(any(test, not(shuttle)))]
pub(crate) mod spinning {
    use std::cell::Cell;
    use std::time::Duration;

    use spin::mutex::{SpinMutex, SpinMutexGuard};

    use crate::runtime::yield_for;
    use crate::util::sync::atomic::{AtomicBool, Ordering};
    use crate::util::sync::{Backoff, Instant, Mutex, thread, thread_local};

    /// Two failed acquisitions by one thread within this interval indicate sustained contention.
    const CONTENTION_WINDOW: Duration = Duration::from_micros(3);
    /// Maximum spin time before a thread blocks on `waiter_queue`. A thread under sustained
    /// contention first yields for the same duration.
    const SPIN_TIMEOUT: Duration = Duration::from_micros(20);
    /// Wait time after which the first waiter sets `is_starving`, which disables the fast path.
    const STARVATION_THRESHOLD: Duration = Duration::from_micros(80);
    /// Wait time after which the first waiter sleeps instead of yielding, to avoid priority inversion.
    const SLEEP_THRESHOLD: Duration = Duration::from_micros(500);
    const SLEEP_INTERVAL: Duration = Duration::from_micros(50);

    thread_local! {
        static LAST_CONTENTION: Cell<Option<Instant>> = const { Cell::new(None) };
    }

    pub(crate) type AdaptiveMutexGuard<'a, T> = SpinMutexGuard<'a, T>;

    #[derive(Default)]
    #[repr(C)]
    pub(crate) struct AdaptiveMutex<T> {
        /// Affects fairness only; mutual exclusion never depends on it.
        is_starving: AtomicBool,
        /// Held by the one waiter that polls `inner`, while the others are parked.
        waiter_queue: Mutex<()>,
        inner: SpinMutex<T>,
    }

    impl<T> AdaptiveMutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self {
                is_starving: AtomicBool::new(false),
                waiter_queue: Mutex::new(()),
                inner: SpinMutex::new(value),
            }
        }

        #[inline(always)]
        pub(crate) fn lock(&self) -> AdaptiveMutexGuard<'_, T> {
            if self.is_fast_path_enabled()
                && let Some(guard) = self.inner.try_lock()
            {
                return guard;
            }
            self.lock_contended()
        }

        #[inline(always)]
        pub(crate) fn is_fast_path_enabled(&self) -> bool {
            !self.is_starving.load(Ordering::Relaxed)
        }

        #[cold]
        fn lock_contended(&self) -> AdaptiveMutexGuard<'_, T> {
            let start = Instant::now();
            let last_contention = LAST_CONTENTION.with(Cell::get);
            if last_contention.is_some_and(|last| start - last < CONTENTION_WINDOW) {
                yield_for(start, SPIN_TIMEOUT);
            }
            let guard = self.spin_for_lock().unwrap_or_else(|| self.lock_queued());
            LAST_CONTENTION.with(|last| last.set(Some(Instant::now())));
            guard
        }

        /// Reads before it writes, so that a waiter does not take the cache line from the holder.
        fn try_lock_if_free(&self) -> Option<AdaptiveMutexGuard<'_, T>> {
            if self.inner.is_locked() {
                return None;
            }
            self.inner.try_lock()
        }

        fn spin_for_lock(&self) -> Option<AdaptiveMutexGuard<'_, T>> {
            let start = Instant::now();
            let backoff = Backoff::new();
            while self.is_fast_path_enabled() && start.elapsed() < SPIN_TIMEOUT {
                if let Some(guard) = self.try_lock_if_free() {
                    return Some(guard);
                }
                backoff.snooze();
            }
            None
        }

        fn lock_queued(&self) -> AdaptiveMutexGuard<'_, T> {
            let _first_waiter = self.waiter_queue.lock();
            let start = Instant::now();
            let backoff = Backoff::new();
            loop {
                if let Some(guard) = self.try_lock_if_free() {
                    self.is_starving.store(false, Ordering::Relaxed);
                    return guard;
                }
                let wait_time = start.elapsed();
                if wait_time > STARVATION_THRESHOLD {
                    self.is_starving.store(true, Ordering::Relaxed);
                }
                if wait_time > SLEEP_THRESHOLD {
                    thread::sleep(SLEEP_INTERVAL);
                } else {
                    backoff.snooze();
                }
            }
        }
    }
}
