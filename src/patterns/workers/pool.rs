use std::fmt;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use crate::broker::engine::Durability;
use crate::client::Connection;
use crate::client::backend::Confirmation;
use crate::client::connection::wait_for_close;
use crate::client::session::SessionState;
use crate::error::Result;
use crate::message::Disposition;
use crate::runtime::{Caller, CancellationToken, Timers, Wait, block_on};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicUsize, Ordering};

/// A pool of workers that call one handler with each message.
/// [`ConnectionFactory::workers`](crate::ConnectionFactory::workers) returns its builder.
///
/// Jobs run concurrently, but the messages of one Unit-of-Order or group are processed in order.
///
/// ```
/// use nookmq::{AckMode, ConnectionFactory, Outcome, Queue};
/// use std::time::Duration;
///
/// let factory = ConnectionFactory::from_url("mem://")?;
/// let (words, lengths) = (Queue::new("words")?, Queue::new("lengths")?);
/// let results = lengths.clone();
/// let pool = factory.workers(&words).concurrency(4).start(move |job| {
///     let Some(word) = job.as_text() else {
///         return Ok(Outcome::DeadLetter("not text".into()));
///     };
///     job.send(&results, word.len().to_string())?;
///     Ok(Outcome::Done)
/// })?;
///
/// let session = factory.create_session(AckMode::Auto)?;
/// session.send(&words, "nook")?;
/// assert_eq!(session.create_consumer(&lengths)?.receive()?.as_text(), Some("4"));
/// assert_eq!(pool.drain(Duration::from_secs(10))?.interrupted, 0);
/// # Ok::<(), nookmq::Error>(())
/// ```
///
/// Dropping the pool never blocks. No new job starts, and running jobs finish and settle in the
/// background. If the process crashes first, each running job counts as a delivery attempt and its
/// persistent message is redelivered.
#[must_use = "dropping a pool stops it"]
pub struct WorkerPool {
    state: Arc<PoolState>,
    sessions: Vec<Arc<SessionState>>,
    connection: Connection,
    /// Some runtimes cancel a task whose handle is dropped.
    _task_handles: Mutex<Option<Box<dyn Send>>>,
}

/// The result of [`WorkerPool::drain`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Drained {
    /// The number of jobs that were still running at the deadline. Their messages were requeued.
    pub interrupted: usize,
}

/// The state that a pool shares with its workers.
#[derive(Default)]
pub(super) struct PoolState {
    pub stop_token: CancellationToken,
    worker_count: AtomicUsize,
    /// Cancelled when the last worker exits.
    exit_token: CancellationToken,
    pending_releases: Mutex<Vec<Confirmation>>,
}

/// Decrements `worker_count` on drop.
pub(super) struct WorkerGuard(pub Arc<PoolState>);

impl Drop for WorkerGuard {
    fn drop(&mut self) {
        if self.0.worker_count.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.exit_token.cancel_waits();
        }
    }
}

impl WorkerPool {
    pub(super) fn new(connection: Connection) -> Self {
        Self {
            state: Arc::default(),
            sessions: Vec::new(),
            connection,
            _task_handles: Mutex::new(None),
        }
    }

    pub(super) fn register_worker(&mut self, session: &Arc<SessionState>) -> WorkerGuard {
        self.sessions.push(session.clone());
        self.state.worker_count.fetch_add(1, Ordering::Relaxed);
        WorkerGuard(self.state.clone())
    }

    #[cfg(feature = "async")]
    pub(super) fn retain_task_handles(&mut self, tasks: impl Send + 'static) {
        *self._task_handles.get_mut() = Some(Box::new(tasks));
    }

    /// Returns how many [replies](super::Job::reply) were discarded because their temporary
    /// destination no longer existed.
    pub fn discarded_reply_count(&self) -> u64 {
        self.connection.discarded_reply_count()
    }

    /// Shuts down gracefully. The pool starts no new job, and waits up to `timeout` for the running
    /// jobs. Messages that were not started stay in their queue. Every acknowledgement is on disk
    /// when the call returns.
    ///
    /// A job that is still running at the deadline is interrupted. Its message is requeued, and is
    /// [flagged as redelivered](crate::Message::redelivered). Only a first delivery counts as an
    /// attempt. An async handler is cancelled. A handler on a thread cannot be cancelled, so it
    /// continues while its message may be delivered to another consumer. Its sends fail and its
    /// outcome is ignored.
    ///
    /// # Errors
    ///
    /// Fails if the broker could not record the acknowledgements or the requeued messages. The pool
    /// is still stopped.
    pub fn drain(self, timeout: Duration) -> Result<Drained> {
        block_on(self.drain_and_close(Caller::Thread, timeout))
    }

    /// The async version of [`drain`](Self::drain).
    ///
    /// # Cancel safety
    ///
    /// Cancelling the future drops the pool, so running jobs finish in the background.
    #[cfg(feature = "async")]
    pub async fn drain_async(self, timeout: Duration) -> Result<Drained> {
        self.drain_and_close(Caller::Task, timeout).await
    }

    async fn drain_and_close(self, caller: Caller, timeout: Duration) -> Result<Drained> {
        self.state.stop_token.cancel_waits();
        let mut wait =
            Wait::with_timeout(caller, timeout).with_cancellation(&self.state.exit_token);
        // The broker's timers stop when the broker closes, so the drain has its own. After a
        // timeout, the remaining jobs are interrupted below.
        let _ = wait.poll_until_ready(&Timers::new(), |_| Poll::<()>::Pending).await;

        let mut interrupted = 0;
        for session in &self.sessions {
            interrupted += session.count_unsettled_deliveries();
            self.state.close_worker_session(session, Disposition::Interrupt);
        }
        let mut pending_close = std::mem::take(&mut *self.state.pending_releases.lock());
        pending_close.extend(self.connection.0.close());
        wait_for_close(pending_close, caller).await?;
        self.connection.0.backend.sync_store(caller).await?;
        Ok(Drained { interrupted })
    }
}

impl PoolState {
    /// Closes a worker's session, and requeues its message with `disposition`.
    pub(super) fn close_worker_session(&self, session: &SessionState, disposition: Disposition) {
        session.close_token.cancel_waits();
        // The lock is held throughout, so that a drain also waits for a worker's own release.
        let mut pending_releases = self.pending_releases.lock();
        pending_releases.push(session.roll_back_with(disposition, Durability::OsBuffer));
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.state.stop_token.cancel_waits();
    }
}

impl fmt::Debug for WorkerPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerPool")
            .field("workers", &self.state.worker_count.load(Ordering::Relaxed))
            .finish_non_exhaustive()
    }
}
