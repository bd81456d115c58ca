//! Queue capacity and the broker's memory limit.

use std::time::Duration;

use super::{
    create_default_settings, create_queue, get_text, join_all, limit_queues_to_one_message,
    run_in_memory, run_on_all_backends, sort_texts,
};
use crate::util::sync::thread;
use crate::{AckMode, BrokerSettings, Error, Message, Policy, Topic, WhenFull};

const PADDING_BYTES: usize = 10_000;

fn create_large_message(name: &str) -> Message {
    Message::text(name).with_property("padding", " ".repeat(PADDING_BYTES))
}

fn limit_memory_to_one_message() -> BrokerSettings {
    create_default_settings().memory_limit(PADDING_BYTES as u64 * 3 / 2)
}

#[test]
fn senders_to_full_queue_all_complete() {
    run_on_all_backends(limit_queues_to_one_message, |fixture| {
        let senders = ["a", "b", "c"].map(|name| fixture.spawn_send("q", name));
        let consumer = fixture.create_consumer(AckMode::Auto, "q");
        let received = (0..3).map(|_| get_text(&consumer.receive().unwrap())).collect();
        assert_eq!(sort_texts(received), ["a", "b", "c"]);
        join_all(senders);
    });
}

#[test]
fn sender_timeout_forwards_wakeup() {
    run_in_memory(limit_queues_to_one_message, |fixture| {
        fixture.send_message("q", "a");
        let session = fixture.create_session(AckMode::Transacted);
        let producer = fixture.retain_handle(session.create_producer(create_queue("q")).unwrap());
        let timeout_client = thread::spawn(move || {
            if producer.send_timeout("never committed", Duration::from_millis(1)).is_ok() {
                session.rollback().unwrap();
            }
        });
        let waiting_client = fixture.spawn_send("q", "b");
        assert_eq!(fixture.spawn_receive("q").join().unwrap(), "a");
        join_all([timeout_client, waiting_client]);
        assert_eq!(fixture.browse_texts("q"), ["b"]);
    });
}

#[test]
fn expiry_and_purge_wake_blocked_sender() {
    run_on_all_backends(limit_queues_to_one_message, |fixture| {
        fixture
            .send_message("expiring", Message::text("a").with_time_to_live(Duration::from_secs(1)));
        fixture.send_message("purged", "a");
        let senders = ["expiring", "purged"].map(|name| fixture.spawn_send(name, "b"));
        fixture.clock.advance(Duration::from_secs(1));
        assert_eq!(fixture.broker.purge(&create_queue("purged")).unwrap(), 1);
        join_all(senders);
        assert_eq!(
            [fixture.browse_texts("expiring"), fixture.browse_texts("purged")],
            [["b"], ["b"]]
        );
    });
}

#[test]
fn senders_with_drop_oldest_never_block_indefinitely() {
    run_on_all_backends(
        || limit_queues_to_one_message().policy("q", Policy::new().when_full(WhenFull::DropOldest)),
        |fixture| {
            join_all(["a", "b", "c"].map(|name| fixture.spawn_send("q", name)));
            let stats = fixture.broker.queue_stats(&create_queue("q")).unwrap();
            assert_eq!((stats.depth(), stats.counts.dropped), (1, 2));
        },
    );
}

#[test]
fn send_during_acknowledgement_drops_only_blocked_message() {
    run_in_memory(
        || {
            create_default_settings()
                .policy("q", Policy::new().max_messages(2).when_full(WhenFull::DropOldest))
        },
        |fixture| {
            for name in ["a", "b"] {
                fixture.send_message("q", Message::text(name).with_unit_of_order("unit"));
            }
            let holder = fixture.create_consumer(AckMode::Client, "q");
            let delivery = holder.receive().unwrap();
            let sender = fixture.spawn_send("q", "c");
            delivery.acknowledge().unwrap();
            sender.join().unwrap();
            let stats = fixture.broker.queue_stats(&create_queue("q")).unwrap();
            let expected = if stats.counts.dropped == 0 { &["b", "c"][..] } else { &["c"] };
            assert_eq!(fixture.browse_texts("q"), expected);
        },
    );
}

#[test]
fn publishers_to_two_full_subscriptions_both_complete() {
    run_in_memory(limit_queues_to_one_message, |fixture| {
        let topic = Topic::new("t").unwrap();
        let subscribers = ["t", "*"].map(|pattern| {
            let consumer = fixture
                .create_session(AckMode::Auto)
                .create_consumer(Topic::new(pattern).unwrap())
                .unwrap();
            thread::spawn(move || {
                sort_texts((0..2).map(|_| get_text(&consumer.receive().unwrap())).collect())
            })
        });
        join_all(["a", "b"].map(|name| {
            let producer = fixture.create_session(AckMode::Auto).create_producer(&topic).unwrap();
            thread::spawn(move || producer.send(name).unwrap())
        }));
        assert_eq!(join_all(subscribers), [["a", "b"], ["a", "b"]]);
    });
}

#[test]
fn slow_subscriber_close_unblocks_publisher() {
    run_in_memory(limit_queues_to_one_message, |fixture| {
        let (session, topic) = (fixture.create_session(AckMode::Auto), Topic::new("t").unwrap());
        let subscriber = fixture.create_session(AckMode::Auto).create_consumer(&topic).unwrap();
        let publisher =
            thread::spawn(move || ["a", "b"].map(|name| session.send(&topic, name).is_ok()));
        drop(subscriber);
        assert_eq!(publisher.join().unwrap(), [true; 2]);
    });
}

#[test]
fn memory_released_by_one_queue_wakes_other_queues_senders() {
    run_in_memory(limit_memory_to_one_message, |fixture| {
        let names = ["a", "b", "c"];
        // The producers keep the queues, and therefore their memory credit, alive.
        let _producers = names.map(|name| {
            fixture.create_session(AckMode::Auto).create_producer(create_queue(name)).unwrap()
        });
        let receivers = names.map(|name| fixture.spawn_receive(name));
        join_all(names.map(|name| fixture.spawn_send(name, create_large_message(name))));
        assert_eq!(join_all(receivers), names);
        assert_eq!(fixture.broker.stats().unwrap().memory, 0);
    });
}

#[test]
fn concurrent_senders_never_exceed_broker_memory_limit() {
    run_in_memory(limit_memory_to_one_message, |fixture| {
        let sent = join_all(["a", "b", "c"].map(|name| {
            let producer =
                fixture.create_session(AckMode::Auto).create_producer(create_queue(name)).unwrap();
            thread::spawn(move || producer.try_send(create_large_message(name)).is_ok())
        }));
        assert_eq!(sent.iter().filter(|sent| **sent).count(), 1);
    });
}

#[test]
fn transacted_move_in_full_broker_precedes_blocked_sender() {
    run_in_memory(limit_memory_to_one_message, |fixture| {
        fixture.send_message("in", create_large_message("a"));
        let (sender, receiver) =
            (fixture.spawn_send("other", create_large_message("b")), fixture.spawn_receive("out"));
        let consumer = fixture.create_consumer(AckMode::Transacted, "in");
        consumer.session().send(create_queue("out"), &consumer.receive().unwrap()).unwrap();
        consumer.session().commit().unwrap();
        sender.join().unwrap();
        assert_eq!(
            (receiver.join().unwrap(), fixture.browse_texts("other")),
            ("a".to_owned(), vec!["b".to_owned()])
        );
    });
}

#[test]
fn send_blocked_on_memory_fails_when_queue_is_deleted() {
    run_in_memory(limit_memory_to_one_message, |fixture| {
        fixture.send_message("q", create_large_message("a"));
        let (owner, session) =
            (fixture.create_session(AckMode::Auto), fixture.create_session(AckMode::Auto));
        let temporary = owner.create_temporary_queue().unwrap();
        let producer = session.create_producer(&temporary).unwrap();
        let sender = thread::spawn(move || producer.send(create_large_message("b")).unwrap_err());
        owner.connection().delete_temporary(&temporary).unwrap();
        assert!(matches!(sender.join().unwrap().error(), Error::InvalidDestination { .. }));
    });
}
