//! Message properties, both application-defined and defined by JMS or the broker.

use std::num::NonZeroU64;

use super::content::ContentFlags;
use super::fields::{FieldKey, Header};
use super::{ConversionError, Message, Value};
use crate::names::TransactionId;

pub(crate) const UNIT_OF_ORDER: &str = "JMS_BEA_UnitOfOrder";
pub(super) const GROUP_SEQUENCE: &str = "JMSXGroupSeq";
pub(super) const GROUP_ID: &str = "JMSXGroupID";
pub(crate) const DEAD_LETTER_PROPERTIES: [&str; 2] =
    ["JMS_NookMQ_DeadLetterCause", "JMS_NookMQ_DeadLetterOrigin"];

type PropertyGetter = for<'a> fn(&'a Message) -> Option<Value<'a>>;

/// Properties that are computed from a header or from the delivery information.
const DERIVED_PROPERTIES: [(&str, PropertyGetter); 9] = [
    (GROUP_ID, |message| message.group().map(Value::from)),
    (UNIT_OF_ORDER, |message| message.unit_of_order().map(Value::from)),
    ("JMSXDeliveryCount", |message| {
        let count = message.delivery_info.count;
        (count > 0).then(|| Value::Int(count.try_into().unwrap_or(i32::MAX)))
    }),
    ("JMSXProducerTXID", |message| Some(message.producer_transaction()?.to_string().into())),
    ("JMSXConsumerTXID", |message| Some(message.delivery_info.transaction?.to_string().into())),
    ("JMSXRcvTimestamp", |message| {
        Some(Value::Long(message.delivery_info.received_at?.get().cast_signed()))
    }),
    ("JMSXState", |message| Some(Value::Int(message.delivery_info.state? as i32))),
    (DEAD_LETTER_PROPERTIES[0], |message| {
        Some(message.dead_letter_info()?.cause.to_string().into())
    }),
    (DEAD_LETTER_PROPERTIES[1], |message| {
        Some(message.dead_letter_info()?.origin.to_string().into())
    }),
];

/// Reserved names. A selector resolves them to the header, so a property would be unreachable.
const HEADER_NAMES: [&str; 11] = [
    "JMSCorrelationID",
    "JMSDeliveryMode",
    "JMSDeliveryTime",
    "JMSDestination",
    "JMSExpiration",
    "JMSMessageID",
    "JMSPriority",
    "JMSRedelivered",
    "JMSReplyTo",
    "JMSTimestamp",
    "JMSType",
];

/// Properties.
impl Message {
    /// Sets the property `name`, replacing any previous value. A property is application-defined
    /// metadata that a [`Selector`](crate::Selector) can test.
    ///
    /// The send fails with [`Error::InvalidProperty`](crate::Error::InvalidProperty) if `name` is
    /// empty or is the name of a JMS header, or if `value` is a character or bytes.
    #[inline(always)]
    #[must_use]
    pub fn with_property<'a>(mut self, name: impl AsRef<str>, value: impl Into<Value<'a>>) -> Self {
        self.set_property(name, value);
        self
    }

    /// Sets a property like [`with_property`](Self::with_property), but through a mutable
    /// reference.
    #[inline(always)]
    pub fn set_property<'a>(&mut self, name: impl AsRef<str>, value: impl Into<Value<'a>>) {
        let name = name.as_ref();
        let value = value.into();
        if name.is_empty()
            || name.starts_with("JMS")
            || matches!(value, Value::Char(_) | Value::Bytes(_))
        {
            self.set_reserved_property(name, &value);
        } else {
            self.unsent_content_mut().set_property(name, &value);
        }
    }

    /// Removes the property `name` if it exists.
    pub fn remove_property(&mut self, name: impl AsRef<str>) {
        self.set_property(name, Value::Null);
    }

    /// The slow path of `set_property`, for a name that may be reserved or a value that is invalid.
    fn set_reserved_property(&mut self, name: &str, value: &Value<'_>) {
        let content = self.unsent_content_mut();
        if let Some(extended) = &mut content.extended {
            extended.invalid_properties.remove(name);
        }
        let header = match name {
            GROUP_ID => Some(Header::Group),
            UNIT_OF_ORDER => {
                content.flags -= ContentFlags::HAS_DEFAULT_UNIT;
                Some(Header::Unit)
            }
            _ => None,
        };
        let reason = match (header, value) {
            (Some(header), Value::Null) => return content.remove_header(header),
            (Some(header), Value::String(_)) => return content.set_header(header, value),
            (Some(_), _) => "the value must be a string",
            (_, Value::Null) => return content.set_property(name, value),
            (_, Value::Char(_) | Value::Bytes(_)) => {
                "the value must be a boolean, a number or a string"
            }
            _ if name.is_empty() => "the name is empty",
            _ if HEADER_NAMES.contains(&name) => {
                "the name is reserved for a header; use the header's setter"
            }
            _ => return content.set_property(name, value),
        };
        content.extended_mut().invalid_properties.insert(name.to_owned(), reason);
    }

    /// Returns the value of the property `name`. Names are case-sensitive.
    ///
    /// In addition to the properties that the sender set, a message may have the following:
    ///
    /// | Name | Present when |
    /// |---|---|
    /// | `JMSXDeliveryCount`, `JMSXState` | The message was received or browsed. |
    /// | `JMSXGroupID`, `JMSXGroupSeq`, `JMS_BEA_UnitOfOrder` | The message is in a group or a Unit-of-Order. |
    /// | `JMSXProducerTXID`, `JMSXConsumerTXID` | The message was sent or received in a transaction. |
    /// | `JMSXUserID`, `JMSXAppID` | The sender's factory has a user or an application id. |
    /// | `JMSXRcvTimestamp` | The receiver's factory has receive timestamps enabled. |
    /// | `JMS_NookMQ_DeadLetterCause`, `JMS_NookMQ_DeadLetterOrigin` | The message is a dead letter. |
    #[inline]
    pub fn property(&self, name: &str) -> Option<Value<'_>> {
        if name.starts_with("JMS")
            && let Some(value) = self.get_derived_property(name)
        {
            return Some(value);
        }
        self.content.get().fields.get(name.into())?.decode()
    }

    fn get_derived_property(&self, name: &str) -> Option<Value<'_>> {
        DERIVED_PROPERTIES.iter().find(|(derived, _)| *derived == name)?.1(self)
    }

    /// Returns the property `name` converted to `T`. [`Value`] describes the allowed conversions.
    ///
    /// # Errors
    ///
    /// Returns [`ConversionError`] if the property exists but cannot be converted to `T`.
    pub fn property_as<T>(&self, name: &str) -> Result<Option<T>, ConversionError>
    where
        T: for<'a> TryFrom<Value<'a>, Error = ConversionError>,
    {
        self.property(name).map(T::try_from).transpose()
    }

    /// Iterates over all properties: first the sender's, in the order in which they were set, and
    /// then the broker's.
    pub fn properties(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        let stored = self.stored_properties().filter(|(name, _)| {
            !name.starts_with("JMS") || self.get_derived_property(name).is_none()
        });
        stored.chain(DERIVED_PROPERTIES.iter().filter_map(|(name, get)| Some((*name, get(self)?))))
    }

    /// Returns `true` if the property `name` makes the next send fail.
    #[cfg(feature = "amqp")]
    pub(crate) fn is_invalid_property(&self, name: &str) -> bool {
        let extended = self.content.get().extended.as_ref();
        extended.is_some_and(|extended| extended.invalid_properties.contains_key(name))
    }

    /// Iterates over the derived properties of a dead letter.
    #[cfg(feature = "amqp")]
    pub(crate) fn dead_letter_properties(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        let names = self.dead_letter_info().map_or(&[][..], |_| &DEAD_LETTER_PROPERTIES);
        names.iter().filter_map(|name| Some((*name, self.get_derived_property(name)?)))
    }

    pub(crate) fn producer_transaction(&self) -> Option<TransactionId> {
        let bytes = self.sent_content()?.get_header(Header::Transaction)?;
        NonZeroU64::new(u64::from_le_bytes(bytes.try_into().ok()?)).map(TransactionId)
    }

    /// Iterates over the properties that are stored by name, excluding derived properties.
    pub(crate) fn stored_properties(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.content.get().fields.iter().filter_map(|(key, value)| match key {
            FieldKey::Name(name) => Some((std::str::from_utf8(name).ok()?, value.decode()?)),
            FieldKey::Header(_) => None,
        })
    }
}
