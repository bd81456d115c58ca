//! The adaptive prefetch window of a consumer.
//!
//! A prefetched message is unavailable to other consumers, and a message of higher priority cannot
//! precede it. A consumer therefore requests one message at a time until round trips limit its
//! throughput, and then prefetches only as many as it receives in one sample period.

use std::time::{Duration, Instant};

const SAMPLE_PERIOD: Duration = Duration::from_millis(100);
/// A consumer that receives fewer messages per period, and is not starved, does not prefetch.
const MIN_RECEIVE_COUNT: u32 = 32;
const MAX_PREFETCH_BYTES: usize = 16 << 20;
/// The initial and maximum credit of a browser.
const BROWSER_CREDIT: (u32, u32) = (8, 64);

#[derive(Default)]
pub(super) struct PrefetchWindow {
    limit: u32,
    /// The number of messages received in the current period.
    period_receive_count: u32,
    /// The number of messages received since the consumer was last slower than the broker.
    consecutive_receive_count: u32,
    /// The size of the largest recent message.
    max_message_bytes: usize,
    period_start: Option<Instant>,
}

impl PrefetchWindow {
    pub(super) fn new(limit: u32) -> Self {
        Self { limit, ..Self::default() }
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.limit > 0
    }

    /// Returns the target number of buffered plus in-flight messages.
    pub(super) fn target_count(&self) -> u32 {
        if self.consecutive_receive_count < MIN_RECEIVE_COUNT {
            return 0;
        }
        self.consecutive_receive_count.min(self.limit).min(self.get_count_within_byte_limit())
    }

    pub(super) fn browser_credit(&self) -> u32 {
        let (initial_credit, max_credit) = BROWSER_CREDIT;
        let credit = self.consecutive_receive_count.clamp(initial_credit, max_credit);
        credit.min(self.get_count_within_byte_limit()).max(1)
    }

    fn get_count_within_byte_limit(&self) -> u32 {
        (MAX_PREFETCH_BYTES / self.max_message_bytes.max(1)) as u32
    }

    /// Credit counts messages, so large messages can use credit that was sized for small ones.
    pub(super) fn exceeds_byte_limit(&self, prefetch_bytes: usize) -> bool {
        prefetch_bytes > 2 * MAX_PREFETCH_BYTES + self.max_message_bytes
    }

    pub(super) fn record_message_size(&mut self, size: usize) {
        self.max_message_bytes =
            size.max(self.max_message_bytes - self.max_message_bytes.div_ceil(64));
    }

    /// Gives a consumer that was starved a full period to receive the first buffered message.
    pub(super) fn restart_period_if_unused(&mut self) {
        if self.period_receive_count == 0 {
            self.period_start = None;
        }
    }

    pub(super) fn record_receive(&mut self) {
        self.period_receive_count = self.period_receive_count.saturating_add(1);
        self.consecutive_receive_count = self.consecutive_receive_count.saturating_add(1);
    }

    /// Resets the window after a rollback; otherwise every rollback would release a full window.
    pub(super) fn reset(&mut self) {
        *self = Self::new(self.limit);
    }

    /// Returns whether a period has ended with far fewer receives than `prefetch_count`.
    pub(super) fn has_excess_prefetch(
        &mut self,
        now: Instant,
        prefetch_count: u32,
        is_starved: bool,
    ) -> bool {
        if now - *self.period_start.get_or_insert(now) < SAMPLE_PERIOD {
            return false;
        }
        self.period_start = None;
        let period_receive_count = std::mem::take(&mut self.period_receive_count);
        if !is_starved {
            self.consecutive_receive_count = period_receive_count;
        }
        !is_starved && prefetch_count > period_receive_count.saturating_mul(4)
    }

    /// Whether further periods leave the window unchanged if the consumer receives nothing.
    pub(super) fn is_idle(&self, is_starved: bool) -> bool {
        self.period_receive_count == 0 && (is_starved || self.consecutive_receive_count == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_window_after_receives(count: u32) -> PrefetchWindow {
        let mut window = PrefetchWindow::new(1000);
        (0..count).for_each(|_| window.record_receive());
        window
    }

    fn end_period(window: &mut PrefetchWindow, prefetch_count: u32, is_starved: bool) -> bool {
        let start = Instant::now();
        assert!(!window.has_excess_prefetch(start, prefetch_count, is_starved));
        window.has_excess_prefetch(start + SAMPLE_PERIOD, prefetch_count, is_starved)
    }

    #[test]
    fn window_opens_only_at_min_receive_count() {
        assert_eq!(create_window_after_receives(MIN_RECEIVE_COUNT - 1).target_count(), 0);
        assert_eq!(create_window_after_receives(100).target_count(), 100);
        assert_eq!(create_window_after_receives(5000).target_count(), 1000);
    }

    #[test]
    fn window_closes_when_consumer_is_idle() {
        let mut window = create_window_after_receives(5000);
        assert!(!end_period(&mut window, 1000, false));
        assert!(end_period(&mut window, 1000, false));
        assert_eq!(window.target_count(), 0);
    }

    #[test]
    fn window_opens_when_consumer_is_starved() {
        let mut window = PrefetchWindow::new(1000);
        for _ in 0..MIN_RECEIVE_COUNT {
            window.record_receive();
            assert!(!end_period(&mut window, 1, true));
        }
        assert_eq!(window.target_count(), MIN_RECEIVE_COUNT);
    }

    #[test]
    fn window_shrinks_for_large_messages() {
        let mut window = create_window_after_receives(5000);
        window.record_message_size(4 << 20);
        assert_eq!(window.target_count(), 4);
    }
}
