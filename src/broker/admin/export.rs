//! Listing the state that a restart preserves, and adding it to another broker.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use super::operations::read_unless_corrupt;
use super::unit_order::sort_within_units;
use crate::broker::dispatch::DeliverySchedule;
use crate::broker::engine::{
    Batch, Durability, Engine, QueueLease, QueueSender, QueueSnapshot, SendKind, SnapshotEntry,
};
use crate::broker::persistence::SubscriptionRecord;
use crate::broker::queue::QueueShared;
use crate::broker::routing::SubscriptionDefinition;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::names::{MessageId, QueueName};
use crate::runtime::{Caller, block_on};

pub(crate) enum ExportItem {
    Subscription(SubscriptionRecord),
    Message(QueueName, ExportedMessage),
    DuplicateKey(QueueName, String),
    ParkedUnit(QueueName, String),
}

/// A sent message with its delivery state.
pub(crate) struct ExportedMessage {
    pub message: Message,
    pub delivery_count: u32,
    /// The Unix time of its next retry, in milliseconds.
    pub retry_at: Option<u64>,
}

/// Passes every item to `output`, in an order from which an [`Importer`] builds the same queues.
pub(crate) fn export_items<E: From<Error>>(
    engine: &Arc<Engine>,
    mut output: impl FnMut(ExportItem) -> Result<(), E>,
) -> Result<(), E> {
    let _retention = engine.retain_removed_messages()?;
    let mut snapshots = engine.take_snapshot(QueueShared::outlives_connections);
    snapshots.sort_unstable_by(|a, b| a.queue.name.cmp(&b.queue.name));
    for snapshot in snapshots {
        export_queue(engine, snapshot, &mut output)?;
    }
    // Closing empties queues, which must not be mistaken for the end of the export.
    Ok(engine.check_open()?)
}

fn export_queue<E: From<Error>>(
    engine: &Arc<Engine>,
    snapshot: QueueSnapshot,
    output: &mut impl FnMut(ExportItem) -> Result<(), E>,
) -> Result<(), E> {
    let QueueSnapshot { queue, mut entries, mut parked_units, duplicate_keys } = snapshot;
    if let QueueName::Durable(name) = &queue.name {
        let definition = engine.get_subscription_definition(&queue.name);
        let is_current = |definition: &SubscriptionDefinition| {
            queue.subscription_fingerprint.get() == Some(&definition.get_fingerprint())
        };
        let Some(definition) = definition.filter(is_current) else {
            return Ok(());
        };
        output(ExportItem::Subscription(definition.to_record(name)))?;
    }
    parked_units.sort_unstable();
    for unit in parked_units {
        output(ExportItem::ParkedUnit(queue.name.clone(), unit))?;
    }
    for key in duplicate_keys {
        output(ExportItem::DuplicateKey(queue.name.clone(), key.to_string()))?;
    }
    sort_in_send_order(engine, &queue, &mut entries)?;
    for SnapshotEntry { entry, schedule, .. } in entries {
        let retry_at = match schedule {
            Some(DeliverySchedule::Retry(nanos)) => Some(engine.clock.convert_to_unix_time(nanos)),
            _ => None,
        };
        if let Some(message) = engine.read_message(&queue, &entry)? {
            let exported =
                ExportedMessage { message, delivery_count: entry.delivery_count, retry_at };
            output(ExportItem::Message(queue.name.clone(), exported))?;
        }
    }
    Ok(())
}

/// Sorts by arrival, but each unit by its own sequence. The two differ when transactions commit in
/// another order than they sent, or a dead letter returns to its unit.
fn sort_in_send_order(
    engine: &Engine,
    queue: &QueueShared,
    entries: &mut [SnapshotEntry],
) -> Result<()> {
    entries.sort_unstable_by_key(|snapshot| snapshot.entry.sort_key.sequence());
    // Two units with one hash are sorted together, which still orders each of them.
    let mut members_by_unit: HashMap<_, Vec<_>> = HashMap::default();
    for (index, snapshot) in entries.iter().enumerate() {
        let Some(sequence) = snapshot.unit_sequence else { continue };
        let mut unit_hash = snapshot.unit_hash;
        if unit_hash.is_none()
            && let Some(message) = engine.read_message(queue, &snapshot.entry)?
        {
            unit_hash = message.unit_of_order().map(SnapshotEntry::hash_unit);
        }
        members_by_unit.entry(unit_hash).or_default().push((index, sequence));
    }
    sort_within_units(entries, members_by_unit.into_values());
    Ok(())
}

/// A message's id and, for a dead letter, its origin. The copies of one published message have the
/// same id, and can meet in one dead-letter queue.
type MessageIdentity = (Option<MessageId>, Option<QueueName>);

fn get_identity(message: &Message) -> MessageIdentity {
    (message.id(), message.dead_letter_info().map(|dead_letter| dead_letter.origin.clone()))
}

/// Adds items to a broker. Messages become visible at the next commit. The other items take effect
/// immediately, and adding one of those again changes nothing.
pub(crate) struct Importer<'a> {
    engine: &'a Arc<Engine>,
    batch: Batch,
    /// The messages that each queue had before the import. They are counted, because an AMQP client
    /// may reuse an id, and each of them skips only one item.
    present_counts: HashMap<QueueName, HashMap<MessageIdentity, u32>>,
}

impl<'a> Importer<'a> {
    pub(crate) fn new(engine: &'a Arc<Engine>) -> Self {
        Self { engine, batch: Batch::default(), present_counts: HashMap::default() }
    }

    /// Returns `false` for a message whose id is already in its queue.
    pub(crate) fn add_item(&mut self, item: &ExportItem) -> Result<bool> {
        let engine = self.engine;
        match item {
            ExportItem::Subscription(record) => {
                let name = QueueName::Durable(record.name.clone());
                engine.ensure_subscription(&name, SubscriptionDefinition::from_record(record))?;
            }
            ExportItem::Message(name, message) => return self.reserve_message(name, message),
            ExportItem::DuplicateKey(name, key) => {
                let queue = engine.lease_queue(name)?;
                engine.update_records(&queue, |records, frame| {
                    engine.insert_duplicate_key(&queue, records, frame, key, true);
                });
                engine.evict_excess_duplicate_keys();
            }
            ExportItem::ParkedUnit(name, unit) => {
                let queue = engine.lease_queue(name)?;
                queue.update_state(|state| state.backlog.park_unit(unit));
                engine.update_records(&queue, |records, frame| {
                    records.insert_parked_unit(frame, unit)
                });
            }
        }
        Ok(true)
    }

    fn reserve_message(&mut self, name: &QueueName, exported: &ExportedMessage) -> Result<bool> {
        let (message, clock) = (&exported.message, &self.engine.clock);
        let queue = self.engine.lease_queue(name)?;
        let present_counts = match self.present_counts.entry(name.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(count_present_messages(&queue)?),
        };
        if let Some(count @ 1..) = present_counts.get_mut(&get_identity(message)) {
            *count -= 1;
            return Ok(false);
        }
        QueueSender::for_queue(queue).reserve_moved_message(
            message.clone(),
            SendKind::Import,
            &mut self.batch,
        )?;
        let now_millis = clock.get_unix_millis();
        let delay_millis = match exported.retry_at {
            Some(retry_at) => retry_at.saturating_sub(now_millis),
            // No delay exceeds its original length, however far this clock is behind.
            None if exported.delivery_count == 0 => {
                let elapsed_millis = now_millis.saturating_sub(message.timestamp_millis());
                message.delay_millis().saturating_sub(elapsed_millis)
            }
            None => 0,
        };
        if let Some(enqueue) = self.batch.enqueues.last_mut() {
            enqueue.entry.delivery_count = exported.delivery_count;
            enqueue.is_retry = exported.retry_at.is_some();
            enqueue.hints.deliver_at_nanos =
                (delay_millis > 0).then(|| clock.get_deadline_after(delay_millis));
        }
        Ok(true)
    }

    pub(crate) fn should_commit(&self) -> bool {
        self.batch.is_full()
    }

    /// Makes every added item visible and durable.
    pub(crate) fn commit_items(&mut self) -> Result<()> {
        // Items without a confirmation are synced first, so that a failure adds no message.
        self.engine.sync_all()?;
        let confirmation = self.engine.commit_batch(&mut self.batch, [], Durability::Committed);
        Ok(block_on(confirmation.wait_for_result(Caller::Thread))?)
    }
}

fn count_present_messages(queue: &QueueLease) -> Result<HashMap<MessageIdentity, u32>> {
    let mut counts = HashMap::default();
    for snapshot in queue.engine.take_queue_snapshot(queue).entries {
        if let Some(message) = read_unless_corrupt(queue, &snapshot.entry)? {
            *counts.entry(get_identity(&message)).or_default() += 1;
        }
    }
    Ok(counts)
}
