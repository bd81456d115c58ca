//! The `Disk` implementation for the operating system's file system.

use super::directory_handle::{DirectoryHandle, FileOwner};
use super::disk::{DirectoryLock, Disk, DiskFile};
use std::fs::{DirBuilder, File, TryLockError};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
#[cfg(windows)]
use std::os::windows::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

#[derive(Clone, Copy)]
pub(super) enum OpenMode {
    Read,
    Write,
    /// As `Write`, and creates a missing file.
    Create,
    /// As `Create`, and truncates an existing file.
    Truncate,
}

/// A directory whose files are readable only by their owner.
pub(crate) struct OsDisk {
    directory: PathBuf,
    is_writable: bool,
    /// The owner for the directory if it must be created, instead of the process's user.
    new_directory_owner: Option<FileOwner>,
    /// Opened on first use, because the directory may not exist yet.
    handle: OnceLock<DirectoryHandle>,
}

impl OsDisk {
    pub(crate) fn new(directory: &Path) -> Self {
        // The process may change its working directory while the store is open.
        Self {
            directory: std::path::absolute(directory).unwrap_or_else(|_| directory.to_owned()),
            is_writable: true,
            new_directory_owner: None,
            handle: OnceLock::new(),
        }
    }

    /// For inspecting a store, which may be on a backup medium or a read-only file system.
    pub(crate) fn read_only(directory: &Path) -> Self {
        Self { is_writable: false, ..Self::new(directory) }
    }

    /// For a store that replaces `original`, and must therefore belong to the same user.
    pub(crate) fn with_owner_of(directory: &Path, original: &Self) -> Self {
        let new_directory_owner = original.get_handle().and_then(DirectoryHandle::get_owner).ok();
        Self { new_directory_owner, ..Self::new(directory) }
    }

    fn get_handle(&self) -> io::Result<&DirectoryHandle> {
        if let Some(handle) = self.handle.get() {
            return Ok(handle);
        }
        let handle = DirectoryHandle::open(&self.directory)?;
        Ok(self.handle.get_or_init(|| handle))
    }

    fn select_mode(&self, writable_mode: OpenMode) -> OpenMode {
        if self.is_writable { writable_mode } else { OpenMode::Read }
    }
}

fn sync_directory(directory: &Path) -> io::Result<()> {
    DirectoryHandle::open(directory)?.sync()
}

impl Disk for OsDisk {
    fn path(&self) -> &Path {
        &self.directory
    }

    fn create_directory(&self) -> io::Result<()> {
        let missing_count =
            self.directory.ancestors().take_while(|directory| !directory.exists()).count();
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        builder.mode(0o700);
        builder.recursive(true).create(&self.directory)?;
        if missing_count == 0 {
            // The directory's entry is in its parent. Its creator may not have synced the parent,
            // but this process may lack the permission to do so, so a failure is ignored.
            let _ = self.directory.parent().map(sync_directory);
        } else if let Some(owner) = self.new_directory_owner {
            self.get_handle()?.set_owner(owner)?;
        }
        self.directory.ancestors().skip(1).take(missing_count).try_for_each(sync_directory)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.get_handle()?.list_files()
    }

    fn lock(&self, name: &str) -> io::Result<Option<DirectoryLock>> {
        let mut locked_files = Vec::new();
        for file in self.get_handle()?.open_lock_files(name, self.select_mode(OpenMode::Create)) {
            let file = match file {
                // A copied store may have no lock file, and inspection must not create one.
                Err(error) if !self.is_writable && error.kind() == io::ErrorKind::NotFound => {
                    continue;
                }
                result => result?,
            };
            // NFS rejects an exclusive lock on a file that is open only for reading.
            let lock_result =
                if self.is_writable { file.try_lock() } else { file.try_lock_shared() };
            match lock_result {
                Ok(()) => locked_files.push(LockedFile(file)),
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(Some(Box::new(locked_files)))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(OsFile(
            self.get_handle()?.open_file(name, self.select_mode(OpenMode::Truncate))?,
        )))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(OsFile(self.get_handle()?.open_file(name, self.select_mode(OpenMode::Write))?)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.get_handle()?.rename_file(from, to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.get_handle()?.remove_file(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.get_handle()?.sync()
    }
}

struct LockedFile(File);

impl Drop for LockedFile {
    fn drop(&mut self) {
        // Closing is not enough: a child process that is being started shares the descriptor.
        let _ = self.0.unlock();
    }
}

struct OsFile(File);

impl DiskFile for OsFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.0.set_len(len)
    }

    #[cfg(target_os = "linux")]
    fn allocate(&self, len: u64) -> io::Result<()> {
        use rustix::io::{Errno, retry_on_intr};
        match retry_on_intr(|| {
            rustix::fs::fallocate(&self.0, rustix::fs::FallocateFlags::empty(), 0, len)
        }) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => self.set_len(len),
            result => Ok(result?),
        }
    }

    #[cfg(unix)]
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }

    #[cfg(unix)]
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    #[cfg(windows)]
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut FileCursor(&self.0, offset), buffer)
    }

    #[cfg(windows)]
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        io::Write::write_all(&mut FileCursor(&self.0, offset), bytes)
    }

    #[cfg(unix)]
    fn check_linked(&self) -> io::Result<()> {
        match self.0.metadata()?.nlink() {
            0 => Err(io::Error::new(
                io::ErrorKind::NotFound,
                "the file was deleted while the store was open",
            )),
            _ => Ok(()),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }
}

/// An independent offset in a shared file. Windows has no `read_exact_at` or `write_all_at`.
#[cfg(windows)]
struct FileCursor<'a>(&'a File, u64);

#[cfg(windows)]
impl io::Read for FileCursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.seek_read(buffer, self.1).inspect(|&read_len| self.1 += read_len as u64)
    }
}

#[cfg(windows)]
impl io::Write for FileCursor<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.seek_write(bytes, self.1).inspect(|&written_len| self.1 += written_len as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
