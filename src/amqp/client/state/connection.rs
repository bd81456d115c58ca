//! A client connection: its lifecycle, and the operations that handles call.

use std::collections::HashSet;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use fe2o3_amqp_types::messaging::Source;
use fe2o3_amqp_types::transaction::TransactionId;
use slab::Slab;

use super::coordinator::Coordinator;
use super::drain::DrainResult;
use super::errors::convert_close_reason;
use super::link::{ClientLink, DetachMode, LinkKind, LinkState};
use super::link_manager::{DeliveryKey, LinkManager};
use super::link_table::LinkKey;
use super::sender::{ErrorTarget, SendRequest, SendResult};
use super::terminus::{Selection, Terminus};
use super::transaction::{CommitResult, SessionBatch, create_commit_result};
use super::unconfirmed::{LinkResult, UnconfirmedOperations};
use super::waiters::ReceiveMode;
use crate::amqp::codec::capabilities::{PeerCapabilities, Product};
use crate::amqp::codec::errors::create_close_error;
use crate::amqp::codec::frame;
use crate::amqp::codec::outcome::Outcome;
use crate::amqp::protocol::extensions::ConsumerStatus;
use crate::amqp::protocol::{CloseReason, Endpoint, Event};
use crate::error::{CommitError, Error, Handle, RemoteError};
use crate::message::Message;
use crate::names::{Destination, QueueName};
use crate::settings::Limits;
use crate::util::escape::Escaped;

/// Non-transacted sends wait while the output buffer holds this many bytes.
const MAX_UNWRITTEN_BYTES: usize = 1 << 20;
/// Cancelled sends leave stale wakers. All are woken at this interval; live ones register again.
const WAKER_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ConnectionState {
    #[default]
    Open,
    /// Transactions finish first, then links close, and then the connection.
    Closing(ClosePhase),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ClosePhase {
    Transactions,
    Links,
    Connection,
}

#[derive(Default)]
pub(crate) struct ClientConnection {
    pub manager: LinkManager,
    coordinators: Slab<Coordinator>,
    /// The sessions whose coordinators have pending transactions.
    busy_sessions: HashSet<usize>,
    /// For each link, the latest send that no caller waits for.
    unawaited_sends: Vec<(LinkKey, SendResult)>,
    send_wakers: Vec<Waker>,
    next_waker_sweep: Option<Instant>,
    /// Whether one of `send_wakers` waits for the output buffer to shrink.
    is_output_full: bool,
    state: ConnectionState,
    /// Whether the broker initiated the close on the current socket.
    was_closed_by_peer: bool,
    /// The error that all further calls return.
    terminal_error: Option<Error>,
    pub opened: LinkResult,
    pub closed: LinkResult,
}

impl ClientConnection {
    pub(crate) fn new(
        request_timeout: Duration,
        limits: Limits,
        unconfirmed: UnconfirmedOperations,
    ) -> Self {
        let mut connection = Self::default();
        connection.manager.context.request_timeout = request_timeout;
        connection.manager.context.limits = limits;
        connection.manager.effects.unconfirmed = unconfirmed;
        connection
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.state != ConnectionState::Open
    }

    pub(crate) fn on_connected(&mut self, endpoint: Endpoint, peer: PeerCapabilities) {
        self.manager.context.is_online = true;
        self.manager.context.peer = peer;
        self.manager.effects.endpoint = endpoint;
        self.manager.effects.set_result(&self.opened, Ok(()));
        self.manager.advance_all();
        self.advance();
    }

    /// Handles the events of the endpoint, and returns whether there were any.
    ///
    /// # Errors
    ///
    /// If the socket must be closed.
    pub(crate) fn handle_events(&mut self) -> Result<bool, Error> {
        let mut has_events = false;
        while let Some(event) = self.manager.effects.endpoint.poll_event() {
            has_events = true;
            match event {
                Event::Closed(reason) => self.on_closed(&reason)?,
                event => self.manager.on_event(event)?,
            }
        }
        // A session flow that completes a partial send has no event.
        if has_events || !self.busy_sessions.is_empty() {
            self.advance();
        }
        Ok(has_events)
    }

    fn on_closed(&mut self, reason: &CloseReason) -> Result<(), Error> {
        let product = self.peer().product;
        match reason {
            CloseReason::Remote(_) if self.has_sent_close() && product == Product::Other => {
                return Err(Error::Closed(Handle::Connection));
            }
            // ActiveMQ releases the client id after its close frame, but before it closes the socket.
            CloseReason::Remote(_) if self.has_sent_close() => return Ok(()),
            CloseReason::Remote(error) => {
                self.was_closed_by_peer = true;
                self.manager.fail_pending_subscriptions(error.as_ref());
            }
            // The endpoint has written a close frame, on which Artemis would not count the attempts.
            _ if product == Product::Artemis
                && self.manager.links.iter().any(ClientLink::has_unsettled_deliveries) =>
            {
                self.manager.effects.endpoint.poll_transmit().clear();
            }
            _ => {}
        }
        Err(convert_close_reason(reason))
    }

    /// Writes the final frames before the socket is closed because of `cause`.
    pub(crate) fn write_close_frames(&mut self, cause: &Error) {
        let LinkManager { links, effects, .. } = &mut self.manager;
        if std::mem::take(&mut self.was_closed_by_peer) {
            return effects.endpoint.close(None);
        }
        // On a close frame, Artemis requeues unsettled deliveries without counting an attempt.
        for link in links.iter() {
            if let (LinkState::Attached, LinkKind::Receiver(receiver)) = (link.state, &link.kind) {
                receiver.fail_received_deliveries(effects);
            }
        }
        effects.endpoint.close(create_close_error(cause));
    }

    pub(crate) fn has_sent_close(&self) -> bool {
        self.state == ConnectionState::Closing(ClosePhase::Connection)
    }

    pub(crate) fn on_written(&mut self) {
        if self.manager.effects.endpoint.get_output_len() < MAX_UNWRITTEN_BYTES
            && std::mem::take(&mut self.is_output_full)
        {
            self.wake_senders();
        }
    }

    /// Advances the operations that were waiting for incoming frames.
    pub(crate) fn advance(&mut self) {
        let mut busy_sessions = std::mem::take(&mut self.busy_sessions);
        busy_sessions.retain(|&session| self.advance_session(session));
        self.busy_sessions = busy_sessions;
        self.wake_senders();
        if self.state == ConnectionState::Closing(ClosePhase::Transactions)
            && self.busy_sessions.is_empty()
        {
            self.state = ConnectionState::Closing(ClosePhase::Links);
            for id in self.manager.links.collect_ids() {
                self.manager.abort(id);
            }
        }
        if self.state == ConnectionState::Closing(ClosePhase::Links)
            && self.manager.links.is_empty()
        {
            self.state = ConnectionState::Closing(ClosePhase::Connection);
            self.manager.effects.endpoint.close(None);
        }
    }

    /// Returns whether the session still has pending transactions.
    fn advance_session(&mut self, session: usize) -> bool {
        let coordinator = &mut self.coordinators[session];
        coordinator.advance(&mut self.manager);
        let is_idle = coordinator.is_idle();
        if is_idle && coordinator.closing {
            self.coordinators.remove(session);
        }
        !is_idle
    }

    /// Returns whether another tick is needed. Response timers restart while `is_uploading`.
    ///
    /// # Errors
    ///
    /// If the broker has stopped responding.
    pub(crate) fn handle_tick(&mut self, now: Instant, is_uploading: bool) -> Result<bool, Error> {
        let next_sweep = now + WAKER_SWEEP_INTERVAL;
        if now >= *self.next_waker_sweep.get_or_insert(next_sweep) {
            self.next_waker_sweep = None;
            self.wake_senders();
        }
        let mut needs_tick = false;
        for link in self.manager.links.iter_mut() {
            if is_uploading {
                link.reset_response_timer();
            }
            needs_tick |=
                link.handle_tick(now, &self.manager.context, &mut self.manager.effects)?;
        }
        self.manager.start_fences();
        // Artemis may delay its response to an end frame by two seconds, unless it receives input.
        if self.peer().product == Product::Artemis
            && self.manager.links.iter().any(|link| link.state == LinkState::Ending)
        {
            frame::write_heartbeat(self.manager.effects.endpoint.poll_transmit());
        }
        for session in self.busy_sessions.clone() {
            self.coordinators[session].handle_tick(now, is_uploading, &mut self.manager);
        }
        if !self.busy_sessions.is_empty() {
            self.advance();
        }
        Ok(needs_tick || !self.busy_sessions.is_empty())
    }

    pub(crate) fn on_disconnected(&mut self, cause: &Error) {
        self.manager.context.is_online = false;
        self.manager.on_disconnected(cause);
        self.manager.advance_all();
        self.advance();
        self.manager.effects.endpoint = Endpoint::default();
    }

    /// Starts a graceful close.
    pub(crate) fn begin_close(&mut self) {
        self.terminal_error.get_or_insert(Error::Closed(Handle::Connection));
        if !self.is_online() {
            self.terminate(Error::Closed(Handle::Connection));
        } else if self.state == ConnectionState::Open {
            self.state = ConnectionState::Closing(ClosePhase::Transactions);
            self.advance();
        }
    }

    /// Terminates the connection permanently. All later calls fail with `cause`.
    pub(crate) fn terminate(&mut self, cause: Error) {
        self.terminal_error.get_or_insert(cause.clone());
        self.state = ConnectionState::Closing(ClosePhase::Transactions);
        self.on_disconnected(&cause);

        for (_, coordinator) in &mut self.coordinators {
            coordinator.abort(&cause, &mut self.manager);
        }
        self.advance();
        self.manager.effects.set_result(&self.opened, Err(cause));
        self.manager.effects.set_result(&self.closed, Ok(()));
    }
}

/// Links and temporary destinations.
impl ClientConnection {
    fn wake_senders(&mut self) {
        self.manager.effects.wakers.extend(self.send_wakers.drain(..));
    }

    fn register_send_waker(&mut self, waker: &Waker) {
        if !self.send_wakers.iter().any(|known| known.will_wake(waker)) {
            self.send_wakers.push(waker.clone());
        }
    }

    fn check_open(&self) -> Result<(), Error> {
        self.terminal_error.clone().map_or(Ok(()), Err)
    }

    fn get_usable_link(&mut self, id: LinkKey, handle: Handle) -> Result<&mut ClientLink, Error> {
        self.check_open()?;
        match self.manager.links.get_mut(id) {
            Some(link) if link.detach_mode.is_none() => link.failure.clone().map_or(Ok(link), Err),
            _ => Err(Error::Closed(handle)),
        }
    }

    pub(crate) fn is_online(&self) -> bool {
        self.manager.context.is_online
    }

    pub(crate) fn peer(&self) -> PeerCapabilities {
        self.manager.context.peer
    }

    pub(crate) fn open_link(
        &mut self,
        terminus: Terminus,
        owner: Option<u64>,
    ) -> Result<(LinkKey, LinkResult), Error> {
        self.check_open()?;
        if let Terminus::Source(selection) | Terminus::Browser(selection) = &terminus
            && !self.peer().is_nookmq
            && selection.destination.is_temporary()
        {
            self.find_temporary_link(&selection.destination)?;
        }
        if let Terminus::Source(new) = &terminus
            && let Some(subscription) = &new.subscription
            && !self.peer().is_nookmq
        {
            let name = format!("subscription {}", Escaped(&subscription.name));
            if self.has_source(|old| old.has_same_link_name(new)) {
                return Err(Error::in_use(
                    &name,
                    "the subscription has a consumer or unsettled messages",
                ));
            }
            // Artemis would respond by closing the entire connection.
            if self.has_source(|old| old.has_conflicting_definition(new)) {
                return Err(Error::in_use(
                    &name,
                    "the subscription's consumers use a different topic or selector",
                ));
            }
        }
        Ok(self.manager.open(terminus, owner))
    }

    pub(crate) fn get_queue_name(&mut self, id: LinkKey) -> Option<QueueName> {
        self.manager.links.get(id)?.queue_name.clone()
    }

    /// Returns the first consumer's selection that satisfies `predicate`.
    pub(crate) fn find_source(&self, predicate: impl Fn(&Selection) -> bool) -> Option<&Selection> {
        self.manager.links.iter().find_map(|link| match &link.terminus {
            // A nookmq server closes a consumer before its link detaches.
            _ if link.detach_mode.is_some() && self.peer().is_nookmq => None,
            Terminus::Source(selection) if !link.has_attach_failed() && predicate(selection) => {
                Some(selection)
            }
            _ => None,
        })
    }

    pub(crate) fn has_source(&self, predicate: impl Fn(&Selection) -> bool) -> bool {
        self.find_source(predicate).is_some()
    }

    /// Returns the broker's definition of an attached [`Terminus::Subscription`].
    pub(crate) fn take_remote_source(&mut self, id: LinkKey) -> Option<Box<Source>> {
        self.manager.links.get_mut(id)?.remote_source.take()
    }

    /// Retains an attached [`Terminus::Temporary`] until it is deleted, and returns its name.
    pub(crate) fn retain_temporary(&mut self, id: LinkKey) -> Result<Destination, Error> {
        let create_error = || {
            RemoteError::Refused(
                "the attach response has no temporary destination address".to_owned(),
            )
        };
        let link = self.manager.links.get_mut(id).ok_or_else(create_error)?;
        let name = link.node.clone().ok_or_else(create_error)?;
        link.reference_count += 1;
        self.manager.temporaries.insert(name.clone(), id);
        Ok(name)
    }

    fn find_temporary_link(&self, destination: &Destination) -> Result<LinkKey, Error> {
        let reason = "the temporary destination was deleted or belongs to another connection";
        let link_id = self.manager.temporaries.get(destination).copied();
        link_id.ok_or_else(|| Error::invalid_destination(destination, reason))
    }

    pub(crate) fn delete_temporary_destination(
        &mut self,
        destination: &Destination,
    ) -> Result<Option<LinkResult>, Error> {
        self.check_open()?;
        let id = self.find_temporary_link(destination)?;
        if self.has_source(|selection| selection.destination == *destination) {
            return Err(Error::in_use(destination, "the temporary destination has a consumer"));
        }
        self.manager.temporaries.remove(destination);
        Ok(self.manager.close(id, DetachMode::Close))
    }

    /// Returns `Pending` while `destination` is a temporary destination that is being recreated.
    pub(crate) fn poll_name_resolved(
        &mut self,
        destination: Option<&Destination>,
        waker: &Waker,
    ) -> Poll<()> {
        if destination.is_none_or(|destination| self.manager.resolve_name(destination).is_some()) {
            return Poll::Ready(());
        }
        self.register_send_waker(waker);
        Poll::Pending
    }

    pub(crate) fn resolve_name(&self, destination: &Destination) -> Destination {
        let name = self.manager.resolve_name(destination);
        name.unwrap_or(destination).clone()
    }
}

/// Sending.
impl ClientConnection {
    /// Retries the attach of a link that the broker rejected.
    pub(crate) fn retry_link(&mut self, id: LinkKey) {
        if (self.manager.links.get_mut(id)).is_some_and(|link| link.failure.take().is_some()) {
            self.manager.advance(id);
        }
    }

    pub(crate) fn is_attached(&self, id: LinkKey) -> bool {
        matches!(self.manager.links.get(id), Some(link) if link.state == LinkState::Attached)
    }

    /// Returns `Ready` once the broker has accepted or rejected the link, or while offline.
    pub(crate) fn poll_attached(&mut self, id: LinkKey, waker: &Waker) -> Poll<Result<(), Error>> {
        if self.get_usable_link(id, Handle::Connection)?.state == LinkState::Attached
            || !self.is_online()
        {
            return Poll::Ready(Ok(()));
        }
        self.register_send_waker(waker);
        Poll::Pending
    }

    /// Returns `Ready` when a send would be written to the socket immediately.
    pub(crate) fn poll_send_credit(
        &mut self,
        id: LinkKey,
        waker: &Waker,
    ) -> Poll<Result<(), Error>> {
        self.get_usable_link(id, Handle::Connection)?;
        let LinkManager { links, effects, .. } = &mut self.manager;
        let has_credit =
            links.get_sender_mut(id).is_some_and(|sender| sender.has_credit(&mut effects.endpoint));
        if has_credit && self.manager.effects.endpoint.get_output_len() < MAX_UNWRITTEN_BYTES {
            return Poll::Ready(Ok(()));
        }
        self.is_output_full |= has_credit;
        self.register_send_waker(waker);
        Poll::Pending
    }

    /// Whether the link has a send that the broker has not confirmed.
    pub(crate) fn has_unconfirmed_send(&mut self, id: LinkKey) -> bool {
        self.manager.links.get_sender_mut(id).is_some_and(|sender| sender.is_awaiting_response())
    }

    pub(crate) fn send_payload(
        &mut self,
        id: LinkKey,
        request: SendRequest,
    ) -> Result<SendResult, Error> {
        let error_target = request.error_target;
        let send_result = self.manager.send_payload(id, request)?;
        if error_target == ErrorTarget::ErrorListener {
            let sends = &mut self.unawaited_sends;
            match sends.iter_mut().find(|(link, _)| *link == id) {
                Some((_, latest)) => *latest = send_result.clone(),
                None => {
                    self.remove_confirmed_sends();
                    self.unawaited_sends.push((id, send_result.clone()));
                }
            }
        }
        Ok(send_result)
    }

    fn remove_confirmed_sends(&mut self) {
        (self.unawaited_sends).retain(|(_, send_result)| !send_result.has_result());
    }

    /// Returns the unconfirmed sends that no caller waits for. Reading a queue must wait for them.
    pub(crate) fn get_unawaited_sends(&mut self) -> Vec<SendResult> {
        self.remove_confirmed_sends();
        let sends = self.unawaited_sends.iter();
        sends.map(|(_, send_result)| send_result.clone()).collect()
    }
}

/// Receiving.
impl ClientConnection {
    /// Removes a message from the prefetch buffer.
    pub(crate) fn dequeue_message(
        &mut self,
        id: LinkKey,
    ) -> Result<Option<(Message, DeliveryKey)>, Error> {
        self.get_usable_link(id, Handle::Consumer)?;
        let Some(ClientLink { kind: LinkKind::Receiver(receiver), generation, .. }) =
            self.manager.links.get_mut(id)
        else {
            return Ok(None);
        };
        let dequeued = receiver.dequeue_message(&mut self.manager.effects);
        Ok(dequeued.map(|(delivery_id, message)| {
            let key = DeliveryKey { link: id, generation: *generation, delivery_id };
            (message, key)
        }))
    }

    /// Returns `Ready` when a message is buffered or, in `ReceiveMode::Drain`, when a drain ends.
    /// `key` counts as demand for one message until [`Self::unregister_waiter`].
    pub(crate) fn poll_message(
        &mut self,
        id: LinkKey,
        key: u64,
        waker: &Waker,
        mode: ReceiveMode,
    ) -> Poll<Result<DrainResult, Error>> {
        let link = self.get_usable_link(id, Handle::Consumer)?;
        let is_disconnected = link.state == LinkState::Detached && mode == ReceiveMode::Drain;
        let progress = match &mut link.kind {
            LinkKind::Receiver(receiver) if receiver.has_message() => {
                return Poll::Ready(Ok(DrainResult::Message));
            }
            LinkKind::Receiver(receiver) if !is_disconnected => {
                receiver.register_waiter(key, waker, mode)
            }
            _ => return Poll::Ready(Ok(DrainResult::Empty)),
        };
        self.manager.advance(id);
        progress.map(Ok)
    }

    pub(crate) fn unregister_waiter(&mut self, id: LinkKey, key: Option<u64>) {
        if let Some(receiver) = self.manager.links.get_receiver_mut(id) {
            receiver.waiters.unregister_waiter(key);
        }
        self.manager.advance(id);
    }

    pub(crate) fn set_running(&mut self, id: LinkKey, running: bool) {
        if let Some(ClientLink { kind: LinkKind::Receiver(receiver), detach_mode: None, .. }) =
            self.manager.links.get_mut(id)
        {
            let status = if running { ConsumerStatus::Started } else { ConsumerStatus::Stopped };
            receiver.set_status(status, &mut self.manager.effects);
        }
        self.manager.advance(id);
    }
}

/// Sessions.
impl ClientConnection {
    pub(crate) fn open_session(&mut self) -> Result<usize, Error> {
        self.check_open()?;
        Ok(self.coordinators.insert(Coordinator::default()))
    }

    pub(crate) fn apply_batch(&mut self, session: usize, batch: SessionBatch) -> CommitResult {
        if let Err(cause) = self.check_open() {
            let only_returns =
                !batch.has_sends() && !batch.has_outcome(|outcome| !outcome.is_requeue());
            let failure = CommitError::RolledBack(cause);
            return create_commit_result(if only_returns { Ok(()) } else { Err(failure) });
        }

        let commit_result = self.coordinators[session].push(batch, &mut self.manager);
        self.schedule_session(session);
        commit_result
    }

    /// Returns the number and the id of the transaction that the session's next send joins on a
    /// nookmq server. The removal of `deliveries` offsets that send's size in a full queue.
    pub(crate) fn poll_open_transaction(
        &mut self,
        session: usize,
        deliveries: &[DeliveryKey],
        waker: &Waker,
    ) -> Poll<Result<(u64, TransactionId), Error>> {
        self.check_open()?;
        let poll = self.coordinators[session].poll_open_transaction(&mut self.manager)?;
        let Poll::Ready((number, id)) = poll else {
            self.register_send_waker(waker);
            return Poll::Pending;
        };
        for key in deliveries {
            self.manager.enlist_delivery(*key, &id, &Outcome::Accept, false);
        }
        Poll::Ready(Ok((number, id)))
    }

    pub(crate) fn roll_back_open_transaction(&mut self, session: usize, number: u64) {
        self.coordinators[session].roll_back_open_transaction(number, &mut self.manager);
    }

    /// The session's pending transactions still complete.
    pub(crate) fn close_session(&mut self, session: usize) {
        self.coordinators[session].closing = true;
        self.schedule_session(session);
    }

    fn schedule_session(&mut self, session: usize) {
        if self.advance_session(session) {
            self.busy_sessions.insert(session);
        } else {
            self.busy_sessions.remove(&session);
        }
    }
}
