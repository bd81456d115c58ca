//! The settings of brokers and connection factories, and their validation.

mod backoff;
mod broker;
mod consumer;
mod dead_letter;
#[cfg(feature = "serde")]
mod deserialize;
mod factory;
#[cfg(feature = "serde")]
mod file;
mod limits;
mod policy;
mod policy_index;
mod range;
#[cfg(feature = "server")]
mod server;
#[cfg(test)]
mod tests;
#[cfg(any(feature = "serde", feature = "amqp"))]
pub(crate) mod units;

pub use backoff::Backoff;
pub use broker::BrokerSettings;
pub(crate) use consumer::{ConsumerRequest, SubscriptionKind};
pub(crate) use dead_letter::{DEFAULT_DEAD_LETTER_QUEUE, get_dead_letter_queue};
pub(crate) use factory::DefaultOrderUnit;
pub use factory::FactorySettings;
#[cfg(feature = "serde")]
pub use file::Settings;
pub use limits::Limits;
pub(crate) use policy::ResolvedPolicy;
pub use policy::{OnExpiry, Policy, WhenFull};
#[cfg(feature = "server")]
pub use server::{Permissions, ServerLimits, ServerSettings, ServerTls, User};
