//! Cooperative yielding for tasks.

use std::future::poll_fn;
use std::task::Poll;

use crate::util::sync::atomic::{AtomicU8, Ordering};

/// A loop of sends that never wait would starve the consumer that it has woken on the same
/// thread. One call in 256 therefore yields, and more calls do if the messages are large.
#[derive(Default)]
pub(crate) struct YieldBudget(AtomicU8);

/// Building a message of this size takes about as long as a send.
const BYTES_PER_CALL: usize = 4096;

impl YieldBudget {
    /// Await this first, so that cancellation at the yield has no effect.
    #[inline(always)]
    pub(crate) fn consume_budget(&self, bytes: usize) -> impl Future<Output = ()> + use<> {
        let calls = usize::from(self.0.load(Ordering::Relaxed)) + 1 + bytes / BYTES_PER_CALL;
        let calls = u8::try_from(calls).ok();
        self.0.store(calls.unwrap_or(0), Ordering::Relaxed);
        let mut must_yield = calls.is_none();
        poll_fn(move |context| {
            if std::mem::take(&mut must_yield) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            Poll::Ready(())
        })
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    fn count_calls_until_yield(budget: &YieldBudget, bytes: usize) -> usize {
        let context = &mut Context::from_waker(Waker::noop());
        let yields = |_: &usize| pin!(budget.consume_budget(bytes)).poll(context).is_pending();
        (1..1000).find(yields).unwrap()
    }

    #[test]
    fn task_yields_after_256_calls_or_one_mebibyte() {
        let budget = YieldBudget::default();
        let calls =
            [100, 100, 64 << 10, 1 << 20].map(|bytes| count_calls_until_yield(&budget, bytes));
        assert_eq!(calls, [256, 256, 16, 1]);
    }
}
