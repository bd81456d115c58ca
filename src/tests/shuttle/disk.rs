//! Group commit, and closing a store that is in use.

use super::{create_default_settings, create_queue, get_text, join_all, run_on_disk, sort_texts};
use crate::util::sync::thread;
use crate::{AckMode, CommitError, Error, Message, Policy, Topic};

#[test]
fn send_in_group_commit_returns_only_after_sync() {
    run_on_disk(create_default_settings, |fixture| {
        join_all(["a", "b", "c"].map(|name| {
            let fixture = fixture.clone();
            thread::spawn(move || {
                let session = fixture.create_session(AckMode::Auto);
                for round in 0..2 {
                    let body = format!("message {name}{round}");
                    session.send(create_queue("q"), &*body).unwrap();
                    let synced_files =
                        fixture.disk.as_ref().unwrap().clone_after_power_loss(0).snapshot_files();
                    assert!(synced_files.values().any(|file| {
                        file.windows(body.len()).any(|bytes| bytes == body.as_bytes())
                    }));
                    assert!(fixture.browse_texts("q").contains(&body));
                }
            })
        }));
        assert_eq!(fixture.reopen_after_power_loss().browse_texts("q"), fixture.browse_texts("q"));
    });
}

#[test]
fn message_is_visible_only_after_sync() {
    run_on_disk(create_default_settings, |fixture| {
        let producer =
            fixture.create_session(AckMode::Auto).create_producer(create_queue("q")).unwrap();
        let sender = thread::spawn(move || drop(producer.send_pipelined("a").unwrap()));
        let consumer = fixture.create_consumer(AckMode::Client, "q");
        let delivery = consumer.receive().unwrap();
        assert_eq!(fixture.reopen_after_power_loss().browse_texts("q"), [get_text(&delivery)]);
        sender.join().unwrap();
    });
}

#[test]
fn failed_sync_wakes_all_group_commit_waiters() {
    run_on_disk(create_default_settings, |fixture| {
        fixture.send_message("q", "first");
        let disk = fixture.disk.as_ref().unwrap();
        disk.inject_power_loss_at(disk.operation_count() + 2);
        let confirmed = join_all(["a", "b", "c"].map(|name| {
            let session = fixture.create_session(AckMode::Auto);
            thread::spawn(move || {
                session.send(create_queue("q"), name).ok().map(|_| name.to_owned())
            })
        }));
        let recovered = fixture.reopen_after_power_loss().browse_texts("q");
        assert!(confirmed.iter().flatten().all(|name| recovered.contains(name)));
    });
}

#[test]
fn commit_racing_broker_close_reports_actual_outcome() {
    run_on_disk(create_default_settings, |fixture| {
        fixture.send_message("in", "a");
        let consumer = fixture.create_consumer(AckMode::Transacted, "in");
        consumer.session().send(create_queue("out"), &consumer.receive().unwrap()).unwrap();
        let committer = thread::spawn(move || consumer.session().commit());
        fixture.broker.close().unwrap();
        let (outcome, reopened) = (committer.join().unwrap(), fixture.reopen_after_power_loss());
        let expected = match outcome {
            Ok(()) => (0, 1),
            Err(CommitError::RolledBack(Error::Closed(_))) => (1, 0),
            Err(other) => {
                panic!("expected Ok or RolledBack(Closed) after a clean close, got: {other:?}")
            }
        };
        assert_eq!(
            (reopened.browse_texts("in").len(), reopened.browse_texts("out").len()),
            expected
        );
    });
}

#[test]
fn receive_racing_broker_close_neither_loses_nor_duplicates_message() {
    for settings in [create_default_settings, || create_default_settings().cache_size(0)] {
        run_on_disk(settings, |fixture| {
            fixture.send_message("q", "a");
            let consumer = fixture.create_consumer(AckMode::Auto, "q");
            let receiver =
                thread::spawn(move || consumer.receive().map(|delivery| get_text(&delivery)));
            fixture.broker.close().unwrap();
            let received = receiver.join().unwrap();
            assert!(matches!(received, Ok(_) | Err(Error::Closed(_))), "{received:?}");
            assert_eq!(
                [Vec::from_iter(received), fixture.reopen_after_power_loss().browse_texts("q")]
                    .concat(),
                ["a"]
            );
        });
    }
}

#[test]
fn dead_letter_racing_broker_close_is_in_exactly_one_queue() {
    run_on_disk(
        || create_default_settings().cache_size(0).policy("q", Policy::new().max_deliveries(1)),
        |fixture| {
            fixture.send_message("q", "a");
            let consumer = fixture.create_consumer(AckMode::Individual, "q");
            let delivery = consumer.receive().unwrap();
            let dropper = thread::spawn(move || drop(delivery));
            fixture.broker.close().unwrap();
            dropper.join().unwrap();
            let reopened = fixture.reopen_after_power_loss();
            assert_eq!(
                [reopened.browse_texts("q"), reopened.browse_texts("DLQ.q")].concat(),
                ["a"]
            );
        },
    );
}

#[test]
fn publish_racing_unsubscribe_leaves_no_records() {
    run_on_disk(create_default_settings, |fixture| {
        let (session, topic) = (fixture.create_session(AckMode::Auto), Topic::new("t").unwrap());
        drop(session.consumer(&topic).shared_durable("s").create().unwrap());
        let producer = fixture.create_session(AckMode::Auto).create_producer(&topic).unwrap();
        let publisher = thread::spawn(move || {
            producer.send(Message::text("a").with_duplicate_key("key")).unwrap()
        });
        session.unsubscribe("s").unwrap();
        publisher.join().unwrap();
        assert!(fixture.reopen_after_power_loss().broker.stats().unwrap().queues.is_empty());
    });
}

#[test]
fn redrive_racing_consumer_moves_or_delivers_each_message_once() {
    run_on_disk(create_default_settings, |fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual, "q");
        for name in ["a", "b"] {
            fixture.send_message("q", name);
            consumer.receive().unwrap().dead_letter("rejected").unwrap();
        }
        let competing_consumer = fixture.create_consumer(AckMode::Auto, "DLQ.q");
        let competing_consumer = thread::spawn(move || {
            competing_consumer.try_receive().unwrap().map(|delivery| get_text(&delivery))
        });
        fixture.broker.redrive(&create_queue("DLQ.q"), "").unwrap();
        let received = Vec::from_iter(competing_consumer.join().unwrap());
        assert_eq!(sort_texts([received, fixture.browse_texts("q")].concat()), ["a", "b"]);
    });
}
