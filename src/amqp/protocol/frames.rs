//! Constructors for performatives with default fields, and for protocol violations.

use fe2o3_amqp_types::definitions::{self, ErrorCondition, Handle, Role};
use fe2o3_amqp_types::performatives::{Attach, Open};

use crate::amqp::codec::errors::create_amqp_error;

/// An open frame with this property is followed by a close frame that contains the error.
pub(crate) const ESTABLISHMENT_FAILED: &str = "amqp:connection-establishment-failed";

/// The peer's violation of the protocol or of a limit, which closes the connection.
pub(super) type Violation = Box<definitions::Error>;

#[cold]
pub(super) fn create_violation(
    condition: impl Into<ErrorCondition>,
    description: impl ToString,
) -> Violation {
    Box::new(create_amqp_error(condition, &description.to_string()))
}

/// The endpoint sets `max_frame_size`, `channel_max` and `idle_time_out` when it sends the frame.
pub(crate) fn create_open(container_id: &str) -> Open {
    Open {
        container_id: container_id.to_owned(),
        hostname: None,
        max_frame_size: Default::default(),
        channel_max: Default::default(),
        idle_time_out: None,
        outgoing_locales: None,
        incoming_locales: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

/// The endpoint sets `handle` and `initial_delivery_count` when it sends the frame.
pub(crate) fn create_attach(name: String, role: Role) -> Attach {
    Attach {
        name,
        handle: Handle(0),
        role,
        snd_settle_mode: Default::default(),
        rcv_settle_mode: Default::default(),
        source: None,
        target: None,
        unsettled: None,
        incomplete_unsettled: false,
        initial_delivery_count: None,
        max_message_size: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}
