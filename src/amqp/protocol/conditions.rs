//! [`Error`] as an AMQP error: a standard condition for every client, and details from which a
//! nookmq client rebuilds the same variant.

use std::collections::BTreeSet;
use std::sync::Mutex;

use fe2o3_amqp_types::definitions::{self, AmqpError, ErrorCondition, Fields, LinkError};
use serde_amqp::Value;

use super::extensions::get_field;
use crate::amqp::codec::errors::create_amqp_error;
use crate::error::{Capacity, Error, Handle, RemoteError, SelectorError};
use crate::names::{Destination, DestinationKind, QueueName, SubscriptionName};

/// The key in an error's `info` whose value is a list of the variant's name and its fields.
const DETAILS: &str = "nookmq:error";
/// The memory that a peer can make this process retain for `&'static str` fields.
const MAX_INTERNED_BYTES: usize = 64 << 10;

const HANDLES: [Handle; 4] =
    [Handle::Broker, Handle::Connection, Handle::Session, Handle::Consumer];
const DESTINATION_KINDS: [DestinationKind; 4] = [
    DestinationKind::Queue,
    DestinationKind::Topic,
    DestinationKind::TemporaryQueue,
    DestinationKind::TemporaryTopic,
];

/// Creates a list of values, each converted with `Value::from`.
macro_rules! list {
    ($($item:expr),*) => { Value::List(vec![$(Value::from($item)),*]) };
}

pub(crate) fn encode_error(error: &Error, includes_details: bool) -> definitions::Error {
    let description = match error {
        // The text of these variants is written from the client's perspective.
        Error::Remote(RemoteError::Malformed(text) | RemoteError::Unauthorized(text)) => {
            text.clone()
        }
        error => error.to_string(),
    };
    let mut info = Fields::new();
    if let Error::ClientIdInUse(_) = error {
        info.insert("invalid-field".into(), Value::Symbol("container-id".into()));
    }
    if includes_details && let Some(details) = encode_details(error) {
        info.insert(DETAILS.into(), details);
    }
    let info = (!info.is_empty()).then(|| Box::new(info));
    definitions::Error { info, ..create_amqp_error(get_condition(error), &description) }
}

/// Returns `None` unless [`encode_error`] included the details.
pub(crate) fn decode_error(error: &definitions::Error) -> Option<Error> {
    decode_details(get_field(error.info.as_deref(), DETAILS)?)
}

fn get_condition(error: &Error) -> ErrorCondition {
    let condition = match error {
        Error::Remote(RemoteError::Unauthorized(_)) => AmqpError::UnauthorizedAccess,
        Error::Remote(RemoteError::Malformed(_)) => AmqpError::DecodeError,
        Error::NotFound(_) | Error::InvalidDestination { .. } => AmqpError::NotFound,
        Error::InUse { .. } => AmqpError::ResourceLocked,
        Error::LimitExceeded { what, .. } if what.starts_with("the message's size") => {
            return LinkError::MessageSizeExceeded.into();
        }
        Error::Full(_) | Error::NeverFits(_) | Error::LimitExceeded { .. } => {
            AmqpError::ResourceLimitExceeded
        }
        Error::ClientIdInUse(_)
        | Error::InvalidName { .. }
        | Error::InvalidSelector(_)
        | Error::InvalidPriority(_)
        | Error::InvalidProperty { .. } => AmqpError::InvalidField,
        Error::Closed(_) | Error::IllegalState(_) | Error::DeliveryEnded => AmqpError::IllegalState,
        Error::ClientIdRequired | Error::NoPersistence => AmqpError::PreconditionFailed,
        Error::Unsupported(_) => AmqpError::NotImplemented,
        _ => AmqpError::InternalError,
    };
    condition.into()
}

fn encode_details(error: &Error) -> Option<Value> {
    Some(match error {
        Error::Closed(handle) => list!["closed", find_index(&HANDLES, handle)],
        Error::IllegalState(reason) => list!["illegal-state", *reason],
        Error::DeliveryEnded => list!["delivery-ended"],
        Error::ClientIdRequired => list!["client-id-required"],
        Error::ClientIdInUse(id) => list!["client-id-in-use", &**id],
        Error::InvalidName { name, reason } => list!["invalid-name", &**name, *reason],
        Error::InvalidDestination { destination, reason } => {
            list!["invalid-destination", encode_destination(destination), *reason]
        }
        Error::InvalidSelector(error) => list!["invalid-selector", error.reason()],
        Error::NotFound(name) => list!["not-found", encode_queue_name(name)],
        Error::InUse { what, reason } => list!["in-use", &**what, *reason],
        Error::InvalidPriority(priority) => list!["invalid-priority", u64::from(*priority)],
        Error::InvalidProperty { name, reason } => list!["invalid-property", &**name, *reason],
        Error::LimitExceeded { what, size, limit } => list!["limit-exceeded", *what, *size, *limit],
        Error::Full(capacity) => list!["full", encode_capacity(capacity)],
        Error::NeverFits(capacity) => list!["never-fits", encode_capacity(capacity)],
        Error::NoPersistence => list!["no-persistence"],
        Error::Unsupported(reason) => list!["unsupported", &**reason],
        Error::UnreadableRecord(id) => list!["unreadable-record", *id],
        Error::OutcomeUnknown(cause) => {
            let details = encode_details(cause);
            list!["outcome-unknown", details.unwrap_or_else(|| list!["refused", cause.to_string()])]
        }
        _ => return None,
    })
}

fn decode_details(details: &Value) -> Option<Error> {
    use Value::{String as Text, Ulong};
    Some(match split_list(details)? {
        ("closed", [Ulong(index)]) => Error::Closed(*HANDLES.get(*index as usize)?),
        ("illegal-state", [Text(reason)]) => Error::IllegalState(intern_text(reason)?),
        ("delivery-ended", []) => Error::DeliveryEnded,
        ("client-id-required", []) => Error::ClientIdRequired,
        ("client-id-in-use", [Text(id)]) => Error::ClientIdInUse(id.clone()),
        ("invalid-name", [Text(name), Text(reason)]) => {
            Error::invalid_name(name, intern_text(reason)?)
        }
        ("invalid-destination", [destination, Text(reason)]) => {
            Error::invalid_destination(&decode_destination(destination)?, intern_text(reason)?)
        }
        ("invalid-selector", [Text(reason)]) => SelectorError::new("", 0, reason.clone()).into(),
        ("not-found", [name]) => Error::NotFound(Box::new(decode_queue_name(name)?)),
        ("in-use", [Text(what), Text(reason)]) => Error::in_use(what, intern_text(reason)?),
        ("invalid-priority", [Ulong(priority)]) => {
            Error::InvalidPriority((*priority).try_into().ok()?)
        }
        ("invalid-property", [Text(name), Text(reason)]) => {
            Error::invalid_property(name, intern_text(reason)?)
        }
        ("limit-exceeded", [Text(what), Ulong(size), Ulong(limit)]) => {
            Error::LimitExceeded { what: intern_text(what)?, size: *size, limit: *limit }
        }
        ("full", [capacity]) => Error::Full(decode_capacity(capacity)?),
        ("never-fits", [capacity]) => Error::NeverFits(decode_capacity(capacity)?),
        ("no-persistence", []) => Error::NoPersistence,
        ("unsupported", [Text(reason)]) => Error::Unsupported(reason.clone()),
        ("unreadable-record", [Ulong(id)]) => Error::UnreadableRecord(*id),
        ("outcome-unknown", [cause]) => Error::OutcomeUnknown(Box::new(decode_details(cause)?)),
        ("refused", [Text(reason)]) => RemoteError::Refused(reason.clone()).into(),
        _ => return None,
    })
}

/// Splits a list into its leading tag and its other items.
fn split_list(value: &Value) -> Option<(&str, &[Value])> {
    match value {
        Value::List(items) if let [Value::String(tag), fields @ ..] = &items[..] => {
            Some((tag, fields))
        }
        _ => None,
    }
}

fn find_index<T: PartialEq>(table: &[T], item: &T) -> u64 {
    table.iter().position(|candidate| candidate == item).unwrap_or(table.len()) as u64
}

/// Returns a static copy of `text`, or `None` once the copies would exceed `MAX_INTERNED_BYTES`.
fn intern_text(text: &str) -> Option<&'static str> {
    static TEXTS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut texts = TEXTS.lock().ok()?;
    let count_bytes = |texts: &BTreeSet<&str>| texts.iter().map(|text| text.len()).sum::<usize>();
    if !texts.contains(text) && count_bytes(&texts) + text.len() <= MAX_INTERNED_BYTES {
        texts.insert(text.to_owned().leak());
    }
    texts.get(text).copied()
}

fn encode_destination(destination: &Destination) -> Value {
    list![destination.name(), find_index(&DESTINATION_KINDS, &destination.kind())]
}

fn decode_destination(value: &Value) -> Option<Destination> {
    let (name, [Value::Ulong(index)]) = split_list(value)? else { return None };
    Some(Destination::new_unchecked(*DESTINATION_KINDS.get(*index as usize)?, name))
}

pub(crate) fn encode_queue_name(name: &QueueName) -> Value {
    let encode_subscription =
        |tag: &str, SubscriptionName { client_id, name }: &SubscriptionName| {
            list![tag, &**name, client_id.clone().map_or(Value::Null, Value::String)]
        };
    match name {
        QueueName::Queue(queue) => list!["queue", encode_destination(queue)],
        QueueName::Durable(name) => encode_subscription("durable", name),
        QueueName::Shared(name) => encode_subscription("shared", name),
        QueueName::Subscriber(id) => list!["subscriber", *id],
    }
}

pub(crate) fn decode_queue_name(value: &Value) -> Option<QueueName> {
    let decode_subscription = |name: &str, client_id: &Value| SubscriptionName {
        client_id: if let Value::String(id) = client_id { Some(id.clone()) } else { None },
        name: name.to_owned(),
    };
    Some(match split_list(value)? {
        ("queue", [queue]) => QueueName::Queue(decode_destination(queue)?),
        ("durable", [Value::String(name), id]) => QueueName::Durable(decode_subscription(name, id)),
        ("shared", [Value::String(name), id]) => QueueName::Shared(decode_subscription(name, id)),
        ("subscriber", [Value::Ulong(id)]) => QueueName::Subscriber(*id),
        _ => return None,
    })
}

fn encode_capacity(capacity: &Capacity) -> Value {
    match capacity {
        Capacity::Queue(name) => encode_queue_name(name),
        Capacity::DeadLetters { origin, dead_letter_queue } => {
            list!["dead-letters", encode_queue_name(origin), encode_destination(dead_letter_queue)]
        }
        Capacity::Memory => list!["memory"],
        Capacity::Disk => list!["disk"],
        Capacity::Remote => list!["remote"],
    }
}

fn decode_capacity(value: &Value) -> Option<Capacity> {
    Some(match split_list(value)? {
        ("dead-letters", [origin, dead_letter_queue]) => Capacity::DeadLetters {
            origin: Box::new(decode_queue_name(origin)?),
            dead_letter_queue: decode_destination(dead_letter_queue)?,
        },
        ("memory", _) => Capacity::Memory,
        ("disk", _) => Capacity::Disk,
        ("remote", _) => Capacity::Remote,
        _ => Capacity::Queue(Box::new(decode_queue_name(value)?)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_with_details_is_decoded_to_same_variant() {
        let topic = Destination::new_unchecked(DestinationKind::TemporaryTopic, "ID:1");
        let subscription = Box::new(QueueName::durable(Some("client"), "a|b"));
        for error in [
            Error::Closed(Handle::Consumer),
            Error::IllegalState("reason"),
            Error::DeliveryEnded,
            Error::ClientIdRequired,
            Error::ClientIdInUse("client".into()),
            Error::invalid_name("name", "reason"),
            Error::invalid_destination(&topic, "reason"),
            SelectorError::new("", 0, "reason").into(),
            Error::NotFound(Box::new(QueueName::durable(None, "name"))),
            Error::in_use(&topic, "reason"),
            Error::InvalidPriority(10),
            Error::invalid_property("name", "reason"),
            Error::LimitExceeded { what: "size", size: 2, limit: 1 },
            Error::Full(Capacity::Queue(subscription)),
            Error::Full(Capacity::Queue(Box::new(QueueName::Subscriber(7)))),
            Error::NeverFits(Capacity::Queue(Box::new(QueueName::Queue(topic.clone())))),
            Error::NeverFits(Capacity::Disk),
            Error::NoPersistence,
            Error::Unsupported("reason".into()),
            Error::UnreadableRecord(3),
            Error::OutcomeUnknown(Box::new(Error::Closed(Handle::Broker))),
        ] {
            let bytes = serde_amqp::to_vec(&encode_error(&error, true)).unwrap();
            let decoded = decode_error(&serde_amqp::from_slice(&bytes).unwrap());
            assert_eq!(format!("{decoded:?}"), format!("{:?}", Some(&error)));
            assert!(decode_error(&encode_error(&error, false)).is_none());
        }
    }
}
