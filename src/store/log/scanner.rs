//! Reads frames sequentially from the segments, and verifies each one.

use super::segments::Segments;
use crate::store::format::body::{self, ChecksumStatus};
use crate::store::format::frame_header::{FRAME_HEADER_BYTES, FrameHeader, compute_frame_tag};
use crate::store::io::Result;

const WINDOW_BYTES: u64 = 1 << 16;

pub(crate) struct LogScanner<'a> {
    pub(crate) segments: &'a Segments,
    pub(crate) salt: u32,
    /// No byte at or past this position is read.
    limit: u64,
    window: Vec<u8>,
    window_start: u64,
}

/// The result of a search past the last valid frame.
pub(crate) struct FrameSearchResult {
    /// The next valid header.
    pub(crate) header: Option<FrameHeader>,
    /// The position after the last nonzero byte that was searched.
    pub(crate) dirty_end: u64,
}

impl<'a> LogScanner<'a> {
    pub(crate) fn new(segments: &'a Segments, salt: u32, limit: u64) -> Self {
        Self { segments, salt, limit, window: Vec::new(), window_start: 0 }
    }

    /// Reads `len` bytes at `position`, which must end within `limit`.
    pub(crate) fn read_bytes(&mut self, position: u64, len: u64) -> Result<&[u8]> {
        let window_end = self.window_start + self.window.len() as u64;
        if position < self.window_start || position + len > window_end {
            // Read-ahead stops at the end of the file, so that a missing file affects no other file.
            let file_end =
                self.segments.find_segment_range(position).map_or(position, |range| range.end);
            let read_ahead_bytes =
                file_end.min(self.limit).saturating_sub(position).min(WINDOW_BYTES);
            self.window.resize(len.max(read_ahead_bytes) as usize, 0);
            self.window_start = position;
            self.segments.read(position, &mut self.window).inspect_err(|_| self.window.clear())?;
        }
        Ok(&self.window[(position - self.window_start) as usize..][..len as usize])
    }

    pub(crate) fn read_header_bytes(&mut self, start: u64) -> Result<[u8; FRAME_HEADER_BYTES]> {
        Ok(self.read_bytes(start, FRAME_HEADER_BYTES as u64)?.as_chunks().0[0])
    }

    /// Returns the header and the records of the frame at `start`, if both are valid.
    pub(crate) fn read_frame(&mut self, start: u64) -> Result<Option<(FrameHeader, &[u8])>> {
        if start + FRAME_HEADER_BYTES as u64 > self.limit {
            return Ok(None);
        }
        let (salt, limit) = (self.salt, self.limit);
        let stored = self.read_header_bytes(start)?;
        let Some(header) = FrameHeader::decode(start, &stored).filter(|header| {
            stored[..4] == compute_frame_tag(salt, start) && header.layout.end() <= limit
        }) else {
            return Ok(None);
        };
        let records =
            self.read_bytes(header.layout.bodies().end, header.layout.records_len.into())?;
        Ok((header.encode(salt, records) == stored).then_some((header, records)))
    }

    /// Returns the stored payload of the body at `position`, and the status of its checksum.
    pub(crate) fn read_payload(
        &mut self,
        position: u64,
        payload_len: u32,
    ) -> Result<(&[u8], ChecksumStatus)> {
        let salt = self.salt;
        let stored = self.read_bytes(position, body::get_size(payload_len))?;
        Ok((&stored[body::HEADER_BYTES..], body::verify_checksum(salt, position, stored)))
    }

    /// Reads a body whose length only its own header declares. If that length is impossible, the
    /// payload is truncated, and its checksum fails.
    pub(crate) fn read_linked_payload(&mut self, position: u64) -> Result<(&[u8], ChecksumStatus)> {
        let header_bytes = body::get_size(0);
        let available_bytes = self.limit.saturating_sub(position).max(header_bytes);
        let mut size = body::read_declared_size(self.read_bytes(position, header_bytes)?);
        if size > available_bytes {
            size = available_bytes.min(WINDOW_BYTES);
        }
        self.read_payload(position, (size - header_bytes) as u32)
    }

    /// Searches byte by byte for the next frame that starts in `search_start..search_end`.
    pub(crate) fn search_frame(
        &mut self,
        mut search_start: u64,
        search_end: u64,
    ) -> Result<FrameSearchResult> {
        let (salt, mut dirty_end) = (self.salt, search_start);
        while search_start < search_end {
            let len = (search_end - search_start).min(4096);
            // A tag may straddle the end of this block.
            let bytes = self.read_bytes(search_start, (len + 3).min(search_end - search_start))?;
            if bytes.iter().fold(0, |bits, byte| bits | byte) == 0 {
                search_start = self.segments.skip_gap(search_start + len);
                continue;
            }
            let tag_match = (search_start..)
                .zip(bytes.windows(4))
                .find(|&(position, tag)| tag == compute_frame_tag(salt, position));
            let zero_count = bytes.iter().rev().take_while(|&&byte| byte == 0).count();
            dirty_end = search_start + (bytes.len() - zero_count) as u64;
            search_start = match tag_match {
                None => search_start + len,
                Some((position, _)) => match self.read_frame(position)? {
                    Some((header, _)) => {
                        return Ok(FrameSearchResult { header: Some(header), dirty_end });
                    }
                    None => position + 1,
                },
            };
        }
        Ok(FrameSearchResult { header: None, dirty_end })
    }
}
