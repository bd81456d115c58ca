//! The valid range of each numeric setting.
//!
//! The builders and the settings file share each range check. The file applies it during
//! deserialization, so that the error includes a line number.

use crate::error::Error;
use crate::selector::Selector;

/// A setting whose value is outside its valid range.
#[derive(Debug, thiserror::Error)]
pub(super) enum RangeError {
    #[error("{key} must be at least {min}, got {value}")]
    BelowMin { key: &'static str, value: u64, min: u64 },
    #[error("{key} must be at most {max}, got {value}")]
    AboveMax { key: &'static str, value: u64, max: u64 },
}

impl From<RangeError> for Error {
    fn from(error: RangeError) -> Self {
        match error {
            RangeError::BelowMin { .. } => Self::InvalidSettings(error.to_string()),
            RangeError::AboveMax { key, value, max } => {
                Self::LimitExceeded { what: key, size: value, limit: max }
            }
        }
    }
}

fn validate_range(key: &'static str, value: u64, min: u64, max: u64) -> Result<(), RangeError> {
    if value < min {
        Err(RangeError::BelowMin { key, value, min })
    } else if value > max {
        Err(RangeError::AboveMax { key, value, max })
    } else {
        Ok(())
    }
}

/// Defines a module for each key, with `validate` for builders and `deserialize` for `serde(with)`.
macro_rules! define_ranges {
    ($($(#[$attribute:meta])* $key:ident: $type:ty, $visitor:ident, $min:literal..=$max:expr;)*) => {$(
        $(#[$attribute])*
        pub(super) mod $key {
            use super::*;

            /// An unset value is valid.
            pub fn validate(value: impl Into<Option<$type>>) -> Result<(), RangeError> {
                match value.into() {
                    Some(value) => validate_range(stringify!($key), value as u64, $min, $max as u64),
                    None => Ok(()),
                }
            }

            #[cfg(feature = "serde")]
            pub fn deserialize<'de, D, T>(deserializer: D) -> Result<T, D::Error>
            where
                D: serde::Deserializer<'de>,
                T: From<$type>,
            {
                let value = deserializer.deserialize_any(crate::settings::deserialize::$visitor)?;
                validate_range(stringify!($key), value, $min, $max as u64)
                    .map_err(serde::de::Error::custom)?;
                Ok(T::from(value as $type))
            }
        }
    )*};
}

define_ranges! {
    memory_limit: u64, SIZE_VISITOR, 1..=u64::MAX;
    cache_size: u64, SIZE_VISITOR, 0..=u64::MAX;
    disk_limit: u64, SIZE_VISITOR, 1..=u64::MAX;
    segment_size: u64, SIZE_VISITOR, 1..=u64::MAX;
    message_size: usize, SIZE_VISITOR, 0..=1 << 30;
    name_size: usize, SIZE_VISITOR, 0..=16 << 10;
    properties: usize, COUNT_VISITOR, 0..=usize::MAX;
    selector_size: usize, SIZE_VISITOR, 0..=usize::MAX;
    selector_depth: usize, COUNT_VISITOR, 0..=Selector::DEPTH_CEILING;
    max_deliveries: u32, COUNT_VISITOR, 1..=u32::MAX;
    max_messages: u64, COUNT_VISITOR, 1..=u64::MAX;
    duplicate_window: usize, COUNT_VISITOR, 1..=usize::MAX;
    #[cfg(feature = "server")]
    connections: usize, COUNT_VISITOR, 1..=usize::MAX;
    #[cfg(feature = "server")]
    sessions: usize, COUNT_VISITOR, 1..=1 << 16;
    #[cfg(feature = "server")]
    links: usize, COUNT_VISITOR, 1..=1 << 20;
    #[cfg(feature = "server")]
    transactions: usize, COUNT_VISITOR, 0..=usize::MAX;
    #[cfg(feature = "server")]
    frame_size: usize, SIZE_VISITOR, 512..=1 << 20;
}
