//! Decodes the payload of a delivery.

use super::context::ConnectionContext;
use crate::amqp::codec::errors::create_unsupported_error;
use crate::amqp::codec::mapping::decode_message;
use crate::amqp::protocol::{Delivery, PayloadError};
use crate::error::Error;
use crate::message::Message;
use crate::names::Destination;
use crate::runtime::clock::get_system_millis;

/// The message format code of standard AMQP sections.
const STANDARD_FORMAT: u32 = 0;

pub(super) fn decode_delivery(
    delivery: &Delivery,
    source: &Destination,
    context: &ConnectionContext,
) -> Result<Message, Error> {
    match &delivery.payload {
        Err(PayloadError::TooLarge { size }) => Err(Error::LimitExceeded {
            what: "the message's size",
            size: *size,
            limit: context.limits.message_size as u64,
        }),
        Err(_) => Err(create_unsupported_error("the message's transfer is incomplete")),
        Ok(_) if delivery.message_format != STANDARD_FORMAT => {
            Err(create_unsupported_error("the message has a vendor-specific message-format"))
        }
        Ok(bytes) => decode_message(
            bytes,
            source,
            context.peer,
            get_system_millis(),
            context.limits.properties,
        ),
    }
}
