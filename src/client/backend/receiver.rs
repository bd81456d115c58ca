//! The receiving end of any back end.
//!
//! The AMQP variants box their futures and deliveries, which keeps those of the engine small.

use std::task::{Poll, Waker};

use super::{BackendDelivery, Confirmation};
#[cfg(feature = "amqp")]
use crate::amqp;
use crate::broker::engine::SettleMode;
use crate::broker::engine::{
    PollMode, QueueBrowser, QueueReceiver, ReceiveWaiter, TryDequeueError,
};
use crate::error::Result;
use crate::message::Message;
use crate::names::QueueName;
use crate::runtime::Wait;

/// A message, with a guard unless it is settled and owns no unit.
type DequeuedMessage = (Message, Option<BackendDelivery>);

pub(crate) enum BackendReceiver {
    Embedded(QueueReceiver),
    #[cfg(feature = "amqp")]
    Amqp(amqp::RemoteReceiver),
}

/// One caller's entry among a receiver's waiters. Pass it to [`BackendReceiver::unregister_waiter`].
#[derive(Default)]
pub(crate) struct BackendWaiter {
    embedded: ReceiveWaiter,
    #[cfg(feature = "amqp")]
    remote: amqp::RemoteWaiter,
}

impl BackendWaiter {
    /// Creates a waiter that is woken for messages, but is not expected to receive them.
    pub(crate) fn new_observer() -> Self {
        Self {
            embedded: ReceiveWaiter::new_observer(),
            #[cfg(feature = "amqp")]
            remote: Default::default(),
        }
    }
}

impl BackendReceiver {
    /// Dequeues a message if that needs no I/O.
    #[inline(always)]
    pub(crate) fn try_dequeue_message(
        &self,
        settle_mode: SettleMode,
        poll_mode: PollMode,
        waiter: &mut BackendWaiter,
    ) -> Result<DequeuedMessage, TryDequeueError> {
        match self {
            Self::Embedded(receiver) => {
                let (message, delivery) =
                    receiver.try_dequeue_message(settle_mode, poll_mode, &mut waiter.embedded)?;
                Ok((message, delivery.map(BackendDelivery::Embedded)))
            }
            #[cfg(feature = "amqp")]
            Self::Amqp(_) => Err(TryDequeueError::WouldBlock),
        }
    }

    /// Dequeues a message without waiting for one to be sent. `None` is exact if `wait` has a zero
    /// timeout. If this is cancelled, the message stays in its queue with its count unchanged.
    #[inline]
    pub(crate) async fn dequeue_message(
        &self,
        settle_mode: SettleMode,
        waiter: &mut BackendWaiter,
        wait: &Wait<'_>,
    ) -> Result<Option<DequeuedMessage>> {
        Ok(match self {
            Self::Embedded(receiver) => receiver
                .dequeue_message(settle_mode, &mut waiter.embedded, wait.caller)
                .await?
                .map(|(message, delivery)| (message, delivery.map(BackendDelivery::Embedded))),
            #[cfg(feature = "amqp")]
            Self::Amqp(receiver) => {
                Box::pin(receiver.receive_message(settle_mode, &mut waiter.remote, wait))
                    .await?
                    .map(|(message, delivery)| {
                        (message, delivery.map(Box::new).map(BackendDelivery::Amqp))
                    })
            }
        })
    }

    /// For a thread that found no message: spins, and returns whether to dequeue again.
    #[inline]
    pub(crate) fn spin_until_ready(&self) -> bool {
        matches!(self, Self::Embedded(receiver) if receiver.spin_until_ready())
    }

    /// Returns `Ready` when a dequeue may return a message or an error.
    pub(crate) fn poll_ready(&self, waiter: &mut BackendWaiter, waker: &Waker) -> Poll<()> {
        match self {
            Self::Embedded(receiver) => receiver.poll_ready(&mut waiter.embedded, waker),
            #[cfg(feature = "amqp")]
            Self::Amqp(receiver) => receiver.poll_ready(&mut waiter.remote, waker),
        }
    }

    /// Removes `waiter`, and passes an unused wake-up to the next.
    #[inline]
    pub(crate) fn unregister_waiter(&self, waiter: &mut BackendWaiter) {
        match self {
            Self::Embedded(receiver) => receiver.unregister_waiter(&mut waiter.embedded),
            #[cfg(feature = "amqp")]
            Self::Amqp(receiver) => receiver.unregister_waiter(&mut waiter.remote),
        }
    }

    pub(crate) fn set_running(&self, is_running: bool) {
        forward!(self, receiver => receiver.set_running(is_running));
    }

    pub(crate) fn queue_name(&self) -> Option<&QueueName> {
        match self {
            Self::Embedded(receiver) => Some(receiver.queue_name()),
            #[cfg(feature = "amqp")]
            Self::Amqp(receiver) => receiver.queue_name(),
        }
    }

    /// Wakes and fails its receives. Its deliveries can still be settled. It never waits, and is
    /// idempotent.
    pub(crate) fn close(&self) -> Confirmation {
        match self {
            Self::Embedded(receiver) => {
                receiver.close();
                Confirmation::Done
            }
            #[cfg(feature = "amqp")]
            Self::Amqp(receiver) => receiver.close().into(),
        }
    }
}

pub(crate) enum BackendBrowser {
    Embedded(QueueBrowser),
    #[cfg(feature = "amqp")]
    Amqp(amqp::RemoteBrowser),
}

impl BackendBrowser {
    /// May block on the disk or the network.
    pub(crate) fn read_next_message(&mut self) -> Result<Option<Message>> {
        forward!(self, browser => browser.read_next_message())
    }
}
