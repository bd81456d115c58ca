//! A queued message and its sort key.

use std::mem;
use std::num::NonZeroU64;

use super::MAX_DELIVERIES;
use super::entry_table::ConstrainedId;
use crate::message::{ContentRef, DeliveryInfo, MAX_PRIORITY, Message};
use crate::util::collections::Keyed;

/// Orders entries by descending priority, then by enqueue sequence. An entry's key never changes,
/// so a requeued message regains its original position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SortKey(u64);

impl SortKey {
    const SEQUENCE_BITS: u32 = 60;
    pub(super) const MIN: Self = Self(0);

    #[inline]
    pub(crate) fn new(priority: u8, sequence: u64) -> Self {
        Self(u64::from(MAX_PRIORITY - priority) << Self::SEQUENCE_BITS | sequence)
    }

    /// Returns 0 for the highest priority.
    #[inline]
    pub(crate) fn get_priority_index(self) -> usize {
        (self.0 >> Self::SEQUENCE_BITS) as usize
    }

    #[inline]
    pub(crate) fn sequence(self) -> u64 {
        self.0 & ((1 << Self::SEQUENCE_BITS) - 1)
    }

    #[inline]
    pub(super) fn with_sequence(self, sequence: u64) -> Self {
        Self(self.0 - self.sequence() + sequence)
    }

    #[inline]
    pub(super) fn get_successor(self) -> Self {
        Self(self.0 + 1)
    }

    /// Returns the first key of the next lower priority.
    pub(super) fn get_next_priority_start(self) -> Self {
        self.with_sequence(1 << Self::SEQUENCE_BITS)
    }
}

/// Locates a waiting entry in its backlog.
#[derive(Clone, Copy)]
pub(crate) struct EntryPosition {
    pub sort_key: SortKey,
    /// `None` for an entry in the priority queues.
    pub(super) constrained_id: Option<ConstrainedId>,
}

impl EntryPosition {
    #[inline]
    pub(super) fn new(key: SortKey, constrained_id: Option<ConstrainedId>) -> Self {
        Self { sort_key: key, constrained_id }
    }

    #[inline]
    pub(super) fn sequence(&self) -> u64 {
        self.sort_key.sequence()
    }
}

impl Keyed for EntryPosition {
    type Key = SortKey;

    #[inline]
    fn key(&self) -> SortKey {
        self.sort_key
    }
}

/// The memory that an entry is charged for. The backlog carries it without reading it.
#[derive(Clone, Copy, Default)]
pub(crate) struct EntryCharge {
    pub bytes: u32,
    /// Two flags, and the index plus one of the queue that this entry is a dead letter of.
    packed: u32,
}

impl EntryCharge {
    const SHARED_BODY: u32 = 1 << 31;
    const RETRY: u32 = 1 << 30;

    #[inline]
    pub(crate) fn new(bytes: u32, has_shared_body: bool) -> Self {
        Self { bytes, packed: if has_shared_body { Self::SHARED_BODY } else { 0 } }
    }

    #[inline]
    pub(crate) fn has_shared_body(self) -> bool {
        self.packed & Self::SHARED_BODY != 0
    }

    #[inline]
    pub(crate) fn get_origin_index(self) -> Option<u32> {
        (self.packed & !(Self::SHARED_BODY | Self::RETRY)).checked_sub(1)
    }

    pub(crate) fn set_origin_index(&mut self, index: u32) {
        self.packed |= index + 1;
    }

    pub(crate) fn remove_body(&mut self, remaining_bytes: u32) {
        self.bytes = remaining_bytes;
        self.packed &= !Self::SHARED_BODY;
    }

    /// Adds `bytes` on the first retry, and returns whether it did. A dead letter's charge is
    /// fixed, because its origin has the same amount.
    pub(crate) fn add_retry_bytes(&mut self, bytes: u32) -> bool {
        match self.bytes.checked_add(bytes) {
            Some(total) if self.packed & !Self::SHARED_BODY == 0 => {
                *self = Self { bytes: total, packed: self.packed | Self::RETRY };
                true
            }
            _ => false,
        }
    }
}

/// One queue's copy of a message. Entries dominate a deep queue's memory, so the size is 48 bytes.
#[derive(Clone)]
pub(crate) struct Entry {
    /// Only the priority is valid until the entry is pushed.
    pub sort_key: SortKey,
    /// Absent when the message is only on disk.
    pub content: ContentRef,
    pub store_id: Option<NonZeroU64>,
    /// Unix milliseconds, or 0 if the message never expires.
    pub expires_at: u64,
    pub size: u32,
    /// Includes the current delivery if the entry is in flight.
    pub delivery_count: u32,
    pub charge: EntryCharge,
}

const _: () = assert!(size_of::<Entry>() == 48);

impl Entry {
    #[inline(always)]
    pub(crate) fn new(message: Message) -> Self {
        Self {
            sort_key: SortKey::new(message.priority(), 0),
            store_id: None,
            expires_at: message.expiration_millis(),
            size: message.size().try_into().unwrap_or(u32::MAX),
            delivery_count: 0,
            charge: EntryCharge::default(),
            content: message.into_content(),
        }
    }

    #[inline]
    pub(crate) fn increment_delivery_count(&mut self) {
        self.delivery_count = self.delivery_count.saturating_add(1).min(MAX_DELIVERIES);
    }

    /// Converts a dequeued entry whose content is in memory.
    #[inline]
    pub(crate) fn into_message(self) -> Message {
        Message::from_content(self.content, DeliveryInfo::from_count(self.delivery_count))
    }

    /// Selectors and browsers see a waiting message as it would be on its next delivery.
    #[inline]
    pub(crate) fn get_next_delivery_info(&self) -> DeliveryInfo {
        DeliveryInfo::from_count(self.delivery_count.saturating_add(1))
    }

    /// Returns the message as of its next delivery, or `None` if it is only on disk.
    #[inline]
    pub(crate) fn peek_message(&self) -> Option<Message> {
        self.content
            .is_present()
            .then(|| Message::from_content(self.content.clone(), self.get_next_delivery_info()))
    }

    /// Calls `inspector` with the result of [`peek_message`](Self::peek_message), without the
    /// reference count updates that would dominate the cost of a scan.
    #[inline(always)]
    pub(super) fn inspect_message<R>(
        &mut self,
        inspector: impl FnOnce(&Message) -> R,
    ) -> Option<R> {
        let message =
            Message::from_content(mem::take(&mut self.content), self.get_next_delivery_info());
        let result = message.content().is_present().then(|| inspector(&message));
        self.content = message.into_content();
        result
    }
}

impl Keyed for Entry {
    type Key = SortKey;

    #[inline]
    fn key(&self) -> SortKey {
        self.sort_key
    }
}
