//! The exact limit checks of a send: each queue's limits, then the memory budget, then disk space.

use std::mem;
use std::sync::Arc;
use std::task::Waker;

use super::lease::create_deleted_error;
use super::{Batch, Engine, SendKind, SendWaiter};
use crate::broker::capacity::{
    BudgetRequest, CapacityCharge, MessageCharge, ResourceUsage, TransactionUsage, UsageDelta,
};
use crate::broker::dispatch::{LastValueState, OrderingKeys};
use crate::broker::persistence::{estimate_move_size, estimate_stored_size};
use crate::broker::queue::{AdmissionRequest, AdmissionRule, QueueShared};
use crate::error::{Capacity, Error};
use crate::message::Message;
use crate::store::{InsufficientSpace, SpaceClass};

pub(crate) enum ReserveFailure {
    /// A later attempt may succeed.
    Full(Capacity),
    Rejected(Error),
}

impl ReserveFailure {
    /// Returns the error for a send that does not wait any longer.
    pub(crate) fn into_error(self, engine: &Engine) -> Error {
        let disk_error = || engine.journal.get()?.store.get_disk_full_error();
        match self {
            // No limit is at fault if the file system itself is full.
            Self::Full(Capacity::Disk) if let Some(error) = disk_error() => error.into(),
            Self::Full(capacity) => Error::Full(capacity),
            Self::Rejected(error) => error,
        }
    }
}

impl From<Error> for ReserveFailure {
    fn from(error: Error) -> Self {
        Self::Rejected(error)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Admission {
    pub disk_bytes: u32,
    pub exceeds_broker_limit: bool,
    /// A queue may now exceed its limits until a commit evicts from it.
    pub needs_eviction: bool,
}

/// One message's need for memory in `queues`, and for disk space.
pub(super) struct CapacityRequest<'a> {
    pub engine: &'a Arc<Engine>,
    pub message: &'a Message,
    pub charge: MessageCharge,
    pub queues: &'a [&'a Arc<QueueShared>],
    pub kind: SendKind<'a>,
}

impl CapacityRequest<'_> {
    /// Reserves everything. After a failure only `waiter` retains any capacity.
    #[inline(never)]
    pub fn reserve_capacity(
        &self,
        batch: &mut Batch,
        waiter: Option<(&mut SendWaiter<'_>, &Waker)>,
    ) -> Result<Admission, ReserveFailure> {
        let transaction = match self.kind {
            SendKind::Transacted(count_deliveries) => Some(batch.update_usage(count_deliveries)),
            _ => None,
        };
        let Some((waiter, waker)) = waiter else {
            return self.poll_capacity(transaction, &mut SendWaiter::for_engine(self.engine), None);
        };
        self.poll_capacity(transaction, waiter, Some(waker))
    }

    fn check_destination_open(&self) -> Result<(), ReserveFailure> {
        self.engine.check_open()?;
        if let [queue] = self.queues
            && !(queue.destination.is_topic() && self.kind.is_from_client())
            && queue.state.lock().is_closed
        {
            return Err(create_deleted_error(&queue.destination).into());
        }
        Ok(())
    }

    fn poll_capacity(
        &self,
        transaction: Option<&TransactionUsage>,
        waiter: &mut SendWaiter<'_>,
        waker: Option<&Waker>,
    ) -> Result<Admission, ReserveFailure> {
        let usage = self.charge.get_copy_charge(0).usage;
        let total = ResourceUsage::new(
            self.queues.len() as u64,
            self.charge.get_total_budget_bytes(self.queues.len()),
        );
        let broker_delta = transaction.map_or_else(UsageDelta::default, |usage| usage.total);
        let budget_limit = ResourceUsage::new(u64::MAX, self.engine.budget.limit_bytes);
        if !matches!(self.kind, SendKind::Move(_))
            && broker_delta.can_never_fit(total, budget_limit)
        {
            return Err(Error::NeverFits(Capacity::Memory).into());
        }
        let duplicate_count =
            self.queues.iter().filter(|queue| self.is_known_duplicate(queue)).count();
        for queue in &self.queues[waiter.count_reserved_queues()..] {
            let delta =
                transaction.map_or_else(UsageDelta::default, |usage| usage.get_delta(queue.id));
            let rule = if !delta.can_never_fit(usage, queue.get_limits()) {
                self.select_rule(queue)
            } else if matches!(self.kind, SendKind::Move(options) if !options.is_redrive()) {
                // The move would otherwise block its origin forever. That origin is charged for it.
                AdmissionRule::Unlimited
            } else {
                return Err(Error::NeverFits(Capacity::Queue(Box::new(queue.name.clone()))).into());
            };
            let request = AdmissionRequest { usage, delta, rule };
            if !waiter.poll_queue(queue, request, waker) {
                return Err(ReserveFailure::Full(self.describe_full_queue(queue, usage)));
            }
        }
        self.check_destination_open()?;
        let is_duplicate = duplicate_count == self.queues.len();
        if let Err(failure) = self.poll_budget(total, broker_delta, is_duplicate, waiter, waker) {
            // A deletion wakes only the senders that are already registered.
            self.check_destination_open()?;
            return Err(failure);
        }
        let disk_bytes = if is_duplicate {
            0
        } else {
            self.reserve_disk_space(total, broker_delta, waiter, waker)?
        };
        Ok(Admission {
            disk_bytes,
            exceeds_broker_limit: waiter.transfer_capacity()
                && !self.queues.iter().all(|queue| self.replaces_value(queue)),
            needs_eviction: self.can_evict(),
        })
    }

    fn is_known_duplicate(&self, queue: &QueueShared) -> bool {
        let key = self.message.duplicate_key();
        self.kind.is_from_client()
            && key.is_some_and(|key| queue.records.lock().duplicate_keys.contains(key))
    }

    fn replaces_value(&self, queue: &QueueShared) -> bool {
        let is_waiting = |key: &str| {
            matches!(
                queue.state.lock().backlog.find_last_value(key),
                Some(LastValueState::Waiting(_))
            )
        };
        queue.is_last_value_queue()
            && OrderingKeys::from_message(self.message, &queue.policy)
                .last_value
                .is_some_and(|key| is_waiting(&key))
    }

    fn select_rule(&self, queue: &QueueShared) -> AdmissionRule {
        match self.kind {
            SendKind::Move(options) if options.is_redrive() => AdmissionRule::Redriven,
            SendKind::Import => AdmissionRule::Strict,
            _ if self.is_known_duplicate(queue) || self.replaces_value(queue) => {
                AdmissionRule::Unlimited
            }
            _ if queue.drops_oldest() => AdmissionRule::Evicting,
            _ => AdmissionRule::Strict,
        }
    }

    fn can_evict(&self) -> bool {
        self.kind.may_evict() && self.queues.iter().any(|queue| queue.drops_oldest())
    }

    /// Names the dead-letter queue if the message would fit without the queue's dead letters.
    fn describe_full_queue(&self, queue: &QueueShared, usage: ResourceUsage) -> Capacity {
        let name = Box::new(queue.name.clone());
        let state = queue.state.lock();
        let (used, _) = queue.get_used_capacity(&state);
        let live_usage = used - ResourceUsage::new(0, state.dead_letter_bytes);
        match &state.dead_letter_queue {
            Some(dead_letter_queue)
                if !(used + usage).is_within(queue.get_limits())
                    && (queue.drops_oldest()
                        || (live_usage + usage).is_within(queue.get_limits())) =>
            {
                Capacity::DeadLetters { origin: name, dead_letter_queue: dead_letter_queue.clone() }
            }
            _ => Capacity::Queue(name),
        }
    }

    /// Whether the sender holds messages that it may be unable to settle without this send.
    fn holds_deliveries(&self, delta: UsageDelta) -> bool {
        matches!(self.kind, SendKind::Forwarded) || delta.removed.message_count > 0
    }

    fn poll_budget(
        &self,
        total: ResourceUsage,
        delta: UsageDelta,
        is_duplicate: bool,
        waiter: &mut SendWaiter<'_>,
        waker: Option<&Waker>,
    ) -> Result<(), ReserveFailure> {
        let is_move = matches!(self.kind, SendKind::Move(_));
        let poll = |waiter: &mut SendWaiter<'_>| {
            let max_overcommit_bytes = match self.kind {
                SendKind::Move(options) if options.is_forced => u64::MAX,
                _ if is_duplicate || delta.is_offset_by_removals(total) => u64::MAX,
                _ if is_move || waiter.exceeds_broker_limit || self.holds_deliveries(delta) => {
                    self.engine.budget.get_headroom_bytes() + total.bytes + delta.removed.bytes
                }
                _ => 0,
            };
            let rank = (max_overcommit_bytes > 0 || delta.holds_capacity())
                .then_some(if max_overcommit_bytes > 0 { 0 } else { total.bytes });
            waiter.poll_budget(
                BudgetRequest { bytes: total.bytes, max_overcommit_bytes },
                rank,
                waker,
            )
        };
        let mut is_reserved = poll(waiter);
        // A move may run inside the reclamation of credit, which is not reentrant.
        if !is_reserved && waker.is_some() && !is_move {
            self.engine.reclaim_credit();
            is_reserved = poll(waiter);
            if !is_reserved
                && self.can_evict()
                && !mem::replace(&mut waiter.exceeds_broker_limit, true)
            {
                waiter.cancel_budget_request();
                is_reserved = poll(waiter);
            }
        }
        if !is_reserved {
            return Err(ReserveFailure::Full(Capacity::Memory));
        }
        self.engine.reclaim_credit_if_overcommitted();
        Ok(())
    }

    /// Reserves disk space, unless the transaction frees as much as it adds.
    fn reserve_disk_space(
        &self,
        total: ResourceUsage,
        delta: UsageDelta,
        waiter: &mut SendWaiter<'_>,
        waker: Option<&Waker>,
    ) -> Result<u32, ReserveFailure> {
        let mut queues = self.queues.iter().filter(|queue| queue.stores_message(self.message));
        let (Some(journal), Some(queue)) = (self.engine.journal.get(), queues.next()) else {
            return Ok(0);
        };
        let stored_bytes =
            estimate_stored_size(self.message.size(), &queue.destination, 1 + queues.count());
        let (bytes, has_priority) = match self.kind {
            SendKind::Move(options) if options.source_id.is_none() => (stored_bytes, true),
            SendKind::Move(options) => (estimate_move_size(self.message), options.is_forced),
            _ => (stored_bytes, self.holds_deliveries(delta)),
        };
        let reserve = |class, waker| journal.store.reserve_space(bytes.into(), class, waker);
        if !has_priority && self.kind.is_from_client() && self.can_evict() {
            if reserve(SpaceClass::Normal, None).is_ok() {
                return Ok(bytes);
            }
            waiter.exceeds_broker_limit = true;
        }
        let class = if has_priority || waiter.exceeds_broker_limit {
            SpaceClass::Reserved
        } else {
            SpaceClass::Normal
        };
        let get_limit = || ResourceUsage::new(u64::MAX, journal.store.get_max_transaction_bytes());
        let result = reserve(class, waker);
        // The store retains the request of a failed call, also if this send does not wait.
        if result.is_err() {
            waiter.disk_waker = waker.cloned();
        }
        match result {
            Ok(()) => Ok(bytes),
            Err(_) if delta.is_offset_by_removals(total) => Ok(0),
            Err(InsufficientSpace::Temporary) if delta.added.is_within(get_limit()) => {
                Err(ReserveFailure::Full(Capacity::Disk))
            }
            Err(_) => Err(Error::NeverFits(Capacity::Disk).into()),
        }
    }
}

impl Engine {
    #[cold]
    pub(super) fn release_capacity(
        self: &Arc<Self>,
        queue: &Arc<QueueShared>,
        charge: CapacityCharge,
    ) {
        self.update_queue(queue, |state| state.released_capacity += charge);
    }

    /// Puts the budget under pressure, which makes every queue return its unused credit.
    fn reclaim_credit(self: &Arc<Self>) {
        self.budget.enter_pressure(|| {
            for queue in self.registry.list_queues() {
                self.update_queue(&queue, |_| ());
            }
        });
    }

    /// Without this, the queue that a moved message has left would retain the credit for a new one.
    pub(super) fn reclaim_credit_if_overcommitted(self: &Arc<Self>) {
        let budget = &self.budget;
        if !budget.is_under_pressure() && budget.get_reserved_bytes() > budget.limit_bytes {
            self.reclaim_credit();
        }
    }
}
