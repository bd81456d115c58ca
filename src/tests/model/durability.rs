//! The reference broker's stored records, and the states that a crash or power loss may leave.

use std::collections::BTreeMap;

use super::history::Restart;
use super::queue::ModelMessage;
use crate::QueueName;

/// The durability of a change when its operation returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DurabilityLevel {
    Lazy,
    OsBuffer,
    Synced,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every record is a message")]
pub(super) enum RecordContent {
    /// A message and its position in its unit.
    Message(ModelMessage, u64),
    Parked(u8),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct ModelDeliveryState {
    pub deliveries: u32,
    /// The end of the retry delay in Unix milliseconds, and its length.
    pub retry: Option<(u64, u64)>,
}

/// Identifies a record within its queue.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RecordKey {
    /// The message's serial number, and its origin if it is a dead letter.
    Message(usize, Option<QueueName>),
    Parked(u8),
}

/// The contents of a disk: each record's delivery count, and whether it has a delivery time.
pub(super) type StoreSnapshot = BTreeMap<(QueueName, RecordKey), (u32, bool)>;

#[derive(Clone, Debug)]
pub(super) struct ModelRecord {
    pub queue: QueueName,
    pub content: RecordContent,
    /// Set if a later value arrived while the message was in flight, to whether that was stored.
    pub is_superseded_by_stored: Option<bool>,
    /// The record's states since the last sync. `None` means that the record is absent.
    states: Vec<Option<ModelDeliveryState>>,
    /// The index of the earliest state that a process crash may leave.
    written_index: usize,
}

impl ModelRecord {
    pub(super) fn get_latest_state(&self) -> Option<ModelDeliveryState> {
        self.states[self.states.len() - 1]
    }

    fn get_key(&self) -> (QueueName, RecordKey) {
        let key = match &self.content {
            RecordContent::Message(message, _) => RecordKey::Message(
                message.serial,
                message.dead_letter.as_ref().map(|dead_letter| dead_letter.origin.clone()),
            ),
            RecordContent::Parked(unit) => RecordKey::Parked(*unit),
        };
        (self.queue.clone(), key)
    }

    fn to_observed_state(&self, delivery_state: ModelDeliveryState) -> (u32, bool) {
        let is_delayed =
            matches!(&self.content, RecordContent::Message(message, _) if message.spec.delay > 0);
        (
            delivery_state.deliveries,
            delivery_state.retry.is_some() || (is_delayed && delivery_state.deliveries == 0),
        )
    }
}

/// The records, in insertion order.
#[derive(Clone, Debug, Default)]
pub(super) struct DurabilityModel {
    pub records: Vec<ModelRecord>,
}

impl DurabilityModel {
    pub(super) fn add_record(&mut self, queue: &QueueName, content: RecordContent) -> usize {
        self.records.push(ModelRecord {
            queue: queue.clone(),
            content,
            is_superseded_by_stored: None,
            states: vec![None, Some(ModelDeliveryState::default())],
            written_index: 0,
        });
        self.records.len() - 1
    }

    pub(super) fn push_state(&mut self, record: Option<usize>, state: Option<ModelDeliveryState>) {
        if let Some(record) = record {
            self.records[record].states.push(state);
        }
    }

    pub(super) fn remove_parked(&mut self, queue: &QueueName, unit: u8) {
        for record in &mut self.records {
            if record.queue == *queue
                && matches!(record.content, RecordContent::Parked(parked) if parked == unit)
            {
                record.states.push(None);
            }
        }
    }

    /// There is one log, so a write or sync also applies to all earlier changes.
    pub(super) fn flush_log(&mut self, level: DurabilityLevel) {
        for record in &mut self.records {
            if level == DurabilityLevel::Synced {
                record.states.drain(..record.states.len() - 1);
            }
            if level >= DurabilityLevel::OsBuffer {
                record.written_index = record.states.len() - 1;
            }
        }
    }

    /// Adopts the states in `snapshot`, or fails if one is not allowed after `restart`.
    pub(super) fn adopt_snapshot(
        &mut self,
        restart: Restart,
        mut snapshot: StoreSnapshot,
    ) -> Result<(), String> {
        for record in &mut self.records {
            let allowed = &record.states[match restart {
                Restart::Clean => record.states.len() - 1,
                Restart::Crash => record.written_index,
                Restart::PowerLoss(_) => 0,
            }..];
            // A redrive reuses a key, whose earlier record must then be absent.
            let may_exist = allowed.iter().any(Option::is_some);
            let observed = may_exist.then(|| snapshot.remove(&record.get_key())).flatten();
            let state = allowed.iter().rfind(|state| {
                state.map(|delivery_state| record.to_observed_state(delivery_state)) == observed
            });
            let state = *state.ok_or_else(|| {
                format!("found {observed:?} of {:?}; allowed: {allowed:?}", record.get_key())
            })?;
            record.states = vec![state];
            record.written_index = 0;
        }
        if snapshot.is_empty() {
            Ok(())
        } else {
            Err(format!("unexpected records on disk: {snapshot:?}"))
        }
    }
}
