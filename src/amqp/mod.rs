//! AMQP 1.0 support.
//!
//! ```text
//! codec      frames, value validation, error conditions and the JMS message mapping
//! protocol   connections, sessions and links for both roles, without I/O
//! transport  TCP sockets and TLS
//! client     the client's links and transactions, its I/O driver, and the handles that the back end calls
//! server     listeners, event loops, and the links that call the engine
//! ```
//!
//! `codec` and `transport` do not depend on `client`.

mod client;
mod codec;
mod protocol;
#[cfg(feature = "server")]
mod server;
mod transport;

pub(crate) use client::{
    Confirmation, Connection, Provider, ReceivedDeliveries, RemoteBrowser, RemoteDelivery,
    RemoteReceiver, RemoteSender, RemoteWaiter, Session, StagedSend,
};
#[cfg(feature = "server")]
pub(crate) use server::ServerThreads;
#[cfg(all(fuzzing, feature = "server"))]
pub use server::SimulatedServer;
#[cfg(feature = "server")]
pub use server::hash_password;
