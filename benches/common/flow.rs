//! A configurable flow of messages through nookmq. The parameter sweep varies its fields.

use super::interfaces::{FlowHandles, Interface};
use super::isolation::generate_unique_name;
use super::measurements::{Measurements, Stopwatch};
use super::sequence::{BODY_BYTES, DIGIT_COUNT, SequenceChecker, SequenceText};
use crossbeam_utils::CachePadded;
use nookmq::{AckMode, ConnectionFactory, Destination, Message, Producer, Queue, Topic};

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

/// Messages per commit, or per acknowledgement in client mode.
pub const BATCH_SIZE: u64 = 100;
const PRIORITIES: u64 = 8;

/// At most one of `threads`, `destinations`, `subscribers` and `depth` differs from the baseline.
#[derive(Clone, Copy)]
pub struct Flow {
    pub interface: Interface,
    pub mode: AckMode,
    pub body: usize,
    pub properties: usize,
    pub mixed_priorities: bool,
    pub time_to_live: Option<Duration>,
    pub delay: Option<Duration>,
    /// The number of producers, and of consumers. Must be a power of two.
    pub threads: u64,
    pub destinations: u64,
    /// Makes the destination a topic.
    pub subscribers: Option<u64>,
    /// Consumers start when the queue reaches this depth, and the producer never exceeds it.
    pub depth: Option<u64>,
    /// Whether producers commit in batches, so that sync time does not dominate the result.
    pub batched_sends: bool,
}

impl Flow {
    pub fn baseline(interface: Interface) -> Self {
        Self {
            interface,
            mode: interface.modes()[0],
            body: BODY_BYTES,
            properties: 1,
            mixed_priorities: false,
            time_to_live: None,
            delay: None,
            threads: 1,
            destinations: 1,
            subscribers: None,
            depth: None,
            batched_sends: false,
        }
    }

    /// Returns the number of messages in each producer commit.
    pub fn get_commit_batch_size(self) -> u64 {
        let max_batch_size = (8 << 20) / self.body.max(1) as u64;
        BATCH_SIZE.min(self.depth.unwrap_or(BATCH_SIZE)).min(max_batch_size).max(1)
    }

    /// Whether a consumer waits for each message's settlement to be confirmed.
    pub fn settles_each(self) -> bool {
        let has_handler = matches!(self.interface, Interface::Listener | Interface::Pool);
        match self.mode {
            AckMode::Individual => self.interface != Interface::Pool,
            mode => mode == AckMode::Transacted && has_handler,
        }
    }

    /// Sends `count` messages and checks their arrival. The rate counts deliveries.
    pub fn run(self, factory: &ConnectionFactory, count: u64) -> Measurements {
        let destinations = self.create_destinations();
        let progress = Arc::new(Progress::new(self, count, factory));
        let senders = (0..self.threads)
            .map(|index| ProducerState::new(&progress, factory, &destinations, index))
            .collect();
        let sources: Vec<_> = destinations
            .iter()
            .cycle()
            .take(self.subscribers.unwrap_or(self.destinations) as usize)
            .cloned()
            .collect();
        let mut handles = FlowHandles::default();
        if self.depth.is_none() {
            self.interface.start_consumers(&progress, factory, &sources, &mut handles);
        }

        let stopwatch = Stopwatch::start();
        self.interface.start_producers(senders, &mut handles);
        if self.depth.is_some() {
            progress.filled.wait();
            self.interface.start_consumers(&progress, factory, &sources, &mut handles);
        }
        progress.finished.wait();
        let measurements = stopwatch.get_throughput(progress.deliveries);

        handles.stop();
        progress.assert_complete();
        measurements
    }

    fn create_destinations(self) -> Vec<Destination> {
        let prefix = generate_unique_name("flow");
        let destination = |index| match self.subscribers {
            Some(_) => Topic::new(&prefix).unwrap().as_ref().clone(),
            None => Queue::new(format!("{prefix}-{index}")).unwrap().as_ref().clone(),
        };
        (0..self.destinations).map(destination).collect()
    }
}

/// Tracks the messages that the consumers have received.
pub struct Progress {
    pub flow: Flow,
    is_remote: bool,
    count: u64,
    deliveries: u64,
    /// Padded to avoid false sharing with the fields that the producers read.
    received: CachePadded<AtomicU64>,
    checkers: Mutex<Vec<Arc<Mutex<SequenceChecker>>>>,
    filled: OnceLock<()>,
    finished: OnceLock<()>,
}

impl Progress {
    fn new(flow: Flow, count: u64, factory: &ConnectionFactory) -> Self {
        Self {
            is_remote: factory.broker().is_none(),
            flow,
            count,
            deliveries: count * flow.subscribers.unwrap_or(1),
            received: CachePadded::default(),
            checkers: Mutex::default(),
            filled: OnceLock::new(),
            finished: OnceLock::new(),
        }
    }

    /// Creates the checker for one consumer or one pool.
    pub fn create_checker(&self) -> Arc<Mutex<SequenceChecker>> {
        let stream_count = match self.flow {
            // A pool's workers finish in any order.
            Flow { interface: Interface::Pool, threads: 2.., .. } => 0,
            // Artemis does not guarantee the order of delayed messages.
            Flow { delay: Some(_), .. } if self.is_remote => 0,
            Flow { mixed_priorities: true, .. } => PRIORITIES,
            Flow { threads, .. } => threads,
        };
        let checker = Arc::new(Mutex::new(SequenceChecker::new(stream_count as usize)));
        self.checkers.lock().unwrap().push(checker.clone());
        checker
    }

    /// Records a received message, and returns whether it completes a batch.
    pub fn record(&self, checker: &Mutex<SequenceChecker>, message: &Message, text: &str) -> bool {
        let number = match text.len() {
            ..DIGIT_COUNT => message.property_as::<i64>("number").unwrap().unwrap() as u64,
            _ => SequenceText::parse_number(text),
        };
        let mut checker = checker.lock().unwrap();
        checker.record(number);
        if self.received.fetch_add(1, Ordering::Relaxed) + 1 == self.deliveries {
            self.finished.set(()).unwrap();
        }
        checker.count().is_multiple_of(BATCH_SIZE)
    }

    /// Consumers exit with an error when their connection closes. Panics if the flow is not
    /// finished.
    pub fn check_consumer_exit(&self, result: nookmq::Result<()>) {
        assert!(self.finished.get().is_some(), "a consumer stopped early: {result:?}");
    }

    fn assert_complete(&self) {
        let checkers: Vec<_> = self
            .checkers
            .lock()
            .unwrap()
            .iter()
            .map(|checker| std::mem::take(&mut *checker.lock().unwrap()))
            .collect();
        let group_size = if self.flow.subscribers.is_some() { 1 } else { checkers.len() };
        checkers
            .chunks(group_size)
            .for_each(|group| SequenceChecker::assert_complete(group, self.count));
    }
}

/// The state of one producer thread or task in a flow.
pub struct ProducerState {
    progress: Arc<Progress>,
    pub producers: Vec<Producer>,
    property_names: Vec<String>,
    sequence_text: SequenceText,
    next_number: u64,
    sent_count: u64,
}

impl ProducerState {
    fn new(
        progress: &Arc<Progress>,
        factory: &ConnectionFactory,
        destinations: &[Destination],
        index: u64,
    ) -> Self {
        let flow = progress.flow;
        let session = factory
            .create_session(if flow.batched_sends { AckMode::Transacted } else { AckMode::Auto })
            .unwrap();
        Self {
            progress: progress.clone(),
            producers: destinations
                .iter()
                .map(|destination| session.create_producer(destination).unwrap())
                .collect(),
            property_names: (0..flow.properties).map(|index| format!("colour{index}")).collect(),
            sequence_text: SequenceText::new(flow.body),
            next_number: index,
            sent_count: 0,
        }
    }

    /// Returns the index of the next producer and its message, with a body created by `encode`.
    pub fn create_next_message(
        &mut self,
        encode: impl FnOnce(&str) -> Message,
    ) -> Option<(usize, Message)> {
        let (flow, number) = (&self.progress.flow, self.next_number);
        if number >= self.progress.count {
            return None;
        }
        self.next_number += flow.threads;
        self.sent_count += 1;
        let mut message = match flow.body {
            ..DIGIT_COUNT => encode("").with_property("number", number as i64),
            _ => encode(self.sequence_text.format_text(number)),
        };
        self.property_names.iter().for_each(|name| message.set_property(name, "blue"));
        if flow.mixed_priorities {
            message = message.with_priority((number % PRIORITIES) as u8);
        }
        if let Some(time_to_live) = flow.time_to_live {
            message = message.with_time_to_live(time_to_live);
        }
        if let Some(delay) = flow.delay {
            message = message.with_delay(delay);
        }
        Some((number as usize % self.producers.len(), message))
    }

    pub fn must_commit(&self) -> bool {
        let Progress { flow, count, .. } = &*self.progress;
        flow.batched_sends
            && (self.sent_count.is_multiple_of(flow.get_commit_batch_size())
                || self.next_number >= *count)
    }

    /// Whether the producer must wait, after a send and any commit, for the queue to shrink.
    pub fn is_at_depth(&self) -> bool {
        let Progress { flow, received, count, filled, .. } = &*self.progress;
        let Some(depth) = flow.depth.filter(|depth| self.sent_count >= *depth) else {
            return false;
        };
        filled.get_or_init(|| ());
        let all_visible = !flow.batched_sends || self.must_commit();
        all_visible
            && self.sent_count < *count
            && self.sent_count - received.load(Ordering::Relaxed) >= depth
    }
}
