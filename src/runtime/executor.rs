//! A background thread for blocking work.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;

use super::{Caller, Oneshot, SpinMode, SpinPolicy};
use crate::util::sync::atomic::{AtomicBool, Ordering};
use crate::util::sync::{Condvar, Mutex, thread};

type BlockingJob = Box<dyn FnOnce() + Send>;

/// Runs jobs in order on a thread that starts with the first job and ends when this is dropped.
pub(crate) struct BlockingExecutor {
    thread_name: &'static str,
    queue: Arc<JobQueue>,
    /// A small write finishes sooner than a task can be suspended and woken.
    result_spin_policy: SpinPolicy,
}

#[derive(Default)]
struct JobQueue {
    state: Mutex<JobQueueState>,
    condvar: Condvar,
    /// Mirrors `!jobs.is_empty()`, so that the thread can spin without the lock.
    has_jobs: AtomicBool,
}

#[derive(Default)]
struct JobQueueState {
    jobs: VecDeque<BlockingJob>,
    is_running: bool,
    is_stopping: bool,
}

impl BlockingExecutor {
    pub(crate) fn new(thread_name: &'static str) -> Self {
        Self { thread_name, queue: Arc::default(), result_spin_policy: SpinPolicy::default() }
    }

    /// Queues `job`. It runs on the calling thread only if no thread can be spawned.
    pub(crate) fn spawn_job(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.queue.state.lock();
        if !state.is_running {
            let queue = self.queue.clone();
            state.is_running = thread::Builder::new()
                .name(self.thread_name.into())
                .spawn(move || queue.run_jobs())
                .is_ok();
        }
        if state.is_running {
            state.jobs.push_back(Box::new(job));
            self.queue.has_jobs.store(true, Ordering::Relaxed);
            drop(state);
            self.queue.condvar.notify_one();
        } else {
            drop(state);
            job();
        }
    }

    /// Runs `job` directly for a thread, and in the background for a task. Once started, the job
    /// finishes even if the future is dropped.
    pub(crate) async fn run_job<T: Send + 'static>(
        &self,
        caller: Caller,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        if caller == Caller::Thread {
            return job();
        }
        let receiver = Oneshot::new();
        let sender = receiver.clone();
        self.spawn_job(move || sender.send(job()));
        self.result_spin_policy.spin_until(SpinMode::Busy, || receiver.has_result());
        poll_fn(|context| receiver.poll_take(context.waker())).await
    }

    /// Makes the thread exit whenever it has no job.
    pub(crate) fn stop(&self) {
        self.queue.state.lock().is_stopping = true;
        self.queue.condvar.notify_one();
    }
}

/// A fuzz target runs the jobs itself, so that its input determines their interleaving.
#[cfg(all(fuzzing, feature = "server"))]
impl BlockingExecutor {
    /// Prevents the start of the thread. Call this before the first job.
    pub(crate) fn disable_thread(&self) {
        self.queue.state.lock().is_running = true;
    }

    /// Runs the oldest job on the calling thread. Returns `false` if no job is queued.
    pub(crate) fn run_next_job(&self) -> bool {
        let Some(job) = self.queue.state.lock().jobs.pop_front() else { return false };
        job();
        true
    }
}

impl Drop for BlockingExecutor {
    fn drop(&mut self) {
        self.stop();
    }
}

impl JobQueue {
    fn run_jobs(&self) {
        let spin_policy = SpinPolicy::default();
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                self.has_jobs.store(!state.jobs.is_empty(), Ordering::Relaxed);
                drop(state);
                job();
                spin_policy.spin_until(SpinMode::Busy, || self.has_jobs.load(Ordering::Relaxed));
                state = self.state.lock();
            } else if state.is_stopping {
                state.is_running = false;
                return;
            } else {
                self.condvar.wait(&mut state);
            }
        }
    }
}
