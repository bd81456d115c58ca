//! Resource limits, timeouts, slow clients and shutdown.

use std::io::Write;
use std::thread;
use std::time::Duration;

use fe2o3_amqp_types::definitions::{AmqpError, ConnectionError};
use nookmq::{Message, ServerLimits};

use crate::common::{SECOND, wait_until};
use crate::raw_client::*;
use crate::server_fixture::*;

const HEARTBEAT: &[u8] = b"\0\0\0\x08\x02\0\0\0";

fn start_with_limits(limits: ServerLimits) -> ServerFixture {
    ServerFixture::with_server(|builder| builder.allow_anonymous().limits(limits))
}

/// Sends more than the socket buffers of a connection can hold, and returns the message count.
fn send_large_backlog(fixture: &ServerFixture) -> usize {
    let messages = vec![Message::bytes(vec![0; 100_000]); 400];
    fixture.send_locally(messages.clone());
    messages.len()
}

#[test]
fn socket_beyond_connection_limit_is_closed_until_one_is_released() {
    let fixture = start_with_limits(ServerLimits::new().connections(2));
    let (first, _second) = (fixture.connect(), fixture.connect());
    assert!(RawClient::connect(fixture.server.url()).read_to_end().is_empty());
    first.close();
    wait_until(|| fixture.server.connection_count() == 1);
    fixture.connect();
}

#[test]
fn session_beyond_limit_closes_connection() {
    let fixture = start_with_limits(ServerLimits::new().sessions(2));
    let mut client = fixture.connect();
    client.begin_session(1).unwrap();
    assert_condition(client.begin_session(2), AmqpError::ResourceLimitExceeded);
}

#[test]
fn link_beyond_limit_is_rejected_until_one_is_detached() {
    let fixture = start_with_limits(ServerLimits::new().links(2));
    let mut client = fixture.connect();
    let (first, _second) =
        (client.attach_sender(QUEUE).unwrap(), client.attach_receiver(QUEUE).unwrap());
    assert_condition(client.attach_receiver(QUEUE), AmqpError::ResourceLimitExceeded);
    client.detach_link(first, true).unwrap();
    assert!(client.attach_receiver(QUEUE).is_ok());
}

#[test]
fn transaction_beyond_limit_is_rejected_until_one_is_discharged() {
    let fixture = start_with_limits(ServerLimits::new().transactions(1));
    let mut client = fixture.connect();
    let coordinator = client.attach_coordinator();
    let first = client.declare_transaction(&coordinator).unwrap();
    assert_condition(client.declare_transaction(&coordinator), AmqpError::ResourceLimitExceeded);
    client.discharge_transaction(&coordinator, &first, false).unwrap();
    assert!(client.declare_transaction(&coordinator).is_ok());
}

#[test]
fn oversized_or_malformed_frame_closes_connection() {
    let fixture = start_with_limits(ServerLimits::new().frame_size(1024));
    for frame in
        [&b"\0\0\x04\x01\x02\0\0\0"[..], b"\0\0\0\x0a\x02\0\0\0\xff\xff", b"\0\0\0\x01\x02\0\0\0"]
    {
        let mut client = fixture.connect();
        client.stream.write_all(frame).unwrap();
        assert_condition(client.wait_for_close(), ConnectionError::FramingError);
    }
}

#[test]
fn incomplete_handshake_is_closed_after_timeout() {
    let fixture =
        start_with_limits(ServerLimits::new().handshake_timeout(Duration::from_millis(50)));
    for input in [&b""[..], b"AMQ", SASL_HEADER, AMQP_HEADER] {
        let mut client = RawClient::connect(fixture.server.url());
        client.stream.write_all(input).unwrap();
        client.read_to_end();
    }
    wait_until(|| fixture.server.connection_count() == 0);
}

#[test]
fn silent_client_is_closed_and_returns_its_messages() {
    let fixture = start_with_limits(ServerLimits::new().idle_timeout(2 * SECOND));
    fixture.send_locally(["a"]);
    let mut client = fixture.connect();
    let link = client.attach_receiver(QUEUE).unwrap();
    assert_eq!(client.drain_texts(&link), ["a"]);
    assert_condition(client.wait_for_close(), AmqpError::ResourceLimitExceeded);
    wait_until(|| fixture.get_queue_stats().in_flight == 0);
    assert_eq!(fixture.receive_all_texts(), ["a"]);
}

#[test]
fn stalled_client_does_not_block_other_consumers() {
    let fixture = ServerFixture::new();
    let message_count = send_large_backlog(&fixture);
    let mut stalled = fixture.connect();
    let stalled_link = stalled.attach_receiver(QUEUE).unwrap();
    stalled.grant_credit(&stalled_link, 10_000);
    wait_until(|| fixture.get_queue_stats().in_flight > 0);

    let mut client = fixture.connect();
    let link = client.attach_receiver(QUEUE).unwrap();
    assert!(client.drain_link(&link).len() > message_count / 2);
}

#[test]
fn client_that_only_sends_heartbeats_is_closed_and_returns_its_messages() {
    let fixture = start_with_limits(ServerLimits::new().idle_timeout(2 * SECOND));
    let message_count = send_large_backlog(&fixture);
    let mut client = fixture.connect();
    let link = client.attach_receiver(QUEUE).unwrap();
    client.grant_credit(&link, 10_000);
    wait_until(|| client.stream.write_all(HEARTBEAT).is_err());
    wait_until(|| fixture.get_queue_stats().in_flight == 0);
    assert_eq!(fixture.receive_all(QUEUE).len(), message_count);
}

#[test]
fn shutdown_closes_connections_and_requeues_their_messages() {
    let ServerFixture { server, broker, .. } = {
        let fixture = ServerFixture::new();
        fixture.send_locally(["a"]);
        fixture
    };
    let mut client = RawClient::open_anonymous(server.url());
    let link = client.attach_receiver(QUEUE).unwrap();
    assert_eq!(client.drain_texts(&link), ["a"]);
    let shutdown = thread::spawn(move || server.shutdown());
    assert_condition(client.wait_for_close(), ConnectionError::ConnectionForced);
    drop(client);
    shutdown.join().unwrap();
    let stats = broker.queue_stats(crate::common::create_queue(QUEUE)).unwrap();
    assert_eq!((stats.depth(), stats.in_flight, stats.consumers), (1, 0, 0));
}
