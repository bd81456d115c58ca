//! Committing a batch, and applying it in memory.

use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::PendingEnqueue;
use super::delivery::{ConsumerRegistration, InFlightEntry};
use super::{Batch, Confirmation, Durability, Engine, Settlement, UnsettledDelivery};
use crate::broker::capacity::ResourceUsage;
use crate::broker::dispatch::{InFlightTokenBatch, MAX_ENTRIES_PER_LOCK};
use crate::broker::persistence::OptionalFrame;
use crate::broker::queue::{DetachedKey, EnqueueHints, EvictionQuota, QueueShared};
use crate::error::{CommitError, Error};
use crate::message::Disposition;

/// The queues that drop their oldest messages, and that a commit may have filled beyond a limit.
type OverfullQueues = Vec<(Arc<QueueShared>, EvictionQuota)>;

/// A larger body is freed after the queue's lock is released.
const MAX_BODY_FREED_UNDER_LOCK: u32 = 4096;
/// The capacity for enqueues that a batch retains from one transaction to the next.
const MAX_RETAINED_ENQUEUES: usize = 1024;

impl Engine {
    /// Makes the messages of `batch` visible and settles `deliveries`, atomically, and leaves
    /// `batch` empty. It never waits, and the commit finishes even if the result is dropped.
    #[inline]
    pub(crate) fn commit_batch(
        self: &Arc<Self>,
        batch: &mut Batch,
        deliveries: impl IntoIterator<Item = (UnsettledDelivery, Disposition)>,
        durability: Durability,
    ) -> Confirmation {
        batch.usage = None;
        batch.bulk_bytes = 0;
        batch.was_duplicate = false;
        let gate = (!batch.enqueues.is_empty()).then(|| self.enter_commit_gate());
        // Only a store or a closed broker can fail a commit. Without either, enqueues and final
        // acknowledgements are applied immediately.
        let can_fail = self.has_store || self.check_open().is_err();
        let mut overfull_queues = OverfullQueues::new();
        if !can_fail && !batch.enqueues.is_empty() {
            let duplicates = self.extract_duplicates(batch, None);
            self.discard_duplicates(duplicates);
            self.publish_enqueues(&mut batch.enqueues, &mut overfull_queues);
        }
        let mut acknowledged = AcknowledgedRun::default();
        for (mut delivery, disposition) in deliveries {
            let Some(in_flight) = delivery.0.take() else {
                continue;
            };
            let policy = &in_flight.consumer.queue.policy;
            if !can_fail && policy.is_final_acknowledgement(&disposition, in_flight.delivery_count)
            {
                acknowledged.add_entry(in_flight);
            } else {
                batch.settlements.push(in_flight.into_settlement(disposition));
            }
        }
        acknowledged.apply_to_queue();
        let mut confirmation = Confirmation::Done;
        if can_fail {
            confirmation = self.commit_remainder(batch, durability, gate.is_some());
        } else if !batch.is_empty() {
            // If an in-memory broker closed during the commit, no caller can observe a partial result.
            self.commit_remainder(batch, durability, gate.is_some());
        }
        if gate.is_some() {
            self.evict_excess_entries(overfull_queues);
            self.evict_excess_duplicate_keys();
        }
        confirmation
    }

    /// Only an export takes snapshots, so without that feature no commit pays for the gate.
    #[inline]
    pub(super) fn enter_commit_gate(&self) -> Option<impl Sized> {
        cfg!(feature = "serde").then(|| self.commit_gate.read())
    }

    #[inline(never)]
    fn commit_remainder(
        self: &Arc<Self>,
        batch: &mut Batch,
        durability: Durability,
        holds_gate: bool,
    ) -> Confirmation {
        let reserved = self.reserve_dead_letters(batch);
        if let Err(error) = self.check_open().and(reserved) {
            return self.abort_batch(batch, error);
        }
        let _gate = (!holds_gate && !batch.enqueues.is_empty()).then(|| self.enter_commit_gate());
        let changes_store = |batch: &Batch| {
            let mut enqueues = batch.enqueues.iter();
            let mut settlements = batch.settlements.iter();
            enqueues.any(|enqueue| enqueue.is_stored || enqueue.checks_duplicate_key)
                || settlements.any(|settlement| {
                    settlement.store_id.is_some() || settlement.parked_unit.is_some()
                })
        };
        // A value that is applied immediately would be replaced by an earlier one that awaits its sync.
        let follows_pending_value = |batch: &Batch| {
            batch.enqueues.iter().any(|enqueue| enqueue.queue.is_last_value_queue())
                && self.has_pending_commits()
        };
        if let Some(journal) = self.journal.get()
            && (changes_store(batch) || follows_pending_value(batch))
        {
            return self.append_batch(journal, batch, durability);
        }
        self.apply_batch(batch);
        Confirmation::Done
    }

    /// Enqueues come first, so that a transaction's sends are visible before its deliveries are
    /// removed. Eviction comes last, because those removals may make it unnecessary.
    pub(super) fn apply_batch(self: &Arc<Self>, batch: &mut Batch) {
        let mut overfull_queues = OverfullQueues::new();
        self.publish_enqueues(&mut batch.enqueues, &mut overfull_queues);
        let mut settlements = mem::take(&mut batch.settlements);
        self.apply_settlements(&mut settlements, &mut overfull_queues);
        self.emit_settlement_events(&settlements);
        self.evict_excess_entries(overfull_queues);
    }

    fn evict_excess_entries(self: &Arc<Self>, overfull_queues: OverfullQueues) {
        for (queue, mut quota) in overfull_queues {
            while !self.drain_and_update_queue(&queue, |state| {
                queue.evict_excess_entries(state, &mut quota)
            }) {}
        }
    }

    #[cold]
    pub(super) fn abort_batch(self: &Arc<Self>, batch: &mut Batch, error: Error) -> Confirmation {
        self.roll_back_batch(batch);
        Confirmation::Failed(Box::new(CommitError::RolledBack(error)))
    }

    /// Cancels the enqueues and requeues the deliveries, in memory only.
    pub(super) fn roll_back_batch(self: &Arc<Self>, batch: &mut Batch) {
        batch.cancel_enqueues();
        let mut settlements = mem::take(&mut batch.settlements);
        for settlement in &mut settlements {
            settlement.convert_to_requeue();
        }
        self.apply_settlements(&mut settlements, &mut OverfullQueues::new());
    }

    /// Locks each queue once for a run of its enqueues, and empties `enqueues`.
    fn publish_enqueues(
        self: &Arc<Self>,
        enqueues: &mut Vec<PendingEnqueue>,
        overfull_queues: &mut OverfullQueues,
    ) {
        for run in enqueues.chunk_by_mut(|a, b| Arc::ptr_eq(&a.queue, &b.queue)) {
            let queue = run[0].queue.clone();
            if queue.drops_oldest() && run.iter().any(|enqueue| enqueue.may_evict) {
                let excess_enqueues = run.iter().filter(|enqueue| enqueue.exceeds_broker_limit);
                let excess_bytes = excess_enqueues
                    .map(|enqueue| ResourceUsage::estimate_resident_bytes(enqueue.entry.size))
                    .sum();
                overfull_queues
                    .push((queue.clone(), EvictionQuota { excess_bytes, max_count: None }));
            }
            if queue.policy.is_dead_letter_queue {
                for enqueue in &mut *run {
                    self.charge_dead_letter(enqueue);
                }
            }
            for run in run.chunks_mut(MAX_ENTRIES_PER_LOCK) {
                if !queue.is_last_value_queue()
                    && run.iter().all(PendingEnqueue::can_use_ingress)
                    && let mut ingress = queue.lock_ingress()
                    && !ingress.is_closed()
                {
                    for enqueue in run {
                        ingress.push_entry(enqueue.take_entry(), EnqueueHints::default());
                    }
                    if ingress.publish_entries() {
                        self.drain_and_update_queue(&queue, |_| ());
                    }
                    continue;
                }
                self.drain_and_update_queue(&queue, |state| {
                    for enqueue in run {
                        enqueue.push_to_backlog(self, state);
                    }
                });
            }
        }
        enqueues.clear();
        enqueues.shrink_to(MAX_RETAINED_ENQUEUES);
    }

    /// Locks each queue once for a run of its settlements.
    fn apply_settlements(
        self: &Arc<Self>,
        settlements: &mut [Settlement],
        overfull_queues: &mut OverfullQueues,
    ) {
        for run in settlements.chunk_by_mut(|a, b| Arc::ptr_eq(a.queue(), b.queue())) {
            let origin = run[0].origin.clone();
            if origin.queue().drops_oldest()
                && let count @ 1.. = run.iter().filter(|settlement| settlement.is_requeue()).count()
            {
                let quota = EvictionQuota { excess_bytes: 0, max_count: Some(count) };
                overfull_queues.push((origin.queue().clone(), quota));
            }
            for run in run.chunks_mut(MAX_ENTRIES_PER_LOCK) {
                self.update_queue(origin.queue(), |state| {
                    for settlement in run {
                        settlement.apply_to_queue(self, state);
                    }
                });
            }
        }
    }

    pub(super) fn discard_duplicates(self: &Arc<Self>, duplicates: Vec<PendingEnqueue>) {
        for duplicate in duplicates {
            self.update_queue(&duplicate.queue, |state| state.counts.duplicates += 1);
            duplicate.cancel_reservation(self);
        }
    }

    /// Records the duplicate key of each enqueue, and extracts the enqueues whose key was known.
    pub(super) fn extract_duplicates(
        &self,
        batch: &mut Batch,
        mut frame: OptionalFrame<'_, '_>,
    ) -> Vec<PendingEnqueue> {
        let is_duplicate = |enqueue: &mut PendingEnqueue| {
            let queue = &enqueue.queue;
            if enqueue.checks_duplicate_key
                && let Some(message) = enqueue.entry.peek_message()
                && let Some(key) = message.duplicate_key()
            {
                return !self.duplicate_key_budget.track_update(queue, |records| {
                    self.insert_duplicate_key(
                        queue,
                        records,
                        frame.as_deref_mut(),
                        key,
                        enqueue.is_stored,
                    )
                });
            }
            false
        };
        let duplicates: Vec<_> = batch.enqueues.extract_if(.., is_duplicate).collect();
        batch.was_duplicate = !duplicates.is_empty() && batch.enqueues.is_empty();
        duplicates
    }
}

/// Consecutive acknowledgements of one consumer, applied under one lock.
#[derive(Default)]
struct AcknowledgedRun {
    consumer: Option<Arc<ConsumerRegistration>>,
    tokens: InFlightTokenBatch,
    keys: SmallVec<DetachedKey, 16>,
}

impl AcknowledgedRun {
    #[inline(always)]
    fn add_entry(&mut self, in_flight: InFlightEntry) {
        let is_same_consumer = |consumer| Arc::ptr_eq(consumer, &in_flight.consumer);
        if self.tokens.is_full()
            || self.keys.len() == MAX_ENTRIES_PER_LOCK
            || !self.consumer.as_ref().is_some_and(is_same_consumer)
        {
            self.apply_to_queue();
            self.consumer = Some(in_flight.consumer);
        }
        self.tokens.push(in_flight.token);
        self.keys.push(in_flight.key);
    }

    #[inline]
    fn apply_to_queue(&mut self) {
        if let Some(consumer) = self.consumer.take() {
            let mut large_entries = Vec::new();
            consumer.engine.update_queue(&consumer.queue, |state| {
                for key in &self.keys {
                    let entry = state.detached.remove(*key);
                    state.record_removal(&entry);
                    if entry.size > MAX_BODY_FREED_UNDER_LOCK {
                        large_entries.push(entry);
                    }
                }
                state.counts.acknowledged += self.keys.len() as u64;
                self.keys.clear();
                state.backlog.acknowledge_entries(consumer.id, &mut self.tokens);
            });
        }
    }
}
