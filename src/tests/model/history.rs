//! A history is a broker configuration and a list of operations, generated from a seed.
//!
//! Operations refer to sessions, consumers and deliveries by index, and are skipped if the target
//! does not exist. Any subsequence of a history is therefore valid, which allows shrinking.

use fastrand::Rng;

use crate::AckMode;

pub(super) const CONNECTION_COUNT: usize = 2;
pub(super) const SESSION_COUNT: usize = 4;
pub(super) const CONSUMER_COUNT: usize = 6;
pub(super) const UNIT_COUNT: u8 = 3;
pub(super) const QUEUES: [&str; 2] = ["q0", "q1"];
pub(super) const TOPICS: [&str; 2] = ["t.a", "t.b"];
pub(super) const PATTERNS: [&str; 4] = ["t.a", "t.b", "t.*", "t.>"];

#[derive(Clone, Debug)]
pub(super) struct ModelConfig {
    /// `None` for an in-memory broker.
    pub cache_size: Option<u64>,
    /// One policy for each of [`QUEUES`], then one for all subscriptions.
    pub policies: [ModelPolicy; 3],
    pub modes: [AckMode; SESSION_COUNT],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ModelPolicy {
    pub max_deliveries: u32,
    pub max_messages: u64,
    pub has_backoff: bool,
    pub drops_oldest: bool,
    pub retains_expired_messages: bool,
    pub parks_units: bool,
    pub exclusive: bool,
    pub last_value: bool,
    pub forces_redelivery: bool,
    pub duplicate_window: usize,
    pub max_idle_groups: usize,
}

impl ModelPolicy {
    pub(super) const DEFAULT: Self = Self {
        max_deliveries: 10,
        max_messages: u64::MAX,
        has_backoff: true,
        drops_oldest: false,
        retains_expired_messages: false,
        parks_units: false,
        exclusive: false,
        last_value: false,
        forces_redelivery: false,
        duplicate_window: 20_000,
        max_idle_groups: 65_536,
    };
}

/// The parameters of a message to send. Durations are in milliseconds, with 0 for none.
#[derive(Clone, Copy, Debug)]
pub(super) struct MessageSpec {
    pub priority: u8,
    pub persistent: bool,
    /// The number of spaces after the serial number in the body.
    pub padding: usize,
    pub red: bool,
    pub time_to_live: u64,
    pub delay: u64,
    pub unit: Option<u8>,
    pub group: Option<u8>,
    pub closes_group: bool,
    pub value: Option<u8>,
    pub key: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Filter {
    All,
    Red,
    Blue,
    HighPriority,
    Redelivered,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum SendTarget {
    Queue(usize),
    Topic(usize),
    /// The temporary queue of the connection with this index.
    Temporary(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ModelSubscriptionKind {
    NonDurable,
    Durable,
    Shared,
    SharedDurable,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum ConsumerSource {
    Queue(usize),
    DeadLetters(usize),
    Temporary,
    Topic { pattern: usize, kind: ModelSubscriptionKind, name: u8, no_local: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ModelDisposition {
    Acknowledge,
    Fail,
    RetryAfter(u64),
    Release,
    Reject,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum AdminOperation {
    Browse(Filter),
    Purge,
    Pause(bool),
    Delete,
    Redrive(Filter),
    ResumeUnit(u8),
    /// Cancels the message at this offset from the latest send.
    CancelDelayed(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Restart {
    Clean,
    Crash,
    PowerLoss(u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    Send {
        session: usize,
        to: SendTarget,
        spec: MessageSpec,
        by_producer: bool,
    },
    /// Opens a consumer, replacing any at index `consumer`.
    Open {
        consumer: usize,
        session: usize,
        source: ConsumerSource,
        filter: Filter,
        exclusive: bool,
    },
    Close(usize),
    Receive(usize),
    /// Settles the delivery at this offset from the latest. `Fail` drops the delivery.
    Settle(usize, ModelDisposition),
    Commit(usize),
    /// Rolls back or recovers.
    RollBack(usize),
    ReplaceSession(usize, AckMode),
    Reconnect(usize),
    SetRunning(usize, bool),
    Unsubscribe {
        session: usize,
        name: u8,
    },
    Browse {
        session: usize,
        queue: usize,
        filter: Filter,
    },
    Admin(usize, AdminOperation),
    AdvanceClock(u64),
    ShiftWallClock(i64),
    CheckMetrics,
    Restart(Restart),
    /// Commits, with a power loss after `disk_operation_count` disk operations.
    CommitWithPowerLoss {
        session: usize,
        disk_operation_count: u64,
        seed: u64,
    },
}

const ACK_MODES: [AckMode; 7] = [
    AckMode::Auto,
    AckMode::DupsOk,
    AckMode::Client,
    AckMode::Individual,
    AckMode::Individual,
    AckMode::Transacted,
    AckMode::Transacted,
];
const DURATIONS_MILLIS: [u64; 6] = [1, 999, 1000, 1001, 2000, 5000];

/// Each history disables some features and favours others, which reaches edge cases that a uniform
/// distribution would miss. The fields are probabilities in percent.
struct OperationGenerator {
    rng: Rng,
    priorities: u8,
    expiry: u8,
    delays: u8,
    units: u8,
    groups: u8,
    keys: u8,
    filters: u8,
    exclusives: u8,
    topics: u8,
    other_queues: u8,
    non_persistent: u8,
}

pub(super) fn generate_history(seed: u64) -> (ModelConfig, Vec<Operation>) {
    let mut rng = Rng::with_seed(seed);
    let mut choose_percent = |percents: &[u8]| percents[rng.usize(..percents.len())];
    let mut generator = OperationGenerator {
        priorities: choose_percent(&[0, 50]),
        expiry: choose_percent(&[0, 15, 50]),
        delays: choose_percent(&[0, 10, 40]),
        units: choose_percent(&[0, 40, 90]),
        groups: choose_percent(&[0, 40, 90]),
        keys: choose_percent(&[0, 0, 40]),
        filters: choose_percent(&[0, 20, 70]),
        exclusives: choose_percent(&[0, 0, 30]),
        topics: choose_percent(&[0, 0, 30, 90]),
        other_queues: choose_percent(&[0, 15, 40]),
        non_persistent: choose_percent(&[0, 30]),
        rng,
    };
    let config = ModelConfig {
        cache_size: generator.choose_from(&[None, None, None, Some(0), Some(1000), Some(1 << 20)]),
        policies: [
            generator.generate_policy(true),
            generator.generate_policy(true),
            generator.generate_policy(false),
        ],
        modes: std::array::from_fn(|_| generator.choose_from(&ACK_MODES)),
    };
    let mut operations: Vec<_> = (0..generator.rng.usize(1..=CONSUMER_COUNT))
        .map(|consumer| generator.generate_open(consumer))
        .collect();
    let send_percent = generator.choose_from(&[15, 25, 40]);
    for _ in 0..generator.choose_from(&[40, 120, 250]) {
        operations.push(if generator.sample_bool(send_percent) {
            generator.generate_send(&config)
        } else {
            generator.generate_operation()
        });
    }
    (config, operations)
}

impl OperationGenerator {
    fn sample_bool(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn choose_from<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn generate_key(&mut self, percent: u8) -> Option<u8> {
        self.sample_bool(percent).then(|| self.rng.u8(..UNIT_COUNT))
    }

    fn generate_millis(&mut self, percent: u8) -> u64 {
        if self.sample_bool(percent) { self.choose_from(&DURATIONS_MILLIS) } else { 0 }
    }

    fn generate_filter(&mut self) -> Filter {
        if self.sample_bool(self.filters) {
            self.choose_from(&[
                Filter::Red,
                Filter::Red,
                Filter::Blue,
                Filter::HighPriority,
                Filter::Redelivered,
            ])
        } else {
            Filter::All
        }
    }

    /// The order in which copies that expire together reach a shared dead-letter queue is
    /// unspecified. Only queues, which each have a dead-letter queue, therefore retain expired
    /// messages.
    fn generate_policy(&mut self, is_queue: bool) -> ModelPolicy {
        let forces_redelivery = self.sample_bool(5);
        ModelPolicy {
            max_deliveries: self.choose_from(&[1, 2, 3, 10]),
            max_messages: self.choose_from(&[2, 5, u64::MAX, u64::MAX, u64::MAX]),
            has_backoff: self.sample_bool(70),
            drops_oldest: self.sample_bool(20),
            retains_expired_messages: is_queue && !forces_redelivery && self.sample_bool(40),
            parks_units: self.sample_bool(30),
            exclusive: self.sample_bool(8),
            last_value: self.sample_bool(15),
            forces_redelivery,
            duplicate_window: self.choose_from(&[1, 2, 100]),
            max_idle_groups: self.choose_from(&[0, 1, 100, 100, 100, 100]),
        }
    }

    fn generate_send(&mut self, config: &ModelConfig) -> Operation {
        let to = if self.sample_bool(self.topics) {
            SendTarget::Topic(self.choose_from(&[0, 0, 1]))
        } else if self.sample_bool(self.other_queues) {
            self.choose_from(&[
                SendTarget::Queue(1),
                SendTarget::Queue(1),
                SendTarget::Temporary(0),
                SendTarget::Temporary(1),
            ])
        } else {
            SendTarget::Queue(0)
        };
        let spec = MessageSpec {
            priority: if self.sample_bool(self.priorities) {
                self.choose_from(&[0, 3, 5, 9])
            } else {
                4
            },
            persistent: config.cache_size.is_some() && !self.sample_bool(self.non_persistent),
            padding: self.choose_from(&[0, 0, 0, 0, 0, 30, 200, 700]),
            red: self.rng.bool(),
            time_to_live: self.generate_millis(self.expiry),
            delay: self.generate_millis(self.delays),
            unit: self.generate_key(self.units),
            group: self.generate_key(self.groups),
            closes_group: self.sample_bool(10),
            value: self.generate_key(70),
            key: self.generate_key(self.keys),
        };
        Operation::Send {
            session: self.rng.usize(..SESSION_COUNT),
            to,
            spec,
            by_producer: self.rng.bool(),
        }
    }

    fn generate_open(&mut self, consumer: usize) -> Operation {
        let source = if self.sample_bool(self.topics) {
            let kind = self.choose_from(&[
                ModelSubscriptionKind::NonDurable,
                ModelSubscriptionKind::Durable,
                ModelSubscriptionKind::Shared,
                ModelSubscriptionKind::SharedDurable,
            ]);
            ConsumerSource::Topic {
                pattern: self.choose_from(&[0, 0, 0, 0, 1, 2, 3]),
                kind,
                name: self.rng.u8(..2),
                no_local: matches!(
                    kind,
                    ModelSubscriptionKind::NonDurable | ModelSubscriptionKind::Durable
                ) && self.sample_bool(20),
            }
        } else if self.sample_bool(self.other_queues) {
            let dead_letters = ConsumerSource::DeadLetters(self.rng.usize(..4));
            self.choose_from(&[
                ConsumerSource::Queue(1),
                ConsumerSource::Queue(1),
                ConsumerSource::Temporary,
                dead_letters,
            ])
        } else {
            ConsumerSource::Queue(0)
        };
        let filter = match (self.generate_filter(), source) {
            (Filter::Redelivered, ConsumerSource::Topic { .. }) => Filter::All,
            (filter, _) => filter,
        };
        let (session, exclusive) =
            (self.rng.usize(..SESSION_COUNT), self.sample_bool(self.exclusives));
        Operation::Open { consumer, session, source, filter, exclusive }
    }

    fn generate_admin_operation(&mut self) -> AdminOperation {
        match self.rng.u8(..16) {
            0..4 => AdminOperation::Browse(self.generate_filter()),
            4 => AdminOperation::Purge,
            5..7 => AdminOperation::Pause(self.sample_bool(30)),
            7 => AdminOperation::Delete,
            8..12 => AdminOperation::Redrive(self.generate_filter()),
            12..15 => AdminOperation::ResumeUnit(self.rng.u8(..UNIT_COUNT)),
            _ => AdminOperation::CancelDelayed(self.rng.usize(..3)),
        }
    }

    fn generate_operation(&mut self) -> Operation {
        let (session, consumer) =
            (self.rng.usize(..SESSION_COUNT), self.rng.usize(..CONSUMER_COUNT));
        let (connection, seed) = (session % CONNECTION_COUNT, self.rng.u64(..4));
        match self.rng.u8(..200) {
            0..68 => Operation::Receive(consumer),
            68..98 => {
                let retry = ModelDisposition::RetryAfter(self.generate_millis(80));
                let dispositions = [
                    ModelDisposition::Acknowledge,
                    ModelDisposition::Acknowledge,
                    ModelDisposition::Fail,
                    ModelDisposition::Fail,
                    retry,
                    ModelDisposition::Release,
                    ModelDisposition::Reject,
                ];
                Operation::Settle(
                    self.choose_from(&[0, 0, 0, 1, 1, 2, 5]),
                    self.choose_from(&dispositions),
                )
            }
            98..118 => Operation::Commit(session),
            118..132 => Operation::RollBack(session),
            132..144 => self.generate_open(consumer),
            144..147 => Operation::Close(consumer),
            147..149 => Operation::ReplaceSession(session, self.choose_from(&ACK_MODES)),
            149 => Operation::Reconnect(connection),
            150..153 => Operation::SetRunning(connection, self.sample_bool(70)),
            153..155 => Operation::Unsubscribe { session, name: self.rng.u8(..2) },
            155..158 => Operation::Browse {
                session,
                queue: self.choose_from(&[0, 0, 1]),
                filter: self.generate_filter(),
            },
            158..172 => Operation::Admin(self.rng.usize(..64), self.generate_admin_operation()),
            172..184 => Operation::AdvanceClock(self.choose_from(&DURATIONS_MILLIS)),
            184 => Operation::ShiftWallClock(self.choose_from(&[-3000, -1, 1000, 3000])),
            185..196 => Operation::CheckMetrics,
            196..199 => Operation::Restart(self.choose_from(&[
                Restart::Clean,
                Restart::Crash,
                Restart::PowerLoss(seed),
            ])),
            _ => Operation::CommitWithPowerLoss {
                session,
                disk_operation_count: self.rng.u64(..3),
                seed,
            },
        }
    }
}
