//! Runs each operation on a real broker and on the reference broker, and panics if they differ.

use std::time::{Duration, Instant};

use super::adapter::{self, ObservedMessage, format_unit_name, map_expected_error, to_system_time};
use super::durability::DurabilityLevel;
use super::history::{
    AdminOperation, CONNECTION_COUNT, CONSUMER_COUNT, ConsumerSource, Filter, MessageSpec,
    ModelConfig, ModelDisposition, ModelSubscriptionKind, Operation, PATTERNS, QUEUES, Restart,
    SESSION_COUNT, SendTarget, TOPICS,
};
use super::metrics;
use super::queue::{EntryStatus, ModelEntry, ModelMessage, ModelSubscription};
use super::reference::{DEAD_LETTER_REASON, ExpectedError, ReferenceBroker, create_queue_name};
use super::sessions::{ModelDelivery, ModelSession};
use crate::store::SimulatedDisk;
use crate::{
    AckMode, Broker, Browser, CommitError, Connection, ConnectionFactory, Consumer, Delivery,
    Destination, FactorySettings, ManualClock, MessageId, Queue, QueueName, Result, Session,
    SubscriptionName, Topic,
};

const DEAD_LETTER_QUEUES: [&str; 4] = ["DLQ.q0", "DLQ.q1", "DLQ", "DLQ.subscription.c0.s0"];
/// Only a failing history reaches this timeout.
const TEST_TIMEOUT: Duration = Duration::from_secs(5);

struct ConnectionFixture {
    connection: Connection,
    temporary: Destination,
    is_started: bool,
}

struct ConsumerFixture {
    consumer: Consumer,
    session: usize,
    /// The queue index and consumer index in the reference broker.
    address: (usize, usize),
}

pub(super) struct ModelDriver {
    clock: ManualClock,
    disk: SimulatedDisk,
    broker: Broker,
    connections: Vec<ConnectionFixture>,
    sessions: Vec<Session>,
    consumers: [Option<ConsumerFixture>; CONSUMER_COUNT],
    /// The operation that last opened each consumer, which is repeated after a restart.
    open_operations: [Option<Operation>; CONSUMER_COUNT],
    deliveries: Vec<(Delivery, ModelDelivery)>,
    /// Indexed by serial number. `None` for a failed send.
    ids: Vec<Option<MessageId>>,
    reference: ReferenceBroker,
    expected_sessions: Vec<ModelSession>,
    /// A crash or power loss left two indistinguishable outcomes, so the rest of the history is skipped.
    is_indeterminate: bool,
    /// A crash may have lost the records that decide whether a last value can be redriven.
    has_unknown_dead_values: bool,
    pub received: u64,
}

fn format_client_id(session: usize) -> String {
    format!("c{}", session % CONNECTION_COUNT)
}

fn create_subscription_name(session: usize, name: u8) -> SubscriptionName {
    SubscriptionName { client_id: Some(format_client_id(session)), name: format!("s{name}") }
}

impl ModelDriver {
    pub(super) fn new(config: &ModelConfig) -> Result<Self> {
        let (clock, disk, unix_millis) = (ManualClock::new(), SimulatedDisk::new(), 1 << 40);
        clock.set(to_system_time(unix_millis));
        let mut driver = Self {
            broker: adapter::open_broker(config, &clock, &disk),
            clock,
            disk,
            connections: Vec::new(),
            sessions: Vec::new(),
            consumers: Default::default(),
            open_operations: Default::default(),
            deliveries: Vec::new(),
            ids: Vec::new(),
            reference: ReferenceBroker::new(config.clone(), unix_millis),
            expected_sessions: Vec::new(),
            is_indeterminate: false,
            has_unknown_dead_values: false,
            received: 0,
        };
        driver.connect_all()?;
        Ok(driver)
    }

    fn connect(&mut self, index: usize) -> Result<ConnectionFixture> {
        let factory = ConnectionFactory::new(&self.broker)
            .with_settings(FactorySettings::new().send_timeout(Duration::ZERO));
        let connection = factory.create_connection_with_client_id(format_client_id(index))?;
        connection.start()?;
        let temporary = connection.create_session(AckMode::Auto)?.create_temporary_queue()?;
        self.reference.create_queue((&temporary).into(), None);
        Ok(ConnectionFixture { connection, temporary, is_started: true })
    }

    fn connect_all(&mut self) -> Result<()> {
        self.connections =
            (0..CONNECTION_COUNT).map(|index| self.connect(index)).collect::<Result<_>>()?;
        let modes = self.reference.config.modes;
        self.sessions = (0..SESSION_COUNT)
            .map(|index| {
                self.connections[index % CONNECTION_COUNT].connection.create_session(modes[index])
            })
            .collect::<Result<_>>()?;
        self.expected_sessions =
            modes.map(|mode| ModelSession::new(&mut self.reference, mode)).into();
        Ok(())
    }

    /// Before a receive, timers are not fired, which simulates a late timer thread. With a store
    /// they always fire, because the reference broker must know the order of the log.
    pub(super) fn run_operation(
        &mut self,
        operation: Operation,
        next: Option<&Operation>,
    ) -> Result<()> {
        if !self.is_indeterminate {
            self.execute_operation(operation)?;
            self.process_deadlines(
                self.is_on_disk() || !matches!(next, Some(Operation::Receive(_))),
            );
        }
        Ok(())
    }

    fn process_deadlines(&mut self, should_fire_timers: bool) {
        self.reference.process_deadlines();
        if std::mem::take(&mut self.reference.has_new_dead_letters) && !self.is_indeterminate {
            let started = Instant::now();
            self.clock.advance(Duration::ZERO);
            while self.reference.config.cache_size.is_some()
                && let Err(difference) = metrics::compare_metrics(&self.broker, &self.reference)
            {
                assert!(started.elapsed() < TEST_TIMEOUT, "after a dead letter: {difference}");
                std::thread::yield_now();
            }
        }
        if should_fire_timers {
            self.clock.advance(Duration::ZERO);
        }
    }

    fn execute_operation(&mut self, operation: Operation) -> Result<()> {
        match operation {
            Operation::Send { session, to, spec, by_producer } => {
                self.send_message(session, to, spec, by_producer)?
            }
            Operation::Open { consumer, session, source, filter, exclusive } => {
                self.drop_consumer(consumer);
                self.open_operations[consumer] = Some(operation);
                self.consumers[consumer] =
                    self.open_consumer(session, source, filter, exclusive)?;
            }
            Operation::Close(consumer) => {
                self.consumers[consumer]
                    .as_ref()
                    .map_or(Ok(()), |fixture| fixture.consumer.close())?;
                self.drop_consumer(consumer);
            }
            Operation::Receive(consumer) => self.receive_message(consumer)?,
            Operation::Settle(offset, disposition) => self.settle_delivery(offset, disposition),
            Operation::Commit(session) if self.is_transacted(session) => {
                self.sessions[session].commit()?;
                self.expected_sessions[session].commit(&mut self.reference);
            }
            Operation::RollBack(session) => {
                let session_handle = &self.sessions[session];
                if self.is_transacted(session) {
                    session_handle.rollback()?
                } else {
                    session_handle.recover()?
                }
                self.expected_sessions[session].roll_back(&mut self.reference);
            }
            Operation::ReplaceSession(session, mode) => {
                self.sessions[session].close()?;
                self.record_session_closed(session);
                self.reopen_session(session, mode)?;
            }
            Operation::Reconnect(index) => {
                self.disconnect(index)?;
                self.connections[index] = self.connect(index)?;
                for session in [index, index + CONNECTION_COUNT] {
                    self.reopen_session(session, self.sessions[session].ack_mode())?;
                }
            }
            Operation::SetRunning(index, running) => {
                let fixture = &mut self.connections[index];
                if running {
                    fixture.connection.start()?
                } else {
                    fixture.connection.stop()?
                }
                fixture.is_started = running;
            }
            Operation::Unsubscribe { session, name } => {
                let name = create_subscription_name(session, name);
                let actual = map_expected_error(self.sessions[session].unsubscribe(&name.name));
                let queue = self
                    .reference
                    .find_queue(&QueueName::Durable(name))
                    .ok_or(ExpectedError::NotFound);
                assert_eq!(actual, queue.and_then(|queue| self.reference.delete_queue(queue)));
            }
            Operation::Browse { session, queue, filter } => {
                let browser = self.sessions[session].create_browser_with_selector(
                    Queue::new(QUEUES[queue])?,
                    filter.as_selector(),
                )?;
                let queue = self.find_or_create_queue(QUEUES[queue]);
                self.check_browser(browser, queue, filter, |entry| {
                    !matches!(entry.status, EntryStatus::Delayed(_))
                })?;
            }
            Operation::Admin(queue_offset, admin) => {
                self.execute_admin_operation(queue_offset, admin)?
            }
            Operation::AdvanceClock(millis) => {
                self.clock.advance(Duration::from_millis(millis));
                self.reference.unix_millis += millis;
                self.reference.monotonic_millis += millis;
            }
            Operation::ShiftWallClock(millis) => {
                self.reference.unix_millis =
                    self.reference.unix_millis.saturating_add_signed(millis);
                self.clock.set(to_system_time(self.reference.unix_millis));
                self.reference.check_clock_step();
            }
            Operation::CheckMetrics => self.check_metrics(),
            Operation::Restart(restart) if self.is_on_disk() => self.restart(restart, None)?,
            Operation::CommitWithPowerLoss { session, disk_operation_count, seed }
                if self.is_on_disk() =>
            {
                let mut sessions =
                    (session..session + SESSION_COUNT).map(|session| session % SESSION_COUNT);
                if let Some(session) = sessions.find(|session| self.is_transacted(*session)) {
                    self.commit_with_power_loss(session, disk_operation_count, seed)?;
                }
            }
            Operation::Commit(_)
            | Operation::Restart(_)
            | Operation::CommitWithPowerLoss { .. } => {}
        }
        Ok(())
    }

    fn is_on_disk(&self) -> bool {
        self.reference.config.cache_size.is_some()
    }

    fn is_transacted(&self, session: usize) -> bool {
        self.expected_sessions[session].mode == AckMode::Transacted
    }

    fn find_or_create_queue(&mut self, queue: &str) -> usize {
        self.reference
            .find_or_create_queue(&create_queue_name(queue))
            .expect("a non-temporary queue is created on first use")
    }

    fn check_metrics(&self) {
        metrics::compare_metrics(&self.broker, &self.reference)
            .unwrap_or_else(|difference| panic!("{difference}"));
    }

    fn check_browser(
        &self,
        browser: Browser,
        queue: usize,
        filter: Filter,
        is_listed: fn(&&ModelEntry) -> bool,
    ) -> Result<()> {
        let actual = browser
            .map(|message| Ok(ObservedMessage::from(&message?)))
            .collect::<Result<Vec<_>>>()?;
        let expected =
            self.reference.queues[queue].list_waiting_entries(filter).into_iter().filter(is_listed);
        assert_eq!(actual, expected.map(ObservedMessage::from_entry).collect::<Vec<_>>());
        Ok(())
    }

    fn send_message(
        &mut self,
        session: usize,
        to: SendTarget,
        spec: MessageSpec,
        by_producer: bool,
    ) -> Result<()> {
        let message = adapter::create_message(self.ids.len(), &spec);
        let model_message = ModelMessage {
            serial: self.ids.len(),
            spec,
            size: adapter::get_sent_size(&message, self.expected_sessions[session].mode),
            sent_at: self.reference.unix_millis,
            dead_letter: None,
            origin_unit_sequence: 0,
            origin_subscription: None,
        };
        let destination: Destination = match to {
            SendTarget::Queue(queue) => Queue::new(QUEUES[queue])?.into(),
            SendTarget::Topic(topic) => Topic::new(TOPICS[topic])?.into(),
            SendTarget::Temporary(fixture) => self.connections[fixture].temporary.clone(),
        };
        let matched_queues = match to {
            SendTarget::Topic(topic) => {
                self.reference.find_matching_subscriptions(TOPICS[topic], session, &model_message)
            }
            _ => Vec::from_iter(self.reference.find_or_create_queue(&(&destination).into())),
        };
        let session_handle = &self.sessions[session];
        let sent = map_expected_error(if by_producer {
            session_handle.create_producer(&destination)?.try_send(message)
        } else {
            session_handle.send(&destination, message)
        });
        self.ids.push(sent.clone().ok());
        assert_eq!(
            sent.map(drop),
            self.expected_sessions[session].send_message(
                &mut self.reference,
                &matched_queues,
                &model_message
            )
        );
        // A group may count as idle until its queue drains the ingress buffer, which `stats`
        // forces.
        let evicts_idle_groups =
            |queue: &usize| self.reference.queues[*queue].policy.max_idle_groups <= 1;
        if spec.group.is_some() && matched_queues.iter().any(evicts_idle_groups) {
            self.broker.stats()?;
        }
        Ok(())
    }

    fn open_consumer(
        &mut self,
        session: usize,
        source: ConsumerSource,
        mut filter: Filter,
        exclusive: bool,
    ) -> Result<Option<ConsumerFixture>> {
        let destination: Destination = match source {
            ConsumerSource::Queue(queue) => Queue::new(QUEUES[queue])?.into(),
            ConsumerSource::DeadLetters(queue) => Queue::new(DEAD_LETTER_QUEUES[queue])?.into(),
            ConsumerSource::Temporary => {
                self.connections[session % CONNECTION_COUNT].temporary.clone()
            }
            ConsumerSource::Topic { pattern, .. } => Topic::new(PATTERNS[pattern])?.into(),
        };
        let mut builder =
            self.sessions[session].consumer(&destination).selector(filter.as_selector());
        builder = if exclusive { builder.exclusive() } else { builder };
        let (created, queue) =
            if let ConsumerSource::Topic { pattern, kind, name, no_local } = source {
                let name = create_subscription_name(session, name);
                builder = if no_local { builder.no_local() } else { builder };
                let created = map_expected_error(
                    match kind {
                        ModelSubscriptionKind::NonDurable => builder,
                        ModelSubscriptionKind::Durable => builder.durable(&name.name),
                        ModelSubscriptionKind::Shared => builder.shared(&name.name),
                        ModelSubscriptionKind::SharedDurable => builder.shared_durable(&name.name),
                    }
                    .create(),
                );
                let name = match kind {
                    ModelSubscriptionKind::NonDurable => created
                        .as_ref()
                        .ok()
                        .and_then(Consumer::queue_name)
                        .expect("a non-durable subscription cannot conflict")
                        .clone(),
                    ModelSubscriptionKind::Shared => QueueName::Shared(name),
                    ModelSubscriptionKind::Durable | ModelSubscriptionKind::SharedDurable => {
                        QueueName::Durable(name)
                    }
                };
                let subscription = ModelSubscription {
                    pattern: PATTERNS[pattern],
                    filter: std::mem::replace(&mut filter, Filter::All),
                    ignored_connection: no_local.then_some(session % CONNECTION_COUNT),
                    shared: matches!(
                        kind,
                        ModelSubscriptionKind::Shared | ModelSubscriptionKind::SharedDurable
                    ),
                };
                (created, self.reference.subscribe(name, subscription))
            } else {
                (
                    map_expected_error(builder.create()),
                    self.reference
                        .find_or_create_queue(&(&destination).into())
                        .ok_or(ExpectedError::NotFound),
                )
            };
        assert_eq!(created.as_ref().err(), queue.as_ref().err());
        Ok(created.ok().zip(queue.ok()).map(|(consumer, queue)| {
            let index = self.reference.queues[queue]
                .add_consumer(self.expected_sessions[session].create_consumer(filter, exclusive));
            ConsumerFixture { consumer, session, address: (queue, index) }
        }))
    }

    fn drop_consumer(&mut self, consumer: usize) {
        if let Some(fixture) = self.consumers[consumer].take() {
            self.reference.close_consumer(fixture.address);
        }
    }

    /// Receives on the first open consumer at or after `start_index`, wrapping around.
    fn receive_message(&mut self, start_index: usize) -> Result<()> {
        let Some(fixture) =
            self.consumers.iter().cycle().skip(start_index).take(CONSUMER_COUNT).flatten().next()
        else {
            return Ok(());
        };
        let actual = fixture.consumer.try_receive()?;
        let is_started = self.connections[fixture.session % CONNECTION_COUNT].is_started;
        let expected = self.expected_sessions[fixture.session].receive_message(
            &mut self.reference,
            fixture.address,
            is_started,
        );
        assert_eq!(
            actual.as_deref().map(ObservedMessage::from),
            expected.as_ref().map(|(entry, _)| ObservedMessage::from_entry(entry))
        );
        self.received += u64::from(actual.is_some());
        self.deliveries.extend(actual.zip(expected.map(|(_, model_delivery)| model_delivery)));
        Ok(())
    }

    fn settle_delivery(&mut self, offset: usize, disposition: ModelDisposition) {
        let Some(index) = self.deliveries.len().checked_sub(offset + 1) else {
            return;
        };
        let (delivery, model_delivery) = &mut self.deliveries[index];
        let expected = model_delivery.apply_disposition(
            &mut self.reference,
            &mut self.expected_sessions,
            disposition,
        );
        let actual = match disposition {
            ModelDisposition::Acknowledge => delivery.acknowledge(),
            ModelDisposition::RetryAfter(delay_millis) => {
                delivery.retry_after(Duration::from_millis(delay_millis))
            }
            ModelDisposition::Release => delivery.release(),
            ModelDisposition::Reject => delivery.dead_letter(DEAD_LETTER_REASON),
            ModelDisposition::Fail => return drop(self.deliveries.remove(index)),
        };
        assert_eq!(map_expected_error(actual), expected);
    }

    fn record_session_closed(&mut self, session: usize) {
        for consumer in 0..CONSUMER_COUNT {
            if self.consumers[consumer].as_ref().is_some_and(|fixture| fixture.session == session) {
                self.drop_consumer(consumer);
            }
        }
        self.expected_sessions[session].close(&mut self.reference);
    }

    fn reopen_session(&mut self, session: usize, mode: AckMode) -> Result<()> {
        self.sessions[session] =
            self.connections[session % CONNECTION_COUNT].connection.create_session(mode)?;
        self.expected_sessions[session] = ModelSession::new(&mut self.reference, mode);
        Ok(())
    }

    /// The order in which a connection closes its sessions is unspecified, so close one session
    /// first.
    fn disconnect(&mut self, index: usize) -> Result<()> {
        self.sessions[index + CONNECTION_COUNT].close()?;
        self.record_session_closed(index + CONNECTION_COUNT);
        self.process_deadlines(true);
        self.connections[index].connection.close()?;
        self.record_session_closed(index);
        let temporary = self.reference.find_queue(&(&self.connections[index].temporary).into());
        self.reference.terminate_queue(
            temporary.expect("a temporary queue exists until its connection closes"),
        );
        Ok(())
    }

    /// Checks the remaining messages, and that no state remains after all queues are deleted.
    pub(super) fn check_final_state(&mut self) -> Result<()> {
        if self.is_indeterminate {
            return Ok(());
        }
        self.check_metrics();
        for index in 0..CONNECTION_COUNT {
            self.disconnect(index)?;
            self.process_deadlines(true);
        }
        self.check_metrics();
        for (index, queue) in
            self.reference.queues.iter().enumerate().filter(|(_, queue)| !queue.is_terminated)
        {
            self.check_browser(self.broker.browse(&queue.name, "")?, index, Filter::All, |_| true)?;
            self.broker.delete(&queue.name)?;
        }
        let remaining = self.broker.stats()?.queues;
        assert!(remaining.is_empty(), "queues remain after deletion: {remaining:?}");
        self.broker.close()?;
        if self.is_on_disk() {
            assert_eq!(
                adapter::read_store_snapshot(&self.disk.clone_after_power_loss(0))?,
                Default::default()
            );
        }
        Ok(())
    }
}

/// Administration.
impl ModelDriver {
    fn execute_admin_operation(
        &mut self,
        queue_offset: usize,
        admin: AdminOperation,
    ) -> Result<()> {
        let is_applicable = |name: &QueueName| match (admin, name) {
            (AdminOperation::Redrive(_), name) => name.to_string().contains("DLQ"),
            (AdminOperation::Delete, QueueName::Queue(queue)) => !queue.is_temporary(),
            (AdminOperation::Delete, name) => matches!(name, QueueName::Durable(_)),
            (_, name) => {
                !matches!(name, QueueName::Queue(queue) if queue.is_temporary() && queue_offset < 48)
            }
        };
        let (broker, reference) = (&self.broker, &mut self.reference);
        let queues = reference
            .queues
            .iter()
            .enumerate()
            .filter(|(_, queue)| !queue.is_terminated && is_applicable(&queue.name));
        let Some((queue, name)) =
            queues.cycle().nth(queue_offset).map(|(index, queue)| (index, queue.name.clone()))
        else {
            return Ok(());
        };
        match admin {
            AdminOperation::Browse(filter) => {
                return self.check_browser(
                    broker.browse(name, filter.as_selector())?,
                    queue,
                    filter,
                    |_| true,
                );
            }
            AdminOperation::Delete => {
                assert_eq!(map_expected_error(broker.delete(name)), reference.delete_queue(queue))
            }
            AdminOperation::Pause(paused) => {
                if paused {
                    broker.pause(name)?
                } else {
                    broker.resume(name)?
                }
                reference.queues[queue].paused = paused;
                reference.durability.flush_log(DurabilityLevel::Synced);
            }
            AdminOperation::Redrive(_) if self.has_unknown_dead_values => {}
            AdminOperation::Redrive(filter) => {
                let redriven = broker.redrive(name, filter.as_selector())?;
                assert_eq!((redriven.moved, redriven.left), reference.redrive(queue, filter));
            }
            AdminOperation::Purge => {
                assert_eq!(broker.purge(name)?, reference.discard_entries(queue, |_| true));
                reference.durability.flush_log(DurabilityLevel::Synced);
            }
            AdminOperation::ResumeUnit(unit) => {
                assert_eq!(
                    broker.resume_unit(name, format_unit_name(unit))?,
                    reference.resume_unit(queue, unit)
                );
                reference.durability.flush_log(DurabilityLevel::Synced);
            }
            AdminOperation::CancelDelayed(offset) => {
                if let Some((serial, Some(id))) = self.ids.iter().enumerate().nth_back(offset) {
                    let is_target = |entry: &ModelEntry| {
                        entry.message.serial == serial
                            && matches!(entry.status, EntryStatus::Delayed(_))
                    };
                    let is_cancelled = reference.discard_entries(queue, is_target) > 0;
                    assert_eq!(broker.cancel_delayed(name, id)?, is_cancelled);
                    reference.durability.flush_log(if is_cancelled {
                        DurabilityLevel::Synced
                    } else {
                        DurabilityLevel::Lazy
                    });
                }
            }
        }
        Ok(())
    }
}

/// Restarts, crashes and power loss.
impl ModelDriver {
    fn commit_with_power_loss(
        &mut self,
        session: usize,
        disk_operation_count: u64,
        seed: u64,
    ) -> Result<()> {
        self.disk.inject_power_loss_at(self.disk.operation_count() + disk_operation_count);
        let mut committed = self.reference.clone();
        self.expected_sessions[session].commit(&mut committed);
        let mut alternative = None;
        match self.sessions[session].commit() {
            Ok(()) => self.reference = committed,
            Err(CommitError::RolledBack(_)) => {}
            Err(_) => alternative = Some(committed),
        }
        self.restart(Restart::PowerLoss(seed), alternative)
    }

    /// The recovered store must match either the reference broker or `alternative` completely.
    fn restart(&mut self, restart: Restart, alternative: Option<ReferenceBroker>) -> Result<()> {
        self.disk = match restart {
            Restart::Clean => self.broker.close().map(|()| self.disk.clone_after_power_loss(0))?,
            Restart::Crash => SimulatedDisk::with_files(self.disk.snapshot_files()),
            Restart::PowerLoss(seed) => self.disk.clone_after_power_loss(seed),
        };
        // Closing fails after a power loss.
        let _ = self.broker.close();
        self.deliveries.clear();
        self.consumers = Default::default();

        let snapshot = adapter::read_store_snapshot(&self.disk)?;
        let adopted = self.reference.durability.adopt_snapshot(restart, snapshot.clone());
        let alternative = alternative.and_then(|mut other| {
            other.durability.adopt_snapshot(restart, snapshot).is_ok().then_some(other)
        });
        match (adopted, alternative) {
            (Ok(()), Some(other)) => {
                let mut pairs = other.queues.iter().zip(&self.reference.queues);
                self.is_indeterminate = pairs.any(|(one, other)| one.keys != other.keys);
            }
            (Ok(()), None) => {}
            (Err(_), Some(other)) => self.reference = other,
            (Err(difference), None) => panic!("after {restart:?}: {difference}"),
        }
        if !matches!(restart, Restart::Clean) {
            let ReferenceBroker { queues, durability, .. } = &self.reference;
            self.has_unknown_dead_values |= (queues.iter()).any(|queue| {
                queue.policy.last_value && self.reference.has_dead_letters_from(&queue.name)
            });
            // A non-persistent send does not sync the record of what it supersedes.
            self.is_indeterminate |= durability.records.iter().any(|record| {
                record.is_superseded_by_stored == Some(false) && record.get_latest_state().is_some()
            });
        }
        self.reference.restart();
        self.broker = adapter::open_broker(&self.reference.config, &self.clock, &self.disk);
        self.connect_all()?;
        self.process_deadlines(true);
        self.open_operations
            .into_iter()
            .flatten()
            .try_for_each(|open_operation| self.run_operation(open_operation, None))
    }
}
