use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Session;
use crate::client::producer::{PendingSend, ProducerDefaults};
use crate::client::session::{ResolvedDestination, SessionState};
use crate::message::{DeliveryMode, Message, SendError, round_up_to_millis};
use crate::names::{Destination, MessageId};

/// Sends messages to one destination. A producer is cheap to clone, and keeps its session open
/// until it is dropped.
///
/// The `with_` methods set defaults for messages that do not set their own values. They affect only
/// the returned handle, not its earlier clones. An invalid value is reported by the send.
///
/// ```
/// use nookmq::{AckMode, ConnectionFactory, Message, Queue};
///
/// let session = ConnectionFactory::from_url("mem://")?.create_session(AckMode::Auto)?;
/// let alerts = Queue::new("alerts")?;
/// let urgent = session.create_producer(&alerts)?.with_priority(9);
///
/// urgent.send("disk full")?;
/// let error = urgent.send(Message::text("too urgent").with_priority(10)).unwrap_err();
/// assert_eq!(error.into_message().as_text(), Some("too urgent"));
/// # Ok::<(), nookmq::Error>(())
/// ```
#[derive(Clone)]
pub struct Producer {
    pub(super) resolved: Arc<ResolvedDestination>,
    pub(super) defaults: ProducerDefaults,
    pub(super) session: Arc<SessionState>,
}

impl Producer {
    /// Sends `message` and returns its id.
    ///
    /// If the destination is full, the call waits for capacity up to the factory's send timeout,
    /// which is 30 s by default. A persistent message is on disk when the call returns, and
    /// survives a crash. In a transacted session the call only reserves capacity, and the message
    /// becomes visible at the commit.
    ///
    /// # Errors
    ///
    /// Fails if the message is invalid, the destination has no capacity, a handle is closed, or the
    /// store or the connection has failed. The error contains the message and the cause.
    #[inline]
    pub fn send(&self, message: impl Into<Message>) -> Result<MessageId, SendError> {
        self.send_blocking(message.into(), None)
    }

    /// Sends as [`send`](Self::send) does, but fails immediately if the destination has no
    /// capacity. It still waits for the disk.
    #[inline]
    pub fn try_send(&self, message: impl Into<Message>) -> Result<MessageId, SendError> {
        self.send_blocking(message.into(), Some(Duration::ZERO))
    }

    /// Sends as [`send`](Self::send) does, but waits up to `timeout` for capacity.
    #[inline]
    pub fn send_timeout(
        &self,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<MessageId, SendError> {
        self.send_blocking(message.into(), Some(timeout))
    }

    /// Sends `message` with the given `timestamp`, from which its time to live also counts.
    #[cfg(feature = "amqp")]
    pub(crate) fn send_with_timestamp(
        &self,
        message: Message,
        timestamp: u64,
    ) -> Result<MessageId, SendError> {
        let defaults = ProducerDefaults { timestamp: Some(timestamp), ..self.defaults.clone() };
        self.session.send_message(&self.resolved, &defaults, message, None)
    }

    fn send_blocking(
        &self,
        message: Message,
        timeout: Option<Duration>,
    ) -> Result<MessageId, SendError> {
        self.session.send_message(&self.resolved, &self.defaults, message, timeout)
    }

    /// Sends as [`send`](Self::send) does, but does not wait for the disk or the remote broker.
    /// Many sends can be in flight and share one sync. They become visible and are confirmed in
    /// order. A crash can lose a message whose send is not yet confirmed.
    ///
    /// ```
    /// # use nookmq::{AckMode, ConnectionFactory, Queue};
    /// # let session = ConnectionFactory::from_url("mem://")?.create_session(AckMode::Auto)?;
    /// let producer = session.create_producer(Queue::new("readings")?)?;
    /// let in_flight = (0..100).map(|n| producer.send_pipelined(n.to_string()));
    /// for pending in in_flight.collect::<Result<Vec<_>, _>>()? {
    ///     pending.wait()?;
    /// }
    /// # Ok::<(), nookmq::Error>(())
    /// ```
    pub fn send_pipelined(&self, message: impl Into<Message>) -> Result<PendingSend, SendError> {
        self.session.send_pipelined(&self.resolved, &self.defaults, message.into())
    }

    /// The async version of [`send`](Self::send).
    ///
    /// # Cancel safety
    ///
    /// If the future is cancelled while it waits for capacity or yields to other tasks, the message
    /// is dropped and never sent. Once it waits for the disk or the remote broker, the send runs to
    /// completion and cancellation discards only the result.
    #[cfg(feature = "async")]
    pub fn send_async(
        &self,
        message: impl Into<Message>,
    ) -> impl Future<Output = Result<MessageId, SendError>> + Send {
        self.session.send_async(&self.resolved, &self.defaults, message.into())
    }

    /// Sets the default priority, from 0 to 9.
    #[must_use]
    pub fn with_priority(mut self, priority: u8) -> Self {
        self.defaults.options.priority = Some(priority);
        self
    }

    /// Sets the default delivery mode.
    #[must_use]
    pub fn with_delivery_mode(mut self, mode: DeliveryMode) -> Self {
        self.defaults.options.mode = Some(mode);
        self
    }

    /// Sets the default time to live. With zero, messages never expire.
    #[must_use]
    pub fn with_time_to_live(mut self, time_to_live: Duration) -> Self {
        self.defaults.options.time_to_live = Some(round_up_to_millis(time_to_live));
        self
    }

    /// Sets the default delivery delay.
    #[must_use]
    pub fn with_delay(mut self, delay: Duration) -> Self {
        self.defaults.options.delay = Some(delay);
        self
    }

    /// Sets the default Unit-of-Order, which overrides the factory's default.
    #[must_use]
    pub fn with_unit_of_order(mut self, unit: impl AsRef<str>) -> Self {
        self.defaults.order_unit = Some(unit.as_ref().into());
        self
    }

    /// Returns the destination that this producer sends to.
    pub fn destination(&self) -> &Destination {
        &self.resolved.destination
    }

    /// Returns the session that created this producer.
    pub fn session(&self) -> Session {
        Session(self.session.clone())
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("destination", self.destination()).finish_non_exhaustive()
    }
}
