//! Accounting for the stored messages whose bodies also stay in memory.

use crate::broker::dispatch::Entry;
use crate::util::sync::atomic::{AtomicU64, Ordering};

/// A message keeps its body if the cache has capacity when it is enqueued, because the oldest
/// messages are delivered first.
pub(in crate::broker) struct BodyCache {
    limit_bytes: u64,
    used_bytes: AtomicU64,
}

impl BodyCache {
    pub(super) fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, used_bytes: AtomicU64::new(0) }
    }

    /// Charges the body of `entry` to the cache, or drops the body if it would exceed the limit
    /// by more than `max_excess_bytes`.
    pub fn admit_body(&self, entry: &mut Entry, max_excess_bytes: u64) {
        let bytes = get_body_bytes(entry);
        let add_bytes = |used: u64| {
            (used + bytes <= self.limit_bytes.saturating_add(max_excess_bytes))
                .then_some(used + bytes)
        };
        let result = self.used_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, add_bytes);
        if result.is_err() {
            entry.content = Default::default();
        }
    }

    pub fn release_body(&self, entry: &Entry) {
        if entry.content.is_present() {
            let bytes = get_body_bytes(entry);
            self.used_bytes.fetch_sub(bytes, Ordering::Relaxed);
        }
    }
}

fn get_body_bytes(entry: &Entry) -> u64 {
    entry.peek_message().map_or(0, |message| message.get_allocated_bytes() as u64)
}
