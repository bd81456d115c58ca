//! Recomputing the recovered delays and retries when the wall clock is corrected.
//!
//! Recovery converts stored wall-clock deadlines to monotonic ones. If the clock was behind at that
//! time, as it is on a machine that starts at 1970, those deadlines are too late.

use std::sync::{Arc, Weak};
use std::task::Wake;

use super::Engine;
use crate::broker::dispatch::EntryPosition;
use crate::broker::queue::QueueShared;
use crate::runtime::TimerHandle;
use crate::runtime::clock::NANOS_PER_MILLI;

/// The interval of the check, and the smallest step that it acts on.
const CHECK_INTERVAL_MILLIS: u64 = 1000;

pub(super) struct RecoveredSchedule {
    pub queue: Weak<QueueShared>,
    pub position: EntryPosition,
    pub deliver_at_millis: u64,
    pub deliver_at_nanos: u64,
}

#[derive(Default)]
pub(super) struct ClockStepWatcher {
    /// The latest deadline first.
    schedules: Vec<RecoveredSchedule>,
    /// The wall clock minus the monotonic clock when the deadlines were computed.
    offset_millis: i128,
    timer: Option<TimerHandle>,
}

impl Engine {
    /// `offset_millis` is the value of [`get_clock_offset`](Self::get_clock_offset) that `schedules` assume.
    pub(super) fn watch_clock_steps(
        self: &Arc<Self>,
        mut schedules: Vec<RecoveredSchedule>,
        offset_millis: i128,
    ) {
        schedules.sort_unstable_by_key(|schedule| std::cmp::Reverse(schedule.deliver_at_nanos));
        *self.clock_step_watcher.lock() =
            ClockStepWatcher { schedules, offset_millis, timer: None };
        self.check_clock_step();
    }

    pub(super) fn get_clock_offset(&self) -> i128 {
        i128::from(self.clock.get_unix_millis())
            - i128::from(self.clock.get_monotonic_nanos() / NANOS_PER_MILLI)
    }

    fn check_clock_step(self: &Arc<Self>) {
        let watcher = &mut *self.clock_step_watcher.lock();
        let offset_millis = self.get_clock_offset();
        if offset_millis - watcher.offset_millis > i128::from(CHECK_INTERVAL_MILLIS) {
            watcher.offset_millis = offset_millis;
            watcher.schedules.retain_mut(|schedule| self.recompute_schedule(schedule));
        }
        let now_nanos = self.clock.get_monotonic_nanos();
        while watcher.schedules.pop_if(|schedule| schedule.deliver_at_nanos <= now_nanos).is_some()
        {
        }
        if watcher.schedules.len() < watcher.schedules.capacity() / 4 {
            watcher.schedules.shrink_to_fit();
        }
        watcher.timer = (!watcher.schedules.is_empty()).then(|| {
            let waker = Arc::new(ClockStepWaker(Arc::downgrade(self))).into();
            self.clock.set_timer(self.clock.get_deadline_after(CHECK_INTERVAL_MILLIS), waker)
        });
    }

    /// Moves the deadline earlier if the wall clock says so. Returns whether the entry still waits for it.
    fn recompute_schedule(self: &Arc<Self>, schedule: &mut RecoveredSchedule) -> bool {
        let Some(queue) = schedule.queue.upgrade() else { return false };
        let remaining_millis =
            schedule.deliver_at_millis.saturating_sub(self.clock.get_unix_millis());
        let new_nanos =
            self.clock.get_deadline_after(remaining_millis).min(schedule.deliver_at_nanos);
        let old_nanos = std::mem::replace(&mut schedule.deliver_at_nanos, new_nanos);
        self.update_queue(&queue, |state| {
            let backlog = &mut state.backlog;
            let current = backlog.get_delivery_schedule(schedule.position);
            backlog.peek_entry(schedule.position).is_some()
                && current.is_some_and(|current| current.deliver_at_nanos() == old_nanos)
                && backlog.reschedule_entry(schedule.position, new_nanos)
        })
    }
}

struct ClockStepWaker(Weak<Engine>);

impl Wake for ClockStepWaker {
    fn wake(self: Arc<Self>) {
        if let Some(engine) = self.0.upgrade() {
            engine.run_timer_job(|engine| engine.check_clock_step());
        }
    }
}
