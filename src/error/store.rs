//! Errors of the on-disk store.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

/// A store could not be opened, read or written.
///
/// If opening a store detects corruption, the store is not modified.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum StoreError {
    /// Another broker, in this process or another, has the store open.
    Locked {
        /// The store's directory.
        folder: PathBuf,
    },
    /// The directory contains unrelated files, or is empty although an existing store is required.
    NotAStore {
        /// The specified directory.
        folder: PathBuf,
    },
    /// The output directory of a salvage is not empty.
    NotEmpty {
        /// The specified output directory.
        folder: PathBuf,
    },
    /// The directory is the output of an interrupted salvage, so messages are missing from it.
    UnfinishedSalvage {
        /// The specified directory.
        folder: PathBuf,
    },
    /// A newer version of nookmq wrote the store.
    NewerFormat {
        /// The file that contains the format version.
        file: PathBuf,
        /// The store's format version.
        found: u32,
        /// The highest format version that this version of nookmq reads.
        supported: u32,
    },
    /// A file that the store requires is missing.
    Missing {
        /// The missing file.
        file: PathBuf,
    },
    /// Data that had been synced to disk is corrupt or truncated.
    Damaged {
        /// The corrupt file.
        file: PathBuf,
        /// The byte offset at which the corruption starts.
        offset: u64,
        /// A description of the corruption.
        what: &'static str,
    },
    /// The body of one message has an invalid checksum. The store remains usable.
    DamagedBody {
        /// The file in which the body starts.
        file: PathBuf,
        /// The byte offset at which the body starts.
        offset: u64,
    },
    /// The disk is full, or the user's disk quota is exhausted.
    DiskFull {
        /// The file that could not be written.
        file: PathBuf,
    },
    /// A file system call failed.
    Io {
        /// The operation that failed, such as `write` or `sync`.
        action: &'static str,
        /// The file or directory of the operation.
        file: PathBuf,
        /// The byte offset of a read or a write.
        offset: Option<u64>,
        /// The error that the operating system returned.
        cause: Arc<io::Error>,
    },
    /// A message body or the metadata of a transaction exceeds the format's limit of 4 GiB.
    TooLarge,
    /// The store has been closed.
    Closed,
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Locked { folder } => write!(
                f,
                "the store in {folder:?} is in use by another broker or process; close that \
                 broker first"
            ),
            Self::NotAStore { folder } => write!(
                f,
                "{folder:?} is not a nookmq store; specify a store's directory, or an empty \
                 directory for a new store"
            ),
            Self::NotEmpty { folder } => {
                write!(f, "{folder:?} is not empty; salvage into a new directory")
            }
            Self::UnfinishedSalvage { folder } => write!(
                f,
                "the salvage into {folder:?} did not finish; delete that directory and salvage \
                 again"
            ),
            Self::NewerFormat { file, found, supported } => write!(
                f,
                "{file:?} has the newer store format {found}, and this nookmq reads up to \
                 {supported}; upgrade nookmq"
            ),
            Self::Missing { file } => write!(
                f,
                "{file:?} is missing; restore it, or salvage the store into a new directory"
            ),
            Self::Damaged { file, offset, what } => write!(
                f,
                "{file:?} is corrupt at offset {offset}: {what}; restore it, or salvage the \
                 store into a new directory"
            ),
            Self::DamagedBody { file, offset } => {
                write!(f, "the message body at offset {offset} of {file:?} is corrupt")
            }
            Self::DiskFull { file } => {
                write!(f, "the disk is full, so {file:?} cannot be written; free some space")
            }
            Self::Io { action, file, offset, cause } => {
                write!(f, "cannot {action} {file:?}{}: {cause}", format_offset(offset))
            }
            Self::TooLarge => f.write_str(
                "a message body or the metadata of a transaction exceeds the store's limit of 4 \
                 GiB",
            ),
            Self::Closed => f.write_str("the store is closed"),
        }
    }
}

// A derived `source` would return the `Arc` or `Box`, which does not downcast to the cause's type.
impl std::error::Error for StoreError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Io { cause, .. } => Some(&**cause),
            _ => None,
        }
    }
}

impl StoreError {
    /// Returns `true` if the body of a single message is corrupt and the store remains usable.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::DamagedBody { .. })
    }

    pub(crate) fn from_io_error(
        action: &'static str,
        file: PathBuf,
        offset: Option<u64>,
        cause: io::Error,
    ) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull { file },
            _ => Self::Io { action, file, offset, cause: Arc::new(cause) },
        }
    }
}

fn format_offset(offset: &Option<u64>) -> String {
    offset.map_or_else(String::new, |offset| format!(" at offset {offset}"))
}
