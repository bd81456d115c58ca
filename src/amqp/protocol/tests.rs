//! A client endpoint and a server endpoint that exchange bytes in memory.

use std::time::{Duration, Instant};

use fe2o3_amqp_types::definitions::{AmqpError, ErrorCondition, Handle, LinkError, Role};
use fe2o3_amqp_types::messaging::{Accepted, DeliveryState, Rejected, Source};
use fe2o3_amqp_types::performatives::Flow;
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit};
use fe2o3_amqp_types::transaction::TransactionId;

use super::*;
use crate::amqp::codec::errors::create_amqp_error;
use crate::amqp::codec::frame::{FrameType, write_frame};
use crate::amqp::codec::value::create_symbol_array;
use crate::error::Error;

const LIMITS: EndpointLimits = EndpointLimits {
    max_frame_bytes: 512,
    max_sessions: 4,
    max_links: 4,
    max_message_bytes: 10_000,
    max_reassembly_bytes: 10_000,
    handshake_timeout: Duration::from_secs(5),
    idle_timeout: Duration::from_secs(60),
};
const ACCEPTED: DeliveryState = DeliveryState::Accepted(Accepted {});

struct EndpointPair {
    client: Endpoint,
    server: Endpoint,
    now: Instant,
}

/// Delivers the output one byte at a time, so that every test covers incomplete frames.
fn transfer_output(source: &mut Endpoint, target: &mut Endpoint, now: Instant) -> Vec<Event> {
    let mut events = Vec::new();
    for byte in source.poll_transmit().split() {
        target.handle_input(&[byte], now);
        events.extend(std::iter::from_fn(|| target.poll_event()));
    }
    events
}

impl EndpointPair {
    fn new(mechanism: &str, response: Option<&[u8]>) -> Self {
        let now = Instant::now();
        let credentials = SaslInit {
            mechanism: mechanism.into(),
            initial_response: response.map(|response| response.to_vec().into()),
            hostname: None,
        };
        let mut server = Endpoint::new_server(LIMITS, now);
        server.offer_mechanisms(create_symbol_array(["PLAIN"]));
        Self {
            client: Endpoint::new_client(LIMITS, credentials, create_open("client"), now),
            server,
            now,
        }
    }

    fn start_authentication() -> Self {
        let mut pair = Self::new("PLAIN", Some(b"\0user\0password"));
        pair.send_to_server();
        pair.send_to_client();
        let [Event::AuthenticationRequested(Some(init))] = &pair.send_to_server()[..] else {
            panic!("expected credentials");
        };
        assert_eq!(&init.initial_response.as_ref().unwrap()[..], b"\0user\0password");
        pair
    }

    fn open() -> Self {
        let mut pair = Self::start_authentication();
        pair.server.complete_authentication(SaslCode::Ok);
        pair.send_to_client();
        assert!(
            matches!(&pair.send_to_server()[..], [Event::Opened(open)] if open.container_id == "client")
        );
        pair.server.send_open(create_open("server"));
        assert!(matches!(pair.send_to_client()[..], [Event::Opened(_)]));
        pair
    }

    fn send_to_server(&mut self) -> Vec<Event> {
        transfer_output(&mut self.client, &mut self.server, self.now)
    }

    fn send_to_client(&mut self) -> Vec<Event> {
        transfer_output(&mut self.server, &mut self.client, self.now)
    }

    /// Returns the client's sending link and the server's receiving link, which has `credit`.
    fn attach_sender(&mut self, session: SessionId, name: &str, credit: u32) -> (LinkId, LinkId) {
        let attach = create_attach(name.to_owned(), Role::Sender);
        let sender = self.client.attach_link(session, attach.clone()).unwrap();
        let Some(Event::LinkRequested { link: receiver, .. }) = self.send_to_server().pop() else {
            panic!("expected a link request");
        };
        self.server.accept_link(receiver, attach).unwrap();
        self.server.send_flow(receiver, FlowRequest { credit, ..FlowRequest::default() });
        self.send_to_client();
        (sender, receiver)
    }

    fn open_with_link(credit: u32) -> (Self, LinkId, LinkId) {
        let mut pair = Self::open();
        let session = pair.client.begin_session().unwrap();
        let (sender, receiver) = pair.attach_sender(session, "link", credit);
        (pair, sender, receiver)
    }

    fn receive_delivery(&mut self) -> Delivery {
        match self.send_to_server().pop() {
            Some(Event::Delivery { delivery, .. }) => delivery,
            event => panic!("expected a delivery, got {event:?}"),
        }
    }

    /// Writes a flow frame for the server, which itself never restricts its window.
    fn set_server_window(
        &mut self,
        received_count: u32,
        window: u32,
        link_credit: Option<u32>,
    ) -> Vec<Event> {
        let flow = Flow {
            next_incoming_id: Some(received_count),
            incoming_window: window,
            next_outgoing_id: 0,
            outgoing_window: 0,
            handle: link_credit.map(|_| Handle(0)),
            delivery_count: link_credit.map(|_| 0),
            link_credit,
            available: None,
            drain: false,
            echo: false,
            properties: None,
        };
        write_frame(self.server.poll_transmit(), FrameType::Amqp, 0, &flow, &[]);
        self.send_to_client()
    }
}

#[track_caller]
fn assert_violation(events: &[Event], expected: impl Into<ErrorCondition>) {
    let Some(Event::Closed(CloseReason::Violation(error))) = events.last() else {
        panic!("expected a violation, got {events:?}");
    };
    assert_eq!(error.condition, expected.into());
}

#[test]
fn failed_authentication_closes_both_endpoints() {
    let mut pair = EndpointPair::start_authentication();
    pair.server.complete_authentication(SaslCode::Auth);
    for event in [pair.server.poll_event(), pair.send_to_client().pop()] {
        assert!(matches!(
            event,
            Some(Event::Closed(CloseReason::AuthenticationFailed(SaslCode::Auth)))
        ));
    }
}

#[test]
fn client_with_unoffered_mechanism_sends_no_credentials() {
    let mut pair = EndpointPair::new("EXTERNAL", None);
    pair.send_to_server();
    assert!(matches!(pair.send_to_client()[..], [Event::Closed(CloseReason::MechanismNotOffered)]));
    assert!(pair.client.poll_transmit().is_empty());
}

#[test]
fn server_responds_to_unsupported_or_rejected_header_with_sasl_header() {
    for header in [&b"GET / HT"[..], b"AMQP\0\0\x09\x01", b"AMQP\0\x01\0\0"] {
        let EndpointPair { mut server, now, .. } = EndpointPair::new("PLAIN", None);
        server.handle_input(header, now);
        if let Some(Event::AuthenticationRequested(None)) = server.poll_event() {
            server.complete_authentication(SaslCode::Auth);
        }
        assert_eq!(&server.poll_transmit()[..], b"AMQP\x03\x01\0\0");
        assert_eq!(server.poll_timeout(), None);
    }
}

#[test]
fn incomplete_handshake_times_out_despite_input() {
    let EndpointPair { mut server, now, .. } = EndpointPair::new("PLAIN", None);
    server.handle_input(b"AM", now + LIMITS.handshake_timeout / 2);
    assert_eq!(server.poll_timeout(), Some(now + LIMITS.handshake_timeout));
    server.handle_timeout(now + LIMITS.handshake_timeout);
    assert!(matches!(server.poll_event(), Some(Event::Closed(CloseReason::HandshakeTimeout))));
}

#[test]
fn heartbeats_prevent_idle_timeout_until_they_stop() {
    let mut pair = EndpointPair::open();
    for _ in 0..20 {
        pair.now = pair.client.poll_timeout().unwrap();
        pair.client.handle_timeout(pair.now);
        pair.server.handle_timeout(pair.now);
        assert!(pair.send_to_server().is_empty() && pair.send_to_client().is_empty());
    }
    pair.server.handle_timeout(pair.now + LIMITS.idle_timeout);
    assert!(matches!(pair.server.poll_event(), Some(Event::Closed(CloseReason::IdleTimeout))));
    assert!(matches!(pair.send_to_client()[..], [Event::Closed(CloseReason::Remote(Some(_)))]));
}

#[test]
fn multi_frame_delivery_retains_payload_and_transaction() {
    let (mut pair, sender, receiver) = EndpointPair::open_with_link(1);
    let payload: Vec<u8> = (0..5000).map(|index| index as u8).collect();
    let transaction = TransactionId::from(vec![7; 32]);
    pair.client.send_delivery(sender, &payload, Some(transaction.clone()), false).unwrap();
    let delivery = pair.receive_delivery();
    assert_eq!(delivery.payload, Ok(payload));
    assert!(
        matches!(delivery.state, Some(DeliveryState::TransactionalState(state)) if state.txn_id == transaction)
    );
    assert_eq!(pair.server.get_credit(receiver), 0);
    assert_eq!(pair.client.send_delivery(sender, b"", None, false), None);
}

#[test]
fn oversized_delivery_is_discarded_and_link_remains_usable() {
    let (mut pair, sender, _) = EndpointPair::open_with_link(2);
    pair.client.send_delivery(sender, &[0; 20_000], None, false).unwrap();
    assert_eq!(pair.receive_delivery().payload, Err(PayloadError::TooLarge { size: 20_000 }));
    pair.client.send_delivery(sender, &[0; 10_000], None, true).unwrap();
    assert_eq!(pair.receive_delivery().payload, Ok(vec![0; 10_000]));
}

#[test]
fn exhausted_session_window_blocks_delivery_until_it_reopens() {
    let (mut pair, sender, _) = EndpointPair::open_with_link(2);
    pair.set_server_window(0, 2, None);
    pair.client.send_delivery(sender, &[1; 1500], None, false).unwrap();
    assert!(pair.send_to_server().is_empty());
    assert!(pair.client.has_blocked_delivery(sender) && !pair.client.can_send(sender));
    assert!(
        matches!(pair.set_server_window(2, 10, None)[..], [Event::Flow { link, .. }] if link == sender)
    );
    assert_eq!(pair.receive_delivery().payload, Ok(vec![1; 1500]));
    assert!(pair.client.can_send(sender));
}

#[test]
fn transfer_beyond_credit_closes_connection() {
    let (mut pair, sender, _) = EndpointPair::open_with_link(0);
    pair.set_server_window(0, 10, Some(1));
    pair.client.send_delivery(sender, b"", None, false).unwrap();
    assert_violation(&pair.send_to_server(), LinkError::TransferLimitExceeded);
}

#[test]
fn drain_discards_only_unused_credit() {
    let (mut pair, sender, receiver) = EndpointPair::open_with_link(0);
    pair.server.send_flow(receiver, FlowRequest { credit: 5, drain: true, ..Default::default() });
    pair.send_to_client();
    assert!(pair.client.is_draining(sender));
    pair.client.send_delivery(sender, b"a", None, true).unwrap();
    pair.client.complete_drain(sender);
    assert!(matches!(
        pair.send_to_server()[..],
        [Event::Delivery { .. }, Event::Flow { drained_credit: 4, .. }]
    ));
    assert_eq!((pair.client.get_credit(sender), pair.server.get_credit(receiver)), (0, 0));
}

#[test]
fn echo_request_receives_flow_response() {
    let (mut pair, _, receiver) = EndpointPair::open_with_link(0);
    pair.server.send_flow(receiver, FlowRequest { credit: 3, echo: true, ..Default::default() });
    pair.send_to_client();
    assert!(matches!(pair.send_to_server()[..], [Event::Flow { drained_credit: 0, .. }]));
    assert_eq!(pair.server.get_credit(receiver), 3);
}

#[test]
fn merged_disposition_is_split_by_link_and_reported_once() {
    let mut pair = EndpointPair::open();
    let session = pair.client.begin_session().unwrap();
    let (first, receiver) = pair.attach_sender(session, "first", 10);
    let (second, _) = pair.attach_sender(session, "second", 10);
    for link in [first, first, second] {
        pair.client.send_delivery(link, b"a", None, false).unwrap();
    }
    pair.send_to_server();
    for id in 0..3 {
        pair.server.update_incoming(receiver, id, ACCEPTED, true, false);
    }
    let output = pair.server.poll_transmit();
    assert_eq!(usize::from(output[3]), output.len(), "expected one frame");
    let runs: Vec<_> = (pair.send_to_client().into_iter())
        .map(|event| match event {
            Event::ReceiverDisposition { link, deliveries, .. } => (link, deliveries),
            event => panic!("expected a disposition, got {event:?}"),
        })
        .collect();
    assert_eq!(runs, [(first, 0..2), (second, 2..3)]);
    pair.server.update_incoming(
        receiver,
        IncomingRange { first: 0, last: 100 },
        ACCEPTED,
        true,
        false,
    );
    assert!(pair.send_to_client().is_empty());
}

#[test]
fn unsettled_outcome_is_settled_by_sender() {
    let (mut pair, sender, receiver) = EndpointPair::open_with_link(1);
    let id = pair.client.send_delivery(sender, b"a", None, false).unwrap();
    let incoming_id = pair.receive_delivery().id;
    let error = create_oversized_error();
    pair.server.update_incoming(
        receiver,
        incoming_id,
        Rejected { error: Some(error) }.into(),
        false,
        false,
    );
    assert!(matches!(
        pair.send_to_client()[..],
        [Event::ReceiverDisposition { is_settled: false, .. }]
    ));
    pair.client.update_outgoing(sender, id, None, true);
    assert!(
        matches!(pair.send_to_server()[..], [Event::SenderDisposition { deliveries, is_settled: true, .. }] if deliveries.contains(incoming_id))
    );
}

/// Returns an error that exceeds `max_frame_bytes`.
fn create_oversized_error() -> fe2o3_amqp_types::definitions::Error {
    fe2o3_amqp_types::definitions::Error::new(AmqpError::NotAllowed, "x".repeat(2000), None)
}

#[test]
fn rejected_link_reports_error_and_frees_its_handle() {
    let mut pair = EndpointPair::open();
    let session = pair.client.begin_session().unwrap();
    for _ in 0..2 * LIMITS.max_links {
        let id =
            pair.client.attach_link(session, create_attach("a".into(), Role::Receiver)).unwrap();
        let Some(Event::LinkRequested { link, .. }) = pair.send_to_server().pop() else {
            panic!("expected a link request");
        };
        pair.server.reject_link(link, create_amqp_error(AmqpError::NotFound, "no such node"));
        assert!(
            matches!(&pair.send_to_client()[..], [.., Event::LinkAttached { attach, .. }, Event::LinkDetached { error: Some(_), .. }] if attach.source.is_none())
        );
        pair.client.detach_link(id, true, None);
    }
}

#[test]
fn local_requests_beyond_limits_fail_without_output() {
    let mut pair = EndpointPair::open();
    let sessions = [(); LIMITS.max_sessions].map(|()| pair.client.begin_session().unwrap());
    let output_len = pair.client.get_output_len();
    assert!(matches!(pair.client.begin_session(), Err(Error::LimitExceeded { limit: 4, .. })));
    let mut attach = create_attach("a".into(), Role::Receiver);
    attach.source = Some(Box::new(Source::from("x".repeat(600))));
    assert!(matches!(
        pair.client.attach_link(sessions[0], attach),
        Err(Error::LimitExceeded { limit: 512, .. })
    ));
    assert_eq!(pair.client.get_output_len(), output_len);
}

#[test]
fn ended_session_reports_its_links_and_close_completes() {
    let mut pair = EndpointPair::open();
    let client_session = pair.client.begin_session().unwrap();
    let (sender, receiver) = pair.attach_sender(client_session, "link", 1);
    pair.client.end_session(client_session, None);
    assert!(!pair.client.can_send(sender));
    let Some(Event::SessionEnded { session, links, .. }) = pair.send_to_server().pop() else {
        panic!("expected the end of the session");
    };
    assert_eq!(links, [receiver]);
    pair.server.end_session(session, None);
    pair.server.close(None);
    assert!(matches!(
        pair.send_to_client()[..],
        [Event::SessionEnded { .. }, Event::Closed(CloseReason::Remote(None))]
    ));
}

#[test]
fn corrupted_input_never_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut violation_count = 0;
    for _ in 0..500 {
        let (mut pair, sender, _) = EndpointPair::open_with_link(5);
        pair.client.send_delivery(sender, &[0; 600], None, false).unwrap();
        let session = pair.client.begin_session().unwrap();
        pair.client.attach_link(session, create_attach("a".into(), Role::Receiver)).unwrap();
        pair.client.detach_link(sender, true, None);
        let output = pair.client.poll_transmit();
        for _ in 0..4 {
            let index = random.usize(..output.len());
            output[index] = random.u8(..);
        }
        violation_count +=
            usize::from(matches!(pair.send_to_server().pop(), Some(Event::Closed(_))));
    }
    assert!(violation_count > 0);
}
