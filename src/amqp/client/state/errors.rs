//! Conversion of the broker's errors. A nookmq server's error is rebuilt exactly.

use fe2o3_amqp_types::definitions;

use crate::amqp::codec::errors::{
    create_malformed_error, describe_error, map_rejection_error, map_remote_error,
};
use crate::amqp::protocol::CloseReason;
use crate::amqp::protocol::conditions::decode_error;
use crate::error::{Error, RemoteError};

/// Converts the error of a detach, end or close frame.
pub(crate) fn convert_remote_error(error: Option<&definitions::Error>) -> Error {
    error.and_then(decode_error).unwrap_or_else(|| map_remote_error(error))
}

/// Converts the error of a `rejected` outcome.
pub(super) fn convert_rejection(error: Option<&definitions::Error>) -> Error {
    error.and_then(decode_error).unwrap_or_else(|| map_rejection_error(error))
}

/// Converts the reason why an open connection ended.
pub(crate) fn convert_close_reason(reason: &CloseReason) -> Error {
    let text = match reason {
        CloseReason::Violation(error) => {
            return create_malformed_error(describe_error(Some(error)));
        }
        CloseReason::Remote(error) => {
            format!("the broker closed it: {}", describe_error(error.as_ref()))
        }
        _ => "no data was received from the broker within idle_timeout".to_owned(),
    };
    RemoteError::Disconnected(text).into()
}

pub(super) fn create_lost_deliveries_error() -> Error {
    RemoteError::Disconnected("the broker requeued the received messages".to_owned()).into()
}
