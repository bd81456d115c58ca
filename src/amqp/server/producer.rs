//! A link on which a client sends messages.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use fe2o3_amqp_types::messaging::DeliveryState;

use super::client::RemoteClient;
use super::responder::{Responder, Response};
use super::transactions::{RemoteTransaction, SharedTransaction};
use crate::amqp::protocol::{Delivery, FlowRequest, IncomingId, IncomingRange, LinkId};
use crate::broker::TransactionUsage;
use crate::broker::engine::{
    Batch, Durability, QueueSender, ReserveFailure, SendKind, SendWaiter, ValidMessage,
};
use crate::error::{Capacity, Error, Handle, Result};
use crate::names::Destination;

/// The credit before the size of the link's messages is known.
const INITIAL_CREDIT: u32 = 64;
const MAX_CREDIT: u32 = 1000;
/// The size of the messages that a link's credit is chosen to admit.
const CREDIT_WINDOW_BYTES: usize = 4 << 20;

/// A validated message and the result's recipient.
struct IncomingSend {
    id: IncomingId,
    sender: Rc<QueueSender>,
    message: ValidMessage,
    transaction: Option<SharedTransaction>,
    response: Response,
}

impl IncomingSend {
    /// Returns the memory that the send occupies while it waits.
    fn get_size(&self) -> usize {
        size_of::<Self>() + self.message.message().size()
    }
}

/// The sends that wait for capacity, in order. Only the first is registered with its queue.
#[derive(Default)]
struct WaitingSends {
    sends: VecDeque<IncomingSend>,
    reservation: Option<Pin<Box<dyn Future<Output = Result<Batch>>>>>,
    /// The capacity that the last attempt lacked.
    missing_capacity: Rc<RefCell<Option<Capacity>>>,
}

pub(super) struct ProducerLink {
    link: LinkId,
    /// `None` for the anonymous relay, on which each message names its destination.
    target: Option<Destination>,
    /// The sender of the last destination.
    cached_sender: Option<(Destination, Rc<QueueSender>)>,
    credit_window: u32,
    waiting: WaitingSends,
}

impl ProducerLink {
    pub(super) fn open(
        link: LinkId,
        target: Option<Destination>,
        client: &RemoteClient,
    ) -> Result<Self> {
        let cached_sender = match &target {
            Some(target) => Some((target.clone(), Rc::new(client.open_sender(target)?))),
            None => None,
        };
        Ok(Self {
            link,
            target,
            cached_sender,
            credit_window: INITIAL_CREDIT,
            waiting: WaitingSends::default(),
        })
    }

    fn get_sender(
        &mut self,
        message: &ValidMessage,
        client: &RemoteClient,
    ) -> Result<Rc<QueueSender>> {
        let destination = self.target.as_ref().or(message.message().destination());
        let destination =
            destination.ok_or(Error::IllegalState("the message has no destination"))?;
        match &self.cached_sender {
            Some((cached, sender)) if cached == destination => Ok(sender.clone()),
            _ => {
                let sender = Rc::new(client.open_sender(destination)?);
                self.cached_sender = Some((destination.clone(), sender.clone()));
                Ok(sender)
            }
        }
    }

    pub(super) fn handle_delivery(
        &mut self,
        delivery: Delivery,
        client: &mut RemoteClient,
        responder: &mut Responder,
        waker: &Waker,
    ) {
        let Delivery { id, message_format, state, is_settled, payload } = delivery;
        let transaction_id = match state {
            Some(DeliveryState::TransactionalState(state)) => Some(state.txn_id),
            _ => None,
        };
        let transaction =
            transaction_id.as_ref().map(|id| client.transactions.find_transaction(id).cloned());
        let response = match is_settled {
            true => Response::None,
            false => Response::Send { link: self.link, id, transaction: transaction_id },
        };
        let transaction = match transaction.transpose() {
            Ok(transaction) => transaction,
            Err(error) => return responder.send_response(response, Err(error)),
        };
        let result = client.convert_payload(payload, message_format).and_then(|payload| {
            let window = CREDIT_WINDOW_BYTES / payload.len().max(1);
            self.credit_window = window.clamp(1, MAX_CREDIT as usize) as u32;
            let message = client.decode_message(&payload, self.target.as_ref())?;
            Ok((self.get_sender(&message, client)?, message))
        });
        match result {
            Ok((sender, message)) => {
                let send = IncomingSend { id, sender, message, transaction, response };
                self.start_send(send, client, responder, waker);
            }
            Err(error) => reject_send(error, transaction.as_ref(), response, responder),
        }
    }

    fn start_send(
        &mut self,
        mut send: IncomingSend,
        client: &mut RemoteClient,
        responder: &mut Responder,
        waker: &Waker,
    ) {
        if self.waiting.sends.is_empty() {
            match try_reserve_message(&send.sender, send.message, send.transaction.as_ref(), None) {
                Ok(batch) => return commit_send(&send.sender, batch, send.response, responder),
                // Only an attempt with a waiter evicts messages, and gives an exact error.
                Err((message, _)) => send.message = message,
            }
        }
        if let Err(error) = client.reserve_waiting_bytes(send.get_size()) {
            return reject_send(error, send.transaction.as_ref(), send.response, responder);
        }
        if let Some(transaction) = &send.transaction {
            transaction.borrow_mut().waiting_send_count += 1;
        }
        self.waiting.sends.push_back(send);
        if self.waiting.sends.len() == 1 {
            self.poll_sends(client, responder, waker);
        }
    }

    /// Retries the waiting sends. Once none waits, this grants credit.
    pub(super) fn poll_sends(
        &mut self,
        client: &mut RemoteClient,
        responder: &mut Responder,
        waker: &Waker,
    ) {
        let WaitingSends { sends, reservation, missing_capacity } = &mut self.waiting;
        while let Some(send) = sends.front() {
            let future = reservation.get_or_insert_with(|| {
                let (sender, message) = (send.sender.clone(), send.message.clone());
                Box::pin(reserve_message(
                    sender,
                    message,
                    send.transaction.clone(),
                    missing_capacity.clone(),
                ))
            });
            let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(waker)) else {
                return;
            };
            *reservation = None;
            if let Some(send) = sends.pop_front() {
                finish_waiting_send(send, result, client, responder);
            }
        }
        if responder.endpoint.get_credit(self.link) <= self.credit_window / 2 {
            let request = FlowRequest { credit: self.credit_window, ..FlowRequest::default() };
            responder.endpoint.send_flow(self.link, request);
        }
    }

    pub(super) fn has_waiting_sends(&self) -> bool {
        !self.waiting.sends.is_empty()
    }

    /// Rejects the sends among `deliveries` that still wait for capacity.
    pub(super) fn cancel_sends(
        &mut self,
        deliveries: IncomingRange,
        client: &mut RemoteClient,
        responder: &mut Responder,
    ) {
        let capacity = self.waiting.missing_capacity.borrow().clone().unwrap_or(Capacity::Remote);
        let is_cancelled = |send: &IncomingSend| deliveries.contains(send.id);
        let create_error = |send: &IncomingSend| {
            ReserveFailure::Full(capacity.clone()).into_error(send.sender.engine())
        };
        self.reject_waiting_sends(is_cancelled, create_error, client, responder);
    }

    /// Rejects the waiting sends of transactions that have been rolled back.
    pub(super) fn cancel_rolled_back_sends(
        &mut self,
        client: &mut RemoteClient,
        responder: &mut Responder,
    ) {
        let has_ended = |send: &IncomingSend| {
            send.transaction.as_ref().is_some_and(|transaction| transaction.borrow().has_ended)
        };
        self.reject_waiting_sends(has_ended, |_| create_rolled_back_error(), client, responder);
    }

    pub(super) fn close(mut self, client: &mut RemoteClient, responder: &mut Responder) {
        self.reject_waiting_sends(|_| true, |_| Error::Closed(Handle::Session), client, responder);
    }

    fn reject_waiting_sends(
        &mut self,
        predicate: impl Fn(&IncomingSend) -> bool,
        create_error: impl Fn(&IncomingSend) -> Error,
        client: &mut RemoteClient,
        responder: &mut Responder,
    ) {
        if self.waiting.sends.front().is_some_and(&predicate) {
            self.waiting.reservation = None;
        }
        for send in std::mem::take(&mut self.waiting.sends) {
            if predicate(&send) {
                let error = create_error(&send);
                finish_waiting_send(send, Err(error), client, responder);
            } else {
                self.waiting.sends.push_back(send);
            }
        }
    }
}

fn create_rolled_back_error() -> Error {
    Error::IllegalState("the transaction of the send has been rolled back")
}

/// Reserves `message` in the batch of `transaction`, or else in the returned batch.
fn try_reserve_message(
    sender: &QueueSender,
    message: ValidMessage,
    transaction: Option<&SharedTransaction>,
    waiter: Option<(&mut SendWaiter<'_>, &Waker)>,
) -> Result<Batch, (ValidMessage, Box<ReserveFailure>)> {
    let mut own_batch = Batch::default();
    let Some(transaction) = transaction else {
        sender.try_reserve_messages([message], SendKind::Immediate, &mut own_batch, waiter)?;
        return Ok(own_batch);
    };
    let RemoteTransaction { batch, deliveries, has_ended, .. } = &mut *transaction.borrow_mut();
    if *has_ended {
        return Err((message, Box::new(ReserveFailure::Rejected(create_rolled_back_error()))));
    }
    let count_deliveries = |usage: &mut TransactionUsage| {
        for enlisted in deliveries[usage.counted_delivery_tag as usize..].iter().flatten() {
            enlisted.guard.record_removal(usage);
        }
        usage.counted_delivery_tag = deliveries.len() as u64;
    };
    sender.try_reserve_messages(
        [message],
        SendKind::Transacted(&count_deliveries),
        batch,
        waiter,
    )?;
    Ok(own_batch)
}

/// Retries [`try_reserve_message`] until it succeeds or can never succeed.
async fn reserve_message(
    sender: Rc<QueueSender>,
    message: ValidMessage,
    transaction: Option<SharedTransaction>,
    missing_capacity: Rc<RefCell<Option<Capacity>>>,
) -> Result<Batch> {
    let mut waiter = SendWaiter::new(&sender);
    poll_fn(|context| {
        let waiter = Some((&mut waiter, context.waker()));
        match try_reserve_message(&sender, message.clone(), transaction.as_ref(), waiter) {
            Ok(batch) => Poll::Ready(Ok(batch)),
            Err((_, failure)) => match *failure {
                ReserveFailure::Rejected(error) => Poll::Ready(Err(error)),
                ReserveFailure::Full(capacity) => {
                    missing_capacity.replace(Some(capacity));
                    Poll::Pending
                }
            },
        }
    })
    .await
}

fn finish_waiting_send(
    send: IncomingSend,
    result: Result<Batch>,
    client: &mut RemoteClient,
    responder: &mut Responder,
) {
    client.release_waiting_bytes(send.get_size());
    if let Some(transaction) = &send.transaction {
        transaction.borrow_mut().waiting_send_count -= 1;
    }
    match result {
        Ok(batch) => commit_send(&send.sender, batch, send.response, responder),
        Err(error) => reject_send(error, send.transaction.as_ref(), send.response, responder),
    }
}

/// `batch` is empty if the message is in a transaction, or was enqueued without a commit.
fn commit_send(
    sender: &QueueSender,
    mut batch: Batch,
    response: Response,
    responder: &mut Responder,
) {
    if batch.is_empty() {
        return responder.send_response(response, Ok(()));
    }
    let confirmation = sender.engine().commit_batch(&mut batch, [], Durability::Synced);
    responder.respond_when_confirmed(response, confirmation);
}

/// Other clients commit without waiting for their sends, so a rejection must fail their commit.
fn reject_send(
    error: Error,
    transaction: Option<&SharedTransaction>,
    response: Response,
    responder: &mut Responder,
) {
    if let Some(transaction) = transaction
        && (!responder.has_extensions
            || matches!(response, Response::None)
            || matches!(error, Error::Closed(_)))
    {
        transaction.borrow_mut().failure.get_or_insert_with(|| error.clone());
    }
    responder.send_response(response, Err(error));
}
