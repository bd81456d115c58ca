//! Encoding and decoding of single AMQP values with `serde_amqp`.

use bytes::BufMut;
use serde_amqp::primitives::{Array, Symbol};
use serde_amqp::serde::{Deserialize, Serialize};

use super::errors::create_malformed_error;
use super::validate::ValidatedValue;
use crate::error::Error;

/// Appends the encoding of `value` to `output`.
pub(crate) fn write_value(output: &mut impl BufMut, value: &impl Serialize) {
    value
        .serialize(&mut serde_amqp::ser::Serializer::new(output.writer()))
        .expect("only a value of 4 GiB fails to encode, and sizes are checked before");
}

/// Decodes a validated value.
pub(crate) fn decode_value<'a, T: Deserialize<'a>>(value: ValidatedValue<'a>) -> Result<T, Error> {
    if value.has_undecodable_array() {
        return Err(create_malformed_error(
            "an array that is empty or has compound items is not supported in this position",
        ));
    }
    // `serde_amqp` errors can quote the value, which may be part of a message body.
    serde_amqp::from_slice(value.bytes())
        .map_err(|_| create_malformed_error("a value has the wrong type"))
}

pub(crate) fn create_symbol_array<'a>(names: impl IntoIterator<Item = &'a str>) -> Array<Symbol> {
    Array(names.into_iter().map(Symbol::from).collect())
}
