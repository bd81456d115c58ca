use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crossbeam_channel::Receiver;

use crate::broker::engine::{Engine, EngineGuard};
use crate::broker::{BrokerStats, Event, Explanation, QueueStats, Redriven, admin};
use crate::client::backend::BackendBrowser;
use crate::client::handles::{Browser, BrowserParent};
use crate::error::Result;
use crate::names::{MessageId, QueueName};
use crate::settings::BrokerSettings;
use crate::store::{CopyOnWriteDisk, Disk, OsDisk, validate_store_exists};

/// A message broker inside this process, and its administration API.
///
/// Applications send and receive through a [`ConnectionFactory`](crate::ConnectionFactory). Clones
/// refer to the same broker, and separate brokers share no state.
///
/// The broker stays open while any handle created from it exists. Dropping the last handle closes
/// it as [`close`](Self::close) does. If async calls have used the disk, the final sync runs in the
/// background so that it blocks no task.
#[derive(Clone)]
pub struct Broker(pub(super) Arc<EngineGuard>);

impl Broker {
    /// Creates a broker with the default settings that stores its messages in memory. The messages
    /// are lost when the broker closes or the process exits.
    pub fn in_memory() -> Self {
        Self::builder().in_memory().expect("the default settings are valid")
    }

    /// Opens a broker that stores persistent messages in `directory`, and creates the directory if
    /// it is missing. After a crash, this call recovers every confirmed persistent message.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Store`](crate::Error::Store) if the directory contains unrelated files,
    /// another broker has it open, or the store is corrupt or was written by a newer version. The
    /// directory is then unchanged.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        Self::builder().open(directory)
    }

    /// Returns the default settings, which can be adjusted before they create a broker.
    pub fn builder() -> BrokerSettings {
        BrokerSettings::default()
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0
    }

    /// Closes every connection, syncs the store and unlocks it.
    ///
    /// Blocked calls wake and fail. Uncommitted sends and unacknowledged deliveries are rolled
    /// back. Closing a closed broker does nothing.
    ///
    /// # Errors
    ///
    /// Fails if the store has failed earlier or the final sync fails.
    pub fn close(&self) -> Result<()> {
        self.engine().close()
    }
}

/// Administration.
///
/// These calls accept a `&Queue` or a [`QueueName`], which can also name a subscription. They may
/// block on the disk. They return [`Error::Closed`](crate::Error::Closed) if the broker is closed,
/// and [`Error::NotFound`](crate::Error::NotFound) if a subscription does not exist. A queue that
/// does not exist is treated as empty.
impl Broker {
    /// Returns the statistics of every queue and subscription.
    pub fn stats(&self) -> Result<BrokerStats> {
        admin::get_broker_stats(self.engine())
    }

    /// Returns the statistics of one queue or subscription.
    pub fn queue_stats(&self, queue: impl Into<QueueName>) -> Result<QueueStats> {
        admin::get_queue_stats(self.engine(), &queue.into())
    }

    /// Returns the reasons why a queue or subscription is not delivering messages.
    ///
    /// The call changes nothing. It releases the queue's lock between short scans, so the reasons
    /// for an active queue may describe different instants.
    ///
    /// ```
    /// use nookmq::{AckMode, Broker, ConnectionFactory, Queue, Reason};
    ///
    /// let (broker, jobs) = (Broker::in_memory(), Queue::new("jobs")?);
    /// let session = ConnectionFactory::new(&broker).create_connection()?.create_session(AckMode::Auto)?;
    /// let _consumer = session.create_consumer(&jobs)?;
    /// session.send(&jobs, "resize cat.png")?;
    ///
    /// let explanation = broker.explain(&jobs)?;
    /// assert!(matches!(explanation.reasons[..], [Reason::NeverStarted { .. }]));
    /// assert!(explanation.to_string().contains("call Connection::start"));
    /// # Ok::<(), nookmq::Error>(())
    /// ```
    pub fn explain(&self, queue: impl Into<QueueName>) -> Result<Explanation> {
        admin::explain_queue(self.engine(), &queue.into())
    }

    /// Returns a channel of the broker's events, from now until the broker closes.
    ///
    /// Each call creates a separate channel with a capacity of 1,024 events. The broker never
    /// blocks on a full channel. It discards events instead, and reports that with
    /// [`Event::Missed`].
    pub fn events(&self) -> Receiver<Event> {
        self.engine().subscribe_to_events()
    }

    /// Iterates over the queued messages that match `selector`, without consuming them. An empty
    /// `selector` matches every message.
    ///
    /// Unlike a session's browser, this one can browse a subscription and includes delayed
    /// messages.
    pub fn browse(
        &self,
        queue: impl Into<QueueName>,
        selector: impl AsRef<str>,
    ) -> Result<Browser> {
        let cursor = admin::browse_queue(self.engine(), &queue.into(), selector.as_ref())?;
        let parent = BrowserParent::Broker { _engine_guard: self.0.clone() };
        Ok(Browser::new(BackendBrowser::Embedded(cursor), parent))
    }

    /// Discards every queued message, including delayed messages, and returns how many it
    /// discarded. Their duplicate keys become free. Messages in flight stay with their sessions.
    pub fn purge(&self, queue: impl Into<QueueName>) -> Result<u64> {
        admin::purge_queue(self.engine(), &queue.into())
    }

    /// Pauses delivery from `queue` until it is resumed. The queue still accepts sends. On disk,
    /// the pause survives a restart.
    pub fn pause(&self, queue: impl Into<QueueName>) -> Result<()> {
        admin::set_paused(self.engine(), &queue.into(), true)
    }

    /// Resumes delivery from a paused queue.
    pub fn resume(&self, queue: impl Into<QueueName>) -> Result<()> {
        admin::set_paused(self.engine(), &queue.into(), false)
    }

    /// Deletes a queue or a durable subscription, with its messages, duplicate keys and parked
    /// Units-of-Order. A queue that still has a producer continues to exist, and is empty.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InUse`](crate::Error::InUse) while `queue` has a consumer or a message in
    /// flight.
    pub fn delete(&self, queue: impl Into<QueueName>) -> Result<()> {
        admin::delete_queue(self.engine(), &queue.into())
    }

    /// Discards the message `id` if its delivery time has not been reached, and frees its
    /// duplicate key. Returns whether a message was discarded.
    pub fn cancel_delayed(&self, queue: impl Into<QueueName>, id: &MessageId) -> Result<bool> {
        admin::cancel_delayed_message(self.engine(), &queue.into(), id)
    }

    /// Moves the dead letters that match `selector` back to their original queues, and resets their
    /// delivery counts to zero. An empty `selector` matches every message.
    ///
    /// A message takes its original position among the remaining messages of its Unit-of-Order. A
    /// redrive never drops or replaces a message: what does not fit, is older than the current
    /// last value, or belongs to a subscription that has been redefined, stays and is counted in
    /// [`Redriven::left`]. After a crash, each message is in exactly one of the two queues.
    pub fn redrive(
        &self,
        dead_letter_queue: impl Into<QueueName>,
        selector: impl AsRef<str>,
    ) -> Result<Redriven> {
        admin::redrive_messages(self.engine(), &dead_letter_queue.into(), selector.as_ref())
    }

    /// Resumes delivery of a parked Unit-of-Order. Returns whether `unit` was parked.
    pub fn resume_unit(&self, queue: impl Into<QueueName>, unit: impl AsRef<str>) -> Result<bool> {
        admin::resume_unit(self.engine(), &queue.into(), unit.as_ref())
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("on_disk", &self.engine().has_store).finish_non_exhaustive()
    }
}

impl BrokerSettings {
    /// Creates a broker with these settings that stores its messages in memory.
    ///
    /// # Errors
    ///
    /// Fails if a pattern, policy or limit is invalid.
    pub fn in_memory(self) -> Result<Broker> {
        Ok(Broker(Arc::new(EngineGuard::create_in_memory(self)?)))
    }

    /// Opens a broker on disk with these settings, as [`Broker::open`] does.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`in_memory`](Self::in_memory) and [`Broker::open`].
    pub fn open(self, directory: impl AsRef<Path>) -> Result<Broker> {
        self.open_on_disk(Arc::new(OsDisk::new(directory.as_ref())))
    }

    /// Opens an existing store for a tool that does not know the application's policies.
    ///
    /// No policy or memory limit applies. No message expires, becomes a dead letter or is dropped,
    /// and no duplicate key is removed. The application's broker applies its policies when it next
    /// opens the store. Creating a consumer fails, because the queues may contain expired messages.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`open`](Self::open). If `directory` is missing or empty, it returns
    /// [`StoreError::NotAStore`](crate::StoreError::NotAStore) and creates nothing.
    pub fn open_for_maintenance(self, directory: impl AsRef<Path>) -> Result<Broker> {
        self.open_existing_store(Arc::new(OsDisk::new(directory.as_ref())))
    }

    /// Opens an existing store as [`open_for_maintenance`](Self::open_for_maintenance) does, but
    /// never writes to it. The directory may be read-only, and an older format is not migrated.
    ///
    /// Use it to list, browse or export. **Any change is held in memory and discarded on close.**
    /// Several brokers can inspect a store at once, but not while another broker has it open.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`open_for_maintenance`](Self::open_for_maintenance).
    pub fn open_for_inspection(self, directory: impl AsRef<Path>) -> Result<Broker> {
        let disk = CopyOnWriteDisk::new(OsDisk::read_only(directory.as_ref()));
        self.open_existing_store(Arc::new(disk))
    }

    fn open_existing_store(self, disk: Arc<dyn Disk>) -> Result<Broker> {
        validate_store_exists(disk.clone())?;
        Self { is_maintenance_mode: true, memory_limit: u64::MAX, ..self }.open_on_disk(disk)
    }

    pub(crate) fn open_on_disk(self, disk: Arc<dyn Disk>) -> Result<Broker> {
        Ok(Broker(Arc::new(EngineGuard::open_store(self, disk)?)))
    }
}
