//! The sending end of a link: queued sends and their confirmations.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use fe2o3_amqp_types::messaging::{DeliveryState, Outcome as AmqpOutcome, Released};
use fe2o3_amqp_types::transaction::TransactionId;

use super::context::Effects;
use super::errors::convert_rejection;
use crate::amqp::protocol::{Endpoint, LinkId, OutgoingId};
use crate::error::{Error, Handle, RemoteError};
use crate::runtime::Oneshot;

/// The broker's response to a transfer. For a declare, it contains the transaction id.
pub(crate) type SendResult = Oneshot<Result<Option<TransactionId>, Error>>;

/// The recipient of a send's error.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ErrorTarget {
    Caller,
    ErrorListener,
}

pub(crate) struct SendRequest {
    pub payload: Vec<u8>,
    pub transaction: Option<TransactionId>,
    pub error_target: ErrorTarget,
    /// When to cancel the send if a nookmq server still has no capacity for it.
    pub deadline: Option<Instant>,
}

impl SendRequest {
    pub(crate) fn new(payload: Vec<u8>) -> Self {
        Self { payload, transaction: None, error_target: ErrorTarget::Caller, deadline: None }
    }
}

struct QueuedSend {
    payload: Vec<u8>,
    transaction: Option<TransactionId>,
    completion: SendCompletion,
}

struct SendCompletion {
    send_result: SendResult,
    error_target: ErrorTarget,
    deadline: Option<Instant>,
    is_cancelled: bool,
}

impl SendCompletion {
    fn complete_send(self, result: Result<Option<TransactionId>, Error>, effects: &mut Effects) {
        if let (ErrorTarget::ErrorListener, Err(error)) = (self.error_target, &result) {
            effects.errors.push(error.clone());
        }
        effects.set_result(&self.send_result, result);
    }
}

#[derive(Default)]
pub(super) struct Sender {
    link: Option<LinkId>,
    queue: VecDeque<QueuedSend>,
    unconfirmed: BTreeMap<OutgoingId, SendCompletion>,
    /// The transaction of the last delivery, whose frames the session's window may block.
    last_transaction: Option<TransactionId>,
    /// The broker would detach the link, and fail all its sends, on a larger message.
    max_size: Option<u64>,
    /// Whether the broker responds to a send only once the queue has capacity for it.
    waits_for_capacity: bool,
    is_session_closed: bool,
}

impl Sender {
    pub(super) fn on_attach(
        &mut self,
        link: LinkId,
        max_size: Option<u64>,
        waits_for_capacity: bool,
    ) {
        self.link = Some(link);
        self.max_size = max_size.filter(|&size| size > 0);
        self.waits_for_capacity = waits_for_capacity;
    }

    pub(super) fn has_credit(&self, endpoint: &mut Endpoint) -> bool {
        self.link.is_some_and(|link| {
            endpoint.can_send(link) && endpoint.get_credit(link) as usize > self.queue.len()
        })
    }

    /// Excludes sends that wait for capacity and transacted sends that wait for credit, because they
    /// have their own timeouts.
    pub(super) fn is_awaiting_response(&self) -> bool {
        if self.waits_for_capacity {
            return self.unconfirmed.values().any(|completion| completion.is_cancelled);
        }
        !self.unconfirmed.is_empty()
            || self.queue.front().is_some_and(|next| next.transaction.is_none())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unconfirmed.is_empty() && self.queue.is_empty()
    }

    pub(super) fn push(&mut self, request: SendRequest) -> SendResult {
        let SendRequest { payload, transaction, error_target, deadline } = request;
        let send_result = Oneshot::new();
        let completion = SendCompletion {
            send_result: send_result.clone(),
            error_target,
            deadline,
            is_cancelled: false,
        };
        self.queue.push_back(QueuedSend { payload, transaction, completion });
        send_result
    }

    pub(super) fn has_partial_send(
        &self,
        transaction: &TransactionId,
        endpoint: &mut Endpoint,
    ) -> bool {
        self.last_transaction.as_ref() == Some(transaction)
            && self.link.is_some_and(|link| endpoint.has_blocked_delivery(link))
    }

    /// Removes the queued sends of `transaction`, which have no frame written yet.
    pub(super) fn cancel_queued_sends(&mut self, transaction: &TransactionId) {
        self.queue.retain(|outgoing| outgoing.transaction.as_ref() != Some(transaction));
    }

    /// Transfers queued messages, as link credit and the session window allow.
    pub(super) fn advance(&mut self, effects: &mut Effects) {
        let Some(link) = self.link else { return };
        while let Some(next) = self.queue.pop_front_if(|_| effects.endpoint.can_send(link)) {
            let QueuedSend { payload, transaction, completion } = next;
            let size = payload.len() as u64;
            if let Some(limit) = self.max_size.filter(|&limit| size > limit) {
                let what = "the message's size for this broker";
                completion.complete_send(Err(Error::LimitExceeded { what, size, limit }), effects);
                continue;
            }
            self.last_transaction.clone_from(&transaction);
            if let Some(id) = effects.endpoint.send_delivery(link, &payload, transaction, false) {
                let completion = self.unconfirmed.entry(id).or_insert(completion);
                if completion.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                    request_cancellation(link, id, completion, effects);
                }
            }
        }
        if self.queue.is_empty() {
            effects.endpoint.complete_drain(link);
        }
    }

    fn cancel_sends(&mut self, predicate: impl Fn(&SendCompletion) -> bool, effects: &mut Effects) {
        let (Some(link), true) = (self.link, self.waits_for_capacity) else { return };
        for (id, completion) in &mut self.unconfirmed {
            if !completion.is_cancelled && predicate(completion) {
                request_cancellation(link, *id, completion, effects);
            }
        }
    }

    pub(super) fn cancel_send(&mut self, send_result: &SendResult, effects: &mut Effects) {
        self.cancel_sends(|completion| completion.send_result.is_same(send_result), effects);
    }

    pub(super) fn on_session_closed(&mut self, effects: &mut Effects) {
        self.is_session_closed = true;
        self.cancel_sends(|_| true, effects);
    }

    /// Cancels the sends whose deadline has passed. Returns whether another tick is needed.
    pub(super) fn handle_tick(&mut self, now: Instant, effects: &mut Effects) -> bool {
        self.cancel_sends(|send| send.deadline.is_some_and(|deadline| deadline <= now), effects);
        !self.unconfirmed.is_empty()
    }

    pub(super) fn on_disposition(
        &mut self,
        deliveries: Range<OutgoingId>,
        state: Option<DeliveryState>,
        is_settled: bool,
        effects: &mut Effects,
    ) {
        let (Some(link), Some(mut result)) = (self.link, get_send_result(state, is_settled)) else {
            return;
        };
        if self.is_session_closed && matches!(result, Err(Error::Full(_))) {
            result = Err(Error::Closed(Handle::Session));
        }
        for (id, completion) in self.unconfirmed.extract_if(deliveries, |_, _| true) {
            completion.complete_send(result.clone(), effects);
            if !is_settled {
                // Echoing the broker's state might exceed its maximum frame size.
                effects.endpoint.update_outgoing(link, id, None, true);
            }
        }
    }

    /// Fails all sends. Fully framed sends may have reached the broker, so their outcome is
    /// unknown.
    pub(super) fn on_attachment_lost(&mut self, cause: &Error, effects: &mut Effects) {
        let Self { link, queue, mut unconfirmed, .. } = std::mem::take(self);
        if link.is_some_and(|link| effects.endpoint.has_blocked_delivery(link))
            && let Some((_, partial)) = unconfirmed.pop_last()
        {
            partial.complete_send(Err(cause.clone()), effects);
        }
        for completion in unconfirmed.into_values() {
            completion.complete_send(Err(Error::OutcomeUnknown(Box::new(cause.clone()))), effects);
        }
        for outgoing in queue {
            outgoing.completion.complete_send(Err(cause.clone()), effects);
        }
    }
}

/// A nookmq server then rejects the send if it still waits for capacity, so the result is exact.
fn request_cancellation(
    link: LinkId,
    id: OutgoingId,
    completion: &mut SendCompletion,
    effects: &mut Effects,
) {
    completion.is_cancelled = true;
    effects.endpoint.update_outgoing(link, id, Some(DeliveryState::Released(Released {})), false);
}

/// Returns the send result for `state`, or `None` if that state is not terminal.
fn get_send_result(
    state: Option<DeliveryState>,
    is_settled: bool,
) -> Option<Result<Option<TransactionId>, Error>> {
    let outcome = match state {
        Some(DeliveryState::Accepted(outcome)) => Some(AmqpOutcome::Accepted(outcome)),
        Some(DeliveryState::Rejected(outcome)) => Some(AmqpOutcome::Rejected(outcome)),
        Some(DeliveryState::Released(outcome)) => Some(AmqpOutcome::Released(outcome)),
        Some(DeliveryState::Modified(outcome)) => Some(AmqpOutcome::Modified(outcome)),
        Some(DeliveryState::Declared(outcome)) => Some(AmqpOutcome::Declared(outcome)),
        Some(DeliveryState::TransactionalState(state)) => state.outcome,
        Some(DeliveryState::Received(_)) | None => None,
    };
    let create_error = |reason: &str| Error::from(RemoteError::Refused(reason.to_owned()));
    Some(match outcome {
        Some(AmqpOutcome::Accepted(_)) => Ok(None),
        Some(AmqpOutcome::Declared(declared)) => Ok(Some(declared.txn_id)),
        Some(AmqpOutcome::Rejected(rejected)) => Err(convert_rejection(rejected.error.as_ref())),
        Some(AmqpOutcome::Released(_) | AmqpOutcome::Modified(_)) => {
            Err(create_error("the send had the outcome released or modified"))
        }
        None if is_settled => Err(Error::OutcomeUnknown(Box::new(create_error(
            "the send was settled without an outcome",
        )))),
        None => return None,
    })
}
