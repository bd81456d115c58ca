use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Session;
use crate::broker::engine::TryDequeueError;
use crate::client::backend::BackendWaiter;
use crate::client::connection::{ChildHandle, wait_for_close};
use crate::client::consumer::{ConsumerState, Delivery, HandlerError, require_delivery};
use crate::client::listener::Listener;
use crate::error::Result;
use crate::names::{Destination, QueueName};
use crate::runtime::{Caller, Wait, block_on};
use crate::selector::Selector;

/// Receives messages from one queue or subscription.
///
/// An embedded broker reserves no message for a consumer until the consumer receives. When several
/// consumers are blocked, the one that has waited longest is woken first.
///
/// Clones refer to the same consumer, which keeps its session open. Dropping the last clone closes
/// the consumer.
#[derive(Clone)]
pub struct Consumer(pub(crate) Arc<ConsumerState>);

impl Consumer {
    /// Blocks until a message is available, and returns it. The session's
    /// [`AckMode`](crate::AckMode) determines when the message is settled, and therefore whether it
    /// is redelivered after a crash.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Closed`](crate::Error::Closed) if the consumer is closed before or during
    /// the call. Returns [`Error::Store`](crate::Error::Store) if the store has stopped, and once
    /// for each corrupt message, which is then quarantined.
    pub fn receive(&self) -> Result<Delivery> {
        self.receive_blocking(
            Wait::without_timeout(Caller::Thread),
            |delivery| delivery,
            require_delivery,
        )
    }

    /// Receives as [`receive`](Self::receive) does, but returns `None` if no message is available.
    #[inline]
    pub fn try_receive(&self) -> Result<Option<Delivery>> {
        self.receive_timeout(Duration::ZERO)
    }

    /// Receives as [`receive`](Self::receive) does, but returns `None` if no message becomes
    /// available within `timeout`. Unlike in JMS, a zero `timeout` does not wait.
    pub fn receive_timeout(&self, timeout: Duration) -> Result<Option<Delivery>> {
        self.receive_blocking(Wait::with_timeout(Caller::Thread, timeout), Some, Ok)
    }

    /// The two mapping functions build the caller's return type directly, which avoids moving a
    /// `Delivery` on the fast path.
    #[inline(always)]
    fn receive_blocking<T>(
        &self,
        mut wait: Wait<'_>,
        map_immediate: fn(Delivery) -> T,
        map_awaited: fn(Option<Delivery>) -> Result<T>,
    ) -> Result<T> {
        let span = self.0.start_receive_span();
        match self.0.try_receive_delivery(self.0.session.get_settle_mode(), &mut wait) {
            Ok(delivery) => Ok(map_immediate(span.end(delivery))),
            Err(error) => span.end(self.block_on_receive(error, wait)).and_then(map_awaited),
        }
    }

    #[inline(never)]
    fn block_on_receive(
        &self,
        dequeue_error: TryDequeueError,
        mut wait: Wait<'_>,
    ) -> Result<Option<Delivery>> {
        let settle_mode = self.0.session.get_settle_mode();
        block_on(self.0.wait_for_delivery(
            dequeue_error,
            settle_mode,
            BackendWaiter::default(),
            &mut wait,
        ))
    }

    /// The async version of [`receive`](Self::receive).
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, so it can be used in `select!`. A cancelled receive consumes no
    /// message, counts no delivery attempt, and passes its wake-up to the next waiting consumer.
    #[cfg(feature = "async")]
    pub async fn receive_async(&self) -> Result<Delivery> {
        self.0
            .receive_async(BackendWaiter::default, Wait::without_timeout(Caller::Task))
            .await
            .and_then(require_delivery)
    }

    /// The async version of [`receive_timeout`](Self::receive_timeout). It works on any runtime.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe, as [`receive_async`](Self::receive_async) is.
    #[cfg(feature = "async")]
    pub async fn receive_timeout_async(&self, timeout: Duration) -> Result<Option<Delivery>> {
        self.0
            .receive_async(BackendWaiter::default, Wait::with_timeout(Caller::Task, timeout))
            .await
    }

    /// Calls `handler` with each message until the returned guard is dropped.
    ///
    /// The listeners of a session share one thread and run one at a time. Returning `Ok`
    /// acknowledges the message, or commits in a transacted session. In `Client` mode the handler
    /// must acknowledge explicitly.
    ///
    /// Returning `Err` or panicking fails the delivery. The session rolls back or recovers, the
    /// connection's error listener receives the error, and the listener continues. If the process
    /// crashes during a call, a persistent message is redelivered.
    ///
    /// An error that is caused by [`Error::Full`](crate::Error::Full) does not count as a delivery
    /// attempt. The message is [deferred](Delivery::defer), and the listener pauses, for 100 ms.
    ///
    /// ```
    /// use nookmq::{AckMode, ConnectionFactory, Queue};
    /// use std::sync::mpsc;
    ///
    /// let session = ConnectionFactory::from_url("mem://")?.create_session(AckMode::Auto)?;
    /// let numbers = Queue::new("numbers")?;
    /// let (results, doubled) = mpsc::channel();
    /// let _listener = session.create_consumer(&numbers)?.listen(move |delivery| {
    ///     let number: u32 = delivery.as_text().unwrap_or_default().parse()?;
    ///     Ok(results.send(2 * number)?)
    /// })?;
    ///
    /// session.send(&numbers, "21")?;
    /// assert_eq!(doubled.recv(), Ok(42));
    /// # Ok::<(), nookmq::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if the consumer is closed or already has a listener.
    pub fn listen(
        &self,
        handler: impl FnMut(&Delivery) -> Result<(), HandlerError> + Send + 'static,
    ) -> Result<Listener> {
        Listener::start(self.0.clone(), Box::new(handler))
    }

    /// Closes the consumer, fails its blocked receives and stops its listener. Closing a closed
    /// consumer does nothing.
    ///
    /// Unsettled deliveries remain in the session, which can still acknowledge, commit or requeue
    /// them.
    ///
    /// # Errors
    ///
    /// Fails if a remote broker does not respond. The consumer is still closed.
    pub fn close(&self) -> Result<()> {
        let pending_close = self.0.close();
        self.0.wait_for_handler();
        block_on(wait_for_close(pending_close, Caller::Thread))
    }

    /// Returns the destination that this consumer receives from.
    pub fn destination(&self) -> &Destination {
        &self.0.request.destination
    }

    /// Returns the consumer's selector, if it has one.
    pub fn selector(&self) -> Option<&Selector> {
        self.0.request.selector.as_ref()
    }

    /// Returns the name of the consumer's queue or subscription, for the administration calls of an
    /// embedded [`Broker`](crate::Broker). Returns `None` if the broker is remote.
    pub fn queue_name(&self) -> Option<&QueueName> {
        self.0.receiver.queue_name()
    }

    /// Returns the session that created this consumer.
    pub fn session(&self) -> Session {
        Session(self.0.session.clone())
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("destination", self.destination()).finish_non_exhaustive()
    }
}
