//! A seeded workload with a power loss, a crash or an I/O error injected into every disk operation.

use super::{create_queue, create_session, open_broker};
use crate::store::SimulatedDisk;
use crate::{
    AckMode, Backoff, Broker, BrokerSettings, Error, Message, Policy, QueueName, Result, Session,
    Topic,
};
use fastrand::Rng;
use std::time::Duration;

const OPERATION_COUNT: usize = 40;
const FIRST_QUEUE_INDEX: usize = 0;
const DEAD_LETTER_QUEUE_INDEX: usize = 2;
const SUBSCRIPTIONS: [(usize, &str); 2] = [(3, "first"), (4, "second")];
const QUEUES: [&str; 3] = ["a", "b", "DLQ.a"];

#[derive(Clone, Debug, PartialEq)]
struct ModelMessage {
    text: String,
    priority: u8,
    deliveries: u32,
}

/// The queues, then the subscriptions, each in the order of delivery.
type BrokerSnapshot = [Vec<ModelMessage>; 5];

fn enqueue_message(list: &mut Vec<ModelMessage>, message: ModelMessage) {
    list.insert(list.partition_point(|other| other.priority >= message.priority), message);
}

fn create_settings(seed: u64) -> BrokerSettings {
    let policy = Policy::new().backoff(Backoff::none()).max_deliveries(1000);
    let cache = if seed.is_multiple_of(2) { 0 } else { 1 << 20 };
    Broker::builder().segment_size(1024).cache_size(cache).policy(">", policy)
}

fn read_snapshot(seed: u64, disk: &SimulatedDisk) -> Result<BrokerSnapshot> {
    let broker = open_broker(create_settings(seed), disk)?;
    let queues = QUEUES.map(|name| QueueName::from(&create_queue(name)));
    let subscriptions = SUBSCRIPTIONS.map(|(_, name)| QueueName::durable(None, name));
    let mut state = BrokerSnapshot::default();
    for (list, name) in state.iter_mut().zip(queues.into_iter().chain(subscriptions)) {
        let browser = match broker.browse(name, "") {
            Err(Error::NotFound(_)) => continue,
            other => other?,
        };
        for message in browser {
            let message = message?;
            let (text, priority) = (message.as_text().unwrap().to_owned(), message.priority());
            list.push(ModelMessage { text, priority, deliveries: message.delivery_count() - 1 });
        }
    }
    Ok(state)
}

#[derive(PartialEq)]
enum DurabilityLevel {
    Written,
    Synced,
}

/// The expected state after each operation, and the last states that were written and synced.
struct DurabilityModel {
    history: Vec<BrokerSnapshot>,
    written_index: usize,
    synced_index: usize,
    rng: Rng,
}

impl DurabilityModel {
    fn get_latest_state(&self) -> BrokerSnapshot {
        self.history[self.history.len() - 1].clone()
    }

    /// A failed `operation` may or may not have taken effect. A successful one has `durability`.
    fn run_operation<T, E: Into<Error>>(
        &mut self,
        next: BrokerSnapshot,
        durability: DurabilityLevel,
        operation: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        self.history.push(next);
        let result = operation().map_err(Into::into)?;
        self.written_index = self.history.len() - 1;
        if durability == DurabilityLevel::Synced {
            self.synced_index = self.written_index;
        }
        Ok(result)
    }

    /// Sends to a queue or the topic, and adds the message to `next`.
    fn prepare_send<'a>(
        &mut self,
        session: &'a Session,
        next: &mut BrokerSnapshot,
    ) -> impl FnOnce() -> Result<()> + use<'a> {
        let (target, priority) = (self.rng.usize(..3), self.rng.u8(4..6));
        let text = format!("message {}", self.rng.u32(..));
        let message = Message::text(&text).with_priority(priority);
        let lists =
            if target < 2 { vec![target] } else { SUBSCRIPTIONS.map(|(list, _)| list).to_vec() };
        for list in lists {
            enqueue_message(
                &mut next[list],
                ModelMessage { text: text.clone(), priority, deliveries: 0 },
            );
        }
        move || {
            match target {
                0..2 => session.send(create_queue(QUEUES[target]), message)?,
                _ => session.send(Topic::new("news")?, message)?,
            };
            Ok(())
        }
    }

    fn run_random_operation(&mut self, broker: &Broker) -> Result<()> {
        let mut next = self.get_latest_state();
        let source = self.rng.usize(..next.len());
        if next[source].is_empty() || self.rng.u8(..5) == 0 {
            let session = create_session(broker, AckMode::Auto)?;
            let send = self.prepare_send(&session, &mut next);
            return self.run_operation(next, DurabilityLevel::Synced, send);
        }
        let modes = [AckMode::Auto, AckMode::Client, AckMode::Individual, AckMode::Transacted];
        let mode = modes[self.rng.usize(..modes.len())];
        let session = create_session(broker, mode)?;
        let consumer = match SUBSCRIPTIONS.iter().find(|(list, _)| *list == source) {
            Some((_, name)) => {
                session.consumer(Topic::new("news")?).shared_durable(*name).create()?
            }
            None => session.create_consumer(create_queue(QUEUES[source]))?,
        };
        let settles_individually = matches!(mode, AckMode::Auto | AckMode::Individual);
        let count = if settles_individually { 1 } else { next[source].len().min(2) };
        let mut deliveries = Vec::new();
        for index in 0..count {
            next[source][index].deliveries += 1;
            let expected = next[source][index].clone();
            if mode == AckMode::Auto {
                next[source].remove(index);
            }
            // Covers both the blocking and the non-blocking receive.
            let timeout = Duration::from_secs(60 * self.rng.u64(..2));
            let received = self.run_operation(next.clone(), DurabilityLevel::Written, || {
                consumer.receive_timeout(timeout)
            })?;
            let delivery = received.expect("the model expects a message");
            assert_eq!(
                (delivery.as_text(), delivery.delivery_count()),
                (Some(&*expected.text), expected.deliveries)
            );
            deliveries.push(delivery);
        }
        if mode == AckMode::Auto || self.rng.u8(..4) == 0 {
            drop(deliveries);
            return session.close();
        }
        let settled: Vec<_> = next[source].drain(..count).collect();
        match mode {
            AckMode::Transacted => {
                (0..self.rng.u8(..3)).try_for_each(|_| self.prepare_send(&session, &mut next)())?;
                self.run_operation(next, DurabilityLevel::Synced, || session.commit())
            }
            AckMode::Individual if source == FIRST_QUEUE_INDEX => {
                enqueue_message(
                    &mut next[DEAD_LETTER_QUEUE_INDEX],
                    ModelMessage { deliveries: 0, ..settled[0].clone() },
                );
                self.run_operation(next, DurabilityLevel::Synced, || {
                    deliveries[0].dead_letter("bad")
                })
            }
            _ => self.run_operation(next, DurabilityLevel::Synced, || deliveries[0].acknowledge()),
        }
    }

    /// Runs the workload until the first error, with one restart in the middle.
    fn run_workload(seed: u64, disk: &SimulatedDisk) -> (Self, Result<()>) {
        let rng = Rng::with_seed(seed);
        let mut model = Self {
            history: vec![BrokerSnapshot::default()],
            written_index: 0,
            synced_index: 0,
            rng,
        };
        let result = (0..2).try_for_each(|_| {
            let broker = open_broker(create_settings(seed), disk)?;
            for (_, name) in SUBSCRIPTIONS {
                create_session(&broker, AckMode::Auto)?
                    .consumer(Topic::new("news")?)
                    .shared_durable(name)
                    .create()?;
            }
            (0..OPERATION_COUNT / 2).try_for_each(|_| model.run_random_operation(&broker))?;
            model
                .run_operation(model.get_latest_state(), DurabilityLevel::Synced, || broker.close())
        });
        (model, result)
    }

    fn check_recovered_state(
        &self,
        seed: u64,
        disk: &SimulatedDisk,
        min_history_index: usize,
    ) -> Result<(), String> {
        let found = read_snapshot(seed, disk).map_err(|error| error.to_string())?;
        let allowed = &self.history[min_history_index..];
        if allowed.contains(&found) {
            Ok(())
        } else {
            Err(format!("expected one of {allowed:?}, got {found:?}"))
        }
    }
}

/// `inject_fault` makes the disk operation with the given index fail. Background jobs vary the
/// operation count, so the loop continues until a run ends before that index.
fn inject_fault_at_every_operation(
    seed: u64,
    inject_fault: impl Fn(&SimulatedDisk, u64),
) -> Result<(), String> {
    for operation_index in 0.. {
        let disk = SimulatedDisk::new();
        inject_fault(&disk, operation_index);
        let (model, result) = DurabilityModel::run_workload(seed, &disk);
        let add_context = |error| format!("seed {seed}, operation {operation_index}: {error}");
        model
            .check_recovered_state(seed, &disk.clone_after_crash(), model.written_index)
            .map_err(add_context)?;
        for loss_seed in [0, operation_index + 1] {
            model
                .check_recovered_state(
                    seed,
                    &disk.clone_after_power_loss(loss_seed),
                    model.synced_index,
                )
                .map_err(add_context)?;
        }
        if disk.operation_count() <= operation_index {
            return result.map_err(|error| add_context(error.to_string()));
        }
        if let Err(error) = result {
            assert!(error.to_string().contains("simulated"), "the error omits its cause: {error}");
        }
    }
    unreachable!()
}

#[test]
fn power_loss_or_crash_at_any_operation_preserves_durability() {
    for seed in SimulatedDisk::get_test_seeds() {
        inject_fault_at_every_operation(seed, SimulatedDisk::inject_power_loss_at).unwrap();
    }
}

#[test]
fn failure_of_any_write_or_sync_preserves_durability() {
    for seed in SimulatedDisk::get_test_seeds() {
        inject_fault_at_every_operation(seed, SimulatedDisk::inject_failure_at).unwrap();
    }
}

#[test]
fn power_loss_without_log_syncs_violates_durability() {
    let result = inject_fault_at_every_operation(0, |disk, operation_index| {
        disk.ignore_syncs_of(".journal");
        disk.inject_power_loss_at(operation_index);
    });
    assert!(result.is_err());
}
