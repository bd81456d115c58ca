//! Sending to one destination.

use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use super::confirmation::Confirmation;
use super::driver::WriteMode;
use super::receiver::RemoteDelivery;
use super::shared::{LinkLease, SessionLease};
use super::state::{
    ClientConnection, DeliveryKey, ErrorTarget, SendRequest, SendResult, SessionBatch,
};
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::amqp::codec::mapping::encode_message;
use crate::error::{Capacity, Error, Handle, Result};
use crate::message::Message;
use crate::names::Destination;
use crate::runtime::{Caller, Wait, WaitError};

pub(crate) struct RemoteSender {
    lease: Arc<LinkLease>,
    destination: Destination,
    session: Arc<SessionLease>,
    /// Whether the session was in forwarder mode when it opened this sender.
    is_forwarder: bool,
}

/// A transacted send. Dropping it cancels the send.
pub(crate) struct StagedSend(Staging);

enum Staging {
    /// The message stays in the process until the commit.
    Buffered { lease: Arc<LinkLease>, payload: Vec<u8> },
    /// A nookmq server has the message.
    Transferred(TransactionGuard),
}

impl StagedSend {
    /// The caller must retain this send until `batch` is applied, which takes over its resources.
    pub(super) fn add_to_batch(&mut self, batch: &mut SessionBatch) {
        match &mut self.0 {
            Staging::Buffered { lease, payload } => {
                batch.sends.push((lease.id, std::mem::take(payload)))
            }
            Staging::Transferred(guard) => batch.transferred_sends.extend(guard.number.take()),
        }
    }
}

/// Rolls back a session's open transaction on drop, because one of its sends cannot be withdrawn.
struct TransactionGuard {
    session: Arc<SessionLease>,
    number: Option<u64>,
}

impl Drop for TransactionGuard {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            let SessionLease { shared, key, .. } = &*self.session;
            shared.driver.update_state(|state| state.roll_back_open_transaction(*key, number));
        }
    }
}

/// Cancels a send on drop, if the send still waits for capacity.
struct SendGuard<'a> {
    lease: &'a LinkLease,
    send_result: SendResult,
}

impl SendGuard<'_> {
    async fn wait_for_result(self, caller: Caller) -> Result<()> {
        Ok(Confirmation::for_send(self.send_result.clone()).wait_for_result(caller).await?)
    }
}

impl Drop for SendGuard<'_> {
    fn drop(&mut self) {
        if !self.send_result.has_result() {
            self.lease.update_state(|state, id| state.manager.cancel_send(id, &self.send_result));
        }
    }
}

/// The deliveries whose removal offsets a transacted send, if the queue is full.
#[derive(Default)]
pub(crate) struct ReceivedDeliveries(Vec<DeliveryKey>);

impl ReceivedDeliveries {
    pub(crate) fn add_delivery(&mut self, delivery: &RemoteDelivery) {
        self.0.push(delivery.key());
    }
}

impl RemoteSender {
    pub(super) fn new(
        lease: LinkLease,
        destination: Destination,
        session: Arc<SessionLease>,
        is_forwarder: bool,
    ) -> Self {
        Self { lease: Arc::new(lease), destination, session, is_forwarder }
    }

    /// Waits for credit and submits `message`. As in Java clients, a non-persistent message has no
    /// confirmation, and a later failure is reported to the error listener. A nookmq server confirms
    /// every message.
    pub(crate) async fn send_message(
        &self,
        message: &Message,
        wait: &mut Wait<'_>,
    ) -> Result<Option<Confirmation>> {
        let mut encoded = self.encode(message, false, wait.caller).await?;
        let is_nookmq = encoded.names.peer.is_nookmq;
        let error_target = match message.is_persistent() || is_nookmq {
            true => ErrorTarget::Caller,
            false => ErrorTarget::ErrorListener,
        };
        let deadline = if is_nookmq { wait.get_deadline() } else { None };
        let id = self.lease.id;
        let submit = |waker: &Waker| {
            self.lease.shared.driver.update_with_write_mode(|state| {
                let can_defer =
                    error_target == ErrorTarget::ErrorListener && state.has_unconfirmed_send(id);
                let progress =
                    self.poll_payload(message, &mut encoded, state, waker).map(|payload| {
                        state.send_payload(
                            id,
                            SendRequest { error_target, deadline, ..SendRequest::new(payload?) },
                        )
                    });
                let is_deferred = can_defer && progress.is_ready();
                (progress, if is_deferred { WriteMode::Deferred } else { WriteMode::Immediate })
            })
        };
        let send_result = self.wait_for_credit(wait, submit).await?;
        if is_nookmq && wait.caller == Caller::Task {
            SendGuard { lease: &self.lease, send_result }.wait_for_result(Caller::Task).await?;
            return Ok(None);
        }
        Ok((error_target == ErrorTarget::Caller).then(|| Confirmation::for_send(send_result)))
    }

    /// Waits until `poll`, which needs link credit, returns `Ready`.
    async fn wait_for_credit<T>(
        &self,
        wait: &mut Wait<'_>,
        mut poll: impl FnMut(&Waker) -> Poll<Result<T>>,
    ) -> Result<T> {
        let shared = &self.lease.shared;
        if let Poll::Ready(result) = poll(Waker::noop()) {
            return result;
        }
        match wait.poll_until_ready(&shared.timers, poll).await {
            Ok(result) => result,
            Err(WaitError::Cancelled) => Err(Error::Closed(Handle::Session)),
            Err(WaitError::TimedOut) if shared.driver.inspect_state(|state| state.is_online()) => {
                Err(Error::Full(Capacity::Remote))
            }
            Err(WaitError::TimedOut) => Err(Error::TimedOut("a connection to the broker")),
        }
    }

    /// Returns the payload of `encoded` once it can be transferred.
    fn poll_payload(
        &self,
        message: &Message,
        encoded: &mut EncodedMessage,
        state: &mut ClientConnection,
        waker: &Waker,
    ) -> Poll<Result<Vec<u8>>> {
        ready!(state.poll_send_credit(self.lease.id, waker))?;
        ready!(state.poll_name_resolved(message.reply_to(), waker));
        // A reconnection may have changed the broker or the names of temporary destinations.
        let names = self.resolve_names(message, false, state)?;
        if names != encoded.names {
            *encoded = names.encode(message);
        }
        Poll::Ready(Ok(std::mem::take(&mut encoded.payload)))
    }

    /// Transfers a transacted send to a nookmq server, which reserves its capacity and position.
    async fn transfer_message(
        &self,
        message: &Message,
        mut encoded: EncodedMessage,
        ReceivedDeliveries(mut deliveries): ReceivedDeliveries,
        wait: &mut Wait<'_>,
    ) -> Result<StagedSend> {
        let SessionLease { shared, key, .. } = &*self.session;
        // The declaration is a round trip, which the timeout for capacity must not limit.
        let poll_declared = |waker: &Waker| {
            shared.driver.update_state(|state| state.poll_open_transaction(*key, &[], waker))
        };
        shared.wait_for_response(wait.caller, poll_declared).await??;
        let deadline = wait.get_deadline();
        let submit = |waker: &Waker| {
            self.lease.update_state(|state, id| {
                let (number, transaction) =
                    ready!(state.poll_open_transaction(*key, &deliveries, waker))?;
                deliveries.clear();
                let payload = ready!(self.poll_payload(message, &mut encoded, state, waker))?;
                let request = SendRequest {
                    transaction: Some(transaction),
                    deadline,
                    ..SendRequest::new(payload)
                };
                Poll::Ready(Ok((number, state.send_payload(id, request)?)))
            })
        };
        let (number, send_result) = self.wait_for_credit(wait, submit).await?;
        let mut guard = TransactionGuard { session: self.session.clone(), number: Some(number) };
        match (SendGuard { lease: &self.lease, send_result }).wait_for_result(wait.caller).await {
            Ok(()) => Ok(StagedSend(Staging::Transferred(guard))),
            // The guard rolls back the transaction, so the send has no effect.
            Err(Error::OutcomeUnknown(cause)) => Err(*cause),
            Err(error) => {
                guard.number = None;
                Err(error)
            }
        }
    }

    /// `list_deliveries` returns the transaction's deliveries since its previous send.
    pub(crate) async fn stage_message(
        &self,
        message: &Message,
        list_deliveries: impl FnOnce() -> ReceivedDeliveries,
        wait: &mut Wait<'_>,
    ) -> Result<StagedSend> {
        let encoded = self.encode(message, true, wait.caller).await?;
        // A forwarder's sends are pipelined at the commit, because its broker may be distant.
        if encoded.names.peer.is_nookmq && !self.is_forwarder {
            return self.transfer_message(message, encoded, list_deliveries(), wait).await;
        }
        if self.is_forwarder {
            // Otherwise a commit without credit would hold the local messages for
            // `request_timeout`.
            let LinkLease { shared, id, .. } = &*self.lease;
            let poll_credit = |waker: &Waker| {
                shared.driver.inspect_state(|state| state.poll_send_credit(*id, waker))
            };
            self.wait_for_credit(wait, poll_credit).await?;
        }
        Ok(StagedSend(Staging::Buffered { lease: self.lease.clone(), payload: encoded.payload }))
    }

    /// Fails if the broker rejects the destination or does not support a feature of `message`.
    async fn encode(
        &self,
        message: &Message,
        transacted: bool,
        caller: Caller,
    ) -> Result<EncodedMessage> {
        let LinkLease { shared, id, .. } = &*self.lease;
        let resolve = |state: &mut ClientConnection| self.resolve_names(message, transacted, state);
        let resolved =
            shared.driver.inspect_state(|state| state.is_attached(*id).then(|| resolve(state)));
        let names = match resolved {
            Some(names) => names,
            None => {
                self.lease.update_state(ClientConnection::retry_link);
                let attached = |waker: &Waker| {
                    shared.driver.inspect_state(|state| state.poll_attached(*id, waker))
                };
                shared.wait_for_response(caller, attached).await??;
                shared.driver.inspect_state(resolve)
            }
        };
        Ok(names?.encode(message))
    }

    fn resolve_names(
        &self,
        message: &Message,
        transacted: bool,
        state: &ClientConnection,
    ) -> Result<ResolvedNames> {
        let peer = state.peer();
        peer.validate_message(message, &self.destination, transacted && !self.is_forwarder)?;
        Ok(ResolvedNames {
            to: state.resolve_name(&self.destination),
            reply_to: message.reply_to().map(|reply_to| state.resolve_name(reply_to)),
            peer,
        })
    }
}

/// The current broker's names for a message's destinations.
#[derive(PartialEq)]
struct ResolvedNames {
    to: Destination,
    reply_to: Option<Destination>,
    peer: PeerCapabilities,
}

struct EncodedMessage {
    names: ResolvedNames,
    payload: Vec<u8>,
}

impl ResolvedNames {
    fn encode(self, message: &Message) -> EncodedMessage {
        let payload = encode_message(message, &self.to, self.reply_to.as_ref(), self.peer);
        EncodedMessage { names: self, payload }
    }
}
