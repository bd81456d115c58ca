//! The conventions that give a client the embedded broker's behaviour through a nookmq server.

use std::time::Duration;

use fe2o3_amqp_types::definitions::{self, ErrorCondition, Fields};
use fe2o3_amqp_types::messaging::{Accepted, Modified, Outcome, Rejected, Released};
use serde_amqp::Value;

#[cfg_attr(not(feature = "server"), allow(unused_imports))]
pub(crate) use crate::amqp::codec::capabilities::{ACCEPTS_PERSISTENT, EXTENSIONS, HAS_STORE};
use crate::message::{Disposition, Message};
use crate::runtime::convert_to_nanos;

/// The connection capability for sender links without an address.
pub(crate) const ANONYMOUS_RELAY: &str = "ANONYMOUS-RELAY";

/// Attach property: consumers with the same number own a Unit-of-Order together.
pub(crate) const SESSION: &str = "nookmq:session";
/// Attach property: whether the session may have several messages of one unit in flight.
pub(crate) const MULTIPLE_IN_FLIGHT: &str = "nookmq:multiple-in-flight";
/// Attach property: whether the consumer is exclusive.
pub(crate) const EXCLUSIVE: &str = "nookmq:exclusive";
/// Attach property: the subscription's name, which is otherwise part of the link's name.
pub(crate) const SUBSCRIPTION: &str = "nookmq:subscription";
/// Attach and flow property: a [`ConsumerStatus`].
pub(crate) const STATUS: &str = "nookmq:status";
/// Property of the attach response: the queue or subscription that the consumer receives from.
pub(crate) const QUEUE_NAME: &str = "nookmq:queue-name";

/// Annotation of a `modified` outcome: the delay before the redelivery, in nanoseconds.
const RETRY_AFTER: &str = "x-opt-nookmq-retry-after";
/// Annotation of a `modified` outcome: acknowledge the message, but retain its Unit-of-Order.
const RETAIN_UNIT: &str = "x-opt-nookmq-retain-unit";
/// Annotation of a `modified` outcome: mark the message as redelivered without spending an attempt.
const INTERRUPTED: &str = "x-opt-nookmq-interrupted";
/// The condition of a `rejected` outcome whose description is the dead letter's exact reason.
const DEAD_LETTER: &str = "nookmq:dead-letter";
const DEFAULT_REJECTION_REASON: &str = "the consumer rejected the message";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConsumerStatus {
    NeverStarted,
    Started,
    Stopped,
    /// The consumer is closed, but its deliveries can still be settled.
    Closed,
}

impl ConsumerStatus {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::NeverStarted => "never-started",
            Self::Started => "started",
            Self::Stopped => "stopped",
            Self::Closed => "closed",
        }
    }

    pub(crate) fn from_properties(properties: Option<&Fields>) -> Option<Self> {
        let text = get_text_field(properties, STATUS)?;
        let statuses = [Self::NeverStarted, Self::Started, Self::Stopped, Self::Closed];
        statuses.into_iter().find(|status| status.as_str() == text)
    }
}

pub(crate) fn get_field<'a>(fields: Option<&'a Fields>, key: &str) -> Option<&'a Value> {
    fields?.iter().find_map(|(name, value)| (name.0 == key).then_some(value))
}

pub(crate) fn get_text_field<'a>(fields: Option<&'a Fields>, key: &str) -> Option<&'a str> {
    match get_field(fields, key)? {
        Value::String(text) => Some(text),
        Value::Symbol(symbol) => Some(&symbol.0),
        _ => None,
    }
}

pub(crate) fn get_bool_field(fields: Option<&Fields>, key: &str) -> Option<bool> {
    match get_field(fields, key)? {
        Value::Bool(value) => Some(*value),
        _ => None,
    }
}

/// Accepts signed types too, because Python and JavaScript encode a plain integer as one.
pub(crate) fn get_integer_field(fields: Option<&Fields>, key: &str) -> Option<u64> {
    match *get_field(fields, key)? {
        Value::Ulong(value) => Some(value),
        Value::Uint(value) => Some(value.into()),
        Value::Long(value) => value.try_into().ok(),
        Value::Int(value) => value.try_into().ok(),
        _ => None,
    }
}

fn create_modified_outcome(delivery_failed: bool, annotation: Option<(&str, Value)>) -> Outcome {
    Outcome::Modified(Modified {
        delivery_failed: Some(delivery_failed),
        undeliverable_here: None,
        message_annotations: annotation
            .map(|(key, value)| Fields::from_iter([(key.into(), value)])),
    })
}

pub(crate) fn encode_disposition(disposition: &Disposition) -> Outcome {
    match disposition {
        Disposition::Acknowledge => Outcome::Accepted(Accepted {}),
        Disposition::Release => Outcome::Released(Released {}),
        Disposition::Fail => create_modified_outcome(true, None),
        Disposition::RetryAfter(delay) => {
            create_modified_outcome(true, Some((RETRY_AFTER, convert_to_nanos(*delay).into())))
        }
        Disposition::Defer(delay) => {
            create_modified_outcome(false, Some((RETRY_AFTER, convert_to_nanos(*delay).into())))
        }
        Disposition::Interrupt => create_modified_outcome(false, Some((INTERRUPTED, true.into()))),
        Disposition::DeadLetter(rejection) => {
            let condition = ErrorCondition::Custom(DEAD_LETTER.into());
            let error = definitions::Error::new(condition, rejection.reason.clone(), None);
            Outcome::Rejected(Rejected { error: Some(error) })
        }
    }
}

/// Converts the outcome that any AMQP client gives to `message`.
pub(crate) fn decode_disposition(outcome: &Outcome, message: Option<&Message>) -> Disposition {
    match outcome {
        Outcome::Accepted(_) => Disposition::Acknowledge,
        Outcome::Released(_) | Outcome::Declared(_) => Disposition::Release,
        Outcome::Rejected(Rejected { error }) => {
            let reason = error.as_ref().and_then(|error| error.description.as_deref());
            Disposition::from_reason(message, reason.unwrap_or(DEFAULT_REJECTION_REASON))
        }
        Outcome::Modified(modified) => {
            let annotations = modified.message_annotations.as_ref();
            let delay = get_integer_field(annotations, RETRY_AFTER);
            // A queue cannot exclude one consumer, so an undeliverable message counts as failed.
            let has_failed =
                modified.delivery_failed == Some(true) || modified.undeliverable_here == Some(true);
            match (has_failed, delay.map(Duration::from_nanos)) {
                (true, Some(delay)) => Disposition::RetryAfter(delay),
                (true, None) => Disposition::Fail,
                (false, Some(delay)) => Disposition::Defer(delay),
                (false, None) if get_bool_field(annotations, INTERRUPTED) == Some(true) => {
                    Disposition::Interrupt
                }
                (false, None) => Disposition::Release,
            }
        }
    }
}

/// Creates the outcome that acknowledges a message and retains its Unit-of-Order until the
/// delivery is settled.
pub(crate) fn create_retain_unit_outcome() -> Outcome {
    create_modified_outcome(false, Some((RETAIN_UNIT, true.into())))
}

pub(crate) fn is_retain_unit_outcome(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Modified(modified)
        if get_bool_field(modified.message_annotations.as_ref(), RETAIN_UNIT) == Some(true))
}
