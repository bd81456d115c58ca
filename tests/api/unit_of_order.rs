//! Unit-of-Order.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use nookmq::{AckMode, Backoff, Consumer, FactorySettings, Message, Policy, Topic};

use crate::common::*;

#[test]
fn retry_blocks_only_its_own_unit() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["A1", "A2", "B1"].map(create_unit_message));
        receive_expected(&consumer, "A1").retry_after(5 * SECOND)?;
        receive_expected(&consumer, "B1").acknowledge()?;
        fixture.clock.advance(5 * SECOND - MILLISECOND);
        assert_no_delivery(&consumer);

        fixture.clock.advance(MILLISECOND);
        receive_expected(&consumer, "A1").acknowledge()?;
        receive_expected(&consumer, "A2");
        Ok(())
    });
}

#[test]
fn message_sent_to_owned_unit_waits_for_release() {
    for mode in ACK_MODES {
        run_on_all_backends(move |fixture| {
            let (owner, other) =
                (fixture.create_consumer(mode), fixture.create_consumer(AckMode::Auto));
            fixture.send_messages([create_unit_message("A1")]);
            let delivery = receive_expected(&owner, "A1");
            fixture.send_messages([create_unit_message("A2")]);
            assert_no_delivery(&other);

            let waiter = thread::spawn(move || get_text(&other.receive().unwrap()));
            fixture.wait_for_stats(|stats| stats.waiting_consumers == 1);
            match mode {
                AckMode::Auto | AckMode::DupsOk => drop(delivery),
                AckMode::Client | AckMode::Individual => delivery.acknowledge()?,
                AckMode::Transacted => owner.session().commit()?,
            }
            assert_eq!(waiter.join().unwrap(), "A2");
            Ok(())
        });
    }
}

#[test]
fn next_receive_in_auto_mode_releases_unit() {
    run_on_all_backends(|fixture| {
        let (owner, other) =
            (fixture.create_consumer(AckMode::Auto), fixture.create_consumer(AckMode::Auto));
        fixture.send_messages(["A1", "B1", "A2", "B2"].map(create_unit_message));
        let first = receive_expected(&owner, "A1");
        let _second = receive_expected(&owner, "B1");
        drop(first);
        assert_eq!(receive_all_texts(&other), ["A2"]);
        Ok(())
    });
}

#[test]
fn individual_mode_allows_one_in_flight_message_per_unit() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["A1", "A2"].map(create_unit_message));
        let first = receive_expected(&consumer, "A1");
        assert_no_delivery(&consumer);
        assert_eq!(fixture.get_queue_stats().blocked, 1);
        first.acknowledge()?;
        receive_expected(&consumer, "A2");
        Ok(())
    });
}

#[test]
fn dead_lettered_or_expired_head_unblocks_unit() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages([
            create_unit_message("A1"),
            create_unit_message("A2").with_time_to_live(SECOND),
            create_unit_message("A3"),
        ]);
        receive_expected(&consumer, "A1").dead_letter("bad")?;
        fixture.clock.advance(SECOND);
        receive_expected(&consumer, "A3");
        Ok(())
    });
}

#[test]
fn parked_unit_blocks_until_resumed_and_redriven_head_is_first() {
    run_with_policy(Policy::new().park_units(true), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["A1", "A2", "B1"].map(create_unit_message));
        receive_expected(&consumer, "A1").dead_letter("bad")?;
        receive_expected(&consumer, "B1").acknowledge()?;
        fixture.send_messages([create_unit_message("A3")]);
        fixture.broker.redrive(fixture.get_dead_letter_queue(), "")?;
        assert_no_delivery(&consumer);

        assert!(!fixture.broker.resume_unit(&fixture.queue, "B")?);
        assert!(fixture.broker.resume_unit(&fixture.queue, "A")?);
        assert_eq!(fixture.receive_all_texts(), ["A1", "A2", "A3"]);
        Ok(())
    });
}

#[test]
fn expired_head_parks_otherwise_empty_unit() {
    run_with_policy(Policy::new().park_units(true), |fixture| {
        fixture.send_messages([create_unit_message("A1").with_time_to_live(SECOND)]);
        fixture.clock.advance(SECOND);
        fixture.send_messages([create_unit_message("A2")]);
        let consumer = fixture.create_consumer(AckMode::Auto);
        assert_no_delivery(&consumer);

        let waiter = thread::spawn(move || get_text(&consumer.receive().unwrap()));
        fixture.wait_for_stats(|stats| stats.waiting_consumers == 1);
        assert!(fixture.broker.resume_unit(&fixture.queue, "A")?);
        assert_eq!(waiter.join().unwrap(), "A2");
        Ok(())
    });
}

#[test]
fn unit_name_precedence_is_message_then_producer_then_factory() {
    run_on_all_backends(|fixture| {
        let factory =
            fixture.factory.clone().with_settings(FactorySettings::new().unit_of_order("factory"));
        let default_producer =
            factory.create_session(AckMode::Auto)?.create_producer(&fixture.queue)?;
        let unit_producer = default_producer.clone().with_unit_of_order("producer");
        unit_producer.send(Message::text("message").with_unit_of_order("message"))?;
        unit_producer.send("producer")?;
        default_producer.send("factory")?;

        let consumer = fixture.create_consumer(AckMode::Auto);
        for unit in ["message", "producer", "factory"] {
            assert_eq!(
                receive_expected(&consumer, unit).property("JMS_BEA_UnitOfOrder"),
                Some(unit.into())
            );
        }
        Ok(())
    });
}

#[test]
fn unit_of_order_per_session_assigns_distinct_units() {
    run_on_all_backends(|fixture| {
        let factory = fixture
            .factory
            .clone()
            .with_settings(FactorySettings::new().unit_of_order_per_session());
        let connection = factory.create_connection()?;
        let sessions =
            [connection.create_session(AckMode::Auto)?, connection.create_session(AckMode::Auto)?];
        for session in [0, 1, 0] {
            sessions[session].send(&fixture.queue, "m")?;
        }
        let messages = fixture.browse_queue(&fixture.queue);
        let units: Vec<_> =
            messages.iter().map(|message| message.unit_of_order().unwrap()).collect();
        assert_eq!(units[0], units[2]);
        assert_ne!(units[0], units[1]);
        Ok(())
    });
}

#[test]
fn unit_ownership_is_per_subscription() {
    run_on_all_backends(|fixture| {
        let topic = Topic::new("news")?;
        let create_subscriber = |name| {
            fixture.create_session(AckMode::Client).consumer(&topic).shared_durable(name).create()
        };
        let (owner, same_subscription, other_subscription) =
            (create_subscriber("pool")?, create_subscriber("pool")?, create_subscriber("other")?);
        for name in ["A1", "A2"] {
            fixture.sender.send(&topic, create_unit_message(name))?;
        }
        receive_expected(&owner, "A1");
        assert_no_delivery(&same_subscription);
        assert_eq!(receive_all_texts(&other_subscription), ["A1", "A2"]);
        Ok(())
    });
}

const PRODUCER_COUNT: usize = 4;
const UNIT_COUNT: usize = 12;
const MESSAGES_PER_UNIT: i32 = 25;

/// The state of one unit, as the workers record it. A worker sets `owner` after receiving and
/// clears it before settling, so a second owner means that the broker assigned the unit to two
/// sessions.
#[derive(Default)]
struct UnitTracker {
    owner: Option<usize>,
    completed: Vec<i32>,
}

#[test]
fn concurrent_sessions_own_units_exclusively_and_complete_in_order() {
    run_with_policy(
        Policy::new().max_deliveries(u32::MAX).backoff(Backoff::fixed(MILLISECOND)),
        |fixture| {
            let trackers: [Mutex<UnitTracker>; UNIT_COUNT] = Default::default();
            let failure_count = AtomicUsize::new(0);
            thread::scope(|scope| {
                let (trackers, failure_count) = (&trackers, &failure_count);
                let mut threads = Vec::new();
                for (worker_index, mode) in ACK_MODES.into_iter().cycle().take(10).enumerate() {
                    threads.push(scope.spawn(move || {
                        run_worker(
                            worker_index,
                            &fixture.create_consumer(mode),
                            trackers,
                            failure_count,
                        )
                    }));
                }
                threads.extend(
                    (0..PRODUCER_COUNT)
                        .map(|producer| scope.spawn(move || run_producer(producer, fixture))),
                );
                let total = UNIT_COUNT as u64 * MESSAGES_PER_UNIT as u64;
                // If a thread panics, its unit never completes and this deadline passes.
                let deadline = std::time::Instant::now() + TEST_TIMEOUT;
                while fixture.get_queue_stats().counts.acknowledged < total
                    && std::time::Instant::now() < deadline
                {
                    fixture.clock.advance(MILLISECOND);
                    thread::sleep(MILLISECOND);
                }
                fixture.broker.close()?;
                threads.into_iter().try_for_each(|thread| thread.join().unwrap())
            })?;

            assert!(failure_count.into_inner() > 0);
            for tracker in trackers {
                assert_eq!(tracker.into_inner()?.completed, Vec::from_iter(0..MESSAGES_PER_UNIT));
            }
            Ok(())
        },
    );
}

/// Sends this producer's units with random priorities. Some transactions are rolled back and
/// resent.
fn run_producer(producer: usize, fixture: &BrokerFixture) -> TestResult {
    let mut random = fastrand::Rng::with_seed(producer as u64);
    let session = fixture.create_session(AckMode::Transacted);
    let mut sequence = 0;
    while sequence < MESSAGES_PER_UNIT {
        for unit in (producer..UNIT_COUNT).step_by(PRODUCER_COUNT) {
            let message = Message::empty()
                .with_unit_of_order(unit.to_string())
                .with_property("sequence", sequence);
            session.send(&fixture.queue, message.with_priority(random.u8(..10)))?;
        }
        if random.u8(..5) == 0 {
            session.rollback()?;
        } else {
            session.commit()?;
            sequence += 1;
        }
    }
    Ok(())
}

fn run_worker(
    worker_index: usize,
    consumer: &Consumer,
    trackers: &[Mutex<UnitTracker>],
    failure_count: &AtomicUsize,
) -> TestResult {
    let mut random = fastrand::Rng::with_seed(100 + worker_index as u64);
    let (session, mode) = (consumer.session(), consumer.session().ack_mode());
    let allows_multiple_in_flight = matches!(mode, AckMode::Client | AckMode::Transacted);
    let can_fail = allows_multiple_in_flight || mode == AckMode::Individual;

    // Receiving fails when the test closes the broker.
    while let Ok(first) = consumer.receive() {
        let mut deliveries = vec![first];
        while allows_multiple_in_flight && random.bool() {
            deliveries.extend(consumer.try_receive()?);
        }
        let mut sequences = Vec::new();
        for delivery in &deliveries {
            let tracker = &trackers[delivery.unit_of_order().unwrap().parse::<usize>()?];
            let previous_owner = tracker.lock().unwrap().owner.replace(worker_index);
            assert!(
                previous_owner.is_none_or(|previous_owner| previous_owner == worker_index),
                "two sessions own the same unit"
            );
            sequences.push((tracker, delivery.property_as::<i32>("sequence")?.unwrap()));
        }
        thread::yield_now();

        let should_fail = can_fail && random.u8(..3) == 0;
        failure_count.fetch_add(should_fail.into(), Ordering::Relaxed);
        for (tracker, sequence) in sequences {
            let mut tracker = tracker.lock().unwrap();
            tracker.owner = None;
            tracker.completed.extend((!should_fail).then_some(sequence));
        }
        match (mode, should_fail) {
            (AckMode::Transacted, true) => session.rollback()?,
            (AckMode::Transacted, false) => session.commit()?,
            (AckMode::Client, true) => session.recover()?,
            (_, true) => match random.u8(..3) {
                0 => deliveries[0].release()?,
                1 => deliveries[0].retry_after(Duration::from_millis(random.u64(..3)))?,
                _ => drop(deliveries),
            },
            (_, false) => deliveries[0].acknowledge()?,
        }
    }
    Ok(())
}

#[test]
fn dropping_earlier_auto_delivery_keeps_unit_owned() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(["a1", "a2", "a3"].map(create_unit_message));
        let (owner, other) =
            (fixture.create_consumer(AckMode::Auto), fixture.create_consumer(AckMode::Auto));
        let (first, second) = (receive_expected(&owner, "a1"), receive_expected(&owner, "a2"));
        drop(first);
        assert_no_delivery(&other);
        drop(second);
        receive_expected(&other, "a3");
        Ok(())
    });
}
