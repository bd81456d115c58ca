//! The log as one byte sequence, stored in files that are named after their start positions.

use crate::error::StoreError;
use crate::store::format::manifest::{MAX_POSITION, Manifest};
use crate::store::io::Result;
use crate::store::io::descriptors::{RESERVED_DESCRIPTOR_COUNT, is_descriptor_exhaustion};
use crate::store::io::directory::{DirectoryListing, FileName, StoreDirectory, StoreFile};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicU64, Ordering};
use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

const MAX_OPEN_SEGMENTS: usize = 16;
pub(crate) const INVALID_SEGMENT_LENGTH: &str = "the file was truncated or extended";

pub(crate) struct Segment {
    pub(crate) range: Range<u64>,
    pub(crate) file: StoreFile,
}

pub(crate) struct Segments {
    directory: StoreDirectory,
    table: Mutex<SegmentTable>,
    /// The end of the last segment. It changes only under the table's lock.
    end: AtomicU64,
    /// For a salvage, the ranges whose file is missing. These and unreadable pages read as zeros.
    missing_ranges: Option<Vec<Range<u64>>>,
}

#[derive(Default)]
struct SegmentTable {
    /// Ascending and contiguous.
    ranges: VecDeque<Range<u64>>,
    /// The most recently used segment is last.
    open_segments: Vec<Arc<Segment>>,
    /// Segments that extend past this position stay open, because a write-back error may be reported
    /// only to a descriptor that was open when it occurred.
    synced_position: u64,
    /// Descriptors that are held only to be closed when the log needs one.
    descriptor_reserve: Vec<StoreFile>,
}

impl SegmentTable {
    fn find_segment_range(&self, position: u64) -> Option<Range<u64>> {
        let index = self.ranges.partition_point(|range| range.end <= position);
        self.ranges.get(index).filter(|range| range.contains(&position)).cloned()
    }

    /// Closes the least recently used synced segment. Returns `false` if there is none.
    fn close_idle_segment(&mut self) -> bool {
        let is_idle = |segment: &Arc<Segment>| segment.range.end <= self.synced_position;
        let idle = self.open_segments.iter().position(is_idle);
        idle.map(|index| self.open_segments.remove(index)).is_some()
    }

    /// Opens descriptors until the reserve is full or an open fails.
    fn reserve_descriptors(&mut self, directory: &StoreDirectory) {
        let missing_range = self.descriptor_reserve.len()..RESERVED_DESCRIPTOR_COUNT;
        let files = missing_range.map_while(|_| directory.open_file(FileName::Manifest).ok());
        self.descriptor_reserve.extend(files);
    }

    /// Calls `open`, and closes other files while it fails for lack of a descriptor.
    fn open_with_eviction(&mut self, open: impl Fn() -> Result<StoreFile>) -> Result<StoreFile> {
        loop {
            match open() {
                Err(error)
                    if is_descriptor_exhaustion(&error)
                        && (self.close_idle_segment()
                            || self.descriptor_reserve.pop().is_some()) => {}
                other => return other,
            }
        }
    }
}

impl Segments {
    pub(crate) fn new(
        directory: &StoreDirectory,
        ranges: VecDeque<Range<u64>>,
        end: u64,
        missing_ranges: Option<Vec<Range<u64>>>,
    ) -> Self {
        let table =
            Mutex::new(SegmentTable { ranges, synced_position: u64::MAX, ..Default::default() });
        Self { directory: directory.clone(), table, end: AtomicU64::new(end), missing_ranges }
    }

    /// Finds the segments that `manifest` requires, and any newer contiguous segments.
    pub(crate) fn open(
        directory: &StoreDirectory,
        listing: &DirectoryListing,
        manifest: &Manifest,
    ) -> Result<Self> {
        let mut ranges = VecDeque::new();
        let mut end = manifest.files_start;
        loop {
            let (name, is_required) = (FileName::Segment(end), end < manifest.files_end);
            if !is_required && !listing.contains(name) {
                break;
            }
            let len = directory.open_file(name)?.len()?;
            if len.is_power_of_two() && len < MAX_POSITION - end {
                ranges.push_back(end..end + len);
                end += len;
            } else if is_required {
                return Err(StoreError::Damaged {
                    file: directory.get_file_path(name),
                    offset: len,
                    what: INVALID_SEGMENT_LENGTH,
                });
            } else {
                break;
            }
        }
        Ok(Self::new(directory, ranges, end, None))
    }

    pub(crate) fn directory(&self) -> &StoreDirectory {
        &self.directory
    }

    pub(crate) fn start(&self) -> u64 {
        self.table.lock().ranges.front().map_or(self.end(), |first| first.start)
    }

    pub(crate) fn end(&self) -> u64 {
        self.end.load(Ordering::Acquire)
    }

    /// Returns the range of the segment that contains `position`.
    pub(crate) fn find_segment_range(&self, position: u64) -> Option<Range<u64>> {
        self.table.lock().find_segment_range(position)
    }

    /// Returns the first range without a file that overlaps `range`. Only a salvage has such gaps.
    pub(crate) fn find_gap(&self, range: Range<u64>) -> Option<&Range<u64>> {
        self.missing_ranges
            .iter()
            .flatten()
            .find(|gap| gap.start < range.end && range.start < gap.end)
    }

    /// Returns the first position at or after `position` that is not in a gap.
    pub(crate) fn skip_gap(&self, position: u64) -> u64 {
        self.find_gap(position..position + 1).map_or(position, |gap| gap.end)
    }

    /// Converts `position` to a file path and an offset, for an error message.
    pub(crate) fn get_file_offset(&self, position: u64) -> (PathBuf, u64) {
        let start = self.find_segment_range(position).map_or(position, |range| range.start);
        (self.directory.get_file_path(FileName::Segment(start)), position - start)
    }

    pub(crate) fn create_corruption_error(&self, position: u64, what: &'static str) -> StoreError {
        let (file, offset) = self.get_file_offset(position);
        StoreError::Damaged { file, offset, what }
    }

    pub(crate) fn create_corrupt_body_error(&self, position: u64) -> StoreError {
        let (file, offset) = self.get_file_offset(position);
        StoreError::DamagedBody { file, offset }
    }

    /// Returns the segment that contains `position`, and opens its file if necessary.
    pub(crate) fn get_segment(&self, position: u64) -> Result<Arc<Segment>> {
        let mut table = self.table.lock();
        let is_match = |segment: &Arc<Segment>| segment.range.contains(&position);
        let segment = if let Some(index) = table.open_segments.iter().rposition(is_match) {
            table.open_segments.remove(index)
        } else {
            let Some(range) = table.find_segment_range(position) else {
                let file = self.directory.get_file_path(FileName::Segment(position));
                return Err(StoreError::Missing { file });
            };
            let name = FileName::Segment(range.start);
            let file = table.open_with_eviction(|| self.directory.open_file(name))?;
            table.reserve_descriptors(&self.directory);
            Arc::new(Segment { file, range })
        };
        while table.open_segments.len() >= MAX_OPEN_SEGMENTS && table.close_idle_segment() {}
        table.open_segments.push(Arc::clone(&segment));
        Ok(segment)
    }

    /// Calls `visit` with each file that `range` overlaps and the overlapping range of file offsets.
    pub(crate) fn for_each_file_range(
        &self,
        mut range: Range<u64>,
        mut visit: impl FnMut(&StoreFile, Range<u64>) -> Result<()>,
    ) -> Result<()> {
        while !range.is_empty() {
            let segment = self.get_segment(range.start)?;
            let (base, end) = (segment.range.start, segment.range.end.min(range.end));
            visit(&segment.file, range.start - base..end - base)?;
            range.start = end;
        }
        Ok(())
    }

    pub(crate) fn read(&self, position: u64, buffer: &mut [u8]) -> Result<()> {
        let result = self.read_exact(position, buffer);
        if result.is_ok() || self.missing_ranges.is_none() {
            return result;
        }
        let (mut position, mut remainder) = (position, buffer);
        while !remainder.is_empty() {
            let segment_end = self.find_segment_range(position).map_or(u64::MAX, |range| range.end);
            let page;
            (page, remainder) = remainder
                .split_at_mut(remainder.len().min((segment_end - position).min(4096) as usize));
            if self.read_exact(position, page).is_err() {
                page.fill(0);
            }
            position += page.len() as u64;
        }
        Ok(())
    }

    fn read_exact(&self, position: u64, mut buffer: &mut [u8]) -> Result<()> {
        self.for_each_file_range(position..position + buffer.len() as u64, |file, offsets| {
            let len = (offsets.end - offsets.start) as usize;
            file.read_at(offsets.start, buffer.split_off_mut(..len).unwrap_or_default())
        })
    }

    pub(crate) fn write(&self, position: u64, mut bytes: &[u8]) -> Result<()> {
        self.for_each_file_range(position..position + bytes.len() as u64, |file, offsets| {
            let len = (offsets.end - offsets.start) as usize;
            file.write_at(offsets.start, bytes.split_off(..len).unwrap_or_default())
        })
    }

    /// Syncs the files that `range` overlaps. The log before `range` must already be synced.
    pub(crate) fn sync(&self, range: Range<u64>) -> Result<()> {
        self.for_each_file_range(range.clone(), |file, _| file.sync())?;
        self.set_synced_position(range.end);
        Ok(())
    }

    pub(crate) fn set_synced_position(&self, position: u64) {
        self.table.lock().synced_position = position;
    }

    /// Adds a segment without zeroing it, unless the segments already reach `required_end`. `resize`
    /// gives the new file the length `len`.
    pub(crate) fn create_segment(
        &self,
        required_end: u64,
        len: u64,
        resize: fn(&StoreFile, u64) -> Result<()>,
    ) -> Result<()> {
        let mut table = self.table.lock();
        if self.end() < required_end {
            let name = FileName::Segment(self.end());
            resize(&table.open_with_eviction(|| self.directory.create_file(name))?, len)?;
            self.push_segment(&mut table, len);
        }
        Ok(())
    }

    /// Renames the file `name`, which contains `len` zeros, to become the last segment.
    pub(crate) fn add_zeroed_segment(&self, name: FileName, len: u64) -> Result<()> {
        let mut table = self.table.lock();
        self.directory.rename_file(name, FileName::Segment(self.end()))?;
        self.push_segment(&mut table, len);
        Ok(())
    }

    fn push_segment(&self, table: &mut SegmentTable, len: u64) {
        let start = self.end();
        table.ranges.push_back(start..start + len);
        self.end.store(start + len, Ordering::Release);
    }

    pub(crate) fn reserve_descriptors(&self) {
        self.table.lock().reserve_descriptors(&self.directory);
    }

    pub(crate) fn close(&self) {
        self.retain_segments(0..0);
        self.table.lock().descriptor_reserve.clear();
    }

    /// Closes and returns the segments outside `retained_range`, whose ends are segment boundaries.
    pub(crate) fn retain_segments(&self, retained_range: Range<u64>) -> Vec<Range<u64>> {
        let mut table = self.table.lock();
        let is_retained = |range: &Range<u64>| retained_range.contains(&range.start);
        let removed_ranges =
            table.ranges.iter().filter(|range| !is_retained(range)).cloned().collect();
        table.open_segments.retain(|segment| is_retained(&segment.range));
        table.ranges.retain(is_retained);
        self.end.fetch_min(retained_range.end, Ordering::Release);
        removed_ranges
    }
}
