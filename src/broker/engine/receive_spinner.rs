//! What a thread does between finding its queue empty and parking.
//!
//! A consumer that takes each message of a fast stream on arrival makes both sides contend on the
//! same cache lines. In a stream it therefore waits for `batch_delay` and dequeues a batch.

use std::time::Duration;

use crate::broker::queue::QueueShared;
use crate::runtime::{SpinMode, SpinPolicy, yield_for};
use crate::util::sync::atomic::{AtomicU8, Ordering};
use crate::util::sync::{Instant, Mutex};

/// No delay is needed if this many messages accumulate without one.
const SUFFICIENT_BATCH_SIZE: usize = 96;
/// No delay is needed if the queue was last empty this long ago, as for one of many polled consumers.
const MAX_STREAM_GAP: Duration = Duration::from_micros(100);
const STREAMING: u8 = u8::MAX;

struct BatchingParameters {
    batch_delay: Duration,
    /// A delay that yields fewer messages was not worthwhile.
    min_batch_size: usize,
    /// The number of batches without a delay after one that was not worthwhile.
    backoff_batch_count: u8,
}

const QUEUE_BATCHING: BatchingParameters = BatchingParameters {
    batch_delay: Duration::from_micros(4),
    min_batch_size: 6,
    backoff_batch_count: 64,
};
/// A publisher contends with every subscriber, so subscribers delay more readily.
const TOPIC_BATCHING: BatchingParameters = BatchingParameters {
    batch_delay: Duration::from_micros(16),
    min_batch_size: 3,
    backoff_batch_count: 4,
};

pub(super) struct ReceiveSpinner {
    spin_policy: SpinPolicy,
    /// [`STREAMING`], or the remaining number of batches without a delay. It is only a hint.
    stream_state: AtomicU8,
    parameters: &'static BatchingParameters,
    last_empty_time: Mutex<Option<Instant>>,
}

impl ReceiveSpinner {
    pub fn new(is_topic: bool) -> Self {
        Self {
            spin_policy: SpinPolicy::default(),
            stream_state: AtomicU8::new(0),
            parameters: if is_topic { &TOPIC_BATCHING } else { &QUEUE_BATCHING },
            last_empty_time: Mutex::default(),
        }
    }

    #[inline]
    pub fn is_streaming(&self) -> bool {
        !cfg!(shuttle) && self.stream_state.load(Ordering::Relaxed) == STREAMING
    }

    #[inline]
    pub fn record_batch(&self, size: usize) {
        let state = match self.stream_state.load(Ordering::Relaxed) {
            STREAMING if size < self.parameters.min_batch_size => {
                self.parameters.backoff_batch_count
            }
            // Requests and replies arrive one at a time, and are never delayed.
            0 | STREAMING if (2..SUFFICIENT_BATCH_SIZE).contains(&size) => STREAMING,
            0 | STREAMING => 0,
            remaining_count => remaining_count - 1,
        };
        self.stream_state.store(state, Ordering::Relaxed);
    }

    /// Returns whether the ingress buffer of `queue` has an entry.
    pub fn spin_until_ready(&self, queue: &QueueShared) -> bool {
        if self.is_streaming() {
            let now = Instant::now();
            let last_empty_time = self.last_empty_time.lock().replace(now);
            if last_empty_time.is_some_and(|time| now - time < MAX_STREAM_GAP) {
                yield_for(now, self.parameters.batch_delay);
            }
        }
        self.spin_policy.spin_until(SpinMode::Yield, || queue.has_buffered_entries())
    }
}
