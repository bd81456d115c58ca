//! Names that identify a queue or a subscription.

use std::fmt;

use super::{Destination, Queue};
use crate::util::escape::Escaped;

/// Identifies anything in a broker that stores messages: a queue, or one subscription to a topic.
///
/// Administrative methods accept `impl Into<QueueName>`, so you can pass a `&Queue`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum QueueName {
    /// A queue or a temporary queue.
    #[cfg_attr(feature = "serde", serde(serialize_with = "super::serialization::serialize_name"))]
    Queue(Destination),
    /// A durable subscription, shared or unshared. It retains messages while it has no consumer.
    Durable(SubscriptionName),
    /// A shared non-durable subscription. It is deleted when its last consumer closes.
    Shared(SubscriptionName),
    /// The unshared non-durable subscription of one topic consumer, with the id that the broker
    /// assigned.
    Subscriber(u64),
}

/// The name of a subscription, scoped by a client id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct SubscriptionName {
    /// The client id of the connection that created the subscription, if the connection had one.
    pub client_id: Option<String>,
    /// The name that the application gave the subscription.
    pub name: String,
}

impl QueueName {
    /// Returns the `QueueName` of the durable subscription with this `client_id` and `name`.
    pub fn durable(client_id: Option<&str>, name: &str) -> Self {
        Self::Durable(SubscriptionName {
            client_id: client_id.map(str::to_owned),
            name: name.to_owned(),
        })
    }
}

impl<D: AsRef<Destination>> From<&D> for QueueName {
    fn from(queue: &D) -> Self {
        Self::Queue(queue.as_ref().clone())
    }
}

impl From<Queue> for QueueName {
    fn from(queue: Queue) -> Self {
        Self::Queue(queue.into())
    }
}

impl From<&QueueName> for QueueName {
    fn from(name: &QueueName) -> Self {
        name.clone()
    }
}

impl fmt::Display for QueueName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(queue) => queue.fmt(f),
            Self::Durable(name) => write!(f, "durable subscription {name}"),
            Self::Shared(name) => write!(f, "shared subscription {name}"),
            Self::Subscriber(id) => write!(f, "subscriber {id}"),
        }
    }
}

impl fmt::Display for SubscriptionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(&self.name).fmt(f)?;
        match &self.client_id {
            Some(client_id) => write!(f, " of client {}", Escaped(client_id)),
            None => Ok(()),
        }
    }
}
