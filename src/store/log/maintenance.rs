//! The maintenance thread's jobs: preallocating segments, writing summaries and freeing space.

use super::compaction;
use super::scanner::LogScanner;
use super::summary::LogSummary;
use super::write_ahead_log::{MaintenanceStatus, WriteAheadLog};
use crate::error::StoreError;
use crate::store::io::Result;
use crate::store::io::directory::FileName;
use crate::store::io::operation::IoOperation;
use crate::store::space::manager::{MaintenanceJob, SummaryRange, SuspendedJobs};
use crate::util::sync::Instant;
use std::time::Duration;

/// The interval at which suspended jobs are retried and an idle log's synced position is recorded.
const TICK_INTERVAL: Duration = Duration::from_secs(1);
/// After this many consecutive failures, a read error counts as permanent and stops the store.
const MAX_FAILED_READS: u32 = 30;
/// Background writes are synced at this interval, so that no commit waits for a large sync.
pub(crate) const SYNC_INTERVAL_BYTES: u64 = 1 << 20;

/// The main loop of the maintenance thread.
pub(crate) fn run_loop(log: &WriteAheadLog) {
    let mut next_tick = None;
    let mut previous_synced_position = 0;
    loop {
        while run_next_job(log) {}
        let recorded_position = log.manifest.lock().get().synced_position;
        let mut tail = log.tail.lock();
        if tail.is_closing || log.check_running().is_err() {
            let mut wakers = Vec::new();
            for mut waiters in std::mem::take(&mut tail.space.waiters) {
                waiters.collect_admissible(u64::MAX, &mut wakers);
            }
            return log.wake_admissible_waiters(tail, wakers);
        }
        if log.select_next_job(&tail).is_some() {
            continue;
        }
        let mut has_ticked = false;
        if tail.space.suspended_jobs.is_empty()
            && !tail.space.has_waiters()
            && log.end() <= recorded_position
        {
            tail.maintenance_status = MaintenanceStatus::Idle;
            log.maintenance_condvar.wait(&mut tail);
        } else {
            tail.maintenance_status = MaintenanceStatus::WaitingForTick;
            let deadline = *next_tick.get_or_insert_with(|| Instant::now() + TICK_INTERVAL);
            has_ticked = log.maintenance_condvar.wait_until(&mut tail, deadline).timed_out();
        }
        tail.maintenance_status = MaintenanceStatus::Running;
        drop(tail);
        if has_ticked {
            next_tick = None;
            handle_tick(log, &mut previous_synced_position);
        }
    }
}

/// Resumes the suspended jobs, expires waiters, and records the synced position of an idle log.
pub(crate) fn handle_tick(log: &WriteAheadLog, previous_synced_position: &mut u64) {
    let mut tail = log.tail.lock();
    tail.space.suspended_jobs = SuspendedJobs::empty();
    let mut wakers = Vec::new();
    for waiters in &mut tail.space.waiters {
        waiters.handle_tick(&mut wakers);
    }
    log.wake_admissible_waiters(tail, wakers);
    // No later frame proves the last sync of an idle log, so recovery would take corruption in its
    // frames for a torn write.
    let synced_position = log.synced_position();
    let is_idle = std::mem::replace(previous_synced_position, synced_position) == synced_position;
    let mut manifest = log.manifest.lock();
    if is_idle
        && manifest.get().synced_position < synced_position
        && log.check_running().is_ok()
        && let Err(error) = manifest.update(|manifest| manifest.synced_position = synced_position)
    {
        drop(manifest);
        // On a full copy-on-write file system, a later tick repeats the update.
        if !matches!(error, StoreError::DiskFull { .. }) {
            log.stop(error);
        }
    }
}

/// Runs the next job. Returns `false` if there is none.
pub(crate) fn run_next_job(log: &WriteAheadLog) -> bool {
    let Some(job) = log.select_next_job(&log.tail.lock()) else {
        return false;
    };
    let result = match job {
        MaintenanceJob::ResizeReserve => resize_reserve(log),
        MaintenanceJob::Preallocate(len) => preallocate_segment(log, len),
        MaintenanceJob::WriteSummary => write_summary(log),
        MaintenanceJob::DeleteOldest => delete_oldest_range(log),
        MaintenanceJob::Compact => {
            compaction::copy_live_entries(log).and_then(|()| delete_oldest_range(log))
        }
    };
    let mut tail = log.tail.lock();
    match &result {
        Err(error) if IoOperation::Read.has_caused(error) => tail.failed_read_count += 1,
        Ok(()) if matches!(job, MaintenanceJob::WriteSummary | MaintenanceJob::Compact) => {
            tail.failed_read_count = 0
        }
        _ => {}
    }
    let failed_read_count = tail.failed_read_count;
    drop(tail);
    let suspended_jobs = match result {
        Ok(()) | Err(StoreError::Closed) => SuspendedJobs::empty(),
        Err(StoreError::DiskFull { .. }) if job == MaintenanceJob::Compact => {
            SuspendedJobs::COMPACTION
        }
        // The cause may be transient, such as a lack of descriptors.
        Err(error)
            if IoOperation::Open.has_caused(&error) || IoOperation::Create.has_caused(&error) =>
        {
            SuspendedJobs::ALL
        }
        Err(error)
            if IoOperation::Read.has_caused(&error) && failed_read_count < MAX_FAILED_READS =>
        {
            SuspendedJobs::ALL
        }
        Err(error) => {
            log.stop(error);
            SuspendedJobs::ALL
        }
    };
    log.tail.lock().space.suspended_jobs |= suspended_jobs;
    true
}

pub(crate) fn resize_reserve(log: &WriteAheadLog) -> Result<()> {
    let tail = log.tail.lock();
    let target = tail.space.get_reserve_target(log.get_status(&tail));
    drop(tail);
    if !log.space_reserve.resize_to(target)? {
        log.tail.lock().space.suspended_jobs |= SuspendedJobs::RESIZE_RESERVE;
    }
    log.wake_admissible_waiters(log.tail.lock(), Vec::new());
    Ok(())
}

/// Zeroes the next segment. A sync is much faster if it changes no file length or block allocation.
pub(crate) fn preallocate_segment(log: &WriteAheadLog, len: u64) -> Result<()> {
    let directory = log.segments.directory();
    let zeroing_result = directory.create_file(FileName::PreallocatedSegment).and_then(|file| {
        (0..len).step_by(SYNC_INTERVAL_BYTES as usize).try_for_each(|start| {
            log.check_not_closing()?;
            let range = start..len.min(start + SYNC_INTERVAL_BYTES);
            log.space_reserve.write_unless_full(|| file.write_zeros(range))?;
            file.sync()
        })
    });
    match zeroing_result
        .and_then(|()| log.segments.add_zeroed_segment(FileName::PreallocatedSegment, len))
    {
        Err(StoreError::DiskFull { .. }) => {
            log.tail.lock().space.next_preallocation_position = log.end() + len;
            directory.remove_file(FileName::PreallocatedSegment)
        }
        other => other,
    }
}

fn write_summary(log: &WriteAheadLog) -> Result<()> {
    let (start, end) = (log.tail.lock().space.get_summarized_end(), log.end());
    if start >= log.segments.end() {
        log.write_up_to(end)?;
    }
    let segment_end = log.segments.get_segment(start)?.range.end;
    if end <= segment_end {
        log.tail.lock().space.next_summary_position = segment_end;
        return Ok(());
    }
    if log.synced_position() < segment_end {
        log.sync_up_to(end)?;
    }
    let directory = log.segments.directory();
    let mut scanner = LogScanner::new(&log.segments, log.salt, log.synced_position());
    let mut summary = LogSummary::load_or_scan(&mut scanner, start, segment_end)?;
    let range = SummaryRange { end: summary.end, summary_bytes: summary.file_len() };
    // A range without live entries is deleted next, and a range without a file is scanned instead.
    let is_live = log.tail.lock().index.get_min_live_position() < range.end;
    if is_live {
        match log.space_reserve.write_unless_full(|| summary.save(directory, log.salt)) {
            Err(StoreError::DiskFull { .. }) => directory.remove_file(FileName::Summary(start))?,
            other => other?,
        }
    }
    log.tail.lock().space.push_range(range);
    Ok(())
}

fn delete_oldest_range(log: &WriteAheadLog) -> Result<()> {
    let tail = log.tail.lock();
    let (old_start, next_id) = (tail.space.start, tail.index.next_id());
    // Retention may have begun during compaction, which does not copy removed entries.
    let (Some(SummaryRange { end: start, .. }), false) =
        (tail.space.oldest_range(), tail.index.is_retaining())
    else {
        return Ok(());
    };
    drop(tail);
    // The frames that removed or copied the range's entries must be durable before it is deleted.
    log.sync_up_to(log.end())?;
    let files_start = log.segments.find_segment_range(start).map_or(start, |segment| segment.start);
    let synced_position = log.synced_position();
    let update_result = log.manifest.lock().update(|manifest| {
        manifest.files_start = files_start;
        manifest.start = start;
        manifest.synced_position = manifest.synced_position.max(synced_position);
        manifest.next_id = next_id;
    });
    update_result.map_err(|error| log.stop(error))?;
    for segment in log.segments.retain_segments(files_start..u64::MAX) {
        log.space_reserve.recycle_segment(segment)?;
    }
    log.segments.directory().remove_file(FileName::Summary(old_start))?;
    let mut tail = log.tail.lock();
    tail.space.pop_range();
    log.wake_admissible_waiters(tail, Vec::new());
    Ok(())
}
