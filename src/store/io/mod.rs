//! File access: the `Disk` trait, its implementations and the store's file names.

pub(super) mod copy_on_write_disk;
pub(super) mod descriptors;
pub(super) mod directory;
#[cfg_attr(unix, path = "directory_handle_unix.rs")]
#[cfg_attr(windows, path = "directory_handle_windows.rs")]
mod directory_handle;
pub(super) mod disk;
pub(super) mod operation;
pub(super) mod os_disk;

pub(super) type Result<T, E = crate::error::StoreError> = std::result::Result<T, E>;
