use std::fmt;
use std::mem::DropGuard;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::client::producer::ProducerDefaults;
use crate::client::session::ResolvedDestination;
use crate::client::{AckMode, ConnectionFactory, Listener, Session};
use crate::error::{Error, Handle, Result};
use crate::message::Message;
use crate::names::{Destination, MessageId};
use crate::runtime::{Caller, CancellationToken, Oneshot, Wait, WaitError, block_on};
use crate::trace::Span;
use crate::util::sync::Mutex;

/// Sends a request and waits for its reply. [`ConnectionFactory::create_requestor`] returns it.
///
/// Any number of threads and tasks can use a requestor concurrently, and each receives its own
/// reply. A reply to a request that has timed out or was cancelled is discarded. Clones refer to
/// the same requestor, and dropping the last clone closes it and deletes its reply queue.
///
/// ```
/// use nookmq::{AckMode, ConnectionFactory, Queue};
/// use std::time::Duration;
///
/// let factory = ConnectionFactory::from_url("mem://")?;
/// let queue = Queue::new("uppercase")?;
/// let server = factory.create_session(AckMode::Auto)?;
/// let _listener = server.create_consumer(&queue)?.listen(move |request| {
///     server.reply(request, request.as_text().unwrap_or_default().to_uppercase())?;
///     Ok(())
/// })?;
///
/// let reply = factory.create_requestor(&queue)?.request("hello", Duration::from_secs(5))?;
/// assert_eq!(reply.as_text(), Some("HELLO"));
/// # Ok::<(), nookmq::Error>(())
/// ```
#[derive(Clone)]
pub struct Requestor(Arc<RequestorState>);

struct RequestorState {
    _listener: Listener,
    resolved: Arc<ResolvedDestination>,
    reply_to: Destination,
    pending: Arc<PendingRequests>,
    session: Session,
}

#[derive(Default)]
struct PendingRequests {
    /// The reply channel of each request, under every correlation id that its reply may have.
    by_correlation_id: Mutex<HashMap<MessageId, Oneshot<Message>>>,
    /// Cancels the waiting requests when the listener is dropped.
    close_token: CancellationToken,
}

impl ConnectionFactory {
    /// Creates a requestor for a queue or a topic. If several subscribers of a topic reply, the
    /// first reply is returned.
    ///
    /// The requestor has its own connection, without a client id, and a thread that routes the
    /// replies.
    ///
    /// # Errors
    ///
    /// Fails if the broker is closed or unreachable, or if `destination` does not accept sends.
    pub fn create_requestor(&self, destination: impl AsRef<Destination>) -> Result<Requestor> {
        let connection = self.open_connection(None)?;
        connection.start()?;
        let session = connection.create_session(AckMode::DupsOk)?;
        let resolved = session.0.resolve_destination(destination.as_ref())?;
        let reply_to = session.create_temporary_queue()?;
        let pending = Arc::<PendingRequests>::default();
        // The listener is dropped when the session, the connection or the broker closes.
        let router = DropGuard::new(pending.clone(), |pending| {
            pending.close_token.cancel_waits();
        });
        let listener = session.create_consumer(&reply_to)?.listen(move |reply| {
            router.route_reply(reply);
            Ok(())
        })?;
        Ok(Requestor(Arc::new(RequestorState {
            _listener: listener,
            resolved,
            reply_to,
            pending,
            session,
        })))
    }
}

impl Requestor {
    /// Sends `message` with a reply-to destination, and blocks until its reply is received.
    ///
    /// A reply matches if its correlation id is the request's message id, which [`Session::reply`]
    /// sets. If `message` has no correlation id, one is generated, and a reply that copies it also
    /// matches.
    ///
    /// `timeout` covers both the wait for capacity and the wait for the reply. A request that has
    /// timed out may still be processed, unless it has a time to live.
    ///
    /// # Errors
    ///
    /// Returns [`Error::TimedOut`], the cause of a failed send, or [`Error::Closed`] if the
    /// requestor is closed before or during the call.
    pub fn request(&self, message: impl Into<Message>, timeout: Duration) -> Result<Message> {
        block_on(self.0.send_request(message.into(), Caller::Thread, timeout))
    }

    /// The async version of [`request`](Self::request).
    ///
    /// # Cancel safety
    ///
    /// If the future is cancelled while it waits for capacity, the request is never sent. After
    /// that the request may still be processed, and its reply is discarded.
    #[cfg(feature = "async")]
    pub fn request_async(
        &self,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> impl Future<Output = Result<Message>> + Send {
        self.0.send_request(message.into(), Caller::Task, timeout)
    }

    /// Closes the requestor and fails its pending requests. Closing a closed requestor does
    /// nothing.
    ///
    /// # Errors
    ///
    /// Fails if a remote broker does not respond. The requestor is still closed.
    pub fn close(&self) -> Result<()> {
        self.0.session.connection().close()
    }
}

impl RequestorState {
    async fn send_request(
        &self,
        message: Message,
        caller: Caller,
        timeout: Duration,
    ) -> Result<Message> {
        let session = &self.session.0;
        let ResolvedDestination { destination, sender } = &*self.resolved;
        let mut wait =
            Wait::with_timeout(caller, timeout).with_cancellation(&self.pending.close_token);
        wait.start_timeout();
        let mut request = message.with_reply_to(&self.reply_to);
        let mut correlation_ids = SmallVec::<_, 2>::new();
        if request.correlation_id().is_none() {
            let correlation_id = session.id_generator.generate_message_id();
            request = correlation_id.with_text(|text| request.with_correlation_id(text));
            correlation_ids.push(correlation_id);
        }
        let (id, request) =
            session.prepare_message(request, destination, &ProducerDefaults::NONE)?;
        correlation_ids.push(id.clone());
        // Registered before the send, because the reply may be routed before the send returns.
        let (reply, channels) = (Oneshot::new(), &self.pending.by_correlation_id);
        channels.lock().extend(correlation_ids.iter().map(|id| (id.clone(), reply.clone())));
        let _registration = DropGuard::new(correlation_ids, |ids| {
            for id in ids {
                channels.lock().remove(&id);
            }
        });
        let span = Span::start_send(&None, destination, request.message());
        let send = async {
            if let Err(unfinished) = sender.try_send_message(request, None)
                && let Some(send) = sender.finish_send(unfinished, None, false, &mut wait).await?
            {
                send.confirmation.wait_for_result(caller).await?;
            }
            Ok::<_, Error>(id)
        };
        span.end(send.await)?;
        let timers = session.connection.backend.timers();
        match wait.poll_until_ready(timers, |waker| reply.poll_take(waker)).await {
            Ok(reply) => Ok(reply),
            Err(WaitError::TimedOut) => Err(Error::TimedOut("a reply")),
            Err(WaitError::Cancelled) => {
                session.check_open().and(Err(Error::Closed(Handle::Consumer)))
            }
        }
    }
}

impl PendingRequests {
    fn route_reply(&self, reply: &Message) {
        let Some(id) = reply.correlation_id().map(MessageId::from) else {
            return;
        };
        let channel = self.by_correlation_id.lock().get(&id).cloned();
        if let Some(channel) = channel {
            channel.send(reply.clone());
        }
    }
}

impl fmt::Debug for Requestor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Requestor")
            .field("destination", &self.0.resolved.destination)
            .field("awaited_ids", &self.0.pending.by_correlation_id.lock().len())
            .finish_non_exhaustive()
    }
}
