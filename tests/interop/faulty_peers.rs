//! Unreachable, unresponsive and malformed peers. The peers are scripted, so no broker is needed.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::sync::mpsc;
use std::thread;

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::performatives::Performative;
use nookmq::{AckMode, ConnectionFactory, Error, RemoteError, Topic};

use crate::{TEST_TIMEOUT, create_unique_queue, find_free_port};

fn encode_frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&(8 + body.len() as u32).to_be_bytes()[..], &[2, kind, 0, 0], body].concat()
}

/// Returns the bytes that a broker sends, up to and including its open frame.
fn encode_handshake() -> Vec<u8> {
    [
        b"AMQP\x03\x01\x00\x00".to_vec(),
        encode_frame(1, b"\x00\x53\x40\xc0\x0c\x01\xa3\x09ANONYMOUS"),
        encode_frame(1, b"\x00\x53\x44\xc0\x03\x01\x50\x00"),
        b"AMQP\x00\x01\x00\x00".to_vec(),
        encode_frame(0, b"\x00\x53\x10\xc0\x04\x01\xa1\x01b"),
    ]
    .concat()
}

/// Starts a peer that writes `initial_bytes`, then the bytes from the channel, and ignores its
/// input.
fn spawn_peer(initial_bytes: Vec<u8>, options: &str) -> (ConnectionFactory, mpsc::Sender<Vec<u8>>) {
    let (factory, bytes_sender, _) = spawn_recording_peer(initial_bytes, options);
    (factory, bytes_sender)
}

/// Like `spawn_peer`. The thread returns all bytes from the client once the client disconnects.
fn spawn_recording_peer(
    initial_bytes: Vec<u8>,
    options: &str,
) -> (ConnectionFactory, mpsc::Sender<Vec<u8>>, thread::JoinHandle<Vec<u8>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("amqp://{}?reconnect_timeout=0s&{options}", listener.local_addr().unwrap());
    let (bytes_sender, bytes_receiver) = mpsc::channel();
    let peer_thread = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        for bytes in [initial_bytes].into_iter().chain(bytes_receiver) {
            let _ = socket.write_all(&bytes);
        }
        let mut client_bytes = Vec::new();
        let _ = socket.read_to_end(&mut client_bytes);
        client_bytes
    });
    (ConnectionFactory::from_url(url).unwrap(), bytes_sender, peer_thread)
}

fn assert_contains(error: impl ToString, expected_text: &str) {
    let text = error.to_string();
    assert!(text.contains(expected_text), "{text}");
}

#[test]
fn unreachable_broker_error_has_addresses_and_omits_password() {
    let (one, two) = (find_free_port(), find_free_port());
    let url = format!("amqp://me:secret@127.0.0.1:{one}?failover=127.0.0.1:{two}");
    let factory = ConnectionFactory::from_url(url).unwrap();
    let error = factory.create_connection().unwrap_err();
    assert!(matches!(error, Error::Remote(RemoteError::Unreachable(_))));
    assert_contains(&error, &format!("127.0.0.1:{one}: "));
    assert_contains(&error, &format!("127.0.0.1:{two}: "));
    assert!(!format!("{error} {error:?} {factory:?}").contains("secret"));
}

#[test]
fn password_with_nul_is_rejected_before_connecting() {
    let url = format!("amqp://me:se%00cret@127.0.0.1:{}", find_free_port());
    let factory = ConnectionFactory::from_url(url).unwrap();
    assert_contains(factory.create_connection().unwrap_err(), "NUL");
}

#[test]
fn openwire_url_error_suggests_amqp() {
    assert_contains(ConnectionFactory::from_url("tcp://127.0.0.1:1").unwrap_err(), "amqp://");
}

#[test]
fn invalid_url_error_omits_password() {
    let error = ConnectionFactory::from_url("amqp://me:sec/ret@127.0.0.1").unwrap_err();
    assert_contains(&error, "%2F");
    assert!(!format!("{error:?}").contains("sec/"));
}

#[test]
fn non_amqp_peer_fails_connection() {
    let (factory, _) = spawn_peer(b"HTTP/1.1 400\r\n".to_vec(), "");
    assert_contains(factory.create_connection().unwrap_err(), "does not respond with AMQP 1.0");
}

#[test]
fn connect_to_unresponsive_peer_times_out() {
    let (factory, _) = spawn_peer(Vec::new(), "connect_timeout=500ms");
    assert_contains(factory.create_connection().unwrap_err(), "within connect_timeout");
}

#[test]
fn send_without_response_times_out_and_returns_message() {
    for mode in [AckMode::Auto, AckMode::Transacted] {
        let (factory, _) = spawn_peer(encode_handshake(), "request_timeout=100ms");
        let session = factory.create_session(mode).unwrap();
        let (error, message) =
            session.send(create_unique_queue(), "body").unwrap_err().into_parts();
        assert!(matches!(error, Error::TimedOut(_)), "{error}");
        assert_eq!(message.as_text(), Some("body"));
    }
}

const CLOSE: &[u8] = b"\x00\x53\x18";

/// Returns the body of the client's last frame, which must be a close frame.
fn get_close_frame(peer_thread: thread::JoinHandle<Vec<u8>>) -> String {
    let client_bytes = peer_thread.join().unwrap();
    let start = client_bytes.windows(3).position(|part| part == CLOSE);
    let close = &client_bytes[start.expect("no close frame was sent")..];
    assert!(
        client_bytes.ends_with(&encode_frame(0, close)),
        "bytes were sent after the close frame"
    );
    String::from_utf8_lossy(close).into_owned()
}

/// Sends `bytes` after the handshake. Returns the connection's error and the client's close frame.
fn run_until_connection_error(bytes: Vec<u8>, options: &str) -> (Error, String) {
    let (factory, bytes_sender, peer_thread) = spawn_recording_peer(encode_handshake(), options);
    let connection = factory.create_connection().unwrap();
    let (event_sender, event_receiver) = mpsc::channel();
    connection.set_error_listener(move |error| drop(event_sender.send(error.clone())));
    bytes_sender.send(bytes).unwrap();
    drop(bytes_sender);
    let error = event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert_contains(connection.create_session(AckMode::Auto).unwrap_err(), &error.to_string());
    (error, get_close_frame(peer_thread))
}

#[test]
fn idle_timeout_reports_error_and_sends_close() {
    let (error, close) = run_until_connection_error(Vec::new(), "idle_timeout=2s");
    assert_contains(error, "idle_timeout");
    assert_contains(close, "amqp:resource-limit-exceeded");
}

#[test]
fn remote_close_is_confirmed_without_error_condition() {
    let (error, close) =
        run_until_connection_error(encode_frame(0, &[CLOSE, b"\x45"].concat()), "");
    assert_contains(error, "the broker closed it");
    assert!(!close.contains("amqp:"), "{close}");
}

#[test]
fn frame_before_open_closes_with_illegal_state() {
    let before_open = &encode_handshake()[..encode_handshake().len() - 17];
    let (factory, _, peer_thread) =
        spawn_recording_peer([before_open, &encode_frame(0, b"\x00\x53\x17\x45")].concat(), "");
    assert_contains(factory.create_connection().unwrap_err(), "before the open frame");
    assert_contains(get_close_frame(peer_thread), "amqp:illegal-state");
}

#[test]
fn frame_on_unopened_channel_closes_with_illegal_state() {
    let (error, close) = run_until_connection_error(encode_frame(0, b"\x00\x53\x17\x45"), "");
    assert_contains(close, "amqp:illegal-state");
    assert!(matches!(error, Error::Remote(RemoteError::Malformed(_))), "{error}");
    assert_contains(error, "channel 0 has no session");
}

#[test]
fn disconnect_with_final_bytes_is_detected_immediately() {
    for _ in 0..50 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let peer = thread::spawn(move || {
            let (mut socket, _) = listener.accept().unwrap();
            socket.write_all(&encode_handshake()).unwrap();
            socket
        });
        let url = format!("amqp://{address}?reconnect_timeout=0s&idle_timeout=1h");
        let connection = ConnectionFactory::from_url(url).unwrap().create_connection().unwrap();
        let (event_sender, event_receiver) = mpsc::channel();
        connection.set_error_listener(move |error| drop(event_sender.send(error.clone())));
        let mut socket = peer.join().unwrap();
        socket.write_all(&encode_frame(0, b"")).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        assert_contains(event_receiver.recv_timeout(TEST_TIMEOUT).unwrap(), "closed the socket");
    }
}

#[test]
fn empty_sasl_frame_fails_connection() {
    let (factory, _) = spawn_peer([&encode_handshake()[..8], &encode_frame(1, b"")].concat(), "");
    assert_contains(factory.create_connection().unwrap_err(), "SASL frame is empty");
}

#[test]
fn malformed_or_oversized_frame_closes_connection_with_cause() {
    let nested = [&b"\x00\x53\x10"[..], &b"\x00\x44".repeat(100_000), b"\x40"].concat();
    for (bytes, expected_text) in [
        (b"\xff\xff\xff\xff\x02\x00\x00\x00".to_vec(), "exceeds the negotiated limit"),
        (b"\x00\x00\x00\x04\x02\x00\x00\x00".to_vec(), "header is not valid"),
        (encode_frame(0, &nested), "nest deeper than 32"),
        (encode_frame(0, b"\x00\x53\x13\xd0\xff\xff\xff\xff\xff\xff\xff\xff"), "truncated"),
        (encode_frame(0, b"\x00\x53\x13\xc0\x00"), "truncated"),
        (encode_frame(0, b"\x00\x53\x7f\x45"), "wrong type"),
    ] {
        let (error, close) = run_until_connection_error(bytes, "");
        assert_contains(close, "amqp:connection:framing-error");
        assert!(matches!(error, Error::Remote(RemoteError::Malformed(_))), "{error}");
        assert_contains(error, expected_text);
    }
}

#[test]
fn failed_reconnection_reaches_error_listener() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("amqp://{}", listener.local_addr().unwrap());
    let peer = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(&encode_handshake()).unwrap();
        (listener, socket)
    });
    let connection = ConnectionFactory::from_url(url).unwrap().create_connection().unwrap();
    let (event_sender, event_receiver) = mpsc::channel();
    connection.set_error_listener(move |error| drop(event_sender.send(error.clone())));
    let (listener, socket) = peer.join().unwrap();
    drop(socket);
    let error = event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert!(matches!(error, Error::Remote(RemoteError::Disconnected(_))), "{error}");
    for _ in 0..2 {
        drop(listener.accept().unwrap());
        let error = event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        assert!(matches!(error, Error::Remote(RemoteError::Unreachable(_))), "{error}");
    }
}

/// Starts a peer that confirms every attach with the requested terminus, as RabbitMQ does even if
/// it ignores parts of that terminus.
fn spawn_echoing_peer() -> ConnectionFactory {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("amqp://{}?reconnect_timeout=0s", listener.local_addr().unwrap());
    thread::spawn(move || -> std::io::Result<()> {
        let (mut socket, _) = listener.accept()?;
        socket.write_all(&encode_handshake())?;
        loop {
            let mut header = [0; 8];
            socket.read_exact(&mut header)?;
            if header.starts_with(b"AMQP") {
                continue;
            }
            let frame_size = u32::from_be_bytes(header[..4].try_into().unwrap());
            let mut body = vec![0; frame_size as usize - header.len()];
            socket.read_exact(&mut body)?;
            let Ok(mut performative) = serde_amqp::from_slice(&body) else { continue };
            match &mut performative {
                Performative::Begin(begin) => {
                    begin.remote_channel = Some(u16::from_be_bytes([header[6], header[7]]))
                }
                Performative::Attach(attach) => attach.role = Role::Sender,
                Performative::Open(_) | Performative::Flow(_) => continue,
                _ => {}
            }
            let mut response = encode_frame(0, &serde_amqp::to_vec(&performative).unwrap());
            response[6..8].copy_from_slice(&header[6..]);
            socket.write_all(&response)?;
        }
    });
    ConnectionFactory::from_url(url).unwrap()
}

#[test]
fn unknown_broker_supports_only_unfiltered_queue_consumers() {
    let session = spawn_echoing_peer().create_session(AckMode::Auto).unwrap();
    let queue = create_unique_queue();
    session.create_consumer(&queue).unwrap();
    for result in [
        session.create_browser(&queue).map(drop),
        session.create_consumer(Topic::new("news").unwrap()).map(drop),
        session.create_consumer_with_selector(&queue, "n = 1").map(drop),
    ] {
        assert!(matches!(result, Err(Error::Unsupported(_))), "{result:?}");
    }
}
