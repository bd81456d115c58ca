//! An incremental scan for the entries that match one consumer's selector.
//!
//! The cursor passes each entry once. An entry that becomes available behind the cursor is matched
//! against the queue's selector index, and is added to the candidates of the matching cursors only.

use std::collections::VecDeque;

use super::eligibility::{Availability, EligibilityIndex};
use super::entry::{Entry, EntryPosition, SortKey};
use super::entry_table::{EntryTable, find_first_in_sets};
use super::groups::GroupId;
use super::priority_queues::PRIORITY_COUNT;
use super::{ConsumerId, MAX_ENTRIES_PER_LOCK, NextEntry, record_visits};
use crate::message::MAX_PRIORITY;
use crate::selector::Selector;

/// Maximum number of messages that are read from disk between two lock acquisitions.
const DISK_READ_BATCH_SIZE: usize = 256;
/// Bounds a cursor's memory. Beyond it, the cursor moves back to find the last candidate again.
const MAX_CANDIDATES: usize = 2 * DISK_READ_BATCH_SIZE;
/// A scan prefetches the properties of the entry this many positions later.
const PROPERTY_PREFETCH_DISTANCE: usize = 24;

pub(super) struct SelectorCursor {
    selector: Selector,
    /// For each priority, the key that the scan continues from, or `None` once it has reached the
    /// end. Every available match before it is a candidate, or is covered by a group candidate.
    next_keys: [Option<SortKey>; PRIORITY_COUNT],
    /// Sorted by key. Entries that have left the queue are removed when they reach the front.
    candidates: VecDeque<Candidate>,
}

/// An entry that may be the consumer's next.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub position: EntryPosition,
    /// If set, the candidate also covers the later members of this group.
    pub group: Option<GroupId>,
    /// Whether the entry matched, and its delivery count then, which a selector can test.
    pub result: Option<(bool, u32)>,
}

impl Candidate {
    pub(super) fn new(position: EntryPosition) -> Self {
        Self { position, group: None, result: None }
    }

    fn get_known_result(&self, entry: &Entry) -> Option<bool> {
        let (is_match, delivery_count) = self.result?;
        (delivery_count == entry.delivery_count).then_some(is_match)
    }
}

impl SelectorCursor {
    pub(super) fn new(selector: Selector) -> Self {
        let next_keys = std::array::from_fn(|index| Some(get_priority_start(index)));
        Self { selector, next_keys, candidates: VecDeque::new() }
    }

    /// Adds `candidate`, unless the scan has yet to reach it.
    pub(super) fn add_candidate(&mut self, candidate: Candidate) {
        let key = candidate.position.sort_key;
        let is_passed =
            self.next_keys[key.get_priority_index()].is_none_or(|next_key| key < next_key);
        if !is_passed && candidate.group.is_none() {
            return;
        }
        match self.find_candidate_index(key) {
            Ok(index) => {
                let old = &mut self.candidates[index];
                old.position = candidate.position;
                old.group = candidate.group.or(old.group);
                old.result = candidate.result.or(old.result);
            }
            Err(index) => self.candidates.insert(index, candidate),
        }
        if self.candidates.len() > MAX_CANDIDATES
            && let Some(last) = self.candidates.pop_back()
        {
            let key = last.position.sort_key;
            let end_index =
                if last.group.is_some() { PRIORITY_COUNT } else { key.get_priority_index() + 1 };
            let next_keys = self.next_keys[..end_index].iter_mut().enumerate();
            for (index, next_key) in next_keys.skip(key.get_priority_index()) {
                let start_key = key.max(get_priority_start(index));
                let next_key = next_key.get_or_insert(start_key);
                *next_key = start_key.min(*next_key);
            }
        }
    }

    fn find_candidate_index(&self, key: SortKey) -> Result<usize, usize> {
        if self.candidates.back().is_none_or(|last| last.position.sort_key < key) {
            return Err(self.candidates.len());
        }
        self.candidates.binary_search_by_key(&key, |candidate| candidate.position.sort_key)
    }

    /// Resumes the scan for the first entry that matches and is available to `consumer`.
    #[inline(never)]
    pub(super) fn find_next_match(
        &mut self,
        index: &mut EligibilityIndex,
        consumer: ConsumerId,
    ) -> NextEntry {
        let mut scanned_count = 0;
        while scanned_count < MAX_ENTRIES_PER_LOCK {
            let scan_key = self.get_scan_key();
            let candidate = match (self.candidates.front(), scan_key) {
                (Some(first), _) if scan_key.is_none_or(|key| first.position.sort_key < key) => {
                    *first
                }
                (_, Some(key)) => {
                    scanned_count += self.scan_entries(&mut index.entries, key);
                    continue;
                }
                (_, None) => return NextEntry::Empty,
            };
            let position = candidate.position;
            let mut continued_group = candidate.group;
            if let Some(entry) = index.entries.get(position) {
                let is_match = || {
                    let evaluate = || Some(self.selector.matches(&entry.peek_message()?));
                    candidate.get_known_result(entry).or_else(evaluate)
                };
                match index.get_availability(position, consumer) {
                    Availability::Available => match is_match() {
                        Some(true) => return NextEntry::Found(position),
                        Some(false) => {}
                        None => return self.fill_disk_read_batch(&mut index.entries),
                    },
                    Availability::BlockedByGroup(group) if is_match() != Some(false) => {
                        index.groups.table[group].defer_scan(consumer, position.sort_key);
                        continued_group = None;
                    }
                    Availability::BlockedByGroup(_) | Availability::Blocked => {}
                }
            }
            record_visits(1);
            self.candidates.pop_front();
            scanned_count += usize::from(candidate.result.is_none() || continued_group.is_some());
            if let Some(group) = continued_group.and_then(|id| index.groups.table.get(id))
                && let Some(position) = group.find_member_from(position.sort_key.get_successor())
            {
                self.add_candidate(Candidate { position, group: continued_group, result: None });
            }
        }
        NextEntry::Incomplete
    }

    fn get_scan_key(&self) -> Option<SortKey> {
        self.next_keys.iter().find_map(|key| *key)
    }

    /// Advances the scan from `start_key` by at most one candidate. Returns the number of
    /// unconstrained entries that it evaluated.
    fn scan_entries(&mut self, entries: &mut EntryTable, start_key: SortKey) -> usize {
        let priority_index = start_key.get_priority_index();
        let mut constrained =
            find_first_in_sets(start_key, &[&entries.undelayed, &entries.released]);
        constrained.take_if(|position| position.sort_key.get_priority_index() != priority_index);
        let mut slice = entries.unconstrained.get_slice_from(priority_index, start_key);
        if let Some(position) = constrained {
            let end_index = slice.partition_point(|entry| entry.sort_key < position.sort_key);
            slice = &mut slice[..end_index];
        }
        let mut candidate = constrained.map(Candidate::new);
        let mut last_key = constrained.map(|position| position.sort_key);
        let mut evaluated_count = 0;
        while evaluated_count < slice.len() {
            if let Some(later) = slice.get(evaluated_count + PROPERTY_PREFETCH_DISTANCE) {
                later.content.prefetch_fields();
            }
            let entry = &mut slice[evaluated_count];
            evaluated_count += 1;
            last_key = Some(entry.sort_key);
            candidate = None;
            let result = entry.inspect_message(|message| self.selector.matches(message));
            if result != Some(false) {
                let position = EntryPosition::new(entry.sort_key, None);
                let result = result.map(|is_match| (is_match, entry.delivery_count));
                candidate = Some(Candidate { position, group: None, result });
                break;
            }
        }
        self.next_keys[priority_index] = last_key.map(SortKey::get_successor);
        if let Some(candidate) = candidate {
            self.add_candidate(candidate);
        }
        record_visits(evaluated_count);
        evaluated_count
    }

    /// Adds candidates after the first, which is on disk, so that one read evaluates many.
    fn fill_disk_read_batch(&mut self, entries: &mut EntryTable) -> NextEntry {
        let mut scanned_count = 0;
        while self.candidates.len() < DISK_READ_BATCH_SIZE
            && scanned_count < MAX_ENTRIES_PER_LOCK
            && let Some(key) = self.get_scan_key()
        {
            scanned_count += self.scan_entries(entries, key);
        }
        NextEntry::NeedsDiskRead
    }

    /// Returns the first candidates that are available to `consumer`, on disk and not evaluated.
    pub(super) fn collect_unevaluated_entries(
        &self,
        index: &EligibilityIndex,
        consumer: ConsumerId,
    ) -> Vec<Entry> {
        let get_unevaluated_entry = |candidate: &Candidate| {
            let entry = index.entries.get(candidate.position)?;
            let is_unevaluated = !entry.content.is_present()
                && candidate.get_known_result(entry).is_none()
                && index.get_availability(candidate.position, consumer) == Availability::Available;
            is_unevaluated.then(|| entry.clone())
        };
        self.candidates
            .iter()
            .take(DISK_READ_BATCH_SIZE)
            .filter_map(get_unevaluated_entry)
            .collect()
    }

    pub(super) fn record_result(&mut self, evaluated: &Entry, is_match: bool) {
        if let Ok(index) = self.find_candidate_index(evaluated.sort_key) {
            self.candidates[index].result = Some((is_match, evaluated.delivery_count));
        }
    }
}

fn get_priority_start(priority_index: usize) -> SortKey {
    SortKey::new(MAX_PRIORITY - priority_index as u8, 0)
}
