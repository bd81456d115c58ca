//! A FIFO queue of callers that wait for disk space.

use std::collections::VecDeque;
use std::task::Waker;

#[derive(Clone, Copy, PartialEq)]
enum WaiterStatus {
    Waiting,
    Woken,
    /// The waiter has not retried since a timer tick found it `Woken`.
    Unresponsive,
}

struct SpaceWaiter {
    waker: Waker,
    requested_bytes: u64,
    status: WaiterStatus,
}

impl SpaceWaiter {
    /// `Waker::will_wake` also compares vtable addresses, which can differ between clones.
    fn has_waker(&self, waker: &Waker) -> bool {
        self.waker.data() == waker.data()
    }

    /// Returns the waker, unless the waiter has already been woken.
    fn mark_woken(&mut self) -> Option<Waker> {
        if self.status != WaiterStatus::Waiting {
            return None;
        }
        self.status = WaiterStatus::Woken;
        Some(self.waker.clone())
    }
}

/// A request is admitted only if the requests before it also fit, so that none of them starves.
#[derive(Default)]
pub(crate) struct SpaceWaiters(VecDeque<SpaceWaiter>);

impl SpaceWaiters {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether `requested_bytes` are admitted. Otherwise `waker` joins the queue, or
    /// retains its index if it already waits for `requested_bytes`.
    pub(crate) fn try_admit(
        &mut self,
        available_bytes: u64,
        requested_bytes: u64,
        waker: Option<&Waker>,
    ) -> bool {
        let is_caller = |waiter: &SpaceWaiter| {
            waiter.requested_bytes == requested_bytes
                && waker.is_some_and(|waker| waiter.has_waker(waker))
        };
        let index = self.0.iter().position(is_caller).unwrap_or(self.0.len());
        let earlier_requests = self.0.range(..index).map(|waiter| waiter.requested_bytes);
        if earlier_requests.fold(requested_bytes, u64::saturating_add) <= available_bytes {
            self.0.remove(index);
            return true;
        }
        let status = WaiterStatus::Waiting;
        if let Some(waiter) = self.0.get_mut(index) {
            waiter.status = status;
        } else if let Some(waker) = waker {
            self.0.push_back(SpaceWaiter { waker: waker.clone(), requested_bytes, status });
        }
        false
    }

    /// Adds the wakers of the first waiters, whose requests together fit in `available_bytes`.
    pub(crate) fn collect_admissible(&mut self, mut available_bytes: u64, wakers: &mut Vec<Waker>) {
        for waiter in &mut self.0 {
            let Some(remaining_bytes) = available_bytes.checked_sub(waiter.requested_bytes) else {
                break;
            };
            available_bytes = remaining_bytes;
            wakers.extend(waiter.mark_woken());
        }
    }

    /// Removes the requests of `waker`. Each removed waker is added to `wakers`, because its task
    /// may have another request, which must then join the queue again.
    pub(crate) fn remove_waiter(&mut self, waker: &Waker, wakers: &mut Vec<Waker>) {
        self.0.retain(|waiter| {
            if waiter.has_waker(waker) {
                wakers.push(waiter.waker.clone());
            }
            !waiter.has_waker(waker)
        });
    }

    /// Removes the waiters that did not retry after a wake-up, and wakes the first waiter to test
    /// whether it still waits. A caller that disappears therefore blocks the queue for a bounded time.
    pub(crate) fn handle_tick(&mut self, wakers: &mut Vec<Waker>) {
        self.0.retain(|waiter| waiter.status != WaiterStatus::Unresponsive);
        for waiter in self.0.iter_mut().filter(|waiter| waiter.status == WaiterStatus::Woken) {
            waiter.status = WaiterStatus::Unresponsive;
        }
        wakers.extend(self.0.front_mut().and_then(SpaceWaiter::mark_woken));
    }
}
