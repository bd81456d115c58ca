//! The open log: frames are appended in memory, written to the operating system, then synced.
//!
//! Lock order: `writer`, then the space reserve's lock, then `tail` or the segment table. No lock is
//! acquired while `manifest` or `failure` is held. No I/O is done under `tail`.

use super::frame::FrameBuilder;
use super::group_commit::GroupCommit;
use super::segments::{Segment, Segments};
use crate::error::StoreError;
use crate::store::format::manifest::ManifestFile;
use crate::store::format::record::{RecordWriter, clear_buffer};
use crate::store::index::entry_index::EntryIndex;
use crate::store::io::Result;
use crate::store::io::descriptors::retry_write;
use crate::store::io::directory::StoreFile;
use crate::store::space::manager::{LogStatus, MaintenanceJob, SpaceManager};
use crate::store::space::reserve::SpaceReserve;
use crate::util::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::util::sync::{Condvar, Mutex, MutexGuard};
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

pub(crate) struct WriteAheadLog {
    pub(crate) salt: u32,
    pub(crate) segments: Segments,
    pub(crate) space_reserve: SpaceReserve,
    pub(crate) manifest: Mutex<ManifestFile>,
    pub(crate) tail: Mutex<LogTail>,
    /// Wakes the maintenance thread. Its mutex is `tail`.
    pub(crate) maintenance_condvar: Condvar,
    writer: Mutex<LogWriter>,
    group_commit: GroupCommit,
    end: AtomicU64,
    written_position: AtomicU64,
    /// A moving average of the bytes that one sync covers.
    average_sync_bytes: AtomicU64,
    /// The manifest's `files_end`.
    manifest_files_end: AtomicU64,
    is_stopped: AtomicBool,
    failure: Mutex<Option<StoreError>>,
}

#[derive(Default)]
struct LogWriter {
    /// The frames that are being written. This buffer is swapped with `LogTail::pending_frames`.
    frames: Vec<u8>,
    /// The segment in which the last write ended, which usually also contains the next write.
    segment: Option<Arc<Segment>>,
}

#[derive(Default)]
pub(crate) struct LogTail {
    /// The frames at the end of the log that have not yet been passed to the writer.
    pending_frames: Vec<u8>,
    records: RecordWriter,
    pub(crate) index: EntryIndex,
    pub(crate) space: SpaceManager,
    /// Set when closing begins. Appends then fail and the maintenance thread exits.
    pub(crate) is_closing: bool,
    pub(crate) maintenance_status: MaintenanceStatus,
    /// The number of consecutive attempts of a maintenance job that failed to read the log.
    pub(crate) failed_read_count: u32,
}

#[derive(Clone, Copy, Default)]
pub(crate) enum MaintenanceStatus {
    #[default]
    Running,
    WaitingForTick,
    /// The thread waits without a timeout.
    Idle,
}

impl WriteAheadLog {
    /// Creates the log from `segments` that are durable up to the last frame.
    pub(crate) fn new(
        segments: Segments,
        space_reserve: SpaceReserve,
        manifest: ManifestFile,
        index: EntryIndex,
        space: SpaceManager,
    ) -> Self {
        segments.reserve_descriptors();
        let stored_manifest = manifest.get();
        Self {
            salt: stored_manifest.salt,
            segments,
            space_reserve,
            manifest: Mutex::new(manifest),
            tail: Mutex::new(LogTail { index, space, ..LogTail::default() }),
            maintenance_condvar: Condvar::new(),
            writer: Mutex::default(),
            group_commit: GroupCommit::new(stored_manifest.synced_position),
            end: AtomicU64::new(stored_manifest.synced_position),
            written_position: AtomicU64::new(stored_manifest.synced_position),
            average_sync_bytes: AtomicU64::new(0),
            manifest_files_end: AtomicU64::new(stored_manifest.files_end),
            is_stopped: AtomicBool::new(false),
            failure: Mutex::new(None),
        }
    }

    pub(crate) fn end(&self) -> u64 {
        self.end.load(Ordering::Acquire)
    }

    pub(crate) fn written_position(&self) -> u64 {
        self.written_position.load(Ordering::Acquire)
    }

    pub(crate) fn synced_position(&self) -> u64 {
        self.group_commit.synced_position()
    }

    #[inline]
    pub(crate) fn get_status(&self, tail: &LogTail) -> LogStatus {
        LogStatus {
            end: self.end(),
            segments_end: self.segments.end(),
            average_sync_bytes: self.average_sync_bytes.load(Ordering::Relaxed),
            reserve_len: self.space_reserve.len(),
            is_disk_full: self.space_reserve.is_disk_full(),
            unmoved_entry_count: tail.index.unmoved_count(),
        }
    }

    /// Returns `None` once the log is closing or stopped.
    #[inline]
    pub(crate) fn select_next_job(&self, tail: &LogTail) -> Option<MaintenanceJob> {
        if tail.is_closing || self.check_running().is_err() {
            return None;
        }
        tail.space.select_next_job(self.get_status(tail), &tail.index)
    }

    /// Fails once the store has stopped or closed.
    #[inline]
    pub(crate) fn check_running(&self) -> Result<()> {
        if !self.is_stopped.load(Ordering::Acquire) {
            return Ok(());
        }
        Err(self.failure.lock().clone().unwrap_or(StoreError::Closed))
    }

    /// Returns the error that stopped the log, or `None` if it is running or closed normally.
    pub(crate) fn get_failure(&self) -> Option<StoreError> {
        self.check_running().err().filter(|error| !matches!(error, StoreError::Closed))
    }

    /// Fails once closing has begun, so that a long maintenance job can return early.
    pub(crate) fn check_not_closing(&self) -> Result<()> {
        self.check_running()?;
        if self.tail.lock().is_closing { Err(StoreError::Closed) } else { Ok(()) }
    }

    /// Stops the store permanently, and returns the first `cause`.
    #[cold]
    pub(crate) fn stop(&self, cause: StoreError) -> StoreError {
        let first_cause = self.failure.lock().get_or_insert(cause).clone();
        self.is_stopped.store(true, Ordering::Release);
        // The maintenance thread then wakes the callers that wait for space.
        let _tail = self.tail.lock();
        self.maintenance_condvar.notify_one();
        first_cause
    }

    pub(crate) fn append_frame<R>(
        &self,
        build: impl FnOnce(&mut FrameBuilder<'_>) -> R,
    ) -> Result<(u64, R)> {
        let tail = &mut *self.tail.lock();
        self.check_running()?;
        if tail.is_closing {
            return Err(StoreError::Closed);
        }
        let LogTail { pending_frames, records, index, .. } = tail;
        let mut frame = FrameBuilder::begin(self.salt, self.end(), pending_frames, records, index);
        let result = build(&mut frame);
        let end = frame.finish(self.synced_position())?;
        self.end.store(end, Ordering::Release);
        self.notify_maintenance(tail);
        Ok((end, result))
    }

    pub(crate) fn write_up_to(&self, position: u64) -> Result<()> {
        if self.written_position() >= position {
            return Ok(());
        }
        let writer = &mut *self.writer.lock();
        let start = self.written_position();
        if start >= position {
            return Ok(());
        }
        self.check_running()?;
        std::mem::swap(&mut writer.frames, &mut self.tail.lock().pending_frames);
        let end = start + writer.frames.len() as u64;
        let write = || retry_write(|| self.write_frames(writer, start..end));
        let result = self.space_reserve.write_or_release(write);
        clear_buffer(&mut writer.frames);
        result.map_err(|error| self.stop(error))?;
        self.written_position.store(end, Ordering::Release);
        Ok(())
    }

    #[inline]
    fn write_frames(&self, writer: &mut LogWriter, range: Range<u64>) -> Result<()> {
        if let Some(segment) = &writer.segment
            && range.end <= segment.range.end
        {
            return segment.file.write_at(range.start - segment.range.start, &writer.frames);
        }
        // Usually maintenance has already preallocated the segment.
        while range.end > self.segments.end() {
            self.add_segment(range.end)?;
        }
        self.segments.write(range.start, &writer.frames)?;
        writer.segment = Some(self.segments.get_segment(range.end - 1)?);
        Ok(())
    }

    /// Adds one segment towards `required_end`, from the space reserve if the disk is full.
    #[cold]
    fn add_segment(&self, required_end: u64) -> Result<()> {
        let tail = self.tail.lock();
        let reserve_target = tail.space.get_reserve_target(self.get_status(&tail));
        // A very large frame gets larger files, so that it needs few descriptors.
        let missing_bytes = required_end.saturating_sub(self.segments.end()).max(1);
        let len = tail.space.get_segment_len(required_end).max((1 << missing_bytes.ilog2()) / 8);
        drop(tail);
        // The reserve may be too small as well, and the log must not use its space.
        if !self.space_reserve.is_disk_full() && self.space_reserve.len() < reserve_target.min_len {
            // The maintenance thread repeats this call and handles any error.
            let _ = self.space_reserve.resize_to(reserve_target);
        }
        match self.segments.create_segment(required_end, len, StoreFile::allocate) {
            Err(StoreError::DiskFull { .. }) => {}
            other => return other,
        }
        let add_segment = |name, len| self.segments.add_zeroed_segment(name, len);
        if self.space_reserve.convert_to_segment(add_segment)? {
            return Ok(());
        }
        // The remaining free space may be enough for the start of a sparse segment.
        self.segments.create_segment(required_end, len, StoreFile::set_len)
    }

    /// Wakes the callers whose requests for space now fit, and the callers in `wakers`.
    pub(crate) fn wake_admissible_waiters(
        &self,
        mut tail: MutexGuard<'_, LogTail>,
        mut wakers: Vec<Waker>,
    ) {
        let status = self.get_status(&tail);
        tail.space.collect_admissible(status, &mut wakers);
        drop(tail);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Wakes the maintenance thread if it has a job, or if it must start its timer.
    #[inline]
    pub(crate) fn notify_maintenance(&self, tail: &mut LogTail) {
        let is_required = match tail.maintenance_status {
            MaintenanceStatus::Running => false,
            MaintenanceStatus::WaitingForTick => self.select_next_job(tail).is_some(),
            MaintenanceStatus::Idle => true,
        };
        if is_required {
            tail.maintenance_status = MaintenanceStatus::Running;
            self.maintenance_condvar.notify_one();
        }
    }

    pub(crate) fn sync_up_to(&self, position: u64) -> Result<()> {
        self.group_commit.sync_up_to(position, || self.sync_all().map_err(|error| self.stop(error)))
    }

    fn sync_all(&self) -> Result<u64> {
        self.check_running()?;
        self.write_up_to(self.end())?;
        let end = self.written_position();
        self.segments.sync(self.synced_position()..end)?;
        let sync_bytes = end - self.synced_position();
        let average_bytes = (7 * self.average_sync_bytes.load(Ordering::Relaxed) + sync_bytes) / 8;
        self.average_sync_bytes.store(average_bytes, Ordering::Relaxed);
        if end > self.manifest_files_end.load(Ordering::Relaxed) {
            // No frame in a new segment is confirmed until the loss of its file would be detected.
            let files_end = self.segments.find_segment_range(end - 1).map_or(end, |last| last.end);
            self.segments.directory().sync()?;
            self.manifest.lock().update(|manifest| {
                manifest.files_end = files_end;
                manifest.synced_position = end;
            })?;
            self.manifest_files_end.store(files_end, Ordering::Relaxed);
        }
        Ok(end)
    }

    /// Syncs the log and records a normal close in the manifest.
    fn write_final_manifest(&self) -> Result<()> {
        self.check_running()?;
        let end = self.end();
        self.sync_up_to(end)?;
        self.manifest.lock().update(|manifest| {
            manifest.synced_position = end;
            manifest.is_closed = true;
        })
    }

    /// Syncs and stops the log, and closes the segments. Appends must have ended. Afterwards
    /// [`Self::check_running`] returns `StoreError::Closed` or the first failure.
    pub(crate) fn close(&self) {
        let result = self.write_final_manifest();
        self.stop(result.err().unwrap_or(StoreError::Closed));
        // Locking `writer` waits for a write that is in progress.
        *self.writer.lock() = LogWriter::default();
        // An unreachable position waits for a sync that is in progress, and then fails.
        let _ = self.sync_up_to(u64::MAX);
        self.segments.close();
    }
}
