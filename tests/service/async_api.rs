//! The async calls, streams and task-based worker pools.

use std::future::pending;
use std::sync::mpsc::channel;

use futures_lite::StreamExt;
use futures_lite::future::{block_on, zip};
use nookmq::{AckMode, Broker, Error, Outcome::Done, Policy};
use tokio::sync::mpsc::unbounded_channel;

use crate::common::*;

fn run_on_current_thread(test: impl Future<Output = TestResult>) -> TestResult {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(test)
}

fn assert_send<F: Future + Send>(future: F) -> F {
    future
}

#[test]
fn futures_of_all_async_calls_are_send() {
    run_on_all_backends(|fixture| {
        block_on(assert_send(async {
            let (individual, transacted) = (
                fixture.create_consumer(AckMode::Individual),
                fixture.create_session(AckMode::Transacted),
            );
            let producer = transacted.create_producer(&fixture.queue)?;
            producer.send_async("rolled back").await?;
            transacted.rollback_async().await?;
            let transaction = transacted.begin()?;
            producer.send_pipelined("a")?.wait_async().await?;
            transaction.send_async(&fixture.queue, "b").await?;
            transaction.commit_async().await?;

            individual.receive_async().await?.release_async().await?;
            let _recovered = individual.receive_async().await?;
            individual.session().recover_async().await?;
            individual.receive_async().await?.retry_after_async(SECOND).await?;
            individual.receive_async().await?.dead_letter_async("no").await?;
            assert!(individual.receive_timeout_async(MILLISECOND).await?.is_none());
            fixture.clock.advance(SECOND);
            let redelivery = individual.stream().next().await.unwrap()?;
            assert_eq!((get_text(&redelivery), redelivery.delivery_count()), ("a".into(), 3));
            redelivery.acknowledge_async().await?;
            assert_eq!(
                (fixture.get_queue_stats().depth(), get_texts(&fixture.browse_dead_letters())),
                (0, vec!["b".into()])
            );

            let requestor = fixture.factory.create_requestor(&fixture.queue)?;
            let serve = async {
                TestResult::Ok(
                    fixture
                        .sender
                        .reply_async(&individual.receive_async().await?.message().clone(), "pong")
                        .await?,
                )
            };
            let (reply, serve_result) =
                zip(requestor.request_async("ping", TEST_TIMEOUT), serve).await;
            assert_eq!((get_text(&reply?), serve_result.is_ok()), ("pong".into(), true));
            assert_fails!(requestor.request_async("ping", MILLISECOND).await, Error::TimedOut(_));
            Ok(())
        }))
    });
}

#[test]
fn stream_yields_messages_and_ends_on_consumer_close() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto);
        let (stream, (text_sender, text_receiver)) = (consumer.stream(), channel());
        let reader_thread = std::thread::spawn(|| {
            block_on(
                stream.for_each(move |item| text_sender.send(get_text(&item.unwrap())).unwrap()),
            )
        });
        for sent in ["a", "b", "c"] {
            fixture.send_messages([sent]);
            assert_eq!(receive_with_timeout(&text_receiver), sent);
        }
        consumer.close()?;
        reader_thread.join().unwrap();
        Ok(())
    });
}

#[cfg(feature = "serde")]
#[test]
fn typed_handles_work_in_async_tasks() {
    run_on_all_backends(|fixture| {
        block_on(assert_send(async {
            let (producer, consumer) = (
                fixture.sender.create_producer(&fixture.queue)?.typed(),
                fixture.create_consumer(AckMode::Auto).typed::<u8>(),
            );
            for number in [1, 256, 2] {
                producer.send_async(&number).await?;
            }
            assert_eq!(consumer.receive_async().await?.into_value(), 1);
            assert_eq!(consumer.stream().next().await.unwrap()?.into_value(), 2);
            assert!(consumer.receive_timeout_async(MILLISECOND).await?.is_none());
            assert_eq!(
                (fixture.get_queue_stats().depth(), get_texts(&fixture.browse_dead_letters())),
                (0, vec!["256".into()])
            );
            Ok(())
        }))
    });
}

#[test]
fn drain_cancels_pending_handlers_and_flags_their_messages() {
    run_with_policy(Policy::new().max_deliveries(2), |fixture| {
        run_on_current_thread(async {
            let (started_sender, mut started_receiver) = unbounded_channel();
            fixture.send_messages(["panics", "hangs", "hangs", "waits"]);
            let pool = fixture.factory.workers(&fixture.queue).concurrency(2).start_tasks(
                tokio::spawn,
                move |job| {
                    let started_sender = started_sender.clone();
                    async move {
                        if get_text(&job) == "panics" {
                            std::panic::resume_unwind(Box::new("no"));
                        }
                        started_sender.send(())?;
                        pending().await
                    }
                },
            )?;
            started_receiver.recv().await;
            started_receiver.recv().await;
            assert_eq!(assert_send(pool.drain_async(MILLISECOND)).await?.interrupted, 2);
            assert_eq!(started_receiver.recv().await, None, "the handlers are dropped");
            assert_eq!(get_texts(&fixture.browse_dead_letters()), ["panics"]);
            let consumer = fixture.create_consumer(AckMode::Auto);
            assert_eq!(
                ["hangs", "hangs", "waits"]
                    .map(|text| receive_expected(&consumer, text).delivery_count()),
                [2, 2, 1]
            );
            Ok(())
        })
    });
}

#[test]
fn runtime_shutdown_during_job_flags_its_message() {
    run_on_all_backends(|fixture| {
        let (runtime, (started_sender, started_receiver)) =
            (tokio::runtime::Runtime::new()?, channel());
        fixture.send_messages(["m"]);
        let _pool = fixture.factory.workers(&fixture.queue).start_tasks(
            |task| runtime.spawn(task),
            move |_| {
                started_sender.send(()).unwrap();
                pending()
            },
        )?;
        receive_with_timeout(&started_receiver);
        drop(runtime);
        assert_eq!(
            receive_expected(&fixture.create_consumer(AckMode::Auto), "m").delivery_count(),
            2
        );
        Ok(())
    });
}

#[test]
fn saturated_pool_yields_to_other_tasks() {
    run_in_memory(Broker::builder(), |fixture| {
        run_on_current_thread(async {
            let (queue, (started_sender, mut started_receiver)) =
                (fixture.queue.clone(), unbounded_channel());
            fixture.send_messages(["again"]);
            let pool =
                fixture.factory.workers(&fixture.queue).start_tasks(tokio::spawn, move |job| {
                    let (queue, _) = (queue.clone(), started_sender.send(()));
                    async move { Ok(job.send_async(queue, "again").await.map(|_| Done)?) }
                })?;
            started_receiver.recv().await;
            assert_eq!(pool.drain_async(TEST_TIMEOUT).await?.interrupted, 0);
            assert_eq!(fixture.receive_all_texts(), ["again"]);
            Ok(())
        })
    });
}

#[test]
fn guard_rolls_back_once_when_async_rollback_is_awaited_or_dropped() {
    for is_awaited in [true, false] {
        run_on_all_backends(move |fixture| {
            fixture.send_messages(["in"]);
            let consumer = fixture.create_consumer(AckMode::Transacted);
            let session = consumer.session();
            let transaction = session.begin()?;
            receive_expected(&consumer, "in");
            transaction.send(&fixture.queue, "out")?;
            let rollback = assert_send(transaction.rollback_async());
            if is_awaited {
                block_on(rollback)?;
            } else {
                drop(rollback);
            }
            assert_eq!(receive_expected(&consumer, "in").delivery_count(), 2);
            session.commit()?;
            assert_eq!(fixture.get_queue_stats().depth(), 0);
            Ok(())
        });
    }
}
