//! Messages that leave a queue without being consumed, and their events.

use std::sync::Arc;

use super::settlement::RemovalCause;
use super::{Batch, Durability, Engine, Event, Settlement};
use crate::broker::dispatch::{EvictedEntry, EvictionReason};
use crate::broker::queue::{DetachedKey, QueueShared};
use crate::runtime::{Caller, block_on};
use crate::settings::get_dead_letter_queue;

impl Engine {
    /// Commits the removal of `evicted`. A thread waits until the dead letters are visible.
    pub(super) fn settle_evicted_entries(
        self: &Arc<Self>,
        queue: &Arc<QueueShared>,
        evicted: Vec<(DetachedKey, EvictedEntry)>,
        caller: Caller,
    ) {
        // A store that failed to open retains the entries for the next attempt.
        if evicted.is_empty() || (self.has_store && self.journal.get().is_none()) {
            return;
        }
        let mut batch = Batch::default();
        let settlements =
            evicted.into_iter().map(|evicted| Settlement::from_evicted(queue.clone(), evicted));
        batch.settlements.extend(settlements);
        let confirmation = self.commit_batch(&mut batch, [], Durability::Deferred);
        if caller == Caller::Thread {
            // A stopped store reports its error on its next use.
            _ = block_on(confirmation.wait_for_result(caller));
            self.process_deferred_moves();
        }
    }

    pub(super) fn emit_settlement_events(&self, settlements: &[Settlement]) {
        let is_same_eviction = |a: &Settlement, b: &Settlement| {
            matches!((&a.cause, &b.cause), (RemovalCause::Evicted(a), RemovalCause::Evicted(b)) if a == b)
                && Arc::ptr_eq(a.queue(), b.queue())
        };
        for run in settlements.chunk_by(is_same_eviction) {
            let (origin, count) = (run[0].queue(), run.len() as u64);
            let get_name = || origin.name.clone();
            match run[0].cause {
                RemovalCause::Evicted(EvictionReason::Expired) => {
                    self.events.emit_event(|| Event::Expired { queue: get_name(), count });
                }
                RemovalCause::Evicted(EvictionReason::Dropped) => {
                    self.events.emit_event(|| Event::Dropped { queue: get_name(), count });
                }
                _ => {}
            }
            for settlement in run {
                if let Some(cause) = settlement.get_dead_letter_cause() {
                    self.events.emit_event(|| Event::DeadLettered {
                        queue: get_name(),
                        message: settlement.get_message().and_then(|message| message.id()),
                        moved_to: get_dead_letter_queue(&origin.policy, &origin.name, &cause),
                        cause,
                    });
                }
                if let Some(unit) = &settlement.parked_unit {
                    self.events
                        .emit_event(|| Event::UnitParked { queue: get_name(), unit: unit.clone() });
                }
            }
        }
    }
}
