//! A link on which a client consumes messages.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fe2o3_amqp_types::messaging::{DeliveryState, Outcome};
use fe2o3_amqp_types::transaction::TransactionalState;

use super::client::RemoteClient;
use super::responder::{Responder, Response};
use super::transactions::{EnlistedDelivery, SentDelivery, SharedTransaction};
use crate::amqp::protocol::extensions::{decode_disposition, is_retain_unit_outcome};
use crate::amqp::protocol::{LinkId, OutgoingId};
use crate::broker::engine::{
    Durability, PollMode, QueueReceiver, ReceiveWaiter, SettleMode, TryDequeueError,
    UnsettledDelivery,
};
use crate::error::Result;
use crate::message::{Disposition, Message};
use crate::runtime::Caller;

/// The number of messages after which the other links of the event loop run.
const MAX_MESSAGES_PER_POLL: usize = 128;
/// The approximate size of the unsettled messages that a link retains. Without this limit, a large
/// prefetch would load a queue that is on disk into memory.
const MAX_RETAINED_BYTES: usize = 8 << 20;

type DequeuedMessage = (Message, Option<UnsettledDelivery>);
type LocalFuture<T> = Pin<Box<dyn Future<Output = T>>>;

/// The content of a disposition frame from the client.
pub(super) struct ReceiverUpdate {
    pub deliveries: Range<OutgoingId>,
    pub state: Option<DeliveryState>,
    pub is_settled: bool,
    pub is_batchable: bool,
}

enum UnsettledEntry {
    Sent(SentDelivery),
    /// The transaction that holds the delivery, and the index among its deliveries.
    Enlisted(SharedTransaction, usize),
    /// An acknowledged delivery that still owns its Unit-of-Order.
    RetainsUnit(
        #[expect(dead_code, reason = "dropping the guard releases the unit")] UnsettledDelivery,
    ),
}

pub(super) struct ConsumerLink {
    link: LinkId,
    pub receiver: Arc<QueueReceiver>,
    waiter: ReceiveWaiter,
    /// A dequeue that waits for the disk.
    pending_dequeue: Option<LocalFuture<Result<Option<DequeuedMessage>>>>,
    unsettled: BTreeMap<OutgoingId, UnsettledEntry>,
    /// Whether the client requested at-most-once delivery.
    is_presettled: bool,
    /// Applies to a delivery that the client settles without an outcome.
    default_outcome: Outcome,
    is_closed: bool,
}

impl ConsumerLink {
    pub(super) fn new(
        link: LinkId,
        receiver: QueueReceiver,
        is_presettled: bool,
        default_outcome: Outcome,
    ) -> Self {
        Self {
            link,
            receiver: Arc::new(receiver),
            waiter: ReceiveWaiter::default(),
            pending_dequeue: None,
            unsettled: BTreeMap::new(),
            is_presettled,
            default_outcome,
            is_closed: false,
        }
    }

    /// Sends messages for as long as the link has credit and the client reads them.
    pub(super) fn poll_deliveries(
        &mut self,
        client: &mut RemoteClient,
        responder: &mut Responder,
        waker: &Waker,
    ) -> Result<()> {
        for _ in 0..MAX_MESSAGES_PER_POLL {
            if self.is_closed {
                responder.endpoint.complete_drain(self.link);
                return Ok(());
            }
            if !responder.is_link_writable(self.link) {
                self.cancel_dequeue();
                return Ok(());
            }
            match self.poll_dequeue(waker) {
                Poll::Pending => return Ok(()),
                Poll::Ready(Ok(Some((message, guard)))) => {
                    self.send_message(message, guard, client, responder)
                }
                Poll::Ready(Ok(None)) if responder.endpoint.is_draining(self.link) => {
                    responder.endpoint.complete_drain(self.link);
                }
                Poll::Ready(Ok(None)) => {
                    if self.receiver.poll_ready(&mut self.waiter, waker).is_pending() {
                        return Ok(());
                    }
                }
                // The engine has reported and quarantined the message.
                Poll::Ready(Err(error)) if error.is_message_corruption() => {}
                Poll::Ready(Err(error)) => return Err(error),
            }
        }
        waker.wake_by_ref();
        Ok(())
    }

    /// Returns `None` only if the queue had no message for this consumer during this call.
    fn poll_dequeue(&mut self, waker: &Waker) -> Poll<Result<Option<DequeuedMessage>>> {
        let context = &mut Context::from_waker(waker);
        if let Some(dequeue) = &mut self.pending_dequeue {
            let result = std::task::ready!(dequeue.as_mut().poll(context));
            self.pending_dequeue = None;
            if !matches!(result, Ok(None)) {
                return Poll::Ready(result);
            }
        }
        match self.receiver.try_dequeue_message(
            SettleMode::Explicit,
            PollMode::Immediate,
            &mut self.waiter,
        ) {
            Ok(dequeued) => return Poll::Ready(Ok(Some(dequeued))),
            Err(TryDequeueError::Empty) => return Poll::Ready(Ok(None)),
            Err(_) => {}
        }
        let receiver = self.receiver.clone();
        let mut dequeue = Box::pin(async move {
            receiver
                .dequeue_message(SettleMode::Explicit, &mut ReceiveWaiter::default(), Caller::Task)
                .await
        });
        let poll = dequeue.as_mut().poll(context);
        // Unregistered after the dequeue, so that no other consumer is woken for the same message.
        self.receiver.unregister_waiter(&mut self.waiter);
        if poll.is_pending() {
            self.pending_dequeue = Some(dequeue);
        }
        poll
    }

    /// Leaves the next message to other consumers. The link retains its position among the waiting
    /// consumers, so that a drain does not change the rotation.
    fn cancel_dequeue(&mut self) {
        self.pending_dequeue = None;
        self.receiver.suspend_waiter(&mut self.waiter);
    }

    fn send_message(
        &mut self,
        message: Message,
        guard: Option<UnsettledDelivery>,
        client: &mut RemoteClient,
        responder: &mut Responder,
    ) {
        let id = client.send_message(self.link, &message, self.is_presettled, responder);
        let (Some(id), Some(guard)) = (id, guard) else { return };
        if self.is_presettled {
            client.settle_deliveries([(guard, Disposition::Acknowledge)], Durability::Deferred);
        } else {
            let retained_bytes = self.unsettled.len().saturating_mul(message.size());
            let message = (retained_bytes <= MAX_RETAINED_BYTES).then_some(message);
            self.unsettled.insert(id, UnsettledEntry::Sent(SentDelivery { guard, message }));
        }
    }

    pub(super) fn handle_disposition(
        &mut self,
        update: ReceiverUpdate,
        client: &mut RemoteClient,
        responder: &mut Responder,
    ) -> Result<()> {
        let ReceiverUpdate { deliveries, state, is_settled, is_batchable } = update;
        let outcome = match state {
            Some(DeliveryState::TransactionalState(TransactionalState {
                txn_id,
                outcome: Some(outcome),
            })) => {
                let transaction = client.transactions.find_transaction(&txn_id)?;
                for id in deliveries {
                    self.enlist_delivery(id, transaction, &outcome, is_settled);
                }
                return Ok(());
            }
            Some(DeliveryState::Accepted(outcome)) => Some(outcome.into()),
            Some(DeliveryState::Rejected(outcome)) => Some(outcome.into()),
            Some(DeliveryState::Released(outcome)) => Some(outcome.into()),
            Some(DeliveryState::Modified(outcome)) => Some(outcome.into()),
            _ if is_settled => None,
            _ => return Ok(()),
        };
        let mut settlements = Vec::new();
        // A repeated outcome gets no response of its own, which could precede the sync.
        let needs_response = |id: &OutgoingId| !is_settled && self.unsettled.contains_key(id);
        let ids = deliveries.clone().filter(needs_response).collect();
        for id in deliveries {
            if outcome.is_none()
                && let Some(UnsettledEntry::Enlisted(transaction, index)) = self.unsettled.get(&id)
            {
                mark_settled(transaction, *index);
                self.unsettled.remove(&id);
            } else if let Some(SentDelivery { guard, message }) = self.remove_delivery(id) {
                let outcome = outcome.as_ref().unwrap_or(&self.default_outcome);
                settlements.push((guard, decode_disposition(outcome, message.as_ref())));
            }
        }
        if is_settled {
            client.settle_deliveries(settlements, Durability::Deferred);
        } else {
            let durability = if is_batchable { Durability::OsBuffer } else { Durability::Synced };
            let response = Response::Settlement { link: self.link, ids };
            responder.respond_when_confirmed(
                response,
                client.settle_deliveries(settlements, durability),
            );
        }
        Ok(())
    }

    /// Removes a delivery from this link, and from its transaction if it is enlisted.
    fn remove_delivery(&mut self, id: OutgoingId) -> Option<SentDelivery> {
        match self.unsettled.remove(&id)? {
            UnsettledEntry::Sent(delivery) => Some(delivery),
            UnsettledEntry::Enlisted(transaction, index) => {
                let enlisted = transaction.borrow_mut().deliveries.get_mut(index)?.take()?;
                Some(SentDelivery { guard: enlisted.guard, message: enlisted.unsettled?.2 })
            }
            UnsettledEntry::RetainsUnit(_) => None,
        }
    }

    fn enlist_delivery(
        &mut self,
        id: OutgoingId,
        transaction: &SharedTransaction,
        outcome: &Outcome,
        is_settled: bool,
    ) {
        // A delivery retains its index, so that the transaction's usage counts it only once.
        let previous_index = match self.unsettled.get(&id) {
            Some(UnsettledEntry::Enlisted(previous, index))
                if SharedTransaction::ptr_eq(previous, transaction) =>
            {
                Some(*index)
            }
            _ => None,
        };
        let Some(SentDelivery { guard, message }) = self.remove_delivery(id) else { return };
        let deliveries = &mut transaction.borrow_mut().deliveries;
        let index = previous_index.unwrap_or_else(|| {
            deliveries.push(None);
            deliveries.len() - 1
        });
        deliveries[index] = Some(EnlistedDelivery {
            guard,
            disposition: decode_disposition(outcome, message.as_ref()),
            unsettled: (!is_settled).then_some((self.link, id, message)),
        });
        if !is_settled {
            self.unsettled.insert(id, UnsettledEntry::Enlisted(transaction.clone(), index));
        }
    }

    /// Replaces the entry of an enlisted delivery after a rollback, or removes it after a commit.
    pub(super) fn restore_delivery(&mut self, id: OutgoingId, delivery: Option<SentDelivery>) {
        match delivery {
            Some(delivery) => self.unsettled.insert(id, UnsettledEntry::Sent(delivery)),
            None => self.unsettled.remove(&id),
        };
    }

    /// Acknowledges the deliveries that `update` asks to retain the units of. The future yields
    /// their guards for [`retain_unit`](Self::retain_unit).
    pub(super) fn start_retaining_units(
        &mut self,
        update: &ReceiverUpdate,
    ) -> Option<impl Future<Output = Vec<(OutgoingId, Result<UnsettledDelivery>)>> + use<>> {
        let Some(DeliveryState::Modified(modified)) = &update.state else { return None };
        if update.is_settled || !is_retain_unit_outcome(&modified.clone().into()) {
            return None;
        }
        let deliveries: Vec<_> = update
            .deliveries
            .clone()
            .filter_map(|id| Some((id, self.remove_delivery(id)?.guard)))
            .collect();
        Some(async move {
            let mut results = Vec::new();
            for (id, mut guard) in deliveries {
                let result = guard.record_delivery(SettleMode::OnReceive, Caller::Task).await;
                results.push((id, result.map(|()| guard)));
            }
            results
        })
    }

    pub(super) fn retain_unit(&mut self, id: OutgoingId, guard: UnsettledDelivery) {
        self.unsettled.insert(id, UnsettledEntry::RetainsUnit(guard));
    }

    /// Ends the deliveries. The caller closes `receiver` on an executor.
    pub(super) fn stop_delivery(&mut self) {
        self.is_closed = true;
        self.cancel_dequeue();
    }

    /// Returns the unsettled messages to their queue. An enlisted one stays in its transaction.
    pub(super) fn requeue_deliveries(&mut self, disposition: &Disposition, client: &RemoteClient) {
        let mut settlements = Vec::new();
        for entry in std::mem::take(&mut self.unsettled).into_values() {
            match entry {
                UnsettledEntry::Sent(delivery) => {
                    settlements.push((delivery.guard, disposition.clone()))
                }
                UnsettledEntry::Enlisted(transaction, index) => mark_settled(&transaction, index),
                UnsettledEntry::RetainsUnit(_) => {}
            }
        }
        client.settle_deliveries(settlements, Durability::Deferred);
    }
}

impl Drop for ConsumerLink {
    fn drop(&mut self) {
        self.cancel_dequeue();
    }
}

fn mark_settled(transaction: &SharedTransaction, index: usize) {
    if let Some(Some(enlisted)) = transaction.borrow_mut().deliveries.get_mut(index) {
        enlisted.unsettled = None;
    }
}
