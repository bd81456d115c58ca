//! Errors of a remote broker or of the connection to it.

use std::fmt;

use super::Error;
use crate::names::{Destination, MessageId};
use crate::util::escape::Escaped;

/// A failure of a remote broker or of the connection to it. No description contains a password or a
/// message body.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RemoteError {
    /// Connecting failed for every broker in the URL. The description gives the cause for each
    /// broker.
    Unreachable(String),

    /// Authentication failed, or the user is not authorized to perform the operation.
    Unauthorized(String),

    /// The broker refused the request. The field is the broker's reason.
    Refused(String),

    /// The broker rejected the message or the commit, although it has capacity and the destination
    /// is accessible. A retry is likely to fail too.
    Rejected(String),

    /// ActiveMQ Artemis rolled back a transaction, because it has already stored a message with one
    /// of the transaction's duplicate keys.
    Duplicate,

    /// The connection was lost. The client reconnects automatically until the URL's
    /// `reconnect_timeout` elapses. Messages that were received but not acknowledged are then
    /// redelivered.
    Disconnected(String),

    /// The broker sent data that is not valid AMQP 1.0, or that exceeds a frame size or nesting
    /// limit.
    Malformed(String),

    /// A message could not be received. It was returned to the broker for other consumers.
    Unreadable {
        /// The destination that the message was consumed from.
        from: Destination,
        /// The reason why the message could not be received.
        cause: Box<Error>,
    },

    /// A [`Forwarder`](crate::Forwarder) failed permanently to forward a message, and moved it to
    /// the local dead-letter queue.
    NotForwarded {
        /// The local queue.
        from: Destination,
        /// The message's id in the local queue.
        id: Option<MessageId>,
        /// The reason why the remote broker does not accept the message.
        cause: Box<Error>,
    },
}

impl fmt::Display for RemoteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable(reason) => write!(f, "cannot reach a broker: {}", Escaped(reason)),
            Self::Unauthorized(reason) => {
                write!(f, "the broker denied access: {}", Escaped(reason))
            }
            Self::Refused(reason) => write!(f, "the broker refused: {}", Escaped(reason)),
            Self::Rejected(reason) => {
                write!(f, "the broker rejected the message or transaction: {}", Escaped(reason))
            }
            Self::Duplicate => {
                f.write_str("the broker already has a message with that duplicate key")
            }
            Self::Disconnected(reason) => {
                write!(f, "the connection to the broker was lost: {}", Escaped(reason))
            }
            Self::Malformed(reason) => {
                write!(f, "the broker sent malformed data: {}", Escaped(reason))
            }
            Self::Unreadable { from, cause } => {
                write!(f, "a message from {from} was returned to the broker: {cause}")
            }
            Self::NotForwarded { from, cause, .. } => write!(
                f,
                "a message in {from} cannot be forwarded, and is now a dead letter: {cause}"
            ),
        }
    }
}

// A derived `source` would return the `Arc` or `Box`, which does not downcast to the cause's type.
impl std::error::Error for RemoteError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Unreadable { cause, .. } | Self::NotForwarded { cause, .. } => Some(&**cause),
            _ => None,
        }
    }
}
