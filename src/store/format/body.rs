//! A body is a payload preceded by its own checksum and length, so that it can be read alone.

pub(crate) const HEADER_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ChecksumStatus {
    Valid,
    /// Compaction found the body corrupt and copied it unchanged. Its frame is not torn.
    CopiedCorrupt,
    Corrupt,
}

/// The purpose of a body that an entry links to, in addition to the body of its put.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BodyRole {
    /// The payload of a moved entry, which replaces the empty payload of its put.
    Payload,
    Annotation,
}

impl BodyRole {
    pub(crate) const ALL: [Self; 2] = [Self::Payload, Self::Annotation];
}

/// Returns the size of a body whose payload has `payload_len` bytes.
#[inline]
pub(crate) fn get_size(payload_len: u32) -> u64 {
    HEADER_BYTES as u64 + u64::from(payload_len)
}

/// Returns the unverified size that the first [`HEADER_BYTES`] of `body` declare.
pub(crate) fn read_declared_size(body: &[u8]) -> u64 {
    get_size(u32::from_le_bytes(body.as_chunks().0[1]))
}

/// Seeding with `salt` and `position` detects an otherwise valid body at the wrong position.
fn compute_checksum(salt: u32, position: u64, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt ^ position as u32);
    hasher.update(&body[4..]);
    hasher.finalize()
}

/// Writes the header of `body`, whose payload is already present.
pub(crate) fn write_header(salt: u32, position: u64, body: &mut [u8], is_valid: bool) {
    let payload_len = (body.len() - HEADER_BYTES) as u32;
    body[4..HEADER_BYTES].copy_from_slice(&payload_len.to_le_bytes());
    let checksum = compute_checksum(salt, position, body);
    body[..4].copy_from_slice(&if is_valid { checksum } else { !checksum }.to_le_bytes());
}

pub(crate) fn verify_checksum(salt: u32, position: u64, body: &[u8]) -> ChecksumStatus {
    match u32::from_le_bytes(body.as_chunks().0[0]) ^ compute_checksum(salt, position, body) {
        0 => ChecksumStatus::Valid,
        u32::MAX => ChecksumStatus::CopiedCorrupt,
        _ => ChecksumStatus::Corrupt,
    }
}
