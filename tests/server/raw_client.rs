//! A blocking AMQP client that exposes every frame, and shares no code with the server.

use std::collections::{HashMap, VecDeque};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use fe2o3_amqp_types::definitions::{self, ErrorCondition, Fields, Handle, Role};
use fe2o3_amqp_types::messaging::{
    Accepted, DeliveryState, Header, Modified, Outcome, Source, Target, TargetArchetype,
    TerminusDurability, TerminusExpiryPolicy,
};
use fe2o3_amqp_types::performatives::{
    Attach, Begin, Close, Detach, Disposition, Flow, Open, Performative, Transfer,
};
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit, SaslMechanisms, SaslOutcome};
use fe2o3_amqp_types::transaction::{
    Coordinator, Declare, Discharge, TransactionId, TransactionalState,
};
use serde_amqp::Value;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::primitives::{Array, Symbol};
use serde_amqp::serde::Serialize;
use serde_amqp::serde::de::DeserializeOwned;

pub const SASL_HEADER: &[u8] = b"AMQP\x03\x01\0\0";
pub const AMQP_HEADER: &[u8] = b"AMQP\0\x01\0\0";
pub const ACCEPTED: DeliveryState = DeliveryState::Accepted(Accepted {});
pub const EXTENSIONS: &str = "nookmq:extensions-1";
pub const SOLE_CONNECTION: &str = "sole-connection-for-container";
/// Only a failing test reaches this timeout.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const WINDOW: u32 = 1 << 30;
const MAX_CHUNK_BYTES: usize = 60_000;

pub type AmqpResult<T> = Result<T, Box<definitions::Error>>;

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct RawClient {
    pub stream: Box<dyn Stream>,
    /// The frames that have been read and not yet expected.
    unmatched_frames: VecDeque<(Performative, Vec<u8>)>,
    /// The final state of each sent delivery.
    outcomes: HashMap<u32, DeliveryState>,
    /// The delivery count of each receiving link, by the server's handle.
    delivery_counts: HashMap<u32, u32>,
    next_handle: u32,
    next_delivery_id: u32,
    received_frame_count: u32,
}

/// An attached link.
pub struct RawLink {
    handle: u32,
    /// The server's attach frame.
    pub response: Attach,
}

pub struct RawDelivery {
    pub id: u32,
    pub payload: Vec<u8>,
}

impl RawDelivery {
    pub fn get_text(&self) -> String {
        let start = self.payload.windows(4).rposition(|bytes| bytes == b"\0\x53\x77\xa1").unwrap();
        serde_amqp::from_slice(&self.payload[start + 3..]).unwrap()
    }

    /// Returns the number of earlier deliveries that have failed.
    pub fn get_failure_count(&self) -> u32 {
        serde_amqp::from_slice::<Header>(&self.payload).unwrap().delivery_count
    }
}

pub fn connect_tcp(url: &str) -> TcpStream {
    let stream = TcpStream::connect(url.split_once("://").unwrap().1).unwrap();
    stream.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub fn encode_section(code: u64, content: &impl Serialize) -> Vec<u8> {
    [serde_amqp::to_vec(&Descriptor::Code(code)).unwrap(), serde_amqp::to_vec(content).unwrap()]
        .concat()
}

pub fn encode_body(body: &impl Serialize) -> Vec<u8> {
    encode_section(0x77, body)
}

pub fn create_symbols(names: &[&str]) -> Option<Array<Symbol>> {
    (!names.is_empty()).then(|| Array(names.iter().copied().map(Symbol::from).collect()))
}

pub fn create_fields<const N: usize>(entries: [(&str, Value); N]) -> Option<Fields> {
    Some(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

pub fn create_modified(
    delivery_failed: bool,
    message_annotations: Option<Fields>,
) -> DeliveryState {
    Modified {
        delivery_failed: Some(delivery_failed),
        undeliverable_here: None,
        message_annotations,
    }
    .into()
}

pub fn create_transactional_state(
    txn_id: &TransactionId,
    outcome: Option<Outcome>,
) -> DeliveryState {
    DeliveryState::TransactionalState(TransactionalState { txn_id: txn_id.clone(), outcome })
}

fn create_attach(role: Role, source: Option<Source>, target: TargetArchetype) -> Attach {
    Attach {
        name: String::new(),
        handle: Handle(0),
        initial_delivery_count: (role == Role::Sender).then_some(0),
        role,
        snd_settle_mode: Default::default(),
        rcv_settle_mode: Default::default(),
        source: source.map(Box::new),
        target: Some(Box::new(target)),
        unsettled: None,
        incomplete_unsettled: false,
        max_message_size: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

pub fn create_sender_attach(target: impl Into<TargetArchetype>) -> Attach {
    create_attach(Role::Sender, Some(Source::default()), target.into())
}

pub fn create_receiver_attach(source: impl Into<Source>) -> Attach {
    create_attach(Role::Receiver, Some(source.into()), Target::default().into())
}

pub fn create_topic_source(topic: &str) -> Source {
    Source { capabilities: create_symbols(&["topic"]), ..topic.into() }
}

pub fn create_durable_attach(topic: &str, name: &str) -> Attach {
    let source = Source {
        durable: TerminusDurability::UnsettledState,
        expiry_policy: TerminusExpiryPolicy::Never,
        ..create_topic_source(topic)
    };
    Attach { name: name.to_owned(), ..create_receiver_attach(source) }
}

#[track_caller]
pub fn assert_condition<T>(
    result: AmqpResult<T>,
    expected: impl Into<ErrorCondition>,
) -> definitions::Error {
    let Err(error) = result else { panic!("expected an error") };
    assert_eq!(error.condition, expected.into(), "{error:?}");
    *error
}

/// The handshake and single frames.
impl RawClient {
    pub fn from_stream(stream: impl Stream + 'static) -> Self {
        Self {
            stream: Box::new(stream),
            unmatched_frames: VecDeque::new(),
            outcomes: HashMap::new(),
            delivery_counts: HashMap::new(),
            next_handle: 0,
            next_delivery_id: 0,
            received_frame_count: 0,
        }
    }

    pub fn connect(url: &str) -> Self {
        Self::from_stream(connect_tcp(url))
    }

    pub fn open_anonymous(url: &str) -> Self {
        Self::open_container(url, "test", &[]).unwrap()
    }

    pub fn open_container(
        url: &str,
        container_id: &str,
        capabilities: &[&str],
    ) -> AmqpResult<Self> {
        let mut client = Self::connect(url);
        assert_eq!(client.authenticate("ANONYMOUS", b"").1, SaslCode::Ok);
        client.open_connection(container_id, capabilities, None).map(|()| client)
    }

    pub fn open_as_user(url: &str, user: &str, password: &str) -> Self {
        let mut client = Self::connect(url);
        assert_eq!(client.authenticate_user(user, password), SaslCode::Ok);
        client.open_connection("test", &[], None).unwrap();
        client
    }

    pub fn authenticate_user(&mut self, user: &str, password: &str) -> SaslCode {
        self.authenticate("PLAIN", format!("\0{user}\0{password}").as_bytes()).1
    }

    /// Returns the offered mechanisms and the outcome.
    pub fn authenticate(&mut self, mechanism: &str, response: &[u8]) -> (Vec<String>, SaslCode) {
        self.exchange_header(SASL_HEADER);
        let offer: SaslMechanisms = self.read_body().unwrap().0;
        let init = SaslInit {
            mechanism: mechanism.into(),
            initial_response: Some(response.to_vec().into()),
            hostname: None,
        };
        self.write_raw_frame(1, 0, &init, &[]);
        let mechanisms =
            offer.sasl_server_mechanisms.0.into_iter().map(|symbol| symbol.0).collect();
        (mechanisms, self.read_body::<SaslOutcome>().unwrap().0.code)
    }

    fn exchange_header(&mut self, header: &[u8]) {
        self.stream.write_all(header).unwrap();
        let mut response = [0; 8];
        self.stream.read_exact(&mut response).unwrap();
        assert_eq!(response, header);
    }

    /// Opens the connection and begins a session on channel 0.
    pub fn open_connection(
        &mut self,
        container_id: &str,
        capabilities: &[&str],
        properties: Option<Fields>,
    ) -> AmqpResult<()> {
        self.exchange_header(AMQP_HEADER);
        self.write_frame(&Open {
            container_id: container_id.to_owned(),
            hostname: None,
            max_frame_size: Default::default(),
            channel_max: Default::default(),
            idle_time_out: None,
            outgoing_locales: None,
            incoming_locales: None,
            offered_capabilities: None,
            desired_capabilities: create_symbols(capabilities),
            properties,
        });
        self.begin_session(0)
    }

    pub fn begin_session(&mut self, channel: u16) -> AmqpResult<()> {
        let begin = Begin {
            remote_channel: None,
            next_outgoing_id: 0,
            incoming_window: WINDOW,
            outgoing_window: WINDOW,
            handle_max: Handle(u32::MAX),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        self.write_raw_frame(0, channel, &begin, &[]);
        match self
            .wait_for_frame(|frame| {
                matches!(frame, Performative::Begin(_) | Performative::Close(_))
            })
            .0
        {
            Performative::Close(close) => Err(close.error.unwrap().into()),
            _ => Ok(()),
        }
    }

    fn write_raw_frame(
        &mut self,
        frame_type: u8,
        channel: u16,
        body: &impl Serialize,
        payload: &[u8],
    ) {
        let body = serde_amqp::to_vec(body).unwrap();
        let size = (8 + body.len() + payload.len()) as u32;
        let frame =
            [&size.to_be_bytes()[..], &[2, frame_type], &channel.to_be_bytes(), &body, payload];
        self.stream.write_all(&frame.concat()).unwrap();
    }

    pub fn write_frame(&mut self, body: &impl Serialize) {
        self.write_raw_frame(0, 0, body, &[]);
    }

    /// Returns `None` once the server has closed the socket.
    fn read_body<T: DeserializeOwned>(&mut self) -> Option<(T, Vec<u8>)> {
        let mut header = [0; 8];
        match self.stream.read_exact(&mut header) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
                ) =>
            {
                return None;
            }
            result => result.unwrap(),
        }
        let mut body = vec![0; u32::from_be_bytes(*header.first_chunk().unwrap()) as usize - 8];
        self.stream.read_exact(&mut body).unwrap();
        // The descriptor has 3 bytes, and is followed by an empty, a short or a long list.
        let performative_len = match body[3] {
            0x45 => 4,
            0xc0 => 5 + usize::from(body[4]),
            _ => 8 + u32::from_be_bytes(*body[4..].first_chunk().unwrap()) as usize,
        };
        let payload = body.split_off(performative_len);
        Some((serde_amqp::from_slice(&body).unwrap(), payload))
    }

    fn read_frame(&mut self) {
        let (frame, payload) = self
            .read_body()
            .unwrap_or_else(|| panic!("the socket closed after {:?}", self.unmatched_frames));
        match frame {
            Performative::Disposition(disposition) if disposition.role == Role::Receiver => {
                for id in disposition.first..=disposition.last.unwrap_or(disposition.first) {
                    self.outcomes.insert(id, disposition.state.clone().unwrap());
                }
            }
            frame => {
                self.received_frame_count += u32::from(matches!(frame, Performative::Transfer(_)));
                self.unmatched_frames.push_back((frame, payload));
            }
        }
    }

    pub fn wait_for_frame(
        &mut self,
        predicate: impl Fn(&Performative) -> bool,
    ) -> (Performative, Vec<u8>) {
        loop {
            match self.unmatched_frames.iter().position(|(frame, _)| predicate(frame)) {
                Some(index) => return self.unmatched_frames.remove(index).unwrap(),
                None => self.read_frame(),
            }
        }
    }

    /// Returns the error of the server's close frame.
    pub fn wait_for_close(&mut self) -> AmqpResult<()> {
        match self.wait_for_frame(|frame| matches!(frame, Performative::Close(_))).0 {
            Performative::Close(Close { error: Some(error) }) => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn close(mut self) {
        self.write_frame(&Close { error: None });
        self.wait_for_close().unwrap();
    }

    /// Returns everything that the server writes until it closes the socket.
    pub fn read_to_end(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Err(error) = self.stream.read_to_end(&mut bytes) {
            assert!(
                !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut),
                "{error}"
            );
        }
        bytes
    }
}

/// Links and deliveries.
impl RawClient {
    pub fn attach_link(&mut self, mut attach: Attach) -> AmqpResult<RawLink> {
        let handle = self.next_handle;
        self.next_handle += 1;
        attach.handle = Handle(handle);
        if attach.name.is_empty() {
            attach.name = format!("link{handle}");
        }
        self.write_frame(&attach);
        let Performative::Attach(response) =
            self.wait_for_frame(|frame| matches!(frame, Performative::Attach(_))).0
        else {
            unreachable!()
        };
        let is_rejected = if attach.role == Role::Sender {
            response.target.is_none()
        } else {
            response.source.is_none()
        };
        self.delivery_counts.insert(response.handle.0, 0);
        let link = RawLink { handle, response };
        if is_rejected {
            return Err(self.detach_link(link, true).unwrap_err());
        }
        if attach.role == Role::Sender {
            self.wait_for_flow(&link);
        }
        Ok(link)
    }

    pub fn attach_sender(&mut self, address: &str) -> AmqpResult<RawLink> {
        self.attach_link(create_sender_attach(Target::from(address)))
    }

    pub fn attach_receiver(&mut self, address: &str) -> AmqpResult<RawLink> {
        self.attach_link(create_receiver_attach(address))
    }

    pub fn attach_coordinator(&mut self) -> RawLink {
        self.attach_link(create_sender_attach(Coordinator::new(None))).unwrap()
    }

    pub fn detach_link(&mut self, link: RawLink, closed: bool) -> AmqpResult<()> {
        self.write_frame(&Detach { handle: Handle(link.handle), closed, error: None });
        let is_response = |frame: &_| matches!(frame, Performative::Detach(detach) if detach.handle == link.response.handle);
        match self.wait_for_frame(is_response).0 {
            Performative::Detach(Detach { error: Some(error), .. }) => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn create_flow(&self, link: &RawLink, credit: u32) -> Flow {
        Flow {
            next_incoming_id: Some(self.received_frame_count),
            incoming_window: WINDOW,
            next_outgoing_id: self.next_delivery_id,
            outgoing_window: WINDOW,
            handle: Some(Handle(link.handle)),
            delivery_count: Some(self.delivery_counts[&link.response.handle.0]),
            link_credit: Some(credit),
            available: None,
            drain: false,
            echo: false,
            properties: None,
        }
    }

    pub fn grant_credit(&mut self, link: &RawLink, credit: u32) {
        self.write_frame(&self.create_flow(link, credit));
    }

    pub fn wait_for_flow(&mut self, link: &RawLink) -> Flow {
        let handle = Some(link.response.handle.clone());
        match self
            .wait_for_frame(
                |frame| matches!(frame, Performative::Flow(flow) if flow.handle == handle),
            )
            .0
        {
            Performative::Flow(flow) => flow,
            _ => unreachable!(),
        }
    }

    /// Waits until the server has processed every earlier frame.
    pub fn synchronize(&mut self, link: &RawLink) {
        let flow = Flow {
            handle: None,
            delivery_count: None,
            link_credit: None,
            echo: true,
            ..self.create_flow(link, 0)
        };
        self.write_frame(&flow);
        self.wait_for_frame(|frame| matches!(frame, Performative::Flow(Flow { handle: None, .. })));
    }

    /// Returns the delivery id without waiting for the outcome.
    pub fn start_send(
        &mut self,
        link: &RawLink,
        payload: &[u8],
        transaction: Option<&TransactionId>,
    ) -> u32 {
        let id = self.next_delivery_id;
        self.next_delivery_id += 1;
        let mut chunks = payload.chunks(MAX_CHUNK_BYTES).peekable();
        while let Some(chunk) = chunks.next() {
            let transfer = Transfer {
                handle: Handle(link.handle),
                delivery_id: Some(id),
                delivery_tag: Some(id.to_be_bytes().to_vec().into()),
                message_format: Some(0),
                settled: Some(false),
                more: chunks.peek().is_some(),
                rcv_settle_mode: None,
                state: transaction.map(|id| create_transactional_state(id, None)),
                resume: false,
                aborted: false,
                batchable: false,
            };
            self.write_raw_frame(0, 0, &transfer, chunk);
        }
        id
    }

    pub fn has_outcome(&self, id: u32) -> bool {
        self.outcomes.contains_key(&id)
    }

    pub fn wait_for_outcome(&mut self, id: u32) -> AmqpResult<DeliveryState> {
        while !self.has_outcome(id) {
            self.read_frame();
        }
        match self.outcomes.remove(&id).unwrap() {
            DeliveryState::Rejected(rejected)
            | DeliveryState::TransactionalState(TransactionalState {
                outcome: Some(Outcome::Rejected(rejected)),
                ..
            }) => Err(rejected.error.unwrap().into()),
            state => Ok(state),
        }
    }

    pub fn send_payload(&mut self, link: &RawLink, payload: &[u8]) -> AmqpResult<DeliveryState> {
        let id = self.start_send(link, payload, None);
        self.wait_for_outcome(id)
    }

    pub fn send_text(&mut self, link: &RawLink, text: &str) -> AmqpResult<DeliveryState> {
        self.send_payload(link, &encode_body(&text))
    }

    /// Waits for a delivery, or returns `None` at the end of a drain.
    pub fn wait_for_delivery(&mut self, link: &RawLink) -> Option<RawDelivery> {
        let handle = &link.response.handle;
        let is_for_link = |frame: &_| match frame {
            Performative::Transfer(transfer) => transfer.handle == *handle,
            Performative::Flow(flow) => flow.drain && flow.handle.as_ref() == Some(handle),
            _ => false,
        };
        let mut payload = Vec::new();
        loop {
            match self.wait_for_frame(is_for_link) {
                (Performative::Transfer(transfer), chunk) => {
                    payload.extend(chunk);
                    if !transfer.more {
                        *self.delivery_counts.get_mut(&handle.0).unwrap() += 1;
                        return Some(RawDelivery { id: transfer.delivery_id.unwrap(), payload });
                    }
                }
                (Performative::Flow(flow), _) => {
                    self.delivery_counts.insert(handle.0, flow.delivery_count.unwrap());
                    return None;
                }
                _ => unreachable!(),
            }
        }
    }

    /// Returns every message that is available now, unsettled.
    pub fn drain_link(&mut self, link: &RawLink) -> Vec<RawDelivery> {
        self.write_frame(&Flow { drain: true, ..self.create_flow(link, 10_000) });
        std::iter::from_fn(|| self.wait_for_delivery(link)).collect()
    }

    pub fn drain_texts(&mut self, link: &RawLink) -> Vec<String> {
        self.drain_link(link).iter().map(RawDelivery::get_text).collect()
    }

    pub fn write_disposition(&mut self, role: Role, id: u32, state: DeliveryState, settled: bool) {
        self.write_frame(&Disposition {
            role,
            first: id,
            last: None,
            settled,
            state: Some(state),
            batchable: false,
        });
    }

    /// Sends an unsettled outcome, and returns the server's response.
    pub fn settle_with_confirmation(
        &mut self,
        delivery: &RawDelivery,
        state: DeliveryState,
    ) -> Disposition {
        self.write_disposition(Role::Receiver, delivery.id, state, false);
        match self.wait_for_frame(|frame| matches!(frame, Performative::Disposition(_))).0 {
            Performative::Disposition(disposition) => disposition,
            _ => unreachable!(),
        }
    }

    pub fn declare_transaction(&mut self, coordinator: &RawLink) -> AmqpResult<TransactionId> {
        match self.send_payload(coordinator, &encode_body(&Declare::new(None)))? {
            DeliveryState::Declared(declared) => Ok(declared.txn_id),
            state => panic!("expected the outcome declared, got {state:?}"),
        }
    }

    pub fn start_discharge(
        &mut self,
        coordinator: &RawLink,
        txn_id: &TransactionId,
        fail: bool,
    ) -> u32 {
        self.start_send(
            coordinator,
            &encode_body(&Discharge { txn_id: txn_id.clone(), fail: Some(fail) }),
            None,
        )
    }

    pub fn discharge_transaction(
        &mut self,
        coordinator: &RawLink,
        txn_id: &TransactionId,
        fail: bool,
    ) -> AmqpResult<DeliveryState> {
        let id = self.start_discharge(coordinator, txn_id, fail);
        self.wait_for_outcome(id)
    }
}
