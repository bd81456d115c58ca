//! Tests of a connection's state against a mock broker, for cases that real brokers rarely produce.

mod conformance;

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use fe2o3_amqp_types::definitions::{Handle, Role};
use fe2o3_amqp_types::messaging::{AmqpValue, DeliveryState, TargetArchetype};
use fe2o3_amqp_types::performatives::{
    Attach, Begin, Disposition, End, Flow, Performative, Transfer,
};
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit};
use fe2o3_amqp_types::transaction::{Coordinator, Declared, TxnCapability};

use crate::amqp::client::state::ClientConnection;
use crate::amqp::client::state::link_manager::DeliveryKey;
use crate::amqp::client::state::link_table::LinkKey;
use crate::amqp::client::state::sender::SendRequest;
use crate::amqp::client::state::terminus::{Selection, Terminus};
use crate::amqp::client::state::transaction::{CommitResult, SessionBatch};
use crate::amqp::client::state::waiters::ReceiveMode;
use crate::amqp::codec::capabilities::{PeerCapabilities, Product};
use crate::amqp::codec::frame::{self, Frame, FrameType};
use crate::amqp::codec::outcome::Outcome;
use crate::amqp::protocol::{Endpoint, EndpointLimits, Event, create_open};
use crate::error::{CommitError, Error, RemoteError};
use crate::names::{Destination, DestinationKind};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MIB: usize = 1 << 20;

/// A scripted peer that uses the same channel numbers as the client.
struct MockBroker {
    client: ClientConnection,
    now: Instant,
    delivery_count: u32,
}

/// Returns a client endpoint that has completed its handshake with a broker.
fn open_endpoint(broker_max_sessions: usize) -> Endpoint {
    let limits = EndpointLimits {
        max_frame_bytes: frame::MAX_FRAME_BYTES,
        max_sessions: 1 << 16,
        max_links: 1 << 16,
        max_message_bytes: 2 * MIB,
        max_reassembly_bytes: usize::MAX,
        handshake_timeout: REQUEST_TIMEOUT,
        idle_timeout: REQUEST_TIMEOUT,
    };
    let now = Instant::now();
    let init = SaslInit { mechanism: "ANONYMOUS".into(), initial_response: None, hostname: None };
    let mut server =
        Endpoint::new_server(EndpointLimits { max_sessions: broker_max_sessions, ..limits }, now);
    server.offer_mechanisms(vec![init.mechanism.clone()].into());
    let mut client = Endpoint::new_client(limits, init, create_open("client"), now);
    while client.poll_event().is_none() {
        server.handle_input(&client.poll_transmit().split(), now);
        match server.poll_event() {
            Some(Event::Opened(_)) => server.send_open(create_open("broker")),
            Some(_) => server.complete_authentication(SaslCode::Ok),
            None => {}
        }
        client.handle_input(&server.poll_transmit().split(), now);
    }
    client
}

fn create_queue() -> Destination {
    Destination::new_unchecked(DestinationKind::Queue, "q")
}

fn create_selection() -> Selection {
    Selection {
        destination: create_queue(),
        selector: None,
        stored_filter: None,
        no_local: false,
        subscription: None,
        options: None,
    }
}

fn create_flow(window: u32, count: u32, credit: u32) -> Flow {
    Flow {
        next_incoming_id: Some(0),
        incoming_window: window,
        next_outgoing_id: 0,
        outgoing_window: window,
        handle: Some(Handle(0)),
        delivery_count: Some(count),
        link_credit: Some(credit),
        available: None,
        drain: false,
        echo: false,
        properties: None,
    }
}

fn create_transfer(delivery_id: u32) -> Transfer {
    Transfer {
        handle: Handle(0),
        delivery_id: Some(delivery_id),
        delivery_tag: None,
        message_format: None,
        settled: None,
        more: false,
        rcv_settle_mode: None,
        state: None,
        resume: false,
        aborted: false,
        batchable: false,
    }
}

impl MockBroker {
    fn new() -> Self {
        Self::with_product(Product::Other)
    }

    fn with_product(product: Product) -> Self {
        let client =
            ClientConnection::new(REQUEST_TIMEOUT, crate::Limits::default(), Default::default());
        let mut broker = Self { client, now: Instant::now(), delivery_count: 0 };
        broker.connect(product, 1 << 16);
        broker
    }

    fn connect(&mut self, product: Product, max_sessions: usize) {
        let peer = PeerCapabilities { product, prefetch: 1000, ..PeerCapabilities::default() };
        self.client.on_connected(open_endpoint(max_sessions), peer);
    }

    fn send_frame(&mut self, channel: u16, performative: Performative, payload: &[u8]) {
        self.try_send_frame(channel, performative, payload).unwrap();
    }

    fn try_send_frame(
        &mut self,
        channel: u16,
        performative: Performative,
        payload: &[u8],
    ) -> Result<(), Error> {
        let mut bytes = BytesMut::new();
        frame::write_frame(&mut bytes, FrameType::Amqp, channel, &performative, payload);
        self.client.manager.effects.endpoint.handle_input(&bytes, self.now);
        self.client.handle_events().map(drop)
    }

    fn receive_frames(&mut self) -> Vec<(u16, Performative)> {
        let bytes = self.client.manager.effects.endpoint.poll_transmit();
        std::iter::from_fn(|| Frame::split_from(bytes, FrameType::Amqp).unwrap())
            .map(|frame| (frame.channel, frame.decode_performative().unwrap().0))
            .collect()
    }

    /// Accepts the most recently requested link and returns its channel.
    fn accept_attach(&mut self, window: u32, credit: u32, modify: impl FnOnce(&mut Attach)) -> u16 {
        let Some((channel, Performative::Attach(mut attach))) = self.receive_frames().pop() else {
            panic!("expected an attach frame");
        };
        let begin = Begin {
            remote_channel: Some(channel),
            next_outgoing_id: 0,
            incoming_window: window,
            outgoing_window: window,
            handle_max: Handle(0),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        self.send_frame(channel, Performative::Begin(begin), &[]);
        attach.role = match attach.role {
            Role::Sender => Role::Receiver,
            Role::Receiver => Role::Sender,
        };
        modify(&mut attach);
        self.send_frame(channel, Performative::Attach(attach), &[]);
        self.send_flow(channel, window, 0, credit);
        channel
    }

    fn send_flow(&mut self, channel: u16, window: u32, count: u32, credit: u32) {
        self.send_frame(channel, Performative::Flow(create_flow(window, count, credit)), &[]);
    }

    fn send_disposition(&mut self, channel: u16, first: u32, state: DeliveryState) {
        let response = Disposition {
            role: Role::Receiver,
            first,
            last: None,
            settled: true,
            state: Some(state),
            batchable: false,
        };
        self.send_frame(channel, Performative::Disposition(response), &[]);
    }

    fn deliver_message(&mut self, size: usize) {
        let transfer = create_transfer(self.delivery_count);
        self.delivery_count += 1;
        let payload = serde_amqp::to_vec(&AmqpValue("x".repeat(size))).unwrap();
        self.send_frame(0, Performative::Transfer(transfer), &payload);
    }

    /// Advances the clock, and disconnects on a timeout as the I/O thread would.
    fn advance_clock(&mut self, duration: Duration) {
        for increment in [Duration::ZERO, duration] {
            self.now += increment;
            if let Err(cause) = self.client.handle_tick(self.now, false) {
                self.client.on_disconnected(&cause);
            }
        }
    }

    fn fail_over(&mut self) {
        let cause = RemoteError::Disconnected("broker failure".to_owned());
        self.client.on_disconnected(&cause.into());
        self.connect(Product::Other, 1 << 16);
        self.accept_attach(100, 0, |_| {});
    }

    fn open_consumer(&mut self, terminus: Terminus) -> LinkKey {
        let (link, _) = self.client.open_link(terminus, None).unwrap();
        self.accept_attach(100, 0, |_| {});
        self.client.set_running(link, true);
        link
    }

    fn receive_message(&mut self, link: LinkKey, size: usize, mode: ReceiveMode) -> DeliveryKey {
        let _ = (self.client).poll_message(link, 0, Waker::noop(), mode);
        self.deliver_message(size);
        let (_, key) = self.client.dequeue_message(link).unwrap().unwrap();
        self.client.unregister_waiter(link, Some(0));
        key
    }

    /// Receives a message, and starts to settle it in a transaction.
    fn begin_commit(
        &mut self,
        outcome: Outcome,
        before_commit: impl FnOnce(&mut Self),
    ) -> CommitResult {
        let link = self.open_consumer(Terminus::Source(create_selection()));
        let key = self.receive_message(link, 1, ReceiveMode::Blocking);
        before_commit(self);
        let session = self.client.open_session().unwrap();
        let batch = SessionBatch {
            settlements: vec![(key, outcome)],
            is_atomic: true,
            ..SessionBatch::default()
        };
        self.client.apply_batch(session, batch)
    }

    fn accept_declare(&mut self, credit: u32) -> u16 {
        let channel = self.accept_attach(100, credit, |_| {});
        let txn_id = vec![1].into();
        self.send_disposition(channel, 0, DeliveryState::Declared(Declared { txn_id }));
        channel
    }

    fn get_granted_credit(&mut self) -> u32 {
        let mut flows = self.receive_frames().into_iter().filter_map(|output| match output {
            (_, Performative::Flow(flow)) => flow.link_credit,
            _ => None,
        });
        flows.next_back().unwrap()
    }
}

#[test]
fn commit_without_discharge_credit_rolls_back_on_timeout() {
    let mut broker = MockBroker::new();
    let commit_result = broker.begin_commit(Outcome::Accept, |_| {});
    broker.accept_declare(1);
    assert!(commit_result.get_result().is_none());
    broker.advance_clock(REQUEST_TIMEOUT);
    let response = commit_result.get_result();
    assert!(
        matches!(response, Some(Err(CommitError::RolledBack(Error::TimedOut(_))))),
        "{response:?}"
    );
}

#[test]
fn send_waits_while_session_window_is_zero() {
    let mut broker = MockBroker::new();
    let (link, _) = broker.client.open_link(Terminus::Target(create_queue()), None).unwrap();
    let channel = broker.accept_attach(0, 100, |_| {});
    assert!(broker.client.poll_send_credit(link, Waker::noop()).is_pending());
    broker.send_flow(channel, 1, 0, 100);
    assert!(broker.client.poll_send_credit(link, Waker::noop()).is_ready());
}

#[test]
fn oversized_message_fails_without_blocking_next_send() {
    let mut broker = MockBroker::new();
    let (link, _) = broker.client.open_link(Terminus::Target(create_queue()), None).unwrap();
    broker.accept_attach(100, 100, |attach| attach.max_message_size = Some(10));
    let [oversized, within_limit] =
        [11, 10].map(|size| (broker.client).send_payload(link, SendRequest::new(vec![0; size])));
    assert!(matches!(
        oversized.unwrap().get_result(),
        Some(Err(Error::LimitExceeded { limit: 10, .. }))
    ));
    assert!(within_limit.unwrap().get_result().is_none());
    assert_eq!(broker.receive_frames().len(), 1);
}

#[test]
fn commit_fails_when_coordinator_lacks_capability() {
    for missing_index in 0..3 {
        let mut offered = vec![
            TxnCapability::LocalTransactions,
            TxnCapability::MultiTxnsPerSsn,
            TxnCapability::MultiSsnsPerTxn,
        ];
        offered.remove(missing_index);
        let mut broker = MockBroker::new();
        let commit_result = broker.begin_commit(Outcome::Accept, |_| {});
        broker.accept_attach(100, 100, |attach| {
            let capabilities = Some(offered.into());
            let target = TargetArchetype::Coordinator(Coordinator { capabilities });
            attach.target = Some(Box::new(target));
        });
        assert!(matches!(
            commit_result.get_result(),
            Some(Err(CommitError::RolledBack(Error::Unsupported(_))))
        ));
    }
}

#[test]
fn dead_lettering_succeeds_only_after_broker_confirmation() {
    let reject = || Outcome::Reject("bad".to_owned());

    let commit_result = MockBroker::new().begin_commit(reject(), MockBroker::fail_over);
    assert!(matches!(commit_result.get_result(), Some(Err(CommitError::RolledBack(_)))));

    for is_disconnected in [true, false] {
        let mut broker = MockBroker::new();
        let commit_result = broker.begin_commit(reject(), |_| {});
        let channel = broker.accept_declare(100);
        if is_disconnected {
            broker.client.on_disconnected(&Error::TimedOut("a test"));
        } else {
            broker.send_disposition(channel, 1, Outcome::Accept.to_delivery_state());
        }
        match commit_result.get_result().unwrap() {
            Ok(()) => assert!(!is_disconnected),
            Err(error) => {
                assert!(is_disconnected && matches!(error, CommitError::OutcomeUnknown(_)))
            }
        }
    }
}

#[test]
fn prefetch_buffer_over_byte_limit_is_released() {
    let mut broker = MockBroker::new();
    let id = broker.open_consumer(Terminus::Source(create_selection()));
    for _ in 0..300 {
        broker.receive_message(id, 1, ReceiveMode::Blocking);
    }
    broker.receive_frames();
    for _ in 0..100 {
        broker.deliver_message(MIB - 100);
        let super::link::LinkKind::Receiver(receiver) =
            &broker.client.manager.links.get(id).unwrap().kind
        else {
            unreachable!()
        };
        let buffered_bytes: usize = receiver.prefetch_buffer().map(|message| message.size()).sum();
        assert!(buffered_bytes < 40 * MIB, "{buffered_bytes}");
    }
    let (count, credit) = (broker.receive_frames().into_iter())
        .find_map(|output| match output {
            (_, Performative::Flow(flow)) if flow.drain => {
                flow.delivery_count.zip(flow.link_credit)
            }
            _ => None,
        })
        .unwrap();
    broker.send_flow(0, 100, count + credit, 0);
    let Some((_, Performative::Disposition(disposition))) =
        broker.receive_frames().into_iter().next()
    else {
        panic!("expected a disposition frame");
    };
    assert!(matches!(disposition.state, Some(DeliveryState::Released(_))));
    assert_eq!((disposition.first, disposition.last), (300, Some(399)));
}

#[test]
fn browser_credit_is_low_initially_and_for_large_messages() {
    let mut broker = MockBroker::new();
    let link = broker.open_consumer(Terminus::Browser(create_selection()));
    let mut credits = Vec::new();
    for _ in 0..5 {
        let result = (broker.client).poll_message(link, 0, Waker::noop(), ReceiveMode::Drain);
        assert!(matches!(result, Poll::Pending));
        credits.push(broker.get_granted_credit());
        broker.client.unregister_waiter(link, Some(0));
        for _ in 0..credits[credits.len() - 1].min(20) {
            broker.deliver_message(MIB - 100);
            broker.client.dequeue_message(link).unwrap().unwrap();
        }
        assert!(credits.iter().all(|&credit| credit <= 16), "{credits:?}");
    }
    assert_eq!(credits, [8, 8, 16, 16, 16]);
}

#[test]
fn cancelled_send_waker_is_dropped_while_offline() {
    struct Task;
    #[expect(clippy::manual_noop_waker, reason = "the test counts references to the waker")]
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    let mut broker = MockBroker::new();
    let (link, _) = broker.client.open_link(Terminus::Target(create_queue()), None).unwrap();
    broker.client.on_disconnected(&Error::TimedOut("a test"));
    let task = Arc::new(Task);
    assert!((broker.client.poll_send_credit(link, &task.clone().into())).is_pending());
    broker.advance_clock(Duration::from_secs(2));
    broker.client.manager.effects.wakers.clear();
    assert_eq!(Arc::strong_count(&task), 1);
}

#[test]
fn consumer_reports_remote_detaches_and_fails_at_limit() {
    let mut broker = MockBroker::new();
    let link = broker.open_consumer(Terminus::Source(create_selection()));
    for detach_count in 1..=5 {
        if detach_count > 1 {
            broker.accept_attach(100, 0, |_| {});
        }
        assert!(broker.client.dequeue_message(link).is_ok());
        broker.send_frame(0, Performative::End(End { error: None }), &[]);
        assert_eq!(broker.client.manager.effects.errors.len(), detach_count);
    }
    assert!(matches!(broker.receive_frames()[..], [(_, Performative::End(_))]));
    assert!(broker.client.dequeue_message(link).is_err());
}

#[test]
fn artemis_credit_after_release_waits_for_fence() {
    let mut broker = MockBroker::with_product(Product::Artemis);
    let id = broker.open_consumer(Terminus::Source(create_selection()));
    let key = broker.receive_message(id, 1, ReceiveMode::Blocking);
    broker.receive_frames();
    broker.client.manager.settle([(key, Outcome::Release)]);
    let _ = (broker.client).poll_message(id, 0, Waker::noop(), ReceiveMode::Blocking);

    // This discards all earlier frames, so any credit below was granted after the fence.
    broker.accept_attach(100, 0, |_| {});
    let is_credit =
        |frame: &_| matches!(frame, (0, Performative::Flow(flow)) if flow.link_credit == Some(1));
    assert!(broker.receive_frames().iter().any(is_credit));
}

#[test]
fn artemis_receives_heartbeats_until_end_response() {
    let mut broker = MockBroker::with_product(Product::Artemis);
    let id = broker.open_consumer(Terminus::Source(create_selection()));
    broker.client.manager.release(id);
    let (_, detach) = broker.receive_frames().pop().unwrap();
    broker.send_frame(0, detach, &[]);
    let (_, end) = broker.receive_frames().pop().unwrap();
    broker.advance_clock(Duration::ZERO);
    assert!(!broker.client.manager.effects.endpoint.poll_transmit().split().is_empty());
    broker.send_frame(0, end, &[]);
    broker.advance_clock(Duration::ZERO);
    assert!(broker.client.manager.effects.endpoint.poll_transmit().is_empty());
}
