use std::fmt;
use std::sync::Arc;

use super::worker::Worker;
use super::{Job, Outcome, WorkerPool};
use crate::client::connection::ErrorListener;
use crate::client::consumer::spawn_thread;
use crate::client::{AckMode, ConnectionFactory, HandlerError};
use crate::error::{Error, Result};
use crate::names::Destination;
use crate::patterns::decoding::Decoder;
use crate::runtime::{Caller, block_on};

const MAX_CONCURRENCY: usize = 65_536;

/// The future of one worker, which an executor must run. [`WorkerPoolBuilder::start_tasks`] creates
/// it.
#[cfg(feature = "async")]
pub type WorkerTask = std::pin::Pin<Box<dyn Future<Output = ()> + Send>>;

/// A builder for a [`WorkerPool`]. [`ConnectionFactory::workers`] returns it.
#[must_use = "call `start` to run the pool"]
pub struct WorkerPoolBuilder<T = ()> {
    options: PoolOptions,
    decoder: Decoder<T>,
}

struct PoolOptions {
    factory: ConnectionFactory,
    destination: Destination,
    concurrency: usize,
    ack_mode: AckMode,
    selector: String,
    durable_name: Option<String>,
    on_error: Option<ErrorListener>,
}

impl ConnectionFactory {
    /// Returns a builder for a [`WorkerPool`] that consumes from a queue, or from one shared
    /// subscription to a topic. The pool has its own connection, without a client id.
    pub fn workers(&self, destination: impl AsRef<Destination>) -> WorkerPoolBuilder {
        let options = PoolOptions {
            factory: self.clone(),
            destination: destination.as_ref().clone(),
            concurrency: 1,
            ack_mode: AckMode::Individual,
            selector: String::new(),
            durable_name: None,
            on_error: None,
        };
        WorkerPoolBuilder { options, decoder: |_| Ok(()) }
    }
}

impl<T: Send + 'static> WorkerPoolBuilder<T> {
    /// Sets the number of jobs that run concurrently, from 1 to 65,536. The default is 1.
    pub fn concurrency(mut self, workers: usize) -> Self {
        self.options.concurrency = workers;
        self
    }

    /// Runs each job in a transaction. [`Outcome::Done`] commits the job's [sends](Job::send)
    /// atomically with its acknowledgement, and any other result discards the sends.
    pub fn transacted(mut self) -> Self {
        self.options.ack_mode = AckMode::Transacted;
        self
    }

    /// Processes only the messages that match `selector`. [`Selector`](crate::Selector) describes
    /// the syntax.
    pub fn selector(mut self, selector: impl AsRef<str>) -> Self {
        self.options.selector = selector.as_ref().to_owned();
        self
    }

    /// Consumes a topic through the shared durable subscription `name`. Without this option, the
    /// subscription and its remaining messages are deleted when the pool stops.
    ///
    /// As with [`ConsumerBuilder::durable`](crate::ConsumerBuilder::durable), a subscription that
    /// exists with a different topic or selector is recreated, and its messages are discarded.
    pub fn durable(mut self, name: impl Into<String>) -> Self {
        self.options.durable_name = Some(name.into());
        self
    }

    /// Sets the callback for handler failures and broker errors, as
    /// [`Connection::set_error_listener`](crate::Connection::set_error_listener) does.
    pub fn on_error(mut self, listener: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.options.on_error = Some(Arc::new(listener));
        self
    }

    /// Decodes each body from JSON, and provides it as [`Job::value`]. A message that does not
    /// decode becomes a dead letter with the decoder's error as the reason, and the handler is not
    /// called.
    #[cfg(feature = "serde")]
    pub fn typed<U: serde::de::DeserializeOwned>(self) -> WorkerPoolBuilder<U> {
        WorkerPoolBuilder { options: self.options, decoder: |message| message.decode_json() }
    }

    /// Starts the pool with one thread for each worker.
    ///
    /// # Errors
    ///
    /// Fails if the broker is closed or unreachable, an option is invalid, or a thread cannot be
    /// spawned.
    pub fn start(
        self,
        handler: impl Fn(Job<T>) -> Result<Outcome, HandlerError> + Send + Sync + 'static,
    ) -> Result<WorkerPool> {
        let (pool, workers) =
            self.create_workers(Caller::Thread, move |job| std::future::ready(handler(job)))?;
        for worker in workers {
            spawn_thread("nookmq-worker", move || block_on(worker.run()))?;
        }
        Ok(pool)
    }

    /// Starts the pool with one async task for each worker, on any runtime.
    ///
    /// `spawn` is called once for each worker, and can be `tokio::spawn`. Its return values are
    /// retained until the pool is drained or dropped. If a worker's task is cancelled, its running
    /// job is interrupted as by [`WorkerPool::drain`].
    ///
    /// This call blocks while it connects to a remote broker or stores a new durable subscription.
    ///
    /// # Errors
    ///
    /// Fails if the broker is closed or unreachable, or if an option is invalid.
    #[cfg(feature = "async")]
    pub fn start_tasks<H: Send + 'static, F>(
        self,
        mut spawn: impl FnMut(WorkerTask) -> H,
        handler: impl Fn(Job<T>) -> F + Send + Sync + 'static,
    ) -> Result<WorkerPool>
    where
        F: Future<Output = Result<Outcome, HandlerError>> + Send + 'static,
    {
        let (mut pool, workers) = self.create_workers(Caller::Task, handler)?;
        let tasks = workers.into_iter().map(|worker| spawn(Box::pin(worker.run())));
        pool.retain_task_handles(tasks.collect::<Vec<_>>());
        Ok(pool)
    }

    fn create_workers<H>(
        self,
        caller: Caller,
        handler: H,
    ) -> Result<(WorkerPool, Vec<Worker<T, H>>)> {
        let (options, handler) = (self.options, Arc::new(handler));
        if !(1..=MAX_CONCURRENCY).contains(&options.concurrency) {
            return Err(Error::InvalidSettings(format!(
                "concurrency must be from 1 to {MAX_CONCURRENCY}, got {}",
                options.concurrency
            )));
        }
        let connection = options.factory.open_connection(None)?;
        connection.0.set_error_listener(options.on_error);
        let mut pool = WorkerPool::new(connection.clone());
        let subscription_name = format!("workers-{}", uuid::Uuid::new_v4());
        let workers = (0..options.concurrency).map(|_| {
            let session = connection.create_session(options.ack_mode)?;
            let consumer = session.consumer(&options.destination).selector(&options.selector);
            let consumer = match &options.durable_name {
                Some(name) => consumer.shared_durable(name),
                None if options.destination.is_topic() => consumer.shared(&subscription_name),
                None => consumer,
            };
            let consumer = consumer.pooled().create()?.0;
            Ok(Worker {
                guard: pool.register_worker(&session.0),
                consumer,
                handler: handler.clone(),
                decoder: self.decoder,
                caller,
            })
        });
        let workers = workers.collect::<Result<_>>()?;
        connection.start()?;
        Ok((pool, workers))
    }
}

impl<T> fmt::Debug for WorkerPoolBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerPoolBuilder")
            .field("destination", &self.options.destination)
            .field("concurrency", &self.options.concurrency)
            .finish_non_exhaustive()
    }
}
