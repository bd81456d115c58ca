//! Operations on one queue or subscription.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;

use crate::broker::dispatch::{
    DELAY_INDEX_BATCH_SIZE, DeliverySchedule, Entry, EntryPosition, EvictionReason,
};
use crate::broker::engine::{Engine, QueueBrowser, QueueLease, QueueScan};
use crate::error::{Error, Result};
use crate::message::Message;
use crate::names::{MessageId, QueueName};

pub(crate) fn browse_queue(
    engine: &Arc<Engine>,
    name: &QueueName,
    selector: &str,
) -> Result<QueueBrowser> {
    let selector = engine.settings.limits.parse_selector(selector)?;
    engine.process_deferred_moves();
    Ok(QueueBrowser::new(engine.lease_queue(name)?, selector, true))
}

pub(crate) fn purge_queue(engine: &Arc<Engine>, name: &QueueName) -> Result<u64> {
    let count = purge_messages(&engine.lease_queue(name)?)?;
    engine.sync_all().map(|()| count)
}

/// Removes every waiting message, and returns their number.
fn purge_messages(queue: &QueueLease) -> Result<u64> {
    let engine = &queue.engine;
    engine.process_deferred_moves();
    let may_have_keys =
        queue.policy.is_dead_letter_queue || !queue.records.lock().duplicate_keys.is_empty();
    if !may_have_keys {
        return Ok(engine.purge_entries(queue));
    }
    let mut count = 0;
    for scanned in QueueScan::new(engine, queue) {
        let message = read_unless_corrupt(queue, &scanned.entry)?;
        count += u64::from(remove_message(queue, scanned.position, message.as_ref(), |_| true));
    }
    Ok(count)
}

/// Removes a waiting message whose schedule satisfies `predicate`. That frees its duplicate key,
/// which for a dead letter is in its origin. Returns whether it was removed.
fn remove_message(
    queue: &QueueLease,
    position: EntryPosition,
    message: Option<&Message>,
    predicate: impl FnOnce(Option<DeliverySchedule>) -> bool,
) -> bool {
    let key = message.and_then(Message::duplicate_key);
    let origin = key
        .and(message)
        .and_then(Message::dead_letter_info)
        .and_then(|dead_letter| queue.engine.lease_queue(&dead_letter.origin).ok());
    queue.update_state(|state| {
        let is_removed = predicate(state.backlog.get_delivery_schedule(position))
            && state.backlog.evict_entry(position, EvictionReason::Purged);
        // Appended before the removal of the message, so that no crash leaves only the key.
        if is_removed && let Some(key) = key {
            let owner = origin.as_ref().unwrap_or(queue);
            queue
                .engine
                .update_records(owner, |records, frame| records.remove_duplicate_key(frame, key));
        }
        is_removed
    })
}

/// Its delivery reports a corrupt message, which must not block an operation on the others.
pub(super) fn read_unless_corrupt(queue: &QueueLease, entry: &Entry) -> Result<Option<Message>> {
    match queue.engine.read_message(queue, entry) {
        Err(error) if error.is_message_corruption() => Ok(None),
        result => result,
    }
}

pub(crate) fn set_paused(engine: &Arc<Engine>, name: &QueueName, is_paused: bool) -> Result<()> {
    store_paused(&engine.lease_queue(name)?, is_paused);
    engine.sync_all()
}

fn store_paused(queue: &QueueLease, is_paused: bool) {
    queue.update_state(|state| {
        state.backlog.is_paused = is_paused;
        queue.engine.update_records(queue, |records, frame| records.set_paused(frame, is_paused));
    });
}

pub(crate) fn delete_queue(engine: &Arc<Engine>, name: &QueueName) -> Result<()> {
    if !matches!(name, QueueName::Queue(_)) {
        return engine.unsubscribe(name);
    }
    let queue = engine.lease_queue(name)?;
    if queue.destination.is_temporary() {
        let reason = "only its own connection may delete a temporary queue";
        return Err(Error::invalid_destination(&queue.destination, reason));
    }
    let counts = queue.update_state(|state| state.backlog.count_messages());
    if counts.consumers + counts.in_flight > 0 {
        return Err(Error::in_use(name, "the queue has a consumer or an unsettled message"));
    }
    purge_messages(&queue)?;
    for unit in list_parked_units(&queue) {
        unpark_unit(&queue, &unit);
    }
    engine.update_records(&queue, |records, frame| records.clear_duplicate_keys(frame));
    store_paused(&queue, false);
    drop(queue);
    engine.sync_all()
}

fn list_parked_units(queue: &QueueLease) -> Vec<String> {
    queue.update_state(|state| state.backlog.iter_parked_units().map(str::to_owned).collect())
}

/// Returns whether `unit` was parked.
pub(crate) fn resume_unit(engine: &Arc<Engine>, name: &QueueName, unit: &str) -> Result<bool> {
    let was_parked = unpark_unit(&engine.lease_queue(name)?, unit);
    engine.sync_all().map(|()| was_parked)
}

fn unpark_unit(queue: &QueueLease, unit: &str) -> bool {
    // The record is removed first, because a resumed unit may be parked and recorded again.
    queue.engine.update_records(queue, |records, frame| records.remove_parked_unit(frame, unit));
    queue.update_state(|state| state.backlog.resume_unit(unit))
}

/// Returns whether the message `id` was found and still delayed.
pub(crate) fn cancel_delayed_message(
    engine: &Arc<Engine>,
    name: &QueueName,
    id: &MessageId,
) -> Result<bool> {
    let queue = engine.lease_queue(name)?;
    index_delayed_messages(&queue)?;
    let hash = hash_message_id(Some(id));
    for (position, entry) in queue.update_state(|state| state.backlog.find_delayed_entries(hash)) {
        let message = engine.read_message(&queue, &entry)?;
        if message.as_ref().is_some_and(|message| message.id().as_ref() == Some(id)) {
            let is_delayed = |schedule| matches!(schedule, Some(DeliverySchedule::Delay(_)));
            let is_cancelled = remove_message(&queue, position, message.as_ref(), is_delayed);
            return engine.sync_all().map(|()| is_cancelled);
        }
    }
    Ok(false)
}

/// Reads the ids of the delayed messages that the backlog has not indexed yet.
fn index_delayed_messages(queue: &QueueLease) -> Result<()> {
    queue.engine.process_all_deadlines(queue);
    loop {
        let entries = queue.update_state(|state| state.backlog.collect_unindexed_delayed_entries());
        let mut hashes = Vec::with_capacity(entries.len());
        for entry in &entries {
            let message = read_unless_corrupt(queue, entry)?;
            hashes.push(hash_message_id(message.and_then(|message| message.id()).as_ref()));
        }
        queue.update_state(|state| {
            for (entry, hash) in entries.iter().zip(hashes) {
                state.backlog.index_delayed_entry(entry.sort_key, hash);
            }
        });
        if entries.len() < DELAY_INDEX_BATCH_SIZE {
            return Ok(());
        }
    }
}

fn hash_message_id(id: Option<&MessageId>) -> u64 {
    FixedState::default().hash_one(id)
}
