//! An open store, with the background threads and the deferred sync that the broker needs.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::cache::BodyCache;
use super::decode_stored_message;
use super::delivery_marks::PendingDeliveryMarks;

use crate::error::{Error, Result};
use crate::message::Message;
use crate::names::Destination;
use crate::runtime::clock::Clock;
use crate::runtime::{BlockingExecutor, Caller, TimerHandle, convert_to_nanos};
use crate::store::{DeliveryState, EntryId, FrameBuilder, LogPosition, Store};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicBool, Ordering};

/// The maximum delay before a record without a waiter is synced, such as a delivery count.
const DEFERRED_SYNC_DELAY: Duration = Duration::from_millis(100);

pub(in crate::broker) struct Journal {
    pub store: Arc<Store>,
    pub cache: BodyCache,
    pub sync_executor: BlockingExecutor,
    /// Runs reads and writes, which must not queue behind a sync.
    io_executor: BlockingExecutor,
    has_task_callers: AtomicBool,
    delivery_marks: PendingDeliveryMarks,
    clock: Arc<Clock>,
    sync_timer: Mutex<Option<TimerHandle>>,
    is_sync_scheduled: AtomicBool,
    /// Must call [`clear_sync_schedule`](Self::clear_sync_schedule) and then start a sync.
    sync_waker: Waker,
}

impl Journal {
    pub fn new(store: Store, cache_bytes: u64, clock: Arc<Clock>, sync_waker: Waker) -> Self {
        Self {
            store: Arc::new(store),
            cache: BodyCache::new(cache_bytes),
            sync_executor: BlockingExecutor::new("nookmq-sync"),
            io_executor: BlockingExecutor::new("nookmq-disk"),
            has_task_callers: AtomicBool::new(false),
            delivery_marks: PendingDeliveryMarks::default(),
            clock,
            sync_timer: Mutex::default(),
            is_sync_scheduled: AtomicBool::new(false),
            sync_waker,
        }
    }

    /// Appends a frame that is synced within [`DEFERRED_SYNC_DELAY`].
    #[inline]
    pub fn append_without_sync(
        &self,
        write_frame: impl FnOnce(&mut FrameBuilder<'_>),
    ) -> Result<LogPosition> {
        let (position, ()) = self.store.append_frame(write_frame)?;
        self.schedule_sync();
        Ok(position)
    }

    #[inline]
    pub fn schedule_sync(&self) {
        if !self.is_sync_scheduled.load(Ordering::SeqCst)
            && !self.is_sync_scheduled.swap(true, Ordering::SeqCst)
        {
            let timers = &self.clock.timers;
            let mut timer = self.sync_timer.lock();
            let deadline = timers.now() + convert_to_nanos(DEFERRED_SYNC_DELAY);
            *timer = Some(timers.set_timer(deadline, self.sync_waker.clone()));
        }
    }

    pub fn clear_sync_schedule(&self) {
        self.is_sync_scheduled.store(false, Ordering::SeqCst);
    }

    #[inline]
    pub fn record_caller(&self, caller: Caller) {
        if caller == Caller::Task {
            self.has_task_callers.store(true, Ordering::Relaxed);
        }
    }

    pub fn has_task_callers(&self) -> bool {
        self.has_task_callers.load(Ordering::Relaxed)
    }

    /// Runs a job that may block on the disk: directly for a thread, in the background for a task.
    pub async fn run_io<T: Send + 'static>(
        &self,
        caller: Caller,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.record_caller(caller);
        self.io_executor.run_job(caller, job).await
    }

    /// Waits until the log up to `position` would survive a crash of the process.
    #[inline]
    pub async fn write_log(&self, position: LogPosition, caller: Caller) -> Result<()> {
        if caller == Caller::Thread {
            return Ok(self.store.write_up_to(position)?);
        }
        let store = self.store.clone();
        Ok(self.run_io(caller, move || store.write_up_to(position)).await?)
    }

    /// Writes `count` as the delivery count of an in-flight entry. If this is cancelled, the
    /// count is reverted.
    #[inline]
    pub async fn record_delivery(
        &self,
        id: EntryId,
        previous_count: u32,
        count: u32,
        caller: Caller,
    ) -> Result<()> {
        let append_count = |id, count| self.append_delivery_count(id, count);
        if caller == Caller::Thread {
            return Ok(self.store.write_up_to(append_count(id, count)?)?);
        }
        let (mark, position) =
            self.delivery_marks.begin_mark(&append_count, id, previous_count, count)?;
        self.write_log(position, caller).await?;
        mark.complete()
    }

    #[inline]
    pub fn append_delivery_count(&self, id: EntryId, count: u32) -> Result<LogPosition> {
        self.append_without_sync(|frame| {
            frame.set_delivery_state(
                id,
                DeliveryState { delivery_count: count, ..DeliveryState::default() },
            )
        })
    }

    /// Reads the message of a stored entry, or returns `None` if it has been removed.
    pub fn read_message(&self, id: EntryId, destination: &Destination) -> Result<Option<Message>> {
        let decode = |payload: &[u8], annotation: &[u8]| {
            decode_stored_message(payload, annotation, destination)
        };
        let Some(decoded) = self.store.read_payload(id, decode)? else {
            return Ok(None);
        };
        decoded.ok_or(Error::UnreadableRecord(id.get())).map(Some)
    }

    /// Returns the message if it is in the store's read buffer, which avoids a thread switch for a task.
    #[inline]
    pub fn read_buffered_message(&self, id: EntryId, destination: &Destination) -> Option<Message> {
        self.store.read_cached_payload(id, |payload, annotation| {
            decode_stored_message(payload, annotation, destination)
        })?
    }

    /// Syncs and unlocks the store. The executors still run the jobs that they have.
    pub fn close(&self) -> Result<()> {
        self.delivery_marks.revert_all(&|id, count| self.append_delivery_count(id, count));
        let result = self.store.close();
        self.sync_executor.stop();
        self.io_executor.stop();
        Ok(result?)
    }
}
