//! The operations that a `StoreError::Io` can name.

use crate::error::StoreError;
use std::io;
use std::path::PathBuf;

#[derive(Clone, Copy)]
pub(crate) enum IoOperation {
    Create,
    CreateDirectory,
    GetLength,
    List,
    Lock,
    Open,
    Read,
    Remove,
    Rename,
    Resize,
    StartThread,
    Sync,
    Write,
}

impl IoOperation {
    /// Returns the value of the public field `StoreError::Io::action`.
    fn as_str(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::CreateDirectory => "create the directory",
            Self::GetLength => "get the length of",
            Self::List => "list",
            Self::Lock => "lock",
            Self::Open => "open",
            Self::Read => "read",
            Self::Remove => "remove",
            Self::Rename => "rename",
            Self::Resize => "resize",
            Self::StartThread => "start a thread for",
            Self::Sync => "sync",
            Self::Write => "write",
        }
    }

    pub(crate) fn to_error(
        self,
        path: PathBuf,
        offset: Option<u64>,
        cause: io::Error,
    ) -> StoreError {
        StoreError::from_io_error(self.as_str(), path, offset, cause)
    }

    /// Whether `error` is a failure of this operation.
    pub(crate) fn has_caused(self, error: &StoreError) -> bool {
        matches!(error, StoreError::Io { action, .. } if *action == self.as_str())
    }
}
