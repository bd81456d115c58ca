//! The records that keep a last-value queue from going back to an older value.
//!
//! They are appended under the queue's lock, so they precede the settlement of any later value.

use std::mem;

use super::Engine;
use crate::broker::dispatch::{Backlog, Entry, InFlightToken};
use crate::broker::queue::{QueueShared, QueueState};

impl Engine {
    /// Records that a message with `key` has been pushed to `queue`, whose locked state is `state`.
    pub(super) fn record_new_value(&self, queue: &QueueShared, state: &mut QueueState, key: &str) {
        let superseded_tokens = mem::take(&mut state.backlog.superseded_in_flight);
        let moving_id = state.backlog.moving_values.remove(key).and_then(|(_, store_id)| store_id);
        if superseded_tokens.is_empty()
            && moving_id.is_none()
            && queue.records.lock().dead_values.is_empty()
        {
            return;
        }
        self.update_records(queue, |records, mut frame| {
            records.remove_dead_value(frame.as_deref_mut(), key);
            // Recovery would deliver such a message again once the later value has been consumed.
            for store_id in superseded_tokens
                .iter()
                .filter_map(|token| state.stored_in_flight.get(token))
                .chain(&moving_id)
            {
                records.insert_superseded(frame.as_deref_mut(), key, *store_id);
            }
        });
    }

    /// Records that `entry` becomes a dead letter, if no later value with `key` has arrived. It is
    /// called before the move is appended, so that no crash leaves the dead letter without the record.
    pub(super) fn record_dead_value(
        &self,
        queue: &QueueShared,
        backlog: &Backlog,
        entry: &Entry,
        token: Option<InFlightToken>,
        key: &str,
    ) {
        let sequence = entry.sort_key.sequence();
        let has_later_value = match token {
            Some(token) => backlog.is_superseded(token),
            None => {
                backlog.find_last_value(key).is_some()
                    || backlog.moving_values.get(key).is_none_or(|(moving, _)| *moving != sequence)
            }
        };
        let records = queue.records.lock();
        let is_recorded = records.dead_values.get(key).is_some_and(|(dead, _)| *dead == sequence);
        let was_superseded =
            entry.store_id.is_some_and(|store_id| records.superseded_ids.contains_key(&store_id));
        drop(records);
        if !(has_later_value || was_superseded || is_recorded) {
            self.update_records(queue, |records, frame| {
                records.insert_dead_value(frame, key, sequence)
            });
        }
    }

    /// Records the settlement of `entry`, before the backlog learns of it. A dead letter has a `dead_key`.
    pub(super) fn record_settled_value(
        &self,
        queue: &QueueShared,
        state: &mut QueueState,
        entry: &Entry,
        token: Option<InFlightToken>,
        dead_key: Option<&str>,
        is_requeue: bool,
    ) {
        if let Some(token) = token {
            state.stored_in_flight.remove(&token);
        }
        // The removal of the queue's last other dead letter may have cleared the earlier record.
        if let Some(key) = dead_key {
            self.record_dead_value(queue, &state.backlog, entry, token, key);
            let moving_values = &mut state.backlog.moving_values;
            if moving_values
                .get(key)
                .is_some_and(|(moving, _)| *moving == entry.sort_key.sequence())
            {
                moving_values.remove(key);
            }
        }
        // Frees the table, and the key of any message that was corrupt and therefore not moved.
        if state.detached.moving_count == 0 && state.backlog.evicted.is_empty() {
            state.backlog.moving_values = Default::default();
        }
        // A closing broker discards its messages in memory only.
        if let Some(store_id) = entry.store_id
            && !is_requeue
            && self.check_open().is_ok()
            && queue.records.lock().superseded_ids.contains_key(&store_id)
        {
            self.update_records(queue, |records, frame| records.remove_superseded(frame, store_id));
        }
    }
}
