//! The receiving end of a link: credit, the prefetch buffer, and returning deliveries in order.

use std::collections::VecDeque;
use std::task::{Poll, Waker};
use std::time::Instant;

use fe2o3_amqp_types::definitions::Fields;
use fe2o3_amqp_types::messaging::DeliveryState;

use super::context::{ConnectionContext, Effects};
use super::drain::{DrainResult, DrainTracker};
use super::incoming::decode_delivery;
use super::late_transfers::LateTransferFilter;
use super::prefetch::PrefetchWindow;
use super::responses::{AwaitedResponses, SettlementKind};
use super::unconfirmed::{LinkResult, OperationResult};
use super::waiters::{ReceiveMode, ReceiveWaiters};
use crate::amqp::codec::capabilities::{PeerCapabilities, Product};
use crate::amqp::codec::outcome::Outcome;
use crate::amqp::protocol::extensions::{self, ConsumerStatus};
use crate::amqp::protocol::{Delivery, FlowRequest, IncomingRange, LinkId, PayloadError};
use crate::broker::engine::Durability;
use crate::error::{Error, RemoteError};
use crate::message::Message;
use crate::names::Destination;
use crate::runtime::clock::get_system_millis;

pub(super) struct Receiver {
    source: Destination,
    pub is_browser: bool,
    pub status: ConsumerStatus,
    pub waiters: ReceiveWaiters,
    window: PrefetchWindow,
    drains: DrainTracker,
    state: AttachmentState,
}

struct PrefetchedMessage {
    delivery_id: u32,
    message: Message,
    /// False for a message that the broker moved to this queue and that arrived expired. A dead
    /// letter on ActiveMQ Classic retains its original expiration, and declining it would delete it.
    can_expire: bool,
}

fn is_expired(message: &Message) -> bool {
    message.expiration_millis() != 0 && message.expiration_millis() <= get_system_millis()
}

/// The state that is discarded when an attachment ends.
#[derive(Default)]
struct AttachmentState {
    link: Option<LinkId>,
    /// Whether the link is attached to a nookmq server.
    has_extensions: bool,
    responses: AwaitedResponses,
    prefetch_buffer: VecDeque<PrefetchedMessage>,
    prefetch_bytes: usize,
    /// The number of deliveries that the application has received and not settled.
    unsettled_count: usize,
    /// The first and last delivery id received by the application since all outcomes were last
    /// sent.
    received_range: (u32, u32),
    /// While set, the prefetch buffer is being released and the application receives nothing.
    is_releasing: bool,
    pending_returns: Vec<(u32, Outcome)>,
    /// The number of failed deliveries that have not been redelivered.
    failed_count: usize,
    late_transfers: LateTransferFilter,
    fence: FenceState,
}

/// If Artemis reads a release and new credit together, it applies the credit first, and the next
/// message overtakes the released one. Credit therefore waits for the response to a later frame.
#[derive(Default, PartialEq)]
enum FenceState {
    #[default]
    Open,
    Needed,
    Awaited,
}

impl Receiver {
    /// Whether a round trip to the broker must complete before more credit is granted.
    pub(super) fn needs_fence(&self) -> bool {
        self.state.fence == FenceState::Needed
    }

    pub(super) fn await_fence(&mut self) {
        self.state.fence = FenceState::Awaited;
    }

    pub(super) fn complete_fence(&mut self) {
        if self.state.fence == FenceState::Awaited {
            self.state.fence = FenceState::Open;
        }
    }

    pub(super) fn new(source: Destination, is_browser: bool) -> Self {
        Self {
            source,
            is_browser,
            status: if is_browser { ConsumerStatus::Started } else { ConsumerStatus::NeverStarted },
            waiters: ReceiveWaiters::default(),
            window: PrefetchWindow::default(),
            drains: DrainTracker::default(),
            state: AttachmentState::default(),
        }
    }

    pub(super) fn on_attach(
        &mut self,
        link: LinkId,
        peer: PeerCapabilities,
        effects: &mut Effects,
    ) {
        self.state.link = Some(link);
        self.state.has_extensions = peer.is_nookmq;
        self.drains.is_exact = peer.is_nookmq;
        self.window = PrefetchWindow::new(if self.is_browser { 0 } else { peer.prefetch.into() });
        if self.status != ConsumerStatus::NeverStarted {
            self.send_status(effects);
        }
    }

    pub(super) fn on_attachment_lost(&mut self, cause: &Error, effects: &mut Effects) {
        std::mem::take(&mut self.state).responses.on_attachment_lost(cause, effects);
        self.drains.reset();
        self.window.reset();
        self.waiters.wake_waiters(effects);
    }

    fn is_running(&self) -> bool {
        self.status == ConsumerStatus::Started
    }

    /// Returns the result of notifying the broker, if the broker is a nookmq server.
    pub(super) fn set_status(
        &mut self,
        status: ConsumerStatus,
        effects: &mut Effects,
    ) -> Option<LinkResult> {
        let has_changed = std::mem::replace(&mut self.status, status) != status;
        self.state.is_releasing |= !self.is_running() && !self.is_browser;
        self.waiters.wake_waiters(effects);
        if has_changed { self.send_status(effects) } else { None }
    }

    fn send_status(&mut self, effects: &mut Effects) -> Option<LinkResult> {
        if !self.state.has_extensions || self.is_browser {
            return None;
        }
        let status = (extensions::STATUS.into(), self.status.as_str().into());
        let request = FlowRequest {
            credit: self.get_credit(effects),
            drain: self.drains.is_running(),
            echo: true,
            properties: Some(Fields::from_iter([status])),
        };
        effects.endpoint.send_flow(self.state.link?, request);
        let result = self.state.responses.expect_echo();
        effects.unconfirmed.add_operation(OperationResult::Link(result.clone()));
        Some(result)
    }

    pub(super) fn is_awaiting_response(&self) -> bool {
        self.drains.is_running() || !self.state.responses.is_empty()
    }

    /// Whether the link can detach without losing a settlement or a response.
    pub(super) fn is_idle(&self) -> bool {
        !self.is_releasing() && !self.has_unsettled_deliveries() && self.state.responses.is_empty()
    }

    pub(super) fn is_releasing(&self) -> bool {
        self.state.is_releasing
    }

    pub(super) fn has_unsettled_deliveries(&self) -> bool {
        self.state.unsettled_count > 0
    }

    pub(super) fn has_failed_deliveries(&self) -> bool {
        self.state.failed_count > 0
    }

    #[cfg(test)]
    pub(super) fn prefetch_buffer(&self) -> impl Iterator<Item = &Message> {
        self.state.prefetch_buffer.iter().map(|prefetched| &prefetched.message)
    }

    pub(super) fn has_message(&self) -> bool {
        self.is_running() && !self.state.is_releasing && !self.state.prefetch_buffer.is_empty()
    }

    pub(super) fn dequeue_message(&mut self, effects: &mut Effects) -> Option<(u32, Message)> {
        while self.has_message() {
            let PrefetchedMessage { delivery_id, message, can_expire } =
                self.state.prefetch_buffer.pop_front()?;
            self.state.prefetch_bytes -= message.size();
            if can_expire && is_expired(&message) {
                self.decline_delivery(delivery_id, effects);
                continue;
            }
            self.window.record_receive();
            let first =
                if self.has_unsent_outcomes() { self.state.received_range.0 } else { delivery_id };
            self.state.received_range = (first, delivery_id);
            self.state.unsettled_count += usize::from(!self.is_browser);
            self.state.failed_count =
                (self.state.failed_count).saturating_sub(message.redelivered().into());
            return Some((delivery_id, message));
        }
        None
    }

    /// Registers a caller that found no message. Only `ReceiveMode::Drain` can return `Ready`.
    pub(super) fn register_waiter(
        &mut self,
        key: u64,
        waker: &Waker,
        mode: ReceiveMode,
    ) -> Poll<DrainResult> {
        let is_running = self.is_running();
        (self.waiters).register_waiter(key, waker, mode, &self.drains, is_running)
    }

    /// Records that `count` deliveries were settled.
    pub(super) fn record_settled(&mut self, count: usize) {
        self.state.unsettled_count = self.state.unsettled_count.saturating_sub(count);
    }

    /// Returns a delivery to the broker, followed by the prefetch buffer to preserve the order.
    pub(super) fn return_delivery(&mut self, delivery_id: u32, outcome: Outcome) {
        self.record_settled(1);
        self.state.failed_count += usize::from(outcome == Outcome::Fail);
        self.state.pending_returns.push((delivery_id, outcome));
        self.state.is_releasing = true;
    }

    fn has_unsent_outcomes(&self) -> bool {
        self.has_unsettled_deliveries() || !self.state.pending_returns.is_empty()
    }

    /// Called before the attachment ends. The broker ignores ids that are already settled.
    pub(super) fn fail_received_deliveries(&self, effects: &mut Effects) {
        let is_failed = |(_, outcome): &(u32, Outcome)| *outcome == Outcome::Fail;
        if let Some(link) = self.state.link
            && (self.has_unsettled_deliveries() || self.state.pending_returns.iter().any(is_failed))
        {
            let (first, last) = self.state.received_range;
            let state = Outcome::Fail.to_delivery_state();
            effects.endpoint.update_incoming(
                link,
                IncomingRange { first, last },
                state,
                true,
                false,
            );
        }
    }

    /// Sends a disposition that has no response.
    pub(super) fn send_disposition(
        &self,
        delivery_id: u32,
        state: DeliveryState,
        is_settled: bool,
        effects: &mut Effects,
    ) {
        if let Some(link) = self.state.link {
            effects.endpoint.update_incoming(link, delivery_id, state, is_settled, false);
        }
    }

    /// Sends outcomes to a nookmq server, which responds once they have `durability`.
    pub(super) fn request_settlement(
        &mut self,
        outcomes: &[(u32, Outcome)],
        kind: SettlementKind,
        durability: Durability,
        effects: &mut Effects,
    ) -> Option<LinkResult> {
        let link = self.state.link?;
        let is_batchable = matches!(durability, Durability::OsBuffer | Durability::Deferred);
        for (delivery_id, outcome) in outcomes {
            let state = outcome.to_delivery_state();
            effects.endpoint.update_incoming(link, *delivery_id, state, false, is_batchable);
            // The server restores a message's position, so prefetched messages must follow it.
            self.state.is_releasing |= kind != SettlementKind::RemovalRetainingUnit
                && outcome.is_requeue()
                && self.has_prefetch();
        }
        let delivery_ids = outcomes.iter().map(|(delivery_id, _)| *delivery_id).collect();
        let result = self.state.responses.expect_settlement(delivery_ids, kind);
        if is_batchable {
            effects.unconfirmed.add_operation(OperationResult::Link(result.clone()));
        }
        Some(result)
    }

    pub(super) fn on_disposition(
        &mut self,
        deliveries: IncomingRange,
        state: Option<&DeliveryState>,
        is_settled: bool,
        effects: &mut Effects,
    ) {
        self.state.responses.on_disposition(deliveries, state, is_settled, effects);
    }

    fn has_prefetch(&self) -> bool {
        !self.state.prefetch_buffer.is_empty() || self.window.target_count() > 0
    }

    fn decline_delivery(&self, delivery_id: u32, effects: &mut Effects) {
        if !self.is_browser {
            self.send_disposition(delivery_id, Outcome::Decline.to_delivery_state(), true, effects);
        }
    }

    fn get_credit(&self, effects: &Effects) -> u32 {
        self.state.link.map_or(0, |link| effects.endpoint.get_credit(link))
    }

    /// Grants the credit that waiters and the prefetch window need, or drains unneeded credit.
    pub(super) fn advance(&mut self, effects: &mut Effects) {
        // Without prefetch, a message that no caller waits for belongs in its queue.
        self.state.is_releasing |= self.state.has_extensions
            && !self.is_browser
            && !self.window.is_enabled()
            && self.waiters.is_empty()
            && !self.state.prefetch_buffer.is_empty();
        if self.drains.is_running() {
            return;
        }
        let credit = self.get_credit(effects);
        if self.state.is_releasing {
            if credit > 0 {
                return self.grant_credit(credit, true, effects);
            }
            self.release_prefetched_messages(effects);
        }
        if !self.is_running() || self.state.fence != FenceState::Open {
            return;
        }
        let prefetch_count = self.state.prefetch_buffer.len() as u32;
        let target_count = self.window.target_count();
        let requested_credit =
            target_count.max(self.waiters.len() as u32).saturating_sub(prefetch_count);
        let requested_credit = requested_credit.min(self.state.late_transfers.credit_limit());
        if prefetch_count == 0 && self.waiters.needs_drain(&self.drains) {
            let drain_credit =
                if self.is_browser { self.window.browser_credit() } else { requested_credit };
            self.grant_credit(drain_credit.max(credit), true, effects);
        } else if requested_credit > credit + target_count / 3
            && (target_count > 0 || self.waiters.has_blocking_waiter())
        {
            self.grant_credit(requested_credit, false, effects);
        } else if credit > 0 && target_count == 0 && self.waiters.is_empty() {
            self.grant_credit(credit, true, effects);
        }
    }

    fn send_flow(&self, credit: u32, drain: bool, effects: &mut Effects) {
        if let Some(link) = self.state.link {
            effects
                .endpoint
                .send_flow(link, FlowRequest { credit, drain, ..FlowRequest::default() });
        }
    }

    fn grant_credit(&mut self, credit: u32, drain: bool, effects: &mut Effects) {
        self.send_flow(credit, drain, effects);
        if drain {
            self.drains.start();
        }
    }

    /// Requires zero credit, so that nothing is redelivered before all deliveries are returned.
    fn release_prefetched_messages(&mut self, effects: &mut Effects) {
        let state = &mut self.state;
        let prefetched = state
            .prefetch_buffer
            .drain(..)
            .map(|prefetched| (prefetched.delivery_id, Outcome::Release));
        state.pending_returns.extend(prefetched);
        state.prefetch_bytes = 0;
        // ActiveMQ Classic redelivers messages in the order in which they are returned.
        let newest = state.pending_returns.last().map_or(0, |(id, _)| *id);
        state.pending_returns.sort_by_key(|(id, _)| id.wrapping_sub(newest).cast_signed());
        state.is_releasing = false;
        self.window.reset();
        let returns = std::mem::take(&mut state.pending_returns);
        if returns.is_empty() {
            return;
        }
        if state.has_extensions {
            self.request_settlement(
                &returns,
                SettlementKind::Requeue,
                Durability::OsBuffer,
                effects,
            );
            return;
        }
        state.late_transfers.on_deliveries_returned();
        state.fence = FenceState::Needed;
        for (delivery_id, outcome) in returns {
            self.send_disposition(delivery_id, outcome.to_delivery_state(), true, effects);
        }
    }

    pub(super) fn on_flow(&mut self, drained_credit: u32, effects: &mut Effects) {
        if drained_credit == 0 {
            return self.state.responses.on_echo(effects);
        }
        self.state.late_transfers.handle_drained_credit(drained_credit);
        if self.get_credit(effects) == 0 {
            self.drains.handle_drained_credit();
            self.waiters.wake_waiters(effects);
        }
    }

    pub(super) fn on_delivery(
        &mut self,
        delivery: &Delivery,
        context: &ConnectionContext,
        effects: &mut Effects,
    ) {
        self.drains.on_message(self.get_credit(effects));
        let bytes = match &delivery.payload {
            Err(PayloadError::Aborted) => return,
            payload => payload.as_deref().unwrap_or_default(),
        };
        if self.state.late_transfers.must_release(bytes) && context.peer.product == Product::Artemis
        {
            self.send_disposition(delivery.id, Outcome::Release.to_delivery_state(), true, effects);
            self.state.fence = FenceState::Needed;
            return;
        }
        self.on_message(delivery.id, decode_delivery(delivery, &self.source, context), effects);
    }

    fn on_message(
        &mut self,
        delivery_id: u32,
        message: Result<Message, Error>,
        effects: &mut Effects,
    ) {
        match message {
            Ok(_) if self.state.is_releasing => {
                self.state.pending_returns.push((delivery_id, Outcome::Release))
            }
            Ok(message) => {
                self.window.record_message_size(message.size());
                self.state.prefetch_bytes += message.size();
                let was_moved =
                    !self.source.is_topic() && message.destination() != Some(&self.source);
                // A nookmq server has checked the expiration, by its own clock.
                let is_checked = self.state.has_extensions && self.window.target_count() == 0;
                let can_expire = !(is_checked || was_moved && is_expired(&message));
                self.state.prefetch_buffer.push_back(PrefetchedMessage {
                    delivery_id,
                    message,
                    can_expire,
                });
                self.state.is_releasing = !self.is_browser
                    && self.state.prefetch_buffer.len() > self.waiters.len()
                    && self.window.exceeds_byte_limit(self.state.prefetch_bytes);
                if self.state.prefetch_buffer.len() == 1 {
                    self.window.restart_period_if_unused();
                    self.waiters.wake_waiters(effects);
                }
            }
            Err(cause) => {
                self.decline_delivery(delivery_id, effects);
                let (from, cause) = (self.source.clone(), Box::new(cause));
                effects.errors.push(RemoteError::Unreadable { from, cause }.into());
            }
        }
    }

    /// Returns whether another tick is needed.
    pub(super) fn handle_tick(
        &mut self,
        now: Instant,
        context: &ConnectionContext,
        effects: &mut Effects,
    ) -> bool {
        if context.peer.product == Product::Artemis && self.drains.should_retry(now) {
            self.send_flow(self.get_credit(effects), true, effects);
        }
        // Classic would reserve released messages for the same consumer, and might reorder them.
        if self.is_browser || context.peer.product == Product::Classic {
            return false;
        }
        if self.state.has_extensions && !self.window.is_enabled() {
            return false;
        }
        let prefetch_count = self.state.prefetch_buffer.len() as u32 + self.get_credit(effects);
        let is_starved = self.state.prefetch_buffer.is_empty() && !self.waiters.is_empty();
        self.state.is_releasing |= self.window.has_excess_prefetch(now, prefetch_count, is_starved);
        !self.window.is_idle(is_starved) || (prefetch_count > 0 && !is_starved)
    }
}
