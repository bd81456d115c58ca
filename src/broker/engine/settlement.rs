//! The outcome of a message that has left its backlog.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::Engine;
use super::delivery::ConsumerRegistration;
use crate::broker::capacity::CapacityCharge;
use crate::broker::dispatch::{
    Entry, EvictedEntry, EvictionReason, InFlightToken, OrderingKeys, SettlementAction,
    estimate_constraint_bytes,
};
use crate::broker::queue::{DetachedKey, QueueShared, QueueState, get_eviction_cause};
use crate::message::{ContentRef, DeadLetterCause, DeliveryInfo, Message};
use crate::util::escape::truncate_str;

#[derive(Clone)]
pub(super) enum SettlementOrigin {
    Consumer(Arc<ConsumerRegistration>),
    Queue(Arc<QueueShared>),
}

impl SettlementOrigin {
    #[inline]
    pub fn queue(&self) -> &Arc<QueueShared> {
        match self {
            Self::Consumer(consumer) => &consumer.queue,
            Self::Queue(queue) => queue,
        }
    }
}

pub(super) enum RemovalCause {
    Delivered(InFlightToken, SettlementAction),
    Evicted(EvictionReason),
    /// The body is corrupt, and has been quarantined.
    Corrupt(Option<InFlightToken>),
}

/// The entry's capacity stays reserved until this is applied, so a queue never appears empty
/// before the journal records that it is.
pub(in crate::broker) struct Settlement {
    pub(super) origin: SettlementOrigin,
    pub(super) key: DetachedKey,
    pub(super) store_id: Option<NonZeroU64>,
    pub(super) delivery_count: u32,
    pub(super) cause: RemovalCause,
    /// The message, if a dead letter needs it and it has been fetched.
    pub(super) content: ContentRef,
    pub(super) parked_unit: Option<String>,
    /// The last-value key of a dead letter.
    pub(super) last_value_key: Option<String>,
    pub(super) is_move_reserved: bool,
}

impl Settlement {
    #[inline]
    pub(super) fn new(
        origin: SettlementOrigin,
        key: DetachedKey,
        store_id: Option<NonZeroU64>,
        delivery_count: u32,
        cause: RemovalCause,
    ) -> Self {
        Self {
            origin,
            key,
            store_id,
            delivery_count,
            cause,
            content: ContentRef::default(),
            parked_unit: None,
            last_value_key: None,
            is_move_reserved: false,
        }
    }

    pub fn from_evicted(
        queue: Arc<QueueShared>,
        (key, evicted): (DetachedKey, EvictedEntry),
    ) -> Self {
        let Entry { store_id, delivery_count, .. } = evicted.entry;
        let cause = RemovalCause::Evicted(evicted.reason);
        let settlement =
            Self::new(SettlementOrigin::Queue(queue), key, store_id, delivery_count, cause);
        Self { parked_unit: evicted.parked_unit, ..settlement }
    }

    #[inline]
    pub(super) fn queue(&self) -> &Arc<QueueShared> {
        self.origin.queue()
    }

    /// Sets `content` from the queue's entry. Returns `false` if the body is only on disk.
    pub(super) fn fetch_resident_content(&mut self) -> bool {
        if !self.content.is_present() {
            self.content =
                self.origin.queue().state.lock().detached.get_mut(self.key).entry.content.clone();
        }
        self.content.is_present()
    }

    pub(super) fn get_message(&self) -> Option<Message> {
        self.content
            .is_present()
            .then(|| Message::from_content(self.content.clone(), DeliveryInfo::default()))
    }

    /// Returns why the message becomes a dead letter, if it does.
    #[inline]
    pub(super) fn get_dead_letter_cause(&self) -> Option<DeadLetterCause> {
        match &self.cause {
            RemovalCause::Delivered(_, SettlementAction::DeadLetter(cause)) => Some(cause.clone()),
            RemovalCause::Evicted(reason) => get_eviction_cause(&self.queue().policy, *reason),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn needs_move(&self) -> bool {
        !self.is_move_reserved && self.get_dead_letter_cause().is_some()
    }

    /// Releases the memory that no limit counts: the body, and all but `max_reason_bytes` of the reason.
    pub(super) fn shrink_for_deferral(&mut self, max_reason_bytes: usize) {
        self.content = ContentRef::default();
        if let RemovalCause::Delivered(
            _,
            SettlementAction::DeadLetter(DeadLetterCause::Rejected(reason)),
        ) = &mut self.cause
        {
            *reason = truncate_str(reason, max_reason_bytes).to_owned();
        }
    }

    fn get_token(&self) -> Option<InFlightToken> {
        match self.cause {
            RemovalCause::Delivered(token, _) => Some(token),
            RemovalCause::Evicted(_) => None,
            RemovalCause::Corrupt(token) => token,
        }
    }

    pub(super) fn mark_corrupt(&mut self) {
        self.cause = RemovalCause::Corrupt(self.get_token());
    }

    #[inline]
    pub(super) fn is_requeue(&self) -> bool {
        matches!(self.cause, RemovalCause::Delivered(_, SettlementAction::Requeue { .. }))
    }

    /// Turns the removal of a delivered message into a requeue, because its commit has failed.
    pub(super) fn convert_to_requeue(&mut self) {
        self.last_value_key = None;
        if let RemovalCause::Delivered(
            _,
            action @ (SettlementAction::Acknowledge | SettlementAction::DeadLetter(_)),
        ) = &mut self.cause
        {
            *action =
                SettlementAction::Requeue { delivery_count: self.delivery_count, delay_nanos: 0 };
        }
    }

    /// Applies the settlement to its queue, whose locked state is `state`.
    #[inline]
    pub(super) fn apply_to_queue(&mut self, engine: &Engine, state: &mut QueueState) {
        let entry = state.detached.remove(self.key);
        let queue = self.origin.queue();
        if queue.is_last_value_queue() {
            let dead_key = self.last_value_key.as_deref();
            engine.record_settled_value(
                queue,
                state,
                &entry,
                self.get_token(),
                dead_key,
                self.is_requeue(),
            );
        }
        let counts = &mut state.counts;
        match self.cause {
            RemovalCause::Delivered(
                token,
                SettlementAction::Requeue { delivery_count, delay_nanos },
            ) => {
                counts.returned += u64::from(delivery_count == self.delivery_count);
                let entry = Entry { delivery_count, ..entry };
                return requeue_entry(engine, queue, state, entry, token, delay_nanos);
            }
            RemovalCause::Delivered(token, SettlementAction::Acknowledge) => {
                counts.acknowledged += 1;
                state.backlog.settle_entry(token, false);
            }
            RemovalCause::Delivered(token, SettlementAction::DeadLetter(_))
            | RemovalCause::Corrupt(Some(token)) => {
                counts.dead += 1;
                state.backlog.settle_entry(token, true);
            }
            RemovalCause::Corrupt(None)
            | RemovalCause::Evicted(EvictionReason::DeliveriesExhausted) => counts.dead += 1,
            RemovalCause::Evicted(EvictionReason::Expired) => counts.expired += 1,
            RemovalCause::Evicted(EvictionReason::Dropped | EvictionReason::Superseded) => {
                counts.dropped += 1
            }
            RemovalCause::Evicted(EvictionReason::Purged) => counts.removed += 1,
        }
        state.record_removal(&entry);
        if let (Some(_), Some(journal)) = (entry.store_id, engine.journal.get()) {
            journal.cache.release_body(&entry);
        }
        // The body is freed with the settlement, after the lock is released.
        if !self.content.is_present() {
            self.content = entry.content;
        }
    }
}

fn requeue_entry(
    engine: &Engine,
    queue: &QueueShared,
    state: &mut QueueState,
    mut entry: Entry,
    token: InFlightToken,
    delay_nanos: u64,
) {
    // A closing broker may not have reached this queue yet, and must not redeliver.
    state.is_closed |= engine.check_open().is_err();
    if state.is_closed {
        state.backlog.settle_entry(token, false);
        return state.discard_entry(entry, EvictionReason::Purged);
    }
    // A retry needs memory in the backlog's indexes, and cannot be rejected for it.
    let retry_bytes = estimate_constraint_bytes(&OrderingKeys::default(), true, false);
    if delay_nanos > 0 && entry.charge.add_retry_bytes(retry_bytes) {
        let charge = CapacityCharge::new(0, retry_bytes.into());
        state.queued_usage += charge.usage;
        queue.overcommit_capacity(charge);
    }
    let retry_at_nanos =
        (delay_nanos > 0).then(|| engine.clock.get_deadline_after_nanos(delay_nanos));
    state.backlog.requeue_entry(entry, token, retry_at_nanos);
}
