//! The callers that wait for a message on one consumer.

use std::task::{Poll, Waker};

use super::context::Effects;
use super::drain::{DrainRequestId, DrainResult, DrainTracker};

/// How long a receive waits for a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReceiveMode {
    Blocking,
    /// Until a drain shows whether the broker has a message available.
    Drain,
}

struct ConnectionWaiter {
    key: u64,
    waker: Waker,
    request_id: Option<DrainRequestId>,
}

#[derive(Default)]
pub(super) struct ReceiveWaiters(Vec<ConnectionWaiter>);

impl ReceiveWaiters {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_blocking_waiter(&self) -> bool {
        self.0.iter().any(|waiter| waiter.request_id.is_none())
    }

    pub(super) fn needs_drain(&self, drains: &DrainTracker) -> bool {
        let mut request_ids = self.0.iter().filter_map(|waiter| waiter.request_id);
        request_ids.any(|request_id| drains.get_result(request_id).is_none())
    }

    pub(super) fn wake_waiters(&self, effects: &mut Effects) {
        let wakers = self.0.iter().map(|waiter| waiter.waker.clone());
        effects.wakers.extend(wakers);
    }

    /// Registers a caller that found no message. Only `ReceiveMode::Drain` can return `Ready`.
    pub(super) fn register_waiter(
        &mut self,
        key: u64,
        waker: &Waker,
        mode: ReceiveMode,
        drains: &DrainTracker,
        is_running: bool,
    ) -> Poll<DrainResult> {
        let waiter = match self.0.iter().position(|waiter| waiter.key == key) {
            Some(index) => &mut self.0[index],
            None => {
                self.0.push_mut(ConnectionWaiter { key, waker: waker.clone(), request_id: None })
            }
        };
        waiter.waker.clone_from(waker);
        if mode == ReceiveMode::Blocking {
            return Poll::Pending;
        }
        let next_id = drains.get_next_request_id();
        let request_id = *waiter.request_id.get_or_insert(next_id);
        if !is_running {
            return Poll::Ready(DrainResult::Empty);
        }
        let result = drains.get_result(request_id);
        if result == Some(DrainResult::Indeterminate) {
            waiter.request_id = None;
        }
        result.map_or(Poll::Pending, Poll::Ready)
    }

    pub(super) fn unregister_waiter(&mut self, key: Option<u64>) {
        self.0.retain(|waiter| Some(waiter.key) != key);
    }
}
