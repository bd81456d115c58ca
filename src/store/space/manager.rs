//! The disk space policy: segment sizes, the next maintenance job and the admission of new entries.

use super::reserve::ReserveTarget;
use super::waiters::SpaceWaiters;
use crate::store::index::entry_index::EntryIndex;
use std::collections::VecDeque;
use std::task::Waker;

const INITIAL_SEGMENT_BYTES: u64 = 1 << 16;
/// Preallocation saves a fixed time per sync and writes every byte twice, so it is used only while
/// the average sync is smaller than this.
const PREALLOCATION_THRESHOLD_BYTES: u64 = 1 << 18;
/// The space that is held back for each entry, so that every entry can be moved in a full store.
const MOVE_HEADROOM_BYTES: u64 = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreOptions {
    /// The maximum segment size, which is rounded down to a power of two.
    pub(crate) segment_bytes: u64,
    /// The maximum total size of the store's files.
    pub(crate) disk_limit: Option<u64>,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self { segment_bytes: 16 << 20, disk_limit: None }
    }
}

/// Selects the space that a reservation may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpaceClass {
    Normal,
    /// For a caller that must add entries before it can remove others. It may use headroom that
    /// `Normal` cannot, and it does not wait behind `Normal` callers.
    Reserved,
}

/// Why a reservation of disk space failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InsufficientSpace {
    /// The reservation may succeed after entries are removed.
    Temporary,
    /// The reservation is too large for `disk_limit` even in an empty store.
    Permanent,
}

/// A snapshot of the log's values on which the policy depends.
#[derive(Clone, Copy)]
pub(crate) struct LogStatus {
    pub(crate) end: u64,
    pub(crate) segments_end: u64,
    pub(crate) average_sync_bytes: u64,
    pub(crate) reserve_len: u64,
    pub(crate) is_disk_full: bool,
    pub(crate) unmoved_entry_count: u64,
}

impl LogStatus {
    /// Returns the bytes that the log can append without any free space on the disk.
    pub(crate) fn get_allocated_bytes(self) -> u64 {
        (self.segments_end + self.reserve_len).saturating_sub(self.end)
    }

    fn get_move_headroom(self) -> u64 {
        self.unmoved_entry_count * MOVE_HEADROOM_BYTES
    }
}

bitflags::bitflags! {
    /// Jobs that failed, and are suspended until the retry interval ends or space is freed.
    #[derive(Clone, Copy, Default)]
    pub(crate) struct SuspendedJobs: u8 {
        const RESIZE_RESERVE = 1;
        const COMPACTION = 2;
        const ALL = 7;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MaintenanceJob {
    /// Grow or shrink the space reserve.
    ResizeReserve,
    /// Zero a segment of this length past the end of the log.
    Preallocate(u64),
    /// Write the summary of the oldest frames that have none.
    WriteSummary,
    /// Delete the oldest range, which has no live entry.
    DeleteOldest,
    /// Copy the oldest range's live entries to the end of the log, then delete the range.
    Compact,
}

/// The frames that one summary covers, which are freed together.
#[derive(Clone, Copy)]
pub(crate) struct SummaryRange {
    pub(crate) end: u64,
    pub(crate) summary_bytes: u64,
}

#[derive(Default)]
pub(crate) struct SpaceManager {
    /// A power of two.
    max_segment_bytes: u64,
    disk_limit: Option<u64>,
    end_at_open: u64,
    /// The position of the log's first frame.
    pub(crate) start: u64,
    summary_ranges: VecDeque<SummaryRange>,
    summary_bytes: u64,
    /// The next summary is written only after the log passes this position.
    pub(crate) next_summary_position: u64,
    /// After a preallocation found the disk full, none is tried until the log reaches this position.
    pub(crate) next_preallocation_position: u64,
    pub(crate) suspended_jobs: SuspendedJobs,
    /// The sum of the open reservations, which counts towards `disk_limit` and a full disk's reserve.
    pub(crate) reserved_bytes: u64,
    /// Indexed by `SpaceClass`.
    pub(crate) waiters: [SpaceWaiters; 2],
    /// While a `Reserved` caller waits, the log before this position is compacted unconditionally.
    forced_compaction_end: u64,
    /// The index's `removal_count` when `forced_compaction_end` was set.
    forced_removal_count: u64,
}

impl SpaceManager {
    pub(crate) fn new(options: &StoreOptions, start: u64, end: u64) -> Self {
        // Preallocated, partly freed and compacting segments also count towards `disk_limit`.
        let requested_bytes =
            options.segment_bytes.min(options.disk_limit.unwrap_or(u64::MAX) / 64);
        Self {
            max_segment_bytes: 1 << requested_bytes.clamp(256, 1 << 30).ilog2(),
            disk_limit: options.disk_limit,
            end_at_open: end,
            start,
            next_summary_position: start,
            ..Self::default()
        }
    }

    /// Returns the precision with which the index must track the oldest live position.
    pub(crate) fn get_granularity_bytes(&self) -> u64 {
        (self.max_segment_bytes / 4).min(INITIAL_SEGMENT_BYTES)
    }

    /// Segments grow with the store and with its traffic, so a small store stays small.
    pub(crate) fn get_segment_len(&self, end: u64) -> u64 {
        let appended_bytes = end - self.end_at_open;
        // Each new file costs several syncs, so the first segments grow fastest.
        let initial_growth_bytes = appended_bytes.min(1 << 17) * 8;
        let target_bytes =
            initial_growth_bytes.max(appended_bytes / 4).max((end - self.start) / 16);
        target_bytes.max(INITIAL_SEGMENT_BYTES).next_power_of_two().min(self.max_segment_bytes)
    }

    pub(crate) fn oldest_range(&self) -> Option<SummaryRange> {
        self.summary_ranges.front().copied()
    }

    /// Returns the position of the first frame that has no summary.
    pub(crate) fn get_summarized_end(&self) -> u64 {
        self.summary_ranges.back().map_or(self.start, |range| range.end)
    }

    pub(crate) fn push_range(&mut self, range: SummaryRange) {
        self.summary_bytes += range.summary_bytes;
        self.next_summary_position = range.end;
        self.summary_ranges.push_back(range);
    }

    pub(crate) fn pop_range(&mut self) {
        if let Some(range) = self.summary_ranges.pop_front() {
            self.summary_bytes -= range.summary_bytes;
            self.start = range.end;
            self.suspended_jobs = SuspendedJobs::empty();
        }
    }

    fn get_used_bytes(&self, end: u64) -> u64 {
        end - self.start + self.summary_bytes
    }

    /// The reserve has one file for compaction, one for acknowledgements and `Reserved` callers, and
    /// further files for moves.
    pub(crate) fn get_reserve_target(&self, log: LogStatus) -> ReserveTarget {
        let log_len = (log.end - self.start).max(INITIAL_SEGMENT_BYTES / 4);
        let file_len = log_len.next_power_of_two().min(self.max_segment_bytes);
        // The mask rounds down to whole files, so the base files absorb up to a quarter of a file.
        let move_bytes = (log.get_move_headroom() + file_len / 4 * 3) & !(file_len - 1);
        let min_len = ReserveTarget::BASE_FILE_COUNT as u64 * file_len + move_bytes;
        ReserveTarget { file_len, min_len, max_len: min_len + 2 * self.max_segment_bytes }
    }

    pub(crate) fn select_next_job(
        &self,
        log: LogStatus,
        index: &EntryIndex,
    ) -> Option<MaintenanceJob> {
        let LogStatus { end, is_disk_full, .. } = log;
        let oldest = if index.is_retaining() { None } else { self.oldest_range() };
        let segment_len = self.get_segment_len(end);
        let needs_reserve =
            is_disk_full || !self.get_reserve_target(log).allows_len(log.reserve_len);
        let needs_segment = log.segments_end.saturating_sub(end) < segment_len / 2
            && end >= self.next_preallocation_position;
        let is_enabled = |job| !self.suspended_jobs.contains(job);
        if self.suspended_jobs.contains(SuspendedJobs::ALL) {
            None
        } else if needs_reserve && is_enabled(SuspendedJobs::RESIZE_RESERVE) {
            Some(MaintenanceJob::ResizeReserve)
        } else if needs_segment
            && !is_disk_full
            && log.average_sync_bytes < PREALLOCATION_THRESHOLD_BYTES
        {
            Some(MaintenanceJob::Preallocate(segment_len))
        } else if oldest.is_some_and(|range| index.get_min_live_position() >= range.end) {
            Some(MaintenanceJob::DeleteOldest)
        } else if end > self.next_summary_position {
            Some(MaintenanceJob::WriteSummary)
        } else if oldest.is_some()
            && is_enabled(SuspendedJobs::COMPACTION)
            && self.needs_compaction(end, index, is_disk_full)
        {
            Some(MaintenanceJob::Compact)
        } else {
            None
        }
    }

    /// Whether over half of the log is dead, or an eighth when space is low. The margin of half a
    /// segment prevents copying the next entries of a queue that is being drained.
    fn needs_compaction(&self, end: u64, index: &EntryIndex, is_disk_full: bool) -> bool {
        let len = end - self.start;
        let dead_bytes = len.saturating_sub(index.live_bytes());
        let is_near_limit = |disk_limit: u64| {
            self.get_used_bytes(end) > disk_limit / 2 && dead_bytes > disk_limit / 8
        };
        dead_bytes > len / 2 + self.get_segment_len(end) / 2
            || (is_disk_full && dead_bytes > len / 8)
            || self.disk_limit.is_some_and(is_near_limit)
            || (self.start < self.forced_compaction_end
                && !self.waiters[SpaceClass::Reserved as usize].is_empty())
    }

    pub(crate) fn is_low_on_space(&self, log: LogStatus) -> bool {
        log.is_disk_full || self.get_used_bytes(log.end) > self.get_max_transaction_bytes()
    }

    pub(crate) fn get_max_transaction_bytes(&self) -> u64 {
        self.disk_limit.map_or(u64::MAX, |disk_limit| disk_limit / 2)
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !self.waiters.iter().all(SpaceWaiters::is_empty)
    }

    /// Adds the wakers of the waiters whose requests now fit.
    pub(crate) fn collect_admissible(&mut self, log: LogStatus, wakers: &mut Vec<Waker>) {
        for class in [SpaceClass::Reserved, SpaceClass::Normal] {
            let available_bytes = self.get_available_bytes(log, class);
            self.waiters[class as usize].collect_admissible(available_bytes, wakers);
        }
    }

    /// Reserves `bytes` for new entries, or else queues `waker`.
    pub(crate) fn try_reserve_space(
        &mut self,
        log: LogStatus,
        bytes: u64,
        class: SpaceClass,
        waker: Option<&Waker>,
    ) -> Result<(), InsufficientSpace> {
        if bytes > self.get_max_transaction_bytes() {
            return Err(InsufficientSpace::Permanent);
        }
        let available_bytes = self.get_available_bytes(log, class);
        if !self.waiters[class as usize].try_admit(available_bytes, bytes, waker) {
            return Err(InsufficientSpace::Temporary);
        }
        self.reserved_bytes += bytes;
        Ok(())
    }

    /// Requests one pass of compaction over the log up to `end`, if entries were removed since the
    /// previous pass. The headroom of `Reserved` is smaller than the thresholds of compaction.
    pub(crate) fn force_compaction(&mut self, end: u64, removal_count: u64) {
        if self.start >= self.forced_compaction_end && removal_count > self.forced_removal_count {
            self.forced_compaction_end = end;
            self.forced_removal_count = removal_count;
        }
    }

    /// Returns the bytes of new entries that leave space for acknowledgements, moves and compaction.
    fn get_available_bytes(&self, log: LogStatus, class: SpaceClass) -> u64 {
        let file_system_bytes = match class {
            _ if !log.is_disk_full => u64::MAX,
            SpaceClass::Normal => 0,
            SpaceClass::Reserved => {
                let compaction_bytes = self.get_segment_len(log.end).min(log.end - self.start);
                let required_bytes = compaction_bytes / 8 * 9 + log.get_move_headroom();
                log.get_allocated_bytes().saturating_sub(required_bytes)
            }
        };
        let limit_bytes = self.disk_limit.map_or(u64::MAX, |disk_limit| {
            // Two sixteenths are for the segments and the reserve's base files, one is for
            // `Reserved`, and at least one is for moves.
            let sixteenth = disk_limit / 16;
            let share = if class == SpaceClass::Reserved { 14 } else { 13 };
            let required_bytes =
                self.get_used_bytes(log.end) + log.get_move_headroom().max(sixteenth);
            (share * sixteenth).saturating_sub(required_bytes)
        });
        file_system_bytes.min(limit_bytes).saturating_sub(self.reserved_bytes)
    }
}
