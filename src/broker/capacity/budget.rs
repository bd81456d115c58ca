//! The broker's memory limit, from which queues reserve credit in chunks.

use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::{GrantId, GrantQueue};
use crate::broker::dispatch::IdleGroupBudget;
use crate::runtime::{Wakeups, wake_all};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicBool, AtomicU64, Ordering};

#[derive(Clone, Copy)]
pub(in crate::broker) struct BudgetRequest {
    pub bytes: u64,
    pub max_overcommit_bytes: u64,
}

pub(in crate::broker) struct MemoryBudget {
    pub limit_bytes: u64,
    pub idle_groups: IdleGroupBudget,
    reserved_bytes: CachePadded<AtomicU64>,
    /// While this is set, queues retain no unused credit, so that "full" is exact.
    is_under_pressure: AtomicBool,
    /// Serializes changes of `is_under_pressure`.
    pressure_lock: Mutex<()>,
    waiters: Mutex<GrantQueue<BudgetRequest>>,
}

impl MemoryBudget {
    pub fn new(limit_bytes: u64) -> Self {
        Self {
            limit_bytes,
            idle_groups: IdleGroupBudget::new(limit_bytes),
            reserved_bytes: CachePadded::default(),
            is_under_pressure: AtomicBool::new(false),
            pressure_lock: Mutex::new(()),
            waiters: Mutex::default(),
        }
    }

    #[inline]
    pub fn is_under_pressure(&self) -> bool {
        self.is_under_pressure.load(Ordering::Relaxed)
    }

    pub fn get_reserved_bytes(&self) -> u64 {
        self.reserved_bytes.load(Ordering::Acquire)
    }

    /// The memory beyond the limit for sends that lead to the removal of other messages.
    pub fn get_headroom_bytes(&self) -> u64 {
        self.limit_bytes / 8
    }

    fn try_reserve_bytes(&self, request: &BudgetRequest) -> bool {
        let max_bytes = self.limit_bytes.saturating_add(request.max_overcommit_bytes);
        let add_bytes =
            |bytes: u64| Some(bytes + request.bytes).filter(|total| *total <= max_bytes);
        self.reserved_bytes.try_update(Ordering::AcqRel, Ordering::Acquire, add_bytes).is_ok()
    }

    /// Reserves `required_bytes`, plus `extra_bytes` if they fit, unless a sender is waiting.
    /// Returns the reserved amount.
    #[cold]
    pub(super) fn reserve_credit(&self, required_bytes: u64, extra_bytes: u64) -> Option<u64> {
        let try_reserve = |bytes| {
            self.try_reserve_bytes(&BudgetRequest { bytes, max_overcommit_bytes: 0 })
                .then_some(bytes)
        };
        if self.is_under_pressure() {
            let waiters = self.waiters.lock();
            return if waiters.is_empty() { try_reserve(required_bytes) } else { None };
        }
        try_reserve(required_bytes + extra_bytes).or_else(|| try_reserve(required_bytes))
    }

    /// See [`GrantQueue::poll_grant`]. A caller that waits must then put the budget under pressure.
    pub fn poll_grant(
        &self,
        id: &mut Option<GrantId>,
        request: BudgetRequest,
        priority_rank: Option<u64>,
        waker: Option<&Waker>,
    ) -> bool {
        let try_reserve = |request: &_| self.try_reserve_bytes(request);
        self.waiters.lock().poll_grant(id, request, priority_rank, waker, try_reserve)
    }

    /// Withdraws the request `id` for `bytes`. Without an `id`, the bytes have been reserved.
    pub fn cancel_request(&self, id: Option<GrantId>, bytes: u64) {
        if !id.is_some_and(|id| self.waiters.lock().cancel_request(id)) {
            self.release_bytes(bytes);
        }
        self.grant_requests();
    }

    /// Reserves `bytes` regardless of the limit, for memory that is already allocated.
    pub fn overcommit_bytes(&self, bytes: u64) {
        self.reserved_bytes.fetch_add(bytes, Ordering::AcqRel);
    }

    /// The caller must call [`grant_requests`](Self::grant_requests) after releasing its locks.
    pub fn release_bytes(&self, bytes: u64) {
        self.reserved_bytes.fetch_sub(bytes, Ordering::AcqRel);
    }

    pub fn grant_requests(&self) {
        let mut wakeups = Wakeups::new();
        let mut waiters = self.waiters.lock();
        waiters.grant_requests(&mut wakeups, |request| self.try_reserve_bytes(request));
        if waiters.is_empty()
            && self.is_under_pressure()
            && self.get_reserved_bytes() < self.limit_bytes / 2
            && let Some(_guard) = self.pressure_lock.try_lock()
        {
            self.is_under_pressure.store(false, Ordering::Relaxed);
        }
        drop(waiters);
        wake_all(wakeups);
    }

    /// Makes every waiter check whether its queue has been closed.
    pub fn wake_all_waiters(&self) {
        let wakeups = self.waiters.lock().clone_wakers();
        wake_all(wakeups);
    }

    /// `reclaim_credit` must lock every queue, which also publishes the flag to each.
    pub fn enter_pressure(&self, reclaim_credit: impl FnOnce()) {
        let _guard = self.pressure_lock.lock();
        if !self.is_under_pressure.swap(true, Ordering::Relaxed) {
            reclaim_credit();
        }
    }
}
