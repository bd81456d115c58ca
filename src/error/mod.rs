//! The crate's error types.

mod constructors;
#[cfg(feature = "amqp")]
mod remote;
mod selector;
mod store;
#[cfg(feature = "serde")]
mod transfer;

use std::fmt;
use std::sync::Arc;

#[cfg(feature = "amqp")]
pub use remote::RemoteError;
pub use selector::SelectorError;
pub use store::StoreError;
#[cfg(feature = "serde")]
pub use transfer::{ImportError, TransferError, Transferred};

use crate::names::{Destination, QueueName};
use crate::util::escape::{Escaped, truncate_str};

/// The maximum length of a name that an error quotes.
const MAX_QUOTED_NAME_BYTES: usize = 100;

/// A `Result` whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error type of most operations in this crate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The handle, or the connection, session or broker that it belongs to, is closed.
    Closed(Handle),

    /// `commit`, `rollback` or `begin` was called on a session that is not transacted.
    NotTransacted,

    /// The call is not allowed in the session's acknowledgement mode or in the handle's current
    /// state.
    IllegalState(&'static str),

    /// The delivery was recovered or rolled back before this call, so its message will be
    /// redelivered.
    DeliveryEnded,

    /// An unshared durable subscription requires a connection with a client id.
    ClientIdRequired,

    /// Another open connection has this client id.
    ClientIdInUse(String),

    /// The name of a destination, subscription, client, Unit-of-Order or group is invalid.
    InvalidName {
        /// The name, truncated to 100 bytes.
        name: String,
        /// The rule that the name violates.
        reason: &'static str,
    },

    /// The destination does not support the requested operation.
    InvalidDestination {
        /// The destination that was passed to the call.
        destination: Destination,
        /// The reason why the operation is not allowed.
        reason: &'static str,
    },

    /// The selector has a syntax error or a type error, or exceeds a limit.
    InvalidSelector(SelectorError),

    /// The store on disk could not be opened, read or written.
    Store(StoreError),

    /// The broker has no such queue or subscription.
    NotFound(Box<QueueName>),

    /// The current use of a destination or subscription prevents changing it or adding a consumer.
    InUse {
        /// A description of the destination or subscription.
        what: String,
        /// The use that conflicts with the call.
        reason: &'static str,
    },

    /// The priority is greater than 9.
    InvalidPriority(u8),

    /// A property of the message has an invalid name or value.
    InvalidProperty {
        /// The property's name, truncated to 100 bytes.
        name: String,
        /// The rule that the property violates.
        reason: &'static str,
    },

    /// A size or count exceeds one of the [`Limits`](crate::Limits).
    LimitExceeded {
        /// The name of the quantity that exceeds its limit.
        what: &'static str,
        /// The actual value.
        size: u64,
        /// The maximum allowed value.
        limit: u64,
    },

    /// No capacity for the message became available before the send timeout. A retry may succeed.
    Full(Capacity),

    /// The message or its transaction exceeds the total capacity, so consuming messages cannot
    /// help.
    NeverFits(Capacity),

    /// A persistent message was sent to an in-memory broker.
    NoPersistence,

    /// A value could not be serialized as a message body.
    Encode(String),

    /// A message body could not be deserialized from JSON as the requested type.
    Decode(String),

    /// A reply was attempted to a message that has no reply-to destination.
    NoReplyTo,

    /// The timeout elapsed. The field names what the call was waiting for.
    TimedOut(&'static str),

    /// The disk or the connection failed before the operation was confirmed, so the operation may
    /// or may not have taken effect.
    OutcomeUnknown(Box<Error>),

    /// The handler of a listener or worker pool returned an error or panicked. The message will be
    /// retried.
    HandlerFailed {
        /// The destination that the handler consumes from.
        destination: Destination,
        /// The handler's error, or its panic message.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },

    /// A receive is waiting on a connection that was never started. This is only a warning for the
    /// error listener: the receive continues to wait.
    NeverStarted,

    /// A remote broker rejected the operation, was unreachable, or violated the protocol.
    #[cfg(feature = "amqp")]
    Remote(RemoteError),

    /// The URL is invalid. The description never contains the URL's password.
    InvalidUrl(String),

    /// A setting has an invalid value.
    InvalidSettings(String),

    /// This broker or build does not support the operation. It never falls back to weaker
    /// guarantees.
    Unsupported(String),

    /// A store entry has a valid checksum, but is not a record that this version can decode.
    UnreadableRecord(u64),

    /// The operating system failed to start a thread.
    Thread(Arc<std::io::Error>),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed(handle) => write!(f, "the {handle} is closed"),
            Self::NotTransacted => {
                f.write_str("the session is not transacted; create it with AckMode::Transacted")
            }
            Self::IllegalState(description) => write!(f, "{description}"),
            Self::DeliveryEnded => f.write_str(
                "the delivery has ended: its message was requeued and will be redelivered",
            ),
            Self::ClientIdRequired => f.write_str(
                "a durable subscription requires a client id; set one on the factory or the \
                 connection",
            ),
            Self::ClientIdInUse(client_id) => {
                write!(f, "the client id {client_id:?} is in use by another connection")
            }
            Self::InvalidName { name, reason } => {
                write!(f, "the name {name:?} is not valid: {reason}")
            }
            Self::InvalidDestination { destination, reason } => {
                write!(f, "cannot use {destination}: {reason}")
            }
            Self::InvalidSelector(error) => error.fmt(f),
            Self::Store(error) => error.fmt(f),
            Self::NotFound(name) => write!(f, "{name} does not exist"),
            Self::InUse { what, reason } => write!(f, "{what} is in use: {reason}"),
            Self::InvalidPriority(priority) => {
                write!(f, "priority must be from 0 to 9, got {priority}")
            }
            Self::InvalidProperty { name, reason } => {
                write!(f, "the property {name:?} is not valid: {reason}")
            }
            Self::LimitExceeded { what, size, limit } => {
                write!(f, "{what} is {size}, over the limit of {limit}")
            }
            Self::Full(capacity) => {
                write!(f, "{capacity} is full; consume from it, raise its limit, or retry later")
            }
            Self::NeverFits(capacity) => write!(
                f,
                "the message or its transaction exceeds the total capacity of {capacity}; \
                 reduce its size, or raise the limit"
            ),
            Self::NoPersistence => f.write_str(
                "an in-memory broker cannot store a persistent message; open a broker on disk, \
                 or leave the delivery mode unset",
            ),
            Self::Encode(reason) => {
                write!(f, "cannot serialize the value as JSON: {}", Escaped(reason))
            }
            Self::Decode(reason) => write!(f, "cannot decode the body: {}", Escaped(reason)),
            Self::NoReplyTo => f.write_str("the message has no reply-to destination"),
            Self::TimedOut(operation) => write!(f, "timed out waiting for {operation}"),
            Self::OutcomeUnknown(cause) => write!(f, "the outcome is unknown: {cause}"),
            Self::HandlerFailed { destination, cause } => {
                write!(f, "a handler on {destination} failed: {}", Escaped(&cause.to_string()))
            }
            Self::NeverStarted => f.write_str(
                "a receive is waiting on a connection that was never started; call \
                 Connection::start",
            ),
            #[cfg(feature = "amqp")]
            Self::Remote(error) => error.fmt(f),
            Self::InvalidUrl(reason) => write!(f, "the URL is not valid: {reason}"),
            Self::InvalidSettings(reason) => write!(f, "the settings are not valid: {reason}"),
            Self::Unsupported(reason) => write!(f, "not supported: {reason}"),
            Self::UnreadableRecord(id) => {
                write!(f, "entry {id} of the store is not a record that this version can read")
            }
            Self::Thread(cause) => write!(f, "could not start a thread: {cause}"),
        }
    }
}

// A derived `source` would return the `Arc` or `Box`, which does not downcast to the cause's type.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Store(error) => error.source(),
            #[cfg(feature = "amqp")]
            Self::Remote(error) => error.source(),
            Self::OutcomeUnknown(cause) => Some(&**cause),
            Self::HandlerFailed { cause, .. } => Some(&**cause),
            Self::Thread(cause) => Some(&**cause),
            _ => None,
        }
    }
}

impl From<SelectorError> for Error {
    fn from(error: SelectorError) -> Self {
        Self::InvalidSelector(error)
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

#[cfg(feature = "amqp")]
impl From<RemoteError> for Error {
    fn from(error: RemoteError) -> Self {
        Self::Remote(error)
    }
}

impl Error {
    pub(crate) fn invalid_name(name: &str, reason: &'static str) -> Self {
        Self::InvalidName { name: truncate_str(name, MAX_QUOTED_NAME_BYTES).to_owned(), reason }
    }

    pub(crate) fn invalid_property(name: &str, reason: &'static str) -> Self {
        Self::InvalidProperty { name: truncate_str(name, MAX_QUOTED_NAME_BYTES).to_owned(), reason }
    }

    pub(crate) fn invalid_destination(destination: &Destination, reason: &'static str) -> Self {
        Self::InvalidDestination { destination: destination.clone(), reason }
    }

    /// Returns `true` if a single stored message is corrupt and the store remains usable.
    pub(crate) fn is_message_corruption(&self) -> bool {
        match self {
            Self::Store(error) => error.is_damage(),
            Self::UnreadableRecord(_) => true,
            _ => false,
        }
    }

    pub(crate) fn in_use(what: &impl fmt::Display, reason: &'static str) -> Self {
        Self::InUse { what: what.to_string(), reason }
    }
}

/// The kind of handle in [`Error::Closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Handle {
    /// The [`Broker`](crate::Broker) is closed.
    Broker,
    /// The [`Connection`](crate::Connection) is closed.
    Connection,
    /// The [`Session`](crate::Session) is closed.
    Session,
    /// The [`Consumer`](crate::Consumer) is closed.
    Consumer,
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Broker => "broker",
            Self::Connection => "connection",
            Self::Session => "session",
            Self::Consumer => "consumer",
        })
    }
}

/// The capacity limit that a send reached.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum Capacity {
    /// The limit of one queue or subscription.
    Queue(Box<QueueName>),
    /// The memory limit of a queue, which its dead letters have filled. Redrive or purge them.
    DeadLetters {
        /// The queue or subscription that is full.
        origin: Box<QueueName>,
        /// The queue that holds its dead letters.
        dead_letter_queue: Destination,
    },
    /// The broker's memory limit.
    Memory,
    /// The broker's disk limit.
    Disk,
    /// The flow control of a remote broker, which grants no credit to send.
    Remote,
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => name.fmt(f),
            Self::DeadLetters { origin, dead_letter_queue } => {
                write!(f, "{origin}, whose limit includes its dead letters in {dead_letter_queue},")
            }
            Self::Memory => f.write_str("the broker's memory"),
            Self::Disk => f.write_str("the broker's disk space"),
            Self::Remote => f.write_str("the remote broker"),
        }
    }
}

/// The error of a failed commit. The variant gives the outcome of the transaction.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CommitError {
    /// The transaction had no effect, or there was no transaction. It is safe to retry.
    #[error("nothing was committed: {0}")]
    RolledBack(#[source] Error),
    /// The disk or the connection failed before the commit was confirmed. The transaction took
    /// effect either completely or not at all. Check its result, or retry it with duplicate keys.
    #[error("the commit's outcome is unknown: {0}")]
    OutcomeUnknown(#[source] Error),
}

impl CommitError {
    /// Returns the cause of the failure.
    pub fn error(&self) -> &Error {
        let (Self::RolledBack(error) | Self::OutcomeUnknown(error)) = self;
        error
    }
}

/// Preserves the outcome: [`CommitError::OutcomeUnknown`] becomes [`Error::OutcomeUnknown`].
impl From<CommitError> for Error {
    fn from(error: CommitError) -> Self {
        match error {
            CommitError::RolledBack(error) => error,
            CommitError::OutcomeUnknown(error) => Self::OutcomeUnknown(Box::new(error)),
        }
    }
}
