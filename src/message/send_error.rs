//! The error of a failed send.

use std::fmt;

use super::Message;
use crate::error::Error;

/// The error of a failed send. It contains the cause and the message.
///
/// The message was not enqueued, unless the cause is [`Error::OutcomeUnknown`]. In that case it may
/// have been enqueued, and a retry is safe only with a [duplicate
/// key](Message::with_duplicate_key).
#[derive(Clone, Debug)]
pub struct SendError(Box<(Error, Message)>);

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl std::error::Error for SendError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.error())
    }
}

impl SendError {
    /// Restores the headers that the send has set, and returns `message` in the error.
    #[cold]
    pub(crate) fn from_sent_message(error: Error, mut message: Message) -> Self {
        message.restore_headers();
        Self::new(error, message)
    }

    #[cold]
    pub(crate) fn new(error: Error, message: Message) -> Self {
        Self(Box::new((error, message)))
    }

    /// Returns the cause of the failure.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// Returns the message, which can be sent again.
    pub fn into_message(self) -> Message {
        self.0.1
    }

    /// Returns both the cause and the message.
    pub fn into_parts(self) -> (Error, Message) {
        *self.0
    }
}

impl From<SendError> for Error {
    fn from(error: SendError) -> Self {
        error.into_parts().0
    }
}
