//! The part of a commit that goes through the journal.
//!
//! A batch that adds a message, or whose durability requires a sync, takes effect in memory only
//! after that sync. The thread that observes a sync applies every batch that it covers, in log
//! order. No message is therefore visible before it is durable, and recovery finds the same order.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Weak};
use std::task::Wake;

use smallvec::SmallVec;

use super::Durability;
use super::batch::PendingEnqueue;
use super::settlement::RemovalCause;
use super::{Batch, Engine, Event, Settlement};
use crate::broker::dispatch::SettlementAction;
use crate::broker::persistence::{
    Journal, MessageCopy, MoveSource, convert_to_entry_id, estimate_stored_size, write_message,
};
use crate::broker::queue::QueueShared;
use crate::error::{CommitError, Error, Result};
use crate::runtime::Caller;
use crate::runtime::clock::{Clock, NANOS_PER_MILLI};
use crate::store::{DeliveryState, FrameBuilder, LogPosition};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicBool, Ordering};

/// One frame holds a whole transaction, and its length has 32 bits.
const MAX_TRANSACTION_BYTES: u64 = 3 << 30;

#[derive(Default)]
pub(super) struct PendingCommits {
    /// The batches that are in the log and wait for their sync, in log order.
    batches: Mutex<VecDeque<(LogPosition, Batch)>>,
    /// Held while batches are applied, so that a removed batch is visible once this is free.
    apply_lock: Mutex<()>,
    is_sync_requested: AtomicBool,
    has_reported_failure: AtomicBool,
}

impl Engine {
    pub(super) fn get_journal(&self) -> &Journal {
        self.journal.get().expect("only an open journal creates stored entries and log positions")
    }

    pub(super) fn append_batch(
        self: &Arc<Self>,
        journal: &Journal,
        batch: &mut Batch,
        durability: Durability,
    ) -> Confirmation {
        if let Err(error) = validate_batch_size(batch) {
            return self.abort_batch(batch, error);
        }
        let enqueues = batch.enqueues.iter_mut();
        let disk_bytes =
            enqueues.map(|enqueue| u64::from(mem::take(&mut enqueue.disk_bytes))).sum();
        let needs_sync = matches!(durability, Durability::Synced | Durability::Committed)
            || !batch.enqueues.is_empty();
        let mut pending = needs_sync.then(|| self.pending_commits.batches.lock());
        let result = journal.store.append_frame(|frame| write_batch(self, frame, batch));
        if let (Ok((position, _)), Some(pending)) = (&result, &mut pending) {
            let was_duplicate = batch.was_duplicate;
            pending.push_back((*position, mem::take(batch)));
            batch.was_duplicate = was_duplicate;
        }
        drop(pending);
        journal.store.release_space(disk_bytes);
        let (position, duplicates) = match result {
            Ok(appended) => appended,
            Err(error) => {
                return self.abort_batch(batch, self.check_open().err().unwrap_or(error.into()));
            }
        };
        self.discard_duplicates(duplicates);
        if !needs_sync {
            self.apply_batch(batch);
            journal.schedule_sync();
            if durability == Durability::Deferred {
                return Confirmation::Done;
            }
        }
        Confirmation::Pending(PendingConfirmation { engine: self.clone(), position, needs_sync })
    }

    /// Syncs the log up to `position`, and applies every batch that the sync covers.
    pub(super) fn sync_log(self: &Arc<Self>, position: LogPosition) -> Result<()> {
        let (store, pending) = (&self.get_journal().store, &self.pending_commits);
        let result = store.sync_up_to(position);
        let apply_guard = pending.apply_lock.lock();
        let gate = self.enter_commit_gate();
        // Read after `result`: a store that has stopped syncs no further.
        let synced_position = store.synced_position();
        let is_decided = |(position, _): &mut _| result.is_err() || *position <= synced_position;
        let pop_decided_batch = || pending.batches.lock().pop_front_if(is_decided);
        while let Some((position, mut batch)) = pop_decided_batch() {
            if position <= synced_position {
                self.apply_batch(&mut batch);
            } else {
                self.roll_back_batch(&mut batch);
            }
        }
        drop((gate, apply_guard));
        if result.is_err()
            && let Some(error) = store.get_failure()
            && !pending.has_reported_failure.swap(true, Ordering::Relaxed)
        {
            self.events.emit_event(|| Event::Problem(error.into()));
        }
        Ok(result?)
    }

    /// Whether a batch is in the log and may not be visible yet.
    pub(super) fn has_pending_commits(&self) -> bool {
        let PendingCommits { batches, apply_lock, .. } = &self.pending_commits;
        !batches.lock().is_empty() || apply_lock.try_lock().is_none()
    }

    /// Syncs and applies everything that has been appended.
    pub(in crate::broker) fn sync_all(self: &Arc<Self>) -> Result<()> {
        self.check_open()?;
        let Some(journal) = self.journal.get() else {
            return Ok(());
        };
        self.sync_log(journal.store.end_position())?;
        journal.store.get_failure().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Stores no more records for `queue`, and applies the pending commits that have some.
    pub(super) fn stop_storing_messages(self: &Arc<Self>, queue: &QueueShared) -> Result<()> {
        let pending = self.pending_commits.batches.lock();
        queue.records.lock().stored_name = None;
        drop(pending);
        self.sync_all()
    }

    /// Lists the keys that are in a window although their messages are not yet visible.
    #[cfg(feature = "serde")]
    pub(super) fn list_unconfirmed_duplicate_keys(&self) -> foldhash::HashSet<(u64, String)> {
        let batches = self.pending_commits.batches.lock();
        let enqueues = batches.iter().flat_map(|(_, batch)| &batch.enqueues);
        let get_key = |enqueue: &PendingEnqueue| {
            Some((enqueue.queue.id, enqueue.entry.peek_message()?.duplicate_key()?.to_owned()))
        };
        enqueues.filter_map(get_key).collect()
    }

    fn request_sync(self: &Arc<Self>) {
        if !self.pending_commits.is_sync_requested.swap(true, Ordering::SeqCst) {
            let engine = self.clone();
            self.get_journal().sync_executor.spawn_job(move || {
                engine.pending_commits.is_sync_requested.store(false, Ordering::SeqCst);
                // A failure is reported as an event.
                _ = engine.sync_log(engine.get_journal().store.end_position());
            });
        }
    }
}

/// Starts the journal's deferred sync.
pub(super) struct SyncWaker(pub Weak<Engine>);

impl Wake for SyncWaker {
    fn wake(self: Arc<Self>) {
        if let Some(engine) = self.0.upgrade() {
            engine.get_journal().clear_sync_schedule();
            engine.request_sync();
        }
    }
}

fn is_same_message(a: &PendingEnqueue, b: &PendingEnqueue) -> bool {
    a.entry.content.is_same_allocation(&b.entry.content)
}

fn validate_batch_size(batch: &Batch) -> Result<()> {
    let mut size = 0;
    for copies in batch.enqueues.chunk_by(is_same_message) {
        let PendingEnqueue { entry, queue, .. } = &copies[0];
        size +=
            u64::from(estimate_stored_size(entry.size as usize, &queue.destination, copies.len()));
    }
    if size > MAX_TRANSACTION_BYTES {
        return Err(Error::LimitExceeded {
            what: "the transaction's size in bytes",
            size,
            limit: MAX_TRANSACTION_BYTES,
        });
    }
    Ok(())
}

/// Writes `batch` to `frame`, and returns the duplicates that it has removed from it.
fn write_batch(
    engine: &Engine,
    frame: &mut FrameBuilder<'_>,
    batch: &mut Batch,
) -> Vec<PendingEnqueue> {
    let clock = &*engine.clock;
    let duplicates = engine.extract_duplicates(batch, Some(frame));
    for enqueues in batch.enqueues.chunk_by_mut(is_same_message) {
        let message = enqueues[0].entry.peek_message();
        let source = (enqueues[0].move_options.as_deref()).map(|options| MoveSource {
            store_id: options.source_id,
            is_redrive: options.is_redrive(),
        });
        let mut copies = SmallVec::<_, 1>::new();
        for enqueue in enqueues.iter_mut().filter(|enqueue| enqueue.is_stored) {
            let owner = enqueue.queue.records.lock().get_or_define_owner(frame);
            copies.extend(owner.map(|owner| MessageCopy {
                owner,
                policy: &enqueue.queue.policy,
                unit_sequence:
                    enqueue.unit_reservation.map(|reservation| reservation.unit_sequence),
                store_id: &mut enqueue.entry.store_id,
            }));
        }
        if let Some(message) = message {
            write_message(frame, &message, &mut copies, source);
        }
    }
    // Only an imported message has earlier deliveries.
    for PendingEnqueue { entry, hints, is_retry, .. } in &batch.enqueues {
        if let Some(store_id) = entry.store_id
            && (entry.delivery_count > 0 || *is_retry)
        {
            let delay_nanos =
                hints.deliver_at_nanos.unwrap_or(0).saturating_sub(clock.get_monotonic_nanos());
            let state = create_delivery_state(entry.delivery_count, delay_nanos, clock);
            frame.set_delivery_state(convert_to_entry_id(store_id), state);
        }
    }
    for settlement in &batch.settlements {
        write_settlement(frame, settlement, clock);
    }
    duplicates
}

fn write_settlement(frame: &mut FrameBuilder<'_>, settlement: &Settlement, clock: &Clock) {
    if let Some(unit) = &settlement.parked_unit {
        settlement.queue().records.lock().insert_parked_unit(Some(frame), unit);
    }
    let Some(id) = settlement.store_id.map(convert_to_entry_id) else {
        return;
    };
    match settlement.cause {
        RemovalCause::Delivered(_, SettlementAction::Requeue { delivery_count, delay_nanos }) => {
            frame.set_delivery_state(id, create_delivery_state(delivery_count, delay_nanos, clock));
        }
        // An unreadable message is removed only by quarantining it, which preserves its bytes.
        RemovalCause::Corrupt(_) => {}
        _ => frame.remove_entry(id),
    }
}

fn create_delivery_state(delivery_count: u32, delay_nanos: u64, clock: &Clock) -> DeliveryState {
    let retry_delay_millis = delay_nanos.div_ceil(NANOS_PER_MILLI);
    let retry_at_millis = if delay_nanos == 0 {
        0
    } else {
        clock.get_unix_millis().saturating_add(retry_delay_millis)
    };
    DeliveryState { delivery_count, retry_at_millis, retry_delay_millis }
}

/// The result of a commit, which finishes whether or not anyone waits for it.
pub(crate) enum Confirmation {
    Done,
    Failed(Box<CommitError>),
    Pending(PendingConfirmation),
}

/// A commit that is in the log, but not yet as durable as requested.
pub(crate) struct PendingConfirmation {
    engine: Arc<Engine>,
    position: LogPosition,
    /// Cleared by the caller that runs the sync.
    needs_sync: bool,
}

impl Confirmation {
    /// Whether [`wait_for_result`](Self::wait_for_result) would not wait for the disk.
    pub(crate) fn is_complete(&self) -> bool {
        let Self::Pending(pending) = self else {
            return true;
        };
        let store = &pending.engine.get_journal().store;
        store.synced_position() >= pending.position || store.get_failure().is_some()
    }

    /// Starts the sync in the background, for a caller that will not wait yet.
    pub(crate) fn request_sync(&self) {
        if let Self::Pending(PendingConfirmation { engine, needs_sync: true, .. }) = self {
            engine.request_sync();
        }
    }

    #[inline]
    pub(crate) async fn wait_for_result(self, caller: Caller) -> Result<(), CommitError> {
        let mut pending = match self {
            Self::Done => return Ok(()),
            Self::Failed(error) => return Err(*error),
            Self::Pending(pending) => pending,
        };
        let (journal, position) = (pending.engine.get_journal(), pending.position);
        journal.record_caller(caller);
        let result = if mem::take(&mut pending.needs_sync) {
            let engine = pending.engine.clone();
            journal.sync_executor.run_job(caller, move || engine.sync_log(position)).await
        } else {
            journal.write_log(position, caller).await
        };
        result.map_err(CommitError::OutcomeUnknown)
    }
}

impl Drop for PendingConfirmation {
    fn drop(&mut self) {
        if self.needs_sync {
            self.engine.request_sync();
        }
    }
}
