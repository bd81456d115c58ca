//! Duplicate keys of removed messages, and duplicates at a capacity limit.

use nookmq::{AckMode, Broker, Error, Message, Policy, Topic};

use crate::common::*;
use crate::restart_fixture::*;

fn create_keyed_message(key: &str) -> Message {
    Message::text(key).with_duplicate_key(key)
}

fn assert_only_removed_key_is_free(fixture: &BrokerFixture) -> TestResult {
    fixture.send_messages(["consumed", "removed", "removed"].map(create_keyed_message));
    assert_eq!(fixture.receive_all_texts(), ["removed"]);
    Ok(())
}

fn consume_keyed_message(fixture: &BrokerFixture) {
    fixture.send_messages([create_keyed_message("consumed")]);
    assert_eq!(fixture.receive_all_texts(), ["consumed"]);
}

#[test]
fn cancel_delayed_frees_duplicate_key() {
    let prepare = |fixture: &BrokerFixture| {
        consume_keyed_message(fixture);
        let message = create_keyed_message("removed").with_delay(SECOND);
        let id = fixture.sender.send(&fixture.queue, message)?;
        assert!(fixture.broker.cancel_delayed(&fixture.queue, &id)?);
        Ok(())
    };
    run_across_restarts(Broker::builder(), prepare, assert_only_removed_key_is_free);
}

#[test]
fn purge_frees_duplicate_key_of_delayed_or_ready_message() {
    for delay_seconds in [1, 0] {
        let prepare = move |fixture: &BrokerFixture| {
            consume_keyed_message(fixture);
            fixture.send_messages([
                create_keyed_message("removed").with_delay(delay_seconds * SECOND)
            ]);
            assert_eq!(fixture.broker.purge(&fixture.queue)?, 1);
            Ok(())
        };
        run_across_restarts(Broker::builder(), prepare, assert_only_removed_key_is_free);
    }
}

#[test]
fn purge_of_dead_letter_frees_duplicate_key_in_origin() {
    let prepare = |fixture: &BrokerFixture| {
        consume_keyed_message(fixture);
        fixture.send_messages([create_keyed_message("removed")]);
        reject_messages(fixture, &["removed"]);
        assert_eq!(fixture.broker.purge(fixture.get_dead_letter_queue())?, 1);
        Ok(())
    };
    run_across_restarts(Broker::builder(), prepare, assert_only_removed_key_is_free);
}

#[test]
fn duplicate_on_full_queue_succeeds() {
    let prepare = |fixture: &BrokerFixture| {
        fixture.send_messages([create_keyed_message("first")]);
        Ok(())
    };
    run_across_restarts(create_settings(Policy::new().max_messages(1)), prepare, |fixture| {
        for mode in [AckMode::Auto, AckMode::Transacted] {
            let session = fixture.create_session(mode);
            let producer = session.create_producer(&fixture.queue)?;
            assert_fails!(producer.try_send(create_keyed_message("second")), Error::Full(_));
            producer.try_send(create_keyed_message("first"))?;
            if mode == AckMode::Transacted {
                session.commit()?;
            }
        }
        assert_eq!(fixture.get_queue_stats().counts.duplicates, 2);
        assert_eq!(fixture.receive_all_texts(), ["first"]);
        Ok(())
    });
}

#[test]
fn duplicate_on_full_subscription_succeeds() {
    run_with_policy(Policy::new().max_messages(1), |fixture| {
        let topic = Topic::new("work.events")?;
        let consumer = fixture.sender.consumer(&topic).shared_durable("audit").create()?;
        let producer = fixture.sender.create_producer(&topic)?;
        producer.try_send(create_keyed_message("first"))?;
        producer.try_send(create_keyed_message("first"))?;
        assert_eq!(receive_all_texts(&consumer), ["first"]);
        Ok(())
    });
}

#[test]
fn duplicate_at_broker_memory_or_disk_limit_succeeds() -> TestResult {
    fn fill_broker_and_repeat_key(fixture: &BrokerFixture) -> TestResult {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        let create_message =
            |index: u32| Message::bytes(vec![0; 64 << 10]).with_duplicate_key(index.to_string());
        let error = (0..).find_map(|index| producer.try_send(create_message(index)).err());
        assert!(matches!(error.unwrap().error(), Error::Full(_)));
        producer.try_send(create_message(0))?;
        assert_eq!(fixture.get_queue_stats().counts.duplicates, 1);
        Ok(())
    }
    run_in_memory(Broker::builder().memory_limit(1 << 20), fill_broker_and_repeat_key);
    fill_broker_and_repeat_key(&RestartFixture::new(Broker::builder().disk_limit(1 << 20))?.fixture)
}

#[test]
fn pipelined_send_reports_duplicate() {
    run_with_policy(Policy::new().max_messages(2), |fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        for (key, expected) in [("a", false), ("a", true), ("b", false), ("b", true)] {
            let pending = producer.send_pipelined(create_keyed_message(key))?;
            assert_eq!(pending.is_duplicate(), expected, "{key}");
            pending.wait()?;
        }
        Ok(())
    });
}
