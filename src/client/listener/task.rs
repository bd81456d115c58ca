use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::broker::engine::{Durability, PollMode, SettleMode};
use crate::client::backend::{BackendWaiter, Confirmation};
use crate::client::consumer::{ConsumerState, Delivery, HandlerError, RetryState, run_handler};
use crate::client::session::{AckMode, RequeueScope, SessionState};
use crate::error::Result;
use crate::runtime::{Caller, Wait, block_on};
use crate::util::sync::atomic::Ordering;

pub(super) type Handler = Box<dyn FnMut(&Delivery) -> Result<(), HandlerError> + Send>;

/// Identifies a listener in its executor. Ids increase and are never reused.
pub(super) type ListenerId = u64;

/// How a listener waits on its queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WaitMode {
    /// The listener is notified of messages, and the queue still wakes another consumer.
    Observing,
    /// The listener is in the queue's FIFO of waiters, and a message may wake only this listener.
    Competing,
}

/// A listener's handler, consumer and scheduling state, owned by the executor thread.
pub(super) struct ListenerTask {
    handler: Handler,
    pub consumer: Arc<ConsumerState>,
    waiter: BackendWaiter,
    /// `None` while `waiter` is not registered.
    pub wait_mode: Option<WaitMode>,
    waker: Waker,
    /// Whether the task is outside the run queue, waiting for `waker`.
    pub is_idle: bool,
    retry_state: RetryState,
}

impl ListenerTask {
    pub fn new(consumer: Arc<ConsumerState>, handler: Handler, waker: Waker) -> Self {
        let waiter = BackendWaiter::default();
        Self {
            handler,
            consumer,
            waiter,
            wait_mode: None,
            waker,
            is_idle: false,
            retry_state: RetryState::default(),
        }
    }

    /// Registers the waker, and sets `is_idle` unless the queue is already ready.
    pub fn register_waiter(&mut self, wait_mode: WaitMode) {
        if self.wait_mode != Some(wait_mode) {
            self.unregister_waiter();
            if wait_mode == WaitMode::Observing {
                self.waiter = BackendWaiter::new_observer();
            }
            self.wait_mode = Some(wait_mode);
        }
        self.is_idle = self.poll_resumed().is_pending()
            || self.consumer.receiver.poll_ready(&mut self.waiter, &self.waker).is_pending();
    }

    /// Returns `Pending`, and registers the waker, while a retry pauses this listener.
    #[inline]
    fn poll_resumed(&mut self) -> Poll<()> {
        self.retry_state.poll_resumed(&self.waker)
    }

    /// Unregisters the waker. The queue passes an unused wake-up on to another consumer.
    pub fn unregister_waiter(&mut self) {
        self.consumer.receiver.unregister_waiter(&mut self.waiter);
        self.waiter = BackendWaiter::default();
        self.wait_mode = None;
    }

    pub fn dequeue_delivery(&mut self, poll_mode: PollMode) -> Result<Option<Delivery>> {
        if self.wait_mode == Some(WaitMode::Observing) {
            self.unregister_waiter();
        }
        if self.poll_resumed().is_pending() {
            return Ok(None);
        }
        let wait = Wait::without_timeout(Caller::Thread);
        block_on(self.consumer.dequeue_delivery(
            SettleMode::Explicit,
            &mut self.waiter,
            poll_mode,
            &wait,
        ))
    }

    pub fn process_delivery(&mut self, delivery: &Delivery) {
        let session = &self.consumer.session;
        let handler = async { (self.handler)(delivery) };
        let settle = |result: &Result<(), HandlerError>| {
            Ok(match result {
                Ok(()) => acknowledge_delivery(session, delivery),
                Err(error) => {
                    let scope = get_requeue_scope(session, delivery);
                    self.retry_state.requeue_after_error(session, scope, delivery, error)
                }
            })
        };
        let result =
            block_on(run_handler(&self.consumer, delivery, Caller::Thread, handler, settle));
        if let Ok(Err(error)) = result {
            session.connection.report_error(&error.into());
        }
    }
}

impl Drop for ListenerTask {
    fn drop(&mut self) {
        self.unregister_waiter();
        self.consumer.has_listener.store(false, Ordering::Release);
    }
}

/// Settles a delivery whose handler has succeeded, according to the acknowledgement mode.
fn acknowledge_delivery(session: &SessionState, delivery: &Delivery) -> Confirmation {
    let durability = match session.ack_mode {
        AckMode::Client => return Confirmation::Done,
        AckMode::Transacted => return session.commit_all(Durability::Committed),
        AckMode::Auto => Durability::OsBuffer,
        AckMode::DupsOk => Durability::Deferred,
        AckMode::Individual => Durability::Synced,
    };
    delivery.acknowledge_if_unsettled(session, durability)
}

fn get_requeue_scope(session: &SessionState, delivery: &Delivery) -> RequeueScope {
    match (session.ack_mode, delivery.get_tag()) {
        (AckMode::Client | AckMode::Transacted, _) | (_, None) => RequeueScope::Session,
        (_, Some(tag)) => RequeueScope::Delivery(tag),
    }
}
