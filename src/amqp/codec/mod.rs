//! Encoding and decoding of AMQP frames, values and messages, without I/O.

pub(super) mod capabilities;
mod compound;
pub(super) mod errors;
pub(super) mod frame;
pub(super) mod mapping;
pub(super) mod outcome;
pub(super) mod validate;
pub(super) mod value;
