//! Listeners: settlement, handler failures, stop and close.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;

use nookmq::{AckMode, Consumer, Delivery, Error, Listener, Queue};

use crate::common::*;

fn subscribe_to_errors(consumer: &Consumer) -> Receiver<Error> {
    let (error_sender, errors) = mpsc::channel();
    let connection = consumer.session().connection();
    connection.set_error_listener(move |error| _ = error_sender.send(error.clone()));
    errors
}

/// A handler acknowledges explicitly only in client mode.
fn acknowledge_in_client_mode(mode: AckMode, delivery: &Delivery) -> TestResult {
    if mode == AckMode::Client {
        delivery.acknowledge()?;
    }
    Ok(())
}

fn run_in_all_ack_modes(test: fn(&BrokerFixture, AckMode) -> TestResult) {
    for mode in ACK_MODES {
        println!("{mode:?}");
        run_on_all_backends(move |fixture| test(fixture, mode));
    }
}

#[test]
fn handler_success_settles_message_except_in_client_mode() {
    run_in_all_ack_modes(|fixture, mode| {
        let (report_sender, report_receiver) = mpsc::channel();
        let (broker, queue) = (fixture.broker.clone(), fixture.queue.clone());
        let consumer = fixture.create_consumer(mode);
        let listener = consumer
            .listen(move |_| Ok(report_sender.send(broker.queue_stats(&queue)?.in_flight)?))?;
        fixture.send_messages(["m1"]);
        assert_eq!(receive_with_timeout(&report_receiver), 1);
        listener.stop();
        consumer.session().close()?;
        assert_eq!(fixture.get_queue_stats().depth(), u64::from(mode == AckMode::Client));
        Ok(())
    });
}

#[test]
fn handler_error_or_panic_fails_delivery_and_listener_continues() {
    run_in_all_ack_modes(|fixture, mode| {
        let (report_sender, report_receiver) = mpsc::channel();
        let consumer = fixture.create_consumer(mode);
        let errors = subscribe_to_errors(&consumer);
        let listener = consumer.listen(move |delivery| {
            report_sender.send((get_text(delivery), delivery.delivery_count()))?;
            match (get_text(delivery).as_str(), delivery.delivery_count()) {
                ("error", 1) => Err("no\u{1b}[2J result".into()),
                ("panic", 1) => panic!("intentional panic"),
                _ => acknowledge_in_client_mode(mode, delivery),
            }
        })?;

        for (text, expected_text) in
            [("error", r"no\u{1b}[2J result"), ("panic", "intentional panic")]
        {
            fixture.send_messages([text]);
            assert_eq!(receive_with_timeout(&report_receiver), (text.to_owned(), 1));
            assert_eq!(receive_with_timeout(&report_receiver), (text.to_owned(), 2));
            let error = receive_with_timeout(&errors);
            assert!(
                matches!(&error, Error::HandlerFailed { destination, .. } if *destination == *fixture.queue)
            );
            assert!(error.to_string().ends_with(expected_text), "{error}");
        }
        listener.stop();
        assert_eq!(
            (fixture.get_queue_stats().depth(), fixture.get_queue_stats().counts.acknowledged),
            (0, 2)
        );
        assert!(errors.try_recv().is_err());
        Ok(())
    });
}

#[test]
fn transacted_listener_commits_sends_only_on_success() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Transacted);
        let (session, results) = (consumer.session(), Queue::new("results")?);
        let producer = session.create_producer(&results)?;
        let _listener = consumer.listen(move |delivery| {
            producer.send(format!("attempt {}", delivery.delivery_count()))?;
            if delivery.redelivered() { Ok(()) } else { Err("first attempt fails".into()) }
        })?;
        fixture.send_messages(["m1"]);
        fixture.wait_for_stats(|stats| stats.depth() == 0);
        assert_eq!(get_texts(&fixture.browse_queue(&results)), ["attempt 2"]);
        Ok(())
    });
}

#[test]
fn handler_can_dead_letter_in_all_modes() {
    run_in_all_ack_modes(|fixture, mode| {
        let consumer = fixture.create_consumer(mode);
        let errors = subscribe_to_errors(&consumer);
        let listener = consumer.listen(|delivery| Ok(delivery.dead_letter("malformed")?))?;
        fixture.send_messages(["m1"]);
        fixture.wait_for_stats(|stats| stats.depth() == 0);
        listener.stop();
        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["m1"]);
        assert_eq!(fixture.get_queue_stats().counts.acknowledged, 0);
        assert!(errors.try_recv().is_err());
        Ok(())
    });
}

#[test]
fn listeners_of_one_session_run_serially() {
    run_on_all_backends(|fixture| {
        let (session, is_busy) =
            (fixture.create_session(AckMode::Auto), Arc::new(AtomicBool::new(false)));
        let (report_sender, overlap_receiver) = mpsc::channel();
        let listen = |_| {
            let (is_busy, report_sender) = (is_busy.clone(), report_sender.clone());
            session.create_consumer(&fixture.queue)?.listen(move |_| {
                let overlaps = is_busy.swap(true, Ordering::SeqCst);
                thread::yield_now();
                is_busy.store(false, Ordering::SeqCst);
                Ok(report_sender.send((overlaps, thread::current().id()))?)
            })
        };
        let _listeners: Vec<_> = (0..4).map(listen).collect::<Result<_, _>>()?;
        fixture.send_batch(["m"; 100]);
        let calls: Vec<_> = (0..100).map(|_| receive_with_timeout(&overlap_receiver)).collect();
        assert_eq!(calls, [(false, calls[0].1); 100]);
        Ok(())
    });
}

/// Checks that a handler that shuts down its own listener returns, and that its message is settled
/// exactly once.
fn check_shutdown_from_handler(
    fixture: &BrokerFixture,
    mode: AckMode,
    should_succeed: bool,
    shut_down: fn(Consumer, &mut Option<Listener>) -> nookmq::Result<()>,
) -> TestResult {
    let (consumer_sender, consumer_receiver) = mpsc::channel();
    let (report_sender, report_receiver) = mpsc::channel();
    let (consumer, guard) = (fixture.create_consumer(mode), Arc::new(Mutex::new(None)));
    let handler_guard = guard.clone();
    let listener = consumer.listen(move |delivery| {
        if should_succeed {
            acknowledge_in_client_mode(mode, delivery)?;
        }
        report_sender
            .send(shut_down(consumer_receiver.try_recv()?, &mut handler_guard.lock().unwrap()))?;
        if should_succeed { Ok(()) } else { Err("intentional error".into()) }
    })?;
    *guard.lock().unwrap() = Some(listener);
    consumer_sender.send(consumer)?;

    fixture.send_batch(["m1", "m2"]);
    receive_with_timeout(&report_receiver)?;
    fixture.wait_for_stats(|stats| stats.in_flight == 0);
    drop(guard.lock().unwrap().take());
    fixture.wait_for_stats(|stats| stats.consumers == 0);

    assert_eq!(fixture.get_queue_stats().counts.acknowledged, u64::from(should_succeed));
    let next = fixture.create_consumer(AckMode::Auto);
    if !should_succeed {
        assert_eq!(receive_expected(&next, "m1").delivery_count(), 2);
    }
    assert_eq!(receive_expected(&next, "m2").delivery_count(), 1);
    assert_no_delivery(&next);
    Ok(())
}

fn check_shutdown_from_handler_in_all_modes(
    shut_down: fn(Consumer, &mut Option<Listener>) -> nookmq::Result<()>,
) {
    for mode in ACK_MODES {
        for should_succeed in [true, false] {
            println!("{mode:?}, succeeds: {should_succeed}");
            run_on_all_backends(move |fixture| {
                check_shutdown_from_handler(fixture, mode, should_succeed, shut_down)
            });
        }
    }
}

#[test]
fn handler_can_close_own_consumer() {
    check_shutdown_from_handler_in_all_modes(|consumer, _| consumer.close());
}

#[test]
fn handler_can_close_own_session() {
    check_shutdown_from_handler_in_all_modes(|consumer, _| consumer.session().close());
}

#[test]
fn handler_can_close_own_connection() {
    check_shutdown_from_handler_in_all_modes(|consumer, _| consumer.session().connection().close());
}

#[test]
fn handler_can_stop_own_connection() {
    check_shutdown_from_handler_in_all_modes(|consumer, _| consumer.session().connection().stop());
}

#[test]
fn handler_can_drop_own_guard_and_last_handle() {
    check_shutdown_from_handler_in_all_modes(|consumer, guard| {
        drop((consumer, guard.take()));
        Ok(())
    });
}

#[test]
fn handler_can_close_broker() {
    run_in_all_ack_modes(|fixture, mode| {
        let (report_sender, report_receiver) = mpsc::channel();
        let broker = fixture.broker.clone();
        fixture.send_messages(["m1"]);
        let listener = fixture
            .create_consumer(mode)
            .listen(move |_| Ok(report_sender.send(broker.close())?))?;
        receive_with_timeout(&report_receiver)?;
        listener.stop();
        assert_fails!(fixture.broker.stats(), Error::Closed(nookmq::Handle::Broker));
        Ok(())
    });
}

#[test]
fn handlers_closing_each_others_sessions_do_not_deadlock() {
    run_on_all_backends(|fixture| {
        let consumers = [(); 2].map(|()| fixture.create_consumer(AckMode::Auto));
        let barrier = Arc::new(std::sync::Barrier::new(2));
        let listen = |index: usize| {
            let (other, barrier) = (consumers[1 - index].session(), barrier.clone());
            consumers[index].listen(move |_| {
                barrier.wait();
                Ok(other.close()?)
            })
        };
        let _listeners = (listen(0)?, listen(1)?);
        fixture.send_messages(["m1", "m2"]);
        fixture.wait_for_stats(|stats| stats.consumers == 0 && stats.in_flight == 0);
        assert_eq!(fixture.get_queue_stats().counts.acknowledged, 2);
        Ok(())
    });
}

#[test]
fn external_stop_or_close_waits_for_running_handler() {
    let shutdown_functions: [fn(&Consumer) -> nookmq::Result<()>; 4] = [
        Consumer::close,
        |consumer| consumer.session().close(),
        |consumer| consumer.session().connection().stop(),
        |consumer| consumer.session().connection().close(),
    ];
    for shut_down in shutdown_functions {
        run_on_all_backends(move |fixture| {
            let (report_sender, report_receiver) = mpsc::channel();
            let (shutdown_sender, shutdown_receiver) = mpsc::channel::<()>();
            let (consumer, results) =
                (fixture.create_consumer(AckMode::Transacted), Queue::new("results")?);
            let producer = consumer.session().create_producer(&results)?;
            let _listener = consumer.listen(move |_| {
                report_sender.send(())?;
                // If `shut_down` did not wait for the handler, the signal would arrive within this
                // timeout.
                let is_shut_down = shutdown_receiver.recv_timeout(20 * MILLISECOND).is_ok();
                producer.send(format!("shut down: {is_shut_down}"))?;
                Ok(())
            })?;
            fixture.send_messages(["m1"]);
            receive_with_timeout(&report_receiver);
            shut_down(&consumer)?;
            _ = shutdown_sender.send(());
            assert_eq!(get_texts(&fixture.browse_queue(&results)), ["shut down: false"]);
            assert_eq!(fixture.get_queue_stats().depth(), 0);
            Ok(())
        });
    }
}

#[test]
fn dropping_listener_frees_handler_and_reenables_receive() {
    run_on_all_backends(|fixture| {
        let (consumer, captured) = (fixture.create_consumer(AckMode::Auto), Arc::new(()));
        let handler_reference = captured.clone();
        let listener = consumer.listen(move |_| Err(format!("{handler_reference:?}").into()))?;
        assert_fails!(consumer.listen(|_| Ok(())), Error::IllegalState(_));
        assert_fails!(consumer.try_receive(), Error::IllegalState(_));

        drop(listener);
        assert_eq!(Arc::strong_count(&captured), 1);
        fixture.send_messages(["m1"]);
        assert_eq!(receive_expected(&consumer, "m1").delivery_count(), 1);
        Ok(())
    });
}

#[test]
fn listener_receives_nothing_while_connection_is_stopped() {
    run_on_all_backends(|fixture| {
        let connection = fixture.factory.create_connection()?;
        let (report_sender, report_receiver) = mpsc::channel();
        let consumer = connection.create_session(AckMode::Auto)?.create_consumer(&fixture.queue)?;
        let _listener =
            consumer.listen(move |delivery| Ok(report_sender.send(get_text(delivery))?))?;
        for text in ["before the start", "after a stop"] {
            fixture.send_messages([text]);
            fixture.wait_for_stats(|stats| stats.waiting_consumers == 1);
            assert_eq!(fixture.get_queue_stats().ready, 1);
            connection.start()?;
            assert_eq!(receive_with_timeout(&report_receiver), text);
            connection.stop()?;
        }
        Ok(())
    });
}

#[test]
fn error_listener_panic_does_not_stop_listener() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto);
        consumer.session().connection().set_error_listener(|_| panic!("intentional panic"));
        let _listener = consumer.listen(|delivery| {
            if delivery.redelivered() { Ok(()) } else { Err("first attempt fails".into()) }
        })?;
        fixture.send_messages(["m1"]);
        fixture.wait_for_stats(|stats| stats.counts.acknowledged == 1);
        Ok(())
    });
}
