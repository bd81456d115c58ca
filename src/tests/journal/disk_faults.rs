//! The broker's behaviour on a slow, full, failing or corrupt disk.

use super::{
    clone_with_corruption, create_queue, create_session, drain_queue, open_broker, send_texts,
};
use crate::store::{SimulatedDisk, salvage_disk};
use crate::util::sync::thread;
use crate::{AckMode, Broker, Capacity, CommitError, Error, Event, Message, StoreError};
use std::sync::Arc;
use std::time::Duration;

#[test]
fn message_before_sync_is_not_visible() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    let consumer =
        create_session(&broker, AckMode::Auto).unwrap().create_consumer(create_queue("q")).unwrap();
    disk.set_syncs_blocked(true);
    thread::scope(|scope| {
        scope.spawn(|| send_texts(&broker, "q", &["m1"]));
        disk.wait_for_blocked_sync();
        let early_result = consumer.try_receive();
        disk.set_syncs_blocked(false);
        assert!(early_result.unwrap().is_none());
    });
    assert_eq!(drain_queue(&broker, "q"), ["m1"]);
}

#[test]
fn concurrent_sends_on_slow_disk_share_syncs() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    disk.set_sync_delay(Duration::from_millis(5));
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| send_texts(&broker, "q", &["m"; 10]));
        }
    });
    assert!(disk.sync_count() < 80, "{} syncs for 160 sends", disk.sync_count());
    assert_eq!(drain_queue(&broker, "q").len(), 160);
}

#[test]
fn auto_acknowledgement_without_waiter_is_synced() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    send_texts(&broker, "q", &["m1"]);
    disk.set_syncs_blocked(true);
    assert_eq!(drain_queue(&broker, "q"), ["m1"]);
    disk.wait_for_blocked_sync();
    disk.set_syncs_blocked(false);
}

#[test]
fn failed_sync_returns_outcome_unknown_and_rejects_later_commits() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    send_texts(&broker, "q", &["m1"]);
    let (events, session) =
        (broker.events(), create_session(&broker, AckMode::Transacted).unwrap());
    session.send(create_queue("q"), Message::text("m2")).unwrap();
    disk.inject_power_loss_at(disk.operation_count());
    assert!(matches!(session.commit(), Err(CommitError::OutcomeUnknown(Error::Store(_)))));
    assert!(events.try_iter().any(|event| matches!(event, Event::Problem(Error::Store(_)))));
    session.send(create_queue("q"), Message::text("m3")).unwrap();
    assert!(matches!(session.commit(), Err(CommitError::RolledBack(Error::Store(_)))));
    assert_eq!(
        drain_queue(&open_broker(Broker::builder(), &disk.clone_after_power_loss(0)).unwrap(), "q"),
        ["m1"]
    );
}

#[test]
fn corrupt_body_is_reported_once_and_delivery_continues() {
    let disk = SimulatedDisk::new();
    send_texts(&open_broker(Broker::builder(), &disk).unwrap(), "q", &["first", "second", "third"]);
    let disk = clone_with_corruption(&disk, "second");
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    let consumer = create_session(&broker, AckMode::Client)
        .unwrap()
        .create_consumer(create_queue("q"))
        .unwrap();
    assert_eq!(consumer.receive().unwrap().as_text(), Some("first"));
    assert!(matches!(consumer.receive(), Err(Error::Store(StoreError::DamagedBody { .. }))));
    let third = consumer.receive().unwrap();
    assert_eq!(third.as_text(), Some("third"));
    third.acknowledge().unwrap();
    let counts = broker.stats().unwrap().counts;
    assert_eq!((counts.acknowledged, counts.dead), (2, 1));
    broker.close().unwrap();
    assert!(
        disk.snapshot_files()
            .iter()
            .any(|(name, bytes)| name.ends_with(".damaged") && bytes.ends_with(b"econd"))
    );
    assert!(drain_queue(&open_broker(Broker::builder(), &disk).unwrap(), "q").is_empty());
}

#[test]
fn salvage_with_corrupt_queue_record_moves_messages_to_dead_letter_queue() {
    let disk = SimulatedDisk::new();
    send_texts(&open_broker(Broker::builder(), &disk).unwrap(), "orders", &["m1", "m2", "m3"]);
    let mut files = disk.snapshot_files();
    files.get_mut("0000000000000000.journal").unwrap()[4] ^= 1;
    let (corrupt_disk, salvaged) = (SimulatedDisk::with_files(files), SimulatedDisk::new());
    let error = open_broker(Broker::builder(), &corrupt_disk).unwrap_err();
    assert!(matches!(error, Error::Store(StoreError::Damaged { offset: 0, .. })));
    salvage_disk(Arc::new(corrupt_disk), Arc::new(salvaged.clone()), &mut |_| {}).unwrap();
    assert_eq!(
        drain_queue(&open_broker(Broker::builder(), &salvaged).unwrap(), "DLQ"),
        ["m2", "m3"]
    );
}

/// Sends until a send fails and returns that error. Draining the queue must unblock a waiting send.
fn fill_and_drain_queue(broker: &Broker) -> Error {
    let producer =
        create_session(broker, AckMode::Auto).unwrap().create_producer(create_queue("q")).unwrap();
    let create_message = || Message::text("x".repeat(1000));
    let mut attempts = (0..).map(|sent| (sent, producer.try_send(create_message())));
    let (sent, error) = attempts.find_map(|(sent, result)| Some((sent, result.err()?))).unwrap();
    assert!(sent > 400, "{sent}: {error}");
    thread::scope(|scope| {
        let consumer = create_session(broker, AckMode::Client)
            .unwrap()
            .create_consumer(create_queue("q"))
            .unwrap();
        scope.spawn(|| producer.send_timeout(create_message(), Duration::from_secs(60)).unwrap());
        for _ in 0..=sent {
            consumer
                .receive_timeout(Duration::from_secs(60))
                .unwrap()
                .unwrap()
                .acknowledge()
                .unwrap();
        }
    });
    error.into()
}

#[test]
fn send_at_disk_limit_waits_until_messages_are_consumed() {
    let broker = open_broker(Broker::builder().disk_limit(1 << 20), &SimulatedDisk::new()).unwrap();
    assert!(matches!(fill_and_drain_queue(&broker), Error::Full(Capacity::Disk)));
}

#[test]
fn full_disk_returns_disk_full_and_can_be_drained() {
    let disk = SimulatedDisk::new();
    disk.set_capacity(Some(1 << 20));
    let error =
        fill_and_drain_queue(&open_broker(Broker::builder().segment_size(1 << 16), &disk).unwrap());
    assert!(matches!(error, Error::Store(StoreError::DiskFull { .. })), "{error}");
}

#[test]
fn transaction_exceeding_disk_limit_fails_immediately() {
    let broker = open_broker(Broker::builder().disk_limit(1 << 20), &SimulatedDisk::new()).unwrap();
    let session = create_session(&broker, AckMode::Transacted).unwrap();
    let mut sends =
        std::iter::repeat_with(|| session.send(create_queue("q"), Message::bytes(vec![1; 10_000])));
    let error = sends.find_map(Result::err).unwrap();
    assert!(matches!(error.error(), Error::NeverFits(Capacity::Disk)), "{error}");
}

#[test]
fn commit_rejected_by_store_requeues_received_messages() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    let (sender, worker) = (
        create_session(&broker, AckMode::Auto).unwrap(),
        create_session(&broker, AckMode::Transacted).unwrap(),
    );
    let non_persistent = Message::text("m1").with_delivery_mode(crate::DeliveryMode::NonPersistent);
    sender.send(create_queue("in"), non_persistent).unwrap();
    disk.inject_power_loss_at(disk.operation_count());
    let consumer = worker.create_consumer(create_queue("in")).unwrap();
    // The first commit stops the store, and the second finds it stopped.
    for count in 1..=2 {
        assert_eq!(consumer.try_receive().unwrap().unwrap().delivery_count(), count);
        worker.send(create_queue("out"), "m2").unwrap();
        worker.commit().unwrap_err();
    }
    assert_eq!(drain_queue(&broker, "in"), ["m1"]);
    assert_eq!(broker.stats().unwrap().memory, 0);
}

#[test]
fn unit_committed_in_reverse_recovers_in_send_order_after_power_loss() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    let create_unit_message = |text: &str| Message::text(text).with_unit_of_order("unit");
    let senders = ["m1", "m2", "m3"].map(|text| {
        let sender = create_session(&broker, AckMode::Transacted).unwrap();
        sender.send(create_queue("q"), create_unit_message(text)).unwrap();
        sender
    });
    senders.iter().rev().for_each(|sender| sender.commit().unwrap());
    let broker = open_broker(Broker::builder(), &disk.clone_after_power_loss(0)).unwrap();
    create_session(&broker, AckMode::Auto)
        .unwrap()
        .send(create_queue("q"), create_unit_message("m4"))
        .unwrap();
    assert_eq!(drain_queue(&broker, "q"), ["m1", "m2", "m3", "m4"]);
}

#[test]
fn pipelined_send_finishes_only_after_sync() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    let session = create_session(&broker, AckMode::Auto).unwrap();
    let producer = session.create_producer(create_queue("q")).unwrap();
    disk.set_syncs_blocked(true);
    let pending = producer.send_pipelined("m1").unwrap();
    disk.wait_for_blocked_sync();
    let was_finished_early = pending.is_finished();
    disk.set_syncs_blocked(false);
    producer.send("m2").unwrap();
    assert!(!was_finished_early && pending.is_finished());
}

#[test]
fn non_persistent_commit_on_stopped_store_succeeds() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(Broker::builder(), &disk).unwrap();
    let session = create_session(&broker, AckMode::Transacted).unwrap();
    disk.inject_power_loss_at(disk.operation_count());
    session.send(create_queue("q"), "stops the store").unwrap();
    session.commit().unwrap_err();
    let non_persistent = Message::text("m1").with_delivery_mode(crate::DeliveryMode::NonPersistent);
    session.send(create_queue("q"), non_persistent).unwrap();
    session.commit().unwrap();
    assert_eq!(drain_queue(&broker, "q"), ["m1"]);
}
