//! Messages in flight.

use std::mem;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::settlement::{RemovalCause, SettlementOrigin};
use super::{Batch, Engine, Settlement};
use super::{Durability, SettleMode};
use crate::broker::capacity::{ResourceUsage, TransactionUsage};
use crate::broker::dispatch::{ConsumerId, InFlightToken};
use crate::broker::persistence::{CONSUMED_COUNT, convert_to_entry_id};
use crate::broker::queue::{DetachedKey, DetachedRole, QueueShared};
use crate::error::Result;
use crate::message::Disposition;
use crate::runtime::Caller;

/// A consumer's entry in its queue, which lasts as long as its receiver or any of its deliveries.
///
/// Deliveries refer to this and not to the queue, whose reference count all consumers would
/// contend on. For the same reason it shares a cache line with nothing.
#[repr(align(128))]
pub(super) struct ConsumerRegistration {
    pub engine: Arc<Engine>,
    pub queue: Arc<QueueShared>,
    pub id: ConsumerId,
}

impl Drop for ConsumerRegistration {
    fn drop(&mut self) {
        self.engine.update_queue(&self.queue, |state| state.backlog.remove_consumer(self.id));
    }
}

pub(super) struct InFlightEntry {
    pub consumer: Arc<ConsumerRegistration>,
    pub store_id: Option<NonZeroU64>,
    pub token: InFlightToken,
    pub key: DetachedKey,
    pub delivery_count: u32,
    /// What the message would be charged with its body in memory.
    pub resident_bytes: u32,
    /// The message is acknowledged, and stays in flight only to own its unit.
    pub is_acknowledged: bool,
    pub owns_unit: bool,
}

impl InFlightEntry {
    #[inline]
    pub fn into_settlement(self, disposition: Disposition) -> Settlement {
        let queue = &self.consumer.queue;
        let action = queue.policy.resolve_settlement(&disposition, self.delivery_count);
        let origin = SettlementOrigin::Consumer(self.consumer);
        let cause = RemovalCause::Delivered(self.token, action);
        let mut settlement =
            Settlement::new(origin, self.key, self.store_id, self.delivery_count, cause);
        // A stored body then needs no second read.
        if let Disposition::DeadLetter(rejection) = disposition
            && let (Some(_), Some(message)) = (self.store_id, rejection.message)
        {
            settlement.content = message.into_content();
        }
        settlement
    }
}

/// A guard for a message in flight, to be passed to [`Engine::commit_batch`].
///
/// Dropping it requeues the message without counting the delivery, which makes a cancelled receive
/// safe. If the message is already acknowledged, dropping it releases the message's unit.
pub(crate) struct UnsettledDelivery(pub(super) Option<InFlightEntry>);

impl UnsettledDelivery {
    #[inline]
    pub(super) fn in_flight_mut(&mut self) -> &mut InFlightEntry {
        self.0.as_mut().expect("only a settlement empties a delivery")
    }

    /// Writes the delivery to the journal, so that a crash of the process cannot undo it. Unless
    /// `settle_mode` is `Explicit`, this acknowledges the message. Cancellation reverts both.
    #[inline]
    pub(crate) async fn record_delivery(
        &mut self,
        settle_mode: SettleMode,
        caller: Caller,
    ) -> Result<()> {
        let in_flight = self.in_flight_mut();
        let ConsumerRegistration { engine, queue, .. } = &*in_flight.consumer;
        if settle_mode != SettleMode::Lazy
            && let (Some(store_id), Some(journal)) = (in_flight.store_id, engine.journal.get())
        {
            let (id, count) = (convert_to_entry_id(store_id), in_flight.delivery_count);
            // Unlike a removal, a count can be reverted.
            let is_consumed =
                settle_mode == SettleMode::OnReceive && !queue.policy.forces_redelivery(count);
            if is_consumed && caller == Caller::Thread {
                journal.record_delivery(id, count - 1, CONSUMED_COUNT, caller).await?;
            } else {
                journal.record_delivery(id, count - 1, count, caller).await?;
                // A task may never be polled again, so only the poll that returns the message consumes it.
                if is_consumed {
                    journal.append_delivery_count(id, CONSUMED_COUNT)?;
                }
            }
        }
        if settle_mode != SettleMode::Explicit
            && !mem::replace(&mut in_flight.is_acknowledged, true)
            && in_flight.owns_unit
        {
            queue.state.lock().detached.get_mut(in_flight.key).role = DetachedRole::Acknowledged;
        }
        Ok(())
    }

    pub(crate) fn record_removal(&self, usage: &mut TransactionUsage) {
        if let Some(in_flight) = &self.0 {
            let removed = ResourceUsage::new(1, in_flight.resident_bytes.into());
            usage.record_removal(in_flight.consumer.queue.id, removed);
        }
    }
}

impl Drop for UnsettledDelivery {
    #[inline]
    fn drop(&mut self) {
        if let Some(in_flight) = self.0.take() {
            settle_dropped_delivery(in_flight);
        }
    }
}

fn settle_dropped_delivery(in_flight: InFlightEntry) {
    let consumer = in_flight.consumer.clone();
    let disposition =
        if in_flight.is_acknowledged { Disposition::Acknowledge } else { Disposition::Release };
    let deliveries = [(UnsettledDelivery(Some(in_flight)), disposition)];
    consumer.engine.commit_batch(&mut Batch::default(), deliveries, Durability::Deferred);
}
