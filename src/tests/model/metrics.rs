//! Compares a broker's metrics with those of the reference broker.

use std::time::Duration;

use super::queue::{EntryStatus, ModelEntry, ModelQueue};
use super::reference::ReferenceBroker;
use crate::{Broker, QueueStats};

#[derive(Debug, Default, PartialEq)]
struct QueueMetrics {
    ready_or_blocked: u64,
    /// `None` if there are groups, since the number of ready messages in a group is unspecified.
    ready: Option<u64>,
    delayed: u64,
    in_flight: u64,
    consumers: u64,
    paused: bool,
    oldest_age: Option<Duration>,
    bytes: u64,
    uses_memory: bool,
}

impl QueueMetrics {
    fn from_model(queue: &ModelQueue, unix_millis: u64) -> Self {
        let has_groups = queue.count_entries(|entry| entry.message.spec.group.is_some()) > 0;

        Self {
            ready_or_blocked: queue.count_entries(|entry| entry.status == EntryStatus::Waiting),
            ready: (!has_groups).then(|| queue.count_entries(|entry| queue.is_ready(entry))),
            delayed: queue.count_entries(|entry| {
                matches!(entry.status, EntryStatus::Delayed(_) | EntryStatus::Retrying(_))
            }),
            in_flight: queue.count_in_flight(),
            consumers: queue.count_open_consumers(),
            paused: queue.paused,
            oldest_age: iterate_waiting_entries(queue)
                .min_by_key(|entry| entry.sequence)
                .map(|entry| get_age(entry, unix_millis)),
            bytes: (queue.entries.iter())
                .filter(|entry| entry.status != EntryStatus::Uncommitted)
                .map(|entry| entry.message.size)
                .sum(),
            uses_memory: !queue.entries.is_empty(),
        }
    }

    fn from_stats(stats: &QueueStats) -> Self {
        Self {
            ready_or_blocked: stats.ready + stats.blocked,
            ready: Some(stats.ready),
            delayed: stats.delayed,
            in_flight: stats.in_flight,
            consumers: stats.consumers,
            paused: stats.paused,
            oldest_age: stats.oldest_age,
            bytes: stats.bytes,
            uses_memory: stats.memory > 0,
        }
    }
}

fn iterate_waiting_entries(queue: &ModelQueue) -> impl Iterator<Item = &ModelEntry> {
    let entries = queue.entries.iter();
    entries.filter(|entry| matches!(entry.status, EntryStatus::Waiting | EntryStatus::Retrying(_)))
}

fn get_age(entry: &ModelEntry, unix_millis: u64) -> Duration {
    Duration::from_millis(
        unix_millis.saturating_sub(entry.message.sent_at + entry.message.spec.delay),
    )
}

pub(super) fn compare_metrics(broker: &Broker, reference: &ReferenceBroker) -> Result<(), String> {
    let stats = broker.stats().map_err(|error| error.to_string())?;
    if let Some(unexpected) =
        stats.queues.iter().find(|queue| reference.find_queue(&queue.name).is_none())
    {
        return Err(format!("unexpected queue: {unexpected:?}"));
    }
    for queue in reference.queues.iter().filter(|queue| !queue.is_terminated) {
        let expected = QueueMetrics::from_model(queue, reference.unix_millis);
        let mut actual = match stats.queues.iter().find(|actual| actual.name == queue.name) {
            Some(actual) => QueueMetrics::from_stats(actual),
            None if queue.subscription.is_some() => {
                return Err(format!("{} is missing", queue.name));
            }
            None => QueueMetrics { ready: Some(0), ..QueueMetrics::default() },
        };
        // Parked units are charged to their queue, and dead letters to their origin.
        if queue.entries.is_empty()
            && (!queue.parked.is_empty() || reference.has_dead_letters_from(&queue.name))
        {
            actual.uses_memory = false;
        }
        actual.ready = expected.ready.and(actual.ready);
        // A message whose delay has ended can be younger than later arrivals.
        if iterate_waiting_entries(queue).any(|entry| entry.message.spec.delay > 0)
            && iterate_waiting_entries(queue)
                .any(|entry| Some(get_age(entry, reference.unix_millis)) == actual.oldest_age)
        {
            actual.oldest_age = expected.oldest_age;
        }
        if actual != expected {
            return Err(format!("{}:\n   found {actual:?}\nexpected {expected:?}", queue.name));
        }
    }
    if stats.counts != reference.counts {
        return Err(format!("\n   found {:?}\nexpected {:?}", stats.counts, reference.counts));
    }
    Ok(())
}
