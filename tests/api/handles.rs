//! Ownership, closing and `Debug`.

use std::thread;

use nookmq::{
    AckMode, Broker, Browser, CommitError, Connection, ConnectionFactory, Consumer, Delivery,
    Error, FactorySettings, Handle, Listener, Message, PendingSend, Producer, Queue, SendError,
    Session, Transaction,
};

use crate::common::*;

const _HANDLES_AND_ERRORS_ARE_SEND_AND_SYNC: () = {
    const fn assert_send_sync<T: Send + Sync>() {}
    const fn assert_clone_send_sync<T: Clone + Send + Sync + 'static>() {}
    assert_clone_send_sync::<(Broker, ConnectionFactory, Connection, Session, Producer, Consumer)>(
    );
    assert_clone_send_sync::<(Message, Queue, Error, SendError, CommitError)>();
    assert_send_sync::<(Delivery, Listener, Browser, PendingSend, Transaction<'_>)>();
};

#[test]
fn child_handle_keeps_parent_handles_open() -> TestResult {
    let queue = Queue::new("work")?;
    let consumer = ConnectionFactory::new(&Broker::in_memory())
        .create_session(AckMode::Auto)?
        .create_consumer(&queue)?;
    let producer = consumer.session().create_producer(&queue)?;
    producer.send("m1")?;
    receive_expected(&consumer, "m1");
    Ok(())
}

#[test]
fn separate_brokers_share_no_state() -> TestResult {
    let queue = Queue::new("work")?;
    let open_session = || {
        ConnectionFactory::new(&Broker::in_memory())
            .with_settings(FactorySettings::new().client_id("same"))
            .create_session(AckMode::Auto)
    };
    let (first, second) = (open_session()?, open_session()?);
    first.send(&queue, "m1")?;
    assert_no_delivery(&second.create_consumer(&queue)?);
    receive_expected(&first.create_consumer(&queue)?, "m1");
    Ok(())
}

#[test]
fn dropping_last_handle_rolls_back_and_releases_client_id() {
    run_on_all_backends(|fixture| {
        let factory =
            fixture.factory.clone().with_settings(FactorySettings::new().client_id("shop"));
        let consumer =
            factory.create_session(AckMode::Transacted)?.create_consumer(&fixture.queue)?;
        fixture.send_messages(["m1"]);
        receive_expected(&consumer, "m1");
        consumer.session().send(&fixture.queue, "uncommitted")?;
        assert_fails!(factory.create_connection(), Error::ClientIdInUse(_));

        drop(consumer);
        factory.create_connection()?;
        assert_eq!(fixture.receive_all_texts(), ["m1"]);
        Ok(())
    });
}

#[test]
fn close_wakes_blocked_receives_and_is_idempotent() {
    type CloseFn = fn(&BrokerFixture, &Consumer) -> nookmq::Result<()>;
    let cases: [(CloseFn, Handle); 4] = [
        (|_, consumer| consumer.close(), Handle::Consumer),
        (|_, consumer| consumer.session().close(), Handle::Session),
        (|_, consumer| consumer.session().connection().close(), Handle::Session),
        (|fixture, _| fixture.broker.close(), Handle::Broker),
    ];
    for (close, handle) in cases {
        run_on_all_backends(move |fixture| {
            let consumer = fixture.create_consumer(AckMode::Auto);
            thread::scope(|scope| {
                let waiters = [(); 2].map(|()| scope.spawn(|| consumer.receive()));
                fixture.wait_for_stats(|stats| stats.waiting_consumers == 2);
                close(fixture, &consumer)?;
                for waiter in waiters {
                    assert_fails!(waiter.join().unwrap(), Error::Closed(closed) if *closed == handle);
                }
                Ok(close(fixture, &consumer)?)
            })
        });
    }
}

#[test]
fn calls_on_closed_broker_return_closed_error() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Transacted);
        let session = consumer.session();
        fixture.send_messages(["m1"]);
        let mut browser = session.create_browser(&fixture.queue)?;
        let delivery = receive_expected(&consumer, "m1");
        fixture.broker.close()?;

        for result in [
            fixture.factory.create_connection().map(drop),
            session.connection().create_session(AckMode::Auto).map(drop),
            session.create_producer(&fixture.queue).map(drop),
            session.create_temporary_queue().map(drop),
            session.send(&fixture.queue, "m2").map(drop).map_err(Error::from),
            session.commit().map_err(Error::from),
            consumer.try_receive().map(drop),
            consumer.listen(|_| Ok(())).map(drop),
            delivery.acknowledge(),
            browser.next().unwrap().map(drop),
            fixture.broker.queue_stats(&fixture.queue).map(drop),
        ] {
            assert_fails!(result, Error::Closed(Handle::Broker));
        }
        Ok(())
    });
}

#[test]
fn debug_output_omits_bodies_property_values_and_passwords() {
    run_on_all_backends(|fixture| {
        let settings = FactorySettings::new().user("ann").password("secret");
        let factory = fixture.factory.clone().with_settings(settings.clone());
        let session = factory.create_session(AckMode::Transacted)?;
        let (producer, consumer) =
            (session.create_producer(&fixture.queue)?, session.create_consumer(&fixture.queue)?);
        let mut debug_output = format!(
            "{settings:?} {factory:?} {:?} {session:?} {producer:?} {consumer:?} {:?}",
            session.connection(),
            session.begin()?
        );

        for message in [
            Message::text("secret"),
            Message::bytes(b"secret"),
            Message::map([("secret", "secret")]),
            Message::stream(["secret"]),
        ] {
            let message = message.with_property("card", "secret");
            let send_error = producer.send(message.clone().with_priority(10)).unwrap_err();
            let pending =
                fixture.sender.create_producer(&fixture.queue)?.send_pipelined(message.clone())?;
            debug_output += &format!(
                "{message:?} {:?} {send_error:?} {send_error} {pending:?} {:?}",
                message.body(),
                consumer.receive()?
            );
        }
        assert!(
            debug_output.contains("card") && debug_output.contains("Text(6 bytes)"),
            "{debug_output}"
        );
        assert!(
            !debug_output.contains("secret") && !debug_output.contains("115, 101"),
            "{debug_output}"
        );
        Ok(())
    });
}

#[test]
fn api_accepts_owned_and_borrowed_arguments() -> TestResult {
    let broker = nookmq::BrokerSettings::new().in_memory()?;
    let factory = nookmq::ConnectionFactory::new(&broker);
    let (session, queue) = (factory.create_session(AckMode::Auto)?, nookmq::Queue::new("work")?);
    let message = nookmq::Message::from(&b"bytes"[..]);
    session.send(&queue, &message)?;
    session.send(&queue, message)?;
    let unmatched = nookmq::Selector::parse("tier = 'vip'")?;
    let pool = factory.workers(&queue).selector(&unmatched).start(|_| Ok(nookmq::Outcome::Done))?;
    pool.drain(TEST_TIMEOUT)?;
    assert_eq!(broker.purge(queue)?, 2);
    Ok(())
}
