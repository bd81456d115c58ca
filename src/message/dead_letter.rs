//! The cause and origin of a dead letter.

use std::fmt;

use super::allocation::{get_allocation_bytes, get_destination_bytes};
use crate::names::QueueName;
use crate::util::escape::Escaped;

/// Describes a dead letter: a message that the broker moved to a dead-letter queue because it could
/// not be processed. [`Message::dead_letter_info`](super::Message::dead_letter_info) returns it.
#[derive(Clone)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct DeadLetter {
    /// The reason why the message was moved.
    pub cause: DeadLetterCause,
    /// The queue or subscription that the message was moved from. A redrive returns it there.
    pub origin: QueueName,
    /// The number of times that the message had been delivered.
    pub deliveries: u32,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) provenance: DeadLetterProvenance,
}

/// The position that a dead letter had in its origin, which a redrive restores. It is meaningful
/// only inside one broker, so it is neither compared, formatted nor encoded with the message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DeadLetterProvenance {
    /// The message's position in its Unit-of-Order.
    pub unit_sequence_bits: Option<u64>,
    /// The message's position in the order of arrival.
    pub arrival_sequence: Option<u64>,
    /// Identifies the definition of the subscription, whose name can be reused.
    pub subscription_fingerprint: Option<u32>,
    /// Whether the origin tracks newer values for the message's last-value key.
    pub is_latest_value_tracked: bool,
}

impl DeadLetter {
    /// Returns the heap memory of a boxed `DeadLetter`.
    pub(super) fn get_allocated_bytes(&self) -> usize {
        let get_text_bytes = |text: &String| get_allocation_bytes(text.capacity());
        let reason_bytes = match &self.cause {
            DeadLetterCause::Rejected(reason) => get_text_bytes(reason),
            DeadLetterCause::TooManyDeliveries | DeadLetterCause::Expired => 0,
        };
        let origin_bytes = match &self.origin {
            QueueName::Queue(queue) => get_destination_bytes(queue),
            QueueName::Durable(name) | QueueName::Shared(name) => {
                get_text_bytes(&name.name) + name.client_id.as_ref().map_or(0, get_text_bytes)
            }
            QueueName::Subscriber(_) => 0,
        };
        get_allocation_bytes(size_of::<Self>()) + reason_bytes + origin_bytes
    }
}

impl PartialEq for DeadLetter {
    fn eq(&self, other: &Self) -> bool {
        self.cause == other.cause
            && self.origin == other.origin
            && self.deliveries == other.deliveries
    }
}

impl Eq for DeadLetter {}

impl fmt::Debug for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetter")
            .field("cause", &self.cause)
            .field("origin", &self.origin)
            .field("deliveries", &self.deliveries)
            .finish()
    }
}

/// The reason why a message became a dead letter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum DeadLetterCause {
    /// The last delivery that the queue's policy allows failed.
    TooManyDeliveries,
    /// The message expired, and the queue's policy dead-letters expired messages.
    Expired,
    /// A consumer rejected the message with this reason.
    Rejected(String),
}

impl fmt::Display for DeadLetterCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooManyDeliveries => f.write_str("too many deliveries"),
            Self::Expired => f.write_str("expired"),
            Self::Rejected(reason) => write!(f, "rejected: {}", Escaped(reason)),
        }
    }
}
