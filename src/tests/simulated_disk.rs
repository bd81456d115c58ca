//! An in-memory disk that preserves only what POSIX guarantees, and can fail at any operation.

use crate::store::{DirectoryLock, Disk, DiskFile, EMFILE};
use crate::util::sync::{Condvar, Mutex, MutexGuard, thread};
use fastrand::Rng;
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// Clones share one disk. An operation is any call that modifies or syncs a file or the directory.
#[derive(Clone, Default)]
pub(crate) struct SimulatedDisk(Arc<SimulatedDiskShared>);

#[derive(Default)]
struct SimulatedDiskShared {
    state: Mutex<SimulatedDiskState>,
    sync_condvar: Condvar,
    /// Each open file holds a clone.
    descriptors: Arc<()>,
}

#[derive(Default)]
struct SimulatedDiskState {
    files: Vec<Inode>,
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    unsynced_names: Vec<DirectoryChange>,
    is_locked: bool,
    failing_lock_count: u32,
    failing_open_count: u32,
    failing_read_count: u32,
    read_error_code: i32,
    max_open_files: Option<usize>,
    operation_count: u64,
    read_count: u64,
    /// The threads that have done a read or an operation.
    io_thread_ids: HashSet<thread::ThreadId>,
    bytes_read: u64,
    sync_count: u64,
    power_loss_index: Option<u64>,
    failure_index: Option<u64>,
    capacity: Option<u64>,
    peak_bytes: u64,
    has_competing_writer: bool,
    sync_delay: Duration,
    are_syncs_blocked: bool,
    blocked_sync_count: usize,
    ignored_sync_suffix: Option<&'static str>,
}

#[derive(Clone, Default)]
struct Inode {
    /// The content that reads return.
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<FileChange>,
    /// The space in use. Extending the length allocates none.
    allocated_bytes: u64,
}

#[derive(Clone)]
enum FileChange {
    Write(usize, Vec<u8>),
    SetLen(usize),
}

impl FileChange {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Self::SetLen(len) => file.resize(*len, 0),
            Self::Write(offset, bytes) => {
                file.resize(file.len().max(offset + bytes.len()), 0);
                file[*offset..][..bytes.len()].copy_from_slice(bytes);
            }
        }
    }

    /// Applies all of the change, none of it, or random ranges of a write.
    fn apply_partially(&self, file: &mut Vec<u8>, rng: &mut Rng) {
        match (self, rng.u8(..3)) {
            (_, 0) => {}
            (Self::Write(offset, bytes), 1) => {
                let mut start = 0;
                while start < bytes.len() {
                    let end = rng.usize(start + 1..=bytes.len());
                    if rng.bool() {
                        Self::Write(offset + start, bytes[start..end].to_vec()).apply(file);
                    }
                    start = end;
                }
            }
            _ => self.apply(file),
        }
    }
}

/// An atomic create, remove or rename.
#[derive(Clone)]
struct DirectoryChange {
    removed: Option<String>,
    added: Option<(String, usize)>,
}

impl DirectoryChange {
    fn apply(&self, names: &mut BTreeMap<String, usize>) {
        if let Some(name) = &self.removed {
            names.remove(name);
        }
        names.extend(self.added.clone());
    }
}

impl SimulatedDiskState {
    fn check_power(&self) -> io::Result<()> {
        match self.power_loss_index {
            Some(operation_index) if self.operation_count > operation_index => {
                Err(io::Error::other("simulated power loss"))
            }
            _ => Ok(()),
        }
    }

    fn begin_operation(&mut self) -> io::Result<()> {
        self.operation_count += 1;
        if self.has_competing_writer {
            self.capacity = Some(self.used_bytes().min(self.capacity.unwrap_or(u64::MAX)));
        }
        self.io_thread_ids.insert(thread::current().id());
        self.check_power()?;
        if self.is_failing() { Err(io::Error::other("the disk failed")) } else { Ok(()) }
    }

    fn is_failing(&self) -> bool {
        self.failure_index == Some(self.operation_count - 1)
    }

    fn find_inode(&self, name: &str) -> io::Result<usize> {
        self.names.get(name).copied().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn apply_directory_change(&mut self, change: DirectoryChange) {
        change.apply(&mut self.names);
        self.unsynced_names.push(change);
    }

    fn apply_file_change(&mut self, inode: usize, change: FileChange) {
        let file = &mut self.files[inode];
        change.apply(&mut file.cached);
        file.allocated_bytes = match &change {
            FileChange::SetLen(len) => file.allocated_bytes.min(*len as u64),
            FileChange::Write(offset, bytes) => {
                file.allocated_bytes.max((offset + bytes.len()) as u64)
            }
        };
        file.unsynced.push(change);
        self.peak_bytes = self.peak_bytes.max(self.used_bytes());
    }

    fn used_bytes(&self) -> u64 {
        self.names.values().map(|&inode| self.files[inode].allocated_bytes).sum()
    }
}

impl SimulatedDisk {
    pub(crate) const EIO: i32 = 5;

    pub(crate) fn new() -> Self {
        Self::default()
    }

    /// Returns the seeds for a fault injection test. `NOOKMQ_SEEDS` sets their number.
    pub(crate) fn get_test_seeds() -> std::ops::Range<u64> {
        0..std::env::var("NOOKMQ_SEEDS")
            .map_or(3, |count| count.parse().expect("NOOKMQ_SEEDS must be an integer"))
    }

    /// Creates a disk on which `files` are durable.
    pub(crate) fn with_files(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let disk = Self::new();
        let mut state = disk.lock_state();
        for (inode, (name, durable)) in files.into_iter().enumerate() {
            let (cached, allocated_bytes) = (durable.clone(), durable.len() as u64);
            state.files.push(Inode { cached, durable, unsynced: Vec::new(), allocated_bytes });
            state.names.insert(name, inode);
        }
        state.durable_names = state.names.clone();
        drop(state);
        disk
    }

    /// Returns the content of every file, including unsynced changes.
    pub(crate) fn snapshot_files(&self) -> BTreeMap<String, Vec<u8>> {
        let state = self.lock_state();
        state
            .names
            .iter()
            .map(|(name, &inode)| (name.clone(), state.files[inode].cached.clone()))
            .collect()
    }

    /// Returns a new disk with a possible result of a power loss now. `self` is not modified.
    /// Seed 0 preserves only synced changes; other seeds drop, tear and reorder the unsynced changes.
    pub(crate) fn clone_after_power_loss(&self, seed: u64) -> Self {
        let (state, mut rng) = (self.lock_state(), Rng::with_seed(seed));
        let mut names = state.durable_names.clone();
        for change in &state.unsynced_names {
            if seed != 0 && rng.bool() {
                change.apply(&mut names);
            }
        }
        Self::with_files(names.into_iter().map(|(name, inode)| {
            let mut bytes = state.files[inode].durable.clone();
            if seed != 0 {
                for change in &state.files[inode].unsynced {
                    change.apply_partially(&mut bytes, &mut rng);
                }
            }
            (name, bytes)
        }))
    }

    /// Returns a new disk in the state after a process crash. Unsynced changes remain unsynced.
    pub(crate) fn clone_after_crash(&self) -> Self {
        let (state, disk) = (self.lock_state(), Self::new());
        *disk.lock_state() = SimulatedDiskState {
            files: state.files.clone(),
            names: state.names.clone(),
            durable_names: state.durable_names.clone(),
            unsynced_names: state.unsynced_names.clone(),
            ..SimulatedDiskState::default()
        };
        disk
    }

    pub(crate) fn operation_count(&self) -> u64 {
        self.lock_state().operation_count
    }

    pub(crate) fn sync_count(&self) -> u64 {
        self.lock_state().sync_count
    }

    /// Returns the number of reads and the total bytes read.
    pub(crate) fn get_read_counts(&self) -> (u64, u64) {
        let state = self.lock_state();
        (state.read_count, state.bytes_read)
    }

    #[cfg(all(feature = "async", not(shuttle)))]
    pub(crate) fn was_used_by(&self, thread: thread::ThreadId) -> bool {
        self.lock_state().io_thread_ids.contains(&thread)
    }

    /// Returns the total bytes that the files occupy.
    pub(crate) fn used_bytes(&self) -> u64 {
        self.lock_state().used_bytes()
    }

    /// Returns the maximum of [`used_bytes`](Self::used_bytes) after any write or allocation.
    #[cfg(not(shuttle))]
    pub(crate) fn get_peak_bytes(&self) -> u64 {
        self.lock_state().peak_bytes
    }

    /// Operation `operation_index`, counted from 0, and all later operations fail without effect.
    pub(crate) fn inject_power_loss_at(&self, operation_index: u64) {
        self.lock_state().power_loss_index = Some(operation_index);
    }

    /// Only operation `operation_index` fails. A failed write is half applied. A failed sync loses
    /// changes that reads still return, as on Linux.
    pub(crate) fn inject_failure_at(&self, operation_index: u64) {
        self.lock_state().failure_index = Some(operation_index);
    }

    /// Writes and allocations beyond a total of `bytes` fail as on a full disk.
    pub(crate) fn set_capacity(&self, bytes: Option<u64>) {
        self.lock_state().capacity = bytes;
    }

    /// Simulates another program that takes all free space, and any space that is freed later.
    pub(crate) fn start_competing_writer(&self) {
        self.lock_state().has_competing_writer = true;
    }

    /// The next `attempts` lock calls find the directory locked.
    #[cfg(not(shuttle))]
    pub(crate) fn inject_lock_failures(&self, attempts: u32) {
        self.lock_state().failing_lock_count = attempts;
    }

    /// Limits the number of open files to the current number.
    #[cfg(unix)]
    pub(crate) fn exhaust_descriptors(&self) {
        self.lock_state().max_open_files = Some(self.count_open_files());
    }

    /// The next `attempts` open or create calls fail with `EMFILE`, even if files were closed.
    #[cfg(unix)]
    pub(crate) fn inject_open_failures(&self, attempts: u32) {
        self.lock_state().failing_open_count = attempts;
    }

    /// The next `attempts` reads fail with the operating system's `error_code`, such as [`Self::EIO`].
    /// `u32::MAX` lasts until a call with 0 clears it.
    pub(crate) fn inject_read_failures(&self, attempts: u32, error_code: i32) {
        let mut state = self.lock_state();
        state.failing_read_count = attempts;
        state.read_error_code = error_code;
    }

    #[cfg(not(shuttle))]
    pub(crate) fn set_sync_delay(&self, delay: Duration) {
        self.lock_state().sync_delay = delay;
    }

    /// Syncs of files whose name ends with `suffix` have no effect. The directory's name is `/`.
    pub(crate) fn ignore_syncs_of(&self, suffix: &'static str) {
        self.lock_state().ignored_sync_suffix = Some(suffix);
    }

    /// While `are_blocked` is true, syncs of the log's segments block.
    pub(crate) fn set_syncs_blocked(&self, are_blocked: bool) {
        self.lock_state().are_syncs_blocked = are_blocked;
        self.0.sync_condvar.notify_all();
    }

    /// Waits until a sync is blocked.
    pub(crate) fn wait_for_blocked_sync(&self) {
        let mut state = self.lock_state();
        while state.blocked_sync_count == 0 {
            self.0.sync_condvar.wait(&mut state);
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, SimulatedDiskState> {
        self.0.state.lock()
    }

    fn count_open_files(&self) -> usize {
        Arc::strong_count(&self.0.descriptors) - 1
    }

    fn check_descriptor_available(&self, state: &mut SimulatedDiskState) -> io::Result<()> {
        let is_at_limit =
            (state.max_open_files).is_some_and(|max_count| self.count_open_files() >= max_count);
        if decrement_if_positive(&mut state.failing_open_count) || is_at_limit {
            return Err(io::Error::from_raw_os_error(EMFILE));
        }
        Ok(())
    }

    fn open_inode(&self, inode: usize, name: &str) -> Arc<dyn DiskFile> {
        Arc::new(SimulatedFile {
            disk: self.clone(),
            inode,
            name: name.to_owned(),
            _descriptor: self.0.descriptors.clone(),
        })
    }
}

/// Returns whether `count` was positive.
fn decrement_if_positive(count: &mut u32) -> bool {
    std::mem::replace(count, count.saturating_sub(1)) > 0
}

impl Disk for SimulatedDisk {
    fn path(&self) -> &Path {
        Path::new("simulated")
    }

    fn create_directory(&self) -> io::Result<()> {
        self.lock_state().check_power()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.lock_state().names.keys().cloned().collect())
    }

    fn lock(&self, _name: &str) -> io::Result<Option<DirectoryLock>> {
        let mut state = self.lock_state();
        let was_locked = decrement_if_positive(&mut state.failing_lock_count)
            || std::mem::replace(&mut state.is_locked, true);
        Ok((!was_locked).then(|| Box::new(SimulatedLock(self.clone())) as DirectoryLock))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        let mut state = self.lock_state();
        self.check_descriptor_available(&mut state)?;
        state.begin_operation()?;
        let inode = state.find_inode(name).unwrap_or(state.files.len());
        if inode < state.files.len() {
            state.apply_file_change(inode, FileChange::SetLen(0));
        } else {
            state.files.push(Inode::default());
            state.apply_directory_change(DirectoryChange {
                removed: None,
                added: Some((name.into(), inode)),
            });
        }
        Ok(self.open_inode(inode, name))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        let mut state = self.lock_state();
        self.check_descriptor_available(&mut state)?;
        Ok(self.open_inode(state.find_inode(name)?, name))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.lock_state();
        state.begin_operation()?;
        let added = Some((to.into(), state.find_inode(from)?));
        state.apply_directory_change(DirectoryChange { removed: Some(from.into()), added });
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.lock_state();
        state.begin_operation()?;
        state.find_inode(name)?;
        state.apply_directory_change(DirectoryChange { removed: Some(name.into()), added: None });
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.lock_state();
        state.begin_operation()?;
        if state.ignored_sync_suffix != Some("/") {
            state.durable_names = state.names.clone();
            state.unsynced_names.clear();
        }
        Ok(())
    }
}

struct SimulatedLock(SimulatedDisk);

impl Drop for SimulatedLock {
    fn drop(&mut self) {
        self.0.lock_state().is_locked = false;
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: usize,
    name: String,
    _descriptor: Arc<()>,
}

impl DiskFile for SimulatedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.disk.lock_state().files[self.inode].cached.len() as u64)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        let mut state = self.disk.lock_state();
        state.begin_operation()?;
        state.apply_file_change(self.inode, FileChange::SetLen(len as usize));
        Ok(())
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        let mut state = self.disk.lock_state();
        state.begin_operation()?;
        let added_bytes = len.saturating_sub(state.files[self.inode].allocated_bytes);
        if state.capacity.is_some_and(|capacity| state.used_bytes() + added_bytes > capacity) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        state.apply_file_change(self.inode, FileChange::SetLen(len as usize));
        state.files[self.inode].allocated_bytes = len;
        state.peak_bytes = state.peak_bytes.max(state.used_bytes());
        Ok(())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut state = self.disk.lock_state();
        state.check_power()?;
        if decrement_if_positive(&mut state.failing_read_count) {
            return Err(io::Error::from_raw_os_error(state.read_error_code));
        }
        state.read_count += 1;
        state.io_thread_ids.insert(thread::current().id());
        state.bytes_read += buffer.len() as u64;
        let stored =
            state.files[self.inode].cached.get(offset as usize..offset as usize + buffer.len());
        buffer.copy_from_slice(stored.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.disk.lock_state();
        let mut result = state.begin_operation();
        state.check_power()?;
        let mut len = if result.is_ok() { bytes.len() } else { bytes.len() / 2 };
        if let Some(capacity) = state.capacity {
            let free_bytes = capacity.saturating_sub(state.used_bytes());
            let writable_bytes =
                (state.files[self.inode].allocated_bytes + free_bytes).saturating_sub(offset);
            if writable_bytes < len as u64 {
                len = writable_bytes as usize;
                result = Err(io::ErrorKind::StorageFull.into());
            }
        }
        if len > 0 {
            state.apply_file_change(
                self.inode,
                FileChange::Write(offset as usize, bytes[..len].to_vec()),
            );
        }
        result
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.lock_state();
        // A sync does not cover writes that occur while it runs.
        let covered_change_count = state.files[self.inode].unsynced.len();
        let delay = state.sync_delay;
        if !delay.is_zero() {
            drop(state);
            thread::sleep(delay);
            state = self.disk.lock_state();
        }
        while state.are_syncs_blocked && self.name.ends_with(".journal") {
            state.blocked_sync_count += 1;
            self.disk.0.sync_condvar.notify_all();
            self.disk.0.sync_condvar.wait_while(&mut state, |state| state.are_syncs_blocked);
            state.blocked_sync_count -= 1;
        }
        let result = state.begin_operation();
        state.check_power()?;
        state.sync_count += 1;
        if state.ignored_sync_suffix.is_some_and(|suffix| self.name.ends_with(suffix)) {
            return result;
        }
        let mut rng = Rng::with_seed(state.operation_count);
        let Inode { durable, unsynced, .. } = &mut state.files[self.inode];
        for change in unsynced.drain(..covered_change_count) {
            match change {
                FileChange::Write(..) if result.is_err() => {
                    change.apply_partially(durable, &mut rng)
                }
                _ => change.apply(durable),
            }
        }
        result
    }
}
