//! Listeners: handlers that a session calls on a background thread.

mod executor;
mod task;

use std::fmt;
use std::sync::Arc;

use executor::ListenerExecutor;
use task::{Handler, ListenerId};

use crate::client::consumer::ConsumerState;
use crate::error::{Error, Result};
use crate::util::sync::atomic::Ordering;

/// A guard that keeps a listener running and its consumer open.
/// [`Consumer::listen`](crate::Consumer::listen) returns it.
///
/// Dropping the guard stops the listener and drops its handler. The drop waits for a running
/// handler call to return, unless the guard is dropped inside a listener.
#[must_use = "dropping this guard stops the listener"]
pub struct Listener {
    executor: Arc<ListenerExecutor>,
    id: ListenerId,
}

impl Listener {
    pub(super) fn start(consumer: Arc<ConsumerState>, handler: Handler) -> Result<Self> {
        consumer.check_open()?;
        if consumer.has_listener.swap(true, Ordering::AcqRel) {
            return Err(Error::IllegalState("this consumer already has a listener"));
        }
        let executor: Arc<ListenerExecutor> =
            consumer.session.handler_gate.get_or_create_executor();
        let id = executor.add_listener(consumer, handler)?;
        Ok(Self { executor, id })
    }

    /// Stops the listener. This is equivalent to dropping the guard.
    pub fn stop(self) {}
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.executor.remove_listener(self.id);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").finish_non_exhaustive()
    }
}
