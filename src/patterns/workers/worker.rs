//! The loop of one worker, for both threads and tasks.

use std::sync::Arc;

use super::pool::WorkerGuard;
use super::{Job, Outcome};
use crate::broker::engine::Durability;
use crate::client::backend::{BackendWaiter, Confirmation};
use crate::client::consumer::{ConsumerState, RetryState, run_handler};
use crate::client::session::{RequeueScope, SessionState};
use crate::client::{AckMode, HandlerError, Session};
use crate::error::{Error, Result};
use crate::message::{Disposition, Message};
use crate::patterns::decoding::{Decoder, receive_decoded};
use crate::runtime::{Caller, Wait};

type JobResult = Result<Outcome, HandlerError>;

pub(super) struct Worker<T, H> {
    pub consumer: Arc<ConsumerState>,
    pub handler: Arc<H>,
    pub decoder: Decoder<T>,
    pub caller: Caller,
    /// Dropped last, so that no handle is open when a drain completes.
    pub guard: WorkerGuard,
}

impl<T, H: Fn(Job<T>) -> F, F: Future<Output = JobResult>> Worker<T, H> {
    pub(super) async fn run(self) {
        let session = &self.consumer.session;
        let stop_token = &self.guard.0.stop_token;
        let mut retry_state = RetryState::default();
        while !stop_token.is_cancelled() {
            match self.process_next_message(&mut retry_state).await {
                Ok(()) => {}
                Err(Error::Closed(_)) => return,
                Err(error) => {
                    session.connection.report_error(&error);
                    if !error.is_message_corruption() {
                        session.wait_after_error(self.caller, stop_token).await;
                    }
                }
            }
        }
    }

    async fn process_next_message(&self, retry_state: &mut RetryState) -> Result<()> {
        let session = &self.consumer.session;
        let stop_token = &self.guard.0.stop_token;
        let mut wait = Wait::without_timeout(self.caller).with_cancellation(stop_token);
        if retry_state.is_paused() {
            let timers = session.connection.backend.timers();
            let resumed = wait.poll_until_ready(timers, |waker| retry_state.poll_resumed(waker));
            if resumed.await.is_err() {
                return Ok(());
            }
        }
        let receive =
            receive_decoded(&self.consumer, self.decoder, BackendWaiter::default, &mut wait);
        let Some((value, delivery)) = receive.await? else {
            return Ok(());
        };
        let message = delivery.into_message();
        if stop_token.is_cancelled() {
            self.guard.0.close_worker_session(session, Disposition::Release);
            return Ok(());
        }
        check_not_interrupted(session)?;
        let job = Job { value, message: message.clone(), session: Session(session.clone()) };
        let handler = async { (self.handler)(job).await };
        let settle = |result: &JobResult| settle_job(session, retry_state, &message, result);
        let result = run_handler(&self.consumer, &message, self.caller, handler, settle).await?;
        match result.map_err(Error::from) {
            Err(error @ Error::Closed(_)) => return Err(error),
            Err(error) => session.connection.report_error(&error),
            Ok(()) => {}
        }
        Ok(())
    }
}

impl<T, H> Drop for Worker<T, H> {
    fn drop(&mut self) {
        self.guard.0.close_worker_session(&self.consumer.session, Disposition::Interrupt);
    }
}

/// Fails if a drain has timed out and closed `session`.
fn check_not_interrupted(session: &SessionState) -> Result<()> {
    if session.close_token.is_cancelled() {
        return session.check_open();
    }
    Ok(())
}

fn settle_job(
    session: &Arc<SessionState>,
    retry_state: &mut RetryState,
    message: &Message,
    result: &JobResult,
) -> Result<Confirmation> {
    check_not_interrupted(session)?;
    let scope = RequeueScope::Session;
    Ok(match result {
        Ok(Outcome::Done) if session.ack_mode == AckMode::Transacted => {
            session.commit_all_if_open(Durability::Committed)?
        }
        Ok(Outcome::Done) => session.commit_all_if_open(Durability::OsBuffer)?,
        Ok(Outcome::RetryAfter(delay)) => {
            retry_state.requeue_message(session, scope, message, Disposition::RetryAfter(*delay))
        }
        Ok(Outcome::Defer(delay)) => {
            retry_state.requeue_message(session, scope, message, Disposition::Defer(*delay))
        }
        Ok(Outcome::DeadLetter(reason)) => {
            session.roll_back_with(Disposition::from_rejection(message, reason), Durability::Synced)
        }
        Err(error) => retry_state.requeue_after_error(session, scope, message, error),
    })
}
