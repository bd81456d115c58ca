//! The wall clock and the monotonic clock, and a manual clock for tests.
//!
//! Timestamps and expiry use the wall clock, since they are written on the message. Delays and
//! retries use the monotonic clock, so that setting the wall clock does not change their length.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, SystemTime};

use super::timers::TimerQueue;
use crate::runtime::{TimerHandle, Timers, convert_to_nanos};
use crate::util::sync::Mutex;

pub(crate) const NANOS_PER_MILLI: u64 = 1_000_000;

/// Milliseconds since 1970, and at least 1, since 0 means "none" in a header.
#[inline]
fn convert_to_unix_millis(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_secs().saturating_mul(1000).saturating_add(since.subsec_millis().into()).max(1)
}

thread_local! {
    /// The start and end of the last observed millisecond, and its Unix time. Comparing two times is much
    /// cheaper than subtracting them.
    static CACHED_MILLISECOND: Cell<(SystemTime, SystemTime, u64)> =
        const { Cell::new((SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH, 0)) };
}

#[inline]
pub(crate) fn get_system_millis() -> u64 {
    let now = SystemTime::now();
    match CACHED_MILLISECOND.get() {
        (start, end, millis) if start <= now && now < end => millis,
        _ => cache_millisecond(now),
    }
}

#[cold]
fn cache_millisecond(now: SystemTime) -> u64 {
    let millis = convert_to_unix_millis(now);
    let start = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    CACHED_MILLISECOND.set((start, start + Duration::from_millis(1), millis));
    millis
}

/// A clock that advances only when a test calls `advance`, so that delays take no real time.
///
/// It drives timestamps, expiry, delays and retries. The timeouts of calls stay in real time.
///
/// ```
/// use nookmq::{AckMode, Broker, ConnectionFactory, ManualClock, Message, Queue};
/// use std::time::Duration;
///
/// let clock = ManualClock::new();
/// let broker = Broker::builder().clock(&clock).in_memory()?;
/// let session = ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
/// let reminders = Queue::new("reminders")?;
/// let consumer = session.create_consumer(&reminders)?;
///
/// let day = Duration::from_secs(24 * 60 * 60);
/// session.send(&reminders, Message::text("call back").with_delay(day))?;
/// assert!(consumer.try_receive()?.is_none());
/// clock.advance(day);
/// assert!(consumer.try_receive()?.is_some());
/// # Ok::<(), nookmq::Error>(())
/// ```
#[derive(Clone)]
pub struct ManualClock {
    time: Arc<Mutex<ManualTime>>,
    timers: Arc<TimerQueue>,
}

struct ManualTime {
    wall: Duration,
    monotonic_nanos: u64,
}

impl ManualClock {
    /// The latest time that a message's headers can hold without overflow: about the year 6400.
    const MAX_TIME: Duration = Duration::from_millis(1 << 47);

    /// Creates a clock that starts at the current system time.
    pub fn new() -> Self {
        let time =
            ManualTime { wall: Duration::from_millis(get_system_millis()), monotonic_nanos: 0 };
        Self { time: Arc::new(Mutex::new(time)), timers: Arc::default() }
    }

    /// Returns the clock's current time.
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.time.lock().wall
    }

    /// Advances the clock. Expiry, delays and retries up to the new time have been processed when
    /// this returns.
    pub fn advance(&self, duration: Duration) {
        let mut time = self.time.lock();
        time.wall = time.wall.saturating_add(duration).min(Self::MAX_TIME);
        time.monotonic_nanos = time.monotonic_nanos.saturating_add(convert_to_nanos(duration));
        let now = time.monotonic_nanos;
        drop(time);
        self.timers.fire_expired_timers(now);
    }

    /// Sets the wall clock forward or backward without advancing monotonic time, as a correction of
    /// the system clock does. Expiry follows the new time; delays and retries do not.
    pub fn set(&self, now: SystemTime) {
        self.time.lock().wall =
            now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().min(Self::MAX_TIME);
        self.timers.fire_expired_timers(u64::MAX);
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}

pub(crate) struct Clock {
    manual: Option<ManualClock>,
    /// Always in real time.
    pub timers: Timers,
}

impl Clock {
    pub(crate) fn new(manual: Option<ManualClock>) -> Self {
        Self { manual, timers: Timers::new() }
    }

    /// Milliseconds since 1970.
    #[inline]
    pub(crate) fn get_unix_millis(&self) -> u64 {
        match &self.manual {
            Some(manual) => convert_to_unix_millis(manual.now()),
            None => get_system_millis(),
        }
    }

    /// Nanoseconds since an arbitrary origin.
    #[inline]
    pub(crate) fn get_monotonic_nanos(&self) -> u64 {
        match &self.manual {
            Some(manual) => manual.time.lock().monotonic_nanos,
            None => self.timers.now(),
        }
    }

    /// Milliseconds since an arbitrary origin, accurate to a few and much cheaper to read.
    #[inline]
    pub(crate) fn get_coarse_millis(&self) -> u64 {
        match &self.manual {
            Some(manual) => manual.time.lock().monotonic_nanos / NANOS_PER_MILLI,
            None => {
                let ticks = coarsetime::Instant::now_without_cache_update().as_ticks();
                coarsetime::Duration::from_ticks(ticks).as_millis()
            }
        }
    }

    /// The monotonic time `millis` milliseconds from now.
    pub(crate) fn get_deadline_after(&self, millis: u64) -> u64 {
        self.get_deadline_after_nanos(millis.saturating_mul(NANOS_PER_MILLI))
    }

    /// The monotonic time `nanos` nanoseconds from now.
    pub(crate) fn get_deadline_after_nanos(&self, nanos: u64) -> u64 {
        self.get_monotonic_nanos().saturating_add(nanos)
    }

    /// Converts a future monotonic time to Unix milliseconds. A past time gives the current time.
    #[cfg(feature = "serde")]
    pub(crate) fn convert_to_unix_time(&self, monotonic_nanos: u64) -> u64 {
        self.get_unix_millis()
            + monotonic_nanos.saturating_sub(self.get_monotonic_nanos()).div_ceil(NANOS_PER_MILLI)
    }

    /// Whether a manual clock has already passed `deadline_nanos`. A timer for that deadline would
    /// not fire until the clock is advanced again.
    pub(crate) fn has_manual_clock_passed(&self, deadline_nanos: u64) -> bool {
        self.manual.is_some() && deadline_nanos <= self.get_monotonic_nanos()
    }

    /// Wakes `waker` at a monotonic time, or earlier if a manual clock is set.
    pub(crate) fn set_timer(&self, deadline_nanos: u64, waker: Waker) -> TimerHandle {
        match &self.manual {
            Some(manual) => manual.timers.insert_timer(deadline_nanos, waker),
            None => self.timers.set_timer(deadline_nanos, waker),
        }
    }
}
