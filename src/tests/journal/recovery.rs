//! Recovery of a broker's state from its store.

use super::{
    clone_with_corruption, create_queue, create_session, drain_queue, open_broker, send_texts,
};
use crate::store::{SimulatedDisk, Store, StoreOptions};
use crate::{AckMode, Broker, BrokerSettings, Error, ManualClock, Message, Policy};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

#[test]
fn open_after_transient_lock_failure_succeeds() {
    let disk = SimulatedDisk::new();
    disk.inject_lock_failures(1);
    open_broker(Broker::builder(), &disk).unwrap();
}

#[test]
fn delay_with_clock_at_unix_epoch_persists_across_restart() {
    let (disk, clock) = (SimulatedDisk::new(), ManualClock::new());
    clock.set(SystemTime::UNIX_EPOCH);
    let reopen = || open_broker(Broker::builder().clock(&clock), &disk).unwrap();
    let delayed = Message::text("m").with_delay(Duration::from_secs(1));
    let sender = create_session(&reopen(), AckMode::Auto).unwrap();
    sender.send(create_queue("q"), delayed).unwrap();
    drop(sender);
    let broker = reopen();
    assert!(drain_queue(&broker, "q").is_empty());
    clock.advance(Duration::from_secs(1));
    assert_eq!(drain_queue(&broker, "q"), ["m"]);
}

fn count_entries(disk: &SimulatedDisk) -> usize {
    let (copy, mut entry_count) = (Arc::new(disk.clone_after_crash()), 0);
    Store::open(copy, StoreOptions::default(), |_| entry_count += 1).unwrap();
    entry_count
}

#[test]
fn message_consumed_before_crash_is_removed_on_open() {
    let disk = SimulatedDisk::new();
    let session =
        create_session(&open_broker(Broker::builder(), &disk).unwrap(), AckMode::Auto).unwrap();
    for text in ["consumed", "waiting"] {
        let message = Message::text(text).with_unit_of_order("unit");
        session.send(create_queue("q"), message).unwrap();
    }
    // While a delivery owns its unit, only the delivery state of its entry is stored.
    let consumer = session.create_consumer(create_queue("q")).unwrap();
    let _delivery = consumer.receive().unwrap();
    let crashed_disk = disk.clone_after_crash();
    let before = count_entries(&crashed_disk);
    open_broker(Broker::builder(), &crashed_disk).unwrap().close().unwrap();
    assert_eq!(count_entries(&crashed_disk), before - 1);
}

#[test]
fn failed_open_reports_cause_and_retains_message_at_max_deliveries() {
    let disk = SimulatedDisk::new();
    let create_settings = || Broker::builder().policy("q", Policy::new().max_deliveries(1));
    let session =
        create_session(&open_broker(create_settings(), &disk).unwrap(), AckMode::Client).unwrap();
    session.send(create_queue("q"), "exhausted").unwrap();
    let consumer = session.create_consumer(create_queue("q")).unwrap();
    consumer.receive().unwrap();
    let crashed_disk = disk.clone_after_crash();
    let open_store =
        || Store::open(Arc::new(crashed_disk.clone()), StoreOptions::default(), |_| ()).unwrap();
    let (_, unknown) =
        open_store().append_frame(|frame| frame.put_entries(&[0], &[0xff], |_| ())).unwrap();

    let error = open_broker(create_settings(), &crashed_disk).unwrap_err();
    assert!(matches!(error, Error::UnreadableRecord(id) if id == unknown.get()));
    open_store().append_frame(|frame| frame.remove_entry(unknown)).unwrap();
    assert_eq!(
        drain_queue(&open_broker(create_settings(), &crashed_disk).unwrap(), "DLQ.q"),
        ["exhausted"]
    );
}

fn create_last_value_settings() -> BrokerSettings {
    Broker::builder().policy("q", Policy::new().last_value_property("symbol"))
}

/// Sends messages such as `A1`, for the symbol of their first letter.
fn send_prices(broker: &Broker, names: &[&str]) {
    let session = create_session(broker, AckMode::Auto).unwrap();
    for name in names {
        let price = Message::text(*name).with_property("symbol", &name[..1]);
        session.send(create_queue("q"), price).unwrap();
    }
}

#[test]
fn last_values_stored_without_policy_are_superseded_in_send_order() {
    let disk = SimulatedDisk::new();
    send_prices(&open_broker(create_last_value_settings(), &disk).unwrap(), &["A1", "B1"]);
    let broker_without_policy = open_broker(Broker::builder(), &disk).unwrap();
    send_prices(&broker_without_policy, &["A2", "C1", "D1", "D2", "E1"]);
    send_texts(&broker_without_policy, "q", &["no symbol"]);
    drop(broker_without_policy);
    send_prices(&open_broker(create_last_value_settings(), &disk).unwrap(), &["C2"]);
    let broker = open_broker(create_last_value_settings(), &disk).unwrap();
    send_prices(&broker, &["E2"]);
    assert_eq!(drain_queue(&broker, "q"), ["B1", "A2", "D2", "no symbol", "C2", "E2"]);
}

#[test]
fn changed_last_value_property_supersedes_only_by_new_property() {
    let disk = SimulatedDisk::new();
    let send = |broker: &Broker, text: &str, symbol: &str, region: &str| {
        let price =
            Message::text(text).with_property("symbol", symbol).with_property("region", region);
        let session = create_session(broker, AckMode::Auto).unwrap();
        session.send(create_queue("q"), price).unwrap();
    };
    let broker = open_broker(create_last_value_settings(), &disk).unwrap();
    send(&broker, "retained", "1", "2");
    send(&broker, "replaced", "3", "4");
    drop(broker);
    let region_settings =
        Broker::builder().policy("q", Policy::new().last_value_property("region"));
    let broker = open_broker(region_settings, &disk).unwrap();
    send(&broker, "region 1", "5", "1");
    send(&broker, "region 4", "6", "4");
    assert_eq!(drain_queue(&broker, "q"), ["retained", "region 1", "region 4"]);
}

#[test]
fn open_with_stored_last_value_keys_reads_no_bodies() {
    let disk = SimulatedDisk::new();
    let broker = open_broker(create_last_value_settings(), &disk).unwrap();
    send_texts(&broker, "other", &["unkeyed"]);
    send_prices(&broker, &["A1"]);
    drop(broker);
    let (broker_disk, store_disk) = (disk.clone_after_crash(), disk.clone_after_crash());
    open_broker(create_last_value_settings(), &broker_disk).unwrap();
    Store::open(Arc::new(store_disk.clone()), StoreOptions::default(), |_| {}).unwrap();
    assert_eq!(broker_disk.get_read_counts(), store_disk.get_read_counts());
}

#[test]
fn open_with_corrupt_last_value_body_succeeds() {
    let disk = SimulatedDisk::new();
    send_prices(&open_broker(Broker::builder(), &disk).unwrap(), &["A-corrupt", "B1", "B2"]);
    let broker =
        open_broker(create_last_value_settings(), &clone_with_corruption(&disk, "A-corrupt"))
            .unwrap();
    assert_eq!(broker.queue_stats(create_queue("q")).unwrap().ready, 2);
}
