//! The send path, and the result of a pipelined send.

mod pending_send;
mod sending;

pub use pending_send::PendingSend;
pub(crate) use sending::ProducerDefaults;
