//! Statistics of queues and of the broker.

use std::sync::Arc;
use std::time::Duration;

use crate::broker::dispatch::Entry;
use crate::broker::engine::Engine;
use crate::broker::queue::{Counts, QueueShared};
use crate::error::Result;
use crate::names::{Destination, QueueName};

/// The state of one queue or subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct QueueStats {
    /// The name of the queue or subscription.
    pub name: QueueName,
    /// The queue itself, or the subscription's topic.
    pub destination: Destination,
    /// Messages that a consumer could receive now.
    pub ready: u64,
    /// Messages that wait behind another message of their unit or group, or for their move to a
    /// dead-letter queue.
    pub blocked: u64,
    /// Messages that wait for their delivery time, or for a retry.
    pub delayed: u64,
    /// Messages that have been delivered and not yet settled.
    pub in_flight: u64,
    /// The total size of all these messages, in bytes.
    pub bytes: u64,
    /// The memory that counts towards its limit, including capacity reserved by open transactions and
    /// the queue's dead letters.
    pub memory: u64,
    /// The longest time that a message has waited since its send or the end of its delay. Messages
    /// in flight and messages that are still delayed are excluded.
    #[cfg_attr(
        feature = "serde",
        serde(serialize_with = "crate::message::serialization::as_seconds")
    )]
    pub oldest_age: Option<Duration>,
    /// Open consumers.
    pub consumers: u64,
    /// Receives, listeners, streams and watches that are blocked waiting for a message.
    pub waiting_consumers: u64,
    /// Sends that are waiting for capacity in this queue.
    pub waiting_senders: u64,
    /// Whether delivery is paused.
    pub paused: bool,
    /// The message counters.
    pub counts: Counts,
}

impl QueueStats {
    /// Returns the number of messages in the queue: ready, blocked, delayed and in flight.
    pub fn depth(&self) -> u64 {
        self.ready + self.blocked + self.delayed + self.in_flight
    }
}

/// The state of a whole broker.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct BrokerStats {
    /// Every queue and subscription, in the order of their names.
    pub queues: Vec<QueueStats>,
    /// The memory that counts towards the broker's limit.
    pub memory: u64,
    /// The counts of all queues, including those that have been removed.
    pub counts: Counts,
}

pub(crate) fn get_queue_stats(engine: &Arc<Engine>, name: &QueueName) -> Result<QueueStats> {
    Ok(collect_stats(engine, &*engine.lease_queue(name)?))
}

pub(crate) fn get_broker_stats(engine: &Arc<Engine>) -> Result<BrokerStats> {
    engine.check_open()?;
    let queues = engine.registry.list_queues();
    let stats = queues.iter().map(|queue| collect_stats(engine, queue)).collect();
    let unused_bytes =
        queues.iter().map(|queue| queue.get_used_capacity(&queue.state.lock()).1).sum();
    let mut queues: Vec<QueueStats> = stats;
    queues.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(BrokerStats {
        memory: engine.budget.get_reserved_bytes().saturating_sub(unused_bytes),
        queues,
        counts: engine.registry.sum_counts(),
    })
}

pub(super) fn collect_stats(engine: &Arc<Engine>, queue: &Arc<QueueShared>) -> QueueStats {
    engine.process_all_deadlines(queue);
    engine.process_deferred_moves();
    let oldest_age = get_oldest_age(engine, queue);
    engine.drain_and_update_queue(queue, |state| {
        let counts = state.backlog.count_messages();
        QueueStats {
            name: queue.name.clone(),
            destination: queue.destination.clone(),
            ready: counts.ready as u64,
            blocked: (counts.blocked + state.detached.moving_count) as u64,
            delayed: counts.delayed as u64,
            in_flight: counts.in_flight as u64,
            bytes: state.message_bytes,
            memory: queue.get_used_capacity(state).0.bytes,
            oldest_age,
            consumers: counts.consumers as u64,
            waiting_consumers: state.blocked_consumer_count() as u64,
            waiting_senders: state.senders.len() as u64,
            paused: state.backlog.is_paused,
            counts: state.counts,
        }
    })
}

fn get_oldest_age(engine: &Arc<Engine>, queue: &Arc<QueueShared>) -> Option<Duration> {
    let entries = engine.update_queue(queue, |state| state.backlog.find_longest_waiting_entries());
    let get_available_millis = |entry: &Entry| {
        let message = engine.read_message(queue, entry).ok()??;
        Some(message.timestamp_millis().saturating_add(message.delay_millis()))
    };
    let available_millis = entries.iter().flatten().filter_map(get_available_millis).min()?;
    Some(Duration::from_millis(engine.clock.get_unix_millis().saturating_sub(available_millis)))
}
