//! TCP sockets, Unix sockets and TLS.

mod address;
mod socket;
mod tls;

pub(super) use address::Address;
#[cfg(feature = "server")]
pub(super) use socket::Socket;
pub(super) use socket::Transport;
pub(super) use tls::create_tls_config;
