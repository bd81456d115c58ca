//! Messages, with their bodies, headers and properties.

mod allocation;
mod amqp_sections;
mod body;
pub(crate) mod codec;
mod content;
mod content_ref;
mod dead_letter;
mod delivery_info;
mod disposition;
mod fields;
#[cfg(feature = "serde")]
mod finite_floats;
mod headers;
#[cfg(feature = "serde")]
mod json;
mod pool;
pub(crate) mod prefetch;
mod properties;
mod send_error;
mod send_headers;
#[cfg(feature = "serde")]
pub(crate) mod serialization;
#[cfg(test)]
mod tests;
mod value;
mod value_codec;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

pub(crate) use amqp_sections::AmqpSections;
pub use body::{Body, BytesBody};
use body::{LargePayload, Payload};
use content::Content;
pub(crate) use content_ref::ContentRef;
pub(crate) use dead_letter::DeadLetterProvenance;
pub use dead_letter::{DeadLetter, DeadLetterCause};
pub(crate) use delivery_info::{DeliveryInfo, MessageState};
pub(crate) use disposition::Disposition;
#[cfg(feature = "serde")]
pub(crate) use disposition::MAX_REASON_BYTES;
pub use headers::DeliveryMode;
#[cfg(feature = "amqp")]
pub(crate) use properties::{DEAD_LETTER_PROPERTIES, UNIT_OF_ORDER};
pub use send_error::SendError;
pub(crate) use send_headers::{SendHeaders, SendOptions, round_up_to_millis};
pub use value::{ConversionError, Value};

pub(crate) const DEFAULT_PRIORITY: u8 = 4;
pub(crate) const MAX_PRIORITY: u8 = 9;

/// A message consists of a body, standard headers such as the priority, and application-defined
/// properties.
///
/// Call the constructor for the body type, then set headers and properties with the `with_*`
/// methods. These methods never fail. An invalid value, such as priority 10, makes the send fail
/// with a [`SendError`] that contains the message.
///
/// ```
/// use nookmq::Message;
/// use std::time::Duration;
///
/// let message = Message::text("order 1")
///     .with_property("tier", "vip")
///     .with_priority(7)
///     .with_time_to_live(Duration::from_secs(60));
///
/// assert_eq!(message.as_text(), Some("order 1"));
/// assert_eq!(message.property_as::<String>("tier"), Ok(Some("vip".to_owned())));
/// ```
///
/// Cloning is cheap, and modifying a clone never affects the original. You can forward a received
/// message by sending it again. It retains its body, properties, priority and Unit-of-Order, loses
/// its duplicate key, and gets a new id, timestamp, expiration, delay and delivery mode from the
/// producer.
///
/// `Debug` never prints the body or the values of properties.
#[derive(Clone)]
pub struct Message {
    content: ContentRef,
    delivery_info: DeliveryInfo,
}

impl Message {
    #[inline]
    fn build(initialize: impl FnOnce(&mut Content)) -> Self {
        Self { content: ContentRef::build(initialize), delivery_info: DeliveryInfo::default() }
    }

    #[inline]
    pub(crate) fn from_content(content: ContentRef, delivery_info: DeliveryInfo) -> Self {
        Self { content, delivery_info }
    }

    #[inline]
    pub(crate) fn into_content(self) -> ContentRef {
        self.content
    }

    #[inline]
    pub(crate) fn content(&self) -> &ContentRef {
        &self.content
    }

    #[inline]
    pub(crate) fn delivery_info_mut(&mut self) -> &mut DeliveryInfo {
        &mut self.delivery_info
    }

    /// Creates a message with no body.
    pub fn empty() -> Self {
        Self::build(|content| content.payload = Payload::Empty)
    }

    /// Creates a message with a text body. A large `String` is moved without a copy.
    #[inline]
    pub fn text<'a>(text: impl Into<Cow<'a, str>>) -> Self {
        let text = text.into();
        Self::build(|content| content.payload.set_text(text))
    }

    /// Creates a message with a binary body. A large `Vec<u8>` or `Bytes` is moved without a copy.
    #[inline]
    pub fn bytes<'a>(bytes: impl Into<BytesBody<'a>>) -> Self {
        let bytes = bytes.into();
        Self::build(|content| content.payload.set_bytes(bytes))
    }

    /// Creates a message whose body is a map from names to values.
    ///
    /// ```
    /// use nookmq::{Message, Value};
    ///
    /// let message = Message::map([("item", Value::from("tea")), ("count", Value::from(2))]);
    /// assert_eq!(message.as_map().unwrap()["count"], Value::Int(2));
    /// ```
    pub fn map<'a>(
        items: impl IntoIterator<Item = (impl Into<String>, impl Into<Value<'a>>)>,
    ) -> Self {
        let map =
            items.into_iter().map(|(name, item)| (name.into(), item.into().into_owned())).collect();
        Self::build(|content| content.payload = LargePayload::Map(map).into())
    }

    /// Creates a message whose body is a sequence of values.
    pub fn stream<'a>(items: impl IntoIterator<Item = impl Into<Value<'a>>>) -> Self {
        let items = items.into_iter().map(|item| item.into().into_owned()).collect();
        Self::build(|content| content.payload = LargePayload::Stream(items).into())
    }

    /// Returns a view of the body.
    #[inline]
    pub fn body(&self) -> Body<'_> {
        self.content.get().payload.as_body()
    }

    /// Returns the body if it is text.
    #[inline]
    pub fn as_text(&self) -> Option<&str> {
        match self.body() {
            Body::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the body if it is bytes.
    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self.body() {
            Body::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Returns the body if it is a map.
    pub fn as_map(&self) -> Option<&BTreeMap<String, Value<'static>>> {
        match self.body() {
            Body::Map(map) => Some(map),
            _ => None,
        }
    }

    /// Returns the body if it is a stream.
    pub fn as_stream(&self) -> Option<&[Value<'static>]> {
        match self.body() {
            Body::Stream(items) => Some(items),
            _ => None,
        }
    }

    /// Returns the size in bytes of the body, properties and optional headers. The message size
    /// limit applies to this value.
    #[inline]
    pub fn size(&self) -> usize {
        self.body().size() + self.field_bytes()
    }

    /// Returns the heap memory that the content of a sent message occupies, including unused buffer
    /// capacity and allocator overhead. Clones share this memory.
    #[inline(always)]
    pub(crate) fn get_allocated_bytes(&self) -> usize {
        self.content.get().get_allocated_bytes()
    }
}

impl Default for Message {
    fn default() -> Self {
        Self::empty()
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}

/// Clones the message, so that a browsed message or a job's message can be passed to `send`.
impl From<&Message> for Message {
    fn from(message: &Message) -> Self {
        message.clone()
    }
}

impl From<&[u8]> for Message {
    fn from(bytes: &[u8]) -> Self {
        Self::bytes(bytes)
    }
}

impl From<Vec<u8>> for Message {
    fn from(bytes: Vec<u8>) -> Self {
        Self::bytes(bytes)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id())
            .field("destination", &self.destination())
            .field("priority", &self.priority())
            .field("delivery_count", &self.delivery_count())
            .field("properties", &self.properties().map(|(name, _)| name).collect::<Vec<_>>())
            .field("body", &self.body())
            .finish_non_exhaustive()
    }
}
