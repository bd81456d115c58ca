//! Runs a [`Flow`](super::flow::Flow) through each of nookmq's send and receive interfaces.

use super::flow::{ProducerState, Progress};
use super::sequence::SequenceChecker;
use nookmq::{
    AckMode, Connection, ConnectionFactory, Consumer, Delivery, Destination, Job, Listener,
    Message, Outcome, TypedConsumer, WorkerPool,
};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interface {
    Blocking,
    Listener,
    Async,
    /// Blocking calls, with JSON bodies.
    Typed,
    /// Worker threads.
    Pool,
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The threads, tasks and handles that a flow has started.
#[derive(Default)]
pub struct FlowHandles {
    threads: Vec<JoinHandle<()>>,
    tasks: JoinSet<()>,
    listeners: Vec<Listener>,
    pools: Vec<WorkerPool>,
    connection: Option<Connection>,
    runtime: Option<Runtime>,
}

impl FlowHandles {
    fn spawn_task(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        let runtime = self.runtime.get_or_insert_with(|| Runtime::new().unwrap());
        self.tasks.spawn_on(task, runtime.handle());
    }

    /// Spawns a thread that receives from the consumers in round-robin order, matching the sends.
    fn spawn_round_robin_receiver<C: Send + 'static>(
        &mut self,
        receivers: impl Iterator<Item = (C, Receiver)>,
        receive: impl Fn(&Receiver, &C) -> nookmq::Result<()> + Send + 'static,
    ) {
        let receivers: Vec<_> = receivers.collect();
        self.threads.push(thread::spawn(move || {
            let result = receivers
                .iter()
                .cycle()
                .try_for_each(|(consumer, receiver)| receive(receiver, consumer));
            receivers[0].1.progress.check_consumer_exit(result);
        }));
    }

    pub fn stop(self) {
        self.connection.iter().for_each(|connection| connection.close().unwrap());
        self.pools.into_iter().for_each(|pool| _ = pool.drain(Duration::from_secs(10)).unwrap());
        self.threads.into_iter().for_each(|thread| thread.join().unwrap());
        if let Some(runtime) = self.runtime {
            runtime.block_on(self.tasks.join_all());
        }
    }
}

impl Interface {
    pub const ALL: [Self; 5] =
        [Self::Blocking, Self::Listener, Self::Async, Self::Typed, Self::Pool];

    /// Returns the supported acknowledgement modes, the default first.
    pub fn modes(self) -> &'static [AckMode] {
        use AckMode::{Auto, Client, DupsOk, Individual, Transacted};
        match self {
            Self::Pool => &[Individual, Transacted],
            _ => &[Auto, DupsOk, Client, Individual, Transacted],
        }
    }

    /// Starts a consumer of each source for each thread of the flow.
    pub fn start_consumers(
        self,
        progress: &Arc<Progress>,
        factory: &ConnectionFactory,
        sources: &[Destination],
        handles: &mut FlowHandles,
    ) {
        let flow = progress.flow;
        if self == Self::Pool {
            return handles.pools.extend(
                sources.iter().map(|source| start_pool(Receiver::new(progress), factory, source)),
            );
        }
        let connection = factory.create_connection().unwrap();
        for _ in 0..flow.threads {
            let session = connection.create_session(flow.mode).unwrap();
            let receivers = sources
                .iter()
                .map(|source| (session.create_consumer(source).unwrap(), Receiver::new(progress)));
            match self {
                Self::Listener => {
                    handles.listeners.extend(receivers.map(|(consumer, receiver)| {
                        consumer
                            .listen(move |delivery| Ok(receiver.handle_delivery(delivery)?))
                            .unwrap()
                    }))
                }
                Self::Async => receivers.for_each(|(consumer, receiver)| {
                    handles.spawn_task(async move {
                        receiver
                            .progress
                            .check_consumer_exit(receiver.receive_async(&consumer).await)
                    });
                }),
                Self::Typed => handles.spawn_round_robin_receiver(
                    receivers.map(|(consumer, receiver)| (consumer.typed(), receiver)),
                    Receiver::receive_typed,
                ),
                _ => handles.spawn_round_robin_receiver(receivers, Receiver::receive),
            }
        }
        connection.start().unwrap();
        handles.connection = Some(connection);
    }

    pub fn start_producers(self, senders: Vec<ProducerState>, handles: &mut FlowHandles) {
        let encode: fn(&str) -> Message = match self {
            Self::Typed => |text| Message::json(&Order { text }).unwrap(),
            _ => |text| Message::text(text),
        };
        for producer_state in senders {
            match self {
                Self::Async => handles.spawn_task(send_messages_async(producer_state)),
                _ => handles
                    .threads
                    .push(thread::spawn(move || send_messages(producer_state, encode))),
            }
        }
    }
}

/// A typed body.
#[derive(Serialize, Deserialize)]
pub struct Order<S> {
    pub text: S,
}

fn start_pool(receiver: Receiver, factory: &ConnectionFactory, source: &Destination) -> WorkerPool {
    let flow = receiver.progress.flow;
    let mut workers = factory.workers(source).concurrency(flow.threads as usize);
    if flow.mode == AckMode::Transacted {
        workers = workers.transacted();
    }
    let handler = move |job: Job| {
        receiver.record_text(&job);
        Ok(Outcome::Done)
    };
    workers.start(handler).unwrap()
}

fn send_messages(mut producer_state: ProducerState, encode: fn(&str) -> Message) {
    let session = producer_state.producers[0].session();
    while let Some((index, message)) = producer_state.create_next_message(encode) {
        producer_state.producers[index].send(message).unwrap();
        if producer_state.must_commit() {
            session.commit().unwrap();
        }
        while producer_state.is_at_depth() {
            thread::yield_now();
        }
    }
}

async fn send_messages_async(mut producer_state: ProducerState) {
    let session = producer_state.producers[0].session();
    while let Some((index, message)) =
        producer_state.create_next_message(|text| Message::text(text))
    {
        producer_state.producers[index].send_async(message).await.unwrap();
        if producer_state.must_commit() {
            session.commit_async().await.unwrap();
        }
        while producer_state.is_at_depth() {
            // Also yield the thread, as `send_messages` does: an I/O thread or a remote broker may
            // need the core.
            thread::yield_now();
            tokio::task::yield_now().await;
        }
    }
}

/// The call that settles a received message.
enum SettleAction {
    None,
    Acknowledge,
    Commit,
}

impl SettleAction {
    fn apply(self, delivery: &Delivery, consumer: &Consumer) -> nookmq::Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Acknowledge => delivery.acknowledge(),
            Self::Commit => Ok(consumer.session().commit()?),
        }
    }
}

/// Records one consumer's messages, and settles them according to the flow's mode.
struct Receiver {
    progress: Arc<Progress>,
    checker: Arc<Mutex<SequenceChecker>>,
}

impl Receiver {
    fn new(progress: &Arc<Progress>) -> Self {
        Self { progress: progress.clone(), checker: progress.create_checker() }
    }

    fn record(&self, message: &Message, text: &str) -> SettleAction {
        match (self.progress.flow.mode, self.progress.record(&self.checker, message, text)) {
            (AckMode::Individual, _) | (AckMode::Client, true) => SettleAction::Acknowledge,
            (AckMode::Transacted, true) => SettleAction::Commit,
            _ => SettleAction::None,
        }
    }

    fn record_text(&self, message: &Message) -> SettleAction {
        self.record(message, message.as_text().expect("the body must be text"))
    }

    fn receive(&self, consumer: &Consumer) -> nookmq::Result<()> {
        let delivery = consumer.receive()?;
        self.record_text(&delivery).apply(&delivery, consumer)
    }

    fn receive_typed(&self, consumer: &TypedConsumer<Order<String>>) -> nookmq::Result<()> {
        let delivery = consumer.receive()?;
        self.record(&delivery, &delivery.value().text).apply(&delivery, consumer.untyped())
    }

    /// Outside client mode, returning settles the message.
    fn handle_delivery(&self, delivery: &Delivery) -> nookmq::Result<()> {
        match self.record_text(delivery) {
            SettleAction::Acknowledge if self.progress.flow.mode == AckMode::Client => {
                delivery.acknowledge()
            }
            _ => Ok(()),
        }
    }

    async fn receive_async(&self, consumer: &Consumer) -> nookmq::Result<()> {
        loop {
            let delivery = consumer.receive_async().await?;
            match self.record_text(&delivery) {
                SettleAction::None => {}
                SettleAction::Acknowledge => delivery.acknowledge_async().await?,
                SettleAction::Commit => consumer.session().commit_async().await?,
            }
        }
    }
}
