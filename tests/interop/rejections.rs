//! Operations that a broker rejects or does not support.

use std::sync::mpsc;
use std::time::Duration;

use nookmq::{
    AckMode, Capacity, CommitError, ConnectionFactory, DeliveryMode, Error, FactorySettings,
    Message, Queue, RemoteError, Topic,
};

use crate::jvm::get_build_output;
use crate::{
    ARTEMIS, CLASSIC, NO_MESSAGES, TEST_TIMEOUT, TLS_PORT, browse_numbers, create_filled_queue,
    create_session, create_unique_queue, parse_number, receive_message,
};

fn create_test_connection(url: &str) -> Result<nookmq::Connection, Error> {
    ConnectionFactory::from_url(url)?.create_connection()
}

fn create_queue_with_prefix(prefix: &str) -> Queue {
    Queue::new(format!("{prefix}.{}", create_unique_queue().name())).unwrap()
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn password_is_verified_and_omitted_from_errors() {
    let port = ARTEMIS.port;
    create_test_connection(&format!("amqp://alice:s3cr%2Ft@127.0.0.1:{port}")).unwrap();
    let settings = FactorySettings::new().user("alice").password("s3cr/t");
    let factory = ConnectionFactory::from_url(ARTEMIS.get_url()).unwrap();
    factory.with_settings(settings).create_connection().unwrap();

    let error =
        create_test_connection(&format!("amqp://alice:guess@127.0.0.1:{port}")).unwrap_err();
    assert!(matches!(error, Error::Remote(RemoteError::Unauthorized(_))), "{error}");
    assert!(!format!("{error} {error:?}").contains("guess"));
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn tls_verifies_certificate_and_host_name() {
    let (tcp_port, port, ca) = (ARTEMIS.port, *TLS_PORT, get_build_output("localhost.pem"));
    let format_tls_url = |host| format!("amqps://{host}:{port}?ca={}", ca.display());
    let (session, queue) =
        (create_session(&format_tls_url("localhost"), AckMode::Auto), create_unique_queue());
    let large = Message::bytes(vec![7; 5 << 20]);
    session.send(&queue, large.clone()).unwrap();
    assert_eq!(receive_message(&session.create_consumer(&queue).unwrap()).body(), large.body());

    for (url, cause) in [
        (format_tls_url("127.0.0.1"), "not valid for name"),
        (format!("amqps://localhost:{port}"), "UnknownIssuer"),
        (format!("amqps://localhost:{tcp_port}?ca={}", ca.display()), "cannot reach"),
        (format!("amqp://localhost:{port}"), "cannot reach"),
        (format!("amqps://localhost:{port}?ca=missing.pem"), "the file given as ca"),
    ] {
        let error = create_test_connection(&url).unwrap_err().to_string();
        assert!(error.contains(cause), "{url}: {error}");
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn unauthorized_send_returns_message() {
    for mode in [AckMode::Auto, AckMode::Transacted] {
        let session = create_session(&ARTEMIS.get_url(), mode);
        let producer = session.create_producer(create_queue_with_prefix("locked")).unwrap();
        for _ in 0..2 {
            let (error, message) = producer.send("body").unwrap_err().into_parts();
            assert!(matches!(error, Error::Remote(RemoteError::Unauthorized(_))), "{error}");
            assert_eq!(message.as_text(), Some("body"));
        }
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn full_destination_fails_send_and_rolls_back_transaction() {
    let (url, full, other) =
        (ARTEMIS.get_url(), create_queue_with_prefix("full"), create_unique_queue());
    let producer = create_session(&url, AckMode::Auto).create_producer(&full).unwrap();
    let send = || producer.send_timeout(vec![0; 4096], Duration::from_millis(200));
    let send_error = (0..100).find_map(|_| send().err()).unwrap();
    assert!(matches!(send_error.error(), Error::Full(Capacity::Remote)), "{send_error}");

    let worker = create_session(&format!("{url}?request_timeout=5s"), AckMode::Transacted);
    let input = worker.create_consumer(create_filled_queue(&url, 0..1)).unwrap();
    receive_message(&input);
    worker.send(&other, "1").unwrap();
    worker.send(&full, "2").unwrap();
    assert!(matches!(worker.commit(), Err(CommitError::RolledBack(Error::Full(_)))));
    assert_eq!(receive_message(&input).delivery_count(), 2);
    worker.commit().unwrap();
    assert_eq!(browse_numbers(&url, &other), NO_MESSAGES);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn non_persistent_send_failure_reaches_error_listener() {
    let session = create_session(&ARTEMIS.get_url(), AckMode::Auto);
    let (event_sender, event_receiver) = mpsc::channel();
    session.connection().set_error_listener(move |error| drop(event_sender.send(error.clone())));
    let producer = session.create_producer(create_queue_with_prefix("full")).unwrap();
    let producer = producer.with_delivery_mode(DeliveryMode::NonPersistent);
    (0..20).for_each(|_| drop(producer.try_send(vec![0; 4096])));
    assert!(matches!(
        event_receiver.recv_timeout(TEST_TIMEOUT).unwrap(),
        Error::Full(Capacity::Remote)
    ));
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn oversized_message_is_reported_and_remains_queued() {
    let (url, queue) = (ARTEMIS.get_url(), create_unique_queue());
    let default_session = create_session(&url, AckMode::Auto);
    default_session.send(&queue, vec![0; 3 << 20]).unwrap();
    default_session.send(&queue, "1").unwrap();
    let limited_session = create_session(&format!("{url}?max_message_size=1000"), AckMode::Auto);
    let (event_sender, event_receiver) = mpsc::channel();
    limited_session
        .connection()
        .set_error_listener(move |error| drop(event_sender.send(error.clone())));
    assert_eq!(
        parse_number(&receive_message(&limited_session.create_consumer(&queue).unwrap())),
        1
    );
    let error = event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert!(matches!(error, Error::Remote(RemoteError::Unreadable { .. })), "{error}");
    assert_eq!(receive_message(&default_session.create_consumer(&queue).unwrap()).size(), 3 << 20);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn conflicting_shared_subscription_is_rejected() {
    let (url, topic) = (ARTEMIS.get_url(), Topic::new(create_unique_queue().name()).unwrap());
    let (one, other) = (create_session(&url, AckMode::Auto), create_session(&url, AckMode::Auto));
    let subscribe = |session: &nookmq::Session, selector| {
        session.consumer(&topic).shared(topic.name()).selector(selector).create()
    };
    let _first = subscribe(&one, "n > 1").unwrap();
    assert!(matches!(subscribe(&other, "n > 2"), Err(Error::Remote(RemoteError::Refused(_)))));
    subscribe(&other, "n > 1").unwrap();
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn unsubscribe_fails_while_another_client_consumes() {
    let (url, topic) = (ARTEMIS.get_url(), Topic::new(create_unique_queue().name()).unwrap());
    let (one, other) = (create_session(&url, AckMode::Auto), create_session(&url, AckMode::Auto));
    let consumer = one.consumer(&topic).shared_durable(topic.name()).create().unwrap();
    assert!(matches!(other.unsubscribe(topic.name()), Err(Error::InUse { .. })));
    consumer.close().unwrap();
    other.unsubscribe(topic.name()).unwrap();
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn feature_missing_from_broker_returns_unsupported() {
    let assert_unsupported =
        |error: Error| assert!(matches!(error, Error::Unsupported(_)), "{error}");
    let (url, queue) = (ARTEMIS.get_url(), create_filled_queue(&ARTEMIS.get_url(), 0..1));
    let [individual, transacted] =
        [AckMode::Individual, AckMode::Transacted].map(|mode| create_session(&url, mode));
    let classic = create_session(&CLASSIC.get_url(), AckMode::Auto);
    let keyed = Message::empty().with_duplicate_key("k");
    for send_result in [
        individual.send(&queue, Message::empty().with_unit_of_order("u")),
        individual.send(Queue::new("a?b=c").unwrap(), "1"),
        individual.send(Topic::new("a.#").unwrap(), "1"),
        transacted.send(&queue, keyed.clone()),
        classic.send(&queue, keyed),
        classic.send(&queue, Message::empty().with_delay(TEST_TIMEOUT)),
        classic.send(Queue::new("a,b").unwrap(), "1"),
    ] {
        assert_unsupported(send_result.unwrap_err().into());
    }
    let topic = Topic::new("news").unwrap();
    assert_unsupported(classic.consumer(&topic).shared("pool").create().unwrap_err());
    assert_unsupported(individual.consumer(&topic).shared("a|b").create().unwrap_err());
    assert_unsupported(individual.consumer(&queue).exclusive().create().unwrap_err());

    let consumer = individual.create_consumer(&queue).unwrap();
    assert_unsupported(receive_message(&consumer).retry_after(TEST_TIMEOUT).unwrap_err());
    consumer.close().unwrap();
    let consumer = transacted.create_consumer(&queue).unwrap();
    receive_message(&consumer).dead_letter("bad").unwrap();
    transacted.send(&queue, "1").unwrap();
    assert_unsupported(transacted.commit().unwrap_err().into());
    assert_eq!(receive_message(&consumer).delivery_count(), 3);
    assert!(consumer.try_receive().unwrap().is_none());
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn classic_non_persistent_dead_letter_is_unsupported_and_redelivered() {
    let (session, queue) =
        (create_session(&CLASSIC.get_url(), AckMode::Individual), create_unique_queue());
    session
        .send(&queue, Message::text("1").with_delivery_mode(DeliveryMode::NonPersistent))
        .unwrap();
    let consumer = session.create_consumer(&queue).unwrap();
    let result = receive_message(&consumer).dead_letter("bad");
    assert!(matches!(result, Err(Error::Unsupported(_))), "{result:?}");
    assert_eq!(parse_number(&receive_message(&consumer)), 1);
}
