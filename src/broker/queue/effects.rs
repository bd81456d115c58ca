//! The consequences of a change to a queue.

use std::mem;

use super::{Counts, DetachedKey, QueueShared, QueueState};
use crate::broker::capacity::QueueCapacity;
use crate::broker::dispatch::EvictedEntry;
use crate::runtime::Wakeups;

/// An expiry timer fires at least this often, in case the wall clock has been set forward.
const MAX_EXPIRY_TIMER_MILLIS: u64 = 60_000;

/// What the engine must do after it releases a queue's lock, in the order of the fields.
#[derive(Default)]
#[must_use]
pub(in crate::broker) struct QueueEffects {
    pub wakeups: Wakeups,
    pub has_released_budget: bool,
    /// Memory was charged regardless of the limit, so queues may have to return their credit.
    pub may_exceed_budget: bool,
    /// A monotonic time by which the queue's expiries must be processed.
    pub expiry_deadline_nanos: Option<u64>,
    /// The monotonic time of the next delayed delivery or retry.
    pub delivery_deadline_nanos: Option<u64>,
    /// The counts of a closed queue, whose messages sessions may still settle.
    pub final_counts: Option<Counts>,
    /// The index of each origin of a removed dead letter, and the bytes to release there.
    pub released_origins: Vec<(u32, u64)>,
    pub evicted: Vec<(DetachedKey, EvictedEntry)>,
    /// The queue has no lease, no message and no dead letter, so it can be unregistered.
    pub is_unused: bool,
}

impl QueueShared {
    /// Whether [`collect_effects`](Self::collect_effects) may return anything.
    #[inline(always)]
    pub fn has_effects(&self, state: &QueueState) -> bool {
        (state.blocked_consumer_count() > 0 && state.backlog.get_ready_count() > 0)
            || (state.backlog.has_deadlines()
                && (find_earlier_expiry(state).is_some() || find_earlier_delivery(state).is_some()))
            || !state.backlog.evicted.is_empty()
            || !state.wakeups.is_empty()
            || !state.released_origins.is_empty()
            || state.backlog.charged_parked_bytes != state.backlog.get_parked_unit_bytes()
            || self.must_report_capacity(state)
    }

    #[inline]
    fn must_report_capacity(&self, state: &QueueState) -> bool {
        state.released_capacity.usage.bytes > QueueCapacity::MAX_UNREPORTED_BYTES
            || !state.senders.is_empty()
            || state.lease_count == 0
            || state.is_closed
            || self.budget.is_under_pressure()
    }

    pub fn collect_effects(&self, state: &mut QueueState) -> QueueEffects {
        let mut effects = QueueEffects::default();
        if state.is_closed {
            effects.final_counts = Some(mem::take(&mut state.counts));
        } else {
            if let Some(expiry_millis) = find_earlier_expiry(state) {
                state.scheduled.expiry_millis = expiry_millis;
                let delay_millis = expiry_millis.saturating_sub(self.clock.get_unix_millis());
                let delay_millis = delay_millis.min(MAX_EXPIRY_TIMER_MILLIS);
                effects.expiry_deadline_nanos = Some(self.clock.get_deadline_after(delay_millis));
            }
            if let Some(delivery_nanos) = find_earlier_delivery(state) {
                state.scheduled.delivery_nanos = delivery_nanos;
                effects.delivery_deadline_nanos = Some(delivery_nanos);
            }
        }
        state.wake_ready_consumers();
        effects.may_exceed_budget = self.charge_parked_units(state);
        if self.must_report_capacity(state) {
            let (used, has_released_budget) = self.report_released_capacity(state);
            effects.has_released_budget = has_released_budget;
            effects.is_unused =
                state.lease_count == 0 && used == Default::default() && !state.is_closed;
            if !state.senders.is_empty() {
                self.grant_admissions(state);
            }
        }
        effects.released_origins = mem::take(&mut state.released_origins);
        effects.wakeups = mem::take(&mut state.wakeups);
        effects.evicted = state.detach_evicted_entries(&self.policy);
        effects
    }
}

#[inline]
fn find_earlier_expiry(state: &QueueState) -> Option<u64> {
    let next_expiry = state.backlog.get_next_expiry_millis();
    next_expiry.filter(|millis| *millis < state.scheduled.expiry_millis)
}

#[inline]
fn find_earlier_delivery(state: &QueueState) -> Option<u64> {
    let next_delivery = state.backlog.get_next_delivery_nanos();
    next_delivery.filter(|nanos| *nanos < state.scheduled.delivery_nanos)
}
