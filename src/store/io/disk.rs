//! The traits through which the store does all I/O, so that tests can simulate power loss.

use std::io;
use std::path::Path;
use std::sync::Arc;

/// One flat directory. A create, rename or remove is durable only after [`Disk::sync`].
pub(crate) trait Disk: Send + Sync {
    /// The directory's path, for error messages.
    fn path(&self) -> &Path;
    /// Whether changes never reach the directory, so that maintenance would be useless.
    fn is_read_only(&self) -> bool {
        false
    }
    /// Creates the directory durably, unless it exists.
    fn create_directory(&self) -> io::Result<()>;
    fn list(&self) -> io::Result<Vec<String>>;
    /// Locks the file `name`, or returns `None` if it is already locked.
    fn lock(&self, name: &str) -> io::Result<Option<DirectoryLock>>;
    /// Creates an empty file, or truncates an existing file.
    fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// An open file. Its content and length are durable only after [`DiskFile::sync`].
pub(crate) trait DiskFile: Send + Sync {
    fn len(&self) -> io::Result<u64>;
    fn set_len(&self, len: u64) -> io::Result<()>;
    /// Extends the file to `len` and allocates its blocks, if the file system supports that.
    fn allocate(&self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }
    /// Fails if the file has been deleted, after which its content cannot be recovered.
    fn check_linked(&self) -> io::Result<()> {
        Ok(())
    }
    /// Fills all of `buffer`.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// Passes all of `bytes` to the operating system.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// Holds a lock until it is dropped.
pub(crate) type DirectoryLock = Box<dyn Send + Sync>;
