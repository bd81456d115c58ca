//! Opening and closing a connection, and its temporary destinations.

use std::sync::Arc;

use uuid::Uuid;

use super::confirmation::Confirmation;
use super::driver::{Credentials, ErrorCallback, Identity, UrlSettings, spawn_io_thread};
use super::session::Session;
use super::shared::{ConnectionShared, LinkLease};
use super::state::{
    ClientConnection, LinkResult, OperationResult, Terminus, UnconfirmedOperations,
};
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::error::{Error, Result};
use crate::names::{Destination, DestinationKind};
use crate::runtime::clock::{Clock, ManualClock};
use crate::runtime::{Caller, Timers, Wait, block_on};
use crate::settings::{FactorySettings, Limits};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicU64, Ordering};

/// Creates connections to the brokers of one URL.
pub(crate) struct Provider {
    settings: UrlSettings,
    pub limits: Limits,
    /// Closing connections, which may still hold a client id or messages on the broker.
    closing: Mutex<Vec<LinkResult>>,
    unconfirmed: UnconfirmedOperations,
    /// The next number of a connection or a session.
    next_number: AtomicU64,
    /// The source of message timestamps.
    clock: Clock,
}

pub(crate) struct Connection {
    shared: Arc<ConnectionShared>,
    provider: Arc<Provider>,
}

impl Provider {
    pub(crate) fn from_url(url: &str, limits: Limits, clock: Option<ManualClock>) -> Result<Self> {
        let settings = UrlSettings::from_url(url)?;
        let limits = (settings.max_message_size).map_or(limits, |bytes| limits.message_size(bytes));
        limits.validate()?;
        Ok(Self {
            settings,
            limits,
            closing: Mutex::default(),
            unconfirmed: UnconfirmedOperations::default(),
            next_number: AtomicU64::new(1),
            clock: Clock::new(clock),
        })
    }

    fn allocate_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    /// The factory's user and password take precedence over the URL's.
    fn resolve_credentials(&self, factory: &FactorySettings) -> Result<Option<Credentials>> {
        let url_credentials = self.settings.credentials.as_ref();
        let url_user = url_credentials.map(|credentials| &credentials.user);
        let user = factory.user.as_ref().or(url_user);
        let password = (factory.password.as_ref().map(|password| &password.0))
            .or(url_credentials.map(|credentials| &credentials.password));
        // SASL PLAIN separates its fields with NUL, so the broker would parse different fields.
        let mut fields = user.into_iter().chain(password);
        if fields.any(|field| field.contains('\0')) {
            let reason = "user and password cannot contain a NUL character";
            return Err(Error::InvalidSettings(reason.to_owned()));
        }
        if let Some(password) = password {
            self.settings.validate_password_transport(password)?;
        }
        if user.is_none() && password.is_some() {
            return Err(Error::InvalidSettings("password is set but user is not".to_owned()));
        }
        Ok(user
            .cloned()
            .map(|user| Credentials { user, password: password.cloned().unwrap_or_default() }))
    }

    pub(crate) fn connect(
        self: &Arc<Self>,
        factory: &FactorySettings,
        client_id: Option<&str>,
        error_callback: ErrorCallback,
    ) -> Result<Connection> {
        let settings = &self.settings;
        let closing = self.closing.lock().clone();
        // A connection whose close failed holds no resources either.
        let _ = block_on(Confirmation::for_links(closing).wait_for_result(Caller::Thread));

        let identity = Identity {
            container_id: client_id
                .map_or_else(|| format!("nookmq-{}", Uuid::new_v4()), Into::into),
            has_client_id: client_id.is_some(),
            credentials: self.resolve_credentials(factory)?,
        };
        let unconfirmed = self.unconfirmed.create_for_connection(self.allocate_number());
        let state = ClientConnection::new(settings.request_timeout, self.limits, unconfirmed);
        let opened = state.opened.clone();
        let connection = Connection {
            provider: self.clone(),
            shared: Arc::new(ConnectionShared {
                driver: spawn_io_thread(
                    state,
                    settings.clone(),
                    identity,
                    self.limits,
                    error_callback,
                )?,
                timers: Timers::new(),
                request_timeout: settings.request_timeout,
                client_id: client_id.map(str::to_owned),
                subscription_lock: Mutex::default(),
            }),
        };
        // The I/O thread enforces `connect_timeout`, but cannot interrupt host name resolution.
        let attempt_count = settings.brokers.len() as u32 + 1;
        let mut wait = Wait::with_timeout(Caller::Thread, settings.connect_timeout * attempt_count);
        let result =
            block_on(wait.poll_until_ready(connection.timers(), |waker| opened.poll_result(waker)));
        result.map_err(|_| Error::TimedOut("the broker's host name to resolve"))??;
        Ok(connection)
    }
}

impl Connection {
    /// Returns the terminal error once reconnection has stopped.
    pub(crate) fn check_open(&self) -> Result<()> {
        let error = self.shared.driver.terminal_error.get();
        error.cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn get_unix_millis(&self) -> u64 {
        self.provider.clock.get_unix_millis()
    }

    /// Returns the capabilities of the current broker, or of the last one while offline.
    pub(crate) fn get_peer(&self) -> PeerCapabilities {
        self.shared.get_peer()
    }

    pub(crate) fn timers(&self) -> &Timers {
        &self.shared.timers
    }

    pub(crate) fn open_session(&self) -> Result<Session> {
        Session::open(&self.shared, self.provider.allocate_number())
    }

    pub(crate) fn create_temporary_destination(
        &self,
        kind: DestinationKind,
    ) -> Result<Destination> {
        LinkLease::attach(&self.shared, Terminus::Temporary(kind))?
            .update_state(ClientConnection::retain_temporary)
    }

    pub(crate) fn delete_temporary_destination(&self, destination: &Destination) -> Result<()> {
        let shared = &self.shared;
        block_on(shared.wait_for_pending_operations(Caller::Thread));
        let deleted =
            shared.driver.update_state(|state| state.delete_temporary_destination(destination))?;
        deleted.map_or(Ok(()), |deleted| shared.wait_for_result(&deleted))
    }

    pub(crate) fn close(&self) -> Confirmation {
        let closed = self.shared.driver.update_state(|state| {
            state.begin_close();
            if state.peer().is_nookmq {
                let unconfirmed = &state.manager.effects.unconfirmed;
                unconfirmed.add_operation(OperationResult::Link(state.closed.clone()));
            }
            state.closed.clone()
        });
        let mut closing = self.provider.closing.lock();
        closing.push(closed.clone());
        closing.retain(|closed| !closed.has_result());
        Confirmation::for_links([closed])
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.driver.update_state(ClientConnection::begin_close);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factory_password_is_not_sent_unencrypted_off_loopback() {
        let factory = FactorySettings::new().user("alice").password("secret");
        for (url, is_allowed) in [
            ("amqp://broker.invalid", false),
            ("amqps://broker.invalid", true),
            ("amqp://[::1]", true),
        ] {
            let provider = Provider::from_url(url, Limits::default(), None).unwrap();
            assert_eq!(provider.resolve_credentials(&factory).is_ok(), is_allowed, "{url}");
        }
    }
}
