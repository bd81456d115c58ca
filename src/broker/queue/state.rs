//! The consumers' side of a queue.

use std::num::NonZeroU64;
use std::sync::Arc;

use foldhash::HashMap;

use super::detached::DetachedEntries;
use super::{AdmissionRequest, Counts, DetachedKey, DetachedRole, ReceiverList};
use crate::broker::capacity::{CapacityCharge, GrantQueue, ResourceUsage};
use crate::broker::dispatch::{
    Backlog, ConsumerId, DeliverySchedule, Entry, EntryPosition, EvictedEntry, EvictionReason,
    IdleGroupBudget, InFlightToken, OrderingKeys, UnitReservation,
};
use crate::message::DeadLetterCause;
use crate::names::Destination;
use crate::runtime::Wakeups;
use crate::settings::{OnExpiry, ResolvedPolicy};

/// Returns why an entry that is evicted for `reason` becomes a dead letter, if it does.
pub(in crate::broker) fn get_eviction_cause(
    policy: &ResolvedPolicy,
    reason: EvictionReason,
) -> Option<DeadLetterCause> {
    match reason {
        EvictionReason::DeliveriesExhausted => Some(DeadLetterCause::TooManyDeliveries),
        EvictionReason::Expired if policy.on_expiry != OnExpiry::Discard => {
            Some(DeadLetterCause::Expired)
        }
        _ => None,
    }
}

pub(in crate::broker) struct QueueState {
    /// The number of consumers, producers and operations that keep an empty queue registered.
    pub lease_count: usize,
    /// The queue was deleted, or its broker was closed.
    pub is_closed: bool,
    /// Released capacity that has not yet been reported to the ingress buffer.
    pub released_capacity: CapacityCharge,
    /// The total size of the messages in the backlog, waiting or in flight.
    pub message_bytes: u64,
    /// The charge of those messages.
    pub queued_usage: ResourceUsage,
    /// The charge of this queue's dead letters, and the queue that received the latest.
    pub dead_letter_bytes: u64,
    pub dead_letter_queue: Option<Destination>,
    /// For a dead-letter queue: the index of an origin, and the bytes to release there.
    pub(super) released_origins: Vec<(u32, u64)>,
    /// For a last-value queue: the ids of the stored messages in flight.
    pub stored_in_flight: HashMap<InFlightToken, NonZeroU64>,
    pub counts: Counts,
    pub receivers: ReceiverList,
    /// Waiters that are woken when their consumer could receive, but may not receive.
    pub observers: ReceiverList,
    pub senders: GrantQueue<AdmissionRequest>,
    pub scheduled: ScheduledDeadlines,
    pub backlog: Backlog,
    pub detached: DetachedEntries,
    /// An empty vector that is swapped with the ingress buffer's.
    pub(super) swap_buffer: Vec<Entry>,
    /// Wakers to wake when the lock is released.
    pub wakeups: Wakeups,
}

/// The deadlines for which a timer has been requested, or `u64::MAX`.
///
/// They only move earlier. A timer that is no longer needed fires once without effect, which is
/// cheaper than moving it for every message.
pub(in crate::broker) struct ScheduledDeadlines {
    pub expiry_millis: u64,
    pub delivery_nanos: u64,
}

impl ScheduledDeadlines {
    pub const NONE: Self = Self { expiry_millis: u64::MAX, delivery_nanos: u64::MAX };
}

impl QueueState {
    pub(super) fn new(policy: Arc<ResolvedPolicy>, idle_group_budget: IdleGroupBudget) -> Self {
        Self {
            lease_count: 0,
            is_closed: false,
            released_capacity: CapacityCharge::default(),
            queued_usage: ResourceUsage::default(),
            dead_letter_bytes: 0,
            dead_letter_queue: None,
            released_origins: Vec::new(),
            stored_in_flight: HashMap::default(),
            message_bytes: 0,
            counts: Counts::default(),
            receivers: ReceiverList::default(),
            observers: ReceiverList::default(),
            senders: GrantQueue::default(),
            scheduled: ScheduledDeadlines::NONE,
            backlog: Backlog::new(policy, idle_group_budget),
            detached: DetachedEntries::default(),
            swap_buffer: Vec::new(),
            wakeups: Wakeups::new(),
        }
    }

    #[inline]
    pub fn record_enqueue(&mut self, entry: &Entry) {
        self.counts.sent += 1;
        self.message_bytes += u64::from(entry.size);
        self.queued_usage += ResourceUsage::from_entry(entry);
    }

    #[inline]
    pub fn record_removal(&mut self, entry: &Entry) {
        self.message_bytes -= u64::from(entry.size);
        self.queued_usage -= ResourceUsage::from_entry(entry);
        self.released_capacity += CapacityCharge::release_entry(entry);
        if let Some(index) = entry.charge.get_origin_index() {
            self.record_released_origin(index, entry.charge.bytes.into());
        }
    }

    #[cold]
    fn record_released_origin(&mut self, index: u32, bytes: u64) {
        match self.released_origins.last_mut() {
            Some((last_index, total_bytes)) if *last_index == index => *total_bytes += bytes,
            _ => self.released_origins.push((index, bytes)),
        }
    }

    /// Returns what counts towards the queue's limits once the evicted entries are settled.
    pub(super) fn get_retained_usage(&self) -> ResourceUsage {
        self.queued_usage - self.detached.evicted_usage
            + ResourceUsage::new(0, self.dead_letter_bytes)
    }

    /// Adds a committed or recovered entry to the backlog. Returns its position if it is constrained.
    #[inline]
    pub fn push_entry(
        &mut self,
        entry: Entry,
        keys: &OrderingKeys<'_>,
        reservation: Option<UnitReservation>,
        schedule: Option<DeliverySchedule>,
        is_redrive: bool,
    ) -> Option<EntryPosition> {
        self.record_enqueue(&entry);
        let has_later_value = |key: &str| self.backlog.find_last_value(key).is_some();
        let reason = if self.is_closed {
            EvictionReason::Purged
        } else if is_redrive && keys.last_value.as_deref().is_some_and(has_later_value) {
            EvictionReason::Superseded
        } else {
            return self.backlog.push_entry(entry, keys, reservation, schedule);
        };
        if let Some(reservation) = reservation {
            self.backlog.cancel_reservation(reservation);
        }
        self.discard_entry(entry, reason);
        None
    }

    /// Moves the backlog's evicted entries to `detached`.
    pub fn detach_evicted_entries(
        &mut self,
        policy: &ResolvedPolicy,
    ) -> Vec<(DetachedKey, EvictedEntry)> {
        let detach_entry = |evicted: EvictedEntry| {
            let role = match get_eviction_cause(policy, evicted.reason) {
                Some(_) => DetachedRole::Moving(evicted.unit_sequence),
                None => DetachedRole::Discarded,
            };
            (self.detached.insert(evicted.entry.clone(), role), evicted)
        };
        std::mem::take(&mut self.backlog.evicted).into_iter().map(detach_entry).collect()
    }

    /// Evicts an entry that is not in the backlog.
    pub fn discard_entry(&mut self, entry: Entry, reason: EvictionReason) {
        self.backlog.evicted.push(EvictedEntry::new(entry, reason));
    }

    #[inline]
    pub fn blocked_consumer_count(&self) -> usize {
        self.receivers.blocked_count() + self.observers.blocked_count()
    }

    /// Wakes the receivers and observers of `consumer`, or with `None` of all consumers.
    pub fn wake_consumers(&mut self, consumer: Option<ConsumerId>) {
        self.receivers.wake_all(consumer, &mut self.wakeups);
        self.observers.wake_all(consumer, &mut self.wakeups);
    }

    /// Wakes one receiver for each available message, in arrival order. A woken receiver's next
    /// operation runs this again, so a wake-up that it does not use passes to the next.
    pub(super) fn wake_ready_consumers(&mut self) {
        if self.backlog.is_paused {
            return;
        }
        while let Some(consumer) = self.backlog.pop_notified_consumer() {
            self.receivers.add_candidates(consumer);
            self.observers.add_candidates(consumer);
        }
        self.observers.wake_ready(&mut self.backlog, false, &mut self.wakeups);
        self.receivers.wake_ready(&mut self.backlog, true, &mut self.wakeups);
    }
}
