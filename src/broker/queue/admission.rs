//! The exact check of a queue's limits, and eviction from a queue that drops its oldest messages.

use std::mem;
use std::task::Waker;

use super::{QueueShared, QueueState};
use crate::broker::capacity::{CapacityCharge, GrantId, ResourceUsage, UsageDelta};
use crate::broker::dispatch::{EvictionReason, MAX_ENTRIES_PER_LOCK};
use crate::settings::WhenFull;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::broker) enum AdmissionRule {
    /// The message must fit beside everything that is charged to the queue.
    Strict,
    /// The commit evicts older messages, so only dead letters and parked units can leave no capacity.
    Evicting,
    /// The message replaces its own dead letter, so dead letters and parked units do not count.
    Redriven,
    /// The message is a duplicate or replaces another, so it adds nothing.
    Unlimited,
}

#[derive(Clone, Copy)]
pub(in crate::broker) struct AdmissionRequest {
    pub usage: ResourceUsage,
    /// What the sender's transaction already does to this queue.
    pub delta: UsageDelta,
    pub rule: AdmissionRule,
}

/// What a commit must still evict from a queue that drops its oldest messages.
#[derive(Clone, Copy, Default)]
pub(in crate::broker) struct EvictionQuota {
    /// The size of the messages that the commit has added beyond the broker's memory or disk limit.
    pub excess_bytes: u64,
    /// `None` if the commit has added a message. Otherwise the number that it has requeued.
    pub max_count: Option<usize>,
}

/// Returns the charge of the dead letters and parked units, which no eviction releases.
fn get_unevictable_usage(state: &QueueState) -> ResourceUsage {
    ResourceUsage::new(0, state.dead_letter_bytes + state.backlog.charged_parked_bytes)
}

impl QueueShared {
    #[inline]
    pub fn get_limits(&self) -> ResourceUsage {
        ResourceUsage::from_policy_limits(&self.policy)
    }

    #[inline]
    pub fn drops_oldest(&self) -> bool {
        self.policy.when_full == WhenFull::DropOldest
    }

    /// Adds the usage of `request` to `used` if it fits.
    fn try_admit(
        &self,
        used: &mut ResourceUsage,
        unevictable: ResourceUsage,
        request: &AdmissionRequest,
    ) -> bool {
        let competing_usage = match request.rule {
            AdmissionRule::Strict => Some(*used),
            AdmissionRule::Evicting => {
                Some(unevictable + request.delta.added + request.delta.removed)
            }
            AdmissionRule::Redriven => Some(*used - unevictable),
            AdmissionRule::Unlimited => None,
        };
        let can_fit = competing_usage
            .is_none_or(|usage| request.delta.can_fit(usage, request.usage, self.get_limits()));
        if can_fit {
            *used += request.usage;
        }
        can_fit
    }

    /// Reserves the queue's capacity for `request`, or registers `waker` under `id`. Call
    /// [`report_released_capacity`](Self::report_released_capacity) first. A closed queue admits everything.
    pub fn poll_admission(
        &self,
        state: &mut QueueState,
        id: &mut Option<GrantId>,
        mut request: AdmissionRequest,
        waker: Option<&Waker>,
    ) -> bool {
        if state.is_closed {
            request.rule = AdmissionRule::Unlimited;
        }
        let has_priority = request.delta.holds_capacity()
            || matches!(request.rule, AdmissionRule::Redriven | AdmissionRule::Unlimited);
        let rank = has_priority.then(|| (request.usage - request.delta.removed).bytes);
        let ingress = &mut *self.ingress.lock();
        let unevictable = get_unevictable_usage(state);
        let try_admit =
            |request: &_| self.try_admit(&mut ingress.capacity.used, unevictable, request);
        let is_admitted = state.senders.poll_grant(id, request, rank, waker, try_admit);
        ingress.has_waiting_senders = !state.senders.is_empty();
        is_admitted
    }

    /// Withdraws the request `id` for `usage`.
    pub fn cancel_admission(&self, state: &mut QueueState, id: GrantId, usage: ResourceUsage) {
        if !state.senders.cancel_request(id) {
            state.released_capacity.usage += usage;
        }
        self.ingress.lock().has_waiting_senders = !state.senders.is_empty();
    }

    /// Reserves capacity for as many waiting senders as fit, and wakes them.
    pub(super) fn grant_admissions(&self, state: &mut QueueState) {
        let ingress = &mut *self.ingress.lock();
        let unevictable = get_unevictable_usage(state);
        state.senders.grant_requests(&mut state.wakeups, |request| {
            let rule = if state.is_closed { AdmissionRule::Unlimited } else { request.rule };
            let request = AdmissionRequest { rule, ..*request };
            self.try_admit(&mut ingress.capacity.used, unevictable, &request)
        });
        ingress.has_waiting_senders = !state.senders.is_empty();
    }

    /// Reserves `charge` beyond every limit, for memory that is already allocated.
    pub fn overcommit_capacity(&self, charge: CapacityCharge) {
        self.ingress.lock().capacity.used += charge.usage;
        self.budget.overcommit_bytes(charge.budget_bytes);
    }

    /// Adjusts the charge of the parked units. Parking cannot be rejected, so it may exceed a limit.
    /// Returns whether the charge has grown.
    pub(super) fn charge_parked_units(&self, state: &mut QueueState) -> bool {
        let bytes = if state.is_closed { 0 } else { state.backlog.get_parked_unit_bytes() };
        let charged_bytes = mem::replace(&mut state.backlog.charged_parked_bytes, bytes);
        if bytes > charged_bytes {
            self.overcommit_capacity(CapacityCharge::new(0, bytes - charged_bytes));
        } else {
            state.released_capacity += CapacityCharge::new(0, charged_bytes - bytes);
        }
        bytes > charged_bytes
    }

    /// Moves `state.released_capacity` to the ingress buffer. Returns the remaining usage, and
    /// whether any credit went back to the budget.
    pub fn report_released_capacity(&self, state: &mut QueueState) -> (ResourceUsage, bool) {
        let retains_credit =
            state.lease_count > 0 && !state.is_closed && !self.budget.is_under_pressure();
        let released = mem::take(&mut state.released_capacity);
        let capacity = &mut self.ingress.lock().capacity;
        let has_released_budget = capacity.release_capacity(released, &self.budget, retains_credit);
        (capacity.used, has_released_budget)
    }

    /// Returns the queue's usage, and the bytes of the budget that it has reserved and does not use.
    pub fn get_used_capacity(&self, state: &QueueState) -> (ResourceUsage, u64) {
        let (capacity, released) = (&self.ingress.lock().capacity, state.released_capacity);
        (capacity.used - released.usage, capacity.credit_bytes + released.budget_bytes)
    }

    /// Evicts a bounded number of the oldest waiting entries, until the queue is within its limits
    /// and `quota` has no excess bytes. Returns `false` if more must be evicted.
    pub fn evict_excess_entries(&self, state: &mut QueueState, quota: &mut EvictionQuota) -> bool {
        let mut usage =
            state.get_retained_usage() + ResourceUsage::new(0, state.backlog.charged_parked_bytes);
        let counts = state.backlog.count_messages();
        let waiting_count = counts.ready + counts.blocked + counts.delayed;
        // The newest message stays even if all others are in flight.
        let evictable_count = quota.max_count.unwrap_or(waiting_count.saturating_sub(1));
        for _ in 0..evictable_count.min(MAX_ENTRIES_PER_LOCK) {
            if (quota.excess_bytes > 0 || !usage.is_within(self.get_limits()))
                && let Some(oldest) = state.backlog.find_oldest_waiting_entry()
                && let Some(entry) = state.backlog.peek_entry(oldest)
            {
                usage -= ResourceUsage::from_entry(entry);
                let freed_bytes = ResourceUsage::estimate_resident_bytes(entry.size);
                quota.excess_bytes = quota.excess_bytes.saturating_sub(freed_bytes);
                quota.max_count = quota.max_count.map(|count| count - 1);
                state.backlog.evict_entry(oldest, EvictionReason::Dropped);
            } else {
                return true;
            }
        }
        evictable_count <= MAX_ENTRIES_PER_LOCK
    }
}
