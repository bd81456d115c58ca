//! The redelivery delay of a failed message.

use std::time::Duration;

use crate::runtime::get_backoff_delay;

/// The delay before each redelivery of a message whose processing failed.
///
/// By default, the first redelivery is immediate. The next delay is 1 second, and the delay then
/// doubles up to 1 minute.
///
/// ```
/// use nookmq::Backoff;
/// use std::time::Duration;
///
/// let delays: Vec<u64> = (1..=9).map(|failures| Backoff::default().delay(failures).as_secs()).collect();
/// assert_eq!(delays, [0, 1, 2, 4, 8, 16, 32, 60, 60]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backoff {
    pub(crate) immediate: u32,
    pub(crate) start: Duration,
    pub(crate) max: Duration,
}

impl Backoff {
    /// Creates a backoff that redelivers every message immediately.
    pub const fn none() -> Self {
        Self::fixed(Duration::ZERO)
    }

    /// Creates a backoff that waits for `delay` before every redelivery.
    pub const fn fixed(delay: Duration) -> Self {
        Self::doubling(delay, delay)
    }

    /// Creates an exponential backoff whose delay begins at `start` and doubles up to `max`.
    ///
    /// If `max` is less than `start`, creating a broker with this backoff fails.
    pub const fn doubling(start: Duration, max: Duration) -> Self {
        Self { immediate: 0, start, max }
    }

    /// Makes the first `redeliveries` redeliveries immediate. The delays apply to the later ones.
    #[must_use]
    pub const fn after_immediate(self, redeliveries: u32) -> Self {
        Self { immediate: redeliveries, ..self }
    }

    /// Returns the delay before the redelivery of a message that has failed `failures` times.
    pub fn delay(&self, failures: u32) -> Duration {
        match failures.saturating_sub(1).checked_sub(self.immediate) {
            Some(retry_count) => get_backoff_delay(self.start, self.max, retry_count),
            None => Duration::ZERO,
        }
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        let Self { start, max, .. } = self;
        if max < start {
            return Err(format!("backoff max must be at least start ({start:?}), got {max:?}"));
        }
        Ok(())
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::doubling(Duration::from_secs(1), Duration::from_secs(60)).after_immediate(1)
    }
}
