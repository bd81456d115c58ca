use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};

use super::Consumer;
use crate::client::backend::BackendWaiter;
use crate::client::consumer::{ConsumerState, Delivery};
use crate::error::{Error, Result};
use crate::runtime::{Caller, Wait};
use crate::util::sync::Mutex;

type ReceiveFuture<D> = Pin<Box<dyn Future<Output = Result<Option<D>>> + Send>>;
type DelayFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

/// A [`Stream`] of a consumer's deliveries. [`Consumer::stream`] returns it.
#[must_use = "a stream receives nothing until it is polled"]
pub struct Deliveries<D = Delivery> {
    /// `None` once the stream has ended.
    consumer: Option<Arc<ConsumerState>>,
    start_receive: fn(Arc<ConsumerState>) -> ReceiveFuture<D>,
    /// The mutex is never locked. It only makes the stream `Sync`.
    receive_future: Mutex<Option<ReceiveFuture<D>>>,
    /// The delay before the next receive, after a persistent error.
    retry_delay: Mutex<Option<DelayFuture>>,
}

impl Consumer {
    /// Returns the consumer's deliveries as a stream. The stream keeps the consumer open, and ends
    /// when the consumer is closed.
    ///
    /// Any other error is yielded as an item. The stream continues immediately after an error about
    /// one corrupt message. After other errors, such as a stopped store, it waits one second before
    /// it retries.
    ///
    /// # Cancel safety
    ///
    /// The stream's `next()` is cancel safe, so it can be used in `select!`. A stream that is not
    /// being polled never withholds a wake-up from other consumers. A message that the stream has
    /// begun to read from disk stays reserved until the stream is polled or dropped, or the broker
    /// closes. That does not count as a delivery attempt.
    pub fn stream(&self) -> Deliveries {
        Deliveries::new(self.0.clone(), |consumer| {
            Box::pin(async move {
                // A stream is not notified when `next()` is cancelled, so it only observes the queue.
                consumer
                    .receive_async(BackendWaiter::new_observer, Wait::without_timeout(Caller::Task))
                    .await
            })
        })
    }
}

impl<D> Deliveries<D> {
    pub(crate) fn new(
        consumer: Arc<ConsumerState>,
        start_receive: fn(Arc<ConsumerState>) -> ReceiveFuture<D>,
    ) -> Self {
        Self {
            consumer: Some(consumer),
            start_receive,
            receive_future: Mutex::new(None),
            retry_delay: Mutex::new(None),
        }
    }
}

impl<D> Stream for Deliveries<D> {
    type Item = Result<D>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<D>>> {
        let this = self.get_mut();
        let Some(consumer) = &this.consumer else {
            return Poll::Ready(None);
        };
        let (retry_delay, receive_future) =
            (this.retry_delay.get_mut(), this.receive_future.get_mut());
        if let Some(delay) = retry_delay {
            ready!(delay.as_mut().poll(context));
            *retry_delay = None;
        }
        let receive = receive_future.get_or_insert_with(|| (this.start_receive)(consumer.clone()));
        let result = ready!(receive.as_mut().poll(context));
        *receive_future = None;
        match &result {
            Ok(None) | Err(Error::Closed(_)) => {
                this.consumer = None;
                return Poll::Ready(None);
            }
            Err(error) if !error.is_message_corruption() => {
                let session = consumer.session.clone();
                *retry_delay = Some(Box::pin(async move {
                    session.wait_after_error(Caller::Task, &session.close_token).await
                }));
            }
            _ => {}
        }
        Poll::Ready(result.transpose())
    }
}

impl<D> FusedStream for Deliveries<D> {
    fn is_terminated(&self) -> bool {
        self.consumer.is_none()
    }
}

impl<D> fmt::Debug for Deliveries<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deliveries").finish_non_exhaustive()
    }
}
