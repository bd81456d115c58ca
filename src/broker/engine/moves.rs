//! Moves to dead-letter queues, and their retry after a read error or at a full queue.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::num::NonZeroU64;
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Duration;

use super::settlement::RemovalCause;
use super::{Batch, Durability, Engine, Event, MoveOptions, QueueSender, SendKind, Settlement};
use crate::broker::dispatch::{OrderingKeys, UnitInsertPosition, UnitSequence};
use crate::broker::persistence::convert_to_entry_id;
use crate::broker::queue::{DetachedRole, QueueShared};
use crate::error::{Capacity, Error, Result};
use crate::message::{DeadLetter, DeadLetterCause, DeadLetterProvenance, Message};
use crate::names::QueueName;
use crate::runtime::{Caller, TimerHandle, block_on, convert_to_nanos};
use crate::settings::get_dead_letter_queue;
use crate::util::escape::truncate_str;
use crate::util::sync::Mutex;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The length of a rejection's reason while the broker has no memory or disk space to spare.
const MIN_REASON_BYTES: usize = 64;

/// Settlements whose dead letters are not yet reserved. Their messages stay in their origin queues.
#[derive(Default)]
pub(super) struct DeferredMoves {
    /// The moves by the id of their origin, and whether their failure has been reported.
    by_origin: Mutex<BTreeMap<u64, (VecDeque<Settlement>, bool)>>,
    /// Held while moves are processed, so that they are visible once this is free.
    process_lock: Mutex<()>,
    retry_timer: Mutex<Option<TimerHandle>>,
}

impl DeferredMoves {
    /// After a restart, the origin queues move their stored messages again.
    pub fn clear(&self) {
        let _moves = mem::take(&mut *self.by_origin.lock());
    }
}

impl Engine {
    /// Adds an enqueue to `batch` for each dead letter, so that after a crash the message is in
    /// exactly one queue. A move that needs a read, or whose target is full, is deferred.
    ///
    /// A restart undoes a deferred rejection, so the transaction's sends would be repeated. If
    /// `batch` has sends, this fails instead, and the caller must roll it back.
    #[inline]
    pub(super) fn reserve_dead_letters(self: &Arc<Self>, batch: &mut Batch) -> Result<()> {
        if !batch.settlements.iter().any(Settlement::needs_move) {
            return Ok(());
        }
        let has_sends = !batch.enqueues.is_empty();
        // Messages that expire together stay in order, whichever of their bodies are resident.
        let is_eviction =
            |settlement: &Settlement| matches!(settlement.cause, RemovalCause::Evicted(_));
        let mut has_deferred = batch.settlements.iter_mut().any(|settlement| {
            is_eviction(settlement)
                && settlement.needs_move()
                && !settlement.fetch_resident_content()
        });
        let mut result = Ok(());
        for mut settlement in mem::take(&mut batch.settlements) {
            let mut is_deferred = result.is_ok() && settlement.needs_move();
            if is_deferred
                && !(has_deferred && is_eviction(&settlement))
                && settlement.fetch_resident_content()
            {
                let reserved = self.reserve_dead_letter(&mut settlement, batch);
                if reserved.is_ok() || (has_sends && settlement.store_id.is_some()) {
                    is_deferred = false;
                    result = reserved;
                }
            }
            if !is_deferred || self.check_open().is_err() {
                batch.settlements.push(settlement);
                continue;
            }
            let mut by_origin = self.deferred_moves.by_origin.lock();
            let (moves, has_failed) = by_origin.entry(settlement.queue().id).or_default();
            // A move that only needs a read follows immediately, and retains its whole reason.
            if *has_failed || settlement.content.is_present() {
                settlement.shrink_for_deferral(MIN_REASON_BYTES);
            }
            moves.push_back(settlement);
            has_deferred = true;
        }
        if has_deferred {
            self.schedule_deferred_moves(Duration::ZERO);
        }
        result
    }

    fn schedule_deferred_moves(self: &Arc<Self>, delay: Duration) {
        if self.check_open().is_err() {
            return self.deferred_moves.clear();
        }
        let timers = &self.clock.timers;
        let waker = Arc::new(RetryWaker(Arc::downgrade(self))).into();
        // Locked first, so that this timer cannot replace one that its own job has set.
        let mut timer = self.deferred_moves.retry_timer.lock();
        *timer = Some(timers.set_timer(timers.now() + convert_to_nanos(delay), waker));
    }

    /// Commits the deferred moves that are possible now, and waits for the disk.
    pub(in crate::broker) fn process_deferred_moves(self: &Arc<Self>) {
        let _guard = self.deferred_moves.process_lock.lock();
        let by_origin = mem::take(&mut *self.deferred_moves.by_origin.lock());
        let mut has_failed = false;
        for (origin_id, (mut moves, was_reported)) in by_origin {
            let Err(error) = self.commit_moves(&mut moves) else { continue };
            if !was_reported {
                self.events.emit_event(|| match error {
                    Error::Full(capacity) => Event::Full(capacity),
                    error => Event::Problem(error),
                });
            }
            let mut by_origin = self.deferred_moves.by_origin.lock();
            let shrunk_count = if was_reported { moves.len() } else { 0 };
            moves.extend(by_origin.remove(&origin_id).into_iter().flat_map(|(later, _)| later));
            for settlement in moves.range_mut(shrunk_count..) {
                settlement.shrink_for_deferral(MIN_REASON_BYTES);
            }
            by_origin.insert(origin_id, (moves, true));
            has_failed = true;
        }
        if has_failed {
            self.schedule_deferred_moves(RETRY_INTERVAL);
        }
    }

    /// Commits `moves` in bounded batches, up to the first that is not possible.
    fn commit_moves(self: &Arc<Self>, moves: &mut VecDeque<Settlement>) -> Result<()> {
        while !moves.is_empty() {
            let mut batch = Batch::default();
            let mut result = Ok(());
            while !batch.is_full()
                && let Some(settlement) = moves.front_mut()
            {
                result = self.load_and_reserve_dead_letter(settlement, &mut batch);
                if result.is_err() {
                    break;
                }
                batch.settlements.extend(moves.pop_front());
            }
            if !batch.is_empty() {
                let confirmation = self.commit_batch(&mut batch, [], Durability::Deferred);
                block_on(confirmation.wait_for_result(Caller::Thread))?;
            }
            result?;
        }
        Ok(())
    }

    fn load_and_reserve_dead_letter(
        self: &Arc<Self>,
        settlement: &mut Settlement,
        batch: &mut Batch,
    ) -> Result<()> {
        let is_resident = settlement.fetch_resident_content();
        if !is_resident {
            match self.read_or_quarantine_message(settlement.queue(), settlement.store_id) {
                Ok(message) => settlement.content = message.into_content(),
                Err(error) if error.is_message_corruption() => {
                    self.events.emit_event(|| Event::Problem(error));
                    settlement.mark_corrupt();
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
        self.reserve_dead_letter(settlement, batch)
            .inspect_err(|_| settlement.content = Default::default())
    }

    /// Reads the message of an entry that has left its backlog, and quarantines a corrupt one.
    pub(super) fn read_or_quarantine_message(
        &self,
        queue: &QueueShared,
        store_id: Option<NonZeroU64>,
    ) -> Result<Message> {
        let create_missing_error = || Error::UnreadableRecord(store_id.map_or(0, u64::from));
        let result = self.read_stored_message(queue, store_id);
        let result = result.and_then(|message| message.ok_or_else(create_missing_error));
        if let (Err(error), Some(store_id), Some(journal)) = (&result, store_id, self.journal.get())
            && error.is_message_corruption()
        {
            journal.store.quarantine_entry(convert_to_entry_id(store_id));
        }
        result
    }

    #[cold]
    fn reserve_dead_letter(
        self: &Arc<Self>,
        settlement: &mut Settlement,
        batch: &mut Batch,
    ) -> Result<()> {
        let (Some(cause), Some(mut message)) =
            (settlement.get_dead_letter_cause(), settlement.get_message())
        else {
            return Ok(());
        };
        let origin = settlement.queue().clone();
        let target = get_dead_letter_queue(&origin.policy, &origin.name, &cause);
        let sender = QueueSender::for_queue(self.lease_queue(&QueueName::Queue(target))?);
        let keys = OrderingKeys::from_message(&message, &origin.policy);
        let parked_unit = keys.unit.map(str::to_owned);
        let last_value_key = keys.last_value.map(String::from);
        let mut dead_letter = DeadLetter {
            cause,
            origin: origin.name.clone(),
            deliveries: settlement.delivery_count,
            provenance: get_provenance(settlement, last_value_key.is_some()),
        };
        let mut options = MoveOptions {
            source_id: settlement.store_id,
            dead_letter_origin: Some(origin.clone()),
            unit_position: UnitInsertPosition::Back,
            is_forced: false,
        };
        message.set_dead_letter(Some(dead_letter.clone()));
        match sender.reserve_moved_message(message.clone(), SendKind::Move(&options), batch) {
            // The move frees about as much as it adds, apart from the reason.
            Err(Error::Full(Capacity::Memory | Capacity::Disk) | Error::Store(_)) => {
                if let DeadLetterCause::Rejected(reason) = &mut dead_letter.cause {
                    *reason = truncate_str(reason, MIN_REASON_BYTES).to_owned();
                }
                message.set_dead_letter(Some(dead_letter));
                options.is_forced = true;
                sender.reserve_moved_message(message, SendKind::Move(&options), batch)?;
            }
            result => result?,
        }
        if origin.policy.park_units {
            settlement.parked_unit = parked_unit;
        }
        if let Some(key) = &last_value_key {
            let state = &mut *origin.state.lock();
            let entry = &state.detached.get_mut(settlement.key).entry;
            let token = match settlement.cause {
                RemovalCause::Delivered(token, _) => Some(token),
                _ => None,
            };
            self.record_dead_value(&origin, &state.backlog, entry, token, key);
        }
        settlement.last_value_key = last_value_key;
        settlement.is_move_reserved = true;
        Ok(())
    }
}

/// Returns what a redrive needs in order to restore the message's position in its origin.
fn get_provenance(settlement: &Settlement, has_last_value: bool) -> DeadLetterProvenance {
    let origin = settlement.queue();
    let state = &mut *origin.state.lock();
    let detached = state.detached.get_mut(settlement.key);
    let unit_sequence = match (&settlement.cause, detached.role) {
        (RemovalCause::Delivered(token, _), _) => state.backlog.get_in_flight_unit_sequence(*token),
        (_, DetachedRole::Moving(unit_sequence)) => unit_sequence,
        _ => None,
    };
    DeadLetterProvenance {
        unit_sequence_bits: unit_sequence.map(UnitSequence::to_bits),
        arrival_sequence: Some(detached.entry.sort_key.sequence()),
        subscription_fingerprint: origin.subscription_fingerprint.get().copied(),
        is_latest_value_tracked: has_last_value,
    }
}

struct RetryWaker(Weak<Engine>);

impl Wake for RetryWaker {
    fn wake(self: Arc<Self>) {
        if let Some(engine) = self.0.upgrade() {
            let job_engine = engine.clone();
            engine.deadline_executor.spawn_job(move || job_engine.process_deferred_moves());
        }
    }
}
