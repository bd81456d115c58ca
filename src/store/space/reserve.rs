//! The space reserve: files that become segments when the disk is full, so that queues can be
//! drained. Their blocks stay allocated throughout, so that no other program can take them.

use crate::error::StoreError;
use crate::store::io::Result;
use crate::store::io::directory::{DirectoryListing, FileName, StoreDirectory};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

/// The size that the reserve should have.
#[derive(Clone, Copy)]
pub(crate) struct ReserveTarget {
    /// The length to which each file grows, which is a power of two.
    pub(crate) file_len: u64,
    pub(crate) min_len: u64,
    /// A reserve of this length shrinks. The distance from `min_len` prevents oscillation.
    pub(crate) max_len: u64,
}

impl ReserveTarget {
    /// The number of files that exist regardless of the number of entries.
    pub(crate) const BASE_FILE_COUNT: usize = 2;

    pub(crate) fn allows_len(self, len: u64) -> bool {
        (self.min_len..self.max_len).contains(&len)
    }
}

/// Maps the number in each file's name to the file's length.
type FileLengths = BTreeMap<u64, u64>;

pub(crate) struct SpaceReserve {
    directory: StoreDirectory,
    files: Mutex<FileLengths>,
    /// The sum of the lengths in `files`.
    len: AtomicU64,
    is_disk_full: AtomicBool,
}

impl SpaceReserve {
    pub(crate) fn open(directory: &StoreDirectory, listing: &DirectoryListing) -> Result<Self> {
        let mut files = FileLengths::new();
        for &name in &listing.names {
            if let FileName::SpaceReserve(number) = name {
                files.insert(number, directory.open_file(name)?.len()?);
            }
        }
        Ok(Self {
            directory: directory.clone(),
            len: AtomicU64::new(files.values().sum()),
            files: Mutex::new(files),
            is_disk_full: AtomicBool::new(false),
        })
    }

    pub(crate) fn len(&self) -> u64 {
        self.len.load(Ordering::Relaxed)
    }

    /// True from when the disk fills until the reserve has its target length again.
    pub(crate) fn is_disk_full(&self) -> bool {
        self.is_disk_full.load(Ordering::Relaxed)
    }

    /// Resizes the reserve to `target` or until the disk is full. Returns whether it has that size.
    pub(crate) fn resize_to(&self, target: ReserveTarget) -> Result<bool> {
        loop {
            let files = &mut *self.files.lock();
            if target.allows_len(self.len()) || self.directory.0.is_read_only() {
                self.is_disk_full.store(false, Ordering::Relaxed);
                return Ok(true);
            }
            if self.len() >= target.max_len {
                self.remove_last_file(files)?;
                continue;
            }
            match self.extend_file(files, target.file_len) {
                Err(StoreError::DiskFull { .. }) => {
                    self.is_disk_full.store(true, Ordering::Relaxed);
                    return Ok(false);
                }
                other => other?,
            }
        }
    }

    /// Extends the first file that is shorter than `file_len`, or a new file, by one write.
    fn extend_file(&self, files: &mut FileLengths, file_len: u64) -> Result<()> {
        const MAX_WRITE_BYTES: u64 = 1 << 20;
        let (number, len) = match files.iter().find(|&(_, &len)| len < file_len) {
            Some((&number, &len)) => (number, len),
            None => (find_unused_number(files), 0),
        };
        let name = FileName::SpaceReserve(number);
        let file = match self.directory.open_file(name) {
            Err(StoreError::Missing { .. }) => self.directory.create_file(name),
            file => file,
        }?;
        // The additional files grow with the backlog, and writing them would slow down every send.
        let result = if files.range(..number).count() < ReserveTarget::BASE_FILE_COUNT {
            file.write_at(
                len,
                &generate_incompressible_bytes(len..file_len.min(len + MAX_WRITE_BYTES)),
            )
        } else {
            file.allocate(file_len)
        };
        self.set_file_len(files, number, Some(file.len()?));
        result
    }

    /// Records a file's length, or its removal if `len` is `None`.
    fn set_file_len(&self, files: &mut FileLengths, number: u64, len: Option<u64>) {
        match len {
            Some(len) => files.insert(number, len),
            None => files.remove(&number),
        };
        self.len.store(files.values().sum(), Ordering::Relaxed);
    }

    /// Returns `false` if the reserve has no file.
    fn remove_last_file(&self, files: &mut FileLengths) -> Result<bool> {
        let Some(&number) = files.keys().next_back() else {
            return Ok(false);
        };
        self.directory.remove_file(FileName::SpaceReserve(number))?;
        self.set_file_len(files, number, None);
        Ok(true)
    }

    /// Zeroes the largest file in place, and passes its name and length to `add_segment`. Returns
    /// `false` if the reserve is empty. The caller found the disk full.
    pub(crate) fn convert_to_segment(
        &self,
        add_segment: impl FnOnce(FileName, u64) -> Result<()>,
    ) -> Result<bool> {
        let files = &mut *self.files.lock();
        self.is_disk_full.store(true, Ordering::Relaxed);
        let Some((&number, &len @ 1..)) = files.iter().max_by_key(|&(_, len)| len) else {
            return Ok(false);
        };
        let (name, segment_len) = (FileName::SpaceReserve(number), 1 << len.ilog2());
        let file = self.directory.open_file(name)?;
        file.set_len(segment_len)?;
        file.write_zeros(0..segment_len)?;
        file.sync()?;
        add_segment(name, segment_len)?;
        self.set_file_len(files, number, None);
        Ok(true)
    }

    /// Deletes an obsolete segment, or adds it to the reserve while the disk is full.
    pub(crate) fn recycle_segment(&self, segment: Range<u64>) -> Result<()> {
        let name = FileName::Segment(segment.start);
        if !self.is_disk_full() {
            return self.directory.remove_file(name);
        }
        let files = &mut *self.files.lock();
        let number = find_unused_number(files);
        self.directory.rename_file(name, FileName::SpaceReserve(number))?;
        self.set_file_len(files, number, Some(segment.end - segment.start));
        Ok(())
    }

    /// Runs an optional `write`, or fails if the disk is full, so that only the log uses released space.
    pub(crate) fn write_unless_full(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        let _files = self.files.lock();
        if self.is_disk_full() {
            return Err(StoreError::DiskFull { file: self.directory.path() });
        }
        write()
    }

    /// Calls `write`, and deletes one file before each retry while the disk is full. This is the
    /// fallback for a sparse segment or a copy-on-write file system, where overwriting needs space.
    pub(crate) fn write_or_release(&self, mut write: impl FnMut() -> Result<()>) -> Result<()> {
        loop {
            let result = write();
            if !matches!(result, Err(StoreError::DiskFull { .. })) {
                return result;
            }
            let files = &mut *self.files.lock();
            self.is_disk_full.store(true, Ordering::Relaxed);
            if !self.remove_last_file(files)? {
                return result;
            }
        }
    }
}

fn find_unused_number(files: &FileLengths) -> u64 {
    (0..).find(|number| !files.contains_key(number)).unwrap_or_default()
}

/// Zeros would occupy no space on a compressing file system, such as ZFS or Btrfs.
fn generate_incompressible_bytes(range: Range<u64>) -> Vec<u8> {
    let hasher = foldhash::quality::RandomState::default();
    let mut bytes = vec![0; (range.end - range.start) as usize];
    for (chunk, offset) in bytes.as_chunks_mut().0.iter_mut().zip(range.step_by(8)) {
        *chunk = hasher.hash_one(offset).to_le_bytes();
    }
    bytes
}
