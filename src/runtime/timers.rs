//! Timers that wake a waker at a deadline.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::util::sync::{Condvar, Instant, Mutex, thread};

/// Converts `duration` to nanoseconds, saturating at 584 years.
pub(crate) fn convert_to_nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Wakers ordered by deadline. The owner of the clock calls
/// [`fire_expired_timers`](Self::fire_expired_timers).
#[derive(Default)]
pub(super) struct TimerQueue {
    state: Mutex<TimerQueueState>,
    condvar: Condvar,
}

#[derive(Default)]
struct TimerQueueState {
    wakers: BTreeMap<(u64, u64), Waker>,
    next_id: u64,
    thread_state: TimerThreadState,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum TimerThreadState {
    #[default]
    NotStarted,
    Running,
    SleepingUntil(u64),
    Stopped,
}

impl TimerQueue {
    pub(super) fn insert_timer(self: &Arc<Self>, deadline_nanos: u64, waker: Waker) -> TimerHandle {
        let mut state = self.state.lock();
        state.next_id += 1;
        let key = (deadline_nanos, state.next_id);
        state.wakers.insert(key, waker);
        if matches!(state.thread_state, TimerThreadState::SleepingUntil(wake_time) if deadline_nanos < wake_time)
        {
            state.thread_state = TimerThreadState::Running;
            self.condvar.notify_one();
        }
        TimerHandle { queue: self.clone(), key }
    }

    /// Wakes the timers that have expired at `now`, in order. A timer that is set during this call
    /// fires in the next call.
    pub(super) fn fire_expired_timers(&self, now: u64) {
        let mut expired = Vec::new();
        let mut state = self.state.lock();
        while let Some(first) = state.wakers.first_entry().filter(|first| first.key().0 <= now) {
            expired.push(first.remove());
        }
        drop(state);
        super::wake_all(expired);
    }
}

/// A pending timer, cancelled on drop.
pub(crate) struct TimerHandle {
    queue: Arc<TimerQueue>,
    key: (u64, u64),
}

impl Drop for TimerHandle {
    fn drop(&mut self) {
        // Dropping a waker can run user code, so the binding outlives the lock.
        let _waker = self.queue.state.lock().wakers.remove(&self.key);
    }
}

/// Timers in real time. The thread starts with the first timer, and sleeps while none is set.
pub(crate) struct Timers {
    queue: Arc<TimerQueue>,
    origin: Instant,
}

impl Timers {
    pub(crate) fn new() -> Self {
        Self { queue: Arc::default(), origin: Instant::now() }
    }

    /// Nanoseconds since these timers were created.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        convert_to_nanos(self.origin.elapsed())
    }

    pub(crate) fn wake_at(&self, deadline: Instant, waker: Waker) -> TimerHandle {
        self.set_timer(convert_to_nanos(deadline.saturating_duration_since(self.origin)), waker)
    }

    /// `deadline_nanos` is on the scale of [`now`](Self::now).
    pub(crate) fn set_timer(&self, deadline_nanos: u64, waker: Waker) -> TimerHandle {
        let timer = self.queue.insert_timer(deadline_nanos, waker);
        let mut state = self.queue.state.lock();
        if state.thread_state == TimerThreadState::NotStarted {
            let (queue, origin) = (self.queue.clone(), self.origin);
            // If spawning fails, the next timer retries it.
            if thread::Builder::new()
                .name("nookmq-timers".into())
                .spawn(move || run_timer_thread(&queue, origin))
                .is_ok()
            {
                state.thread_state = TimerThreadState::Running;
            }
        }
        timer
    }

    /// Ends the thread, and fires the pending timers early. A timer that is set later never fires,
    /// so its owner must check [`is_stopped`](Self::is_stopped) after setting it.
    pub(crate) fn stop(&self) {
        self.queue.state.lock().thread_state = TimerThreadState::Stopped;
        self.queue.condvar.notify_one();
        self.queue.fire_expired_timers(u64::MAX);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.queue.state.lock().thread_state == TimerThreadState::Stopped
    }
}

impl Drop for Timers {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run_timer_thread(queue: &TimerQueue, origin: Instant) {
    loop {
        queue.fire_expired_timers(convert_to_nanos(origin.elapsed()));
        let mut state = queue.state.lock();
        if state.thread_state == TimerThreadState::Stopped {
            return;
        }
        let next = state
            .wakers
            .first_key_value()
            .map_or(u64::MAX, |((deadline_nanos, _), _)| *deadline_nanos);
        state.thread_state = TimerThreadState::SleepingUntil(next);
        if next == u64::MAX {
            queue.condvar.wait(&mut state);
        } else {
            queue
                .condvar
                .wait_for(&mut state, Duration::from_nanos(next).saturating_sub(origin.elapsed()));
        }
        if state.thread_state != TimerThreadState::Stopped {
            state.thread_state = TimerThreadState::Running;
        }
    }
}
