//! File operations relative to an open directory. They still reach the locked directory after it is
//! renamed, and never reach another directory that takes its path.

use super::directory::FileName;
use super::os_disk::OpenMode;
use rustix::fs::{self, AtFlags, Dir, Mode, OFlags};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

#[derive(Clone, Copy)]
pub(super) struct FileOwner {
    user_id: u32,
    group_id: u32,
}

impl FileOwner {
    fn assign_to(self, file: &File) -> io::Result<()> {
        if file.metadata()?.uid() == self.user_id {
            return Ok(());
        }
        match fchown(file, Some(self.user_id), Some(self.group_id)) {
            // Only a privileged process can change an owner.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
            result => result,
        }
    }
}

pub(super) struct DirectoryHandle(File);

impl DirectoryHandle {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY.bits().cast_signed();
        OpenOptions::new().read(true).custom_flags(flags).open(path).map(Self)
    }

    /// Returns the owner of the manifest, or of the directory if there is no manifest.
    pub(super) fn get_owner(&self) -> io::Result<FileOwner> {
        let status = fs::statat(&self.0, FileName::Manifest.to_string(), AtFlags::SYMLINK_NOFOLLOW)
            .or_else(|_| fs::fstat(&self.0))?;
        Ok(FileOwner { user_id: status.st_uid, group_id: status.st_gid })
    }

    pub(super) fn set_owner(&self, owner: FileOwner) -> io::Result<()> {
        owner.assign_to(&self.0)
    }

    pub(super) fn list_files(&self) -> io::Result<Vec<String>> {
        let entries = Dir::read_from(&self.0)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// A new file gets the store's owner, so that a tool that runs as root does not lock it out.
    pub(super) fn open_file(&self, name: &str, mode: OpenMode) -> io::Result<File> {
        let create_flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW;
        let flags = match mode {
            OpenMode::Read => OFlags::RDONLY,
            OpenMode::Write => OFlags::RDWR,
            OpenMode::Create => create_flags,
            OpenMode::Truncate => create_flags | OFlags::TRUNC,
        };
        let open = || fs::openat(&self.0, name, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        let file = File::from(rustix::io::retry_on_intr(open)?);
        if flags.contains(OFlags::CREATE) {
            self.get_owner()?.assign_to(&file)?;
        }
        Ok(file)
    }

    /// Operators delete lock files that look stale, and Unix cannot prevent that, so the directory
    /// is locked too. The directory lock alone would not apply across hosts on a network file system.
    pub(super) fn open_lock_files(&self, name: &str, mode: OpenMode) -> Vec<io::Result<File>> {
        vec![self.open_file(".", OpenMode::Read), self.open_file(name, mode)]
    }

    pub(super) fn rename_file(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(fs::renameat(&self.0, from, &self.0, to)?)
    }

    pub(super) fn remove_file(&self, name: &str) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}
