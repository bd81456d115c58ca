//! Size limits for messages, names and selectors.

use super::dead_letter::get_destination_name_limit;
use super::range;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::names::Destination;
use crate::selector::Selector;

/// The size limits for messages, names and selectors. Input that exceeds a limit fails with
/// [`Error::LimitExceeded`], or with [`Error::InvalidSelector`] if it is a selector.
///
/// | Limit | Default | Maximum |
/// |---|---|---|
/// | A message: body, properties and optional headers | 64 MiB | 1 GiB |
/// | The name of a destination, subscription, client, unit or group; a duplicate key | 1 KiB | 16 KiB |
/// | Properties on a message | 1,024 | |
/// | A selector | 64 KiB | |
/// | Levels of nesting in a selector | 100 | 200 |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(default, deny_unknown_fields, expecting = "a table of limits")
)]
pub struct Limits {
    #[cfg_attr(feature = "serde", serde(with = "range::message_size"))]
    pub(crate) message_size: usize,
    #[cfg_attr(feature = "serde", serde(with = "range::name_size"))]
    pub(crate) name_size: usize,
    #[cfg_attr(feature = "serde", serde(with = "range::properties"))]
    pub(crate) properties: usize,
    #[cfg_attr(feature = "serde", serde(with = "range::selector_size"))]
    pub(crate) selector_size: usize,
    #[cfg_attr(feature = "serde", serde(with = "range::selector_depth"))]
    pub(crate) selector_depth: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message_size: 64 << 20,
            name_size: 1 << 10,
            properties: 1024,
            selector_size: Selector::DEFAULT_MAX_BYTES,
            selector_depth: Selector::DEFAULT_MAX_DEPTH,
        }
    }
}

impl Limits {
    /// Returns the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the maximum size of a message, in bytes.
    #[must_use]
    pub fn message_size(mut self, bytes: usize) -> Self {
        self.message_size = bytes;
        self
    }

    /// Sets the maximum length of a name, in bytes.
    #[must_use]
    pub fn name_size(mut self, bytes: usize) -> Self {
        self.name_size = bytes;
        self
    }

    /// Sets the maximum number of properties on a message.
    #[must_use]
    pub fn properties(mut self, count: usize) -> Self {
        self.properties = count;
        self
    }

    /// Sets the maximum length of a selector, in bytes.
    #[must_use]
    pub fn selector_size(mut self, bytes: usize) -> Self {
        self.selector_size = bytes;
        self
    }

    /// Sets the maximum nesting depth of parentheses in a selector.
    #[must_use]
    pub fn selector_depth(mut self, levels: usize) -> Self {
        self.selector_depth = levels;
        self
    }

    pub(crate) fn validate(&self) -> Result<()> {
        range::message_size::validate(self.message_size)?;
        range::name_size::validate(self.name_size)?;
        range::properties::validate(self.properties)?;
        range::selector_size::validate(self.selector_size)?;
        range::selector_depth::validate(self.selector_depth)?;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn check_message(&self, message: &Message) -> Result<()> {
        // A property occupies several bytes, so `field_bytes` is an upper bound of the property
        // count.
        let is_small =
            message.size() <= self.message_size && message.field_bytes() <= self.properties;
        if is_small && !message.has_routing_keys() && message.reply_to().is_none() {
            return Ok(());
        }
        self.check_message_fields(message)
    }

    #[inline(never)]
    fn check_message_fields(&self, message: &Message) -> Result<()> {
        check_limit("the message's size in bytes", message.size(), self.message_size)?;
        if message.field_bytes() > self.properties {
            let property_count = message.stored_properties().count();
            check_limit("the number of properties", property_count, self.properties)?;
        }
        let keys = [message.unit_of_order(), message.group(), message.duplicate_key()];
        keys.into_iter().flatten().try_for_each(|key| self.check_name(key))?;
        message.reply_to().map_or(Ok(()), |reply_to| self.check_destination(reply_to))
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<()> {
        if name.is_empty() {
            return Err(Error::invalid_name(name, "a name must not be empty"));
        }
        check_limit("the name's size in bytes", name.len(), self.name_size)
    }

    pub(crate) fn check_destination(&self, destination: &Destination) -> Result<()> {
        // The broker generates the names of temporary destinations.
        if destination.is_temporary() {
            return Ok(());
        }
        let name = destination.name();
        let limit = get_destination_name_limit(name, self.name_size);
        check_limit("the destination name's size in bytes", name.len(), limit)
    }

    /// Returns `None` for a blank selector, which matches every message.
    pub(crate) fn parse_selector(&self, text: &str) -> Result<Option<Selector>> {
        let selector = Selector::parse_with_limits(text, self.selector_size, self.selector_depth)?;
        Ok(Some(selector).filter(|selector| !selector.selects_all()))
    }
}

#[inline]
fn check_limit(what: &'static str, size: usize, limit: usize) -> Result<()> {
    if size > limit {
        return Err(Error::LimitExceeded { what, size: size as u64, limit: limit as u64 });
    }
    Ok(())
}
