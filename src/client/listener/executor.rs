//! The thread that runs one session's listeners. It starts with the first listener and exits after
//! the last is removed.
//!
//! Listeners in the run queue process one message each, in round-robin order. A listener whose
//! queue is empty leaves the run queue until its waker fires, so idle listeners cost nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::task::{Handler, ListenerId, ListenerTask, WaitMode};
use crate::broker::engine::PollMode;
use crate::client::connection::catch_panic;
use crate::client::consumer::{ConsumerState, spawn_thread};
use crate::client::session::{
    ERROR_RETRY_DELAY, ExecutorHandle, is_listener_thread, mark_listener_thread,
};
use crate::error::{Error, Result};
use crate::runtime::{Parker, wake_all};
use crate::util::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::util::sync::{Condvar, Instant, Mutex};

/// How many of a session's listeners use [`WaitMode::Competing`] while the thread is parked. Each
/// must be unregistered before a handler runs, so this bounds the cost of a wake-up.
const MAX_COMPETING_LISTENERS: usize = 8;

/// The part of the executor that other threads use.
#[derive(Default)]
pub(super) struct ListenerExecutor {
    state: Mutex<ExecutorState>,
    listener_removed: Condvar,
    /// Whether `state` has changes that the thread has not applied.
    has_changes: AtomicBool,
    next_id: AtomicU64,
}

#[derive(Default)]
struct ExecutorState {
    /// The listeners whose handlers have not been dropped.
    live_ids: BTreeSet<ListenerId>,
    added_tasks: Vec<(ListenerId, ListenerTask)>,
    stopped_ids: Vec<ListenerId>,
    woken_ids: Vec<ListenerId>,
    has_thread: bool,
    thread_waker: Option<Waker>,
    is_shut_down: bool,
}

struct ListenerWaker {
    executor: Weak<ListenerExecutor>,
    id: ListenerId,
}

impl Wake for ListenerWaker {
    fn wake(self: Arc<Self>) {
        if let Some(executor) = self.executor.upgrade() {
            executor.update_state(|state| state.woken_ids.push(self.id));
        }
    }
}

impl ListenerExecutor {
    pub fn add_listener(
        self: &Arc<Self>,
        consumer: Arc<ConsumerState>,
        handler: Handler,
    ) -> Result<ListenerId> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let executor = Arc::downgrade(self);
        let waker = Arc::new(ListenerWaker { executor, id });
        let task = ListenerTask::new(consumer, handler, waker.into());
        // The task contains user code, so after an error it is dropped outside the lock.
        let mut task = Some((id, task));
        self.update_state(|state| {
            if !state.has_thread {
                let executor = self.clone();
                spawn_thread("nookmq-listener", move || ListenerScheduler::new(&executor).run())?;
                state.has_thread = true;
            }
            state.live_ids.insert(id);
            state.added_tasks.extend(task.take());
            Ok(id)
        })
    }

    /// Stops a listener. Waits until its handler is dropped, unless the caller is a listener.
    pub fn remove_listener(&self, id: ListenerId) {
        self.update_state(|state| state.stopped_ids.push(id));
        if !is_listener_thread() {
            self.listener_removed
                .wait_while(&mut self.state.lock(), |state| state.live_ids.contains(&id));
        }
    }

    /// Applies `update`, and then unparks the thread.
    fn update_state<R>(&self, update: impl FnOnce(&mut ExecutorState) -> R) -> R {
        let mut state = self.state.lock();
        let result = update(&mut state);
        self.has_changes.store(true, Ordering::Release);
        let thread_waker = state.thread_waker.clone();
        drop(state);
        wake_all(thread_waker);
        result
    }
}

impl ExecutorHandle for ListenerExecutor {
    fn shut_down(&self) {
        self.update_state(|state| state.is_shut_down = true);
    }
}

/// The part of the executor that its thread owns.
struct ListenerScheduler<'a> {
    executor: &'a ListenerExecutor,
    parker: Parker,
    tasks: BTreeMap<ListenerId, ListenerTask>,
    /// The tasks that are not idle. It may also contain the ids of removed tasks.
    run_queue: VecDeque<ListenerId>,
    /// Whether a task may be in [`WaitMode::Competing`]. Only the oldest tasks can be.
    has_competing_tasks: bool,
    /// Whether the previous dequeue found no message.
    was_last_queue_empty: bool,
}

impl<'a> ListenerScheduler<'a> {
    fn new(executor: &'a ListenerExecutor) -> Self {
        Self {
            executor,
            parker: Parker::new(),
            tasks: BTreeMap::new(),
            run_queue: VecDeque::new(),
            has_competing_tasks: false,
            was_last_queue_empty: false,
        }
    }

    fn run(mut self) {
        mark_listener_thread();
        self.executor.state.lock().thread_waker = Some(self.parker.waker().clone());
        loop {
            if self.executor.has_changes.load(Ordering::Acquire) {
                self.apply_changes();
            }
            if let Some(id) = self.run_queue.pop_front() {
                self.run_task(id);
            } else if !self.tasks.is_empty() {
                self.park_until_woken();
            } else {
                let mut state = self.executor.state.lock();
                if state.added_tasks.is_empty() {
                    state.has_thread = false;
                    state.thread_waker = None;
                    return;
                }
            }
        }
    }

    /// Schedules added and woken tasks, and removes stopped tasks.
    fn apply_changes(&mut self) {
        let mut state = self.executor.state.lock();
        self.executor.has_changes.store(false, Ordering::Release);
        for (id, task) in state.added_tasks.drain(..) {
            self.tasks.insert(id, task);
            self.run_queue.push_back(id);
        }
        for id in state.woken_ids.drain(..) {
            if self.tasks.get_mut(&id).is_some_and(|task| mem::take(&mut task.is_idle)) {
                self.run_queue.push_back(id);
            }
        }
        let mut stopped_ids = mem::take(&mut state.stopped_ids);
        if state.is_shut_down {
            stopped_ids.extend(self.tasks.keys());
        }
        // Removing a task can wake another task of this session, which acquires this lock.
        drop(state);
        for id in stopped_ids {
            self.remove_task(id);
        }
    }

    fn remove_task(&mut self, id: ListenerId) {
        // Dropping the handler runs user code, and the guard must be notified even if that panics.
        let _ = catch_panic(|| drop(self.tasks.remove(&id)));
        self.executor.state.lock().live_ids.remove(&id);
        self.executor.listener_removed.notify_all();
    }

    /// Processes at most one message for a task, and then requeues, suspends or removes the task.
    fn run_task(&mut self, id: ListenerId) {
        // Batching and spinning would delay other listeners, so only a single listener uses them.
        let poll_mode = if self.tasks.len() == 1 && !self.was_last_queue_empty {
            PollMode::Batching
        } else {
            PollMode::Immediate
        };
        let Some(mut task) = self.tasks.get_mut(&id) else {
            return;
        };
        if !task.consumer.session.handler_gate.try_begin_call() {
            return self.remove_task(id);
        }
        let result = task.dequeue_delivery(poll_mode);
        self.was_last_queue_empty = matches!(result, Ok(None));
        if !self.was_last_queue_empty && mem::take(&mut self.has_competing_tasks) {
            self.unregister_competing_tasks();
            task = self.tasks.get_mut(&id).expect("unregistering removes no task");
        }
        if let Ok(Some(delivery)) = &result {
            task.process_delivery(delivery);
        }
        let session = &task.consumer.session;
        if session.handler_gate.end_call() {
            session.finish_closing();
        }
        match result {
            Ok(Some(_)) => {}
            Ok(None)
                if poll_mode == PollMode::Batching && task.consumer.receiver.spin_until_ready() => {
            }
            Ok(None) => return self.suspend_task(id),
            Err(Error::Closed(_)) => return self.remove_task(id),
            Err(error) => {
                session.connection.report_error(&error);
                if !error.is_message_corruption() {
                    self.parker.park(Some(Instant::now() + ERROR_RETRY_DELAY));
                }
            }
        }
        self.run_queue.push_back(id);
    }

    fn suspend_task(&mut self, id: ListenerId) {
        // Before the thread parks, this avoids registering the task twice.
        let should_compete =
            self.run_queue.is_empty() && self.tasks.len() <= MAX_COMPETING_LISTENERS;
        let Some(task) = self.tasks.get_mut(&id) else {
            return;
        };
        self.has_competing_tasks |= should_compete;
        task.register_waiter(match task.wait_mode {
            // A task that was woken and found no message keeps its position among the waiters.
            Some(wait_mode) => wait_mode,
            None if should_compete => WaitMode::Competing,
            None => WaitMode::Observing,
        });
        if !task.is_idle {
            self.run_queue.push_back(id);
        }
    }

    /// Lets the queues wake other consumers while this thread runs a handler.
    fn unregister_competing_tasks(&mut self) {
        for (&id, task) in self.tasks.iter_mut().take(MAX_COMPETING_LISTENERS) {
            if task.wait_mode == Some(WaitMode::Competing) {
                task.unregister_waiter();
                if mem::take(&mut task.is_idle) {
                    self.run_queue.push_back(id);
                }
            }
        }
    }

    fn park_until_woken(&mut self) {
        self.has_competing_tasks = true;
        for (&id, task) in self.tasks.iter_mut().take(MAX_COMPETING_LISTENERS) {
            if task.wait_mode != Some(WaitMode::Competing) {
                task.register_waiter(WaitMode::Competing);
                if !task.is_idle {
                    self.run_queue.push_back(id);
                }
            }
        }
        if self.run_queue.is_empty() && !self.executor.has_changes.load(Ordering::Acquire) {
            self.parker.park(None);
        }
    }
}
