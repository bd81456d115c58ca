//! The I/O driver of a client connection.
//!
//! One mutex guards the connection's state and the non-blocking socket. Callers write their own frames
//! under that mutex; the I/O thread reads, handles timeouts and reconnects. Wakers and the error
//! listener are called after the mutex is released.

mod handshake;
mod io_thread;
mod notifier;
mod settings;
mod shared;

pub(super) use handshake::Identity;
pub(super) use io_thread::spawn_io_thread;
pub(super) use notifier::ErrorCallback;
pub(super) use settings::{Credentials, UrlSettings};
pub(super) use shared::{Driver, WriteMode};
