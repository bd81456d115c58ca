//! Validating and locking a store's directory.

use crate::error::StoreError;
use crate::store::io::Result;
use crate::store::io::directory::{DirectoryListing, FileName, StoreDirectory};
use crate::store::io::disk::{DirectoryLock, Disk};
use std::io::ErrorKind;
use std::sync::Arc;

/// Fails unless the directory exists and contains a store. Creates no file.
pub(crate) fn validate_store_exists(disk: Arc<dyn Disk>) -> Result<()> {
    validate_directory(&StoreDirectory(disk), false).map(drop)
}

fn validate_directory(directory: &StoreDirectory, may_be_new: bool) -> Result<DirectoryListing> {
    let create_not_a_store_error = || StoreError::NotAStore { folder: directory.path() };
    let listing = directory.list_files().map_err(|error| match &error {
        StoreError::Io { cause, .. }
            if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
        {
            create_not_a_store_error()
        }
        _ => error,
    })?;
    if !listing.has_store_files() && (listing.has_unknown_files || !may_be_new) {
        return Err(create_not_a_store_error());
    }
    Ok(listing)
}

/// Locks a directory that contains a store or, if `may_be_new`, is empty.
pub(crate) fn lock_directory(
    directory: &StoreDirectory,
    may_be_new: bool,
) -> Result<(DirectoryLock, DirectoryListing)> {
    // Validate first, so that no lock file is left in an unrelated directory.
    let listing = validate_directory(directory, may_be_new)?;
    let lock = directory.lock()?;
    if listing.contains(FileName::Salvaging) {
        return Err(StoreError::UnfinishedSalvage { folder: directory.path() });
    }
    Ok((lock, directory.list_files()?))
}
