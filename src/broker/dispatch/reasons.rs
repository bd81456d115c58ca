//! The public types that explain why a queue's messages are not delivered.

use std::fmt;
use std::time::Duration;

use crate::util::escape::Escaped;

/// One reason why messages remain in a queue. `Display` formats it as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(tag = "reason", rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Reason {
    /// The queue has no messages. Sends in an open transaction count only after the commit.
    Empty,
    /// The queue is [paused](crate::Broker::pause).
    Paused,
    /// The queue has no consumer.
    NoConsumers,
    /// A consumer's connection was never [started](crate::Connection::start).
    NeverStarted {
        /// The consumer.
        consumer: ConsumerInfo,
    },
    /// A consumer's connection is [stopped](crate::Connection::stop).
    Stopped {
        /// The consumer.
        consumer: ConsumerInfo,
    },
    /// Only one consumer may receive, and the others are on standby.
    Exclusive {
        /// The active consumer.
        consumer: ConsumerInfo,
    },
    /// A consumer has been delivered messages that its session has not settled.
    Held {
        /// The consumer, which may have closed since.
        consumer: ConsumerInfo,
        /// The number of messages.
        messages: u64,
        /// The time since the consumer last had no unsettled messages.
        #[cfg_attr(
            feature = "serde",
            serde(serialize_with = "crate::message::serialization::as_seconds")
        )]
        held_for: Duration,
    },
    /// Every consumer has a selector, and no selector matches these messages.
    NoSelectorMatches {
        /// The number of examined messages that match no selector.
        messages: u64,
        /// The number of messages examined, from the front of the queue: at most 10,000.
        examined: u64,
    },
    /// Messages are ready, and no started consumer is waiting for one: the consumers are busy, or
    /// do not call `receive`.
    NotReceiving {
        /// The number of ready messages.
        messages: u64,
    },
    /// Messages wait for the delivery time that their senders set.
    Delayed {
        /// The number of messages.
        messages: u64,
        /// The time until the earliest delivery.
        #[cfg_attr(
            feature = "serde",
            serde(serialize_with = "crate::message::serialization::as_seconds")
        )]
        due_in: Duration,
    },
    /// Messages have failed, and wait for their next attempts.
    Retrying {
        /// The number of messages.
        messages: u64,
        /// The time until the earliest delivery.
        #[cfg_attr(
            feature = "serde",
            serde(serialize_with = "crate::message::serialization::as_seconds")
        )]
        due_in: Duration,
    },
    /// A Unit-of-Order is blocked.
    Unit {
        /// The unit's name.
        name: String,
        /// The number of waiting messages in the unit.
        waiting: u64,
        /// What blocks the unit.
        blocker: Blocker,
    },
    /// A message group is blocked.
    Group {
        /// The group's name.
        name: String,
        /// The number of waiting messages in the group.
        waiting: u64,
        /// What blocks the group.
        blocker: Blocker,
    },
    /// The queue is full, and sends are waiting for capacity.
    SendersWaiting {
        /// The number of waiting sends.
        senders: u64,
    },
}

/// What blocks a Unit-of-Order or a message group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Blocker {
    /// The unit is parked until it is [resumed](crate::Broker::resume_unit).
    Parked,
    /// This consumer owns the unit or group.
    HeldBy(ConsumerInfo),
    /// The unit's first message was sent in a transaction that is still open.
    Uncommitted,
    /// The unit's first message is delayed for this remaining duration.
    Delay(
        #[cfg_attr(
            feature = "serde",
            serde(serialize_with = "crate::message::serialization::as_seconds")
        )]
        Duration,
    ),
    /// A message of the unit or group is waiting to be retried.
    Retry,
}

/// Identifies a consumer. The numeric ids are unique in the broker and increase with creation time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ConsumerInfo {
    /// The consumer's id.
    pub number: u64,
    /// The id of the consumer's session.
    pub session: u64,
    /// The id of the consumer's connection.
    pub connection: u64,
    /// The connection's client id.
    pub client_id: Option<String>,
    /// The consumer's selector.
    pub selector: Option<String>,
}

/// Formats a count and a noun, which is plural unless the count is 1.
struct Pluralized(u64, &'static str);

impl fmt::Display for Pluralized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(count, noun) = *self;
        write!(f, "{count} {noun}{}", if count == 1 { "" } else { "s" })
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_count = |messages: &u64| Pluralized(*messages, "message");
        match self {
            Self::Empty => f.write_str("the queue is empty"),
            Self::Paused => f.write_str("the queue is paused; call Broker::resume"),
            Self::NoConsumers => f.write_str("the queue has no consumer"),
            Self::NeverStarted { consumer } => {
                write!(f, "the connection of {consumer} was never started; call Connection::start")
            }
            Self::Stopped { consumer } => write!(f, "the connection of {consumer} is stopped"),
            Self::Exclusive { consumer } => write!(f, "only the exclusive {consumer} may receive"),
            Self::Held { consumer, messages, held_for } => write!(
                f,
                "{consumer} holds {} unsettled, and has held some for {held_for:?}",
                format_count(messages)
            ),
            Self::NoSelectorMatches { messages, examined } => write!(
                f,
                "no consumer's selector matches {messages} of the {} examined",
                format_count(examined)
            ),
            Self::NotReceiving { messages } => {
                write!(f, "{} ready, and no consumer is asking for one", format_count(messages))
            }
            Self::Delayed { messages, due_in } => {
                write!(f, "{} delayed; the first is due in {due_in:?}", format_count(messages))
            }
            Self::Retrying { messages, due_in } => write!(
                f,
                "{} waiting to be retried; the first is due in {due_in:?}",
                format_count(messages)
            ),
            Self::Unit { name, waiting, blocker } => write!(
                f,
                "unit \"{}\", with {} waiting, {blocker}",
                Escaped(name),
                format_count(waiting)
            ),
            Self::Group { name, waiting, blocker } => write!(
                f,
                "group \"{}\", with {} waiting, {blocker}",
                Escaped(name),
                format_count(waiting)
            ),
            Self::SendersWaiting { senders } => write!(
                f,
                "the queue is full, with {} waiting for capacity",
                Pluralized(*senders, "send")
            ),
        }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Parked => f.write_str("is parked; call Broker::resume_unit"),
            Self::HeldBy(consumer) => write!(f, "is held by {consumer}"),
            Self::Uncommitted => f.write_str("is behind a send that is not yet committed"),
            Self::Delay(due_in) => {
                write!(f, "is behind a delayed message that is due in {due_in:?}")
            }
            Self::Retry => f.write_str("is behind a message that waits to be retried"),
        }
    }
}

impl fmt::Display for ConsumerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "consumer {} (session {}, ", self.number, self.session)?;
        match &self.client_id {
            Some(id) => write!(f, "client \"{}\"", Escaped(id))?,
            None => write!(f, "connection {}", self.connection)?,
        }
        if let Some(selector) = &self.selector {
            write!(f, ", selector {}", Escaped(selector))?;
        }
        f.write_str(")")
    }
}
