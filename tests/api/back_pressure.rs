//! Back pressure on full queues, topics and brokers.

use std::thread;
use std::time::Instant;

use nookmq::{
    AckMode, Broker, Capacity, DeliveryMode, Error, FactorySettings, Handle, Message, Policy,
    Queue, Topic, WhenFull,
};

use crate::common::*;

const KIB: u64 = 1024;

fn create_bounded_policy(max_messages: u64) -> Policy {
    Policy::new().max_messages(max_messages)
}

/// Creates a non-persistent message, so that its body stays in memory on every backend.
fn create_message_of_kib(size_kib: u64) -> Message {
    Message::bytes(vec![0; (size_kib * KIB) as usize])
        .with_delivery_mode(DeliveryMode::NonPersistent)
}

#[test]
fn send_to_full_queue_fails_and_returns_reusable_message() {
    run_with_policy(create_bounded_policy(1), |fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        producer.send("m1")?;
        let message = Message::text("m2")
            .with_priority(8)
            .with_time_to_live(SECOND)
            .with_property("tier", "vip")
            .with_duplicate_key("m2");
        let (error, message) = producer.try_send(message).unwrap_err().into_parts();
        assert!(
            matches!(&error, Error::Full(Capacity::Queue(name)) if **name == (&fixture.queue).into())
        );
        assert!(error.to_string().starts_with("queue work is full"));
        assert_eq!((message.id(), message.timestamp()), (None, None));

        let consumer = fixture.create_consumer(AckMode::Auto);
        receive_expected(&consumer, "m1");
        producer.try_send(message)?;
        let delivery = receive_expected(&consumer, "m2");
        assert_eq!((delivery.priority(), delivery.property("tier")), (8, Some("vip".into())));
        assert_eq!(delivery.expiration(), Some(fixture.clock.now() + SECOND));
        Ok(())
    });
}

#[test]
fn rejected_message_retains_no_producer_defaults() {
    run_with_policy(create_bounded_policy(1), |fixture| {
        fixture.send_messages(["m1"]);
        let session = fixture.create_session(AckMode::Transacted);
        let producer = session
            .create_producer(&fixture.queue)?
            .with_priority(9)
            .with_time_to_live(SECOND)
            .with_delay(SECOND)
            .with_unit_of_order("A");
        let message = producer.try_send("m2").unwrap_err().into_message();

        let consumer = fixture.create_consumer(AckMode::Auto);
        receive_expected(&consumer, "m1");
        fixture.send_messages([message]);
        let delivery = receive_expected(&consumer, "m2");
        assert_eq!((delivery.priority(), delivery.expiration()), (4, None));
        let names: Vec<_> = delivery.properties().map(|(name, _)| name).collect();
        assert_eq!(names, ["JMSXDeliveryCount", "JMSXState"]);
        Ok(())
    });
}

#[test]
fn send_to_full_queue_fails_after_factory_timeout() {
    run_with_policy(create_bounded_policy(1), |fixture| {
        fixture.send_messages(["m1"]);
        let settings = FactorySettings::new().send_timeout(20 * MILLISECOND);
        let session =
            fixture.factory.clone().with_settings(settings).create_session(AckMode::Auto)?;
        let start = Instant::now();
        assert_fails!(session.send(&fixture.queue, "m2"), Error::Full(_));
        assert!(start.elapsed() >= 20 * MILLISECOND);
        assert_eq!(fixture.get_queue_stats().waiting_senders, 0);
        assert_eq!(fixture.receive_all_texts(), ["m1"]);
        Ok(())
    });
}

#[test]
fn unsettled_message_uses_capacity_until_acknowledged() {
    run_with_policy(create_bounded_policy(1), |fixture| {
        let (producer, consumer) = (
            fixture.sender.create_producer(&fixture.queue)?,
            fixture.create_consumer(AckMode::Client),
        );
        producer.send("m1")?;
        let delivery = receive_expected(&consumer, "m1");
        let sender = thread::spawn(move || producer.send("m2"));
        fixture.wait_for_stats(|stats| stats.waiting_senders == 1);

        delivery.acknowledge()?;
        sender.join().unwrap()?;
        receive_expected(&consumer, "m2");
        Ok(())
    });
}

#[test]
fn close_wakes_blocked_send_and_returns_message() {
    for handle in [Handle::Session, Handle::Broker] {
        run_with_policy(create_bounded_policy(1), move |fixture| {
            fixture.send_messages(["m1"]);
            let producer = fixture.sender.create_producer(&fixture.queue)?;
            let sender = thread::spawn(move || producer.send_timeout("m2", 10 * TEST_TIMEOUT));
            fixture.wait_for_stats(|stats| stats.waiting_senders == 1);
            if handle == Handle::Session {
                fixture.sender.close()?
            } else {
                fixture.broker.close()?
            }

            let (error, message) = sender.join().unwrap().unwrap_err().into_parts();
            assert!(matches!(error, Error::Closed(closed) if closed == handle), "{error}");
            assert_eq!(message.as_text(), Some("m2"));
            Ok(())
        });
    }
}

#[test]
fn queue_memory_limit_includes_per_message_overhead() {
    run_with_policy(Policy::new().memory_limit(4 * KIB), |fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        assert_fails!(
            producer.send(create_message_of_kib(4)),
            Error::NeverFits(Capacity::Queue(_))
        );
        let accepted =
            (0..1000).take_while(|_| producer.try_send(Message::empty()).is_ok()).count();
        assert!((10..100).contains(&accepted), "{accepted}");
        assert!(fixture.get_queue_stats().memory <= 4 * KIB);
        Ok(())
    });
}

#[test]
fn broker_memory_release_wakes_sender_on_other_queue() {
    run_with_settings(Broker::builder().memory_limit(100 * KIB), |fixture| {
        let other = fixture.sender.create_producer(Queue::new("other")?)?;
        assert_fails!(other.send(create_message_of_kib(101)), Error::NeverFits(Capacity::Memory));
        fixture.send_messages([create_message_of_kib(60)]);
        assert_fails!(other.try_send(create_message_of_kib(60)), Error::Full(Capacity::Memory));

        let events = fixture.broker.events();
        let sender = thread::spawn(move || other.send(create_message_of_kib(60)));
        assert!(matches!(
            events.recv_timeout(TEST_TIMEOUT)?,
            nookmq::Event::Full(Capacity::Memory)
        ));
        fixture.create_consumer(AckMode::Auto).receive()?;
        sender.join().unwrap()?;
        assert!(fixture.broker.stats()?.memory <= 100 * KIB);
        Ok(())
    });
}

#[test]
fn released_memory_is_immediately_available_to_other_queue() {
    run_with_settings(Broker::builder().memory_limit(100 * KIB), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto);
        fixture.send_messages([create_message_of_kib(60)]);
        consumer.receive()?;
        let other = Queue::new("other")?;
        fixture.sender.create_producer(&other)?.try_send(create_message_of_kib(90))?;
        assert_eq!(fixture.broker.queue_stats(&other)?.ready, 1);
        Ok(())
    });
}

#[test]
fn dead_letters_count_towards_broker_memory_limit() {
    run_with_settings(Broker::builder().memory_limit(100 * KIB), |fixture| {
        let (producer, consumer) = (
            fixture.sender.create_producer(&fixture.queue)?,
            fixture.create_consumer(AckMode::Individual),
        );
        producer.send(create_message_of_kib(60))?;
        consumer.receive()?.dead_letter("bad")?;
        assert_fails!(producer.try_send(create_message_of_kib(60)), Error::Full(Capacity::Memory));
        assert_eq!(fixture.broker.purge(fixture.get_dead_letter_queue())?, 1);
        producer.try_send(create_message_of_kib(60))?;
        Ok(())
    });
}

#[test]
fn transacted_send_above_capacity_fails_immediately_and_earlier_sends_commit() {
    run_with_policy(create_bounded_policy(10), |fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        let producer = session.create_producer(&fixture.queue)?;
        for _ in 0..10 {
            producer.send("fits")?;
        }
        assert_fails!(
            producer.send_timeout("too many", 10 * TEST_TIMEOUT),
            Error::NeverFits(Capacity::Queue(_))
        );
        session.commit()?;
        assert_eq!(fixture.receive_all_texts(), ["fits"; 10]);
        Ok(())
    });
}

#[test]
fn transaction_on_full_queue_commits_when_receives_offset_sends() {
    run_with_policy(create_bounded_policy(10), |fixture| {
        fixture.send_batch(["old"; 10]);
        let consumer = fixture.create_consumer(AckMode::Transacted);
        let producer = consumer.session().create_producer(&fixture.queue)?;
        receive_expected(&consumer, "old");
        producer.try_send("new")?;
        assert_fails!(producer.try_send("excess"), Error::Full(_));
        consumer.session().commit()?;
        assert_eq!(fixture.get_queue_stats().depth(), 10);
        assert_eq!(fixture.receive_all_texts().last().unwrap(), "new");
        Ok(())
    });
}

#[test]
fn transaction_on_full_broker_moves_message_between_queues() {
    run_with_settings(Broker::builder().memory_limit(100 * KIB), |fixture| {
        fixture.send_messages([create_message_of_kib(90)]);
        let (consumer, other) =
            (fixture.create_consumer(AckMode::Transacted), Queue::new("other")?);
        consumer.receive()?;
        consumer.session().create_producer(&other)?.try_send(create_message_of_kib(90))?;
        consumer.session().commit()?;
        assert_fails!(
            fixture.sender.create_producer(&fixture.queue)?.try_send(create_message_of_kib(90)),
            Error::Full(Capacity::Memory)
        );
        assert_eq!(
            (fixture.get_queue_stats().depth(), fixture.broker.queue_stats(&other)?.depth()),
            (0, 1)
        );
        Ok(())
    });
}

#[test]
fn publish_with_full_subscription_is_atomic_and_error_names_subscription() {
    run_with_policy(create_bounded_policy(1), |fixture| {
        let (topic, session) = (Topic::new("work.news")?, fixture.create_session(AckMode::Auto));
        let fast = session.create_consumer(&topic)?;
        let slow = session.consumer(&topic).shared_durable("archive").create()?;
        let publisher = fixture.sender.create_producer(&topic)?;
        publisher.send("m1")?;
        receive_expected(&fast, "m1");

        let send_error = publisher.try_send("m2").unwrap_err();
        assert!(
            send_error.to_string().starts_with("durable subscription archive is full"),
            "{send_error}"
        );
        assert_no_delivery(&fast);

        let sender = thread::spawn(move || publisher.send(send_error.into_message()));
        wait_until(|| {
            fixture.broker.queue_stats(slow.queue_name().unwrap()).unwrap().waiting_senders == 1
        });
        assert_no_delivery(&fast);
        receive_expected(&slow, "m1");
        sender.join().unwrap()?;
        receive_expected(&fast, "m2");
        receive_expected(&slow, "m2");
        Ok(())
    });
}

#[test]
fn closing_full_subscription_unblocks_publisher() {
    run_with_policy(create_bounded_policy(1), |fixture| {
        let (topic, session) = (Topic::new("work.news")?, fixture.create_session(AckMode::Auto));
        let (slow, fast) = (session.create_consumer(&topic)?, session.create_consumer(&topic)?);
        let publisher = fixture.sender.create_producer(&topic)?;
        publisher.send("m1")?;
        receive_expected(&fast, "m1");
        let sender = thread::spawn(move || publisher.send("m2"));
        wait_until(|| {
            fixture.broker.queue_stats(slow.queue_name().unwrap()).unwrap().waiting_senders == 1
        });

        slow.close()?;
        sender.join().unwrap()?;
        receive_expected(&fast, "m2");
        Ok(())
    });
}

#[test]
fn drop_oldest_counts_drops_and_skips_in_flight_messages() {
    run_with_policy(create_bounded_policy(3).when_full(WhenFull::DropOldest), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Client);
        fixture.send_messages(["m1"]);
        receive_expected(&consumer, "m1");
        fixture.send_messages([
            Message::text("m2").with_priority(9),
            "m3".into(),
            "m4".into(),
            "m5".into(),
        ]);
        consumer.session().recover()?;

        assert_eq!(fixture.get_queue_stats().counts.dropped, 2);
        assert_eq!(fixture.receive_all_texts(), ["m1", "m4", "m5"]);
        Ok(())
    });
}

#[test]
fn unused_empty_destinations_are_removed_and_broker_counts_persist() {
    run_on_all_backends(|fixture| {
        let session = fixture.create_session(AckMode::Auto);
        for number in 0..20 {
            let queue = Queue::new(format!("reply.{number}"))?;
            session.create_producer(&queue)?.send("m")?;
            assert_eq!(fixture.list_queue_names().len(), 2);
            receive_expected(&session.create_consumer(&queue)?, "m");
            drop(session.create_consumer(Topic::new(queue.name())?)?);
        }
        assert_eq!(fixture.list_queue_names(), ["queue work"]);
        assert_eq!(fixture.broker.stats()?.counts.acknowledged, 20);
        Ok(())
    });
}
