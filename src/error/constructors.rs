//! The public constructors of [`Queue`] and [`Topic`]. They return [`Error`], which depends on
//! `names`, so `names` cannot define them.

use super::{Error, Result};
use crate::names::pattern::NameError;
use crate::names::{Queue, Topic};

impl From<NameError<'_>> for Error {
    fn from(error: NameError<'_>) -> Self {
        Self::invalid_name(error.name, error.reason)
    }
}

macro_rules! impl_constructors {
    ($(#[$docs:meta])* $kind:ident) => {
        impl $kind {
            /// Validates `name` and returns the destination with that name. Names are
            /// case-sensitive, and dots separate their segments.
            ///
            /// # Errors
            ///
            $(#[$docs])*
            pub fn new(name: impl AsRef<str>) -> Result<Self> {
                Ok(Self::new_validated(name.as_ref())?)
            }
        }

        impl std::str::FromStr for $kind {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self> {
                Self::new(name)
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $kind {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::new(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        }
    };
}

impl_constructors! {
    /// Returns [`Error::InvalidName`] if `name` is blank or has a wildcard segment.
    Queue
}

impl_constructors! {
    /// Returns [`Error::InvalidName`] if `name` is blank or has `>` before its last segment.
    Topic
}
