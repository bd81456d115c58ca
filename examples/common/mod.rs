//! Helpers for the examples that use listeners.

use std::thread;
use std::time::{Duration, Instant};

use nookmq::{Broker, Queue};

/// Waits until `listener_count` listeners are idle on `queue`.
///
/// Applications do not need this. The examples use it to be deterministic: the listener that has
/// been idle longest receives the next message, unless a running listener dequeues it first.
pub fn wait_until_idle(broker: &Broker, queue: &Queue, listener_count: u64) -> nookmq::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    while broker.queue_stats(queue)?.waiting_consumers != listener_count {
        assert!(
            Instant::now() < deadline,
            "{listener_count} listeners did not become idle within 30 s"
        );
        thread::yield_now();
    }
    Ok(())
}
