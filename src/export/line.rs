//! The record types of an export's lines.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::message::MessageRecord;
use super::name::{NameRecord, SubscriptionNameRecord};
use super::{Result, reject_line};
use crate::broker::SubscriptionRecord;
use crate::broker::admin::ExportItem;
use crate::names::Topic;
use crate::settings::Limits;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum LineRecord<'a> {
    Begin {
        version: u32,
    },
    Subscription(SubscriptionLine<'a>),
    Message(Box<MessageRecord<'a>>),
    DuplicateKey {
        #[serde(rename = "in")]
        queue: NameRecord<'a>,
        key: Cow<'a, str>,
    },
    ParkedUnit {
        #[serde(rename = "in")]
        queue: NameRecord<'a>,
        unit: Cow<'a, str>,
    },
    End {},
}

impl<'a> LineRecord<'a> {
    pub(super) fn from_item(item: &'a ExportItem) -> Self {
        match item {
            ExportItem::Subscription(subscription) => Self::Subscription(subscription.into()),
            ExportItem::Message(queue, exported) => {
                Self::Message(Box::new(MessageRecord::from_queued_message(queue, exported)))
            }
            ExportItem::DuplicateKey(queue, key) => {
                Self::DuplicateKey { queue: queue.into(), key: key.into() }
            }
            ExportItem::ParkedUnit(queue, unit) => {
                Self::ParkedUnit { queue: queue.into(), unit: unit.into() }
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a subscription")]
pub(super) struct SubscriptionLine<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    client_id: Option<Cow<'a, str>>,
    name: Cow<'a, str>,
    topic: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    selector: Option<Cow<'a, str>>,
    #[serde(default)]
    shared: bool,
    #[serde(default)]
    no_local: bool,
}

impl<'a> From<&'a SubscriptionRecord> for SubscriptionLine<'a> {
    fn from(subscription: &'a SubscriptionRecord) -> Self {
        let SubscriptionNameRecord { client_id, name } = (&subscription.name).into();
        Self {
            client_id,
            name,
            topic: subscription.topic.name().into(),
            selector: subscription.selector.as_ref().map(|selector| selector.as_str().into()),
            shared: subscription.is_shared,
            no_local: subscription.is_no_local,
        }
    }
}

impl SubscriptionLine<'_> {
    pub(super) fn into_item(self, limits: &Limits) -> Result<ExportItem> {
        let Self { client_id, name, topic, selector, shared, no_local } = self;
        if !shared && client_id.is_none() {
            return reject_line("a subscription that is not shared needs a client_id");
        }
        if shared && no_local {
            return reject_line("a shared subscription cannot be no_local");
        }
        let topic = Topic::new(topic)?;
        limits.check_destination(&topic)?;
        Ok(ExportItem::Subscription(SubscriptionRecord {
            name: SubscriptionNameRecord { client_id, name }.into_name(limits)?,
            topic: topic.into(),
            selector: limits.parse_selector(&selector.unwrap_or_default())?,
            is_shared: shared,
            is_no_local: no_local,
        }))
    }
}
