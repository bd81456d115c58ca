//! Backlogs on disk, and their state after a restart.

use crate::common::{TEST_TIMEOUT, get_directory_size, wait_until_ok};
use crate::common::{create_queue, create_session};
use crate::{browse_texts, select_size};
use nookmq::{AckMode, Backoff, Broker, ManualClock, Message, Policy};
use std::time::Duration;

#[test]
fn selector_finds_match_behind_10000_messages_on_disk() {
    let temp_directory = tempfile::tempdir().unwrap();
    let broker = Broker::builder().cache_size(0).open(temp_directory.path()).unwrap();
    let sender = create_session(&broker, AckMode::Transacted);
    for colour in std::iter::repeat_n("blue", 10_000).chain(["red"]) {
        sender
            .send(create_queue("q"), Message::text(colour).with_property("colour", colour))
            .unwrap();
    }
    sender.commit().unwrap();
    let assert_red_is_received = |broker: &Broker| {
        let session = create_session(broker, AckMode::Client);
        let consumer =
            session.create_consumer_with_selector(create_queue("q"), "colour = 'red'").unwrap();
        assert_eq!(consumer.try_receive().unwrap().unwrap().as_text(), Some("red"));
    };
    assert_red_is_received(&broker);
    broker.close().unwrap();
    assert_red_is_received(&Broker::open(temp_directory.path()).unwrap());
}

#[test]
fn retry_schedule_survives_restart_at_every_attempt() {
    let (temp_directory, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let policy =
        Policy::new().backoff(Backoff::doubling(Duration::from_secs(1), Duration::from_secs(4)));
    let open = || {
        Broker::builder()
            .clock(&clock)
            .policy("q", policy.clone())
            .open(temp_directory.path())
            .unwrap()
    };
    // Rolls back the next delivery, if there is one, and returns its delivery count.
    let fail_delivery = || {
        let session = create_session(&open(), AckMode::Transacted);
        let count = Some(
            session
                .create_consumer(create_queue("q"))
                .unwrap()
                .try_receive()
                .unwrap()?
                .delivery_count(),
        );
        session.rollback().unwrap();
        count
    };
    create_session(&open(), AckMode::Auto).send(create_queue("q"), Message::text("m")).unwrap();
    assert_eq!(fail_delivery(), Some(1));
    for (count, delay_millis) in (2..).zip([1000, 2000, 4000, 4000]) {
        clock.advance(Duration::from_millis(delay_millis - 1));
        assert_eq!(fail_delivery(), None);
        clock.advance(Duration::from_millis(1));
        assert_eq!(fail_delivery(), Some(count));
    }
}

#[test]
fn old_message_does_not_prevent_log_compaction() {
    let temp_directory = tempfile::tempdir().unwrap();
    let segment_bytes = select_size(1 << 19, 1 << 24);
    let broker = Broker::builder().segment_size(segment_bytes).open(temp_directory.path()).unwrap();
    create_session(&broker, AckMode::Auto)
        .send(create_queue("retained"), Message::text("old"))
        .unwrap();
    let session = create_session(&broker, AckMode::Client);
    let consumer = session.create_consumer(create_queue("busy")).unwrap();
    let body = vec![1; 1 << 16];
    for _ in 0..select_size(512, 16_384) {
        session.send(create_queue("busy"), Message::bytes(&body[..])).unwrap();
        consumer.receive().unwrap().acknowledge().unwrap();
    }
    // Compaction reclaims space in the background and emits no event.
    wait_until_ok(TEST_TIMEOUT, || {
        let store_bytes = get_directory_size(temp_directory.path());
        if store_bytes > 6 * segment_bytes {
            return Err(format!("the store still uses {store_bytes} bytes"));
        }
        Ok(())
    });
    broker.close().unwrap();
    let broker = Broker::open(temp_directory.path()).unwrap();
    assert_eq!(broker.stats().unwrap().queues.iter().map(|queue| queue.depth()).sum::<u64>(), 1);
    assert_eq!(browse_texts(&broker, "retained"), ["old"]);
}

#[cfg(feature = "serde")]
#[test]
fn newer_value_replaces_values_imported_or_redriven_in_maintenance() -> nookmq::Result<()> {
    let temp_directory = tempfile::tempdir().unwrap();
    let create_last_value_settings =
        || Broker::builder().policy("q", Policy::new().last_value_property("symbol"));
    let send = |broker: &Broker, name: &str| {
        let price = Message::text(name).with_property("symbol", &name[..1]);
        create_session(broker, AckMode::Auto).send(create_queue("q"), price)
    };
    let (source_broker, mut lines) = (Broker::in_memory(), Vec::new());
    send(&source_broker, "A imported")?;
    source_broker.export(&mut lines).unwrap();

    let broker = create_last_value_settings().open(temp_directory.path())?;
    send(&broker, "B redriven")?;
    let consumer =
        create_session(&broker, AckMode::Individual).create_consumer(create_queue("q"))?;
    consumer.receive()?.dead_letter("not now")?;
    broker.close()?;

    let maintenance_broker = Broker::builder().open_for_maintenance(temp_directory.path())?;
    maintenance_broker.import(&lines[..]).unwrap();
    maintenance_broker.redrive(create_queue("DLQ.q"), "")?;
    maintenance_broker.close()?;

    let broker = create_last_value_settings().open(temp_directory.path())?;
    assert_eq!(browse_texts(&broker, "q"), ["A imported", "B redriven"]);
    send(&broker, "A later")?;
    send(&broker, "B later")?;
    assert_eq!(browse_texts(&broker, "q"), ["A later", "B later"]);
    Ok(())
}
