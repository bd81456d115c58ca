//! Which consumers may receive each waiting entry.

use std::mem;

use super::consumers::{Consumers, Visibility};
use super::entry_table::{ConstrainedEntry, ConstrainedId, EntryTable, ReleaseTime};
use super::groups::{GroupId, Groups};
use super::memory::estimate_parked_unit_bytes;
use super::order_units::{OrderUnit, OrderUnitId};
use super::{
    ConsumerConfig, ConsumerId, ConsumerStatus, DeliverySchedule, Entry, EntryPosition,
    IdleGroupBudget, SortKey, record_visits,
};
use crate::settings::ResolvedPolicy;
use crate::util::collections::NameTable;

/// Whether a consumer may receive a waiting entry, regardless of its selector.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Availability {
    Available,
    /// Only the owner or a retry of this group prevents the delivery.
    BlockedByGroup(GroupId),
    /// The entry's schedule or unit prevents the delivery.
    Blocked,
}

/// Keeps the consumers' ready sets consistent with the entries' schedules, units and groups.
pub(super) struct EligibilityIndex {
    pub entries: EntryTable,
    pub consumers: Consumers,
    pub units: NameTable<OrderUnit>,
    /// The memory of the parked units, which outlive their messages.
    pub parked_unit_bytes: u64,
    /// `None` while the reusable record is in `units`.
    reusable_unit: Option<OrderUnit>,
    pub groups: Groups,
}

/// Entries.
impl EligibilityIndex {
    pub(super) fn new(budget: IdleGroupBudget) -> Self {
        Self {
            entries: EntryTable::default(),
            consumers: Consumers::default(),
            units: NameTable::default(),
            reusable_unit: Some(OrderUnit::default().into_reusable()),
            parked_unit_bytes: 0,
            groups: Groups::new(budget),
        }
    }

    /// Stores `entry` under `id`, which is already in its unit.
    pub(super) fn insert_entry(
        &mut self,
        id: ConstrainedId,
        entry: Entry,
        schedule: Option<DeliverySchedule>,
    ) {
        let key = entry.sort_key;
        let constrained = &mut self.entries.constrained[id];
        constrained.entry = Some(entry);
        constrained.schedule = schedule;
        if let Some(group) = constrained.group {
            self.groups.table[group].waiting_count += 1;
        }
        self.entries.add_position(id, key);
        self.adjust_group_retry_count(id, schedule, 1);
        self.update_eligibility(id);
    }

    /// Takes the entry stored under `id` and its schedule. The caller removes `id` from its unit.
    pub(super) fn take_entry(
        &mut self,
        id: ConstrainedId,
    ) -> Option<(Entry, Option<DeliverySchedule>)> {
        let entry = self.entries.constrained[id].entry.take()?;
        self.entries.remove_position(id, entry.sort_key);
        let constrained = &mut self.entries.constrained[id];
        let schedule = constrained.schedule.take();
        let position = EntryPosition::new(entry.sort_key, Some(id));
        self.consumers.move_to_ready_set(position, constrained.visibility.take(), None);
        if let Some(group) = constrained.group {
            let group = &mut self.groups.table[group];
            group.waiting_count -= 1;
            if let Some(other) = group.set_membership((entry.sort_key, id), None) {
                self.update_visibility(other);
            }
        }
        self.adjust_group_retry_count(id, schedule, -1);
        Some((entry, schedule))
    }

    /// Clears and returns the schedule of entry `id`, whose delivery time has been reached.
    pub(super) fn take_schedule(
        &mut self,
        id: ConstrainedId,
        key: SortKey,
    ) -> Option<DeliverySchedule> {
        let schedule = self.entries.constrained[id].schedule;
        if let Some(DeliverySchedule::Delay(nanos)) = schedule {
            self.entries.set_release_time(id, key, ReleaseTime::from_monotonic_nanos(nanos));
        }
        self.entries.constrained[id].schedule = None;
        self.adjust_group_retry_count(id, schedule, -1);
        self.update_eligibility(id);
        schedule
    }

    /// Makes `consumer` the owner of the unit and the group of entry `id`, which it has dequeued.
    pub(super) fn acquire_ownership(&mut self, id: ConstrainedId, consumer: ConsumerId) {
        let constrained = &mut self.entries.constrained[id];
        constrained.consumer = Some(consumer);
        let ConstrainedEntry { group, unit, .. } = *constrained;
        if let Some(group_id) = group {
            let group = &mut self.groups.table[group_id];
            group.last_dequeued = Some(id);
            if group.owner.replace(consumer).is_none() {
                self.consumers.table[consumer].owned_groups.insert((group_id, ()));
                self.update_group(group_id);
            }
        }
        if let Some(unit) = unit {
            self.units[unit].increment_in_flight(&self.consumers.table[consumer]);
            self.remove_from_unit(id, false);
        }
    }

    /// Ends the ownership that lasts while entry `id` is in flight.
    pub(super) fn release_ownership(&mut self, id: ConstrainedId, should_park: bool) {
        let ConstrainedEntry { group, unit, consumer, .. } = self.entries.constrained[id];
        if let Some(unit_id) = unit {
            self.units[unit_id].decrement_in_flight();
            self.update_or_park_unit(unit_id, should_park);
        }
        if let Some(group) = group
            && self.groups.table[group].owner == consumer
            && consumer.is_some_and(|owner| self.consumers.table[owner].config.is_pooled)
        {
            self.unassign_group(group);
        }
    }

    /// Frees `id`, whose entry has been taken and removed from its unit.
    pub(super) fn free_entry(&mut self, id: ConstrainedId, policy: &ResolvedPolicy) {
        let ConstrainedEntry { group, closes_group, .. } = self.entries.constrained.remove(id);
        if let Some(group) = group {
            if self.groups.remove_reference(group, id, closes_group) {
                self.unassign_group(group);
            }
            while let Some(excess) = self.groups.idle.find_excess_group(policy) {
                self.unassign_group(excess);
            }
        }
    }

    pub(super) fn get_availability(
        &self,
        position: EntryPosition,
        consumer: ConsumerId,
    ) -> Availability {
        let Some(id) = position.constrained_id else {
            return Availability::Available;
        };
        let session = self.consumers.table[consumer].session;
        let includes_consumer =
            |visibility: Visibility| visibility.includes_consumer(consumer, session);
        if !self.get_ungrouped_visibility(id).is_some_and(includes_consumer) {
            return Availability::Blocked;
        }
        if let Some(group) = self.entries.constrained[id].group
            && !self.groups.table[group]
                .restrict_visibility(Visibility::All, &self.consumers)
                .is_some_and(includes_consumer)
        {
            return Availability::BlockedByGroup(group);
        }
        Availability::Available
    }

    /// Updates every index for entry `id` after its schedule or unit has changed.
    fn update_eligibility(&mut self, id: ConstrainedId) {
        let constrained = &self.entries.constrained[id];
        let Some(position) = constrained.get_position(id) else {
            return;
        };
        let visibility = self.get_ungrouped_visibility(id);
        if let Some(group) = constrained.group
            && let Some(other) =
                self.groups.table[group].set_membership((position.sort_key, id), visibility)
        {
            self.update_visibility(other);
        }
        self.set_visibility(id, visibility);
        if visibility.is_some()
            && self.consumers.has_selector_cursors()
            && let Some(entry) = &mut self.entries.constrained[id].entry
        {
            self.consumers.add_entry_candidate(position, entry);
        }
    }

    /// Moves entry `id` to its ready set after its group has changed.
    fn update_visibility(&mut self, id: ConstrainedId) {
        record_visits(1);
        self.set_visibility(id, self.get_ungrouped_visibility(id));
    }

    /// Applies the group of entry `id` to `visibility`, and moves the entry to that ready set.
    #[inline]
    fn set_visibility(&mut self, id: ConstrainedId, mut visibility: Option<Visibility>) {
        let constrained = &mut self.entries.constrained[id];
        if let (Some(group), Some(ungrouped)) = (constrained.group, visibility) {
            let group = &self.groups.table[group];
            visibility = if group.is_later_member(id, ungrouped) {
                None
            } else {
                group.restrict_visibility(ungrouped, &self.consumers)
            };
        }
        if let Some(position) = constrained.get_position(id) {
            let old = mem::replace(&mut constrained.visibility, visibility);
            self.consumers.move_to_ready_set(position, old, visibility);
        }
    }

    /// Returns the visibility of entry `id` under its schedule and unit, ignoring its group.
    #[inline]
    fn get_ungrouped_visibility(&self, id: ConstrainedId) -> Option<Visibility> {
        let constrained = &self.entries.constrained[id];
        if constrained.schedule.is_some() || constrained.entry.is_none() {
            return None;
        }
        match constrained.unit {
            Some(unit) => self.units[unit].get_visibility(id),
            None => Some(Visibility::All),
        }
    }
}

/// Units-of-Order.
impl EligibilityIndex {
    /// Sets whether unit `id` is parked, and returns whether it was.
    pub(super) fn set_unit_parked(&mut self, id: OrderUnitId, is_parked: bool) -> bool {
        let was_parked = mem::replace(&mut self.units[id].is_parked, is_parked);
        let bytes = estimate_parked_unit_bytes(self.units.get_name(id));
        match (was_parked, is_parked) {
            (false, true) => self.parked_unit_bytes += bytes,
            (true, false) => self.parked_unit_bytes -= bytes,
            _ => {}
        }
        self.update_unit(id);
        was_parked
    }

    pub(super) fn insert_into_unit(&mut self, id: ConstrainedId) {
        let constrained = &self.entries.constrained[id];
        if let Some(unit) = constrained.unit
            && let Some(old_head) = self.units[unit].insert_entry(constrained.unit_sequence, id)
        {
            self.update_eligibility(old_head);
        }
    }

    pub(super) fn remove_from_unit(&mut self, id: ConstrainedId, should_park: bool) {
        let constrained = &self.entries.constrained[id];
        if let Some(unit_id) = constrained.unit {
            self.units[unit_id].remove_entry(constrained.unit_sequence, id);
            self.update_or_park_unit(unit_id, should_park);
        }
    }

    fn update_or_park_unit(&mut self, id: OrderUnitId, should_park: bool) {
        if should_park {
            self.set_unit_parked(id, true);
        } else {
            self.update_unit(id);
        }
    }

    /// Updates the head of unit `id`, or removes a unit that is empty, unowned and not parked.
    fn update_unit(&mut self, id: OrderUnitId) {
        let unit = &self.units[id];
        if let Some(head) = unit.get_head() {
            self.update_eligibility(head);
        } else if unit.owner.is_none() && !unit.is_parked {
            let unit = self.units.remove(id);
            if unit.is_reusable {
                self.reusable_unit = Some(unit.into_reusable());
            }
        }
    }

    pub(super) fn find_or_insert_unit(&mut self, name: &str) -> OrderUnitId {
        self.units.find_or_insert(name, || self.reusable_unit.take().unwrap_or_default())
    }
}

/// Consumers and their groups.
impl EligibilityIndex {
    pub(super) fn add_consumer(&mut self, config: ConsumerConfig) -> ConsumerId {
        let ConsumerConfig { global_id, is_exclusive, .. } = config;
        let id = self.consumers.insert(config);
        if is_exclusive {
            if self.consumers.get_active_exclusive().is_none() {
                // The other consumers stop receiving, which would block their groups indefinitely.
                for other_id in self.consumers.collect_ids() {
                    self.unassign_owned_groups(other_id);
                }
            }
            self.consumers.exclusive.insert((global_id, id));
        }
        id
    }

    /// A closed consumer keeps its groups and exclusive access until its messages are settled.
    /// Otherwise a rollback would redeliver them after messages that its successor has received.
    #[inline]
    pub(super) fn reassign_ownership_if_settled(&mut self, id: ConsumerId) {
        let consumer = &self.consumers.table[id];
        if consumer.status == ConsumerStatus::Closed && consumer.in_flight_count == 0 {
            self.consumers.remove_exclusive(id);
            self.unassign_owned_groups(id);
        }
    }

    fn unassign_owned_groups(&mut self, consumer: ConsumerId) {
        while let Some(&(group, ())) = self.consumers.table[consumer].owned_groups.first() {
            self.unassign_group(group);
        }
    }

    fn unassign_group(&mut self, id: GroupId) {
        if let Some(owner) = self.groups.table[id].owner.take() {
            self.consumers.table[owner].owned_groups.remove(id);
            self.update_group(id);
        }
        self.groups.remove_if_unreferenced(id);
    }

    /// If `schedule` is a retry, adds `delta` to the retry count of the group of entry `id`.
    #[inline]
    fn adjust_group_retry_count(
        &mut self,
        id: ConstrainedId,
        schedule: Option<DeliverySchedule>,
        delta: i32,
    ) {
        if let Some(DeliverySchedule::Retry(_)) = schedule
            && let Some(group_id) = self.entries.constrained[id].group
        {
            let group = &mut self.groups.table[group_id];
            let old_count = group.retry_count;
            group.retry_count = old_count.strict_add_signed(delta);
            if old_count == 0 || group.retry_count == 0 {
                self.update_group(group_id);
            }
        }
    }

    /// Updates group `id` after a change of its owner or retry count.
    fn update_group(&mut self, id: GroupId) {
        for member in self.groups.table[id].collect_leading_members() {
            self.update_visibility(member);
        }
        self.groups.table[id].resume_scans(id, &mut self.consumers);
    }
}
