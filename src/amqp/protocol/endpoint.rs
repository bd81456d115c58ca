//! One end of a connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use fe2o3_amqp_types::definitions::{self, AmqpError, Fields, Handle, Role, SessionError};
use fe2o3_amqp_types::messaging::DeliveryState;
use fe2o3_amqp_types::performatives::{
    Attach, Begin, ChannelMax, Close, Detach, Disposition, End, Flow, MaxFrameSize, Open,
    Performative, Transfer,
};
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit};
use fe2o3_amqp_types::transaction::TransactionId;
use foldhash::HashMap;
use serde_amqp::primitives::{Array, Symbol};
use slab::Slab;

use super::event::{CloseReason, Event, IncomingRange, LinkId, OutgoingId, SessionId};
use super::frames::{
    ESTABLISHMENT_FAILED, Violation, create_attach, create_open, create_violation,
};
use super::handshake::{Handshake, HandshakeProgress, convert_error, split_frame};
use super::link::{AttachState, FlowRequest, LinkEndpoint, ReassemblyBudget};
use super::session::SessionEndpoint;
use super::writer::FrameWriter;
use crate::amqp::codec::errors::create_amqp_error;
use crate::amqp::codec::frame::{self, FrameType, MAX_FRAME_BYTES, MIN_MAX_FRAME_BYTES};
use crate::error::{Error, Handle as HandleKind};

const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(10);

/// The limits that an endpoint imposes on its peer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EndpointLimits {
    /// From `MIN_MAX_FRAME_BYTES` to `MAX_FRAME_BYTES`.
    pub max_frame_bytes: u32,
    /// From 1 to 65,536.
    pub max_sessions: usize,
    /// The maximum for all sessions together, including links that are being rejected.
    pub max_links: usize,
    pub max_message_bytes: usize,
    /// The maximum total size of the deliveries whose last frame has not arrived.
    pub max_reassembly_bytes: usize,
    /// The time from the creation of the endpoint until the peer's open frame.
    pub handshake_timeout: Duration,
    /// The time without input. Half of it is advertised, as the specification recommends.
    pub idle_timeout: Duration,
}

pub(crate) struct Endpoint {
    limits: EndpointLimits,
    input: BytesMut,
    writer: FrameWriter,
    events: VecDeque<Event>,
    handshake: Handshake,
    /// A client's open frame, until the SASL exchange has succeeded.
    pending_open: Option<Box<Open>>,
    has_sent_open: bool,
    has_received_open: bool,
    has_sent_close: bool,
    /// Whether `Event::Closed` has been queued, after which all input is ignored.
    is_closed: bool,
    remote_channel_max: u16,
    /// The sessions by local channel.
    channels: Slab<SessionId>,
    sessions_by_remote_channel: HashMap<u16, SessionId>,
    sessions: HashMap<SessionId, SessionEndpoint>,
    links: HashMap<LinkId, LinkEndpoint>,
    next_id: u64,
    /// The link whose flow state the peer requested in the last frame.
    pending_echo: Option<LinkId>,
    reassembly_budget: ReassemblyBudget,
    created_at: Instant,
    last_input_at: Instant,
    /// The heartbeat interval that the peer requires, and the time of the next heartbeat.
    heartbeat: Option<(Duration, Instant)>,
}

/// A closed endpoint, on which every operation does nothing or fails.
impl Default for Endpoint {
    fn default() -> Self {
        let endpoint = Self::new(EndpointLimits::default(), Handshake::Done, Instant::now());
        Self { has_sent_close: true, is_closed: true, ..endpoint }
    }
}

/// Creation, input and output.
impl Endpoint {
    /// Creates a client, which authenticates with `credentials` and then sends `open`.
    pub(crate) fn new_client(
        limits: EndpointLimits,
        credentials: SaslInit,
        open: Open,
        now: Instant,
    ) -> Self {
        let mut endpoint = Self::new(limits, Handshake::Done, now);
        endpoint.handshake = Handshake::start_client(credentials, &mut endpoint.writer);
        endpoint.pending_open = Some(Box::new(open));
        endpoint
    }

    /// Creates a server. Call [`offer_mechanisms`](Self::offer_mechanisms) before the first input.
    pub(crate) fn new_server(limits: EndpointLimits, now: Instant) -> Self {
        Self::new(limits, Handshake::ClientHeader(Array(Vec::new())), now)
    }

    /// Sets a server's SASL mechanisms, which can depend on the result of a TLS handshake.
    pub(crate) fn offer_mechanisms(&mut self, mechanisms: Array<Symbol>) {
        if let Handshake::ClientHeader(offered) = &mut self.handshake {
            *offered = mechanisms;
        }
    }

    fn new(limits: EndpointLimits, handshake: Handshake, now: Instant) -> Self {
        Self {
            limits,
            input: BytesMut::new(),
            writer: FrameWriter::new(),
            events: VecDeque::new(),
            handshake,
            pending_open: None,
            has_sent_open: false,
            has_received_open: false,
            has_sent_close: false,
            is_closed: false,
            remote_channel_max: 0,
            channels: Slab::new(),
            sessions_by_remote_channel: HashMap::default(),
            sessions: HashMap::default(),
            links: HashMap::default(),
            next_id: 0,
            pending_echo: None,
            reassembly_budget: ReassemblyBudget {
                max_message_bytes: limits.max_message_bytes,
                available_bytes: limits.max_reassembly_bytes,
            },
            created_at: now,
            last_input_at: now,
            heartbeat: None,
        }
    }

    /// Buffers `bytes` for [`poll_event`](Self::poll_event), and restarts the idle timeout even if
    /// `bytes` is empty.
    pub(crate) fn handle_input(&mut self, bytes: &[u8], now: Instant) {
        self.last_input_at = now;
        if !self.is_closed {
            self.input.extend_from_slice(bytes);
        }
    }

    /// Decodes buffered input until it yields an event.
    pub(crate) fn poll_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            if self.is_closed {
                return None;
            }
            if let Some(link) = self.pending_echo.take() {
                self.write_link_flow(link, false, None);
            }
            match self.decode_input() {
                Ok(true) => {}
                Ok(false) => return None,
                Err(reason) => self.fail_connection(reason),
            }
        }
    }

    /// Returns the unsent bytes. The caller removes those that it writes.
    pub(crate) fn poll_transmit(&mut self) -> &mut BytesMut {
        self.writer.flush_buffer()
    }

    /// Returns the number of unsent bytes, without those of the last disposition.
    pub(crate) fn get_output_len(&self) -> usize {
        self.writer.len()
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.writer.is_empty()
    }

    /// Returns when to call [`handle_timeout`](Self::handle_timeout). An early call is harmless.
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let heartbeat_at = self.heartbeat.map(|(_, heartbeat_at)| heartbeat_at);
        let deadlines = [self.get_input_deadline(), heartbeat_at];
        deadlines.into_iter().flatten().filter(|_| !self.is_closed).min()
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        if self.get_input_deadline().is_some_and(|deadline| now >= deadline) {
            return self.fail_connection(match self.has_received_open {
                true => CloseReason::IdleTimeout,
                false => CloseReason::HandshakeTimeout,
            });
        }
        let is_open = self.is_writable();
        let output = self.writer.flush_buffer();
        // An idle connection retains no buffers.
        for buffer in [&mut self.input, output] {
            if buffer.is_empty() {
                *buffer = BytesMut::new();
            }
        }
        if let Some((interval, heartbeat_at)) = &mut self.heartbeat
            && now >= *heartbeat_at
        {
            *heartbeat_at = now + *interval;
            if is_open && output.is_empty() {
                frame::write_heartbeat(output);
            }
        }
    }

    fn get_input_deadline(&self) -> Option<Instant> {
        match self.has_received_open {
            true => self.last_input_at.checked_add(self.limits.idle_timeout),
            false => self.created_at.checked_add(self.limits.handshake_timeout),
        }
    }

    fn is_writable(&self) -> bool {
        self.has_sent_open && !self.has_sent_close
    }

    fn allocate_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    /// Returns a link and its session, with the writer, if frames may be sent on that session.
    fn find_link(
        &mut self,
        id: LinkId,
    ) -> Option<(&mut LinkEndpoint, &mut SessionEndpoint, &mut FrameWriter)> {
        let link = self.links.get_mut(&id)?;
        let session = self.sessions.get_mut(&link.session)?;
        (!session.has_sent_end && !self.has_sent_close).then_some((link, session, &mut self.writer))
    }
}

/// Operations on the connection, its sessions and its links.
impl Endpoint {
    /// Responds to [`Event::AuthenticationRequested`]. Any code but `Ok` closes the connection.
    pub(crate) fn complete_authentication(&mut self, code: SaslCode) {
        if !self.is_closed
            && let Err(reason) = self.handshake.complete_verification(code, &mut self.writer)
        {
            self.fail_connection(reason);
        }
    }

    /// Sends a server's response to [`Event::Opened`].
    pub(crate) fn send_open(&mut self, mut open: Open) {
        if self.has_sent_open || self.has_sent_close {
            return;
        }
        let idle_millis = (self.limits.idle_timeout / 2).as_millis().max(1);
        open.max_frame_size = MaxFrameSize(self.limits.max_frame_bytes);
        open.channel_max = ChannelMax((self.limits.max_sessions - 1) as u16);
        open.idle_time_out = i32::try_from(idle_millis).ok().map(i32::cast_unsigned);
        self.writer.write_frame(0, &open, &[]);
        self.has_sent_open = true;
    }

    /// Sends the last frame. [`Event::Closed`] reports the response, unless the peer closed first.
    pub(crate) fn close(&mut self, error: Option<definitions::Error>) {
        if self.handshake.has_written_amqp_header() && !self.has_sent_close {
            let properties = Fields::from_iter([(ESTABLISHMENT_FAILED.into(), true.into())]);
            self.send_open(Open { properties: Some(properties), ..create_open("nookmq") });
            let error = self.writer.fit_error(error);
            self.writer.write_frame(0, &Close { error }, &[]);
        }
        self.has_sent_close = true;
    }

    fn fail_connection(&mut self, reason: CloseReason) {
        if self.is_closed {
            return;
        }
        let create_timeout_error = |name: &str, timeout: Duration| {
            let description = format!("{name} of {timeout:?} elapsed");
            Some(create_amqp_error(AmqpError::ResourceLimitExceeded, &description))
        };
        self.close(match &reason {
            CloseReason::Violation(error) => Some(error.clone()),
            CloseReason::IdleTimeout => {
                create_timeout_error("idle_timeout", self.limits.idle_timeout)
            }
            CloseReason::HandshakeTimeout => {
                create_timeout_error("handshake_timeout", self.limits.handshake_timeout)
            }
            _ => None,
        });
        self.report_close(reason);
    }

    fn report_close(&mut self, reason: CloseReason) {
        self.is_closed = true;
        self.input = BytesMut::new();
        self.events.push_back(Event::Closed(reason));
    }

    /// Begins a session, on which links may be attached immediately. Requires [`Event::Opened`].
    pub(crate) fn begin_session(&mut self) -> Result<SessionId, Error> {
        self.create_session(None)
    }

    fn create_session(&mut self, remote_channel: Option<u16>) -> Result<SessionId, Error> {
        if !self.is_writable() {
            return Err(Error::Closed(HandleKind::Connection));
        }
        let channel = self.channels.vacant_key();
        let limit = self.limits.max_sessions.min(usize::from(self.remote_channel_max) + 1);
        check_count("the connection's number of sessions", channel + 1, limit)?;
        let id = SessionId(self.allocate_id());
        self.channels.insert(id);
        let handle_max = u32::try_from(self.limits.max_links - 1).unwrap_or(u32::MAX);
        let session =
            SessionEndpoint::begin(channel as u16, remote_channel, handle_max, &mut self.writer);
        self.sessions.insert(id, session);
        Ok(id)
    }

    /// Ends a session and its links, or responds to [`Event::SessionEnded`].
    pub(crate) fn end_session(&mut self, id: SessionId, error: Option<definitions::Error>) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if !session.has_sent_end && !self.has_sent_close {
            let error = self.writer.fit_error(error);
            self.writer.write_frame(session.channel, &End { error }, &[]);
        }
        session.has_sent_end = true;
        if session.has_received_end {
            self.channels.remove(session.channel.into());
            for (_, link) in &session.links {
                if let Some(mut link) = self.links.remove(link) {
                    link.discard_partial_delivery(&mut self.reassembly_budget);
                }
            }
            self.sessions.remove(&id);
        }
    }

    /// Requests a link. Fails if the frame's size or the number of links exceeds a limit.
    pub(crate) fn attach_link(
        &mut self,
        session: SessionId,
        attach: Attach,
    ) -> Result<LinkId, Error> {
        let id = self.create_link(session, attach.name.clone(), attach.role.clone())?;
        if let Err(error) = self.write_attach(id, attach) {
            self.remove_link(id);
            return Err(error);
        }
        if let Some(session) = self.sessions.get_mut(&session) {
            session.attaching_links.push(id);
        }
        Ok(id)
    }

    /// Responds to [`Event::LinkRequested`] with `attach`, whose name and role are set here. If the
    /// frame exceeds the peer's limit, the link remains to be rejected.
    pub(crate) fn accept_link(&mut self, id: LinkId, attach: Attach) -> Result<(), Error> {
        self.write_attach(id, attach)
    }

    /// Responds to [`Event::LinkRequested`] with a null terminus, and then closes the link.
    pub(crate) fn reject_link(&mut self, id: LinkId, error: definitions::Error) {
        self.detach_link(id, true, Some(error));
    }

    fn create_link(
        &mut self,
        session_id: SessionId,
        name: String,
        role: Role,
    ) -> Result<LinkId, Error> {
        let id = LinkId(self.allocate_id());
        let session =
            self.sessions.get_mut(&session_id).ok_or(Error::Closed(HandleKind::Session))?;
        let handle = session.links.vacant_key();
        let handle_limit = (session.remote_handle_max as usize).saturating_add(1);
        check_count("the session's number of links", handle + 1, handle_limit)?;
        check_count(
            "the connection's number of links",
            self.links.len() + 1,
            self.limits.max_links,
        )?;
        session.links.insert(id);
        self.links.insert(id, LinkEndpoint::new(session_id, name, role, handle as u32));
        Ok(id)
    }

    fn write_attach(&mut self, id: LinkId, mut attach: Attach) -> Result<(), Error> {
        let (link, session, writer) =
            self.find_link(id).ok_or(Error::Closed(HandleKind::Session))?;
        attach.name.clone_from(&link.name);
        attach.handle = Handle(link.handle);
        attach.role = link.role.clone();
        attach.initial_delivery_count = (link.role == Role::Sender).then_some(0);
        writer.try_write_frame(session.channel, &attach)?;
        link.local_state = AttachState::Attached;
        Ok(())
    }

    /// Detaches a link, or responds to [`Event::LinkDetached`]. Later deliveries are discarded.
    pub(crate) fn detach_link(
        &mut self,
        id: LinkId,
        closed: bool,
        error: Option<definitions::Error>,
    ) {
        if self.find_link(id).is_some_and(|(link, ..)| link.local_state == AttachState::Unattached)
            && let Err(error) = self.write_attach(id, create_attach(String::new(), Role::Sender))
        {
            let violation = create_violation(AmqpError::FrameSizeTooSmall, error);
            return self.fail_connection(CloseReason::Violation(*violation));
        }
        let Some((link, session, writer)) = self.find_link(id) else { return };
        if link.local_state == AttachState::Attached {
            let error = writer.fit_error(error);
            let detach = Detach { handle: Handle(link.handle), closed, error };
            writer.write_frame(session.channel, &detach, &[]);
            session.discard_blocked_transfer(id);
            link.local_state = AttachState::Detached;
        }
        if link.remote_state == AttachState::Detached {
            self.remove_link(id);
        }
    }

    fn remove_link(&mut self, id: LinkId) {
        let Some(mut link) = self.links.remove(&id) else { return };
        link.discard_partial_delivery(&mut self.reassembly_budget);
        if let Some(session) = self.sessions.get_mut(&link.session) {
            session.links.remove(link.handle as usize);
            session.unsettled.retain(|_, owner| *owner != id);
        }
    }

    /// Returns the number of further deliveries that the link's receiver accepts.
    pub(crate) fn get_credit(&self, id: LinkId) -> u32 {
        self.links.get(&id).map_or(0, |link| link.credit)
    }

    /// Whether the receiver has requested a drain, and credit remains.
    pub(crate) fn is_draining(&self, id: LinkId) -> bool {
        self.links.get(&id).is_some_and(|link| link.has_drain_flag && link.credit > 0)
    }

    /// Sets the credit of a receiving link. The peer's attach frame must have arrived.
    pub(crate) fn send_flow(&mut self, id: LinkId, request: FlowRequest) {
        if let Some(link) = self.links.get_mut(&id) {
            link.set_credit(request.credit, request.drain);
            self.write_link_flow(id, request.echo, request.properties);
        }
    }

    /// Discards the remaining credit of a sending link that is draining, and notifies the receiver.
    /// While the session's window blocks one of the link's deliveries, this does nothing.
    pub(crate) fn complete_drain(&mut self, id: LinkId) {
        if self.is_draining(id)
            && let Some((link, session, _)) = self.find_link(id)
            && !session.has_blocked_transfer(id)
        {
            link.consume_credit(link.credit);
            self.write_link_flow(id, false, None);
        }
    }

    fn write_link_flow(&mut self, id: LinkId, echo: bool, properties: Option<Fields>) {
        if let Some((link, session, writer)) = self.find_link(id)
            && link.is_usable()
        {
            let flow = Flow { echo, properties, ..session.create_flow(Some(link)) };
            writer.write_frame(session.channel, &flow, &[]);
        }
    }

    /// Whether the link's credit and the session's window allow a delivery. [`Event::Flow`] reports
    /// when that may have changed.
    pub(crate) fn can_send(&mut self, id: LinkId) -> bool {
        self.find_link(id).is_some_and(|(link, session, _)| can_send_on(link, session))
    }

    /// Writes a delivery in as many frames as it needs. Returns `None` unless `can_send` is true.
    pub(crate) fn send_delivery(
        &mut self,
        id: LinkId,
        payload: &[u8],
        transaction: Option<TransactionId>,
        is_settled: bool,
    ) -> Option<OutgoingId> {
        let (link, session, writer) = self.find_link(id)?;
        if !can_send_on(link, session) {
            return None;
        }
        link.consume_credit(1);
        Some(session.send_delivery((id, link.handle), payload, transaction, is_settled, writer))
    }

    /// Whether the last frame of one of the link's deliveries waits for the session's window.
    pub(crate) fn has_blocked_delivery(&mut self, id: LinkId) -> bool {
        self.find_link(id).is_some_and(|(_, session, _)| session.has_blocked_transfer(id))
    }

    /// Sends the receiver's disposition. Equal dispositions of consecutive ids share one frame.
    pub(crate) fn update_incoming(
        &mut self,
        link: LinkId,
        deliveries: impl Into<IncomingRange>,
        state: DeliveryState,
        is_settled: bool,
        is_batchable: bool,
    ) {
        if let Some((_, session, writer)) = self.find_link(link) {
            let IncomingRange { first, last } = deliveries.into();
            let (channel, state) = (session.channel, Some(state));
            writer.write_disposition(
                channel,
                Role::Receiver,
                (first, last),
                state,
                is_settled,
                is_batchable,
            );
        }
    }

    /// Sends the sender's disposition of a delivery, unless either end has settled the delivery.
    pub(crate) fn update_outgoing(
        &mut self,
        link: LinkId,
        id: OutgoingId,
        state: Option<DeliveryState>,
        is_settled: bool,
    ) {
        let Some((_, session, writer)) = self.find_link(link) else { return };
        let is_unsettled = match is_settled {
            true => session.unsettled.remove(&id).is_some(),
            false => session.unsettled.contains_key(&id),
        };
        if is_unsettled {
            let range = (id as u32, id as u32);
            writer.write_disposition(
                session.channel,
                Role::Sender,
                range,
                state,
                is_settled,
                false,
            );
        }
    }
}

/// Handling of the peer's frames.
impl Endpoint {
    /// Consumes one header or frame. Returns `false` if that needs more input.
    fn decode_input(&mut self) -> Result<bool, CloseReason> {
        if matches!(self.handshake, Handshake::Done) {
            return self.decode_frame().map_err(|violation| CloseReason::Violation(*violation));
        }
        match self.handshake.advance(&mut self.input, &mut self.writer)? {
            HandshakeProgress::Pending => return Ok(false),
            HandshakeProgress::AuthenticationRequested(credentials) => {
                self.events.push_back(Event::AuthenticationRequested(credentials));
            }
            HandshakeProgress::Advanced => {}
        }
        if self.handshake.has_written_amqp_header()
            && let Some(open) = self.pending_open.take()
        {
            self.send_open(*open);
        }
        Ok(true)
    }

    fn decode_frame(&mut self) -> Result<bool, Violation> {
        let max_bytes = self.limits.max_frame_bytes;
        let Some(frame) = split_frame(&mut self.input, FrameType::Amqp, max_bytes)? else {
            return Ok(false);
        };
        let (performative, payload) = frame.decode_performative().map_err(convert_error)?;
        match performative {
            Performative::Close(close) => self.report_close(CloseReason::Remote(close.error)),
            _ if self.has_sent_close => {}
            Performative::Open(open) if !self.has_received_open => self.handle_open(open),
            _ if !self.has_received_open => {
                return Err(create_state_violation("a frame arrived before the open frame"));
            }
            Performative::Begin(begin) => self.handle_begin(frame.channel, &begin)?,
            performative => self.handle_session_frame(frame.channel, performative, payload)?,
        }
        Ok(true)
    }

    fn handle_open(&mut self, open: Open) {
        self.has_received_open = true;
        self.remote_channel_max = open.channel_max.0;
        self.writer.max_frame_bytes =
            open.max_frame_size.0.clamp(MIN_MAX_FRAME_BYTES, MAX_FRAME_BYTES) as usize;
        if let Some(millis @ 1..) = open.idle_time_out {
            let interval = (Duration::from_millis(millis.into()) / 2).max(MIN_HEARTBEAT_INTERVAL);
            self.heartbeat = Some((interval, self.last_input_at + interval));
        }
        self.events.push_back(Event::Opened(Box::new(open)));
    }

    fn handle_begin(&mut self, channel: u16, begin: &Begin) -> Result<(), Violation> {
        if self.sessions_by_remote_channel.contains_key(&channel) {
            return Err(create_state_violation(format_args!("channel {channel} is in use")));
        }
        let id = match begin.remote_channel {
            Some(local_channel) => self.channels.get(local_channel.into()).copied(),
            None => Some(self.create_session(Some(channel)).map_err(create_limit_violation)?),
        };
        let session = id.and_then(|id| self.sessions.get_mut(&id));
        let (Some(id), Some(session @ SessionEndpoint { has_received_begin: false, .. })) =
            (id, session)
        else {
            return Err(create_state_violation("a begin frame responds to no request"));
        };
        session.handle_begin(begin);
        self.sessions_by_remote_channel.insert(channel, id);
        self.events.push_back(Event::SessionBegun(id));
        Ok(())
    }

    fn handle_session_frame(
        &mut self,
        channel: u16,
        performative: Performative,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let id = self.sessions_by_remote_channel.get(&channel).copied();
        let Some((id, session)) = id.and_then(|id| Some((id, self.sessions.get_mut(&id)?))) else {
            return Err(create_state_violation(format_args!("channel {channel} has no session")));
        };
        match performative {
            Performative::End(End { error }) => {
                session.has_received_end = true;
                let links = session.links.iter().map(|(_, link)| *link).collect();
                self.sessions_by_remote_channel.remove(&channel);
                self.events.push_back(Event::SessionEnded { session: id, links, error });
                if session.has_sent_end {
                    self.end_session(id, None);
                }
            }
            _ if session.has_sent_end => {}
            Performative::Transfer(transfer) => {
                session.record_incoming_frame(&mut self.writer);
                let link = resolve_handle(session, &transfer.handle)?;
                self.handle_transfer(link, transfer, payload)?;
            }
            Performative::Disposition(disposition) if disposition.role == Role::Receiver => {
                session.handle_disposition(disposition, &mut self.events);
            }
            Performative::Disposition(Disposition { first, last, state, settled, .. }) => {
                self.events.push_back(Event::SenderDisposition {
                    session: id,
                    deliveries: IncomingRange { first, last: last.unwrap_or(first) },
                    state,
                    is_settled: settled,
                });
            }
            Performative::Flow(flow) => {
                let has_reopened = session.handle_flow(&flow, &mut self.writer);
                match &flow.handle {
                    Some(handle) => {
                        let link = resolve_handle(session, handle)?;
                        self.handle_link_flow(link, flow);
                    }
                    None if flow.echo => {
                        self.writer.write_frame(session.channel, &session.create_flow(None), &[]);
                    }
                    None => {}
                }
                if has_reopened {
                    self.report_open_window(id);
                }
            }
            Performative::Attach(attach) => {
                if session.links_by_remote_handle.contains_key(&attach.handle.0) {
                    let description = format_args!("handle {} is in use", attach.handle.0);
                    return Err(create_violation(SessionError::HandleInUse, description));
                }
                let is_requested_link = |link: &LinkId| {
                    let link = self.links.get(link);
                    link.is_some_and(|link| link.name == attach.name && link.role != attach.role)
                };
                let index = session.attaching_links.iter().position(is_requested_link);
                let requested_link = index.map(|index| session.attaching_links.remove(index));
                self.handle_attach(id, requested_link, attach)?;
            }
            Performative::Detach(detach) => {
                let link = resolve_handle(session, &detach.handle)?;
                session.links_by_remote_handle.remove(&detach.handle.0);
                session.discard_blocked_transfer(link);
                self.handle_detach(link, detach);
            }
            Performative::Open(_) | Performative::Begin(_) | Performative::Close(_) => {
                return Err(create_state_violation("a second open frame arrived"));
            }
        }
        Ok(())
    }

    fn handle_attach(
        &mut self,
        session_id: SessionId,
        requested_link: Option<LinkId>,
        attach: Attach,
    ) -> Result<(), Violation> {
        let local_role = if attach.role == Role::Sender { Role::Receiver } else { Role::Sender };
        let id = match requested_link {
            Some(id) => id,
            None => self
                .create_link(session_id, attach.name.clone(), local_role)
                .map_err(create_limit_violation)?,
        };
        if let Some((link, session, _)) = self.find_link(id) {
            session.links_by_remote_handle.insert(attach.handle.0, id);
            link.remote_state = AttachState::Attached;
            if link.role == Role::Receiver {
                link.delivery_count = attach.initial_delivery_count.unwrap_or(0);
            }
        }
        let attach = Box::new(attach);
        self.events.push_back(match requested_link {
            Some(link) => Event::LinkAttached { link, attach },
            None => Event::LinkRequested { session: session_id, link: id, attach },
        });
        Ok(())
    }

    fn handle_detach(&mut self, id: LinkId, Detach { closed, error, .. }: Detach) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.remote_state = AttachState::Detached;
        if link.local_state == AttachState::Detached {
            self.remove_link(id);
        }
        self.events.push_back(Event::LinkDetached { link: id, is_closed: closed, error });
    }

    fn handle_link_flow(&mut self, id: LinkId, flow: Flow) {
        if let Some(link) = self.links.get_mut(&id)
            && link.local_state != AttachState::Detached
        {
            let drained_credit = link.handle_flow(&flow);
            self.pending_echo = flow.echo.then_some(id);
            self.events.push_back(Event::Flow {
                link: id,
                drained_credit,
                properties: flow.properties,
            });
        }
    }

    fn report_open_window(&mut self, id: SessionId) {
        for (_, &link) in self.sessions.get(&id).into_iter().flat_map(|session| &session.links) {
            if self.links.get(&link).is_some_and(|link| link.role == Role::Sender) {
                self.events.push_back(Event::Flow { link, drained_credit: 0, properties: None });
            }
        }
    }

    fn handle_transfer(
        &mut self,
        id: LinkId,
        transfer: Transfer,
        payload: &[u8],
    ) -> Result<(), Violation> {
        if let Some(link) = self.links.get_mut(&id)
            && link.local_state != AttachState::Detached
            && let Some(delivery) =
                link.handle_transfer(transfer, payload, &mut self.reassembly_budget)?
        {
            self.events.push_back(Event::Delivery { link: id, delivery });
        }
        Ok(())
    }
}

fn can_send_on(link: &LinkEndpoint, session: &SessionEndpoint) -> bool {
    link.role == Role::Sender && link.credit > 0 && link.is_usable() && session.can_transfer()
}

fn resolve_handle(session: &SessionEndpoint, handle: &Handle) -> Result<LinkId, Violation> {
    session.links_by_remote_handle.get(&handle.0).copied().ok_or_else(|| {
        let description = format_args!("handle {} is not attached", handle.0);
        create_violation(SessionError::UnattachedHandle, description)
    })
}

fn check_count(what: &'static str, count: usize, limit: usize) -> Result<(), Error> {
    if count > limit {
        return Err(Error::LimitExceeded { what, size: count as u64, limit: limit as u64 });
    }
    Ok(())
}

fn create_state_violation(description: impl ToString) -> Violation {
    create_violation(AmqpError::IllegalState, description)
}

fn create_limit_violation(error: Error) -> Violation {
    create_violation(AmqpError::ResourceLimitExceeded, error)
}
