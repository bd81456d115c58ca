//! A message's properties and optional headers, packed into one small buffer.

use std::ops::Range;

use super::Value;
use super::allocation::get_allocation_bytes;
use super::value_codec::{RawValue, write_value};
use crate::util::varint::{ByteReader, ByteWriter};

/// An optional header. The discriminants are part of the store format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Header {
    CorrelationId = 0,
    Type = 1,
    Unit = 2,
    Group = 3,
    DuplicateKey = 4,
    ContentType = 5,
    ForeignId = 6,
    Transaction = 7,
}

/// An encoded key below this value is a [`Header`]. Any other is this value plus a name's length.
const FIRST_NAME_KEY: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FieldKey<'a> {
    Header(u8),
    Name(&'a [u8]),
}

impl From<Header> for FieldKey<'_> {
    fn from(header: Header) -> Self {
        Self::Header(header as u8)
    }
}

impl<'a> From<&'a str> for FieldKey<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name.as_bytes())
    }
}

const INLINE_BYTES: usize = 30;

/// A general-purpose small vector has less inline capacity at this size, and appends at half the
/// speed.
#[derive(Clone)]
pub(super) enum Fields {
    Inline(u8, [u8; INLINE_BYTES]),
    Heap(Vec<u8>),
}

impl Default for Fields {
    fn default() -> Self {
        Self::Inline(0, [0; INLINE_BYTES])
    }
}

impl ByteWriter for Fields {
    #[inline(always)]
    fn write_bytes(&mut self, data: &[u8]) {
        if let Self::Inline(len, bytes) = self
            && let Some(vacant) = bytes.get_mut(usize::from(*len)..usize::from(*len) + data.len())
        {
            vacant.copy_from_slice(data);
            *len += data.len() as u8;
        } else {
            self.write_to_heap(data);
        }
    }

    #[inline(always)]
    fn write_byte(&mut self, byte: u8) {
        self.write_bytes(&[byte]);
    }
}

impl Fields {
    #[inline(never)]
    fn write_to_heap(&mut self, data: &[u8]) {
        match self {
            Self::Heap(bytes) => {
                // Capacity is charged, so one more property must not double a large buffer.
                if bytes.len() > 1024 && bytes.capacity() - bytes.len() < data.len() {
                    bytes.reserve_exact(data.len() + bytes.len() / 8);
                }
                bytes.extend_from_slice(data);
            }
            Self::Inline(..) => {
                let mut bytes = Vec::with_capacity((INLINE_BYTES + data.len()).max(56));
                bytes.extend_from_slice(self.as_bytes());
                bytes.extend_from_slice(data);
                *self = Self::Heap(bytes);
            }
        }
    }

    #[inline(always)]
    pub(super) fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Heap(bytes) => bytes,
        }
    }

    #[inline]
    pub(super) fn get_allocated_bytes(&self) -> usize {
        match self {
            Self::Inline(..) => 0,
            Self::Heap(bytes) => get_allocation_bytes(bytes.capacity()),
        }
    }

    /// Removes all fields, and returns the retained heap capacity, which is at most `max_capacity`.
    #[inline]
    pub(super) fn clear(&mut self, max_capacity: usize) -> usize {
        match self {
            Self::Inline(len, _) => *len = 0,
            Self::Heap(bytes) if bytes.capacity() <= max_capacity.min(4 * bytes.len()) => {
                bytes.clear();
                return bytes.capacity();
            }
            Self::Heap(_) => *self = Self::default(),
        }
        0
    }

    #[inline]
    pub(super) fn iter(&self) -> FieldIter<'_> {
        FieldIter(ByteReader(self.as_bytes()))
    }

    #[inline]
    pub(super) fn get(&self, key: FieldKey<'_>) -> Option<RawValue<'_>> {
        self.iter().find(|(field_key, _)| *field_key == key).map(|(_, value)| value)
    }

    /// Adds a field whose key is not yet present.
    #[inline(always)]
    pub(super) fn push(&mut self, key: FieldKey<'_>, value: &Value<'_>) {
        match key {
            FieldKey::Header(tag) => self.write_byte(tag),
            FieldKey::Name(name) => {
                self.write_varint(FIRST_NAME_KEY + name.len() as u64);
                self.write_bytes(name);
            }
        }
        write_value(self, value);
    }

    #[inline]
    pub(super) fn remove(&mut self, key: FieldKey<'_>) {
        let Some(range) = self.find_range(key) else {
            return;
        };
        match self {
            Self::Heap(bytes) => drop(bytes.drain(range)),
            Self::Inline(len, bytes) => {
                *len -= range.len() as u8;
                bytes.copy_within(range.end.., range.start);
            }
        }
    }

    #[inline]
    fn find_range(&self, key: FieldKey<'_>) -> Option<Range<usize>> {
        let mut fields = self.iter();
        loop {
            let start = self.as_bytes().len() - fields.remaining_len();
            if fields.next()?.0 == key {
                return Some(start..self.as_bytes().len() - fields.remaining_len());
            }
        }
    }
}

pub(super) struct FieldIter<'a>(ByteReader<'a>);

impl FieldIter<'_> {
    pub(super) fn remaining_len(&self) -> usize {
        self.0.0.len()
    }
}

impl<'a> Iterator for FieldIter<'a> {
    type Item = (FieldKey<'a>, RawValue<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let encoded_key = self.0.read_varint()?;
        let key = match encoded_key.checked_sub(FIRST_NAME_KEY) {
            Some(len) => FieldKey::Name(self.0.read_bytes(len)?),
            None => FieldKey::Header(encoded_key as u8),
        };
        Some((key, RawValue::read_from(&mut self.0)?))
    }
}
