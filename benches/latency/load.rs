//! Latency under a fixed offered load.
//!
//! Message `n` is scheduled at `n / rate` seconds, and its latency is measured from that time
//! rather than from its send. A stall therefore counts against every message that it delays.

use crate::common::measurements::{Measurements, compute_percentiles};
use crate::common::sequence::{BODY_BYTES, SequenceText, create_message, get_sequence_number};
use nookmq::{AckMode, Broker, ConnectionFactory, Queue};
use std::thread;
use std::time::{Duration, Instant};

/// A sleep overshoots by about this duration, so the sender spins for the end of each wait.
const SLEEP_OVERSHOOT: Duration = Duration::from_micros(100);

pub fn measure_offered_load(broker: &Broker, rate: u32, seconds: u32) -> Measurements {
    let (factory, queue) = (ConnectionFactory::new(broker), Queue::new("measured").unwrap());
    let session = || factory.create_session(AckMode::Auto).unwrap();
    let (producer, consumer) =
        (session().create_producer(&queue).unwrap(), session().create_consumer(&queue).unwrap());
    let count = rate * seconds;
    // Initialized in advance, so that page faults are not measured.
    let mut latencies = vec![f64::NAN; count as usize];
    let start = Instant::now() + Duration::from_millis(10);
    let get_scheduled_time = |index: u32| start + Duration::from_secs(index.into()) / rate;
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut sequence_text = SequenceText::new(BODY_BYTES);
            for index in 0..count {
                while let Some(wait) =
                    get_scheduled_time(index).checked_duration_since(Instant::now())
                {
                    wait.checked_sub(SLEEP_OVERSHOOT).map_or_else(thread::yield_now, thread::sleep);
                }
                producer.send(create_message(sequence_text.format_text(index.into()))).unwrap();
            }
        });
        for (index, latency) in (0..).zip(&mut latencies) {
            assert_eq!(get_sequence_number(&consumer.receive().unwrap()), u64::from(index));
            *latency = get_scheduled_time(index).elapsed().as_secs_f64();
        }
    });
    compute_percentiles(&mut latencies)
}
