//! Worker pools.

use std::collections::BTreeMap;
use std::sync::mpsc::channel;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use nookmq::Outcome::{DeadLetter, Done, RetryAfter};
use nookmq::{AckMode, Backoff, DeadLetterCause, Error, Message, Policy, Queue, Topic};

use crate::common::*;

#[test]
fn pool_runs_jobs_up_to_concurrency_limit() {
    run_on_all_backends(|fixture| {
        let (start_barrier, finish_barrier) =
            (Arc::new(Barrier::new(4)), Arc::new(Barrier::new(4)));
        let barriers = (start_barrier.clone(), finish_barrier.clone());
        fixture.send_messages(["m"; 5]);
        let pool = fixture.factory.workers(&fixture.queue).concurrency(3).start(move |_| {
            barriers.0.wait();
            barriers.1.wait();
            Ok(Done)
        })?;
        start_barrier.wait();
        assert_eq!((fixture.get_queue_stats().in_flight, fixture.get_queue_stats().ready), (3, 2));
        drop(pool);
        finish_barrier.wait();
        fixture.wait_for_stats(|stats| stats.consumers == 0);
        assert_eq!(
            (fixture.get_queue_stats().counts.acknowledged, fixture.get_queue_stats().ready),
            (3, 2),
            "a dropped pool must finish its running jobs"
        );
        Ok(())
    });
}

#[test]
fn pool_preserves_unit_and_group_order_across_failures() {
    run_with_policy(Policy::new().backoff(Backoff::none()), |fixture| {
        fixture.send_batch((0..240).map(|number| match (number % 8).to_string() {
            key if number % 2 == 0 => Message::text(number.to_string()).with_unit_of_order(key),
            key => Message::text(number.to_string()).with_group(key),
        }));
        let (done_sender, done_receiver) = channel();
        let pool = fixture.factory.workers(&fixture.queue).concurrency(4).start(move |job| {
            let number: usize = get_text(&job).parse()?;
            match (number % 5, job.delivery_count()) {
                (0, 1) => Err("no".into()),
                (1, 1 | 2) => Ok(RetryAfter(Duration::ZERO)),
                (2, 1) => std::panic::resume_unwind(Box::new("no")),
                _ => Ok(done_sender.send(number).map(|()| Done)?),
            }
        })?;
        let mut numbers_by_key = BTreeMap::<_, Vec<_>>::new();
        (0..240)
            .map(|_| receive_with_timeout(&done_receiver))
            .for_each(|number| numbers_by_key.entry(number % 8).or_default().push(number));
        for (key, numbers) in numbers_by_key {
            assert_eq!(numbers, Vec::from_iter((key..240).step_by(8)));
        }
        assert_eq!(pool.drain(TEST_TIMEOUT)?.interrupted, 0);
        assert_eq!(
            (fixture.get_queue_stats().depth(), fixture.get_queue_stats().counts.returned),
            (0, 4 * 48)
        );
        Ok(())
    });
}

#[test]
fn transacted_job_commits_sends_only_on_done() {
    run_on_all_backends(|fixture| {
        let (results, (error_sender, error_receiver)) = (Queue::new("results")?, channel());
        let (consumer, workers) =
            (fixture.sender.create_consumer(&results)?, fixture.factory.workers(&fixture.queue));
        let workers = workers
            .transacted()
            .on_error(move |error| error_sender.send(error.to_string()).unwrap());
        fixture.send_messages(["dead", "fails", "later"]);
        let pool = workers.start(move |job| {
            job.send(&results, format!("{}#{}", get_text(&job), job.delivery_count()))?;
            match (&*get_text(&job), job.redelivered()) {
                ("dead", _) => Ok(DeadLetter("reason".into())),
                ("fails", false) => Err("line\nbreak".into()),
                ("later", false) => Ok(RetryAfter(30 * SECOND)),
                _ => Ok(Done),
            }
        })?;
        fixture.wait_for_stats(|stats| stats.delayed == 1);
        assert_eq!(receive_all_texts(&consumer), ["fails#2"]);
        assert_eq!(
            receive_with_timeout(&error_receiver),
            r"a handler on queue work failed: line\nbreak"
        );
        assert_eq!(
            fixture.browse_dead_letters()[0].dead_letter_info().unwrap().cause,
            DeadLetterCause::Rejected("reason".into())
        );
        fixture.clock.advance(30 * SECOND);
        assert_eq!(get_text(&consumer.receive().unwrap()), "later#2");
        Ok(pool.drain(TEST_TIMEOUT).map(drop)?)
    });
}

#[test]
fn drain_waits_for_running_jobs_and_starts_none() {
    run_on_all_backends(|fixture| {
        let (broker, queue, (started_sender, started_receiver)) =
            (fixture.broker.clone(), fixture.queue.clone(), channel());
        fixture.send_messages(["A1", "A2"].map(create_unit_message));
        let pool = fixture.factory.workers(&fixture.queue).concurrency(2).start(move |_| {
            started_sender.send(())?;
            // The idle worker closes its consumer when the drain begins.
            wait_until(|| broker.queue_stats(&queue).unwrap().consumers == 1);
            Ok(Done)
        })?;
        receive_with_timeout(&started_receiver);
        assert_eq!(pool.drain(TEST_TIMEOUT)?.interrupted, 0);
        assert_eq!(
            receive_expected(&fixture.create_consumer(AckMode::Auto), "A2").delivery_count(),
            1
        );
        Ok(())
    });
}

#[test]
fn job_exceeding_drain_timeout_is_redelivered_and_rolled_back() {
    run_with_policy(Policy::new().max_deliveries(1), |fixture| {
        let (
            (started_sender, started_receiver),
            (resume_sender, resume_receiver),
            (result_sender, result_receiver),
        ) = (channel(), channel(), channel());
        let (resume_receiver, queue) = (Mutex::new(resume_receiver), fixture.queue.clone());
        fixture.send_messages(["slow"]);
        let pool = fixture.factory.workers(&fixture.queue).transacted().start(move |job| {
            job.send(&queue, "uncommitted")?;
            started_sender.send(())?;
            resume_receiver.lock().unwrap().recv()?;
            result_sender.send(job.send(&queue, "too late"))?;
            Ok(Done)
        })?;
        receive_with_timeout(&started_receiver);
        assert_eq!(pool.drain(MILLISECOND)?.interrupted, 1);
        resume_sender.send(())?;
        assert_fails!(receive_with_timeout(&result_receiver), Error::Closed(_));
        assert!(result_receiver.recv().is_err(), "the handler was not dropped");
        let consumer = fixture.create_consumer(AckMode::Auto);
        assert_eq!(receive_expected(&consumer, "slow").delivery_count(), 2);
        assert_no_delivery(&consumer);
        Ok(())
    });
}

#[test]
fn drain_under_load_delivers_each_message_once() {
    run_on_all_backends(|fixture| {
        fixture.send_batch((0..2000).map(|number| number.to_string()));
        let (done_sender, done_receiver) = channel();
        while fixture.get_queue_stats().depth() > 0 {
            let (done_sender, (started_sender, started_receiver)) =
                (done_sender.clone(), channel());
            let pool =
                fixture.factory.workers(&fixture.queue).concurrency(3).start(move |job| {
                    _ = started_sender.send(());
                    Ok(done_sender
                        .send((get_text(&job).parse::<u32>()?, job.delivery_count()))
                        .map(|()| Done)?)
                })?;
            receive_with_timeout(&started_receiver);
            assert_eq!(pool.drain(TEST_TIMEOUT)?.interrupted, 0);
        }
        let mut deliveries: Vec<_> = done_receiver.try_iter().collect();
        deliveries.sort_unstable();
        assert_eq!(deliveries, Vec::from_iter((0..2000).map(|number| (number, 1))));
        Ok(())
    });
}

#[test]
fn pool_on_topic_handles_each_selected_message_once() {
    run_on_all_backends(|fixture| {
        let (topic, (done_sender, done_receiver)) = (Topic::new("news")?, channel());
        let create_workers_and_handler = || {
            let (done_sender, workers) = (
                done_sender.clone(),
                fixture.factory.workers(&topic).concurrency(3).selector("JMSPriority = 4"),
            );
            (workers, move |job: nookmq::Job| {
                Ok(done_sender.send(get_text(&job)).map(|()| Done)?)
            })
        };
        let (workers, handler) = create_workers_and_handler();
        let pool = workers.start(handler)?;
        let (workers, handler) = create_workers_and_handler();
        workers.durable("archive").start(handler)?.drain(TEST_TIMEOUT)?;
        fixture.sender.send(&topic, Message::text("unselected").with_priority(9))?;
        fixture.sender.send(&topic, "m")?;
        assert_eq!(receive_with_timeout(&done_receiver), "m");
        pool.drain(TEST_TIMEOUT)?;
        assert!(done_receiver.try_recv().is_err());

        let (workers, handler) = create_workers_and_handler();
        let _pool = workers.durable("archive").start(handler)?;
        assert_eq!(receive_with_timeout(&done_receiver), "m");
        Ok(())
    });
}

#[test]
fn invalid_pool_options_are_rejected_and_broker_close_stops_workers() {
    run_on_all_backends(|fixture| {
        let workers = || fixture.factory.workers(&fixture.queue);
        assert_fails!(workers().concurrency(0).start(|_| Ok(Done)), Error::InvalidSettings(_));
        assert_fails!(workers().selector("a =").start(|_| Ok(Done)), Error::InvalidSelector(_));
        assert_fails!(workers().durable("d").start(|_| Ok(Done)), Error::InvalidDestination { .. });
        let (handler_sender, handler_receiver) = channel::<()>();
        let pool = workers()
            .concurrency(2)
            .start(move |_| Ok(handler_sender.send(()).map(|()| Done)?))?;
        fixture.broker.close()?;
        assert!(handler_receiver.recv().is_err());
        assert_eq!(pool.drain(TEST_TIMEOUT)?.interrupted, 0);
        Ok(())
    });
}
