//! Histories with broker-wide limits and disk faults, generated from a seed.

use fastrand::Rng;

use crate::store::{EMFILE, SimulatedDisk};
use crate::tests::model::history::{MessageSpec, ModelDisposition, ModelPolicy, Restart};

pub(super) const MAX_PADDING_BYTES: usize = 6000;
/// The longest delay, retry delay and time to live.
pub(super) const MAX_WAIT_MILLIS: u64 = 5000;

#[derive(Debug)]
pub(super) struct FaultConfig {
    /// `None` for an in-memory broker.
    pub cache_size: Option<u64>,
    pub memory_limit: Option<u64>,
    pub disk_limit: Option<u64>,
    pub queue_memory_limit: Option<u64>,
    pub max_dead_letters: Option<u64>,
    pub policies: [ModelPolicy; 2],
}

#[derive(Clone, Copy, Debug)]
pub(super) enum FaultOperation {
    Send {
        queue: usize,
        is_transacted: bool,
        spec: MessageSpec,
        count: usize,
    },
    Receive {
        queue: usize,
        is_transacted: bool,
    },
    /// Settles the delivery outside the transaction that is at this offset from the oldest.
    Settle(usize, ModelDisposition),
    Commit,
    RollBack,
    Redrive(usize),
    Purge(usize),
    AdvanceClock(u64),
    /// Exports the broker while this queue is consumed and purged.
    Export(usize),
    /// Reads fail with this error code until `ClearFaults` or a restart.
    FailReads(i32),
    FillDisk,
    ClearFaults,
    /// Restarts with the wall clock shifted by this number of milliseconds.
    Restart(Restart, i64),
}

fn choose_from<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn generate_config(rng: &mut Rng) -> FaultConfig {
    let cache_size = choose_from(rng, &[None, Some(0), Some(8192)]);
    FaultConfig {
        cache_size,
        memory_limit: choose_from(rng, &[None, Some(96 << 10)]),
        disk_limit: cache_size.and(choose_from(rng, &[None, Some(128 << 10)])),
        queue_memory_limit: choose_from(rng, &[None, None, None, Some(20_000)]),
        max_dead_letters: choose_from(rng, &[None, None, None, Some(2)]),
        policies: std::array::from_fn(|_| ModelPolicy {
            max_deliveries: choose_from(rng, &[1, 2, 10]),
            max_messages: choose_from(rng, &[3, u64::MAX, u64::MAX]),
            has_backoff: false,
            drops_oldest: rng.u8(..3) == 0,
            retains_expired_messages: rng.u8(..3) > 0,
            last_value: rng.u8(..3) == 0,
            ..ModelPolicy::DEFAULT
        }),
    }
}

pub(super) fn generate_history(seed: u64) -> (FaultConfig, Vec<FaultOperation>) {
    let rng = &mut Rng::with_seed(seed);
    let config = generate_config(rng);
    let [expiry, delays, units, keys, non_persistent, bursts] =
        [60, 20, 90, 40, 30, 20].map(|percent| choose_from(rng, &[0, percent]));
    let generate_send = |rng: &mut Rng, queue, is_transacted| {
        let is_burst = rng.u8(..100) < bursts;
        let mut generate_key = |percent| (rng.u8(..100) < percent).then(|| rng.u8(..2));
        let to_millis =
            |key: Option<u8>| key.map_or(0, |key| [1000, MAX_WAIT_MILLIS][usize::from(key)]);
        let spec = MessageSpec {
            time_to_live: to_millis(generate_key(expiry)),
            delay: to_millis(generate_key(delays)),
            unit: generate_key(units),
            group: None,
            closes_group: false,
            value: generate_key(if is_burst { 0 } else { 90 }),
            key: generate_key(if is_burst { 0 } else { keys }),
            persistent: config.cache_size.is_some() && rng.u8(..100) >= non_persistent,
            priority: choose_from(rng, &[1, 4, 9]),
            padding: if is_burst { MAX_PADDING_BYTES } else { choose_from(rng, &[0, 300]) },
            red: false,
        };
        FaultOperation::Send { queue, is_transacted, spec, count: if is_burst { 20 } else { 1 } }
    };
    let generate_operation = |_| {
        let (queue, is_transacted) = (choose_from(rng, &[0, 0, 0, 1]), rng.u8(..3) == 0);
        match rng.u8(..100) {
            0..28 => generate_send(rng, queue, is_transacted),
            28..52 => FaultOperation::Receive { queue, is_transacted },
            52..66 => {
                use ModelDisposition::{Acknowledge, Fail, Reject, Release, RetryAfter};
                let dispositions =
                    [Acknowledge, Acknowledge, Fail, Reject, Reject, Release, RetryAfter(1000)];
                FaultOperation::Settle(rng.usize(..3), choose_from(rng, &dispositions))
            }
            66..72 => FaultOperation::Commit,
            72..75 => FaultOperation::RollBack,
            75..81 => FaultOperation::Redrive(queue),
            81 => FaultOperation::Purge(queue),
            82..88 => FaultOperation::AdvanceClock(choose_from(rng, &[1000, MAX_WAIT_MILLIS])),
            88 => FaultOperation::Export(queue),
            89..91 => FaultOperation::FailReads(choose_from(rng, &[SimulatedDisk::EIO, EMFILE])),
            91 => FaultOperation::FillDisk,
            92..96 => FaultOperation::ClearFaults,
            _ => {
                let power_loss = Restart::PowerLoss(rng.u64(..4));
                let restart = choose_from(rng, &[Restart::Clean, Restart::Crash, power_loss]);
                FaultOperation::Restart(restart, choose_from(rng, &[0, 0, 3000, -3000, i64::MIN]))
            }
        }
    };
    let operations = (0..60).map(generate_operation).collect();
    (config, operations)
}
