//! The public API of the AMQP server.

use std::fmt;

use crate::amqp::ServerThreads;
use crate::client::Broker;
use crate::error::Result;
use crate::settings::{Permissions, ServerLimits, ServerSettings, ServerTls, User};

/// Serves a [`Broker`] to other processes and languages over AMQP 1.0. Remote clients and local
/// sessions share the broker's queues.
///
/// The server runs on its own threads, and keeps the broker open. Dropping it is the same as
/// [`shutdown`](Self::shutdown).
///
/// ```
/// use nookmq::{Broker, Server};
///
/// let broker = Broker::in_memory();
/// let server = Server::builder(&broker).listen("amqp://127.0.0.1:0").user("shop", "secret").start()?;
/// println!("listening on {}", server.url());
/// # Ok::<(), nookmq::Error>(())
/// ```
#[must_use = "dropping a server shuts it down"]
pub struct Server {
    threads: ServerThreads,
    /// Declared last, so that the broker closes after the connections.
    _broker: Broker,
}

impl Server {
    /// Returns a builder for a server of `broker`, with no listeners and no users.
    pub fn builder(broker: &Broker) -> ServerBuilder {
        ServerBuilder { broker: broker.clone(), settings: ServerSettings::default() }
    }

    /// Returns the URL of the first listener.
    pub fn url(&self) -> &str {
        &self.urls()[0]
    }

    /// Returns the URL of each listener, in order. Port 0 is replaced by the port that was bound.
    pub fn urls(&self) -> &[String] {
        &self.threads.urls
    }

    /// Returns the number of open sockets, including those that have not finished their handshake.
    pub fn connection_count(&self) -> usize {
        self.threads.count_connections()
    }

    /// Stops listening, closes every connection and waits for the server's threads.
    ///
    /// Commits in progress are confirmed first. Open transactions are rolled back, and unsettled
    /// messages are requeued. A client that does not close its socket delays this by 2 seconds.
    pub fn shutdown(self) {}
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("urls", &self.urls()).finish_non_exhaustive()
    }
}

/// A builder for a [`Server`]. [`Server::builder`] returns it.
#[derive(Clone, Debug)]
#[must_use = "call `start` to start the server"]
pub struct ServerBuilder {
    broker: Broker,
    settings: ServerSettings,
}

impl ServerBuilder {
    /// Replaces all settings, for example with those of a settings file. Later calls add to them.
    pub fn settings(self, settings: ServerSettings) -> Self {
        Self { settings, ..self }
    }

    /// Adds a listener: `amqp://HOST:PORT`, `amqps://HOST:PORT` or `unix://PATH`. Port 0 selects a
    /// free port. Only the owner of the process can connect to a Unix socket, and needs no password.
    pub fn listen(mut self, url: impl Into<String>) -> Self {
        self.settings.add_listener(url.into());
        self
    }

    /// Adds a user with all permissions.
    pub fn user(self, name: impl Into<String>, password: impl Into<String>) -> Self {
        self.user_with(name, User::new(Permissions::all()).password(password))
    }

    /// Adds a user with the credentials and permissions of `user`.
    pub fn user_with(mut self, name: impl Into<String>, user: User) -> Self {
        self.settings.users.insert(name.into(), user);
        self
    }

    /// Accepts TCP clients without credentials. They have all permissions, unless
    /// [`anonymous_permissions`](Self::anonymous_permissions) is set.
    pub fn allow_anonymous(mut self) -> Self {
        self.settings.allow_anonymous = true;
        self
    }

    /// Sets the permissions of the clients that [`allow_anonymous`](Self::allow_anonymous) accepts.
    pub fn anonymous_permissions(mut self, permissions: Permissions) -> Self {
        self.settings.anonymous = Some(permissions);
        self
    }

    /// Allows an `amqp://` listener on an address that is not loopback. Passwords and messages then
    /// cross the network unencrypted.
    pub fn allow_plaintext(mut self) -> Self {
        self.settings.allow_plaintext = true;
        self
    }

    /// Sets the certificates of the `amqps://` listeners.
    pub fn tls(mut self, tls: ServerTls) -> Self {
        self.settings.tls = Some(tls);
        self
    }

    /// Sets the limits on connections and their resources.
    pub fn limits(mut self, limits: ServerLimits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// Binds the listeners and starts the server. Clients can connect when this call returns.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidUrl`](crate::Error::InvalidUrl) for an invalid listener URL, and
    /// [`Error::InvalidSettings`](crate::Error::InvalidSettings) in these cases:
    ///
    /// - There is no listener, or a listener cannot be bound.
    /// - A TCP listener has no user, and anonymous clients are not allowed.
    /// - An `amqp://` listener is not on loopback, and plaintext is not allowed.
    /// - A password, a password hash, a certificate or a key is invalid.
    pub fn start(self) -> Result<Server> {
        let threads = ServerThreads::start(self.broker.engine(), &self.settings)?;
        Ok(Server { threads, _broker: self.broker })
    }

    /// Creates the server for a fuzz target, which ignores the listeners.
    #[cfg(fuzzing)]
    pub fn start_simulation(self) -> Result<crate::amqp::SimulatedServer> {
        crate::amqp::SimulatedServer::new(self.broker.engine(), &self.settings)
    }
}
