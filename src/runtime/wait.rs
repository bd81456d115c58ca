//! Timeouts and cancellation for operations that may wait.
//!
//! Every such operation is an `async fn` that takes a [`Wait`]. For a task it suspends. For a
//! thread it parks inside [`Wait::poll_until_ready`] and never suspends, so the blocking form of
//! the operation is [`block_on`], which polls it once.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{CancellationToken, Parker, Timers};
use crate::util::sync::Instant;

/// The kind of caller that waits. A task's thread must never block, not even on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    Thread,
    Task,
}

#[derive(Clone, Copy, Debug)]
enum Deadline {
    Now,
    /// Becomes `At` on the first real wait, so that a call that need not wait reads no clock.
    After(Duration),
    At(Instant),
    Never,
}

/// The reason that a wait ended without a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitError {
    TimedOut,
    Cancelled,
}

/// A caller's timeout, in real time whatever the broker's clock, and its cancellation token.
#[derive(Clone, Copy)]
pub(crate) struct Wait<'a> {
    pub caller: Caller,
    deadline: Deadline,
    cancellation: Option<&'a CancellationToken>,
}

impl<'a> Wait<'a> {
    #[inline]
    pub(crate) fn without_timeout(caller: Caller) -> Self {
        Self { caller, deadline: Deadline::Never, cancellation: None }
    }

    #[inline]
    pub(crate) fn with_timeout(caller: Caller, timeout: Duration) -> Self {
        let deadline = if timeout.is_zero() { Deadline::Now } else { Deadline::After(timeout) };
        Self { caller, deadline, cancellation: None }
    }

    #[inline]
    pub(crate) fn with_cancellation(self, token: &'a CancellationToken) -> Self {
        Self { cancellation: Some(token), ..self }
    }

    #[inline]
    pub(crate) fn has_zero_timeout(&self) -> bool {
        matches!(self.deadline, Deadline::Now)
    }

    #[inline]
    pub(crate) fn has_timed_out(&self) -> bool {
        match self.deadline {
            Deadline::Now => true,
            Deadline::At(deadline) => Instant::now() >= deadline,
            Deadline::After(_) | Deadline::Never => false,
        }
    }

    /// Fixes the deadline, unless an earlier call has.
    #[inline]
    pub(crate) fn start_timeout(&mut self) {
        if let Deadline::After(timeout) = self.deadline {
            self.deadline =
                Instant::now().checked_add(timeout).map_or(Deadline::Never, Deadline::At);
        }
    }

    /// Fixes and returns the deadline, which is `None` without a timeout.
    #[cfg(feature = "amqp")]
    pub(crate) fn get_deadline(&mut self) -> Option<Instant> {
        self.start_timeout();
        match self.deadline {
            Deadline::Now => Some(Instant::now()),
            Deadline::At(deadline) => Some(deadline),
            Deadline::After(_) | Deadline::Never => None,
        }
    }

    /// Calls `poll` immediately, and again after each wake-up, until it is ready. A task's wait
    /// with a timeout is cancelled when `timers` stop.
    pub(crate) async fn poll_until_ready<T>(
        &mut self,
        timers: &Timers,
        mut poll: impl FnMut(&Waker) -> Poll<T>,
    ) -> Result<T, WaitError> {
        self.start_timeout();
        let wait = *self;
        let deadline = match wait.deadline {
            Deadline::At(deadline) => Some(deadline),
            _ => None,
        };
        let mut cancellation =
            wait.cancellation.map(|token| (token, token.waiters.create_registration()));
        let mut poll_once = |waker: &Waker| {
            if let Poll::Ready(value) = poll(waker) {
                return Poll::Ready(Ok(value));
            }
            if wait.has_timed_out() {
                return Poll::Ready(Err(WaitError::TimedOut));
            }
            if let Some((token, registration)) = &mut cancellation {
                registration.register(waker);
                if token.is_cancelled() {
                    return Poll::Ready(Err(WaitError::Cancelled));
                }
            }
            Poll::Pending
        };
        if wait.caller == Caller::Thread {
            return Parker::new().poll_until_ready(deadline, poll_once);
        }
        let mut _timer = None;
        poll_fn(|context| {
            let result = poll_once(context.waker());
            if let (Poll::Pending, Some(deadline)) = (&result, deadline) {
                _timer = Some(timers.wake_at(deadline, context.waker().clone()));
                if timers.is_stopped() {
                    // The broker has closed, which `poll` may report with a more specific error.
                    return match poll_once(context.waker()) {
                        Poll::Pending => Poll::Ready(Err(WaitError::Cancelled)),
                        result => result,
                    };
                }
            }
            result
        })
        .await
    }
}

/// Runs an operation that was given [`Caller::Thread`].
#[inline(always)]
pub(crate) fn block_on<T>(operation: impl Future<Output = T>) -> T {
    match pin!(operation).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("an operation with Caller::Thread parks and never suspends"),
    }
}
