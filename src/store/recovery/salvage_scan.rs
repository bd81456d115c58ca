//! Reads a store that may be corrupt anywhere, and continues after each error.

use super::lock::lock_directory;
use super::log_scan::LogScan;
use super::replay;
use super::report::StoreReport;
use crate::error::StoreError;
use crate::store::format::frame_header::{FRAME_HEADER_BYTES, FrameHeader};
use crate::store::format::manifest::{MAX_POSITION, Manifest, ManifestFile};
use crate::store::index::entry_index::EntryIndex;
use crate::store::io::Result;
use crate::store::io::directory::{DirectoryListing, FileName, StoreDirectory};
use crate::store::io::disk::DirectoryLock;
use crate::store::log::scanner::LogScanner;
use crate::store::log::segments::{INVALID_SEGMENT_LENGTH, Segments};
use crate::store::log::summary::{FRAME_CHECKSUM_MISMATCH, LogSummary};
use std::collections::VecDeque;
use std::ops::Range;

pub(crate) struct SalvageScan {
    pub(crate) salt: u32,
    /// Missing and unreadable ranges read as zeros.
    pub(crate) segments: Segments,
    /// Every frame that could be read, in order.
    pub(crate) summaries: Vec<LogSummary>,
    pub(crate) index: EntryIndex,
    pub(crate) quarantined_files: Vec<FileName>,
    _lock: DirectoryLock,
}

impl SalvageScan {
    pub(crate) fn scan_store(directory: &StoreDirectory, report: &mut StoreReport) -> Result<Self> {
        let (lock, listing) = lock_directory(directory, false)?;
        let manifest = match ManifestFile::open(directory) {
            Ok(file) => Some(file.get()),
            Err(error @ (StoreError::Missing { .. } | StoreError::Damaged { .. })) => {
                report.record_error(error);
                None
            }
            Err(error) => return Err(error),
        };
        let segments = scan_segments(directory, &listing, manifest.as_ref(), report)?;
        let manifest = match manifest {
            Some(manifest) => manifest,
            None => infer_manifest(&segments)?,
        };
        let is_quarantined = |name: &FileName| matches!(name, FileName::Quarantined(_));
        let mut scan = Self {
            salt: manifest.salt,
            segments,
            summaries: Vec::new(),
            index: EntryIndex::new(1, manifest.start, 1 << 30),
            quarantined_files: listing.names.iter().copied().filter(is_quarantined).collect(),
            _lock: lock,
        };
        scan.scan_frames(&listing, manifest, report)?;
        for summary in &scan.summaries {
            if let Err(error) = replay::apply_summary(&mut scan.index, summary, &scan.segments) {
                report.record_error(error);
            }
        }
        Ok(scan)
    }

    /// Scans as opening does, and resumes after each position at which opening would fail.
    fn scan_frames(
        &mut self,
        listing: &DirectoryListing,
        mut scan_manifest: Manifest,
        report: &mut StoreReport,
    ) -> Result<()> {
        let mut scanner = LogScanner::new(&self.segments, self.salt, self.segments.end());
        loop {
            let log_scan = LogScan::scan_log(&self.segments, &scan_manifest)?;
            let (end, synced_position) = (log_scan.end, log_scan.synced_position);
            self.summaries.extend(log_scan.summaries);
            if synced_position <= end {
                return Ok(());
            }
            self.record_corrupt_frame(end..end + 1, report);
            let next_summary = listing.names.iter().find_map(|name| match *name {
                FileName::Summary(start) if start > end => Some(start),
                _ => None,
            });
            let search_end = next_summary.unwrap_or(u64::MAX).min(self.segments.end());
            let next_frame =
                scanner.search_frame(end + 1, search_end)?.header.map(|next| next.layout.start);
            let Some(start) = next_frame.or(next_summary) else {
                return Ok(());
            };
            scan_manifest = Manifest { start, synced_position, ..scan_manifest };
        }
    }

    /// A missing file is reported once, not for each frame and body that it contained.
    pub(crate) fn record_corrupt_frame(&self, range: Range<u64>, report: &mut StoreReport) {
        let error = self.segments.create_corruption_error(range.start, FRAME_CHECKSUM_MISMATCH);
        if self.segments.find_gap(range).is_none() {
            report.record_error(error);
        }
    }
}

/// Finds all segments and the gaps between them.
fn scan_segments(
    directory: &StoreDirectory,
    listing: &DirectoryListing,
    manifest: Option<&Manifest>,
    report: &mut StoreReport,
) -> Result<Segments> {
    let starts = listing.names.iter().filter_map(|name| match *name {
        FileName::Segment(start) if start < MAX_POSITION => Some(start),
        _ => None,
    });
    let first =
        manifest.map(|manifest| manifest.files_start).or(starts.clone().next()).unwrap_or(0);
    let mut starts = starts.filter(|&start| start >= first).peekable();
    let required_end =
        manifest.map_or(starts.clone().last().unwrap_or(0), |manifest| manifest.files_end);
    let (mut ranges, mut missing_ranges, mut end) = (VecDeque::new(), Vec::new(), first);
    let mut is_reported = false;
    while end < required_end || starts.peek() == Some(&end) {
        let (start, file) = (end, directory.get_file_path(FileName::Segment(end)));
        let exists = starts.next_if_eq(&start).is_some();
        let next = starts.peek().copied();
        if exists {
            let len = directory.open_file(FileName::Segment(start))?.len()?;
            end = start.saturating_add(len).min(next.unwrap_or(MAX_POSITION));
            is_reported = start < required_end && !(len.is_power_of_two() && end == start + len);
            if is_reported {
                report.record_error(StoreError::Damaged {
                    file,
                    offset: len,
                    what: INVALID_SEGMENT_LENGTH,
                });
            }
        } else {
            end = next.unwrap_or(required_end).min(required_end);
            missing_ranges.push(start..end);
            if !std::mem::take(&mut is_reported) {
                report.record_error(StoreError::Missing { file });
            }
        }
        ranges.push_back(start..end);
    }
    Ok(Segments::new(directory, ranges, end, Some(missing_ranges)))
}

/// Derives a manifest from the first valid frame, whose tag reveals the salt.
fn infer_manifest(segments: &Segments) -> Result<Manifest> {
    let mut scanner = LogScanner::new(segments, 0, segments.end());
    let positions = std::iter::successors(Some(segments.start()), |position| {
        Some(segments.skip_gap(position + 1))
    });
    for start in positions.take_while(|start| start + FRAME_HEADER_BYTES as u64 <= segments.end()) {
        let bytes = scanner.read_header_bytes(start)?;
        let salt = u32::from_le_bytes(bytes.as_chunks().0[0]) ^ start as u32;
        if FrameHeader::decode(start, &bytes)
            .is_some_and(|header| header.layout.end() <= segments.end())
            && LogScanner::new(segments, salt, segments.end()).read_frame(start)?.is_some()
        {
            return Ok(Manifest { salt, start, synced_position: start, ..Manifest::default() });
        }
    }
    Ok(Manifest { start: segments.end(), ..Manifest::default() })
}
