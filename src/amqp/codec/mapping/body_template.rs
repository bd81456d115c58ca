//! Encoded body sections from which the strings and binaries of the decoded body are omitted, so
//! that a message holds its body only once.
//!
//! A template alternates between length-prefixed literal bytes and a reference of three varints:
//! the index of a part of the body, an offset in that part, and a length.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::amqp::codec::validate::ValidatedValue;
use crate::message::{Body, Value};
use crate::util::varint::{ByteReader, ByteWriter};

/// A shorter string in a map or a stream is no larger than a reference to it.
const MIN_REFERENCED_BYTES: usize = 5;

/// Returns the byte strings of `body`. A value of another type is an empty part.
fn get_body_parts(body: Body<'_>) -> SmallVec<&[u8], 1> {
    fn get_bytes<'a>(value: &'a Value<'_>) -> &'a [u8] {
        match value {
            Value::String(text) => text.as_bytes(),
            Value::Bytes(bytes) => bytes,
            _ => &[],
        }
    }
    match body {
        Body::Empty => SmallVec::new(),
        Body::Text(text) => SmallVec::from([text.as_bytes()]),
        Body::Bytes(bytes) => SmallVec::from([bytes]),
        Body::Map(map) => {
            map.iter().flat_map(|(name, item)| [name.as_bytes(), get_bytes(item)]).collect()
        }
        Body::Stream(items) => items.iter().map(get_bytes).collect(),
    }
}

/// Appends the template of the body sections `encoded`, which decode to `body`. `contents` are the
/// values of those sections, and borrow from `encoded`.
#[cfg_attr(not(feature = "server"), allow(dead_code, reason = "only the server uses it"))]
pub(super) fn write_template<'a>(
    output: &mut Vec<u8>,
    encoded: &'a [u8],
    contents: impl Iterator<Item = ValidatedValue<'a>>,
    body: Body<'_>,
) {
    let parts = get_body_parts(body);
    let mut literal_start = 0;
    let mut write_reference = |bytes: &[u8], index: usize, offset: usize| {
        let start = bytes.as_ptr().addr() - encoded.as_ptr().addr();
        output.write_length_prefixed(&encoded[literal_start..start]);
        for number in [index, offset, bytes.len()] {
            output.write_varint(number as u64);
        }
        literal_start = start + bytes.len();
    };
    match body {
        // A body without a JMS equivalent is decoded as its encoded sections.
        Body::Bytes(bytes) if bytes == encoded => write_reference(encoded, 0, 0),
        Body::Empty | Body::Text(_) | Body::Bytes(_) => {
            let mut offset = 0;
            for bytes in contents.filter_map(ValidatedValue::get_variable_bytes) {
                write_reference(bytes, 0, offset);
                offset += bytes.len();
            }
        }
        Body::Map(_) | Body::Stream(_) => {
            let indexes: HashMap<_, _> = (parts.iter().copied().zip(0..))
                .filter(|(part, _)| part.len() >= MIN_REFERENCED_BYTES)
                .collect();
            let items = contents.flat_map(ValidatedValue::iterate_items);
            for bytes in items.filter_map(ValidatedValue::get_variable_bytes) {
                if let Some(&index) = indexes.get(bytes) {
                    write_reference(bytes, index, 0);
                }
            }
        }
    }
    output.write_length_prefixed(&encoded[literal_start..]);
}

/// Appends the original body sections. Returns `None`, possibly after partial output, if `template`
/// does not belong to `body`.
pub(super) fn expand_template(output: &mut Vec<u8>, template: &[u8], body: Body<'_>) -> Option<()> {
    let parts = get_body_parts(body);
    let mut input = ByteReader(template);
    output.extend(input.read_length_prefixed()?);
    while !input.0.is_empty() {
        let mut read_number = || usize::try_from(input.read_varint()?).ok();
        let (index, offset, len) = (read_number()?, read_number()?, read_number()?);
        output.extend(parts.get(index)?.get(offset..)?.get(..len)?);
        output.extend(input.read_length_prefixed()?);
    }
    Some(())
}
