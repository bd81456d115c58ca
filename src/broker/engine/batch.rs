//! Sends and settlements that take effect together.

use std::mem;
use std::sync::Arc;

use super::{Engine, MoveOptions, Settlement};
use crate::broker::capacity::{CapacityCharge, ResourceUsage, TransactionUsage};
use crate::broker::dispatch::{
    DeliverySchedule, Entry, MAX_ENTRIES_PER_LOCK, OrderingKeys, UnitReservation,
};
use crate::broker::queue::{EnqueueHints, QueueShared, QueueState};
use crate::message::{DeliveryInfo, Message};

/// A batch that the broker fills by itself is committed at this size.
const MAX_BULK_BYTES: u64 = 4 << 20;

/// The unit of every commit, acknowledgement, rollback, expiry and redrive.
///
/// Dropping it releases the capacity and the unit positions that its messages have reserved.
#[derive(Default)]
pub(crate) struct Batch {
    /// Set by the first enqueue.
    engine: Option<Arc<Engine>>,
    pub(in crate::broker) enqueues: Vec<PendingEnqueue>,
    pub(in crate::broker) settlements: Vec<Settlement>,
    pub(super) usage: Option<Box<TransactionUsage>>,
    /// The memory of the messages that were moved or imported into it.
    pub(super) bulk_bytes: u64,
    /// Whether its last commit had enqueues, and discarded all of them as duplicates.
    pub was_duplicate: bool,
}

impl Batch {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.enqueues.is_empty() && self.settlements.is_empty()
    }

    /// Moves a new batch to the heap, unless nothing was added to it.
    #[inline(always)]
    pub(crate) fn into_box_if_used(self) -> Option<Box<Self>> {
        if self.engine.is_none() && self.settlements.capacity() == 0 && self.usage.is_none() {
            // It owns nothing, and a direct send would otherwise pay for a call of its destructor.
            mem::forget(self);
            return None;
        }
        Some(Box::new(self))
    }

    /// Whether a move or an import must commit before it adds another message.
    pub(in crate::broker) fn is_full(&self) -> bool {
        self.enqueues.len() >= MAX_ENTRIES_PER_LOCK || self.bulk_bytes >= MAX_BULK_BYTES
    }

    /// Returns the message that was reserved last.
    pub(crate) fn get_last_message(&self) -> Option<Message> {
        let content = self.enqueues.last()?.entry.content.clone();
        Some(Message::from_content(content, DeliveryInfo::default()))
    }

    #[inline]
    pub(super) fn push_enqueue(&mut self, engine: &Arc<Engine>, enqueue: PendingEnqueue) {
        self.engine.get_or_insert_with(|| engine.clone());
        self.enqueues.push(enqueue);
    }

    /// Brings the transaction's usage up to date. `count_deliveries` adds its new deliveries.
    pub(super) fn update_usage(
        &mut self,
        count_deliveries: &dyn Fn(&mut TransactionUsage),
    ) -> &TransactionUsage {
        let usage = &mut **self.usage.get_or_insert_default();
        for enqueue in &self.enqueues[usage.counted_enqueue_count..] {
            let charge = CapacityCharge {
                usage: ResourceUsage::from_entry(&enqueue.entry),
                budget_bytes: enqueue.budget_bytes.into(),
            };
            usage.record_addition(enqueue.queue.id, charge);
        }
        usage.counted_enqueue_count = self.enqueues.len();
        count_deliveries(usage);
        usage
    }

    /// Discards the reserved messages.
    #[cold]
    pub(super) fn cancel_enqueues(&mut self) {
        self.usage = None;
        if let Some(engine) = &self.engine {
            for enqueue in mem::take(&mut self.enqueues) {
                enqueue.cancel_reservation(engine);
            }
        }
    }
}

impl Drop for Batch {
    #[inline]
    fn drop(&mut self) {
        if !self.enqueues.is_empty() {
            self.cancel_enqueues();
        }
    }
}

/// One queue's copy of a message, between its reservation and its commit.
pub(in crate::broker) struct PendingEnqueue {
    pub queue: Arc<QueueShared>,
    pub entry: Entry,
    pub unit_reservation: Option<UnitReservation>,
    pub hints: EnqueueHints,
    pub move_options: Option<Box<MoveOptions>>,
    /// The charge of the entry once its body is in the store.
    pub overhead_bytes: u32,
    /// The bytes reserved in the memory budget and under the disk limit.
    pub budget_bytes: u32,
    pub disk_bytes: u32,
    pub is_stored: bool,
    /// An imported message may be waiting for a retry, not for its sender's delay.
    pub is_retry: bool,
    /// A message that the broker moves is never a duplicate.
    pub checks_duplicate_key: bool,
    /// Whether its commit may evict older messages, and whether it must evict its own size.
    pub may_evict: bool,
    pub exceeds_broker_limit: bool,
}

impl PendingEnqueue {
    pub fn is_redrive(&self) -> bool {
        self.move_options.as_ref().is_some_and(|options| options.is_redrive())
    }

    #[inline]
    pub fn can_use_ingress(&self) -> bool {
        self.hints.deliver_at_nanos.is_none() && !self.hints.has_ordering_keys && !self.is_stored
    }

    #[inline(always)]
    pub fn take_entry(&mut self) -> Entry {
        Entry { content: mem::take(&mut self.entry.content), ..self.entry }
    }

    /// Moves the entry into the backlog of its queue, whose locked state is `state`.
    pub fn push_to_backlog(&mut self, engine: &Engine, state: &mut QueueState) {
        let has_keys = self.hints.has_ordering_keys || self.queue.is_last_value_queue();
        let message = has_keys.then(|| self.entry.peek_message()).flatten();
        let keys = message.as_ref().map_or_else(OrderingKeys::default, |message| {
            OrderingKeys::from_message(message, &self.queue.policy)
        });
        let mut entry = self.take_entry();
        if let (Some(_), Some(journal)) = (entry.store_id, engine.journal.get()) {
            // From now on the cache accounts for the body.
            let mut released = CapacityCharge::release_entry(&entry);
            released.usage -= ResourceUsage::new(1, self.overhead_bytes.into());
            released.budget_bytes -= u64::from(self.overhead_bytes);
            state.released_capacity += released;
            entry.charge.remove_body(self.overhead_bytes);
            journal.cache.admit_body(&mut entry, 0);
        }
        let create_schedule =
            if self.is_retry { DeliverySchedule::Retry } else { DeliverySchedule::Delay };
        let schedule = self.hints.deliver_at_nanos.map(create_schedule);
        state.push_entry(entry, &keys, self.unit_reservation, schedule, self.is_redrive());
        if let Some(key) = &keys.last_value {
            engine.record_new_value(&self.queue, state, key);
        }
    }

    #[cold]
    pub fn cancel_reservation(self, engine: &Arc<Engine>) {
        if let Some(journal) = engine.journal.get() {
            journal.store.release_space(self.disk_bytes.into());
        }
        engine.update_queue(&self.queue, |state| {
            state.released_capacity += CapacityCharge::release_entry(&self.entry);
            if let Some(reservation) = self.unit_reservation {
                state.backlog.cancel_reservation(reservation);
            }
        });
    }
}
