//! An export is a consistent snapshot, and an import can be repeated.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::SystemTime;

use nookmq::{AckMode, Broker, ManualClock, Message, Policy, Queue, Topic};

use crate::common::*;
use crate::restart_fixture::*;

fn export_to_string(broker: &Broker) -> String {
    let mut lines = Vec::new();
    broker.export(&mut lines).unwrap();
    String::from_utf8(lines).unwrap()
}

fn create_memory_fixture(clock: &ManualClock) -> TestResult<BrokerFixture> {
    BrokerFixture::new(Broker::builder().clock(clock).in_memory()?, clock.clone())
}

fn import_into_memory(lines: &str, clock: &ManualClock) -> TestResult<BrokerFixture> {
    let fixture = create_memory_fixture(clock)?;
    fixture.broker.import(lines.as_bytes())?;
    Ok(fixture)
}

#[track_caller]
fn assert_each_message_exported_once(lines: &str, expected_count: usize) {
    let copy = import_into_memory(lines, &ManualClock::new()).unwrap();
    let mut messages = copy.browse_queue(&copy.queue);
    messages.extend(copy.browse_queue(create_queue("done")));
    assert_eq!(messages.len(), expected_count);
    assert_eq!(messages.iter().map(get_text).collect::<BTreeSet<_>>().len(), expected_count);
}

/// Moves up to `max_count` messages in one transaction.
fn move_messages(broker: &Broker, source: &Queue, target: &Queue, max_count: usize) {
    let session = create_session(broker, AckMode::Transacted);
    let consumer = session.create_consumer(source).unwrap();
    for delivery in std::iter::from_fn(|| consumer.try_receive().unwrap()).take(max_count) {
        session.send(target, get_text(&delivery)).unwrap();
    }
    session.commit().unwrap();
}

/// Calls `callback` before each write.
struct CallbackWriter<F> {
    bytes: Vec<u8>,
    callback: F,
}

impl<F: FnMut()> Write for CallbackWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.callback)();
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn export_includes_messages_moved_while_it_writes() {
    run_on_all_backends(|fixture| {
        // The bodies exceed the export's write buffer several times.
        fixture.send_batch((0..600).map(|index| format!("{index:1000}")));
        let done = create_queue("done");
        let callback = || move_messages(&fixture.broker, &fixture.queue, &done, 300);
        let mut output = CallbackWriter { bytes: Vec::new(), callback };

        fixture.broker.export(&mut output)?;

        assert_eq!(fixture.get_queue_stats().depth(), 0);
        assert_each_message_exported_once(str::from_utf8(&output.bytes)?, 600);
        Ok(())
    });
}

#[test]
fn export_concurrent_with_transacted_worker_has_each_message_once() {
    run_on_all_backends(|fixture| {
        fixture.send_batch((0..100).map(|index| index.to_string()));
        let (done, should_stop) = (create_queue("done"), AtomicBool::new(false));
        let exports: Vec<_> = thread::scope(|scope| {
            scope.spawn(|| {
                while !should_stop.load(Ordering::Relaxed) {
                    move_messages(&fixture.broker, &fixture.queue, &done, 7);
                    move_messages(&fixture.broker, &done, &fixture.queue, 5);
                }
            });
            let export_lines = |_| {
                let mut lines = Vec::new();
                fixture.broker.export(&mut lines).map(|_| lines)
            };
            let exports = (0..30).map(export_lines).collect();
            should_stop.store(true, Ordering::Relaxed);
            exports
        });
        for lines in exports {
            assert_each_message_exported_once(str::from_utf8(&lines?)?, 100);
        }
        Ok(())
    });
}

#[test]
fn export_includes_messages_in_flight_and_omits_uncommitted_sends() {
    for mode in [AckMode::Individual, AckMode::Client, AckMode::Transacted] {
        run_on_all_backends(move |fixture| {
            fixture.send_messages(["A1", "A2"].map(create_unit_message));
            let consumer = fixture.create_consumer(mode);
            let _in_flight = receive_expected(&consumer, "A1");
            let transaction = fixture.create_session(AckMode::Transacted);
            transaction.send(&fixture.queue, "uncommitted")?;

            let copy = import_into_memory(&export_to_string(&fixture.broker), &fixture.clock)?;
            assert!(copy.browse_queue(&copy.queue).first().is_some_and(Message::redelivered));
            assert_eq!(copy.receive_all_texts(), ["A1", "A2"]);
            Ok(())
        });
    }
}

#[test]
fn export_preserves_order_within_and_between_units() {
    run_on_all_backends(|fixture| {
        let transaction = fixture.create_session(AckMode::Transacted);
        for text in ["A1", "C1"] {
            transaction.send(&fixture.queue, create_unit_message(text))?;
        }
        fixture.send_messages(["B1", "A2"].map(create_unit_message));
        transaction.commit()?;
        let consumer = fixture.create_consumer(AckMode::Individual);
        let _in_flight = receive_expected(&consumer, "B1");

        let copy = import_into_memory(&export_to_string(&fixture.broker), &fixture.clock)?;
        assert_eq!(copy.receive_all_texts(), ["B1", "A1", "A2", "C1"]);
        Ok(())
    });
}

#[test]
fn deferred_message_is_imported_as_retry() {
    run_on_all_backends(|fixture| {
        let source = create_memory_fixture(&fixture.clock)?;
        let id = source.sender.send(&source.queue, "job")?;
        receive_expected(&source.create_consumer(AckMode::Individual), "job").defer(SECOND)?;

        fixture.broker.import(export_to_string(&source.broker).as_bytes())?;

        assert!(!fixture.broker.cancel_delayed(&fixture.queue, &id)?);
        let consumer = fixture.create_consumer(AckMode::Auto);
        assert_no_delivery(&consumer);
        fixture.clock.advance(SECOND);
        assert_eq!(receive_expected(&consumer, "job").delivery_count(), 1);
        Ok(())
    });
}

#[test]
fn delay_imported_at_1970_does_not_exceed_original_length() {
    run_on_all_backends(|fixture| {
        fixture.send_messages([Message::text("delayed").with_delay(SECOND)]);
        let clock = ManualClock::new();
        clock.set(SystemTime::UNIX_EPOCH);
        let copy = import_into_memory(&export_to_string(&fixture.broker), &clock)?;
        assert!(copy.receive_all_texts().is_empty());
        clock.advance(SECOND);
        assert_eq!(copy.receive_all_texts(), ["delayed"]);
        Ok(())
    });
}

/// Exports `a`, `b` and `c` in `work`, and two dead letters in `DLQ` that have the same id.
fn create_sample_export() -> TestResult<String> {
    let source = create_memory_fixture(&ManualClock::new())?;
    source.send_messages(["a", "b", "c"]);
    let (session, topic) = (source.create_session(AckMode::Individual), Topic::new("prices")?);
    let subscribers = [session.create_consumer(&topic)?, session.create_consumer(&topic)?];
    session.send(&topic, "price")?;
    for subscriber in &subscribers {
        receive_expected(subscriber, "price").dead_letter("rejected")?;
    }
    Ok(export_to_string(&source.broker))
}

fn assert_sample_is_imported_once(fixture: &BrokerFixture) -> TestResult {
    assert_eq!(get_texts(&fixture.browse_queue(create_queue("DLQ"))), ["price", "price"]);
    assert_eq!(fixture.receive_all_texts(), ["a", "b", "c"]);
    Ok(())
}

#[test]
fn repeated_import_resumes_after_any_prefix() -> TestResult {
    let lines = create_sample_export()?;
    for message_count in 1..=5 {
        let prefix: String = lines.split_inclusive('\n').take(1 + message_count).collect();
        let prepare = move |fixture: &BrokerFixture| {
            let error = fixture.broker.import(prefix.as_bytes()).unwrap_err();
            assert_eq!(error.imported.messages, message_count as u64);
            Ok(())
        };
        let lines = lines.clone();
        run_across_restarts(Broker::builder(), prepare, move |fixture| {
            assert_eq!(fixture.broker.import(lines.as_bytes())?.messages, 5 - message_count as u64);
            assert_sample_is_imported_once(fixture)
        });
    }
    Ok(())
}

#[test]
fn repeated_import_skips_messages_in_flight_in_full_queue() -> TestResult {
    let lines = create_sample_export()?;
    run_with_policy(Policy::new().max_messages(3), move |fixture| {
        assert_eq!(fixture.broker.import(lines.repeat(2).as_bytes())?.messages, 5);
        let consumer = fixture.create_consumer(AckMode::Individual);
        let in_flight = receive_expected(&consumer, "a");
        assert_eq!(fixture.broker.import(lines.as_bytes())?.messages, 0);
        in_flight.release()?;
        assert_sample_is_imported_once(fixture)
    });
    Ok(())
}
