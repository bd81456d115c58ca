//! Opens, advances and closes the links of a connection, and routes events to them.

use std::collections::{HashMap, VecDeque};

use fe2o3_amqp_types::definitions::{self, AmqpError};
use fe2o3_amqp_types::messaging::DeliveryState;
use fe2o3_amqp_types::transaction::{TransactionId, TransactionalState};

use super::context::{ConnectionContext, Effects};
use super::errors::create_lost_deliveries_error;
use super::link::{ClientLink, DetachMode, LinkKind, LinkState};
use super::link_table::{LinkKey, LinkTable};
use super::responses::SettlementKind;
use super::sender::{SendRequest, SendResult};
use super::terminus::Terminus;
use super::unconfirmed::{LinkResult, OperationResult};
use crate::amqp::codec::capabilities::Product;
use crate::amqp::codec::errors::{create_malformed_error, has_condition, map_remote_error};
use crate::amqp::codec::outcome::Outcome;
use crate::amqp::protocol::extensions::{ConsumerStatus, create_retain_unit_outcome};
use crate::amqp::protocol::{Event, LinkId, SessionId};
use crate::broker::engine::Durability;
use crate::error::{Error, Handle};
use crate::names::Destination;

/// Unused sender links are cached, so that a send without a producer rarely needs an attach.
const MAX_IDLE_SENDER_LINKS: usize = 64;

/// Identifies one delivery on one attachment of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeliveryKey {
    pub(super) link: LinkKey,
    pub(super) generation: u32,
    pub(super) delivery_id: u32,
}

#[derive(Default)]
pub(crate) struct LinkManager {
    pub(super) links: LinkTable,
    pub(super) context: ConnectionContext,
    pub effects: Effects,
    last_serial: u64,
    keys_by_session: foldhash::HashMap<SessionId, LinkKey>,
    keys_by_link: foldhash::HashMap<LinkId, LinkKey>,
    /// The sender link of each owner and destination, shared by their producers.
    senders: HashMap<(Option<u64>, Destination), LinkKey>,
    idle_senders: VecDeque<LinkKey>,
    /// Closed consumers whose links may still be attached.
    closing_links: Vec<LinkKey>,
    /// Maps each fence link, attached only to get a response, to the consumer that waits for it.
    fences: HashMap<LinkKey, LinkKey>,
    /// This connection's temporary destinations, keyed by their original names.
    pub(super) temporaries: HashMap<Destination, LinkKey>,
}

impl LinkManager {
    /// Returns the broker's current name for `destination`, or `None` while it is being recreated.
    pub(super) fn resolve_name<'a>(
        &'a self,
        destination: &'a Destination,
    ) -> Option<&'a Destination> {
        if !destination.is_temporary() {
            return Some(destination);
        }
        let id = self.temporaries.get(destination);
        match id.and_then(|id| self.links.get(*id)) {
            Some(link) if link.failure.is_none() => link.node.as_ref(),
            _ => Some(destination),
        }
    }

    /// `owner` is the session that must not share a sender link with other sessions.
    pub(super) fn open(&mut self, terminus: Terminus, owner: Option<u64>) -> (LinkKey, LinkResult) {
        let sender_key = match &terminus {
            Terminus::Target(destination) => Some((owner, destination.clone())),
            _ => None,
        };
        if let Some(&id) = sender_key.as_ref().and_then(|key| self.senders.get(key))
            && let Some(link) = self.links.get_mut(id).filter(|link| link.failure.is_none())
        {
            link.reference_count += 1;
            let opened = link.opened.clone();
            self.idle_senders.retain(|idle_id| *idle_id != id);
            return (id, opened);
        }
        self.last_serial += 1;
        let id = LinkKey { index: self.links.table.vacant_key(), serial: self.last_serial };
        self.senders.extend(sender_key.map(|key| (key, id)));
        let mut link = ClientLink::new(id.serial, terminus);
        link.owner = owner;
        let opened = link.opened.clone();
        self.links.table.insert(link);
        self.advance(id);
        (id, opened)
    }

    /// Cancels the sends of a closed session that wait for capacity, and closes its sender links.
    pub(crate) fn close_owned_senders(&mut self, owner: u64) {
        let owned = self.senders.extract_if(|(link_owner, _), _| *link_owner == Some(owner));
        for id in owned.map(|(_, id)| id).collect::<Vec<_>>() {
            if let Some(sender) = self.links.get_sender_mut(id) {
                sender.on_session_closed(&mut self.effects);
            }
            self.idle_senders.retain(|idle_id| *idle_id != id);
            self.close(id, DetachMode::Detach);
        }
    }

    /// Drops one reference to a link. An unreferenced link is closed or cached as an idle sender.
    pub(crate) fn release(&mut self, id: LinkKey) {
        let Some(link) = self.links.get_mut(id) else { return };
        link.reference_count -= 1;
        if link.reference_count > 0 {
            return;
        }
        if !matches!(link.terminus, Terminus::Target(_))
            || link.failure.is_some()
            || link.detach_mode.is_some()
        {
            self.close(id, DetachMode::Detach);
            return;
        }
        self.idle_senders.push_back(id);
        if self.idle_senders.len() > MAX_IDLE_SENDER_LINKS
            && let Some(oldest) = self.idle_senders.pop_front()
        {
            self.close(oldest, DetachMode::Detach);
        }
    }

    /// Closes a link once its sends are confirmed and its deliveries settled. Returns the result to
    /// wait for, which does not depend on those settlements.
    pub(crate) fn close(&mut self, id: LinkKey, mode: DetachMode) -> Option<LinkResult> {
        let link = self.links.get_mut(id)?;
        let is_first_close = link.detach_mode.is_none();
        link.detach_mode.get_or_insert(mode);
        let mut result = (!link.has_unsettled_deliveries()).then(|| link.closed.clone());
        if let LinkKind::Receiver(receiver) = &mut link.kind
            && is_first_close
        {
            let status_result = receiver.set_status(ConsumerStatus::Closed, &mut self.effects);
            if let (Some(closed), Some(_)) = (&result, &status_result) {
                self.effects.unconfirmed.add_operation(OperationResult::Link(closed.clone()));
            }
            result = result.or(status_result);
            self.closing_links.push(id);
        }
        if let Terminus::Target(destination) = &link.terminus {
            let key = (link.owner, destination.clone());
            if self.senders.get(&key) == Some(&id) {
                self.senders.remove(&key);
            }
        }
        self.advance(id);
        result
    }

    /// Returns the close results of closed consumers, except those with unsettled deliveries.
    pub(crate) fn get_pending_closes(&self) -> Vec<LinkResult> {
        let links = self.closing_links.iter().filter_map(|id| self.links.get(*id));
        links
            .filter(|link| !link.has_unsettled_deliveries())
            .map(|link| link.closed.clone())
            .collect()
    }

    /// Closes a link without waiting for settlements. While offline, its pending sends fail too.
    pub(super) fn abort(&mut self, id: LinkKey) {
        let Some(link) = self.links.get_mut(id) else { return };
        match &mut link.kind {
            LinkKind::Receiver(receiver) => receiver.record_settled(usize::MAX),
            LinkKind::Sender(sender) if link.owner.is_some() => {
                sender.on_session_closed(&mut self.effects)
            }
            _ => {}
        }
        if !self.context.is_online {
            link.on_attachment_lost(&Error::Closed(Handle::Connection), &mut self.effects);
        }
        self.close(id, DetachMode::Detach);
    }

    /// Attaches, advances, fences or removes the link, depending on its state.
    pub(super) fn advance(&mut self, id: LinkKey) {
        let Some(link) = self.links.get(id) else { return };
        if link.needs_attach() && self.context.is_online {
            let destination = link.terminus.destination();
            let name = destination.map(|destination| self.resolve_name(destination));
            if name != Some(None) {
                let name = name.flatten().cloned();
                let link = &mut self.links.table[id.index];
                link.attach(name.as_ref(), &self.context, &mut self.effects);
                self.keys_by_session.extend(link.session_id.map(|session| (session, id)));
                self.keys_by_link.extend(link.link_id.map(|link| (link, id)));
            }
        }
        let link = &mut self.links.table[id.index];
        link.advance(&self.context, &mut self.effects);
        if link.detach_mode.is_none()
            && link.state == LinkState::Attached
            && let LinkKind::Receiver(receiver) = &mut link.kind
            && receiver.needs_fence()
        {
            receiver.await_fence();
            self.start_fence(id);
        } else if link.is_finished() {
            self.effects.set_result(&link.closed, Ok(()));
            self.effects.set_result(&link.opened, Err(Error::Closed(Handle::Connection)));
            self.links.table.remove(id.index);
            self.closing_links.retain(|closing_id| *closing_id != id);
        }
    }

    /// Starts fences for the consumers that returned deliveries during a tick.
    pub(super) fn start_fences(&mut self) {
        if self.links.iter().any(ClientLink::needs_fence) {
            self.advance_all();
        }
    }

    /// A fence is an attach without side effects. Any event for that link completes the fence.
    fn start_fence(&mut self, consumer: LinkKey) {
        if self.context.peer.product == Product::Artemis {
            let (fence, _) = self.open(Terminus::Coordinator, None);
            if self.links.get(fence).is_some_and(|link| link.failure.is_none()) {
                self.fences.insert(fence, consumer);
                return;
            }
            self.release(fence);
        }
        self.complete_fence(consumer);
    }

    fn complete_fence(&mut self, consumer: LinkKey) {
        if self.fences.values().any(|waiting| *waiting == consumer) {
            return;
        }
        if let Some(receiver) = self.links.get_receiver_mut(consumer) {
            receiver.complete_fence();
        }
        self.advance(consumer);
    }

    pub(super) fn advance_all(&mut self) {
        for id in self.links.collect_ids() {
            self.advance(id);
        }
    }

    pub(super) fn on_event(&mut self, event: Event) -> Result<(), Error> {
        let id = match &event {
            Event::SessionBegun(session)
            | Event::SessionEnded { session, .. }
            | Event::LinkRequested { session, .. }
            | Event::SenderDisposition { session, .. } => self.keys_by_session.get(session),
            Event::LinkAttached { link, .. }
            | Event::LinkDetached { link, .. }
            | Event::Flow { link, .. }
            | Event::Delivery { link, .. }
            | Event::ReceiverDisposition { link, .. } => self.keys_by_link.get(link),
            Event::AuthenticationRequested(_) | Event::Opened(_) | Event::Closed(_) => None,
        };
        let (id, link) =
            id.and_then(|&id| Some((id, self.links.get_mut(id)?))).ok_or_else(|| {
                create_malformed_error("a frame arrived on a channel that is not open")
            })?;
        let was_being_recreated = link.state == LinkState::Attaching
            && link.generation > 0
            && matches!(link.terminus, Terminus::Temporary(_));
        link.on_event(event, &self.context, &mut self.effects)?;
        if link.state == LinkState::Detached {
            if let Some(session) = link.session_id.take() {
                self.keys_by_session.remove(&session);
            }
            if let Some(link) = link.link_id.take() {
                self.keys_by_link.remove(&link);
            }
        }
        self.advance(id);
        if let Some(consumer) = self.fences.remove(&id) {
            self.release(id);
            self.complete_fence(consumer);
        }
        if was_being_recreated {
            self.advance_all();
        }
        Ok(())
    }

    /// Artemis closes the connection if a subscription conflicts with another client's definition.
    /// Retrying the attach after reconnecting would close the new connection too.
    pub(super) fn fail_pending_subscriptions(&mut self, error: Option<&definitions::Error>) {
        let is_new = |link: &&mut ClientLink| match (link.state, &link.terminus) {
            (LinkState::Attaching, Terminus::Source(source)) => source.subscription.is_some(),
            _ => false,
        };
        if has_condition(error, AmqpError::InternalError) {
            for link in self.links.iter_mut().filter(is_new) {
                self.effects.set_result(&link.opened, Err(map_remote_error(error)));
                if matches!(link.opened.get_result(), Some(Err(_))) {
                    link.detach_mode.get_or_insert(DetachMode::Detach);
                }
            }
        }
    }

    /// Detaches all links and clears their failures, since the next broker may accept them.
    pub(super) fn on_disconnected(&mut self, cause: &Error) {
        self.keys_by_session.clear();
        self.keys_by_link.clear();
        for link in self.links.iter_mut() {
            link.state = LinkState::Detached;
            link.session_id = None;
            link.link_id = None;
            link.failure = None;
            link.remote_detach_count = 0;
            link.reset_response_timer();
            link.on_attachment_lost(cause, &mut self.effects);
        }
    }

    /// Settles deliveries outside a transaction and returns the ids of their links.
    pub(crate) fn settle(
        &mut self,
        settlements: impl IntoIterator<Item = (DeliveryKey, Outcome)>,
    ) -> Vec<LinkKey> {
        let mut links = Vec::new();
        for (key, outcome) in settlements {
            if self.settle_delivery(key, outcome) && !links.contains(&key.link) {
                links.push(key.link);
            }
        }
        // Advance last, so that each link's returned deliveries are written together and in order.
        for &id in &links {
            self.advance(id);
        }
        links
    }

    fn settle_delivery(&mut self, key: DeliveryKey, outcome: Outcome) -> bool {
        let Some(ClientLink { kind: LinkKind::Receiver(receiver), .. }) =
            self.links.get_attached(key.link, key.generation)
        else {
            return false;
        };
        if receiver.is_browser {
            return false;
        }
        if !outcome.is_requeue() {
            let state = outcome.to_delivery_state();
            receiver.send_disposition(key.delivery_id, state, true, &mut self.effects);
            receiver.record_settled(1);
        } else {
            receiver.return_delivery(key.delivery_id, outcome);
        }
        true
    }

    /// Settles deliveries outside a transaction on a nookmq server, which confirms `durability`.
    pub(crate) fn settle_with_confirmation(
        &mut self,
        settlements: Vec<(DeliveryKey, Outcome)>,
        durability: Durability,
    ) -> Vec<LinkResult> {
        let is_same_attachment = |(first, _): &(DeliveryKey, _), (second, _): &(DeliveryKey, _)| {
            (first.link, first.generation) == (second.link, second.generation)
        };
        let mut results = Vec::new();
        for group in settlements.chunk_by(is_same_attachment) {
            let DeliveryKey { link, generation, .. } = group[0].0;
            let outcomes: Vec<_> =
                group.iter().map(|(key, outcome)| (key.delivery_id, outcome.clone())).collect();
            let kind = match outcomes.iter().all(|(_, outcome)| outcome.is_requeue()) {
                true => SettlementKind::Requeue,
                false => SettlementKind::Removal,
            };
            if let Some(ClientLink { kind: LinkKind::Receiver(receiver), .. }) =
                self.links.get_attached(link, generation)
            {
                receiver.record_settled(outcomes.len());
                results.extend(receiver.request_settlement(
                    &outcomes,
                    kind,
                    durability,
                    &mut self.effects,
                ));
            } else if kind == SettlementKind::Removal {
                results.push_mut(LinkResult::new()).send(Err(create_lost_deliveries_error()));
            }
        }
        for group in settlements.chunk_by(is_same_attachment) {
            self.advance(group[0].0.link);
        }
        results
    }

    /// Acknowledges a delivery on a nookmq server, and retains its Unit-of-Order until the delivery
    /// is released.
    pub(crate) fn acknowledge_retaining_unit(&mut self, key: DeliveryKey) -> Option<LinkResult> {
        let LinkKind::Receiver(receiver) =
            &mut self.links.get_attached(key.link, key.generation)?.kind
        else {
            return None;
        };
        let outcomes =
            [(key.delivery_id, Outcome::Extended(Box::new(create_retain_unit_outcome())))];
        let kind = SettlementKind::RemovalRetainingUnit;
        receiver.request_settlement(&outcomes, kind, Durability::OsBuffer, &mut self.effects)
    }

    /// Sends the transactional state of a delivery.
    pub(super) fn enlist_delivery(
        &mut self,
        key: DeliveryKey,
        transaction: &TransactionId,
        outcome: &Outcome,
        is_settled: bool,
    ) {
        if let Some(ClientLink { kind: LinkKind::Receiver(receiver), .. }) =
            self.links.get_attached(key.link, key.generation)
        {
            let state = DeliveryState::TransactionalState(TransactionalState {
                txn_id: transaction.clone(),
                outcome: Some(outcome.to_amqp_outcome()),
            });
            receiver.send_disposition(key.delivery_id, state, is_settled, &mut self.effects);
        }
    }

    /// Cancels a send if it still waits for capacity on a nookmq server.
    pub(crate) fn cancel_send(&mut self, id: LinkKey, send_result: &SendResult) {
        if let Some(sender) = self.links.get_sender_mut(id) {
            sender.cancel_send(send_result, &mut self.effects);
        }
    }

    pub(super) fn send_payload(
        &mut self,
        id: LinkKey,
        request: SendRequest,
    ) -> Result<SendResult, Error> {
        let Some(ClientLink { kind: LinkKind::Sender(sender), failure, detach_mode: None, .. }) =
            self.links.get_mut(id)
        else {
            return Err(Error::Closed(Handle::Connection));
        };
        *failure = None;
        let send_result = sender.push(request);
        self.advance(id);
        Ok(send_result)
    }
}
