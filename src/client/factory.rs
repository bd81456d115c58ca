use std::fmt;
use std::sync::Arc;

use super::Broker;
use crate::client::backend::Provider;
use crate::client::connection::ConnectionState;
use crate::client::handles::{Connection, Session};
use crate::client::session::AckMode;
use crate::error::Result;
use crate::settings::{BrokerSettings, FactorySettings};

/// Creates connections to one broker. A factory is cheap to clone, and keeps an embedded broker
/// open until it is dropped.
///
/// ```
/// use nookmq::{AckMode, ConnectionFactory, Queue};
///
/// let factory = ConnectionFactory::from_url("mem://")?;
/// let session = factory.create_session(AckMode::Auto)?;
/// let jobs = Queue::new("jobs")?;
///
/// session.send(&jobs, "resize cat.png")?;
/// assert_eq!(session.create_consumer(&jobs)?.receive()?.as_text(), Some("resize cat.png"));
/// # Ok::<(), nookmq::Error>(())
/// ```
#[derive(Clone)]
pub struct ConnectionFactory {
    provider: Provider,
    pub(crate) settings: Arc<FactorySettings>,
}

impl ConnectionFactory {
    /// Creates a factory for a broker in this process.
    pub fn new(broker: &Broker) -> Self {
        Self { provider: Provider::Embedded(broker.0.clone()), settings: Arc::default() }
    }

    /// Creates a factory for the broker that `url` identifies.
    ///
    /// | URL | Broker |
    /// |---|---|
    /// | `mem://` | A new in-memory broker, shared by this factory and its clones. |
    /// | `file://data`, `file:///var/lib/app` | A broker on disk, in a relative or absolute directory. |
    /// | `amqp://host`, `amqps://user:password@host:5671` | A remote broker. This requires the `amqp` feature. |
    /// | `unix:///run/app/nookmq.sock` | A nookmq server on this machine. This requires the `amqp` feature. |
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidUrl`](crate::Error::InvalidUrl), or the error from opening the
    /// directory.
    pub fn from_url(url: impl AsRef<str>) -> Result<Self> {
        Ok(Self {
            provider: Provider::from_url(url.as_ref(), BrokerSettings::default())?,
            settings: Arc::default(),
        })
    }

    /// Creates a factory for the broker that the [`Settings`](crate::Settings) identify and
    /// configure.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`from_url`](Self::from_url), and
    /// [`Error::InvalidSettings`](crate::Error::InvalidSettings) if `settings` are invalid for that
    /// broker.
    #[cfg(feature = "serde")]
    pub fn from_settings(settings: crate::settings::Settings) -> Result<Self> {
        Ok(Self {
            provider: Provider::from_url(&settings.url.0, settings.broker)?,
            settings: Arc::new(settings.factory),
        })
    }

    /// Returns a factory for the same broker that uses `settings` for new connections.
    #[must_use]
    pub fn with_settings(self, settings: FactorySettings) -> Self {
        Self { settings: Arc::new(settings), ..self }
    }

    /// Returns the embedded broker for administration, or `None` if the broker is remote.
    pub fn broker(&self) -> Option<Broker> {
        match &self.provider {
            Provider::Embedded(engine_guard) => Some(Broker(engine_guard.clone())),
            #[cfg(feature = "amqp")]
            Provider::Amqp(_) => None,
        }
    }

    /// Opens a connection. It can send immediately, but its consumers receive nothing until
    /// [`Connection::start`] is called.
    ///
    /// # Errors
    ///
    /// Fails if the broker is closed or unreachable, or if the factory's client id is in use.
    pub fn create_connection(&self) -> Result<Connection> {
        self.open_connection(self.settings.client_id.as_deref())
    }

    /// Opens a connection as [`create_connection`](Self::create_connection) does, with `client_id`
    /// instead of the factory's client id.
    ///
    /// # Errors
    ///
    /// Returns [`Error::ClientIdInUse`](crate::Error::ClientIdInUse) while another connection has
    /// `client_id`.
    pub fn create_connection_with_client_id(
        &self,
        client_id: impl AsRef<str>,
    ) -> Result<Connection> {
        self.open_connection(Some(client_id.as_ref()))
    }

    /// Creates a session on a new, started connection, which closes when the session closes. This
    /// corresponds to `JMSContext` in JMS.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`create_connection`](Self::create_connection).
    pub fn create_session(&self, mode: AckMode) -> Result<Session> {
        let connection = self.create_connection()?;
        connection.start()?;
        connection.0.close_with_last_session();
        connection.create_session(mode)
    }

    pub(crate) fn open_connection(&self, client_id: Option<&str>) -> Result<Connection> {
        let state = ConnectionState::open(&self.provider, &self.settings, client_id)?;
        Ok(Connection(Arc::new(state)))
    }
}

impl fmt::Debug for ConnectionFactory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionFactory")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
