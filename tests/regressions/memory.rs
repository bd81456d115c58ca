//! Workloads whose allocations must stay under twice the broker's memory limit.
//!
//! Only the allocations of the test's thread are counted, so each test does its work there.

use nookmq::{AckMode, Broker, Error, ManualClock, Message, Policy};

use crate::admission::{KIB, MIB, create_message, run_on_disk};
use crate::common::*;
use crate::dead_letter_limits::{count_dead_letters, create_expiry_policy};
use crate::duplicate_keys::{create_long_keys, send_and_consume_keys};

#[track_caller]
fn assert_peak_memory(memory_limit: u64, workload: impl FnOnce() -> TestResult) {
    let allocations = allocation_counter::measure(|| workload().unwrap());
    assert!(allocations.bytes_max < 2 * memory_limit, "limit {memory_limit}: {allocations:?}");
}

/// Converts [`Error::Full`] to `false`.
fn is_accepted<T>(result: Result<T, impl Into<Error>>) -> bool {
    match result.map_err(Into::into) {
        Ok(_) => true,
        Err(Error::Full(_) | Error::NeverFits(_)) => false,
        Err(error) => panic!("unexpected error: {error}"),
    }
}

const LARGE_MESSAGE_COUNT: u64 = 96;
const MOVE_MEMORY_LIMIT: u64 = 8 * MIB;

/// Stores 48 MiB of messages that expire after a second, and runs `test` with a function that
/// opens the store under a policy.
fn run_with_large_stored_messages(
    test: impl FnOnce(&ManualClock, &dyn Fn(Policy) -> TestResult<BrokerFixture>) -> TestResult,
) -> TestResult {
    let (directory, clock) = (tempfile::tempdir()?, ManualClock::new());
    let open_fixture = |policy| {
        let settings = Broker::builder().memory_limit(MOVE_MEMORY_LIMIT).cache_size(0);
        let broker = settings.clock(&clock).policy("work", policy).open(&directory)?;
        BrokerFixture::new(broker, clock.clone())
    };
    let fixture = open_fixture(Policy::new())?;
    let message = create_message(512 * KIB).with_time_to_live(SECOND);
    for _ in 0..LARGE_MESSAGE_COUNT / 8 {
        fixture.send_batch(vec![message.clone(); 8]);
    }
    fixture.broker.close()?;
    test(&clock, &open_fixture)
}

fn wait_for_large_dead_letters(fixture: &BrokerFixture) -> TestResult {
    wait_until(|| count_dead_letters(fixture) == LARGE_MESSAGE_COUNT);
    Ok(())
}

#[test]
fn expiry_and_redrive_of_large_stored_messages_use_bounded_memory() -> TestResult {
    run_with_large_stored_messages(|clock, open_fixture| {
        let fixture = open_fixture(create_expiry_policy())?;
        assert_peak_memory(MOVE_MEMORY_LIMIT, || {
            clock.advance(2 * SECOND);
            wait_for_large_dead_letters(&fixture)?;
            let redriven = fixture.broker.redrive(fixture.get_dead_letter_queue(), "")?;
            assert_eq!(redriven.moved, LARGE_MESSAGE_COUNT);
            Ok(())
        });
        Ok(())
    })
}

#[test]
fn expiry_of_large_stored_messages_during_open_uses_bounded_memory() -> TestResult {
    run_with_large_stored_messages(|clock, open_fixture| {
        clock.advance(2 * SECOND);
        assert_peak_memory(MOVE_MEMORY_LIMIT, || {
            wait_for_large_dead_letters(&open_fixture(create_expiry_policy())?)
        });
        Ok(())
    })
}

#[test]
fn last_attempt_of_large_stored_messages_uses_bounded_memory() -> TestResult {
    run_with_large_stored_messages(|_, open_fixture| {
        let fixture = open_fixture(Policy::new().max_deliveries(1))?;
        assert_peak_memory(MOVE_MEMORY_LIMIT, || {
            let consumer = fixture.create_consumer(AckMode::Client);
            while consumer.try_receive()?.is_some() {}
            consumer.session().recover()?;
            wait_for_large_dead_letters(&fixture)
        });
        Ok(())
    })
}

#[test]
fn exhausted_large_stored_messages_during_open_use_bounded_memory() -> TestResult {
    run_with_large_stored_messages(|_, open_fixture| {
        let fixture = open_fixture(Policy::new())?;
        let consumer = fixture.create_consumer(AckMode::Client);
        while consumer.try_receive()?.is_some() {}
        fixture.broker.close()?;
        assert_peak_memory(MOVE_MEMORY_LIMIT, || {
            wait_for_large_dead_letters(&open_fixture(Policy::new().max_deliveries(1))?)
        });
        Ok(())
    })
}

#[test]
fn dead_letters_with_long_reasons_stay_within_memory_limit() {
    run_in_memory(Broker::builder().memory_limit(MIB), |fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        let consumer = fixture.create_consumer(AckMode::Individual);
        assert_peak_memory(MIB, || {
            let count = (0..).take_while(|_| is_accepted(producer.try_send("failing"))).count();
            while let Some(delivery) = consumer.try_receive()? {
                delivery.dead_letter("x".repeat(4000))?;
            }
            assert_eq!(count_dead_letters(fixture), count as u64);
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn queues_with_one_message_stay_within_memory_limit() {
    run_in_memory(Broker::builder().memory_limit(4 * MIB), |fixture| {
        assert_peak_memory(4 * MIB, || {
            for index in 0..10_000 {
                let producer =
                    fixture.sender.create_producer(create_queue(&format!("q{index}")))?;
                if !is_accepted(producer.try_send("m")) {
                    break;
                }
            }
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn empty_queues_with_duplicate_key_stay_within_memory_limit_and_accept_sends() {
    for memory_limit in [4 * MIB, 16 * MIB] {
        run_in_memory(Broker::builder().memory_limit(memory_limit), move |fixture| {
            assert_peak_memory(memory_limit, || {
                for index in 0..memory_limit / (2 * KIB) {
                    let queue = create_queue(&format!("q{index}"));
                    let producer = fixture.sender.create_producer(&queue)?;
                    producer.try_send(Message::empty().with_duplicate_key("key"))?;
                    fixture.sender.create_consumer(&queue)?.receive()?;
                }
                Ok(())
            });
            Ok(())
        });
    }
}

#[test]
fn full_duplicate_windows_stay_within_memory_limit() {
    let settings = Broker::builder().policy(">", Policy::new().duplicate_window(100));
    run_in_memory(settings.memory_limit(8 * MIB), |fixture| {
        assert_peak_memory(8 * MIB, || {
            for index in 0..200 {
                let queue = create_queue(&format!("q{index}"));
                assert_eq!(send_and_consume_keys(fixture, &queue, create_long_keys(0))?, 100);
            }
            Ok(())
        });
        Ok(())
    });
}

fn assert_stored_backlog_memory(create_message: fn(u32) -> Message) {
    run_on_disk(Broker::builder().memory_limit(2 * MIB).cache_size(0), |fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        let producer = session.create_producer(&fixture.queue)?;
        assert_peak_memory(2 * MIB, || {
            for index in (0..).take_while(|n| is_accepted(producer.try_send(create_message(*n)))) {
                if index % 200 == 0 {
                    session.commit()?;
                }
            }
            assert!(fixture.get_queue_stats().depth() > 2000);
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn stored_messages_with_distinct_groups_stay_within_memory_limit() {
    assert_stored_backlog_memory(|index| Message::empty().with_group(index.to_string()));
}

#[test]
fn stored_messages_with_distinct_units_stay_within_memory_limit() {
    assert_stored_backlog_memory(|index| Message::empty().with_unit_of_order(index.to_string()));
}

#[test]
fn stored_messages_with_distinct_delays_stay_within_memory_limit() {
    assert_stored_backlog_memory(|index| Message::empty().with_delay((index + 1) * SECOND));
}

#[test]
fn map_bodies_stay_within_memory_limit() {
    run_in_memory(Broker::builder().memory_limit(2 * MIB), |fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        assert_peak_memory(2 * MIB, || {
            while is_accepted(producer.try_send(Message::map([("key", 1)]))) {}
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn parked_units_without_messages_stay_within_memory_limit() {
    let policy = Policy::new().park_units(true);
    let dropping_policy = policy.clone().when_full(nookmq::WhenFull::DropOldest);
    for settings in [
        Broker::builder().memory_limit(MIB).policy("work", policy.clone()),
        Broker::builder().policy("work", policy.memory_limit(MIB)),
        Broker::builder().policy("work", dropping_policy.memory_limit(MIB)),
    ] {
        run_in_memory(settings, |fixture| {
            let producer = fixture.sender.create_producer(&fixture.queue)?;
            let get_unit = |index: usize| format!("{index:0500}");
            let mut unit_count = 0;
            assert_peak_memory(MIB, || {
                let message = Message::empty().with_time_to_live(SECOND);
                while unit_count < 5000
                    && is_accepted(
                        producer.try_send(message.clone().with_unit_of_order(get_unit(unit_count))),
                    )
                {
                    unit_count += 1;
                    fixture.clock.advance(2 * SECOND);
                }
                Ok(())
            });
            for index in 0..unit_count {
                assert!(fixture.broker.resume_unit(&fixture.queue, get_unit(index))?);
            }
            assert_eq!(fixture.broker.stats()?.memory, 0);
            producer.try_send(create_message(MIB / 2))?;
            Ok(())
        });
    }
}
