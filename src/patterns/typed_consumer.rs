use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::decoding::{Decoder, decode_message, receive_decoded};
use crate::broker::engine::SettleMode;
use crate::client::backend::BackendWaiter;
use crate::client::consumer::{ConsumerState, require_delivery};
use crate::client::{Consumer, Delivery, HandlerError, Listener};
use crate::error::Result;
use crate::runtime::{Caller, Wait, block_on};

/// A [`Consumer`] that decodes each body from JSON. [`Consumer::typed`] returns it.
///
/// A message whose body does not decode is never returned, retried or lost. In every
/// acknowledgement mode it immediately becomes a dead letter, with the decoder's error or panic
/// message as the reason, and the receive continues with the next message. A rollback does not
/// restore it.
///
/// ```
/// use nookmq::{AckMode, ConnectionFactory, Queue};
///
/// let session = ConnectionFactory::from_url("mem://")?.create_session(AckMode::Auto)?;
/// let readings = Queue::new("readings")?;
/// session.send(&readings, "not a number")?;
/// session.create_producer(&readings)?.typed::<f64>().send(&21.5)?;
///
/// let consumer = session.create_consumer(&readings)?.typed::<f64>();
/// assert_eq!(consumer.receive()?.into_value(), 21.5);
/// assert_eq!(session.create_browser(Queue::new("DLQ.readings")?)?.count(), 1);
/// # Ok::<(), nookmq::Error>(())
/// ```
pub struct TypedConsumer<T> {
    consumer: Consumer,
    body: PhantomData<fn() -> T>,
}

impl Consumer {
    /// Converts this consumer into one that decodes each body from JSON as `T`.
    pub fn typed<T: DeserializeOwned>(self) -> TypedConsumer<T> {
        TypedConsumer { consumer: self, body: PhantomData }
    }
}

impl<T: DeserializeOwned> TypedConsumer<T> {
    /// Receives and decodes a message as [`Consumer::receive`] describes.
    pub fn receive(&self) -> Result<TypedDelivery<T>> {
        block_on(self.receive_with_wait(Wait::without_timeout(Caller::Thread)))
            .and_then(require_delivery)
    }

    /// Receives and decodes a message as [`Consumer::try_receive`] describes.
    pub fn try_receive(&self) -> Result<Option<TypedDelivery<T>>> {
        self.receive_timeout(Duration::ZERO)
    }

    /// Receives and decodes a message as [`Consumer::receive_timeout`] describes.
    pub fn receive_timeout(&self, timeout: Duration) -> Result<Option<TypedDelivery<T>>> {
        block_on(self.receive_with_wait(Wait::with_timeout(Caller::Thread, timeout)))
    }

    /// The async version of [`receive`](Self::receive).
    ///
    /// # Cancel safety
    ///
    /// A cancelled receive consumes no message that decodes. It may have dead-lettered messages
    /// that do not decode.
    #[cfg(feature = "async")]
    pub async fn receive_async(&self) -> Result<TypedDelivery<T>> {
        require_delivery(self.receive_with_wait(Wait::without_timeout(Caller::Task)).await?)
    }

    /// The async version of [`receive_timeout`](Self::receive_timeout).
    ///
    /// # Cancel safety
    ///
    /// Cancellation has the same effect as in [`receive_async`](Self::receive_async).
    #[cfg(feature = "async")]
    pub async fn receive_timeout_async(
        &self,
        timeout: Duration,
    ) -> Result<Option<TypedDelivery<T>>> {
        self.receive_with_wait(Wait::with_timeout(Caller::Task, timeout)).await
    }

    /// Returns a stream of decoded deliveries that behaves as [`Consumer::stream`] describes.
    #[cfg(feature = "async")]
    pub fn stream(&self) -> crate::client::Deliveries<TypedDelivery<T>>
    where
        T: Send + 'static,
    {
        crate::client::Deliveries::new(self.consumer.0.clone(), |consumer| {
            Box::pin(async move {
                let wait = Wait::without_timeout(Caller::Task);
                receive_typed(&consumer, BackendWaiter::new_observer, wait).await
            })
        })
    }

    /// Calls `handler` with each decoded body and its delivery, as [`Consumer::listen`] describes.
    pub fn listen(
        &self,
        mut handler: impl FnMut(T, &Delivery) -> Result<(), HandlerError> + Send + 'static,
    ) -> Result<Listener> {
        self.consumer.listen(move |delivery| {
            match decode_message(|message| message.decode_json(), delivery) {
                Ok(value) => handler(value, delivery),
                Err(reason) => Ok(delivery.dead_letter(reason)?),
            }
        })
    }

    /// Returns the underlying consumer, which can be closed or watched and provides the session.
    pub fn untyped(&self) -> &Consumer {
        &self.consumer
    }

    async fn receive_with_wait(&self, wait: Wait<'_>) -> Result<Option<TypedDelivery<T>>> {
        receive_typed(&self.consumer.0, BackendWaiter::default, wait).await
    }
}

async fn receive_typed<T: DeserializeOwned>(
    consumer: &ConsumerState,
    create_waiter: fn() -> BackendWaiter,
    wait: Wait<'_>,
) -> Result<Option<TypedDelivery<T>>> {
    let span = consumer.start_receive_span();
    span.end(decode_and_settle(consumer, create_waiter, wait).await)
}

/// Defers an automatic acknowledgement until the body has been decoded.
async fn decode_and_settle<T: DeserializeOwned>(
    consumer: &ConsumerState,
    create_waiter: fn() -> BackendWaiter,
    mut wait: Wait<'_>,
) -> Result<Option<TypedDelivery<T>>> {
    let session = &consumer.session;
    let settle_mode = session.get_settle_mode();
    let decoder: Decoder<T> = |message| message.decode_json();
    while let Some((value, delivery)) =
        receive_decoded(consumer, decoder, create_waiter, &mut wait).await?
    {
        if settle_mode == SettleMode::Explicit {
            return Ok(Some(TypedDelivery { value, delivery }));
        }
        let Some((message, unsettled)) = delivery.detach_from_session(session) else {
            continue;
        };
        let unit_guard =
            session.acknowledge_automatically(unsettled, settle_mode, wait.caller).await?;
        let delivery = match unit_guard {
            Some(unit_guard) if message.unit_of_order().is_some() => {
                Delivery::new_retaining_order_unit(session, message, unit_guard)
            }
            _ => Delivery::from_settled_message(message),
        };
        return Ok(Some(TypedDelivery { value, delivery }));
    }
    Ok(None)
}

impl<T> Clone for TypedConsumer<T> {
    fn clone(&self) -> Self {
        Self { consumer: self.consumer.clone(), body: PhantomData }
    }
}

impl<T> fmt::Debug for TypedConsumer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedConsumer").field(&self.consumer).finish()
    }
}

/// A [`Delivery`] with its decoded body. It dereferences to the delivery, and dropping it drops the
/// delivery.
pub struct TypedDelivery<T> {
    value: T,
    delivery: Delivery,
}

impl<T> TypedDelivery<T> {
    /// Returns the decoded body.
    pub fn value(&self) -> &T {
        &self.value
    }

    /// Returns the decoded body and drops the delivery. In `Individual` mode, acknowledge first, or
    /// the delivery fails and is retried.
    pub fn into_value(self) -> T {
        self.value
    }

    /// Returns the decoded body and the delivery, so that the delivery can be settled after the
    /// body is processed.
    pub fn into_parts(self) -> (T, Delivery) {
        (self.value, self.delivery)
    }
}

impl<T> Deref for TypedDelivery<T> {
    type Target = Delivery;

    fn deref(&self) -> &Delivery {
        &self.delivery
    }
}

#[cfg(feature = "tracing")]
impl<T> crate::trace::Traced for TypedDelivery<T> {
    fn record(&self, span: &tracing::Span) {
        self.delivery.record(span);
    }
}

impl<T> fmt::Debug for TypedDelivery<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedDelivery").field(self.message()).finish()
    }
}
