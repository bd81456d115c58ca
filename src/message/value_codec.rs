//! The binary encoding of a [`Value`], used in a message's field buffer and on disk.

use std::borrow::Cow;

use super::Value;
use crate::util::varint::{ByteReader, ByteWriter};

/// Writes a type tag, the length, and then the little-endian or UTF-8 bytes of `value`.
#[inline(always)]
pub(super) fn write_value(output: &mut impl ByteWriter, value: &Value<'_>) {
    match value {
        Value::Null => write_tagged(output, 0, &[]),
        Value::Bool(v) => write_tagged(output, 1, &[u8::from(*v)]),
        Value::Byte(v) => write_tagged(output, 2, &v.to_le_bytes()),
        Value::Short(v) => write_tagged(output, 3, &v.to_le_bytes()),
        Value::Int(v) => write_tagged(output, 4, &v.to_le_bytes()),
        Value::Long(v) => write_tagged(output, 5, &v.to_le_bytes()),
        Value::Float(v) => write_tagged(output, 6, &v.to_le_bytes()),
        Value::Double(v) => write_tagged(output, 7, &v.to_le_bytes()),
        Value::String(v) => write_tagged(output, 8, v.as_bytes()),
        Value::Char(v) => write_tagged(output, 9, &u32::from(*v).to_le_bytes()),
        Value::Bytes(v) => write_tagged(output, 10, v),
    }
}

#[inline(always)]
pub(super) fn write_tagged(output: &mut impl ByteWriter, tag: u8, bytes: &[u8]) {
    output.write_byte(tag);
    output.write_length_prefixed(bytes);
}

/// An encoded value whose type tag and length have been read.
#[derive(Clone, Copy)]
pub(super) struct RawValue<'a> {
    tag: u8,
    pub bytes: &'a [u8],
}

impl<'a> RawValue<'a> {
    #[inline]
    pub(super) fn read_from(input: &mut ByteReader<'a>) -> Option<Self> {
        Some(Self { tag: input.read_byte()?, bytes: input.read_length_prefixed()? })
    }

    #[inline]
    pub(super) fn decode(self) -> Option<Value<'a>> {
        let bytes = self.bytes;
        Some(match self.tag {
            0 => Value::Null,
            1 => Value::Bool(bytes == [1]),
            2 => Value::Byte(i8::from_le_bytes(bytes.try_into().ok()?)),
            3 => Value::Short(i16::from_le_bytes(bytes.try_into().ok()?)),
            4 => Value::Int(i32::from_le_bytes(bytes.try_into().ok()?)),
            5 => Value::Long(i64::from_le_bytes(bytes.try_into().ok()?)),
            6 => Value::Float(f32::from_le_bytes(bytes.try_into().ok()?)),
            7 => Value::Double(f64::from_le_bytes(bytes.try_into().ok()?)),
            8 => Value::String(Cow::Borrowed(std::str::from_utf8(bytes).ok()?)),
            9 => Value::Char(char::from_u32(u32::from_le_bytes(bytes.try_into().ok()?))?),
            10 => Value::Bytes(Cow::Borrowed(bytes)),
            _ => return None,
        })
    }
}
