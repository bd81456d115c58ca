//! Tracks drain requests, which determine whether the broker has a message available now.
//!
//! A drain ends when its credit is consumed, either by messages or by a response that advances the
//! delivery count. Artemis and Classic process one drain at a time on another thread, and ignore
//! drains that arrive meanwhile. A drain may therefore receive the stale response to an earlier
//! drain that ended by messages. After such a drain, an empty result is trusted only if it repeats.
//! Artemis may also never respond, so the request is retried.

use std::time::{Duration, Instant};

use crate::runtime::get_backoff_delay;

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The number of responses to treat as stale while an earlier drain may be unfinished.
const MAX_STALE_RESPONSES: u8 = 2;

#[derive(Default)]
pub(super) struct DrainTracker {
    started_count: u64,
    /// The latest drain that the broker responded to.
    last_completed: u64,
    /// The latest drain that found the source empty.
    last_empty: u64,
    current: Option<PendingDrain>,
    stale_response_count: u8,
    /// Whether the broker responds to every drain in order, so that no response is stale.
    pub is_exact: bool,
}

#[derive(Default)]
struct PendingDrain {
    last_sent_at: Option<Instant>,
    retry_count: u32,
    has_received_messages: bool,
}

/// The result of polling for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DrainResult {
    Message,
    Empty,
    /// Retry after a delay: back-to-back drains can each receive the previous drain's response.
    Indeterminate,
}

/// Identifies the first drain that starts after the id is created.
#[derive(Clone, Copy)]
pub(super) struct DrainRequestId(u64);

impl DrainTracker {
    pub(super) fn get_next_request_id(&self) -> DrainRequestId {
        DrainRequestId(self.started_count + 1)
    }

    pub(super) fn get_result(&self, request_id: DrainRequestId) -> Option<DrainResult> {
        let result = if self.last_empty >= request_id.0 {
            DrainResult::Empty
        } else {
            DrainResult::Indeterminate
        };
        (self.last_completed >= request_id.0).then_some(result)
    }

    pub(super) fn is_running(&self) -> bool {
        self.current.is_some()
    }

    pub(super) fn start(&mut self) {
        self.started_count += 1;
        self.current = Some(PendingDrain::default());
    }

    pub(super) fn on_message(&mut self, remaining_credit: u32) {
        if let Some(drain) = &mut self.current {
            drain.has_received_messages = true;
            if remaining_credit == 0 {
                self.current = None;
                self.stale_response_count = if self.is_exact { 0 } else { MAX_STALE_RESPONSES };
            }
        }
    }

    pub(super) fn handle_drained_credit(&mut self) {
        let Some(drain) = self.current.take() else {
            return;
        };
        self.last_completed = self.started_count;
        if self.stale_response_count > 0 {
            self.stale_response_count -= 1;
        } else if !drain.has_received_messages {
            self.last_empty = self.started_count;
            self.stale_response_count = if drain.retry_count > 0 { MAX_STALE_RESPONSES } else { 0 };
        }
    }

    /// Discards the pending drain and stale responses after the link is lost.
    pub(super) fn reset(&mut self) {
        self.current = None;
        self.stale_response_count = 0;
    }

    /// Returns whether to resend the drain request at `now`, with exponential backoff.
    pub(super) fn should_retry(&mut self, now: Instant) -> bool {
        let Some(drain) = &mut self.current else {
            return false;
        };
        let delay = get_backoff_delay(INITIAL_RETRY_DELAY, Duration::MAX, drain.retry_count);
        let should_retry = now - *drain.last_sent_at.get_or_insert(now) >= delay;
        if should_retry {
            drain.last_sent_at = Some(now);
            drain.retry_count += 1;
        }
        should_retry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_drains_until_empty(drains: &mut DrainTracker) -> u8 {
        let request_id = drains.get_next_request_id();
        let drain_count = (1..10).find(|_| {
            drains.start();
            drains.handle_drained_credit();
            drains.get_result(request_id) == Some(DrainResult::Empty)
        });
        drain_count.unwrap()
    }

    #[test]
    fn empty_result_is_trusted_only_after_stale_responses() {
        let mut drains = DrainTracker::default();
        assert_eq!(count_drains_until_empty(&mut drains), 1);
        drains.start();
        drains.on_message(0);
        assert_eq!(count_drains_until_empty(&mut drains), 1 + MAX_STALE_RESPONSES);
        assert_eq!(count_drains_until_empty(&mut drains), 1);
    }

    #[test]
    fn drain_started_before_request_gives_no_result() {
        let mut drains = DrainTracker::default();
        drains.start();
        let request_id = drains.get_next_request_id();
        drains.handle_drained_credit();
        assert_eq!(drains.get_result(request_id), None);
    }
}
