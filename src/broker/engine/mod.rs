//! The API of the embedded broker. Every limit, name check and subscription rule is enforced here.
//!
//! Each operation on messages has one function, which takes a batch and never waits:
//!
//! | Operation | Function |
//! |---|---|
//! | Reserve | [`QueueSender::try_reserve_messages`] |
//! | Dequeue | [`QueueReceiver::try_dequeue_entries`] |
//! | Settle | [`Engine::commit_batch`] |
//!
//! Waiting is a loop around the first two, and a [`Confirmation`] for the third.

mod admission;
mod batch;
mod clock_steps;
mod commit;
mod connection;
mod dead_letter_origins;
mod delivery;
mod duplicate_keys;
mod effects;
#[cfg(feature = "tracing")]
mod event_log;
mod events;
mod evictions;
mod last_values;
mod lease;
mod log_commit;
mod modes;
mod moves;
mod receive;
mod receive_spinner;
mod recovery;
mod scan;
mod send;
mod send_waiter;
mod settlement;
#[cfg(feature = "serde")]
mod snapshot;
mod subscriptions;
mod validation;

use std::num::NonZeroU64;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

pub(crate) use admission::ReserveFailure;
pub(crate) use batch::Batch;
use clock_steps::ClockStepWatcher;
pub(crate) use connection::{EngineConnection, EngineSession};
use dead_letter_origins::DeadLetterOrigins;
pub(crate) use delivery::UnsettledDelivery;
use duplicate_keys::DuplicateKeyBudget;
pub use events::Event;
use events::EventBus;
pub(super) use lease::QueueLease;
pub(crate) use log_commit::Confirmation;
use log_commit::PendingCommits;
pub(crate) use modes::{Durability, SettleMode};
use moves::DeferredMoves;
pub(crate) use receive::{PollMode, QueueReceiver, ReceiveWaiter, TryDequeueError};
pub(crate) use scan::QueueBrowser;
pub(super) use scan::QueueScan;
pub(crate) use send::{MoveOptions, QueueSender, SendKind};
pub(crate) use send_waiter::SendWaiter;
pub(super) use settlement::Settlement;
#[cfg(feature = "serde")]
pub(super) use snapshot::{QueueSnapshot, SnapshotEntry};
use subscriptions::SubscriptionTable;
pub(crate) use validation::{ValidMessage, Validator};

use super::capacity::MemoryBudget;
use super::persistence::{Journal, OptionalFrame, QueueRecords, convert_to_entry_id};
use super::queue::QueueShared;
use super::routing::{QueueRegistry, TopicRouter};
use crate::broker::dispatch::Entry;
use crate::error::{Error, Handle, Result};
use crate::message::Message;
use crate::runtime::BlockingExecutor;
use crate::runtime::clock::{self, Clock};
use crate::settings::BrokerSettings;
use crate::util::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use crate::util::sync::{Mutex, RwLock};
use connection::ConnectionTable;

/// The state of one broker. Leases and pending commits refer to it until it is closed.
pub(crate) struct Engine {
    pub settings: BrokerSettings,
    pub validator: Validator,
    pub clock: Arc<Clock>,
    pub events: EventBus,
    is_closed: AtomicBool,
    /// Known before `journal` is set, because recovery creates queues while the store opens.
    pub has_store: bool,
    journal: OnceLock<Journal>,
    pending_commits: PendingCommits,
    /// Held for reading while a commit adds messages, so that a snapshot sees all of it or none.
    commit_gate: RwLock<()>,
    deferred_moves: DeferredMoves,
    dead_letter_origins: Mutex<DeadLetterOrigins>,
    pub(super) budget: Arc<MemoryBudget>,
    duplicate_key_budget: DuplicateKeyBudget,
    clock_step_watcher: Mutex<ClockStepWatcher>,
    pub(super) registry: QueueRegistry,
    connections: Mutex<ConnectionTable>,
    subscriptions: Mutex<SubscriptionTable>,
    topics: TopicRouter,
    /// Processes expiries and delays, so that the timer thread never waits for the broker.
    deadline_executor: BlockingExecutor,
    next_id: AtomicU64,
}

impl Engine {
    fn new(settings: BrokerSettings, has_store: bool) -> Result<Arc<Self>> {
        let settings = settings.into_validated()?;
        // A stored dead letter names its subscriber by id, so a later run must not reuse that id.
        let first_id = if has_store { clock::get_system_millis() << 20 } else { 1 };
        let clock = Arc::new(Clock::new(settings.clock.clone()));
        Ok(Arc::new(Self {
            validator: Validator::new(settings.limits, has_store || settings.accept_persistent),
            events: EventBus::new(clock.clone()),
            clock,
            is_closed: AtomicBool::new(false),
            has_store,
            journal: OnceLock::new(),
            pending_commits: PendingCommits::default(),
            budget: Arc::new(MemoryBudget::new(settings.memory_limit)),
            commit_gate: RwLock::default(),
            deferred_moves: DeferredMoves::default(),
            dead_letter_origins: Mutex::default(),
            duplicate_key_budget: DuplicateKeyBudget::new(&settings),
            clock_step_watcher: Mutex::default(),
            registry: QueueRegistry::default(),
            connections: Mutex::default(),
            subscriptions: Mutex::default(),
            topics: TopicRouter::default(),
            deadline_executor: BlockingExecutor::new("nookmq-deadlines"),
            next_id: AtomicU64::new(first_id),
            settings,
        }))
    }

    /// Returns an id for a queue, connection, session or consumer. Later ids are higher.
    fn allocate_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Ordering::Acquire) {
            Err(Error::Closed(Handle::Broker))
        } else {
            Ok(())
        }
    }

    pub(crate) fn subscribe_to_events(&self) -> crossbeam_channel::Receiver<Event> {
        let receiver = self.events.subscribe();
        if self.check_open().is_err() {
            self.events.close();
        }
        receiver
    }

    /// Returns the message of a waiting entry, from memory or disk, or `None` if it has been removed.
    pub(super) fn read_message(
        &self,
        queue: &QueueShared,
        entry: &Entry,
    ) -> Result<Option<Message>> {
        if let Some(message) = entry.peek_message() {
            return Ok(Some(message));
        }
        let mut message = self.read_stored_message(queue, entry.store_id)?;
        if let Some(message) = &mut message {
            *message.delivery_info_mut() = entry.get_next_delivery_info();
        }
        Ok(message)
    }

    fn read_stored_message(
        &self,
        queue: &QueueShared,
        store_id: Option<NonZeroU64>,
    ) -> Result<Option<Message>> {
        let (Some(store_id), Some(journal)) = (store_id, self.journal.get()) else {
            return Ok(None);
        };
        let result = journal.read_message(convert_to_entry_id(store_id), &queue.destination);
        result.or_else(|error| self.check_open().and(Err(error)))
    }

    /// Changes the records of `queue` without waiting for a sync. A stopped store reports its
    /// error on its next use.
    pub(super) fn update_records(
        &self,
        queue: &QueueShared,
        update: impl FnOnce(&mut QueueRecords, OptionalFrame<'_, '_>),
    ) {
        let update = |frame: OptionalFrame<'_, '_>| {
            self.duplicate_key_budget.track_update(queue, |records| update(records, frame));
        };
        match self.journal.get() {
            Some(journal) => _ = journal.append_without_sync(|frame| update(Some(frame))),
            None => update(None),
        }
    }

    /// Runs the work of a timer on the deadline executor. `ManualClock::advance` returns only when
    /// the work is done, so with a manual clock it runs directly.
    fn run_timer_job(self: Arc<Self>, job: impl FnOnce(&Arc<Self>) + Send + 'static) {
        if self.settings.clock.is_some() {
            job(&self);
        } else {
            self.clone().deadline_executor.spawn_job(move || job(&self));
        }
    }

    /// Fails every later call, wakes every waiter, and syncs and unlocks the store.
    pub(crate) fn close(self: &Arc<Self>) -> Result<()> {
        self.stop_serving();
        let Some(journal) = self.journal.get() else {
            return Ok(());
        };
        let result = journal.close();
        // Empties the pending commits, which refer to the engine. `result` has the same error.
        _ = self.sync_log(journal.store.end_position());
        result
    }

    fn stop_serving(self: &Arc<Self>) {
        if self.is_closed.swap(true, Ordering::AcqRel) {
            return;
        }
        let queues = std::mem::take(&mut *self.registry.queues.write());
        for queue in queues.values() {
            self.close_queue(queue);
        }
        self.clear_subscriptions();
        self.budget.wake_all_waiters();
        self.deferred_moves.clear();
        *self.clock_step_watcher.lock() = ClockStepWatcher::default();
        self.clock.timers.stop();
        self.deadline_executor.stop();
        self.events.close();
    }
}

/// Keeps a broker open, and closes it on drop.
pub(crate) struct EngineGuard(Arc<Engine>);

impl EngineGuard {
    pub(crate) fn create_in_memory(settings: BrokerSettings) -> Result<Self> {
        Engine::new(settings, false).map(Self)
    }
}

impl Deref for EngineGuard {
    type Target = Arc<Engine>;

    fn deref(&self) -> &Arc<Engine> {
        &self.0
    }
}

impl Drop for EngineGuard {
    fn drop(&mut self) {
        self.stop_serving();
        let engine = self.0.clone();
        // A drop cannot return an error, and a task must not wait for the last sync.
        let close = move || _ = engine.close();
        match self.journal.get() {
            Some(journal) if journal.has_task_callers() => journal.sync_executor.spawn_job(close),
            _ => close(),
        }
    }
}
