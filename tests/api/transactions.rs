//! The transaction guard, and the visibility of committed messages.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use nookmq::{AckMode, CommitError, Error, Handle, Queue, Topic};

use crate::common::*;

#[test]
fn dropped_guard_rolls_back_before_next_transaction() {
    run_on_all_backends(|fixture| {
        let (consumer, results) =
            (fixture.create_consumer(AckMode::Transacted), Queue::new("results")?);
        let session = consumer.session();
        fixture.send_messages(["m1"]);
        {
            let transaction = session.begin()?;
            receive_expected(&consumer, "m1");
            transaction.send(&results, "uncommitted")?;
        }

        let transaction = session.begin()?;
        assert_eq!(receive_expected(&consumer, "m1").delivery_count(), 2);
        transaction.send(&results, "done")?;
        transaction.commit()?;
        assert_eq!(get_texts(&fixture.browse_queue(&results)), ["done"]);
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        Ok(())
    });
}

#[test]
fn panic_rolls_back_guard() {
    run_on_all_backends(|fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        let result = catch_unwind(AssertUnwindSafe(|| {
            let transaction = session.begin().unwrap();
            transaction.send(&fixture.queue, "uncommitted").unwrap();
            panic!("intentional panic");
        }));
        assert!(result.is_err());
        session.commit()?;
        assert_eq!((fixture.get_queue_stats().depth(), fixture.get_queue_stats().memory), (0, 0));
        Ok(())
    });
}

#[test]
fn explicit_guard_rollback_redelivers_message() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Transacted);
        let session = consumer.session();
        fixture.send_messages(["m1"]);
        let transaction = session.begin()?;
        receive_expected(&consumer, "m1");
        transaction.rollback()?;
        assert_eq!(receive_expected(&consumer, "m1").delivery_count(), 2);
        Ok(())
    });
}

#[test]
fn transaction_calls_require_transacted_session_and_recover_rejects_it() {
    run_on_all_backends(|fixture| {
        for mode in ACK_MODES.into_iter().filter(|mode| *mode != AckMode::Transacted) {
            let session = fixture.create_session(mode);
            assert_fails!(session.begin(), Error::NotTransacted);
            assert_fails!(session.commit(), Error::NotTransacted);
            assert_fails!(session.rollback(), Error::NotTransacted);
        }
        assert_fails!(
            fixture.create_session(AckMode::Transacted).recover(),
            Error::IllegalState(_)
        );
        Ok(())
    });
}

#[test]
fn commit_on_closed_session_reports_rollback() {
    run_on_all_backends(|fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        let transaction = session.begin()?;
        transaction.send(&fixture.queue, "m1")?;
        session.close()?;
        assert!(matches!(
            transaction.commit(),
            Err(CommitError::RolledBack(Error::Closed(Handle::Session)))
        ));
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        Ok(())
    });
}

#[test]
fn transacted_publish_resolves_subscribers_at_send() {
    run_on_all_backends(|fixture| {
        let (topic, session) = (Topic::new("news")?, fixture.create_session(AckMode::Transacted));
        let subscribe = || fixture.create_session(AckMode::Auto).create_consumer(&topic);
        let (early, closed_subscriber) = (subscribe()?, subscribe()?);
        session.send(&topic, "m1")?;
        closed_subscriber.close()?;
        let late = subscribe()?;
        session.commit()?;

        receive_expected(&early, "m1");
        assert_no_delivery(&late);
        assert_eq!(fixture.broker.stats()?.memory, 0);
        Ok(())
    });
}

#[test]
fn opposing_transacted_moves_lose_and_duplicate_no_messages() {
    run_on_all_backends(|fixture| {
        let queues = [fixture.queue.clone(), Queue::new("other")?];
        fixture.send_messages((0..8).map(|number| number.to_string()));
        let move_messages = |source_index: usize| -> TestResult {
            let session = fixture.create_session(AckMode::Transacted);
            let consumer = session.create_consumer(&queues[source_index])?;
            for _ in 0..50 {
                let transaction = session.begin()?;
                transaction.send(&queues[1 - source_index], &consumer.receive()?)?;
                transaction.commit()?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let workers =
                [0, 1, 0, 1].map(|source_index| scope.spawn(move || move_messages(source_index)));
            workers.into_iter().try_for_each(|worker| worker.join().unwrap())
        })?;

        let mut remaining = fixture.receive_all_texts();
        remaining.sort();
        assert_eq!(remaining, ["0", "1", "2", "3", "4", "5", "6", "7"]);
        assert_eq!(fixture.broker.queue_stats(&queues[1])?.depth(), 0);
        Ok(())
    });
}
