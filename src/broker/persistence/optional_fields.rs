//! Optional fields: a tag, a length and a value. A reader skips the tags that it does not know.

use crate::util::varint::{ByteReader, ByteWriter};

pub(super) fn write_field(
    output: &mut impl ByteWriter,
    tag: u8,
    write_value: impl FnOnce(&mut Vec<u8>),
) {
    let mut value = Vec::new();
    write_value(&mut value);
    output.write_byte(tag);
    output.write_length_prefixed(&value);
}

/// Passes each field of `input` to `read_value`. Returns `None` if any is invalid.
pub(super) fn read_fields<'a>(
    input: &'a [u8],
    mut read_value: impl FnMut(u8, &mut ByteReader<'a>) -> Option<()>,
) -> Option<()> {
    let mut input = ByteReader(input);
    while let Some(tag) = input.read_byte() {
        read_value(tag, &mut ByteReader(input.read_length_prefixed()?))?;
    }
    Some(())
}
