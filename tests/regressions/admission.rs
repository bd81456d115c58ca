//! Sends at the limits of a queue, of the broker's memory and of its disk space.

use std::sync::mpsc::channel;

use nookmq::{
    AckMode, Broker, BrokerSettings, Capacity, DeliveryMode, Error, Message, Outcome, Policy,
    Producer, Topic, WhenFull,
};

use crate::common::*;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const DISK_LIMIT: u64 = 16 * MIB;

pub fn create_message(size: u64) -> Message {
    Message::bytes(vec![7; size as usize])
}

/// Sends copies of `message` until a limit rejects one, and returns the number that it accepted.
pub fn send_until_full(producer: &Producer, message: &Message) -> u64 {
    let is_accepted = |_: &u64| match producer.try_send(message.clone()).map_err(Error::from) {
        Ok(_) => true,
        Err(Error::Full(_)) => false,
        Err(error) => panic!("unexpected error: {error}"),
    };
    (0..).take_while(is_accepted).count() as u64
}

/// Runs `test` with a memory limit and with a disk limit. Its argument is a suitable message size.
fn run_with_broker_limits(
    settings: BrokerSettings,
    test: impl Fn(&BrokerFixture, u64) -> TestResult + Clone + Send + 'static,
) {
    let memory_test = test.clone();
    run_in_memory(settings.clone().memory_limit(256 * KIB), move |fixture| {
        memory_test(fixture, 4 * KIB)
    });
    run_on_disk(settings.disk_limit(DISK_LIMIT), move |fixture| test(fixture, 256 * KIB));
}

pub fn run_on_disk(settings: BrokerSettings, test: impl FnOnce(&BrokerFixture) -> TestResult) {
    let (directory, clock) = (tempfile::tempdir().unwrap(), nookmq::ManualClock::new());
    let broker = settings.clock(&clock).open(directory.path()).unwrap();
    test(&BrokerFixture::new(broker, clock).unwrap()).unwrap();
}

fn create_dropping_policy() -> Policy {
    Policy::new().when_full(WhenFull::DropOldest)
}

#[test]
fn body_shared_by_subscribers_is_charged_to_broker_once() {
    run_with_settings(Broker::builder().memory_limit(MIB), |fixture| {
        let (topic, session) = (Topic::new("news")?, fixture.create_session(AckMode::Auto));
        let consumers = Vec::from_iter((0..100).map(|index| {
            session.consumer(&topic).shared_durable(format!("reader{index}")).create().unwrap()
        }));
        let publisher = fixture.sender.create_producer(&topic)?;
        for mode in [DeliveryMode::NonPersistent, DeliveryMode::Persistent] {
            for _ in 0..2 {
                let message = create_message(128 * KIB);
                // An in-memory broker rejects an explicitly persistent message.
                publisher.try_send(match mode {
                    DeliveryMode::Persistent => message,
                    _ => message.with_delivery_mode(mode),
                })?;
            }
            assert!(fixture.broker.stats()?.memory < 300 * KIB);
            for consumer in &consumers {
                assert_eq!(std::iter::from_fn(|| consumer.try_receive().unwrap()).count(), 2);
            }
            assert_eq!(fixture.broker.stats()?.memory, 0);
        }
        Ok(())
    });
}

#[test]
fn session_with_unsettled_delivery_forwards_at_broker_limit() {
    for mode in [AckMode::Client, AckMode::Individual, AckMode::Transacted] {
        run_with_broker_limits(Broker::builder(), move |fixture, size| {
            let producer = fixture.sender.create_producer(&fixture.queue)?;
            let consumer = fixture.create_consumer(mode);
            let forwarder = consumer.session().create_producer(create_queue("next"))?;
            let next_consumer =
                fixture.create_session(AckMode::Auto).create_consumer(create_queue("next"))?;
            for index in 0..20 {
                send_until_full(&producer, &create_message(size));
                let delivery = consumer.try_receive()?.expect("the queue is empty");
                // A later send may have to wait until the store has reclaimed space.
                forwarder.send_timeout(create_message(size), TEST_TIMEOUT * index.min(1))?;
                match mode {
                    AckMode::Transacted => consumer.session().commit()?,
                    _ => delivery.acknowledge()?,
                }
                assert!(next_consumer.try_receive()?.is_some());
            }
            Ok(())
        });
    }
}

#[test]
fn pool_forwards_every_job_at_broker_limit() {
    run_with_broker_limits(Broker::builder(), |fixture, size| {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        let job_count = send_until_full(&producer, &create_message(size));
        let next_consumer =
            fixture.create_session(AckMode::Auto).create_consumer(create_queue("next"))?;
        let (result_sender, result_receiver) = channel();
        let pool = fixture.factory.workers(&fixture.queue).concurrency(2).start(move |job| {
            let result = job.send(create_queue("next"), create_message(size));
            result_sender.send(result.is_ok())?;
            result?;
            Ok(Outcome::Done)
        })?;
        for _ in 0..job_count {
            assert!(receive_with_timeout(&result_receiver), "a job could not be forwarded");
            next_consumer.receive()?;
        }
        pool.drain(TEST_TIMEOUT)?;
        let stats = fixture.get_queue_stats();
        assert_eq!((stats.depth(), stats.counts.returned, stats.counts.dead), (0, 0, 0));
        Ok(())
    });
}

#[test]
fn transaction_that_adds_header_to_received_message_fits_at_limit() {
    let queue_limit = Broker::builder().policy("work", Policy::new().memory_limit(64 * KIB));
    for settings in [queue_limit, Broker::builder().memory_limit(64 * KIB)] {
        run_in_memory(settings, |fixture| {
            let producer = fixture.sender.create_producer(&fixture.queue)?;
            send_until_full(&producer, &create_message(KIB));
            send_until_full(&producer, &Message::empty());
            let consumer = fixture.create_consumer(AckMode::Transacted);
            let forwarder = consumer.session().create_producer(&fixture.queue)?;
            for _ in 0..20 {
                consumer.receive()?;
                forwarder.try_send(create_message(KIB).with_correlation_id("order-12345"))?;
                consumer.session().commit()?;
            }
            Ok(())
        });
    }
}

#[test]
fn drop_oldest_at_broker_limit_retains_newest_messages() {
    let settings = Broker::builder().policy("work", create_dropping_policy());
    run_with_broker_limits(settings, |fixture, size| {
        for index in 0..200 {
            fixture.sender.send(&fixture.queue, create_message(size).with_property("n", index))?;
        }
        assert!(fixture.broker.stats()?.memory <= 256 * KIB);
        let stats = fixture.get_queue_stats();
        assert!((16..=64).contains(&stats.depth()), "{stats:?}");
        assert_eq!(stats.counts.dropped + stats.depth(), 200);
        let consumer = fixture.create_consumer(AckMode::Auto);
        for index in stats.counts.dropped as i32..200 {
            assert_eq!(consumer.receive()?.property("n"), Some(index.into()));
        }
        Ok(())
    });
}

#[test]
fn drop_oldest_drops_blocked_message() {
    run_with_policy(create_dropping_policy().max_messages(3), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["A1", "A2", "A3"].map(create_unit_message));
        let delivery = receive_expected(&consumer, "A1");
        fixture.sender.create_producer(&fixture.queue)?.try_send(create_unit_message("A4"))?;
        delivery.acknowledge()?;
        assert_eq!(fixture.receive_all_texts(), ["A3", "A4"]);
        Ok(())
    });
}

#[test]
fn drop_oldest_drops_delayed_message() {
    run_with_policy(create_dropping_policy().max_messages(2), |fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?.with_delay(SECOND);
        for text in ["m1", "m2", "m3"] {
            producer.try_send(text)?;
        }
        fixture.clock.advance(SECOND);
        assert_eq!(fixture.receive_all_texts(), ["m2", "m3"]);
        Ok(())
    });
}

#[test]
fn drop_oldest_drops_retrying_message() {
    run_with_policy(create_dropping_policy().max_messages(2), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        for text in ["m1", "m2"] {
            fixture.send_messages([text]);
            receive_expected(&consumer, text).retry_after(SECOND)?;
        }
        fixture.sender.create_producer(&fixture.queue)?.try_send("m3")?;
        fixture.clock.advance(SECOND);
        assert_eq!(fixture.receive_all_texts(), ["m2", "m3"]);
        Ok(())
    });
}

#[test]
fn drop_oldest_with_all_messages_in_flight_drops_excess_on_requeue() {
    run_with_policy(create_dropping_policy().max_messages(2), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Client);
        fixture.send_messages(["m1", "m2"]);
        assert_eq!(receive_all_texts(&consumer), ["m1", "m2"]);
        fixture.sender.create_producer(&fixture.queue)?.try_send("m3")?;
        assert_eq!(fixture.get_queue_stats().depth(), 3);
        consumer.session().recover()?;
        fixture.clock.advance(60 * SECOND);
        assert_eq!(fixture.receive_all_texts(), ["m2", "m3"]);
        Ok(())
    });
}

#[test]
fn drop_oldest_without_own_messages_cannot_exceed_broker_limit() {
    let settings = Broker::builder().policy("work", create_dropping_policy());
    run_in_memory(settings.memory_limit(256 * KIB), |fixture| {
        let other = fixture.sender.create_producer(create_queue("other"))?;
        send_until_full(&other, &create_message(4 * KIB));
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        for _ in 0..200 {
            producer.try_send(create_message(4 * KIB))?;
        }
        assert_eq!(fixture.get_queue_stats().depth(), 1);
        assert_fails!(other.try_send(create_message(4 * KIB)), Error::Full(Capacity::Memory));
        Ok(())
    });
}

#[cfg(feature = "async")]
mod waiters {
    use std::pin::Pin;
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::mpsc::{Receiver, Sender};
    use std::sync::{Arc, Mutex};
    use std::task::{Context, Wake, Waker};

    use nookmq::{FactorySettings, OnExpiry};

    use super::*;

    #[derive(Default)]
    struct WakeCounter(AtomicUsize);

    impl Wake for WakeCounter {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    /// A send that is polled only after it has been woken, as an executor would poll it.
    struct SendTask<'a> {
        future: Option<Pin<Box<dyn Future<Output = ()> + 'a>>>,
        wake_counter: Arc<WakeCounter>,
        poll_count: usize,
    }

    impl<'a> SendTask<'a> {
        fn start_blocked(producer: &'a Producer, message: Message) -> Self {
            let future = Box::pin(async { drop(producer.send_async(message).await.unwrap()) });
            let mut task =
                Self { future: Some(future), wake_counter: Arc::default(), poll_count: 0 };
            assert!(!task.poll_if_woken(), "the send did not block");
            task
        }

        /// Returns whether the send has completed.
        fn poll_if_woken(&mut self) -> bool {
            let waker = Waker::from(self.wake_counter.clone());
            while self.poll_count <= self.wake_counter.0.load(Ordering::SeqCst)
                && let Some(future) = &mut self.future
            {
                self.poll_count += 1;
                if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
                    self.future = None;
                }
            }
            self.future.is_none()
        }
    }

    /// Runs `test` with a limit on the queue and with one on the broker, after filling the queue.
    fn run_with_full_queue(test: fn(&BrokerFixture, &Producer) -> TestResult) {
        let queue_limit = Broker::builder().policy("work", Policy::new().memory_limit(64 * KIB));
        for settings in [queue_limit, Broker::builder().memory_limit(64 * KIB)] {
            run_in_memory(settings, move |fixture| {
                let settings = FactorySettings::new().send_timeout(10 * TEST_TIMEOUT);
                let factory = fixture.factory.clone().with_settings(settings);
                let producer =
                    factory.create_session(AckMode::Auto)?.create_producer(&fixture.queue)?;
                send_until_full(&producer, &create_message(KIB));
                test(fixture, &producer)
            });
        }
    }

    #[test]
    fn large_blocked_send_is_admitted_before_later_small_sends() {
        run_with_full_queue(|fixture, producer| {
            let consumer = fixture.create_consumer(AckMode::Auto);
            let mut task = SendTask::start_blocked(producer, create_message(16 * KIB));
            for _ in 0..16 {
                consumer.receive()?;
                if task.poll_if_woken() {
                    return Ok(());
                }
                assert_fails!(producer.try_send(create_message(KIB)), Error::Full(_));
            }
            panic!("the blocked send was not admitted");
        });
    }

    #[test]
    fn cancelled_large_send_admits_later_small_send() {
        run_with_full_queue(|fixture, producer| {
            let large_task = SendTask::start_blocked(producer, create_message(16 * KIB));
            let mut small_task = SendTask::start_blocked(producer, create_message(KIB));
            fixture.create_consumer(AckMode::Auto).receive()?;
            assert!(!small_task.poll_if_woken());
            drop(large_task);
            assert!(small_task.poll_if_woken());
            Ok(())
        });
    }

    #[test]
    fn freed_message_wakes_only_first_blocked_sender() {
        const SENDER_COUNT: usize = 200;
        run_with_full_queue(|fixture, producer| {
            let consumer = fixture.create_consumer(AckMode::Auto);
            let mut tasks = Vec::from_iter(
                (0..SENDER_COUNT).map(|_| SendTask::start_blocked(producer, create_message(KIB))),
            );
            for index in 0..SENDER_COUNT {
                consumer.receive()?;
                let results = Vec::from_iter(tasks.iter_mut().map(SendTask::poll_if_woken));
                assert_eq!(results.iter().take_while(|is_done| **is_done).count(), index + 1);
            }
            let poll_count: usize = tasks.iter().map(|task| task.poll_count).sum();
            assert!(poll_count <= 3 * SENDER_COUNT, "{poll_count} polls");
            Ok(())
        });
    }

    /// Reports that it was woken, and blocks the waking thread until `release`'s sender is dropped.
    struct BlockingWaker {
        woken: Sender<()>,
        release: Mutex<Receiver<()>>,
    }

    impl Wake for BlockingWaker {
        fn wake(self: Arc<Self>) {
            _ = self.woken.send(());
            _ = self.release.lock().unwrap().recv();
        }
    }

    #[test]
    fn async_timeout_fires_while_expiry_is_being_processed() -> TestResult {
        let policy = Policy::new().on_expiry(OnExpiry::MoveTo(create_queue("expired")));
        let broker = Broker::builder().policy("work", policy).in_memory()?;
        let create_consumer =
            |name| create_session(&broker, AckMode::Auto).create_consumer(create_queue(name));
        let (expired_consumer, idle_consumer) =
            (create_consumer("expired")?, create_consumer("idle")?);
        let mut receive = Box::pin(expired_consumer.receive_async());
        let (woken, woken_receiver) = channel();
        let (_release_sender, release) = channel();
        let waker = Waker::from(Arc::new(BlockingWaker { woken, release: Mutex::new(release) }));
        assert!(receive.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());

        // The expiry wakes `receive`, and so blocks the thread that processes it.
        let session = create_session(&broker, AckMode::Auto);
        let message = Message::empty().with_time_to_live(50 * MILLISECOND);
        std::thread::spawn(move || session.send(create_queue("work"), message).unwrap());
        receive_with_timeout(&woken_receiver);

        let (result_sender, result_receiver) = channel();
        std::thread::spawn(move || {
            let receive = idle_consumer.receive_timeout_async(5 * MILLISECOND);
            result_sender.send(futures_lite::future::block_on(receive).unwrap().is_none())
        });
        assert!(receive_with_timeout(&result_receiver));
        Ok(())
    }
}
