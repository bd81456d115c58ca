//! Command errors, and comparison of actual and expected results.

use std::fmt::Debug;

use nookmq::{CommitError, Error, SendError};

use super::command::Exception;

/// Marks the failure of a line for which the API returned `Unsupported`.
pub const UNSUPPORTED: &str = "[unsupported]";

pub enum CommandError {
    /// The API returned an error, which an `error` line may expect.
    Api(Exception, String),
    /// A result was unexpected, or the scenario is invalid. This never satisfies an `error` line.
    Mismatch(String),
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        let exception = match error {
            Error::Closed(_)
            | Error::NotTransacted
            | Error::IllegalState(_)
            | Error::DeliveryEnded
            | Error::ClientIdRequired => Exception::IllegalState,
            Error::InvalidDestination { .. }
            | Error::InvalidName { .. }
            | Error::NotFound(_)
            | Error::NoReplyTo => Exception::InvalidDestination,
            Error::InvalidSelector(_) => Exception::InvalidSelector,
            Error::ClientIdInUse(_) => Exception::InvalidClientId,
            Error::Unsupported(reason) => return Self::Mismatch(format!("{UNSUPPORTED} {reason}")),
            _ => Exception::Any,
        };
        Self::Api(exception, error.to_string())
    }
}

impl From<SendError> for CommandError {
    fn from(error: SendError) -> Self {
        Error::from(error).into()
    }
}

impl From<CommitError> for CommandError {
    fn from(error: CommitError) -> Self {
        Error::from(error).into()
    }
}

pub fn check_equal<T: PartialEq + Debug>(
    field_name: &str,
    actual: T,
    expected: T,
) -> Result<(), CommandError> {
    if actual == expected {
        return Ok(());
    }
    Err(CommandError::Mismatch(format!("{field_name}: expected {expected:?}, found {actual:?}")))
}

pub fn check_error(
    result: Result<(), CommandError>,
    expected: Exception,
) -> Result<(), CommandError> {
    let actual = match result {
        Err(CommandError::Api(actual, _)) if [actual, Exception::Any].contains(&expected) => {
            return Ok(());
        }
        Err(CommandError::Api(actual, error)) => format!("{actual:?} ({error})"),
        Err(CommandError::Mismatch(reason)) => reason,
        Ok(()) => "success".into(),
    };
    Err(CommandError::Mismatch(format!("expected the error {expected:?}, found {actual}")))
}

/// Converts `number`. A value outside the range of `T` counts as an API error.
pub fn convert_number<T: TryFrom<i64>>(number: i64) -> Result<T, CommandError> {
    T::try_from(number).map_err(|_| {
        CommandError::Api(Exception::Any, format!("the API cannot represent {number}"))
    })
}
