//! One end of a link: its attachment state, its credit, and the reassembly of deliveries.

use fe2o3_amqp_types::definitions::{AmqpError, Fields, LinkError, Role};
use fe2o3_amqp_types::performatives::{Flow, Transfer};

use super::event::{Delivery, PayloadError, SessionId};
use super::frames::{Violation, create_violation};

/// The content of a flow frame that a receiver sends.
#[derive(Default)]
pub(crate) struct FlowRequest {
    pub credit: u32,
    pub drain: bool,
    pub echo: bool,
    pub properties: Option<Fields>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AttachState {
    Unattached,
    Attached,
    Detached,
}

/// The limits on incoming payloads, and the size of a connection's incomplete deliveries.
pub(super) struct ReassemblyBudget {
    pub max_message_bytes: usize,
    pub available_bytes: usize,
}

pub(super) struct LinkEndpoint {
    pub session: SessionId,
    pub name: String,
    /// The role of the local end.
    pub role: Role,
    pub handle: u32,
    pub local_state: AttachState,
    pub remote_state: AttachState,
    pub delivery_count: u32,
    pub credit: u32,
    /// Whether the receiver's last flow frame requested a drain.
    pub has_drain_flag: bool,
    /// Granted credit that no delivery has used. Withdrawn credit counts, because a delivery may
    /// have been in transit.
    unused_credit: u64,
    /// The delivery whose last frame has not arrived, and its size so far.
    partial_delivery: Option<Box<(Delivery, u64)>>,
}

impl LinkEndpoint {
    pub(super) fn new(session: SessionId, name: String, role: Role, handle: u32) -> Self {
        Self {
            session,
            name,
            role,
            handle,
            local_state: AttachState::Unattached,
            remote_state: AttachState::Unattached,
            delivery_count: 0,
            credit: 0,
            has_drain_flag: false,
            unused_credit: 0,
            partial_delivery: None,
        }
    }

    /// Whether the local end may send flow frames and transfers.
    pub(super) fn is_usable(&self) -> bool {
        self.local_state == AttachState::Attached && self.remote_state != AttachState::Detached
    }

    pub(super) fn set_credit(&mut self, credit: u32, drain: bool) {
        self.unused_credit += u64::from(credit.saturating_sub(self.credit));
        self.credit = credit;
        self.has_drain_flag = drain;
    }

    pub(super) fn consume_credit(&mut self, count: u32) {
        self.credit = self.credit.saturating_sub(count);
        self.delivery_count = self.delivery_count.wrapping_add(count);
    }

    /// Applies the peer's flow state, and returns the credit that a remote sender discarded.
    pub(super) fn handle_flow(&mut self, flow: &Flow) -> u32 {
        if self.role == Role::Sender {
            let in_transit_count =
                self.delivery_count.wrapping_sub(flow.delivery_count.unwrap_or(0));
            if let Some(credit) = flow.link_credit {
                self.credit = credit.saturating_sub(in_transit_count);
            }
            self.has_drain_flag = flow.drain;
            return 0;
        }
        // The sender counts a delivery at its first frame, and this end at its last.
        let started_count =
            self.delivery_count.wrapping_add(self.partial_delivery.is_some().into());
        match flow.delivery_count.map(|count| count.wrapping_sub(started_count)) {
            Some(drained_credit) if drained_credit <= self.credit => {
                self.consume_credit(drained_credit);
                drained_credit
            }
            _ => 0,
        }
    }

    /// Returns the delivery if `transfer` is its last frame.
    pub(super) fn handle_transfer(
        &mut self,
        transfer: Transfer,
        payload: &[u8],
        budget: &mut ReassemblyBudget,
    ) -> Result<Option<Delivery>, Violation> {
        let (mut delivery, mut size) = match self.partial_delivery.take() {
            Some(partial) => *partial,
            None => (self.start_delivery(&transfer)?, 0),
        };
        budget.available_bytes += delivery.payload.as_ref().map_or(0, Vec::len);
        if transfer.delivery_id.is_some_and(|id| id != delivery.id) {
            let description = "a delivery started before the previous delivery ended";
            return Err(create_violation(AmqpError::IllegalState, description));
        }
        size += payload.len() as u64;
        delivery.is_settled |= transfer.settled == Some(true);
        delivery.state = transfer.state.or(delivery.state);
        if transfer.aborted || transfer.resume {
            delivery.payload = Err(PayloadError::Aborted);
        }
        match &mut delivery.payload {
            Err(PayloadError::Aborted) => {}
            result if size > budget.max_message_bytes as u64 => {
                *result = Err(PayloadError::TooLarge { size });
            }
            result if transfer.more && size > budget.available_bytes as u64 => {
                *result = Err(PayloadError::ReassemblyLimit);
            }
            Ok(bytes) => bytes.extend_from_slice(payload),
            Err(_) => {}
        }
        if transfer.more && !transfer.aborted {
            budget.available_bytes -= delivery.payload.as_ref().map_or(0, Vec::len);
            self.partial_delivery = Some(Box::new((delivery, size)));
            return Ok(None);
        }
        self.consume_credit(1);
        Ok(Some(delivery))
    }

    fn start_delivery(&mut self, first: &Transfer) -> Result<Delivery, Violation> {
        self.unused_credit = self.unused_credit.checked_sub(1).ok_or_else(|| {
            let description = "a transfer arrived without link credit";
            create_violation(LinkError::TransferLimitExceeded, description)
        })?;
        let id = first.delivery_id.ok_or_else(|| {
            let description = "the first transfer of a message has no delivery-id";
            create_violation(AmqpError::InvalidField, description)
        })?;
        Ok(Delivery {
            id,
            message_format: first.message_format.unwrap_or(0),
            state: None,
            is_settled: false,
            payload: Ok(Vec::new()),
        })
    }

    pub(super) fn discard_partial_delivery(&mut self, budget: &mut ReassemblyBudget) {
        if let Some(partial) = self.partial_delivery.take() {
            budget.available_bytes += partial.0.payload.map_or(0, |bytes| bytes.len());
        }
    }
}
