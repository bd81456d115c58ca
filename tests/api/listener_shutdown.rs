//! Jakarta Messaging 3.1, sections 6.1.5 and 6.1.8: stop and close while a listener's handler runs.

use std::sync::mpsc;
use std::thread;

use nookmq::{AckMode, Broker, ConnectionFactory, Error, Handle, Queue, Reason, Session};

use crate::common::TEST_TIMEOUT;

#[test]
fn running_handler_can_use_closing_connection_until_it_returns() -> Result<(), Error> {
    let factory = ConnectionFactory::from_url("mem://")?;
    let (input, output) = (Queue::new("input")?, Queue::new("output")?);
    let connection = factory.create_connection()?;
    let sibling = connection.create_session(AckMode::Auto)?;
    let idle = sibling.create_consumer(Queue::new("idle")?)?;
    let listener_session = connection.create_session(AckMode::Auto)?;
    sibling.send(&input, "work")?;

    let (started_sender, started_receiver) = mpsc::channel();
    let results = output.clone();
    let _listener = listener_session.create_consumer(&input)?.listen(move |_| {
        started_sender.send(())?;
        // This receive returns only when the connection starts to close.
        assert!(matches!(idle.receive(), Err(Error::Closed(Handle::Session))));
        sibling.send(&results, "by a sibling session")?;
        let new_session = sibling.connection().create_session(AckMode::Auto)?;
        new_session.send(&results, "by a new session")?;
        Ok(())
    })?;
    connection.start()?;
    started_receiver.recv().expect("the handler did not run");
    connection.close()?;

    let observer = factory.create_session(AckMode::Auto)?;
    assert_eq!(observer.create_browser(&output)?.count(), 2);
    assert_eq!(observer.create_browser(&input)?.count(), 0);
    assert!(matches!(connection.start(), Err(Error::Closed(_))));
    Ok(())
}

/// Runs `handler` in a listener and, once it has started, calls `action` with the listener's
/// session. A deadlock fails with a timeout.
fn run_during_handler(
    handler: impl Fn(&Session, &Broker) -> Result<(), Error> + Send + 'static,
    action: impl FnOnce(&Session) -> Result<(), Error> + Send + 'static,
) -> Result<(), Error> {
    let (done_sender, done_receiver) = mpsc::channel();
    let run_test = move || {
        let broker = Broker::in_memory();
        let session = ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
        let input = Queue::new("input")?;
        let (started_sender, started_receiver) = mpsc::channel();
        let (result_sender, result_receiver) = mpsc::channel();
        let handler_session = session.clone();
        let _listener = session.create_consumer(&input)?.listen(move |_| {
            started_sender.send(())?;
            Ok(result_sender.send(handler(&handler_session, &broker))?)
        })?;
        session.send(&input, "work")?;
        started_receiver.recv().expect("the handler did not run");
        action(&session)?;
        result_receiver.try_recv().expect("the handler has not returned")
    };
    thread::spawn(move || done_sender.send(run_test()));
    done_receiver.recv_timeout(TEST_TIMEOUT).expect("the test timed out")
}

/// The first receive returns when closing has begun, so the second consumer is created during the
/// close.
fn receive_until_closed(get_session: impl Fn() -> Result<Session, Error>) -> Result<(), Error> {
    for _ in 0..2 {
        let received = get_session()?.create_consumer(Queue::new("idle")?)?.receive();
        assert!(matches!(received, Err(Error::Closed(Handle::Session))));
    }
    Ok(())
}

#[test]
fn session_close_cancels_receives_in_handler() -> Result<(), Error> {
    run_during_handler(
        |handler_session, _| receive_until_closed(|| Ok(handler_session.clone())),
        Session::close,
    )
}

#[test]
fn connection_close_cancels_receives_on_sessions_created_by_handler() -> Result<(), Error> {
    run_during_handler(
        |handler_session, _| {
            receive_until_closed(|| handler_session.connection().create_session(AckMode::Auto))
        },
        |session| session.connection().close(),
    )
}

/// Section 6.1.5: a running handler can still use a connection that is stopping.
#[test]
fn handler_can_receive_while_connection_stops() -> Result<(), Error> {
    run_during_handler(
        |handler_session, broker| {
            let (input, replies) = (Queue::new("input")?, Queue::new("replies")?);
            let is_stopped = |reason: &Reason| matches!(reason, Reason::Stopped { .. });
            while !broker.explain(&input)?.reasons.iter().any(is_stopped) {
                thread::yield_now();
            }
            handler_session.send(&replies, "reply")?;
            handler_session.create_consumer(&replies)?.receive().map(drop)
        },
        |session| session.connection().stop(),
    )
}

#[test]
fn transaction_dropped_after_handler_closes_session_rolls_back() -> Result<(), Error> {
    let factory = ConnectionFactory::from_url("mem://")?;
    let (input, output) = (Queue::new("input")?, Queue::new("output")?);
    let observer = factory.create_session(AckMode::Auto)?;
    let session = factory.create_session(AckMode::Transacted)?;
    let (returned_sender, returned_receiver) = mpsc::channel();
    let results = output.clone();
    let listener = session.create_consumer(&input)?.listen(move |_| {
        let transaction = session.begin()?;
        transaction.send(&results, "uncommitted")?;
        session.close()?;
        drop(transaction);
        Ok(returned_sender.send(())?)
    })?;
    observer.send(&input, "work")?;
    returned_receiver.recv().expect("the handler did not run");
    listener.stop();
    assert_eq!(observer.create_browser(&output)?.count(), 0);
    assert_eq!(observer.create_browser(&input)?.count(), 1);
    Ok(())
}
