//! Listeners and worker pools whose handlers fail, panic, reply or are interrupted.

use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;
use std::{io, panic};

use nookmq::{AckMode, Backoff, Broker, Error, HandlerError, Outcome, Policy, Queue, SendError};

use crate::common::*;

#[derive(Debug, thiserror::Error)]
#[error("could not forward the job")]
struct ForwardError(#[source] SendError);

/// A panic payload or an error whose destructor panics with another such payload.
#[derive(Debug, thiserror::Error)]
#[error("the destructor panics")]
struct PanicOnDrop;

impl Drop for PanicOnDrop {
    fn drop(&mut self) {
        panic::resume_unwind(Box::new(Self));
    }
}

/// Fails the first delivery with a panic and the second with an error, and reports the third.
fn fail_with_panicking_values(count: u32, done_sender: &Sender<()>) -> Result<(), HandlerError> {
    match count {
        1 => panic::resume_unwind(Box::new(PanicOnDrop)),
        2 => Err(PanicOnDrop.into()),
        _ => Ok(done_sender.send(())?),
    }
}

#[test]
fn listener_continues_after_panic_in_payload_or_error_destructor() {
    run_with_policy(Policy::new().backoff(Backoff::none()), |fixture| {
        let (done_sender, done_receiver) = channel();
        let consumer = fixture.create_consumer(AckMode::Auto);
        let connection = consumer.session().connection();
        connection.set_error_listener(|_| panic::resume_unwind(Box::new(PanicOnDrop)));
        // Leaked, because dropping the guard of a terminated listener thread would block.
        std::mem::forget(consumer.listen(move |delivery| {
            fail_with_panicking_values(delivery.delivery_count(), &done_sender)
        })?);
        fixture.send_messages(["job"]);
        receive_with_timeout(&done_receiver);
        Ok(connection.close()?)
    });
}

#[test]
fn pool_continues_after_panic_in_payload_or_error_destructor() {
    run_with_policy(Policy::new().backoff(Backoff::none()), |fixture| {
        let (done_sender, done_receiver) = channel();
        let _pool = fixture.factory.workers(&fixture.queue).start(move |job| {
            fail_with_panicking_values(job.delivery_count(), &done_sender).map(|()| Outcome::Done)
        })?;
        fixture.send_messages(["job"]);
        receive_with_timeout(&done_receiver);
        Ok(())
    });
}

#[test]
fn handler_error_is_source_of_reported_error() {
    run_in_memory(Broker::builder(), |fixture| {
        let (error_sender, error_receiver) = channel();
        let workers = fixture.factory.workers(&fixture.queue);
        let _pool = workers
            .on_error(move |error| _ = error_sender.send(error.clone()))
            .start(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()))?;
        fixture.send_messages(["job"]);

        let error = receive_with_timeout(&error_receiver);
        let source = std::error::Error::source(&error).expect("the error has no source");
        assert_eq!(source.downcast_ref().map(io::Error::kind), Some(io::ErrorKind::TimedOut));
        Ok(())
    });
}

#[test]
fn reply_to_closed_requestor_succeeds_and_send_fails() {
    for is_transacted in [false, true] {
        run_on_all_backends(move |fixture| {
            let requestor = fixture.factory.create_requestor(&fixture.queue)?;
            assert_fails!(requestor.request("request", Duration::ZERO), Error::TimedOut(_));
            requestor.close()?;

            let (result_sender, result_receiver) = channel();
            let workers = fixture.factory.workers(&fixture.queue);
            let workers = if is_transacted { workers.transacted() } else { workers };
            let pool = workers.start(move |job| {
                let reply_to = job.reply_to().unwrap();
                result_sender.send((job.reply("reply"), job.send(reply_to, "reply")))?;
                Ok(Outcome::Done)
            })?;

            let (reply_result, send_result) = receive_with_timeout(&result_receiver);
            reply_result?;
            assert_fails!(send_result, Error::InvalidDestination { .. });
            assert_eq!(pool.discarded_reply_count(), 1);
            pool.drain(TEST_TIMEOUT)?;
            assert_eq!(fixture.get_queue_stats().counts.acknowledged, 1);
            Ok(())
        });
    }
}

#[test]
fn session_reply_to_deleted_temporary_topic_is_discarded_only_in_listener() {
    run_on_all_backends(|fixture| {
        let reply_to = fixture.sender.create_temporary_topic()?;
        let request = nookmq::Message::text("request").with_reply_to(&reply_to);
        fixture.sender.connection().delete_temporary(&reply_to)?;
        let consumer = fixture.create_consumer(AckMode::Auto);
        let (server, (result_sender, result_receiver)) = (consumer.session(), channel());
        assert_fails!(server.reply(&request, "reply"), Error::InvalidDestination { .. });

        let _listener = consumer
            .listen(move |request| Ok(result_sender.send(server.reply(request, "reply"))?))?;
        fixture.send_messages([request]);

        receive_with_timeout(&result_receiver)?;
        assert_eq!(consumer.session().connection().discarded_reply_count(), 1);
        Ok(())
    });
}

#[test]
fn job_interrupted_by_drain_is_flagged_and_counts_only_one_attempt() {
    run_with_policy(Policy::new().max_deliveries(2), |fixture| {
        fixture.send_messages(["slow"]);
        for expected_count in [1, 2, 2] {
            let (count_sender, count_receiver) = channel();
            let (_resume_sender, resume_receiver) = channel::<()>();
            let resume_receiver = Mutex::new(resume_receiver);
            let pool = fixture.factory.workers(&fixture.queue).start(move |job| {
                count_sender.send((job.delivery_count(), job.redelivered()))?;
                resume_receiver.lock().unwrap().recv()?;
                Ok(Outcome::Done)
            })?;
            let expected = (expected_count, expected_count > 1);
            assert_eq!(receive_with_timeout(&count_receiver), expected);
            assert_eq!(pool.drain(Duration::ZERO)?.interrupted, 1);
        }
        Ok(())
    });
}

/// Runs a handler that forwards two messages of one unit to a full queue. `start_handler` receives
/// the function that forwards, and returns a guard.
fn assert_full_send_counts_no_attempt<G>(
    start_handler: impl FnOnce(&BrokerFixture, Box<ForwardFn>) -> TestResult<G> + Clone + Send + 'static,
) {
    let settings = Broker::builder()
        .policy("work", Policy::new().max_deliveries(1))
        .policy("output", Policy::new().max_messages(2));
    run_in_memory(settings, |fixture| {
        let output = Queue::new("output")?;
        let producer = fixture.sender.create_producer(&output)?;
        producer.send("first")?;
        producer.send("second")?;
        let (attempt_sender, attempt_receiver) = channel();
        let failure_count = Mutex::new(0);
        let _guard = start_handler(
            fixture,
            Box::new(move |message| {
                attempt_sender.send((get_text(message), message.delivery_count()))?;
                let Err(error) = producer.try_send(get_text(message)) else {
                    return Ok(());
                };
                let mut failure_count = failure_count.lock().unwrap();
                *failure_count += 1;
                Err(match *failure_count {
                    1 => error.into(),
                    2 => Error::from(error).into(),
                    3 => ForwardError(error).into(),
                    _ => io::Error::other(error).into(),
                })
            }),
        )?;
        fixture.send_messages(["A1", "A2"].map(create_unit_message));

        for attempt in 1..=4 {
            assert_eq!(receive_with_timeout(&attempt_receiver), ("A1".into(), 1));
            fixture.wait_for_stats(|stats| stats.in_flight == 0);
            assert_eq!(get_texts(&fixture.browse_dead_letters()), [""; 0]);
            assert!(attempt_receiver.try_recv().is_err(), "the retry was not delayed");
            if attempt == 4 {
                fixture.broker.purge(&output)?;
            }
            fixture.clock.advance(SECOND);
        }
        fixture.wait_for_stats(|stats| stats.counts.acknowledged == 2);
        assert_eq!(get_texts(&fixture.browse_queue(&output)), ["A1", "A2"]);
        Ok(())
    });
}

type ForwardFn = dyn Fn(&nookmq::Message) -> Result<(), HandlerError> + Send + Sync;

#[test]
fn pool_handler_failing_with_full_counts_no_attempt() {
    for is_transacted in [false, true] {
        assert_full_send_counts_no_attempt(move |fixture, forward| {
            let workers = fixture.factory.workers(&fixture.queue).concurrency(2);
            let workers = if is_transacted { workers.transacted() } else { workers };
            Ok(workers.start(move |job| forward(&job).map(|()| Outcome::Done))?)
        });
    }
}

#[test]
fn listener_failing_with_full_counts_no_attempt() {
    for mode in ACK_MODES {
        assert_full_send_counts_no_attempt(move |fixture, forward| {
            Ok(fixture.create_consumer(mode).listen(move |delivery| {
                forward(delivery)?;
                Ok(delivery.acknowledge()?)
            })?)
        });
    }
}

#[test]
fn nested_begin_fails_and_outer_transaction_commits_all_sends() {
    run_on_all_backends(|fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        let transaction = session.begin()?;
        transaction.send(&fixture.queue, "debit")?;
        assert_fails!(session.clone().begin(), Error::IllegalState(_));
        transaction.send(&fixture.queue, "credit")?;
        transaction.commit()?;
        assert_eq!(fixture.receive_all_texts(), ["debit", "credit"]);

        session.begin()?.rollback()?;
        drop(session.begin()?);
        Ok(session.begin()?.commit()?)
    });
}

#[cfg(feature = "async")]
mod tasks {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::task::{Context, Poll, Wake, Waker};

    use futures_lite::StreamExt;
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    struct ChannelWaker(Sender<()>);

    impl Wake for ChannelWaker {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }

    #[test]
    fn stream_ends_when_broker_closes_after_error() {
        for is_polled_before_close in [false, true] {
            run_in_memory(Broker::builder(), move |fixture| {
                let consumer = fixture.create_consumer(AckMode::Auto);
                let listener = consumer.listen(|_| Ok(()))?;
                let mut stream = consumer.stream();
                assert_fails!(block_on(stream.next()).unwrap(), Error::IllegalState(_));
                listener.stop();

                let (wake_sender, wake_receiver) = channel();
                let waker = Waker::from(Arc::new(ChannelWaker(wake_sender)));
                let context = &mut Context::from_waker(&waker);
                if is_polled_before_close {
                    assert!(stream.poll_next(context).is_pending());
                }
                fixture.broker.close()?;
                if is_polled_before_close {
                    receive_with_timeout(&wake_receiver);
                }
                assert!(matches!(stream.poll_next(context), Poll::Ready(None)));
                Ok(())
            });
        }
    }

    #[test]
    fn async_reply_to_closed_requestor_is_discarded() {
        run_in_memory(Broker::builder(), |fixture| {
            let requestor = fixture.factory.create_requestor(&fixture.queue)?;
            assert_fails!(requestor.request("request", Duration::ZERO), Error::TimedOut(_));
            requestor.close()?;

            let pool = fixture.factory.workers(&fixture.queue).start_tasks(
                |worker| std::thread::spawn(|| block_on(worker)),
                |job| async move { Ok(job.reply_async("reply").await.map(|_| Outcome::Done)?) },
            )?;

            wait_until(|| pool.discarded_reply_count() == 1);
            fixture.wait_for_stats(|stats| stats.counts.acknowledged == 1);
            Ok(())
        });
    }

    #[test]
    fn handler_error_is_reported_when_task_is_cancelled_during_settlement() {
        run_on_all_backends(|fixture| {
            let ((error_sender, error_receiver), mut task) = (channel(), None);
            let has_failed = Arc::new(AtomicBool::new(false));
            let handler_flag = has_failed.clone();
            let workers = fixture.factory.workers(&fixture.queue);
            let _pool =
                workers.on_error(move |error| _ = error_sender.send(error.clone())).start_tasks(
                    |worker| task = Some(worker),
                    move |_| {
                        handler_flag.store(true, Ordering::Relaxed);
                        async { Err("the job failed".into()) }
                    },
                )?;
            fixture.send_messages(["job"]);

            let mut task = task.unwrap();
            wait_until(|| {
                block_on(poll_once(&mut task));
                has_failed.load(Ordering::Relaxed)
            });
            drop(task);
            assert!(matches!(error_receiver.try_recv(), Ok(Error::HandlerFailed { .. })));
            Ok(())
        });
    }
}
