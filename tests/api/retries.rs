//! Backoff, dead letters and redrive.

use std::sync::mpsc;

use nookmq::{
    AckMode, Backoff, Broker, DeadLetterCause, Message, Policy, Queue, QueueName, Topic, WhenFull,
};

use crate::common::*;

#[test]
fn failing_handler_is_retried_on_backoff_schedule() {
    run_on_all_backends(|fixture| {
        let (call_sender, call_receiver) = mpsc::channel();
        let (clock, start) = (fixture.clock.clone(), fixture.clock.now());
        let _listener = fixture.create_consumer(AckMode::Auto).listen(move |_| {
            call_sender.send(clock.now().duration_since(start)?.as_secs())?;
            Err("always".into())
        })?;
        fixture.send_messages(["m1"]);

        let mut now = 0;
        for delivery_second in [0, 0, 1, 3, 7, 15, 31, 63, 123, 183] {
            if delivery_second > now {
                fixture.wait_for_stats(|stats| stats.delayed == 1);
                fixture.clock.advance((delivery_second - now) * SECOND - MILLISECOND);
                assert_eq!(fixture.get_queue_stats().delayed, 1);
                fixture.clock.advance(MILLISECOND);
            }
            assert_eq!(receive_with_timeout(&call_receiver), u64::from(delivery_second));
            now = delivery_second;
        }
        fixture.wait_for_stats(|stats| stats.depth() == 0);
        assert!(call_receiver.try_recv().is_err());

        let dead = fixture.browse_dead_letters();
        let info = dead[0].dead_letter_info().unwrap();
        assert_eq!(
            (&info.cause, &info.origin, info.deliveries),
            (&DeadLetterCause::TooManyDeliveries, &(&fixture.queue).into(), 10)
        );
        Ok(())
    });
}

#[test]
fn most_specific_policy_applies_per_setting() {
    let dead_letter_queue = Queue::new("dead-letters").unwrap();
    let general_policy = Policy::new().max_deliveries(5).backoff(Backoff::fixed(7 * SECOND));
    let settings = Broker::builder()
        .policy("work", Policy::new().max_deliveries(2))
        .policy(">", general_policy.dead_letter_queue(dead_letter_queue.clone()));
    run_with_settings(settings, move |fixture| {
        let consumer = fixture.create_consumer(AckMode::Transacted);
        fixture.send_messages(["m1"]);
        receive_expected(&consumer, "m1");
        consumer.session().rollback()?;
        fixture.clock.advance(6 * SECOND);
        assert_no_delivery(&consumer);
        fixture.clock.advance(SECOND);
        receive_expected(&consumer, "m1");
        consumer.session().rollback()?;
        assert_eq!(get_texts(&fixture.browse_queue(&dead_letter_queue)), ["m1"]);
        Ok(())
    });
}

#[test]
fn dead_letter_keeps_id_and_clears_expiration() {
    run_on_all_backends(|fixture| {
        let message = Message::text("m1").with_property("tier", "vip").with_priority(7);
        let id = fixture.sender.send(&fixture.queue, message.with_time_to_live(SECOND))?;
        let consumer = fixture.create_consumer(AckMode::Individual);
        receive_expected(&consumer, "m1").dead_letter("bad")?;
        fixture.clock.advance(3600 * SECOND);

        let dead = receive_expected(
            &fixture
                .create_session(AckMode::Auto)
                .create_consumer(fixture.get_dead_letter_queue())?,
            "m1",
        );
        assert_eq!((dead.id(), dead.priority(), dead.expiration()), (Some(id), 7, None));
        assert_eq!(dead.destination(), Some(&*fixture.queue));
        for (name, value) in [
            ("tier", "vip"),
            ("JMS_NookMQ_DeadLetterCause", "rejected: bad"),
            ("JMS_NookMQ_DeadLetterOrigin", "queue work"),
        ] {
            assert_eq!(dead.property(name), Some(value.into()));
        }
        Ok(())
    });
}

#[test]
fn dead_letter_is_never_dead_lettered_again_or_dropped() {
    let strict_policy = Policy::new()
        .max_deliveries(1)
        .backoff(Backoff::none())
        .max_messages(1)
        .when_full(WhenFull::DropOldest);
    run_with_settings(Broker::builder().policy(">", strict_policy), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Client);
        for text in ["m1", "m2", "m3"] {
            fixture.send_messages([text]);
            receive_expected(&consumer, text);
            consumer.session().recover()?;
        }

        let dead_letter_consumer = fixture
            .create_session(AckMode::Individual)
            .create_consumer(fixture.get_dead_letter_queue())?;
        for _ in 0..12 {
            drop(receive_expected(&dead_letter_consumer, "m1"));
        }
        receive_expected(&dead_letter_consumer, "m1").dead_letter("again")?;
        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["m1", "m2", "m3"]);
        assert_eq!(fixture.list_queue_names(), ["queue DLQ.work", "queue work"]);
        Ok(())
    });
}

#[test]
fn dead_letter_queue_is_separate_only_for_durable_subscription() {
    run_on_all_backends(|fixture| {
        let connection = fixture.factory.create_connection_with_client_id("shop")?;
        connection.start()?;
        let session = connection.create_session(AckMode::Individual)?;
        let (topic, temporary) = (Topic::new("news")?, session.create_temporary_queue()?);
        let consumers = [
            session.consumer(&topic).durable("audit").create()?,
            session.consumer(&topic).shared("pool").create()?,
            session.create_consumer(&topic)?,
            session.create_consumer(&temporary)?,
        ];
        session.send(&topic, "m")?;
        session.send(&temporary, "m")?;
        for consumer in &consumers {
            receive_expected(consumer, "m").dead_letter("bad")?;
        }

        let get_origins = |name| -> Vec<QueueName> {
            let dead = fixture.browse_queue(Queue::new(name).unwrap());
            dead.iter().map(|dead| dead.dead_letter_info().unwrap().origin.clone()).collect()
        };
        let names = consumers.each_ref().map(|consumer| consumer.queue_name().unwrap().clone());
        assert_eq!(get_origins("DLQ.subscription.shop.audit"), names[..1]);
        assert_eq!(get_origins("DLQ"), names[1..]);

        consumers[2].close()?;
        let redriven = fixture.broker.redrive(&Queue::new("DLQ")?, "")?;
        assert_eq!((redriven.moved, redriven.left), (2, 1));
        receive_expected(&consumers[1], "m").acknowledge()?;
        assert_no_delivery(&consumers[0]);
        Ok(())
    });
}

#[test]
fn redrive_moves_selected_dead_letters_and_resets_delivery_count() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        for (text, fixed) in [("m1", true), ("m2", false), ("m3", true)] {
            fixture.send_messages([Message::text(text).with_property("fixed", fixed)]);
            receive_expected(&consumer, text).dead_letter("bad")?;
        }
        assert_eq!(fixture.broker.redrive(fixture.get_dead_letter_queue(), "fixed")?.moved, 2);

        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["m2"]);
        for text in ["m1", "m3"] {
            let delivery = receive_expected(&consumer, text);
            assert_eq!((delivery.delivery_count(), delivery.dead_letter_info()), (1, None));
            delivery.acknowledge()?;
        }
        Ok(())
    });
}

#[test]
fn redrive_into_full_queue_retains_excess_and_drops_nothing() {
    for when_full in [WhenFull::Wait, WhenFull::DropOldest] {
        run_with_policy(Policy::new().max_messages(1).when_full(when_full), |fixture| {
            let consumer = fixture.create_consumer(AckMode::Individual);
            for text in ["m1", "m2"] {
                fixture.send_messages([text]);
                receive_expected(&consumer, text).dead_letter("bad")?;
            }
            let counts = fixture.broker.redrive(fixture.get_dead_letter_queue(), "")?;
            assert_eq!((counts.moved, counts.left), (1, 1));
            assert_eq!(fixture.receive_all_texts(), ["m1"]);
            assert_eq!(get_texts(&fixture.browse_dead_letters()), ["m2"]);
            Ok(())
        });
    }
}
