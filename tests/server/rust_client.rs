//! The embedded behaviours that the Rust client retains through a server, beyond the scenarios.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nookmq::{
    AckMode, Backoff, Broker, ConnectionFactory, DeliveryMode, Error, Handle, ManualClock, Message,
    Policy, QueueName, ServerBuilder, Session,
};

use crate::common::{SECOND, TEST_TIMEOUT, create_queue, receive_with_timeout, wait_until};
use crate::server_fixture::*;

fn open_session(fixture: &ServerFixture, mode: AckMode) -> Session {
    ConnectionFactory::from_url(fixture.server.url()).unwrap().create_session(mode).unwrap()
}

fn create_full_fixture() -> ServerFixture {
    let fixture = ServerFixture::with_policy(Policy::new().max_messages(1));
    fixture.send_locally(["first"]);
    fixture
}

#[test]
fn retry_after_and_defer_are_delayed_by_broker() {
    let clock = ManualClock::new();
    let broker = Broker::builder().clock(&clock).in_memory().unwrap();
    let fixture = ServerFixture::with_broker(broker, ServerBuilder::allow_anonymous);
    fixture.send_locally(["job"]);
    let session = open_session(&fixture, AckMode::Individual);
    let consumer = session.create_consumer(create_queue(QUEUE)).unwrap();
    let receive_after_delay = || {
        assert!(consumer.try_receive().unwrap().is_none());
        clock.advance(10 * SECOND);
        consumer.try_receive().unwrap().unwrap()
    };
    consumer.try_receive().unwrap().unwrap().defer(10 * SECOND).unwrap();
    let deferred = receive_after_delay();
    assert_eq!(deferred.delivery_count(), 1);
    deferred.retry_after(10 * SECOND).unwrap();
    let retried = receive_after_delay();
    assert_eq!(retried.delivery_count(), 2);
    retried.release().unwrap();
    assert_eq!(consumer.try_receive().unwrap().unwrap().delivery_count(), 2);
    assert_eq!(consumer.queue_name(), Some(&QueueName::from(create_queue(QUEUE))));
}

#[test]
fn transaction_commits_dead_letter_with_reason_and_discards_duplicate() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["invalid"]);
    let session = open_session(&fixture, AckMode::Transacted);
    let consumer = session.create_consumer(create_queue(QUEUE)).unwrap();
    consumer.try_receive().unwrap().unwrap().dead_letter("no such account").unwrap();
    for (text, key) in [("original", "a"), ("duplicate", "a"), ("other", "b")] {
        session.send(create_queue(QUEUE), Message::text(text).with_duplicate_key(key)).unwrap();
    }
    session.commit().unwrap();
    assert_eq!(fixture.receive_all_texts(), ["original", "other"]);
    let consumer = session.create_consumer(create_queue("DLQ.work")).unwrap();
    let dead_letter = consumer.try_receive().unwrap().unwrap();
    assert!(format!("{:?}", dead_letter.dead_letter_info()).contains("no such account"));
}

#[test]
fn send_to_full_queue_returns_embedded_error() {
    let fixture = create_full_fixture();
    let local_producer = fixture.session.create_producer(create_queue(QUEUE)).unwrap();
    let expected = format!("{:?}", local_producer.try_send("second").unwrap_err().error());
    for mode in [AckMode::Auto, AckMode::Transacted] {
        let producer = open_session(&fixture, mode).create_producer(create_queue(QUEUE)).unwrap();
        for timeout in [Duration::ZERO, Duration::from_millis(20)] {
            let error = producer.send_timeout("second", timeout).unwrap_err();
            assert_eq!(format!("{:?}", error.error()), expected);
        }
    }
    assert_eq!(fixture.receive_all_texts(), ["first"]);
}

#[test]
fn transaction_sends_to_full_queue_what_it_removes() {
    let fixture = create_full_fixture();
    let session = open_session(&fixture, AckMode::Transacted);
    let consumer = session.create_consumer(create_queue(QUEUE)).unwrap();
    let producer = session.create_producer(create_queue(QUEUE)).unwrap();
    let replace_message = |text| {
        consumer.try_receive().unwrap().unwrap();
        producer.try_send(text).unwrap();
    };
    replace_message("discarded");
    session.rollback().unwrap();
    replace_message("second");
    session.commit().unwrap();
    assert_eq!(fixture.receive_all_texts(), ["second"]);
}

#[test]
fn waiting_send_completes_when_queue_has_capacity() {
    let fixture = create_full_fixture();
    let producer =
        open_session(&fixture, AckMode::Auto).create_producer(create_queue(QUEUE)).unwrap();
    let pending = producer.send_pipelined("second").unwrap();
    let consumer = fixture.session.create_consumer(create_queue(QUEUE)).unwrap();
    assert_eq!(consumer.receive().unwrap().as_text(), Some("first"));
    pending.wait().unwrap();
    assert_eq!(consumer.try_receive().unwrap().unwrap().as_text(), Some("second"));
}

#[test]
fn session_close_cancels_waiting_send() {
    let fixture = create_full_fixture();
    let session = open_session(&fixture, AckMode::Auto);
    let producer = session.create_producer(create_queue(QUEUE)).unwrap();
    let pending = producer.send_pipelined("second").unwrap();
    session.close().unwrap();
    assert!(matches!(pending.wait().unwrap_err().error(), Error::Closed(Handle::Session)));
    assert_eq!(fixture.receive_all_texts(), ["first"]);
}

#[test]
fn server_without_store_rejects_only_explicitly_persistent_message() {
    let fixture = ServerFixture::new();
    let session = open_session(&fixture, AckMode::Auto);
    session.send(create_queue(QUEUE), "default").unwrap();
    let persistent = Message::text("persistent").with_delivery_mode(DeliveryMode::Persistent);
    let error = session.send(create_queue(QUEUE), persistent).unwrap_err();
    assert!(matches!(error.error(), Error::NoPersistence), "{error}");
}

#[test]
fn unit_is_retained_until_automatic_delivery_is_dropped() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["1", "2"].map(|text| Message::text(text).with_unit_of_order("unit")));
    let factory = ConnectionFactory::from_url(fixture.server.url()).unwrap();
    let [first, second] = [(); 2].map(|()| {
        factory.create_session(AckMode::Auto).unwrap().create_consumer(create_queue(QUEUE)).unwrap()
    });
    let delivery = first.try_receive().unwrap().unwrap();
    assert!(second.try_receive().unwrap().is_none());
    drop(delivery);
    assert_eq!(second.try_receive().unwrap().unwrap().as_text(), Some("2"));
}

#[test]
fn listener_failure_is_retried_by_broker_policy() {
    let fixture =
        ServerFixture::with_policy(Policy::new().max_deliveries(3).backoff(Backoff::none()));
    fixture.send_locally(["job"]);
    let consumer =
        open_session(&fixture, AckMode::Auto).create_consumer(create_queue(QUEUE)).unwrap();
    let (count_sender, count_receiver) = mpsc::channel();
    let _listener = consumer
        .listen(move |delivery| {
            count_sender.send(delivery.delivery_count())?;
            Err("failure".into())
        })
        .unwrap();
    assert_eq!([(); 3].map(|()| receive_with_timeout(&count_receiver)), [1, 2, 3]);
    wait_until(|| !fixture.receive_all("DLQ.work").is_empty());
}

#[test]
fn rollback_preserves_order_with_and_without_prefetch() {
    for prefetch in [0, 1000] {
        let fixture = ServerFixture::with_policy(Policy::new().backoff(Backoff::none()));
        let url = format!("{}?prefetch={prefetch}", fixture.server.url());
        let factory = ConnectionFactory::from_url(url).unwrap();
        let session = factory.create_session(AckMode::Transacted).unwrap();
        let consumer = session.create_consumer(create_queue(QUEUE)).unwrap();
        let assert_receives = |numbers: std::ops::Range<u32>| {
            for number in numbers {
                let delivery = consumer.receive_timeout(TEST_TIMEOUT).unwrap().unwrap();
                assert_eq!(delivery.as_text(), Some(&*number.to_string()));
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| fixture.send_locally((0..300).map(|number| number.to_string())));
            assert_receives(0..100);
            session.rollback().unwrap();
            assert_receives(0..300);
            session.commit().unwrap();
        });
        session.close().unwrap();
        assert!(fixture.receive_all_texts().is_empty());
    }
}

#[cfg(unix)]
#[test]
fn client_connects_through_unix_socket() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("unix://{}", directory.path().join("server.sock").display());
    let fixture = ServerFixture::with_server(|builder| builder.listen(&url).allow_anonymous());
    let factory = ConnectionFactory::from_url(format!("{url}?request_timeout=1min")).unwrap();
    factory.create_session(AckMode::Auto).unwrap().send(create_queue(QUEUE), "local").unwrap();
    assert_eq!(fixture.receive_all_texts(), ["local"]);
}
