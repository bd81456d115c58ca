//! Senders that wait for capacity.

use std::collections::BTreeMap;
use std::task::Waker;

use crate::runtime::Wakeups;

/// A waiter's position: its rank, then its arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::broker) struct GrantId(u64, u64);

/// Whoever releases capacity reserves it for the first waiters and wakes only those, so a later
/// send cannot overtake them. A waiter that is no longer in the queue owns what it requested.
pub(in crate::broker) struct GrantQueue<T> {
    waiters: BTreeMap<GrantId, (T, Waker)>,
    arrival_count: u64,
}

impl<T> Default for GrantQueue<T> {
    fn default() -> Self {
        Self { waiters: BTreeMap::new(), arrival_count: 0 }
    }
}

impl<T> GrantQueue<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Returns whether the caller owns its `request`. If not, and there is a `waker`, it waits under `id`.
    ///
    /// A session that holds capacity which the waiters may need has a `priority_rank`. It goes
    /// before them, lowest rank first, or each would wait for the other.
    pub fn poll_grant(
        &mut self,
        id: &mut Option<GrantId>,
        request: T,
        priority_rank: Option<u64>,
        waker: Option<&Waker>,
        try_reserve: impl FnOnce(&T) -> bool,
    ) -> bool {
        if let Some(known_id) = id {
            let Some((_, known_waker)) = self.waiters.get_mut(known_id) else {
                *id = None;
                return true;
            };
            if let Some(waker) = waker {
                known_waker.clone_from(waker);
            }
            return false;
        }
        if (priority_rank.is_some() || self.is_empty()) && try_reserve(&request) {
            return true;
        }
        if let Some(waker) = waker {
            self.arrival_count += 1;
            let new_id = GrantId(priority_rank.unwrap_or(u64::MAX), self.arrival_count);
            self.waiters.insert(*id.insert(new_id), (request, waker.clone()));
        }
        false
    }

    /// Returns `false` if the request has been granted, and must therefore be released.
    #[must_use]
    pub fn cancel_request(&mut self, id: GrantId) -> bool {
        self.waiters.remove(&id).is_some()
    }

    /// Grants requests in order, until `try_reserve` fails.
    pub fn grant_requests(
        &mut self,
        wakeups: &mut Wakeups,
        mut try_reserve: impl FnMut(&T) -> bool,
    ) {
        while let Some(first) = self.waiters.first_entry()
            && try_reserve(&first.get().0)
        {
            wakeups.push(first.remove().1);
        }
    }

    pub fn clone_wakers(&self) -> Wakeups {
        self.waiters.values().map(|(_, waker)| waker.clone()).collect()
    }
}
