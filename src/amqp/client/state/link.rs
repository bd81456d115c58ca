//! The lifecycle of one link: attach, reattach after a loss, and close.
//!
//! Each link has its own AMQP session. One link's session window therefore cannot block another
//! link, and a non-transactional acknowledgement cannot join a transaction: Artemis adds it to any
//! that is open in the session.

use std::time::Instant;

use fe2o3_amqp_types::definitions::{self, AmqpError};
use fe2o3_amqp_types::messaging::{Source, TargetArchetype};
use fe2o3_amqp_types::performatives::Attach;

use super::attach_response::validate_attach_response;
use super::context::{ConnectionContext, Effects};
use super::errors::convert_remote_error;
use super::receiver::Receiver;
use super::sender::Sender;
use super::terminus::Terminus;
use super::unconfirmed::LinkResult;
use crate::amqp::codec::capabilities::Product;
use crate::amqp::codec::errors::{create_malformed_error, describe_error, has_condition};
use crate::amqp::protocol::conditions::{decode_error, decode_queue_name};
use crate::amqp::protocol::extensions::{QUEUE_NAME, get_field};
use crate::amqp::protocol::{Event, LinkId, SessionId};
use crate::error::{Error, RemoteError};
use crate::names::{Destination, QueueName};
use crate::runtime::Oneshot;

/// A link fails after this many remote detaches without a message, to avoid an endless loop.
const MAX_REMOTE_DETACHES: u8 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LinkState {
    /// The link has no session. It attaches as soon as possible, unless it has failed or is
    /// closing.
    Detached,
    Attaching,
    Attached,
    Detaching,
    Ending,
}

pub(super) enum LinkKind {
    Sender(Sender),
    Receiver(Box<Receiver>),
    /// The link carries no messages.
    Control,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DetachMode {
    /// Preserves a durable subscription.
    Detach,
    /// Also deletes a durable subscription.
    Close,
}

pub(super) struct ClientLink {
    pub serial: u64,
    pub terminus: Terminus,
    pub kind: LinkKind,
    /// The ids in the current endpoint, unless the state is `Detached`.
    pub session_id: Option<SessionId>,
    pub link_id: Option<LinkId>,
    /// The session that owns a sender link exclusively.
    pub owner: Option<u64>,
    /// The queue that a nookmq server reported for a consumer.
    pub queue_name: Option<QueueName>,
    pub state: LinkState,
    /// Incremented when an attachment is lost, which invalidates its deliveries and transactions.
    pub generation: u32,
    /// The number of handles and transactions that use the link.
    pub reference_count: usize,
    /// The broker's name for a temporary destination. It changes on reconnection.
    pub node: Option<Destination>,
    /// The definition that the broker reported for a [`Terminus::Subscription`].
    pub remote_source: Option<Box<Source>>,
    /// The error that prevents the link from attaching.
    pub failure: Option<Error>,
    pub detach_mode: Option<DetachMode>,
    pub opened: LinkResult,
    pub closed: LinkResult,
    pub remote_detach_count: u8,
    awaiting_response_since: Option<Instant>,
}

impl ClientLink {
    pub(super) fn new(serial: u64, terminus: Terminus) -> Self {
        let kind = match &terminus {
            Terminus::Target(_) | Terminus::Coordinator => LinkKind::Sender(Sender::default()),
            Terminus::Source(selection) | Terminus::Browser(selection) => {
                let is_browser = matches!(terminus, Terminus::Browser(_));
                LinkKind::Receiver(Box::new(Receiver::new(
                    selection.destination.clone(),
                    is_browser,
                )))
            }
            Terminus::Temporary(_) | Terminus::Subscription(_) => LinkKind::Control,
        };
        Self {
            serial,
            terminus,
            kind,
            session_id: None,
            link_id: None,
            owner: None,
            queue_name: None,
            state: LinkState::Detached,
            generation: 0,
            reference_count: 1,
            node: None,
            remote_source: None,
            failure: None,
            detach_mode: None,
            opened: Oneshot::new(),
            closed: Oneshot::new(),
            remote_detach_count: 0,
            awaiting_response_since: None,
        }
    }

    pub(super) fn needs_attach(&self) -> bool {
        let has_sends = matches!(&self.kind, LinkKind::Sender(sender) if !sender.is_idle());
        self.state == LinkState::Detached
            && self.failure.is_none()
            && (self.detach_mode.is_none() || has_sends)
    }

    pub(super) fn has_attach_failed(&self) -> bool {
        self.failure.is_some() || matches!(self.opened.get_result(), Some(Err(_)))
    }

    pub(super) fn needs_fence(&self) -> bool {
        matches!(&self.kind, LinkKind::Receiver(receiver) if receiver.needs_fence())
    }

    pub(super) fn has_unsettled_deliveries(&self) -> bool {
        matches!(&self.kind, LinkKind::Receiver(receiver) if receiver.has_unsettled_deliveries())
    }

    pub(super) fn is_finished(&self) -> bool {
        self.state == LinkState::Detached && self.detach_mode.is_some() && !self.needs_attach()
    }

    pub(super) fn attach(
        &mut self,
        name: Option<&Destination>,
        context: &ConnectionContext,
        effects: &mut Effects,
    ) {
        let result =
            self.terminus.create_attach(self.serial, name, context.peer).and_then(|attach| {
                // After a failover, the new broker may have a lower channel limit.
                let what = "the number of producers and consumers on the connection";
                let session =
                    effects.endpoint.begin_session().map_err(|error| rename_limit(error, what))?;
                self.session_id = Some(session);
                let link = effects.endpoint.attach_link(session, attach);
                link.map_err(|error| rename_limit(error, "the frame for this name and selector"))
            });
        match result {
            Ok(link) => {
                self.link_id = Some(link);
                self.state = LinkState::Attaching;
            }
            Err(error) => {
                self.fail(error, effects);
                self.end_session(effects);
            }
        }
    }

    pub(super) fn fail(&mut self, error: Error, effects: &mut Effects) {
        if self.opened.has_result() && !matches!(self.kind, LinkKind::Sender(_)) {
            effects.errors.push(error.clone());
        }
        effects.set_result(&self.opened, Err(error.clone()));
        self.on_attachment_lost(&error, effects);
        self.failure = Some(error);
    }

    /// Discards the state of the current attachment. The session remains open.
    pub(super) fn on_attachment_lost(&mut self, cause: &Error, effects: &mut Effects) {
        self.generation += 1;
        self.node = None;
        match &mut self.kind {
            LinkKind::Sender(sender) => sender.on_attachment_lost(cause, effects),
            LinkKind::Receiver(receiver) => receiver.on_attachment_lost(cause, effects),
            LinkKind::Control => {}
        }
        // A reattached browser would restart from the first message.
        if matches!(self.terminus, Terminus::Browser(_)) {
            self.failure = Some(cause.clone());
        }
    }

    /// Writes the pending frames of an attached link.
    pub(super) fn advance(&mut self, context: &ConnectionContext, effects: &mut Effects) {
        if self.state != LinkState::Attached {
            return;
        }
        let is_idle = match &mut self.kind {
            LinkKind::Sender(sender) => {
                sender.advance(effects);
                sender.is_idle()
            }
            LinkKind::Receiver(receiver) => {
                receiver.advance(effects);
                receiver.is_idle()
            }
            LinkKind::Control => true,
        };
        if !is_idle {
            return;
        }
        match (self.detach_mode, &self.kind) {
            (None, _) => {}
            // Classic records a failed delivery on the link, and a detach discards that record.
            (Some(_), LinkKind::Receiver(receiver))
                if context.peer.product == Product::Classic && receiver.has_failed_deliveries() =>
            {
                self.end_session(effects);
            }
            (Some(detach_mode), _) => self.detach(detach_mode, effects),
        }
    }

    fn detach(&mut self, detach_mode: DetachMode, effects: &mut Effects) {
        if let Some(link) = self.link_id {
            let is_closed = detach_mode == DetachMode::Close || !self.terminus.is_durable();
            effects.endpoint.detach_link(link, is_closed, None);
            self.state = LinkState::Detaching;
        }
    }

    fn end_session(&mut self, effects: &mut Effects) {
        if let Some(session) = self.session_id {
            effects.endpoint.end_session(session, None);
            self.state = LinkState::Ending;
        }
    }

    pub(super) fn on_event(
        &mut self,
        event: Event,
        context: &ConnectionContext,
        effects: &mut Effects,
    ) -> Result<(), Error> {
        self.awaiting_response_since = None;
        if let Event::Delivery { .. } | Event::ReceiverDisposition { .. } = event {
            self.remote_detach_count = 0;
        }
        match (event, &mut self.kind) {
            (Event::SessionEnded { error, .. }, _) => {
                if self.state != LinkState::Ending {
                    self.on_remote_detach(error.as_ref(), effects);
                    self.end_session(effects);
                }
                self.state = LinkState::Detached;
            }
            (Event::LinkAttached { link, attach }, _) => {
                self.on_attach(link, &attach, context, effects);
            }
            (Event::LinkDetached { link, is_closed, error }, _) => {
                self.on_remote_detach(error.as_ref(), effects);
                effects.endpoint.detach_link(link, is_closed, None);
                self.end_session(effects);
            }
            (Event::LinkRequested { .. }, _) => {
                return Err(create_malformed_error("an attach frame responds to no request"));
            }
            _ if self.state != LinkState::Attached => {}
            (Event::Flow { drained_credit, .. }, LinkKind::Receiver(receiver)) => {
                receiver.on_flow(drained_credit, effects);
            }
            (Event::Flow { link, .. }, LinkKind::Control) => effects.endpoint.complete_drain(link),
            (Event::Delivery { delivery, .. }, LinkKind::Receiver(receiver)) => {
                receiver.on_delivery(&delivery, context, effects);
            }
            (
                Event::ReceiverDisposition { deliveries, state, is_settled, .. },
                LinkKind::Sender(sender),
            ) => {
                sender.on_disposition(deliveries, state, is_settled, effects);
            }
            (
                Event::SenderDisposition { deliveries, state, is_settled, .. },
                LinkKind::Receiver(receiver),
            ) => {
                receiver.on_disposition(deliveries, state.as_ref(), is_settled, effects);
            }
            _ => {}
        }
        Ok(())
    }

    fn on_attach(
        &mut self,
        link: LinkId,
        response: &Attach,
        context: &ConnectionContext,
        effects: &mut Effects,
    ) {
        // The broker rejects a link with an attach that has no terminus, then a detach with the
        // error.
        let is_rejected = match response.role {
            definitions::Role::Sender => response.source.is_none(),
            definitions::Role::Receiver => response.target.is_none(),
        };
        if is_rejected {
            return;
        }
        if let Err(error) = validate_attach_response(&self.terminus, response) {
            self.fail(error, effects);
            return self.detach(DetachMode::Detach, effects);
        }
        if let (Terminus::Temporary(kind), Some(TargetArchetype::Target(target))) =
            (&self.terminus, response.target.as_deref())
        {
            let address = target.address.as_deref();
            self.node = address.map(|address| Destination::new_unchecked(*kind, address));
        }
        match &mut self.kind {
            LinkKind::Sender(sender) => {
                let is_producer = matches!(self.terminus, Terminus::Target(_));
                sender.on_attach(
                    link,
                    response.max_message_size,
                    context.peer.is_nookmq && is_producer,
                );
            }
            LinkKind::Receiver(receiver) => {
                let queue_name = get_field(response.properties.as_ref(), QUEUE_NAME);
                self.queue_name = queue_name.and_then(decode_queue_name);
                receiver.on_attach(link, context.peer, effects);
            }
            LinkKind::Control => self.remote_source = response.source.clone(),
        }
        self.state = LinkState::Attached;
        effects.set_result(&self.opened, Ok(()));
    }

    /// Handles a detach or end frame, whichever side initiated it.
    fn on_remote_detach(&mut self, error: Option<&definitions::Error>, effects: &mut Effects) {
        match self.state {
            LinkState::Attaching => self.fail(self.map_detach_error(error), effects),
            LinkState::Attached if self.remote_detach_count + 1 == MAX_REMOTE_DETACHES => {
                self.fail(self.map_detach_error(error), effects);
            }
            LinkState::Attached => {
                self.remote_detach_count += 1;
                let cause = Error::from(RemoteError::Disconnected(describe_error(error)));
                // Senders get the error from their sends. A subscriber could miss messages
                // silently.
                if !matches!(self.kind, LinkKind::Sender(_)) {
                    effects.errors.push(cause.clone());
                }
                self.on_attachment_lost(&cause, effects);
            }
            _ if error.is_some() => {
                effects.set_result(&self.closed, Err(convert_remote_error(error)))
            }
            _ => {}
        }
    }

    fn map_detach_error(&self, error: Option<&definitions::Error>) -> Error {
        match (&self.terminus, self.terminus.destination()) {
            _ if let Some(exact_error) = error.and_then(decode_error) => exact_error,
            _ if !has_condition(error, AmqpError::NotFound) => convert_remote_error(error),
            (Terminus::Subscription(subscription), _) => {
                Error::NotFound(Box::new(QueueName::durable(None, &subscription.name)))
            }
            (_, Some(missing)) => {
                Error::invalid_destination(missing, "the destination does not exist on the broker")
            }
            _ => convert_remote_error(error),
        }
    }

    /// Returns whether another tick is needed.
    ///
    /// # Errors
    ///
    /// `Error::TimedOut` if a response from the broker is outstanding for `request_timeout`.
    pub(super) fn handle_tick(
        &mut self,
        now: Instant,
        context: &ConnectionContext,
        effects: &mut Effects,
    ) -> Result<bool, Error> {
        let (is_awaiting_response, needs_tick) = match (self.state, &mut self.kind) {
            (LinkState::Attached, LinkKind::Sender(sender)) => {
                let has_sends = sender.handle_tick(now, effects);
                (sender.is_awaiting_response(), has_sends)
            }
            (LinkState::Attached, LinkKind::Receiver(receiver)) => {
                let is_sampling = receiver.handle_tick(now, context, effects);
                self.advance(context, effects);
                let is_draining = matches!(&self.kind, LinkKind::Receiver(receiver) if receiver.is_awaiting_response());
                (is_draining, is_sampling)
            }
            (LinkState::Attached | LinkState::Detached, _) => (false, false),
            (LinkState::Attaching | LinkState::Detaching | LinkState::Ending, _) => (true, false),
        };
        if !is_awaiting_response {
            self.reset_response_timer();
        } else if now - *self.awaiting_response_since.get_or_insert(now) >= context.request_timeout
        {
            return Err(Error::TimedOut("the broker to respond"));
        }
        Ok(is_awaiting_response || needs_tick)
    }

    pub(super) fn reset_response_timer(&mut self) {
        self.awaiting_response_since = None;
    }
}

/// Describes an exceeded protocol limit in terms of the client's API.
fn rename_limit(error: Error, what: &'static str) -> Error {
    match error {
        Error::LimitExceeded { size, limit, .. } => Error::LimitExceeded { what, size, limit },
        error => error,
    }
}
