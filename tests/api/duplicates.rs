//! Duplicate detection by a sender-supplied key.

use std::thread;

use nookmq::{AckMode, Message, Policy, Queue, Topic};

use crate::common::*;

fn create_keyed_message(key: &str) -> Message {
    Message::text(key).with_duplicate_key(key)
}

#[test]
fn duplicate_is_discarded_after_original_is_consumed() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(["k1", "k2", "k1"].map(create_keyed_message));
        assert_eq!(fixture.receive_all_texts(), ["k1", "k2"]);
        fixture.send_messages([create_keyed_message("k2")]);
        let stats = fixture.get_queue_stats();
        assert_eq!((stats.depth(), stats.memory, stats.counts.duplicates), (0, 0, 2));
        Ok(())
    });
}

#[test]
fn duplicate_in_transaction_does_not_discard_other_sends() {
    run_on_all_backends(|fixture| {
        fixture.send_batch(["k1", "k2", "k3"].map(create_keyed_message));
        fixture.send_batch(["k1", "k2", "k3", "k4", "k4", "k5"].map(create_keyed_message));
        assert_eq!(fixture.receive_all_texts(), ["k1", "k2", "k3", "k4", "k5"]);
        Ok(())
    });
}

#[test]
fn duplicate_key_is_recorded_only_on_commit() {
    run_on_all_backends(|fixture| {
        let sessions = [(); 3].map(|()| fixture.create_session(AckMode::Transacted));
        for (session, text) in sessions.iter().zip(["rolled back", "late", "early"]) {
            session.send(&fixture.queue, Message::text(text).with_duplicate_key("k"))?;
        }
        sessions[0].rollback()?;
        sessions[2].commit()?;
        sessions[1].commit()?;
        assert_eq!(fixture.receive_all_texts(), ["early"]);
        Ok(())
    });
}

#[test]
fn duplicate_window_retains_only_latest_keys() {
    run_with_policy(Policy::new().duplicate_window(2), |fixture| {
        fixture.send_messages(["k1", "k2", "k3", "k2", "k3", "k1"].map(create_keyed_message));
        assert_eq!(fixture.receive_all_texts(), ["k1", "k2", "k3", "k1"]);
        Ok(())
    });
}

#[test]
fn duplicate_keys_are_tracked_per_queue_and_subscription() {
    run_on_all_backends(|fixture| {
        let (topic, session) = (Topic::new("news")?, fixture.create_session(AckMode::Auto));
        let early = session.create_consumer(&topic)?;
        fixture.send_messages([create_keyed_message("k1")]);
        session.send(&topic, create_keyed_message("k1"))?;
        let late = session.consumer(&topic).shared_durable("late").create()?;
        session.send(&topic, create_keyed_message("k1"))?;
        assert_eq!(
            [fixture.receive_all_texts(), receive_all_texts(&early), receive_all_texts(&late)],
            [["k1"]; 3]
        );
        Ok(())
    });
}

#[test]
fn unused_queue_retains_duplicate_keys_for_one_week() {
    run_on_all_backends(|fixture| {
        let queue = Queue::new("unused")?;
        let send_and_count_received = || -> TestResult<usize> {
            let session = fixture.create_session(AckMode::Auto);
            session.send(&queue, create_keyed_message("k1"))?;
            Ok(receive_all_texts(&session.create_consumer(&queue)?).len())
        };
        let day = 24 * 3600 * SECOND;
        assert_eq!(send_and_count_received()?, 1);
        fixture.clock.advance(6 * day);
        assert_eq!(send_and_count_received()?, 0);
        fixture.clock.advance(7 * day);
        assert_eq!(fixture.list_queue_names(), ["queue work"]);
        assert_eq!(send_and_count_received()?, 1);
        Ok(())
    });
}

#[test]
fn discarded_duplicate_does_not_block_its_unit() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(
            ["k1", "k1", "k2"].map(|key| create_keyed_message(key).with_unit_of_order("A")),
        );
        assert_eq!(fixture.receive_all_texts(), ["k1", "k2"]);
        Ok(())
    });
}

#[test]
fn dead_letter_with_duplicate_key_can_be_redriven() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages([create_keyed_message("k1")]);
        for _ in 0..2 {
            receive_expected(&consumer, "k1").dead_letter("bad")?;
            assert_eq!(fixture.broker.redrive(fixture.get_dead_letter_queue(), "")?.moved, 1);
        }
        receive_expected(&consumer, "k1");
        Ok(())
    });
}

#[test]
fn concurrent_sends_with_same_keys_enqueue_one_message_per_key() {
    run_on_all_backends(|fixture| {
        let keys: Vec<_> = (10..40).map(|key| key.to_string()).collect();
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    fixture.send_messages(keys.iter().map(|key| create_keyed_message(key)))
                });
            }
        });
        let mut received = fixture.receive_all_texts();
        received.sort();
        assert_eq!(received, keys);
        Ok(())
    });
}

#[test]
fn forwarded_delivery_is_not_a_duplicate() {
    run_on_all_backends(|fixture| {
        fixture.send_messages([create_keyed_message("k1")]);
        let consumer = fixture.create_consumer(AckMode::Transacted);
        let session = consumer.session();
        session.send(&fixture.queue, &receive_expected(&consumer, "k1"))?;
        session.commit()?;
        let changed = receive_expected(&consumer, "k1").message().clone().with_priority(5);
        session.send(&fixture.queue, changed)?;
        session.commit()?;
        assert_eq!(receive_expected(&consumer, "k1").duplicate_key(), None);

        // A second send with the original key is still a duplicate.
        fixture.send_messages([create_keyed_message("k1")]);
        assert_no_delivery(&consumer);
        Ok(())
    });
}
