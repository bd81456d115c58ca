//! Access to the store's files by name, with errors that include the file's path.

use super::Result;
use super::disk::{DirectoryLock, Disk, DiskFile};
use super::operation::IoOperation;
use crate::error::StoreError;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

/// Every file that a store may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FileName {
    Lock,
    Manifest,
    /// The manifest of a store that is being created.
    NewManifest,
    /// The next segment, while it is being zeroed.
    PreallocatedSegment,
    /// The file of the space reserve with this number.
    SpaceReserve(u64),
    /// Present until a salvage into this directory is complete.
    Salvaging,
    /// The log from this position on.
    Segment(u64),
    /// The summary of the frames from this position on.
    Summary(u64),
    /// The corrupt payload of the entry with this id.
    Quarantined(u64),
    /// The bytes that recovery removed from the log, from this position on.
    TruncatedTail(u64),
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lock => f.write_str("nookmq.lock"),
            Self::Manifest => f.write_str("nookmq.manifest"),
            Self::NewManifest => f.write_str("nookmq.new"),
            Self::PreallocatedSegment => f.write_str("nookmq.spare"),
            Self::Salvaging => f.write_str("nookmq.salvaging"),
            Self::SpaceReserve(0) => f.write_str("nookmq.ballast"),
            Self::SpaceReserve(number) => write!(f, "{number:016x}.ballast"),
            Self::TruncatedTail(position) => write!(f, "{position:016x}.truncated"),
            Self::Segment(position) => write!(f, "{position:016x}.journal"),
            Self::Summary(position) => write!(f, "{position:016x}.summary"),
            Self::Quarantined(id) => write!(f, "{id:016x}.damaged"),
        }
    }
}

impl FileName {
    pub(crate) fn parse(file_name: &str) -> Option<Self> {
        let candidates: &[Self] = match u64::from_str_radix(file_name.split_once('.')?.0, 16) {
            Ok(value) => &[
                Self::Segment(value),
                Self::Summary(value),
                Self::Quarantined(value),
                Self::SpaceReserve(value),
                Self::TruncatedTail(value),
            ],
            Err(_) => &[
                Self::Lock,
                Self::Manifest,
                Self::NewManifest,
                Self::PreallocatedSegment,
                Self::Salvaging,
                Self::SpaceReserve(0),
            ],
        };
        candidates.iter().copied().find(|name| name.to_string() == file_name)
    }
}

/// The content of a directory.
pub(crate) struct DirectoryListing {
    /// The store's own files, sorted.
    pub(crate) names: Vec<FileName>,
    /// Whether there are other files, apart from hidden files and `lost+found`.
    pub(crate) has_unknown_files: bool,
}

impl DirectoryListing {
    pub(crate) fn contains(&self, name: FileName) -> bool {
        self.names.binary_search(&name).is_ok()
    }

    /// Whether any store file exists, apart from those that an interrupted creation leaves.
    pub(crate) fn has_store_files(&self) -> bool {
        self.names.iter().any(|name| !matches!(name, FileName::Lock | FileName::NewManifest))
    }
}

#[derive(Clone)]
pub(crate) struct StoreDirectory(pub(crate) Arc<dyn Disk>);

impl StoreDirectory {
    pub(crate) fn path(&self) -> PathBuf {
        self.0.path().to_owned()
    }

    pub(crate) fn get_file_path(&self, name: FileName) -> PathBuf {
        self.0.path().join(name.to_string())
    }

    pub(crate) fn create_directory(&self) -> Result<()> {
        self.0
            .create_directory()
            .map_err(|cause| IoOperation::CreateDirectory.to_error(self.path(), None, cause))
    }

    pub(crate) fn list_files(&self) -> Result<DirectoryListing> {
        let entry_names =
            self.0.list().map_err(|cause| IoOperation::List.to_error(self.path(), None, cause))?;
        let mut listing = DirectoryListing { names: Vec::new(), has_unknown_files: false };
        for file_name in entry_names {
            match FileName::parse(&file_name) {
                Some(name) => listing.names.push(name),
                None => {
                    listing.has_unknown_files |=
                        !file_name.starts_with('.') && file_name != "lost+found"
                }
            }
        }
        listing.names.sort_unstable();
        Ok(listing)
    }

    pub(crate) fn lock(&self) -> Result<DirectoryLock> {
        let lock =
            self.call_disk(IoOperation::Lock, FileName::Lock, |disk, name| disk.lock(name))?;
        lock.ok_or_else(|| StoreError::Locked { folder: self.path() })
    }

    pub(crate) fn create_file(&self, name: FileName) -> Result<StoreFile> {
        let inner = self.call_disk(IoOperation::Create, name, |disk, name| disk.create(name))?;
        Ok(StoreFile { inner, path: self.get_file_path(name) })
    }

    pub(crate) fn open_file(&self, name: FileName) -> Result<StoreFile> {
        match self.call_disk(IoOperation::Open, name, |disk, name| disk.open(name)) {
            Ok(inner) => Ok(StoreFile { inner, path: self.get_file_path(name) }),
            Err(StoreError::Io { file, cause, .. }) if cause.kind() == io::ErrorKind::NotFound => {
                Err(StoreError::Missing { file })
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn rename_file(&self, from: FileName, to: FileName) -> Result<()> {
        self.call_disk(IoOperation::Rename, from, |disk, from| disk.rename(from, &to.to_string()))
    }

    /// Removes a file if it exists.
    pub(crate) fn remove_file(&self, name: FileName) -> Result<()> {
        self.call_disk(IoOperation::Remove, name, |disk, name| match disk.remove(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        })
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.0.sync().map_err(|cause| IoOperation::Sync.to_error(self.path(), None, cause))
    }

    /// Creates a file with the content `bytes`, and syncs the file and the directory.
    pub(crate) fn write_file_durably(&self, name: FileName, bytes: &[u8]) -> Result<()> {
        let file = self.create_file(name)?;
        file.write_at(0, bytes)?;
        file.sync()?;
        self.sync()
    }

    fn call_disk<T>(
        &self,
        operation: IoOperation,
        name: FileName,
        call: impl FnOnce(&dyn Disk, &str) -> io::Result<T>,
    ) -> Result<T> {
        call(&*self.0, &name.to_string())
            .map_err(|cause| operation.to_error(self.get_file_path(name), None, cause))
    }
}

pub(crate) struct StoreFile {
    inner: Arc<dyn DiskFile>,
    path: PathBuf,
}

impl StoreFile {
    pub(crate) fn len(&self) -> Result<u64> {
        self.inner.len().map_err(self.map_error(IoOperation::GetLength, None))
    }

    pub(crate) fn set_len(&self, len: u64) -> Result<()> {
        self.inner.set_len(len).map_err(self.map_error(IoOperation::Resize, None))
    }

    pub(crate) fn allocate(&self, len: u64) -> Result<()> {
        self.inner.allocate(len).map_err(self.map_error(IoOperation::Resize, None))
    }

    pub(crate) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.inner.read_at(offset, buffer).map_err(self.map_error(IoOperation::Read, Some(offset)))
    }

    pub(crate) fn read_all(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()? as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.inner.write_at(offset, bytes).map_err(self.map_error(IoOperation::Write, Some(offset)))
    }

    pub(crate) fn write_zeros(&self, range: Range<u64>) -> Result<()> {
        static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
        range.clone().step_by(ZEROS.len()).try_for_each(|offset| {
            self.write_at(offset, &ZEROS[..(range.end - offset).min(ZEROS.len() as u64) as usize])
        })
    }

    /// Fails for a deleted file, whose content is not durable.
    pub(crate) fn sync(&self) -> Result<()> {
        let result = self.inner.sync().and_then(|()| self.inner.check_linked());
        result.map_err(self.map_error(IoOperation::Sync, None))
    }

    fn map_error(
        &self,
        operation: IoOperation,
        offset: Option<u64>,
    ) -> impl FnOnce(io::Error) -> StoreError {
        move |cause| operation.to_error(self.path.clone(), offset, cause)
    }
}
