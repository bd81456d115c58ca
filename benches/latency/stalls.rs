//! The latency of a probe client on a queue during a long operation on that queue.

use crate::common::measurements::{Measurements, compute_percentiles};
use crate::common::sequence::{BODY_BYTES, SequenceText, fill_queue, get_sequence_number};
use nookmq::{AckMode, Broker, ConnectionFactory, DeliveryMode, ManualClock, Message, Queue};
use std::thread;
use std::time::{Duration, Instant};

const DEPTH: u64 = 1_000_000;

fn spin(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {}
}

/// Times each send and receive of a high-priority message on `queue` while `background_task` runs.
/// Also returns the number of those messages that were removed before they could be received.
pub fn run_probe_client(
    broker: &Broker,
    queue: &Queue,
    background_task: impl FnOnce() + Send,
) -> (Measurements, u64) {
    let session = ConnectionFactory::new(broker).create_session(AckMode::Auto).unwrap();
    // Non-persistent, so that disk latency does not hide lock latency.
    let producer = session
        .create_producer(queue)
        .unwrap()
        .with_priority(9)
        .with_delivery_mode(DeliveryMode::NonPersistent);
    let consumer = session.create_consumer_with_selector(queue, "colour = 'red'").unwrap();
    assert!(consumer.try_receive().unwrap().is_none());
    let (mut sequence_text, mut round_trip_seconds, mut missing_count) =
        (SequenceText::new(BODY_BYTES), Vec::new(), 0);
    thread::scope(|scope| {
        let background_task = scope.spawn(background_task);
        for index in (0..).take_while(|index| *index == 0 || !background_task.is_finished()) {
            let start = Instant::now();
            producer
                .send(
                    Message::text(sequence_text.format_text(index)).with_property("colour", "red"),
                )
                .unwrap();
            match consumer.try_receive().unwrap() {
                Some(delivery) => assert_eq!(get_sequence_number(&delivery), index),
                None => missing_count += 1,
            }
            round_trip_seconds.push(start.elapsed().as_secs_f64());
            // Spin, because a sleeping thread could wake on the background task's core and measure
            // the scheduler.
            spin(Duration::from_micros(20));
        }
    });
    (compute_percentiles(&mut round_trip_seconds), missing_count)
}

/// Runs a probe client, and asserts that it receives all of its messages.
pub fn run_lossless_probe_client(
    broker: &Broker,
    queue: &Queue,
    background_task: impl FnOnce() + Send,
) -> Measurements {
    let (measurements, missing_count) = run_probe_client(broker, queue, background_task);
    assert_eq!(missing_count, 0);
    measurements
}

fn create_deep_queue(broker: &Broker, adjust: impl Fn(Message) -> Message) -> Queue {
    let queue = Queue::new("deep").unwrap();
    fill_queue(&ConnectionFactory::new(broker), &queue, 0..DEPTH, adjust);
    queue
}

/// The baseline: the background task only occupies a core.
pub fn measure_baseline() -> Measurements {
    let broker = Broker::in_memory();
    let queue = create_deep_queue(&broker, |message| message);
    run_lossless_probe_client(&broker, &queue, || spin(Duration::from_millis(100)))
}

pub fn measure_expiry() -> Measurements {
    let (clock, time_to_live) = (ManualClock::new(), Duration::from_secs(60));
    let broker = Broker::builder().clock(&clock).in_memory().unwrap();
    let queue = create_deep_queue(&broker, |message| message.with_time_to_live(time_to_live));
    let measurements = run_lossless_probe_client(&broker, &queue, || {
        clock.advance(time_to_live);
        // `queue_stats` returns only after expiry has finished. The depth may include the probe
        // message.
        assert!(broker.queue_stats(&queue).unwrap().depth() <= 1);
    });
    assert_eq!(broker.stats().unwrap().counts.expired, DEPTH);
    measurements
}

pub fn measure_selector_scan() -> Measurements {
    let broker = Broker::in_memory();
    let queue = create_deep_queue(&broker, |message| message);
    let session = ConnectionFactory::new(&broker).create_session(AckMode::Auto).unwrap();
    run_lossless_probe_client(&broker, &queue, || {
        let scanner =
            session.create_consumer_with_selector(&queue, "colour LIKE '%green%'").unwrap();
        assert!(scanner.try_receive().unwrap().is_none());
    })
}

pub fn measure_purge() -> Measurements {
    let broker = Broker::in_memory();
    let queue = create_deep_queue(&broker, |message| message);
    let mut purged = 0;
    let (measurements, missing_count) =
        run_probe_client(&broker, &queue, || purged = broker.purge(&queue).unwrap());
    assert_eq!(purged, DEPTH + missing_count);
    measurements
}

pub fn measure_growth() -> Measurements {
    let (broker, queue) = (Broker::in_memory(), Queue::new("deep").unwrap());
    run_lossless_probe_client(&broker, &queue, || {
        fill_queue(&ConnectionFactory::new(&broker), &queue, 0..DEPTH, |message| message)
    })
}
