//! A waker that unparks a thread.

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

use crate::util::sync::Instant;
use crate::util::sync::atomic::{AtomicBool, Ordering};
use crate::util::sync::thread::{self, Thread};

struct ThreadWaker {
    thread: Thread,
    /// The thread's own unpark token is unreliable, because other code on the thread may park too.
    is_woken: AtomicBool,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::Release) {
            self.thread.unpark();
        }
    }
}

/// Parks the thread that created it.
pub(crate) struct Parker {
    thread_waker: Arc<ThreadWaker>,
    waker: Waker,
}

impl Parker {
    pub(crate) fn new() -> Self {
        let thread_waker =
            Arc::new(ThreadWaker { thread: thread::current(), is_woken: AtomicBool::new(false) });
        Self { waker: thread_waker.clone().into(), thread_waker }
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Polls after each wake-up, and once `deadline` has passed.
    pub(crate) fn poll_until_ready<T>(
        &self,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&Waker) -> Poll<T>,
    ) -> T {
        loop {
            if let Poll::Ready(value) = poll(&self.waker) {
                return value;
            }
            self.park(deadline);
        }
    }

    /// Returns once the waker has been woken, or the deadline has passed.
    pub(crate) fn park(&self, deadline: Option<Instant>) {
        while !self.thread_waker.is_woken.swap(false, Ordering::Acquire) {
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                None => thread::park(),
                Some(remaining) if remaining.is_zero() => return,
                Some(remaining) => thread::park_timeout(remaining),
            }
        }
    }
}
