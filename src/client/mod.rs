//! The client API, written once for every back end.
//!
//! Each module imports only from those before it: `backend`, `connection`, `session`, `producer`,
//! `consumer`, `listener`, `handles`, and then the factory and `Broker`.
//!
//! A public handle is an `Arc` of its state. A child holds a strong reference to its parent, and a
//! parent holds weak references to its children. A child therefore keeps its parents open, and
//! dropping the last reference closes a handle.
//!
//! Lock order: the connection's `is_running`, the connection's `sessions`, the session's
//! `consumers`, `committing`, `transaction` and `delayed_requeues`, and then the locks of the back end.

pub(crate) mod backend;
mod broker;
pub(crate) mod connection;
pub(crate) mod consumer;
#[cfg(feature = "serde")]
mod export;
mod factory;
mod handles;
mod listener;
pub(crate) mod producer;
pub(crate) mod session;

pub use broker::Broker;
pub use consumer::{Delivery, HandlerError};
pub use factory::ConnectionFactory;
#[cfg(feature = "async")]
pub use handles::Deliveries;
pub use handles::{
    Browser, Connection, Consumer, ConsumerBuilder, Metadata, Producer, Session, Transaction, Watch,
};
pub use listener::Listener;
pub use producer::PendingSend;
pub use session::AckMode;
