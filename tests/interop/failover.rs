//! Connection failures at chosen points in the protocol.

use std::sync::mpsc;

use nookmq::{AckMode, CommitError, ConnectionFactory, Error, Message, RemoteError, Topic};

use crate::proxy::{DISCHARGE, DisconnectPoint, Proxy};
use crate::{
    ARTEMIS, NO_MESSAGES, TEST_TIMEOUT, browse_numbers, create_filled_queue, create_session,
    create_unique_queue, parse_number, receive_message,
};

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn interrupted_commit_distinguishes_rollback_from_unknown_outcome() {
    for (bytes, disconnect_point, is_outcome_unknown, is_committed) in [
        (&b"4242"[..], DisconnectPoint::Before, false, false),
        (&b"4242"[..], DisconnectPoint::After, false, false),
        (DISCHARGE, DisconnectPoint::Before, true, false),
        (DISCHARGE, DisconnectPoint::After, true, true),
    ] {
        let proxy = Proxy::start(ARTEMIS.port);
        let (input, output) =
            (create_filled_queue(&ARTEMIS.get_url(), 0..2), create_unique_queue());
        let worker = create_session(&proxy.url, AckMode::Transacted);
        let consumer = worker.create_consumer(&input).unwrap();
        assert_eq!(parse_number(&receive_message(&consumer)), 0);
        worker.send(&output, "4242").unwrap();
        proxy.disconnect_at(bytes, disconnect_point);

        let commit_error = worker.commit().unwrap_err();
        assert_eq!(
            matches!(commit_error, CommitError::OutcomeUnknown(_)),
            is_outcome_unknown,
            "{commit_error}"
        );
        assert_eq!(
            browse_numbers(&ARTEMIS.get_url(), &output),
            Vec::from_iter(is_committed.then_some(4242))
        );
        let mut remaining: Vec<_> = (u32::from(is_committed)..2)
            .map(|_| parse_number(&receive_message(&consumer)))
            .collect();
        remaining.sort();
        assert_eq!(remaining, Vec::from_iter(u32::from(is_committed)..2));
        worker.commit().unwrap();
        assert_eq!(browse_numbers(&ARTEMIS.get_url(), &input), NO_MESSAGES);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn delivery_before_disconnect_cannot_be_settled_after_reconnect() {
    for mode in [AckMode::Transacted, AckMode::Client] {
        let proxy = Proxy::start(ARTEMIS.port);
        let (input, output) =
            (create_filled_queue(&ARTEMIS.get_url(), 0..1), create_unique_queue());
        let worker = create_session(&proxy.url, mode);
        let (event_sender, event_receiver) = mpsc::channel();
        worker.connection().set_error_listener(move |error| drop(event_sender.send(error.clone())));
        let consumer = worker.create_consumer(&input).unwrap();
        let delivery = receive_message(&consumer);
        proxy.disconnect();
        let error = event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        assert!(matches!(error, Error::Remote(RemoteError::Disconnected(_))), "{error}");

        if mode == AckMode::Transacted {
            worker.send(&output, "1").unwrap();
            assert!(matches!(worker.commit(), Err(CommitError::RolledBack(_))));
            assert_eq!(browse_numbers(&ARTEMIS.get_url(), &output), NO_MESSAGES);
        } else {
            assert!(matches!(delivery.acknowledge(), Err(Error::Remote(_))));
        }
        assert_eq!(parse_number(&receive_message(&consumer)), 0);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn send_with_lost_confirmation_returns_outcome_unknown() {
    let (proxy, queue) = (Proxy::start(ARTEMIS.port), create_unique_queue());
    let producer = create_session(&proxy.url, AckMode::Auto).create_producer(&queue).unwrap();
    proxy.disconnect_at(b"4242", DisconnectPoint::After);
    let send_error = producer.send(Message::text("4242").with_duplicate_key("k")).unwrap_err();
    assert!(matches!(send_error.error(), Error::OutcomeUnknown(_)), "{send_error}");
    producer.send(send_error.into_message()).unwrap();
    assert_eq!(browse_numbers(&ARTEMIS.get_url(), &queue), [4242]);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn reconnect_restores_subscriptions_and_temporary_queues() {
    let proxy = Proxy::start(ARTEMIS.port);
    let (service, topic) =
        (create_unique_queue(), Topic::new(create_unique_queue().name()).unwrap());
    let factory = ConnectionFactory::from_url(&proxy.url).unwrap();
    let connection = factory.create_connection_with_client_id(service.name()).unwrap();
    let (event_sender, event_receiver) = mpsc::channel();
    connection.set_error_listener(move |_| event_sender.send(()).unwrap_or(()));
    connection.start().unwrap();
    let client = connection.create_session(AckMode::Auto).unwrap();
    let reply_queue = client.create_temporary_queue().unwrap();
    let replies = client.create_consumer(&reply_queue).unwrap();
    let subscriber = client.consumer(&topic).durable("news").create().unwrap();

    proxy.set_down(true);
    event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    let server = create_session(&ARTEMIS.get_url(), AckMode::Auto);
    server.send(&topic, "1").unwrap();
    proxy.set_down(false);

    // This send starts before the temporary queue has been recreated.
    client.send(&service, Message::text("2").with_reply_to(&reply_queue)).unwrap();
    server.reply(&receive_message(&server.create_consumer(&service).unwrap()), "3").unwrap();
    assert_eq!(
        (parse_number(&receive_message(&subscriber)), parse_number(&receive_message(&replies))),
        (1, 3)
    );
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn commit_times_out_and_close_succeeds_during_outage() {
    let (proxy, queue) = (Proxy::start(ARTEMIS.port), create_unique_queue());
    let worker = create_session(&format!("{}?request_timeout=5s", proxy.url), AckMode::Transacted);
    let (event_sender, event_receiver) = mpsc::channel();
    worker.connection().set_error_listener(move |_| event_sender.send(()).unwrap_or(()));
    worker.send(&queue, "1").unwrap();
    proxy.set_down(true);
    event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert!(matches!(worker.commit(), Err(CommitError::RolledBack(Error::TimedOut(_)))));
    worker.close().unwrap();
    assert_eq!(browse_numbers(&ARTEMIS.get_url(), &queue), NO_MESSAGES);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn error_listener_can_close_its_connection() {
    let proxy = Proxy::start(ARTEMIS.port);
    let session = create_session(&proxy.url, AckMode::Auto);
    let (consumer, connection) =
        (session.create_consumer(create_unique_queue()).unwrap(), session.connection());
    session.connection().set_error_listener(move |_| connection.close().unwrap());
    proxy.disconnect();
    assert!(matches!(consumer.receive_timeout(TEST_TIMEOUT), Err(Error::Closed(_))));
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn in_flight_message_is_marked_redelivered_after_malformed_frame() {
    for broker in [&*ARTEMIS, &*crate::CLASSIC] {
        let (proxy, queue) =
            (Proxy::start(broker.port), create_filled_queue(&broker.get_url(), 0..4));
        let session = create_session(&proxy.url, AckMode::Individual);
        let consumer = session.create_consumer(&queue).unwrap();
        let in_flight = [(); 3].map(|()| receive_message(&consumer));
        in_flight[1].acknowledge().unwrap();
        let (event_sender, event_receiver) = std::sync::mpsc::channel();
        (session.connection())
            .set_error_listener(move |error| drop(event_sender.send(error.clone())));
        proxy.inject_bytes(b"\xff\xff\xff\xff\x02\x00\x00\x00");
        event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        let redelivered = [(); 3].map(|()| receive_message(&consumer));
        let mut counts = redelivered.map(|item| (parse_number(&item), item.delivery_count()));
        counts.sort_unstable();
        assert_eq!(counts, [(0, 2), (2, 2), (3, 1)]);
    }
}
