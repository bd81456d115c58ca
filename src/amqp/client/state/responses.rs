//! The responses that a consumer awaits from a nookmq server.

use std::collections::VecDeque;

use fe2o3_amqp_types::messaging::DeliveryState;

use super::context::Effects;
use super::errors::convert_rejection;
use super::unconfirmed::LinkResult;
use crate::amqp::protocol::{IncomingId, IncomingRange};
use crate::error::Error;

/// The effect of a settlement, which determines its response and its result without one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SettlementKind {
    /// Succeeds without a response, because the server requeues the messages of a lost link.
    Requeue,
    Removal,
    /// The response leaves the delivery unsettled.
    RemovalRetainingUnit,
}

struct AwaitedSettlement {
    delivery_ids: Vec<IncomingId>,
    kind: SettlementKind,
    result: LinkResult,
}

#[derive(Default)]
pub(super) struct AwaitedResponses {
    settlements: Vec<AwaitedSettlement>,
    /// The status changes, in the order of their echo requests.
    echoes: VecDeque<LinkResult>,
}

impl AwaitedResponses {
    pub(super) fn is_empty(&self) -> bool {
        self.settlements.is_empty() && self.echoes.is_empty()
    }

    pub(super) fn expect_settlement(
        &mut self,
        delivery_ids: Vec<IncomingId>,
        kind: SettlementKind,
    ) -> LinkResult {
        let settlement = AwaitedSettlement { delivery_ids, kind, result: LinkResult::new() };
        self.settlements.push_mut(settlement).result.clone()
    }

    pub(super) fn expect_echo(&mut self) -> LinkResult {
        self.echoes.push_back_mut(LinkResult::new()).clone()
    }

    pub(super) fn on_echo(&mut self, effects: &mut Effects) {
        if let Some(result) = self.echoes.pop_front() {
            effects.set_result(&result, Ok(()));
        }
    }

    pub(super) fn on_disposition(
        &mut self,
        deliveries: IncomingRange,
        state: Option<&DeliveryState>,
        is_settled: bool,
        effects: &mut Effects,
    ) {
        self.settlements.retain_mut(|AwaitedSettlement { delivery_ids, kind, result }| {
            let previous_count = delivery_ids.len();
            if is_settled || *kind == SettlementKind::RemovalRetainingUnit {
                delivery_ids.retain(|id| !deliveries.contains(*id));
            }
            if let Some(DeliveryState::Rejected(rejected)) = state
                && delivery_ids.len() < previous_count
            {
                effects.set_result(result, Err(convert_rejection(rejected.error.as_ref())));
            } else if delivery_ids.is_empty() {
                effects.set_result(result, Ok(()));
            }
            !delivery_ids.is_empty()
        });
    }

    pub(super) fn on_attachment_lost(self, cause: &Error, effects: &mut Effects) {
        for AwaitedSettlement { kind, result, .. } in self.settlements {
            let outcome = match kind {
                SettlementKind::Requeue => Ok(()),
                _ => Err(Error::OutcomeUnknown(Box::new(cause.clone()))),
            };
            effects.set_result(&result, outcome);
        }
        for result in self.echoes {
            effects.set_result(&result, Ok(()));
        }
    }
}
