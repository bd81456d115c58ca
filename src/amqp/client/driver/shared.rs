//! The state that callers share with the I/O thread.

use std::sync::OnceLock;

use crate::amqp::client::state::ClientConnection;
use crate::amqp::transport::Transport;
use crate::error::{Error, RemoteError};
use crate::runtime::wake_all;
use crate::util::sync::{Mutex, MutexGuard};

/// Deferred frames are written as soon as the output buffer reaches this size.
const MAX_DEFERRED_BYTES: usize = 32 << 10;

/// When the frames that a call produces are written to the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteMode {
    Immediate,
    /// Within about a millisecond, batched with subsequent frames.
    Deferred,
}

pub(crate) struct Driver {
    pub(super) state: Mutex<DriverState>,
    /// Wakes the I/O thread from its poll.
    io_waker: mio::Waker,
    /// The error that ended reconnection.
    pub terminal_error: OnceLock<Error>,
}

#[derive(Default)]
pub(super) struct DriverState {
    pub connection: ClientConnection,
    pub transport: Option<Transport>,
    /// A write error for the I/O thread to handle.
    pub write_error: Option<Error>,
    /// Whether the I/O thread will tick the connection's state without a wakeup.
    pub is_ticking: bool,
    /// Whether the I/O thread will write [`WriteMode::Deferred`] frames without a wakeup.
    pub is_lingering: bool,
}

impl DriverState {
    pub(super) fn flush_output(&mut self) {
        if let Some(transport) = &mut self.transport
            && let Err(error) =
                transport.write(self.connection.manager.effects.endpoint.poll_transmit())
        {
            self.write_error.get_or_insert(create_disconnected_error(error));
        }
    }
}

pub(super) fn create_disconnected_error(cause: impl ToString) -> Error {
    RemoteError::Disconnected(cause.to_string()).into()
}

pub(super) fn unlock_and_wake(mut state: MutexGuard<'_, DriverState>) {
    let wakers = std::mem::take(&mut state.connection.manager.effects.wakers);
    drop(state);
    wake_all(wakers);
}

impl Driver {
    pub(super) fn new(connection: ClientConnection, io_waker: mio::Waker) -> Self {
        let state = Mutex::new(DriverState { connection, ..DriverState::default() });
        Self { state, io_waker, terminal_error: OnceLock::new() }
    }

    /// Calls `operation` on the connection's state and writes the resulting frames immediately.
    pub(crate) fn update_state<T>(&self, operation: impl FnOnce(&mut ClientConnection) -> T) -> T {
        self.update_with_write_mode(|connection| (operation(connection), WriteMode::Immediate))
    }

    pub(crate) fn update_with_write_mode<T>(
        &self,
        operation: impl FnOnce(&mut ClientConnection) -> (T, WriteMode),
    ) -> T {
        let mut state = self.state.lock();
        let (result, write_mode) = operation(&mut state.connection);
        let mut should_wake = !std::mem::replace(&mut state.is_ticking, true);
        let endpoint = &state.connection.manager.effects.endpoint;
        match (write_mode, endpoint.get_output_len()) {
            _ if !endpoint.has_output() => {}
            (WriteMode::Deferred, ..MAX_DEFERRED_BYTES) => {
                should_wake |= !std::mem::replace(&mut state.is_lingering, true)
            }
            _ => {
                state.flush_output();
                state.connection.on_written();
            }
        }
        should_wake |= state.write_error.is_some()
            || state.connection.is_closing()
            || !state.connection.manager.effects.errors.is_empty();
        unlock_and_wake(state);
        if should_wake {
            // Waking fails only if the poller was dropped, which means that the thread has exited.
            let _ = self.io_waker.wake();
        }
        result
    }

    /// Calls `operation` on the connection's state. `operation` must not produce frames.
    pub(crate) fn inspect_state<T>(&self, operation: impl FnOnce(&mut ClientConnection) -> T) -> T {
        operation(&mut self.state.lock().connection)
    }
}
