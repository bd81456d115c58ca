//! Typed values and bodies in JSON.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use base64::display::Base64Display;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::message::{Body, Message, Value};

/// A number that is serialized as a string, because JSON has no NaN and most parsers round integers
/// above 53 bits. An unquoted number is also accepted.
pub(super) struct QuotedNumber<T>(pub T);

impl<T: fmt::Debug> Serialize for QuotedNumber<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:?}", self.0))
    }
}

impl<'de, T: FromStr> Deserialize<'de> for QuotedNumber<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(QuotedNumberVisitor(PhantomData)).map(Self)
    }
}

struct QuotedNumberVisitor<T>(PhantomData<T>);

impl<T: FromStr> Visitor<'_> for QuotedNumberVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a number that fits {}", std::any::type_name::<T>())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    /// Formats with a decimal point, so that an integer that may have been rounded is rejected.
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&format!("{number:?}"))
    }
}

pub(super) struct Base64<'a>(pub Cow<'a, [u8]>);

impl Serialize for Base64<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Base64Display::new(&self.0, &BASE64_STANDARD))
    }
}

impl<'de> Deserialize<'de> for Base64<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
        bytes
            .map(|bytes| Self(bytes.into()))
            .map_err(|error| de::Error::custom(format_args!("the bytes are not base64: {error}")))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ValueRecord<'a> {
    Bool(bool),
    Byte(i8),
    Short(i16),
    Int(i32),
    Long(QuotedNumber<i64>),
    Float(QuotedNumber<f32>),
    Double(QuotedNumber<f64>),
    String(Cow<'a, str>),
    Char(char),
    Bytes(Base64<'a>),
    Null,
}

/// Implements the conversions in both directions from one list of variants.
macro_rules! impl_value_conversions {
    ($($kind:ident $(in $wrapper:ident)?),*) => {
        impl<'a> From<Value<'a>> for ValueRecord<'a> {
            fn from(value: Value<'a>) -> Self {
                match value {
                    $(Value::$kind(value) => Self::$kind($($wrapper)?(value)),)*
                    Value::Null => Self::Null,
                }
            }
        }

        #[allow(unused_parens)]
        impl<'a> From<ValueRecord<'a>> for Value<'a> {
            fn from(record: ValueRecord<'a>) -> Self {
                match record {
                    $(ValueRecord::$kind($($wrapper)?(value)) => Self::$kind(value),)*
                    ValueRecord::Null => Self::Null,
                }
            }
        }
    };
}

impl_value_conversions!(Bool, Byte, Short, Int, Long in QuotedNumber, Float in QuotedNumber, Double in QuotedNumber, String, Char, Bytes in Base64);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum BodyRecord<'a> {
    Text(Cow<'a, str>),
    Bytes(Base64<'a>),
    Map(BTreeMap<Cow<'a, str>, ValueRecord<'a>>),
    Stream(Vec<ValueRecord<'a>>),
}

impl<'a> BodyRecord<'a> {
    pub(super) fn from_body(body: Body<'a>) -> Option<Self> {
        Some(match body {
            Body::Empty => return None,
            Body::Text(text) => Self::Text(text.into()),
            Body::Bytes(bytes) => Self::Bytes(Base64(bytes.into())),
            Body::Map(map) => Self::Map(
                map.iter().map(|(name, item)| (name.into(), item.clone().into())).collect(),
            ),
            Body::Stream(items) => {
                Self::Stream(items.iter().map(|item| item.clone().into()).collect())
            }
        })
    }

    pub(super) fn into_message(self) -> Message {
        match self {
            Self::Text(text) => Message::text(text),
            Self::Bytes(Base64(bytes)) => Message::bytes(bytes),
            Self::Map(map) => Message::map(map),
            Self::Stream(items) => Message::stream(items),
        }
    }
}
