//! Retries and replies of listeners and worker pools on a remote broker.

use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use nookmq::{AckMode, Backoff, ConnectionFactory, Error, Message, Outcome};

use super::{
    ARTEMIS, CLASSIC, TEST_TIMEOUT, create_filled_queue, create_session, create_unique_queue,
    parse_number,
};

fn receive_event<T>(receiver: &Receiver<T>) -> T {
    receiver.recv_timeout(TEST_TIMEOUT).expect("the handler was not called")
}

/// Only a lower bound is asserted, so a slow machine cannot fail the test.
fn assert_default_backoff(call_times: &Receiver<Instant>) {
    let mut previous_time = receive_event(call_times);
    for failure_count in 1..=3 {
        let time = receive_event(call_times);
        let (delay, expected) = (time - previous_time, Backoff::default().delay(failure_count));
        assert!(delay >= expected, "retry {failure_count} after {delay:?}, expected {expected:?}");
        previous_time = time;
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn failing_pool_handler_is_retried_with_backoff() {
    for (url, is_transacted) in
        [(ARTEMIS.get_url(), false), (ARTEMIS.get_url(), true), (CLASSIC.get_url(), false)]
    {
        let (time_sender, call_times) = channel();
        let factory = ConnectionFactory::from_url(&url).unwrap();
        let workers = factory.workers(create_filled_queue(&url, 0..1)).concurrency(2);
        let workers = if is_transacted { workers.transacted() } else { workers };
        let pool = workers.start(move |_| {
            time_sender.send(Instant::now())?;
            Err("the job failed".into())
        });
        assert_default_backoff(&call_times);
        pool.unwrap().drain(TEST_TIMEOUT).unwrap();
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn failing_listener_is_retried_with_backoff() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        for mode in [AckMode::Auto, AckMode::Transacted] {
            let (time_sender, call_times) = channel();
            let queue = create_filled_queue(&url, 0..1);
            let consumer = create_session(&url, mode).create_consumer(queue).unwrap();
            let _listener = consumer.listen(move |_| {
                time_sender.send(Instant::now())?;
                Err("the job failed".into())
            });
            assert_default_backoff(&call_times);
        }
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn pool_processes_other_messages_during_retry_delay_and_requeues_on_drain() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let (number_sender, numbers) = channel();
        let queue = create_filled_queue(&url, 0..3);
        let pool = ConnectionFactory::from_url(&url).unwrap().workers(&queue).start(move |job| {
            number_sender.send(parse_number(&job))?;
            Ok(match parse_number(&job) {
                0 => Outcome::RetryAfter(10 * TEST_TIMEOUT),
                _ => Outcome::Done,
            })
        });
        assert_eq!([(); 3].map(|()| receive_event(&numbers)), [0, 1, 2]);
        assert_eq!(pool.unwrap().drain(TEST_TIMEOUT).unwrap().interrupted, 0);

        let consumer = create_session(&url, AckMode::Auto).create_consumer(queue).unwrap();
        let delivery = super::receive_message(&consumer);
        assert_eq!((parse_number(&delivery), delivery.delivery_count()), (0, 2));
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn group_order_is_preserved_during_retry_delay() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let (queue, session) = (create_unique_queue(), create_session(&url, AckMode::Auto));
        for number in 0..2 {
            session.send(&queue, Message::text(number.to_string()).with_group("group")).unwrap();
        }
        let (number_sender, numbers) = channel();
        let _listener = session.create_consumer(&queue).unwrap().listen(move |delivery| {
            number_sender.send(parse_number(delivery))?;
            match (parse_number(delivery), delivery.delivery_count()) {
                (0, 1 | 2) => Err("the job failed".into()),
                _ => Ok(()),
            }
        });
        assert_eq!([(); 4].map(|()| receive_event(&numbers)), [0, 0, 0, 1]);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn reply_to_closed_requestor_does_not_fail_job() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        for is_transacted in [false, true] {
            let (factory, queue) =
                (ConnectionFactory::from_url(&url).unwrap(), create_unique_queue());
            let requestor = factory.create_requestor(&queue).unwrap();
            let result = requestor.request("request", Duration::from_millis(500));
            assert!(matches!(result, Err(Error::TimedOut("a reply"))), "{result:?}");
            requestor.close().unwrap();

            let (result_sender, results) = channel();
            let workers = factory.workers(&queue);
            let workers = if is_transacted { workers.transacted() } else { workers };
            let pool = workers.start(move |job| {
                result_sender.send(job.reply("reply"))?;
                Ok(Outcome::Done)
            });
            receive_event(&results).unwrap();
            pool.unwrap().drain(TEST_TIMEOUT).unwrap();
            let consumer = create_session(&url, AckMode::Auto).create_consumer(&queue).unwrap();
            assert!(
                consumer.try_receive().unwrap().is_none(),
                "{url}, transacted: {is_transacted}"
            );
        }
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn defer_is_unsupported_on_delivery_and_applied_by_pool() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let consumer = create_session(&url, AckMode::Individual)
            .create_consumer(create_filled_queue(&url, 0..1))
            .unwrap();
        let result = super::receive_message(&consumer).defer(TEST_TIMEOUT);
        assert!(matches!(result, Err(Error::Unsupported(_))), "{result:?}");

        let (call_sender, calls) = channel();
        let delay = Duration::from_millis(50);
        let factory = ConnectionFactory::from_url(&url).unwrap();
        let _pool = factory.workers(create_filled_queue(&url, 0..1)).start(move |job| {
            call_sender.send((Instant::now(), job.delivery_count()))?;
            Ok(Outcome::Defer(delay))
        });
        let (first_time, _) = receive_event(&calls);
        // More deferrals than the broker's limit of 10 attempts.
        for deferral_count in 1..=12 {
            let (time, delivery_count) = receive_event(&calls);
            assert_eq!(delivery_count, 1, "{url}");
            assert!(time - first_time >= deferral_count * delay);
        }
    }
}
