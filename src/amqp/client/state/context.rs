//! The input parameters and the output that all links of a connection share.

use std::time::Duration;

use super::unconfirmed::UnconfirmedOperations;
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::amqp::protocol::Endpoint;
use crate::error::Error;
use crate::runtime::{Oneshot, Wakeups};
use crate::settings::Limits;

/// The output of a connection's state, which the driver applies.
#[derive(Default)]
pub(crate) struct Effects {
    /// The endpoint of the current socket. It is closed while the connection is offline.
    pub endpoint: Endpoint,
    /// Wakers to call after the mutex is released.
    pub wakers: Wakeups,
    /// Errors to pass to the error listener.
    pub errors: Vec<Error>,
    pub unconfirmed: UnconfirmedOperations,
}

impl Effects {
    /// Sets the result of `oneshot`, unless it is already set, and queues its wakers.
    pub(super) fn set_result<T>(&mut self, oneshot: &Oneshot<T>, result: T) {
        self.wakers.extend(oneshot.set_result(result));
    }
}

/// Connection parameters that every link needs.
#[derive(Default)]
pub(crate) struct ConnectionContext {
    pub is_online: bool,
    pub peer: PeerCapabilities,
    pub request_timeout: Duration,
    pub limits: Limits,
}
