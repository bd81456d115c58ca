//! Shuttle's locks and threads, with the API of `parking_lot`, and simulated time.
//!
//! Shuttle's own timeouts never expire. Here a short timeout expires when the scheduler next runs
//! its thread. A long timeout never expires, so that it cannot hide a lost wake-up.

use std::cell::Cell;
use std::ops::{Add, Deref, DerefMut, Sub};
use std::sync::PoisonError;
use std::time::Duration;

use shuttle::sync;

const MIN_INFINITE_TIMEOUT: Duration = Duration::from_millis(10);

std::thread_local! {
    /// All of shuttle's threads run on one real thread, so they share this.
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

fn advance_time(time: Duration) {
    let end = NOW.get() + time;
    thread::yield_now();
    NOW.set(NOW.get().max(end));
}

/// A time that depends on nothing but the schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(Duration);

impl Instant {
    pub(crate) fn now() -> Self {
        NOW.set(NOW.get() + Duration::from_micros(1));
        Self(NOW.get())
    }

    pub(crate) fn elapsed(&self) -> Duration {
        Self::now() - *self
    }

    pub(crate) fn checked_add(&self, time: Duration) -> Option<Self> {
        self.0.checked_add(time).map(Self)
    }

    pub(crate) fn saturating_duration_since(&self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0 + time)
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.saturating_duration_since(earlier)
    }
}

pub(crate) mod thread {
    pub(crate) use shuttle::thread::*;

    pub(crate) fn sleep(time: std::time::Duration) {
        super::advance_time(time)
    }

    pub(crate) fn park_timeout(timeout: std::time::Duration) {
        if timeout < super::MIN_INFINITE_TIMEOUT { super::advance_time(timeout) } else { park() }
    }
}

#[cfg(test)]
pub(crate) struct Backoff;

#[cfg(test)]
impl Backoff {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn snooze(&self) {
        thread::yield_now();
    }
}

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// `None` while the thread waits on a condition variable.
    inner: Option<sync::MutexGuard<'a, T>>,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        let inner = Some(self.0.lock().unwrap_or_else(PoisonError::into_inner));
        MutexGuard { mutex: self, inner }
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let inner = Some(self.0.try_lock().ok()?);
        Some(MutexGuard { mutex: self, inner })
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> MutexGuard<'_, T> {
    pub(crate) fn unlocked<R>(guard: &mut Self, operation: impl FnOnce() -> R) -> R {
        guard.inner = None;
        let result = operation();
        *guard = guard.mutex.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.inner.as_ref().expect("the guard holds the lock outside Condvar::wait")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.inner.as_mut().expect("the guard holds the lock outside Condvar::wait")
    }
}

#[derive(Default)]
pub(crate) struct RwLock<T>(sync::RwLock<T>);

impl<T> RwLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(sync::RwLock::new(value))
    }

    pub(crate) fn read(&self) -> sync::RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write(&self) -> sync::RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub(crate) struct Condvar(sync::Condvar);

pub(crate) struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    pub(crate) fn timed_out(&self) -> bool {
        self.0
    }
}

impl Condvar {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }

    pub(crate) fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        let wait = |inner| self.0.wait(inner).unwrap_or_else(PoisonError::into_inner);
        guard.inner = guard.inner.take().map(wait);
    }

    pub(crate) fn wait_while<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut must_wait: impl FnMut(&mut T) -> bool,
    ) {
        while must_wait(guard) {
            self.wait(guard);
        }
    }

    pub(crate) fn wait_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        timeout: Duration,
    ) -> WaitTimeoutResult {
        if timeout < MIN_INFINITE_TIMEOUT {
            MutexGuard::unlocked(guard, || advance_time(timeout));
        } else {
            self.wait(guard);
        }
        WaitTimeoutResult(timeout < MIN_INFINITE_TIMEOUT)
    }

    pub(crate) fn wait_until<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        deadline: Instant,
    ) -> WaitTimeoutResult {
        self.wait_for(guard, deadline - Instant::now())
    }
}
