//! Extreme durations and wall-clock jumps.

use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nookmq::{AckMode, Backoff, ConnectionFactory, Error, FactorySettings, Message, Policy, Queue};

use crate::common::*;

const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[test]
fn timestamp_is_between_clock_readings_around_send() -> TestResult {
    let to_unix_millis = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap().as_millis();
    let session = ConnectionFactory::from_url("mem://")?.create_session(AckMode::Auto)?;
    let queue = Queue::new("work")?;
    let consumer = session.create_consumer(&queue)?;
    for _ in 0..20_000 {
        let before = to_unix_millis(SystemTime::now());
        session.send(&queue, "m")?;
        let expected_range = before..=to_unix_millis(SystemTime::now());
        assert!(expected_range.contains(&to_unix_millis(consumer.receive()?.timestamp().unwrap())));
    }
    Ok(())
}

#[test]
fn maximum_timeouts_block_until_woken() {
    run_with_policy(Policy::new().max_messages(1), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto);
        let factory = fixture
            .factory
            .clone()
            .with_settings(FactorySettings::new().send_timeout(Duration::MAX));
        let producer = factory.create_session(AckMode::Auto)?.create_producer(&fixture.queue)?;
        thread::scope(|scope| {
            let receiver = scope.spawn(|| consumer.receive_timeout(Duration::MAX));
            fixture.wait_for_stats(|stats| stats.waiting_consumers == 1);
            fixture.send_messages(["m1", "m2"]);
            assert_eq!(get_text(&receiver.join().unwrap()?.unwrap()), "m1");

            let sender = scope.spawn(|| {
                producer.send("m3").and_then(|_| producer.send_timeout("m4", Duration::MAX))
            });
            for text in ["m2", "m3"] {
                fixture.wait_for_stats(|stats| stats.waiting_senders == 1 && stats.ready == 1);
                receive_expected(&consumer, text);
            }
            sender.join().unwrap()?;
            receive_expected(&consumer, "m4");
            Ok(())
        })
    });
}

#[test]
fn zero_timeout_operations_do_not_block() {
    run_with_policy(Policy::new().max_messages(1), |fixture| {
        let (producer, consumer) = (
            fixture.sender.create_producer(&fixture.queue)?,
            fixture.create_consumer(AckMode::Individual),
        );
        assert!(consumer.receive_timeout(Duration::ZERO)?.is_none());
        producer.send_timeout("m1", Duration::ZERO)?;
        assert_fails!(producer.send_timeout("m2", Duration::ZERO), Error::Full(_));
        consumer.receive_timeout(Duration::ZERO)?.unwrap().retry_after(Duration::ZERO)?;
        receive_expected(&consumer, "m1");
        Ok(())
    });
}

#[test]
fn maximum_ttl_delay_retry_and_backoff_do_not_overflow() {
    run_with_policy(
        Policy::new().backoff(Backoff::doubling(Duration::MAX, Duration::MAX)),
        |fixture| {
            let consumer = fixture.create_consumer(AckMode::Individual);
            fixture.send_messages(["retried", "failed"]);
            receive_expected(&consumer, "retried").retry_after(Duration::MAX)?;
            drop(receive_expected(&consumer, "failed"));
            fixture.send_messages([
                Message::text("delayed").with_delay(Duration::MAX),
                Message::text("unexpired").with_time_to_live(Duration::MAX),
            ]);

            fixture.clock.advance(100 * YEAR);
            let unexpired = receive_expected(&consumer, "unexpired");
            assert!(unexpired.expiration() > Some(fixture.clock.now()));
            assert_no_delivery(&consumer);
            assert_eq!(fixture.get_queue_stats().delayed, 3);
            Ok(())
        },
    );
}

#[test]
fn one_nanosecond_ttl_and_delay_are_not_rounded_to_zero() {
    run_on_all_backends(|fixture| {
        let min_duration = Duration::from_nanos(1);
        fixture.send_messages([
            Message::text("expiring").with_time_to_live(min_duration),
            Message::text("delayed").with_delay(min_duration),
        ]);
        assert_eq!((fixture.get_queue_stats().ready, fixture.get_queue_stats().delayed), (1, 1));
        fixture.clock.advance(MILLISECOND);
        assert_eq!(fixture.receive_all_texts(), ["delayed"]);
        Ok(())
    });
}

#[test]
fn broker_delivers_at_maximum_clock_value() {
    run_on_all_backends(|fixture| {
        fixture.send_messages([
            Message::text("expiring").with_time_to_live(YEAR),
            Message::text("delayed").with_delay(YEAR),
        ]);
        fixture.clock.advance(Duration::MAX);
        fixture.send_messages([Message::text("late").with_time_to_live(Duration::MAX)]);
        assert_eq!(fixture.receive_all_texts(), ["delayed", "late"]);

        fixture.send_messages([Message::text("keyed")
            .with_duplicate_key("k")
            .with_time_to_live(YEAR)]);
        fixture.clock.advance(Duration::MAX);
        assert_eq!(fixture.receive_all_texts(), ["keyed"]);
        Ok(())
    });
}

#[test]
fn message_order_is_independent_of_wall_clock() {
    run_on_all_backends(|fixture| {
        let now = fixture.clock.now();
        for (text, time) in [("m1", now + YEAR), ("m2", now), ("m3", UNIX_EPOCH), ("m4", now)] {
            fixture.clock.set(time);
            fixture
                .send_messages([Message::text(text), Message::text(text).with_unit_of_order("A")]);
        }
        assert_eq!(fixture.get_queue_stats().oldest_age, Some(Duration::ZERO));
        assert_eq!(fixture.receive_all_texts(), ["m1", "m1", "m2", "m2", "m3", "m3", "m4", "m4"]);
        Ok(())
    });
}

#[test]
fn wall_clock_jump_does_not_affect_delays_or_retries() {
    for is_forward in [true, false] {
        run_on_all_backends(move |fixture| {
            let consumer = fixture.create_consumer(AckMode::Individual);
            fixture.send_messages([
                Message::text("retried"),
                Message::text("delayed").with_delay(2 * SECOND),
            ]);
            receive_expected(&consumer, "retried").retry_after(SECOND)?;
            let now = fixture.clock.now();
            fixture.clock.set(if is_forward { now + YEAR } else { now - YEAR });

            for text in ["retried", "delayed"] {
                assert_no_delivery(&consumer);
                fixture.clock.advance(SECOND);
                receive_expected(&consumer, text).acknowledge()?;
            }
            Ok(())
        });
    }
}

#[test]
fn expiry_follows_wall_clock_in_both_directions() {
    run_on_all_backends(|fixture| {
        let now = fixture.clock.now();
        fixture.send_messages([Message::text("m1").with_time_to_live(SECOND)]);
        fixture.clock.set(now - YEAR);
        fixture.clock.advance(100 * SECOND);
        assert_eq!(fixture.get_queue_stats().ready, 1);

        let events = fixture.broker.events();
        fixture.clock.set(now + SECOND);
        assert!(matches!(events.try_recv()?, nookmq::Event::Expired { count: 1, .. }));
        Ok(())
    });
}
