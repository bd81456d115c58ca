//! The senders' side of a queue.
//!
//! Senders append to an ingress buffer under one lock. Consumers use the backlog under the other,
//! and drain the whole buffer when they need it. In a steady stream the two sides therefore share
//! a cache line once per batch, not once per message. A priority mask tells consumers when the
//! buffer has a higher priority than the backlog, which keeps the order strict.

use std::mem;

use super::{QueueShared, QueueState};
use crate::broker::capacity::{CapacityCharge, QueueCapacity};
use crate::broker::dispatch::{DeliverySchedule, Entry, OrderingKeys};
use crate::runtime::AdaptiveMutexGuard;
use crate::util::sync::atomic::Ordering;

/// A sender drains the buffer at this length, which bounds the work of one receive.
const MAX_BUFFERED_ENTRIES: usize = 256;

pub(super) struct IngressBuffer {
    pub capacity: QueueCapacity,
    entries: Vec<Entry>,
    /// Whether any entry has a unit, a group or a delay.
    has_constrained_entries: bool,
    /// A consumer may be blocked on the backlog, so senders must drain the buffer immediately.
    has_blocked_waiters: bool,
    /// A timer drains the buffer by this Unix time.
    scheduled_expiry_millis: u64,
    pub is_closed: bool,
    pub has_waiting_senders: bool,
    /// The index and the monotonic delivery time of each delayed entry.
    delays: Vec<(usize, u64)>,
}

/// What a sender knows about a message's constraints, so that the queue need not read the message.
#[derive(Clone, Copy, Default)]
pub(in crate::broker) struct EnqueueHints {
    pub has_ordering_keys: bool,
    pub deliver_at_nanos: Option<u64>,
}

impl IngressBuffer {
    pub fn new() -> Self {
        Self {
            capacity: QueueCapacity::default(),
            entries: Vec::new(),
            has_constrained_entries: false,
            has_blocked_waiters: false,
            scheduled_expiry_millis: u64::MAX,
            is_closed: false,
            has_waiting_senders: false,
            delays: Vec::new(),
        }
    }
}

/// A sender's lock on the ingress buffer.
pub(in crate::broker) struct IngressGuard<'a> {
    queue: &'a QueueShared,
    buffer: AdaptiveMutexGuard<'a, IngressBuffer>,
    priority_mask: u16,
    has_earlier_expiry: bool,
}

impl IngressGuard<'_> {
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.buffer.is_closed
    }

    /// Reserves `charge` if no sender is waiting, and it fits without the capacity that consumers
    /// have yet to report.
    #[inline]
    pub fn try_reserve_known_capacity(&mut self, charge: CapacityCharge) -> bool {
        let buffer = &mut *self.buffer;
        (buffer.capacity.used + charge.usage).is_within(self.queue.get_limits())
            && !(buffer.is_closed || buffer.has_waiting_senders)
            && buffer.capacity.try_add_charge(charge, &self.queue.budget)
    }

    /// Appends an entry whose capacity is reserved.
    #[inline(always)]
    pub fn push_entry(&mut self, entry: Entry, hints: EnqueueHints) {
        let buffer = &mut *self.buffer;
        self.has_earlier_expiry |=
            entry.expires_at != 0 && entry.expires_at < buffer.scheduled_expiry_millis;
        self.priority_mask |= 1 << entry.sort_key.get_priority_index();
        buffer.has_constrained_entries |= hints.has_ordering_keys;
        if let Some(deliver_at_nanos) = hints.deliver_at_nanos {
            buffer.has_constrained_entries = true;
            buffer.delays.push((buffer.entries.len(), deliver_at_nanos));
        }
        buffer.entries.push(entry);
    }

    /// Shows the new entries to consumers and unlocks. Returns whether the caller must drain the buffer.
    #[inline]
    #[must_use]
    pub fn publish_entries(self) -> bool {
        let mask = &self.queue.pending_priority_mask;
        let published_mask = mask.load(Ordering::Relaxed);
        if self.priority_mask & !published_mask != 0 {
            mask.store(published_mask | self.priority_mask, Ordering::Release);
        }
        self.has_earlier_expiry
            || self.buffer.has_blocked_waiters
            || self.buffer.entries.len() >= MAX_BUFFERED_ENTRIES
    }
}

impl QueueShared {
    #[inline(always)]
    pub fn lock_ingress(&self) -> IngressGuard<'_> {
        IngressGuard {
            queue: self,
            buffer: self.ingress.lock(),
            priority_mask: 0,
            has_earlier_expiry: false,
        }
    }

    #[inline]
    pub fn has_buffered_entries(&self) -> bool {
        self.pending_priority_mask.load(Ordering::Acquire) != 0
    }

    /// The index of the highest priority in the buffer. It exceeds every index if the buffer is empty.
    #[inline]
    pub fn get_first_buffered_priority_index(&self) -> usize {
        let mask = self.pending_priority_mask.load(Ordering::Acquire);
        mask.trailing_zeros() as usize
    }

    /// Moves the buffered entries into the backlog, and returns their number.
    #[inline]
    pub fn drain_ingress(&self, state: &mut QueueState) -> usize {
        let mut entries = mem::take(&mut state.swap_buffer);
        let mut buffer = self.ingress.lock();
        mem::swap(&mut buffer.entries, &mut entries);
        let delays =
            mem::take(&mut buffer.has_constrained_entries).then(|| mem::take(&mut buffer.delays));
        self.unlock_empty_ingress(buffer, state);

        let entry_count = entries.len();
        if let Some(delays) = delays {
            self.push_constrained_entries(state, &mut entries, delays);
        }
        for entry in entries.drain(..) {
            state.record_enqueue(&entry);
            state.backlog.push_unconstrained_entry(entry);
        }
        if entries.capacity() <= 2 * MAX_BUFFERED_ENTRIES {
            state.swap_buffer = entries;
        }
        entry_count
    }

    /// Removes the buffer's only entry, if it has no constraint or expiry. A consumer that keeps
    /// up finds exactly that, and can skip the backlog.
    #[inline(always)]
    pub fn take_single_entry(&self, state: &mut QueueState) -> Option<Entry> {
        let mut buffer = self.ingress.lock();
        let is_single = buffer.entries.len() == 1 && !buffer.has_constrained_entries;
        let entry = buffer.entries.pop_if(|entry| is_single && entry.expires_at == 0)?;
        self.unlock_empty_ingress(buffer, state);
        state.record_enqueue(&entry);
        Some(entry)
    }

    /// Copies to the buffer what senders must know about consumers, and unlocks it.
    #[inline(always)]
    fn unlock_empty_ingress(
        &self,
        mut buffer: AdaptiveMutexGuard<'_, IngressBuffer>,
        state: &mut QueueState,
    ) {
        buffer.has_blocked_waiters = state.blocked_consumer_count() > 0;
        buffer.scheduled_expiry_millis = state.scheduled.expiry_millis;
        self.pending_priority_mask.store(0, Ordering::Release);
        if !self.budget.is_under_pressure() && state.senders.is_empty() {
            // The sender usually needs this capacity again, so the queue retains the credit.
            buffer.capacity.reuse_capacity(&mut state.released_capacity);
        }
    }

    #[inline(never)]
    fn push_constrained_entries(
        &self,
        state: &mut QueueState,
        entries: &mut Vec<Entry>,
        delays: Vec<(usize, u64)>,
    ) {
        for entry in &*entries {
            entry.content.prefetch_headers();
        }

        let mut delays = delays.into_iter().peekable();
        for (index, entry) in entries.drain(..).enumerate() {
            state.record_enqueue(&entry);
            let schedule = delays
                .next_if(|(delayed_index, _)| *delayed_index == index)
                .map(|(_, deliver_at_nanos)| DeliverySchedule::Delay(deliver_at_nanos));
            let message = entry.peek_message();
            let keys = message.as_ref().map_or_else(OrderingKeys::default, |message| {
                OrderingKeys::from_message(message, &self.policy)
            });
            state.backlog.push_entry(entry, &keys, None, schedule);
        }
    }
}
