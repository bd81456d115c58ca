//! Per-destination policies.

use super::{Backoff, range};
use crate::error::{Error, Result};
use crate::names::Queue;

/// The action for a message whose time to live elapses before it is consumed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Deserialize), serde(rename_all = "snake_case"))]
pub enum OnExpiry {
    /// The message is discarded and counted in the queue's statistics.
    #[default]
    Discard,
    /// The message moves to the destination's dead-letter queue.
    DeadLetter,
    /// The message moves to the given queue as a dead letter.
    MoveTo(Queue),
}

/// The behaviour of a send to a destination that is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Deserialize), serde(rename_all = "snake_case"))]
pub enum WhenFull {
    /// The send waits for capacity until its timeout elapses.
    #[default]
    Wait,
    /// The send succeeds, and its commit drops the oldest messages that are not in flight. This
    /// also applies at the broker's memory and disk limits. The queue's statistics count the drops.
    DropOldest,
}

/// Declares each setting once: optional in a [`Policy`], and resolved in [`ResolvedPolicy`].
macro_rules! define_policy {
    ($($(#[$doc:meta])* $name:ident: $argument:ty => $resolved:ty = $default:expr $(, with $range:literal)?;)*) => {
        /// The delivery and capacity settings for the destinations that match a pattern. See
        /// [`BrokerSettings::policy`](super::BrokerSettings::policy).
        ///
        /// A policy overrides only the keys that it sets. On a topic, it applies to each
        /// subscription.
        ///
        /// ```
        /// use nookmq::{Backoff, Broker, Policy};
        /// use std::time::Duration;
        ///
        /// let policy = Policy::new().max_deliveries(20).backoff(Backoff::fixed(Duration::from_secs(5)));
        /// let broker = Broker::builder().policy("payments.>", policy).in_memory()?;
        /// # Ok::<(), nookmq::Error>(())
        /// ```
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[cfg_attr(
            feature = "serde",
            derive(serde::Deserialize),
            serde(default, deny_unknown_fields, expecting = "a table of a policy's settings")
        )]
        pub struct Policy {
            $(
                $(#[cfg_attr(feature = "serde", serde(with = $range))])?
                pub(crate) $name: Option<$resolved>,
            )*
        }

        impl Policy {
            $(
                $(#[$doc])*
                #[must_use]
                pub fn $name(self, $name: $argument) -> Self {
                    Self { $name: Some($name.into()), ..self }
                }
            )*
        }

        /// The defaults, overridden by every matching [`Policy`].
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub(crate) struct ResolvedPolicy {
            $(pub $name: $resolved,)*
            /// Whether this is a dead-letter queue, which never dead-letters a message.
            pub is_dead_letter_queue: bool,
            /// Whether expired messages are retained for a broker that has the application's
            /// policy.
            pub retains_expired_messages: bool,
        }

        impl Default for ResolvedPolicy {
            fn default() -> Self {
                Self { $($name: $default,)* is_dead_letter_queue: false, retains_expired_messages: false }
            }
        }

        impl ResolvedPolicy {
            pub(crate) fn apply_policy(&mut self, policy: &Policy) {
                $(if let Some(value) = &policy.$name {
                    self.$name.clone_from(value);
                })*
            }
        }
    };
}

define_policy! {
    /// Sets the number of failed deliveries after which a message moves to the dead-letter queue.
    /// The default is 10, and `u32::MAX` means no limit.
    max_deliveries: u32 => u32 = 10, with "range::max_deliveries";
    /// Sets the delay before each redelivery of a failed message.
    backoff: Backoff => Backoff = Backoff::default();
    /// Sets the dead-letter queue, which receives messages that cannot be processed. The default is
    /// `DLQ.<name>` for a queue, `DLQ.subscription.<client id>.<name>` for a durable subscription,
    /// and `DLQ` otherwise.
    dead_letter_queue: Queue => Option<Queue> = None;
    /// Sets the action for a message that expires. By default, the message is discarded.
    on_expiry: OnExpiry => OnExpiry = OnExpiry::Discard;
    /// Sets the memory that the destination may use in bytes, including overhead, unsettled
    /// messages, parked units and its dead letters. The default is 512 MiB.
    memory_limit: u64 => u64 = 512 << 20, with "range::memory_limit";
    /// Sets the maximum number of messages in the destination, including unsettled messages. By
    /// default, only the memory limit applies.
    max_messages: u64 => u64 = u64::MAX, with "range::max_messages";
    /// Sets the behaviour of a send when the destination is full. By default, the send waits.
    when_full: WhenFull => WhenFull = WhenFull::Wait;
    /// Sets whether a dead-lettered or expired message parks its Unit-of-Order. A parked unit
    /// delivers nothing until [`Broker::resume_unit`](crate::Broker::resume_unit) is called. By
    /// default, the unit continues with its next message.
    park_units: bool => bool = false;
    /// Sets whether every consumer is exclusive, so that only the oldest consumer receives
    /// messages.
    exclusive: bool => bool = false;
    /// Makes the destination a last-value queue, in which a message replaces any waiting message
    /// that has the same value of the given property.
    last_value_property: &str => LastValueProperty = LastValueProperty(None);
    /// Sets the number of most recent duplicate keys that are retained for duplicate detection. The
    /// default is 20,000. Keys are evicted earlier if those of all queues reach the broker's limit.
    duplicate_window: usize => usize = 20_000, with "range::duplicate_window";
    /// Sets the number of empty message groups that stay assigned to their consumers. Above this
    /// number, or above a quarter of the destination's or the broker's memory limit, the group that
    /// has been idle the longest is unassigned. The default is 65,536.
    max_idle_groups: usize => usize = 65_536;
    /// Sets whether each message is redelivered once after its first acknowledgement. A test can
    /// use this to verify that a handler is idempotent.
    force_redelivery: bool => bool = false;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize), serde(transparent))]
pub(crate) struct LastValueProperty(pub Option<String>);

impl From<&str> for LastValueProperty {
    fn from(name: &str) -> Self {
        Self(Some(name.to_owned()))
    }
}

impl Policy {
    /// Returns a policy that overrides no key.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn validate(&self, pattern: &str) -> Result<()> {
        let add_pattern =
            |message: String| Error::InvalidSettings(format!("policy {pattern:?}: {message}"));
        range::max_deliveries::validate(self.max_deliveries)
            .and(range::memory_limit::validate(self.memory_limit))
            .and(range::max_messages::validate(self.max_messages))
            .and(range::duplicate_window::validate(self.duplicate_window))
            .map_err(|error| add_pattern(error.to_string()))?;
        self.backoff.unwrap_or_default().validate().map_err(add_pattern)
    }

    /// Yields the names of the queues to which this policy moves dead letters.
    pub(super) fn iterate_dead_letter_queues(&self) -> impl Iterator<Item = &str> {
        let expiry_queue = match &self.on_expiry {
            Some(OnExpiry::MoveTo(queue)) => Some(queue),
            _ => None,
        };
        self.dead_letter_queue.iter().flatten().chain(expiry_queue).map(|queue| queue.name())
    }
}

impl ResolvedPolicy {
    /// Returns a policy under which no message is discarded, moved or rejected.
    pub(super) fn for_maintenance() -> Self {
        Self {
            max_deliveries: u32::MAX,
            memory_limit: u64::MAX,
            duplicate_window: usize::MAX,
            retains_expired_messages: true,
            ..Self::default()
        }
    }

    /// Takes the capacity settings only from `explicit_policies`, in ascending precedence, so that
    /// a policy for ordinary queues never drops or rejects a dead letter.
    pub(super) fn configure_as_dead_letter_queue<'a>(
        &mut self,
        explicit_policies: impl Iterator<Item = &'a Policy>,
    ) {
        let mut explicit = Self { memory_limit: u64::MAX, ..Self::default() };
        explicit_policies.for_each(|policy| explicit.apply_policy(policy));
        self.memory_limit = explicit.memory_limit;
        self.max_messages = explicit.max_messages;
        self.when_full = explicit.when_full;
        self.is_dead_letter_queue = true;
        self.max_deliveries = u32::MAX;
        self.last_value_property = LastValueProperty(None);
        self.on_expiry = OnExpiry::Discard;
    }
}
