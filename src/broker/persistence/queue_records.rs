//! The records that a queue has in the store besides its messages.

use std::mem;
use std::num::NonZeroU64;

use foldhash::HashMap;

use super::duplicates::DuplicateWindow;
use super::records::{self, QueueStateRecord, SubscriptionRecord};
use crate::names::QueueName;
use crate::store::{EntryId, FrameBuilder};

/// The frame that a change is written to, or `None` for a broker in memory.
pub(in crate::broker) type OptionalFrame<'a, 'b> = Option<&'a mut FrameBuilder<'b>>;

/// The queue state that changes in log order.
#[derive(Default)]
pub(in crate::broker) struct QueueRecords {
    /// The queue's name while the store accepts records for it.
    pub stored_name: Option<QueueName>,
    /// Written with the first record that needs it. Its id is the owner of all the others.
    pub definition_id: Option<EntryId>,
    pub paused_id: Option<EntryId>,
    pub duplicate_keys: DuplicateWindow,
    pub parked_unit_ids: HashMap<String, EntryId>,
    /// For each stored message that a later value has superseded in flight, the record of that.
    pub superseded_ids: HashMap<NonZeroU64, EntryId>,
    /// For each last-value key whose latest value is a dead letter, that message's arrival sequence.
    pub dead_values: HashMap<String, (u64, Option<EntryId>)>,
}

impl QueueRecords {
    /// Returns the owner for the queue's records, or `None` if the queue stores none.
    pub fn get_or_define_owner(&mut self, frame: &mut FrameBuilder<'_>) -> Option<u64> {
        let name = self.stored_name.as_ref()?;
        let define_queue = || records::write_queue(frame, name);
        Some(self.definition_id.get_or_insert_with(define_queue).get())
    }

    pub fn define_subscription(
        &mut self,
        frame: &mut FrameBuilder<'_>,
        record: &SubscriptionRecord,
    ) {
        self.definition_id = Some(records::write_subscription(frame, record));
    }

    fn write_record(
        &mut self,
        frame: &mut OptionalFrame<'_, '_>,
        record: QueueStateRecord<'_>,
    ) -> Option<EntryId> {
        let frame = frame.as_deref_mut()?;
        let owner = self.get_or_define_owner(frame)?;
        Some(record.write_to(frame, owner))
    }

    pub fn set_paused(&mut self, mut frame: OptionalFrame<'_, '_>, is_paused: bool) {
        if !is_paused {
            remove_entries(frame, self.paused_id.take());
        } else if self.paused_id.is_none() {
            self.paused_id = self.write_record(&mut frame, QueueStateRecord::Paused);
        }
    }

    /// Returns `false` if `key` is in the window already.
    pub fn insert_duplicate_key(
        &mut self,
        mut frame: OptionalFrame<'_, '_>,
        key: &str,
        now_millis: u64,
        is_persistent: bool,
        window_size: usize,
    ) -> bool {
        if self.duplicate_keys.contains(key) {
            return false;
        }
        let record = QueueStateRecord::DuplicateKey { key, inserted_at_millis: Some(now_millis) };
        let id = if is_persistent { self.write_record(&mut frame, record) } else { None };
        remove_entries(frame, self.duplicate_keys.insert(key, now_millis, id, window_size));
        true
    }

    pub fn remove_duplicate_key(&mut self, frame: OptionalFrame<'_, '_>, key: &str) {
        remove_entries(frame, self.duplicate_keys.remove(key));
    }

    pub fn remove_oldest_duplicate_key(&mut self, frame: OptionalFrame<'_, '_>) {
        remove_entries(frame, self.duplicate_keys.remove_oldest());
    }

    pub fn clear_duplicate_keys(&mut self, frame: OptionalFrame<'_, '_>) {
        remove_entries(
            frame,
            mem::take(&mut self.duplicate_keys).iter().filter_map(|key| key.store_id),
        );
    }

    pub fn insert_parked_unit(&mut self, mut frame: OptionalFrame<'_, '_>, unit: &str) {
        if !self.parked_unit_ids.contains_key(unit)
            && let Some(id) = self.write_record(&mut frame, QueueStateRecord::ParkedUnit(unit))
        {
            self.parked_unit_ids.insert(unit.to_owned(), id);
        }
    }

    pub fn remove_parked_unit(&mut self, frame: OptionalFrame<'_, '_>, unit: &str) {
        remove_entries(frame, self.parked_unit_ids.remove(unit));
    }

    pub fn insert_superseded(
        &mut self,
        mut frame: OptionalFrame<'_, '_>,
        key: &str,
        store_id: NonZeroU64,
    ) {
        let id = self.write_record(&mut frame, QueueStateRecord::Superseded { key, store_id });
        self.superseded_ids.extend(id.map(|id| (store_id, id)));
    }

    pub fn remove_superseded(&mut self, frame: OptionalFrame<'_, '_>, store_id: NonZeroU64) {
        remove_entries(frame, self.superseded_ids.remove(&store_id));
    }

    pub fn insert_dead_value(
        &mut self,
        mut frame: OptionalFrame<'_, '_>,
        key: &str,
        sequence: u64,
    ) {
        let id = self.write_record(&mut frame, QueueStateRecord::DeadValue { key, sequence });
        let replaced = self.dead_values.insert(key.to_owned(), (sequence, id));
        remove_entries(frame, replaced.and_then(|(_, id)| id));
    }

    pub fn remove_dead_value(&mut self, frame: OptionalFrame<'_, '_>, key: &str) {
        remove_entries(frame, self.dead_values.remove(key).and_then(|(_, id)| id));
    }

    pub fn clear_dead_values(&mut self, frame: OptionalFrame<'_, '_>) {
        remove_entries(
            frame,
            mem::take(&mut self.dead_values).into_values().filter_map(|(_, id)| id),
        );
    }

    /// Removes every record of a queue that has no messages, and accepts no more.
    pub fn remove_all(&mut self, mut frame: OptionalFrame<'_, '_>) {
        self.clear_duplicate_keys(frame.as_deref_mut());
        self.clear_dead_values(frame.as_deref_mut());
        let records = mem::take(self);
        let ids = records.parked_unit_ids.into_values().chain(records.superseded_ids.into_values());
        remove_entries(frame, ids.chain(records.paused_id).chain(records.definition_id));
    }
}

fn remove_entries(frame: OptionalFrame<'_, '_>, ids: impl IntoIterator<Item = EntryId>) {
    if let Some(frame) = frame {
        for id in ids {
            frame.remove_entry(id);
        }
    }
}
