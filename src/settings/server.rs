//! The settings of an AMQP server.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::factory::SecretString;
use super::range;
use crate::error::{Error, Result};
use crate::names::pattern;

/// The settings of a [`Server`](crate::Server), which are the table `server` of a settings file.
/// [`ServerBuilder`](crate::ServerBuilder) sets the same values in code.
#[derive(Clone, Debug, Default)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(default, deny_unknown_fields, expecting = "a table of the server's settings")
)]
pub struct ServerSettings {
    pub(crate) listen: Vec<SecretString>,
    pub(crate) allow_anonymous: bool,
    pub(crate) allow_plaintext: bool,
    /// The permissions of anonymous TCP clients. `None` grants all.
    pub(crate) anonymous: Option<Permissions>,
    pub(crate) users: BTreeMap<String, User>,
    pub(crate) tls: Option<ServerTls>,
    pub(crate) limits: ServerLimits,
}

impl ServerSettings {
    pub(crate) fn add_listener(&mut self, url: String) {
        self.listen.push(SecretString(url));
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let user_permissions = self.users.values().map(|user| &user.permissions);
        for Permissions { send, consume, administer } in user_permissions.chain(&self.anonymous) {
            for pattern in send.iter().chain(consume).chain(administer) {
                pattern::validate_pattern(pattern)?;
            }
        }
        self.limits.validate()
    }
}

/// The destinations that a client may use, as patterns with the wildcards `*` and `>`. A pattern
/// applies to queues and topics alike. Temporary destinations need no permission.
///
/// ```
/// let permissions = nookmq::Permissions::new().send("orders.>").consume("replies.*");
/// ```
#[derive(Clone, Debug, Default)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(default, deny_unknown_fields, expecting = "a table of send, consume and administer")
)]
pub struct Permissions {
    pub(crate) send: Vec<String>,
    pub(crate) consume: Vec<String>,
    pub(crate) administer: Vec<String>,
}

impl Permissions {
    /// Returns permissions that allow nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns permissions that allow everything.
    pub fn all() -> Self {
        let pattern = pattern::MULTI_SEGMENT_WILDCARD;
        Self::new().send(pattern).consume(pattern).administer(pattern)
    }

    /// Allows sending to the destinations that match `pattern`.
    #[must_use]
    pub fn send(mut self, pattern: impl Into<String>) -> Self {
        self.send.push(pattern.into());
        self
    }

    /// Allows consuming and browsing the destinations that match `pattern`.
    #[must_use]
    pub fn consume(mut self, pattern: impl Into<String>) -> Self {
        self.consume.push(pattern.into());
        self
    }

    /// Allows creating, replacing and deleting durable subscriptions to the topics that match
    /// `pattern`.
    #[must_use]
    pub fn administer(mut self, pattern: impl Into<String>) -> Self {
        self.administer.push(pattern.into());
        self
    }
}

/// The credentials and permissions of one user. A user without a password can authenticate only
/// with a client certificate whose common name is the user's name.
#[derive(Clone, Debug)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(deny_unknown_fields, expecting = "a table of password_hash and permissions")
)]
pub struct User {
    /// A settings file never contains a password.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) password: Option<SecretString>,
    pub(crate) password_hash: Option<SecretString>,
    #[cfg_attr(feature = "serde", serde(default = "Permissions::all"))]
    pub(crate) permissions: Permissions,
}

impl User {
    /// Creates a user with `permissions` and without a password.
    pub fn new(permissions: Permissions) -> Self {
        Self { password: None, password_hash: None, permissions }
    }

    /// Sets the password.
    #[must_use]
    pub fn password(self, password: impl Into<String>) -> Self {
        Self { password: Some(SecretString(password.into())), password_hash: None, ..self }
    }

    /// Sets the password by its hash, which [`hash_password`](crate::hash_password) returns.
    #[must_use]
    pub fn password_hash(self, hash: impl Into<String>) -> Self {
        Self { password: None, password_hash: Some(SecretString(hash.into())), ..self }
    }
}

/// The PEM files of a server's `amqps://` listeners.
#[derive(Clone, Debug)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(deny_unknown_fields, expecting = "a table of certificate, key and client_ca")
)]
pub struct ServerTls {
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
    pub(crate) client_ca: Option<PathBuf>,
    #[cfg_attr(feature = "serde", serde(default))]
    pub(crate) require_client_certificate: bool,
}

impl ServerTls {
    /// Uses the certificate chain in the file `certificate`, and the private key in the file `key`.
    pub fn new(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self {
            certificate: certificate.into(),
            key: key.into(),
            client_ca: None,
            require_client_certificate: false,
        }
    }

    /// Accepts the client certificates that an authority in `file` has issued.
    #[must_use]
    pub fn client_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.client_ca = Some(file.into());
        self
    }

    /// Rejects a client without a certificate, even if it has a password.
    #[must_use]
    pub fn require_client_certificate(mut self) -> Self {
        self.require_client_certificate = true;
        self
    }
}

/// Defines [`ServerLimits`] with a default, a setter and a deserializer for each field.
macro_rules! define_server_limits {
    ($($(#[$docs:meta])* $name:ident: $type:ty = $default:expr, with $deserializer:literal;)*) => {
        /// The resources that a server grants to its clients. The broker's
        /// [`Limits`](crate::Limits) apply to messages, names and selectors.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[cfg_attr(
            feature = "serde",
            derive(serde::Deserialize),
            serde(default, deny_unknown_fields, expecting = "a table of the server's limits")
        )]
        pub struct ServerLimits {
            $(
                #[cfg_attr(feature = "serde", serde(deserialize_with = $deserializer))]
                pub(crate) $name: $type,
            )*
        }

        impl Default for ServerLimits {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl ServerLimits {
            $(
                $(#[$docs])*
                #[must_use]
                pub fn $name(mut self, limit: $type) -> Self {
                    self.$name = limit;
                    self
                }
            )*
        }
    };
}

define_server_limits! {
    /// Sets the maximum number of open sockets. The default is 10,000.
    connections: usize = 10_000, with "range::connections::deserialize";
    /// Sets the maximum number of sessions of a connection. The default is 4,096.
    sessions: usize = 4096, with "range::sessions::deserialize";
    /// Sets the maximum number of links of a connection. The default is 4,096.
    links: usize = 4096, with "range::links::deserialize";
    /// Sets the maximum number of open transactions of a connection. The default is 1,024.
    transactions: usize = 1024, with "range::transactions::deserialize";
    /// Sets the maximum size of a frame in bytes, from 512 to 1 MiB. The default is 128 KiB.
    frame_size: usize = 128 << 10, with "range::frame_size::deserialize";
    /// Sets how long a client may take from connecting to its open frame. The default is 10 seconds.
    handshake_timeout: Duration = Duration::from_secs(10), with "super::deserialize::deserialize_duration";
    /// Sets how long a client may send nothing, or leave output unread. The default is 60 seconds.
    idle_timeout: Duration = Duration::from_secs(60), with "super::deserialize::deserialize_duration";
}

impl ServerLimits {
    /// Returns the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    fn validate(&self) -> Result<()> {
        range::connections::validate(self.connections)?;
        range::sessions::validate(self.sessions)?;
        range::links::validate(self.links)?;
        range::transactions::validate(self.transactions)?;
        range::frame_size::validate(self.frame_size)?;
        let timeouts =
            [("handshake_timeout", self.handshake_timeout), ("idle_timeout", self.idle_timeout)];
        match timeouts.iter().find(|(_, timeout)| timeout.is_zero()) {
            Some((key, _)) => Err(Error::InvalidSettings(format!("{key} must be positive, got 0"))),
            None => Ok(()),
        }
    }
}
