//! The lifecycle of a queue's messages: enqueued, waiting, in flight, and settled or evicted.

use std::mem;
use std::num::NonZeroU64;
use std::sync::Arc;

use foldhash::HashMap;

use super::deadlines::Deadlines;
use super::eligibility::EligibilityIndex;
use super::entry_table::{ConstrainedEntry, ConstrainedId, EntryTable, ReleaseTime};
use super::last_values::{LastValueState, LastValues};
use super::{
    ConsumerConfig, ConsumerId, ConsumerStatus, DeliverySchedule, Entry, EntryPosition,
    EvictedEntry, EvictionReason, IdleGroupBudget, InFlightToken, InFlightTokenBatch,
    MAX_ENTRIES_PER_LOCK, OrderingKeys, SortKey, UnitInsertPosition, UnitReservation, UnitSequence,
    record_visits,
};
use crate::settings::{OnExpiry, ResolvedPolicy};

/// The result of [`Backlog::find_next_entry`].
pub(crate) enum NextEntry {
    Found(EntryPosition),
    Empty,
    /// The scan reached its limit. Release the lock and call again.
    Incomplete,
    /// The selector needs messages that are on disk: see [`Backlog::collect_unevaluated_entries`].
    NeedsDiskRead,
}

/// The number of messages in each state, and of open consumers.
pub(crate) struct MessageCounts {
    pub ready: usize,
    pub blocked: usize,
    pub delayed: usize,
    pub in_flight: usize,
    pub consumers: usize,
}

/// The messages and consumers of one queue.
pub(crate) struct Backlog {
    pub is_paused: bool,
    /// Entries removed without delivery, which the caller settles after it releases the lock.
    pub evicted: Vec<EvictedEntry>,
    /// Messages in flight that a newer value has superseded. The caller drains it.
    pub superseded_in_flight: Vec<InFlightToken>,
    /// The memory that the caller has charged for parked units.
    pub charged_parked_bytes: u64,
    /// For each last-value key whose latest value is evicted and not yet in its dead-letter queue,
    /// that entry's arrival sequence and store id.
    pub moving_values: HashMap<String, (u64, Option<NonZeroU64>)>,
    pub(super) last_sequence: u64,
    in_flight_count: usize,
    pub(super) deadlines: Deadlines,
    pub(super) index: EligibilityIndex,
    pub(super) last_values: LastValues,
    policy: Arc<ResolvedPolicy>,
}

/// Enqueueing.
impl Backlog {
    pub(crate) fn new(policy: Arc<ResolvedPolicy>, idle_group_budget: IdleGroupBudget) -> Self {
        Self {
            is_paused: false,
            evicted: Vec::new(),
            superseded_in_flight: Vec::new(),
            charged_parked_bytes: 0,
            moving_values: HashMap::default(),
            last_sequence: 0,
            in_flight_count: 0,
            deadlines: Deadlines::new(&policy),
            index: EligibilityIndex::new(idle_group_budget),
            last_values: LastValues::default(),
            policy,
        }
    }

    /// Ensures that no sequence below `next_sequence` is allocated from now on.
    pub(crate) fn raise_next_sequence(&mut self, next_sequence: u64) {
        self.last_sequence = self.last_sequence.max(next_sequence.saturating_sub(1));
    }

    #[inline]
    fn assign_sequence(&mut self, entry: &mut Entry) {
        self.last_sequence += 1;
        entry.sort_key = entry.sort_key.with_sequence(self.last_sequence);
    }

    /// Adds a message that has no ordering keys and no delivery time.
    #[inline(always)]
    pub(crate) fn push_unconstrained_entry(&mut self, mut entry: Entry) {
        self.assign_sequence(&mut entry);
        self.deadlines.add_expiry(&entry, None);
        if self.index.consumers.has_selector_cursors() {
            let position = EntryPosition::new(entry.sort_key, None);
            self.index.consumers.add_entry_candidate(position, &mut entry);
        }
        self.index.entries.unconstrained.push(entry);
    }

    /// Adds any message, and returns its position if it is constrained. A message in a unit takes
    /// the position of `reservation`, or else the back of the unit.
    pub(crate) fn push_entry(
        &mut self,
        mut entry: Entry,
        keys: &OrderingKeys<'_>,
        reservation: Option<UnitReservation>,
        schedule: Option<DeliverySchedule>,
    ) -> Option<EntryPosition> {
        if keys.is_empty() && schedule.is_none() {
            self.push_unconstrained_entry(entry);
            return None;
        }
        let id = match (reservation, keys.unit) {
            (Some(reservation), _) => reservation.entry_id,
            (None, Some(unit)) => {
                self.reserve_unit_position(unit, UnitInsertPosition::Back).entry_id
            }
            (None, None) => self.index.entries.constrained.insert(ConstrainedEntry::default()),
        };
        let constrained = &mut self.index.entries.constrained[id];
        constrained.group = keys.group.map(|name| self.index.groups.add_reference(name));
        constrained.closes_group = keys.closes_group;
        if let Some(key) = &keys.last_value {
            let (last_value, old_id) = self.last_values.add_reference(key, id);
            constrained.last_value = Some(last_value);
            if let Some(old_id) = old_id {
                self.supersede_entry(old_id);
            }
        }
        self.assign_sequence(&mut entry);
        let position = EntryPosition::new(entry.sort_key, Some(id));
        self.insert_constrained_entry(id, entry, schedule);
        Some(position)
    }

    fn supersede_entry(&mut self, id: ConstrainedId) {
        let constrained = &self.index.entries.constrained[id];
        if let Some(position) = constrained.get_position(id) {
            self.evict_entry(position, EvictionReason::Superseded);
        } else if let Some(consumer) = constrained.consumer {
            self.superseded_in_flight.push(InFlightToken { consumer, constrained_id: Some(id) });
        }
    }

    fn insert_constrained_entry(
        &mut self,
        id: ConstrainedId,
        entry: Entry,
        schedule: Option<DeliverySchedule>,
    ) {
        self.deadlines.add_expiry(&entry, Some(id));
        if let Some(schedule) = schedule {
            self.deadlines.add_schedule(EntryPosition::new(entry.sort_key, Some(id)), schedule);
        }
        self.index.insert_entry(id, entry, schedule);
    }

    /// Reserves a position in unit `name`, which blocks the later messages of the unit until the
    /// reservation is pushed or cancelled.
    pub(crate) fn reserve_unit_position(
        &mut self,
        name: &str,
        insert_position: UnitInsertPosition,
    ) -> UnitReservation {
        let unit = self.index.find_or_insert_unit(name);
        let unit_sequence =
            self.index.units[unit].allocate_sequence(insert_position, &mut self.last_sequence);
        let constrained =
            ConstrainedEntry { unit: Some(unit), unit_sequence, ..ConstrainedEntry::default() };
        let entry_id = self.index.entries.constrained.insert(constrained);
        self.index.insert_into_unit(entry_id);
        UnitReservation { entry_id, unit_sequence }
    }

    pub(crate) fn cancel_reservation(&mut self, reservation: UnitReservation) {
        self.index.remove_from_unit(reservation.entry_id, false);
        self.free_constrained_entry(reservation.entry_id);
    }
}

/// Finding the next entry.
impl Backlog {
    /// Finds the entry that consumer `id` would receive. The caller processes deadlines first.
    #[inline(always)]
    pub(crate) fn find_next_entry(&mut self, id: ConsumerId) -> NextEntry {
        if !self.may_receive(id) {
            return NextEntry::Empty;
        }
        let consumers = &mut self.index.consumers;
        if consumers.table[id].config.selector.is_some()
            && let Some(mut cursor) = consumers.take_selector_cursor(id)
        {
            let next = cursor.find_next_match(&mut self.index, id);
            self.index.consumers.table[id].selector_cursor = Some(cursor);
            return next;
        }
        let mut first = self.index.entries.unconstrained.get_first_position();
        if consumers.ready_count > 0
            && let Some(ready) = consumers.find_first_ready(id)
            && first.is_none_or(|first| ready.sort_key < first.sort_key)
        {
            first = Some(ready);
        }
        first.map_or(NextEntry::Empty, NextEntry::Found)
    }

    /// Finds the next entry while expired entries remain, if evicting them cannot change the result.
    pub(crate) fn find_next_unexpired_entry(
        &mut self,
        id: ConsumerId,
        unix_millis: u64,
    ) -> NextEntry {
        // A constrained entry may be blocked by an expired one, or its delivery time may have passed.
        if self.index.entries.constrained.is_empty()
            && let NextEntry::Found(position) = self.find_next_entry(id)
            && let Some(entry) = self.peek_entry(position)
            && (entry.expires_at == 0 || entry.expires_at > unix_millis)
        {
            return NextEntry::Found(position);
        }
        NextEntry::Incomplete
    }

    /// Whether no entry is waiting and consumer `id` would receive any new unconstrained entry.
    #[inline(always)]
    pub(crate) fn allows_direct_dequeue(&self, id: ConsumerId) -> bool {
        self.index.entries.count_waiting() == 0 && self.may_receive_any_shared_entry(id)
    }

    #[inline]
    fn may_receive_any_shared_entry(&self, id: ConsumerId) -> bool {
        self.may_receive(id) && self.index.consumers.table[id].config.selector.is_none()
    }

    #[inline]
    fn may_receive(&self, id: ConsumerId) -> bool {
        record_visits(1);
        let consumers = &self.index.consumers;
        let is_active = |active_id| active_id == id && self.deadlines.retries.len() == 0;
        consumers.get_active_exclusive().is_none_or(is_active)
            && !self.is_paused
            && consumers.table[id].status == ConsumerStatus::Started
    }

    /// Whether consumer `id` would receive every entry that [`count_shared_entries`] counts. If not,
    /// a change adds it to the [notified consumers](Self::pop_notified_consumer).
    ///
    /// [`count_shared_entries`]: Self::count_shared_entries
    pub(crate) fn poll_shared_entries(&mut self, id: ConsumerId) -> bool {
        let is_ready = self.may_receive_any_shared_entry(id);
        self.index.consumers.table[id].awaits_notification |= !is_ready;
        is_ready
    }

    /// Whether consumer `id` may have an entry through its selector, its groups or its session's
    /// units. If not, a change adds it to the [notified consumers](Self::pop_notified_consumer).
    pub(crate) fn poll_specific_entries(&mut self, id: ConsumerId) -> bool {
        let is_ready = if self.may_receive_any_shared_entry(id) {
            self.index.consumers.has_reserved_entries(id)
        } else {
            !matches!(self.find_next_entry(id), NextEntry::Empty)
        };
        self.index.consumers.table[id].awaits_notification |= !is_ready;
        is_ready
    }

    /// Returns a consumer that must be polled again, and may have been removed. Resuming a paused
    /// queue notifies no consumer, so the caller does not poll while the queue is paused.
    #[inline]
    pub(crate) fn pop_notified_consumer(&mut self) -> Option<ConsumerId> {
        self.index.consumers.notified.pop()
    }

    /// After [`NextEntry::NeedsDiskRead`], returns the entries to read and evaluate outside the lock.
    pub(crate) fn collect_unevaluated_entries(&self, id: ConsumerId) -> Vec<Entry> {
        let cursor = self.index.consumers.table[id].selector_cursor.as_ref();
        cursor.map_or_default(|cursor| cursor.collect_unevaluated_entries(&self.index, id))
    }

    /// Records whether an entry that was read from disk matches the selector of consumer `id`.
    pub(crate) fn record_selector_result(
        &mut self,
        id: ConsumerId,
        evaluated: &Entry,
        is_match: bool,
    ) {
        if let Some(cursor) = &mut self.index.consumers.table[id].selector_cursor {
            cursor.record_result(evaluated, is_match);
        }
    }
}

/// Dequeueing, settlement and eviction.
impl Backlog {
    /// Dequeues and settles the entry at `position`. Returns `None` for an entry in a unit, whose
    /// successor must wait for the settlement. The caller increments the delivery count.
    #[inline(always)]
    pub(crate) fn dequeue_and_settle_entry(
        &mut self,
        consumer: ConsumerId,
        position: EntryPosition,
    ) -> Option<Entry> {
        let Some(id) = position.constrained_id else {
            return self.remove_unconstrained_entry(position.sort_key);
        };
        if self.index.entries.constrained[id].unit.is_some() {
            return None;
        }
        let entry = self.dequeue_constrained_entry(id, consumer)?;
        self.settle_constrained_entry(id, false);
        Some(entry)
    }

    /// Dequeues the entry at `position` and counts it as in flight.
    #[inline(always)]
    pub(crate) fn dequeue_entry(
        &mut self,
        consumer: ConsumerId,
        position: EntryPosition,
        get_coarse_millis: impl FnOnce() -> u64,
    ) -> Option<(Entry, InFlightToken)> {
        let constrained_id = position.constrained_id;
        let mut entry = match constrained_id {
            None => self.remove_unconstrained_entry(position.sort_key)?,
            Some(id) => self.dequeue_constrained_entry(id, consumer)?,
        };
        entry.increment_delivery_count();
        self.in_flight_count += 1;
        let record = &mut self.index.consumers.table[consumer];
        if record.in_flight_count == 0 {
            record.in_flight_since = get_coarse_millis();
        }
        record.in_flight_count += 1;
        Some((entry, InFlightToken { consumer, constrained_id }))
    }

    #[inline(never)]
    fn dequeue_constrained_entry(
        &mut self,
        id: ConstrainedId,
        consumer: ConsumerId,
    ) -> Option<Entry> {
        let entry = self.remove_constrained_entry(id)?;
        self.index.acquire_ownership(id, consumer);
        Some(entry)
    }

    /// Removes a message in flight. If `is_dead_letter` is set, the policy may park its unit.
    #[inline]
    pub(crate) fn settle_entry(&mut self, token: InFlightToken, is_dead_letter: bool) {
        if let Some(id) = token.constrained_id {
            self.settle_constrained_entry(id, is_dead_letter && self.policy.park_units);
        }
        self.subtract_in_flight(token.consumer, 1);
    }

    /// Removes acknowledged messages, and clears `tokens`.
    #[inline]
    pub(crate) fn acknowledge_entries(
        &mut self,
        consumer: ConsumerId,
        tokens: &mut InFlightTokenBatch,
    ) {
        for &id in &tokens.constrained_ids {
            self.settle_constrained_entry(id, false);
        }
        tokens.constrained_ids.clear();
        self.subtract_in_flight(consumer, mem::take(&mut tokens.count));
    }

    fn settle_constrained_entry(&mut self, id: ConstrainedId, should_park: bool) {
        self.index.release_ownership(id, should_park);
        self.free_constrained_entry(id);
    }

    /// Returns a message in flight to its original position, unless a newer value superseded it.
    pub(crate) fn requeue_entry(
        &mut self,
        entry: Entry,
        token: InFlightToken,
        retry_at_nanos: Option<u64>,
    ) {
        let constrained = &mut self.index.entries.constrained;
        let id =
            token.constrained_id.unwrap_or_else(|| constrained.insert(ConstrainedEntry::default()));
        if self.is_superseded(token) {
            self.evicted.push(self.create_evicted_entry(id, entry, EvictionReason::Superseded));
            return self.settle_entry(token, false);
        }
        self.index.insert_into_unit(id);
        self.index.release_ownership(id, false);
        self.insert_constrained_entry(id, entry, retry_at_nanos.map(DeliverySchedule::Retry));
        self.subtract_in_flight(token.consumer, 1);
    }

    #[inline]
    fn subtract_in_flight(&mut self, consumer: ConsumerId, count: usize) {
        self.in_flight_count -= count;
        self.index.consumers.table[consumer].in_flight_count -= count;
        self.index.reassign_ownership_if_settled(consumer);
    }

    /// Removes the entry at `position` if it is still waiting.
    pub(crate) fn remove_entry(
        &mut self,
        position: EntryPosition,
        reason: EvictionReason,
    ) -> Option<EvictedEntry> {
        let Some(id) = position.constrained_id else {
            let entry = self.remove_unconstrained_entry(position.sort_key)?;
            return Some(EvictedEntry::new(entry, reason));
        };
        self.peek_entry(position)?;
        let entry = self.remove_constrained_entry(id)?;
        if let Some(value_id) = self.index.entries.constrained[id].last_value
            && (reason == EvictionReason::DeliveriesExhausted
                || (reason == EvictionReason::Expired
                    && self.policy.on_expiry != OnExpiry::Discard))
        {
            let key = self.last_values.table.get_name(value_id).to_owned();
            self.moving_values.insert(key, (entry.sort_key.sequence(), entry.store_id));
        }
        let mut evicted = self.create_evicted_entry(id, entry, reason);
        let should_park = self.policy.park_units
            && matches!(reason, EvictionReason::Expired | EvictionReason::DeliveriesExhausted);
        if should_park && let Some(unit) = self.index.entries.constrained[id].unit {
            evicted.parked_unit = Some(self.index.units.get_name(unit).to_owned());
        }
        self.index.remove_from_unit(id, should_park);
        self.free_constrained_entry(id);
        Some(evicted)
    }

    /// Moves the entry at `position` to `evicted`, and returns whether it was still waiting.
    pub(crate) fn evict_entry(&mut self, position: EntryPosition, reason: EvictionReason) -> bool {
        self.remove_entry(position, reason).map(|evicted| self.evicted.push(evicted)).is_some()
    }

    fn create_evicted_entry(
        &self,
        id: ConstrainedId,
        entry: Entry,
        reason: EvictionReason,
    ) -> EvictedEntry {
        let constrained = &self.index.entries.constrained[id];
        EvictedEntry {
            unit_sequence: constrained.get_unit_sequence(),
            ..EvictedEntry::new(entry, reason)
        }
    }

    #[inline(always)]
    fn remove_unconstrained_entry(&mut self, key: SortKey) -> Option<Entry> {
        let entry = self.index.entries.unconstrained.remove(key)?;
        self.deadlines.remove_expiry(&entry);
        Some(entry)
    }

    /// Takes the entry stored under `id`, and removes it from every index except its unit.
    fn remove_constrained_entry(&mut self, id: ConstrainedId) -> Option<Entry> {
        let (entry, schedule) = self.index.take_entry(id)?;
        self.deadlines.remove_expiry(&entry);
        self.remove_schedule(entry.sort_key, schedule);
        Some(entry)
    }

    fn free_constrained_entry(&mut self, id: ConstrainedId) {
        if let Some(last_value) = self.index.entries.constrained[id].last_value {
            self.last_values.remove_reference(last_value, id);
        }
        self.index.free_entry(id, &self.policy);
    }
}

/// Consumers and parked units.
impl Backlog {
    pub(crate) fn add_consumer(&mut self, mut config: ConsumerConfig) -> ConsumerId {
        config.is_exclusive |= self.policy.exclusive;
        self.index.add_consumer(config)
    }

    #[inline]
    pub(crate) fn get_consumer_status(&self, id: ConsumerId) -> ConsumerStatus {
        self.index.consumers.table[id].status
    }

    /// Returns whether the status changed. `Closed` is final.
    pub(crate) fn set_consumer_status(&mut self, id: ConsumerId, status: ConsumerStatus) -> bool {
        let has_changed = self.index.consumers.set_status(id, status);
        if has_changed {
            self.index.reassign_ownership_if_settled(id);
        }
        has_changed
    }

    /// Removes a closed consumer that has no messages in flight.
    pub(crate) fn remove_consumer(&mut self, id: ConsumerId) {
        self.index.consumers.remove(id);
    }

    /// Blocks unit `name` until it is resumed.
    pub(crate) fn park_unit(&mut self, name: &str) {
        let unit = self.index.find_or_insert_unit(name);
        self.index.set_unit_parked(unit, true);
    }

    /// Returns whether unit `name` was parked.
    pub(crate) fn resume_unit(&mut self, name: &str) -> bool {
        self.index.units.find(name).is_some_and(|unit| self.index.set_unit_parked(unit, false))
    }

    #[inline]
    pub(crate) fn get_parked_unit_bytes(&self) -> u64 {
        self.index.parked_unit_bytes
    }

    pub(crate) fn iter_parked_units(&self) -> impl Iterator<Item = &str> {
        let parked = self.index.units.iter().filter(|(_, unit)| unit.is_parked);
        parked.map(|(id, _)| self.index.units.get_name(id))
    }
}

/// Deadlines.
impl Backlog {
    #[inline]
    pub(crate) fn has_deadlines(&self) -> bool {
        self.deadlines.expiries.len() | self.deadlines.count_scheduled() != 0
    }

    /// Returns the earliest expiry time, in Unix milliseconds.
    #[inline]
    pub(crate) fn get_next_expiry_millis(&self) -> Option<u64> {
        self.deadlines.expiries.get_first_deadline()
    }

    /// Returns the earliest scheduled delivery time, in monotonic nanoseconds.
    #[inline]
    pub(crate) fn get_next_delivery_nanos(&self) -> Option<u64> {
        let Deadlines { delays, retries, .. } = &self.deadlines;
        delays.get_first_deadline().into_iter().chain(retries.get_first_deadline()).min()
    }

    /// Evicts one batch of the entries that expired by `unix_millis`. Returns whether none remain.
    pub(crate) fn evict_expired_entries(&mut self, unix_millis: u64) -> bool {
        for _ in 0..MAX_ENTRIES_PER_LOCK {
            let Some(position) = self.deadlines.expiries.get_first_elapsed(unix_millis) else {
                return true;
            };
            self.evict_entry(position, EvictionReason::Expired);
        }
        false
    }

    /// Releases one batch of the entries scheduled by `monotonic_nanos`. Returns whether none remain.
    pub(crate) fn release_scheduled_entries(&mut self, monotonic_nanos: u64) -> bool {
        for _ in 0..MAX_ENTRIES_PER_LOCK {
            let Deadlines { delays, retries, .. } = &self.deadlines;
            let elapsed = retries
                .get_first_elapsed(monotonic_nanos)
                .or(delays.get_first_elapsed(monotonic_nanos));
            let Some(EntryPosition { sort_key, constrained_id: Some(id) }) = elapsed else {
                return true;
            };
            let schedule = self.index.take_schedule(id, sort_key);
            self.remove_schedule(sort_key, schedule);
        }
        false
    }

    #[inline]
    fn remove_schedule(&mut self, key: SortKey, schedule: Option<DeliverySchedule>) {
        if let Some(schedule) = schedule {
            self.deadlines.remove_schedule(key, schedule);
            // A retry blocks the exclusive consumer.
            if let Some(active_id) = self.index.consumers.get_active_exclusive() {
                self.index.consumers.notify_consumer(active_id);
            }
        }
    }

    /// Records that the delay of the recovered entry at `position` ended at `unix_millis`.
    pub(crate) fn record_elapsed_delay(&mut self, position: EntryPosition, unix_millis: u64) {
        if let Some(id) = position.constrained_id {
            let time = ReleaseTime::from_unix_millis(unix_millis);
            self.index.entries.set_release_time(id, position.sort_key, time);
        }
    }

    /// Changes the delivery time of a delayed or retrying entry, and returns whether it was one.
    pub(crate) fn reschedule_entry(
        &mut self,
        position: EntryPosition,
        deliver_at_nanos: u64,
    ) -> bool {
        if self.peek_entry(position).is_some()
            && let Some(id) = position.constrained_id
            && let Some(schedule) = &mut self.index.entries.constrained[id].schedule
        {
            self.deadlines.move_schedule(position, schedule, deliver_at_nanos);
            return true;
        }
        false
    }

    /// Returns one batch of the delayed entries whose message ids are not yet indexed.
    pub(crate) fn collect_unindexed_delayed_entries(&self) -> Vec<Entry> {
        let positions = self.deadlines.delay_index.iter_unindexed();
        positions.filter_map(|position| self.peek_entry(position).cloned()).collect()
    }

    /// Records `id_hash`, the hash of the message id of the delayed entry with sort key `key`.
    pub(crate) fn index_delayed_entry(&mut self, key: SortKey, id_hash: u64) {
        self.deadlines.delay_index.set_hash(key, id_hash);
    }

    pub(crate) fn find_delayed_entries(&self, id_hash: u64) -> Vec<(EntryPosition, Entry)> {
        let positions = self.deadlines.delay_index.find_by_hash(id_hash);
        positions
            .filter_map(|position| Some((position, self.peek_entry(position)?.clone())))
            .collect()
    }
}

/// Read-only queries.
impl Backlog {
    pub(crate) fn peek_entry(&self, position: EntryPosition) -> Option<&Entry> {
        self.index.entries.get(position)
    }

    #[inline]
    fn get_constraints(&self, id: Option<ConstrainedId>) -> Option<&ConstrainedEntry> {
        self.index.entries.constrained.get(id?)
    }

    pub(crate) fn get_delivery_schedule(
        &self,
        position: EntryPosition,
    ) -> Option<DeliverySchedule> {
        self.peek_entry(position)?;
        self.get_constraints(position.constrained_id)?.schedule
    }

    /// Returns the name of the unit of the waiting entry at `position`, and its sequence there.
    #[cfg(feature = "serde")]
    pub(crate) fn get_waiting_unit(&self, position: EntryPosition) -> Option<(&str, UnitSequence)> {
        self.peek_entry(position)?;
        self.get_unit(position.constrained_id)
    }

    #[cfg(feature = "serde")]
    pub(crate) fn get_in_flight_unit(&self, token: InFlightToken) -> Option<(&str, UnitSequence)> {
        self.get_unit(token.constrained_id)
    }

    #[cfg(feature = "serde")]
    fn get_unit(&self, id: Option<ConstrainedId>) -> Option<(&str, UnitSequence)> {
        let constrained = self.get_constraints(id)?;
        Some((self.index.units.get_name(constrained.unit?), constrained.unit_sequence))
    }

    pub(crate) fn get_in_flight_unit_sequence(&self, token: InFlightToken) -> Option<UnitSequence> {
        self.get_constraints(token.constrained_id)?.get_unit_sequence()
    }

    /// Whether the message of `token` makes its unit unavailable to other sessions.
    #[inline]
    pub(crate) fn locks_unit(&self, token: InFlightToken) -> bool {
        self.get_in_flight_unit_sequence(token).is_some()
    }

    /// Whether a newer message with the last-value key of `token` has been pushed.
    pub(crate) fn is_superseded(&self, token: InFlightToken) -> bool {
        token.constrained_id.is_some_and(|id| {
            let last_value = self.index.entries.constrained[id].last_value;
            last_value.is_some_and(|last_value| self.last_values.is_superseded(last_value, id))
        })
    }

    /// Returns the state of the newest message with last-value `key`, unless it has been removed.
    pub(crate) fn find_last_value(&self, key: &str) -> Option<LastValueState> {
        let id = self.last_values.find_newest(key)?;
        let position = self.index.entries.constrained[id].get_position(id);
        Some(position.map_or(LastValueState::InFlight, LastValueState::Waiting))
    }

    /// Returns the number of entries that are eligible for delivery.
    #[inline]
    pub(crate) fn get_ready_count(&self) -> usize {
        self.index.entries.unconstrained.len() + self.index.consumers.ready_count
    }

    /// Counts the ready entries that no unit or group reserves for a session or a consumer.
    pub(crate) fn count_shared_entries(&self) -> usize {
        self.index.entries.unconstrained.len() + self.index.consumers.shared_ready_set.len()
    }

    /// Whether the queue has state that must be retained even when it has no messages.
    pub(crate) fn has_retained_state(&self) -> bool {
        self.is_paused || !self.index.units.is_empty()
    }

    pub(crate) fn count_messages(&self) -> MessageCounts {
        let ready = self.get_ready_count();
        let delayed = self.deadlines.count_scheduled();
        MessageCounts {
            ready,
            blocked: self.index.entries.count_waiting() - ready - delayed,
            delayed,
            in_flight: self.in_flight_count,
            consumers: self.index.consumers.open_count,
        }
    }

    /// Returns the waiting entry that arrived first without a delay, and the one whose delay ended
    /// first. One of them has waited longest.
    pub(crate) fn find_longest_waiting_entries(&self) -> [Option<Entry>; 2] {
        let entries = &self.index.entries;
        [entries.find_oldest(&[&entries.undelayed]), entries.find_first_released()]
            .map(|position| entries.get(position?).cloned())
    }

    /// Returns the earliest arrival among the entries that are not in flight.
    pub(crate) fn find_oldest_waiting_entry(&self) -> Option<EntryPosition> {
        let EntryTable { undelayed, delayed, released, .. } = &self.index.entries;
        self.index.entries.find_oldest(&[undelayed, delayed, released])
    }
}
