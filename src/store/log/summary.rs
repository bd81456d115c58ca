//! A sequence of frames without their bodies, stored in a file so that opening need not read the log.
//!
//! A summary covers the frames that start in one segment. It is only a cache: if its file is
//! missing or corrupt, the log is scanned instead.

use super::scanner::LogScanner;
use crate::error::StoreError;
use crate::store::format::frame_header::FrameLayout;
use crate::store::format::record::RecordReader;
use crate::store::io::Result;
use crate::store::io::directory::{FileName, StoreDirectory};
use crate::util::varint::{ByteReader, ByteWriter};

/// Checksum, salt, start and end.
const HEADER_BYTES: usize = 24;
pub(crate) const FRAME_CHECKSUM_MISMATCH: &str = "a synced frame fails its checksum";

pub(crate) struct LogSummary {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// The highest position that these frames prove to have been synced.
    pub(crate) synced_position: u64,
    /// Space for the header, then each frame's `bodies_len` and records, then any optional fields.
    bytes: Vec<u8>,
}

impl LogSummary {
    /// Reads frames from `start` until one reaches `end_position` or is invalid.
    pub(crate) fn scan(
        scanner: &mut LogScanner<'_>,
        start: u64,
        end_position: u64,
    ) -> Result<Self> {
        let mut summary =
            Self { start, end: start, synced_position: 0, bytes: vec![0; HEADER_BYTES] };
        while summary.end < end_position
            && let Some((header, records)) = scanner.read_frame(summary.end)?
        {
            summary.bytes.write_varint(header.layout.bodies_len);
            summary.bytes.write_length_prefixed(records);
            summary.end = header.layout.end();
            summary.synced_position = summary.synced_position.max(header.synced_position);
        }
        Ok(summary)
    }

    /// Returns the summary of a range that is known to be durable.
    pub(crate) fn load_or_scan(
        scanner: &mut LogScanner<'_>,
        start: u64,
        end_position: u64,
    ) -> Result<Self> {
        if let Some(loaded) = Self::load(scanner, start)? {
            return Ok(loaded);
        }
        let summary = Self::scan(scanner, start, end_position)?;
        if summary.end < end_position {
            return Err(scanner
                .segments
                .create_corruption_error(summary.end, FRAME_CHECKSUM_MISMATCH));
        }
        Ok(summary)
    }

    #[inline]
    pub(crate) fn raw_frames(&self) -> impl Iterator<Item = (FrameLayout, &[u8])> {
        let (mut bytes, mut start) = (ByteReader(&self.bytes[HEADER_BYTES..]), self.start);
        std::iter::from_fn(move || {
            let bodies_len = bytes.read_varint().filter(|&len| len < self.end)?;
            let records = bytes.read_length_prefixed()?;
            let layout =
                FrameLayout { start, bodies_len, records_len: records.len().try_into().ok()? };
            start = layout.end();
            (start <= self.end).then_some((layout, records))
        })
    }

    #[inline]
    pub(crate) fn frames(&self) -> impl Iterator<Item = (FrameLayout, RecordReader<'_>)> {
        self.raw_frames()
            .map(|(layout, records)| (layout, RecordReader::new(records, layout.bodies())))
    }

    pub(crate) fn file_len(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Writes the file without a sync. The frames must already be durable.
    pub(crate) fn save(&mut self, directory: &StoreDirectory, salt: u32) -> Result<()> {
        self.bytes[4..8].copy_from_slice(&salt.to_le_bytes());
        self.bytes[8..16].copy_from_slice(&self.start.to_le_bytes());
        self.bytes[16..24].copy_from_slice(&self.end.to_le_bytes());
        let checksum = crc32fast::hash(&self.bytes[4..]);
        self.bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        directory.create_file(FileName::Summary(self.start))?.write_at(0, &self.bytes)
    }

    /// Loads the summary file for `start`, if it exists, is valid and ends within the log.
    pub(crate) fn load(scanner: &LogScanner<'_>, start: u64) -> Result<Option<Self>> {
        let bytes = match scanner.segments.directory().open_file(FileName::Summary(start)) {
            Ok(file) => file.read_all()?,
            Err(StoreError::Missing { .. }) => return Ok(None),
            Err(error) => return Err(error),
        };
        let Some(header) = bytes.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let end = u64::from_le_bytes(header.as_chunks().0[2]);
        let is_valid = header[..4] == crc32fast::hash(&bytes[4..]).to_le_bytes()
            && header[4..8] == scanner.salt.to_le_bytes()
            && header[8..16] == start.to_le_bytes()
            && (start + 1..=scanner.segments.end()).contains(&end);
        Ok(is_valid.then_some(Self { start, end, synced_position: end, bytes }))
    }
}
