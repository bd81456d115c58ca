//! The receive path of consumers, streams, listeners and patterns.

use super::{ConsumerState, Delivery};
use crate::broker::engine::{PollMode, SettleMode, TryDequeueError};
use crate::client::backend::{BackendDelivery, BackendReceiver, BackendWaiter};
use crate::error::{Error, Handle, Result};
use crate::message::Message;
use crate::runtime::{Caller, Wait};
use crate::util::sync::atomic::Ordering;

/// How many times one receive spins before it parks, if the new messages are not eligible for it.
const MAX_SPIN_ROUNDS: usize = 4;

/// Unregisters a waiter from its receiver on drop.
struct ReceiveWaiterGuard<'a> {
    receiver: &'a BackendReceiver,
    waiter: BackendWaiter,
}

impl Drop for ReceiveWaiterGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.receiver.unregister_waiter(&mut self.waiter);
    }
}

/// Unwraps the result of a receive that has no timeout.
#[inline]
pub(crate) fn require_delivery<D>(delivery: Option<D>) -> Result<D> {
    delivery.ok_or(Error::TimedOut("a message"))
}

impl ConsumerState {
    /// Dequeues a message without parking. A thread with a nonzero timeout spins up to
    /// `MAX_SPIN_ROUNDS` times. Pass an error on to [`wait_for_delivery`](Self::wait_for_delivery).
    #[inline(always)]
    pub(in crate::client) fn try_receive_delivery(
        &self,
        settle_mode: SettleMode,
        wait: &mut Wait<'_>,
    ) -> Result<Delivery, TryDequeueError> {
        if self.has_listener.load(Ordering::Relaxed) {
            return Err(TryDequeueError::WouldBlock);
        }
        let may_spin = wait.caller == Caller::Thread && !wait.has_zero_timeout();
        let (mut remaining_rounds, mut poll_mode) =
            if may_spin { (MAX_SPIN_ROUNDS, PollMode::Batching) } else { (0, PollMode::Immediate) };
        loop {
            match self.try_dequeue_delivery(settle_mode, &mut BackendWaiter::default(), poll_mode) {
                Err(TryDequeueError::Empty) if remaining_rounds > 0 => wait.start_timeout(),
                result => return result,
            }
            if !self.receiver.spin_until_ready() {
                return Err(TryDequeueError::Empty);
            }
            remaining_rounds -= 1;
            poll_mode = PollMode::Immediate;
        }
    }

    /// Receives for a task, with the session's settle mode and inside a span.
    #[cfg(feature = "async")]
    #[inline]
    pub(in crate::client) async fn receive_async(
        &self,
        create_waiter: fn() -> BackendWaiter,
        mut wait: Wait<'_>,
    ) -> Result<Option<Delivery>> {
        self.session.yield_budget.consume_budget(0).await;
        let settle_mode = self.session.get_settle_mode();
        let span = self.start_receive_span();
        let result = match self.try_receive_delivery(settle_mode, &mut wait) {
            Ok(delivery) => Ok(Some(delivery)),
            Err(error) => {
                self.wait_for_delivery(error, settle_mode, create_waiter(), &mut wait).await
            }
        };
        span.end(result)
    }

    /// Receives a message without settling it, in any acknowledgement mode.
    #[inline]
    pub(crate) async fn receive_unsettled(
        &self,
        create_waiter: fn() -> BackendWaiter,
        wait: &mut Wait<'_>,
    ) -> Result<Option<Delivery>> {
        #[cfg(feature = "async")]
        if wait.caller == Caller::Task {
            self.session.yield_budget.consume_budget(0).await;
        }
        match self.try_receive_delivery(SettleMode::Explicit, wait) {
            Ok(delivery) => Ok(Some(delivery)),
            Err(error) => {
                self.wait_for_delivery(error, SettleMode::Explicit, create_waiter(), wait).await
            }
        }
    }

    /// Continues a receive after `try_receive_delivery` has returned `dequeue_error`.
    pub(in crate::client) async fn wait_for_delivery(
        &self,
        dequeue_error: TryDequeueError,
        settle_mode: SettleMode,
        waiter: BackendWaiter,
        wait: &mut Wait<'_>,
    ) -> Result<Option<Delivery>> {
        if self.has_listener.load(Ordering::Relaxed) {
            return Err(Error::IllegalState(
                "cannot receive from a consumer that has a listener; drop the listener or create another consumer",
            ));
        }
        let connection = &self.session.connection;
        let mut guard = ReceiveWaiterGuard { receiver: &self.receiver, waiter };
        let mut delivery = match dequeue_error {
            TryDequeueError::Empty => None,
            _ => self.dequeue_with_io(settle_mode, &mut guard.waiter, wait).await?,
        };
        while delivery.is_none() && !wait.has_timed_out() {
            connection.warn_if_never_started();
            let readiness = wait.poll_until_ready(connection.backend.timers(), |waker| {
                self.receiver.poll_ready(&mut guard.waiter, waker)
            });
            if readiness.await.is_err() {
                break;
            }
            delivery = self
                .dequeue_delivery(settle_mode, &mut guard.waiter, PollMode::Immediate, wait)
                .await?;
        }
        Ok(delivery)
    }

    /// Dequeues the next message. It may wait for I/O, but not for a message to be sent.
    #[inline]
    pub(in crate::client) async fn dequeue_delivery(
        &self,
        settle_mode: SettleMode,
        waiter: &mut BackendWaiter,
        poll_mode: PollMode,
        wait: &Wait<'_>,
    ) -> Result<Option<Delivery>> {
        match self.try_dequeue_delivery(settle_mode, waiter, poll_mode) {
            Ok(delivery) => Ok(Some(delivery)),
            Err(TryDequeueError::Empty) => Ok(None),
            Err(_) => self.dequeue_with_io(settle_mode, waiter, wait).await,
        }
    }

    #[inline(always)]
    fn try_dequeue_delivery(
        &self,
        settle_mode: SettleMode,
        waiter: &mut BackendWaiter,
        poll_mode: PollMode,
    ) -> Result<Delivery, TryDequeueError> {
        self.session.release_order_unit(None);
        let dequeued = self.receiver.try_dequeue_message(settle_mode, poll_mode, waiter)?;
        self.create_delivery(dequeued, settle_mode).ok_or(TryDequeueError::Closed)
    }

    async fn dequeue_with_io(
        &self,
        settle_mode: SettleMode,
        waiter: &mut BackendWaiter,
        wait: &Wait<'_>,
    ) -> Result<Option<Delivery>> {
        let error = match self.receiver.dequeue_message(settle_mode, waiter, wait).await {
            Ok(None) => return Ok(None),
            Ok(Some(dequeued)) => match self.create_delivery(dequeued, settle_mode) {
                Some(delivery) => return Ok(Some(delivery)),
                None => Error::Closed(Handle::Session),
            },
            Err(error) => error,
        };
        Err(self.resolve_close_error(error))
    }

    /// Returns `None`, and requeues the message, if the session has closed.
    #[inline(always)]
    fn create_delivery(
        &self,
        (message, guard): (Message, Option<BackendDelivery>),
        settle_mode: SettleMode,
    ) -> Option<Delivery> {
        let session = &self.session;
        match guard {
            None => Some(Delivery::new_settled(session, message)),
            Some(guard) if settle_mode == SettleMode::Explicit => {
                Delivery::new_unsettled(session, message, guard)
            }
            Some(guard) => Some(Delivery::new_retaining_order_unit(session, message, guard)),
        }
    }

    /// Replaces `error` with `Error::Closed` for a parent handle that is closed or closing.
    #[cold]
    fn resolve_close_error(&self, error: Error) -> Error {
        match (self.session.check_open(), error) {
            (Err(close_error), _) => close_error,
            (_, Error::Closed(Handle::Consumer)) if self.session.handler_gate.is_shut_down() => {
                Error::Closed(Handle::Session)
            }
            (_, error) => error,
        }
    }
}
