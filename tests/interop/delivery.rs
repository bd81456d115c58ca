//! Delivery at higher volumes than the scenarios use, so that consumers prefetch.

use std::sync::mpsc;
use std::time::Duration;

use nookmq::{AckMode, ConnectionFactory, DeliveryMode, FactorySettings, Message, Queue, Topic};

use crate::{
    ARTEMIS, CLASSIC, NO_MESSAGES, TEST_TIMEOUT, browse_numbers, create_filled_queue,
    create_session, create_unique_queue, parse_number, receive_message,
};

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn prefetch_without_receive_does_not_increment_delivery_count() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        // First one message per session, then enough per session to start prefetching.
        for (queued, receives_per_session) in [(20, 1), (1500, 100)] {
            let queue = create_filled_queue(&url, 0..queued);
            for round in 0..11 {
                let session = create_session(&url, AckMode::Auto);
                let consumer = session.create_consumer(&queue).unwrap();
                for expected in round * receives_per_session..(round + 1) * receives_per_session {
                    let delivery = receive_message(&consumer);
                    assert_eq!((parse_number(&delivery), delivery.delivery_count()), (expected, 1));
                }
                session.close().unwrap();
            }
        }
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn rollback_preserves_order_and_marks_only_received_messages_redelivered() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let session = create_session(&url, AckMode::Transacted);
        let consumer = session.create_consumer(create_filled_queue(&url, 0..1000)).unwrap();
        (0..300)
            .for_each(|expected| assert_eq!(parse_number(&receive_message(&consumer)), expected));
        session.rollback().unwrap();
        let redelivered = (0..1000)
            .map(|_| receive_message(&consumer))
            .map(|item| (parse_number(&item), item.redelivered()));
        let expected = (0..1000).map(|number| (number, number < 300));
        assert_eq!(Vec::from_iter(redelivered), Vec::from_iter(expected), "{url}");
        session.commit().unwrap();
        assert!(consumer.try_receive().unwrap().is_none());
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn idle_consumer_releases_prefetched_messages() {
    let (url, queue) = (ARTEMIS.get_url(), create_filled_queue(&ARTEMIS.get_url(), 0..1000));
    let [paused, other] =
        [(); 2].map(|()| create_session(&url, AckMode::Auto).create_consumer(&queue).unwrap());
    (0..500).for_each(|_| drop(receive_message(&paused)));
    assert!((500..1000).all(|_| receive_message(&other).delivery_count() == 1));
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn try_receive_returns_every_sent_message() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        for (options, mode) in
            [("?prefetch=0", DeliveryMode::Persistent), ("", DeliveryMode::NonPersistent)]
        {
            let (session, queue) =
                (create_session(&format!("{url}{options}"), AckMode::Auto), create_unique_queue());
            let producer = session.create_producer(&queue).unwrap().with_delivery_mode(mode);
            let consumer = session.create_consumer(&queue).unwrap();
            let mut random = fastrand::Rng::with_seed(7);
            for round in 0..100 {
                let count = random.u32(0..4);
                (0..count).for_each(|number| drop(producer.send(number.to_string()).unwrap()));
                let received = std::iter::from_fn(|| consumer.try_receive().unwrap());
                let received: Vec<_> = received.map(|delivery| parse_number(&delivery)).collect();
                assert_eq!(received, Vec::from_iter(0..count), "{url}{options}, round {round}");
            }
        }
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn listener_in_each_mode_receives_all_messages_and_retries_failure() {
    let url = ARTEMIS.get_url();
    for mode in
        [AckMode::Auto, AckMode::DupsOk, AckMode::Client, AckMode::Individual, AckMode::Transacted]
    {
        let (session, queue) = (create_session(&url, mode), create_filled_queue(&url, 0..200));
        let (event_sender, event_receiver) = mpsc::channel();
        let listener = session.create_consumer(&queue).unwrap().listen(move |delivery| {
            if parse_number(delivery) == 100 && !delivery.redelivered() {
                return Err("simulated failure".into());
            }
            delivery.acknowledge()?;
            Ok(event_sender.send((parse_number(delivery), delivery.delivery_count()))?)
        });
        for expected in 0..200 {
            let count = 1 + u32::from(expected == 100);
            assert_eq!(
                event_receiver.recv_timeout(TEST_TIMEOUT),
                Ok((expected, count)),
                "{mode:?}"
            );
        }
        listener.unwrap().stop();
        session.close().unwrap();
        assert_eq!(browse_numbers(&url, &queue), NO_MESSAGES);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn delivery_can_be_released_or_dead_lettered() {
    let (url, queue) = (ARTEMIS.get_url(), create_filled_queue(&ARTEMIS.get_url(), 0..2));
    let session = create_session(&url, AckMode::Individual);
    let consumer = session.create_consumer(&queue).unwrap();
    receive_message(&consumer).release().unwrap();
    let redelivered = receive_message(&consumer);
    assert_eq!((parse_number(&redelivered), redelivered.delivery_count()), (0, 1));
    redelivered.dead_letter("bad").unwrap();
    assert_eq!(parse_number(&receive_message(&consumer)), 1);
    let dead = Queue::new(format!("DLQ.{}", queue.name())).unwrap();
    assert_eq!(parse_number(&receive_message(&session.create_consumer(dead).unwrap())), 0);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn large_transaction_commits_and_is_browsed_completely() {
    let url = ARTEMIS.get_url();
    assert_eq!(browse_numbers(&url, &create_filled_queue(&url, 0..5000)), Vec::from_iter(0..5000));
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn subscription_selector_supports_headers_and_negation() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let (session, topic) = (
            create_session(&url, AckMode::Auto),
            Topic::new(create_unique_queue().name()).unwrap(),
        );
        let selector = "JMSPriority > 4 AND JMSDeliveryMode = 'PERSISTENT' AND NOT n = 1";
        let subscriber = session.create_consumer_with_selector(&topic, selector).unwrap();
        for (n, priority) in [(0, 4), (1, 9), (2, 9)] {
            let message = Message::text(n.to_string()).with_priority(priority);
            session.send(&topic, message.with_property("n", n)).unwrap();
        }
        assert_eq!(parse_number(&receive_message(&subscriber)), 2);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn dropped_connection_releases_client_id_and_messages() {
    let queue = create_filled_queue(&ARTEMIS.get_url(), 0..1);
    let factory = ConnectionFactory::from_url(ARTEMIS.get_url()).unwrap();
    let factory = factory.with_settings(FactorySettings::new().client_id(queue.name()));
    for count in 1..=5 {
        let session = factory.create_session(AckMode::Client).unwrap();
        let delivery = session.create_consumer(&queue).unwrap().try_receive().unwrap();
        assert_eq!(delivery.unwrap().delivery_count(), count);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn heartbeats_keep_idle_consumer_connected() {
    let url = format!("{}?idle_timeout=4s&reconnect_timeout=0s", ARTEMIS.get_url());
    let consumer =
        create_session(&url, AckMode::Auto).create_consumer(create_unique_queue()).unwrap();
    assert!(consumer.receive_timeout(Duration::from_secs(5)).unwrap().is_none());
}

#[cfg(feature = "async")]
#[tokio::test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
async fn cancelled_async_receive_loses_no_message() {
    let (url, queue) = (ARTEMIS.get_url(), create_unique_queue());
    let (sender, receiver) =
        (create_session(&url, AckMode::Transacted), create_session(&url, AckMode::Client));
    let consumer = receiver.create_consumer(&queue).unwrap();
    let sending = async {
        for number in 0..200 {
            sender.send_async(&queue, number.to_string()).await.unwrap();
            sender.commit_async().await.unwrap();
        }
    };
    let receiving = async {
        let mut expected = 0;
        while expected < 200 {
            tokio::select! {
                delivery = consumer.receive_async() => {
                    let delivery = delivery.unwrap();
                    assert_eq!((parse_number(&delivery), delivery.delivery_count()), (expected, 1));
                    delivery.acknowledge_async().await.unwrap();
                    expected += 1;
                }
                () = tokio::time::sleep(Duration::from_micros(fastrand::u64(..2000))) => {}
            }
        }
    };
    tokio::time::timeout(TEST_TIMEOUT, async { tokio::join!(sending, receiving) }).await.unwrap();
    assert_eq!(browse_numbers(&url, &queue), NO_MESSAGES);
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn rollback_during_concurrent_sends_preserves_order() {
    const COUNT: u32 = 6000;
    let (url, queue) = (ARTEMIS.get_url(), create_unique_queue());
    let (sender, worker) =
        (create_session(&url, AckMode::Auto), create_session(&url, AckMode::Transacted));
    let consumer = worker.create_consumer(&queue).unwrap();
    let assert_next_number =
        |expected| assert_eq!(parse_number(&receive_message(&consumer)), expected);
    // Each batch increases the link credit, and is rolled back while the next batch arrives.
    let send = |first: u32| {
        for number in first..first + 40 {
            let message = nookmq::Message::text(number.to_string());
            sender
                .send(&queue, message.with_delivery_mode(nookmq::DeliveryMode::NonPersistent))
                .unwrap();
        }
    };
    send(0);
    for first in (0..COUNT).step_by(40) {
        (first..first + 40).for_each(assert_next_number);
        std::thread::scope(|scope| {
            scope.spawn(|| send(first + 40));
            worker.rollback().unwrap();
        });
        (first..first + 40).for_each(assert_next_number);
        worker.commit().unwrap();
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn classic_dead_letter_with_past_expiration_is_delivered() {
    let (url, queue) = (CLASSIC.get_url(), create_unique_queue());
    let session = create_session(&url, AckMode::Individual);
    let time_to_live = Duration::from_secs(3);
    let message = Message::text("1").with_property("origin", queue.name());
    session.send(&queue, message.with_time_to_live(time_to_live)).unwrap();
    receive_message(&session.create_consumer(&queue).unwrap()).dead_letter("bad").unwrap();
    std::thread::sleep(time_to_live);

    // The first consumer does not acknowledge the dead letter, so the second receives it too.
    for _ in 0..2 {
        let session = create_session(&url, AckMode::Client);
        let selector = format!("origin = '{}'", queue.name());
        let consumer = session
            .create_consumer_with_selector(Queue::new("ActiveMQ.DLQ").unwrap(), selector)
            .unwrap();
        assert!(consumer.receive_timeout(Duration::from_secs(10)).unwrap().is_some());
        session.close().unwrap();
    }
}
