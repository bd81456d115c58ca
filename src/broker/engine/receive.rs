//! Dequeuing messages.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::delivery::{ConsumerRegistration, InFlightEntry};
use super::receive_spinner::ReceiveSpinner;
use super::{Batch, Event, QueueLease, UnsettledDelivery};
use super::{Durability, SettleMode};
use crate::broker::capacity::ResourceUsage;
use crate::broker::dispatch::{ConsumerConfig, ConsumerStatus, Entry, EntryPosition, NextEntry};
use crate::broker::persistence::convert_to_entry_id;
use crate::broker::queue::{DetachedRole, QueueState, ReceiverKey, ReceiverList};
use crate::error::{Error, Handle, Result};
use crate::message::{DeliveryInfo, Disposition, Message};
use crate::names::QueueName;
use crate::runtime::Caller;
use crate::selector::Selector;
use crate::util::sync::Mutex;

/// The memory beyond the cache for the bodies of stored messages on their last delivery.
const MAX_RETAINED_BODY_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PollMode {
    /// [`TryDequeueError::Empty`] is exact.
    Immediate,
    /// The caller spins after `Empty`, so the queue may report it to let a batch accumulate.
    Batching,
    /// Like `Immediate`, but stored messages are dequeued too. The caller must load them.
    IncludingStored,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TryDequeueError {
    Empty,
    Closed,
    /// The lock was released with expiries or selector evaluation outstanding. Retry immediately.
    Incomplete,
    /// The result depends on the disk or the network.
    WouldBlock,
}

/// A message, with a guard unless it is settled. The message of a stored entry may have no content.
type ReceivedMessage = (Message, Option<UnsettledDelivery>);

/// One caller's entry among a queue's waiters. Pass it to [`QueueReceiver::unregister_waiter`].
#[derive(Default)]
pub(crate) struct ReceiveWaiter {
    id: Option<ReceiverKey>,
    is_observer: bool,
}

impl ReceiveWaiter {
    /// Creates a waiter that is woken for messages, but is not expected to receive them.
    pub(crate) fn new_observer() -> Self {
        Self { id: None, is_observer: true }
    }

    fn get_list<'a>(&self, state: &'a mut QueueState) -> &'a mut ReceiverList {
        if self.is_observer { &mut state.observers } else { &mut state.receivers }
    }

    #[inline]
    fn unregister(&mut self, state: &mut QueueState) {
        if self.id.is_some() {
            self.get_list(state).unregister_waiter(&mut self.id);
        }
    }
}

/// One consumer of one queue.
pub(crate) struct QueueReceiver {
    consumer: Arc<ConsumerRegistration>,
    selector: Option<Selector>,
    /// `None` once the receiver is closed.
    lease: Mutex<Option<QueueLease>>,
    spinner: ReceiveSpinner,
}

impl QueueReceiver {
    pub(super) fn new(queue: QueueLease, config: ConsumerConfig) -> Self {
        Self {
            selector: config.selector.clone(),
            consumer: Arc::new(ConsumerRegistration {
                engine: queue.engine.clone(),
                queue: Arc::clone(&queue),
                id: queue.update_state(|state| state.backlog.add_consumer(config)),
            }),
            spinner: ReceiveSpinner::new(queue.destination.is_topic()),
            lease: Mutex::new(Some(queue)),
        }
    }

    pub(crate) fn queue_name(&self) -> &QueueName {
        &self.consumer.queue.name
    }

    #[inline(always)]
    fn update_state<R>(&self, update: impl FnOnce(&mut QueueState) -> R) -> R {
        self.consumer.engine.update_queue(&self.consumer.queue, update)
    }

    pub(crate) fn set_running(&self, is_running: bool) {
        let status = if is_running { ConsumerStatus::Started } else { ConsumerStatus::Stopped };
        self.update_state(|state| state.backlog.set_consumer_status(self.consumer.id, status));
    }

    /// Wakes and fails its receives. Its deliveries can still be settled.
    pub(crate) fn close(&self) {
        // Held throughout, so that a second call returns only when the first has finished.
        let mut lease = self.lease.lock();
        let Some(queue) = lease.take() else { return };
        self.update_state(|state| {
            state.backlog.set_consumer_status(self.consumer.id, ConsumerStatus::Closed);
            state.wake_consumers(Some(self.consumer.id));
        });
        if queue.destination.is_topic() {
            queue.engine.leave_subscription(&queue);
        }
    }

    /// Dequeues from 1 to `max_count` entries under one lock. It never waits and does no I/O.
    /// `output` runs under the lock, so it must only store its argument.
    #[inline(always)]
    pub(crate) fn try_dequeue_entries(
        &self,
        max_count: usize,
        settle_mode: SettleMode,
        poll_mode: PollMode,
        waiter: &mut ReceiveWaiter,
        mut output: impl FnMut(ReceivedMessage),
    ) -> Result<(), TryDequeueError> {
        self.update_state(
            #[inline(always)]
            |state| {
                for index in 0..max_count {
                    match self.dequeue_entry(state, settle_mode, poll_mode) {
                        Ok(entry) => output(entry),
                        Err(error) if index == 0 => return Err(error),
                        Err(_) => break,
                    }
                }
                waiter.unregister(state);
                Ok(())
            },
        )
    }

    #[inline(always)]
    fn dequeue_entry(
        &self,
        state: &mut QueueState,
        settle_mode: SettleMode,
        poll_mode: PollMode,
    ) -> Result<ReceivedMessage, TryDequeueError> {
        let ConsumerRegistration { engine, queue, id } = &*self.consumer;
        let can_settle = settle_mode != SettleMode::Explicit && !queue.policy.force_redelivery;
        if can_settle
            && state.backlog.allows_direct_dequeue(*id)
            && !state.is_closed
            && !self.spinner.is_streaming()
            && queue.has_buffered_entries()
            && let Some(entry) = queue.take_single_entry(state)
        {
            return Ok(acknowledge_entry(state, entry));
        }
        let position = self.find_next_entry(state, poll_mode)?;
        let is_stored = queue.is_durable
            && state.backlog.peek_entry(position).is_some_and(|entry| entry.store_id.is_some());
        if is_stored && poll_mode != PollMode::IncludingStored {
            return Err(TryDequeueError::WouldBlock);
        }
        if can_settle
            && !is_stored
            && let Some(entry) = state.backlog.dequeue_and_settle_entry(*id, position)
        {
            return Ok(acknowledge_entry(state, entry));
        }
        let (entry, token) = (state.backlog)
            .dequeue_entry(*id, position, || engine.clock.get_coarse_millis())
            .ok_or(TryDequeueError::Incomplete)?;
        let message = entry.clone().into_message();
        let is_acknowledged = !is_stored && settle_mode != SettleMode::Explicit;
        let role = if is_acknowledged && can_settle {
            DetachedRole::Acknowledged
        } else {
            DetachedRole::InFlight(token)
        };
        let mut resident_bytes = entry.charge.bytes;
        if let Some(store_id) = entry.store_id {
            resident_bytes = resident_bytes
                .saturating_add(ResourceUsage::estimate_resident_bytes(entry.size) as u32);
            if queue.is_last_value_queue() {
                state.stored_in_flight.insert(token, store_id);
            }
        }
        let in_flight = InFlightEntry {
            consumer: self.consumer.clone(),
            store_id: entry.store_id,
            token,
            delivery_count: entry.delivery_count,
            resident_bytes,
            is_acknowledged,
            owns_unit: state.backlog.locks_unit(token),
            key: state.detached.insert(entry, role),
        };
        Ok((message, Some(UnsettledDelivery(Some(in_flight)))))
    }

    /// Finds what this consumer would receive. The ingress buffer is drained only if that could
    /// change the result.
    #[inline(always)]
    fn find_next_entry(
        &self,
        state: &mut QueueState,
        poll_mode: PollMode,
    ) -> Result<EntryPosition, TryDequeueError> {
        let ConsumerRegistration { engine, queue, id } = &*self.consumer;
        if state.is_closed || state.backlog.get_consumer_status(*id) == ConsumerStatus::Closed {
            return Err(TryDequeueError::Closed);
        }
        let is_batching = poll_mode == PollMode::Batching && self.spinner.is_streaming();
        let mut has_drained = false;
        let result = loop {
            if !queue.process_deadlines(state) {
                // A live message that precedes many expired ones need not wait for their removal.
                queue.drain_ingress(state);
                break state.backlog.find_next_unexpired_entry(*id, engine.clock.get_unix_millis());
            }
            let result = state.backlog.find_next_entry(*id);
            let needs_drain = match &result {
                NextEntry::Found(position) => {
                    queue.get_first_buffered_priority_index()
                        < position.sort_key.get_priority_index()
                }
                NextEntry::Empty => !is_batching && queue.has_buffered_entries(),
                NextEntry::Incomplete | NextEntry::NeedsDiskRead => false,
            };
            if has_drained || !needs_drain {
                break result;
            }
            self.spinner.record_batch(queue.drain_ingress(state));
            has_drained = true;
        };
        match result {
            NextEntry::Found(position) => Ok(position),
            NextEntry::Empty => Err(TryDequeueError::Empty),
            NextEntry::Incomplete => Err(TryDequeueError::Incomplete),
            NextEntry::NeedsDiskRead => Err(TryDequeueError::WouldBlock),
        }
    }

    /// Dequeues a batch of one. The guard is omitted if the message is settled and owns no unit.
    #[inline(always)]
    pub(crate) fn try_dequeue_message(
        &self,
        settle_mode: SettleMode,
        poll_mode: PollMode,
        waiter: &mut ReceiveWaiter,
    ) -> Result<ReceivedMessage, TryDequeueError> {
        let mut message = None;
        let mut delivery = None;
        self.try_dequeue_entries(1, settle_mode, poll_mode, waiter, |dequeued| {
            message = Some(dequeued.0);
            delivery = dequeued.1;
        })?;
        Ok((message.ok_or(TryDequeueError::Empty)?, delivery.and_then(retain_if_needed)))
    }

    /// Dequeues one message if there is one now. It waits for nothing but the disk. If it fails or
    /// is cancelled, the message is requeued with its delivery count unchanged.
    pub(crate) async fn dequeue_message(
        &self,
        settle_mode: SettleMode,
        waiter: &mut ReceiveWaiter,
        caller: Caller,
    ) -> Result<Option<ReceivedMessage>> {
        let (mut message, mut delivery) = loop {
            match self.try_dequeue_message(settle_mode, PollMode::IncludingStored, waiter) {
                Ok((message, None)) => return Ok(Some((message, None))),
                Ok((message, Some(delivery))) => break (message, delivery),
                Err(TryDequeueError::Empty) => return Ok(None),
                Err(TryDequeueError::Incomplete) => {}
                Err(TryDequeueError::WouldBlock) => {
                    Box::pin(self.evaluate_stored_messages(caller)).await?
                }
                Err(TryDequeueError::Closed) => {
                    self.consumer.engine.check_open()?;
                    return Err(Error::Closed(Handle::Consumer));
                }
            }
        };
        if !message.content().is_present() {
            message = match self.load_message(delivery.in_flight_mut(), caller).await {
                Ok(message) => message,
                Err(error) => return Err(self.handle_load_error(delivery, error)),
            };
        }
        delivery.record_delivery(settle_mode, caller).await?;
        Ok(Some((message, retain_if_needed(delivery))))
    }

    #[inline]
    async fn load_message(&self, in_flight: &InFlightEntry, caller: Caller) -> Result<Message> {
        let ConsumerRegistration { engine, queue, .. } = &*self.consumer;
        let (journal, store_id) = (engine.get_journal(), in_flight.store_id);
        let read_buffered = |id: NonZeroU64| {
            journal.read_buffered_message(convert_to_entry_id(id), &queue.destination)
        };
        let mut message = match store_id.and_then(read_buffered) {
            Some(message) => message,
            None => {
                let (engine, queue) = (engine.clone(), queue.clone());
                journal
                    .run_io(caller, move || engine.read_or_quarantine_message(&queue, store_id))
                    .await?
            }
        };
        *message.delivery_info_mut() = DeliveryInfo::from_count(in_flight.delivery_count);
        if queue.policy.is_last_delivery(in_flight.delivery_count) {
            // A failure makes the message a dead letter, which then needs no second read.
            let mut state = queue.state.lock();
            let entry = &mut state.detached.get_mut(in_flight.key).entry;
            entry.content = message.content().clone();
            journal.cache.admit_body(entry, MAX_RETAINED_BODY_BYTES);
        }
        Ok(message)
    }

    /// Removes a corrupt message from its queue, and requeues any other.
    #[cold]
    fn handle_load_error(&self, mut delivery: UnsettledDelivery, error: Error) -> Error {
        if error.is_message_corruption()
            && let Some(in_flight) = delivery.0.take()
        {
            let engine = &self.consumer.engine;
            engine.events.emit_event(|| Event::Problem(error.clone()));
            let mut batch = Batch::default();
            let settlement = in_flight.into_settlement(Disposition::Acknowledge);
            batch.settlements.push_mut(settlement).mark_corrupt();
            engine.commit_batch(&mut batch, [], Durability::Deferred);
        }
        error
    }

    /// Evaluates the selector on messages whose bodies are only on disk, outside the queue's lock.
    async fn evaluate_stored_messages(&self, caller: Caller) -> Result<()> {
        let ConsumerRegistration { engine, queue, id } = &*self.consumer;
        let (Some(journal), Some(selector)) = (engine.journal.get(), self.selector.clone()) else {
            return Ok(());
        };
        let entries = self.update_state(|state| state.backlog.collect_unevaluated_entries(*id));
        let (engine, queue) = (engine.clone(), queue.clone());
        let evaluate_entry = move |entry: Entry| match engine.read_message(&queue, &entry) {
            Ok(message) => Ok((message.is_some_and(|message| selector.matches(&message)), entry)),
            // Dequeuing a corrupt message reports and quarantines it.
            Err(error) if error.is_message_corruption() => Ok((true, entry)),
            Err(error) => Err(error),
        };
        let job = move || entries.into_iter().map(evaluate_entry).collect::<Result<Vec<_>>>();
        let results = journal.run_io(caller, job).await?;
        self.update_state(|state| {
            for (is_match, entry) in &results {
                state.backlog.record_selector_result(*id, entry, *is_match);
            }
        });
        Ok(())
    }

    /// Returns `Ready` when a dequeue would not report `Empty`. Until then `waker` is registered.
    pub(crate) fn poll_ready(&self, waiter: &mut ReceiveWaiter, waker: &Waker) -> Poll<()> {
        let is_empty = |state: &mut QueueState| {
            matches!(self.find_next_entry(state, PollMode::Immediate), Err(TryDequeueError::Empty))
        };
        let consumer_id = self.consumer.id;
        self.update_state(|state| {
            if is_empty(state) {
                // Draining tells senders of the waiter under their lock, so none can miss it.
                waiter.get_list(state).register_waiter(&mut waiter.id, consumer_id, Some(waker));
                if self.consumer.queue.drain_ingress(state) == 0 || is_empty(state) {
                    return Poll::Pending;
                }
            }
            if waiter.id.is_some() {
                waiter.get_list(state).register_waiter(&mut waiter.id, consumer_id, None);
            }
            Poll::Ready(())
        })
    }

    /// Removes `waiter`, and passes an unused wake-up to the next.
    #[inline]
    pub(crate) fn unregister_waiter(&self, waiter: &mut ReceiveWaiter) {
        if waiter.id.is_some() {
            self.update_state(|state| waiter.unregister(state));
        }
    }

    /// Like `unregister_waiter`, but `waiter` retains its arrival sequence for its next wait.
    #[cfg(feature = "server")]
    pub(crate) fn suspend_waiter(&self, waiter: &mut ReceiveWaiter) {
        let id = waiter.id;
        self.unregister_waiter(waiter);
        waiter.id = id;
    }

    /// For a thread that found the queue empty: spins, and returns whether a message has arrived.
    #[inline]
    pub(crate) fn spin_until_ready(&self) -> bool {
        self.spinner.spin_until_ready(&self.consumer.queue)
    }
}

impl Drop for QueueReceiver {
    fn drop(&mut self) {
        self.close();
    }
}

#[inline(always)]
fn acknowledge_entry(state: &mut QueueState, mut entry: Entry) -> ReceivedMessage {
    entry.increment_delivery_count();
    state.counts.acknowledged += 1;
    state.record_removal(&entry);
    (entry.into_message(), None)
}

/// Drops, and thereby settles, an acknowledged delivery that owns no unit.
#[inline(always)]
fn retain_if_needed(mut delivery: UnsettledDelivery) -> Option<UnsettledDelivery> {
    let in_flight = delivery.in_flight_mut();
    (!in_flight.is_acknowledged || in_flight.owns_unit).then_some(delivery)
}
