//! The state of a send while it waits for capacity.

use std::mem;
use std::sync::Arc;
use std::task::Waker;

use super::{Engine, Event, QueueSender, ReserveFailure};
use crate::broker::capacity::{BudgetRequest, CapacityCharge, GrantId, ResourceUsage};
use crate::broker::queue::{AdmissionRequest, QueueShared};

/// The capacity that one waiting message holds or has requested, released on drop.
pub(crate) struct SendWaiter<'a> {
    engine: &'a Arc<Engine>,
    usage: ResourceUsage,
    /// The queues in which `usage` is reserved, by ascending id.
    reserved_queues: Vec<Arc<QueueShared>>,
    queue_request: Option<(Arc<QueueShared>, GrantId)>,
    /// The bytes of the budget that are reserved or, with an id, requested.
    budget_request: Option<(u64, Option<GrantId>)>,
    /// The send exceeds a limit of the broker, so its commit must evict as much as it adds.
    pub(super) exceeds_broker_limit: bool,
    /// The waker that may be among the store's waiters for disk space.
    pub(super) disk_waker: Option<Waker>,
    /// What the first attempt found, which a retry must not change: the subscriptions that the
    /// message reaches, by ascending id, and the end of its delay.
    pub(super) matched_queues: Option<Vec<Arc<QueueShared>>>,
    pub(super) deliver_at_nanos: Option<u64>,
    has_emitted_event: bool,
}

impl<'a> SendWaiter<'a> {
    pub(crate) fn new(sender: &'a QueueSender) -> Self {
        Self::for_engine(sender.engine())
    }

    pub(super) fn for_engine(engine: &'a Arc<Engine>) -> Self {
        Self {
            engine,
            usage: ResourceUsage::default(),
            reserved_queues: Vec::new(),
            queue_request: None,
            budget_request: None,
            exceeds_broker_limit: false,
            disk_waker: None,
            matched_queues: None,
            deliver_at_nanos: None,
            has_emitted_event: false,
        }
    }

    /// Emits [`Event::Full`] for the first failure of a send. Call it outside every lock.
    pub(crate) fn report_failure(&mut self, failure: &ReserveFailure) {
        if let ReserveFailure::Full(capacity) = failure
            && !mem::replace(&mut self.has_emitted_event, true)
        {
            self.engine.events.emit_event(|| Event::Full(capacity.clone()));
        }
    }

    pub(super) fn count_reserved_queues(&self) -> usize {
        self.reserved_queues.len()
    }

    /// Returns whether the capacity of `queue` is reserved. If not, `waker` is woken once it is.
    pub(super) fn poll_queue(
        &mut self,
        queue: &Arc<QueueShared>,
        request: AdmissionRequest,
        waker: Option<&Waker>,
    ) -> bool {
        self.usage = request.usage;
        let mut id = self.queue_request.take().map(|(_, id)| id);
        let (is_admitted, has_released_budget) = self.engine.update_queue(queue, |state| {
            let (_, has_released_budget) = queue.report_released_capacity(state);
            (queue.poll_admission(state, &mut id, request, waker), has_released_budget)
        });
        self.queue_request = id.map(|id| (queue.clone(), id));
        if is_admitted {
            self.reserved_queues.push(queue.clone());
        }
        if has_released_budget {
            self.engine.budget.grant_requests();
        }
        is_admitted
    }

    /// Returns whether `request` is reserved in the budget. If not, `waker` is woken once it is.
    pub(super) fn poll_budget(
        &mut self,
        request: BudgetRequest,
        priority_rank: Option<u64>,
        waker: Option<&Waker>,
    ) -> bool {
        let mut id = match self.budget_request {
            Some((bytes, None)) if bytes == request.bytes => return true,
            Some((bytes, id)) if bytes == request.bytes => id,
            _ => {
                self.cancel_budget_request();
                None
            }
        };
        let is_reserved = self.engine.budget.poll_grant(&mut id, request, priority_rank, waker);
        self.budget_request = (is_reserved || id.is_some()).then_some((request.bytes, id));
        is_reserved
    }

    pub(super) fn cancel_budget_request(&mut self) {
        if let Some((bytes, id)) = self.budget_request.take() {
            self.engine.budget.cancel_request(id, bytes);
        }
    }

    fn cancel_disk_request(&mut self) {
        if let (Some(waker), Some(journal)) = (self.disk_waker.take(), self.engine.journal.get()) {
            journal.store.cancel_space_wait(&waker);
        }
    }

    /// Passes the reserved capacity to the message. Returns whether it exceeds a limit of the broker.
    pub(super) fn transfer_capacity(&mut self) -> bool {
        self.reserved_queues.clear();
        self.budget_request = None;
        self.deliver_at_nanos = None;
        self.cancel_disk_request();
        mem::take(&mut self.exceeds_broker_limit)
    }
}

impl Drop for SendWaiter<'_> {
    fn drop(&mut self) {
        self.cancel_budget_request();
        if let Some((queue, id)) = self.queue_request.take() {
            self.engine.update_queue(&queue, |state| queue.cancel_admission(state, id, self.usage));
        }
        for queue in &self.reserved_queues {
            self.engine
                .release_capacity(queue, CapacityCharge { usage: self.usage, budget_bytes: 0 });
        }
        self.cancel_disk_request();
    }
}
