//! The expiry times and scheduled delivery times of a queue's entries.

use super::delay_index::DelayIndex;
use super::entry::{Entry, EntryPosition, SortKey};
use super::entry_table::ConstrainedId;
use crate::settings::ResolvedPolicy;
use crate::util::collections::SortedMap;

/// The earliest delivery time of a message, in monotonic nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeliverySchedule {
    /// A delay that the sender set. It also blocks the message's Unit-of-Order.
    Delay(u64),
    /// A retry after a failure. It also blocks the Unit-of-Order, the group and an exclusive queue.
    Retry(u64),
}

impl DeliverySchedule {
    pub(crate) fn deliver_at_nanos(self) -> u64 {
        let (Self::Delay(nanos) | Self::Retry(nanos)) = self;
        nanos
    }
}

/// Entry positions, sorted by deadline.
#[derive(Default)]
pub(super) struct DeadlineIndex(SortedMap<((u64, SortKey), Option<ConstrainedId>)>);

impl DeadlineIndex {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(super) fn get_first_deadline(&self) -> Option<u64> {
        self.0.first().map(|((deadline, _), _)| *deadline)
    }

    /// Returns the first entry if its deadline is at or before `now`.
    #[inline]
    pub(super) fn get_first_elapsed(&self, now: u64) -> Option<EntryPosition> {
        let &((deadline, key), id) = self.0.first()?;
        (deadline <= now).then_some(EntryPosition::new(key, id))
    }
}

#[derive(Default)]
pub(super) struct Deadlines {
    /// In Unix milliseconds.
    pub expiries: DeadlineIndex,
    /// In monotonic nanoseconds.
    pub delays: DeadlineIndex,
    /// In monotonic nanoseconds.
    pub retries: DeadlineIndex,
    /// The entries of `delays`, by message id.
    pub delay_index: DelayIndex,
    ignores_expiry: bool,
}

impl Deadlines {
    pub(super) fn new(policy: &ResolvedPolicy) -> Self {
        Self { ignores_expiry: policy.retains_expired_messages, ..Self::default() }
    }

    #[inline]
    pub(super) fn add_expiry(&mut self, entry: &Entry, id: Option<ConstrainedId>) {
        if entry.expires_at != 0 && !self.ignores_expiry {
            self.expiries.0.insert(((entry.expires_at, entry.sort_key), id));
        }
    }

    #[inline]
    pub(super) fn remove_expiry(&mut self, entry: &Entry) {
        if entry.expires_at != 0 && !self.ignores_expiry {
            self.expiries.0.remove((entry.expires_at, entry.sort_key));
        }
    }

    #[inline]
    pub(super) fn count_scheduled(&self) -> usize {
        self.delays.len() + self.retries.len()
    }

    pub(super) fn add_schedule(&mut self, position: EntryPosition, schedule: DeliverySchedule) {
        let item = ((schedule.deliver_at_nanos(), position.sort_key), position.constrained_id);
        if let DeliverySchedule::Retry(_) = schedule {
            self.retries.0.insert(item);
        } else {
            self.delays.0.insert(item);
            self.delay_index.insert(position);
        }
    }

    /// Changes the time of `schedule`, which belongs to the entry at `position`.
    pub(super) fn move_schedule(
        &mut self,
        position: EntryPosition,
        schedule: &mut DeliverySchedule,
        deliver_at_nanos: u64,
    ) {
        let (index, nanos) = match schedule {
            DeliverySchedule::Delay(nanos) => (&mut self.delays, nanos),
            DeliverySchedule::Retry(nanos) => (&mut self.retries, nanos),
        };
        index.0.remove((*nanos, position.sort_key));
        index.0.insert(((deliver_at_nanos, position.sort_key), position.constrained_id));
        *nanos = deliver_at_nanos;
    }

    pub(super) fn remove_schedule(&mut self, key: SortKey, schedule: DeliverySchedule) {
        let deadline_key = (schedule.deliver_at_nanos(), key);
        if self.retries.0.remove(deadline_key).is_none() {
            self.delays.0.remove(deadline_key);
            self.delay_index.remove(key);
        }
    }
}
