//! The AMQP client. The handles in this directory refer to objects in its `state`, which
//! the `driver` connects to a socket.

mod confirmation;
mod connection;
mod driver;
mod receiver;
mod sender;
mod session;
mod shared;
mod state;
mod subscription;

pub(crate) use confirmation::Confirmation;
pub(crate) use connection::{Connection, Provider};
pub(crate) use receiver::{RemoteBrowser, RemoteDelivery, RemoteReceiver, RemoteWaiter};
pub(crate) use sender::{ReceivedDeliveries, RemoteSender, StagedSend};
pub(crate) use session::Session;
