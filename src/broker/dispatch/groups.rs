//! Message groups. A group is assigned to the first consumer that receives one of its messages.
//!
//! Only a group's first member is in a ready set, so a change of owner or a retry costs the same
//! for any group size. A consumer with a selector can also receive the later members.

use std::num::NonZeroU64;

use smallvec::SmallVec;

use super::consumers::{ConsumerId, Consumers, Visibility};
use super::entry::{EntryPosition, SortKey};
use super::entry_table::ConstrainedId;
use super::idle_groups::{IdleGroupBudget, IdleGroups};
use super::memory::estimate_group_bytes;
use crate::util::collections::{Id, NameTable, SmallSortedMap};

/// With more deferred scans than this, a group retains one for all consumers instead.
pub(super) const MAX_DEFERRED_SCANS: usize = 4;

pub(super) type GroupId = Id<Group>;
type Member = (SortKey, ConstrainedId);

/// Records that a selector cursor skipped members because the group was unavailable to it.
#[derive(Clone, Copy)]
pub(super) struct DeferredScan {
    /// `None` means every consumer that has a selector.
    pub consumer: Option<ConsumerId>,
    pub start_key: SortKey,
}

#[derive(Default)]
pub(super) struct Group {
    pub owner: Option<ConsumerId>,
    /// The entries that only the group can block.
    members: SmallSortedMap<Member>,
    /// The entries that a Unit-of-Order restricts to one session. They must not block `members`.
    session_members: SmallSortedMap<Member>,
    deferred_scans: Vec<DeferredScan>,
    /// The number of entries in the group, including those in flight.
    reference_count: u32,
    /// The number of entries that are not in flight, whether eligible or not.
    pub waiting_count: u32,
    /// The number of entries with a scheduled retry. The group is blocked while it is nonzero.
    pub retry_count: u32,
    /// The key in [`Groups::idle`], while `reference_count` is 0.
    idle_key: Option<NonZeroU64>,
    /// A closing message has no effect if the owner has dequeued a later one, which reopens the group.
    pub last_dequeued: Option<ConstrainedId>,
}

impl Group {
    /// Updates the member sets for an entry that has `visibility` before the group is applied.
    /// Returns the other member that became or ceased to be the first, if any.
    pub(super) fn set_membership(
        &mut self,
        member: Member,
        visibility: Option<Visibility>,
    ) -> Option<ConstrainedId> {
        let (key, _) = member;
        if let Some(Visibility::Session(_)) = visibility {
            self.session_members.insert(member);
        } else {
            self.session_members.remove(key);
        }
        let (other_key, other_id) = if visibility == Some(Visibility::All) {
            let old_first = self.members.first().copied();
            self.members.insert(member);
            old_first?
        } else {
            self.members.remove(key)?;
            *self.members.first()?
        };
        (key < other_key).then_some(other_id)
    }

    /// Whether entry `id` is a member that follows the first.
    pub(super) fn is_later_member(&self, id: ConstrainedId, visibility: Visibility) -> bool {
        visibility == Visibility::All && self.members.first().is_some_and(|(_, first)| *first != id)
    }

    /// Applies the group's owner and retries to the `visibility` of one of its entries.
    pub(super) fn restrict_visibility(
        &self,
        visibility: Visibility,
        consumers: &Consumers,
    ) -> Option<Visibility> {
        if self.retry_count > 0 {
            return None;
        }
        let Some(owner) = self.owner else {
            return Some(visibility);
        };
        // A pool's worker owns a group only while it processes a message, and then receives no other.
        let record = &consumers.table[owner];
        (!record.config.is_pooled && visibility.includes_consumer(owner, record.session))
            .then_some(Visibility::Consumer(owner))
    }

    /// Returns the members that can be in a ready set.
    pub(super) fn collect_leading_members(&self) -> SmallVec<ConstrainedId, 2> {
        let members = self.members.first().into_iter().chain(self.session_members.iter());
        members.map(|(_, id)| *id).collect()
    }

    /// Returns the first member whose key is at least `key`.
    pub(super) fn find_member_from(&self, key: SortKey) -> Option<EntryPosition> {
        let sets = [&self.members, &self.session_members];
        let &(key, id) = sets.into_iter().filter_map(|set| set.find_first_from(key)).min()?;
        Some(EntryPosition::new(key, Some(id)))
    }

    /// Records that `consumer` must scan the members from `start_key` once the group is available.
    pub(super) fn defer_scan(&mut self, consumer: ConsumerId, start_key: SortKey) {
        let scans = &mut self.deferred_scans;
        if let Some(scan) =
            scans.iter_mut().find(|scan| scan.consumer.is_none_or(|id| id == consumer))
        {
            scan.start_key = scan.start_key.min(start_key);
        } else if scans.len() < MAX_DEFERRED_SCANS {
            scans.push(DeferredScan { consumer: Some(consumer), start_key });
        } else {
            let start_key = scans.drain(..).map(|scan| scan.start_key).fold(start_key, Ord::min);
            scans.push(DeferredScan { consumer: None, start_key });
        }
    }

    /// Passes each deferred scan to those of its consumers that the group is now available to.
    pub(super) fn resume_scans(&mut self, id: GroupId, consumers: &mut Consumers) {
        if self.deferred_scans.is_empty()
            || self.restrict_visibility(Visibility::All, consumers).is_none()
        {
            return;
        }
        let mut scans = std::mem::take(&mut self.deferred_scans);
        scans.retain(|scan| {
            let consumer = self.owner.or(scan.consumer);
            if (scan.consumer.is_none() || scan.consumer == consumer)
                && let Some(position) = self.find_member_from(scan.start_key)
            {
                consumers.add_group_candidate(consumer, position, id);
            }
            // The scan remains for the consumers that the owner excludes.
            scan.consumer != consumer
        });
        self.deferred_scans = scans;
    }
}

pub(super) struct Groups {
    pub table: NameTable<Group>,
    pub idle: IdleGroups,
}

impl Groups {
    pub(super) fn new(budget: IdleGroupBudget) -> Self {
        Self { table: NameTable::default(), idle: IdleGroups::new(budget) }
    }

    pub(super) fn add_reference(&mut self, name: &str) -> GroupId {
        let id = self.table.find_or_insert(name, Group::default);
        let group = &mut self.table[id];
        group.reference_count += 1;
        if let Some(idle_key) = group.idle_key.take() {
            self.idle.remove(idle_key);
        }
        id
    }

    /// Removes the reference from `entry_id`. Returns whether the caller must unassign the group,
    /// because the entry has closed it or it has no owner.
    pub(super) fn remove_reference(
        &mut self,
        id: GroupId,
        entry_id: ConstrainedId,
        closes_group: bool,
    ) -> bool {
        let group = &mut self.table[id];
        group.reference_count -= 1;
        let last_dequeued = group.last_dequeued.take_if(|last| *last == entry_id);
        if (closes_group && last_dequeued.is_some()) || group.owner.is_none() {
            return true;
        }
        if group.reference_count == 0 {
            let bytes = estimate_group_bytes(self.table.get_name(id));
            self.table[id].idle_key = Some(self.idle.insert(id, bytes));
        }
        false
    }

    pub(super) fn remove_if_unreferenced(&mut self, id: GroupId) {
        if self.table[id].reference_count == 0
            && let Some(idle_key) = self.table.remove(id).idle_key
        {
            self.idle.remove(idle_key);
        }
    }
}
