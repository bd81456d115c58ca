//! The definition of a subscription.

use std::sync::Arc;

use crate::broker::persistence::SubscriptionRecord;
use crate::names::{Destination, SubscriptionName};
use crate::selector::Selector;

/// The publisher whose messages a no-local subscription excludes.
#[derive(Clone, PartialEq, Eq)]
pub(in crate::broker) enum LocalPublisher {
    ConnectionId(u64),
    ClientId(Arc<str>),
}

/// Two subscriptions with the same name are the same subscription if their definitions are equal.
#[derive(Clone, PartialEq)]
pub(in crate::broker) struct SubscriptionDefinition {
    pub topic: Destination,
    pub selector: Option<Selector>,
    pub excluded_publisher: Option<LocalPublisher>,
    pub is_shared: bool,
}

impl SubscriptionDefinition {
    pub fn from_record(record: &SubscriptionRecord) -> Self {
        let excluded_publisher = match &record.name.client_id {
            Some(id) if record.is_no_local => Some(LocalPublisher::ClientId(id.as_str().into())),
            _ => None,
        };
        Self {
            topic: record.topic.clone(),
            selector: record.selector.clone(),
            excluded_publisher,
            is_shared: record.is_shared,
        }
    }

    /// Returns a checksum that is the same in every run, and for every spelling of the selector.
    pub fn get_fingerprint(&self) -> u32 {
        let selector = self.selector.as_ref().map(Selector::format_canonically);
        let is_no_local = self.excluded_publisher.is_some();
        let text = format!("{is_no_local} {}\0{}", self.topic.name(), selector.unwrap_or_default());
        crc32fast::hash(text.as_bytes())
    }

    pub fn to_record(&self, name: &SubscriptionName) -> SubscriptionRecord {
        SubscriptionRecord {
            name: name.clone(),
            topic: self.topic.clone(),
            selector: self.selector.clone(),
            is_shared: self.is_shared,
            is_no_local: self.excluded_publisher.is_some(),
        }
    }
}
