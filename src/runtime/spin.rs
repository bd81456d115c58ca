//! The spin policy: when a thread spins or yields instead of parking.
//!
//! Parking and waking a thread cost about 50 µs, so an event that is a microsecond away is worth
//! spinning for. Receivers, the blocking executor, group commit and [`AdaptiveMutex`] all wait
//! through this module.
//!
//! [`AdaptiveMutex`]: super::AdaptiveMutex

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use crate::util::sync::{Instant, Mutex, thread};

/// Number of checks before the first clock read.
const SPIN_LIMIT: usize = 64;
/// Duration of [`SpinMode::Busy`].
const BUSY_TIMEOUT: Duration = Duration::from_micros(10);
/// Duration of [`SpinMode::Yield`]: approximately the cost of parking.
const YIELD_TIMEOUT: Duration = Duration::from_micros(30);
/// With this many yielding threads one yield exceeds `YIELD_TIMEOUT`, and this many yields still
/// cost less than parking every thread. With fewer threads, a slow yield ran unrelated work.
const CONTENDED_YIELDER_COUNT: usize = 4;
/// After this many consecutive failures, only one wait in `RETRY_INTERVAL` spins.
const MAX_SPIN_FAILURES: u8 = 4;
const RETRY_INTERVAL: u8 = 64;
/// Waking a dozen parked threads takes as long as an operation of this duration.
const MAX_YIELDED_OPERATION: Duration = Duration::from_micros(200);
/// A yield this slow waited out another thread's time slice, so the cores are oversubscribed.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// After a slow yield, [`SpinPolicy::yield_during_operation`] does nothing for this duration.
const OVERSUBSCRIBED_DURATION: Duration = Duration::from_millis(100);

/// The number of threads in the process that are waiting in [`SpinMode::Yield`].
static YIELDER_COUNT: CachePadded<AtomicUsize> = CachePadded::new(AtomicUsize::new(0));

#[derive(Clone, Copy)]
pub(crate) enum SpinMode {
    /// Keeps the core. An executor thread that yields may not run again for milliseconds.
    Busy,
    Yield,
}

/// The spin history of one wait site. It is only a hint, so racing updates are harmless.
#[derive(Default)]
pub(crate) struct SpinPolicy {
    failure_count: AtomicU8,
    oversubscribed_since: Mutex<Option<Instant>>,
}

impl SpinPolicy {
    /// Spins for a few microseconds, unless recent spins have failed, and returns `is_ready()`.
    pub(crate) fn spin_until(&self, mode: SpinMode, is_ready: impl Fn() -> bool) -> bool {
        let failure_count = self.failure_count.load(Ordering::Relaxed);
        if !cfg!(shuttle) && failure_count <= MAX_SPIN_FAILURES && !spin_without_clock(&is_ready) {
            let start = Instant::now();
            match mode {
                SpinMode::Busy => {
                    while !spin_without_clock(&is_ready) && start.elapsed() < BUSY_TIMEOUT {}
                }
                SpinMode::Yield => yield_until_ready(start, &is_ready),
            }
        }
        let has_succeeded = is_ready();
        let failure_count = match failure_count + 1 {
            _ if has_succeeded => 0,
            count if count < MAX_SPIN_FAILURES + RETRY_INTERVAL => count,
            _ => MAX_SPIN_FAILURES,
        };
        self.failure_count.store(failure_count, Ordering::Relaxed);
        has_succeeded
    }

    /// Yields while another thread runs an operation that last took `expected_duration`, such as
    /// a sync, until `is_ready` or `timeout`. Returns immediately if parking is cheaper.
    pub(crate) fn yield_during_operation(
        &self,
        expected_duration: Duration,
        timeout: Option<Duration>,
        is_ready: impl Fn() -> bool,
    ) {
        if cfg!(shuttle) || expected_duration >= MAX_YIELDED_OPERATION {
            return;
        }
        let start = Instant::now();
        let oversubscribed_since = *self.oversubscribed_since.lock();
        if oversubscribed_since.is_some_and(|since| start - since < OVERSUBSCRIBED_DURATION) {
            return;
        }
        let timeout = timeout.unwrap_or(Duration::MAX).min(2 * expected_duration);
        while !is_ready() && start.elapsed() < timeout {
            thread::yield_now();
        }
        if start.elapsed() > SLOW_YIELD {
            *self.oversubscribed_since.lock() = Some(Instant::now());
        }
    }
}

/// Yields until `duration` has passed since `start`, so that another thread runs uncontended.
pub(crate) fn yield_for(start: Instant, duration: Duration) {
    while start.elapsed() < duration {
        thread::yield_now();
    }
}

fn spin_without_clock(is_ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPIN_LIMIT {
        if is_ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

fn yield_until_ready(start: Instant, is_ready: impl Fn() -> bool) {
    YIELDER_COUNT.fetch_add(1, Ordering::Relaxed);
    for yield_count in 1.. {
        thread::yield_now();
        let is_contended = || {
            yield_count < CONTENDED_YIELDER_COUNT
                && YIELDER_COUNT.load(Ordering::Relaxed) >= CONTENDED_YIELDER_COUNT
        };
        if is_ready() || (start.elapsed() > YIELD_TIMEOUT && !is_contended()) {
            break;
        }
    }
    YIELDER_COUNT.fetch_sub(1, Ordering::Relaxed);
}
