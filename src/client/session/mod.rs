//! The state of a session: its unsettled deliveries, its uncommitted sends and its consumers.

mod ack_mode;
mod delayed_requeues;
mod handler_gate;

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use std::{iter, mem};

pub use ack_mode::AckMode;
use delayed_requeues::DelayedRequeues;
pub(crate) use delayed_requeues::RequeueSignal;
pub(super) use handler_gate::{
    ExecutorHandle, HandlerGate, is_listener_thread, mark_listener_thread,
};

use crate::broker::engine::{Durability, SettleMode};
use crate::client::backend::{
    self, BackendDelivery, BackendSender, Confirmation, PendingSettlement, StagedSends,
    TransactionState,
};
use crate::client::connection::{ChildHandle, ChildSet, ConnectionState, PendingClose};
use crate::error::{Error, Handle, Result};
use crate::message::Disposition;
use crate::names::{Destination, IdGenerator, TransactionId};
use crate::runtime::{AdaptiveMutex, Caller, CancellationToken, Wait};
use crate::settings::DefaultOrderUnit;
use crate::util::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::util::sync::{Condvar, Mutex};

/// The delay before a receive is retried after a persistent error, such as a stopped store.
pub(crate) const ERROR_RETRY_DELAY: Duration = Duration::from_secs(1);

/// A validated destination and the back end's sender for it.
pub(crate) struct ResolvedDestination {
    pub destination: Destination,
    pub sender: BackendSender,
}

/// The deliveries that a failed handler requeues.
#[derive(Clone, Copy)]
pub(crate) enum RequeueScope {
    /// The delivery with this tag.
    Delivery(u64),
    /// Every unsettled delivery. The session's staged sends are discarded too.
    Session,
}

/// The state that the handles of one session share.
///
/// Every message writes to it, so it is aligned to prevent false sharing.
#[repr(align(128))]
pub(crate) struct SessionState {
    pub ack_mode: AckMode,
    pub backend: backend::BackendSession,
    /// Cancels the session's waits when it closes.
    pub close_token: CancellationToken,
    pub id_generator: IdGenerator,
    #[cfg(feature = "async")]
    pub(super) yield_budget: crate::runtime::YieldBudget,
    pub(super) default_order_unit: Option<String>,
    /// The uncommitted sends and unsettled deliveries, in every acknowledgement mode.
    pub(super) transaction: AdaptiveMutex<TransactionState>,
    /// Serializes commits, and holds the sends and deliveries of the one in progress. A commit is
    /// too long to run under the spinning lock of `transaction`.
    committing: Mutex<TransactionState>,
    /// Whether `transaction` retains a Unit-of-Order, so that most receives do not lock it.
    retains_order_unit: AtomicBool,
    ended_transaction_count: AtomicU64,
    /// Whether a [`Transaction`](crate::Transaction) guard exists.
    pub(super) has_transaction_guard: AtomicBool,
    delayed_requeues: DelayedRequeues,
    /// The destination of the last send without a producer.
    cached_destination: AdaptiveMutex<Option<Arc<ResolvedDestination>>>,
    pub(super) consumers: Mutex<ChildSet>,
    consumer_removed: Condvar,
    pub(super) handler_gate: HandlerGate,
    /// The session's key in its connection. It is `None` once closing has finished.
    key: Mutex<Option<usize>>,
    pub connection: Arc<ConnectionState>,
}

impl SessionState {
    pub(super) fn open(connection: &Arc<ConnectionState>, ack_mode: AckMode) -> Result<Arc<Self>> {
        connection.check_open()?;
        let backend = connection
            .backend
            .open_session(connection.validator, connection.client_id.is_some())?;
        let id_generator = IdGenerator::new();
        let default_order_unit = match &connection.settings.unit_of_order {
            Some(DefaultOrderUnit::Named(name)) => Some(name.clone()),
            Some(DefaultOrderUnit::PerSession) => {
                Some(id_generator.generate_message_id().to_string())
            }
            None => None,
        };
        connection.register_session(|key| Self {
            ack_mode,
            backend,
            close_token: CancellationToken::default(),
            id_generator,
            #[cfg(feature = "async")]
            yield_budget: Default::default(),
            default_order_unit,
            transaction: AdaptiveMutex::default(),
            committing: Mutex::default(),
            retains_order_unit: AtomicBool::new(false),
            ended_transaction_count: AtomicU64::new(0),
            has_transaction_guard: AtomicBool::new(false),
            delayed_requeues: DelayedRequeues::default(),
            cached_destination: AdaptiveMutex::default(),
            consumers: Mutex::default(),
            consumer_removed: Condvar::new(),
            handler_gate: HandlerGate::default(),
            key: Mutex::new(Some(key)),
            connection: connection.clone(),
        })
    }

    /// Returns `Error::Closed` if the broker or the session is closed, naming the broker first.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        let is_closed = self.close_token.is_cancelled();
        self.connection.backend.check_open()?;
        if is_closed {
            std::hint::cold_path();
            return Err(Error::Closed(Handle::Session));
        }
        Ok(())
    }

    pub(super) fn check_transacted(&self) -> Result<()> {
        self.check_open()?;
        if self.ack_mode != AckMode::Transacted {
            return Err(Error::NotTransacted);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn get_transaction_id(&self) -> Option<TransactionId> {
        (self.ack_mode == AckMode::Transacted).then(|| {
            let sequence = self.ended_transaction_count.load(Ordering::Relaxed);
            self.id_generator.get_transaction_id(sequence)
        })
    }

    /// Returns when this session's receives settle their messages.
    #[inline]
    pub(crate) fn get_settle_mode(&self) -> SettleMode {
        match self.ack_mode {
            AckMode::Auto => SettleMode::OnReceive,
            AckMode::DupsOk => SettleMode::Lazy,
            AckMode::Client | AckMode::Transacted | AckMode::Individual => SettleMode::Explicit,
        }
    }

    pub(crate) fn resolve_destination(
        &self,
        destination: &Destination,
    ) -> Result<Arc<ResolvedDestination>> {
        self.check_open()?;
        let sender = self.backend.open_sender(destination)?;
        Ok(Arc::new(ResolvedDestination { destination: destination.clone(), sender }))
    }

    /// Resolves `destination` through a cache of one entry.
    pub(super) fn resolve_cached_destination(
        &self,
        destination: &Destination,
    ) -> Result<Arc<ResolvedDestination>> {
        if let Some(cached) = &*self.cached_destination.lock()
            && cached.destination == *destination
        {
            return Ok(cached.clone());
        }
        let resolved = self.resolve_destination(destination)?;
        // The previous entry is dropped after the lock is released.
        let _previous = self.cached_destination.lock().replace(resolved.clone());
        Ok(resolved)
    }

    /// Stores `unsettled` until it is settled, and returns its delivery tag. If the session has
    /// closed, this requeues the message and returns `None`.
    #[inline(always)]
    pub(super) fn register_delivery(&self, unsettled: BackendDelivery) -> Option<u64> {
        let mut transaction = self.transaction.lock();
        if self.close_token.is_cancelled() {
            return None;
        }
        transaction.last_tag += 1;
        let tag = transaction.last_tag;
        transaction.deliveries.insert(PendingSettlement {
            tag,
            delivery: unsettled,
            disposition: Disposition::Acknowledge,
        });
        Some(tag)
    }

    /// Removes an unsettled delivery, which the caller must then settle.
    pub(super) fn unregister_delivery(&self, tag: u64) -> Option<BackendDelivery> {
        Some(self.transaction.lock().deliveries.remove(tag)?.delivery)
    }

    pub(crate) fn count_unsettled_deliveries(&self) -> usize {
        self.transaction.lock().deliveries.len()
    }

    /// Retains the Unit-of-Order of a settled message while the application processes the message.
    /// Returns the delivery tag.
    pub(super) fn retain_order_unit(&self, unit_guard: BackendDelivery) -> u64 {
        let mut transaction = self.transaction.lock();
        transaction.last_tag += 1;
        let tag = transaction.last_tag;
        if !self.close_token.is_cancelled() {
            transaction.unit_guard = Some((tag, unit_guard));
            self.retains_order_unit.store(true, Ordering::Release);
        }
        tag
    }

    /// Releases the retained Unit-of-Order. With a `tag`, only if that delivery retains it.
    #[inline(always)]
    pub(super) fn release_order_unit(&self, tag: Option<u64>) {
        if self.retains_order_unit.load(Ordering::Acquire) {
            self.drop_order_unit_guard(tag);
        }
    }

    #[inline(never)]
    fn drop_order_unit_guard(&self, tag: Option<u64>) {
        let mut transaction = self.transaction.lock();
        let unit_guard = transaction
            .unit_guard
            .take_if(|(owner_tag, _)| tag.is_none_or(|tag| tag == *owner_tag));
        self.retains_order_unit.store(transaction.unit_guard.is_some(), Ordering::Release);
        drop(transaction);
        drop(unit_guard);
    }

    /// Settles one delivery immediately or, in a transacted session, at the commit. Returns `None`
    /// if the delivery was already settled or requeued.
    pub(super) fn settle_delivery(
        &self,
        tag: u64,
        disposition: Disposition,
        durability: Durability,
    ) -> Option<Confirmation> {
        let mut transaction = self.transaction.lock();
        if self.ack_mode == AckMode::Transacted {
            transaction.deliveries.get_mut(tag)?.disposition = disposition;
            return Some(Confirmation::Done);
        }
        let unsettled = transaction.deliveries.remove(tag)?.delivery;
        Some(self.settle_immediately(unsettled, disposition, durability))
    }

    /// Settles an unregistered delivery outside any transaction.
    #[inline]
    pub(crate) fn settle_immediately(
        &self,
        unsettled: BackendDelivery,
        disposition: Disposition,
        durability: Durability,
    ) -> Confirmation {
        let settlements = iter::once((unsettled, disposition));
        self.backend.commit_batch(&mut StagedSends::default(), settlements, durability)
    }

    /// Commits every staged send, and settles every delivery with its recorded disposition.
    pub(super) fn commit_all(&self, durability: Durability) -> Confirmation {
        self.commit_drained(&mut self.committing.lock(), durability, None)
    }

    /// Like [`commit_all`](Self::commit_all), but fails on a closed session. A transaction that
    /// closing has rolled back is therefore never reported as committed.
    pub(crate) fn commit_all_if_open(&self, durability: Durability) -> Result<Confirmation> {
        let mut committing = self.committing.lock();
        self.check_open()?;
        Ok(self.commit_drained(&mut committing, durability, None))
    }

    /// Moves the transaction into `committing` and ends it. With a `rollback_disposition`, the sends
    /// are discarded and every delivery gets that disposition.
    fn commit_drained(
        &self,
        committing: &mut TransactionState,
        durability: Durability,
        rollback_disposition: Option<Disposition>,
    ) -> Confirmation {
        let TransactionState { sends, deliveries, .. } = committing;
        let mut transaction = self.transaction.lock();
        mem::swap(sends, &mut transaction.sends);
        mem::swap(deliveries, &mut transaction.deliveries);
        // The lock makes an atomic increment unnecessary.
        let count = &self.ended_transaction_count;
        count.store(count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        drop(transaction);
        if rollback_disposition.is_some() {
            *sends = StagedSends::default();
        }
        let settlements = iter::from_fn(|| deliveries.pop_first()).map(|pending| {
            let disposition = rollback_disposition.clone().unwrap_or(pending.disposition);
            (pending.delivery, disposition)
        });
        self.backend.commit_batch(sends, settlements, durability)
    }

    /// Discards every staged send, and requeues every delivery as failed.
    pub(crate) fn roll_back(&self) -> Confirmation {
        self.roll_back_with(Disposition::Fail, Durability::OsBuffer)
    }

    /// Discards every staged send, and settles every delivery with `disposition`.
    pub(crate) fn roll_back_with(
        &self,
        disposition: Disposition,
        durability: Durability,
    ) -> Confirmation {
        self.commit_drained(&mut self.committing.lock(), durability, Some(disposition))
    }

    /// Requeues the deliveries in `scope` that are still unsettled.
    pub(super) fn requeue_deliveries(
        &self,
        scope: RequeueScope,
        disposition: Disposition,
    ) -> Confirmation {
        match scope {
            RequeueScope::Delivery(tag) => self
                .settle_delivery(tag, disposition, Durability::OsBuffer)
                .unwrap_or(Confirmation::Done),
            RequeueScope::Session => self.roll_back_with(disposition, Durability::OsBuffer),
        }
    }

    /// Unregisters the deliveries in `scope`, and requeues them after `delay`.
    pub(super) fn schedule_requeue(
        self: &Arc<Self>,
        scope: RequeueScope,
        disposition: Disposition,
        delay: Duration,
    ) -> RequeueSignal {
        let deliveries = match scope {
            RequeueScope::Delivery(tag) => Vec::from_iter(self.unregister_delivery(tag)),
            RequeueScope::Session => {
                let deliveries = &mut self.transaction.lock().deliveries;
                iter::from_fn(|| deliveries.pop_first()).map(|pending| pending.delivery).collect()
            }
        };
        self.delayed_requeues.schedule_requeue(self, deliveries, disposition, delay)
    }

    /// Returns a signal that completes after `delay`, or when the session or the broker closes.
    pub(super) fn start_delay(self: &Arc<Self>, delay: Duration) -> RequeueSignal {
        self.delayed_requeues.schedule_requeue(self, Vec::new(), Disposition::Release, delay)
    }

    /// Acknowledges a delivery as if it had been received with `settle_mode`. A returned guard only
    /// owns the message's unit. If this fails or is cancelled, the message is requeued uncounted.
    #[cfg(feature = "serde")]
    pub(crate) async fn acknowledge_automatically(
        &self,
        mut delivery: BackendDelivery,
        settle_mode: SettleMode,
        caller: Caller,
    ) -> Result<Option<BackendDelivery>> {
        match &mut delivery {
            BackendDelivery::Embedded(embedded) => {
                embedded.record_delivery(settle_mode, caller).await?
            }
            #[cfg(feature = "amqp")]
            BackendDelivery::Amqp(_) => {
                let unit_guard =
                    delivery.into_remote().acknowledge_automatically(settle_mode, caller);
                return Ok(unit_guard.map(|guard| BackendDelivery::Amqp(Box::new(guard))));
            }
        }
        Ok(Some(delivery))
    }

    /// Waits for [`ERROR_RETRY_DELAY`], or until `cancellation` is triggered. A task also stops
    /// waiting when the broker closes.
    pub(crate) async fn wait_after_error(&self, caller: Caller, cancellation: &CancellationToken) {
        let mut wait =
            Wait::with_timeout(caller, ERROR_RETRY_DELAY).with_cancellation(cancellation);
        let timers = self.connection.backend.timers();
        let _ = wait.poll_until_ready(timers, |_| Poll::<()>::Pending).await;
    }

    fn get_consumers(&self) -> Vec<Arc<dyn ChildHandle>> {
        self.consumers.lock().upgrade_all()
    }

    pub(super) fn unregister_consumer(&self, key: usize) {
        self.consumers.lock().remove(key);
        self.consumer_removed.notify_all();
    }

    /// Rolls back, closes the back end's session and unregisters from the connection.
    pub(super) fn finish_closing(&self) -> PendingClose {
        // The lock is held throughout, so that a second close returns only after the first.
        let mut key_guard = self.key.lock();
        let Some(key) = key_guard.take() else {
            return PendingClose::new();
        };
        self.release_order_unit(None);
        self.transaction.lock().is_closed = true;
        self.delayed_requeues.flush_requeues(&self.backend);
        let mut pending_close = vec![self.roll_back()];
        let cached_destination = self.cached_destination.lock().take();
        drop(cached_destination);
        pending_close.push(self.backend.close());
        pending_close.extend(self.connection.unregister_session(key));
        pending_close
    }
}

impl ChildHandle for SessionState {
    fn set_running(&self, is_running: bool) {
        for consumer in self.get_consumers() {
            consumer.set_running(is_running);
        }
    }

    fn pause_listeners(&self) {
        for consumer in self.get_consumers() {
            consumer.pause_listeners();
        }
    }

    fn wait_for_handler(&self) {
        self.handler_gate.wait_for_call();
    }

    fn stop_delivery(&self) -> PendingClose {
        self.handler_gate.shut_down();
        let consumers = self.get_consumers().into_iter();
        consumers.flat_map(|consumer| consumer.stop_delivery()).collect()
    }

    /// A running handler can use its session until it returns. A caller that is itself a listener
    /// cannot wait for that, so the running handler's thread finishes closing instead.
    fn close(&self) -> PendingClose {
        let mut pending_close = self.stop_delivery();
        self.wait_for_handler();
        self.close_token.cancel_waits();
        for consumer in self.get_consumers() {
            pending_close.extend(consumer.close());
        }
        self.consumer_removed
            .wait_while(&mut self.consumers.lock(), |consumers| consumers.has_dropping_child());
        if !self.handler_gate.try_defer_close() {
            pending_close.extend(self.finish_closing());
        }
        pending_close
    }
}

impl Drop for SessionState {
    fn drop(&mut self) {
        self.close();
    }
}
