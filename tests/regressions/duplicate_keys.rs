//! The capacity that duplicate keys use, and their retention.

use nookmq::{AckMode, Broker, ManualClock, Message, Queue};

use crate::admission::{MIB, run_on_disk};
use crate::common::*;

/// Sends and consumes one message for each key. Returns the number that were not duplicates.
pub fn send_and_consume_keys(
    fixture: &BrokerFixture,
    queue: &Queue,
    keys: impl IntoIterator<Item = String>,
) -> TestResult<usize> {
    let session = fixture.create_session(AckMode::Transacted);
    for key in keys {
        session.send(queue, Message::empty().with_duplicate_key(key))?;
    }
    session.commit()?;
    let consumer = session.create_consumer(queue)?;
    let count = std::iter::from_fn(|| consumer.try_receive().unwrap()).count();
    session.commit()?;
    Ok(count)
}

pub fn create_long_keys(batch_index: usize) -> impl Iterator<Item = String> {
    (0..100).map(move |index| format!("{batch_index}.{index}.{}", "k".repeat(1000)))
}

#[test]
fn keys_of_empty_queues_do_not_fill_disk_limit() {
    run_on_disk(Broker::builder().disk_limit(8 * MIB), |fixture| {
        let get_queue = |index: usize| create_queue(&format!("queue{}", index % 8));
        for index in 0..100 {
            let keys = create_long_keys(index);
            assert_eq!(send_and_consume_keys(fixture, &get_queue(index), keys)?, 100);
        }
        assert_eq!(send_and_consume_keys(fixture, &get_queue(99), create_long_keys(99))?, 0);
        assert_eq!(send_and_consume_keys(fixture, &get_queue(0), create_long_keys(0))?, 100);
        Ok(())
    });
}

#[test]
fn key_retention_of_unused_queue_continues_across_restarts() -> TestResult {
    const DAY_SECONDS: u32 = 86_400;
    let (directory, clock) = (tempfile::tempdir()?, ManualClock::new());
    // A discarded duplicate does not renew its key.
    for (elapsed_days, expected_count) in [(0, 1), (4, 0), (4, 1)] {
        clock.advance(elapsed_days * DAY_SECONDS * SECOND);
        let broker = Broker::builder().clock(&clock).open(&directory)?;
        let fixture = BrokerFixture::new(broker, clock.clone())?;
        let count = send_and_consume_keys(&fixture, &fixture.queue, ["key".to_owned()])?;
        assert_eq!(count, expected_count);
        fixture.broker.close()?;
    }
    Ok(())
}
