//! The part of a queue that its senders and consumers share.

use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use super::QueueState;
use super::ingress::IngressBuffer;
use crate::broker::capacity::MemoryBudget;
use crate::broker::persistence::QueueRecords;
use crate::message::Message;
use crate::names::{Destination, QueueName};
use crate::runtime::clock::Clock;
use crate::runtime::{AdaptiveMutex, TimerHandle};
use crate::settings::ResolvedPolicy;
use crate::util::sync::Mutex;
use crate::util::sync::atomic::AtomicU16;

/// A queue, or one subscription to a topic. The fields that every operation reads come first, so
/// that they share a cache line.
#[repr(C)]
pub(in crate::broker) struct QueueShared {
    pub policy: Arc<ResolvedPolicy>,
    pub(super) budget: Arc<MemoryBudget>,
    /// Whether its persistent messages are written to the store.
    pub is_durable: bool,
    pub id: u64,
    pub(super) clock: Arc<Clock>,
    pub name: QueueName,
    /// The queue itself, or the subscription's topic.
    pub destination: Destination,
    /// Identifies a subscription's definition, which its dead letters must match for a redrive.
    pub subscription_fingerprint: OnceLock<u32>,
    pub records: Mutex<QueueRecords>,
    /// The earliest pending timer, and its deadline in monotonic nanoseconds.
    pub timer: Mutex<Option<(u64, TimerHandle)>>,
    /// One bit for each priority in the ingress buffer. It is written under that buffer's lock.
    pub(super) pending_priority_mask: CachePadded<AtomicU16>,
    pub(super) ingress: CachePadded<AdaptiveMutex<IngressBuffer>>,
    pub state: CachePadded<AdaptiveMutex<QueueState>>,
}

impl QueueShared {
    pub fn new(
        id: u64,
        name: QueueName,
        destination: Destination,
        policy: Arc<ResolvedPolicy>,
        has_store: bool,
        budget: Arc<MemoryBudget>,
        clock: Arc<Clock>,
    ) -> Self {
        let idle_group_budget = budget.idle_groups.clone();
        let mut queue = Self {
            id,
            name,
            destination,
            is_durable: false,
            budget,
            clock,
            subscription_fingerprint: OnceLock::new(),
            records: Mutex::default(),
            timer: Mutex::default(),
            pending_priority_mask: CachePadded::default(),
            ingress: CachePadded::new(AdaptiveMutex::new(IngressBuffer::new())),
            state: CachePadded::new(AdaptiveMutex::new(QueueState::new(
                policy.clone(),
                idle_group_budget,
            ))),
            policy,
        };
        queue.is_durable = has_store && queue.outlives_connections();
        queue.records.get_mut().stored_name = queue.is_durable.then(|| queue.name.clone());
        queue
    }

    /// Whether this is a queue that is not temporary, or a durable subscription.
    pub fn outlives_connections(&self) -> bool {
        matches!(self.name, QueueName::Queue(_) | QueueName::Durable(_))
            && !self.destination.is_temporary()
    }

    #[inline]
    pub fn stores_message(&self, message: &Message) -> bool {
        message.is_persistent() && self.is_durable
    }

    /// Whether a send can replace a waiting message, and must therefore lock the backlog.
    #[inline]
    pub fn is_last_value_queue(&self) -> bool {
        self.policy.last_value_property.0.is_some()
    }

    /// Expires and releases a bounded number of entries. Returns `false` if more are due.
    #[inline]
    pub fn process_deadlines(&self, state: &mut QueueState) -> bool {
        !state.backlog.has_deadlines() || self.process_due_entries(state)
    }

    #[inline(never)]
    fn process_due_entries(&self, state: &mut QueueState) -> bool {
        let backlog = &mut state.backlog;
        state.is_closed
            || (backlog.get_next_expiry_millis().is_none()
                || backlog.evict_expired_entries(self.clock.get_unix_millis()))
                && (backlog.get_next_delivery_nanos().is_none()
                    || backlog.release_scheduled_entries(self.clock.get_monotonic_nanos()))
    }

    /// Rejects messages from now on, and wakes every waiter.
    pub fn close(&self, state: &mut QueueState) {
        state.is_closed = true;
        self.ingress.lock().is_closed = true;
        self.grant_admissions(state);
        state.wake_consumers(None);
    }
}
