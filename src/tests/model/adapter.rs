//! Conversions between the model's types and the public API.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::durability::{RecordKey, StoreSnapshot};
use super::history::{Filter, MessageSpec, ModelConfig, ModelPolicy, QUEUES, UNIT_COUNT};
use super::queue::{ModelEntry, ModelMessage};
use super::reference::ExpectedError;
use crate::store::SimulatedDisk;
use crate::{
    AckMode, Backoff, Broker, DeadLetter, DeliveryMode, Error, ManualClock, Message, OnExpiry,
    Policy, WhenFull,
};

pub(super) fn to_system_time(unix_millis: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(unix_millis)
}

pub(super) fn format_unit_name(unit: u8) -> String {
    format!("unit {unit}")
}

pub(super) fn create_policy(policy: ModelPolicy) -> Policy {
    let result = Policy::new()
        .max_deliveries(policy.max_deliveries)
        .max_messages(policy.max_messages)
        .backoff(if policy.has_backoff { Backoff::default() } else { Backoff::none() })
        .when_full(if policy.drops_oldest { WhenFull::DropOldest } else { WhenFull::Wait })
        .on_expiry(if policy.retains_expired_messages {
            OnExpiry::DeadLetter
        } else {
            OnExpiry::Discard
        })
        .park_units(policy.parks_units)
        .exclusive(policy.exclusive)
        .force_redelivery(policy.forces_redelivery)
        .duplicate_window(policy.duplicate_window)
        .max_idle_groups(policy.max_idle_groups);
    if policy.last_value { result.last_value_property("value") } else { result }
}

/// Small, so that histories roll over and compact segments.
const SEGMENT_SIZE: u64 = 4096;

pub(super) fn open_broker(
    config: &ModelConfig,
    clock: &ManualClock,
    disk: &SimulatedDisk,
) -> Broker {
    let settings = Broker::builder()
        .clock(clock)
        .policy(QUEUES[0], create_policy(config.policies[0]))
        .policy(QUEUES[1], create_policy(config.policies[1]))
        .policy("t.>", create_policy(config.policies[2]));
    match config.cache_size {
        Some(bytes) => settings
            .cache_size(bytes)
            .segment_size(SEGMENT_SIZE)
            .open_on_disk(Arc::new(disk.clone())),
        None => settings.in_memory(),
    }
    .expect("the broker opens")
}

/// Reads a copy of `disk` through a broker whose clock and policy cause no expiry or
/// dead-lettering.
pub(super) fn read_store_snapshot(disk: &SimulatedDisk) -> crate::Result<StoreSnapshot> {
    let clock = ManualClock::new();
    clock.set(to_system_time(1));
    let settings = Broker::builder()
        .clock(&clock)
        .segment_size(SEGMENT_SIZE)
        .policy(">", Policy::new().max_deliveries(u32::MAX));
    let broker =
        settings.open_on_disk(Arc::new(SimulatedDisk::with_files(disk.snapshot_files())))?;
    let mut snapshot = StoreSnapshot::new();
    for queue in broker.stats()?.queues {
        for message in broker.browse(&queue.name, "")? {
            let message = message?;
            let observed = ObservedMessage::from(&message);
            let is_scheduled = message.property_as::<i32>("JMSXState") == Ok(Some(1));
            let key = RecordKey::Message(
                observed.serial,
                observed.dead_letter.map(|dead_letter| dead_letter.origin),
            );
            let duplicate = snapshot
                .insert((queue.name.clone(), key), (observed.delivery_count - 1, is_scheduled));
            assert_eq!(
                duplicate, None,
                "message {} is duplicated in {}",
                observed.serial, queue.name
            );
        }
        for unit in 0..UNIT_COUNT {
            if broker.resume_unit(&queue.name, format_unit_name(unit))? {
                snapshot.insert((queue.name.clone(), RecordKey::Parked(unit)), (0, false));
            }
        }
    }
    Ok(snapshot)
}

impl Filter {
    pub(super) fn as_selector(self) -> &'static str {
        match self {
            Self::All => "",
            Self::Red => "colour = 'red'",
            Self::Blue => "colour <> 'red'",
            Self::HighPriority => "JMSPriority > 4",
            Self::Redelivered => "JMSXDeliveryCount > 1",
        }
    }
}

pub(super) fn create_message(serial: usize, spec: &MessageSpec) -> Message {
    let mut message = Message::text(serial.to_string() + &" ".repeat(spec.padding))
        .with_priority(spec.priority)
        .with_time_to_live(Duration::from_millis(spec.time_to_live))
        .with_delay(Duration::from_millis(spec.delay))
        .with_property("colour", if spec.red { "red" } else { "blue" });
    if !spec.persistent {
        message = message.with_delivery_mode(DeliveryMode::NonPersistent);
    }
    if let Some(unit) = spec.unit {
        message = message.with_unit_of_order(format_unit_name(unit));
    }
    if let Some(group) = spec.group {
        message = message.with_group(group.to_string()).with_group_sequence(if spec.closes_group {
            -1
        } else {
            0
        });
    }
    if let Some(value) = spec.value {
        message.set_property("value", i32::from(value));
    }
    match spec.key {
        Some(key) => message.with_duplicate_key(key.to_string()),
        None => message,
    }
}

pub(super) fn parse_serial(message: &Message) -> usize {
    let serial = message.as_text().and_then(|text| text.split(' ').next()?.parse().ok());
    serial.expect("the body starts with a serial number")
}

pub(super) fn get_sent_size(message: &Message, mode: AckMode) -> u64 {
    const TRANSACTION_HEADER_BYTES: u64 = 11;
    message.size() as u64 + TRANSACTION_HEADER_BYTES * u64::from(mode == AckMode::Transacted)
}

/// The compared fields of a received or browsed message.
#[derive(Debug, PartialEq)]
pub(super) struct ObservedMessage {
    serial: usize,
    delivery_count: u32,
    priority: u8,
    unit: Option<String>,
    timestamp: Option<SystemTime>,
    expiration: Option<SystemTime>,
    dead_letter: Option<DeadLetter>,
}

impl From<&Message> for ObservedMessage {
    fn from(message: &Message) -> Self {
        Self {
            serial: parse_serial(message),
            delivery_count: message.delivery_count(),
            priority: message.priority(),
            unit: message.unit_of_order().map(str::to_owned),
            timestamp: message.timestamp(),
            expiration: message.expiration(),
            dead_letter: message.dead_letter_info().cloned(),
        }
    }
}

impl ObservedMessage {
    /// A browser shows a waiting message as it would be on its next delivery.
    pub(super) fn from_entry(entry: &ModelEntry) -> Self {
        let model_message @ ModelMessage { serial, spec, sent_at, dead_letter, .. } =
            &entry.message;
        Self {
            serial: *serial,
            delivery_count: entry.deliveries + u32::from(entry.is_queued()),
            priority: spec.priority,
            unit: spec.unit.map(format_unit_name),
            timestamp: Some(to_system_time(*sent_at)),
            expiration: model_message.expires_at().map(to_system_time),
            dead_letter: dead_letter.clone(),
        }
    }
}

/// Panics on an error that no history should cause.
pub(super) fn map_expected_error<T>(
    result: Result<T, impl Into<Error>>,
) -> Result<T, ExpectedError> {
    result.map_err(|error| match error.into() {
        Error::Full(_) => ExpectedError::Full,
        Error::NeverFits(_) => ExpectedError::NeverFits,
        Error::InUse { .. } => ExpectedError::InUse,
        Error::NotFound(_) => ExpectedError::NotFound,
        Error::DeliveryEnded => ExpectedError::DeliveryEnded,
        Error::IllegalState(_) => ExpectedError::AlreadySettled,
        Error::Closed(_) => ExpectedError::Closed,
        other => panic!("unexpected error: {other}"),
    })
}
