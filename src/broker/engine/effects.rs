//! Changing a queue, and applying the effects that it returns.

use std::sync::{Arc, Weak};
use std::task::Wake;

use super::Engine;
use crate::broker::queue::{QueueEffects, QueueShared, QueueState};
use crate::runtime::{AdaptiveMutexGuard, Caller, wake_all};

impl Engine {
    /// Runs `update` under the lock of `queue`, and applies the effects after releasing it.
    #[inline(always)]
    pub(in crate::broker) fn update_queue<R>(
        self: &Arc<Self>,
        queue: &Arc<QueueShared>,
        update: impl FnOnce(&mut QueueState) -> R,
    ) -> R {
        let mut state = queue.state.lock();
        let result = update(&mut state);
        if queue.has_effects(&state) {
            self.apply_effects(queue, state);
        }
        result
    }

    /// Like [`update_queue`](Self::update_queue), for an update that must see every sent message.
    #[inline(never)]
    pub(in crate::broker) fn drain_and_update_queue<R>(
        self: &Arc<Self>,
        queue: &Arc<QueueShared>,
        update: impl FnOnce(&mut QueueState) -> R,
    ) -> R {
        self.update_queue(queue, |state| {
            if queue.has_buffered_entries() {
                queue.drain_ingress(state);
            }
            update(state)
        })
    }

    #[inline(never)]
    fn apply_effects(
        self: &Arc<Self>,
        queue: &Arc<QueueShared>,
        mut state: AdaptiveMutexGuard<'_, QueueState>,
    ) {
        let effects: QueueEffects = queue.collect_effects(&mut state);
        drop(state);
        wake_all(effects.wakeups);
        if effects.has_released_budget {
            self.budget.grant_requests();
        }
        if effects.may_exceed_budget {
            self.reclaim_credit_if_overcommitted();
        }
        if let Some(deadline_nanos) = effects.expiry_deadline_nanos {
            self.set_queue_timer(queue, deadline_nanos);
        }
        if let Some(deadline_nanos) = effects.delivery_deadline_nanos {
            self.set_queue_timer(queue, deadline_nanos);
            if self.clock.has_manual_clock_passed(deadline_nanos) {
                self.update_queue(queue, |state| {
                    state.scheduled.delivery_nanos = u64::MAX;
                    while !state.backlog.release_scheduled_entries(self.clock.get_monotonic_nanos())
                    {
                    }
                });
            }
        }
        if let Some(counts) = effects.final_counts {
            *self.registry.removed_queue_counts.lock() += counts;
        }
        for (index, bytes) in effects.released_origins {
            self.release_origin(index, bytes);
        }
        // The caller may be a task, and did not request this work.
        self.settle_evicted_entries(queue, effects.evicted, Caller::Task);
        if effects.is_unused {
            self.remove_unused_queue(queue);
        }
    }

    /// Ensures that the deadlines of `queue` are processed by `deadline_nanos`.
    pub(super) fn set_queue_timer(self: &Arc<Self>, queue: &Arc<QueueShared>, deadline_nanos: u64) {
        let mut timer = queue.timer.lock();
        if timer.as_ref().is_none_or(|(current, _)| deadline_nanos < *current) {
            let waker = Arc::new(DeadlineWaker {
                engine: Arc::downgrade(self),
                queue: Arc::downgrade(queue),
            });
            *timer = Some((deadline_nanos, self.clock.set_timer(deadline_nanos, waker.into())));
        }
    }

    /// Processes every expiry and delay that is due, without waiting for dead letters to be synced.
    pub(in crate::broker) fn process_all_deadlines(self: &Arc<Self>, queue: &Arc<QueueShared>) {
        while !self.drain_and_update_queue(queue, |state| queue.process_deadlines(state)) {}
    }

    /// Processes a bounded number of deadlines and waits for the disk. Returns `false` if more are due.
    pub(super) fn handle_queue_timer(self: &Arc<Self>, queue: &Arc<QueueShared>) -> bool {
        // Cleared first, so that no deadline that is requested from now on relies on this timer.
        *queue.timer.lock() = None;
        let (is_finished, evicted) = self.update_queue(queue, |state| {
            state.scheduled.expiry_millis = u64::MAX;
            state.scheduled.delivery_nanos = u64::MAX;
            queue.drain_ingress(state);
            let is_finished = queue.process_deadlines(state);
            (is_finished, state.detach_evicted_entries(&queue.policy))
        });
        self.settle_evicted_entries(queue, evicted, Caller::Thread);
        is_finished
    }
}

struct DeadlineWaker {
    engine: Weak<Engine>,
    queue: Weak<QueueShared>,
}

impl Wake for DeadlineWaker {
    fn wake(self: Arc<Self>) {
        let (Some(engine), Some(queue)) = (self.engine.upgrade(), self.queue.upgrade()) else {
            return;
        };
        engine.run_timer_job(move |engine| {
            // In real time the queue sets another timer if more is due, so other queues run in between.
            while !engine.handle_queue_timer(&queue) && engine.settings.clock.is_some() {}
        });
    }
}
