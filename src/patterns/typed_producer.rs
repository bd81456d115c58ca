use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::client::Producer;
use crate::error::Result;
use crate::message::Message;
use crate::names::MessageId;

type HeaderMapper<T> = Arc<dyn Fn(&T, Message) -> Message + Send + Sync>;

/// A [`Producer`] that encodes values as JSON. [`Producer::typed`] returns it, and it is cheap to
/// clone.
///
/// ```
/// use nookmq::{AckMode, ConnectionFactory, Queue};
///
/// #[derive(serde::Serialize)]
/// struct Order {
///     customer: String,
///     cents: u32,
/// }
///
/// let session = ConnectionFactory::from_url("mem://")?.create_session(AckMode::Auto)?;
/// let orders = session
///     .create_producer(Queue::new("orders")?)?
///     .typed::<Order>()
///     .with_headers(|order, message| message.with_unit_of_order(&order.customer));
///
/// orders.send(&Order { customer: "ada".into(), cents: 450 })?;
/// # Ok::<(), nookmq::Error>(())
/// ```
pub struct TypedProducer<T: ?Sized> {
    producer: Producer,
    header_mapper: Option<HeaderMapper<T>>,
}

impl Producer {
    /// Converts this producer into one that encodes values of `T` as JSON. It retains the
    /// producer's defaults.
    pub fn typed<T: Serialize + ?Sized>(self) -> TypedProducer<T> {
        TypedProducer { producer: self, header_mapper: None }
    }
}

impl<T: Serialize + ?Sized> TypedProducer<T> {
    /// Sets a function that adds headers and properties to the message of each value.
    #[must_use]
    pub fn with_headers(
        mut self,
        headers: impl Fn(&T, Message) -> Message + Send + Sync + 'static,
    ) -> Self {
        self.header_mapper = Some(Arc::new(headers));
        self
    }

    /// Encodes `value` and sends it as [`Producer::send`] does.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Encode`](crate::Error::Encode), or the cause of a failed send.
    pub fn send(&self, value: &T) -> Result<MessageId> {
        Ok(self.producer.send(self.message(value)?)?)
    }

    /// Sends as [`send`](Self::send) does, but fails immediately if the destination has no
    /// capacity.
    pub fn try_send(&self, value: &T) -> Result<MessageId> {
        Ok(self.producer.try_send(self.message(value)?)?)
    }

    /// Sends as [`send`](Self::send) does, but waits up to `timeout` for capacity.
    pub fn send_timeout(&self, value: &T, timeout: Duration) -> Result<MessageId> {
        Ok(self.producer.send_timeout(self.message(value)?, timeout)?)
    }

    /// The async version of [`send`](Self::send).
    ///
    /// # Cancel safety
    ///
    /// Cancellation has the same effect as in [`Producer::send_async`].
    #[cfg(feature = "async")]
    pub fn send_async<'a>(
        &'a self,
        value: &T,
    ) -> impl Future<Output = Result<MessageId>> + Send + use<'a, T> {
        let (message, producer) = (self.message(value), &self.producer);
        async move { Ok(producer.send_async(message?).await?) }
    }

    /// Returns the message that [`send`](Self::send) would create for `value`. It can be modified
    /// and then sent through the [untyped](Self::untyped) producer.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Encode`](crate::Error::Encode) if `value` cannot be encoded as JSON.
    pub fn message(&self, value: &T) -> Result<Message> {
        let message = Message::json(value)?;
        Ok(match &self.header_mapper {
            Some(map_headers) => map_headers(value, message),
            None => message,
        })
    }

    /// Returns the underlying producer.
    pub fn untyped(&self) -> &Producer {
        &self.producer
    }
}

impl<T: ?Sized> Clone for TypedProducer<T> {
    fn clone(&self) -> Self {
        Self { producer: self.producer.clone(), header_mapper: self.header_mapper.clone() }
    }
}

impl<T: ?Sized> fmt::Debug for TypedProducer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedProducer").field(&self.producer).finish()
    }
}
