//! Moves to a dead-letter queue while the disk fails every read.

use std::time::Duration;

use super::{create_queue, create_session, drain_queue, open_broker};
use crate::store::{EMFILE, SimulatedDisk};
use crate::{AckMode, Broker, BrokerSettings, Event, ManualClock, Message, OnExpiry, Policy};

/// The bodies exceed the store's read buffer, and need several batches.
const MESSAGE_COUNT: usize = 1000;
const BODY_BYTES: usize = 2000;
const TIME_TO_LIVE: Duration = Duration::from_secs(1);
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

fn create_settings(clock: &ManualClock) -> BrokerSettings {
    let policy = Policy::new().on_expiry(OnExpiry::DeadLetter);
    Broker::builder().cache_size(0).clock(clock).policy("q", policy)
}

fn list_texts() -> Vec<String> {
    (0..MESSAGE_COUNT).map(|index| format!("{index:BODY_BYTES$}")).collect()
}

fn get_depth(broker: &Broker, name: &str) -> usize {
    broker.queue_stats(create_queue(name)).unwrap().depth() as usize
}

/// Returns a broker whose messages have expired while every read fails with `error_code`.
fn expire_unreadable_messages(
    disk: &SimulatedDisk,
    clock: &ManualClock,
    error_code: i32,
) -> Broker {
    let broker = open_broker(create_settings(clock), disk).unwrap();
    let session = create_session(&broker, AckMode::Transacted).unwrap();
    for text in list_texts() {
        session
            .send(create_queue("q"), Message::text(text).with_time_to_live(TIME_TO_LIVE))
            .unwrap();
    }
    session.commit().unwrap();
    let events = broker.events();
    disk.inject_read_failures(u32::MAX, error_code);
    clock.advance(2 * TIME_TO_LIVE);

    assert!(events.try_iter().any(|event| matches!(event, Event::Problem(_))));
    assert_ne!(get_depth(&broker, "q"), 0);
    assert_eq!(get_depth(&broker, "q") + get_depth(&broker, "DLQ.q"), MESSAGE_COUNT);
    broker
}

#[test]
fn expiry_during_read_failures_is_retried_in_background() {
    for error_code in [SimulatedDisk::EIO, EMFILE] {
        let (disk, clock) = (SimulatedDisk::new(), ManualClock::new());
        let broker = expire_unreadable_messages(&disk, &clock, error_code);
        let session = create_session(&broker, AckMode::Client).unwrap();
        let consumer = session.create_consumer(create_queue("DLQ.q")).unwrap();
        disk.inject_read_failures(0, error_code);

        // Unlike a request for statistics, a receive does not start the retry.
        for expected in list_texts() {
            let delivery = consumer.receive_timeout(TEST_TIMEOUT).unwrap().unwrap();
            assert_eq!(delivery.as_text(), Some(&*expected));
        }
        assert_eq!(get_depth(&broker, "q"), 0);
    }
}

#[test]
fn expiry_during_read_failures_is_completed_after_restart() {
    for error_code in [SimulatedDisk::EIO, EMFILE] {
        let (disk, clock) = (SimulatedDisk::new(), ManualClock::new());
        let broker = expire_unreadable_messages(&disk, &clock, error_code);
        let (crashed, powered_off) = (disk.clone_after_crash(), disk.clone_after_power_loss(0));
        broker.close().unwrap();

        for disk in [disk, crashed, powered_off] {
            disk.inject_read_failures(0, error_code);
            let broker = open_broker(create_settings(&clock), &disk).unwrap();
            assert_eq!(get_depth(&broker, "q"), 0);
            assert!(drain_queue(&broker, "DLQ.q") == list_texts());
        }
    }
}
