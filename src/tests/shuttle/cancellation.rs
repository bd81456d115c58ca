//! Cancellation of futures at every await point.

use std::pin::pin;

use futures_lite::future::poll_once;
use shuttle::future::block_on;

use super::{
    create_default_settings, create_queue, get_text, join_all, limit_queues_to_one_message,
    run_on_all_backends, run_on_disk,
};
use crate::AckMode;
use crate::util::sync::thread;

/// Polls `future` up to twice, yielding after each poll, and then drops it.
fn poll_and_cancel<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    (0..2).find_map(|_| {
        let output = block_on(poll_once(&mut future));
        thread::yield_now();
        output
    })
}

#[test]
fn cancelled_receive_consumes_nothing_and_forwards_wakeup() {
    for settings in [create_default_settings, || create_default_settings().cache_size(0)] {
        run_on_all_backends(settings, |fixture| {
            let (cancelling_client, waiting_client) = (
                fixture.create_consumer(AckMode::Auto, "q"),
                fixture.create_consumer(AckMode::Auto, "q"),
            );
            let cancelling_client = fixture.retain_handle(cancelling_client);
            let cancelling_client = thread::spawn(move || {
                if let Some(delivery) = poll_and_cancel(cancelling_client.receive_async()) {
                    cancelling_client
                        .session()
                        .send(create_queue("q"), &delivery.unwrap())
                        .unwrap();
                }
            });
            let sender = fixture.spawn_send("q", "a");
            let delivery = block_on(waiting_client.receive_async()).unwrap();
            assert_eq!((delivery.as_text(), delivery.delivery_count()), (Some("a"), 1));
            join_all([cancelling_client, sender]);
            assert!(fixture.browse_texts("q").is_empty());
        });
    }
}

#[test]
fn cancelled_send_releases_capacity_and_forwards_wakeup() {
    run_on_all_backends(limit_queues_to_one_message, |fixture| {
        fixture.send_message("q", "a");
        let session = fixture.create_session(AckMode::Transacted);
        let cancelling_client = thread::spawn(move || {
            if poll_and_cancel(session.send_async(create_queue("q"), "never committed")).is_some() {
                session.rollback().unwrap();
            }
            session
        });
        let (waiting_client, receiver) =
            (fixture.create_session(AckMode::Auto), fixture.spawn_receive("q"));
        block_on(waiting_client.send_async(create_queue("q"), "b")).unwrap();
        cancelling_client.join().unwrap().commit().unwrap();
        assert_eq!(receiver.join().unwrap(), "a");
        assert_eq!(fixture.browse_texts("q"), ["b"]);
    });
}

#[test]
fn cancelled_commit_still_takes_effect() {
    run_on_disk(create_default_settings, |fixture| {
        let (session, consumer) = (
            fixture.create_session(AckMode::Transacted),
            fixture.create_consumer(AckMode::Auto, "q"),
        );
        let committer = thread::spawn(move || {
            session.send(create_queue("q"), "a").unwrap();
            poll_and_cancel(session.commit_async());
        });
        assert_eq!(get_text(&consumer.receive().unwrap()), "a");
        committer.join().unwrap();
    });
}
