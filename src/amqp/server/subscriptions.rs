//! The permission checks for durable subscriptions. These functions may wait for the disk.

use std::sync::Arc;

use super::identity::{Action, Identity};
use crate::broker::engine::{EngineSession, QueueReceiver};
use crate::error::{Error, Result};
use crate::names::Destination;
use crate::settings::{ConsumerRequest, SubscriptionKind};

/// Opens a receiver. Creating or replacing a durable subscription needs the administer permission.
pub(super) fn open_receiver(
    session: &EngineSession,
    request: &ConsumerRequest,
    identity: &Identity,
) -> Result<QueueReceiver> {
    if let Some((SubscriptionKind::Durable | SubscriptionKind::SharedDurable, name)) =
        &request.subscription
    {
        let existing = match session.find_durable_subscription(name) {
            Err(Error::NotFound(_)) => None,
            result => Some(result?),
        };
        let requested =
            (request.destination.clone(), request.selector.clone(), request.is_no_local);
        if existing.as_ref() != Some(&requested) {
            for (topic, ..) in existing.iter().chain([&requested]) {
                identity.check_permission(Action::Administer, topic)?;
            }
        }
    }
    session.open_receiver(request)
}

/// A durable subscription's name, and the client that uses it.
#[derive(Clone)]
pub(super) struct DurableSubscription {
    session: Arc<EngineSession>,
    name: String,
    identity: Arc<Identity>,
}

impl DurableSubscription {
    pub(super) fn new(session: &Arc<EngineSession>, name: &str, identity: &Arc<Identity>) -> Self {
        Self { session: session.clone(), name: name.to_owned(), identity: identity.clone() }
    }

    /// Returns the subscription's topic, if the client may administer that topic.
    pub(super) fn find_topic(&self) -> Result<Destination> {
        let (topic, ..) = self.session.find_durable_subscription(&self.name)?;
        self.identity.check_permission(Action::Administer, &topic)?;
        Ok(topic)
    }

    pub(super) fn delete(&self) -> Result<()> {
        self.find_topic()?;
        self.session.unsubscribe(&self.name)
    }
}
