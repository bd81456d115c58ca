//! Dispatch: which consumer receives each message, and in what order.

use std::sync::mpsc;
use std::thread;

use nookmq::{AckMode, Error, Message, Policy};

use crate::common::*;

#[test]
fn selector_finds_match_behind_10000_messages() {
    run_on_all_backends(|fixture| {
        let create_colour_message = |colour| Message::text(colour).with_property("colour", colour);
        fixture.send_batch((0..10_000).map(|_| create_colour_message("blue")));
        fixture.send_messages([create_colour_message("red")]);

        let session = fixture.create_session(AckMode::Auto);
        let red = session.create_consumer_with_selector(&fixture.queue, "colour = 'red'")?;
        receive_expected(&red, "red");
        assert_no_delivery(&red);
        fixture.send_messages([create_colour_message("red")]);
        receive_expected(&red, "red");
        assert_eq!(fixture.get_queue_stats().ready, 10_000);
        Ok(())
    });
}

#[test]
fn rollbacks_in_any_order_restore_queue_order() {
    for order in [[0, 1], [1, 0]] {
        run_on_all_backends(move |fixture| {
            fixture.send_messages(["m1", "m2", "m3"]);
            let consumers = [(); 2].map(|()| fixture.create_consumer(AckMode::Transacted));
            receive_expected(&consumers[0], "m1");
            receive_expected(&consumers[1], "m2");
            for index in order {
                consumers[index].session().rollback()?;
            }
            assert_eq!(fixture.receive_all_texts(), ["m1", "m2", "m3"]);
            Ok(())
        });
    }
}

#[test]
fn consumer_close_does_not_increment_count_of_undelivered_messages() {
    run_with_policy(Policy::new().backoff(nookmq::Backoff::none()), |fixture| {
        fixture.send_messages((1..=20).map(|number| format!("m{number}")));
        for _ in 0..11 {
            let consumer = fixture.create_consumer(AckMode::Client);
            consumer.receive()?;
            consumer.session().close()?;
        }
        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["m1"]);

        let consumer = fixture.create_consumer(AckMode::Auto);
        assert_eq!(receive_expected(&consumer, "m2").delivery_count(), 2);
        for number in 3..=20 {
            assert_eq!(receive_expected(&consumer, &format!("m{number}")).delivery_count(), 1);
        }
        Ok(())
    });
}

#[test]
fn longest_waiting_consumer_is_woken_first() {
    run_on_all_backends(|fixture| {
        let waiters: Vec<_> = (1..=3)
            .map(|number| {
                let consumer = fixture.create_consumer(AckMode::Auto);
                let waiter = thread::spawn(move || get_text(&consumer.receive().unwrap()));
                fixture.wait_for_stats(|stats| stats.waiting_consumers == number);
                waiter
            })
            .collect();
        for (waiter, text) in waiters.into_iter().zip(["m1", "m2", "m3"]) {
            fixture.send_messages([text]);
            assert_eq!(waiter.join().unwrap(), text);
        }
        Ok(())
    });
}

#[test]
fn waiter_with_non_matching_selector_does_not_consume_wakeup() {
    run_on_all_backends(|fixture| {
        let session = fixture.create_session(AckMode::Auto);
        let selector_consumer =
            session.create_consumer_with_selector(&fixture.queue, "colour = 'red'")?;
        let _listener = selector_consumer
            .listen(|_| Err("the selector consumer received a non-matching message".into()))?;
        fixture.wait_for_stats(|stats| stats.waiting_consumers == 1);
        let unfiltered_consumer = fixture.create_consumer(AckMode::Auto);
        let waiter = thread::spawn(move || unfiltered_consumer.receive().unwrap().delivery_count());
        fixture.wait_for_stats(|stats| stats.waiting_consumers == 2);

        fixture.send_messages(["ordinary"]);
        assert_eq!(waiter.join().unwrap(), 1);
        Ok(())
    });
}

#[test]
fn blocking_receive_on_unstarted_connection_reports_one_error() {
    run_on_all_backends(|fixture| {
        let connection = fixture.factory.create_connection()?;
        let (error_sender, error_receiver) = mpsc::channel();
        connection.set_error_listener(move |error| error_sender.send(error.clone()).unwrap());
        let consumer = connection.create_session(AckMode::Auto)?.create_consumer(&fixture.queue)?;
        fixture.send_messages(["m1"]);

        assert_no_delivery(&consumer);
        assert!(
            error_receiver.try_recv().is_err(),
            "a non-blocking receive must not report NeverStarted"
        );
        let waiter = thread::spawn({
            let consumer = consumer.clone();
            move || get_text(&consumer.receive().unwrap())
        });
        assert!(matches!(receive_with_timeout(&error_receiver), Error::NeverStarted));
        assert!(consumer.receive_timeout(MILLISECOND)?.is_none());

        connection.start()?;
        assert_eq!(waiter.join().unwrap(), "m1");
        connection.stop()?;
        assert!(consumer.receive_timeout(MILLISECOND)?.is_none());
        assert!(error_receiver.try_recv().is_err());
        Ok(())
    });
}

#[test]
fn exclusive_policy_makes_all_consumers_exclusive() {
    run_with_policy(Policy::new().exclusive(true), |fixture| {
        let (first, second) =
            (fixture.create_consumer(AckMode::Auto), fixture.create_consumer(AckMode::Auto));
        fixture.send_messages(["m1", "m2"]);
        assert_no_delivery(&second);
        receive_expected(&first, "m1");

        let standby = thread::spawn(move || get_text(&second.receive().unwrap()));
        fixture.wait_for_stats(|stats| stats.waiting_consumers == 1);
        first.close()?;
        assert_eq!(standby.join().unwrap(), "m2");
        Ok(())
    });
}

#[test]
fn exclusive_queue_blocks_behind_pending_retry() {
    run_on_all_backends(|fixture| {
        let consumer = fixture
            .create_session(AckMode::Individual)
            .consumer(&fixture.queue)
            .exclusive()
            .create()?;
        fixture.send_messages(["m1", "m2"]);
        receive_expected(&consumer, "m1").retry_after(SECOND)?;
        assert_no_delivery(&consumer);

        fixture.clock.advance(SECOND);
        receive_expected(&consumer, "m1").acknowledge()?;
        receive_expected(&consumer, "m2");
        Ok(())
    });
}

#[test]
fn exclusive_failover_waits_for_unsettled_messages() {
    run_with_policy(Policy::new().exclusive(true), |fixture| {
        let (first, second) =
            (fixture.create_consumer(AckMode::Client), fixture.create_consumer(AckMode::Auto));
        fixture.send_messages(["m1", "m2"]);
        receive_expected(&first, "m1");
        first.close()?;
        assert_no_delivery(&second);

        first.session().recover()?;
        assert_eq!(receive_all_texts(&second), ["m1", "m2"]);
        Ok(())
    });
}

#[test]
fn browser_returns_only_messages_present_at_creation() {
    for late in [Message::text("late"), create_unit_message("B1")] {
        run_on_all_backends(move |fixture| {
            fixture.send_messages([Message::text("m1"), create_unit_message("A1")]);
            let browser = fixture.sender.create_browser(&fixture.queue)?;
            fixture.send_messages([late]);
            let browsed: Vec<_> = browser.collect::<Result<_, _>>()?;
            assert_eq!(get_texts(&browsed), ["m1", "A1"]);
            Ok(())
        });
    }
}
