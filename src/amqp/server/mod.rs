//! The AMQP server, which calls the engine for remote clients.
//!
//! ```text
//! acceptor thread    listeners and the connection limit
//! event loops        socket_driver → connection → links → producer, consumer, browser, transactions
//! blocking executors password hashes, subscriptions, browsing, and waiting for syncs
//! ```
//!
//! A connection stays on one event loop, which never waits for the disk. While an executor runs an
//! operation that later frames depend on, the connection decodes no frames.

mod acceptor;
mod authentication;
mod browser;
mod cleanup;
mod client;
mod connection;
mod consumer;
mod context;
mod event_loop;
mod identity;
mod links;
mod listener;
mod mailbox;
mod producer;
mod responder;
#[cfg(fuzzing)]
mod simulation;
mod socket_driver;
mod subscriptions;
mod terminus;
mod threads;
mod tls;
mod transactions;

pub use authentication::hash_password;
#[cfg(fuzzing)]
pub use simulation::SimulatedServer;
pub(crate) use threads::ServerThreads;

#[cfg(all(test, not(shuttle)))]
mod sync_tests;
