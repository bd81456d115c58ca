//! Tests that count the entries and consumers that a workload visits. Each workload has `COUNT`
//! operations on a queue of that size, so a cost that is linear in the size exceeds the limit.

use std::cell::Cell;

use crate::{
    AckMode, Broker, ConnectionFactory, Consumer, ManualClock, Message, Policy, Queue, Session,
};

const COUNT: usize = 400;
const MAX_VISITS_PER_OPERATION: usize = 30;

thread_local! {
    pub(super) static VISIT_COUNT: Cell<usize> = const { Cell::new(0) };
}

struct ScalingFixture {
    broker: Broker,
    queue: Queue,
    sender: Session,
}

impl ScalingFixture {
    fn new() -> Self {
        Self::with_clock(&ManualClock::new())
    }

    fn with_clock(clock: &ManualClock) -> Self {
        let policy = Policy::new().max_deliveries(u32::MAX);
        let broker = Broker::builder().clock(clock).policy(">", policy).in_memory().unwrap();
        let sender = ConnectionFactory::new(&broker).create_session(AckMode::Auto).unwrap();
        Self { broker, queue: Queue::new("work").unwrap(), sender }
    }

    fn send_message(&self, message: Message) {
        self.sender.send(&self.queue, message).unwrap();
    }

    fn create_consumer(&self, selector: &str) -> Consumer {
        let session =
            ConnectionFactory::new(&self.broker).create_session(AckMode::Individual).unwrap();
        session.consumer(&self.queue).selector(selector).create().unwrap()
    }
}

#[track_caller]
fn assert_constant_cost(operation: impl FnMut(usize)) {
    VISIT_COUNT.set(0);
    (0..COUNT).for_each(operation);
    let visit_count = VISIT_COUNT.get();
    assert!(
        visit_count <= COUNT * MAX_VISITS_PER_OPERATION,
        "{visit_count} visits in {COUNT} operations"
    );
}

/// Returns a pending receive of `consumer`.
#[cfg(feature = "async")]
fn start_receive(
    consumer: &Consumer,
) -> std::pin::Pin<Box<impl Future<Output = crate::Result<crate::Delivery>>>> {
    let mut receive = Box::pin(consumer.receive_async());
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    assert!(receive.as_mut().poll(&mut context).is_pending());
    receive
}

#[cfg(feature = "async")]
#[test]
fn receive_from_owned_group_does_not_visit_idle_receivers() {
    let fixture = ScalingFixture::new();
    let owner = fixture.create_consumer("");
    for _ in 0..=COUNT {
        fixture.send_message(Message::empty().with_group("g"));
    }
    owner.receive().unwrap().acknowledge().unwrap();
    let consumers = Vec::from_iter((0..COUNT).map(|_| fixture.create_consumer("")));
    let _receives = Vec::from_iter(consumers.iter().map(start_receive));
    assert_constant_cost(|_| owner.receive().unwrap().acknowledge().unwrap());
}

#[cfg(feature = "async")]
#[test]
fn reply_visits_only_consumer_with_its_correlation_id() {
    let fixture = ScalingFixture::new();
    let consumers = Vec::from_iter(
        (0..COUNT).map(|id| fixture.create_consumer(&format!("JMSCorrelationID = '{id}'"))),
    );
    let mut receives = Vec::from_iter(consumers.iter().map(start_receive));
    assert_constant_cost(|id| {
        fixture.send_message(Message::empty().with_correlation_id(id.to_string()))
    });
    assert_constant_cost(|_| {
        let delivery = futures_lite::future::block_on(receives.pop().unwrap()).unwrap();
        assert_eq!(delivery.correlation_id(), Some(receives.len().to_string().as_str()));
        delivery.acknowledge().unwrap();
    });
}

#[test]
fn closing_large_group_does_not_visit_its_members() {
    for selector in ["", "x IS NULL"] {
        let fixture = ScalingFixture::new();
        for _ in 0..2 * COUNT {
            fixture.send_message(Message::empty().with_group("g").with_group_sequence(-1));
        }
        let idle = fixture.create_consumer("x = 1");
        assert!(idle.try_receive().unwrap().is_none());
        let consumer = fixture.create_consumer(selector);
        assert_constant_cost(|_| {
            consumer.receive().unwrap().acknowledge().unwrap();
            assert!(idle.try_receive().unwrap().is_none());
        });
    }
}

#[test]
fn retry_in_large_group_does_not_visit_its_members() {
    for selector in ["", "x IS NULL"] {
        let clock = ManualClock::new();
        let fixture = ScalingFixture::with_clock(&clock);
        for _ in 0..COUNT {
            fixture.send_message(Message::empty().with_group("g"));
        }
        drop(fixture.create_consumer("x = 1"));
        let consumer = fixture.create_consumer(selector);
        let delay = std::time::Duration::from_secs(1);
        assert_constant_cost(|_| {
            consumer.receive().unwrap().retry_after(delay).unwrap();
            assert!(consumer.try_receive().unwrap().is_none());
            clock.advance(delay);
        });
    }
}

#[test]
fn statistics_and_new_selector_consumer_do_not_visit_every_unit() {
    let fixture = ScalingFixture::new();
    for unit in 0..2 * COUNT {
        fixture.send_message(Message::empty().with_unit_of_order(unit.to_string()));
    }
    assert_constant_cost(|_| {
        assert!(fixture.broker.queue_stats(&fixture.queue).unwrap().oldest_age.is_some())
    });
    assert_constant_cost(|_| {
        fixture.create_consumer("x IS NULL").receive().unwrap().acknowledge().unwrap()
    });
}
