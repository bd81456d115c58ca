//! Runs each operation on a real broker, and panics if an invariant does not hold afterwards.

use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::history::{FaultConfig, FaultOperation, MAX_PADDING_BYTES, MAX_WAIT_MILLIS};
use super::tracker::{MessageStatus, MessageTracker, Observation, TrackedMessage};
use crate::store::SimulatedDisk;
use crate::tests::model::adapter::{create_message, create_policy, parse_serial, to_system_time};
use crate::tests::model::history::{MessageSpec, ModelDisposition, Restart};
use crate::tests::model::reference::create_queue_name;
use crate::{
    AckMode, Broker, ConnectionFactory, Consumer, Delivery, Error, FactorySettings, ManualClock,
    Policy, Queue, QueueStats, Result, Session, StoreError,
};

const QUEUES: [&str; 4] = ["q0", "q1", "DLQ.q0", "DLQ.q1"];
/// The time that a background commit may take to restore the invariants.
const TEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A transaction that is larger than the space reserve may stop a store whose disk is full.
const MAX_TRANSACTION_SENDS: usize = 2;
const SEGMENT_SIZE: u64 = 16 << 10;
/// A full disk still has the space that an empty store needs.
const MIN_DISK_CAPACITY: u64 = 6 * SEGMENT_SIZE;
const REASON_BYTES: usize = 4000;

/// An open broker. Index 0 is the session that acknowledges individually, and 1 is the transacted one.
struct BrokerFixture {
    broker: Broker,
    sessions: Vec<Session>,
    /// Indexed by session, then by queue.
    consumers: Vec<Vec<Consumer>>,
    deliveries: [Vec<Delivery>; 2],
    uncommitted_serials: Vec<usize>,
}

impl BrokerFixture {
    fn open(config: &FaultConfig, clock: &ManualClock, disk: &SimulatedDisk) -> Result<Self> {
        let mut settings = Broker::builder().clock(clock).policy(
            "DLQ.>",
            Policy::new().max_messages(config.max_dead_letters.unwrap_or(u64::MAX)),
        );
        for (name, policy) in QUEUES.into_iter().zip(config.policies) {
            let memory_limit = config.queue_memory_limit.unwrap_or(u64::MAX);
            settings = settings.policy(name, create_policy(policy).memory_limit(memory_limit));
        }
        if let Some(bytes) = config.memory_limit {
            settings = settings.memory_limit(bytes);
        }
        if let Some(bytes) = config.disk_limit {
            settings = settings.disk_limit(bytes);
        }
        let broker = match config.cache_size {
            Some(bytes) => settings
                .cache_size(bytes)
                .segment_size(SEGMENT_SIZE)
                .open_on_disk(Arc::new(disk.clone()))?,
            None => settings.in_memory()?,
        };
        let factory = ConnectionFactory::new(&broker)
            .with_settings(FactorySettings::new().send_timeout(Duration::ZERO));
        let (mut sessions, mut consumers) = (Vec::new(), Vec::new());
        for mode in [AckMode::Individual, AckMode::Transacted] {
            let session = factory.create_session(mode)?;
            let create_consumer = |name: &&str| session.create_consumer(Queue::new(*name)?);
            consumers.push(QUEUES[..2].iter().map(create_consumer).collect::<Result<_>>()?);
            sessions.push(session);
        }
        Ok(Self {
            broker,
            sessions,
            consumers,
            deliveries: Default::default(),
            uncommitted_serials: Vec::new(),
        })
    }

    fn collect_stats(&self) -> Result<Vec<QueueStats>> {
        QUEUES.iter().map(|name| self.broker.queue_stats(create_queue_name(name))).collect()
    }

    fn browse_serials(&self, name: &str) -> Result<Vec<usize>> {
        let browser = self.broker.browse(create_queue_name(name), "")?;
        browser.map(|message| Ok(parse_serial(&message?))).collect()
    }
}

pub(super) struct FaultDriver<'a> {
    config: &'a FaultConfig,
    clock: ManualClock,
    disk: SimulatedDisk,
    fixture: BrokerFixture,
    tracker: MessageTracker,
    disk_capacity: Option<u64>,
    are_reads_failing: bool,
    /// The bytes that this thread has allocated and not freed since the broker was opened.
    allocated_bytes: i64,
    pub received_count: u64,
}

impl<'a> FaultDriver<'a> {
    pub(super) fn new(config: &'a FaultConfig) -> Result<Self> {
        let (clock, disk) = (ManualClock::new(), SimulatedDisk::new());
        clock.set(to_system_time(1 << 40));
        let mut driver = Self {
            fixture: BrokerFixture::open(config, &clock, &disk)?,
            config,
            clock,
            disk,
            tracker: MessageTracker::default(),
            disk_capacity: None,
            are_reads_failing: false,
            allocated_bytes: 0,
            received_count: 0,
        };
        driver.check_messages()?;
        Ok(driver)
    }

    pub(super) fn run_operation(&mut self, operation: FaultOperation) -> Result<()> {
        let mut result = Ok(());
        let allocations = allocation_counter::measure(|| {
            result = self.execute_operation(operation).and_then(|()| self.check_messages());
        });
        self.allocated_bytes += allocations.bytes_current;
        self.check_limits();
        result
    }

    /// Checks that the broker can be drained, even if its disk is still full.
    pub(super) fn check_final_state(&mut self) -> Result<()> {
        self.run_operation(FaultOperation::Restart(Restart::Crash, 0))?;
        self.run_operation(FaultOperation::AdvanceClock(MAX_WAIT_MILLIS))?;
        for queue in 0..2 {
            while self.receive_message(queue, true)? {
                self.run_operation(FaultOperation::Commit)?;
            }
        }
        self.check_messages()
    }

    fn get_unix_millis(&self) -> u64 {
        self.clock.now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis() as u64
    }

    fn check_messages(&mut self) -> Result<()> {
        self.tracker.max_unix_millis = self.tracker.max_unix_millis.max(self.get_unix_millis());
        let (fixture, started) = (&self.fixture, Instant::now());
        loop {
            let stats = fixture.collect_stats()?;
            let browse_all =
                || QUEUES.iter().map(|name| fixture.browse_serials(name)).collect::<Result<_>>();
            let waiting = (!self.are_reads_failing).then(browse_all).transpose()?;
            let in_flight = fixture
                .deliveries
                .iter()
                .flatten()
                .map(|delivery| parse_serial(delivery))
                .collect();
            let result = if self.config.cache_size.or(self.config.max_dead_letters).is_none()
                || stats == fixture.collect_stats()?
            {
                self.tracker
                    .check_observation(self.config, Observation { stats, waiting, in_flight })
            } else {
                Err("the statistics change without an operation".to_owned())
            };
            let Err(violation) = result else { return Ok(()) };
            assert!(started.elapsed() < TEST_TIMEOUT, "{violation}");
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    fn check_limits(&self) {
        if let Some(limit) = self.config.disk_limit {
            // Compaction may exceed the limit by the transaction that it copies.
            let max_bytes = limit + (MAX_TRANSACTION_SENDS * MAX_PADDING_BYTES) as u64;
            let peak_bytes = self.disk.get_peak_bytes();
            assert!(
                peak_bytes <= max_bytes,
                "disk limit: the files used {peak_bytes} bytes, with disk_limit {limit}"
            );
        }
        // The counter sees one thread, and both a store and a blocked move free memory on others.
        if let Some(limit) = self.config.memory_limit
            && self.config.cache_size.or(self.config.max_dead_letters).is_none()
        {
            let tracker_bytes = self.tracker.messages.capacity() * size_of::<TrackedMessage>();
            let bytes = self.allocated_bytes - tracker_bytes as i64;
            assert!(
                bytes <= 2 * limit as i64,
                "memory limit: {bytes} bytes are allocated, with memory_limit {limit}"
            );
        }
    }

    /// Returns `None` for the error of an injected read failure.
    fn ignore_read_error<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(Error::Store(_)) if self.are_reads_failing => Ok(None),
            result => result.map(Some),
        }
    }

    fn execute_operation(&mut self, operation: FaultOperation) -> Result<()> {
        let fixture = &mut self.fixture;
        match operation {
            FaultOperation::Send { queue, is_transacted, spec, count } => {
                for _ in 0..count {
                    self.send_message(queue, is_transacted, spec)?;
                }
            }
            FaultOperation::Receive { queue, is_transacted } => {
                self.receive_message(queue, is_transacted)?;
            }
            FaultOperation::Settle(offset, disposition) => {
                self.settle_delivery(offset, disposition)?
            }
            FaultOperation::Commit => {
                fixture.sessions[1].commit()?;
                for serial in take(&mut fixture.uncommitted_serials) {
                    self.tracker.record_confirmation(serial);
                }
                for delivery in take(&mut fixture.deliveries[1]) {
                    self.tracker.messages[parse_serial(&delivery)].status = MessageStatus::Settled;
                }
            }
            FaultOperation::RollBack => {
                fixture.sessions[1].rollback()?;
                fixture.uncommitted_serials.clear();
                for delivery in take(&mut fixture.deliveries[1]) {
                    let queue = self.tracker.messages[parse_serial(&delivery)].queue;
                    self.tracker.activity[queue].has_requeued = true;
                }
            }
            FaultOperation::Redrive(queue) => {
                let result = fixture.broker.redrive(create_queue_name(QUEUES[queue + 2]), "");
                self.ignore_read_error(result)?;
            }
            FaultOperation::Purge(queue) => {
                self.tracker.activity[queue].was_purged = true;
                let result = fixture.broker.purge(create_queue_name(QUEUES[queue]));
                self.ignore_read_error(result)?;
            }
            FaultOperation::AdvanceClock(millis) => {
                self.clock.advance(Duration::from_millis(millis));
                if millis >= MAX_WAIT_MILLIS {
                    for QueueStats { name, delayed, .. } in fixture.collect_stats()? {
                        assert_eq!(
                            delayed, 0,
                            "wait length: {name} has delayed messages after {millis} ms"
                        );
                    }
                }
            }
            FaultOperation::Export(queue) => self.check_export(queue)?,
            FaultOperation::FailReads(error_code) => {
                self.are_reads_failing = self.config.cache_size.is_some();
                self.disk.inject_read_failures(u32::MAX, error_code);
            }
            // The limit makes the space reserve smaller than one message.
            FaultOperation::FillDisk if self.config.disk_limit.is_some() => {}
            FaultOperation::FillDisk => {
                self.disk_capacity = Some(self.disk.used_bytes().max(MIN_DISK_CAPACITY));
                self.disk.set_capacity(self.disk_capacity);
            }
            FaultOperation::ClearFaults => {
                self.are_reads_failing = false;
                self.disk_capacity = None;
                self.disk.inject_read_failures(0, 0);
                self.disk.set_capacity(None);
            }
            FaultOperation::Restart(restart, shift_millis) if self.config.cache_size.is_some() => {
                self.restart_broker(restart, shift_millis)?
            }
            FaultOperation::Restart(..) => self.execute_operation(FaultOperation::RollBack)?,
        }
        Ok(())
    }

    fn send_message(&mut self, queue: usize, is_transacted: bool, spec: MessageSpec) -> Result<()> {
        if is_transacted && self.fixture.uncommitted_serials.len() == MAX_TRANSACTION_SENDS {
            return Ok(());
        }
        let serial = self.tracker.messages.len();
        self.tracker.messages.push(TrackedMessage {
            queue,
            spec,
            sent_at: self.get_unix_millis(),
            status: MessageStatus::Unconfirmed,
            confirmation_index: 0,
            was_observed: false,
        });
        let session = &self.fixture.sessions[usize::from(is_transacted)];
        match session
            .send(Queue::new(QUEUES[queue])?, create_message(serial, &spec))
            .map_err(Error::from)
        {
            Ok(_) if is_transacted => self.fixture.uncommitted_serials.push(serial),
            Ok(_) => self.tracker.record_confirmation(serial),
            Err(
                Error::Full(_) | Error::NeverFits(_) | Error::Store(StoreError::DiskFull { .. }),
            ) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Returns whether a message was received.
    fn receive_message(&mut self, queue: usize, is_transacted: bool) -> Result<bool> {
        let session = usize::from(is_transacted);
        let result = self.fixture.consumers[session][queue].try_receive();
        let Some(delivery) = self.ignore_read_error(result)?.flatten() else {
            self.tracker.activity[queue].has_requeued |= self.are_reads_failing;
            return Ok(false);
        };
        (self.tracker.check_delivery(self.config, parse_serial(&delivery)))
            .unwrap_or_else(|violation| panic!("{violation}"));
        self.fixture.deliveries[session].push(delivery);
        self.received_count += 1;
        Ok(true)
    }

    fn settle_delivery(&mut self, offset: usize, disposition: ModelDisposition) -> Result<()> {
        let deliveries = &mut self.fixture.deliveries[0];
        let Some(index) = offset.checked_rem(deliveries.len()) else { return Ok(()) };
        let delivery = deliveries.remove(index);
        let message = &mut self.tracker.messages[parse_serial(&delivery)];
        if disposition == ModelDisposition::Acknowledge {
            message.status = MessageStatus::Settled;
        } else if disposition != ModelDisposition::Reject {
            self.tracker.activity[message.queue].has_requeued = true;
        }
        match disposition {
            ModelDisposition::Acknowledge => delivery.acknowledge(),
            ModelDisposition::Fail => Ok(()),
            ModelDisposition::RetryAfter(millis) => {
                delivery.retry_after(Duration::from_millis(millis))
            }
            ModelDisposition::Release => delivery.release(),
            ModelDisposition::Reject => delivery.dead_letter("x".repeat(REASON_BYTES).as_str()),
        }
    }

    /// An export lists each message of one instant once, whatever happens while it is written.
    #[cfg(feature = "serde")]
    fn check_export(&mut self, queue: usize) -> Result<()> {
        use crate::broker::admin::{ExportItem, export_items};

        let Some(expected) = self.tracker.list_current_messages(self.config) else { return Ok(()) };
        let receive = FaultOperation::Receive { queue, is_transacted: true };
        let mut load = [receive, FaultOperation::Commit, FaultOperation::Purge(queue)].into_iter();
        let mut exported = Vec::new();
        export_items(self.fixture.broker.clone().engine(), |item| {
            if let ExportItem::Message(_, item) = item {
                exported.push(parse_serial(&item.message));
            }
            let Some(operation) = load.next() else { return Ok(()) };
            self.execute_operation(operation).and_then(|()| self.check_messages())
        })?;
        exported.sort_unstable();
        assert!(
            exported.is_sorted_by(|first, second| first < second)
                && expected.iter().all(|serial| exported.contains(serial)),
            "export: got messages {exported:?}, expected {expected:?}"
        );
        Ok(())
    }

    #[cfg(not(feature = "serde"))]
    fn check_export(&mut self, queue: usize) -> Result<()> {
        self.execute_operation(FaultOperation::Purge(queue))
    }

    fn restart_broker(&mut self, restart: Restart, shift_millis: i64) -> Result<()> {
        self.check_limits();
        let broker = &self.fixture.broker;
        self.disk = match restart {
            Restart::Clean => broker.close().map(|()| self.disk.clone_after_power_loss(0))?,
            Restart::Crash => self.disk.clone_after_crash(),
            Restart::PowerLoss(seed) => self.disk.clone_after_power_loss(seed),
        };
        broker.close()?;
        // A power loss can undo the deletion of a file.
        self.disk_capacity = self.disk_capacity.map(|bytes| bytes.max(self.disk.used_bytes()));
        self.disk.set_capacity(self.disk_capacity);
        self.are_reads_failing = false;
        self.clock
            .set(to_system_time(self.get_unix_millis().saturating_add_signed(shift_millis).max(1)));
        self.tracker.record_restart(matches!(restart, Restart::Clean));
        self.fixture = BrokerFixture::open(self.config, &self.clock, &self.disk)?;
        Ok(())
    }
}
