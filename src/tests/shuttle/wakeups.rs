//! Every event that makes a message ready wakes a consumer that can receive it.

use std::time::Duration;

use super::{
    create_default_settings, create_queue, get_text, join_all, run_in_memory, run_on_all_backends,
    sort_texts,
};
use crate::util::sync::thread;
use crate::{AckMode, Message, Policy, Topic};

#[test]
fn two_sends_wake_two_blocked_receivers() {
    run_on_all_backends(create_default_settings, |fixture| {
        let receivers = [fixture.spawn_receive("q"), fixture.spawn_receive("q")];
        join_all([fixture.spawn_send("q", "a"), fixture.spawn_send("q", "b")]);
        assert_eq!(sort_texts(join_all(receivers)), ["a", "b"]);
    });
}

#[test]
fn messages_from_one_sender_are_received_in_order() {
    run_on_all_backends(create_default_settings, |fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto, "q");
        let receiver =
            thread::spawn(move || [(); 3].map(|()| get_text(&consumer.receive().unwrap())));
        fixture.send_message("q", "a");
        fixture.send_message(
            "q",
            Message::text("b").with_duplicate_key("bypasses the ingress buffer"),
        );
        fixture.send_message("q", "c");
        assert_eq!(receiver.join().unwrap(), ["a", "b", "c"]);
    });
}

#[test]
fn receiver_timeout_forwards_wakeup() {
    run_in_memory(create_default_settings, |fixture| {
        let timeout_client =
            fixture.retain_handle(fixture.create_consumer(AckMode::Individual, "q"));
        let timeout_client = thread::spawn(move || {
            if let Some(delivery) =
                timeout_client.receive_timeout(Duration::from_millis(1)).unwrap()
            {
                delivery.release().unwrap();
            }
        });
        let waiting_client = fixture.spawn_receive("q");
        fixture.spawn_send("q", "a").join().unwrap();
        assert_eq!(waiting_client.join().unwrap(), "a");
        timeout_client.join().unwrap();
    });
}

#[test]
fn selector_consumers_are_woken_by_matching_messages() {
    run_on_all_backends(
        || create_default_settings().cache_size(0),
        |fixture| {
            let receivers = ["red", "blue"].map(|colour| {
                let session = fixture.create_session(AckMode::Auto);
                let selector = format!("colour = '{colour}'");
                let consumer = fixture.retain_handle(
                    session.create_consumer_with_selector(create_queue("q"), selector).unwrap(),
                );
                thread::spawn(move || get_text(&consumer.receive().unwrap()))
            });
            for colour in ["green", "blue", "red"] {
                fixture.send_message("q", Message::text(colour).with_property("colour", colour));
            }
            assert_eq!(join_all(receivers), ["red", "blue"]);
        },
    );
}

#[test]
fn rollback_wakes_another_session() {
    run_on_all_backends(create_default_settings, |fixture| {
        fixture.send_message("q", "a");
        let first = fixture.create_consumer(AckMode::Transacted, "q");
        first.receive().unwrap();
        let second = fixture.spawn_receive("q");
        first.session().rollback().unwrap();
        assert_eq!(second.join().unwrap(), "a");
    });
}

#[test]
fn unit_order_is_preserved_across_sessions() {
    run_in_memory(create_default_settings, |fixture| {
        let processed = std::sync::Arc::new(crate::util::sync::Mutex::new(Vec::new()));
        let workers = [AckMode::Auto, AckMode::Individual, AckMode::Client].map(|mode| {
            let (consumer, processed) =
                (fixture.retain_handle(fixture.create_consumer(mode, "q")), processed.clone());
            thread::spawn(move || {
                let delivery = consumer.receive().unwrap();
                processed.lock().push(get_text(&delivery));
                delivery.acknowledge().unwrap();
            })
        });
        for (name, priority) in [("a", 1), ("b", 5), ("c", 9)] {
            fixture.send_message(
                "q",
                Message::text(name).with_priority(priority).with_unit_of_order("unit"),
            );
        }
        join_all(workers);
        assert_eq!(*processed.lock(), ["a", "b", "c"]);
    });
}

#[test]
fn group_or_exclusive_queue_is_reassigned_when_owner_closes() {
    for settings in [create_default_settings, || {
        create_default_settings().policy("q", Policy::new().exclusive(true))
    }] {
        run_in_memory(settings, |fixture| {
            let owner = fixture.create_consumer(AckMode::Auto, "q");
            fixture.send_message("q", Message::text("a").with_group("group"));
            owner.receive().unwrap();
            let (successor, sender) = (
                fixture.spawn_receive("q"),
                fixture.spawn_send("q", Message::text("b").with_group("group")),
            );
            drop(owner);
            sender.join().unwrap();
            assert_eq!(successor.join().unwrap(), "b");
        });
    }
}

#[test]
fn start_and_resume_wake_blocked_receiver() {
    run_in_memory(create_default_settings, |fixture| {
        fixture.broker.pause(&create_queue("q")).unwrap();
        let connection = fixture.create_factory().create_connection().unwrap();
        let session = connection.create_session(AckMode::Auto).unwrap();
        let receiver = thread::spawn(move || {
            get_text(&session.create_consumer(create_queue("q")).unwrap().receive().unwrap())
        });
        let threads =
            [fixture.spawn_send("q", "a"), thread::spawn(move || connection.start().unwrap())];
        fixture.broker.resume(&create_queue("q")).unwrap();
        join_all(threads);
        assert_eq!(receiver.join().unwrap(), "a");
    });
}

#[test]
fn delayed_message_wakes_receiver_at_delivery_time() {
    run_on_all_backends(create_default_settings, |fixture| {
        let receiver = fixture.spawn_receive("q");
        fixture.send_message("q", Message::text("a").with_delay(Duration::from_secs(1)));
        fixture.clock.advance(Duration::from_secs(1));
        assert_eq!(receiver.join().unwrap(), "a");
    });
}

#[test]
fn delayed_message_committed_during_clock_advance_is_delivered() {
    run_in_memory(create_default_settings, |fixture| {
        let (receiver, session) =
            (fixture.spawn_receive("q"), fixture.create_session(AckMode::Transacted));
        session
            .send(create_queue("q"), Message::text("a").with_delay(Duration::from_secs(1)))
            .unwrap();
        let committer = thread::spawn(move || session.commit().unwrap());
        fixture.clock.advance(Duration::from_secs(1));
        committer.join().unwrap();
        assert_eq!(receiver.join().unwrap(), "a");
    });
}

#[test]
fn commits_across_two_queues_in_opposite_orders_both_complete() {
    run_on_all_backends(create_default_settings, |fixture| {
        fixture.send_message("left", "left");
        fixture.send_message("right", "right");
        let committers = [("left", "right"), ("right", "left")].map(|(from, to)| {
            let consumer = fixture.create_consumer(AckMode::Transacted, from);
            thread::spawn(move || {
                let (session, delivery) = (consumer.session(), consumer.receive().unwrap());
                session.send(create_queue(to), &delivery).unwrap();
                session
                    .send(create_queue(from), Message::text("other").with_unit_of_order("unit"))
                    .unwrap();
                session.commit().unwrap();
            })
        });
        join_all(committers);
        assert_eq!(sort_texts(fixture.browse_texts("left")), ["other", "right"]);
        assert_eq!(sort_texts(fixture.browse_texts("right")), ["left", "other"]);
    });
}

#[test]
fn send_racing_unused_queue_removal_is_not_lost() {
    run_on_all_backends(create_default_settings, |fixture| {
        fixture.send_message("q", "a");
        let consumer = fixture.create_consumer(AckMode::Auto, "q");
        let receiver = thread::spawn(move || get_text(&consumer.receive().unwrap()));
        fixture.send_message("q", "b");
        assert_eq!(receiver.join().unwrap(), "a");
        assert_eq!(fixture.browse_texts("q"), ["b"]);
        if fixture.disk.is_some() {
            assert!(
                fixture.reopen_after_power_loss().browse_texts("q").ends_with(&["b".to_owned()])
            );
        }
    });
}

#[test]
fn new_subscriber_receives_later_messages_during_subscriber_churn() {
    run_in_memory(create_default_settings, |fixture| {
        let topic = Topic::new("t").unwrap();
        let producer = fixture.create_session(AckMode::Auto).create_producer(&topic).unwrap();
        let (session, same_topic, publisher) =
            (fixture.create_session(AckMode::Auto), topic.clone(), producer.clone());
        let threads = [
            thread::spawn(move || drop(session.create_consumer(same_topic).unwrap())),
            thread::spawn(move || _ = publisher.send("early").unwrap()),
        ];
        let subscriber = fixture.create_session(AckMode::Auto).create_consumer(&topic).unwrap();
        producer.send("late").unwrap();
        while get_text(&subscriber.receive().unwrap()) != "late" {}
        join_all(threads);
        drop(subscriber);
        let stats = fixture.broker.stats().unwrap();
        assert_eq!(
            (stats.queues.len(), stats.counts.sent),
            (0, stats.counts.acknowledged + stats.counts.removed)
        );
    });
}

#[test]
fn concurrent_duplicates_enqueue_one_message() {
    run_on_all_backends(create_default_settings, |fixture| {
        join_all(
            [(); 2].map(|()| fixture.spawn_send("q", Message::text("a").with_duplicate_key("key"))),
        );
        assert_eq!(fixture.browse_texts("q"), ["a"]);
    });
}
