//! The AMQP server, tested with a client that writes frames to a socket.

#[path = "../common/mod.rs"]
mod common;

mod access;
#[cfg(all(feature = "cli", unix))]
mod command;
mod consuming;
#[cfg(all(feature = "cli", target_os = "linux"))]
mod kills;
mod limits;
mod raw_client;
mod rust_client;
mod sending;
mod server_fixture;
#[cfg(all(feature = "cli", unix))]
mod server_process;
mod tls;
mod transactions;
