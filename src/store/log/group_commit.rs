//! Group commit: concurrent callers share one sync.
//!
//! Callers that commit in a loop would otherwise form two groups, each waiting during the other's
//! sync. A sync is therefore delayed until as many callers are waiting as for the previous sync, and
//! the caller that completes the group runs it. A single caller is never delayed.

use crate::runtime::SpinPolicy;
use crate::store::io::Result;
use crate::util::sync::atomic::{AtomicU64, Ordering};
use crate::util::sync::{Instant, Mutex, thread};
use std::time::Duration;

const MAX_COMMIT_DELAY: Duration = Duration::from_millis(2);
const MAX_UNDELAYED_SYNCS: u32 = 256;

#[derive(Default)]
pub(crate) struct GroupCommit {
    synced_position: AtomicU64,
    state: Mutex<GroupCommitState>,
    spin_policy: SpinPolicy,
}

#[derive(Default)]
struct GroupCommitState {
    is_syncing: bool,
    /// Each waiting thread, with the position that it waits for.
    waiters: Vec<(u64, thread::Thread)>,
    /// The number of callers that ran or waited during the last sync.
    expected_group_size: usize,
    /// The duration of the last sync, which is the longest delay that can be beneficial.
    commit_delay: Duration,
    /// When the delay ends, and the only waiter that parks with a timeout.
    deadline: Option<(Instant, thread::ThreadId)>,
    /// The number of upcoming syncs that skip the delay because an earlier delay timed out.
    undelayed_sync_count: u32,
    /// The value of `undelayed_sync_count` after the next timeout.
    next_undelayed_sync_count: u32,
}

enum SyncRole {
    Leader,
    Follower { timeout: Option<Duration> },
}

impl GroupCommitState {
    fn select_sync_role(&mut self, thread_id: thread::ThreadId) -> SyncRole {
        if self.is_syncing {
            return SyncRole::Follower { timeout: None };
        }
        if self.undelayed_sync_count > 0 {
            self.undelayed_sync_count -= 1;
            return SyncRole::Leader;
        }
        if self.waiters.len() + 1 >= self.expected_group_size {
            if self.expected_group_size > 1 {
                self.next_undelayed_sync_count /= 2;
            }
            return SyncRole::Leader;
        }
        let now = Instant::now();
        let (deadline, timer_thread_id) =
            *self.deadline.get_or_insert((now + self.commit_delay, thread_id));
        if now < deadline {
            let timeout = (timer_thread_id == thread_id).then(|| deadline - now);
            return SyncRole::Follower { timeout };
        }
        self.undelayed_sync_count = self.next_undelayed_sync_count;
        self.next_undelayed_sync_count =
            (2 * self.next_undelayed_sync_count + 1).min(MAX_UNDELAYED_SYNCS);
        SyncRole::Leader
    }
}

impl GroupCommit {
    pub(crate) fn new(synced_position: u64) -> Self {
        Self { synced_position: AtomicU64::new(synced_position), ..Self::default() }
    }

    pub(crate) fn synced_position(&self) -> u64 {
        self.synced_position.load(Ordering::Acquire)
    }

    /// Blocks until the log is synced up to `position`. `sync` runs on one thread at a time, and
    /// returns the position that it reached. After one failure it must always fail.
    pub(crate) fn sync_up_to(
        &self,
        position: u64,
        sync: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        while self.synced_position() < position {
            let current_thread = thread::current();
            let mut state = self.state.lock();
            if self.synced_position() >= position {
                break;
            }
            state.waiters.retain(|(_, waiter)| waiter.id() != current_thread.id());
            let SyncRole::Follower { timeout } = state.select_sync_role(current_thread.id()) else {
                state.is_syncing = true;
                state.deadline = None;
                drop(state);
                return self.run_leader_sync(sync);
            };
            state.waiters.push((position, current_thread));
            let (last_synced, sync_duration) = (self.synced_position(), state.commit_delay);
            drop(state);
            let start_time = Instant::now();
            let has_progressed = || self.synced_position() > last_synced;
            self.spin_policy.yield_during_operation(sync_duration, timeout, has_progressed);
            match timeout {
                _ if has_progressed() => {}
                Some(timeout) => thread::park_timeout(timeout.saturating_sub(start_time.elapsed())),
                None => thread::park(),
            }
        }
        Ok(())
    }

    fn run_leader_sync(&self, sync: impl FnOnce() -> Result<u64>) -> Result<()> {
        let start_time = Instant::now();
        let result = sync();
        let mut state = self.state.lock();
        state.is_syncing = false;
        state.commit_delay = start_time.elapsed().min(MAX_COMMIT_DELAY);
        state.expected_group_size = if result.is_ok() { state.waiters.len() + 1 } else { 0 };
        if let Ok(synced_position) = result {
            self.synced_position.store(synced_position, Ordering::Release);
        }
        let is_complete =
            |&mut (position, _): &mut _| result.is_err() || position <= self.synced_position();
        let mut woken_waiters: Vec<_> = state.waiters.extract_if(.., is_complete).collect();
        // One waiter that this sync did not cover is woken to run the next sync.
        woken_waiters.extend(state.waiters.first().cloned());
        drop(state);
        for (_, waiter) in woken_waiters.iter().rev() {
            waiter.unpark();
        }
        result.map(drop)
    }
}
