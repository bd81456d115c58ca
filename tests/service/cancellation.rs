//! Cancel safety of the async calls.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use futures_lite::StreamExt;
use futures_lite::future::{block_on, or, poll_once, yield_now};
use nookmq::{AckMode, Consumer, Policy, Producer};

use crate::common::*;

/// A future that the test polls manually.
struct ManualTask<F> {
    future: Pin<Box<F>>,
    wake_flag: Arc<WakeFlag>,
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl<F: Future> ManualTask<F> {
    fn new(future: F) -> Self {
        Self { future: Box::pin(future), wake_flag: Arc::default() }
    }

    #[track_caller]
    fn start_pending(future: F) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_pending());
        task
    }

    fn poll(&mut self) -> Poll<F::Output> {
        self.wake_flag.0.store(false, SeqCst);
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.wake_flag.clone())))
    }

    fn is_woken(&self) -> bool {
        self.wake_flag.0.load(SeqCst)
    }
}

#[test]
fn cancelled_receive_does_not_increment_delivery_count() {
    run_on_all_backends(|fixture| {
        for mode in ACK_MODES {
            let consumer = fixture.create_consumer(mode);
            let receive = ManualTask::start_pending(consumer.receive_async());
            fixture.send_messages(["m"]);
            drop(receive);
            assert_eq!(
                receive_expected(&fixture.create_consumer(AckMode::Auto), "m").delivery_count(),
                1,
                "{mode:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn cancelled_receive_forwards_wakeup() {
    run_on_all_backends(|fixture| {
        let (first_consumer, second_consumer) =
            (fixture.create_consumer(AckMode::Auto), fixture.create_consumer(AckMode::Auto));
        let (first, second) = (
            ManualTask::start_pending(first_consumer.receive_async()),
            ManualTask::start_pending(second_consumer.receive_async()),
        );
        fixture.send_messages(["m"]);
        assert!(first.is_woken() && !second.is_woken());
        drop(first);
        assert!(second.is_woken());
        assert_eq!(get_text(&block_on(second.future).unwrap()), "m");
        Ok(())
    });
}

#[test]
fn cancelled_stream_next_does_not_consume_wakeup() {
    run_on_all_backends(|fixture| {
        let (mut stream, second_consumer) = (
            fixture.create_consumer(AckMode::Auto).stream(),
            fixture.create_consumer(AckMode::Auto),
        );
        drop(ManualTask::start_pending(stream.next()));
        let second = ManualTask::start_pending(second_consumer.receive_async());
        fixture.send_messages(["m"]);
        assert!(second.is_woken());
        assert_eq!(get_text(&block_on(second.future).unwrap()), "m");
        Ok(())
    });
}

#[test]
fn cancelled_send_enqueues_nothing_and_releases_capacity() {
    run_with_policy(Policy::new().max_messages(1), |fixture| {
        for (mode, is_capacity_released_first) in [AckMode::Auto, AckMode::Transacted]
            .into_iter()
            .flat_map(|mode| [(mode, false), (mode, true)])
        {
            fixture.send_messages(["first"]);
            let session = fixture.create_session(mode);
            let mut cancelled = Some(ManualTask::start_pending(
                session.send_async(&fixture.queue, create_unit_message("A cancelled")),
            ));
            let next = ManualTask::start_pending(
                session.send_async(&fixture.queue, create_unit_message("A next")),
            );
            cancelled.take_if(|_| !is_capacity_released_first);
            assert_eq!(fixture.receive_all_texts(), ["first"]);
            drop(cancelled);
            assert!(next.is_woken());
            block_on(next.future)?;
            if mode == AckMode::Transacted {
                session.commit()?;
            }
            assert_eq!(fixture.receive_all_texts(), ["A next"]);
        }
        Ok(())
    });
}

#[test]
fn receive_cancelled_during_disk_io_is_uncounted_after_restart() -> TestResult {
    let (directory, queue) = (tempfile::tempdir()?, nookmq::Queue::new("q")?);
    let open = |cache_size, mode| -> TestResult<(nookmq::Broker, Consumer)> {
        let broker = nookmq::Broker::builder().cache_size(cache_size).open(directory.path())?;
        let session = nookmq::ConnectionFactory::new(&broker).create_session(mode)?;
        Ok((broker, session.create_consumer(&queue)?))
    };
    let mut cancelled = 0;
    for (mode, cache_size) in ACK_MODES.into_iter().flat_map(|mode| [(mode, 0), (mode, 1 << 20)]) {
        let (broker, consumer) = open(cache_size, mode)?;
        let sender = consumer.session().connection().create_session(AckMode::Auto)?;
        sender.send(&queue, vec![0; 1 << 19])?;
        // The read may complete before the first poll returns, which leaves nothing to cancel.
        let was_cancelled = ManualTask::new(consumer.receive_async()).poll().is_pending();
        broker.close()?;

        let (_, consumer) = open(0, AckMode::Auto)?;
        let count = consumer.try_receive()?.map(|delivery| delivery.delivery_count());
        assert!(!was_cancelled || count == Some(1), "{mode:?} gives {count:?}");
        cancelled += usize::from(was_cancelled);
    }
    assert!(cancelled > 0);
    Ok(())
}

const SENDER_COUNT: usize = 3;
const MESSAGES_PER_SENDER: usize = 250;

#[derive(Clone, Copy)]
enum Executor {
    Tokio,
    FuturesLite,
}

impl Executor {
    /// Cancels `future` if it is still pending after a random number of yields.
    async fn run_or_cancel<T>(
        self,
        future: impl Future<Output = T>,
        random: &mut fastrand::Rng,
    ) -> Option<T> {
        let yield_count = random.usize(..6);
        let timeout = async {
            for _ in 0..yield_count {
                thread::yield_now();
                yield_now().await;
            }
        };
        match self {
            Self::Tokio => tokio::select! {
                output = future => Some(output),
                () = timeout => None,
            },
            Self::FuturesLite => {
                or(async { Some(future.await) }, async {
                    timeout.await;
                    None
                })
                .await
            }
        }
    }

    fn run_tasks<T: Send + 'static>(
        self,
        tasks: Vec<Pin<Box<dyn Future<Output = T> + Send>>>,
    ) -> Vec<T> {
        match self {
            Self::Tokio => {
                let runtime =
                    tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
                let tasks: Vec<_> = tasks.into_iter().map(|task| runtime.spawn(task)).collect();
                tasks.into_iter().map(|task| runtime.block_on(task).unwrap()).collect()
            }
            Self::FuturesLite => {
                let threads: Vec<_> =
                    tasks.into_iter().map(|task| thread::spawn(|| block_on(task))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).collect()
            }
        }
    }
}

struct StressTest {
    executor: Executor,
    is_on_disk: bool,
    received: AtomicUsize,
    cancelled: AtomicUsize,
}

impl StressTest {
    /// In memory, a cancelled send has no effect. On disk it may have completed, so the retry uses
    /// a duplicate key.
    async fn send_messages(self: Arc<Self>, producer: Producer, sender: usize) -> Vec<usize> {
        let mut random = fastrand::Rng::with_seed(sender as u64);
        for number in sender * MESSAGES_PER_SENDER..(sender + 1) * MESSAGES_PER_SENDER {
            let mut message = nookmq::Message::text(number.to_string());
            if self.is_on_disk {
                message = message.with_duplicate_key(number.to_string());
            }
            for attempt in 0.. {
                let send = producer.send_async(message.clone());
                let sent = if attempt < 3 {
                    self.executor.run_or_cancel(send, &mut random).await
                } else {
                    Some(send.await)
                };
                if sent.transpose().unwrap().is_some() {
                    break;
                }
                self.cancelled.fetch_add(1, SeqCst);
            }
        }
        Vec::new()
    }

    async fn receive_messages(self: Arc<Self>, consumer: Consumer, seed: u64) -> Vec<usize> {
        let (mut random, mut numbers) = (fastrand::Rng::with_seed(seed), Vec::new());
        let mut stream = consumer.stream();
        while self.received.load(SeqCst) < SENDER_COUNT * MESSAGES_PER_SENDER {
            let received = match seed {
                0 => self.executor.run_or_cancel(stream.next(), &mut random).await.flatten(),
                _ => self.executor.run_or_cancel(consumer.receive_async(), &mut random).await,
            };
            let Some(delivery) = received.transpose().unwrap() else {
                self.cancelled.fetch_add(1, SeqCst);
                yield_now().await;
                continue;
            };
            numbers.push(get_text(&delivery).parse().unwrap());
            self.received.fetch_add(1, SeqCst);
            assert_eq!(delivery.delivery_count(), 1);
            // After its first poll, an acknowledgement completes even if the future is dropped.
            poll_once(delivery.acknowledge_async()).await.transpose().unwrap();
        }
        numbers
    }
}

fn run_stress_test(executor: Executor) {
    run_with_policy(Policy::new().max_messages(4), move |fixture| {
        let mode = fixture.sender.connection().metadata().default_delivery_mode;
        let is_on_disk = mode == nookmq::DeliveryMode::Persistent;
        let stress_test =
            Arc::new(StressTest { executor, is_on_disk, received: 0.into(), cancelled: 0.into() });
        let mut tasks = Vec::<Pin<Box<dyn Future<Output = _> + Send>>>::new();
        for sender in 0..SENDER_COUNT {
            tasks.push(Box::pin(
                stress_test
                    .clone()
                    .send_messages(fixture.sender.create_producer(&fixture.queue)?, sender),
            ));
        }
        for (seed, mode) in
            (0..).zip([AckMode::Auto, AckMode::Auto, AckMode::DupsOk, AckMode::Individual])
        {
            tasks.push(Box::pin(
                stress_test.clone().receive_messages(fixture.create_consumer(mode), seed),
            ));
        }
        let mut numbers = executor.run_tasks(tasks).concat();
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..SENDER_COUNT * MESSAGES_PER_SENDER));
        assert!(stress_test.cancelled.load(SeqCst) > 0);
        fixture.wait_for_stats(|stats| {
            (stats.depth(), stats.memory, stats.waiting_senders) == (0, 0, 0)
        });
        Ok(())
    });
}

#[test]
fn random_cancellation_on_tokio_delivers_exactly_once() {
    run_stress_test(Executor::Tokio);
}

#[test]
fn random_cancellation_on_futures_lite_delivers_exactly_once() {
    run_stress_test(Executor::FuturesLite);
}
