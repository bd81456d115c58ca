//! A oneshot channel that threads and tasks can both wait on.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::Wakeups;
use crate::util::sync::Mutex;

/// A result that is set once. Clones share the result.
///
/// No other lock is taken while its lock is held, so it may be used under any lock.
pub(crate) struct Oneshot<T>(Arc<Mutex<OneshotState<T>>>);

struct OneshotState<T> {
    result: Option<T>,
    wakers: Wakeups,
}

impl<T> Oneshot<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(OneshotState { result: None, wakers: Wakeups::new() })))
    }

    #[cfg(feature = "amqp")]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Stores `result` unless one is stored already, and returns the wakers that the caller must
    /// wake after it has released its own locks.
    #[must_use]
    pub(crate) fn set_result(&self, result: T) -> Wakeups {
        let mut state = self.0.lock();
        state.result.get_or_insert(result);
        std::mem::take(&mut state.wakers)
    }

    /// Calls [`set_result`](Self::set_result) and wakes the waiters.
    pub(crate) fn send(&self, result: T) {
        super::wake_all(self.set_result(result));
    }

    pub(crate) fn has_result(&self) -> bool {
        self.0.lock().result.is_some()
    }

    /// Moves the result out, for a channel with one receiver.
    pub(crate) fn poll_take(&self, waker: &Waker) -> Poll<T> {
        self.poll_with(waker, Option::take)
    }

    fn poll_with(&self, waker: &Waker, read: fn(&mut Option<T>) -> Option<T>) -> Poll<T> {
        let mut state = self.0.lock();
        if let Some(result) = read(&mut state.result) {
            return Poll::Ready(result);
        }
        if !state.wakers.iter().any(|known| known.will_wake(waker)) {
            state.wakers.push(waker.clone());
        }
        Poll::Pending
    }
}

#[cfg_attr(not(feature = "amqp"), expect(dead_code))]
impl<T: Clone> Oneshot<T> {
    pub(crate) fn get_result(&self) -> Option<T> {
        self.0.lock().result.clone()
    }

    /// Clones the result, for a channel with several receivers.
    pub(crate) fn poll_result(&self, waker: &Waker) -> Poll<T> {
        self.poll_with(waker, |result| result.clone())
    }
}

impl<T> Clone for Oneshot<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
