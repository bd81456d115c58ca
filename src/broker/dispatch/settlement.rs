//! Tokens for messages in flight, and the action that settles each.

use std::time::Duration;

use smallvec::SmallVec;

use super::entry_table::ConstrainedId;
use super::{ConsumerId, MAX_ENTRIES_PER_LOCK};
use crate::message::{DeadLetterCause, Disposition};
use crate::runtime::convert_to_nanos;
use crate::settings::ResolvedPolicy;

/// Identifies a message in flight. The caller must settle or requeue the message with it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct InFlightToken {
    pub(super) consumer: ConsumerId,
    pub(super) constrained_id: Option<ConstrainedId>,
}

/// Several tokens of one consumer. Tokens of unconstrained entries are only counted.
#[derive(Default)]
pub(crate) struct InFlightTokenBatch {
    pub(super) count: usize,
    pub(super) constrained_ids: SmallVec<ConstrainedId, 4>,
}

impl InFlightTokenBatch {
    #[inline]
    pub(crate) fn push(&mut self, token: InFlightToken) {
        self.count += 1;
        if let Some(id) = token.constrained_id {
            self.constrained_ids.push(id);
        }
    }

    /// Whether the batch has as many constrained entries as one lock acquisition may settle.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.constrained_ids.len() >= MAX_ENTRIES_PER_LOCK
    }
}

/// The result of applying a queue's policy to a session's disposition.
#[derive(Debug, PartialEq)]
pub(crate) enum SettlementAction {
    Acknowledge,
    Requeue { delivery_count: u32, delay_nanos: u64 },
    DeadLetter(DeadLetterCause),
}

impl ResolvedPolicy {
    pub(crate) fn is_last_delivery(&self, delivery_count: u32) -> bool {
        self.max_deliveries != u32::MAX && delivery_count >= self.max_deliveries
    }

    #[inline]
    pub(crate) fn forces_redelivery(&self, delivery_count: u32) -> bool {
        self.force_redelivery && delivery_count == 1
    }

    /// Whether `disposition` is an acknowledgement that removes the message.
    #[inline]
    pub(crate) fn is_final_acknowledgement(
        &self,
        disposition: &Disposition,
        delivery_count: u32,
    ) -> bool {
        matches!(disposition, Disposition::Acknowledge) && !self.forces_redelivery(delivery_count)
    }

    #[inline]
    pub(crate) fn resolve_settlement(
        &self,
        disposition: &Disposition,
        delivery_count: u32,
    ) -> SettlementAction {
        let requeue =
            |count, nanos| SettlementAction::Requeue { delivery_count: count, delay_nanos: nanos };
        let retry_after = |delay: Duration| {
            if self.is_last_delivery(delivery_count) {
                SettlementAction::DeadLetter(DeadLetterCause::TooManyDeliveries)
            } else {
                requeue(delivery_count, convert_to_nanos(delay))
            }
        };
        match disposition {
            _ if self.is_final_acknowledgement(disposition, delivery_count) => {
                SettlementAction::Acknowledge
            }
            Disposition::Acknowledge => requeue(delivery_count, 0),
            Disposition::Release => requeue(delivery_count - 1, 0),
            Disposition::Defer(delay) => requeue(delivery_count - 1, convert_to_nanos(*delay)),
            Disposition::Interrupt => requeue((delivery_count - 1).max(1), 0),
            Disposition::RetryAfter(delay) => retry_after(*delay),
            Disposition::DeadLetter(rejection) if !self.is_dead_letter_queue => {
                SettlementAction::DeadLetter(DeadLetterCause::Rejected(rejection.reason.clone()))
            }
            Disposition::Fail | Disposition::DeadLetter(_) => {
                retry_after(self.backoff.delay(delivery_count))
            }
        }
    }
}
