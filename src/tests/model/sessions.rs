//! The reference broker's sessions and acknowledgement modes.

use std::mem::take;

use super::capacity::TransactionCounts;
use super::durability::{DurabilityLevel, ModelDeliveryState};
use super::history::{CONNECTION_COUNT, Filter, ModelDisposition};
use super::queue::{ModelConsumer, ModelEntry, ModelMessage, ModelSubscription};
use super::reference::{EntryAddress, ExpectedError, ReferenceBroker};
use crate::{AckMode, QueueName};

#[derive(Clone)]
pub(super) struct ModelSession {
    pub id: u64,
    pub mode: AckMode,
    sends: Vec<(EntryAddress, u64)>,
    /// The unsettled deliveries, each with its delivery id.
    received: Vec<(u64, EntryAddress, ModelDisposition)>,
    /// An automatically acknowledged delivery that still locks its unit.
    unit_lock: Option<(u64, EntryAddress)>,
}

/// The model of a `Delivery` handle.
#[derive(Clone, Copy)]
pub(super) struct ModelDelivery {
    id: u64,
    session: u64,
    mode: AckMode,
    has_disposition: bool,
}

fn is_automatic(mode: AckMode) -> bool {
    matches!(mode, AckMode::Auto | AckMode::DupsOk)
}

impl ModelSession {
    pub(super) fn new(broker: &mut ReferenceBroker, mode: AckMode) -> Self {
        Self {
            id: broker.allocate_id(),
            mode,
            sends: Vec::new(),
            received: Vec::new(),
            unit_lock: None,
        }
    }

    /// Sends `message` to all of `matched_queues` or to none.
    pub(super) fn send_message(
        &mut self,
        broker: &mut ReferenceBroker,
        matched_queues: &[usize],
        message: &ModelMessage,
    ) -> Result<(), ExpectedError> {
        let is_transacted = self.mode == AckMode::Transacted;
        for &queue in matched_queues {
            let received = if is_transacted { &self.received[..] } else { &[] };
            let transaction = TransactionCounts {
                added: self.sends.iter().filter(|(address, _)| address.0 == queue).count() as u64,
                removed: received.iter().filter(|(_, address, _)| address.0 == queue).count()
                    as u64,
            };
            broker.check_capacity(queue, message, transaction)?;
        }
        let deliver_at = broker.monotonic_millis + message.spec.delay;
        self.sends.extend(
            matched_queues
                .iter()
                .map(|queue| (broker.stage_entry(*queue, message.clone()), deliver_at)),
        );
        if !is_transacted {
            broker.commit_batch(&take(&mut self.sends), &[], DurabilityLevel::Synced);
        }
        Ok(())
    }

    pub(super) fn create_consumer(&self, filter: Filter, exclusive: bool) -> ModelConsumer {
        let allows_multiple_in_flight = matches!(self.mode, AckMode::Client | AckMode::Transacted);
        ModelConsumer { session: self.id, allows_multiple_in_flight, filter, exclusive, open: true }
    }

    pub(super) fn receive_message(
        &mut self,
        broker: &mut ReferenceBroker,
        (index, consumer): (usize, usize),
        is_started: bool,
    ) -> Option<(ModelEntry, ModelDelivery)> {
        self.release_unit(broker);
        broker.process_deadlines();
        let queue = &mut broker.queues[index];
        if !is_started {
            return None;
        }
        let entry = queue.dequeue_entry(queue.find_next_entry(consumer)?, consumer);
        if entry.record.is_some() && self.mode != AckMode::DupsOk {
            let may_be_redelivered = self.mode != AckMode::Auto
                || (queue.policy.forces_redelivery && entry.deliveries == 1);
            broker.durability.push_state(
                entry.record,
                may_be_redelivered
                    .then_some(ModelDeliveryState { deliveries: entry.deliveries, retry: None }),
            );
            broker.durability.flush_log(DurabilityLevel::OsBuffer);
        }
        let id = broker.allocate_id();
        let address = (index, entry.id);
        if is_automatic(self.mode) {
            self.unit_lock = Some((id, address));
            if entry.message.spec.unit.is_none() {
                self.release_unit(broker);
            }
        } else {
            self.received.push((id, address, ModelDisposition::Acknowledge));
        }
        Some((
            entry,
            ModelDelivery { id, session: self.id, mode: self.mode, has_disposition: false },
        ))
    }

    fn release_unit(&mut self, broker: &mut ReferenceBroker) {
        if let Some((_, address)) = self.unit_lock.take() {
            broker.commit_batch(
                &[],
                &[(address, ModelDisposition::Acknowledge)],
                DurabilityLevel::Lazy,
            );
        }
    }

    /// A commit, or a client acknowledgement.
    pub(super) fn commit(&mut self, broker: &mut ReferenceBroker) {
        let dispositions: Vec<_> = self
            .received
            .drain(..)
            .map(|(_, address, disposition)| (address, disposition))
            .collect();
        broker.commit_batch(&take(&mut self.sends), &dispositions, DurabilityLevel::Synced);
    }

    pub(super) fn roll_back(&mut self, broker: &mut ReferenceBroker) {
        for ((queue, id), _) in self.sends.drain(..) {
            broker.queues[queue].remove_entry(id);
        }
        let dispositions: Vec<_> = self
            .received
            .drain(..)
            .map(|(_, address, _)| (address, ModelDisposition::Fail))
            .collect();
        broker.commit_batch(&[], &dispositions, DurabilityLevel::OsBuffer);
    }

    /// The caller has closed the session's consumers.
    pub(super) fn close(&mut self, broker: &mut ReferenceBroker) {
        self.release_unit(broker);
        self.roll_back(broker);
    }

    fn settle_delivery(
        &mut self,
        broker: &mut ReferenceBroker,
        model_delivery: &mut ModelDelivery,
        disposition: ModelDisposition,
    ) -> Result<(), ExpectedError> {
        let index = self
            .received
            .iter()
            .position(|(id, ..)| *id == model_delivery.id)
            .ok_or(ExpectedError::DeliveryEnded)?;
        model_delivery.has_disposition = true;
        if self.mode == AckMode::Transacted {
            self.received[index].2 = disposition;
            return Ok(());
        }
        let level = match disposition {
            ModelDisposition::Acknowledge | ModelDisposition::Reject => DurabilityLevel::Synced,
            ModelDisposition::RetryAfter(_) | ModelDisposition::Release => {
                DurabilityLevel::OsBuffer
            }
            ModelDisposition::Fail => DurabilityLevel::Lazy,
        };
        broker.commit_batch(&[], &[(self.received.remove(index).1, disposition)], level);
        Ok(())
    }
}

impl ModelDelivery {
    pub(super) fn apply_disposition(
        &mut self,
        broker: &mut ReferenceBroker,
        sessions: &mut [ModelSession],
        disposition: ModelDisposition,
    ) -> Result<(), ExpectedError> {
        let session = sessions
            .iter_mut()
            .find(|session| session.id == self.session)
            .ok_or(ExpectedError::Closed);
        let is_settled = self.has_disposition || is_automatic(self.mode);
        match (disposition, self.mode) {
            (ModelDisposition::Fail, mode) => {
                let Ok(session) = session else { return Ok(()) };
                if mode == AckMode::Individual {
                    // The delivery may have ended.
                    let _ = session.settle_delivery(broker, self, disposition);
                } else if session.unit_lock.is_some_and(|(id, _)| id == self.id) {
                    session.release_unit(broker);
                }
                Ok(())
            }
            (ModelDisposition::Acknowledge, AckMode::Auto | AckMode::DupsOk) => Ok(()),
            (ModelDisposition::Acknowledge, AckMode::Client) => {
                session.map(|session| session.commit(broker))
            }
            (ModelDisposition::Acknowledge, mode) if is_settled || mode == AckMode::Transacted => {
                session.map(drop)
            }
            _ if is_settled => Err(ExpectedError::AlreadySettled),
            _ => session?.settle_delivery(broker, self, disposition),
        }
    }
}

impl ReferenceBroker {
    pub(super) fn find_matching_subscriptions(
        &self,
        topic: &str,
        session: usize,
        message: &ModelMessage,
    ) -> Vec<usize> {
        let is_match = |subscription: &ModelSubscription| {
            (subscription.pattern == topic || subscription.pattern.ends_with(['*', '>']))
                && subscription.filter.matches_message(&message.spec, 0)
                && subscription.ignored_connection != Some(session % CONNECTION_COUNT)
        };
        (0..self.queues.len())
            .filter(|&index| {
                !self.queues[index].is_terminated
                    && self.queues[index].subscription.as_ref().is_some_and(is_match)
            })
            .collect()
    }

    pub(super) fn subscribe(
        &mut self,
        name: QueueName,
        requested: ModelSubscription,
    ) -> Result<usize, ExpectedError> {
        if let Some(index) = self.find_queue(&name) {
            let queue = &self.queues[index];
            let is_same = queue.subscription.as_ref() == Some(&requested);
            let is_shared = queue.subscription.as_ref().is_some_and(|existing| existing.shared);
            if is_shared != requested.shared
                || (queue.count_open_consumers() > 0 && !(is_shared && is_same))
            {
                return Err(ExpectedError::InUse);
            }
            if is_same {
                return Ok(index);
            }
            self.delete_queue(index)?;
        }
        Ok(self.create_queue(name, Some(requested)))
    }

    pub(super) fn close_consumer(&mut self, (index, consumer): (usize, usize)) {
        let queue = &mut self.queues[index];
        queue.consumers[consumer].open = false;
        queue.unassign_closed_consumers_groups();
        if queue.count_open_consumers() == 0
            && matches!(queue.name, QueueName::Shared(_) | QueueName::Subscriber(_))
        {
            self.terminate_queue(index);
        }
    }
}
