//! The persistent store: opaque entries in one append-only log. `docs/store-format.md` specifies
//! the bytes.
//!
//! Callers append frames, which put, move, update and remove entries. Memory holds only the position and
//! the delivery state of each live entry. A maintenance thread preallocates segments past the end
//! of the log and deletes the segments before its start.
//!
//! Each subdirectory imports only from those before it, and nothing from this file:
//!
//! 1. `io`: the `Disk` trait, its implementation and the store's file names.
//! 2. `format`: the encoding of bodies, records, frame headers and the manifest.
//! 3. `index`: the in-memory index of live entries.
//! 4. `space`: the disk space policy and the space reserve.
//! 5. `log`: segments, appends, syncs, reads, maintenance and compaction.
//! 6. `recovery`: opening, verification and salvage.

mod format;
mod index;
mod io;
mod log;
mod recovery;
mod space;
#[cfg(test)]
mod tests;

#[cfg(test)]
pub(crate) use crate::tests::simulated_disk::SimulatedDisk;
pub(crate) use format::record::{DeliveryState, EntryId};
pub(crate) use io::copy_on_write_disk::CopyOnWriteDisk;
#[cfg(test)]
pub(crate) use io::descriptors::EMFILE;
pub(crate) use io::disk::Disk;
#[cfg(test)]
pub(crate) use io::disk::{DirectoryLock, DiskFile};
pub(crate) use io::os_disk::OsDisk;
pub(crate) use log::frame::FrameBuilder;
pub(crate) use recovery::lock::validate_store_exists;
pub(crate) use recovery::open::RecoveredEntry;
pub use recovery::report::{StoreProgress, StoreReport};
#[cfg(test)]
pub(crate) use recovery::salvage::salvage_disk;
pub use recovery::salvage::salvage_store;
pub use recovery::verify::verify_store;
pub(crate) use space::manager::{InsufficientSpace, SpaceClass, StoreOptions};

use crate::error::StoreError;
use crate::util::sync::{Mutex, thread};
use io::Result;
use io::directory::{FileName, StoreDirectory};
use io::operation::IoOperation;
use log::body_reader::BodyReader;
use log::maintenance;
use log::write_ahead_log::WriteAheadLog;
use std::sync::Arc;
use std::task::Waker;

/// A byte offset in the log. The default precedes every frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogPosition(u64);

/// An open store, which is closed on drop.
pub(crate) struct Store {
    log: Arc<WriteAheadLog>,
    body_reader: BodyReader,
    has_disk_limit: bool,
    /// `None` once the store is closed.
    open_state: Mutex<Option<OpenState>>,
}

struct OpenState {
    maintenance_thread: Option<thread::JoinHandle<()>>,
    _lock: io::disk::DirectoryLock,
}

/// See [`Store::retain_removed_entries`].
#[must_use]
pub(crate) struct RetentionGuard(Arc<WriteAheadLog>);

impl Drop for RetentionGuard {
    fn drop(&mut self) {
        let mut tail = self.0.tail.lock();
        let released_entries = tail.index.end_retention();
        self.0.notify_maintenance(&mut tail);
        drop((tail, released_entries));
    }
}

impl Store {
    /// Opens or creates a store, and calls `visit` for each live entry in ascending id order.
    pub(crate) fn open(
        disk: Arc<dyn Disk>,
        options: StoreOptions,
        visit: impl FnMut(RecoveredEntry<'_>),
    ) -> Result<Self> {
        let store = Self::open_without_maintenance(disk, options, visit)?;
        if store.log.segments.directory().0.is_read_only() {
            return Ok(store);
        }
        let log = Arc::clone(&store.log);
        let spawned = thread::Builder::new()
            .name("nookmq-store".into())
            .spawn(move || maintenance::run_loop(&log));
        let path = store.log.segments.directory().path();
        let thread =
            spawned.map_err(|cause| IoOperation::StartThread.to_error(path, None, cause))?;
        if let Some(open_state) = &mut *store.open_state.lock() {
            open_state.maintenance_thread = Some(thread);
        }
        Ok(store)
    }

    /// Opens a store without its maintenance thread.
    fn open_without_maintenance(
        disk: Arc<dyn Disk>,
        options: StoreOptions,
        visit: impl FnMut(RecoveredEntry<'_>),
    ) -> Result<Self> {
        let directory = StoreDirectory(disk);
        directory.create_directory()?;
        let (lock, listing) = recovery::lock::lock_directory(&directory, true)?;
        let log = recovery::open::recover_log(&directory, &listing, options, visit)?;
        Ok(Self {
            log: Arc::new(log),
            body_reader: BodyReader::default(),
            has_disk_limit: options.disk_limit.is_some(),
            open_state: Mutex::new(Some(OpenState { maintenance_thread: None, _lock: lock })),
        })
    }

    /// Appends one frame in memory, without I/O. An empty frame is not appended.
    ///
    /// `build` runs under the log's lock, so it must not call the store.
    pub(crate) fn append_frame<R>(
        &self,
        build: impl FnOnce(&mut FrameBuilder<'_>) -> R,
    ) -> Result<(LogPosition, R)> {
        let (end, result) = self.log.append_frame(build)?;
        Ok((LogPosition(end), result))
    }

    /// Blocks until the log up to `position` would survive a process crash.
    pub(crate) fn write_up_to(&self, position: LogPosition) -> Result<()> {
        self.log.write_up_to(position.0)
    }

    /// Blocks until the log up to `position` would survive a power loss. Callers share syncs.
    pub(crate) fn sync_up_to(&self, position: LogPosition) -> Result<()> {
        self.log.sync_up_to(position.0)
    }

    pub(crate) fn end_position(&self) -> LogPosition {
        LogPosition(self.log.end())
    }

    pub(crate) fn synced_position(&self) -> LogPosition {
        LogPosition(self.log.synced_position())
    }

    /// Verifies an entry and passes its payload and its annotation, which is empty if there is none,
    /// to `read`. Returns `None` if `id` is neither live nor retained.
    pub(crate) fn read_payload<R>(
        &self,
        id: EntryId,
        read: impl FnOnce(&[u8], &[u8]) -> R,
    ) -> Result<Option<R>> {
        self.body_reader.read_payload(&self.log, id.get(), read)
    }

    /// Reads an entry without I/O. Returns `None` unless it is cached and has valid checksums.
    pub(crate) fn read_cached_payload<R>(
        &self,
        id: EntryId,
        read: impl FnOnce(&[u8], &[u8]) -> R,
    ) -> Option<R> {
        self.body_reader.read_cached_payload(&self.log, id.get(), read)
    }

    /// Until the guard is dropped, the entries that are removed from now on stay readable. No disk
    /// space is freed meanwhile.
    #[cfg_attr(not(feature = "serde"), allow(dead_code, reason = "only an export uses it"))]
    pub(crate) fn retain_removed_entries(&self) -> RetentionGuard {
        self.log.tail.lock().index.begin_retention();
        RetentionGuard(Arc::clone(&self.log))
    }

    /// Moves a corrupt entry's payload to a quarantine file, and removes the entry.
    ///
    /// If that file cannot be written, the entry stays live and is reported again after a restart.
    pub(crate) fn quarantine_entry(&self, id: EntryId) {
        let name = FileName::Quarantined(id.get());
        if let Ok(Some(payload)) = self.body_reader.read_unverified(&self.log, id.get())
            && self.log.segments.directory().write_file_durably(name, &payload).is_ok()
        {
            // A stopped store reports its failure on the next call.
            let _ = self
                .append_frame(|frame| frame.remove_entry(id))
                .and_then(|(end, ())| self.write_up_to(end));
        }
    }

    /// Whether reservations are unnecessary: there is no `disk_limit` and the disk is not full.
    #[inline]
    pub(crate) fn has_unlimited_space(&self) -> bool {
        !self.has_disk_limit && !self.log.space_reserve.is_disk_full()
    }

    /// Reserves `bytes` for new entries, without I/O. Moves, removals and delivery states need no
    /// reservation. A stopped store grants every reservation, so that the following append returns
    /// the cause of the stop.
    ///
    /// After a temporary failure, `waker` waits in a FIFO queue for `class`, and is woken when a
    /// retry with the same arguments may succeed. A caller that stops retrying calls
    /// [`Self::cancel_space_wait`].
    pub(crate) fn reserve_space(
        &self,
        bytes: u64,
        class: SpaceClass,
        waker: Option<&Waker>,
    ) -> Result<(), InsufficientSpace> {
        if self.has_unlimited_space() {
            return Ok(());
        }
        let tail = &mut *self.log.tail.lock();
        let result = tail.space.try_reserve_space(self.log.get_status(tail), bytes, class, waker);
        if result != Err(InsufficientSpace::Temporary) {
            return result;
        }
        if tail.is_closing || self.log.check_running().is_err() {
            return Ok(());
        }
        if class == SpaceClass::Reserved {
            tail.space.force_compaction(self.log.end(), tail.index.removal_count());
        }
        self.log.notify_maintenance(tail);
        result
    }

    /// Removes `waker` from the waiters for space, so that it no longer delays later waiters.
    pub(crate) fn cancel_space_wait(&self, waker: &Waker) {
        let (mut tail, mut wakers) = (self.log.tail.lock(), Vec::new());
        for waiters in &mut tail.space.waiters {
            waiters.remove_waiter(waker, &mut wakers);
        }
        self.log.wake_admissible_waiters(tail, wakers);
    }

    /// Releases a reservation after its entries are appended or discarded.
    pub(crate) fn release_space(&self, bytes: u64) {
        if bytes > 0 {
            let mut tail = self.log.tail.lock();
            tail.space.reserved_bytes = tail.space.reserved_bytes.saturating_sub(bytes);
            self.log.wake_admissible_waiters(tail, Vec::new());
        }
    }

    /// The largest single reservation that is guaranteed to succeed once entries are removed.
    pub(crate) fn get_max_transaction_bytes(&self) -> u64 {
        self.log.tail.lock().space.get_max_transaction_bytes()
    }

    /// Returns `StoreError::DiskFull` if the disk itself is full, regardless of `disk_limit`.
    pub(crate) fn get_disk_full_error(&self) -> Option<StoreError> {
        let error = || StoreError::DiskFull { file: self.log.segments.directory().path() };
        self.log.space_reserve.is_disk_full().then(error)
    }

    /// Returns the error that stopped the store, or `None` if it is running or closed normally.
    pub(crate) fn get_failure(&self) -> Option<StoreError> {
        self.log.get_failure()
    }

    /// Syncs, stops maintenance and unlocks the directory. Later calls only return any failure.
    pub(crate) fn close(&self) -> Result<()> {
        let log = &*self.log;
        let mut open_state = self.open_state.lock();
        if let Some(OpenState { maintenance_thread, _lock }) = open_state.take() {
            log.tail.lock().is_closing = true;
            log.maintenance_condvar.notify_one();
            // A waker that runs on the maintenance thread may drop the last handle.
            if let Some(handle) = maintenance_thread
                && handle.thread().id() != thread::current().id()
            {
                let _ = handle.join();
            }
            log.close();
        }
        self.get_failure().map_or(Ok(()), Err)
    }

    /// Closes the store as a process crash would: nothing more is written.
    #[cfg(test)]
    pub(crate) fn simulate_crash(&self) {
        self.log.stop(StoreError::Closed);
        let _ = self.close();
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
