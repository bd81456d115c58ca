//! The settings of a connection factory.

use std::fmt;
use std::time::Duration;

/// The settings that a [`ConnectionFactory`](crate::ConnectionFactory) applies to each of its
/// connections.
///
/// ```
/// use nookmq::{Broker, ConnectionFactory, FactorySettings};
///
/// let settings = FactorySettings::new().app_id("shop").unit_of_order("checkout");
/// let factory = ConnectionFactory::new(&Broker::in_memory()).with_settings(settings);
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(default, deny_unknown_fields, expecting = "a table of the factory's settings")
)]
pub struct FactorySettings {
    pub(crate) client_id: Option<String>,
    pub(crate) user: Option<String>,
    #[cfg_attr(not(feature = "amqp"), allow(dead_code))]
    pub(crate) password: Option<SecretString>,
    pub(crate) app_id: Option<String>,
    #[cfg_attr(
        feature = "serde",
        serde(deserialize_with = "super::deserialize::deserialize_default_unit")
    )]
    pub(crate) unit_of_order: Option<DefaultOrderUnit>,
    #[cfg_attr(
        feature = "serde",
        serde(deserialize_with = "super::deserialize::deserialize_duration")
    )]
    pub(crate) send_timeout: Duration,
    pub(crate) receive_timestamps: bool,
}

/// The Unit-of-Order of a message for which neither the message nor its producer sets one.
#[derive(Clone, Debug)]
pub(crate) enum DefaultOrderUnit {
    Named(String),
    PerSession,
}

/// A password or URL that `Debug` redacts.
#[derive(Clone)]
pub(crate) struct SecretString(#[cfg_attr(not(feature = "amqp"), allow(dead_code))] pub String);

impl fmt::Debug for SecretString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl Default for FactorySettings {
    fn default() -> Self {
        Self {
            client_id: None,
            user: None,
            password: None,
            app_id: None,
            unit_of_order: None,
            send_timeout: Duration::from_secs(30),
            receive_timestamps: false,
        }
    }
}

impl FactorySettings {
    /// Returns the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the client id, which is the namespace of a connection's subscription names. Only one
    /// open connection may use a client id at a time.
    #[must_use]
    pub fn client_id(mut self, id: impl Into<String>) -> Self {
        self.client_id = Some(id.into());
        self
    }

    /// Sets the user name, which sent messages expose as the `JMSXUserID` property. Only a remote
    /// broker authenticates the user.
    #[must_use]
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.user = Some(name.into());
        self
    }

    /// Sets the password for authentication with a remote broker.
    #[must_use]
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.password = Some(SecretString(password.into()));
        self
    }

    /// Sets the application name, which sent messages expose as the `JMSXAppID` property.
    #[must_use]
    pub fn app_id(mut self, name: impl Into<String>) -> Self {
        self.app_id = Some(name.into());
        self
    }

    /// Sets the default Unit-of-Order, which applies if neither a message nor its producer sets
    /// one. Messages in the same Unit-of-Order are processed one at a time, in the order of
    /// sending.
    #[must_use]
    pub fn unit_of_order(mut self, name: impl Into<String>) -> Self {
        self.unit_of_order = Some(DefaultOrderUnit::Named(name.into()));
        self
    }

    /// Sets a default Unit-of-Order like [`unit_of_order`](Self::unit_of_order), but generates a
    /// separate name for each session.
    #[must_use]
    pub fn unit_of_order_per_session(mut self) -> Self {
        self.unit_of_order = Some(DefaultOrderUnit::PerSession);
        self
    }

    /// Sets how long a send waits for capacity before it fails. The default is 30 seconds.
    #[must_use]
    pub fn send_timeout(mut self, timeout: Duration) -> Self {
        self.send_timeout = timeout;
        self
    }

    /// Sets whether deliveries have the `JMSXRcvTimestamp` property. The default is `false`,
    /// because reading the clock is a large part of the cost of a receive.
    #[must_use]
    pub fn receive_timestamps(mut self, enabled: bool) -> Self {
        self.receive_timestamps = enabled;
        self
    }
}
