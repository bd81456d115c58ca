//! A broker with a manual clock and one queue, and helpers that send and receive through it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::{panic, thread};

use nookmq::{
    AckMode, Broker, BrokerSettings, ConnectionFactory, Consumer, Delivery, ManualClock, Message,
    Policy, Queue, QueueName, QueueStats, Session,
};

use super::{TEST_TIMEOUT, TestResult, wait_until};

pub const ACK_MODES: [AckMode; 5] =
    [AckMode::Auto, AckMode::DupsOk, AckMode::Client, AckMode::Individual, AckMode::Transacted];

pub trait FixtureTest: FnOnce(&BrokerFixture) -> TestResult + Clone + Send + 'static {}
impl<F: FnOnce(&BrokerFixture) -> TestResult + Clone + Send + 'static> FixtureTest for F {}

/// Runs `test` in memory, on disk, and on disk without a cache, where every body is read from the
/// store.
pub fn run_on_all_backends(test: impl FixtureTest) {
    run_with_settings(Broker::builder(), test);
}

/// Like [`run_on_all_backends`], with `policy` applied to the queue `work` and the topics `work.>`.
pub fn run_with_policy(policy: Policy, test: impl FixtureTest) {
    let settings = Broker::builder().policy("work", policy.clone());
    run_with_settings(settings.policy("work.>", policy), test);
}

pub fn run_with_settings(settings: BrokerSettings, test: impl FixtureTest) {
    run_in_memory(settings.clone(), test.clone());
    for (backend_name, settings) in
        [("on disk", settings.clone()), ("with no cache", settings.cache_size(0))]
    {
        let (directory, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
        let broker = settings.clock(&clock).open(directory.path()).unwrap();
        run_with_timeout(backend_name, broker, clock, test.clone());
    }
}

pub fn run_in_memory(settings: BrokerSettings, test: impl FixtureTest) {
    let clock = ManualClock::new();
    run_with_timeout("in memory", settings.clock(&clock).in_memory().unwrap(), clock, test);
}

/// Runs `test` on its own thread, so that a deadlock fails with a timeout.
fn run_with_timeout(
    backend_name: &str,
    broker: Broker,
    clock: ManualClock,
    test: impl FixtureTest,
) {
    let (done_sender, done_receiver) = mpsc::channel::<()>();
    let thread = thread::Builder::new().name(backend_name.to_owned()).spawn(move || {
        let _done_sender = done_sender;
        let fixture = BrokerFixture::new(broker, clock)?;
        // An open producer prevents the removal of the unused queue and its counters.
        let _producer = fixture.sender.create_producer(&fixture.queue)?;
        test(&fixture)?;
        TestResult::Ok(fixture.broker.close()?)
    });
    assert_ne!(
        done_receiver.recv_timeout(2 * TEST_TIMEOUT),
        Err(RecvTimeoutError::Timeout),
        "the test timed out on the backend {backend_name:?}"
    );
    match thread.unwrap().join() {
        Ok(result) => result.unwrap_or_else(|error| {
            panic!("the test failed on the backend {backend_name:?}: {error}")
        }),
        Err(panic) => panic::resume_unwind(panic),
    }
}

pub struct BrokerFixture {
    pub broker: Broker,
    pub factory: ConnectionFactory,
    pub clock: ManualClock,
    /// The queue `work`.
    pub queue: Queue,
    pub sender: Session,
}

impl BrokerFixture {
    pub fn new(broker: Broker, clock: ManualClock) -> TestResult<Self> {
        let factory = ConnectionFactory::new(&broker);
        Ok(Self {
            sender: factory.create_session(AckMode::Auto)?,
            queue: Queue::new("work")?,
            broker,
            factory,
            clock,
        })
    }

    pub fn create_session(&self, mode: AckMode) -> Session {
        self.factory.create_session(mode).unwrap()
    }

    /// Creates a consumer of `queue` on a new connection and session.
    pub fn create_consumer(&self, mode: AckMode) -> Consumer {
        self.create_session(mode).create_consumer(&self.queue).unwrap()
    }

    #[track_caller]
    pub fn send_messages(&self, messages: impl IntoIterator<Item = impl Into<Message>>) {
        for message in messages {
            self.sender.send(&self.queue, message).unwrap();
        }
    }

    /// Sends `messages` in one transaction, which needs only one sync.
    pub fn send_batch(&self, messages: impl IntoIterator<Item = impl Into<Message>>) {
        let session = self.create_session(AckMode::Transacted);
        for message in messages {
            session.send(&self.queue, message).unwrap();
        }
        session.commit().unwrap();
    }

    pub fn get_queue_stats(&self) -> QueueStats {
        self.broker.queue_stats(&self.queue).unwrap()
    }

    pub fn receive_all_texts(&self) -> Vec<String> {
        receive_all_texts(&self.create_consumer(AckMode::Auto))
    }

    pub fn browse_queue(&self, queue: impl Into<QueueName>) -> Vec<Message> {
        self.broker.browse(queue, "").unwrap().map(Result::unwrap).collect()
    }

    pub fn get_dead_letter_queue(&self) -> Queue {
        Queue::new("DLQ.work").unwrap()
    }

    pub fn browse_dead_letters(&self) -> Vec<Message> {
        self.browse_queue(self.get_dead_letter_queue())
    }

    /// Returns the names of the broker's queues and subscriptions.
    pub fn list_queue_names(&self) -> Vec<String> {
        let queues = self.broker.stats().unwrap().queues;
        queues.iter().map(|queue| queue.name.to_string()).collect()
    }

    #[track_caller]
    pub fn wait_for_stats(&self, condition: impl Fn(&QueueStats) -> bool) {
        wait_until(|| condition(&self.get_queue_stats()));
    }
}

pub fn get_text(message: &Message) -> String {
    message.as_text().expect("the message body is not text").to_owned()
}

pub fn get_texts(messages: &[Message]) -> Vec<String> {
    messages.iter().map(get_text).collect()
}

/// Receives without blocking, and asserts that a message with the text `expected` was available.
#[track_caller]
pub fn receive_expected(consumer: &Consumer, expected: &str) -> Delivery {
    let delivery = consumer.try_receive().unwrap();
    assert_eq!(delivery.as_ref().map(|delivery| get_text(delivery)).as_deref(), Some(expected));
    delivery.unwrap()
}

#[track_caller]
pub fn assert_no_delivery(consumer: &Consumer) {
    assert_eq!(consumer.try_receive().unwrap().map(|delivery| get_text(&delivery)), None);
}

/// Receives all available messages. Only the automatic modes acknowledge them.
pub fn receive_all_texts(consumer: &Consumer) -> Vec<String> {
    std::iter::from_fn(|| consumer.try_receive().unwrap().map(|delivery| get_text(&delivery)))
        .collect()
}

/// Creates a text message whose Unit-of-Order is the first letter of `name`: `A1` is in unit `A`.
pub fn create_unit_message(name: &str) -> Message {
    Message::text(name).with_unit_of_order(&name[..1])
}

/// Asserts that a result is an error that matches a pattern.
macro_rules! assert_fails {
    ($result:expr, $($pattern:tt)+) => {
        match $result.map_err(nookmq::Error::from) {
            Err(error) => assert!(matches!(&error, $($pattern)+), "unexpected error: {error:?}"),
            Ok(_) => panic!("`{}` succeeded", stringify!($result)),
        }
    };
}
pub(crate) use assert_fails;
