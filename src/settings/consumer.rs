//! The options of a consumer.

use crate::names::Destination;
use crate::selector::Selector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SubscriptionKind {
    Durable,
    Shared,
    SharedDurable,
}

impl SubscriptionKind {
    pub(crate) fn is_shared(self) -> bool {
        self != Self::Durable
    }
}

/// A request to create a consumer.
#[derive(Clone, Debug)]
pub(crate) struct ConsumerRequest {
    pub destination: Destination,
    pub selector: Option<Selector>,
    pub subscription: Option<(SubscriptionKind, String)>,
    pub is_no_local: bool,
    pub is_exclusive: bool,
    /// Whether the session may hold several messages of one unit.
    pub allows_multiple_in_flight: bool,
    /// Whether this is a pool's worker, which processes one message at a time.
    pub is_pooled: bool,
}
