//! Artemis clusters and primary/backup pairs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use nookmq::{AckMode, CommitError, ConnectionFactory, Error, Forwarder};

use crate::forwarding::{create_numbered_messages, create_outbox, start_forwarder};
use crate::jvm::{BrokerProcess, find_free_port};
use crate::proxy::{DISCHARGE, DisconnectPoint, Proxy};
use crate::{
    NO_MESSAGES, TEST_TIMEOUT, browse_numbers, create_filled_queue, create_session,
    create_unique_queue, parse_number, receive_message,
};

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn cluster_delivers_message_sent_to_other_node() {
    let (first, second) = (find_free_port(), find_free_port());
    let node = |port, peer: u16| BrokerProcess::spawn("artemis", port, &[format!("peer={peer}")]);
    let [first, second] =
        [node(first, second), node(second, first)].map(BrokerProcess::wait_until_ready);
    for (from, to) in [(&first, &second), (&second, &first)] {
        let queue = create_filled_queue(&from.get_url(), 0..20);
        let consumer =
            create_session(&to.get_url(), AckMode::Auto).create_consumer(&queue).unwrap();
        let received: BTreeSet<_> =
            (0..20).map(|_| parse_number(&receive_message(&consumer))).collect();
        assert_eq!(received, (0..20).collect());
    }

    // Forwarded messages have duplicate keys, which the other node must not treat as duplicates.
    let (local, queue, _) = create_outbox(create_numbered_messages(1..=200));
    let (_forwarder, _) = start_forwarder(&first.get_url(), &local, (&queue, &queue));
    let mut received = BTreeSet::new();
    for node in [&first, &second] {
        let session = create_session(&format!("{}?prefetch=0", node.get_url()), AckMode::Auto);
        let consumer = session.create_consumer(&queue).unwrap();
        received.extend((0..100).map(|_| parse_number(&receive_message(&consumer))));
        session.close().unwrap();
    }
    assert_eq!(received, (1..=200).collect());
}

fn start_primary_and_backup(store: &Path) -> [BrokerProcess; 2] {
    ["primary", "backup"].map(|role| {
        let options = [format!("role={role}"), format!("data={}", store.display())];
        BrokerProcess::spawn("artemis", find_free_port(), &options).wait_until_ready()
    })
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn forwarder_does_not_duplicate_unconfirmed_commit_after_failover() {
    let store = tempfile::tempdir().unwrap();
    let [mut primary, backup] = start_primary_and_backup(store.path());
    let failover = format!("?failover=127.0.0.1:{}&request_timeout=60s", backup.port);
    let reader = create_session(&(primary.get_url() + &failover), AckMode::Auto);
    let proxy = Proxy::start(primary.port);
    proxy.disconnect_at(DISCHARGE, DisconnectPoint::After);
    let remote = ConnectionFactory::from_url(proxy.url.clone() + &failover).unwrap();
    let (local, queue, _) = create_outbox(create_numbered_messages(1..=20));
    let (event_sender, event_receiver) = mpsc::channel();
    let primary_queue = queue.clone();
    let forwarder = Forwarder::builder(&local, &queue, &remote, &queue).on_error(move |error| {
        if matches!(error, Error::OutcomeUnknown(_)) {
            proxy.set_down(true);
            let committed = browse_numbers(&primary.get_url(), &primary_queue);
            primary.kill();
            event_sender.send(committed).unwrap();
        }
    });
    let forwarder = forwarder.start().unwrap();
    assert_eq!(event_receiver.recv_timeout(TEST_TIMEOUT).unwrap(), [1]);
    let consumer = reader.create_consumer(&queue).unwrap();
    (1..=20).for_each(|expected_number| {
        assert_eq!(parse_number(&receive_message(&consumer)), expected_number)
    });
    forwarder.stop();
    assert!(consumer.try_receive().unwrap().is_none());
}

/// A producer sends messages, and a transacted worker moves them to a second queue.
#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn primary_killed_under_load_loses_no_confirmed_message() {
    const MESSAGES_PER_PHASE: u32 = 300;
    let store = tempfile::tempdir().unwrap();
    let [mut primary, backup] = start_primary_and_backup(store.path());
    let url =
        format!("{}?failover=127.0.0.1:{}&request_timeout=60s", primary.get_url(), backup.port);
    let (input, output) = (create_unique_queue(), create_unique_queue());
    let (midpoint_sender, midpoint_receiver) = mpsc::channel();

    let confirmed = thread::scope(|scope| {
        let producer = scope.spawn(|| {
            let producer = create_session(&url, AckMode::Auto).create_producer(&input).unwrap();
            let mut confirmed = BTreeSet::new();
            for number in 0..2 * MESSAGES_PER_PHASE {
                match producer.send_timeout(number.to_string(), TEST_TIMEOUT) {
                    Ok(_) => drop(confirmed.insert(number)),
                    Err(send_error) => assert!(
                        matches!(send_error.error(), Error::OutcomeUnknown(_) | Error::Remote(_)),
                        "{send_error}"
                    ),
                }
                if number == MESSAGES_PER_PHASE {
                    midpoint_sender.send(()).unwrap();
                }
            }
            confirmed
        });
        scope.spawn(|| {
            let worker = create_session(&url, AckMode::Transacted);
            let consumer = worker.create_consumer(&input).unwrap();
            loop {
                let delivery = receive_message(&consumer);
                worker.send(&output, &delivery).unwrap();
                match worker.commit() {
                    Ok(()) if parse_number(&delivery) == 2 * MESSAGES_PER_PHASE - 1 => break,
                    Ok(()) | Err(CommitError::RolledBack(_) | CommitError::OutcomeUnknown(_)) => {}
                    Err(other) => panic!("{other}"),
                }
            }
        });
        midpoint_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        primary.kill();
        producer.join().unwrap()
    });

    let moved = browse_numbers(&backup.get_url(), &output);
    assert!(
        confirmed.len() as u32 >= 2 * MESSAGES_PER_PHASE - 1,
        "only the interrupted send may fail"
    );
    assert!(
        moved.is_sorted_by(|first, next| first < next),
        "duplicated or out of order: {moved:?}"
    );
    assert!(confirmed.is_subset(&moved.into_iter().collect()));
    assert_eq!(browse_numbers(&backup.get_url(), &input), NO_MESSAGES);
}
