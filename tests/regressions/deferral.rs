//! Deferred messages are redelivered after a delay, and count no delivery attempt.

use std::sync::mpsc::channel;
use std::time::Instant;

use nookmq::{AckMode, Broker, Capacity, Error, ManualClock, Message, Outcome, Policy};

use crate::common::*;

#[test]
fn deferred_message_blocks_its_unit_and_counts_no_attempt() {
    for mode in [AckMode::Individual, AckMode::Client, AckMode::Transacted] {
        run_with_policy(Policy::new().max_deliveries(1), move |fixture| {
            fixture.send_messages(["A1", "A2"].map(create_unit_message));
            let consumer = fixture.create_consumer(mode);
            for _ in 0..3 {
                let delivery = receive_expected(&consumer, "A1");
                assert_eq!(delivery.delivery_count(), 1);
                delivery.defer(2 * SECOND)?;
                assert_fails!(delivery.defer(SECOND), Error::IllegalState(_));
                if mode == AckMode::Transacted {
                    consumer.session().commit()?;
                }
                assert!(!fixture.broker.cancel_delayed(&fixture.queue, &delivery.id().unwrap())?);
                fixture.clock.advance(SECOND);
                assert_no_delivery(&consumer);
                fixture.clock.advance(SECOND);
            }
            assert_eq!(fixture.receive_all_texts(), ["A1", "A2"]);
            assert_eq!(fixture.get_queue_stats().counts.returned, 0);
            Ok(())
        });
    }
}

#[test]
fn deferral_survives_restart() -> TestResult {
    let (directory, clock) = (tempfile::tempdir()?, ManualClock::new());
    let open_fixture = || {
        BrokerFixture::new(Broker::builder().clock(&clock).open(directory.path())?, clock.clone())
    };
    let fixture = open_fixture()?;
    fixture.send_messages(["A1", "A2"].map(create_unit_message));
    let consumer = fixture.create_consumer(AckMode::Individual);
    receive_expected(&consumer, "A1").defer(SECOND)?;
    fixture.broker.close()?;

    let consumer = open_fixture()?.create_consumer(AckMode::Auto);
    assert_no_delivery(&consumer);
    clock.advance(SECOND);
    assert_eq!(receive_expected(&consumer, "A1").delivery_count(), 1);
    Ok(())
}

#[cfg(feature = "async")]
#[test]
fn defer_async_redelivers_after_delay() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(["job"]);
        let consumer = fixture.create_consumer(AckMode::Individual);
        futures_lite::future::block_on(receive_expected(&consumer, "job").defer_async(SECOND))?;
        assert_no_delivery(&consumer);
        fixture.clock.advance(SECOND);
        assert!(!receive_expected(&consumer, "job").redelivered());
        Ok(())
    });
}

#[test]
fn deferred_job_discards_sends_and_blocks_its_group() {
    run_with_policy(Policy::new().max_deliveries(1), |fixture| {
        let (call_sender, call_receiver) = channel();
        let output = create_queue("output");
        let destination = output.clone();
        let pool = fixture.factory.workers(&fixture.queue).transacted().start(move |job| {
            job.send(&destination, "result")?;
            call_sender.send((get_text(&job), job.delivery_count()))?;
            Ok(Outcome::Defer(SECOND))
        })?;
        fixture.send_messages(["first", "second"].map(|text| Message::text(text).with_group("g")));
        for _ in 0..3 {
            fixture.clock.advance(SECOND);
            assert_eq!(receive_with_timeout(&call_receiver), ("first".into(), 1));
            fixture.wait_for_stats(|stats| stats.in_flight == 0);
        }
        pool.drain(TEST_TIMEOUT)?;
        assert_eq!(fixture.get_queue_stats().depth(), 2);
        assert!(fixture.browse_queue(&output).is_empty());
        Ok(())
    });
}

/// Only a lower bound is asserted, so a slow machine cannot fail the test.
#[test]
fn handler_failing_with_full_pauses_before_next_message() {
    for is_pool in [false, true] {
        run_in_memory(Broker::builder(), move |fixture| {
            fixture.send_messages(["first", "second"]);
            let (time_sender, call_times) = channel();
            let fail_job = move || {
                _ = time_sender.send(Instant::now());
                Error::Full(Capacity::Memory).into()
            };
            let _guard: Box<dyn Send> = if is_pool {
                Box::new(fixture.factory.workers(&fixture.queue).start(move |_| Err(fail_job()))?)
            } else {
                Box::new(fixture.create_consumer(AckMode::Auto).listen(move |_| Err(fail_job()))?)
            };
            let first_time = receive_with_timeout(&call_times);
            assert!(receive_with_timeout(&call_times) - first_time >= 100 * MILLISECOND);
            Ok(())
        });
    }
}
