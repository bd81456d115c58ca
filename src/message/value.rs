//! Typed values and the JMS conversion rules between them.

use std::borrow::Cow;
use std::fmt;

use super::allocation::get_allocation_bytes;

/// The value of a property, or an item of a map or stream body.
///
/// A property can have any variant from `Bool` to `String`. Setting a property to
/// [`Null`](Self::Null) removes it.
///
/// The [`TryFrom`] implementations follow the JMS conversion rules. A number converts to a wider
/// type, but never to a narrower type or between integer and floating point. Every value except
/// `Bytes` and `Null` converts to a string, and a string is parsed as the requested boolean or
/// number type.
///
/// ```
/// use nookmq::Value;
///
/// assert_eq!(i64::try_from(Value::Int(7)), Ok(7));
/// assert_eq!(i32::try_from(Value::from("42")), Ok(42));
/// assert!(i32::try_from(Value::Long(7)).is_err());
/// ```
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    /// A boolean, like Java's `boolean`.
    Bool(bool),
    /// An 8-bit integer, like Java's `byte`.
    Byte(i8),
    /// A 16-bit integer, like Java's `short`.
    Short(i16),
    /// A 32-bit integer, like Java's `int`.
    Int(i32),
    /// A 64-bit integer, like Java's `long`.
    Long(i64),
    /// A 32-bit floating-point number, like Java's `float`.
    Float(f32),
    /// A 64-bit floating-point number, like Java's `double`.
    Double(f64),
    /// A UTF-8 string.
    String(Cow<'a, str>),
    /// A single character. It is allowed only in map and stream bodies.
    Char(char),
    /// Binary data. It is allowed only in map and stream bodies.
    Bytes(Cow<'a, [u8]>),
    /// The absence of a value. It is allowed only in map and stream bodies.
    Null,
}

impl Value<'_> {
    /// Converts the value into one that does not borrow from its message.
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Bool(v) => Value::Bool(v),
            Self::Byte(v) => Value::Byte(v),
            Self::Short(v) => Value::Short(v),
            Self::Int(v) => Value::Int(v),
            Self::Long(v) => Value::Long(v),
            Self::Float(v) => Value::Float(v),
            Self::Double(v) => Value::Double(v),
            Self::String(v) => Value::String(Cow::Owned(v.into_owned())),
            Self::Char(v) => Value::Char(v),
            Self::Bytes(v) => Value::Bytes(Cow::Owned(v.into_owned())),
            Self::Null => Value::Null,
        }
    }

    /// Returns the string if this is a [`String`](Self::String).
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the JMS name of this value's type, such as `int` or `string`.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Bool(_) => "bool",
            Self::Byte(_) => "byte",
            Self::Short(_) => "short",
            Self::Int(_) => "int",
            Self::Long(_) => "long",
            Self::Float(_) => "float",
            Self::Double(_) => "double",
            Self::String(_) => "string",
            Self::Char(_) => "char",
            Self::Bytes(_) => "bytes",
            Self::Null => "null",
        }
    }

    /// Returns the number of bytes that the value references outside the enum.
    pub(super) fn heap_size(&self) -> usize {
        match self {
            Self::String(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            _ => 0,
        }
    }

    /// Returns the heap memory that the value owns.
    pub(super) fn get_allocated_bytes(&self) -> usize {
        get_allocation_bytes(match self {
            Self::String(Cow::Owned(text)) => text.capacity(),
            Self::Bytes(Cow::Owned(bytes)) => bytes.capacity(),
            _ => 0,
        })
    }

    fn to_conversion_error(&self, target_type: &'static str) -> ConversionError {
        ConversionError { source_type: self.type_name(), target_type }
    }
}

/// Formats the value as its conversion to a string does. Bytes are formatted as hexadecimal.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(v) => v.fmt(f),
            Self::Byte(v) => v.fmt(f),
            Self::Short(v) => v.fmt(f),
            Self::Int(v) => v.fmt(f),
            Self::Long(v) => v.fmt(f),
            Self::Float(v) if v.is_infinite() => Value::Double(f64::from(*v)).fmt(f),
            Self::Double(v) if v.is_infinite() => {
                f.write_str(if *v < 0.0 { "-Infinity" } else { "Infinity" })
            }
            Self::Float(v) => write!(f, "{v:?}"),
            Self::Double(v) => write!(f, "{v:?}"),
            Self::String(v) => v.fmt(f),
            Self::Char(v) => v.fmt(f),
            Self::Bytes(v) => v.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
            Self::Null => f.write_str("null"),
        }
    }
}

/// The JMS conversion rules do not allow the requested conversion of a [`Value`], or a string could
/// not be parsed as the requested number type.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot convert the {source_type} value to {target_type}")]
pub struct ConversionError {
    source_type: &'static str,
    target_type: &'static str,
}

macro_rules! impl_value_from {
    ($($source:ty => $variant:ident),* $(,)?) => {$(
        impl<'a> From<$source> for Value<'a> {
            #[inline]
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

impl_value_from! {
    bool => Bool, i8 => Byte, i16 => Short, i32 => Int, i64 => Long, f32 => Float, f64 => Double,
    u8 => Short, u16 => Int, u32 => Long, char => Char,
    &'a str => String, &'a String => String, String => String, Cow<'a, str> => String,
    &'a [u8] => Bytes, Vec<u8> => Bytes,
}

macro_rules! impl_try_from_value {
    ($($target:ty, $name:literal: $($variant:ident)|+, $parse:expr;)*) => {$(
        impl TryFrom<Value<'_>> for $target {
            type Error = ConversionError;

            fn try_from(value: Value<'_>) -> Result<Self, ConversionError> {
                let parse: fn(&str) -> Option<Self> = $parse;
                match &value {
                    $(Value::$variant(v) => Some(v.to_owned().into()),)+
                    Value::String(text) => parse(text),
                    _ => None,
                }
                .ok_or_else(|| value.to_conversion_error($name))
            }
        }
    )*};
}

impl_try_from_value! {
    bool, "bool": Bool, |text| Some(text.eq_ignore_ascii_case("true"));
    i8, "byte": Byte, |text| text.parse().ok();
    i16, "short": Byte | Short, |text| text.parse().ok();
    i32, "int": Byte | Short | Int, |text| text.parse().ok();
    i64, "long": Byte | Short | Int | Long, |text| text.parse().ok();
    f32, "float": Float, |text| text.trim().parse().ok();
    f64, "double": Float | Double, |text| text.trim().parse().ok();
    char, "char": Char, |_| None;
    Vec<u8>, "bytes": Bytes, |_| None;
}

impl TryFrom<Value<'_>> for String {
    type Error = ConversionError;

    fn try_from(value: Value<'_>) -> Result<Self, ConversionError> {
        match value {
            Value::String(text) => Ok(text.into_owned()),
            Value::Bytes(_) | Value::Null => Err(value.to_conversion_error("string")),
            other => Ok(other.to_string()),
        }
    }
}
