//! `close` and `stop`, concurrent with blocked or running calls.

use super::{
    BrokerFixture, create_default_settings, create_queue, get_text, join_all,
    limit_queues_to_one_message, run_in_memory, run_on_all_backends,
};
use crate::util::sync::thread;
use crate::{AckMode, Consumer, Error, Topic};

/// Closes the consumer, session, connection or broker, in that order.
pub(super) const CLOSE_FUNCTIONS: [fn(&BrokerFixture, &Consumer); 4] = [
    |_, consumer| consumer.close().unwrap(),
    |_, consumer| consumer.session().close().unwrap(),
    |_, consumer| consumer.session().connection().close().unwrap(),
    |fixture, _| fixture.broker.close().unwrap(),
];

#[test]
fn blocked_receive_fails_when_consumer_or_parent_closes() {
    for close in CLOSE_FUNCTIONS {
        run_in_memory(create_default_settings, move |fixture| {
            let consumer = fixture.create_consumer(AckMode::Auto, "q");
            let blocked = [consumer.clone(), consumer.clone()]
                .map(|consumer| thread::spawn(move || consumer.receive()));
            close(&fixture, &consumer);
            assert!(join_all(blocked).iter().all(|result| matches!(result, Err(Error::Closed(_)))));
        });
    }
}

#[test]
fn blocked_send_fails_when_session_or_parent_closes() {
    for close in CLOSE_FUNCTIONS.into_iter().skip(1) {
        run_in_memory(limit_queues_to_one_message, move |fixture| {
            fixture.send_message("q", "a");
            let consumer = fixture.create_consumer(AckMode::Auto, "q");
            let session = consumer.session();
            let blocked = thread::spawn(move || session.send(create_queue("q"), "b").unwrap_err());
            close(&fixture, &consumer);
            assert!(matches!(blocked.join().unwrap().error(), Error::Closed(_)));
        });
    }
}

#[test]
fn message_is_redelivered_when_receiving_session_closes() {
    for close in CLOSE_FUNCTIONS.into_iter().take(3).skip(1) {
        run_on_all_backends(create_default_settings, move |fixture| {
            let consumer = fixture.create_consumer(AckMode::Client, "q");
            let closing_receiver = consumer.clone();
            let closing_receiver = thread::spawn(move || closing_receiver.receive().is_ok());
            let (successor, sender) =
                (fixture.create_consumer(AckMode::Auto, "q"), fixture.spawn_send("q", "a"));
            let successor = thread::spawn(move || successor.receive().unwrap().delivery_count());
            close(&fixture, &consumer);
            sender.join().unwrap();
            assert_eq!(successor.join().unwrap(), 1 + u32::from(closing_receiver.join().unwrap()));
        });
    }
}

#[test]
fn commit_racing_session_close_is_atomic_and_reports_outcome() {
    run_on_all_backends(create_default_settings, |fixture| {
        fixture.send_message("in", "a");
        let consumer = fixture.create_consumer(AckMode::Transacted, "in");
        let session = consumer.session();
        session.send(create_queue("out"), &consumer.receive().unwrap()).unwrap();
        let committer = thread::spawn(move || session.commit().is_ok());
        consumer.session().close().unwrap();
        let committed = usize::from(committer.join().unwrap());
        assert_eq!(
            (fixture.browse_texts("in").len(), fixture.browse_texts("out").len()),
            (1 - committed, committed)
        );
    });
}

#[test]
fn transacted_send_racing_close_releases_capacity() {
    run_in_memory(create_default_settings, |fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        let producer = session.create_producer(create_queue("q")).unwrap();
        let sender = producer.clone();
        let sender = thread::spawn(move || {
            sender.send(crate::Message::text("a").with_unit_of_order("unit"))
        });
        session.close().unwrap();
        // The send may succeed or fail.
        let _ = sender.join().unwrap();
        assert_eq!(fixture.broker.stats().unwrap().memory, 0);
    });
}

#[test]
fn stopped_connection_delivers_nothing_and_forwards_wakeup() {
    run_in_memory(create_default_settings, |fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto, "q");
        let connection = consumer.session().connection();
        let stopped = thread::spawn(move || get_text(&consumer.receive().unwrap()));
        let other = fixture.spawn_receive("q");
        connection.stop().unwrap();
        fixture.send_message("q", "a");
        assert_eq!(other.join().unwrap(), "a");
        let sender = fixture.spawn_send("q", "b");
        connection.start().unwrap();
        sender.join().unwrap();
        assert_eq!(stopped.join().unwrap(), "b");
    });
}

#[test]
fn consumer_created_during_connection_close_does_not_block() {
    run_in_memory(create_default_settings, |fixture| {
        let connection = fixture.create_session(AckMode::Auto).connection();
        let racing_client = connection.clone();
        let racing_client = thread::spawn(move || {
            racing_client
                .create_session(AckMode::Auto)?
                .create_consumer(Topic::new("t")?)?
                .receive()
        });
        connection.close().unwrap();
        assert!(matches!(racing_client.join().unwrap(), Err(Error::Closed(_))));
        assert!(fixture.broker.stats().unwrap().queues.is_empty());
    });
}

#[test]
fn session_close_detaches_listener_from_subscription() {
    run_in_memory(create_default_settings, |fixture| {
        let session = fixture.create_session(AckMode::Auto);
        let subscriber = session.consumer(Topic::new("t").unwrap()).shared_durable("s");
        let _listener = subscriber.create().unwrap().listen(|_| Ok(())).unwrap();
        session.close().unwrap();
        fixture.create_session(AckMode::Auto).unsubscribe("s").unwrap();
    });
}

#[test]
fn connection_close_racing_drop_rolls_back_and_releases_client_id() {
    run_in_memory(create_default_settings, |fixture| {
        fixture.send_message("q", "a");
        let connection = fixture.create_factory().create_connection_with_client_id("id").unwrap();
        connection.start().unwrap();
        let consumer = connection
            .create_session(AckMode::Client)
            .unwrap()
            .create_consumer(create_queue("q"))
            .unwrap();
        consumer.receive().unwrap();
        let dropper = thread::spawn(move || drop(consumer));
        connection.close().unwrap();
        assert_eq!(fixture.browse_texts("q"), ["a"]);
        fixture.create_factory().create_connection_with_client_id("id").unwrap();
        dropper.join().unwrap();
    });
}
