//! The header of a frame, the log's atomic unit. A frame is a header, its bodies and its records.

use std::ops::Range;

pub(crate) const FRAME_HEADER_BYTES: usize = 24;
const MAX_48_BITS: u64 = (1 << 48) - 1;

/// Returns the first four bytes of a frame at `position`, which a search after corruption matches.
#[inline]
pub(crate) fn compute_frame_tag(salt: u32, position: u64) -> [u8; 4] {
    (salt ^ position as u32).to_le_bytes()
}

/// The positions of a frame's parts in the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FrameLayout {
    pub(crate) start: u64,
    pub(crate) bodies_len: u64,
    pub(crate) records_len: u32,
}

impl FrameLayout {
    #[inline]
    pub(crate) fn bodies(&self) -> Range<u64> {
        let start = self.start + FRAME_HEADER_BYTES as u64;
        start..start + self.bodies_len
    }

    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.bodies().end + u64::from(self.records_len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FrameHeader {
    pub(crate) layout: FrameLayout,
    /// The synced position of the log when the frame was created.
    pub(crate) synced_position: u64,
}

impl FrameHeader {
    pub(crate) fn encode(&self, salt: u32, records: &[u8]) -> [u8; FRAME_HEADER_BYTES] {
        let FrameLayout { start, bodies_len, records_len } = self.layout;
        let unsynced_bytes = (start - self.synced_position).min(MAX_48_BITS);
        let sizes = u128::from(records_len)
            | u128::from(bodies_len) << 32
            | u128::from(unsynced_bytes) << 80;
        let mut bytes = [0; FRAME_HEADER_BYTES];
        bytes[..4].copy_from_slice(&compute_frame_tag(salt, start));
        bytes[8..].copy_from_slice(&sizes.to_le_bytes());
        let mut hasher = crc32fast::Hasher::new_with_initial(salt ^ start as u32);
        hasher.update(&bytes[8..]);
        hasher.update(records);
        bytes[4..8].copy_from_slice(&hasher.finalize().to_le_bytes());
        bytes
    }

    /// Decodes `bytes` without verification. A valid header encodes, with its records, to `bytes`.
    pub(crate) fn decode(start: u64, bytes: &[u8; FRAME_HEADER_BYTES]) -> Option<Self> {
        let sizes = u128::from_le_bytes(*bytes.last_chunk()?);
        let bodies_len = (sizes >> 32) as u64 & MAX_48_BITS;
        let layout = FrameLayout { start, bodies_len, records_len: sizes as u32 };
        let synced_position = start.checked_sub((sizes >> 80) as u64)?;
        (layout.records_len > 0).then_some(Self { layout, synced_position })
    }
}
