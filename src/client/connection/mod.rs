//! The state of a connection: its back end, its sessions and its error listener.

mod children;
mod panics;

use std::ops::DerefMut;
use std::sync::Arc;

pub(super) use children::ChildSet;
pub(crate) use children::{ChildHandle, PendingClose, wait_for_close};
pub(crate) use panics::catch_panic;

use crate::broker::engine::Validator;
use crate::client::backend::{self, Confirmation, Provider};
use crate::error::{Error, Handle, Result};
use crate::message::DeliveryMode;
use crate::settings::{DefaultOrderUnit, FactorySettings};
use crate::util::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::util::sync::{Condvar, Mutex};

pub(crate) type ErrorListener = Arc<dyn Fn(&Error) + Send + Sync>;

pub(crate) struct ConnectionState {
    pub backend: backend::BackendConnection,
    pub(super) default_delivery_mode: DeliveryMode,
    pub(super) settings: Arc<FactorySettings>,
    pub(super) validator: Validator,
    pub(super) client_id: Option<String>,
    /// `None` until the first start or stop. The lock is held while consumers are updated.
    pub(super) is_running: Mutex<Option<bool>>,
    sessions: Mutex<SessionRegistry>,
    session_removed: Condvar,
    is_closed: AtomicBool,
    should_warn_not_started: AtomicBool,
    pub(super) discarded_reply_count: AtomicU64,
    error_listener: Arc<Mutex<Option<ErrorListener>>>,
    /// Keeps an embedded broker open.
    _provider: Provider,
}

#[derive(Default)]
struct SessionRegistry {
    open: ChildSet,
    /// Closing has begun, so a session that a running listener creates delivers nothing.
    is_closing: bool,
    /// Removing the last session closes the back end. A listener may use it until then.
    closes_with_last_session: bool,
    is_backend_closed: bool,
}

impl ConnectionState {
    pub(super) fn open(
        provider: &Provider,
        settings: &Arc<FactorySettings>,
        client_id: Option<&str>,
    ) -> Result<Self> {
        let validator = provider.get_validator();
        if let Some(DefaultOrderUnit::Named(unit)) = &settings.unit_of_order {
            validator.limits.check_name(unit)?;
        }
        let error_listener = Arc::new(Mutex::new(None));
        let backend_error_listener = error_listener.clone();
        let report_error = Arc::new(move |error| {
            crate::trace::log_error(&error);
            notify_error_listener(&backend_error_listener, &error);
        });
        let backend = provider.open_connection(settings, client_id, report_error)?;
        Ok(Self {
            default_delivery_mode: backend.get_default_delivery_mode(),
            validator: backend.adapt_validator(validator),
            backend,
            settings: settings.clone(),
            client_id: client_id.map(str::to_owned),
            is_running: Mutex::new(None),
            sessions: Mutex::default(),
            session_removed: Condvar::new(),
            is_closed: AtomicBool::new(false),
            should_warn_not_started: AtomicBool::new(true),
            discarded_reply_count: AtomicU64::new(0),
            error_listener,
            _provider: provider.clone(),
        })
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.backend.check_open()?;
        if self.is_closed.load(Ordering::Acquire) {
            return Err(Error::Closed(Handle::Connection));
        }
        Ok(())
    }

    /// Registers the session that `create_session` builds from its key.
    pub(super) fn register_session<T: ChildHandle + 'static>(
        &self,
        create_session: impl FnOnce(usize) -> T,
    ) -> Result<Arc<T>> {
        let mut sessions = self.sessions.lock();
        // Checked under the lock, so that a concurrent close either fails this call or closes the
        // new session.
        self.check_open()?;
        let session = sessions.open.insert_with(create_session);
        if sessions.is_closing {
            session.stop_delivery();
        }
        Ok(session)
    }

    pub(super) fn unregister_session(&self, key: usize) -> Option<Confirmation> {
        let mut sessions = self.sessions.lock();
        sessions.open.remove(key);
        self.session_removed.notify_all();
        self.close_backend_if_unused(sessions)
    }

    fn get_sessions(&self) -> Vec<Arc<dyn ChildHandle>> {
        self.sessions.lock().open.upgrade_all()
    }

    pub(super) fn start_delivery(&self) {
        self.should_warn_not_started.store(false, Ordering::Relaxed);
        self.set_running(true);
    }

    pub(super) fn pause_delivery(&self) {
        // Listeners pause first, because a running handler may need to receive before it returns.
        let sessions = self.get_sessions();
        for session in &sessions {
            session.pause_listeners();
        }
        wait_for_handlers(&sessions);
        wait_for_handlers(&self.set_running(false));
    }

    /// Returns the sessions that were updated.
    fn set_running(&self, is_running: bool) -> Vec<Arc<dyn ChildHandle>> {
        let mut guard = self.is_running.lock();
        *guard = Some(is_running);
        let sessions = self.get_sessions();
        for session in &sessions {
            session.set_running(is_running);
        }
        sessions
    }

    pub(super) fn close_with_last_session(&self) {
        self.sessions.lock().closes_with_last_session = true;
    }

    pub(crate) fn close(&self) -> PendingClose {
        self.sessions.lock().is_closing = true;
        // Every session stops before any closes. Otherwise one could receive a message that
        // another rolls back.
        let sessions = self.get_sessions();
        let mut pending_close = PendingClose::new();
        for session in &sessions {
            pending_close.extend(session.stop_delivery());
        }
        // A running handler may use or create sessions of this connection until it returns.
        wait_for_handlers(&sessions);
        self.is_closed.store(true, Ordering::Release);
        self.close_with_last_session();
        for session in &self.get_sessions() {
            pending_close.extend(session.close());
        }
        self.session_removed
            .wait_while(&mut self.sessions.lock(), |sessions| sessions.open.has_dropping_child());
        pending_close.extend(self.close_backend_if_unused(self.sessions.lock()));
        pending_close
    }

    fn close_backend_if_unused(
        &self,
        mut sessions: impl DerefMut<Target = SessionRegistry>,
    ) -> Option<Confirmation> {
        let is_unused = sessions.closes_with_last_session && sessions.open.is_empty();
        if !is_unused || sessions.is_backend_closed {
            return None;
        }
        sessions.is_backend_closed = true;
        self.is_closed.store(true, Ordering::Release);
        let confirmation = self.backend.close();
        drop(sessions);
        // The error listener may hold this connection, which would be a reference cycle.
        self.set_error_listener(None);
        Some(confirmation)
    }

    pub(crate) fn set_error_listener(&self, listener: Option<ErrorListener>) {
        // The previous listener is user code, so it is dropped after the lock is released.
        let _previous = std::mem::replace(&mut *self.error_listener.lock(), listener);
    }

    /// Passes an error that no call returns to the broker's events and to the error listener.
    pub(crate) fn report_error(&self, error: &Error) {
        self.backend.log_error(error);
        notify_error_listener(&self.error_listener, error);
    }

    /// Reports `Error::NeverStarted` once. A missing `start` otherwise looks like an empty queue.
    #[inline]
    pub(super) fn warn_if_never_started(&self) {
        if self.should_warn_not_started.load(Ordering::Relaxed)
            && self.should_warn_not_started.swap(false, Ordering::Relaxed)
        {
            self.report_error(&Error::NeverStarted);
        }
    }
}

impl Drop for ConnectionState {
    fn drop(&mut self) {
        self.close();
    }
}

fn wait_for_handlers(sessions: &[Arc<dyn ChildHandle>]) {
    for session in sessions {
        session.wait_for_handler();
    }
}

fn notify_error_listener(listener: &Mutex<Option<ErrorListener>>, error: &Error) {
    let listener = listener.lock().clone();
    if let Some(listener) = listener {
        // The panic hook has already printed a panic, and no other error handler exists.
        let _ = catch_panic(|| listener(error));
    }
}
