//! Pools, typed bodies, requests and watches on a remote broker.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use nookmq::{AckMode, ConnectionFactory, Outcome};

use crate::{
    ARTEMIS, CLASSIC, TEST_TIMEOUT, create_filled_queue, create_session, create_unique_queue,
    parse_number, receive_message,
};

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn transacted_pool_replies_to_requestor() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let (factory, queue) = (ConnectionFactory::from_url(&url).unwrap(), create_unique_queue());
        let workers = factory.workers(&queue).concurrency(2).transacted();
        let pool = workers.start(|job| {
            job.reply((parse_number(&job) * 10 + job.delivery_count()).to_string())?;
            match job.redelivered() {
                true => Ok(Outcome::Done),
                false => Err("simulated failure on first delivery".into()),
            }
        });
        let requestor = factory.create_requestor(&queue).unwrap();
        for request_number in 1..5 {
            let reply = requestor.request(request_number.to_string(), TEST_TIMEOUT).unwrap();
            assert_eq!(parse_number(&reply), request_number * 10 + 2);
        }
        assert_eq!(pool.unwrap().drain(TEST_TIMEOUT).unwrap().interrupted, 0);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn pool_drain_counts_only_interrupted_delivery_and_notifies_watch() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let (factory, queue) =
            (ConnectionFactory::from_url(&url).unwrap(), create_filled_queue(&url, 0..3));
        let ((started, running), (_end, ended)) = (mpsc::channel(), mpsc::channel::<()>());
        let ended = Mutex::new(ended);
        let pool = factory.workers(&queue).start(move |_| {
            started.send(())?;
            Ok(ended.lock().unwrap().recv().map(|()| Outcome::Done)?)
        });
        running.recv_timeout(TEST_TIMEOUT).unwrap();
        assert_eq!(pool.unwrap().drain(Duration::ZERO).unwrap().interrupted, 1);

        let consumer = create_session(&url, AckMode::Auto).create_consumer(&queue).unwrap();
        consumer.watch().ready().recv_timeout(TEST_TIMEOUT).unwrap();
        let mut received = [(); 3]
            .map(|()| receive_message(&consumer))
            .map(|item| (parse_number(&item), item.delivery_count()));
        received.sort_unstable();
        assert_eq!(received, [(0, 2), (1, 1), (2, 1)]);
    }
}

#[cfg(feature = "serde")]
#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn typed_consumer_rejects_undecodable_message_and_settles_others() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        for mode in [AckMode::Auto, AckMode::DupsOk, AckMode::Transacted] {
            let (queue, sender, receiver) = (
                create_unique_queue(),
                create_session(&url, AckMode::Auto),
                create_session(&url, mode),
            );
            sender.send(&queue, "seven").unwrap();
            sender.create_producer(&queue).unwrap().typed().send(&7).unwrap();
            let consumer = receiver.create_consumer(&queue).unwrap().typed::<u32>();
            let delivery = consumer.receive_timeout(TEST_TIMEOUT).unwrap().unwrap();
            assert_eq!((*delivery.value(), delivery.content_type()), (7, Some("application/json")));
            receiver.close().unwrap();
            let rolled_back = if mode == AckMode::Transacted { vec![7] } else { vec![] };
            assert_eq!(crate::browse_numbers(&url, &queue), rolled_back, "{mode:?} at {url}");
        }
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn failing_pool_handler_is_retried_with_backoff() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let (factory, queue) =
            (ConnectionFactory::from_url(&url).unwrap(), create_filled_queue(&url, 0..1));
        let (attempt_sender, attempt_receiver) = mpsc::channel();
        let pool = factory.workers(&queue).start(move |_| {
            attempt_sender.send(())?;
            Err::<Outcome, _>("simulated failure".into())
        });
        attempt_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        // A slow machine can only lower the count.
        std::thread::sleep(Duration::from_secs(2));
        let retry_count = attempt_receiver.try_iter().count();
        assert!(retry_count < 9, "{retry_count} retries at {url}");
        pool.unwrap().drain(Duration::ZERO).unwrap();
    }
}
