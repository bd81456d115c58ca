//! Unit-of-Order: a unit's messages are delivered in send order, to one session at a time.

use super::consumers::{ConsumerRecord, SessionKey, Visibility};
use super::entry_table::ConstrainedId;
use crate::util::collections::{Id, SmallSortedMap};

pub(super) type OrderUnitId = Id<OrderUnit>;

/// A message's sort key within its unit. It is allocated on send and stored with the message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UnitSequence(u64);

impl UnitSequence {
    /// Clear only for a dead letter that is redriven to the front of its parked unit.
    const BACK_FLAG: u64 = 1 << 63;

    /// Returns the value that was allocated from the queue's sequence counter.
    pub(crate) fn sequence(self) -> u64 {
        self.0 & !Self::BACK_FLAG
    }

    /// Moves `BACK_FLAG` to the lowest bit, so that a small sequence has a short varint encoding.
    pub(crate) fn to_bits(self) -> u64 {
        self.0.rotate_left(1)
    }

    /// Returns `None` if `bits` exceeds any sequence that a queue could have allocated.
    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        (bits < 1 << 59).then_some(Self(bits.rotate_right(1)))
    }
}

/// A position in a unit, reserved for an uncommitted message.
#[derive(Clone, Copy)]
pub(crate) struct UnitReservation {
    pub(super) entry_id: ConstrainedId,
    pub unit_sequence: UnitSequence,
}

/// Where a message is inserted in its unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UnitInsertPosition {
    Back,
    /// The front if the unit is parked, otherwise the back.
    Redriven,
    /// The position that the store or a dead letter recorded.
    At(UnitSequence),
}

#[derive(Default)]
pub(crate) struct OrderUnit {
    /// The unit's entries that are not in flight. The id is part of the key, because a stored
    /// sequence can equal that of an entry in flight. It is `None` only in a search key.
    waiting: SmallSortedMap<((UnitSequence, Option<ConstrainedId>), ())>,
    pub(super) owner: Option<UnitOwner>,
    pub(super) is_parked: bool,
    /// One record of each queue retains its capacity and is reused, so that a steady flow through a
    /// single unit does not allocate.
    pub(super) is_reusable: bool,
}

/// The session that has messages of a unit in flight.
#[derive(Clone, Copy)]
pub(super) struct UnitOwner {
    pub session: SessionKey,
    allows_multiple_in_flight: bool,
    in_flight_count: u32,
}

impl OrderUnit {
    /// Allocates the unit sequence for a new message from the queue's `last_sequence` counter.
    pub(super) fn allocate_sequence(
        &self,
        insert_position: UnitInsertPosition,
        last_sequence: &mut u64,
    ) -> UnitSequence {
        let flag = match insert_position {
            // A stored sequence collides only if a salvage merged two queues.
            UnitInsertPosition::At(stored) if !self.contains_sequence(stored) => {
                *last_sequence = stored.sequence().max(*last_sequence);
                return stored;
            }
            UnitInsertPosition::Redriven if self.is_parked => 0,
            _ => UnitSequence::BACK_FLAG,
        };
        *last_sequence += 1;
        UnitSequence(*last_sequence | flag)
    }

    fn contains_sequence(&self, sequence: UnitSequence) -> bool {
        let next = self.waiting.find_first_from((sequence, None));
        next.is_some_and(|((next_sequence, _), ())| *next_sequence == sequence)
    }

    #[inline]
    pub(super) fn get_head(&self) -> Option<ConstrainedId> {
        let ((_, id), ()) = self.waiting.first()?;
        *id
    }

    pub(super) fn count_waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Adds a waiting entry, and returns the previous head if the new entry precedes it.
    pub(super) fn insert_entry(
        &mut self,
        sequence: UnitSequence,
        id: ConstrainedId,
    ) -> Option<ConstrainedId> {
        let old_head = self.get_head();
        self.waiting.insert(((sequence, Some(id)), ()));
        if self.get_head() == old_head { None } else { old_head }
    }

    pub(super) fn remove_entry(&mut self, sequence: UnitSequence, id: ConstrainedId) {
        if self.is_reusable {
            self.waiting.remove_without_shrinking((sequence, Some(id)));
        } else {
            self.waiting.remove((sequence, Some(id)));
        }
    }

    /// Resets an empty unit, except for its capacity.
    pub(super) fn into_reusable(self) -> Self {
        Self { waiting: self.waiting, is_reusable: true, ..Self::default() }
    }

    /// Counts a message in flight, and makes the session of `consumer` the owner.
    pub(super) fn increment_in_flight(&mut self, consumer: &ConsumerRecord) {
        let owner = self.owner.get_or_insert(UnitOwner {
            session: consumer.session,
            allows_multiple_in_flight: consumer.config.allows_multiple_in_flight,
            in_flight_count: 0,
        });
        owner.in_flight_count += 1;
    }

    /// Clears the owner when its last message is no longer in flight.
    pub(super) fn decrement_in_flight(&mut self) {
        if let Some(owner) = &mut self.owner {
            owner.in_flight_count -= 1;
        }
        self.owner.take_if(|owner| owner.in_flight_count == 0);
    }

    /// Returns `None` if the unit blocks entry `id`.
    pub(super) fn get_visibility(&self, id: ConstrainedId) -> Option<Visibility> {
        if self.is_parked || self.get_head()? != id {
            return None;
        }
        match self.owner {
            None => Some(Visibility::All),
            Some(owner) if owner.allows_multiple_in_flight => {
                Some(Visibility::Session(owner.session))
            }
            Some(_) => None,
        }
    }
}
