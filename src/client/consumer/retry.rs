//! How a listener or a worker pool requeues a message that its handler did not complete.

use std::error::Error as StdError;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;
use std::{io, iter};

use super::HandlerError;
use crate::client::backend::Confirmation;
use crate::client::session::{RequeueScope, RequeueSignal, SessionState};
use crate::error::Error;
use crate::message::{Disposition, Message, SendError};
use crate::settings::Backoff;

/// The delay of the message, and the pause of its consumer, after a handler's send was full.
const FULL_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The retry state of one listener or worker.
#[derive(Default)]
pub(crate) struct RetryState {
    /// The consumer must not receive until this completes.
    resume_signal: Option<RequeueSignal>,
}

impl RetryState {
    /// Returns `Ready` when the consumer may receive its next message.
    #[inline]
    pub fn poll_resumed(&mut self, waker: &Waker) -> Poll<()> {
        if let Some(signal) = &self.resume_signal {
            ready!(signal.poll_take(waker));
            self.resume_signal = None;
        }
        Poll::Ready(())
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.resume_signal.is_some()
    }

    /// Requeues `message`, whose handler has returned `error` or panicked.
    pub fn requeue_after_error(
        &mut self,
        session: &Arc<SessionState>,
        scope: RequeueScope,
        message: &Message,
        error: &HandlerError,
    ) -> Confirmation {
        if !is_caused_by_full_destination(&**error) {
            return self.requeue_message(session, scope, message, Disposition::Fail);
        }
        let disposition = Disposition::Defer(FULL_RETRY_DELAY);
        let confirmation = self.requeue_message(session, scope, message, disposition);
        // The next messages would fail too, and a deep backlog would then cause a busy loop.
        self.resume_signal.get_or_insert_with(|| session.start_delay(FULL_RETRY_DELAY));
        confirmation
    }

    /// Requeues `message` with `disposition`. For another product than nookmq, the client applies the delay.
    pub fn requeue_message(
        &mut self,
        session: &Arc<SessionState>,
        scope: RequeueScope,
        message: &Message,
        disposition: Disposition,
    ) -> Confirmation {
        if session.connection.backend.applies_retry_delays() {
            return session.requeue_deliveries(scope, disposition);
        }
        let (disposition, delay) = match disposition {
            Disposition::RetryAfter(delay) => (Disposition::Fail, delay),
            Disposition::Defer(delay) => (Disposition::Release, delay),
            _ => (disposition, Backoff::default().delay(message.delivery_count())),
        };
        if !delay.is_zero() {
            let signal = session.schedule_requeue(scope, disposition.clone(), delay);
            // The broker would meanwhile deliver the next message of the group.
            if message.group().is_some() {
                self.resume_signal = Some(signal);
            }
        }
        // After `schedule_requeue`, this only discards the transaction's sends.
        session.requeue_deliveries(scope, disposition)
    }
}

/// Whether `error`, or an error in its source chain, is [`Error::Full`].
fn is_caused_by_full_destination(error: &(dyn StdError + 'static)) -> bool {
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        // `io::Error::source` skips the wrapped error.
        Some(io_error) => io_error.get_ref().map(|wrapped| wrapped as _),
        None => error.source(),
    })
    .filter_map(|error| error.downcast_ref().or(error.downcast_ref().map(SendError::error)))
    .any(|error| matches!(error, Error::Full(_)))
}
