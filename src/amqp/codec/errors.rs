//! Conversion between AMQP error conditions and [`Error`].

use fe2o3_amqp_types::definitions::{self, AmqpError, ConnectionError, ErrorCondition};

use crate::error::{Capacity, Error, RemoteError};
use crate::util::escape::truncate_str;

/// Artemis appends the entire message, including its body, after this text.
const MESSAGE_DUMP_MARKER: &str = "Message information";
/// Artemis has no error condition for a duplicate key, only this description prefix.
const DUPLICATE_PREFIX: &str = "Duplicate message detected - message will not be routed.";
const MAX_INCOMING_DESCRIPTION_BYTES: usize = 500;
/// Small enough that the enclosing frame fits in `MIN_MAX_FRAME_BYTES`.
const MAX_OUTGOING_DESCRIPTION_BYTES: usize = 400;

pub(crate) fn describe_error(error: Option<&definitions::Error>) -> String {
    let Some(error) = error else {
        return "no reason was given".to_owned();
    };
    let description = error.description.as_deref().unwrap_or_default();
    match description.split(MESSAGE_DUMP_MARKER).next() {
        None | Some("") => format!("{:?}", error.condition),
        Some(text) => truncate_str(text, MAX_INCOMING_DESCRIPTION_BYTES).to_owned(),
    }
}

pub(crate) fn has_condition(error: Option<&definitions::Error>, kind: AmqpError) -> bool {
    error.is_some_and(|error| error.condition == ErrorCondition::AmqpError(kind))
}

pub(crate) fn map_remote_error(error: Option<&definitions::Error>) -> Error {
    if has_condition(error, AmqpError::UnauthorizedAccess) {
        RemoteError::Unauthorized(describe_error(error)).into()
    } else {
        RemoteError::Refused(describe_error(error)).into()
    }
}

/// Maps the error of a `rejected` outcome. The cause is the message, unless the condition differs.
pub(crate) fn map_rejection_error(error: Option<&definitions::Error>) -> Error {
    use AmqpError::*;
    match error.map(|error| &error.condition) {
        Some(ErrorCondition::AmqpError(ResourceLimitExceeded)) => Error::Full(Capacity::Remote),
        Some(ErrorCondition::AmqpError(
            UnauthorizedAccess | InternalError | NotFound | ResourceLocked | ResourceDeleted,
        )) => map_remote_error(error),
        _ if describe_error(error).starts_with(DUPLICATE_PREFIX) => RemoteError::Duplicate.into(),
        _ => RemoteError::Rejected(describe_error(error)).into(),
    }
}

/// Creates an AMQP error that fits in any frame, by truncating `text`.
pub(crate) fn create_amqp_error(
    condition: impl Into<ErrorCondition>,
    text: &str,
) -> definitions::Error {
    definitions::Error::new(
        condition,
        truncate_str(text, MAX_OUTGOING_DESCRIPTION_BYTES).to_owned(),
        None,
    )
}

/// Returns the error for a close frame if the peer is responsible for `cause`.
pub(crate) fn create_close_error(cause: &Error) -> Option<definitions::Error> {
    let condition: ErrorCondition = match cause {
        Error::Remote(RemoteError::Malformed(_)) => ConnectionError::FramingError.into(),
        Error::TimedOut(_) | Error::Remote(RemoteError::Disconnected(_)) => {
            AmqpError::ResourceLimitExceeded.into()
        }
        _ => return None,
    };
    Some(create_amqp_error(condition, &cause.to_string()))
}

pub(crate) fn create_malformed_error(what: impl ToString) -> Error {
    RemoteError::Malformed(what.to_string()).into()
}

pub(crate) fn create_unsupported_error(what: &str) -> Error {
    Error::Unsupported(what.to_owned())
}
