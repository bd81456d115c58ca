//! A queue's consumers, and the constrained entries that each may receive.
//!
//! An eligible constrained entry is in exactly one ready set: the shared set, a session's set or
//! a consumer's set. A receive therefore compares the first entries of three sets, and never scans
//! blocked entries.

use std::mem;
use std::sync::Arc;

use foldhash::HashMap;

use super::entry::{Entry, EntryPosition};
use super::entry_table::PositionSet;
use super::groups::GroupId;
use super::record_visits;
use super::selector_cursor::{Candidate, SelectorCursor};
use crate::selector::{Selector, SelectorIndex};
use crate::util::collections::{Id, SmallSortedMap, Table};

pub(crate) type ConsumerId = Id<ConsumerRecord>;
pub(super) type SessionKey = Id<SessionRecord>;

/// Whether delivery to a consumer is enabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConsumerStatus {
    NeverStarted,
    Started,
    Stopped,
    Closed,
}

/// A consumer's immutable settings. The numeric ids are unique in the broker and increase with
/// creation time.
#[derive(Clone)]
pub(crate) struct ConsumerConfig {
    pub global_id: u64,
    pub session_id: u64,
    pub connection_id: u64,
    pub client_id: Option<Arc<str>>,
    pub selector: Option<Selector>,
    pub is_exclusive: bool,
    /// Whether the session may have several messages of one Unit-of-Order in flight.
    pub allows_multiple_in_flight: bool,
    /// Whether this is a pool's worker, which owns a group only while it has a message of it.
    pub is_pooled: bool,
}

/// The consumers that may receive an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Visibility {
    All,
    Session(SessionKey),
    Consumer(ConsumerId),
}

impl Visibility {
    pub(super) fn includes_consumer(self, id: ConsumerId, session: SessionKey) -> bool {
        self == Self::All || self == Self::Session(session) || self == Self::Consumer(id)
    }
}

pub(crate) struct ConsumerRecord {
    pub(super) status: ConsumerStatus,
    pub(super) in_flight_count: usize,
    /// The time, in coarse milliseconds, at which `in_flight_count` last became nonzero.
    pub(super) in_flight_since: u64,
    /// Created by the first receive, so a consumer that never receives costs senders nothing.
    pub(super) selector_cursor: Option<Box<SelectorCursor>>,
    pub(super) session: SessionKey,
    ready_set: PositionSet,
    pub(super) owned_groups: SmallSortedMap<(GroupId, ())>,
    /// Whether the next change that may let the consumer receive adds it to `Consumers::notified`.
    pub(super) awaits_notification: bool,
    pub(super) config: ConsumerConfig,
}

impl ConsumerRecord {
    #[inline]
    fn notify_consumer(&mut self, id: ConsumerId, notified: &mut Vec<ConsumerId>) {
        if mem::take(&mut self.awaits_notification) {
            notified.push(id);
        }
    }

    fn add_candidate(
        &mut self,
        id: ConsumerId,
        candidate: Candidate,
        notified: &mut Vec<ConsumerId>,
    ) {
        if let Some(cursor) = &mut self.selector_cursor {
            record_visits(1);
            cursor.add_candidate(candidate);
            self.notify_consumer(id, notified);
        }
    }
}

#[derive(Default)]
pub(super) struct SessionRecord {
    consumer_count: usize,
    /// The consumers without a selector, which receive from `ready_set`.
    unfiltered_consumers: SmallSortedMap<(ConsumerId, ())>,
    ready_set: PositionSet,
}

#[derive(Default)]
pub(super) struct Consumers {
    /// A closed consumer stays in the table while anything refers to it.
    pub table: Table<ConsumerRecord>,
    pub sessions: Table<SessionRecord>,
    session_keys: HashMap<u64, SessionKey>,
    /// The consumers that have a selector cursor, by global id.
    with_cursor: SmallSortedMap<(u64, ConsumerId)>,
    /// The same consumers, by selector.
    selector_index: Option<Box<SelectorIndex<ConsumerId>>>,
    /// The exclusive consumers, by global id. If there are any, only the first receives.
    pub exclusive: SmallSortedMap<(u64, ConsumerId)>,
    pub open_count: usize,
    pub shared_ready_set: PositionSet,
    /// The number of entries in all ready sets.
    pub ready_count: usize,
    /// The consumers that awaited a notification, and may now be able to receive.
    pub notified: Vec<ConsumerId>,
}

impl Consumers {
    pub(super) fn insert(&mut self, config: ConsumerConfig) -> ConsumerId {
        let session = *self
            .session_keys
            .entry(config.session_id)
            .or_insert_with(|| self.sessions.insert(SessionRecord::default()));
        let id = self.table.insert(ConsumerRecord {
            status: ConsumerStatus::NeverStarted,
            in_flight_count: 0,
            in_flight_since: 0,
            selector_cursor: None,
            session,
            ready_set: PositionSet::default(),
            owned_groups: SmallSortedMap::default(),
            awaits_notification: false,
            config,
        });
        self.open_count += 1;
        self.sessions[session].consumer_count += 1;
        if self.table[id].config.selector.is_none() {
            self.sessions[session].unfiltered_consumers.insert((id, ()));
        }
        id
    }

    /// Returns whether the status changed. `Closed` is final.
    pub(super) fn set_status(&mut self, id: ConsumerId, status: ConsumerStatus) -> bool {
        let consumer = &mut self.table[id];
        if consumer.status == ConsumerStatus::Closed || consumer.status == status {
            return false;
        }
        consumer.status = status;
        consumer.notify_consumer(id, &mut self.notified);
        if status == ConsumerStatus::Closed {
            self.open_count -= 1;
            consumer.selector_cursor = None;
            self.with_cursor.remove(consumer.config.global_id);
            if let Some(index) = &mut self.selector_index {
                index.remove(consumer.config.global_id);
            }
            self.selector_index.take_if(|index| index.is_empty());
        }
        true
    }

    pub(super) fn remove(&mut self, id: ConsumerId) {
        let consumer = self.table.remove(id);
        let session = &mut self.sessions[consumer.session];
        session.unfiltered_consumers.remove(id);
        session.consumer_count -= 1;
        if session.consumer_count == 0 {
            self.sessions.remove(consumer.session);
            self.session_keys.remove(&consumer.config.session_id);
        }
    }

    /// Returns the only consumer that may receive, if any is exclusive.
    #[inline]
    pub(super) fn get_active_exclusive(&self) -> Option<ConsumerId> {
        self.exclusive.first().map(|(_, id)| *id)
    }

    /// Ends the exclusive access of consumer `id`, and notifies the consumers that succeed it.
    pub(super) fn remove_exclusive(&mut self, id: ConsumerId) {
        if self.exclusive.remove(self.table[id].config.global_id).is_none() {
            return;
        }
        let successors =
            self.get_active_exclusive().map_or_else(|| self.collect_ids(), |id| vec![id]);
        for successor in successors {
            self.notify_consumer(successor);
        }
    }

    pub(super) fn collect_ids(&self) -> Vec<ConsumerId> {
        self.table.iter().map(|(id, _)| id).collect()
    }

    #[inline]
    pub(super) fn notify_consumer(&mut self, id: ConsumerId) {
        self.table[id].notify_consumer(id, &mut self.notified);
    }

    /// Takes the cursor of consumer `id`, creating it on first use. The caller must put it back.
    /// Returns `None` if the consumer has no selector.
    pub(super) fn take_selector_cursor(&mut self, id: ConsumerId) -> Option<Box<SelectorCursor>> {
        let ConsumerRecord { selector_cursor, config, .. } = &mut self.table[id];
        selector_cursor.take().or_else(|| {
            let selector = config.selector.clone()?;
            self.with_cursor.insert((config.global_id, id));
            let index = self.selector_index.get_or_insert_default();
            index.insert(config.global_id, Some(selector.clone()), id);
            Some(Box::new(SelectorCursor::new(selector)))
        })
    }

    #[inline]
    pub(super) fn has_selector_cursors(&self) -> bool {
        self.selector_index.is_some()
    }

    /// Passes an entry that has become available to the cursors whose selectors may match it.
    #[inline(never)]
    pub(super) fn add_entry_candidate(&mut self, position: EntryPosition, entry: &mut Entry) {
        let Some(index) = &self.selector_index else {
            return;
        };
        let result = Some((true, entry.delivery_count));
        let candidate = Candidate { position, group: None, result };
        let inspected = entry.inspect_message(|message| {
            index.for_each_match(message, |&id| {
                self.table[id].add_candidate(id, candidate, &mut self.notified)
            });
        });
        if inspected.is_none() {
            // The message is only on disk, so any selector may match it.
            self.add_candidate_to_all(Candidate::new(position));
        }
    }

    /// Passes the members of `group` from `position` on to `consumer`, or with `None` to all.
    pub(super) fn add_group_candidate(
        &mut self,
        consumer: Option<ConsumerId>,
        position: EntryPosition,
        group: GroupId,
    ) {
        let candidate = Candidate { position, group: Some(group), result: None };
        match consumer {
            None => self.add_candidate_to_all(candidate),
            Some(id) if self.table.get(id).is_some() => {
                self.table[id].add_candidate(id, candidate, &mut self.notified)
            }
            Some(_) => {}
        }
    }

    fn add_candidate_to_all(&mut self, candidate: Candidate) {
        for &(_, id) in self.with_cursor.iter() {
            self.table[id].add_candidate(id, candidate, &mut self.notified);
        }
    }

    /// Moves `position` from the ready set for `old` to the one for `new`. `None` means no set.
    pub(super) fn move_to_ready_set(
        &mut self,
        position: EntryPosition,
        old: Option<Visibility>,
        new: Option<Visibility>,
    ) {
        if old == new {
            return;
        }
        if let Some(old) = old {
            self.get_ready_set(old).remove(position.sort_key);
            self.ready_count -= 1;
        }
        let Some(new) = new else {
            return;
        };
        self.get_ready_set(new).insert(position);
        self.ready_count += 1;
        match new {
            Visibility::All => {}
            Visibility::Session(session) => {
                for &(id, ()) in self.sessions[session].unfiltered_consumers.iter() {
                    self.table[id].notify_consumer(id, &mut self.notified);
                }
            }
            Visibility::Consumer(id) => self.notify_consumer(id),
        }
    }

    fn get_ready_set(&mut self, visibility: Visibility) -> &mut PositionSet {
        match visibility {
            Visibility::All => &mut self.shared_ready_set,
            Visibility::Session(session) => &mut self.sessions[session].ready_set,
            Visibility::Consumer(id) => &mut self.table[id].ready_set,
        }
    }

    /// Whether the ready set of consumer `id` or of its session has an entry.
    pub(super) fn has_reserved_entries(&self, id: ConsumerId) -> bool {
        let consumer = &self.table[id];
        !consumer.ready_set.is_empty() || !self.sessions[consumer.session].ready_set.is_empty()
    }

    /// Returns the first entry of the three ready sets that consumer `id` may receive from.
    pub(super) fn find_first_ready(&self, id: ConsumerId) -> Option<EntryPosition> {
        let consumer = &self.table[id];
        let session_set = &self.sessions[consumer.session].ready_set;
        [&self.shared_ready_set, session_set, &consumer.ready_set]
            .into_iter()
            .filter_map(PositionSet::first)
            .min_by_key(|position| position.sort_key)
            .copied()
    }
}
