//! Destinations, queues and subscriptions in JSON.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::value::QuotedNumber;
use super::{Result, reject_line};
use crate::names::{Destination, DestinationKind, Queue, QueueName, SubscriptionName, Topic};
use crate::settings::Limits;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum NameRecord<'a> {
    Queue(Cow<'a, str>),
    Topic(Cow<'a, str>),
    TemporaryQueue(Cow<'a, str>),
    TemporaryTopic(Cow<'a, str>),
    Durable(SubscriptionNameRecord<'a>),
    Shared(SubscriptionNameRecord<'a>),
    Subscriber(QuotedNumber<u64>),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a subscription's name and client_id")]
pub(super) struct SubscriptionNameRecord<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<Cow<'a, str>>,
    pub name: Cow<'a, str>,
}

impl<'a> From<&'a SubscriptionName> for SubscriptionNameRecord<'a> {
    fn from(name: &'a SubscriptionName) -> Self {
        Self { client_id: name.client_id.as_ref().map(Cow::from), name: Cow::from(&name.name) }
    }
}

impl SubscriptionNameRecord<'_> {
    pub(super) fn into_name(self, limits: &Limits) -> Result<SubscriptionName> {
        self.client_id.iter().chain([&self.name]).try_for_each(|name| limits.check_name(name))?;
        Ok(SubscriptionName {
            client_id: self.client_id.map(Cow::into_owned),
            name: self.name.into_owned(),
        })
    }
}

impl<'a> From<&'a Destination> for NameRecord<'a> {
    fn from(destination: &'a Destination) -> Self {
        let name = destination.name().into();
        match destination.kind() {
            DestinationKind::Queue => Self::Queue(name),
            DestinationKind::Topic => Self::Topic(name),
            DestinationKind::TemporaryQueue => Self::TemporaryQueue(name),
            DestinationKind::TemporaryTopic => Self::TemporaryTopic(name),
        }
    }
}

impl<'a> From<&'a QueueName> for NameRecord<'a> {
    fn from(queue: &'a QueueName) -> Self {
        match queue {
            QueueName::Queue(queue) => queue.into(),
            QueueName::Durable(name) => Self::Durable(name.into()),
            QueueName::Shared(name) => Self::Shared(name.into()),
            QueueName::Subscriber(subscriber_id) => Self::Subscriber(QuotedNumber(*subscriber_id)),
        }
    }
}

impl NameRecord<'_> {
    pub(super) fn into_destination(self, limits: &Limits) -> Result<Destination> {
        let create_temporary = |kind, name: &str| {
            limits.check_name(name).map(|()| Destination::new_unchecked(kind, name))
        };
        let destination = match self {
            Self::Queue(name) => Queue::new(name)?.into(),
            Self::Topic(name) => Topic::new(name)?.into(),
            Self::TemporaryQueue(name) => create_temporary(DestinationKind::TemporaryQueue, &name)?,
            Self::TemporaryTopic(name) => create_temporary(DestinationKind::TemporaryTopic, &name)?,
            _ => return reject_line("a destination is a queue or a topic, not a subscription"),
        };
        limits.check_destination(&destination)?;
        Ok(destination)
    }

    pub(super) fn into_queue(self, limits: &Limits) -> Result<QueueName> {
        Ok(match self {
            Self::Durable(name) => QueueName::Durable(name.into_name(limits)?),
            Self::Shared(name) => QueueName::Shared(name.into_name(limits)?),
            Self::Subscriber(QuotedNumber(subscriber_id)) => QueueName::Subscriber(subscriber_id),
            Self::Topic(_) | Self::TemporaryTopic(_) => {
                return reject_line("a topic stores no messages; specify one of its subscriptions");
            }
            queue => QueueName::Queue(queue.into_destination(limits)?),
        })
    }

    /// Accepts only the kinds of queue that persist across a restart.
    pub(super) fn into_persistent_queue(self, limits: &Limits) -> Result<QueueName> {
        match self {
            Self::Queue(_) | Self::Durable(_) => self.into_queue(limits),
            _ => reject_line("`in` must name a queue or a durable subscription"),
        }
    }
}
