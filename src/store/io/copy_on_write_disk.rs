//! A `Disk` that reads a directory and holds every change in memory, so that a store can be
//! recovered, migrated and read without any write to its files.

use super::disk::{DirectoryLock, Disk, DiskFile};
use crate::util::sync::Mutex;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

/// The changes to one file, which all of its handles share.
#[derive(Default)]
struct FileOverlay {
    /// The file of the base disk that provides the first `base_len` bytes.
    base_name: Option<String>,
    base_len: u64,
    len: u64,
    /// Each write's offset and bytes, oldest first. Recovery writes little, so reads scan them all.
    writes: Vec<(u64, Vec<u8>)>,
}

type SharedOverlay = Arc<Mutex<FileOverlay>>;

pub(crate) struct CopyOnWriteDisk {
    base: Box<dyn Disk>,
    /// The files that have been accessed. `None` marks a removed file.
    overlays: Mutex<BTreeMap<String, Option<SharedOverlay>>>,
}

impl CopyOnWriteDisk {
    pub(crate) fn new(base: impl Disk + 'static) -> Self {
        Self { base: Box::new(base), overlays: Mutex::default() }
    }

    fn get_overlay(&self, name: &str) -> io::Result<SharedOverlay> {
        let mut overlays = self.overlays.lock();
        if let Some(overlay) = overlays.get(name) {
            return overlay.clone().ok_or_else(|| io::ErrorKind::NotFound.into());
        }
        let len = self.base.open(name)?.len()?;
        let overlay =
            FileOverlay { base_name: Some(name.into()), base_len: len, len, writes: Vec::new() };
        let overlay = Arc::new(Mutex::new(overlay));
        overlays.insert(name.into(), Some(Arc::clone(&overlay)));
        Ok(overlay)
    }
}

impl Disk for CopyOnWriteDisk {
    fn path(&self) -> &Path {
        self.base.path()
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn create_directory(&self) -> io::Result<()> {
        Ok(())
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let (mut names, overlays) = (self.base.list()?, self.overlays.lock());
        names.retain(|name| !overlays.contains_key(name));
        let existing_overlays = overlays.iter().filter(|(_, overlay)| overlay.is_some());
        names.extend(existing_overlays.map(|(name, _)| name.clone()));
        Ok(names)
    }

    fn lock(&self, name: &str) -> io::Result<Option<DirectoryLock>> {
        self.base.lock(name)
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.overlays.lock().insert(name.into(), Some(SharedOverlay::default()));
        self.open(name)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        let overlay = self.get_overlay(name)?;
        let base =
            overlay.lock().base_name.as_ref().map(|name| self.base.open(name)).transpose()?;
        Ok(Arc::new(CopyOnWriteFile { base, overlay }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let overlay = self.get_overlay(from)?;
        self.overlays.lock().extend([(from.into(), None), (to.into(), Some(overlay))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.overlays.lock().insert(name.into(), None);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

struct CopyOnWriteFile {
    base: Option<Arc<dyn DiskFile>>,
    overlay: SharedOverlay,
}

impl DiskFile for CopyOnWriteFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.overlay.lock().len)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        let overlay = &mut *self.overlay.lock();
        overlay.len = len;
        overlay.base_len = overlay.base_len.min(len);
        for (offset, bytes) in &mut overlay.writes {
            bytes.truncate(len.saturating_sub(*offset) as usize);
        }
        Ok(())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (overlay, end) = (self.overlay.lock(), offset + buffer.len() as u64);
        if end > overlay.len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (base_part, extension) =
            buffer.split_at_mut((overlay.base_len.clamp(offset, end) - offset) as usize);
        if let Some(base) = &self.base {
            base.read_at(offset, base_part)?;
        }
        extension.fill(0);
        for (write_offset, bytes) in &overlay.writes {
            let overlap_start = offset.max(*write_offset);
            let overlap_end = end.min(write_offset + bytes.len() as u64);
            if overlap_start < overlap_end {
                let get_range =
                    |origin| (overlap_start - origin) as usize..(overlap_end - origin) as usize;
                buffer[get_range(offset)].copy_from_slice(&bytes[get_range(*write_offset)]);
            }
        }
        Ok(())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let overlay = &mut *self.overlay.lock();
        overlay.len = overlay.len.max(offset + bytes.len() as u64);
        overlay.writes.push((offset, bytes.to_vec()));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
