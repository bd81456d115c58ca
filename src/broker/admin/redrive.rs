//! Moving dead letters back to their origin queues.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::browse_queue;
use super::unit_order::sort_within_units;
use crate::broker::dispatch::{
    EntryPosition, EvictionReason, OrderingKeys, UnitInsertPosition, UnitSequence,
};
use crate::broker::engine::{
    Batch, Durability, Engine, MoveOptions, QueueLease, QueueSender, SendKind, Settlement,
};
use crate::broker::queue::DetachedRole;
use crate::error::{Error, Result, StoreError};
use crate::message::{DeadLetterProvenance, Message};
use crate::names::{QueueName, pattern};
use crate::runtime::{Caller, block_on};

/// The result of a redrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Redriven {
    /// The number of messages that were moved back to their origin.
    pub moved: u64,
    /// The number of selected messages that were not moved. They are not dead letters, their origin
    /// is full, no longer exists or has been redefined, or a later last value has replaced them.
    pub left: u64,
}

/// After a crash each message is in exactly one queue.
pub(crate) fn redrive_messages(
    engine: &Arc<Engine>,
    name: &QueueName,
    selector: &str,
) -> Result<Redriven> {
    let mut redrive = Redrive {
        source: engine.lease_queue(name)?,
        batch: Batch::default(),
        full_queue_ids: HashSet::default(),
        counts: Redriven::default(),
    };
    let positions = redrive.select_messages(selector)?;
    let result = positions.into_iter().try_for_each(|position| redrive.move_message(position));
    redrive.commit_moves().and(result).map(|()| redrive.counts)
}

struct Redrive {
    source: QueueLease,
    batch: Batch,
    /// No later message is moved to these origins, so that none overtakes one that did not fit.
    full_queue_ids: HashSet<u64>,
    counts: Redriven,
}

impl Redrive {
    /// Returns the positions of the messages to move, with each unit in its original order.
    fn select_messages(&mut self, selector: &str) -> Result<Vec<EntryPosition>> {
        let engine = &self.source.engine;
        let mut browser = browse_queue(engine, &self.source.name, selector)?;
        let mut positions = Vec::new();
        let mut members_by_unit: HashMap<_, Vec<_>> = HashMap::default();
        let mut latest_by_key = HashMap::default();
        let mut latest_sequences_by_origin = HashMap::default();
        while let Some((position, message)) = browser.read_next_entry()? {
            let Some((origin, provenance)) = find_origin(engine, &message) else {
                self.counts.left += 1;
                continue;
            };
            // Without the policy the key is unknown, so the sequence identifies a latest value.
            if engine.settings.is_maintenance_mode && provenance.is_latest_value_tracked {
                let latest_sequences = latest_sequences_by_origin
                    .entry(origin.name.clone())
                    .or_insert_with(|| collect_dead_value_sequences(&origin));
                if !provenance
                    .arrival_sequence
                    .is_some_and(|sequence| latest_sequences.contains(&sequence))
                {
                    self.counts.left += 1;
                    continue;
                }
            }
            let arrival = position.sort_key.sequence();
            let keys = OrderingKeys::from_message(&message, &origin.policy);
            if let Some(key) = keys.last_value {
                let latest = latest_by_key
                    .entry((origin.name.clone(), key.into_owned()))
                    .or_insert((0, None));
                let (_, older_index) = (*latest).min((arrival, Some(positions.len())));
                *latest = (*latest).max((arrival, Some(positions.len())));
                positions.push(Some(position));
                if let Some(index) = older_index {
                    positions[index] = None;
                    self.counts.left += 1;
                }
            } else {
                positions.push(Some(position));
            }
            if let Some(unit) = keys.unit {
                let members =
                    members_by_unit.entry((origin.name.clone(), unit.to_owned())).or_default();
                members.push((positions.len() - 1, (get_unit_sequence(provenance), arrival)));
            }
        }
        sort_within_units(&mut positions, members_by_unit.into_values());
        Ok(positions.into_iter().flatten().collect())
    }

    fn move_message(&mut self, position: EntryPosition) -> Result<()> {
        let (source, engine) = (&self.source, &self.source.engine);
        let Some(entry) = source.update_state(|state| state.backlog.peek_entry(position).cloned())
        else {
            return Ok(());
        };
        let Some(mut message) = engine.read_message(source, &entry)? else {
            return Ok(());
        };
        let Some((origin, provenance)) = find_origin(engine, &message)
            .filter(|(origin, _)| !self.full_queue_ids.contains(&origin.id))
        else {
            self.counts.left += 1;
            return Ok(());
        };
        let options = MoveOptions {
            source_id: entry.store_id,
            dead_letter_origin: None,
            unit_position: get_unit_sequence(provenance)
                .map_or(UnitInsertPosition::Redriven, UnitInsertPosition::At),
            is_forced: true,
        };
        message.set_dead_letter(None);
        let origin_id = origin.id;
        match QueueSender::for_queue(origin).reserve_moved_message(
            message,
            SendKind::Move(&options),
            &mut self.batch,
        ) {
            Ok(()) => {}
            Err(
                Error::Full(_)
                | Error::NeverFits(_)
                | Error::InvalidDestination { .. }
                | Error::Store(StoreError::DiskFull { .. }),
            ) => {
                self.full_queue_ids.insert(origin_id);
                self.counts.left += 1;
                return Ok(());
            }
            Err(error) => return Err(error),
        }
        let removed = source.update_state(|state| {
            let removed = state.backlog.remove_entry(position, EvictionReason::Purged)?;
            Some((
                state
                    .detached
                    .insert(removed.entry.clone(), DetachedRole::Moving(removed.unit_sequence)),
                removed,
            ))
        });
        if let Some(removed) = removed {
            self.batch.settlements.push(Settlement::from_evicted(Arc::clone(source), removed));
            self.counts.moved += 1;
        } else if let Some(enqueue) = self.batch.enqueues.pop() {
            enqueue.cancel_reservation(engine);
        }
        if self.batch.is_full() { self.commit_moves() } else { Ok(()) }
    }

    fn commit_moves(&mut self) -> Result<()> {
        let confirmation =
            self.source.engine.commit_batch(&mut self.batch, [], Durability::Committed);
        Ok(block_on(confirmation.wait_for_result(Caller::Thread))?)
    }
}

fn collect_dead_value_sequences(origin: &QueueLease) -> HashSet<u64> {
    origin.records.lock().dead_values.values().map(|(sequence, _)| *sequence).collect()
}

fn get_unit_sequence(provenance: DeadLetterProvenance) -> Option<UnitSequence> {
    UnitSequence::from_bits(provenance.unit_sequence_bits?)
}

/// Returns the origin of a dead letter, if that still accepts it.
fn find_origin(
    engine: &Arc<Engine>,
    message: &Message,
) -> Option<(QueueLease, DeadLetterProvenance)> {
    let dead_letter = message.dead_letter_info()?;
    let origin = engine.lease_queue(&dead_letter.origin).ok()?;
    let provenance = dead_letter.provenance;
    (is_same_subscription(&origin, message, provenance)
        && is_latest_value(&origin, message, provenance))
    .then_some((origin, provenance))
}

/// An imported dead letter has no fingerprint, so it must match the subscription's definition.
fn is_same_subscription(
    origin: &QueueLease,
    message: &Message,
    provenance: DeadLetterProvenance,
) -> bool {
    match (origin.subscription_fingerprint.get(), provenance.subscription_fingerprint) {
        (None, _) => true,
        (Some(current), Some(original)) => *current == original,
        (Some(_), None) => {
            origin.engine.get_subscription_definition(&origin.name).is_some_and(|definition| {
                message.destination().is_none_or(|topic| {
                    !topic.is_topic() || pattern::matches(definition.topic.name(), topic.name())
                }) && definition.selector.is_none_or(|selector| selector.matches(message))
            })
        }
    }
}

fn is_latest_value(
    origin: &QueueLease,
    message: &Message,
    provenance: DeadLetterProvenance,
) -> bool {
    let Some(key) = OrderingKeys::from_message(message, &origin.policy).last_value else {
        return true;
    };
    origin.update_state(|state| {
        let get_dead_sequence =
            || origin.records.lock().dead_values.get(&*key).map(|(sequence, _)| *sequence);
        state.backlog.find_last_value(&key).is_none()
            && (!provenance.is_latest_value_tracked
                || get_dead_sequence() == provenance.arrival_sequence)
    })
}
