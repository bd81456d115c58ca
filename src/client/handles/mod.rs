//! The public handles. They share one directory because they return each other.

mod browser;
mod connection;
mod consumer;
mod consumer_builder;
mod producer;
mod session;
#[cfg(feature = "async")]
mod stream;
mod transaction;
mod watch;

pub use browser::Browser;
pub(super) use browser::BrowserParent;
pub use connection::{Connection, Metadata};
pub use consumer::Consumer;
pub use consumer_builder::ConsumerBuilder;
pub use producer::Producer;
pub use session::Session;
#[cfg(feature = "async")]
pub use stream::Deliveries;
pub use transaction::Transaction;
pub use watch::Watch;
