//! The lifetime of queues: creation on first use, and removal once unused.

use std::ops::Deref;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Engine, QueueScan};
use crate::broker::dispatch::EvictionReason;
use crate::broker::queue::{QueueShared, QueueState, ScheduledDeadlines};
use crate::error::{Error, Result};
use crate::names::{Destination, DestinationKind, QueueName};

/// How long after its latest duplicate key an empty, unused queue stays registered for its keys.
const DUPLICATE_KEY_RETENTION_MILLIS: u64 = 7 * 24 * 60 * 60 * 1000;

/// The memory of a queue that has a few messages.
pub(super) const QUEUE_OVERHEAD_BYTES: u64 = 4096;
/// The number of queues that are not charged to the budget, so that a small limit stays usable.
pub(super) const UNCHARGED_QUEUE_COUNT: usize = 256;

/// Keeps a queue registered even while it is empty.
pub(in crate::broker) struct QueueLease {
    pub engine: Arc<Engine>,
    queue: Arc<QueueShared>,
}

impl QueueLease {
    pub fn new(engine: &Arc<Engine>, queue: &Arc<QueueShared>) -> Self {
        queue.state.lock().lease_count += 1;
        Self { engine: engine.clone(), queue: queue.clone() }
    }

    /// See [`Engine::update_queue`].
    pub fn update_state<R>(&self, update: impl FnOnce(&mut QueueState) -> R) -> R {
        self.engine.update_queue(&self.queue, update)
    }
}

impl Clone for QueueLease {
    fn clone(&self) -> Self {
        Self::new(&self.engine, &self.queue)
    }
}

impl Deref for QueueLease {
    type Target = Arc<QueueShared>;

    #[inline]
    fn deref(&self) -> &Arc<QueueShared> {
        &self.queue
    }
}

impl Drop for QueueLease {
    fn drop(&mut self) {
        self.update_state(|state| state.lease_count -= 1);
    }
}

impl Engine {
    /// Leases the queue or subscription `name`. A queue that is not temporary is created if needed.
    pub(in crate::broker) fn lease_queue(self: &Arc<Self>, name: &QueueName) -> Result<QueueLease> {
        if let Some(queue) = self.registry.queues.read().get(name) {
            return Ok(QueueLease::new(self, queue));
        }
        self.check_open()?;
        match name {
            QueueName::Queue(queue) if queue.kind() == DestinationKind::Queue => {
                self.get_or_create_queue(name.clone(), queue.clone())
            }
            QueueName::Queue(topic) if topic.is_topic() => Err(Error::invalid_destination(
                topic,
                "a topic holds no messages; its subscriptions do",
            )),
            QueueName::Queue(temporary) => Err(create_deleted_error(temporary)),
            _ => Err(Error::NotFound(Box::new(name.clone()))),
        }
    }

    pub(super) fn get_or_create_queue(
        self: &Arc<Self>,
        name: QueueName,
        destination: Destination,
    ) -> Result<QueueLease> {
        let mut queues = self.registry.queues.write();
        // Checked under the lock, or a queue could be added after closing has emptied the table.
        self.check_open()?;
        let is_charged = queues.len() >= UNCHARGED_QUEUE_COUNT;
        let queue = queues.entry(name).or_insert_with_key(|name| {
            if is_charged {
                self.budget.overcommit_bytes(QUEUE_OVERHEAD_BYTES);
            }
            let policy = self.settings.resolve_policy(&destination);
            Arc::new(QueueShared::new(
                self.allocate_id(),
                name.clone(),
                destination,
                self.registry.intern_policy(policy),
                self.has_store,
                self.budget.clone(),
                self.clock.clone(),
            ))
        });
        Ok(QueueLease::new(self, queue))
    }

    /// Unregisters `queue` if it is still empty and unused, and has no state to retain.
    pub(super) fn remove_unused_queue(self: &Arc<Self>, queue: &Arc<QueueShared>) {
        let mut queues = self.registry.queues.write();
        let mut state = queue.state.lock();
        if state.lease_count > 0
            || state.is_closed
            || state.backlog.has_retained_state()
            || queue.get_used_capacity(&state).0 != Default::default()
        {
            return;
        }
        let latest_key_millis = queue
            .records
            .lock()
            .duplicate_keys
            .iter()
            .next_back()
            .map(|key| key.inserted_at_millis);
        let age_millis = latest_key_millis
            .map_or(u64::MAX, |millis| self.clock.get_unix_millis().saturating_sub(millis));
        if let remaining_millis @ 1.. = DUPLICATE_KEY_RETENTION_MILLIS.saturating_sub(age_millis) {
            return self.set_queue_timer(queue, self.clock.get_deadline_after(remaining_millis));
        }
        state.is_closed = true;
        queue.report_released_capacity(&mut state);
        drop(state);
        self.unregister_queue(&mut queues, queue);
        drop(queues);
        self.budget.grant_requests();
    }

    /// Closes `queue` and discards its messages. Its name is free on return.
    pub(super) fn destroy_queue(self: &Arc<Self>, queue: &Arc<QueueShared>) {
        self.close_queue(queue);
        // Its senders may be waiting for the budget.
        self.budget.wake_all_waiters();
        self.purge_entries(queue);
        self.unregister_queue(&mut self.registry.queues.write(), queue);
        self.budget.grant_requests();
    }

    pub(super) fn close_queue(self: &Arc<Self>, queue: &Arc<QueueShared>) {
        self.update_queue(queue, |state| {
            queue.close(state);
            state.scheduled = ScheduledDeadlines::NONE;
        });
        *queue.timer.lock() = None;
    }

    /// Removes every waiting message of `queue`, and returns their number.
    pub(in crate::broker) fn purge_entries(self: &Arc<Self>, queue: &Arc<QueueShared>) -> u64 {
        let mut scan = QueueScan::new(self, queue);
        let mut count = 0;
        while let Some(page) = scan.map_next_page(|state, position| {
            state.backlog.evict_entry(position, EvictionReason::Purged).then_some(())
        }) {
            count += page.len() as u64;
        }
        count
    }

    /// `queues` stays locked, so that the records are removed before a successor writes its own.
    fn unregister_queue(
        &self,
        queues: &mut HashMap<QueueName, Arc<QueueShared>>,
        queue: &QueueShared,
    ) {
        if !self.registry.remove_queue(queues, queue) {
            return;
        }
        if queues.len() >= UNCHARGED_QUEUE_COUNT {
            self.budget.release_bytes(QUEUE_OVERHEAD_BYTES);
        }
        let has_records = queue.is_durable || !queue.records.lock().duplicate_keys.is_empty();
        // A closing broker empties queues in memory only.
        if has_records && self.check_open().is_ok() {
            self.update_records(queue, |records, frame| records.remove_all(frame));
        }
    }
}

pub(super) fn create_deleted_error(temporary: &Destination) -> Error {
    let reason = "the destination has been deleted, or its connection has closed";
    Error::invalid_destination(temporary, reason)
}
