//! Synchronizes stopping and closing a session with its running listener handler.
//!
//! A listener thread never waits for a handler, because two listeners could then deadlock.

use std::any::Any;
use std::cell::Cell;
use std::mem;
use std::sync::{Arc, Weak};

use crate::util::sync::{Condvar, Mutex, thread_local};

thread_local! {
    static IS_LISTENER_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(in crate::client) fn mark_listener_thread() {
    IS_LISTENER_THREAD.with(|flag| flag.set(true));
}

pub(in crate::client) fn is_listener_thread() -> bool {
    IS_LISTENER_THREAD.try_with(Cell::get).unwrap_or(false)
}

/// The listener executor, as its session sees it.
pub(in crate::client) trait ExecutorHandle: Any + Send + Sync {
    /// Drops every listener once the running handler has returned.
    fn shut_down(&self);
}

/// Tracks the session's running handler, and rejects new handler calls after shutdown.
#[derive(Default)]
pub(in crate::client) struct HandlerGate {
    state: Mutex<GateState>,
    call_ended: Condvar,
}

#[derive(Default)]
struct GateState {
    executor: Option<Weak<dyn ExecutorHandle>>,
    /// The id of the call in progress. A call lasts from the dequeue to the settlement.
    running_call_id: Option<u64>,
    call_count: u64,
    is_shut_down: bool,
    is_close_deferred: bool,
}

impl HandlerGate {
    /// Returns the session's executor, and creates it if there is none.
    pub fn get_or_create_executor<T: ExecutorHandle + Default>(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if let Some(executor) = state.executor.as_ref().and_then(Weak::upgrade)
            && let Ok(executor) = Arc::<dyn Any + Send + Sync>::downcast(executor)
        {
            return executor;
        }
        let executor = Arc::<T>::default();
        state.executor = Some(Arc::<T>::downgrade(&executor));
        executor
    }

    /// Records the start of a handler call. Returns `false` after shutdown.
    pub fn try_begin_call(&self) -> bool {
        let mut state = self.state.lock();
        if state.is_shut_down {
            return false;
        }
        state.call_count += 1;
        state.running_call_id = Some(state.call_count);
        true
    }

    /// Records the end of a handler call. Returns whether the caller must finish closing the
    /// session.
    pub fn end_call(&self) -> bool {
        let mut state = self.state.lock();
        state.running_call_id = None;
        self.call_ended.notify_all();
        mem::take(&mut state.is_close_deferred)
    }

    pub(super) fn wait_for_call(&self) {
        let mut state = self.state.lock();
        let call_id = state.running_call_id;
        while call_id.is_some() && state.running_call_id == call_id && !is_listener_thread() {
            self.call_ended.wait(&mut state);
        }
    }

    pub(super) fn shut_down(&self) {
        let mut state = self.state.lock();
        state.is_shut_down = true;
        let executor = state.executor.as_ref().and_then(Weak::upgrade);
        drop(state);
        if let Some(executor) = executor {
            executor.shut_down();
        }
    }

    pub fn is_shut_down(&self) -> bool {
        self.state.lock().is_shut_down
    }

    /// Defers the end of closing to the running call. Returns `false` if no call is running.
    pub(super) fn try_defer_close(&self) -> bool {
        let mut state = self.state.lock();
        state.is_close_deferred = state.running_call_id.is_some();
        state.is_close_deferred
    }
}
