//! Finding the end of the log and, if nothing is corrupt, truncating a torn tail.

use crate::error::StoreError;
use crate::store::format::body::ChecksumStatus;
use crate::store::format::manifest::{Manifest, ManifestFile};
use crate::store::io::Result;
use crate::store::io::directory::{DirectoryListing, FileName};
use crate::store::log::scanner::LogScanner;
use crate::store::log::segments::Segments;
use crate::store::log::summary::LogSummary;
use std::ops::Range;

/// The state of a log at opening.
#[derive(Default)]
pub(crate) struct LogScan {
    /// The valid frames, in log order.
    pub(crate) summaries: Vec<LogSummary>,
    /// The number of leading `summaries` that have a file.
    pub(crate) saved_summary_count: usize,
    pub(crate) end: u64,
    /// The highest position that is known to have been synced. A value past `end` proves corruption.
    pub(crate) synced_position: u64,
    /// The range `end..dirty_end` contains fragments of frames that were never confirmed.
    dirty_end: u64,
}

impl LogScan {
    /// Reads the log without modifying it.
    pub(crate) fn scan_log(segments: &Segments, manifest: &Manifest) -> Result<Self> {
        let mut scanner = LogScanner::new(segments, manifest.salt, segments.end());
        let &Manifest { start: end, synced_position, .. } = manifest;
        let mut scan = Self { end, synced_position, ..Self::default() };
        scan.scan_frames(&mut scanner)?;
        if !manifest.is_closed {
            scan.search_past_end(&mut scanner)?;
        }
        if let Some(torn_position) = scan.find_torn_frame(&mut scanner)? {
            scan.summaries.retain(|summary| summary.start <= torn_position);
            if let Some(last) = scan.summaries.last_mut() {
                *last = LogSummary::scan(&mut scanner, last.start, torn_position)?;
            }
            scan.end = torn_position;
        }
        Ok(scan)
    }

    fn scan_frames(&mut self, scanner: &mut LogScanner<'_>) -> Result<()> {
        while let Some(segment) = scanner.segments.find_segment_range(self.end) {
            let summary = match LogSummary::load(scanner, self.end)? {
                Some(summary) => {
                    if self.saved_summary_count == self.summaries.len() {
                        self.saved_summary_count += 1;
                    }
                    summary
                }
                None => LogSummary::scan(scanner, self.end, segment.end)?,
            };
            self.end = summary.end;
            self.synced_position = self.synced_position.max(summary.synced_position);
            self.summaries.push(summary);
            if self.end < segment.end {
                break;
            }
        }
        self.dirty_end = self.end;
        Ok(())
    }

    /// A later frame may prove that the log had been synced past `end`.
    fn search_past_end(&mut self, scanner: &mut LogScanner<'_>) -> Result<()> {
        let mut search_start = self.end;
        while self.synced_position <= self.end {
            let search_result = scanner.search_frame(search_start, scanner.segments.end())?;
            self.dirty_end = search_result.dirty_end;
            let Some(header) = search_result.header else {
                break;
            };
            self.synced_position = self.synced_position.max(header.synced_position);
            search_start = header.layout.end();
        }
        Ok(())
    }

    /// Pages reach the disk in any order, so an unsynced frame may have its records but lack a body.
    fn find_torn_frame(&self, scanner: &mut LogScanner<'_>) -> Result<Option<u64>> {
        let unsynced = self.summaries.iter().filter(|summary| summary.end > self.synced_position);
        let frames = unsynced.flat_map(LogSummary::frames);
        for (layout, records) in frames.filter(|(layout, _)| layout.start >= self.synced_position) {
            for (position, payload_len) in records.collect_bodies() {
                if scanner.read_payload(position, payload_len)?.1 == ChecksumStatus::Corrupt {
                    return Ok(Some(layout.start));
                }
            }
        }
        Ok(None)
    }

    /// Copies the bytes past the end of the log to a file. They are normally a torn write, but they
    /// can be a confirmed frame that was corrupted before its sync was recorded.
    pub(crate) fn save_truncated_tail(&self, segments: &Segments) -> Result<()> {
        let (directory, name) = (segments.directory(), FileName::TruncatedTail(self.end));
        if self.dirty_end <= self.end || directory.0.is_read_only() {
            return Ok(());
        }
        // An interrupted recovery has erased part of the bytes that it saved.
        if directory
            .open_file(name)
            .and_then(|file| file.len())
            .is_ok_and(|len| len >= self.dirty_end - self.end)
        {
            return Ok(());
        }
        let result = directory.create_file(FileName::PreallocatedSegment).and_then(|file| {
            for_each_block(segments, self.end..self.dirty_end, |position, bytes| {
                file.write_at(position - self.end, bytes)
            })?;
            file.sync()?;
            directory.rename_file(FileName::PreallocatedSegment, name)?;
            directory.sync()
        });
        match result {
            Err(StoreError::DiskFull { .. }) => {
                directory.remove_file(FileName::PreallocatedSegment)
            }
            other => other,
        }
    }

    /// Makes the files match this scan. After a crash at any point, a new scan has the same result.
    pub(crate) fn repair_log_tail(
        &self,
        segments: &Segments,
        listing: &DirectoryListing,
        manifest: &mut ManifestFile,
    ) -> Result<()> {
        let directory = segments.directory();
        let stored_manifest = manifest.get();
        let file_end =
            segments.find_segment_range(self.end).map_or(self.end, |segment| segment.end);
        if self.dirty_end > file_end {
            segments.retain_segments(0..file_end);
        }
        let remove_stale_files = |is_stale: &dyn Fn(FileName) -> bool| {
            let mut stale = listing.names.iter().filter(|&&name| is_stale(name));
            stale.try_for_each(|&name| directory.remove_file(name))
        };
        remove_stale_files(&|name| match name {
            FileName::Segment(start) => start >= segments.end(),
            FileName::Summary(start) => start >= self.end,
            FileName::PreallocatedSegment | FileName::NewManifest => true,
            _ => false,
        })?;
        segments.set_synced_position(self.synced_position);
        // After a failed sync, the page cache may hold bytes that never reach the disk unless they
        // are written again.
        for_each_block(segments, self.synced_position..self.end, |position, bytes| {
            segments.write(position, bytes)
        })?;
        segments.sync(self.synced_position..self.end)?;
        erase_range(segments, self.end..self.dirty_end.min(file_end))?;
        directory.sync()?;
        let last_used = self.end.checked_sub(1).and_then(|last| segments.find_segment_range(last));
        manifest.update(|manifest| {
            manifest.files_end = manifest.files_end.max(last_used.map_or(0, |last| last.end));
            manifest.synced_position = self.end;
            manifest.is_closed = false;
        })?;
        // The manifest that makes these files obsolete is only now known to be durable.
        remove_stale_files(&|name| match name {
            FileName::Segment(start) => start < stored_manifest.files_start,
            FileName::Summary(start) => start < stored_manifest.start,
            _ => false,
        })
    }
}

/// Reads `range` in blocks, and calls `visit` with each block's position and bytes.
fn for_each_block(
    segments: &Segments,
    range: Range<u64>,
    visit: impl Fn(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    const BLOCK_BYTES: u64 = 1 << 20;
    let mut bytes = Vec::new();
    for position in range.clone().step_by(BLOCK_BYTES as usize) {
        bytes.resize((range.end - position).min(BLOCK_BYTES) as usize, 0);
        segments.read(position, &mut bytes)?;
        visit(position, &bytes)?;
    }
    Ok(())
}

/// Zeroes `range`. Otherwise an old frame could later start exactly at the end of a new frame.
///
/// After a failed sync, the page cache may hold zeros while the disk still has the old frame. The
/// last byte is therefore nonzero until all bytes before it are durably zeroed, so that the next
/// attempt erases the range again.
fn erase_range(segments: &Segments, range: Range<u64>) -> Result<()> {
    let Some(last) = range.clone().next_back() else {
        return Ok(());
    };
    segments.write(last, &[u8::MAX])?;
    for subrange in [range.start..last, last..range.end] {
        segments.for_each_file_range(subrange, |file, subrange| {
            file.write_zeros(subrange)?;
            file.sync()
        })?;
    }
    Ok(())
}
