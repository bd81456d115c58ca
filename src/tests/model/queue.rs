//! The reference queue: one vector of entries, with each delivery rule written as a linear scan.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::history::{Filter, MessageSpec, ModelPolicy};
use crate::{DeadLetter, QueueName};

/// A sent message. Times are in Unix milliseconds.
#[derive(Clone, Debug)]
pub(super) struct ModelMessage {
    pub serial: usize,
    pub spec: MessageSpec,
    pub size: u64,
    pub sent_at: u64,
    pub dead_letter: Option<DeadLetter>,
    /// For a dead letter, its position in its unit and the definition of its origin.
    pub origin_unit_sequence: u64,
    pub origin_subscription: Option<ModelSubscription>,
}

impl ModelMessage {
    pub(super) fn expires_at(&self) -> Option<u64> {
        (self.spec.time_to_live > 0).then_some(self.sent_at + self.spec.time_to_live)
    }

    pub(super) fn delayed_until(&self) -> Option<u64> {
        (self.spec.delay > 0).then_some(self.sent_at + self.spec.delay)
    }

    /// Returns the message as it is after a move to or from a dead-letter queue.
    pub(super) fn to_moved_message(&self, dead_letter: Option<DeadLetter>) -> Self {
        let spec = MessageSpec { time_to_live: 0, delay: 0, ..self.spec };
        Self { spec, dead_letter, ..self.clone() }
    }
}

impl Filter {
    pub(super) fn matches_message(self, spec: &MessageSpec, deliveries: u32) -> bool {
        match self {
            Self::All => true,
            Self::Red => spec.red,
            Self::Blue => !spec.red,
            Self::HighPriority => spec.priority > 4,
            Self::Redelivered => deliveries > 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EntryStatus {
    Uncommitted,
    Waiting,
    Delayed(u64),
    Retrying(u64),
    /// Delivered to the consumer with this index.
    InFlight(usize),
}

/// One queue's copy of a message.
#[derive(Clone, Debug)]
pub(super) struct ModelEntry {
    pub id: u64,
    pub message: ModelMessage,
    pub status: EntryStatus,
    pub sequence: u64,
    /// The position in its Unit-of-Order.
    pub unit_sequence: u64,
    /// For a wait that a restart restored, its end in Unix milliseconds.
    pub recovered_deadline: Option<u64>,
    pub deliveries: u32,
    /// A newer message with the same last-value key was enqueued.
    pub is_superseded: bool,
    /// Whether this is the most recently dequeued entry of its group.
    pub is_last_dequeued: bool,
    pub record: Option<usize>,
}

impl ModelEntry {
    pub(super) fn is_queued(&self) -> bool {
        !matches!(self.status, EntryStatus::Uncommitted | EntryStatus::InFlight(_))
    }

    pub(super) fn get_sort_key(&self) -> (Reverse<u8>, u64) {
        (Reverse(self.message.spec.priority), self.sequence)
    }
}

#[derive(Clone, Debug)]
pub(super) struct ModelConsumer {
    pub session: u64,
    pub allows_multiple_in_flight: bool,
    pub filter: Filter,
    pub exclusive: bool,
    pub open: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ModelSubscription {
    pub pattern: &'static str,
    pub filter: Filter,
    pub ignored_connection: Option<usize>,
    pub shared: bool,
}

#[derive(Clone, Debug)]
pub(super) struct ModelQueue {
    pub name: QueueName,
    pub policy: ModelPolicy,
    pub subscription: Option<ModelSubscription>,
    pub is_terminated: bool,
    pub paused: bool,
    pub entries: Vec<ModelEntry>,
    /// In creation order, including closed consumers.
    pub consumers: Vec<ModelConsumer>,
    pub parked: Vec<u8>,
    /// Duplicate keys in insertion order, each with whether it is stored.
    pub keys: Vec<(u8, bool)>,
    /// For each last-value key whose latest value is a dead letter, that message's serial number.
    pub dead_values: BTreeMap<u8, usize>,
    /// Each assigned group, with the index of its consumer.
    owners: Vec<(u8, usize)>,
    /// The assigned groups that have no message, least recently used first.
    idle_groups: Vec<u8>,
}

impl ModelQueue {
    pub(super) fn new(
        name: QueueName,
        policy: ModelPolicy,
        subscription: Option<ModelSubscription>,
    ) -> Self {
        Self {
            name,
            policy,
            subscription,
            is_terminated: false,
            paused: false,
            entries: Vec::new(),
            consumers: Vec::new(),
            parked: Vec::new(),
            keys: Vec::new(),
            dead_values: BTreeMap::new(),
            owners: Vec::new(),
            idle_groups: Vec::new(),
        }
    }

    pub(super) fn get_entry(&mut self, id: u64) -> &mut ModelEntry {
        self.entries
            .iter_mut()
            .find(|entry| entry.id == id)
            .expect("id must be an entry of the queue")
    }

    pub(super) fn count_entries(&self, predicate: impl Fn(&ModelEntry) -> bool) -> u64 {
        self.entries.iter().filter(|entry| predicate(entry)).count() as u64
    }

    pub(super) fn get_last_value_key(&self, spec: &MessageSpec) -> Option<u8> {
        if self.policy.last_value { spec.value } else { None }
    }

    /// Returns the newest entry that has the last-value key of `spec`.
    pub(super) fn find_last_value(&self, spec: &MessageSpec) -> Option<&ModelEntry> {
        let key = self.get_last_value_key(spec)?;
        self.entries.iter().find(|entry| {
            entry.message.spec.value == Some(key)
                && entry.status != EntryStatus::Uncommitted
                && !entry.is_superseded
        })
    }

    pub(super) fn count_in_flight(&self) -> u64 {
        self.count_entries(|entry| matches!(entry.status, EntryStatus::InFlight(_)))
    }

    pub(super) fn count_open_consumers(&self) -> u64 {
        self.consumers.iter().filter(|consumer| consumer.open).count() as u64
    }

    /// Returns the entries that a browser would list.
    pub(super) fn list_waiting_entries(&self, filter: Filter) -> Vec<&ModelEntry> {
        let is_listed = |entry: &&ModelEntry| {
            entry.is_queued() && filter.matches_message(&entry.message.spec, entry.deliveries)
        };
        let mut entries: Vec<_> = self.entries.iter().filter(is_listed).collect();
        entries.sort_by_key(|entry| entry.get_sort_key());
        entries
    }

    /// A closed consumer keeps its groups and exclusive access until its messages are settled.
    fn is_open_or_unsettled(&self, consumer: usize) -> bool {
        self.consumers[consumer].open
            || self.count_entries(|entry| entry.status == EntryStatus::InFlight(consumer)) > 0
    }

    fn find_exclusive_consumer(&self) -> Option<usize> {
        (0..self.consumers.len())
            .find(|&index| self.consumers[index].exclusive && self.is_open_or_unsettled(index))
    }

    pub(super) fn add_consumer(&mut self, mut consumer: ModelConsumer) -> usize {
        consumer.exclusive |= self.policy.exclusive;
        if consumer.exclusive && self.find_exclusive_consumer().is_none() {
            self.unassign_groups(|_, _| true);
        }
        self.consumers.push(consumer);
        self.consumers.len() - 1
    }

    /// Returns the consumer whose session owns the unit of `entry`.
    pub(super) fn find_unit_owner(&self, entry: &ModelEntry) -> Option<&ModelConsumer> {
        let unit = entry.message.spec.unit?;
        self.entries.iter().find_map(|other| match other.status {
            EntryStatus::InFlight(consumer) if other.message.spec.unit == Some(unit) => {
                Some(&self.consumers[consumer])
            }
            _ => None,
        })
    }

    /// Whether the delivery time of `entry` has passed, and its unit allows some session to receive
    /// it.
    pub(super) fn is_ready(&self, entry: &ModelEntry) -> bool {
        let is_unit_head = |unit| {
            let is_earlier = |other: &ModelEntry| {
                other.message.spec.unit == Some(unit)
                    && other.unit_sequence < entry.unit_sequence
                    && !matches!(other.status, EntryStatus::InFlight(_))
            };
            !self.parked.contains(&unit) && self.count_entries(is_earlier) == 0
        };
        entry.status == EntryStatus::Waiting
            && entry.message.spec.unit.is_none_or(is_unit_head)
            && self.find_unit_owner(entry).is_none_or(|owner| owner.allows_multiple_in_flight)
    }

    /// Returns the id of the entry that consumer `index` must receive if its connection is started.
    pub(super) fn find_next_entry(&self, index: usize) -> Option<u64> {
        let consumer = &self.consumers[index];
        let is_retrying = |entry: &ModelEntry| matches!(entry.status, EntryStatus::Retrying(_));
        let is_excluded = |active| active != index || self.count_entries(is_retrying) > 0;
        if self.paused || self.find_exclusive_consumer().is_some_and(is_excluded) {
            return None;
        }
        let may_receive_group = |group| {
            self.owners.iter().all(|&(owned, owner)| owned != group || owner == index)
                && self.count_entries(|entry| {
                    entry.message.spec.group == Some(group) && is_retrying(entry)
                }) == 0
        };
        let may_receive = |entry: &&ModelEntry| {
            self.is_ready(entry)
                && self.find_unit_owner(entry).is_none_or(|owner| owner.session == consumer.session)
                && entry.message.spec.group.is_none_or(may_receive_group)
        };
        self.list_waiting_entries(consumer.filter)
            .into_iter()
            .find(may_receive)
            .map(|entry| entry.id)
    }

    pub(super) fn dequeue_entry(&mut self, id: u64, consumer: usize) -> ModelEntry {
        let group = self.get_entry(id).message.spec.group;
        for entry in self.entries.iter_mut().filter(|entry| entry.message.spec.group == group) {
            entry.is_last_dequeued = entry.id == id;
        }
        let entry = self.get_entry(id);
        entry.status = EntryStatus::InFlight(consumer);
        entry.deliveries += 1;
        let entry = entry.clone();
        let owned = group.map(|group| (group, consumer));
        self.owners.extend(owned.filter(|owned| !self.owners.contains(owned)));
        entry
    }

    /// Records that entry `id` is visible, and returns the waiting entry that it supersedes.
    pub(super) fn record_enqueue(&mut self, id: u64) -> Option<u64> {
        let spec = self.get_entry(id).message.spec;
        self.idle_groups.retain(|group| Some(*group) != spec.group);
        let value = self.get_last_value_key(&spec)?;
        self.dead_values.remove(&value);
        let mut replaced = None;
        for older in &mut self.entries {
            if older.id != id
                && older.message.spec.value == Some(value)
                && older.status != EntryStatus::Uncommitted
            {
                older.is_superseded = true;
                replaced = replaced.or(older.is_queued().then_some(older.id));
            }
        }
        replaced
    }

    /// Records that entry `id` becomes a dead letter.
    pub(super) fn record_dead_value(&mut self, id: u64) {
        let ModelEntry { message, is_superseded, .. } = self.get_entry(id).clone();
        if !is_superseded && let Some(key) = self.get_last_value_key(&message.spec) {
            self.dead_values.insert(key, message.serial);
        }
    }

    pub(super) fn remove_entry(&mut self, id: u64) -> ModelEntry {
        let entry = self.get_entry(id).clone();
        self.entries.retain(|other| other.id != id);
        let spec = entry.message.spec;
        if let Some(group) = spec.group
            && entry.status != EntryStatus::Uncommitted
        {
            let remaining = self.count_entries(|other| {
                other.message.spec.group == Some(group) && other.status != EntryStatus::Uncommitted
            });
            if spec.closes_group && entry.is_last_dequeued {
                self.unassign_groups(|owned, _| owned == group);
            } else if remaining == 0 && self.owners.iter().any(|(owned, _)| *owned == group) {
                self.idle_groups.push(group);
                if self.idle_groups.len() > self.policy.max_idle_groups {
                    let oldest_idle = self.idle_groups[0];
                    self.unassign_groups(|owned, _| owned == oldest_idle);
                }
            }
        }
        self.unassign_closed_consumers_groups();
        entry
    }

    pub(super) fn unassign_closed_consumers_groups(&mut self) {
        let removed: Vec<_> = self
            .owners
            .iter()
            .map(|(_, owner)| *owner)
            .filter(|owner| !self.is_open_or_unsettled(*owner))
            .collect();
        self.unassign_groups(|_, owner| removed.contains(&owner));
    }

    fn unassign_groups(&mut self, predicate: impl Fn(u8, usize) -> bool) {
        self.owners.retain(|&(group, owner)| !predicate(group, owner));
        self.idle_groups.retain(|idle| self.owners.iter().any(|(group, _)| group == idle));
    }

    /// Inserts `key`, and returns whether it is new.
    pub(super) fn insert_duplicate_key(&mut self, key: u8, on_disk: bool) -> bool {
        let is_new = self.keys.iter().all(|(existing, _)| *existing != key);
        if is_new {
            self.keys.push((key, on_disk));
            self.keys.drain(..self.keys.len().saturating_sub(self.policy.duplicate_window));
        }
        is_new
    }
}
