//! The state of a consumer, its receive path, and the deliveries that it creates.

mod delivery;
mod handler;
mod receiving;
mod retry;

use std::sync::Arc;

pub use delivery::Delivery;
pub use handler::HandlerError;
pub(crate) use handler::{run_handler, spawn_thread};
pub(crate) use receiving::require_delivery;
pub(crate) use retry::RetryState;

use crate::client::backend::BackendReceiver;
use crate::client::connection::{ChildHandle, PendingClose};
use crate::client::session::SessionState;
use crate::error::{Error, Handle, Result};
use crate::settings::ConsumerRequest;
use crate::trace::Span;
use crate::util::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct ConsumerState {
    pub(super) receiver: BackendReceiver,
    pub(super) request: ConsumerRequest,
    pub(super) has_listener: AtomicBool,
    is_closed: AtomicBool,
    /// The consumer's key in its session.
    key: usize,
    pub session: Arc<SessionState>,
}

impl ConsumerState {
    pub(super) fn open(session: &Arc<SessionState>, request: ConsumerRequest) -> Result<Arc<Self>> {
        let receiver = session.backend.open_receiver(&request)?;
        // The lock is held so that a concurrent start or stop cannot miss this consumer.
        let running_guard = session.connection.is_running.lock();
        let mut consumers = session.consumers.lock();
        session.check_open()?;
        if let Some(is_running) = *running_guard {
            receiver.set_running(is_running);
        }
        let consumer = consumers.insert_with(|key| Self {
            receiver,
            request,
            has_listener: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            key,
            session: session.clone(),
        });
        drop((consumers, running_guard));
        if session.handler_gate.is_shut_down() {
            // Closing is waiting for a handler, so that handler must not block in a receive.
            consumer.receiver.close();
        }
        Ok(consumer)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.session.check_open()?;
        if self.is_closed.load(Ordering::Acquire) {
            return Err(Error::Closed(Handle::Consumer));
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn start_receive_span(&self) -> Span {
        Span::start_receive(&self.session.connection.client_id, &self.request)
    }
}

impl ChildHandle for ConsumerState {
    fn set_running(&self, is_running: bool) {
        self.receiver.set_running(is_running);
    }

    fn pause_listeners(&self) {
        if self.has_listener.load(Ordering::Acquire) {
            self.set_running(false);
        }
    }

    fn wait_for_handler(&self) {
        if self.has_listener.load(Ordering::Acquire) {
            self.session.wait_for_handler();
        }
    }

    fn stop_delivery(&self) -> PendingClose {
        if self.has_listener.load(Ordering::Acquire) {
            self.set_running(false);
            return PendingClose::new();
        }
        vec![self.receiver.close()]
    }

    fn close(&self) -> PendingClose {
        self.is_closed.store(true, Ordering::Release);
        vec![self.receiver.close()]
    }
}

impl Drop for ConsumerState {
    fn drop(&mut self) {
        self.receiver.close();
        self.session.unregister_consumer(self.key);
    }
}
