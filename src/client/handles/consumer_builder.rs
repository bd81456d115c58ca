use super::{Consumer, Session};
use crate::client::consumer::ConsumerState;
use crate::client::session::AckMode;
use crate::error::Result;
use crate::names::Destination;
use crate::settings::{ConsumerRequest, SubscriptionKind};

/// A builder for a consumer with options. [`Session::consumer`] returns it.
///
/// ```
/// use nookmq::{AckMode, ConnectionFactory, Topic};
///
/// let connection = ConnectionFactory::from_url("mem://")?.create_connection_with_client_id("audit")?;
/// let session = connection.create_session(AckMode::Client)?;
/// let consumer = session.consumer(Topic::new("payments.>")?).durable("large").selector("amount > 1000").create()?;
/// # Ok::<(), nookmq::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "call `create` to create the consumer"]
pub struct ConsumerBuilder<'a> {
    session: &'a Session,
    selector: String,
    request: ConsumerRequest,
}

impl<'a> ConsumerBuilder<'a> {
    pub(super) fn new(session: &'a Session, destination: Destination) -> Self {
        let request = ConsumerRequest {
            destination,
            selector: None,
            subscription: None,
            is_no_local: false,
            is_exclusive: false,
            is_pooled: false,
            allows_multiple_in_flight: matches!(
                session.ack_mode(),
                AckMode::Client | AckMode::Transacted
            ),
        };
        Self { session, selector: String::new(), request }
    }

    /// Marks the consumer as a pool's worker.
    pub(crate) fn pooled(mut self) -> Self {
        self.request.is_pooled = true;
        self
    }

    /// Receives only the messages that match `selector`. [`Selector`](crate::Selector) describes
    /// the syntax.
    pub fn selector(self, selector: impl AsRef<str>) -> Self {
        Self { selector: selector.as_ref().to_owned(), ..self }
    }

    /// Uses the durable subscription `name`, which collects the topic's messages even while it has
    /// no consumer, until it is [unsubscribed](Session::unsubscribe).
    ///
    /// The subscription allows one consumer at a time. Its name is scoped by the connection's
    /// client id, which is required.
    ///
    /// If the subscription exists with a different topic, selector or `no_local` value, it is
    /// recreated and its messages are discarded, as JMS specifies. Whitespace and the case of
    /// keywords are ignored when selectors are compared.
    pub fn durable(self, name: impl Into<String>) -> Self {
        self.with_subscription(SubscriptionKind::Durable, name.into())
    }

    /// Joins the shared subscription `name`, which delivers each of the topic's messages to one of
    /// its consumers. The subscription is deleted when its last consumer closes.
    pub fn shared(self, name: impl Into<String>) -> Self {
        self.with_subscription(SubscriptionKind::Shared, name.into())
    }

    /// Joins a subscription that is both [`shared`](Self::shared) and [`durable`](Self::durable).
    /// It does not require a client id.
    pub fn shared_durable(self, name: impl Into<String>) -> Self {
        self.with_subscription(SubscriptionKind::SharedDurable, name.into())
    }

    fn with_subscription(mut self, kind: SubscriptionKind, name: String) -> Self {
        self.request.subscription = Some((kind, name));
        self
    }

    /// Excludes the messages that this connection publishes. A durable subscription excludes the
    /// messages of every connection with the same client id.
    pub fn no_local(mut self) -> Self {
        self.request.is_no_local = true;
        self
    }

    /// Makes the consumer exclusive. While a queue has exclusive consumers, only the oldest of them
    /// receives. When it closes, the next one continues from the first unsettled message.
    pub fn exclusive(mut self) -> Self {
        self.request.is_exclusive = true;
        self
    }

    /// Creates the consumer. A new durable subscription is on disk when this call returns.
    ///
    /// # Errors
    ///
    /// Fails if the session is closed, a name or the selector is invalid, an option does not apply
    /// to the destination, or the subscription is in use with a conflicting definition.
    pub fn create(mut self) -> Result<Consumer> {
        let session = &self.session.0;
        session.check_open()?;
        self.request.selector =
            session.connection.validator.limits.parse_selector(&self.selector)?;
        ConsumerState::open(session, self.request).map(Consumer)
    }
}
