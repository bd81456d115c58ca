//! The five message body types and their storage.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::{fmt, mem};

use super::Value;
use super::allocation::{get_allocation_bytes, get_arc_bytes, get_btree_bytes};

/// Bodies up to this size are copied into a pooled buffer. Larger bodies are moved into the message
/// and freed after use.
pub(super) const MAX_POOLED_BYTES: usize = 4096;

/// A borrowed view of a message's body. `Debug` prints its type and size, never its content.
#[derive(Clone, Copy, PartialEq)]
pub enum Body<'a> {
    /// The message has no body.
    Empty,
    /// A UTF-8 string, which JMS calls a `TextMessage`.
    Text(&'a str),
    /// Uninterpreted bytes, which JMS calls a `BytesMessage`.
    Bytes(&'a [u8]),
    /// Typed values keyed by name, which JMS calls a `MapMessage`.
    Map(&'a BTreeMap<String, Value<'static>>),
    /// A sequence of typed values, which JMS calls a `StreamMessage`.
    Stream(&'a [Value<'static>]),
}

impl Body<'_> {
    /// Returns the approximate memory usage of the body, in bytes.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Map(map) => compute_map_size(map),
            Self::Stream(items) => compute_stream_size(items),
        }
    }
}

const ITEM_SIZE: usize = size_of::<Value<'_>>();

#[inline(never)]
fn compute_map_size(map: &BTreeMap<String, Value<'_>>) -> usize {
    map.iter().map(|(name, item)| 2 * ITEM_SIZE + name.len() + item.heap_size()).sum()
}

#[inline(never)]
fn compute_stream_size(items: &[Value<'_>]) -> usize {
    items.iter().map(|item| ITEM_SIZE + item.heap_size()).sum()
}

impl fmt::Debug for Body<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.write_str("Empty"),
            Self::Text(text) => write!(f, "Text({} bytes)", text.len()),
            Self::Bytes(bytes) => write!(f, "Bytes({} bytes)", bytes.len()),
            Self::Map(map) => write!(f, "Map({} items)", map.len()),
            Self::Stream(items) => write!(f, "Stream({} items)", items.len()),
        }
    }
}

/// The argument of [`Message::bytes`](super::Message::bytes). A slice or an array is copied. A
/// large `Vec<u8>` or [`bytes::Bytes`] is moved into the message without a copy.
pub struct BytesBody<'a>(BytesSource<'a>);

enum BytesSource<'a> {
    Cow(Cow<'a, [u8]>),
    Shared(bytes::Bytes),
}

impl Deref for BytesSource<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Cow(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

macro_rules! impl_bytes_body_from {
    ($($source:ty),*) => {$(
        impl<'a> From<$source> for BytesBody<'a> {
            #[inline]
            fn from(bytes: $source) -> Self {
                Self(BytesSource::Cow(bytes.into()))
            }
        }
    )*};
}

impl_bytes_body_from!(&'a [u8], &'a Vec<u8>, Vec<u8>, Cow<'a, [u8]>);

impl<'a, const N: usize> From<&'a [u8; N]> for BytesBody<'a> {
    fn from(bytes: &'a [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl<const N: usize> From<[u8; N]> for BytesBody<'_> {
    fn from(bytes: [u8; N]) -> Self {
        Vec::from(bytes).into()
    }
}

impl From<bytes::Bytes> for BytesBody<'_> {
    fn from(bytes: bytes::Bytes) -> Self {
        Self(BytesSource::Shared(bytes))
    }
}

impl fmt::Debug for BytesBody<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BytesBody").finish_non_exhaustive()
    }
}

/// The owned storage of a message body.
#[derive(Clone, Default)]
pub(super) enum Payload {
    #[default]
    Empty,
    Text(String),
    Bytes(Vec<u8>),
    /// Reference-counted, so that forwarding a large body with new headers does not copy it. The
    /// second field is the result of `get_allocated_bytes`.
    Large(triomphe::Arc<(LargePayload, usize)>),
}

pub(super) enum LargePayload {
    Text(String),
    Bytes(Vec<u8>),
    /// A buffer that the application also references, and whose capacity is unknown.
    Shared(bytes::Bytes),
    Map(BTreeMap<String, Value<'static>>),
    Stream(Box<[Value<'static>]>),
}

impl From<LargePayload> for Payload {
    fn from(large: LargePayload) -> Self {
        let buffer_bytes = match &large {
            LargePayload::Text(text) => get_allocation_bytes(text.capacity()),
            LargePayload::Bytes(bytes) => get_allocation_bytes(bytes.capacity()),
            LargePayload::Shared(bytes) => get_allocation_bytes(bytes.len()),
            LargePayload::Map(map) => {
                let entries = map.iter().map(|(name, item)| {
                    get_allocation_bytes(name.capacity()) + item.get_allocated_bytes()
                });
                get_btree_bytes(map.len(), size_of::<String>() + ITEM_SIZE) + entries.sum::<usize>()
            }
            LargePayload::Stream(items) => {
                get_allocation_bytes(items.len() * ITEM_SIZE)
                    + items.iter().map(Value::get_allocated_bytes).sum::<usize>()
            }
        };
        let allocated_bytes = get_arc_bytes(size_of::<(LargePayload, usize)>()) + buffer_bytes;
        Self::Large(triomphe::Arc::new((large, allocated_bytes)))
    }
}

impl Payload {
    #[inline]
    pub(super) fn as_body(&self) -> Body<'_> {
        match self {
            Self::Empty => Body::Empty,
            Self::Text(text) => Body::Text(text),
            Self::Bytes(bytes) => Body::Bytes(bytes),
            Self::Large(large) => match &large.0 {
                LargePayload::Text(text) => Body::Text(text),
                LargePayload::Bytes(bytes) => Body::Bytes(bytes),
                LargePayload::Shared(bytes) => Body::Bytes(bytes),
                LargePayload::Map(map) => Body::Map(map),
                LargePayload::Stream(items) => Body::Stream(items),
            },
        }
    }

    #[inline]
    pub(super) fn get_allocated_bytes(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Text(buffer) => get_allocation_bytes(buffer.capacity()),
            Self::Bytes(buffer) => get_allocation_bytes(buffer.capacity()),
            Self::Large(large) => large.1,
        }
    }

    #[inline]
    pub(super) fn set_text(&mut self, text: Cow<'_, str>) {
        match self {
            Self::Text(buffer) if is_capacity_suitable(buffer.capacity(), text.len()) => {
                buffer.push_str(&text)
            }
            _ => self.replace_with_text(text),
        }
    }

    #[inline(never)]
    fn replace_with_text(&mut self, text: Cow<'_, str>) {
        *self = if text.len() <= MAX_POOLED_BYTES {
            Self::Text(String::from_utf8(self.take_buffer(text.len())).unwrap_or_default() + &*text)
        } else {
            let mut text = text.into_owned();
            text.shrink_to(2 * text.len());
            LargePayload::Text(text).into()
        };
    }

    #[inline]
    pub(super) fn set_bytes(&mut self, body: BytesBody<'_>) {
        match self {
            Self::Bytes(buffer) if is_capacity_suitable(buffer.capacity(), body.0.len()) => {
                buffer.extend_from_slice(&body.0)
            }
            _ => self.replace_with_bytes(body.0),
        }
    }

    #[inline(never)]
    fn replace_with_bytes(&mut self, source: BytesSource<'_>) {
        let mut bytes = match source {
            source if source.len() <= MAX_POOLED_BYTES => {
                let mut buffer = self.take_buffer(source.len());
                buffer.extend_from_slice(&source);
                *self = Self::Bytes(buffer);
                return;
            }
            BytesSource::Shared(bytes) if !bytes.is_unique() => {
                *self = LargePayload::Shared(bytes).into();
                return;
            }
            // The conversion reuses the allocation, and reveals its capacity.
            BytesSource::Shared(bytes) => bytes.into(),
            BytesSource::Cow(bytes) => bytes.into_owned(),
        };
        bytes.shrink_to(2 * bytes.len());
        *self = LargePayload::Bytes(bytes).into();
    }

    /// Prepares the payload for `set_text` or `set_bytes`, and returns the retained buffer
    /// capacity.
    #[inline]
    pub(super) fn clear(&mut self) -> usize {
        match self {
            Self::Text(buffer) => {
                buffer.clear();
                buffer.capacity()
            }
            Self::Bytes(buffer) => {
                buffer.clear();
                buffer.capacity()
            }
            Self::Empty | Self::Large(_) => {
                *self = Self::Empty;
                0
            }
        }
    }

    /// Returns the cleared buffer if its capacity is suitable for `len` bytes, or else allocates
    /// one.
    fn take_buffer(&mut self, len: usize) -> Vec<u8> {
        match mem::take(self) {
            Self::Text(buffer) if is_capacity_suitable(buffer.capacity(), len) => {
                buffer.into_bytes()
            }
            Self::Bytes(buffer) if is_capacity_suitable(buffer.capacity(), len) => buffer,
            _ => Vec::with_capacity(len.next_multiple_of(8)),
        }
    }
}

/// Memory limits count `capacity`, so a buffer that is much larger than `len` is not reused.
#[inline]
fn is_capacity_suitable(capacity: usize, len: usize) -> bool {
    len <= capacity && capacity <= 2 * len + 128
}
