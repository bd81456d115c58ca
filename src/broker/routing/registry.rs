//! The table of queues by name.

use std::hash::Hash;
use std::mem;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::broker::queue::{Counts, QueueShared};
use crate::names::QueueName;
use crate::settings::ResolvedPolicy;
use crate::util::sync::{Mutex, RwLock};

#[derive(Default)]
pub(in crate::broker) struct QueueRegistry {
    pub queues: RwLock<HashMap<QueueName, Arc<QueueShared>>>,
    pub removed_queue_counts: Mutex<Counts>,
    policies: Mutex<HashSet<Arc<ResolvedPolicy>>>,
}

impl QueueRegistry {
    /// Every send and receive reads its queue's policy, so equal policies share one allocation.
    pub fn intern_policy(&self, policy: ResolvedPolicy) -> Arc<ResolvedPolicy> {
        intern_value(&mut self.policies.lock(), policy)
    }

    pub fn list_queues(&self) -> Vec<Arc<QueueShared>> {
        self.queues.read().values().cloned().collect()
    }

    /// Holds the table's lock, so that a queue that is being removed counts exactly once.
    pub fn sum_counts(&self) -> Counts {
        let queues = self.queues.read();
        let mut counts = *self.removed_queue_counts.lock();
        for queue in queues.values() {
            counts += queue.state.lock().counts;
        }
        counts
    }

    /// Removes `queue` from the locked table `queues`. Returns `false` if it is not there.
    pub fn remove_queue(
        &self,
        queues: &mut HashMap<QueueName, Arc<QueueShared>>,
        queue: &QueueShared,
    ) -> bool {
        if queues.get(&queue.name).is_none_or(|found| found.id != queue.id) {
            return false;
        }
        queues.remove(&queue.name);
        if queues.capacity() > 1024.max(8 * queues.len()) {
            queues.shrink_to_fit();
        }
        let counts = mem::take(&mut queue.state.lock().counts);
        *self.removed_queue_counts.lock() += counts;
        true
    }
}

fn intern_value<T: Hash + Eq>(values: &mut HashSet<Arc<T>>, value: T) -> Arc<T> {
    if let Some(interned) = values.get(&value) {
        return interned.clone();
    }
    let value = Arc::new(value);
    values.insert(value.clone());
    value
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::hash::Hasher;

    use super::*;

    thread_local! {
        static COMPARISON_COUNT: Cell<u64> = const { Cell::new(0) };
    }

    #[derive(Eq)]
    struct CountedPolicy(ResolvedPolicy);

    impl PartialEq for CountedPolicy {
        fn eq(&self, other: &Self) -> bool {
            COMPARISON_COUNT.set(COMPARISON_COUNT.get() + 1);
            self.0 == other.0
        }
    }

    impl Hash for CountedPolicy {
        fn hash<H: Hasher>(&self, hasher: &mut H) {
            self.0.hash(hasher);
        }
    }

    #[test]
    fn interning_comparison_count_is_independent_of_policy_count() {
        const POLICY_COUNT: u64 = 2000;
        let mut policies = HashSet::default();
        for max_messages in 0..POLICY_COUNT {
            let policy = ResolvedPolicy { max_messages, ..ResolvedPolicy::default() };
            let first = intern_value(&mut policies, CountedPolicy(policy.clone()));
            assert!(Arc::ptr_eq(&first, &intern_value(&mut policies, CountedPolicy(policy))));
        }
        assert_eq!(policies.len() as u64, POLICY_COUNT);
        let comparison_count = COMPARISON_COUNT.get();
        assert!(comparison_count < 10 * POLICY_COUNT, "{comparison_count} comparisons");
    }
}
