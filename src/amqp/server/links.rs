//! The links of an open connection: attaching, polling and detaching.

use std::pin::Pin;
use std::sync::Arc;

use fe2o3_amqp_types::definitions::{Fields, Role, SenderSettleMode};
use fe2o3_amqp_types::messaging::{Outcome, Source, TargetArchetype};
use fe2o3_amqp_types::performatives::Attach;
use fe2o3_amqp_types::transaction::{Coordinator, TxnCapability};
use foldhash::HashMap;
use serde_amqp::primitives::Array;

use super::browser::BrowserLink;
use super::cleanup::{LinkCleanup, UndeletedTemporaries};
use super::client::RemoteClient;
use super::consumer::{ConsumerLink, ReceiverUpdate};
use super::identity::Action;
use super::mailbox::PollScheduler;
use super::producer::ProducerLink;
use super::responder::{Responder, Response};
use super::subscriptions::{DurableSubscription, open_receiver};
use super::terminus;
use super::transactions::ReturnedDelivery;
use crate::amqp::codec::capabilities::{DELAYED_DELIVERY, SHARED_SUBSCRIPTIONS};
use crate::amqp::codec::value::create_symbol_array;
use crate::amqp::protocol::conditions::encode_queue_name;
use crate::amqp::protocol::extensions::{self, ConsumerStatus, encode_disposition, get_bool_field};
use crate::amqp::protocol::{
    Delivery, FlowRequest, IncomingRange, LinkId, PayloadError, SessionId, create_attach,
};
use crate::broker::engine::{Durability, EngineSession};
use crate::error::{Error, Result};
use crate::message::Disposition;
use crate::names::{Destination, DestinationKind};
use crate::runtime::Caller;
use crate::settings::{ConsumerRequest, SubscriptionKind};

const COORDINATOR_CREDIT: u32 = 1000;
const TRANSACTION_CAPABILITIES: [TxnCapability; 3] = [
    TxnCapability::LocalTransactions,
    TxnCapability::MultiTxnsPerSsn,
    TxnCapability::MultiSsnsPerTxn,
];
const OUTCOMES: [&str; 4] =
    ["amqp:accepted:list", "amqp:rejected:list", "amqp:released:list", "amqp:modified:list"];

/// Finishes an operation on the event loop.
pub(super) type Continuation = Box<dyn FnOnce(&mut LinkTable, &mut Responder)>;
/// Work that must finish before the connection's next frame is decoded.
pub(super) type Operation = Pin<Box<dyn Future<Output = Continuation>>>;

enum LinkKind {
    Producer(ProducerLink),
    Coordinator,
    Consumer(ConsumerLink),
    Browser(BrowserLink),
    /// A link that names a durable subscription in order to delete it.
    Subscription,
}

struct ServerLink {
    session: SessionId,
    kind: LinkKind,
    scheduler: PollScheduler,
    resources: LinkResources,
}

/// What a link owns besides its kind's state.
#[derive(Default)]
struct LinkResources {
    /// Deleted with the link.
    temporary: Option<Destination>,
    /// Deleted if the link is closed, and retained if it is only detached.
    subscription: Option<DurableSubscription>,
    _engine_session: Option<Arc<EngineSession>>,
}

/// Why links end, which decides whether their unsettled deliveries count as failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DetachCause {
    /// The client has settled the messages that it processed. The others were only prefetched.
    Detached,
    /// Like `Detached`, and the link's durable subscription is deleted.
    Closed,
    /// The client may have failed because of one of its messages.
    Failed,
    /// The client may have seen its messages, but has not failed to process them.
    Shutdown,
}

impl DetachCause {
    fn get_disposition(self) -> Disposition {
        match self {
            Self::Detached | Self::Closed => Disposition::Release,
            Self::Failed => Disposition::Fail,
            Self::Shutdown => Disposition::Interrupt,
        }
    }
}

pub(super) struct LinkTable {
    links: HashMap<LinkId, ServerLink>,
    client: RemoteClient,
    scheduler: PollScheduler,
    undeleted_temporaries: UndeletedTemporaries,
    pub operation: Option<Operation>,
}

/// Attaching.
impl LinkTable {
    pub(super) fn new(client: RemoteClient, scheduler: PollScheduler) -> Self {
        Self {
            links: HashMap::default(),
            client,
            scheduler,
            undeleted_temporaries: UndeletedTemporaries::default(),
            operation: None,
        }
    }

    /// Runs `job` on the control executor and then `finish` on the event loop.
    fn run_blocking<T: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> T + Send + 'static,
        finish: impl FnOnce(&mut Self, &mut Responder, T) + 'static,
    ) {
        let context = self.client.context.clone();
        self.operation = Some(Box::pin(async move {
            let result = context.control_executor.run_job(Caller::Task, job).await;
            Box::new(move |links: &mut Self, responder: &mut Responder| {
                finish(links, responder, result)
            }) as Continuation
        }));
    }

    pub(super) fn handle_attach(
        &mut self,
        session: SessionId,
        link: LinkId,
        attach: Attach,
        responder: &mut Responder,
    ) {
        let mut request =
            LinkRequest { session, link, attach, resources: LinkResources::default() };
        let (count, limit) = (self.links.len() as u64, self.client.context.limits.links as u64);
        if count >= limit {
            let error = Error::LimitExceeded {
                what: "the connection's number of links",
                size: count + 1,
                limit,
            };
            self.finish_attach(request, Err(error), responder);
        } else if request.attach.role == Role::Sender {
            let result = self.open_target(&mut request);
            self.finish_attach(request, result, responder);
        } else if request.attach.source.is_none() {
            self.open_subscription(request, responder);
        } else {
            match self.resolve_source(&mut request) {
                Ok((session, consumer)) => self.open_source(request, session, consumer),
                Err(error) => self.finish_attach(request, Err(error), responder),
            }
        }
    }

    fn open_target(&mut self, request: &mut LinkRequest) -> Result<LinkKind> {
        let target = match request.attach.target.as_deref_mut() {
            Some(TargetArchetype::Target(target)) => target,
            Some(TargetArchetype::Coordinator(coordinator)) => {
                *coordinator = Coordinator::new(Array(TRANSACTION_CAPABILITIES.to_vec()));
                return Ok(LinkKind::Coordinator);
            }
            None => return Err(Error::IllegalState("the attach frame of a sender has no target")),
        };
        let destination = match &target.address {
            _ if target.dynamic => {
                let kind = terminus::get_dynamic_kind(&target.capabilities);
                let temporary = self.client.connection.create_temporary_destination(kind)?;
                target.address = Some(temporary.name().to_owned());
                Some(request.resources.temporary.insert(temporary).clone())
            }
            Some(address) => Some(terminus::parse_address(address, &target.capabilities)?),
            None => None,
        };
        ProducerLink::open(request.link, destination, &self.client).map(LinkKind::Producer)
    }

    /// Validates the source of `request`, and turns it into the source of the response.
    fn resolve_source(
        &mut self,
        request: &mut LinkRequest,
    ) -> Result<(EngineSession, ConsumerRequest)> {
        let (session, scoped_session) =
            self.client.get_consumer_session(request.session, &request.attach)?;
        request.resources._engine_session = Some(session);
        let mut source = request.attach.source.take().unwrap_or_default();
        let destination = match &source.address {
            _ if source.dynamic => {
                let kind = terminus::get_dynamic_kind(&source.capabilities);
                let temporary = self.client.connection.create_temporary_destination(kind)?;
                source.address = Some(temporary.name().to_owned());
                request.resources.temporary.insert(temporary).clone()
            }
            Some(address) => match terminus::parse_address(address, &source.capabilities)? {
                queue if terminus::has_temporary_name(&queue) => {
                    Destination::new_unchecked(DestinationKind::TemporaryQueue, queue.name())
                }
                destination => destination,
            },
            None => return Err(Error::IllegalState("the source of a receiver has no address")),
        };
        self.client.identity.check_permission(Action::Consume, &destination)?;
        let limits = &self.client.context.engine.validator.limits;
        let mut consumer =
            terminus::create_consumer_request(&request.attach, &mut source, destination, limits)?;
        let multiple_in_flight =
            get_bool_field(request.attach.properties.as_ref(), extensions::MULTIPLE_IN_FLIGHT);
        consumer.allows_multiple_in_flight =
            multiple_in_flight.unwrap_or(self.client.is_jms_client);
        source.outcomes = Some(create_symbol_array(OUTCOMES));
        source.default_outcome.get_or_insert_with(create_default_outcome);
        request.attach.source = Some(source);
        Ok((scoped_session, consumer))
    }

    fn open_source(
        &mut self,
        mut request: LinkRequest,
        session: EngineSession,
        consumer: ConsumerRequest,
    ) {
        let link = request.link;
        let is_presettled = request.attach.snd_settle_mode == SenderSettleMode::Settled;
        let source = request.attach.source.as_deref().cloned().unwrap_or_default();
        if terminus::is_browser_source(&source, &consumer.destination) {
            let open_browser =
                move || session.open_browser(&consumer.destination, consumer.selector);
            return self.run_blocking(open_browser, move |links, responder, browser| {
                let kind = browser.map(|browser| {
                    LinkKind::Browser(BrowserLink::new(link, browser, is_presettled))
                });
                links.finish_attach(request, kind, responder);
            });
        }
        let session = Arc::new(session);
        let identity = self.client.identity.clone();
        if let Some((SubscriptionKind::Durable | SubscriptionKind::SharedDurable, name)) =
            &consumer.subscription
        {
            request.resources.subscription =
                Some(DurableSubscription::new(&session, name, &identity));
        }
        let status = ConsumerStatus::from_properties(request.attach.properties.as_ref());
        let default_outcome = source.default_outcome.unwrap_or_else(create_default_outcome);
        let open = move || open_receiver(&session, &consumer, &identity);
        self.run_blocking(open, move |links, responder, receiver| {
            let kind = receiver.map(|receiver| {
                if status != Some(ConsumerStatus::NeverStarted) {
                    receiver.set_running(status != Some(ConsumerStatus::Stopped));
                }
                LinkKind::Consumer(ConsumerLink::new(
                    link,
                    receiver,
                    is_presettled,
                    default_outcome,
                ))
            });
            links.finish_attach(request, kind, responder);
        });
    }

    /// Handles a null source, with which a JMS client looks up a subscription to delete it.
    fn open_subscription(&mut self, mut request: LinkRequest, responder: &mut Responder) {
        let session = match self.client.get_consumer_session(request.session, &request.attach) {
            Ok((_, session)) => Arc::new(session),
            Err(error) => return self.finish_attach(request, Err(error), responder),
        };
        let name = terminus::get_subscription_name(&request.attach);
        let subscription = DurableSubscription::new(&session, name, &self.client.identity);
        request.resources.subscription = Some(subscription.clone());
        self.run_blocking(
            move || subscription.find_topic(),
            move |links, responder, topic| {
                let kind = topic.map(|topic| {
                    request.attach.source = Some(Box::new(Source::from(topic.name())));
                    LinkKind::Subscription
                });
                links.finish_attach(request, kind, responder);
            },
        );
    }

    fn finish_attach(
        &mut self,
        request: LinkRequest,
        kind: Result<LinkKind>,
        responder: &mut Responder,
    ) {
        let LinkRequest { session, link, attach, resources } = request;
        let kind = match kind {
            Ok(kind) => kind,
            Err(error) => {
                if let Some(temporary) = resources.temporary {
                    let mut cleanup = self.create_cleanup();
                    cleanup.temporaries.push(temporary);
                    self.spawn_cleanup(cleanup);
                }
                let error = responder.encode_error(&error);
                return responder.endpoint.reject_link(link, error);
            }
        };
        let mut response = Attach {
            snd_settle_mode: attach.snd_settle_mode,
            source: attach.source,
            target: attach.target,
            ..create_attach(attach.name, attach.role)
        };
        match &kind {
            LinkKind::Producer(_) | LinkKind::Coordinator => {
                response.max_message_size =
                    Some(self.client.context.get_max_message_bytes() as u64);
                response.offered_capabilities = Some(create_symbol_array([DELAYED_DELIVERY]));
            }
            _ => {
                response.rcv_settle_mode = attach.rcv_settle_mode;
                response.offered_capabilities = Some(create_symbol_array([SHARED_SUBSCRIPTIONS]));
            }
        }
        if let (LinkKind::Consumer(consumer), true) = (&kind, responder.has_extensions) {
            let name = encode_queue_name(consumer.receiver.queue_name());
            response.properties = Some(Fields::from_iter([(extensions::QUEUE_NAME.into(), name)]));
        }
        let scheduler = self.scheduler.create_for_link(link);
        self.links.insert(link, ServerLink { session, kind, scheduler, resources });
        match responder.endpoint.accept_link(link, response) {
            Ok(()) => self.poll_link(link, responder),
            Err(error) => self.fail_link(link, &error, responder),
        }
    }
}

fn create_default_outcome() -> Outcome {
    encode_disposition(&Disposition::Fail)
}

/// An attach frame that has not been responded to.
struct LinkRequest {
    session: SessionId,
    link: LinkId,
    attach: Attach,
    resources: LinkResources,
}

/// Transfers, flow control and dispositions.
impl LinkTable {
    /// Continues whatever the link waits for.
    pub(super) fn poll_link(&mut self, id: LinkId, responder: &mut Responder) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.scheduler.begin_poll();
        let (client, waker) = (&mut self.client, link.scheduler.waker());
        let mut result = Ok(());
        match &mut link.kind {
            LinkKind::Consumer(consumer) => {
                result = consumer.poll_deliveries(client, responder, waker)
            }
            LinkKind::Browser(browser) => {
                result = browser.poll_deliveries(client, responder, waker)
            }
            LinkKind::Producer(producer) => {
                producer.poll_sends(client, responder, waker);
                client.transactions.start_ready_commits(responder);
                self.restore_returned_deliveries();
            }
            LinkKind::Coordinator
                if responder.endpoint.get_credit(id) <= COORDINATOR_CREDIT / 2 =>
            {
                let request = FlowRequest { credit: COORDINATOR_CREDIT, ..FlowRequest::default() };
                responder.endpoint.send_flow(id, request);
            }
            LinkKind::Coordinator => {}
            LinkKind::Subscription => responder.endpoint.complete_drain(id),
        }
        if let Err(error) = result {
            self.fail_link(id, &error, responder);
        }
    }

    pub(super) fn handle_flow(
        &mut self,
        id: LinkId,
        properties: Option<&Fields>,
        responder: &mut Responder,
    ) {
        if let Some(status) = ConsumerStatus::from_properties(properties)
            && let Some(ServerLink { kind: LinkKind::Consumer(consumer), .. }) =
                self.links.get_mut(&id)
        {
            if status == ConsumerStatus::Closed {
                consumer.stop_delivery();
                let receiver = consumer.receiver.clone();
                self.run_blocking(move || receiver.close(), |_, _, ()| {});
            } else if status != ConsumerStatus::NeverStarted {
                consumer.receiver.set_running(status == ConsumerStatus::Started);
            }
        }
        self.poll_link(id, responder);
    }

    pub(super) fn handle_delivery(
        &mut self,
        id: LinkId,
        delivery: Delivery,
        responder: &mut Responder,
    ) {
        let Some(link) = self.links.get_mut(&id) else { return };
        match &mut link.kind {
            _ if delivery.payload == Err(PayloadError::Aborted) => {}
            LinkKind::Producer(producer) => {
                producer.handle_delivery(
                    delivery,
                    &mut self.client,
                    responder,
                    link.scheduler.waker(),
                );
                if producer.has_waiting_sends() {
                    return;
                }
            }
            _ => {
                let payload = delivery.payload.unwrap_or_default();
                self.client.transactions.handle_command(id, delivery.id, &payload, responder);
                self.apply_transaction_ends(responder);
            }
        }
        self.poll_link(id, responder);
    }

    /// Cancels the sends among `deliveries` that wait for capacity.
    pub(super) fn cancel_sends(
        &mut self,
        session: SessionId,
        deliveries: IncomingRange,
        responder: &mut Responder,
    ) {
        self.update_waiting_producers(
            responder,
            |producer_session, producer, client, responder| {
                if producer_session == session {
                    producer.cancel_sends(deliveries, client, responder);
                }
            },
        );
    }

    /// Calls `update` for each producer whose sends wait, and schedules a poll of the producer.
    fn update_waiting_producers(
        &mut self,
        responder: &mut Responder,
        update: impl Fn(SessionId, &mut ProducerLink, &mut RemoteClient, &mut Responder),
    ) {
        if !self.client.has_waiting_sends() {
            return;
        }
        for link in self.links.values_mut() {
            if let LinkKind::Producer(producer) = &mut link.kind
                && producer.has_waiting_sends()
            {
                update(link.session, producer, &mut self.client, responder);
                link.scheduler.waker().wake_by_ref();
            }
        }
    }

    fn find_consumer(&mut self, id: LinkId) -> Option<&mut ConsumerLink> {
        match &mut self.links.get_mut(&id)?.kind {
            LinkKind::Consumer(consumer) => Some(consumer),
            _ => None,
        }
    }

    /// Updates the links that took part in the transactions that have just ended.
    fn apply_transaction_ends(&mut self, responder: &mut Responder) {
        self.restore_returned_deliveries();
        self.update_waiting_producers(responder, |_, producer, client, responder| {
            producer.cancel_rolled_back_sends(client, responder);
        });
    }

    fn restore_returned_deliveries(&mut self) {
        for ReturnedDelivery { link, id, delivery } in
            std::mem::take(&mut self.client.transactions.returned_deliveries)
        {
            if let Some(consumer) = self.find_consumer(link) {
                consumer.restore_delivery(id, delivery);
            } else if let Some(delivery) = delivery {
                self.client
                    .settle_deliveries([(delivery.guard, Disposition::Fail)], Durability::Deferred);
            }
        }
    }

    pub(super) fn handle_disposition(
        &mut self,
        id: LinkId,
        update: ReceiverUpdate,
        responder: &mut Responder,
    ) {
        let Some(ServerLink { kind: LinkKind::Consumer(consumer), .. }) = self.links.get_mut(&id)
        else {
            // The outcome of a browsed message has no effect.
            let response = Response::Settlement { link: id, ids: update.deliveries.collect() };
            return responder.send_response(response, Ok(()));
        };
        if let Some(acknowledgement) = consumer.start_retaining_units(&update) {
            self.operation = Some(Box::pin(async move {
                let results = acknowledgement.await;
                Box::new(move |links: &mut Self, responder: &mut Responder| {
                    for (delivery_id, result) in results {
                        let result = result.map(|guard| {
                            if let Some(consumer) = links.find_consumer(id) {
                                consumer.retain_unit(delivery_id, guard);
                            }
                        });
                        let state = responder.create_outcome(&result).into();
                        responder.endpoint.update_outgoing(
                            id,
                            delivery_id,
                            Some(state),
                            result.is_err(),
                        );
                    }
                }) as Continuation
            }));
        } else if let Err(error) = consumer.handle_disposition(update, &mut self.client, responder)
        {
            self.fail_link(id, &error, responder);
        }
    }
}

/// Detaching.
impl LinkTable {
    pub(super) fn handle_detach(
        &mut self,
        id: LinkId,
        cause: DetachCause,
        is_closed: bool,
        responder: &mut Responder,
    ) {
        let cleanup = self.remove_links(vec![id], cause, responder);
        let release = move || cleanup.release_resources();
        self.run_blocking(release, move |_, responder, result| {
            let error = result.err().map(|error| responder.encode_error(&error));
            responder.endpoint.detach_link(id, is_closed, error);
        });
    }

    pub(super) fn handle_session_end(
        &mut self,
        session: SessionId,
        ids: Vec<LinkId>,
        cause: DetachCause,
        responder: &mut Responder,
    ) {
        self.client.remove_session(session);
        let cleanup = self.remove_links(ids, cause, responder);
        let release = move || cleanup.release_resources();
        self.run_blocking(release, move |_, responder, _| {
            responder.endpoint.end_session(session, None)
        });
    }

    /// Closes a link on the server's initiative.
    fn fail_link(&mut self, id: LinkId, error: &Error, responder: &mut Responder) {
        let cleanup = self.remove_links(vec![id], DetachCause::Failed, responder);
        self.spawn_cleanup(cleanup);
        let error = responder.encode_error(error);
        responder.endpoint.detach_link(id, true, Some(error));
    }

    /// Ends every link and the engine's connection, in the background.
    pub(super) fn close(mut self, cause: DetachCause, responder: &mut Responder) {
        let cleanup = self.remove_links(self.links.keys().copied().collect(), cause, responder);
        self.spawn_cleanup(cleanup);
    }

    fn create_cleanup(&self) -> LinkCleanup {
        LinkCleanup::new(&self.client.connection, &self.undeleted_temporaries)
    }

    /// Runs `cleanup` without pausing the connection. No frame could report its error.
    fn spawn_cleanup(&self, cleanup: LinkCleanup) {
        self.client.context.control_executor.spawn_job(move || _ = cleanup.release_resources());
    }

    /// Removes links and requeues their messages. Returns the part of the work that may block.
    fn remove_links(
        &mut self,
        ids: Vec<LinkId>,
        cause: DetachCause,
        responder: &mut Responder,
    ) -> LinkCleanup {
        let mut links: Vec<_> =
            ids.into_iter().filter_map(|id| self.links.remove_entry(&id)).collect();
        // Delivery stops first, so that no message returns to one of these links.
        for (id, link) in &mut links {
            match &mut link.kind {
                LinkKind::Consumer(consumer) => consumer.stop_delivery(),
                LinkKind::Coordinator => {
                    self.client.transactions.roll_back_coordinator(*id, responder)
                }
                _ => {}
            }
        }
        let mut cleanup = self.create_cleanup();
        for (_, ServerLink { kind, resources, .. }) in links {
            match kind {
                LinkKind::Producer(producer) => producer.close(&mut self.client, responder),
                LinkKind::Consumer(mut consumer) => {
                    consumer.requeue_deliveries(&cause.get_disposition(), &self.client);
                    cleanup.receivers.push(consumer.receiver.clone());
                }
                _ => {}
            }
            cleanup.temporaries.extend(resources.temporary);
            if cause == DetachCause::Closed {
                cleanup.subscriptions.extend(resources.subscription);
            }
        }
        self.client.transactions.start_ready_commits(responder);
        self.apply_transaction_ends(responder);
        cleanup
    }
}
