//! The callers that wait for a queue's messages.
//!
//! A change to the queue examines only the waiters that it may concern. A waiter that is found
//! unable to receive is not examined again until the backlog notifies its consumer.

use std::mem;
use std::task::Waker;

use crate::broker::dispatch::{Backlog, ConsumerId};
use crate::runtime::Wakeups;
use crate::util::collections::SortedMap;

/// Identifies a waiter by its consumer and its arrival sequence.
pub(in crate::broker) type ReceiverKey = (ConsumerId, u64);

enum ReceiverState {
    Blocked(Waker),
    /// The waiter keeps its arrival sequence, in case a running caller wins the race.
    Woken {
        claims_shared_entry: bool,
    },
}

#[derive(Default)]
pub(in crate::broker) struct ReceiverList {
    waiters: SortedMap<(ReceiverKey, ReceiverState)>,
    /// By arrival, the blocked waiters that may be able to receive any shared entry.
    shared_candidates: SortedMap<(u64, ConsumerId)>,
    /// By arrival, the blocked waiters that may have an entry through a selector, group or unit.
    specific_candidates: SortedMap<(u64, ConsumerId)>,
    blocked_count: usize,
    /// The number of waiters that were woken for a shared entry.
    shared_claim_count: usize,
    last_sequence: u64,
}

impl ReceiverList {
    #[inline]
    pub fn blocked_count(&self) -> usize {
        self.blocked_count
    }

    /// Appends a waiter, or updates the one with `key`. It is blocked if it has a `waker`.
    pub fn register_waiter(
        &mut self,
        key: &mut Option<ReceiverKey>,
        consumer: ConsumerId,
        waker: Option<&Waker>,
    ) {
        let key = *key.get_or_insert_with(|| {
            self.last_sequence += 1;
            (consumer, self.last_sequence)
        });
        if let Some(waker) = waker {
            self.remove_waiter(key);
            self.waiters.insert((key, ReceiverState::Blocked(waker.clone())));
            self.blocked_count += 1;
            self.shared_candidates.insert((key.1, key.0));
            self.specific_candidates.insert((key.1, key.0));
        } else {
            self.take_waker(key, false);
        }
    }

    #[inline]
    pub fn unregister_waiter(&mut self, key: &mut Option<ReceiverKey>) {
        if let Some(key) = key.take() {
            self.remove_waiter(key);
        }
    }

    fn remove_waiter(&mut self, key: ReceiverKey) {
        self.take_waker(key, false);
        if let Some((_, ReceiverState::Woken { claims_shared_entry: true })) =
            self.waiters.remove(key)
        {
            self.shared_claim_count -= 1;
        }
    }

    /// Marks the waiter with `key` as woken, and returns its waker if it was blocked.
    fn take_waker(&mut self, key: ReceiverKey, claims_shared_entry: bool) -> Option<Waker> {
        let (_, state @ ReceiverState::Blocked(_)) = self.waiters.get_mut(key)? else {
            return None;
        };
        self.blocked_count -= 1;
        self.shared_claim_count += usize::from(claims_shared_entry);
        self.shared_candidates.remove(key.1);
        self.specific_candidates.remove(key.1);
        match mem::replace(state, ReceiverState::Woken { claims_shared_entry }) {
            ReceiverState::Blocked(waker) => Some(waker),
            ReceiverState::Woken { .. } => None,
        }
    }

    /// Makes the blocked waiters of `consumer` candidates for the next wake-up.
    pub fn add_candidates(&mut self, consumer: ConsumerId) {
        for (_, sequence) in iter_blocked_keys(&self.waiters, Some(consumer)) {
            self.shared_candidates.insert((sequence, consumer));
            self.specific_candidates.insert((sequence, consumer));
        }
    }

    /// Wakes the waiters of `consumer`, or with `None` all waiters.
    pub fn wake_all(&mut self, consumer: Option<ConsumerId>, wakeups: &mut Wakeups) {
        for key in Vec::from_iter(iter_blocked_keys(&self.waiters, consumer)) {
            wakeups.extend(self.take_waker(key, false));
        }
    }

    /// Wakes, in arrival order, the waiters that could receive from `backlog`. If `is_one_per_entry`
    /// is set, it stops when each ready entry has a woken waiter.
    pub fn wake_ready(
        &mut self,
        backlog: &mut Backlog,
        is_one_per_entry: bool,
        wakeups: &mut Wakeups,
    ) {
        let exceeds = |entry_count: usize, claim_count| {
            entry_count > if is_one_per_entry { claim_count } else { 0 }
        };
        while exceeds(backlog.get_ready_count(), self.waiters.len() - self.blocked_count) {
            let specific = self.specific_candidates.first().copied();
            let (key, is_shared, is_ready);
            if exceeds(backlog.count_shared_entries(), self.shared_claim_count)
                && let Some(&(sequence, consumer)) = self.shared_candidates.first()
                && specific.is_none_or(|(other_sequence, _)| sequence < other_sequence)
            {
                self.shared_candidates.pop_first();
                key = (consumer, sequence);
                is_shared = true;
                is_ready = backlog.poll_shared_entries(consumer);
            } else if let Some((sequence, consumer)) = self.specific_candidates.pop_first() {
                key = (consumer, sequence);
                is_shared = false;
                is_ready = backlog.poll_specific_entries(consumer);
            } else {
                return;
            }
            if is_ready {
                wakeups.extend(self.take_waker(key, is_shared));
            }
        }
    }
}

/// Iterates over the blocked waiters of `consumer`, or with `None` of all consumers.
fn iter_blocked_keys(
    waiters: &SortedMap<(ReceiverKey, ReceiverState)>,
    consumer: Option<ConsumerId>,
) -> impl Iterator<Item = ReceiverKey> {
    let start = consumer.or_else(|| waiters.first().map(|((first, _), _)| *first));
    (start.into_iter().flat_map(|start| waiters.iter_from((start, 0))))
        .take_while(move |((id, _), _)| consumer.is_none_or(|consumer| *id == consumer))
        .filter(|(_, state)| matches!(state, ReceiverState::Blocked(_)))
        .map(|(key, _)| *key)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::broker::dispatch::{
        ConsumerConfig, ConsumerStatus, Entry, IdleGroupBudget, NextEntry, OrderingKeys,
    };
    use crate::broker::queue::QueueState;
    use crate::message::Message;

    fn add_random_consumer(
        backlog: &mut Backlog,
        global_id: u64,
        random: &mut fastrand::Rng,
    ) -> ConsumerId {
        let session_id = random.u64(..4);
        let selector = random.bool().then(|| format!("n = {}", random.u8(..2)).parse().unwrap());
        let id = backlog.add_consumer(ConsumerConfig {
            global_id,
            session_id,
            connection_id: 1,
            client_id: None,
            selector,
            is_exclusive: random.u8(..12) == 0,
            allows_multiple_in_flight: session_id < 2,
            is_pooled: session_id == 3,
        });
        backlog.set_consumer_status(id, ConsumerStatus::Started);
        id
    }

    fn push_random_entry(backlog: &mut Backlog, random: &mut fastrand::Rng) {
        let [unit, group] = [(); 2].map(|()| ["a", "b"].get(random.usize(..4)).copied());
        let keys =
            OrderingKeys { unit, group, closes_group: random.u8(..4) == 0, last_value: None };
        let entry = Entry::new(Message::empty().with_property("n", random.i32(0..2)));
        backlog.push_entry(entry, &keys, None, None);
    }

    #[test]
    fn random_operations_leave_no_blocked_waiter_that_could_receive() {
        for seed in 0..300 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut state = QueueState::new(Arc::default(), IdleGroupBudget::default());
            let mut consumers = Vec::from_iter(
                (0..6).map(|id| (add_random_consumer(&mut state.backlog, id, random), None)),
            );
            let mut in_flight = Vec::new();
            for iteration in 6..200 {
                let backlog = &mut state.backlog;
                let (id, key) = &mut consumers[random.usize(..6)];
                match random.u8(..16) {
                    0 => backlog.is_paused = random.u8(..3) == 0,
                    1 => {
                        let status = if random.u8(..3) == 0 {
                            ConsumerStatus::Stopped
                        } else {
                            ConsumerStatus::Started
                        };
                        backlog.set_consumer_status(*id, status);
                    }
                    2 => {
                        state.receivers.unregister_waiter(key);
                        backlog.set_consumer_status(*id, ConsumerStatus::Closed);
                        *id = add_random_consumer(backlog, iteration, random);
                    }
                    3 | 4 => assert!(backlog.release_scheduled_entries(1)),
                    5..12 if !in_flight.is_empty() => {
                        let (entry, token) = in_flight.swap_remove(random.usize(..in_flight.len()));
                        match random.u8(..5) {
                            retry_at_nanos @ 0..2 => backlog.requeue_entry(
                                entry,
                                token,
                                (retry_at_nanos > 0).then_some(1),
                            ),
                            _ => backlog.settle_entry(token, false),
                        }
                    }
                    _ => push_random_entry(backlog, random),
                }

                // Each consumer that is not blocked receives until it blocks.
                loop {
                    state.wake_ready_consumers();
                    let waiters = &state.receivers.waiters;
                    let is_blocked =
                        |key| matches!(waiters.get(key), Some((_, ReceiverState::Blocked(_))));
                    let Some((id, key)) =
                        consumers.iter_mut().find(|(_, key)| !key.is_some_and(is_blocked))
                    else {
                        break;
                    };
                    if let NextEntry::Found(position) = state.backlog.find_next_entry(*id) {
                        state.receivers.unregister_waiter(key);
                        in_flight.extend(state.backlog.dequeue_entry(*id, position, || 1));
                    } else {
                        state.receivers.register_waiter(key, *id, Some(Waker::noop()));
                    }
                }
                assert_eq!(
                    (state.receivers.blocked_count, state.receivers.shared_claim_count),
                    (6, 0)
                );
                for (id, _) in &consumers {
                    let next = state.backlog.find_next_entry(*id);
                    assert!(matches!(next, NextEntry::Empty), "seed {seed}, iteration {iteration}");
                }
            }
        }
    }
}
