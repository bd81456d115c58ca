//! Reads the lines of an export, and rejects an oversized line before all of it is in memory.

use std::io::{BufRead, Read};

use super::{Result, reject_line};
use crate::message::Value;
use crate::settings::Limits;

const CHUNK_BYTES: u64 = 16 << 10;
/// The maximum decoded size of a property's JSON, apart from its name and any string value.
const PROPERTY_OVERHEAD_BYTES: u64 = 64;
/// Caps the allowance for that overhead, because the `properties` limit may be unlimited.
const MAX_OVERHEAD_PROPERTY_COUNT: usize = 1 << 18;

/// Appends the next line of `input` to the empty buffer `line`. Returns `false` at the end.
pub(super) fn read_line(
    input: &mut impl BufRead,
    limits: &Limits,
    line: &mut Vec<u8>,
) -> Result<bool> {
    // Besides its message or selector, a line contains a few names.
    let parts = [limits.message_size.max(limits.selector_size), 16 * limits.name_size, 16 << 10];
    let content_bytes = parts.into_iter().fold(0u64, |sum, part| sum.saturating_add(part as u64));
    // JSON encodes a byte as at most 6 bytes.
    let max_line_bytes = content_bytes.saturating_mul(6);
    // Base64, or the kind and digits of a number, at most doubles the size.
    let property_count = limits.properties.min(MAX_OVERHEAD_PROPERTY_COUNT) as u64;
    let max_decoded_bytes =
        content_bytes.saturating_mul(2).saturating_add(property_count * PROPERTY_OVERHEAD_BYTES);

    let mut estimator = SizeEstimator::default();
    loop {
        let chunk_start = line.len();
        if input.take(CHUNK_BYTES).read_until(b'\n', line)? == 0 || line.ends_with(b"\n") {
            return Ok(!line.is_empty());
        }
        estimator.add_bytes(&line[chunk_start..]);
        if line.len() as u64 > max_line_bytes || estimator.decoded_bytes > max_decoded_bytes {
            return reject_line(format!(
                "the line is longer than {} bytes, and too large for the message_size limit of {} bytes",
                line.len() - 1,
                limits.message_size
            ));
        }
    }
}

/// Estimates the memory that JSON text occupies after parsing, without parsing it.
#[derive(Default)]
struct SizeEstimator {
    /// The unescaped length of every string, plus the size of a `Value` for each list item.
    decoded_bytes: u64,
    position: JsonPosition,
}

#[derive(Clone, Copy, Default)]
enum JsonPosition {
    #[default]
    OutsideString,
    InString,
    AfterBackslash,
    /// In a `\u` escape, with the number of hexadecimal digits that remain.
    InUnicodeEscape(u8),
}

impl SizeEstimator {
    fn add_bytes(&mut self, bytes: &[u8]) {
        use JsonPosition::{AfterBackslash, InString, InUnicodeEscape, OutsideString};
        for byte in bytes {
            let (position, size) = match (self.position, byte) {
                (OutsideString, b'"') => (InString, 0),
                (OutsideString, b',') => (OutsideString, size_of::<Value<'_>>() as u64),
                (OutsideString, _) | (InString, b'"') => (OutsideString, 0),
                (InString, b'\\') => (AfterBackslash, 0),
                (AfterBackslash, b'u') => (InUnicodeEscape(4), 0),
                (InUnicodeEscape(count @ 2..), _) => (InUnicodeEscape(count - 1), 0),
                _ => (InString, 1),
            };
            self.position = position;
            self.decoded_bytes += size;
        }
    }
}
