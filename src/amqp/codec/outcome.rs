//! Delivery outcomes (AMQP 1.0, section 3.4).

use fe2o3_amqp_types::definitions::AmqpError;
use fe2o3_amqp_types::messaging::{
    Accepted, DeliveryState, Modified, Outcome as AmqpOutcome, Rejected, Released,
};

use super::errors::create_amqp_error;

/// The outcome with which a consumer settles a delivery.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Accept,
    /// Requeues the message and increments its delivery count.
    Fail,
    /// Requeues the message without incrementing its delivery count.
    Release,
    /// Requeues the message for other consumers only.
    Decline,
    /// Moves the message to the broker's dead-letter queue.
    Reject(String),
    /// An outcome that only a nookmq server interprets.
    Extended(Box<AmqpOutcome>),
}

impl Outcome {
    pub(crate) fn is_reject(&self) -> bool {
        matches!(self, Self::Reject(_))
    }

    /// Whether the message stays in its queue, as it also does if the connection is lost.
    pub(crate) fn is_requeue(&self) -> bool {
        match self {
            Self::Accept | Self::Reject(_) => false,
            Self::Fail | Self::Release | Self::Decline => true,
            Self::Extended(outcome) => {
                matches!(**outcome, AmqpOutcome::Released(_) | AmqpOutcome::Modified(_))
            }
        }
    }

    pub(crate) fn to_delivery_state(&self) -> DeliveryState {
        self.to_amqp_outcome().into()
    }

    pub(crate) fn to_amqp_outcome(&self) -> AmqpOutcome {
        match self {
            Self::Extended(outcome) => (**outcome).clone(),
            Self::Accept => AmqpOutcome::Accepted(Accepted {}),
            Self::Release => AmqpOutcome::Released(Released {}),
            Self::Fail | Self::Decline => AmqpOutcome::Modified(Modified {
                delivery_failed: Some(true),
                undeliverable_here: Some(*self == Self::Decline),
                message_annotations: None,
            }),
            Self::Reject(reason) => {
                let error = create_amqp_error(AmqpError::NotAllowed, reason);
                AmqpOutcome::Rejected(Rejected { error: Some(error) })
            }
        }
    }
}
