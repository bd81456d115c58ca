//! The workloads, written once for every implementation. Each verifies the received messages.

use crate::common::measurements::{
    Measurements, Metric, Stopwatch, compute_percentiles, get_resident_bytes,
};
use crate::common::sequence::{BODY_BYTES, STOP_NUMBER, SequenceChecker, SequenceText};
use cpu_time::ThreadTime;
use std::thread;
use std::time::{Duration, Instant};

/// Messages per commit in transacted workloads.
pub const COMMIT_BATCH_SIZE: u64 = 100;
pub const SUBSCRIBER_COUNT: u64 = 8;
pub const PUBLICATION_BYTES: usize = 1024;

pub trait Sender: Send {
    /// Builds a message of `text` and one string property, and sends it.
    fn send(&mut self, text: &str);
    fn commit(&mut self) {}
}

pub trait Receiver: Send {
    /// Waits for a message and returns its sequence number.
    fn receive(&mut self) -> u64;
    fn commit(&mut self) {}
}

/// A queue or a topic. A topic's receivers are created before its sender.
pub trait Channel {
    /// Whether each receiver sees one producer's messages in the order of their sending.
    const IN_SEND_ORDER: bool = true;
    fn create_sender(&self) -> impl Sender;
    fn create_receiver(&self) -> impl Receiver;
}

#[derive(Clone, Copy)]
pub struct StreamConfig {
    pub producers: u64,
    pub consumers: u64,
    pub transacted: bool,
}

impl StreamConfig {
    pub const ONE_TO_ONE: Self = Self { producers: 1, consumers: 1, transacted: false };
    pub const FOUR_TO_FOUR: Self = Self { producers: 4, consumers: 4, transacted: false };
    pub const TRANSACTED: Self = Self { transacted: true, ..Self::ONE_TO_ONE };

    fn send_messages(self, sender: &mut impl Sender, index: u64, count: u64, length: usize) {
        let mut sequence_text = SequenceText::new(length);
        for (sent, number) in (1..).zip((index..count).step_by(self.producers as usize)) {
            sender.send(sequence_text.format_text(number));
            if self.transacted && sent % COMMIT_BATCH_SIZE == 0 {
                sender.commit();
            }
        }
        if self.transacted {
            sender.commit();
        }
    }

    fn receive_messages(
        self,
        mut receiver: impl Receiver,
        ordered: bool,
        count: u64,
    ) -> SequenceChecker {
        let mut checker = SequenceChecker::new(if ordered { self.producers as usize } else { 0 });
        while checker.count() < count {
            match receiver.receive() {
                STOP_NUMBER => break,
                number => checker.record(number),
            }
            if self.transacted
                && (checker.count().is_multiple_of(COMMIT_BATCH_SIZE) || checker.count() == count)
            {
                receiver.commit();
            }
        }
        checker
    }
}

pub fn measure_send_then_receive(channel: &impl Channel, count: u64) -> Measurements {
    let (mut receiver, mut sender) = (channel.create_receiver(), channel.create_sender());
    let mut sequence_text = SequenceText::new(BODY_BYTES);
    let stopwatch = Stopwatch::start();
    for number in 0..count {
        sender.send(sequence_text.format_text(number));
        assert_eq!(receiver.receive(), number);
    }
    stopwatch.get_throughput(count)
}

/// Runs each producer and consumer on its own thread. With no consumers the messages stay queued.
pub fn measure_stream<C: Channel>(channel: &C, config: StreamConfig, count: u64) -> Measurements {
    let receivers: Vec<_> = (0..config.consumers).map(|_| channel.create_receiver()).collect();
    let senders: Vec<_> = (0..config.producers).map(|_| channel.create_sender()).collect();
    let stopwatch = Stopwatch::start();
    let checkers: Vec<SequenceChecker> = thread::scope(|scope| {
        let consume = |receiver| {
            scope.spawn(move || config.receive_messages(receiver, C::IN_SEND_ORDER, count))
        };
        let consumers: Vec<_> = receivers.into_iter().map(consume).collect();
        let produce = |(index, mut sender)| {
            scope.spawn(move || {
                config.send_messages(&mut sender, index, count, BODY_BYTES);
                sender
            })
        };
        let producers: Vec<_> = (0..).zip(senders).map(produce).collect();
        let mut senders: Vec<_> =
            producers.into_iter().map(|producer| producer.join().unwrap()).collect();
        if config.consumers > 1 {
            (0..config.consumers).for_each(|_| {
                senders[0].send(SequenceText::new(BODY_BYTES).format_text(STOP_NUMBER))
            });
        }
        consumers.into_iter().map(|consumer| consumer.join().unwrap()).collect()
    });
    let measurements = stopwatch.get_throughput(count);
    if config.consumers > 0 {
        SequenceChecker::assert_complete(&checkers, count);
    }
    measurements
}

/// Receives the messages that `producers` left on the queue, 100 per commit.
pub fn measure_drain(channel: &impl Channel, producers: u64, count: u64) -> Measurements {
    let stopwatch = Stopwatch::start();
    let checker = StreamConfig { producers, ..StreamConfig::TRANSACTED }.receive_messages(
        channel.create_receiver(),
        true,
        count,
    );
    let measurements = stopwatch.get_throughput(count);
    SequenceChecker::assert_complete(&[checker], count);
    measurements
}

/// The rate counts deliveries.
pub fn measure_fan_out(topic: &impl Channel, count: u64) -> Measurements {
    let subscribers: Vec<_> = (0..SUBSCRIBER_COUNT).map(|_| topic.create_receiver()).collect();
    let mut sender = topic.create_sender();
    let stopwatch = Stopwatch::start();
    thread::scope(|scope| {
        for mut subscriber in subscribers {
            scope.spawn(move || {
                (0..count).for_each(|number| assert_eq!(subscriber.receive(), number))
            });
        }
        StreamConfig::ONE_TO_ONE.send_messages(&mut sender, 0, count, PUBLICATION_BYTES);
    });
    stopwatch.get_throughput(count * SUBSCRIBER_COUNT)
}

pub fn measure_round_trips(
    requests: &impl Channel,
    replies: &impl Channel,
    count: u64,
) -> Measurements {
    let (mut request_receiver, mut request_sender) =
        (requests.create_receiver(), requests.create_sender());
    let (mut reply_receiver, mut reply_sender) =
        (replies.create_receiver(), replies.create_sender());
    let mut round_trip_seconds = Vec::with_capacity(count as usize);
    let stopwatch = Stopwatch::start();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut sequence_text = SequenceText::new(BODY_BYTES);
            (0..count).for_each(|_| {
                reply_sender.send(sequence_text.format_text(request_receiver.receive()))
            });
        });
        let mut sequence_text = SequenceText::new(BODY_BYTES);
        for number in 0..count {
            let start = Instant::now();
            request_sender.send(sequence_text.format_text(number));
            assert_eq!(reply_receiver.receive(), number);
            round_trip_seconds.push(start.elapsed().as_secs_f64());
        }
    });
    let cpu = stopwatch.get_cpu_seconds() / count as f64;
    let mut measurements = compute_percentiles(&mut round_trip_seconds);
    measurements.insert(Metric::Cpu, cpu);
    measurements
}

pub fn measure_memory_usage(channel: &impl Channel, count: u64) -> Measurements {
    let mut sender = channel.create_sender();
    let before = get_resident_bytes();
    StreamConfig::ONE_TO_ONE.send_messages(&mut sender, 0, count, BODY_BYTES);
    let bytes_per_message = (get_resident_bytes() - before) / count as f64;
    SequenceChecker::assert_complete(
        &[StreamConfig::ONE_TO_ONE.receive_messages(channel.create_receiver(), true, count)],
        count,
    );
    [(Metric::Memory, bytes_per_message)].into()
}

/// Returns the seconds from the call of `open` to the delivery of the first message.
pub fn measure_time_to_first_message<C: Channel>(
    open: impl FnOnce() -> C,
    should_send_message: bool,
) -> f64 {
    let start = Instant::now();
    let channel = open();
    let mut receiver = channel.create_receiver();
    if should_send_message {
        channel.create_sender().send(SequenceText::new(BODY_BYTES).format_text(0));
    }
    assert_eq!(receiver.receive(), 0);
    start.elapsed().as_secs_f64()
}

/// Sends one message per millisecond, then leaves the consumer idle for the same duration.
pub fn measure_low_rate_cpu(channel: &impl Channel, count: u64) -> Measurements {
    let (mut receiver, mut sender) = (channel.create_receiver(), channel.create_sender());
    let mut sequence_text = SequenceText::new(BODY_BYTES);
    thread::scope(|scope| {
        scope.spawn(move || (0..=count).for_each(|number| assert_eq!(receiver.receive(), number)));
        let (start, stopwatch) = (Instant::now(), Stopwatch::start());
        for number in 0..count {
            sender.send(sequence_text.format_text(number));
            thread::sleep(Duration::from_millis(number + 1).saturating_sub(start.elapsed()));
        }
        let cpu = stopwatch.get_cpu_seconds() / count as f64;

        thread::sleep(Duration::from_millis(20));
        let (thread_start, stopwatch) = (ThreadTime::now(), Stopwatch::start());
        thread::sleep(Duration::from_millis(count));
        let other_threads_cpu = stopwatch.get_cpu_seconds() - thread_start.elapsed().as_secs_f64();
        let idle = other_threads_cpu.max(0.0) / stopwatch.get_elapsed_seconds();
        sender.send(sequence_text.format_text(count));
        [(Metric::Cpu, cpu), (Metric::Idle, idle)].into()
    })
}
