//! File operations by path. Windows refuses to delete or rename the directory of the open lock
//! file, so the path always names the locked directory.

use super::os_disk::OpenMode;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Files inherit the access rules of their directory, so no owner needs to be set.
#[derive(Clone, Copy)]
pub(super) struct FileOwner;

pub(super) struct DirectoryHandle(PathBuf);

impl DirectoryHandle {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(path.to_owned()))
    }

    pub(super) fn get_owner(&self) -> io::Result<FileOwner> {
        Ok(FileOwner)
    }

    pub(super) fn set_owner(&self, _owner: FileOwner) -> io::Result<()> {
        Ok(())
    }

    pub(super) fn list_files(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.0)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    pub(super) fn open_file(&self, name: &str, mode: OpenMode) -> io::Result<File> {
        create_open_options(mode).open(self.0.join(name))
    }

    pub(super) fn open_lock_files(&self, name: &str, mode: OpenMode) -> Vec<io::Result<File>> {
        const SHARE_READ_AND_WRITE_BUT_NOT_DELETE: u32 = 1 | 2;
        let mut options = create_open_options(mode);
        vec![options.share_mode(SHARE_READ_AND_WRITE_BUT_NOT_DELETE).open(self.0.join(name))]
    }

    pub(super) fn rename_file(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.0.join(from), self.0.join(to))
    }

    pub(super) fn remove_file(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        // Windows opens a directory only with this flag, and flushes only writable handles.
        const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
        let mut options = create_open_options(OpenMode::Write);
        options.custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(&self.0)?.sync_all()
    }
}

fn create_open_options(mode: OpenMode) -> OpenOptions {
    let mut options = OpenOptions::new();
    options
        .read(true)
        .write(!matches!(mode, OpenMode::Read))
        .create(matches!(mode, OpenMode::Create | OpenMode::Truncate))
        .truncate(matches!(mode, OpenMode::Truncate));
    options
}
