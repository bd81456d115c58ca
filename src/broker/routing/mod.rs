//! Lookup of queues by name, and of subscriptions by topic.

mod definition;
mod registry;
mod topics;

pub(super) use definition::{LocalPublisher, SubscriptionDefinition};
pub(super) use registry::QueueRegistry;
pub(super) use topics::{TopicRoute, TopicRouter};
