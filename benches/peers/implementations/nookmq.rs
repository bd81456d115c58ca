//! nookmq, on its default settings and through its public API.

use super::tokio::measure_tasks;
use crate::common::isolation::generate_unique_name;
use crate::common::measurements::{Measurements, Metric, Stopwatch};
use crate::common::sequence::{
    BODY_BYTES, STOP_NUMBER, SequenceText, create_message, get_sequence_number,
};
use crate::workloads::{Channel, Receiver, Sender};
use nookmq::{
    AckMode, Broker, ConnectionFactory, Consumer, DeliveryMode, Destination, Message, Producer,
    Queue, Session, Topic,
};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct NookmqChannel {
    factory: ConnectionFactory,
    destination: Destination,
    mode: AckMode,
    /// Overrides the broker's default delivery mode.
    delivery_mode: Option<DeliveryMode>,
}

impl NookmqChannel {
    fn new(factory: ConnectionFactory) -> Self {
        let destination = Queue::new("bench").unwrap().as_ref().clone();
        Self { factory, destination, mode: AckMode::Auto, delivery_mode: None }
    }

    pub fn in_memory() -> Self {
        Self::new(ConnectionFactory::new(&Broker::in_memory()))
    }

    pub fn open(directory: &Path, transacted: bool) -> Self {
        Self::new(ConnectionFactory::new(&Broker::open(directory).unwrap())).transacted(transacted)
    }

    pub fn remote(url: &str) -> Self {
        let delivery_mode = Some(DeliveryMode::NonPersistent);
        let remote = Self { delivery_mode, ..Self::new(ConnectionFactory::from_url(url).unwrap()) };
        remote.with_destination(Queue::new(generate_unique_name("bench")).unwrap())
    }

    pub fn transacted(self, transacted: bool) -> Self {
        Self { mode: if transacted { AckMode::Transacted } else { AckMode::Auto }, ..self }
    }

    /// Returns a channel for another destination on the same broker.
    fn with_destination(&self, destination: impl AsRef<Destination>) -> Self {
        Self { factory: self.factory.clone(), destination: destination.as_ref().clone(), ..*self }
    }

    pub fn create_topic(&self) -> Self {
        self.with_destination(Topic::new("prices").unwrap())
    }

    pub fn create_reply_channel(&self) -> Self {
        self.with_destination(Queue::new(format!("{}-replies", self.destination.name())).unwrap())
    }

    fn create_session(&self) -> Session {
        self.factory.create_session(self.mode).unwrap()
    }

    fn create_producer(&self) -> Producer {
        self.create_session().create_producer(&self.destination).unwrap()
    }

    fn create_consumer(&self) -> Consumer {
        self.create_session().create_consumer(&self.destination).unwrap()
    }
}

impl Channel for NookmqChannel {
    fn create_sender(&self) -> impl Sender {
        let session = self.create_session();
        (session.create_producer(&self.destination).unwrap(), session, self.delivery_mode)
    }

    fn create_receiver(&self) -> impl Receiver {
        let session = self.create_session();
        (session.create_consumer(&self.destination).unwrap(), session)
    }
}

impl Sender for (Producer, Session, Option<DeliveryMode>) {
    fn send(&mut self, text: &str) {
        let message = match self.2 {
            Some(mode) => create_message(text).with_delivery_mode(mode),
            None => create_message(text),
        };
        self.0.send(message).unwrap();
    }

    fn commit(&mut self) {
        self.1.commit().unwrap();
    }
}

impl Receiver for (Consumer, Session) {
    fn receive(&mut self) -> u64 {
        get_sequence_number(&self.0.receive().unwrap())
    }

    fn commit(&mut self) {
        self.1.commit().unwrap();
    }
}

/// A queue whose messages are assigned to units of order in round-robin order, and acknowledged by
/// the client.
pub struct OrderUnitChannel {
    queue: NookmqChannel,
    names: Vec<String>,
    /// The next expected sequence number of each unit, across all consumers.
    expected_numbers: Vec<AtomicU64>,
}

impl OrderUnitChannel {
    pub fn new(units: u64) -> Self {
        Self {
            queue: NookmqChannel { mode: AckMode::Client, ..NookmqChannel::in_memory() },
            names: (0..units).map(|unit| format!("unit-{unit}")).collect(),
            expected_numbers: (0..units).map(AtomicU64::new).collect(),
        }
    }
}

impl Channel for OrderUnitChannel {
    const IN_SEND_ORDER: bool = false;

    fn create_sender(&self) -> impl Sender {
        (self, self.queue.create_producer())
    }

    fn create_receiver(&self) -> impl Receiver {
        (self, self.queue.create_consumer())
    }
}

impl Sender for (&OrderUnitChannel, Producer) {
    fn send(&mut self, text: &str) {
        let (OrderUnitChannel { names, .. }, producer) = self;
        let message = match SequenceText::parse_number(text) {
            STOP_NUMBER => create_message(text),
            number => {
                create_message(text).with_unit_of_order(&names[number as usize % names.len()])
            }
        };
        producer.send(message).unwrap();
    }
}

impl Receiver for (&OrderUnitChannel, Consumer) {
    fn receive(&mut self) -> u64 {
        let (OrderUnitChannel { expected_numbers, .. }, consumer) = self;
        let delivery = consumer.receive().unwrap();
        let number = get_sequence_number(&delivery);
        if number != STOP_NUMBER {
            let expected = expected_numbers[number as usize % expected_numbers.len()]
                .fetch_add(expected_numbers.len() as u64, Ordering::Relaxed);
            assert_eq!(number, expected, "a unit is out of order");
        }
        delivery.acknowledge().unwrap();
        number
    }
}

/// Repeatedly publishes one message for each subscriber, then receives from each subscriber.
pub fn measure_selective_subscribers(subscribers: u64, count: u64) -> Measurements {
    let topic = NookmqChannel::in_memory().create_topic();
    let session = topic.create_session();
    let subscribe = |id| {
        session.create_consumer_with_selector(&topic.destination, format!("id = {id}")).unwrap()
    };
    let consumers: Vec<_> = (0..subscribers).map(subscribe).collect();
    let producer = topic.create_producer();
    let mut sequence_text = SequenceText::new(BODY_BYTES);
    let batch_count = count / subscribers;
    let stopwatch = Stopwatch::start();
    for first in (0..batch_count).map(|batch_index| batch_index * subscribers) {
        for id in 0..subscribers {
            producer
                .send(
                    Message::text(sequence_text.format_text(first + id))
                        .with_property("id", id as i32),
                )
                .unwrap();
        }
        for (expected, consumer) in (first..).zip(&consumers) {
            assert_eq!(get_sequence_number(&consumer.receive().unwrap()), expected);
        }
    }
    stopwatch.get_throughput(batch_count * subscribers)
}

/// Times a new consumer's first matching message behind `backlog` non-matching ones, then measures
/// the rate for `count` more.
pub fn measure_selector_behind_backlog(backlog: u64, count: u64) -> Measurements {
    let queue = NookmqChannel::in_memory();
    let (session, producer) = (queue.create_session(), queue.create_producer());
    let mut sequence_text = SequenceText::new(BODY_BYTES);
    for number in 0..backlog {
        producer.send(create_message(sequence_text.format_text(number))).unwrap();
    }
    let mut send_red = |number| {
        producer
            .send(Message::text(sequence_text.format_text(number)).with_property("colour", "red"))
            .unwrap()
    };
    send_red(backlog);

    let stopwatch = Stopwatch::start();
    let consumer =
        session.create_consumer_with_selector(&queue.destination, "colour = 'red'").unwrap();
    assert_eq!(get_sequence_number(&consumer.receive().unwrap()), backlog);
    let first = stopwatch.get_elapsed_seconds();

    let stopwatch = Stopwatch::start();
    for expected in backlog + 1..=backlog + count {
        send_red(expected);
        assert_eq!(get_sequence_number(&consumer.receive().unwrap()), expected);
    }
    let mut measurements = stopwatch.get_throughput(count);
    measurements.insert(Metric::First, first);
    measurements
}

pub fn measure_async_stream(count: u64) -> Measurements {
    let queue = NookmqChannel::in_memory();
    let (producer, consumer) = (queue.create_producer(), queue.create_consumer());
    measure_tasks(count, |tasks| {
        tasks.spawn(async move {
            let mut sequence_text = SequenceText::new(BODY_BYTES);
            for number in 0..count {
                producer
                    .send_async(create_message(sequence_text.format_text(number)))
                    .await
                    .unwrap();
            }
        });
        tasks.spawn(async move {
            for expected in 0..count {
                assert_eq!(get_sequence_number(&consumer.receive_async().await.unwrap()), expected);
            }
        });
    })
}
