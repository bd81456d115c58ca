//! The results and errors of export and import.

use std::{fmt, io};

use super::Error;
use crate::util::escape::Escaped;

/// The numbers of items that an export wrote or an import added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Transferred {
    /// The number of messages. A topic message counts once for each subscription that stores it.
    pub messages: u64,
    /// The number of durable subscriptions.
    pub subscriptions: u64,
    /// The number of keys that queues retain for duplicate detection.
    pub duplicate_keys: u64,
    /// The number of parked Units-of-Order.
    pub parked_units: u64,
}

/// Formats the counts as `2 messages, 1 subscription`. Other counts are omitted if
/// zero.
impl fmt::Display for Transferred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        write!(f, "{} message{}", self.messages, plural(self.messages))?;
        [
            (self.subscriptions, "subscription"),
            (self.duplicate_keys, "duplicate key"),
            (self.parked_units, "parked unit"),
        ]
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .try_for_each(|(count, noun)| write!(f, ", {count} {noun}{}", plural(count)))
    }
}

/// The reason why an export or an import failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransferError {
    /// Writing the output or reading the input failed.
    #[error("{0}")]
    Io(#[from] io::Error),

    /// The input is not in the export format.
    #[error("{}", Escaped(.0))]
    Malformed(String),

    /// The broker returned an error.
    #[error("{0}")]
    Broker(#[from] Error),
}

/// The error of a failed import. The lines before [`line`](Self::line) were imported, so the import
/// can be resumed from that line.
#[derive(Debug)]
#[non_exhaustive]
pub struct ImportError {
    /// The number of the first line that was not imported, starting at 1. If the cause is
    /// [`Error::OutcomeUnknown`], this line and some later lines may have been imported.
    pub line: u64,
    /// The numbers of items that the preceding lines added.
    pub imported: Transferred,
    /// The cause of the failure.
    pub cause: TransferError,
}

impl fmt::Display for ImportError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}; ", self.line, self.cause)?;
        if self.imported == Transferred::default() {
            f.write_str("nothing was imported")
        } else {
            write!(f, "the lines before it were imported ({})", self.imported)
        }
    }
}

impl std::error::Error for ImportError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.cause)
    }
}
