//! The reference broker: the session-independent message lifecycle.

use super::durability::{DurabilityLevel, DurabilityModel, ModelDeliveryState, RecordContent};
use super::history::{Filter, ModelConfig, ModelDisposition, ModelPolicy, QUEUES};
use super::queue::{EntryStatus, ModelEntry, ModelMessage, ModelQueue, ModelSubscription};
use crate::{Counts, DeadLetter, DeadLetterCause, QueueName};

pub(super) const DEAD_LETTER_REASON: &str = "invalid message";
const MAX_IGNORED_CLOCK_STEP_MILLIS: u64 = 1000;

/// The errors that an operation may correctly return.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ExpectedError {
    Full,
    NeverFits,
    InUse,
    NotFound,
    DeliveryEnded,
    AlreadySettled,
    Closed,
}

/// A queue index and an entry id.
pub(super) type EntryAddress = (usize, u64);

#[derive(Clone)]
pub(super) struct ReferenceBroker {
    pub config: ModelConfig,
    pub unix_millis: u64,
    pub monotonic_millis: u64,
    /// In creation order, including deleted queues.
    pub queues: Vec<ModelQueue>,
    pub durability: DurabilityModel,
    pub counts: Counts,
    /// Set when a message is dead-lettered, which a persistent broker may do in the background.
    pub has_new_dead_letters: bool,
    /// The wall clock minus the monotonic clock when the recovered waits were last computed.
    clock_offset_millis: u64,
    last_id: u64,
}

pub(super) fn create_queue_name(queue: &str) -> QueueName {
    (&crate::Queue::new(queue).expect("the name is valid")).into()
}

fn keeps_dead_letters(name: &QueueName) -> bool {
    matches!(name, QueueName::Queue(queue) if queue.name().starts_with("DLQ"))
}

impl ReferenceBroker {
    pub(super) fn new(config: ModelConfig, unix_millis: u64) -> Self {
        let (queues, durability, counts) = Default::default();
        Self {
            config,
            unix_millis,
            monotonic_millis: 0,
            queues,
            durability,
            counts,
            has_new_dead_letters: false,
            clock_offset_millis: unix_millis,
            last_id: 0,
        }
    }

    pub(super) fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn find_queue(&self, name: &QueueName) -> Option<usize> {
        self.queues.iter().position(|queue| queue.name == *name && !queue.is_terminated)
    }

    /// A non-temporary queue is created on first use.
    pub(super) fn find_or_create_queue(&mut self, name: &QueueName) -> Option<usize> {
        let is_ordinary = matches!(name, QueueName::Queue(queue) if !queue.is_temporary());
        self.find_queue(name).or_else(|| is_ordinary.then(|| self.create_queue(name.clone(), None)))
    }

    pub(super) fn create_queue(
        &mut self,
        name: QueueName,
        subscription: Option<ModelSubscription>,
    ) -> usize {
        let policy = match &name {
            _ if keeps_dead_letters(&name) => {
                ModelPolicy { max_deliveries: u32::MAX, ..ModelPolicy::DEFAULT }
            }
            QueueName::Queue(queue) => {
                let index = QUEUES.iter().position(|existing| *existing == queue.name());
                index.map_or(ModelPolicy::DEFAULT, |index| self.config.policies[index])
            }
            _ => self.config.policies[2],
        };
        self.queues.push(ModelQueue::new(name, policy, subscription));
        self.queues.len() - 1
    }

    pub(super) fn is_durable(&self, queue: usize) -> bool {
        let ModelQueue { name, is_terminated, .. } = &self.queues[queue];
        let is_persistent = match name {
            QueueName::Queue(queue) => !queue.is_temporary(),
            other => matches!(other, QueueName::Durable(_)),
        };
        is_persistent && !is_terminated && self.config.cache_size.is_some()
    }

    /// Reserves capacity and a unit position for `message`.
    pub(super) fn stage_entry(&mut self, queue: usize, message: ModelMessage) -> EntryAddress {
        let id = self.allocate_id();
        let entry = ModelEntry {
            id,
            message,
            status: EntryStatus::Uncommitted,
            sequence: 0,
            unit_sequence: id,
            recovered_deadline: None,
            deliveries: 0,
            is_superseded: false,
            is_last_dequeued: false,
            record: None,
        };
        self.queues[queue].entries.push(entry);
        (queue, id)
    }

    /// Enqueues `sends`, each with its monotonic delivery time, and then applies `dispositions`.
    pub(super) fn commit_batch(
        &mut self,
        sends: &[(EntryAddress, u64)],
        dispositions: &[(EntryAddress, ModelDisposition)],
        mut level: DurabilityLevel,
    ) {
        let mut enqueues: Vec<_> = sends
            .iter()
            .copied()
            .filter(|(address, _)| self.passes_duplicate_check(*address))
            .collect();
        let mut settlements: Vec<_> = dispositions
            .iter()
            .map(|&(address, disposition)| (address, self.resolve_settlement(address, disposition)))
            .collect();
        // Without a store, acknowledgements are applied first, which decides the order of idle groups.
        if self.config.cache_size.is_none() {
            settlements.sort_by_key(|(_, settlement)| {
                !matches!(settlement, ModelSettlement::Acknowledged)
            });
        }
        let mut modifies_store = false;
        for (address, settlement) in &settlements {
            let record = self.queues[address.0].get_entry(address.1).record;
            let delivery_state = match *settlement {
                ModelSettlement::Requeued { deliveries, delay_millis } => {
                    Some(ModelDeliveryState {
                        deliveries,
                        retry: (delay_millis > 0)
                            .then_some((self.unix_millis + delay_millis, delay_millis)),
                    })
                }
                _ => None,
            };
            self.durability.push_state(record, delivery_state);
            modifies_store |= record.is_some();
            if let ModelSettlement::DeadLettered(cause) = settlement {
                enqueues.push((self.stage_dead_letter(*address, cause.clone()), 0));
            }
        }
        for (address, _) in &enqueues {
            if self.store_entry(*address) {
                modifies_store = true;
                level = DurabilityLevel::Synced;
            }
        }
        if modifies_store {
            self.durability.flush_log(level);
        }
        for &(address, deliver_at) in &enqueues {
            self.enqueue_entry(address, EntryStatus::Delayed(deliver_at));
        }
        for (address, settlement) in &settlements {
            self.apply_settlement(*address, settlement);
        }
        // A send never evicts the newest message, and each requeue evicts at most one.
        for ((index, _), _) in enqueues {
            while self.drop_oldest_entry(index, 1) {}
        }
        for ((index, _), settlement) in settlements {
            if matches!(settlement, ModelSettlement::Requeued { .. }) {
                self.drop_oldest_entry(index, 0);
            }
        }
    }

    fn passes_duplicate_check(&mut self, (index, id): EntryAddress) -> bool {
        let is_durable = self.is_durable(index);
        let queue = &mut self.queues[index];
        let spec = queue.get_entry(id).message.spec;
        let passes = spec
            .key
            .is_none_or(|key| queue.insert_duplicate_key(key, is_durable && spec.persistent));
        if !passes {
            self.counts.duplicates += 1;
            queue.remove_entry(id);
        }
        passes
    }

    /// Stores the entry if it is persistent and its queue is durable, and returns whether it did.
    pub(super) fn store_entry(&mut self, (index, id): EntryAddress) -> bool {
        let is_durable = self.is_durable(index);
        let name = self.queues[index].name.clone();
        let entry = self.queues[index].get_entry(id);
        entry.record = (is_durable && entry.message.spec.persistent).then(|| {
            self.durability.add_record(
                &name,
                RecordContent::Message(entry.message.clone(), entry.unit_sequence),
            )
        });
        entry.record.is_some()
    }

    pub(super) fn enqueue_entry(&mut self, (index, id): EntryAddress, status: EntryStatus) {
        let sequence = self.allocate_id();
        let queue = &mut self.queues[index];
        let entry = queue.get_entry(id);
        entry.status = status;
        entry.sequence = sequence;
        let (spec, is_stored) = (entry.message.spec, entry.record.is_some());
        if let Some(key) = queue.get_last_value_key(&spec) {
            for older in &queue.entries {
                if matches!(older.status, EntryStatus::InFlight(_))
                    && older.message.spec.value == Some(key)
                    && let Some(record) = older.record
                {
                    self.durability.records[record]
                        .is_superseded_by_stored
                        .get_or_insert(is_stored);
                }
            }
        }
        self.counts.sent += 1;
        if queue.is_terminated {
            self.counts.removed += 1;
            self.remove_entry((index, id));
        } else if let Some(replaced) = queue.record_enqueue(id) {
            self.counts.dropped += 1;
            self.remove_entry((index, replaced));
        }
    }

    fn resolve_settlement(
        &mut self,
        (index, id): EntryAddress,
        disposition: ModelDisposition,
    ) -> ModelSettlement {
        let queue = &mut self.queues[index];
        let (deliveries, policy) = (queue.get_entry(id).deliveries, queue.policy);
        let backoff = match deliveries {
            2.. if policy.has_backoff => (1000 << (deliveries - 2).min(6)).min(60_000),
            _ => 0,
        };
        match disposition {
            ModelDisposition::Acknowledge if policy.forces_redelivery && deliveries == 1 => {
                ModelSettlement::Requeued { deliveries, delay_millis: 0 }
            }
            ModelDisposition::Acknowledge => ModelSettlement::Acknowledged,
            ModelDisposition::Release => {
                ModelSettlement::Requeued { deliveries: deliveries - 1, delay_millis: 0 }
            }
            ModelDisposition::Reject if !keeps_dead_letters(&queue.name) => {
                ModelSettlement::DeadLettered(DeadLetterCause::Rejected(DEAD_LETTER_REASON.into()))
            }
            _ if deliveries >= policy.max_deliveries => {
                ModelSettlement::DeadLettered(DeadLetterCause::TooManyDeliveries)
            }
            ModelDisposition::RetryAfter(delay_millis) => {
                ModelSettlement::Requeued { deliveries, delay_millis }
            }
            ModelDisposition::Fail | ModelDisposition::Reject => {
                ModelSettlement::Requeued { deliveries, delay_millis: backoff }
            }
        }
    }

    fn apply_settlement(&mut self, (index, id): EntryAddress, settlement: &ModelSettlement) {
        let queue = &mut self.queues[index];
        let is_terminated = queue.is_terminated;
        let entry = queue.get_entry(id);
        let counter = match *settlement {
            ModelSettlement::Acknowledged => &mut self.counts.acknowledged,
            ModelSettlement::DeadLettered(_) => &mut self.counts.dead,
            ModelSettlement::Requeued { deliveries, delay_millis } => {
                self.counts.returned += u64::from(deliveries == entry.deliveries);
                if is_terminated {
                    &mut self.counts.removed
                } else if entry.is_superseded {
                    &mut self.counts.dropped
                } else {
                    entry.deliveries = deliveries;
                    entry.recovered_deadline = None;
                    entry.status = EntryStatus::Retrying(self.monotonic_millis + delay_millis);
                    return queue.unassign_closed_consumers_groups();
                }
            }
        };
        *counter += 1;
        if matches!(settlement, ModelSettlement::DeadLettered(_)) {
            self.queues[index].record_dead_value(id);
        }
        self.remove_entry((index, id));
    }

    pub(super) fn remove_entry(&mut self, (index, id): EntryAddress) {
        let entry = self.queues[index].remove_entry(id);
        self.durability.push_state(entry.record, None);
    }

    fn park_unit(&mut self, (index, id): EntryAddress) {
        let is_durable = self.is_durable(index);
        let queue = &mut self.queues[index];
        let unit = queue.get_entry(id).message.spec.unit;
        if let Some(unit) =
            unit.filter(|unit| queue.policy.parks_units && !queue.parked.contains(unit))
        {
            queue.parked.push(unit);
            if is_durable {
                self.durability.add_record(&queue.name, RecordContent::Parked(unit));
            }
        }
    }

    fn stage_dead_letter(
        &mut self,
        (index, id): EntryAddress,
        cause: DeadLetterCause,
    ) -> EntryAddress {
        self.has_new_dead_letters = true;
        self.park_unit((index, id));
        let origin = self.queues[index].name.clone();
        let dead_letter_queue = match &origin {
            QueueName::Queue(queue) if !queue.is_temporary() => format!("DLQ.{}", queue.name()),
            QueueName::Durable(name) => format!(
                "DLQ.subscription.{}.{}",
                name.client_id.as_deref().unwrap_or_default(),
                name.name
            ),
            _ => "DLQ".to_owned(),
        };
        let origin_subscription = self.queues[index].subscription.clone();
        let entry = self.queues[index].get_entry(id);
        let mut message = entry.message.to_moved_message(Some(DeadLetter {
            cause,
            origin,
            deliveries: entry.deliveries,
            provenance: Default::default(),
        }));
        message.origin_unit_sequence = entry.unit_sequence;
        message.origin_subscription = origin_subscription;
        let dead_letter_queue = self
            .find_or_create_queue(&create_queue_name(&dead_letter_queue))
            .expect("a dead-letter queue is created on first use");
        self.stage_entry(dead_letter_queue, message)
    }

    /// Moves the waiting entry `from` to the staged dead letter `to`.
    fn move_entry(&mut self, from: EntryAddress, to: EntryAddress) {
        self.queues[from.0].record_dead_value(from.1);
        self.remove_entry(from);
        if self.store_entry(to) {
            self.durability.flush_log(DurabilityLevel::Synced);
        }
        self.enqueue_entry(to, EntryStatus::Waiting);
    }

    /// Shortens the waits that a restart restored if the wall clock has stepped forward since.
    pub(super) fn check_clock_step(&mut self) {
        let offset_millis = self.unix_millis - self.monotonic_millis;
        if offset_millis <= self.clock_offset_millis + MAX_IGNORED_CLOCK_STEP_MILLIS {
            return;
        }
        self.clock_offset_millis = offset_millis;
        for entry in self.queues.iter_mut().flat_map(|queue| &mut queue.entries) {
            if let Some(deadline) = entry.recovered_deadline
                && let EntryStatus::Delayed(due_millis) | EntryStatus::Retrying(due_millis) =
                    &mut entry.status
            {
                *due_millis = (*due_millis).min(deadline.saturating_sub(offset_millis));
            }
        }
    }

    pub(super) fn has_dead_letters_from(&self, origin: &QueueName) -> bool {
        let entries = self.queues.iter().flat_map(|queue| &queue.entries);
        entries
            .filter_map(|entry| entry.message.dead_letter.as_ref())
            .any(|dead_letter| dead_letter.origin == *origin)
    }

    /// Expires messages and releases scheduled messages.
    pub(super) fn process_deadlines(&mut self) {
        // Queues expire in any order, so one queue's expiry cannot rely on the sync of another
        // queue's dead letter.
        let mut order = Vec::from_iter(0..self.queues.len());
        order.sort_by_key(|index| !self.queues[*index].policy.retains_expired_messages);
        for index in order {
            let queue = &self.queues[index];
            let expiry = |entry: &ModelEntry| {
                Some((
                    entry.message.expires_at().filter(|time_millis| {
                        *time_millis <= self.unix_millis && entry.is_queued()
                    })?,
                    entry.get_sort_key(),
                    entry.id,
                ))
            };
            let mut expired: Vec<_> = queue.entries.iter().filter_map(expiry).collect();
            expired.sort();
            for (.., id) in expired {
                self.counts.expired += 1;
                if self.queues[index].policy.retains_expired_messages {
                    let dead_letter = self.stage_dead_letter((index, id), DeadLetterCause::Expired);
                    self.move_entry((index, id), dead_letter);
                } else {
                    self.park_unit((index, id));
                    self.remove_entry((index, id));
                }
            }
        }
        for entry in self.queues.iter_mut().flat_map(|queue| &mut queue.entries) {
            if matches!(entry.status, EntryStatus::Delayed(time_millis) | EntryStatus::Retrying(time_millis) if time_millis <= self.monotonic_millis)
            {
                entry.status = EntryStatus::Waiting;
            }
        }
    }

    /// Removes the waiting entries that satisfy `predicate`, frees their duplicate keys, and
    /// returns their count.
    pub(super) fn discard_entries(
        &mut self,
        queue: usize,
        predicate: impl Fn(&ModelEntry) -> bool,
    ) -> u64 {
        let ids: Vec<_> = self.queues[queue]
            .list_waiting_entries(Filter::All)
            .into_iter()
            .filter(|entry| predicate(entry))
            .map(|entry| entry.id)
            .collect();
        for &id in &ids {
            let message = self.queues[queue].get_entry(id).message.clone();
            let origin =
                message.dead_letter.and_then(|dead_letter| self.find_queue(&dead_letter.origin));
            self.queues[origin.unwrap_or(queue)]
                .keys
                .retain(|(key, _)| Some(*key) != message.spec.key);
            self.remove_entry((queue, id));
        }
        self.counts.removed += ids.len() as u64;
        ids.len() as u64
    }

    pub(super) fn resume_unit(&mut self, queue: usize, unit: u8) -> bool {
        let ModelQueue { name, parked, .. } = &mut self.queues[queue];
        self.durability.remove_parked(name, unit);
        parked.extract_if(.., |parked| *parked == unit).count() > 0
    }

    fn clear_queue(&mut self, queue: usize) {
        self.discard_entries(queue, |_| true);
        for unit in self.queues[queue].parked.clone() {
            self.resume_unit(queue, unit);
        }
        self.queues[queue].paused = false;
    }

    pub(super) fn terminate_queue(&mut self, queue: usize) {
        self.clear_queue(queue);
        self.queues[queue].keys.clear();
        self.queues[queue].is_terminated = true;
    }

    pub(super) fn delete_queue(&mut self, index: usize) -> Result<(), ExpectedError> {
        let queue = &mut self.queues[index];
        if queue.count_open_consumers() + queue.count_in_flight() > 0 {
            return Err(ExpectedError::InUse);
        }
        if queue.subscription.is_some() {
            self.terminate_queue(index);
        } else {
            queue.keys.clear();
            self.clear_queue(index);
        }
        self.durability.flush_log(DurabilityLevel::Synced);
        Ok(())
    }

    /// Discards all state that is not in the durability model.
    pub(super) fn restart(&mut self) {
        self.counts = Counts::default();
        self.clock_offset_millis = self.unix_millis - self.monotonic_millis;
        let durable: Vec<_> =
            (0..self.queues.len()).filter(|index| self.is_durable(*index)).collect();
        let before = std::mem::take(&mut self.queues);
        for old in durable.into_iter().map(|index| &before[index]) {
            let index = self.create_queue(old.name.clone(), old.subscription.clone());
            self.queues[index].keys.extend(old.keys.iter().filter(|(_, on_disk)| *on_disk));
            self.queues[index].paused = old.paused;
            self.queues[index].dead_values = old.dead_values.clone();
        }
        let mut exhausted = Vec::new();
        for (record_index, record) in self.durability.records.clone().into_iter().enumerate() {
            let Some(delivery_state) = record.get_latest_state() else {
                continue;
            };
            let index =
                self.find_or_create_queue(&record.queue).expect("a stored record has a queue");
            let (message, unit_sequence) = match record.content {
                RecordContent::Message(message, unit_sequence) => (message, unit_sequence),
                RecordContent::Parked(unit) => {
                    self.queues[index].parked.push(unit);
                    continue;
                }
            };
            // No wait exceeds its original length.
            let restore_wait = |wait: Option<(u64, u64)>, create_status: fn(u64) -> EntryStatus| {
                let (deadline, length) =
                    wait.filter(|(deadline, _)| *deadline > self.unix_millis)?;
                let remaining_millis = (deadline - self.unix_millis).min(length);
                Some((create_status(self.monotonic_millis + remaining_millis), deadline))
            };
            let delay = if delivery_state.deliveries == 0 {
                message.delayed_until().map(|deadline| (deadline, message.spec.delay))
            } else {
                None
            };
            let (status, recovered_deadline) =
                restore_wait(delivery_state.retry, EntryStatus::Retrying)
                    .or(restore_wait(delay, EntryStatus::Delayed))
                    .unzip();
            let (_, id) = self.stage_entry(index, message);
            let entry = self.queues[index].get_entry(id);
            entry.unit_sequence = unit_sequence;
            entry.deliveries = delivery_state.deliveries;
            entry.record = Some(record_index);
            entry.recovered_deadline = recovered_deadline;
            self.enqueue_entry((index, id), status.unwrap_or(EntryStatus::Waiting));
            if delivery_state.deliveries >= self.queues[index].policy.max_deliveries {
                // Prevents a later last-value message from superseding the entry.
                self.queues[index].get_entry(id).status = EntryStatus::Uncommitted;
                self.queues[index].get_entry(id).is_superseded =
                    record.is_superseded_by_stored.is_some();
                exhausted.push((index, id));
            } else if record.is_superseded_by_stored.is_some() {
                self.counts.dropped += 1;
                self.remove_entry((index, id));
            }
        }
        // As in `process_deadlines`, a just superseded record may survive another queue's sync.
        let records = self.durability.records.iter().cloned().enumerate();
        let removed: Vec<_> =
            records.filter(|(_, record)| record.get_latest_state().is_none()).collect();
        for address in exhausted {
            self.counts.dead += 1;
            let dead_letter = self.stage_dead_letter(address, DeadLetterCause::TooManyDeliveries);
            self.move_entry(address, dead_letter);
        }
        for (record_index, record) in removed {
            self.durability.records[record_index] = record;
        }
    }
}

enum ModelSettlement {
    Acknowledged,
    Requeued { deliveries: u32, delay_millis: u64 },
    DeadLettered(DeadLetterCause),
}
