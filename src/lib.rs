//! A JMS-style message broker inside your process: queues, topics, transactions, retries and dead
//! letters, in memory, on disk, or through the same API on a remote ActiveMQ broker.
//!
//! ```
//! use nookmq::{AckMode, Broker, ConnectionFactory, Message, Queue};
//!
//! let broker = Broker::in_memory(); // or Broker::open("data")?
//! let session = ConnectionFactory::new(&broker).create_session(AckMode::Transacted)?;
//! let orders = Queue::new("orders")?;
//! let consumer = session.create_consumer(&orders)?;
//!
//! session.send(&orders, Message::text("order 1").with_property("tier", "vip"))?;
//! assert!(consumer.try_receive()?.is_none());
//! session.commit()?;
//!
//! assert_eq!(consumer.receive()?.as_text(), Some("order 1"));
//! session.rollback()?;
//! assert_eq!(consumer.receive()?.delivery_count(), 2);
//! session.commit()?;
//! # Ok::<(), nookmq::Error>(())
//! ```
//!
//! # Where to start
//!
//! | To | See |
//! |---|---|
//! | Create and administer a broker | [`Broker`], [`BrokerSettings`], [`Policy`] |
//! | Connect | [`ConnectionFactory`], then [`Connection`] and [`Session`] |
//! | Choose when a message is acknowledged | [`AckMode`] |
//! | Send | [`Producer`], [`Message`], [`Queue`], [`Topic`] |
//! | Receive | [`Consumer`], [`Delivery`], [`Selector`] |
//! | Run a pool of workers | [`WorkerPool`] |
//! | Send a request and wait for the reply | [`Requestor`] |
//! | Control time in a test | [`ManualClock`] |
//!
//! The [`manual`] has a guide, the delivery guarantees and a reference page for each topic.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `async` | The `_async` calls, a `Stream` of deliveries and pools of tasks, on any runtime. |
//! | `serde` | JSON bodies, typed producers and consumers, settings files, export and import. |
//! | `tracing` | Spans and events by OpenTelemetry's messaging conventions. |
//! | `amqp` | `amqp://` and `amqps://` URLs, and a forwarder to a remote queue. |
//! | `server` | `Server`, which serves a broker to other processes over AMQP 1.0. |
//! | `cli` | The `nookmq` command, for stores that no process has open. |
//!
//! Brokers on disk are always available. The default feature `store` has no effect.

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "amqp")]
mod amqp;
mod broker;
mod client;
mod error;
#[cfg(feature = "serde")]
mod export;
#[cfg(any(doc, doctest))]
pub mod manual;
mod message;
mod names;
mod patterns;
mod runtime;
mod selector;
#[cfg(feature = "server")]
mod server;
mod settings;
mod store;
#[cfg(test)]
mod tests;
#[cfg_attr(not(feature = "tracing"), path = "trace/off.rs")]
mod trace;
mod util;

// Types of other crates that appear in this crate's public signatures.
pub use bytes::Bytes;
pub use crossbeam_channel;
#[cfg(feature = "async")]
pub use futures_core::{FusedStream, Stream};
#[cfg(feature = "serde")]
pub use serde;

#[cfg(all(fuzzing, feature = "server"))]
pub use amqp::SimulatedServer;
#[cfg(feature = "server")]
pub use amqp::hash_password;
pub use broker::dispatch::{Blocker, ConsumerInfo, Reason};
pub use broker::{BrokerStats, Counts, Event, Explanation, QueueStats, Redriven};
#[cfg(feature = "async")]
pub use client::Deliveries;
pub use client::{
    AckMode, Broker, Browser, Connection, ConnectionFactory, Consumer, ConsumerBuilder, Delivery,
    HandlerError, Listener, Metadata, PendingSend, Producer, Session, Transaction, Watch,
};
#[cfg(feature = "amqp")]
pub use error::RemoteError;
pub use error::StoreError;
pub use error::{Capacity, CommitError, Error, Handle, Result, SelectorError};
#[cfg(feature = "serde")]
pub use error::{ImportError, TransferError, Transferred};
pub use message::{
    Body, BytesBody, ConversionError, DeadLetter, DeadLetterCause, DeliveryMode, Message,
    SendError, Value,
};
pub use names::{
    Destination, DestinationKind, MessageId, Queue, QueueName, SubscriptionName, Topic,
};
#[cfg(feature = "async")]
pub use patterns::WorkerTask;
pub use patterns::{Drained, Job, Outcome, Requestor, WorkerPool, WorkerPoolBuilder};
#[cfg(feature = "amqp")]
pub use patterns::{Forwarder, ForwarderBuilder};
#[cfg(feature = "serde")]
pub use patterns::{TypedConsumer, TypedDelivery, TypedProducer};
pub use runtime::clock::ManualClock;
pub use selector::Selector;
#[cfg(feature = "server")]
pub use server::{Server, ServerBuilder};
#[cfg(feature = "serde")]
pub use settings::Settings;
pub use settings::{Backoff, BrokerSettings, FactorySettings, Limits, OnExpiry, Policy, WhenFull};
#[cfg(feature = "server")]
pub use settings::{Permissions, ServerLimits, ServerSettings, ServerTls, User};
pub use store::{StoreProgress, StoreReport, salvage_store, verify_store};
