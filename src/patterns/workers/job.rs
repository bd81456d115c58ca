use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use crate::client::Session;
use crate::message::{Message, SendError};
use crate::names::{Destination, MessageId};

/// The result of a job. A handler that returns an error or panics instead fails the delivery, which
/// is retried after the policy's backoff. An error that is caused by
/// [`Error::Full`](crate::Error::Full) defers the message for 100 ms instead.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Acknowledges the message. A transacted pool commits the job's sends atomically with the
    /// acknowledgement.
    Done,
    /// Fails the delivery and retries it after this delay. Later messages of its Unit-of-Order also
    /// wait. If this was the last attempt, the message becomes a dead letter.
    RetryAfter(Duration),
    /// Moves the message to its dead-letter queue with this reason.
    DeadLetter(String),
    /// Redelivers the message after this delay, without counting the attempt. Later messages of its
    /// Unit-of-Order or group also wait.
    Defer(Duration),
}

#[cfg(feature = "tracing")]
impl crate::trace::Traced for Outcome {
    fn record(&self, span: &tracing::Span) {
        let outcome = match self {
            Self::Done => "done",
            Self::RetryAfter(_) => "retry_after",
            Self::Defer(_) => "defer",
            Self::DeadLetter(_) => "dead_letter",
        };
        span.record("messaging.nookmq.outcome", outcome);
    }
}

/// A message that a pool's handler processes, with its decoded body. It dereferences to the
/// [`Message`].
///
/// The handler's result settles the message. Dropping the job has no effect.
pub struct Job<T = ()> {
    pub(super) value: T,
    pub(super) message: Message,
    pub(super) session: Session,
}

impl<T> Job<T> {
    /// Returns the decoded body in a typed pool.
    pub fn value(&self) -> &T {
        &self.value
    }

    /// Consumes the job and returns the decoded body.
    pub fn into_value(self) -> T {
        self.value
    }

    /// Returns the message.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Sends `message` as [`Session::send`] does.
    ///
    /// In a [transacted](super::WorkerPoolBuilder::transacted) pool, the message becomes visible
    /// only if the handler returns [`Outcome::Done`]. Call this method before the handler returns.
    pub fn send(
        &self,
        destination: impl AsRef<Destination>,
        message: impl Into<Message>,
    ) -> Result<MessageId, SendError> {
        self.session.send(destination, message)
    }

    /// Replies to this job's message as [`Session::reply`] does, with the transaction semantics of
    /// [`send`](Self::send).
    ///
    /// A reply to a temporary destination that no longer exists is discarded and
    /// [counted](super::WorkerPool::discarded_reply_count), and the call succeeds.
    pub fn reply(&self, message: impl Into<Message>) -> Result<MessageId, SendError> {
        let result = self.session.reply(self, message);
        result.or_else(|error| self.session.discard_undeliverable_reply(self, error))
    }

    /// The async version of [`send`](Self::send).
    ///
    /// # Cancel safety
    ///
    /// Cancellation has the same effect as in
    /// [`Producer::send_async`](crate::Producer::send_async).
    #[cfg(feature = "async")]
    pub async fn send_async(
        &self,
        destination: impl AsRef<Destination>,
        message: impl Into<Message>,
    ) -> Result<MessageId, SendError> {
        self.session.send_async(destination, message).await
    }

    /// The async version of [`reply`](Self::reply).
    ///
    /// # Cancel safety
    ///
    /// Cancellation has the same effect as in
    /// [`Producer::send_async`](crate::Producer::send_async).
    #[cfg(feature = "async")]
    pub async fn reply_async(&self, message: impl Into<Message>) -> Result<MessageId, SendError> {
        let result = self.session.reply_async(self, message).await;
        result.or_else(|error| self.session.discard_undeliverable_reply(self, error))
    }
}

impl<T> Deref for Job<T> {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl<T> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Job").field(&self.message).finish()
    }
}
