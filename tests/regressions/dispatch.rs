//! Statistics, groups in worker pools, and the memory of a queue's indexes.

use std::sync::mpsc::channel;
use std::sync::{Arc, Barrier};

use nookmq::{AckMode, Broker, Message, Outcome, Policy};

use crate::common::*;

const MIB: i64 = 1 << 20;

#[test]
fn oldest_age_counts_from_end_of_delay() {
    run_on_all_backends(|fixture| {
        fixture.send_messages([Message::text("delayed").with_delay(86_400 * SECOND)]);
        fixture.clock.advance(86_405 * SECOND);
        assert_eq!(fixture.get_queue_stats().oldest_age, Some(5 * SECOND));
        Ok(())
    });
}

#[test]
fn oldest_age_includes_message_sent_during_earlier_delay() {
    run_on_all_backends(|fixture| {
        fixture.send_messages([Message::text("delayed").with_delay(100 * SECOND)]);
        fixture.clock.advance(60 * SECOND);
        fixture.send_messages(["undelayed"]);
        fixture.clock.advance(45 * SECOND);
        assert_eq!(fixture.get_queue_stats().oldest_age, Some(45 * SECOND));
        Ok(())
    });
}

#[test]
fn message_behind_running_transacted_job_counts_as_blocked() {
    for message in [Message::empty().with_unit_of_order("a"), Message::empty().with_group("a")] {
        run_in_memory(Broker::builder(), move |fixture| {
            let barrier = Arc::new(Barrier::new(2));
            let job_barrier = barrier.clone();
            fixture.send_messages([message.clone(), message]);
            let pool = fixture.factory.workers(&fixture.queue).concurrency(2).transacted().start(
                move |_| {
                    job_barrier.wait();
                    Ok(Outcome::Done)
                },
            )?;
            fixture.wait_for_stats(|stats| stats.in_flight == 1);
            let stats = fixture.get_queue_stats();
            barrier.wait();
            barrier.wait();
            pool.drain(TEST_TIMEOUT)?;
            assert_eq!((stats.ready, stats.blocked), (0, 1));
            Ok(())
        });
    }
}

#[test]
fn slow_group_in_pool_does_not_block_other_groups() {
    run_on_all_backends(|fixture| {
        let barrier = Arc::new(Barrier::new(2));
        let (done_sender, done_receiver) = channel();
        let start_pool = || {
            let (barrier, done_sender) = (barrier.clone(), done_sender.clone());
            fixture.factory.workers(&fixture.queue).concurrency(1).start(move |job| {
                done_sender.send(get_text(&job))?;
                if get_text(&job) == "slow" {
                    barrier.wait();
                }
                Ok(Outcome::Done)
            })
        };
        let create_messages =
            |text| (0..40).map(move |group| Message::text(text).with_group(group.to_string()));
        let first_pool = start_pool()?;
        fixture.send_batch(create_messages("first").chain([Message::text("slow").with_group("0")]));
        while receive_with_timeout(&done_receiver) != "slow" {}

        fixture.send_batch(create_messages("second"));
        let stats = fixture.get_queue_stats();
        let second_pool = start_pool()?;
        for _ in 1..40 {
            assert_eq!(receive_with_timeout(&done_receiver), "second");
        }
        fixture.wait_for_stats(|stats| stats.depth() == 2);
        assert_eq!((stats.ready, stats.blocked), (39, 1));
        assert!(done_receiver.try_recv().is_err(), "the slow group must stay blocked");

        barrier.wait();
        assert_eq!(receive_with_timeout(&done_receiver), "second");
        first_pool.drain(TEST_TIMEOUT)?;
        second_pool.drain(TEST_TIMEOUT)?;
        Ok(())
    });
}

#[test]
fn selector_consumers_use_memory_independent_of_depth() {
    run_in_memory(Broker::builder(), |fixture| {
        let session = fixture.create_session(AckMode::Auto);
        let consumers = Vec::from_iter((0..100).map(|id| {
            let selector = if id % 2 == 0 { format!("id = {id}") } else { "id IS NULL".to_owned() };
            session.consumer(&fixture.queue).selector(selector).create().unwrap()
        }));
        consumers.iter().for_each(assert_no_delivery);
        let allocations = allocation_counter::measure(|| {
            fixture.send_messages(
                (0..10_000).map(|unit| Message::empty().with_unit_of_order(unit.to_string())),
            );
            fixture.get_queue_stats();
        });
        assert!(allocations.bytes_current < 10 * MIB, "{allocations:?}");
        Ok(())
    });
}

#[test]
fn drained_queue_with_one_delayed_message_frees_its_indexes() {
    run_in_memory(Broker::builder(), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto);
        fixture.send_messages(
            (0..50_000).map(|unit| Message::empty().with_unit_of_order(unit.to_string())),
        );
        fixture.send_messages([Message::empty().with_unit_of_order("last").with_delay(SECOND)]);
        assert_eq!(fixture.get_queue_stats().depth(), 50_001);
        while consumer.try_receive()?.is_some() {}
        assert_eq!(fixture.get_queue_stats().depth(), 1);

        // Removing the last message frees everything that the indexes have retained.
        fixture.clock.advance(SECOND);
        let allocations = allocation_counter::measure(|| drop(consumer.receive().unwrap()));
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        assert!(-allocations.bytes_current < MIB / 4, "{allocations:?}");
        Ok(())
    });
}

#[test]
fn idle_groups_stay_within_queue_and_broker_memory_limits() {
    let limit = 4 * MIB;
    let broker_limit = Broker::builder().memory_limit(limit as u64);
    let queue_limit = Broker::builder().policy(">", Policy::new().memory_limit(limit as u64));
    for (settings, queue_count) in [(broker_limit, 8), (queue_limit, 1)] {
        run_in_memory(settings, move |fixture| {
            let session = fixture.create_session(AckMode::Auto);
            let mut consumers = Vec::new();
            let allocations = allocation_counter::measure(|| {
                for queue in (0..queue_count).map(|index| create_queue(&format!("queue{index}"))) {
                    let consumer = consumers.push_mut(session.create_consumer(&queue).unwrap());
                    for group in 0..16_000 / queue_count {
                        session
                            .send(&queue, Message::empty().with_group(format!("{group:0250}")))
                            .unwrap();
                        consumer.receive().unwrap();
                    }
                }
            });
            assert!(allocations.bytes_current < limit / 2, "{allocations:?}");
            Ok(())
        });
    }
}
