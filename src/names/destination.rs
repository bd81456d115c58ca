//! The names of queues and topics.

use std::fmt;
use std::ops::Deref;

use triomphe::Arc;

use super::pattern::{self, NameError};
use crate::util::escape::Escaped;

/// Specifies whether a destination is a queue or a topic, and whether it is temporary. A temporary
/// destination is deleted when the connection that created it closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum DestinationKind {
    /// A queue delivers each message to one consumer.
    Queue,
    /// A topic delivers each message to every subscription.
    Topic,
    /// A queue that only the connection that created it can consume from.
    TemporaryQueue,
    /// A topic that only the connection that created it can subscribe to.
    TemporaryTopic,
}

/// Identifies a queue or a topic. A destination is only a name: it is cheap to clone, and is not
/// bound to a broker.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination(Arc<(DestinationKind, Box<str>)>);

impl Destination {
    /// Skips validation, for a name that the broker generated, stored or received from a remote
    /// peer.
    pub(crate) fn new_unchecked(kind: DestinationKind, name: impl Into<Box<str>>) -> Self {
        Self(Arc::new((kind, name.into())))
    }

    pub(crate) fn new_validated(kind: DestinationKind, name: &str) -> Result<Self, NameError<'_>> {
        pattern::validate_pattern(name)?;
        if kind == DestinationKind::Queue && pattern::has_wildcards(name) {
            return Err(NameError {
                name,
                reason: "a queue name must not contain the wildcards `*` and `>`",
            });
        }
        Ok(Self::new_unchecked(kind, name))
    }

    /// Returns the name, without the kind.
    pub fn name(&self) -> &str {
        &self.0.1
    }

    /// Returns the kind of destination.
    pub fn kind(&self) -> DestinationKind {
        self.0.0
    }

    /// Returns `true` for a topic or a temporary topic.
    pub fn is_topic(&self) -> bool {
        matches!(self.kind(), DestinationKind::Topic | DestinationKind::TemporaryTopic)
    }

    /// Returns `true` if the destination is deleted when the connection that created it closes.
    pub fn is_temporary(&self) -> bool {
        matches!(self.kind(), DestinationKind::TemporaryQueue | DestinationKind::TemporaryTopic)
    }

    pub(crate) fn has_wildcards(&self) -> bool {
        self.kind() == DestinationKind::Topic && pattern::has_wildcards(self.name())
    }

    #[inline]
    pub(crate) fn is_same_allocation(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Formats the destination as `queue orders` or `topic prices.eu`, with control characters escaped.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind() {
            DestinationKind::Queue => "queue",
            DestinationKind::Topic => "topic",
            DestinationKind::TemporaryQueue => "temporary queue",
            DestinationKind::TemporaryTopic => "temporary topic",
        };
        write!(f, "{kind} {}", Escaped(self.name()))
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({:?})", self.kind(), self.name())
    }
}

impl AsRef<Destination> for Destination {
    fn as_ref(&self) -> &Destination {
        self
    }
}

// `new` and `FromStr` return `Error`, so `error::constructors` implements them.
macro_rules! define_destination {
    ($(#[$docs:meta])* $kind:ident) => {
        $(#[$docs])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $kind(Destination);

        impl $kind {
            pub(crate) fn new_validated(name: &str) -> Result<Self, NameError<'_>> {
                Destination::new_validated(DestinationKind::$kind, name).map(Self)
            }
        }

        impl Deref for $kind {
            type Target = Destination;

            fn deref(&self) -> &Destination {
                &self.0
            }
        }

        impl AsRef<Destination> for $kind {
            fn as_ref(&self) -> &Destination {
                &self.0
            }
        }

        impl From<$kind> for Destination {
            fn from(destination: $kind) -> Self {
                destination.0
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl fmt::Debug for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

define_destination! {
    /// A destination that delivers each message to one consumer. The broker creates a queue on
    /// first use, and removes it when it is empty and unused.
    Queue
}

define_destination! {
    /// A destination that delivers each message to every subscription that exists at the time of
    /// the send.
    ///
    /// A consumer's topic can contain wildcards. `*` matches exactly one segment, as in
    /// `prices.*.eur`. A final `>` matches one or more segments, as in `prices.>`.
    Topic
}
