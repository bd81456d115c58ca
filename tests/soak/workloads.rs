//! The workload threads. Each repeats one short workload, which creates and drops its own handles.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nookmq::{
    AckMode, ConnectionFactory, Consumer, Delivery, DeliveryMode, Error, Message, Queue, Result,
    Session, Topic,
};

use crate::SOAK_TIMEOUT;
use crate::delivery_tracker::{DeliveryTracker, get_message_number};

/// The interval between one sender's messages, which limits the send rate.
const SEND_INTERVAL: Duration = Duration::from_millis(2);
const POLL_TIMEOUT: Duration = Duration::from_millis(20);

pub struct SoakContext {
    factory: ConnectionFactory,
    pub tracker: DeliveryTracker,
    pub is_sending: AtomicBool,
    pub is_receiving: AtomicBool,
    name_count: AtomicU64,
    event_count: AtomicU64,
}

impl SoakContext {
    pub fn new(factory: ConnectionFactory) -> Self {
        let (tracker, name_count, event_count) = Default::default();
        Self {
            factory,
            tracker,
            is_sending: true.into(),
            is_receiving: true.into(),
            name_count,
            event_count,
        }
    }

    fn generate_name(&self) -> String {
        format!("name-{}", self.name_count.fetch_add(1, Ordering::Relaxed))
    }

    fn create_session(&self, mode: AckMode) -> Result<Session> {
        self.factory.create_session(mode)
    }

    fn create_consumer(&self, mode: AckMode, queue: &str) -> Result<Consumer> {
        self.create_session(mode)?.create_consumer(Queue::new(queue)?)
    }

    fn create_durable_subscriber(&self) -> Result<Consumer> {
        self.create_session(AckMode::Client)?
            .consumer(Topic::new("events.>")?)
            .shared_durable("audit")
            .create()
    }
}

type WorkloadFn = fn(&Arc<SoakContext>) -> Result<()>;

/// Starts the workloads, and returns the sender threads and the receiver threads.
pub fn start_workloads(context: &Arc<SoakContext>) -> (Vec<JoinHandle<()>>, Vec<JoinHandle<()>>) {
    context.create_durable_subscriber().unwrap();
    let spawn = |workloads: &[WorkloadFn], get_run_flag: fn(&SoakContext) -> &AtomicBool| {
        let spawn_workload = |&workload: &WorkloadFn| {
            let context = context.clone();
            thread::spawn(move || {
                while get_run_flag(&context).load(Ordering::Relaxed) {
                    workload(&context).unwrap();
                }
            })
        };
        workloads.iter().map(spawn_workload).collect()
    };
    let senders =
        [send_unit, send_group, publish_events, send_request, send_and_receive_on_new_queue];
    let receivers = [
        forward_orders,
        forward_orders,
        receive_orders_individually,
        receive_orders_in_batches,
        drain_output_queues,
        receive_durable_events,
        run_short_lived_subscriber,
        serve_requests,
    ];
    (
        spawn(&senders, |context| &context.is_sending),
        spawn(&receivers, |context| &context.is_receiving),
    )
}

fn sample_one_in(denominator: u32) -> bool {
    fastrand::u32(..denominator) == 0
}

fn randomize_headers(message: Message) -> Message {
    let message = message.with_priority(fastrand::u8(..10));
    match fastrand::u8(..20) {
        0 => message.with_delay(SEND_INTERVAL),
        1 | 2 => message.with_delivery_mode(DeliveryMode::NonPersistent),
        _ => message,
    }
}

fn send_unit(context: &Arc<SoakContext>) -> Result<()> {
    let (session, unit, mut last_committed) =
        (context.create_session(AckMode::Transacted)?, context.generate_name(), None);
    for _ in 0..4 {
        let mut numbers = Vec::new();
        for _ in 0..fastrand::u8(1..5) {
            let message =
                context.tracker.create_message(numbers.last().copied().or(last_committed));
            numbers.push(get_message_number(&message));
            session.send(
                Queue::new("orders")?,
                randomize_headers(message).with_unit_of_order(&unit),
            )?;
            thread::sleep(SEND_INTERVAL);
        }
        if !sample_one_in(5) {
            session.commit()?;
            last_committed = numbers.pop();
            continue;
        }
        numbers.into_iter().for_each(|number| context.tracker.cancel_message(number));
        if fastrand::bool() {
            return Ok(());
        }
        session.rollback()?;
    }
    Ok(())
}

fn send_group(context: &Arc<SoakContext>) -> Result<()> {
    let (producer, group) = (
        context.create_session(AckMode::Auto)?.create_producer(Queue::new("orders")?)?,
        context.generate_name(),
    );
    for _ in 0..8 {
        let message = randomize_headers(context.tracker.create_message(None));
        match fastrand::u8(..8) {
            0 => drop(producer.send_pipelined(message.with_time_to_live(SEND_INTERVAL))?),
            1 => {
                let message = message.with_duplicate_key(context.generate_name());
                producer.send(message.clone())?;
                producer.send(message)?;
            }
            2 => _ = producer.send(message.with_group(&group).with_group_sequence(-1))?,
            _ => _ = producer.send(message.with_group(&group))?,
        }
        thread::sleep(SEND_INTERVAL);
    }
    Ok(())
}

/// Runs a transacted listener that forwards orders and often fails after sending.
fn forward_orders(context: &Arc<SoakContext>) -> Result<()> {
    let consumer = context.create_consumer(AckMode::Transacted, "orders")?;
    let (session, handler_context) = (consumer.session(), context.clone());
    let _listener = consumer.listen(move |order| {
        handler_context.tracker.record_delivery(order);
        session.send(Queue::new("shipped")?, order)?;
        match fastrand::u8(..40) {
            // Unlike `panic!`, this prints nothing.
            0..4 => resume_unwind(Box::new("intentional panic")),
            4..8 => Err("the handler failed".into()),
            8 => Ok(session.close()?),
            _ => Ok(()),
        }
    })?;
    thread::sleep(POLL_TIMEOUT * fastrand::u32(1..5));
    if sample_one_in(2) { consumer.session().connection().close() } else { Ok(()) }
}

fn receive_orders_individually(context: &Arc<SoakContext>) -> Result<()> {
    let selector = if sample_one_in(3) { "JMSPriority > 4" } else { "" };
    let consumer = context
        .create_session(AckMode::Individual)?
        .create_consumer_with_selector(Queue::new("orders")?, selector)?;
    for _ in 0..20 {
        let Some(order) = consumer.receive_timeout(POLL_TIMEOUT)? else {
            break;
        };
        context.tracker.record_delivery(&order);
        match fastrand::u8(..12) {
            0 => drop(order),
            1 => order.release()?,
            2 => order.retry_after(SEND_INTERVAL)?,
            3 => order.dead_letter("rejected")?,
            _ => order.acknowledge().map(|()| context.tracker.record_settlement(&order))?,
        }
    }
    Ok(())
}

/// Acknowledges in small batches, recovers, or drops the session with unsettled deliveries.
fn receive_batches(context: &SoakContext, consumer: &Consumer) -> Result<()> {
    let mut unsettled: Vec<Delivery> = Vec::new();
    for _ in 0..20 {
        let delivery = consumer.receive_timeout(POLL_TIMEOUT)?;
        let is_queue_empty = delivery.is_none();
        unsettled.extend(delivery.inspect(|delivery| context.tracker.record_delivery(delivery)));
        if sample_one_in(20) {
            consumer.session().recover()?;
            unsettled.clear();
        } else if let Some(previous) =
            unsettled.last().filter(|_| is_queue_empty || sample_one_in(3))
        {
            previous.acknowledge()?;
            unsettled.drain(..).for_each(|delivery| context.tracker.record_settlement(&delivery));
        }
    }
    Ok(())
}

fn receive_orders_in_batches(context: &Arc<SoakContext>) -> Result<()> {
    receive_batches(context, &context.create_consumer(AckMode::Client, "orders")?)
}

fn drain_output_queues(context: &Arc<SoakContext>) -> Result<()> {
    for (mode, queue) in [(AckMode::Auto, "shipped"), (AckMode::DupsOk, "DLQ.orders")] {
        let consumer = context.create_consumer(mode, queue)?;
        for _ in 0..100 {
            let Some(delivery) = consumer.receive_timeout(SEND_INTERVAL * 2)? else {
                break;
            };
            context.tracker.record_settlement(&delivery);
        }
    }
    Ok(())
}

fn publish_events(context: &Arc<SoakContext>) -> Result<()> {
    let producer = context
        .create_session(AckMode::Auto)?
        .create_producer(Topic::new(format!("events.{}", context.generate_name()))?)?;
    for _ in 0..10 {
        let event = context.event_count.fetch_add(1, Ordering::Relaxed).cast_signed();
        producer.send(context.tracker.create_message(None).with_property("event", event))?;
        thread::sleep(SEND_INTERVAL);
    }
    Ok(())
}

fn receive_durable_events(context: &Arc<SoakContext>) -> Result<()> {
    receive_batches(context, &context.create_durable_subscriber()?)
}

/// A short-lived subscriber must receive consecutive events.
fn run_short_lived_subscriber(context: &Arc<SoakContext>) -> Result<()> {
    let (session, name) = (context.create_session(AckMode::Auto)?, context.generate_name());
    let (builder, is_durable) = (session.consumer(Topic::new("events.*")?), sample_one_in(4));
    let consumer = match (is_durable, fastrand::bool()) {
        (true, _) => builder.shared_durable(&name),
        (false, true) => builder.shared(&name),
        (false, false) => builder.selector("event >= 0"),
    }
    .create()?;
    let mut previous = None;
    for _ in 0..5 {
        let Some(delivery) = consumer.receive_timeout(POLL_TIMEOUT)? else {
            break;
        };
        let event: i64 = delivery.property_as("event").unwrap().unwrap();
        assert_eq!(previous.replace(event).map_or(event, |previous| previous + 1), event);
    }
    drop(consumer);
    if is_durable { session.unsubscribe(&name) } else { Ok(()) }
}

/// Sends a request with a new temporary reply queue, and sometimes closes before the reply arrives.
fn send_request(context: &Arc<SoakContext>) -> Result<()> {
    let session = context.create_session(AckMode::Auto)?;
    let replies = session.create_temporary_queue()?;
    let request = context.tracker.create_message(None).with_reply_to(&replies);
    let request_number = get_message_number(&request);
    session.send(Queue::new("requests")?, request)?;
    if !sample_one_in(4) {
        let reply = session.create_consumer(&replies)?.receive_timeout(SOAK_TIMEOUT)?;
        assert_eq!(reply.as_deref().map(get_message_number), Some(request_number));
    }
    thread::sleep(SEND_INTERVAL * 2);
    Ok(())
}

fn serve_requests(context: &Arc<SoakContext>) -> Result<()> {
    let consumer = context.create_consumer(AckMode::Auto, "requests")?;
    while let Some(request) = consumer.receive_timeout(POLL_TIMEOUT)? {
        context.tracker.record_settlement(&request);
        match consumer.session().reply(&request, &request).map_err(Error::from) {
            Ok(_) | Err(Error::InvalidDestination { .. }) => {}
            Err(other) => return Err(other),
        }
    }
    Ok(())
}

fn send_and_receive_on_new_queue(context: &Arc<SoakContext>) -> Result<()> {
    let name = context.generate_name();
    context
        .create_session(AckMode::Auto)?
        .send(Queue::new(&name)?, context.tracker.create_message(None))?;
    let delivery = context.create_consumer(AckMode::Auto, &name)?.try_receive()?;
    context.tracker.record_settlement(&delivery.expect("the sent message was not delivered"));
    thread::sleep(SEND_INTERVAL * 2);
    Ok(())
}
