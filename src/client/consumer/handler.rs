//! Runs the application's message handlers, for listeners and worker pools.

use std::mem::DropGuard;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use super::ConsumerState;
use crate::client::backend::Confirmation;
use crate::client::connection::catch_panic;
use crate::error::{CommitError, Error, Result};
use crate::message::Message;
use crate::runtime::{Caller, Wait};
use crate::trace::Span;
#[cfg(feature = "tracing")]
use crate::trace::Traced;
use crate::util::sync::thread;

/// The error type of a message handler. The `?` operator converts any error into it.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

#[cfg(feature = "tracing")]
impl Traced for HandlerError {
    fn record(&self, span: &tracing::Span) {
        span.record("error.type", "_OTHER");
    }
}

/// Without the `tracing` feature, a span accepts any result.
#[cfg(not(feature = "tracing"))]
pub(crate) trait Traced {}
#[cfg(not(feature = "tracing"))]
impl<T> Traced for T {}

/// Runs `handler` for `message`, converts a panic into an error, and passes the result to `settle`.
/// It then waits for the settlement, and reports a handler's error to the error listener.
///
/// A thread's `handler` must be ready when it is first polled. A task's `handler` is cancelled
/// when the session closes. The outer error means that nothing was settled, and the inner result
/// is that of the settlement.
#[inline]
pub(crate) async fn run_handler<T: Traced>(
    consumer: &ConsumerState,
    message: &Message,
    caller: Caller,
    handler: impl Future<Output = Result<T, HandlerError>>,
    settle: impl FnOnce(&Result<T, HandlerError>) -> Result<Confirmation>,
) -> Result<Result<(), CommitError>> {
    let session = &consumer.session;
    let connection = &session.connection;
    let span = Span::start_process(&connection.client_id, &consumer.request, message);
    let handler_result = {
        let mut handler = pin!(handler);
        let mut poll_handler = |waker: &Waker| {
            let context = &mut Context::from_waker(waker);
            catch_panic(|| span.in_scope(|| handler.as_mut().poll(context)))
                .unwrap_or_else(|description| Poll::Ready(Err(description.into())))
        };
        let poll = match caller {
            Caller::Thread => poll_handler(Waker::noop()),
            Caller::Task => {
                let mut wait =
                    Wait::without_timeout(caller).with_cancellation(&session.close_token);
                let completion = wait.poll_until_ready(connection.backend.timers(), |waker| {
                    if session.close_token.is_cancelled() {
                        return Poll::Ready(Poll::Pending);
                    }
                    poll_handler(waker).map(Poll::Ready)
                });
                completion.await.unwrap_or(Poll::Pending)
            }
        };
        match poll {
            Poll::Ready(result) => span.end(result),
            // The session closed before the handler completed.
            Poll::Pending => return session.check_open().map(Ok),
        }
    };
    let settlement = settle(&handler_result);
    let is_settled = settlement.is_ok();
    // A guard, so that the error is also reported if the task is cancelled during the wait.
    let _report_guard = handler_result.err().map(|cause| {
        DropGuard::new(cause, |cause| {
            // Formatting and dropping `cause` run the application's code.
            let _ = catch_panic(|| {
                let destination = consumer.request.destination.clone();
                let error = Error::HandlerFailed { destination, cause: cause.into() };
                if is_settled {
                    connection.report_error(&error);
                }
            });
        })
    });
    Ok(settlement?.wait_for_result(caller).await)
}

/// Spawns a detached thread for running handlers.
pub(crate) fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = thread::Builder::new().name(name.into()).spawn(body);
    spawned.map(drop).map_err(|error| Error::Thread(error.into()))
}
