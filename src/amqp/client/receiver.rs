//! Receiving and browsing.

use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::confirmation::Confirmation;
use super::driver::WriteMode;
use super::shared::{ConnectionShared, LinkLease};
use super::state::{
    ClientConnection, DeliveryKey, DetachMode, DrainResult, LinkResult, ReceiveMode,
};
use crate::amqp::codec::capabilities::{PeerCapabilities, Product};
use crate::amqp::codec::outcome::Outcome;
use crate::broker::engine::{Durability, SettleMode};
use crate::error::Result;
use crate::message::Message;
use crate::names::QueueName;
use crate::runtime::{Caller, Wait, block_on};
use crate::selector::Selector;
use crate::util::sync::atomic::{AtomicU64, Ordering};

/// How long to wait on ordinary credit before a drain. This does not affect the result, but avoids
/// most drains that would end by a message and cause a stale response.
const DRAIN_DELAY: Duration = Duration::from_millis(2);

pub(crate) struct RemoteReceiver {
    lease: LinkLease,
    queue_name: Option<QueueName>,
    next_waiter_key: AtomicU64,
    /// Discards the messages that a subscription receives only because the broker departs from JMS.
    local_selector: Option<Selector>,
}

/// A caller's waiter registration. Pass it to `unregister_waiter` after waiting.
#[derive(Default)]
pub(crate) struct RemoteWaiter(Option<u64>);

/// A delivery that must be settled. Dropping it releases the message without counting an attempt,
/// or releases the Unit-of-Order of an acknowledged message.
pub(crate) struct RemoteDelivery {
    key: DeliveryKey,
    /// ActiveMQ Classic discards a rejected message that is not persistent.
    pub(super) can_dead_letter: bool,
    #[cfg_attr(not(feature = "serde"), allow(dead_code, reason = "only a typed consumer uses it"))]
    has_order_unit: bool,
    release_on_drop: Option<Arc<ConnectionShared>>,
}

impl RemoteDelivery {
    pub(super) fn key(&self) -> DeliveryKey {
        self.key
    }

    /// Acknowledges the message as a receive with `settle` does. A returned guard owns its unit.
    #[cfg(feature = "serde")]
    pub(crate) fn acknowledge_automatically(
        mut self,
        settle: SettleMode,
        caller: Caller,
    ) -> Option<Self> {
        let shared = self.release_on_drop.take()?;
        let result = shared.driver.update_with_write_mode(|state| {
            (
                acknowledge_delivery(state, self.key, self.has_order_unit, settle),
                get_write_mode(settle),
            )
        });
        wait_for_acknowledgement(result, caller);
        if !self.has_order_unit {
            return None;
        }
        self.release_on_drop = Some(shared);
        Some(self)
    }

    pub(super) fn into_key(mut self) -> DeliveryKey {
        self.release_on_drop = None;
        self.key
    }
}

impl Drop for RemoteDelivery {
    fn drop(&mut self) {
        if let Some(shared) = &self.release_on_drop {
            shared.driver.update_state(|state| {
                let settlements = vec![(self.key, Outcome::Release)];
                if state.peer().is_nookmq {
                    state.manager.settle_with_confirmation(settlements, Durability::OsBuffer);
                } else {
                    state.manager.settle(settlements);
                }
            });
        }
    }
}

fn get_write_mode(settle: SettleMode) -> WriteMode {
    if settle == SettleMode::Lazy { WriteMode::Deferred } else { WriteMode::Immediate }
}

/// Acknowledges a message automatically. Returns the result that its receive should wait for.
fn acknowledge_delivery(
    state: &mut ClientConnection,
    key: DeliveryKey,
    has_order_unit: bool,
    settle: SettleMode,
) -> Option<LinkResult> {
    let PeerCapabilities { is_nookmq, prefetch, .. } = state.peer();
    let is_exact = is_nookmq && prefetch == 0 && settle == SettleMode::OnReceive;
    let result = if has_order_unit {
        state.manager.acknowledge_retaining_unit(key)
    } else if is_exact {
        state
            .manager
            .settle_with_confirmation(vec![(key, Outcome::Accept)], Durability::OsBuffer)
            .pop()
    } else {
        state.manager.settle([(key, Outcome::Accept)]);
        None
    };
    if is_exact { result } else { None }
}

/// A task does not wait, because cancelling it would then lose an acknowledged message.
fn wait_for_acknowledgement(result: Option<LinkResult>, caller: Caller) {
    if result.is_some() && caller == Caller::Thread {
        // The message may have been removed, so it is delivered even after a failure.
        let _ = block_on(Confirmation::for_links(result).wait_for_result(caller));
    }
}

impl RemoteReceiver {
    pub(super) fn new(lease: LinkLease) -> Self {
        let queue_name = lease.update_state(ClientConnection::get_queue_name);
        Self { lease, queue_name, next_waiter_key: AtomicU64::new(0), local_selector: None }
    }

    pub(super) fn with_local_selector(self, selector: Selector) -> Self {
        Self { local_selector: Some(selector), ..self }
    }

    pub(crate) fn queue_name(&self) -> Option<&QueueName> {
        self.queue_name.as_ref()
    }

    /// A call with a zero timeout still waits for one round trip, so that `None` is accurate.
    pub(crate) async fn receive_message(
        &self,
        settle: SettleMode,
        waiter: &mut RemoteWaiter,
        wait: &Wait<'_>,
    ) -> Result<Option<(Message, Option<RemoteDelivery>)>> {
        let dequeued = self.try_dequeue_message(settle, waiter, wait.caller)?;
        if dequeued.is_some() || !wait.has_zero_timeout() {
            return Ok(dequeued);
        }
        let shared = &self.lease.shared;
        shared.wait_for_pending_operations(wait.caller).await;
        self.wait_before_drain(waiter, wait.caller).await;
        self.dequeue_or_drain(settle, waiter, wait.caller).await
    }

    async fn wait_before_drain(&self, waiter: &mut RemoteWaiter, caller: Caller) {
        // A nookmq server has no stale drain responses.
        if self.queue_name.is_some() {
            return;
        }
        let ready = |waker: &Waker| self.poll_ready(waiter, waker);
        let _ = Wait::with_timeout(caller, DRAIN_DELAY)
            .poll_until_ready(&self.lease.shared.timers, ready)
            .await;
    }

    async fn dequeue_or_drain(
        &self,
        settle: SettleMode,
        waiter: &mut RemoteWaiter,
        caller: Caller,
    ) -> Result<Option<(Message, Option<RemoteDelivery>)>> {
        loop {
            if let Some(dequeued) = self.try_dequeue_message(settle, waiter, caller)? {
                return Ok(Some(dequeued));
            }
            let poll_drain = |waker: &Waker| self.poll_message(waiter, waker, ReceiveMode::Drain);
            let response = self.lease.shared.wait_for_response(caller, poll_drain);
            match response.await?? {
                DrainResult::Message => {}
                DrainResult::Empty => return Ok(None),
                DrainResult::Indeterminate => self.wait_before_drain(waiter, caller).await,
            }
        }
    }

    fn try_dequeue_message(
        &self,
        settle: SettleMode,
        waiter: &mut RemoteWaiter,
        caller: Caller,
    ) -> Result<Option<(Message, Option<RemoteDelivery>)>> {
        let LinkLease { shared, id, .. } = &self.lease;
        let mut acknowledgement = None;
        // Only the consumer of a nookmq server has a queue name.
        let has_order_unit =
            |message: &Message| self.queue_name.is_some() && message.unit_of_order().is_some();
        let dequeued = shared.driver.update_with_write_mode(|state| {
            let mut dequeued = state.dequeue_message(*id);
            while let (Ok(Some((message, key))), Some(selector)) = (&dequeued, &self.local_selector)
                && !selector.matches(message)
            {
                state.manager.settle([(*key, Outcome::Accept)]);
                dequeued = state.dequeue_message(*id);
            }
            if let Ok(Some((message, key))) = &dequeued {
                state.unregister_waiter(*id, waiter.0.take());
                if settle != SettleMode::Explicit {
                    acknowledgement =
                        acknowledge_delivery(state, *key, has_order_unit(message), settle);
                }
            }
            (
                dequeued.map(|dequeued| dequeued.zip(Some(state.peer().product))),
                get_write_mode(settle),
            )
        })?;
        wait_for_acknowledgement(acknowledgement, caller);
        Ok(dequeued.map(|((message, key), product)| {
            let has_order_unit = has_order_unit(&message);
            let delivery =
                (settle == SettleMode::Explicit || has_order_unit).then(|| RemoteDelivery {
                    key,
                    has_order_unit,
                    can_dead_letter: product != Product::Classic || message.is_persistent(),
                    release_on_drop: Some(shared.clone()),
                });
            (message, delivery)
        }))
    }

    fn poll_message(
        &self,
        waiter: &mut RemoteWaiter,
        waker: &Waker,
        mode: ReceiveMode,
    ) -> Poll<Result<DrainResult>> {
        let key =
            *(waiter.0).get_or_insert_with(|| self.next_waiter_key.fetch_add(1, Ordering::Relaxed));
        self.lease.update_state(|state, id| state.poll_message(id, key, waker, mode))
    }

    pub(crate) fn poll_ready(&self, waiter: &mut RemoteWaiter, waker: &Waker) -> Poll<()> {
        self.poll_message(waiter, waker, ReceiveMode::Blocking).map(drop)
    }

    pub(crate) fn unregister_waiter(&self, waiter: &mut RemoteWaiter) {
        if let RemoteWaiter(key @ Some(_)) = mem::take(waiter) {
            self.lease.update_state(|state, id| state.unregister_waiter(id, key));
        }
    }

    pub(crate) fn set_running(&self, running: bool) {
        self.lease.update_state(|state, id| state.set_running(id, running));
    }

    pub(crate) fn close(&self) -> Confirmation {
        let closed =
            self.lease.update_state(|state, id| state.manager.close(id, DetachMode::Detach));
        Confirmation::for_links(closed)
    }
}

pub(crate) struct RemoteBrowser(pub(super) RemoteReceiver);

impl RemoteBrowser {
    pub(crate) fn read_next_message(&mut self) -> Result<Option<Message>> {
        let waiter = &mut RemoteWaiter::default();
        let receiver = &self.0;
        let dequeued =
            block_on(receiver.dequeue_or_drain(SettleMode::Lazy, waiter, Caller::Thread));
        receiver.unregister_waiter(waiter);
        Ok(dequeued?.map(|(message, _)| message))
    }
}
