//! Messaging patterns built on the client: worker pools, request and reply, forwarding and typed
//! handles.

mod decoding;
#[cfg(feature = "amqp")]
mod forwarder;
mod requestor;
#[cfg(feature = "serde")]
mod typed_consumer;
#[cfg(feature = "serde")]
mod typed_producer;
mod workers;

#[cfg(feature = "amqp")]
pub use forwarder::{Forwarder, ForwarderBuilder};
pub use requestor::Requestor;
#[cfg(feature = "serde")]
pub use typed_consumer::{TypedConsumer, TypedDelivery};
#[cfg(feature = "serde")]
pub use typed_producer::TypedProducer;
#[cfg(feature = "async")]
pub use workers::WorkerTask;
pub use workers::{Drained, Job, Outcome, WorkerPool, WorkerPoolBuilder};
