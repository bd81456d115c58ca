//! A consistent view of all queues, taken while the broker runs.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use foldhash::HashSet;
use foldhash::quality::FixedState;

use super::Engine;
use crate::broker::dispatch::{BrowseCursor, DeliverySchedule, Entry, UnitSequence};
use crate::broker::queue::{DetachedRole, QueueShared, QueueState};
use crate::error::Result;

/// A commit can start another, which would wait for the snapshot that waits for the first. The
/// snapshot therefore withdraws after this time, and tries again.
const GATE_TIMEOUT: Duration = Duration::from_millis(20);
const GATE_RETRY_DELAY: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub(in crate::broker) struct SnapshotEntry {
    pub entry: Entry,
    pub schedule: Option<DeliverySchedule>,
    pub unit_sequence: Option<UnitSequence>,
    /// A hash of its unit's name. It is `None` for an evicted entry, which has left its unit.
    pub unit_hash: Option<u64>,
}

impl SnapshotEntry {
    fn new(
        entry: &Entry,
        schedule: Option<DeliverySchedule>,
        unit: Option<(&str, UnitSequence)>,
    ) -> Self {
        let (name, unit_sequence) = unit.unzip();
        Self { entry: entry.clone(), schedule, unit_sequence, unit_hash: name.map(Self::hash_unit) }
    }

    pub fn hash_unit(name: &str) -> u64 {
        FixedState::default().hash_one(name)
    }
}

pub(in crate::broker) struct QueueSnapshot {
    pub queue: Arc<QueueShared>,
    /// The waiting and the unsettled entries, in no particular order.
    pub entries: Vec<SnapshotEntry>,
    pub parked_units: Vec<String>,
    /// The oldest key first.
    pub duplicate_keys: Vec<Arc<str>>,
}

impl Engine {
    /// While the result lives, every message of a later snapshot stays readable.
    pub(in crate::broker) fn retain_removed_messages(
        self: &Arc<Self>,
    ) -> Result<Option<impl Sized + use<>>> {
        let retention = self.journal.get().map(|journal| journal.store.retain_removed_entries());
        // Applies the removals that the store no longer retains.
        self.sync_all().map(|()| retention)
    }

    /// Copies the entries of one queue.
    pub(in crate::broker) fn take_queue_snapshot(
        self: &Arc<Self>,
        queue: &Arc<QueueShared>,
    ) -> QueueSnapshot {
        self.update_queue(queue, |state| copy_queue(queue, state, &HashSet::default()))
    }

    /// Copies the entries of every queue that satisfies `predicate`, as of one instant between
    /// commits. Those queues are locked during the copy, and no body is read.
    pub(in crate::broker) fn take_snapshot(
        self: &Arc<Self>,
        predicate: impl Fn(&QueueShared) -> bool,
    ) -> Vec<QueueSnapshot> {
        let gate = loop {
            if let Some(gate) = self.commit_gate.try_write_for(GATE_TIMEOUT) {
                break gate;
            }
            // A timeout wakes the waiting commits, but does not hand the gate over to them.
            thread::sleep(GATE_RETRY_DELAY);
        };
        let registry = self.registry.queues.read();
        let queues: Vec<_> = registry.values().filter(|queue| predicate(queue)).cloned().collect();
        // The gate admits one snapshot, and no other thread holds two queues' locks.
        let mut states: Vec<_> = queues.iter().map(|queue| queue.state.lock()).collect();
        // A key without its message would make an importing broker discard the resend.
        let unconfirmed_keys = self.list_unconfirmed_duplicate_keys();
        let copy_queue = |(queue, state): (_, &mut _)| copy_queue(queue, state, &unconfirmed_keys);
        let snapshots = queues
            .iter()
            .zip(states.iter_mut().map(|state| &mut **state))
            .map(copy_queue)
            .collect();
        drop((states, registry, gate));
        for queue in &queues {
            // Applies the effects of draining the ingress buffer.
            self.update_queue(queue, |_| ());
        }
        snapshots
    }
}

fn copy_queue(
    queue: &Arc<QueueShared>,
    state: &mut QueueState,
    unconfirmed_keys: &HashSet<(u64, String)>,
) -> QueueSnapshot {
    queue.drain_ingress(state);
    let backlog = &state.backlog;
    let mut entries = Vec::new();
    let mut cursor = BrowseCursor::new(backlog);
    while let Some(positions) = cursor.read_page(backlog, 1024) {
        entries.extend(positions.into_iter().filter_map(|position| {
            Some(SnapshotEntry::new(
                backlog.peek_entry(position)?,
                backlog.get_delivery_schedule(position),
                backlog.get_waiting_unit(position),
            ))
        }));
    }
    for detached in state.detached.iter() {
        entries.push(match detached.role {
            DetachedRole::InFlight(token) if !backlog.is_superseded(token) => {
                SnapshotEntry::new(&detached.entry, None, backlog.get_in_flight_unit(token))
            }
            DetachedRole::Moving(unit_sequence) => {
                SnapshotEntry { unit_sequence, ..SnapshotEntry::new(&detached.entry, None, None) }
            }
            _ => continue,
        });
    }
    let is_confirmed = |key: &Arc<str>| {
        unconfirmed_keys.is_empty() || !unconfirmed_keys.contains(&(queue.id, key.to_string()))
    };
    QueueSnapshot {
        queue: queue.clone(),
        entries,
        parked_units: backlog.iter_parked_units().map(str::to_owned).collect(),
        duplicate_keys: queue
            .records
            .lock()
            .duplicate_keys
            .iter()
            .map(|key| key.text.clone())
            .filter(is_confirmed)
            .collect(),
    }
}
