//! The reference broker's limit on a queue's message count.
//!
//! Memory is charged by allocation, which the reference cannot predict. Byte limits are therefore
//! checked by the histories in `invariants`.

use super::queue::{EntryStatus, ModelEntry, ModelMessage};
use super::reference::{ExpectedError, ReferenceBroker};

/// The number of messages that a transaction has added to and removed from one queue.
pub(super) struct TransactionCounts {
    pub added: u64,
    pub removed: u64,
}

impl ReferenceBroker {
    /// Checks that queue `index` accepts `message`.
    pub(super) fn check_capacity(
        &self,
        index: usize,
        message: &ModelMessage,
        TransactionCounts { added, removed }: TransactionCounts,
    ) -> Result<(), ExpectedError> {
        let queue = &self.queues[index];
        let (policy, spec) = (queue.policy, message.spec);
        // The limit does not apply to a transaction that removes at least as much as it adds.
        if added < removed {
            return Ok(());
        }
        if added >= policy.max_messages {
            return Err(ExpectedError::NeverFits);
        }
        let is_duplicate = queue.keys.iter().any(|(key, _)| Some(*key) == spec.key);
        let replaces_value = queue.find_last_value(&spec).is_some_and(ModelEntry::is_queued);
        let has_capacity = queue.entries.len() as u64 - removed < policy.max_messages;
        if has_capacity || policy.drops_oldest || is_duplicate || replaces_value {
            Ok(())
        } else {
            Err(ExpectedError::Full)
        }
    }

    /// Drops the oldest waiting entry if queue `index` exceeds its limit and has more than
    /// `min_waiting_count` waiting entries. Returns whether it dropped one.
    pub(super) fn drop_oldest_entry(&mut self, index: usize, min_waiting_count: u64) -> bool {
        let queue = &self.queues[index];
        let depth = queue.count_entries(|entry| entry.status != EntryStatus::Uncommitted);
        let waiting = queue.entries.iter().filter(|entry| entry.is_queued());
        if queue.policy.drops_oldest
            && depth > queue.policy.max_messages
            && queue.count_entries(ModelEntry::is_queued) > min_waiting_count
            && let Some(oldest) = waiting.min_by_key(|entry| entry.sequence)
        {
            self.counts.dropped += 1;
            self.remove_entry((index, oldest.id));
            return true;
        }
        false
    }
}
