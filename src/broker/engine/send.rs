//! Reserving capacity for messages.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::task::Waker;

use super::admission::{Admission, CapacityRequest};
use super::batch::PendingEnqueue;
use super::lease::create_deleted_error;
use super::{
    Batch, Engine, EngineConnection, QueueLease, ReserveFailure, SendWaiter, ValidMessage,
};
use crate::broker::capacity::{
    CapacityCharge, MessageCharge, TransactionUsage, get_overhead_bytes,
};
use crate::broker::dispatch::{Entry, OrderingKeys, UnitInsertPosition, estimate_constraint_bytes};
use crate::broker::queue::{EnqueueHints, IngressGuard, QueueShared};
use crate::broker::routing::{LocalPublisher, TopicRoute};
use crate::error::Result;
use crate::message::Message;
use crate::names::Destination;
use crate::util::sync::RwLock;

/// The origin of a send, which decides its admission rules.
#[derive(Clone, Copy)]
pub(crate) enum SendKind<'a> {
    /// A send outside a transaction, which may become visible without a commit.
    Immediate,
    /// The same from a session that has unsettled deliveries. It may use the broker's headroom,
    /// because those deliveries may be settled only after it.
    Forwarded,
    /// A send in a transaction. The function adds the session's uncounted deliveries to a usage.
    Transacted(&'a dyn Fn(&mut TransactionUsage)),
    /// A dead letter or a redriven message.
    Move(&'a MoveOptions),
    #[cfg_attr(not(feature = "serde"), expect(dead_code))]
    Import,
}

impl SendKind<'_> {
    #[inline]
    pub(super) fn is_from_client(self) -> bool {
        !matches!(self, Self::Move(_) | Self::Import)
    }

    /// A redrive and an import never evict a message.
    #[inline]
    pub(super) fn may_evict(self) -> bool {
        self.is_from_client() || matches!(self, Self::Move(options) if !options.is_redrive())
    }
}

#[derive(Clone)]
pub(crate) struct MoveOptions {
    /// The stored message, whose body the move refers to.
    pub(in crate::broker) source_id: Option<NonZeroU64>,
    /// The queue to charge for a dead letter, or `None` for a redrive.
    pub(in crate::broker) dead_letter_origin: Option<Arc<QueueShared>>,
    pub(in crate::broker) unit_position: UnitInsertPosition,
    /// The move frees about as much as it adds, so the memory budget does not reject it.
    pub(in crate::broker) is_forced: bool,
}

impl MoveOptions {
    pub(super) fn is_redrive(&self) -> bool {
        self.dead_letter_origin.is_none()
    }
}

/// A message that was not reserved, and the cause.
type ReserveError = (ValidMessage, Box<ReserveFailure>);

/// The sending end of a queue or topic.
pub(crate) struct QueueSender(SenderRoute);

enum SenderRoute {
    Queue(QueueLease),
    Topic(TopicPublisher),
}

struct TopicPublisher {
    connection: Arc<EngineConnection>,
    topic: Destination,
    route: RwLock<TopicRoute>,
}

impl QueueSender {
    pub(in crate::broker) fn for_queue(queue: QueueLease) -> Self {
        Self(SenderRoute::Queue(queue))
    }

    pub(super) fn for_topic(
        connection: &Arc<EngineConnection>,
        topic: &Destination,
    ) -> Result<Self> {
        Ok(Self(SenderRoute::Topic(TopicPublisher {
            route: RwLock::new(find_route(&connection.engine, topic)?),
            connection: connection.clone(),
            topic: topic.clone(),
        })))
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Arc<Engine> {
        match &self.0 {
            SenderRoute::Queue(queue) => &queue.engine,
            SenderRoute::Topic(publisher) => &publisher.connection.engine,
        }
    }

    /// Reserves capacity for each message in every queue that it reaches, and adds it to `batch`.
    /// It stops at the first message that does not fit, and never waits.
    ///
    /// With a `waiter`, the capacity obtained so far is retained and the waker is woken when a
    /// retry may succeed. A [`SendKind::Immediate`] message that needs no commit is enqueued
    /// directly, and leaves `batch` empty.
    #[inline(always)]
    pub(crate) fn try_reserve_messages(
        &self,
        messages: impl IntoIterator<Item = ValidMessage>,
        kind: SendKind<'_>,
        batch: &mut Batch,
        mut waiter: Option<(&mut SendWaiter<'_>, &Waker)>,
    ) -> Result<(), ReserveError> {
        for ValidMessage(message) in messages {
            let waiter = waiter.as_mut().map(|(waiter, waker)| (&mut **waiter, *waker));
            match &self.0 {
                SenderRoute::Queue(queue) => {
                    reserve_in_queues(&queue.engine, message, &[queue], kind, batch, waiter)?;
                }
                SenderRoute::Topic(publisher) => {
                    publisher.reserve_message(message, kind, batch, waiter)?
                }
            }
        }
        Ok(())
    }

    /// Reserves a message that the broker moves. Such a move does not wait for capacity.
    pub(in crate::broker) fn reserve_moved_message(
        &self,
        message: Message,
        kind: SendKind<'_>,
        batch: &mut Batch,
    ) -> Result<()> {
        batch.bulk_bytes += message.get_allocated_bytes() as u64;
        let mut waiter = SendWaiter::new(self);
        let registration = Some((&mut waiter, Waker::noop()));
        self.try_reserve_messages([ValidMessage(message)], kind, batch, registration)
            .map_err(|(_, failure)| failure.into_error(self.engine()))
    }
}

#[inline(always)]
fn reserve_in_queues(
    engine: &Arc<Engine>,
    message: Message,
    queues: &[&Arc<QueueShared>],
    kind: SendKind<'_>,
    batch: &mut Batch,
    mut waiter: Option<(&mut SendWaiter<'_>, &Waker)>,
) -> Result<(), ReserveError> {
    let Some((last_queue, other_queues)) = queues.split_last() else {
        return Ok(());
    };
    let mut hints =
        EnqueueHints { has_ordering_keys: message.has_routing_keys(), deliver_at_nanos: None };
    if let delay_nanos @ 1.. = message.get_delay_nanos() {
        let deadline_nanos = engine.clock.get_deadline_after_nanos(delay_nanos);
        hints.deliver_at_nanos = Some(match &mut waiter {
            Some((waiter, _)) => *waiter.deliver_at_nanos.get_or_insert(deadline_nanos),
            None => deadline_nanos,
        });
    }
    let checks_duplicate_key =
        hints.has_ordering_keys && kind.is_from_client() && message.duplicate_key().is_some();
    let is_stored = queues.iter().any(|queue| queue.stores_message(&message));
    let last_value_queue = queues.iter().find(|queue| queue.is_last_value_queue());
    let is_direct = matches!(kind, SendKind::Immediate | SendKind::Forwarded)
        && !(is_stored || checks_duplicate_key || last_value_queue.is_some())
        && batch.is_empty();
    let charge = compute_charge(
        &message,
        last_value_queue.unwrap_or(last_queue),
        queues.len(),
        hints,
        kind,
        is_stored,
    );

    // Fast path: reserving capacity that is already reported locks only the ingress buffers.
    let mut reserved_count = 0;
    if waiter.is_none()
        && !(is_stored
            && engine.journal.get().is_some_and(|journal| !journal.store.has_unlimited_space()))
    {
        for queue in queues {
            let mut ingress = queue.lock_ingress();
            if !ingress.try_reserve_known_capacity(charge.get_copy_charge(reserved_count)) {
                break;
            }
            if is_direct && queues.len() == 1 {
                enqueue_directly(engine, queue, ingress, create_entry(message, charge), hints);
                return Ok(());
            }
            reserved_count += 1;
        }
    }
    let mut admission = Admission::default();
    if reserved_count < queues.len() {
        for (index, queue) in queues[..reserved_count].iter().enumerate() {
            engine.release_capacity(queue, charge.get_copy_charge(index));
        }
        match (CapacityRequest { engine, message: &message, charge, queues, kind })
            .reserve_capacity(batch, waiter)
        {
            Ok(granted) => admission = granted,
            Err(failure) => return Err(create_reserve_error(message, failure)),
        }
    }
    if charge.to_entry_charge().has_shared_body() {
        message.content().set_queued_copy_count(queues.len() as u32);
    }

    if is_direct && !admission.needs_eviction {
        let entry = create_entry(message, charge);
        for queue in other_queues {
            enqueue_directly(engine, queue, queue.lock_ingress(), entry.clone(), hints);
        }
        enqueue_directly(engine, last_queue, last_queue.lock_ingress(), entry, hints);
        return Ok(());
    }
    let move_options = if let SendKind::Move(options) = kind { Some(options) } else { None };
    let mut add_copy = |index, queue: &Arc<QueueShared>, message: Message| {
        let enqueue = PendingEnqueue {
            queue: queue.clone(),
            unit_reservation: message.unit_of_order().map(|unit| {
                let position =
                    move_options.map_or(UnitInsertPosition::Back, |options| options.unit_position);
                engine.drain_and_update_queue(queue, |state| {
                    state.backlog.reserve_unit_position(unit, position)
                })
            }),
            hints,
            move_options: move_options.cloned().map(Box::new),
            overhead_bytes: charge.overhead_bytes,
            budget_bytes: charge.get_copy_charge(index).budget_bytes as u32,
            disk_bytes: std::mem::take(&mut admission.disk_bytes),
            is_stored: queue.stores_message(&message),
            is_retry: false,
            checks_duplicate_key,
            may_evict: kind.may_evict(),
            exceeds_broker_limit: admission.exceeds_broker_limit,
            entry: create_entry(message, charge),
        };
        batch.push_enqueue(engine, enqueue);
    };
    for (index, queue) in other_queues.iter().enumerate() {
        add_copy(index, queue, message.clone());
    }
    add_copy(other_queues.len(), last_queue, message);
    Ok(())
}

#[inline(always)]
fn create_entry(message: Message, charge: MessageCharge) -> Entry {
    Entry { charge: charge.to_entry_charge(), ..Entry::new(message) }
}

/// Each copy is charged for the constraints that it has in `queue`.
#[inline(always)]
fn compute_charge(
    message: &Message,
    queue: &QueueShared,
    copy_count: usize,
    hints: EnqueueHints,
    kind: SendKind<'_>,
    is_stored: bool,
) -> MessageCharge {
    let is_scheduled = hints.deliver_at_nanos.is_some();
    let has_expiry = message.expiration_millis() != 0;
    let constraint_bytes = if hints.has_ordering_keys || queue.is_last_value_queue() {
        estimate_constraint_bytes(
            &OrderingKeys::from_message(message, &queue.policy),
            is_scheduled,
            has_expiry,
        )
    } else {
        estimate_constraint_bytes(&OrderingKeys::default(), is_scheduled, has_expiry)
    };
    let is_reference =
        is_stored && matches!(kind, SendKind::Move(options) if options.source_id.is_some());
    MessageCharge::new(
        (!is_reference).then_some(message),
        get_overhead_bytes(is_stored, constraint_bytes),
        copy_count,
    )
}

/// Makes an entry whose capacity is reserved visible without a commit.
#[inline(always)]
fn enqueue_directly(
    engine: &Arc<Engine>,
    queue: &Arc<QueueShared>,
    mut ingress: IngressGuard<'_>,
    entry: Entry,
    hints: EnqueueHints,
) {
    if ingress.is_closed() {
        drop(ingress);
        return engine.release_capacity(queue, CapacityCharge::release_entry(&entry));
    }
    ingress.push_entry(entry, hints);
    if ingress.publish_entries() {
        engine.drain_and_update_queue(queue, |_| ());
    }
}

#[cold]
fn create_reserve_error(message: Message, failure: ReserveFailure) -> ReserveError {
    (ValidMessage(message), Box::new(failure))
}

impl TopicPublisher {
    #[inline(never)]
    fn reserve_message(
        &self,
        message: Message,
        kind: SendKind<'_>,
        batch: &mut Batch,
        waiter: Option<(&mut SendWaiter<'_>, &Waker)>,
    ) -> Result<(), ReserveError> {
        let engine = &self.connection.engine;
        let Some((waiter, waker)) = waiter else {
            return self.with_matched_queues(message, |message, queues| {
                reserve_in_queues(engine, message, queues, kind, batch, None)
            });
        };
        let matched_queues = match waiter.matched_queues.take() {
            Some(queues) => queues,
            None => self.with_matched_queues(message.clone(), |_, queues| {
                // Publishers that wait for queues in one order cannot deadlock on each other's capacity.
                let mut queues: Vec<_> = queues.iter().copied().cloned().collect();
                queues.sort_unstable_by_key(|queue| queue.id);
                Ok(queues)
            })?,
        };
        let queues: Vec<_> = matched_queues.iter().collect();
        let result =
            reserve_in_queues(engine, message, &queues, kind, batch, Some((&mut *waiter, waker)));
        waiter.matched_queues = result.is_err().then_some(matched_queues);
        result
    }

    #[inline(always)]
    fn with_matched_queues<R>(
        &self,
        message: Message,
        operation: impl FnOnce(Message, &[&Arc<QueueShared>]) -> Result<R, ReserveError>,
    ) -> Result<R, ReserveError> {
        let connection = &*self.connection;
        let mut route = self.route.read();
        if !connection.engine.topics.is_route_current(&route) {
            drop(route);
            // Looked up under the write lock, so that an older route never replaces a newer one.
            let mut stale_route = self.route.write();
            match find_route(&connection.engine, &self.topic) {
                Ok(current_route) => *stale_route = current_route,
                Err(error) => return Err(create_reserve_error(message, error.into())),
            }
            drop(stale_route);
            route = self.route.read();
        }
        let is_own_publisher = |publisher: &LocalPublisher| match publisher {
            LocalPublisher::ConnectionId(id) => *id == connection.id,
            LocalPublisher::ClientId(id) => connection.client_id.as_ref() == Some(id),
        };
        route.with_matched_queues(message, is_own_publisher, operation)
    }
}

fn find_route(engine: &Engine, topic: &Destination) -> Result<TopicRoute> {
    // Looked up first, so that a deletion after the check below makes this route stale.
    let route = engine.topics.find_route(topic);
    engine.check_open()?;
    if topic.is_temporary() && !engine.connections.lock().temporary_owners.contains_key(topic) {
        return Err(create_deleted_error(topic));
    }
    Ok(route)
}
