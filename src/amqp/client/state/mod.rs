//! The state of a client connection: its producers, consumers and transactions, which survive
//! reconnection. It performs no I/O: the events of a protocol endpoint and the current time are its
//! input, and `Effects` are its output.

mod attach_response;
mod connection;
mod context;
mod coordinator;
mod drain;
mod errors;
mod incoming;
mod late_transfers;
mod link;
mod link_manager;
mod link_table;
mod prefetch;
mod receiver;
mod responses;
mod sender;
mod terminus;
#[cfg(test)]
mod tests;
mod transaction;
mod unconfirmed;
mod waiters;

pub(super) use connection::ClientConnection;
pub(super) use drain::DrainResult;
pub(super) use errors::{convert_close_reason, convert_remote_error};
pub(super) use link::DetachMode;
pub(super) use link_manager::DeliveryKey;
pub(super) use link_table::LinkKey;
pub(super) use sender::{ErrorTarget, SendRequest, SendResult};
pub(super) use terminus::{
    ConsumerOptions, Selection, Subscription, Terminus, get_selector_dialect, rewrite_selector,
};
pub(super) use transaction::{CommitResult, SessionBatch, create_commit_result, to_commit_error};
pub(super) use unconfirmed::{LinkResult, OperationResult, UnconfirmedOperations};
pub(super) use waiters::ReceiveMode;
