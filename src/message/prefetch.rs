//! CPU prefetch hints for message memory that another core wrote last.
//!
//! A message is written on one core, read on another and reused on the first. Each cache line
//! transfer takes longer than a send, unless it overlaps with the processing of earlier messages.

use branches::{prefetch_read_data, prefetch_write_data};

use super::body::Payload;
use super::content::Content;

/// The number of messages by which the header prefetch precedes the access.
pub(crate) const HEADER_PREFETCH_DISTANCE: usize = 6;
/// Less than the header distance, because the headers contain the body's address.
pub(crate) const BODY_PREFETCH_DISTANCE: usize = 3;

const CACHE_LINE_BYTES: usize = 64;

/// Also prefetches the reference count, which precedes `content` in its allocation.
#[inline(always)]
pub(super) fn prefetch_content(content: &Content) {
    let start = std::ptr::from_ref(content).cast::<u8>().wrapping_sub(size_of::<usize>());
    get_prefetch_addresses(start, size_of::<usize>() + size_of::<Content>())
        .into_iter()
        .for_each(prefetch_write_data::<_, 0>);
}

#[inline(always)]
pub(super) fn prefetch_fields(content: &Content) {
    let start = std::ptr::from_ref(&content.fields).cast::<u8>();
    prefetch_read_data::<_, 0>(start);
    prefetch_read_data::<_, 0>(start.wrapping_add(size_of_val(&content.fields) - 1));
}

/// Prefetches the body buffer of pooled content for writing.
#[inline(always)]
pub(super) fn prefetch_buffer(content: &Content) {
    let (start, len) = match &content.payload {
        Payload::Text(buffer) => (buffer.as_ptr(), buffer.capacity()),
        Payload::Bytes(buffer) => (buffer.as_ptr(), buffer.capacity()),
        Payload::Empty | Payload::Large(_) => return,
    };
    get_prefetch_addresses(start, len).into_iter().for_each(prefetch_write_data::<_, 0>);
}

#[inline(always)]
pub(super) fn prefetch_body(content: &Content) {
    let body = match &content.payload {
        Payload::Text(text) => text.as_bytes(),
        Payload::Bytes(bytes) => bytes,
        Payload::Empty | Payload::Large(_) => return,
    };
    get_prefetch_addresses(body.as_ptr(), body.len())
        .into_iter()
        .for_each(prefetch_read_data::<_, 0>);
}

/// Returns addresses in the first two cache lines and the last, which cover a small buffer. The
/// hardware prefetcher handles the remainder of a large buffer.
#[inline(always)]
fn get_prefetch_addresses(start: *const u8, len: usize) -> [*const u8; 3] {
    let last = len.saturating_sub(1);
    [0, CACHE_LINE_BYTES.min(last), last].map(|offset| start.wrapping_add(offset))
}
