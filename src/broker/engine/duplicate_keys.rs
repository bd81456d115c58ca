//! The broker-wide limit on duplicate keys.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::lease::{QUEUE_OVERHEAD_BYTES, UNCHARGED_QUEUE_COUNT};
use super::{Engine, Event};
use crate::broker::persistence::{OptionalFrame, QueueRecords};
use crate::broker::queue::QueueShared;
use crate::settings::BrokerSettings;
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicU64, Ordering};

/// The memory that keys may use however low `memory_limit` is. It fits a window of the default size.
const MIN_LIMIT_BYTES: u64 = 8 << 20;
/// The number of keys that are evicted from one queue in one frame.
const EVICTION_BATCH_SIZE: usize = 64;

/// Keys have a limit of their own, so that they never prevent a send.
pub(super) struct DuplicateKeyBudget {
    limit_bytes: u64,
    used_bytes: AtomicU64,
    /// A queue with keys stays registered and is charged to the memory budget, so such queues are
    /// limited to half of it.
    max_window_count: u64,
    window_count: AtomicU64,
    eviction_lock: Mutex<()>,
}

impl DuplicateKeyBudget {
    pub fn new(settings: &BrokerSettings) -> Self {
        let disk_bytes = settings.disk_limit.map_or(u64::MAX, |limit| limit / 4);
        Self {
            limit_bytes: (settings.memory_limit / 2).max(MIN_LIMIT_BYTES).min(disk_bytes),
            used_bytes: AtomicU64::new(0),
            max_window_count: UNCHARGED_QUEUE_COUNT as u64
                + settings.memory_limit / 2 / QUEUE_OVERHEAD_BYTES,
            window_count: AtomicU64::new(0),
            eviction_lock: Mutex::new(()),
        }
    }

    /// Whether the keys exceed `eighths` eighths of either limit.
    fn exceeds_limits(&self, eighths: u64) -> bool {
        self.used_bytes.load(Ordering::Relaxed) > self.limit_bytes / 8 * eighths
            || self.window_count.load(Ordering::Relaxed) > self.max_window_count / 8 * eighths
    }

    /// Runs `update` on the records of `queue`, and accounts for the keys that it adds or removes.
    pub fn track_update<R>(
        &self,
        queue: &QueueShared,
        update: impl FnOnce(&mut QueueRecords) -> R,
    ) -> R {
        let mut records = queue.records.lock();
        let old_bytes = records.duplicate_keys.get_used_bytes();
        let result = update(&mut records);
        let new_bytes = records.duplicate_keys.get_used_bytes();
        if new_bytes != old_bytes {
            self.used_bytes.fetch_add(new_bytes.wrapping_sub(old_bytes), Ordering::Relaxed);
            if old_bytes == 0 {
                self.window_count.fetch_add(1, Ordering::Relaxed);
            } else if new_bytes == 0 {
                self.window_count.fetch_sub(1, Ordering::Relaxed);
            }
        }
        result
    }
}

impl Engine {
    /// Adds `key` to the window of `queue`. Returns `false` if it is there already.
    pub(in crate::broker) fn insert_duplicate_key(
        &self,
        queue: &QueueShared,
        records: &mut QueueRecords,
        frame: OptionalFrame<'_, '_>,
        key: &str,
        is_persistent: bool,
    ) -> bool {
        let now_millis = self.clock.get_unix_millis();
        records.insert_duplicate_key(
            frame,
            key,
            now_millis,
            is_persistent,
            queue.policy.duplicate_window,
        )
    }

    /// If the keys exceed their limit, evicts the oldest of all queues down to seven eighths of it.
    pub(in crate::broker) fn evict_excess_duplicate_keys(self: &Arc<Self>) {
        let budget = &self.duplicate_key_budget;
        if !budget.exceeds_limits(8) {
            return;
        }
        let Some(_guard) = budget.eviction_lock.try_lock() else { return };
        let queues = self.registry.list_queues();
        let get_oldest = |index: usize| {
            let inserted_at_millis =
                queues[index].records.lock().duplicate_keys.iter().next()?.inserted_at_millis;
            Some(Reverse((inserted_at_millis, queues[index].id, index)))
        };
        let mut oldest_first: BinaryHeap<_> = (0..queues.len()).filter_map(get_oldest).collect();
        let mut evicted_counts = vec![0; queues.len()];
        while budget.exceeds_limits(7)
            && let Some(Reverse((.., index))) = oldest_first.pop()
        {
            let mut count = 0;
            self.update_records(&queues[index], |records, mut frame| {
                while count < EVICTION_BATCH_SIZE && !records.duplicate_keys.is_empty() {
                    records.remove_oldest_duplicate_key(frame.as_deref_mut());
                    count += 1;
                }
            });
            evicted_counts[index] += count as u64;
            // A stopped store evicts nothing.
            if count > 0 {
                oldest_first.extend(get_oldest(index));
            }
        }
        for (queue, count) in queues.iter().zip(evicted_counts).filter(|(_, count)| *count > 0) {
            self.events
                .emit_event(|| Event::DuplicateKeysEvicted { queue: queue.name.clone(), count });
            // Unregisters a queue that remained only for its keys.
            self.update_queue(queue, |_| ());
        }
    }
}
