use std::fmt;
use std::sync::Arc;

use super::Session;
use crate::client::connection::{ConnectionState, wait_for_close};
use crate::client::session::{AckMode, SessionState};
use crate::error::{Error, Result};
use crate::message::DeliveryMode;
use crate::names::Destination;
use crate::runtime::{Caller, block_on};
use crate::util::sync::atomic::Ordering;

/// A client's connection to a broker. It has an optional client id, creates sessions, and starts
/// and stops delivery to their consumers.
///
/// Clones refer to the same connection. It stays open while any clone or any of its sessions
/// exists, and closes when the last of them is dropped.
#[derive(Clone)]
pub struct Connection(pub(crate) Arc<ConnectionState>);

/// Information about a connection's provider. This corresponds to `ConnectionMetaData` in JMS.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The name of this crate, `nookmq`.
    pub provider_name: &'static str,
    /// The version of this crate.
    pub provider_version: &'static str,
    /// The version of the Jakarta Messaging specification that the API follows.
    pub jms_version: &'static str,
    /// The names of the supported `JMSX` message properties.
    pub jmsx_properties: &'static [&'static str],
    /// The delivery mode of a message that does not set one.
    pub default_delivery_mode: DeliveryMode,
    /// Whether the broker is in another process.
    pub is_remote: bool,
}

impl Connection {
    /// Creates a session that settles messages according to `mode`.
    ///
    /// # Errors
    ///
    /// Fails if the connection is closed.
    pub fn create_session(&self, mode: AckMode) -> Result<Session> {
        SessionState::open(&self.0, mode).map(Session)
    }

    /// Starts delivery to this connection's consumers. Starting a started connection does nothing.
    ///
    /// # Errors
    ///
    /// Fails if the connection is closed.
    pub fn start(&self) -> Result<()> {
        self.0.check_open()?;
        self.0.start_delivery();
        Ok(())
    }

    /// Pauses delivery until the next [`start`](Self::start). Sends still succeed, and blocked
    /// receives continue to wait.
    ///
    /// The call waits for running listeners to return, unless a listener makes it. Those listeners
    /// can receive until they return.
    ///
    /// # Errors
    ///
    /// Fails if the connection is closed.
    pub fn stop(&self) -> Result<()> {
        self.0.check_open()?;
        self.0.pause_delivery();
        Ok(())
    }

    /// Closes every session as [`Session::close`] does, deletes the connection's temporary
    /// destinations and releases its client id. Closing a closed connection does nothing.
    ///
    /// The call fails blocked receives and then waits for running listeners, which can use the
    /// connection and all its sessions until they return. When a listener makes the call, it does
    /// not wait.
    ///
    /// # Errors
    ///
    /// Fails if the broker could not record a rollback. The connection is still closed.
    pub fn close(&self) -> Result<()> {
        block_on(wait_for_close(self.0.close(), Caller::Thread))
    }

    /// Deletes a temporary queue or topic that this connection created, and discards its messages.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InUse`] while `destination` has a consumer, and
    /// [`Error::InvalidDestination`] if it is not a temporary destination of this connection.
    pub fn delete_temporary(&self, destination: &Destination) -> Result<()> {
        self.0.check_open()?;
        if !destination.is_temporary() {
            return Err(Error::invalid_destination(
                destination,
                "delete_temporary requires a temporary destination",
            ));
        }
        self.0.backend.delete_temporary_destination(destination)
    }

    /// Returns the client id, if the connection has one.
    pub fn client_id(&self) -> Option<&str> {
        self.0.client_id.as_deref()
    }

    /// Returns how many [replies](Session::reply) of this connection's sessions were discarded
    /// because their temporary destination no longer existed.
    pub fn discarded_reply_count(&self) -> u64 {
        self.0.discarded_reply_count.load(Ordering::Relaxed)
    }

    /// Sets the callback for errors that no call returns, such as a failed listener, a receive on a
    /// connection that was never started, or a lost remote broker.
    ///
    /// `listener` runs on the thread that detected the error, so it should not block. If it
    /// captures a handle of this connection, the connection stays open until [`close`](Self::close)
    /// is called.
    pub fn set_error_listener(&self, listener: impl Fn(&Error) + Send + Sync + 'static) {
        self.0.set_error_listener(Some(Arc::new(listener)));
    }

    /// Returns information about the provider and the broker.
    pub fn metadata(&self) -> Metadata {
        Metadata {
            provider_name: env!("CARGO_PKG_NAME"),
            provider_version: env!("CARGO_PKG_VERSION"),
            jms_version: "3.1",
            jmsx_properties: &[
                "JMSXUserID",
                "JMSXAppID",
                "JMSXDeliveryCount",
                "JMSXGroupID",
                "JMSXGroupSeq",
                "JMSXProducerTXID",
                "JMSXConsumerTXID",
                "JMSXRcvTimestamp",
                "JMSXState",
            ],
            default_delivery_mode: self.0.default_delivery_mode,
            is_remote: self.0.backend.is_remote(),
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("client_id", &self.0.client_id).finish_non_exhaustive()
    }
}
