//! Destinations, queue names, wildcard patterns and ids.

mod destination;
pub(crate) mod id;
pub(crate) mod pattern;
mod queue_name;
#[cfg(feature = "serde")]
mod serialization;

pub use destination::{Destination, DestinationKind, Queue, Topic};
pub use id::MessageId;
pub(crate) use id::{IdGenerator, TransactionId};
pub use queue_name::{QueueName, SubscriptionName};
