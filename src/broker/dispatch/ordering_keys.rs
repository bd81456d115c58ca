//! The keys that constrain a message's delivery order.

use std::borrow::Cow;

use crate::message::{Message, Value};
use crate::settings::ResolvedPolicy;

/// A message's Unit-of-Order, group and last-value key. The store writes them outside the body, so
/// that recovery can rebuild a queue without reading bodies.
#[derive(Default)]
pub(crate) struct OrderingKeys<'a> {
    pub unit: Option<&'a str>,
    pub group: Option<&'a str>,
    pub closes_group: bool,
    pub last_value: Option<Cow<'a, str>>,
}

impl<'a> OrderingKeys<'a> {
    pub(crate) fn from_message(message: &'a Message, policy: &ResolvedPolicy) -> Self {
        let group = message.group();
        let property_name = policy.last_value_property.0.as_deref();
        let property = property_name.and_then(|name| message.property(name));
        Self {
            unit: message.unit_of_order(),
            group,
            closes_group: group.is_some() && matches!(message.group_sequence(), Some(..0)),
            last_value: property.map(|value| match value {
                Value::String(text) => text,
                other => other.to_string().into(),
            }),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.unit.is_none() && self.group.is_none() && self.last_value.is_none()
    }
}
