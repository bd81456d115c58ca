//! Moves a local queue's messages to a remote broker whenever that broker is reachable.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use crate::client::backend;
use crate::client::{AckMode, ConnectionFactory, Consumer, Delivery, Producer};
use crate::error::{Error, RemoteError, Result};
use crate::message::{DeliveryMode, Message};
use crate::names::{Destination, MessageId};
use crate::runtime::get_backoff_delay;
use crate::util::sync::thread;

/// The maximum number of messages in one transaction. A failure resets the batch size to 1.
const MAX_BATCH_SIZE: usize = 256;
/// A batch stays in memory until it is confirmed, so its total size is also limited.
const MAX_BATCH_BYTES: usize = 8 << 20;
/// Brokers also reject messages for transient errors, so one rejection is not final.
const MAX_REJECTIONS: u32 = 3;
const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
/// How long a batch stays in flight while the remote broker has no capacity.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);
/// How often an idle forwarder checks whether it has been stopped.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(250);

type ErrorListener = Box<dyn FnMut(&Error) + Send>;

/// Moves messages from a local queue to a remote destination on a background thread. It implements
/// an outbox for a device that is often offline.
///
/// ```no_run
/// use nookmq::{Broker, ConnectionFactory, Forwarder, Queue};
///
/// let local = ConnectionFactory::new(&Broker::in_memory());
/// let remote = ConnectionFactory::from_url("amqps://broker.example")?;
/// let forwarder = Forwarder::builder(&local, Queue::new("outbox")?, &remote, Queue::new("readings")?)
///     .on_error(|error| eprintln!("{error}"))
///     .start()?;
/// # Ok::<(), nookmq::Error>(())
/// ```
///
/// A message is removed from the local queue only after the remote broker has stored it. It is sent
/// as a persistent message with its original timestamp and expiration. Its local id becomes its
/// duplicate key, so the remote broker discards a duplicate after a crash or a lost confirmation.
/// The message's own key applies only to the local queue, because other devices may use the same
/// key. An outage does not count as a delivery attempt.
///
/// A message becomes a local dead letter if the remote broker cannot accept it, because it is too
/// large or has a Unit-of-Order, or has rejected it three times. The forwarder reports that as
/// [`RemoteError::NotForwarded`] and continues with the next message. Messages are sent in
/// transactions, so a rejection does not reorder them.
///
/// Dropping the forwarder stops it in the background. [`stop`](Self::stop) also waits for it.
#[must_use = "dropping a forwarder stops it"]
pub struct Forwarder {
    /// Dropping it stops the thread.
    stop_sender: Sender<()>,
    thread: thread::JoinHandle<()>,
}

/// A builder for a [`Forwarder`]. [`Forwarder::builder`] returns it.
#[must_use]
pub struct ForwarderBuilder {
    local: ConnectionFactory,
    from: Destination,
    remote: ConnectionFactory,
    to: Destination,
    adds_duplicate_keys: bool,
    on_error: ErrorListener,
}

impl Forwarder {
    /// Returns a builder for a forwarder from the queue `from` on the `local` broker to the
    /// destination `to` on the `remote` broker.
    pub fn builder(
        local: &ConnectionFactory,
        from: impl AsRef<Destination>,
        remote: &ConnectionFactory,
        to: impl AsRef<Destination>,
    ) -> ForwarderBuilder {
        let settings = (*remote.settings).clone().send_timeout(SEND_TIMEOUT);
        ForwarderBuilder {
            local: local.clone(),
            from: from.as_ref().clone(),
            remote: remote.clone().with_settings(settings),
            to: to.as_ref().clone(),
            adds_duplicate_keys: true,
            on_error: Box::new(|_| {}),
        }
    }

    /// Stops the forwarder, and blocks until every message in flight is settled or back in the
    /// local queue.
    pub fn stop(self) {
        drop(self.stop_sender);
        // The panic hook has already printed any panic of the error listener.
        let _ = self.thread.join();
    }
}

impl ForwarderBuilder {
    /// Sets a callback that receives each failure before the forwarder backs off and retries, and
    /// an error for each message that becomes a dead letter. The local broker also emits these
    /// errors as events.
    pub fn on_error(self, listener: impl FnMut(&Error) + Send + 'static) -> Self {
        Self { on_error: Box::new(listener), ..self }
    }

    /// Disables the generated duplicate keys, for a broker that rejects them, such as ActiveMQ
    /// Classic.
    ///
    /// A crash or a lost confirmation can then duplicate a message.
    pub fn allow_repeats(self) -> Self {
        Self { adds_duplicate_keys: false, ..self }
    }

    /// Starts the forwarder. It waits for one connection attempt, but the remote broker does not
    /// need to be reachable.
    ///
    /// # Errors
    ///
    /// - [`Error::Unsupported`] if the remote broker is reachable and does not support duplicate keys,
    ///   unless [`allow_repeats`](Self::allow_repeats) is set. If the broker becomes reachable later,
    ///   [`on_error`](Self::on_error) receives this error.
    /// - [`Error::InvalidUrl`] or [`Error::InvalidSettings`] if the remote factory can never connect.
    /// - Any error from creating a consumer for the local queue, or from spawning the thread.
    pub fn start(self) -> Result<Forwarder> {
        let session = self.local.create_session(AckMode::Client)?;
        let producer = match self.connect_producer() {
            Err(
                error @ (Error::Unsupported(_) | Error::InvalidUrl(_) | Error::InvalidSettings(_)),
            ) => return Err(error),
            result => result,
        };
        let (stop_sender, stop_receiver) = crossbeam_channel::bounded(0);
        let task = ForwarderTask {
            outbox: session.create_consumer(&self.from)?,
            options: self,
            stop_receiver,
            retry_count: 0,
            last_rejection: None,
        };
        let thread = thread::Builder::new().name("nookmq-forwarder".to_owned());
        let thread = thread.spawn(|| task.run(producer));
        let thread = thread.map_err(|error| Error::Thread(Arc::new(error)))?;
        Ok(Forwarder { stop_sender, thread })
    }

    fn connect_producer(&self) -> Result<Producer> {
        let session = self.remote.create_session(AckMode::Transacted)?;
        if let backend::BackendSession::Amqp { session: remote, .. } = &session.0.backend {
            if self.adds_duplicate_keys && !remote.supports_duplicate_keys(&self.to) {
                let reason = "the remote broker does not support duplicate keys; set allow_repeats to \
                              forward without them";
                return Err(Error::Unsupported(reason.to_owned()));
            }
            remote.enable_forwarder_mode();
        }
        session.create_producer(&self.to)
    }
}

struct ForwarderTask {
    options: ForwarderBuilder,
    outbox: Consumer,
    stop_receiver: Receiver<()>,
    /// The number of failures since the last successful batch.
    retry_count: u32,
    /// The id of the last rejected message, and its rejection count.
    last_rejection: Option<(Option<MessageId>, u32)>,
}

impl ForwarderTask {
    /// Connects before it receives. No message is then in flight during an outage, so a crash
    /// during the outage counts no delivery attempt.
    fn run(mut self, mut producer: Result<Producer>) {
        while let Err(error) = producer.and_then(|producer| self.forward_until_stopped(&producer)) {
            if self.outbox.0.check_open().is_err() {
                return;
            }
            self.report_error(&error);
            let delay = get_backoff_delay(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY, self.retry_count);
            if self.wait_for_stop(delay) {
                return;
            }
            self.retry_count = self.retry_count.saturating_add(1);
            producer = self.options.connect_producer();
        }
    }

    /// Returns whether the forwarder was stopped within `timeout`.
    fn wait_for_stop(&self, timeout: Duration) -> bool {
        self.stop_receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected)
    }

    fn forward_until_stopped(&mut self, producer: &Producer) -> Result<()> {
        let mut batch_size = 1;
        while !self.wait_for_stop(Duration::ZERO) {
            if let Some(first) = self.outbox.receive_timeout(STOP_POLL_INTERVAL)? {
                let mut batch = vec![first];
                let result = self.commit_batch(&mut batch, batch_size, producer);
                batch_size = match result {
                    Ok(()) => MAX_BATCH_SIZE.min(batch_size * 2),
                    Err(_) => 1,
                };
                self.settle_batch(&batch, result)?;
            }
        }
        Ok(())
    }

    /// Extends `batch` up to `max_size` messages, and commits it to the remote broker.
    ///
    /// Even one message needs a transaction. Outside a transaction, Artemis records the duplicate
    /// key of a message that it rejects, and then accepts and discards every retry.
    fn commit_batch(
        &self,
        batch: &mut Vec<Delivery>,
        max_size: usize,
        producer: &Producer,
    ) -> Result<()> {
        let session = producer.session();
        match self.stage_batch(batch, max_size, producer) {
            Ok(()) => Ok(session.commit()?),
            Err(error) => session.rollback().and(Err(error)),
        }
    }

    fn stage_batch(
        &self,
        batch: &mut Vec<Delivery>,
        max_size: usize,
        producer: &Producer,
    ) -> Result<()> {
        let mut batch_bytes = 0;
        while let Some(last) = batch.last() {
            producer
                .send_with_timestamp(self.create_remote_message(last), last.timestamp_millis())?;
            batch_bytes += last.size();
            if batch.len() == max_size || batch_bytes >= MAX_BATCH_BYTES {
                break;
            }
            let Some(next) = self.outbox.try_receive()? else { break };
            batch.push(next);
        }
        Ok(())
    }

    /// Settles `batch` locally according to the remote `result`. An error makes the caller back
    /// off.
    fn settle_batch(&mut self, batch: &[Delivery], result: Result<()>) -> Result<()> {
        match (batch, result) {
            ([.., last], Ok(())) | ([last], Err(Error::Remote(RemoteError::Duplicate))) => {
                // Only success resets the backoff, which throttles a broker that always rejects.
                self.retry_count = 0;
                // In `Client` mode, one acknowledgement settles the entire batch.
                last.acknowledge()
            }
            ([delivery], Err(error)) if self.is_permanent_failure(delivery, &error) => {
                delivery.dead_letter(error.to_string())?;
                let error = RemoteError::NotForwarded {
                    from: self.options.from.clone(),
                    id: delivery.id(),
                    cause: Box::new(error),
                };
                self.report_error(&error.into());
                Ok(())
            }
            (_, result) => {
                // Continue after an error, or the next acknowledgement would settle the rest.
                let released = batch.iter().map(Delivery::release);
                released.fold(Ok(()), Result::and)?;
                match result {
                    // Smaller batches will identify the message that caused the error.
                    Err(error) if batch.len() > 1 && may_be_caused_by_one_message(&error) => Ok(()),
                    result => result,
                }
            }
        }
    }

    fn report_error(&mut self, error: &Error) {
        self.outbox.0.session.connection.report_error(error);
        (self.options.on_error)(error);
    }

    fn create_remote_message(&self, local: &Message) -> Message {
        // Modifying a received message also removes its own duplicate key.
        let mut message = local.clone().with_delivery_mode(DeliveryMode::Persistent);
        if local.expiration_millis() != 0 {
            let time_to_live = local.expiration_millis() - local.timestamp_millis();
            message = message.with_time_to_live(Duration::from_millis(time_to_live));
        }
        match local.id() {
            // The id is unique across devices and identical for every attempt, even after a restart.
            Some(id) if self.options.adds_duplicate_keys => {
                message.with_duplicate_key(id.to_string())
            }
            _ => message,
        }
    }

    /// Whether `message` itself causes `error`, so that retrying it would block the queue forever.
    fn is_permanent_failure(&mut self, message: &Message, error: &Error) -> bool {
        match error {
            Error::LimitExceeded { .. } | Error::NeverFits(_) => true,
            Error::Unsupported(_) => {
                message.unit_of_order().is_some()
                    || !message.content_type().is_none_or(str::is_ascii)
            }
            Error::Remote(RemoteError::Rejected(_)) => {
                let previous = self.last_rejection.take().filter(|(id, _)| *id == message.id());
                let count = previous.map_or(1, |(_, count)| count + 1);
                self.last_rejection = (count < MAX_REJECTIONS).then(|| (message.id(), count));
                self.last_rejection.is_none()
            }
            _ => false,
        }
    }
}

fn may_be_caused_by_one_message(error: &Error) -> bool {
    matches!(
        error,
        Error::LimitExceeded { .. }
            | Error::NeverFits(_)
            | Error::Unsupported(_)
            | Error::Remote(RemoteError::Rejected(_) | RemoteError::Duplicate)
    )
}

impl fmt::Debug for Forwarder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forwarder").finish_non_exhaustive()
    }
}

impl fmt::Debug for ForwarderBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForwarderBuilder")
            .field("from", &self.from)
            .field("to", &self.to)
            .finish_non_exhaustive()
    }
}
