//! The forwarder and the `outbox` example.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use nookmq::{
    AckMode, Broker, ConnectionFactory, Consumer, Error, Event, Forwarder, Message, MessageId,
    Policy, Queue, RemoteError,
};

use crate::jvm::{BrokerProcess, find_free_port};
use crate::proxy::{DISCHARGE, DisconnectPoint, Proxy};
use crate::{
    ARTEMIS, CLASSIC, TEST_TIMEOUT, create_session, create_unique_queue, parse_number,
    receive_message,
};

/// Creates a local queue of `messages` with `max_deliveries` 1, so one failed attempt dead-letters
/// a message.
pub fn create_outbox(
    messages: impl IntoIterator<Item = Message>,
) -> (ConnectionFactory, Queue, Vec<MessageId>) {
    let broker = Broker::builder().policy(">", Policy::new().max_deliveries(1));
    let (local, queue) =
        (ConnectionFactory::new(&broker.in_memory().unwrap()), create_unique_queue());
    let session = local.create_session(AckMode::Auto).unwrap();
    let ids = messages.into_iter().map(|message| session.send(&queue, message).unwrap());
    let ids = ids.collect();
    (local, queue, ids)
}

pub fn create_numbered_messages(
    range: std::ops::RangeInclusive<u32>,
) -> impl Iterator<Item = Message> {
    range.map(|number| Message::text(number.to_string()))
}

/// Asserts that `queue` receives the `expected` numbers, and no others before the forwarder stops.
fn assert_forwarded(forwarder: Forwarder, url: &str, queue: &Queue, expected: &[u32]) {
    let consumer = create_session(url, AckMode::Auto).create_consumer(queue).unwrap();
    for expected_number in expected {
        assert_eq!(parse_number(&receive_message(&consumer)), *expected_number);
    }
    forwarder.stop();
    assert!(consumer.try_receive().unwrap().is_none());
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn forwarder_continues_after_already_forwarded_messages() {
    let (local, queue, ids) = create_outbox(create_numbered_messages(1..=5));
    let previous_session = create_session(&ARTEMIS.get_url(), AckMode::Auto);
    for (message, id) in create_numbered_messages(1..=3).zip(ids) {
        previous_session.send(&queue, message.with_duplicate_key(id.to_string())).unwrap();
    }
    let remote = ConnectionFactory::from_url(ARTEMIS.get_url()).unwrap();
    let forwarder = Forwarder::builder(&local, &queue, &remote, &queue).start().unwrap();
    assert_forwarded(forwarder, &ARTEMIS.get_url(), &queue, &[1, 2, 3, 4, 5]);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn outage_or_lost_confirmation_causes_no_dead_letter_or_duplicate() {
    for (bytes, disconnect_point, is_unknown) in [
        (&b"424250"[..], DisconnectPoint::After, false),
        (DISCHARGE, DisconnectPoint::Before, true),
        (DISCHARGE, DisconnectPoint::After, true),
    ] {
        let (local, queue, _) = create_outbox(create_numbered_messages(424_201..=424_300));
        let proxy = Proxy::start(ARTEMIS.port);
        proxy.set_down(true);
        proxy.disconnect_at(bytes, disconnect_point);
        let (forwarder, event_receiver) = start_forwarder(&proxy.url, &local, (&queue, &queue));
        event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        proxy.set_down(false);
        let all = Vec::from_iter(424_201..=424_300);
        assert_forwarded(forwarder, &ARTEMIS.get_url(), &queue, &all);
        assert!(event_receiver.try_iter().any(|error| match error {
            Error::OutcomeUnknown(_) => is_unknown,
            Error::Remote(RemoteError::Disconnected(_)) => !is_unknown,
            _ => false,
        }));
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn duplicate_key_at_any_batch_index_is_discarded_without_error() {
    let mut messages: Vec<_> = create_numbered_messages(1..=12).collect();
    // Artemis includes the properties in its error, and handles large messages on a separate path.
    messages[10].set_property("note", "x".repeat(300_000));
    let (local, queue, ids) = create_outbox(messages);
    let previous_session = create_session(&ARTEMIS.get_url(), AckMode::Auto);
    for index in [2, 5, 10] {
        previous_session
            .send(&queue, Message::text("0").with_duplicate_key(ids[index].to_string()))
            .unwrap();
    }
    let (forwarder, event_receiver) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    assert_forwarded(
        forwarder,
        &ARTEMIS.get_url(),
        &queue,
        &[0, 0, 0, 1, 2, 4, 5, 7, 8, 9, 10, 12],
    );
    assert_eq!(event_receiver.try_iter().next().map(|item| item.to_string()), None);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn destination_smaller_than_batch_receives_all_messages() {
    for (policy, count) in [("full", 60), ("blocked", 1500)] {
        let (local, queue, _) = create_outbox(create_numbered_messages(1..=count));
        let small = Queue::new(format!("{policy}.{}", queue.name())).unwrap();
        let (forwarder, event_receiver) =
            start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &small));
        let error = event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        assert!(matches!(error, Error::Full(_)), "{error}");
        assert_forwarded(forwarder, &ARTEMIS.get_url(), &small, &Vec::from_iter(1..=count));
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn unsupported_message_is_dead_lettered_and_others_retain_expiration() {
    let unit_message = Message::text("1").with_unit_of_order("u");
    let (local, queue, _) = create_outbox([
        unit_message,
        Message::text("3").with_duplicate_key("user-key"),
        Message::text("4").with_content_type("tëxt/plain"),
        Message::text("2")
            .with_time_to_live(TEST_TIMEOUT * 10)
            .with_delay(Duration::from_millis(1)),
    ]);
    let remote = ConnectionFactory::from_url(CLASSIC.get_url()).unwrap();
    let _forwarder = Forwarder::builder(&local, &queue, &remote, &queue).allow_repeats().start();
    let consumer =
        create_session(&CLASSIC.get_url(), AckMode::Auto).create_consumer(&queue).unwrap();
    assert_eq!(parse_number(&receive_message(&consumer)), 3);
    let received = receive_message(&consumer);
    assert!(parse_number(&received) == 2 && received.expiration().is_some());
    let dead = create_dead_letter_consumer(&local, &queue);
    assert_eq!([(); 2].map(|()| parse_number(&receive_message(&dead))), [1, 4]);
}

fn create_dead_letter_consumer(local: &ConnectionFactory, queue: &Queue) -> Consumer {
    let dead = Queue::new(format!("DLQ.{}", queue.name())).unwrap();
    let session = local.create_session(AckMode::Auto).unwrap();
    session.create_consumer(dead).unwrap()
}

pub fn start_forwarder(
    url: &str,
    local: &ConnectionFactory,
    (from, to): (&Queue, &Queue),
) -> (Forwarder, mpsc::Receiver<Error>) {
    let remote = ConnectionFactory::from_url(url).unwrap();
    let (event_sender, event_receiver) = mpsc::channel();
    let forwarder = Forwarder::builder(local, from, &remote, to)
        .on_error(move |error| drop(event_sender.send(error.clone())));
    (forwarder.start().unwrap(), event_receiver)
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn repeatedly_rejected_message_is_dead_lettered_and_reported() {
    let mut messages: Vec<_> = create_numbered_messages(1..=9).collect();
    messages[4] = messages[4].clone().with_property("reject", i32::MAX);
    let (local, queue, ids) = create_outbox(messages);
    let (forwarder, event_receiver) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    let dead = receive_message(&create_dead_letter_consumer(&local, &queue));
    assert_forwarded(forwarder, &ARTEMIS.get_url(), &queue, &[1, 2, 3, 4, 6, 7, 8, 9]);
    let cause = dead.dead_letter_info().unwrap().cause.to_string();
    assert!(parse_number(&dead) == 5 && cause.contains("content validation failed"), "{cause}");
    let dead_lettered_ids = event_receiver.try_iter().filter_map(|error| match error {
        Error::Remote(RemoteError::NotForwarded { id, .. }) => id,
        _ => None,
    });
    assert_eq!(Vec::from_iter(dead_lettered_ids), [ids[4].clone()]);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn unstorable_message_is_dead_lettered_after_forwarder_restart() {
    let mut messages: Vec<_> = create_numbered_messages(1..=3).collect();
    let too_large = messages[1].clone().with_property("note", "x".repeat(600_000));
    messages[1] = too_large.with_duplicate_key("user-key");
    let (local, queue, _) = create_outbox(messages);
    let (first, event_receiver) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    let error = event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert!(matches!(error, Error::Remote(RemoteError::Rejected(_))), "{error}");
    first.stop();
    let (forwarder, _) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    assert_eq!(parse_number(&receive_message(&create_dead_letter_consumer(&local, &queue))), 2);
    assert_forwarded(forwarder, &ARTEMIS.get_url(), &queue, &[1, 3]);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn message_rejected_in_routing_is_forwarded_after_restart() {
    let rejected_twice = Message::text("1").with_property("reject", 2);
    let (local, queue, _) =
        create_outbox([rejected_twice].into_iter().chain(create_numbered_messages(2..=3)));
    let (first, event_receiver) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    first.stop();
    let (forwarder, _) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    assert_forwarded(forwarder, &ARTEMIS.get_url(), &queue, &[1, 2, 3]);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn redriven_message_is_not_discarded_as_duplicate_after_restart() {
    let (broker, queue) = (Broker::in_memory(), create_unique_queue());
    let local = ConnectionFactory::new(&broker);
    let session = local.create_session(AckMode::Auto).unwrap();
    session.send(&queue, Message::text("1").with_property("reject", 3)).unwrap();
    let (forwarder, event_receiver) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    while !matches!(
        event_receiver.recv_timeout(TEST_TIMEOUT).unwrap(),
        Error::Remote(RemoteError::NotForwarded { .. })
    ) {}
    forwarder.stop();
    let dead = Queue::new(format!("DLQ.{}", queue.name())).unwrap();
    broker.redrive(&dead, "").unwrap();
    session.send(&queue, "2").unwrap();
    let (forwarder, _) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    assert_forwarded(forwarder, &ARTEMIS.get_url(), &queue, &[1, 2]);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn group_order_is_preserved_after_transient_and_permanent_rejections() {
    let mut messages: Vec<_> =
        create_numbered_messages(1..=12).map(|item| item.with_group("g")).collect();
    messages[3] = messages[3].clone().with_property("reject", 2);
    messages[8] = messages[8].clone().with_property("reject", i32::MAX);
    let (local, queue, _) = create_outbox(messages);
    let (forwarder, _) = start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &queue));
    assert_forwarded(forwarder, &ARTEMIS.get_url(), &queue, &[1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12]);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn unauthorized_destination_causes_no_dead_letters() {
    let (local, queue, _) = create_outbox(create_numbered_messages(1..=1));
    let locked = Queue::new("locked.outbox").unwrap();
    let (forwarder, event_receiver) =
        start_forwarder(&ARTEMIS.get_url(), &local, (&queue, &locked));
    for _ in 0..5 {
        let error = event_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        assert!(matches!(error, Error::Remote(RemoteError::Unauthorized(_))), "{error}");
    }
    forwarder.stop();
    assert!(create_dead_letter_consumer(&local, &queue).try_receive().unwrap().is_none());
}

#[test]
fn parked_unit_is_not_forwarded_until_resumed() {
    let local = Broker::builder().policy(">", Policy::new().park_units(true));
    let (local, queue) = (local.in_memory().unwrap(), create_unique_queue());
    let factory = ConnectionFactory::new(&local);
    let session = factory.create_session(AckMode::Auto).unwrap();
    let too_large = Message::text("2".repeat(100_000));
    let unit = [too_large, Message::text("3")].map(|item| item.with_unit_of_order("u"));
    for message in
        create_numbered_messages(1..=1).chain(unit).chain(create_numbered_messages(4..=4))
    {
        session.send(&queue, message).unwrap();
    }
    let remote = Broker::builder().policy(">", Policy::new().memory_limit(50_000));
    let remote = ConnectionFactory::new(&remote.accept_persistent(true).in_memory().unwrap());
    let _forwarder = Forwarder::builder(&factory, &queue, &remote, &queue).start();
    let received = remote.create_session(AckMode::Auto).unwrap();
    let received = received.create_consumer(&queue).unwrap();
    assert_eq!([(); 2].map(|()| parse_number(&receive_message(&received))), [1, 4]);
    assert!(local.resume_unit(&queue, "u").unwrap());
    assert_eq!(parse_number(&receive_message(&received)), 3);
}

#[test]
fn large_messages_limit_in_flight_count() {
    let (local, queue) = (Broker::in_memory(), create_unique_queue());
    let factory = ConnectionFactory::new(&local);
    let session = factory.create_session(AckMode::Auto).unwrap();
    let large_message = Message::bytes(vec![0; 4 << 20]);
    for _ in 0..20 {
        session.send(&queue, large_message.clone()).unwrap();
    }
    // The batch size doubles, so without a byte limit the batch that fills this queue has 8
    // messages.
    let remote = Broker::builder().policy(">", Policy::new().max_messages(14));
    let remote = remote.accept_persistent(true).in_memory().unwrap();
    let events = remote.events();
    let _forwarder = Forwarder::builder(&factory, &queue, &ConnectionFactory::new(&remote), &queue)
        .start()
        .unwrap();
    while !matches!(events.recv_timeout(TEST_TIMEOUT).unwrap(), Event::Full(_)) {}
    assert!(local.queue_stats(&queue).unwrap().in_flight <= 2);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn outbox_example_delivers_each_reading_once_after_process_and_broker_crashes() {
    const COUNT: u32 = 600;
    let (directory, store) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let port = find_free_port();
    let broker = || {
        BrokerProcess::spawn("artemis", port, &[format!("data={}", store.path().display())])
            .wait_until_ready()
    };
    // The depth of a test executable below the profile directory depends on Cargo's layout.
    let example_path = std::env::current_exe()
        .unwrap()
        .ancestors()
        .map(|directory| directory.join("examples/outbox"))
        .find(|path| path.is_file())
        .expect("the outbox example is not built: run interop/run");
    let start = || {
        Command::new(&example_path)
            .arg(directory.path())
            .args([&format!("amqp://127.0.0.1:{port}"), "readings", &COUNT.to_string()])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let record_and_kill = |before_kill: &mut dyn FnMut()| {
        let mut device = start();
        let mut lines = BufReader::new(device.stdout.take().unwrap()).lines();
        let mut recorded =
            lines.by_ref().filter(|line| line.as_ref().unwrap().starts_with("recorded"));
        assert!(recorded.nth(fastrand::usize(20..40)).is_some());
        before_kill();
        device.kill().unwrap();
        device.wait().unwrap();
    };

    (0..2).for_each(|_| record_and_kill(&mut || {}));
    let mut server = broker();
    (0..4).for_each(|_| record_and_kill(&mut || {}));
    record_and_kill(&mut || server.kill());
    record_and_kill(&mut || {});
    let last_run = start();
    let server = broker();
    assert!(last_run.wait_with_output().unwrap().status.success());

    let received = create_session(&server.get_url(), AckMode::Auto)
        .create_browser(Queue::new("readings").unwrap());
    let received =
        received.unwrap().map(|message| message.unwrap().property_as("reading").unwrap());
    assert!(received.eq((1..=i64::from(COUNT)).map(Some)));
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn default_forwarder_to_classic_fails_to_start() {
    let (local, queue, _) = create_outbox(create_numbered_messages(1..=1));
    let remote = ConnectionFactory::from_url(CLASSIC.get_url()).unwrap();
    let error = Forwarder::builder(&local, &queue, &remote, &queue).start().unwrap_err();
    assert!(
        matches!(&error, Error::Unsupported(reason) if reason.contains("allow_repeats")),
        "{error}"
    );
}
