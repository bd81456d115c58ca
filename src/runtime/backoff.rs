//! Exponential backoff.

use std::time::Duration;

/// Returns `initial_delay` doubled `retry_count` times, and at most `max_delay`.
pub(crate) fn get_backoff_delay(
    initial_delay: Duration,
    max_delay: Duration,
    retry_count: u32,
) -> Duration {
    initial_delay.saturating_mul(2u32.saturating_pow(retry_count)).min(max_delay)
}
