//! Asserts allocation counts on the hot path, which detects regressions without timing.

use nookmq::{
    AckMode, Broker, ConnectionFactory, Consumer, Destination, Message, Producer, Queue, Session,
    Topic,
};
use std::time::Duration;

const BATCH_SIZE: u64 = 50;
const BATCH_COUNT: u64 = 40;
const TEXT: &str = "A body of a hundred bytes, which is about the size of an order, a price or a job for a worker.......";

fn create_message() -> Message {
    Message::text(TEXT).with_property("colour", "blue")
}

/// Returns this thread's mean allocation count per call of `run_batch`, after a warm-up that grows
/// buffers and tables.
fn measure_mean_allocations(mut run_batch: impl FnMut()) -> f64 {
    let mut run = || (0..BATCH_COUNT).for_each(|_| run_batch());
    run();
    allocation_counter::measure(run).count_total as f64 / BATCH_COUNT as f64
}

struct AllocationFixture {
    session: Session,
    producer: Producer,
    consumers: Vec<Consumer>,
}

impl AllocationFixture {
    fn new(
        broker: &Broker,
        mode: AckMode,
        destination: impl AsRef<Destination>,
        selectors: &[&str],
    ) -> Self {
        let session = ConnectionFactory::new(broker).create_session(mode).unwrap();
        let consumer =
            |selector| session.create_consumer_with_selector(&destination, selector).unwrap();
        let consumers = selectors.iter().map(consumer).collect();
        Self { producer: session.create_producer(&destination).unwrap(), consumers, session }
    }

    fn with_queue(mode: AckMode) -> Self {
        Self::new(&Broker::in_memory(), mode, Queue::new("jobs").unwrap(), &[""])
    }

    /// Returns the allocation count for sending, receiving and settling `BATCH_SIZE` messages.
    fn measure_batch_allocations(&self, create_message: impl Fn() -> Message) -> f64 {
        let mode = self.session.ack_mode();
        let commit = || (mode == AckMode::Transacted).then(|| self.session.commit().unwrap());
        measure_mean_allocations(|| {
            for _ in 0..BATCH_SIZE {
                self.producer.send(create_message()).unwrap();
            }
            commit();
            for consumer in (0..BATCH_SIZE).flat_map(|_| &self.consumers) {
                let delivery =
                    consumer.try_receive().unwrap().expect("a sent message was not delivered");
                assert_eq!(delivery.as_text(), Some(TEXT));
                if matches!(mode, AckMode::Client | AckMode::Individual) {
                    delivery.acknowledge().unwrap();
                }
            }
            commit();
        })
    }
}

#[track_caller]
fn assert_at_most(allocations: f64, max_allocations: f64) {
    assert!(
        allocations <= max_allocations,
        "{allocations} allocations for {BATCH_SIZE} messages, expected at most {max_allocations}"
    );
}

#[test]
fn allocation_counter_detects_allocation() {
    assert_eq!(measure_mean_allocations(|| drop(std::hint::black_box(TEXT.to_owned()))), 1.0);
}

#[test]
fn auto_acknowledgement_does_not_allocate() {
    assert_at_most(
        AllocationFixture::with_queue(AckMode::Auto).measure_batch_allocations(create_message),
        0.0,
    );
    assert_at_most(
        AllocationFixture::with_queue(AckMode::DupsOk).measure_batch_allocations(create_message),
        0.0,
    );
}

#[test]
fn client_acknowledgement_does_not_allocate() {
    assert_at_most(
        AllocationFixture::with_queue(AckMode::Client).measure_batch_allocations(create_message),
        0.0,
    );
}

#[test]
fn individual_acknowledgement_does_not_allocate() {
    assert_at_most(
        AllocationFixture::with_queue(AckMode::Individual)
            .measure_batch_allocations(create_message),
        0.0,
    );
}

#[test]
fn transaction_stays_within_allocation_limit() {
    assert_at_most(
        AllocationFixture::with_queue(AckMode::Transacted)
            .measure_batch_allocations(create_message),
        7.0,
    );
}

#[test]
fn selector_does_not_allocate() {
    let fixture = AllocationFixture::new(
        &Broker::in_memory(),
        AckMode::Auto,
        Queue::new("jobs").unwrap(),
        &["colour LIKE 'b%'"],
    );
    assert_at_most(fixture.measure_batch_allocations(create_message), 0.0);
}

#[test]
fn publish_allocates_once_for_all_subscribers() {
    let selectors = ["", "", "colour = 'blue'", "colour <> 'red'"];
    let fixture = AllocationFixture::new(
        &Broker::in_memory(),
        AckMode::Auto,
        Topic::new("prices").unwrap(),
        &selectors,
    );
    assert_at_most(fixture.measure_batch_allocations(create_message), 50.0);
}

#[test]
fn unit_of_order_does_not_allocate() {
    let create_unit_message = || create_message().with_unit_of_order("customer-1");
    assert_at_most(
        AllocationFixture::with_queue(AckMode::Client)
            .measure_batch_allocations(create_unit_message),
        0.0,
    );
}

#[test]
fn priority_and_expiry_do_not_allocate() {
    let create_urgent_message =
        || create_message().with_priority(9).with_time_to_live(Duration::from_secs(3600));
    assert_at_most(
        AllocationFixture::with_queue(AckMode::Auto)
            .measure_batch_allocations(create_urgent_message),
        0.0,
    );
}

#[test]
fn polling_empty_queue_does_not_allocate() {
    let fixture = AllocationFixture::with_queue(AckMode::Auto);
    assert_at_most(
        measure_mean_allocations(|| assert!(fixture.consumers[0].try_receive().unwrap().is_none())),
        0.0,
    );
}

#[test]
fn persistent_transaction_stays_within_allocation_limit() {
    let directory = tempfile::tempdir().unwrap();
    let fixture = AllocationFixture::new(
        &Broker::open(&directory).unwrap(),
        AckMode::Transacted,
        Queue::new("jobs").unwrap(),
        &[""],
    );
    // The journal's index and buffers grow occasionally, and this thread creates the next segment
    // if maintenance lags. The minimum of several runs excludes both.
    let runs = (0..5).map(|_| fixture.measure_batch_allocations(create_message));
    assert_at_most(runs.fold(f64::MAX, f64::min), 12.0);
}
