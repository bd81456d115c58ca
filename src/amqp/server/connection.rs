//! One client's connection, from authentication to close, without I/O.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::BytesMut;
use fe2o3_amqp_types::definitions::{self, ConnectionError, Fields};
use fe2o3_amqp_types::messaging::DeliveryState;
use fe2o3_amqp_types::performatives::Open;
use fe2o3_amqp_types::sasl::SaslCode;

use super::authentication::{AuthenticationResult, PeerCredentials};
use super::client::RemoteClient;
use super::consumer::ReceiverUpdate;
use super::context::ServerContext;
use super::identity::Identity;
use super::links::{DetachCause, LinkTable};
use super::mailbox::PollScheduler;
use super::responder::Responder;
use super::terminus::has_capability;
use crate::amqp::codec::capabilities::{
    DELAYED_DELIVERY, NOOKMQ_PRODUCT, SHARED_SUBSCRIPTIONS, SOLE_CONNECTION,
};
use crate::amqp::codec::errors::create_amqp_error;
use crate::amqp::codec::value::create_symbol_array;
use crate::amqp::protocol::extensions::{
    ACCEPTS_PERSISTENT, ANONYMOUS_RELAY, EXTENSIONS, HAS_STORE,
};
use crate::amqp::protocol::{CloseReason, Endpoint, Event, LinkId, create_open};
use crate::runtime::Oneshot;

/// Beyond this much unread output, the client's requests are not read either. It far exceeds the
/// limit for deliveries, so that a client that writes before it reads cannot deadlock on those.
const MAX_OUTPUT_BYTES_FOR_INPUT: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ClosePhase {
    Open,
    /// No further frame is decoded. The links end once the pending operation and responses have.
    Draining(DetachCause),
    /// The control executor is closing the consumers and the engine's connection.
    Releasing,
    /// The last frame has been written to the output.
    Closed,
}

pub(super) struct ServerConnection {
    pub close_phase: ClosePhase,
    context: Arc<ServerContext>,
    scheduler: PollScheduler,
    responder: Responder,
    peer: PeerCredentials,
    authentication: Option<Oneshot<AuthenticationResult>>,
    identity: Option<Arc<Identity>>,
    /// Set from the open frame until the connection closes.
    links: Option<Box<LinkTable>>,
    scheduled_links: Vec<LinkId>,
    /// A detach or an end, which waits for the responses to the client's earlier frames.
    deferred_event: Option<Box<Event>>,
    close_error: Option<definitions::Error>,
    release: Option<Oneshot<()>>,
}

impl ServerConnection {
    pub(super) fn new(context: Arc<ServerContext>, scheduler: PollScheduler, now: Instant) -> Self {
        Self {
            close_phase: ClosePhase::Open,
            responder: Responder::new(Endpoint::new_server(context.get_endpoint_limits(), now)),
            context,
            scheduler,
            peer: PeerCredentials::None,
            authentication: None,
            identity: None,
            links: None,
            scheduled_links: Vec::new(),
            deferred_event: None,
            close_error: None,
            release: None,
        }
    }

    /// Call this before the first input.
    pub(super) fn set_peer_credentials(&mut self, peer: PeerCredentials) {
        self.responder.endpoint.offer_mechanisms(self.context.authenticator.list_mechanisms(&peer));
        self.peer = peer;
    }

    pub(super) fn schedule_link(&mut self, link: LinkId) {
        self.scheduled_links.push(link);
    }

    pub(super) fn schedule_poll(&self) {
        self.scheduler.waker().wake_by_ref();
    }

    /// A closed connection accepts input in order to discard it.
    pub(super) fn accepts_input(&self) -> bool {
        self.close_phase == ClosePhase::Closed || self.can_decode_frames()
    }

    fn can_decode_frames(&self) -> bool {
        self.close_phase == ClosePhase::Open
            && self.authentication.is_none()
            && self.deferred_event.is_none()
            && !self.has_pending_operation()
            && self.responder.endpoint.get_output_len() <= MAX_OUTPUT_BYTES_FOR_INPUT
    }

    fn has_pending_operation(&self) -> bool {
        self.links.as_ref().is_some_and(|links| links.operation.is_some())
    }

    pub(super) fn handle_input(&mut self, bytes: &[u8], now: Instant) {
        if self.close_phase == ClosePhase::Open {
            self.responder.endpoint.handle_input(bytes, now);
            self.poll_work();
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        if self.close_phase == ClosePhase::Open {
            self.responder.endpoint.poll_timeout()
        } else {
            None
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.close_phase != ClosePhase::Open {
            return;
        }
        // A client is not idle while the server does not read its input.
        if !self.can_decode_frames() {
            self.responder.endpoint.handle_input(&[], now);
        }
        self.responder.endpoint.handle_timeout(now);
        // The result of a verification is no longer needed after the handshake timeout.
        if self.responder.endpoint.poll_timeout().is_none() {
            self.authentication = None;
        }
        self.poll_work();
    }

    /// Calls `write` with the output, and resumes what the amount of output had paused.
    pub(super) fn write_output(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> io::Result<()> {
        let could_decode = self.can_decode_frames();
        write(self.responder.endpoint.poll_transmit())?;
        self.scheduled_links.extend(self.responder.take_uncongested_links());
        if !self.scheduled_links.is_empty() || (!could_decode && self.can_decode_frames()) {
            self.schedule_poll();
        }
        Ok(())
    }

    pub(super) fn request_shutdown(&mut self) {
        let error =
            create_amqp_error(ConnectionError::ConnectionForced, "the server is shutting down");
        self.begin_close(DetachCause::Shutdown, Some(error));
    }

    pub(super) fn handle_transport_loss(&mut self) {
        self.begin_close(DetachCause::Failed, None);
        self.poll_work();
    }

    fn begin_close(&mut self, cause: DetachCause, error: Option<definitions::Error>) {
        if self.close_phase == ClosePhase::Open {
            self.close_phase = ClosePhase::Draining(cause);
            self.close_error = error;
            self.authentication = None;
        }
    }

    /// Continues everything that waited for an executor, a queue or input.
    pub(super) fn poll_work(&mut self) {
        self.scheduler.begin_poll();
        for link in self.scheduled_links.drain(..) {
            if let (Some(links), ClosePhase::Open) = (&mut self.links, self.close_phase) {
                links.poll_link(link, &mut self.responder);
            }
        }
        loop {
            self.poll_authentication();
            self.poll_operation();
            let event =
                if self.can_decode_frames() { self.responder.endpoint.poll_event() } else { None };
            if let Some(event) = event {
                self.handle_event(event);
                continue;
            }
            self.responder.poll_confirmations(&self.context.sync_executor, self.scheduler.waker());
            if self.responder.has_pending_responses() || self.has_pending_operation() {
                return;
            }
            match self.deferred_event.take() {
                Some(event) => self.handle_event(*event),
                None => return self.poll_close(),
            }
        }
    }

    fn poll_authentication(&mut self) {
        if let Some(authentication) = &self.authentication
            && let Poll::Ready(result) = authentication.poll_take(self.scheduler.waker())
        {
            self.authentication = None;
            self.identity = result.clone().ok();
            self.responder.endpoint.complete_authentication(result.err().unwrap_or(SaslCode::Ok));
        }
    }

    fn poll_operation(&mut self) {
        if let Some(links) = &mut self.links
            && let Some(operation) = &mut links.operation
            && let Poll::Ready(finish) =
                operation.as_mut().poll(&mut Context::from_waker(self.scheduler.waker()))
        {
            links.operation = None;
            finish(links, &mut self.responder);
        }
    }

    /// The close frame follows the release, so a client can reuse its client id immediately.
    fn poll_close(&mut self) {
        if let ClosePhase::Draining(cause) = self.close_phase {
            self.close_phase = ClosePhase::Releasing;
            if let Some(links) = self.links.take() {
                links.close(cause, &mut self.responder);
                let release = self.release.insert(Oneshot::new()).clone();
                self.context.control_executor.spawn_job(move || release.send(()));
            }
        }
        let is_released =
            |release: &Oneshot<()>| release.poll_take(self.scheduler.waker()).is_ready();
        if self.close_phase == ClosePhase::Releasing
            && self.release.as_ref().is_none_or(is_released)
        {
            self.close_phase = ClosePhase::Closed;
            self.responder.endpoint.close(self.close_error.take());
        }
    }

    fn handle_event(&mut self, event: Event) {
        let get_cause = |error: &Option<definitions::Error>| match error {
            Some(_) => DetachCause::Failed,
            None => DetachCause::Detached,
        };
        let responder = &mut self.responder;
        match (event, &mut self.links) {
            (Event::AuthenticationRequested(init), _) => {
                self.authentication =
                    Some(self.context.authenticator.authenticate_client(init, &self.peer));
            }
            (Event::Opened(open), _) => self.handle_open(&open),
            (Event::Closed(CloseReason::Remote(error)), _) => {
                self.begin_close(get_cause(&error), None)
            }
            (Event::Closed(_), _) => self.begin_close(DetachCause::Failed, None),
            (_, None) | (Event::SessionBegun(_) | Event::LinkAttached { .. }, _) => {}
            (event @ (Event::LinkDetached { .. } | Event::SessionEnded { .. }), _)
                if responder.has_pending_responses() =>
            {
                self.deferred_event = Some(Box::new(event));
            }
            (Event::LinkDetached { link, is_closed, error }, Some(links)) => {
                let cause = if is_closed && error.is_none() {
                    DetachCause::Closed
                } else {
                    get_cause(&error)
                };
                links.handle_detach(link, cause, is_closed, responder);
            }
            (Event::SessionEnded { session, links: ids, error }, Some(links)) => {
                links.handle_session_end(session, ids, get_cause(&error), responder);
            }
            (Event::LinkRequested { session, link, attach }, Some(links)) => {
                links.handle_attach(session, link, *attach, responder);
            }
            (Event::Flow { link, properties, .. }, Some(links)) => {
                links.handle_flow(link, properties.as_ref(), responder)
            }
            (Event::Delivery { link, delivery }, Some(links)) => {
                links.handle_delivery(link, delivery, responder)
            }
            (
                Event::ReceiverDisposition { link, deliveries, state, is_settled, is_batchable },
                Some(links),
            ) => {
                let update = ReceiverUpdate { deliveries, state, is_settled, is_batchable };
                links.handle_disposition(link, update, responder);
            }
            (Event::SenderDisposition { session, deliveries, state, .. }, Some(links)) => {
                if let Some(DeliveryState::Released(_)) = state {
                    links.cancel_sends(session, deliveries, responder);
                }
            }
        }
    }

    fn handle_open(&mut self, open: &Open) {
        self.responder.has_extensions = has_capability(&open.desired_capabilities, EXTENSIONS);
        let identity =
            self.identity.take().expect("an open frame follows a successful authentication");
        match RemoteClient::open(&self.context, identity, open) {
            Ok(client) => {
                self.links = Some(Box::new(LinkTable::new(client, self.scheduler.clone())));
                self.responder.endpoint.send_open(self.create_open_response());
            }
            Err(error) => {
                self.begin_close(DetachCause::Failed, Some(self.responder.encode_error(&error)))
            }
        }
    }

    fn create_open_response(&self) -> Open {
        let engine = &self.context.engine;
        let capabilities =
            [SOLE_CONNECTION, DELAYED_DELIVERY, ANONYMOUS_RELAY, SHARED_SUBSCRIPTIONS, EXTENSIONS];
        let properties = Fields::from_iter([
            ("product".into(), NOOKMQ_PRODUCT.into()),
            ("version".into(), env!("CARGO_PKG_VERSION").into()),
            (HAS_STORE.into(), engine.has_store.into()),
            (
                ACCEPTS_PERSISTENT.into(),
                (engine.has_store || engine.settings.accept_persistent).into(),
            ),
        ]);
        Open {
            offered_capabilities: Some(create_symbol_array(capabilities)),
            properties: Some(properties),
            ..create_open(NOOKMQ_PRODUCT)
        }
    }
}
