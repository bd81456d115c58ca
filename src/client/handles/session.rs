use std::fmt;
use std::sync::Arc;

use super::{Browser, BrowserParent, Connection, Consumer, ConsumerBuilder, Producer, Transaction};
use crate::broker::engine::Durability;
use crate::client::connection::{ChildHandle, wait_for_close};
use crate::client::producer::ProducerDefaults;
use crate::client::session::{AckMode, ResolvedDestination, SessionState, is_listener_thread};
use crate::error::{CommitError, Error, Result};
use crate::message::{Message, SendError};
use crate::names::{Destination, DestinationKind, MessageId};
use crate::runtime::{Caller, block_on};
use crate::trace::Span;
use crate::util::sync::atomic::Ordering;

/// Creates producers and consumers, and defines the scope of an acknowledgement or a transaction.
///
/// A session can be shared between threads. However, a commit or a `Client` acknowledgement covers
/// every operation of the session, so each worker should have its own transacted or `Client`
/// session.
///
/// Clones refer to the same session. It stays open while any clone, producer or consumer exists.
/// Dropping the last of them closes the session and rolls it back, without waiting for the disk.
#[derive(Clone)]
pub struct Session(pub(crate) Arc<SessionState>);

/// Producers, consumers and destinations. These calls fail if the session is closed, or if a name
/// or a selector is invalid.
impl Session {
    /// Creates a producer for a queue, or for a topic without wildcards.
    pub fn create_producer(&self, destination: impl AsRef<Destination>) -> Result<Producer> {
        let resolved = self.0.resolve_destination(destination.as_ref())?;
        Ok(Producer { resolved, defaults: ProducerDefaults::NONE, session: self.0.clone() })
    }

    /// Creates a consumer. A consumer of a topic receives the messages that are sent while it is
    /// open.
    pub fn create_consumer(&self, destination: impl AsRef<Destination>) -> Result<Consumer> {
        self.consumer(destination).create()
    }

    /// Creates a consumer that receives only the messages that match `selector`.
    /// [`Selector`](crate::Selector) describes the syntax.
    pub fn create_consumer_with_selector(
        &self,
        destination: impl AsRef<Destination>,
        selector: impl AsRef<str>,
    ) -> Result<Consumer> {
        self.consumer(destination).selector(selector).create()
    }

    /// Returns a builder for a durable, shared, no-local or exclusive consumer.
    pub fn consumer(&self, destination: impl AsRef<Destination>) -> ConsumerBuilder<'_> {
        ConsumerBuilder::new(self, destination.as_ref().clone())
    }

    /// Creates an iterator over the messages of `queue` that does not consume them.
    pub fn create_browser(&self, queue: impl AsRef<Destination>) -> Result<Browser> {
        self.create_browser_with_selector(queue, "")
    }

    /// Creates a browser of the messages of `queue` that match `selector`.
    /// [`Selector`](crate::Selector) describes the syntax.
    pub fn create_browser_with_selector(
        &self,
        queue: impl AsRef<Destination>,
        selector: impl AsRef<str>,
    ) -> Result<Browser> {
        self.0.check_open()?;
        let selector = self.0.connection.validator.limits.parse_selector(selector.as_ref())?;
        let cursor = self.0.backend.open_browser(queue.as_ref(), selector)?;
        Ok(Browser::new(cursor, BrowserParent::Session(self.clone())))
    }

    /// Creates a queue that any connection can send to, but only this connection can consume from.
    /// The queue exists until it is [deleted](Connection::delete_temporary) or the connection
    /// closes, and does not survive a crash.
    pub fn create_temporary_queue(&self) -> Result<Destination> {
        self.0.check_open()?;
        self.0.connection.backend.create_temporary_destination(DestinationKind::TemporaryQueue)
    }

    /// Creates a topic with the ownership and lifetime of a [temporary
    /// queue](Self::create_temporary_queue).
    pub fn create_temporary_topic(&self) -> Result<Destination> {
        self.0.check_open()?;
        self.0.connection.backend.create_temporary_destination(DestinationKind::TemporaryTopic)
    }

    /// Deletes the durable subscription `name` of this connection's client id, and discards its
    /// messages.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NotFound`] if the subscription does not exist, and [`Error::InUse`] while
    /// it has a consumer or an unsettled message.
    pub fn unsubscribe(&self, name: impl AsRef<str>) -> Result<()> {
        self.0.check_open()?;
        self.0.backend.unsubscribe(name.as_ref())
    }
}

/// Sending without a producer.
impl Session {
    /// Sends `message` to `destination` as [`Producer::send`] does.
    pub fn send(
        &self,
        destination: impl AsRef<Destination>,
        message: impl Into<Message>,
    ) -> Result<MessageId, SendError> {
        let (resolved, message) = self.resolve_destination(destination.as_ref(), message.into())?;
        self.0.send_message(&resolved, &ProducerDefaults::NONE, message, None)
    }

    /// Sends `message` to the reply-to destination of `request`. Unless `message` has a correlation
    /// id, its correlation id is set to the message id of `request`.
    ///
    /// In a listener, a reply to a temporary destination that no longer exists is discarded and
    /// [counted](Connection::discarded_reply_count), because an error would retry the request.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoReplyTo`] if `request` has no reply-to destination, and the errors of
    /// [`Producer::send`].
    pub fn reply(
        &self,
        request: &Message,
        message: impl Into<Message>,
    ) -> Result<MessageId, SendError> {
        let (reply_to, message) = prepare_reply(request, message.into())?;
        self.send(reply_to, message).or_else(|error| self.handle_reply_error(request, error))
    }

    /// The async version of [`send`](Self::send).
    ///
    /// # Cancel safety
    ///
    /// Cancellation has the same effect as in [`Producer::send_async`].
    #[cfg(feature = "async")]
    pub async fn send_async(
        &self,
        destination: impl AsRef<Destination>,
        message: impl Into<Message>,
    ) -> Result<MessageId, SendError> {
        let (resolved, message) = self.resolve_destination(destination.as_ref(), message.into())?;
        self.0.send_async(&resolved, &ProducerDefaults::NONE, message).await
    }

    /// The async version of [`reply`](Self::reply).
    ///
    /// # Cancel safety
    ///
    /// Cancellation has the same effect as in [`Producer::send_async`].
    #[cfg(feature = "async")]
    pub async fn reply_async(
        &self,
        request: &Message,
        message: impl Into<Message>,
    ) -> Result<MessageId, SendError> {
        let (reply_to, message) = prepare_reply(request, message.into())?;
        self.send_async(reply_to, message)
            .await
            .or_else(|error| self.handle_reply_error(request, error))
    }

    fn handle_reply_error(
        &self,
        request: &Message,
        error: SendError,
    ) -> Result<MessageId, SendError> {
        if is_listener_thread() {
            self.discard_undeliverable_reply(request, error)
        } else {
            Err(error)
        }
    }

    /// Converts the `error` of a reply into success if the reply-to destination of `request` is
    /// temporary and no longer exists.
    pub(crate) fn discard_undeliverable_reply(
        &self,
        request: &Message,
        error: SendError,
    ) -> Result<MessageId, SendError> {
        let is_deleted = |reply_to: &Destination| match error.error() {
            _ if !reply_to.is_temporary() => false,
            Error::InvalidDestination { .. } => true,
            // ActiveMQ Classic reports a missing destination with only its address.
            #[cfg(feature = "amqp")]
            Error::Remote(crate::error::RemoteError::Refused(text)) => {
                text.ends_with(reply_to.name())
            }
            _ => false,
        };
        if !request.reply_to().is_some_and(is_deleted) {
            return Err(error);
        }
        self.0.connection.discarded_reply_count.fetch_add(1, Ordering::Relaxed);
        Ok(self.0.id_generator.generate_message_id())
    }

    #[inline]
    fn resolve_destination(
        &self,
        destination: &Destination,
        message: Message,
    ) -> Result<(Arc<ResolvedDestination>, Message), SendError> {
        match self.0.resolve_cached_destination(destination) {
            Ok(resolved) => Ok((resolved, message)),
            Err(error) => Err(SendError::new(error, message)),
        }
    }
}

/// Returns the reply-to destination of `request`, and `reply` with its correlation id.
fn prepare_reply(
    request: &Message,
    mut reply: Message,
) -> Result<(&Destination, Message), SendError> {
    let Some(reply_to) = request.reply_to() else {
        return Err(SendError::new(Error::NoReplyTo, reply));
    };
    // A received message that is reused as the reply has a stale correlation id.
    let has_explicit_id = reply.correlation_id().is_some() && reply.destination().is_none();
    if !has_explicit_id && let Some(id) = request.id() {
        reply = id.with_text(|id| reply.with_correlation_id(id));
    }
    Ok((reply_to, reply))
}

/// Transactions and recovery.
impl Session {
    /// Returns a guard that rolls back the current transaction unless it is committed. An early
    /// return, a panic or a cancelled task then cannot leave a partial transaction for the next
    /// commit.
    ///
    /// # Errors
    ///
    /// Fails if the session is closed or is not transacted. Returns [`Error::IllegalState`] while
    /// another guard of this session exists, because transactions do not nest.
    pub fn begin(&self) -> Result<Transaction<'_>> {
        Transaction::begin(self)
    }

    /// Makes the transaction's sends visible and settles the messages that it received.
    ///
    /// The commit is atomic across destinations, even if the process crashes. Persistent changes
    /// are on disk when the call returns.
    ///
    /// # Errors
    ///
    /// The [`CommitError`] states whether the transaction was rolled back or its outcome is
    /// unknown.
    pub fn commit(&self) -> Result<(), CommitError> {
        block_on(self.commit_and_wait(Caller::Thread))
    }

    /// Discards the transaction's sends. The messages that it received count as failed deliveries
    /// and are redelivered.
    ///
    /// # Errors
    ///
    /// Fails if the session is closed or is not transacted.
    pub fn rollback(&self) -> Result<()> {
        block_on(self.roll_back_and_wait(Caller::Thread))
    }

    /// Requeues every unacknowledged message of this session for redelivery.
    ///
    /// # Errors
    ///
    /// Fails if the session is closed or is transacted.
    pub fn recover(&self) -> Result<()> {
        block_on(self.recover_and_wait(Caller::Thread))
    }

    /// The async version of [`commit`](Self::commit).
    ///
    /// # Cancel safety
    ///
    /// A future that is dropped before its first poll has no effect. After the first poll the
    /// commit runs to completion, and cancellation discards only the result.
    #[cfg(feature = "async")]
    pub async fn commit_async(&self) -> Result<(), CommitError> {
        self.commit_and_wait(Caller::Task).await
    }

    /// The async version of [`rollback`](Self::rollback).
    ///
    /// # Cancel safety
    ///
    /// After the first poll the rollback runs to completion, even if the future is dropped.
    #[cfg(feature = "async")]
    pub async fn rollback_async(&self) -> Result<()> {
        self.roll_back_and_wait(Caller::Task).await
    }

    /// The async version of [`recover`](Self::recover).
    ///
    /// # Cancel safety
    ///
    /// After the first poll the recovery runs to completion, even if the future is dropped.
    #[cfg(feature = "async")]
    pub async fn recover_async(&self) -> Result<()> {
        self.recover_and_wait(Caller::Task).await
    }

    #[inline]
    async fn commit_and_wait(&self, caller: Caller) -> Result<(), CommitError> {
        let span = Span::start_settle("commit", None);
        let commit = |()| self.0.commit_all_if_open(Durability::Committed);
        span.end(match self.0.check_transacted().and_then(commit) {
            Ok(confirmation) => confirmation.wait_for_result(caller).await,
            Err(error) => Err(CommitError::RolledBack(error)),
        })
    }

    async fn roll_back_and_wait(&self, caller: Caller) -> Result<()> {
        self.0.check_transacted()?;
        let span = Span::start_settle("rollback", None);
        Ok(span.end(self.0.roll_back().wait_for_result(caller).await)?)
    }

    async fn recover_and_wait(&self, caller: Caller) -> Result<()> {
        self.0.check_open()?;
        if self.0.ack_mode == AckMode::Transacted {
            return Err(Error::IllegalState(
                "recover is not allowed with AckMode::Transacted; call rollback",
            ));
        }
        let span = Span::start_settle("recover", None);
        Ok(span.end(self.0.roll_back().wait_for_result(caller).await)?)
    }
}

impl Session {
    /// Returns the session's acknowledgement mode.
    pub fn ack_mode(&self) -> AckMode {
        self.0.ack_mode
    }

    /// Returns the connection that created this session.
    pub fn connection(&self) -> Connection {
        Connection(self.0.connection.clone())
    }

    /// Closes the session's producers and consumers, fails their blocked calls, and rolls back or
    /// recovers. Closing a closed session does nothing.
    ///
    /// The call fails blocked receives and then waits for a running listener to return. When a
    /// listener makes the call, it returns immediately, and the running listener's result still
    /// settles that listener's message.
    ///
    /// # Errors
    ///
    /// Fails if the broker could not record the rollback. The session is still closed.
    pub fn close(&self) -> Result<()> {
        block_on(wait_for_close(self.0.close(), Caller::Thread))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("ack_mode", &self.0.ack_mode).finish_non_exhaustive()
    }
}
