//! A client that tracks enough state to turn the input into valid frames.

use fe2o3_amqp_types::definitions::{Fields, Handle, Role};
use fe2o3_amqp_types::messaging::{DeliveryState, Released, TargetArchetype};
use fe2o3_amqp_types::performatives::{
    Close, Detach, Disposition, End, Flow, MaxFrameSize, Performative, Transfer,
};
use fe2o3_amqp_types::transaction::{Declare, Discharge, TransactionId, TransactionalState};
use nookmq::SimulatedServer;
use serde_amqp::serde::Serialize;

use crate::common::*;
use crate::input::*;

/// Leaves space for a transfer's performative within the server's `frame_size`.
const MAX_CHUNK_BYTES: usize = 800;
const SMALL_FRAME_BYTES: u32 = 512;

pub struct Client {
    pub key: usize,
    session: SessionState,
    /// Includes the temporary destinations that the server has created.
    addresses: Vec<String>,
    transactions: Vec<TransactionId>,
    /// The frames that have not been passed to the server.
    output: Vec<u8>,
}

#[derive(Default)]
struct SessionState {
    channel: u16,
    next_handle: u32,
    senders: Vec<u32>,
    receivers: Vec<u32>,
    coordinators: Vec<u32>,
    next_delivery_id: u32,
    sent_transfer_count: u32,
    received_transfer_count: u32,
    last_received_id: u32,
}

impl Client {
    /// Opens a connection that has a transaction and two unsettled deliveries, unless a limit or
    /// the other client prevents that.
    pub fn connect(server: &mut SimulatedServer, options: &OpenOptions) -> Self {
        let mut client = Self {
            key: server.accept_connection(None),
            session: SessionState::default(),
            addresses: ADDRESSES.map(String::from).to_vec(),
            transactions: Vec::new(),
            output: AMQP_HEADER.to_vec(),
        };
        let mut open = create_open("client");
        open.desired_capabilities = create_capabilities(options.capabilities);
        open.idle_time_out = options.idle_timeout_millis.map(u32::from);
        if options.is_jms_client {
            open.properties = Some(Fields::from_iter([("product".into(), "QpidJMS".into())]));
        }
        if options.has_small_frames {
            open.max_frame_size = MaxFrameSize(SMALL_FRAME_BYTES);
        }
        client.append_frame(&open, &[]);
        client.append_frame(&create_begin(), &[]);
        let receiver = LinkSpec::Receiver {
            terminus: TerminusSpec::FIRST_QUEUE,
            is_durable: false,
            is_browser: false,
            is_presettled: false,
            is_no_local: false,
            selector: None,
            properties: Entries::default(),
        };
        let properties = Entries::default();
        let message = || MessageSpec::Text;
        for frame in [
            Frame::Attach { name: 0, link: LinkSpec::Coordinator },
            Frame::Attach { name: 1, link: LinkSpec::Sender(TerminusSpec::FIRST_QUEUE) },
            Frame::Attach { name: 2, link: receiver },
            Frame::Flow { link: 0, credit: 10, drain: false, echo: false, properties },
            Frame::Declare,
            Frame::Send { link: 0, transaction: None, is_settled: false, message: message() },
            Frame::Send { link: 0, transaction: None, is_settled: false, message: message() },
        ] {
            client.write_frame(server, &frame, None);
        }
        run_until_idle(server);
        client.read_frames(server);
        // The client id of the first connection cannot be in use.
        if client.key == 0 && options.idle_timeout_millis.is_none() {
            assert_eq!((client.transactions.len(), client.session.received_transfer_count), (1, 2));
        }
        client
    }

    /// Checks that the server's output is well formed, and records what later frames refer to.
    pub fn read_frames(&mut self, server: &mut SimulatedServer) {
        let output = server.read_output(self.key);
        for frame in split_output(&output).into_iter().filter(|frame| frame.len() > 8) {
            let is_current_session = frame[6..8] == self.session.channel.to_be_bytes();
            match serde_amqp::from_slice(&frame[8..]).expect("failed to decode a performative") {
                Performative::Attach(attach) => {
                    if let Some(source) = attach.source.filter(|source| source.dynamic) {
                        self.addresses.extend(source.address);
                    }
                    if let Some(TargetArchetype::Target(target)) = attach.target.as_deref()
                        && target.dynamic
                    {
                        self.addresses.extend(target.address.clone());
                    }
                }
                Performative::Transfer(transfer) if is_current_session => {
                    self.session.received_transfer_count += 1;
                    if let Some(id) = transfer.delivery_id {
                        self.session.last_received_id = id;
                    }
                }
                Performative::Disposition(Disposition {
                    state: Some(DeliveryState::Declared(declared)),
                    ..
                }) => self.transactions.insert(0, declared.txn_id),
                _ => {}
            }
        }
    }

    pub fn write_frame(
        &mut self,
        server: &mut SimulatedServer,
        frame: &Frame<'_>,
        mutation: Option<Mutation>,
    ) {
        self.encode_input_frame(frame);
        let mut bytes = std::mem::take(&mut self.output);
        if let Some(mutation) = mutation {
            mutation.apply_to(&mut bytes);
        }
        server.write_input(self.key, &bytes);
    }

    /// Returns `None` if `frame` refers to a kind of link or a transaction that does not exist.
    fn encode_input_frame(&mut self, frame: &Frame<'_>) -> Option<()> {
        let session = &mut self.session;
        match *frame {
            Frame::Attach { name, ref link } => {
                let mut attach = link.to_attach(&self.addresses);
                attach.handle = Handle(session.next_handle);
                // The part before `|` is a subscription's name.
                attach.name = format!("{}|{}", name % 3, session.next_handle);
                match link {
                    LinkSpec::Sender(_) => session.senders.push(session.next_handle),
                    LinkSpec::Coordinator => session.coordinators.push(session.next_handle),
                    _ => session.receivers.push(session.next_handle),
                }
                session.next_handle += 1;
                self.append_frame(&attach, &[]);
            }
            Frame::Flow { link, credit, drain, echo, ref properties } => {
                let handles = [&session.receivers[..], &session.senders].concat();
                let flow = Flow {
                    handle: Some(Handle(*select_item(&handles, link)?)),
                    link_credit: Some(credit.into()),
                    drain,
                    properties: properties.to_link_properties(),
                    ..self.create_flow(WINDOW, echo)
                };
                self.append_frame(&flow, &[]);
            }
            Frame::SessionFlow { incoming_window, echo } => {
                self.append_frame(&self.create_flow((incoming_window % 4).into(), echo), &[]);
            }
            Frame::Send { link, transaction, is_settled, ref message } => {
                let handle = *select_item(&session.senders, link)?;
                let mut transfer = self.start_delivery(handle);
                transfer.settled = Some(is_settled);
                transfer.state = self.create_state(transaction, &OutcomeSpec::None);
                self.append_transfers(transfer, &message.encode_payload(&self.addresses));
            }
            Frame::SplitSend { link, ref message, is_complete, is_aborted } => {
                let handles = [&session.senders[..], &session.coordinators].concat();
                let transfer = self.start_delivery(*select_item(&handles, link)?);
                let payload = message.encode_payload(&self.addresses);
                let (head, tail) = payload.split_at(payload.len() / 2);
                self.append_transfers(Transfer { more: true, ..transfer.clone() }, head);
                if is_complete {
                    self.append_transfers(Transfer { aborted: is_aborted, ..transfer }, tail);
                }
            }
            Frame::CancelSend { age } => {
                let disposition = Disposition {
                    role: Role::Sender,
                    first: session.next_delivery_id.wrapping_sub(u32::from(age % 4) + 1),
                    last: None,
                    settled: false,
                    state: Some(DeliveryState::Released(Released {})),
                    batchable: false,
                };
                self.append_frame(&disposition, &[]);
            }
            Frame::Settle { age, count, ref state, is_settled, is_batchable } => {
                let last = session.last_received_id.saturating_sub((age % 4).into());
                let disposition = Disposition {
                    role: Role::Receiver,
                    first: last.saturating_sub((count % 4).into()),
                    last: Some(last),
                    settled: is_settled,
                    state: self.create_state(state.transaction, &state.outcome),
                    batchable: is_batchable,
                };
                self.append_frame(&disposition, &[]);
            }
            Frame::Declare => self.append_command(&Declare::new(None))?,
            Frame::Discharge { transaction, fail } => {
                let txn_id = select_item(&self.transactions, transaction)?.clone();
                self.append_command(&Discharge { txn_id, fail: Some(fail) })?;
            }
            Frame::Detach { link, is_closed, has_error } => {
                let lists =
                    [&mut session.receivers, &mut session.senders, &mut session.coordinators];
                let handles: Vec<_> = lists.iter().flat_map(|list| list.iter().copied()).collect();
                let handle = *select_item(&handles, link)?;
                for list in lists {
                    list.retain(|other| *other != handle);
                }
                let error = create_error(has_error);
                self.append_frame(
                    &Detach { handle: Handle(handle), closed: is_closed, error },
                    &[],
                );
            }
            Frame::Connection(ConnectionFrame::ReplaceSession { has_error }) => {
                self.append_frame(&End { error: create_error(has_error) }, &[]);
                self.begin_session(self.session.channel);
            }
            Frame::Connection(ConnectionFrame::AddSession) => {
                self.begin_session(self.session.channel + 1)
            }
            Frame::Connection(ConnectionFrame::Close { has_error }) => {
                self.append_frame(&Close { error: create_error(has_error) }, &[]);
            }
            Frame::Connection(ConnectionFrame::Body(body)) => {
                self.output.extend(encode_frame(AMQP_FRAME, session.channel, body));
            }
        }
        Some(())
    }

    fn begin_session(&mut self, channel: u16) {
        self.session = SessionState { channel, ..SessionState::default() };
        self.append_frame(&create_begin(), &[]);
    }

    fn create_flow(&self, incoming_window: u32, echo: bool) -> Flow {
        Flow {
            next_incoming_id: Some(self.session.received_transfer_count),
            incoming_window,
            next_outgoing_id: self.session.sent_transfer_count,
            outgoing_window: WINDOW,
            handle: None,
            delivery_count: None,
            link_credit: None,
            available: None,
            drain: false,
            echo,
            properties: None,
        }
    }

    fn create_state(
        &self,
        transaction: Option<u8>,
        outcome: &OutcomeSpec<'_>,
    ) -> Option<DeliveryState> {
        let outcome = outcome.to_outcome();
        match transaction.and_then(|index| select_item(&self.transactions, index)).cloned() {
            Some(txn_id) => {
                Some(DeliveryState::TransactionalState(TransactionalState { txn_id, outcome }))
            }
            None => outcome.map(DeliveryState::from),
        }
    }

    fn start_delivery(&mut self, handle: u32) -> Transfer {
        self.session.next_delivery_id += 1;
        create_transfer(handle, self.session.next_delivery_id - 1)
    }

    fn append_command(&mut self, command: &impl Serialize) -> Option<()> {
        let transfer = self.start_delivery(*self.session.coordinators.last()?);
        self.append_transfers(transfer, &encode_section(AMQP_VALUE_SECTION, command));
        Some(())
    }

    fn append_transfers(&mut self, transfer: Transfer, payload: &[u8]) {
        let mut chunks = payload.chunks(MAX_CHUNK_BYTES).peekable();
        while let Some(chunk) = chunks.next() {
            let more = transfer.more || chunks.peek().is_some();
            self.session.sent_transfer_count += 1;
            self.append_frame(&Transfer { more, ..transfer.clone() }, chunk);
        }
    }

    fn append_frame(&mut self, performative: &impl Serialize, payload: &[u8]) {
        let body = [&encode_value(performative), payload].concat();
        self.output.extend(encode_frame(AMQP_FRAME, self.session.channel, &body));
    }
}
