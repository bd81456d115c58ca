//! Deserializers for the values in a settings file.
//!
//! Each value is validated during deserialization, so that the parser's error includes its
//! position.

use std::fmt;
use std::time::Duration;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Unexpected, Visitor};

use super::factory::SecretString;
use super::units::{DURATION_SYNTAX, SIZE_SYNTAX, parse_duration, parse_size};
use super::{Backoff, DefaultOrderUnit, Policy};
use crate::error::Error;
use crate::names::pattern;

/// Parses a string, or an integer converted to a string.
pub(super) struct TextVisitor<T> {
    expected: &'static str,
    parse: fn(&str) -> Option<T>,
}

impl<T> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        (self.parse)(text.trim()).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        (self.parse)(&number.to_string())
            .ok_or_else(|| E::invalid_value(Unexpected::Unsigned(number), &self))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        (self.parse)(&number.to_string())
            .ok_or_else(|| E::invalid_value(Unexpected::Signed(number), &self))
    }
}

pub(super) const SIZE_VISITOR: TextVisitor<u64> =
    TextVisitor { expected: SIZE_SYNTAX, parse: parse_size };

pub(super) const COUNT_VISITOR: TextVisitor<u64> =
    TextVisitor { expected: "a non-negative integer", parse: |text| text.parse().ok() };

const DURATION_VISITOR: TextVisitor<Duration> =
    TextVisitor { expected: DURATION_SYNTAX, parse: parse_duration };

pub(super) fn deserialize_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Duration, D::Error> {
    deserializer.deserialize_any(DURATION_VISITOR)
}

/// Replaces the parser's error, which would quote a password that was written as a number.
impl<'de> Deserialize<'de> for SecretString {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer);
        text.map(Self).map_err(|_| de::Error::custom("expected a quoted string"))
    }
}

/// Accepts a name or `{ per_session = true }`.
pub(super) fn deserialize_default_unit<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<DefaultOrderUnit>, D::Error> {
    #[derive(serde::Deserialize)]
    #[serde(
        untagged,
        deny_unknown_fields,
        expecting = "expected a name, or { per_session = true }"
    )]
    enum DefaultUnitRecord {
        Named(String),
        Generated { per_session: bool },
    }
    Ok(match DefaultUnitRecord::deserialize(deserializer)? {
        DefaultUnitRecord::Named(name) => Some(DefaultOrderUnit::Named(name)),
        DefaultUnitRecord::Generated { per_session } => {
            per_session.then_some(DefaultOrderUnit::PerSession)
        }
    })
}

/// Accepts a duration for a fixed delay, or a table of `start`, `max` and optionally `immediate`.
impl<'de> Deserialize<'de> for Backoff {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BackoffVisitor)
    }
}

struct BackoffVisitor;

impl<'de> Visitor<'de> for BackoffVisitor {
    type Value = Backoff;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a time such as \"5s\", or a table of start, max and immediate")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Backoff, E> {
        DURATION_VISITOR.visit_str(text).map(Backoff::fixed)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Backoff, A::Error> {
        #[derive(serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        struct BackoffRecord {
            #[serde(deserialize_with = "deserialize_duration")]
            start: Duration,
            #[serde(deserialize_with = "deserialize_duration")]
            max: Duration,
            #[serde(default)]
            immediate: u32,
        }
        let BackoffRecord { start, max, immediate } =
            BackoffRecord::deserialize(de::value::MapAccessDeserializer::new(table))?;
        let backoff = Backoff::doubling(start, max).after_immediate(immediate);
        backoff.validate().map_err(de::Error::custom)?;
        Ok(backoff)
    }
}

/// Accepts a table from patterns to policies, and preserves its order.
pub(super) fn deserialize_policies<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<(String, Policy)>, D::Error> {
    #[derive(serde::Deserialize)]
    #[serde(try_from = "String")]
    struct PolicyPattern(String);

    impl TryFrom<String> for PolicyPattern {
        type Error = Error;

        fn try_from(text: String) -> Result<Self, Error> {
            pattern::validate_pattern(&text)?;
            Ok(Self(text))
        }
    }

    struct PoliciesVisitor;

    impl<'de> Visitor<'de> for PoliciesVisitor {
        type Value = Vec<(String, Policy)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a table from patterns to policies")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Self::Value, A::Error> {
            let mut policies = Vec::new();
            while let Some((PolicyPattern(pattern), policy)) = table.next_entry()? {
                policies.push((pattern, policy));
            }
            Ok(policies)
        }
    }

    deserializer.deserialize_map(PoliciesVisitor)
}
