//! Retry delays that the client measures itself.
//!
//! A remote broker accepts no delay with a requeue, so the client keeps the delivery unsettled until
//! the delay has elapsed. If the process exits first, the broker requeues the message.

use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Duration;

use slab::Slab;

use super::SessionState;
use crate::broker::engine::Durability;
use crate::client::backend::{BackendDelivery, BackendSession, StagedSends};
use crate::message::Disposition;
use crate::runtime::{Oneshot, TimerHandle, convert_to_nanos};
use crate::util::sync::Mutex;

/// Completes when the delay has elapsed and its deliveries, if any, are submitted to the broker.
pub(crate) type RequeueSignal = Oneshot<()>;

/// The deliveries of one session that wait for their retry delay.
///
/// The lock is held while deliveries are submitted, so that closing the session cannot overtake
/// the timer thread.
#[derive(Default)]
pub(super) struct DelayedRequeues(Mutex<Slab<DelayedRequeue>>);

struct DelayedRequeue {
    deliveries: Vec<BackendDelivery>,
    disposition: Disposition,
    signal: RequeueSignal,
    _timer: TimerHandle,
}

struct RequeueWaker {
    session: Weak<SessionState>,
    key: usize,
}

impl DelayedRequeues {
    /// Settles `deliveries` with `disposition` after `delay`, or earlier if `session` closes.
    pub fn schedule_requeue(
        &self,
        session: &Arc<SessionState>,
        deliveries: Vec<BackendDelivery>,
        disposition: Disposition,
        delay: Duration,
    ) -> RequeueSignal {
        let timers = session.connection.backend.timers();
        let deadline_nanos = timers.now().saturating_add(convert_to_nanos(delay));
        let signal = RequeueSignal::new();
        let mut entries = self.0.lock();
        let waker = RequeueWaker { session: Arc::downgrade(session), key: entries.vacant_key() };
        let _timer = timers.set_timer(deadline_nanos, Arc::new(waker).into());
        entries.insert(DelayedRequeue { deliveries, disposition, signal: signal.clone(), _timer });
        drop(entries);
        if timers.is_stopped() {
            self.flush_requeues(&session.backend);
        }
        signal
    }

    /// Submits every requeue without waiting for its delay.
    pub fn flush_requeues(&self, backend: &BackendSession) {
        for requeue in self.0.lock().drain() {
            requeue.submit_to_broker(backend);
        }
    }
}

impl DelayedRequeue {
    fn submit_to_broker(self, backend: &BackendSession) {
        let deliveries = self.deliveries.into_iter();
        let settlements = deliveries.map(|delivery| (delivery, self.disposition.clone()));
        backend.commit_batch(&mut StagedSends::default(), settlements, Durability::OsBuffer);
        self.signal.send(());
    }
}

impl Wake for RequeueWaker {
    fn wake(self: Arc<Self>) {
        if let Some(session) = self.session.upgrade() {
            let mut entries = session.delayed_requeues.0.lock();
            if let Some(requeue) = entries.try_remove(self.key) {
                requeue.submit_to_broker(&session.backend);
            }
        }
    }
}
