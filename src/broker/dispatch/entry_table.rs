//! Storage for a queue's entries.
//!
//! A message that has ordering keys or a delivery time, or that was requeued, is a
//! [`ConstrainedEntry`] in a slab. Every other message is in the [`PriorityQueues`].

use std::num::NonZeroU64;

use super::consumers::{ConsumerId, Visibility};
use super::deadlines::DeliverySchedule;
use super::entry::{Entry, EntryPosition, SortKey};
use super::groups::GroupId;
use super::last_values::LastValueId;
use super::order_units::{OrderUnitId, UnitSequence};
use super::priority_queues::PriorityQueues;
use super::record_visits;
use crate::util::collections::{Id, Keyed, SortedMap, Table};

pub(super) type ConstrainedId = Id<ConstrainedEntry>;
pub(super) type PositionSet = SortedMap<EntryPosition>;

/// The time at which a sender's delay ended. Times before the broker started precede all others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ReleaseTime(NonZeroU64);

impl ReleaseTime {
    const RUNNING_FLAG: u64 = 1 << 63;

    pub(super) fn from_monotonic_nanos(nanos: u64) -> Self {
        Self(NonZeroU64::MIN.saturating_add(nanos | Self::RUNNING_FLAG))
    }

    /// For a delay that ended before the broker started, which has no monotonic time.
    pub(super) fn from_unix_millis(millis: u64) -> Self {
        Self(NonZeroU64::MIN.saturating_add(millis))
    }
}

/// An entry and its delivery constraints.
#[derive(Default)]
pub(super) struct ConstrainedEntry {
    /// `None` while the message is uncommitted or in flight.
    pub entry: Option<Entry>,
    /// The consumer that last dequeued the entry.
    pub consumer: Option<ConsumerId>,
    pub schedule: Option<DeliverySchedule>,
    /// Identifies the ready set that contains the entry. `None` while the entry is not eligible.
    pub visibility: Option<Visibility>,
    pub unit: Option<OrderUnitId>,
    /// Valid only if `unit` is set.
    pub unit_sequence: UnitSequence,
    pub group: Option<GroupId>,
    pub closes_group: bool,
    pub last_value: Option<LastValueId>,
    pub released_at: Option<ReleaseTime>,
}

impl ConstrainedEntry {
    /// Returns `None` while the message is uncommitted or in flight.
    pub(super) fn get_position(&self, id: ConstrainedId) -> Option<EntryPosition> {
        Some(EntryPosition::new(self.entry.as_ref()?.sort_key, Some(id)))
    }

    pub(super) fn get_unit_sequence(&self) -> Option<UnitSequence> {
        self.unit.map(|_| self.unit_sequence)
    }
}

#[derive(Default)]
pub(super) struct EntryTable {
    pub unconstrained: PriorityQueues,
    pub constrained: Table<ConstrainedEntry>,
    /// The constrained entries that wait for a delivery time that their senders set.
    pub delayed: PositionSet,
    /// The waiting constrained entries whose delay has ended.
    pub released: PositionSet,
    /// The entries of `released`, by `released_at`.
    release_order: SortedMap<((ReleaseTime, ConstrainedId), ())>,
    /// The waiting constrained entries that were sent without a delay.
    pub undelayed: PositionSet,
}

impl EntryTable {
    /// Counts the entries that are committed and not in flight.
    #[inline]
    pub(super) fn count_waiting(&self) -> usize {
        self.unconstrained.len() + self.undelayed.len() + self.delayed.len() + self.released.len()
    }

    /// Adds waiting entry `id` to the position set for its delay state.
    pub(super) fn add_position(&mut self, id: ConstrainedId, key: SortKey) {
        if let Some(time) = self.constrained[id].released_at {
            self.release_order.insert(((time, id), ()));
        }
        self.get_position_set(id).insert(EntryPosition::new(key, Some(id)));
    }

    /// Reverses [`add_position`](Self::add_position). Call it before the delay state changes.
    pub(super) fn remove_position(&mut self, id: ConstrainedId, key: SortKey) {
        if let Some(time) = self.constrained[id].released_at {
            self.release_order.remove((time, id));
        }
        self.get_position_set(id).remove(key);
    }

    /// Moves waiting entry `id` to `released`.
    pub(super) fn set_release_time(&mut self, id: ConstrainedId, key: SortKey, time: ReleaseTime) {
        self.remove_position(id, key);
        self.constrained[id].released_at = Some(time);
        self.add_position(id, key);
    }

    fn get_position_set(&mut self, id: ConstrainedId) -> &mut PositionSet {
        match &self.constrained[id] {
            ConstrainedEntry { released_at: Some(_), .. } => &mut self.released,
            ConstrainedEntry { schedule: Some(DeliverySchedule::Delay(_)), .. } => {
                &mut self.delayed
            }
            _ => &mut self.undelayed,
        }
    }

    /// Returns `None` if the entry at `position` is no longer waiting.
    pub(super) fn get(&self, position: EntryPosition) -> Option<&Entry> {
        let Some(id) = position.constrained_id else {
            return self.unconstrained.get(position.sort_key);
        };
        // The id may have been reused for another message.
        let entry = self.constrained.get(id)?.entry.as_ref()?;
        (entry.sort_key == position.sort_key).then_some(entry)
    }

    /// Returns the first entry from `key` on, among the unconstrained entries and those of `sets`.
    pub(super) fn find_first_from(
        &self,
        key: SortKey,
        sets: &[&PositionSet],
    ) -> Option<EntryPosition> {
        record_visits(1);
        let unconstrained = self.unconstrained.iter_from(key).next();
        find_first_in_sets(key, sets).into_iter().chain(unconstrained).min_by_key(Keyed::key)
    }

    /// Returns the earliest arrival among the unconstrained entries and those of `sets`.
    pub(super) fn find_oldest(&self, sets: &[&PositionSet]) -> Option<EntryPosition> {
        let heads = std::iter::successors(self.find_first_from(SortKey::MIN, sets), |head| {
            self.find_first_from(head.sort_key.get_next_priority_start(), sets)
        });
        heads.min_by_key(EntryPosition::sequence)
    }

    /// Returns the waiting entry whose delay ended first.
    pub(super) fn find_first_released(&self) -> Option<EntryPosition> {
        let &((_, id), ()) = self.release_order.first()?;
        self.constrained[id].get_position(id)
    }
}

/// Returns the first position from `key` on in any of `sets`.
#[inline]
pub(super) fn find_first_in_sets(key: SortKey, sets: &[&PositionSet]) -> Option<EntryPosition> {
    let sets = sets.iter().filter(|set| !set.is_empty());
    sets.filter_map(|set| set.iter_from(key).next().copied()).min_by_key(Keyed::key)
}
