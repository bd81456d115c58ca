//! The reference broker's redrive.

use super::durability::DurabilityLevel;
use super::history::Filter;
use super::queue::{EntryStatus, ModelEntry, ModelMessage};
use super::reference::ReferenceBroker;

impl ReferenceBroker {
    /// Returns the origin of the dead letter `message`, if that still accepts it.
    fn find_origin(&mut self, message: &ModelMessage) -> Option<usize> {
        let index = self.find_or_create_queue(&message.dead_letter.as_ref()?.origin)?;
        let origin = &self.queues[index];
        let is_latest_value = (origin.get_last_value_key(&message.spec))
            .is_none_or(|key| origin.dead_values.get(&key) == Some(&message.serial));
        (origin.subscription == message.origin_subscription && is_latest_value).then_some(index)
    }

    /// Returns the number of messages moved and the number left.
    pub(super) fn redrive(&mut self, source: usize, filter: Filter) -> (u64, u64) {
        let entries: Vec<_> =
            self.queues[source].list_waiting_entries(filter).into_iter().cloned().collect();
        let selected_count = entries.len() as u64;
        let mut candidates: Vec<_> = (entries.into_iter())
            .filter_map(|entry| Some((self.find_origin(&entry.message)?, entry)))
            .collect();
        sort_within_units(&mut candidates);
        let mut moves = Vec::new();
        for (origin, entry) in candidates {
            let queue = &self.queues[origin];
            if (queue.entries.len() as u64) < queue.policy.max_messages {
                let address = self.stage_entry(origin, entry.message.to_moved_message(None));
                self.queues[origin].get_entry(address.1).unit_sequence =
                    entry.message.origin_unit_sequence;
                moves.push((entry.id, address));
            }
        }
        self.counts.removed += moves.len() as u64;
        let mut modifies_store = false;
        for &(id, to) in &moves {
            modifies_store |=
                self.store_entry(to) | self.queues[source].get_entry(id).record.is_some();
            self.remove_entry((source, id));
        }
        if modifies_store {
            self.durability.flush_log(DurabilityLevel::Synced);
        }
        for (_, to) in &moves {
            self.enqueue_entry(*to, EntryStatus::Waiting);
        }
        (moves.len() as u64, selected_count - moves.len() as u64)
    }
}

/// Permutes the dead letters of each origin and unit into their original order.
fn sort_within_units(candidates: &mut [(usize, ModelEntry)]) {
    for first in 0..candidates.len() {
        for second in first + 1..candidates.len() {
            let [(first_unit, first_sequence), (second_unit, second_sequence)] = [first, second]
                .map(|index| {
                    let (origin, ModelEntry { message, .. }) = &candidates[index];
                    (message.spec.unit.map(|unit| (*origin, unit)), message.origin_unit_sequence)
                });
            if first_unit.is_some() && first_unit == second_unit && second_sequence < first_sequence
            {
                candidates.swap(first, second);
            }
        }
    }
}
