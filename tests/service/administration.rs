//! Statistics, purge, pause, delete, cancellation of delayed messages, and events.

use std::thread;

use nookmq::{
    AckMode, Capacity, DeadLetterCause, Error, Event, Message, Policy, Queue, QueueName, Topic,
    WhenFull,
};

use crate::common::*;

#[test]
fn queue_stats_count_messages_in_every_state() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages([
            create_unit_message("A1"),
            create_unit_message("A2"),
            "dead".into(),
            "done".into(),
            "ready".into(),
        ]);
        fixture.send_messages([
            Message::text("late").with_delay(60 * SECOND),
            Message::text("expiring").with_time_to_live(SECOND),
        ]);
        let unsettled = receive_expected(&consumer, "A1");
        receive_expected(&consumer, "dead").dead_letter("no")?;
        receive_expected(&consumer, "done").acknowledge()?;
        fixture.clock.advance(5 * SECOND);

        let stats = fixture.get_queue_stats();
        assert_eq!((stats.ready, stats.blocked, stats.delayed, stats.in_flight), (1, 1, 1, 1));
        assert_eq!((stats.consumers, stats.oldest_age), (1, Some(5 * SECOND)));
        let counts = stats.counts;
        assert_eq!((counts.sent, counts.acknowledged, counts.dead, counts.expired), (7, 1, 1, 1));
        let queued_bytes: usize =
            fixture.browse_queue(&fixture.queue).iter().map(Message::size).sum();
        assert_eq!(stats.bytes as usize, queued_bytes + unsettled.size());
        assert_eq!(fixture.list_queue_names(), ["queue DLQ.work", "queue work"]);
        Ok(())
    });
}

#[test]
fn purge_removes_queued_messages_and_unblocks_sender() {
    run_with_policy(Policy::new().max_messages(4), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages([
            create_unit_message("A1"),
            create_unit_message("A2"),
            "ordinary".into(),
            Message::text("late").with_delay(SECOND),
        ]);
        let unsettled = receive_expected(&consumer, "A1");
        thread::scope(|scope| {
            scope.spawn(|| fixture.send_messages(["after"]));
            fixture.wait_for_stats(|stats| stats.waiting_senders == 1);
            assert_eq!(fixture.broker.purge(&fixture.queue).unwrap(), 3);
        });
        unsettled.release()?;
        fixture.clock.advance(SECOND);
        assert_eq!(fixture.receive_all_texts(), ["A1", "after"]);
        Ok(())
    });
}

#[test]
fn paused_queue_accepts_sends_and_resume_wakes_consumers() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto);
        fixture.broker.pause(&fixture.queue)?;
        fixture.send_messages(["m"]);
        assert_no_delivery(&consumer);
        let receiver_thread = thread::spawn(move || consumer.receive());
        fixture.wait_for_stats(|stats| stats.paused && stats.waiting_consumers == 1);
        fixture.broker.resume(&fixture.queue)?;
        assert_eq!(get_text(&receiver_thread.join().unwrap().unwrap()), "m");
        Ok(())
    });
}

#[test]
fn queue_paused_before_first_use_stays_paused() {
    run_on_all_backends(|fixture| {
        let later = Queue::new("later")?;
        fixture.broker.pause(&later)?;
        fixture.sender.send(&later, "m")?;
        assert_no_delivery(&fixture.sender.create_consumer(&later)?);
        Ok(())
    });
}

#[test]
fn delete_fails_while_destination_is_in_use() {
    run_on_all_backends(|fixture| {
        let (topic, name) = (Topic::new("news")?, QueueName::durable(None, "archive"));
        let subscriber = fixture.sender.consumer(&topic).shared_durable("archive").create()?;
        let consumer = fixture.create_consumer(AckMode::Auto);
        fixture.sender.send(&topic, "n")?;
        fixture.send_messages(["m"]);
        assert_fails!(fixture.broker.delete(&fixture.queue), Error::InUse { .. });
        assert_fails!(fixture.broker.delete(&name), Error::InUse { .. });
        drop((consumer, subscriber));

        assert_eq!(fixture.broker.queue_stats(&name)?.ready, 1);
        fixture.broker.delete(&fixture.queue)?;
        fixture.broker.delete(&name)?;
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        assert_fails!(fixture.broker.queue_stats(&name), Error::NotFound(_));
        Ok(())
    });
}

#[test]
fn cancel_delayed_unblocks_unit_and_fails_after_delivery_time() {
    run_on_all_backends(|fixture| {
        let first = fixture
            .sender
            .send(&fixture.queue, create_unit_message("A1").with_delay(60 * SECOND))?;
        let second =
            fixture.sender.send(&fixture.queue, create_unit_message("A2").with_delay(SECOND))?;
        fixture.clock.advance(SECOND);
        assert!(!fixture.broker.cancel_delayed(&fixture.queue, &second)?);
        assert!(fixture.broker.cancel_delayed(&fixture.queue, &first)?);
        assert!(!fixture.broker.cancel_delayed(&fixture.queue, &first)?);
        assert_eq!(fixture.receive_all_texts(), ["A2"]);
        Ok(())
    });
}

#[test]
fn purge_cancel_and_delete_persist_across_restart() -> TestResult {
    let directory = tempfile::tempdir()?;
    let broker = nookmq::Broker::open(directory.path())?;
    let session = nookmq::ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
    let [purged, deleted, delayed] =
        ["purged", "deleted", "delayed"].map(|name| Queue::new(name).unwrap());
    session.send(&purged, "m")?;
    session.send(&deleted, "m")?;
    let id = session.send(&delayed, Message::text("cancelled").with_delay(60 * SECOND))?;
    session.send(&delayed, "kept")?;
    broker.purge(&purged)?;
    broker.delete(&deleted)?;
    broker.cancel_delayed(&delayed, &id)?;
    broker.close()?;

    let queues = nookmq::Broker::open(directory.path())?.stats()?.queues;
    let depths: Vec<_> =
        queues.iter().map(|queue| (queue.destination.name(), queue.depth())).collect();
    assert_eq!(depths, [("delayed", 1)]);
    Ok(())
}

#[test]
fn events_report_dead_letters_parked_units_expiry_and_full_queues() {
    run_with_policy(Policy::new().park_units(true).max_messages(1), |fixture| {
        let events = fixture.broker.events();
        let receive_event = || events.recv_timeout(TEST_TIMEOUT).unwrap();
        let id = fixture.sender.send(&fixture.queue, create_unit_message("A1"))?;
        let consumer = fixture.create_consumer(AckMode::Individual);
        receive_expected(&consumer, "A1").dead_letter("no")?;
        let Event::DeadLettered { message, cause, moved_to, .. } = receive_event() else {
            panic!("expected Event::DeadLettered")
        };
        assert_eq!(
            (message, cause, moved_to.name()),
            (Some(id), DeadLetterCause::Rejected("no".into()), "DLQ.work")
        );
        assert!(matches!(receive_event(), Event::UnitParked { unit, .. } if unit == "A"));

        fixture.send_messages([Message::text("expiring").with_time_to_live(SECOND)]);
        assert_fails!(
            fixture.sender.create_producer(&fixture.queue)?.try_send("more"),
            Error::Full(_)
        );
        assert!(matches!(receive_event(), Event::Full(Capacity::Queue(_))));
        fixture.clock.advance(SECOND);
        assert!(matches!(receive_event(), Event::Expired { count: 1, .. }));

        fixture.broker.close()?;
        assert!(events.recv_timeout(TEST_TIMEOUT).unwrap_err().is_disconnected());
        Ok(())
    });
}

#[test]
fn slow_event_reader_does_not_block_broker_and_gets_missed_count() {
    let policy = Policy::new().max_messages(1).when_full(WhenFull::DropOldest);
    run_in_memory(nookmq::Broker::builder().policy("work", policy), |fixture| {
        let events = fixture.broker.events();
        fixture.send_messages(vec!["m"; 1 + 1024 + 7]);
        assert_eq!(
            events
                .try_iter()
                .filter(|event| matches!(event, Event::Dropped { count: 1, .. }))
                .count(),
            1024
        );
        fixture.send_messages(["m"]);
        assert!(matches!(events.try_recv()?, Event::Missed(7)));
        Ok(())
    });
}

#[test]
fn pipelined_sends_are_confirmed_in_order() {
    run_on_all_backends(|fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        let sent: Vec<_> = (0..300).map(|number| number.to_string()).collect();
        let mut pending = sent
            .iter()
            .map(|text| producer.send_pipelined(&**text))
            .collect::<Result<Vec<_>, _>>()?;
        pending.pop().unwrap().wait()?;
        assert!(pending.iter().all(|earlier| earlier.is_finished()));
        assert_eq!(fixture.receive_all_texts(), sent);
        Ok(())
    });
}

#[cfg(feature = "serde")]
#[test]
fn stats_explanations_and_events_serialize_to_json() {
    use serde_json::{json, to_value};
    run_in_memory(nookmq::Broker::builder(), |fixture| {
        let events = fixture.broker.events();
        fixture.clock.set(std::time::UNIX_EPOCH + 86_400 * SECOND);
        fixture.send_messages([
            Message::text("m"),
            Message::text("m").with_delay(4 * SECOND),
            Message::text("m").with_time_to_live(SECOND),
        ]);
        fixture.clock.advance(1500 * MILLISECOND);
        let explanation = to_value(fixture.broker.explain(&fixture.queue)?)?;
        assert_eq!(explanation["at"], "1970-01-02T00:00:01.500Z");
        assert_eq!(
            explanation["reasons"],
            json!([{"reason": "no_consumers"}, {"reason": "delayed", "messages": 1, "due_in": 2.5}])
        );
        let queue = &to_value(fixture.broker.stats()?)?["queues"][0];
        assert_eq!(
            (&queue["name"], &queue["oldest_age"]),
            (&json!({"queue": "work"}), &json!(1.5))
        );
        assert_eq!(
            to_value(events.try_recv()?)?,
            json!({"expired": {"queue": {"queue": "work"}, "count": 1}})
        );
        Ok(())
    });
}

#[cfg(feature = "async")]
#[test]
fn broker_close_requeues_message_of_pending_async_receive() -> TestResult {
    use futures_lite::StreamExt;
    use futures_lite::future::{block_on, poll_once};

    let (directory, queue) = (tempfile::tempdir()?, Queue::new("work")?);
    let mut pending_count = 0;
    // The I/O thread sometimes completes the receive before the first poll returns.
    while pending_count < 3 {
        let broker = nookmq::Broker::open(directory.path())?;
        let session = nookmq::ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
        session.send(&queue, "m")?;
        let mut deliveries = session.create_consumer(&queue)?.stream();
        if block_on(poll_once(deliveries.next())).is_some() {
            continue;
        }
        pending_count += 1;
        broker.close()?;
        if pending_count == 3 {
            assert!(block_on(deliveries.next()).is_none());
        }

        let broker = nookmq::Broker::open(directory.path())?;
        let session = nookmq::ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
        let consumer = session.create_consumer(&queue)?;
        assert_eq!(receive_expected(&consumer, "m").delivery_count(), 1);
    }
    Ok(())
}

#[test]
fn cancel_delayed_works_in_any_order_while_queue_changes() {
    run_on_all_backends(|fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        let schedule = |delay| -> TestResult<Vec<_>> {
            let send = |_| session.send(&fixture.queue, Message::text("m").with_delay(delay));
            let ids = (0..300).map(send).collect::<Result<_, _>>()?;
            session.commit()?;
            Ok(ids)
        };
        let cancel = |id| fixture.broker.cancel_delayed(&fixture.queue, id).unwrap();
        let short_delay_ids = schedule(SECOND)?;
        assert!(cancel(&short_delay_ids[299]) && cancel(&short_delay_ids[0]));
        let late = schedule(60 * SECOND)?;
        fixture.clock.advance(SECOND);
        assert!(!cancel(&short_delay_ids[1]));
        assert!(late.iter().rev().step_by(30).all(cancel));
        assert!(!cancel(&late[299]));
        assert_eq!(
            (fixture.get_queue_stats().ready, fixture.get_queue_stats().delayed),
            (298, 290)
        );
        Ok(())
    });
}

#[test]
fn reformatted_durable_selector_keeps_subscription_messages() {
    run_on_all_backends(|fixture| {
        let (session, topic) = (fixture.create_session(AckMode::Auto), nookmq::Topic::new("news")?);
        let subscribe =
            |text| session.consumer(&topic).shared_durable("all").selector(text).create();
        let get_depth =
            || fixture.broker.queue_stats(nookmq::QueueName::durable(None, "all")).unwrap().depth();
        subscribe("n>1 and s is null or s='a b'")?;
        session.send(&topic, Message::text("m").with_property("n", 2))?;
        subscribe("n > 1 AND s IS NULL\r\n\tOR s = 'a b'")?;
        assert_eq!(get_depth(), 1);
        subscribe("n > 1 AND s IS NULL OR s = 'a  b'")?;
        assert_eq!(get_depth(), 0);
        Ok(())
    });
}
