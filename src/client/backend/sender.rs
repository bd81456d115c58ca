//! The sending end of any back end.

use std::task::{Poll, Waker};

use super::{Confirmation, TransactionState};
#[cfg(feature = "amqp")]
use crate::amqp;
use crate::broker::TransactionUsage;
use crate::broker::engine::Durability;
use crate::broker::engine::{
    Batch, QueueSender, ReserveFailure, SendKind, SendWaiter, ValidMessage,
};
use crate::error::{Error, Handle};
use crate::message::{Message, SendError};
use crate::runtime::{AdaptiveMutex, Wait, WaitError};

/// The transaction that a send joins, if any.
type Transaction<'a> = Option<&'a AdaptiveMutex<TransactionState>>;

/// A send whose commit is in progress.
pub(crate) struct UnconfirmedSend {
    pub confirmation: Confirmation,
    /// The message to return if the commit fails.
    pub message: Message,
    pub is_duplicate: bool,
}

pub(crate) enum BackendSender {
    Embedded(QueueSender),
    #[cfg(feature = "amqp")]
    Amqp(amqp::RemoteSender),
}

/// A send to be passed to [`BackendSender::finish_send`]. Dropping it cancels the send.
pub(crate) enum UnfinishedSend {
    Unreserved(ValidMessage),
    Uncommitted(Box<Batch>),
}

impl BackendSender {
    /// Sends or stages `message` if that needs no waiting, no commit and no network.
    #[inline(always)]
    pub(crate) fn try_send_message(
        &self,
        message: ValidMessage,
        transaction: Transaction<'_>,
    ) -> Result<(), UnfinishedSend> {
        match self {
            Self::Embedded(sender) => {
                match try_reserve_message(sender, message, transaction, SendKind::Immediate, None) {
                    Ok(None) => Ok(()),
                    Ok(Some(batch)) => Err(UnfinishedSend::Uncommitted(batch)),
                    Err((message, _)) => Err(UnfinishedSend::Unreserved(message)),
                }
            }
            #[cfg(feature = "amqp")]
            Self::Amqp(_) => Err(UnfinishedSend::Unreserved(message)),
        }
    }

    /// Waits for capacity, and then stages or commits the message. If this fails or is cancelled,
    /// nothing is sent.
    pub(crate) async fn finish_send(
        &self,
        send: UnfinishedSend,
        transaction: Transaction<'_>,
        holds_deliveries: bool,
        wait: &mut Wait<'_>,
    ) -> Result<Option<UnconfirmedSend>, SendError> {
        let (sender, batch) = match (self, send) {
            (Self::Embedded(sender), UnfinishedSend::Uncommitted(batch)) => (sender, Some(batch)),
            (Self::Embedded(sender), UnfinishedSend::Unreserved(message)) => (
                sender,
                Box::pin(reserve_message(sender, message, transaction, holds_deliveries, wait))
                    .await?,
            ),
            #[cfg(feature = "amqp")]
            (Self::Amqp(sender), send) => {
                let UnfinishedSend::Unreserved(message) = send else {
                    unreachable!("only the engine creates a batch")
                };
                return Box::pin(send_remotely(sender, message.into_message(), transaction, wait))
                    .await;
            }
        };
        Ok(batch.and_then(|mut batch| {
            let message = batch.get_last_message();
            let confirmation = sender.engine().commit_batch(&mut batch, [], Durability::Synced);
            Some(UnconfirmedSend {
                confirmation: confirmation.into(),
                message: message?,
                is_duplicate: batch.was_duplicate,
            })
        }))
    }
}

/// Reserves a batch of one. Returns the batch if it needs a commit of its own. `kind` applies
/// outside a transaction.
#[inline(always)]
fn try_reserve_message(
    sender: &QueueSender,
    message: ValidMessage,
    transaction: Transaction<'_>,
    kind: SendKind<'_>,
    waiter: Option<(&mut SendWaiter<'_>, &Waker)>,
) -> Result<Option<Box<Batch>>, (ValidMessage, Box<ReserveFailure>)> {
    let Some(transaction) = transaction else {
        let mut batch = Batch::default();
        sender.try_reserve_messages([message], kind, &mut batch, waiter)?;
        return Ok(batch.into_box_if_used());
    };
    let TransactionState { sends, deliveries, is_closed, .. } = &mut *transaction.lock();
    if *is_closed {
        return Err((message, Box::new(ReserveFailure::Rejected(Error::Closed(Handle::Session)))));
    }
    let count_deliveries = |usage: &mut TransactionUsage| {
        for pending in deliveries.iter_from(usage.counted_delivery_tag + 1) {
            pending.delivery.record_removal(usage);
            usage.counted_delivery_tag = pending.tag;
        }
    };
    let kind = SendKind::Transacted(&count_deliveries);
    sender.try_reserve_messages([message], kind, &mut sends.embedded, waiter)?;
    Ok(None)
}

/// Retries [`try_reserve_message`] for as long as `wait` allows.
async fn reserve_message(
    sender: &QueueSender,
    message: ValidMessage,
    transaction: Transaction<'_>,
    holds_deliveries: bool,
    wait: &mut Wait<'_>,
) -> Result<Option<Box<Batch>>, SendError> {
    let mut waiter = SendWaiter::new(sender);
    let mut last_failure = None;
    let poll = |waker: &Waker| {
        let kind = if holds_deliveries { SendKind::Forwarded } else { SendKind::Immediate };
        let waiting = Some((&mut waiter, waker));
        match try_reserve_message(sender, message.clone(), transaction, kind, waiting) {
            Ok(batch) => Poll::Ready(Some(batch)),
            Err((_, failure)) => {
                waiter.report_failure(&failure);
                match last_failure.insert(*failure) {
                    ReserveFailure::Full(_) => Poll::Pending,
                    ReserveFailure::Rejected(_) => Poll::Ready(None),
                }
            }
        }
    };
    let error =
        match (wait.poll_until_ready(&sender.engine().clock.timers, poll).await, last_failure) {
            (Ok(Some(batch)), _) => return Ok(batch),
            (Ok(None) | Err(WaitError::TimedOut), Some(failure)) => {
                failure.into_error(sender.engine())
            }
            _ => Error::Closed(Handle::Session),
        };
    Err(SendError::from_sent_message(error, message.into_message()))
}

/// Returns the deliveries of `transaction` that no earlier call has returned.
#[cfg(feature = "amqp")]
fn list_new_deliveries(transaction: &AdaptiveMutex<TransactionState>) -> amqp::ReceivedDeliveries {
    let TransactionState { sends, deliveries, .. } = &mut *transaction.lock();
    let mut new_deliveries = amqp::ReceivedDeliveries::default();
    for pending in deliveries.iter_from(sends.enlisted_tag + 1) {
        if let super::BackendDelivery::Amqp(delivery) = &pending.delivery {
            new_deliveries.add_delivery(delivery);
        }
        sends.enlisted_tag = pending.tag;
    }
    new_deliveries
}

#[cfg(feature = "amqp")]
async fn send_remotely(
    sender: &amqp::RemoteSender,
    message: Message,
    transaction: Transaction<'_>,
    wait: &mut Wait<'_>,
) -> Result<Option<UnconfirmedSend>, SendError> {
    let result = match transaction {
        None => sender.send_message(&message, wait).await,
        Some(transaction) => sender
            .stage_message(&message, || list_new_deliveries(transaction), wait)
            .await
            .and_then(|staged| {
                let mut transaction = transaction.lock();
                if transaction.is_closed {
                    return Err(Error::Closed(Handle::Session));
                }
                transaction.sends.remote.push(staged);
                Ok(None)
            }),
    };
    match result {
        Ok(confirmation) => Ok(confirmation.map(|confirmation| UnconfirmedSend {
            confirmation: confirmation.into(),
            message,
            is_duplicate: false,
        })),
        Err(error) => Err(SendError::from_sent_message(error, message)),
    }
}
