//! Prevents late transfers from overtaking returned messages.
//!
//! Artemis may dispatch a message while it drains the credit for it. That late transfer waits
//! outside the queue and uses the next credit, so it overtakes messages that were returned
//! meanwhile. After returning messages, a consumer therefore requests and releases one message at a
//! time, until the same message arrives twice in a row. That message came from the queue, so no
//! late transfer remains.

use std::hash::{DefaultHasher, Hasher};

#[derive(Default)]
pub(super) struct LateTransferFilter {
    /// An upper bound on the number of late transfers.
    max_late_count: u32,
    is_flushing: bool,
    last_released_hash: Option<u64>,
}

impl LateTransferFilter {
    pub(super) fn handle_drained_credit(&mut self, credit: u32) {
        self.max_late_count = self.max_late_count.max(credit);
    }

    pub(super) fn on_deliveries_returned(&mut self) {
        self.is_flushing = self.max_late_count > 0;
        self.last_released_hash = None;
    }

    /// Returns the maximum outstanding credit.
    pub(super) fn credit_limit(&self) -> u32 {
        if self.is_flushing { 1 } else { u32::MAX }
    }

    /// Records a transfer and returns whether it must be released to restore the queue order.
    pub(super) fn must_release(&mut self, encoded: &[u8]) -> bool {
        let may_be_late = self.max_late_count > 0;
        self.max_late_count = self.max_late_count.saturating_sub(1);
        if self.is_flushing {
            let mut hasher = DefaultHasher::new();
            hasher.write(encoded);
            let hash = Some(hasher.finish());
            if may_be_late && self.last_released_hash != hash {
                self.last_released_hash = hash;
            } else {
                *self = Self::default();
            }
        }
        self.is_flushing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect_released(drained_credit: u32, transfers: &str) -> String {
        let mut filter = LateTransferFilter::default();
        filter.handle_drained_credit(drained_credit);
        filter.on_deliveries_returned();
        let released = transfers.bytes().filter(|transfer| filter.must_release(&[*transfer]));
        released.map(char::from).collect()
    }

    #[test]
    fn transfers_are_released_until_consecutive_duplicate() {
        assert_eq!(collect_released(100, "xyaabxy"), "xya");
    }

    #[test]
    fn released_count_is_limited_to_drained_credit() {
        assert_eq!(collect_released(2, "abcdef"), "ab");
        assert_eq!(collect_released(0, "abcdef"), "");
    }
}
