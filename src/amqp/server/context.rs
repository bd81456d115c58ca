//! The state that all connections of a server share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::authentication::Authenticator;
use crate::amqp::protocol::EndpointLimits;
use crate::broker::engine::Engine;
use crate::error::Result;
use crate::runtime::BlockingExecutor;
use crate::settings::{ServerLimits, ServerSettings};

/// The size that an encoded message may have in addition to the broker's `message_size`.
const ENCODING_OVERHEAD_BYTES: usize = 1 << 20;
/// The lower bound of [`ServerContext::get_max_buffered_bytes`].
const MIN_BUFFERED_BYTES: usize = 64 << 20;

pub(super) struct ServerContext {
    pub engine: Arc<Engine>,
    pub limits: ServerLimits,
    pub authenticator: Arc<Authenticator>,
    /// Opens and closes consumers, which may sync a subscription or wait for one that is syncing.
    pub control_executor: BlockingExecutor,
    /// Separate from `control_executor`, because a selector may scan a long queue on disk.
    pub browse_executor: BlockingExecutor,
    /// Waits for commits. One sync covers the commits of every connection.
    pub sync_executor: BlockingExecutor,
    connection_count: AtomicUsize,
}

impl ServerContext {
    pub(super) fn new(engine: &Arc<Engine>, settings: &ServerSettings) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            engine: engine.clone(),
            limits: settings.limits,
            authenticator: Arc::new(Authenticator::new(settings)?),
            control_executor: BlockingExecutor::new("nookmq-control"),
            browse_executor: BlockingExecutor::new("nookmq-browse"),
            sync_executor: BlockingExecutor::new("nookmq-confirm"),
            connection_count: AtomicUsize::new(0),
        }))
    }

    pub(super) fn get_max_message_bytes(&self) -> usize {
        self.engine.validator.limits.message_size + ENCODING_OVERHEAD_BYTES
    }

    /// Returns a connection's limit for incomplete messages, and for those that wait for capacity.
    pub(super) fn get_max_buffered_bytes(&self) -> usize {
        (2 * self.get_max_message_bytes()).max(MIN_BUFFERED_BYTES)
    }

    pub(super) fn get_endpoint_limits(&self) -> EndpointLimits {
        EndpointLimits {
            max_frame_bytes: self.limits.frame_size as u32,
            max_sessions: self.limits.sessions,
            // A rejected link occupies a handle until the client detaches it.
            max_links: 2 * self.limits.links + 1,
            max_message_bytes: self.get_max_message_bytes(),
            max_reassembly_bytes: self.get_max_buffered_bytes(),
            handshake_timeout: self.limits.handshake_timeout,
            idle_timeout: self.limits.idle_timeout,
        }
    }

    pub(super) fn count_connections(&self) -> usize {
        self.connection_count.load(Ordering::Relaxed)
    }
}

/// Counts one socket toward the connection limit until it is dropped.
pub(super) struct ConnectionPermit(Arc<ServerContext>);

impl ConnectionPermit {
    pub(super) fn try_acquire(context: &Arc<ServerContext>) -> Option<Self> {
        let increment = |count: usize| (count < context.limits.connections).then_some(count + 1);
        context
            .connection_count
            .try_update(Ordering::Relaxed, Ordering::Relaxed, increment)
            .ok()?;
        Some(Self(context.clone()))
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.connection_count.fetch_sub(1, Ordering::Relaxed);
    }
}
