//! The state that handles share, and counted references to links and sessions.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::confirmation::Confirmation;
use super::driver::Driver;
use super::state::{ClientConnection, LinkKey, LinkResult, Terminus};
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::error::{Error, Result};
use crate::runtime::{Caller, Timers, Wait, block_on};
use crate::util::sync::Mutex;

/// The state that all handles of a connection share.
pub(super) struct ConnectionShared {
    pub driver: Arc<Driver>,
    pub timers: Timers,
    pub request_timeout: Duration,
    pub client_id: Option<String>,
    /// Held while a subscription is inspected and opened, because a second link with the same name would
    /// detach the first. Taken before the driver's lock.
    pub subscription_lock: Mutex<()>,
}

impl ConnectionShared {
    pub(super) fn get_peer(&self) -> PeerCapabilities {
        self.driver.inspect_state(|state| state.peer())
    }

    /// Waits up to `request_timeout` for an operation that needs a round trip or a reconnection.
    pub(super) async fn wait_for_response<T>(
        &self,
        caller: Caller,
        poll: impl FnMut(&Waker) -> Poll<T>,
    ) -> Result<T> {
        let mut wait = Wait::with_timeout(caller, self.request_timeout);
        let result = wait.poll_until_ready(&self.timers, poll).await;
        result.map_err(|_| Error::TimedOut("the broker to respond"))
    }

    pub(super) fn wait_for_result(&self, oneshot: &LinkResult) -> Result<()> {
        block_on(self.wait_for_response(Caller::Thread, |waker| oneshot.poll_result(waker)))?
    }

    /// Waits until the broker has confirmed the sends and closes that returned without waiting.
    pub(super) async fn wait_for_pending_operations(&self, caller: Caller) {
        let pending =
            self.driver.update_state(|state| Confirmation::for_pending_operations(state, false));
        // Their errors belong to other calls, or were passed to the error listener.
        let _ = pending.wait_for_result(caller).await;
    }
}

/// A counted reference to a link. Dropping it locks the connection, so never drop it under that
/// lock.
pub(super) struct LinkLease {
    pub shared: Arc<ConnectionShared>,
    pub id: LinkKey,
    opened: LinkResult,
}

impl LinkLease {
    /// Requests the link without waiting for the attach response.
    pub(super) fn request_link(
        shared: &Arc<ConnectionShared>,
        terminus: Terminus,
        owner: Option<u64>,
    ) -> Result<Self> {
        let (id, opened) = shared.driver.update_state(|state| state.open_link(terminus, owner))?;
        let shared = shared.clone();
        Ok(Self { shared, id, opened })
    }

    pub(super) fn attach(shared: &Arc<ConnectionShared>, terminus: Terminus) -> Result<Self> {
        let lease = Self::request_link(shared, terminus, None)?;
        shared.wait_for_result(&lease.opened)?;
        Ok(lease)
    }

    pub(super) fn update_state<T>(
        &self,
        operation: impl FnOnce(&mut ClientConnection, LinkKey) -> T,
    ) -> T {
        self.shared.driver.update_state(|state| operation(state, self.id))
    }
}

impl Drop for LinkLease {
    fn drop(&mut self) {
        self.update_state(|state, id| state.manager.release(id));
    }
}

/// A session's entry in its connection. Dropping it locks the connection.
pub(super) struct SessionLease {
    pub shared: Arc<ConnectionShared>,
    pub key: usize,
    /// Unlike `key`, this is never reused.
    pub number: u64,
}

impl Drop for SessionLease {
    fn drop(&mut self) {
        self.shared.driver.update_state(|state| state.close_session(self.key));
    }
}
