//! Command errors and their exit codes.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use nookmq::{Error, ImportError, StoreError, TransferError};
use serde_json::{Value, json};

use super::escape::{Escaped, write_json_line};

pub type Result<T = ()> = std::result::Result<T, CommandError>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitStatus {
    Failed = 1,
    Usage = 2,
    Locked = 3,
    Corrupt = 4,
    NotFound = 5,
    InvalidLine = 6,
    /// The status that a shell reports for a process terminated by SIGPIPE.
    BrokenPipe = 141,
}

pub struct CommandError {
    pub status: ExitStatus,
    /// A JSON object whose `error` key contains the message.
    details: Value,
}

impl CommandError {
    pub fn new(status: ExitStatus, message: impl Display) -> Self {
        Self { status, details: json!({ "error": message.to_string() }) }
    }

    pub fn from_file_error(action: &str, file: &Path, error: io::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => ExitStatus::NotFound,
            _ => ExitStatus::Failed,
        };
        Self::new(status, format!("cannot {action} {file:?}: {error}"))
    }

    pub fn write_report(&self, writer: &mut impl Write, is_json: bool) -> io::Result<()> {
        let message = self.details["error"].as_str().unwrap_or_default();
        match self.status {
            ExitStatus::BrokenPipe => Ok(()),
            _ if is_json => write_json_line(writer, &self.details),
            _ => writeln!(writer, "nookmq: {}", Escaped(message)),
        }
    }
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        use StoreError::{Damaged, DamagedBody, Locked, Missing, NotAStore, UnfinishedSalvage};
        let status = match &error {
            // The library's message suggests creating a store, which does not apply here.
            Error::Store(NotAStore { folder: directory }) => {
                let message = format!("there is no nookmq store in {directory:?}");
                return Self::new(ExitStatus::NotFound, message);
            }
            Error::Store(DamagedBody { .. }) => {
                let message = format!("{error}; `nookmq salvage` copies the readable entries");
                return Self::new(ExitStatus::Corrupt, message);
            }
            Error::InvalidSelector(_) | Error::InvalidName { .. } => ExitStatus::Usage,
            Error::Store(Locked { .. }) => ExitStatus::Locked,
            Error::Store(Damaged { .. } | Missing { .. } | UnfinishedSalvage { .. })
            | Error::UnreadableRecord(_) => ExitStatus::Corrupt,
            Error::NotFound(_) => ExitStatus::NotFound,
            _ => ExitStatus::Failed,
        };
        Self::new(status, error)
    }
}

impl From<StoreError> for CommandError {
    fn from(error: StoreError) -> Self {
        Error::from(error).into()
    }
}

/// Converts an error from writing to standard output.
impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::BrokenPipe => ExitStatus::BrokenPipe,
            _ => ExitStatus::Failed,
        };
        Self::new(status, format!("cannot write the output: {error}"))
    }
}

impl From<TransferError> for CommandError {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::Io(error) => error.into(),
            TransferError::Broker(error) => error.into(),
            _ => Self::new(ExitStatus::Failed, error),
        }
    }
}

impl From<ImportError> for CommandError {
    fn from(error: ImportError) -> Self {
        let status = match &error.cause {
            TransferError::Io(_)
            | TransferError::Broker(Error::Store(_) | Error::OutcomeUnknown(_)) => {
                ExitStatus::Failed
            }
            _ => ExitStatus::InvalidLine,
        };
        Self {
            status,
            details: json!({ "error": error.to_string(), "line": error.line, "imported": error.imported }),
        }
    }
}
