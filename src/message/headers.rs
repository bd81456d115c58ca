//! The public setters and getters of a message's headers.

use std::time::{Duration, SystemTime};

use super::content::{ContentFlags, PackedMillis, set_destination};
use super::fields::Header;
use super::send_headers::round_up_to_millis;
use super::{DeadLetter, Message};
use crate::names::id::MessageIdRepr;
use crate::names::{Destination, MessageId};

/// Specifies whether a message survives a restart of the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
pub enum DeliveryMode {
    /// The message is stored in memory only.
    NonPersistent,
    /// The message is on disk before its send or commit returns.
    Persistent,
}

fn to_system_time(millis: u64) -> Option<SystemTime> {
    (millis != 0).then(|| SystemTime::UNIX_EPOCH + Duration::from_millis(millis))
}

/// Headers that the sender sets.
impl Message {
    /// Sets the priority, from 0 to 9. Higher priorities are delivered first, and the default is 4.
    #[inline]
    #[must_use]
    pub fn with_priority(mut self, priority: u8) -> Self {
        let content = self.unsent_content_mut();
        content.priority = priority;
        content.flags |= ContentFlags::HAS_EXPLICIT_PRIORITY;
        self
    }

    /// Sets the delivery mode. The default is persistent if the broker supports persistence.
    #[must_use]
    pub fn with_delivery_mode(mut self, mode: DeliveryMode) -> Self {
        let content = self.unsent_content_mut();
        content.flags.set(ContentFlags::PERSISTENT, mode == DeliveryMode::Persistent);
        content.flags |= ContentFlags::HAS_EXPLICIT_MODE;
        self
    }

    /// Makes the message expire `time_to_live` after it is sent. Zero means that it never expires.
    #[must_use]
    pub fn with_time_to_live(mut self, time_to_live: Duration) -> Self {
        let content = self.unsent_content_mut();
        content.time_to_live = PackedMillis::new(round_up_to_millis(time_to_live));
        content.flags |= ContentFlags::HAS_EXPLICIT_TIME_TO_LIVE;
        self
    }

    /// Prevents delivery of the message until `delay` after it is sent.
    #[must_use]
    pub fn with_delay(mut self, delay: Duration) -> Self {
        let content = self.unsent_content_mut();
        content.extended_mut().delay = delay;
        content.flags |= ContentFlags::HAS_EXPLICIT_DELAY;
        self
    }

    /// Sets the correlation id (`JMSCorrelationID`), which associates a reply with its request.
    #[must_use]
    pub fn with_correlation_id(self, id: impl AsRef<str>) -> Self {
        self.with_header(Header::CorrelationId, id.as_ref())
    }

    /// Sets the message type (`JMSType`), an application-defined label that selectors can test.
    #[must_use]
    pub fn with_message_type(self, message_type: impl AsRef<str>) -> Self {
        self.with_header(Header::Type, message_type.as_ref())
    }

    /// Sets the body's media type, such as `application/json`.
    #[must_use]
    pub fn with_content_type(self, content_type: impl AsRef<str>) -> Self {
        self.with_header(Header::ContentType, content_type.as_ref())
    }

    /// Sets the destination to which a consumer should send its reply (`JMSReplyTo`).
    #[must_use]
    pub fn with_reply_to(mut self, destination: impl AsRef<Destination>) -> Self {
        let content = self.unsent_content_mut();
        content.flags |= ContentFlags::HAS_REPLY_TO;
        set_destination(&mut content.extended_mut().reply_to, destination.as_ref());
        self
    }

    /// Assigns the message to a Unit-of-Order. Messages with the same `unit` are processed in the
    /// order in which they were sent, by one session at a time.
    #[must_use]
    pub fn with_unit_of_order(self, unit: impl AsRef<str>) -> Self {
        self.with_property(super::properties::UNIT_OF_ORDER, unit.as_ref())
    }

    /// Assigns the message to a group (`JMSXGroupID`). All messages of a group are delivered to the
    /// same consumer until that consumer or the group is closed.
    #[must_use]
    pub fn with_group(self, group: impl AsRef<str>) -> Self {
        self.with_property(super::properties::GROUP_ID, group.as_ref())
    }

    /// Sets the message's sequence number within its group (`JMSXGroupSeq`). A negative `sequence`
    /// closes the group after this message.
    #[must_use]
    pub fn with_group_sequence(self, sequence: i32) -> Self {
        self.with_property(super::properties::GROUP_SEQUENCE, sequence)
    }

    /// Sets the key by which the destination detects duplicates. Sending a duplicate succeeds, but
    /// the broker discards the message. Forwarding a received message is a new send, and clears the
    /// key.
    #[must_use]
    pub fn with_duplicate_key(self, key: impl AsRef<str>) -> Self {
        self.with_header(Header::DuplicateKey, key.as_ref())
    }

    #[inline]
    fn with_header(mut self, header: Header, text: &str) -> Self {
        self.unsent_content_mut().set_header(header, &text.into());
        self
    }

    /// Returns the priority (`JMSPriority`), from 0 to 9.
    #[inline]
    pub fn priority(&self) -> u8 {
        self.content.get().priority
    }

    /// Returns the delivery mode (`JMSDeliveryMode`), or `None` for an unsent message that has none
    /// set.
    #[inline]
    pub fn delivery_mode(&self) -> Option<DeliveryMode> {
        let flags = self.content.get().flags;
        let mode = if flags.contains(ContentFlags::PERSISTENT) {
            DeliveryMode::Persistent
        } else {
            DeliveryMode::NonPersistent
        };
        flags.intersects(ContentFlags::SENT | ContentFlags::HAS_EXPLICIT_MODE).then_some(mode)
    }

    /// Returns the correlation id (`JMSCorrelationID`), which associates a reply with its request.
    pub fn correlation_id(&self) -> Option<&str> {
        self.content.get().get_text_header(Header::CorrelationId)
    }

    /// Returns the application-defined message type (`JMSType`).
    pub fn message_type(&self) -> Option<&str> {
        self.content.get().get_text_header(Header::Type)
    }

    /// Returns the body's media type.
    pub fn content_type(&self) -> Option<&str> {
        self.content.get().get_text_header(Header::ContentType)
    }

    /// Returns the destination to which replies should be sent (`JMSReplyTo`).
    #[inline]
    pub fn reply_to(&self) -> Option<&Destination> {
        let content = self.content.get();
        if !content.flags.contains(ContentFlags::HAS_REPLY_TO) {
            return None;
        }
        content.extended.as_ref()?.reply_to.as_ref()
    }

    /// Returns the Unit-of-Order, which is also the property `JMS_BEA_UnitOfOrder`.
    #[inline]
    pub fn unit_of_order(&self) -> Option<&str> {
        self.content.get().get_text_header(Header::Unit)
    }

    /// Returns the message's group (`JMSXGroupID`).
    #[inline]
    pub fn group(&self) -> Option<&str> {
        self.content.get().get_text_header(Header::Group)
    }

    /// Returns the message's sequence number within its group (`JMSXGroupSeq`).
    pub fn group_sequence(&self) -> Option<i32> {
        let sequence: i64 = self.property_as(super::properties::GROUP_SEQUENCE).ok()??;
        sequence.try_into().ok()
    }

    /// Returns the key by which the destination detects duplicates.
    #[inline]
    pub fn duplicate_key(&self) -> Option<&str> {
        self.content.get().get_text_header(Header::DuplicateKey)
    }
}

/// Headers that a send or a delivery sets. They are `None` on a message that has not been sent.
impl Message {
    /// Returns the unique id that the send assigned (`JMSMessageID`).
    #[inline]
    pub fn id(&self) -> Option<MessageId> {
        let content = self.sent_content()?;
        match content.get_text_header(Header::ForeignId) {
            Some(text) => Some(MessageId(MessageIdRepr::Foreign(text.into()))),
            None => (content.id != [0; 2]).then_some(MessageId(MessageIdRepr::Native(content.id))),
        }
    }

    /// Returns the destination that the message was sent to (`JMSDestination`). For a dead letter,
    /// this is the original destination.
    pub fn destination(&self) -> Option<&Destination> {
        self.sent_content()?.destination.as_ref()
    }

    /// Returns the time of the send (`JMSTimestamp`), truncated to milliseconds.
    pub fn timestamp(&self) -> Option<SystemTime> {
        to_system_time(self.timestamp_millis())
    }

    /// Returns the expiration time (`JMSExpiration`), or `None` if the message never expires.
    pub fn expiration(&self) -> Option<SystemTime> {
        to_system_time(self.expiration_millis())
    }

    /// Returns the earliest delivery time (`JMSDeliveryTime`), which is the timestamp plus the
    /// delay.
    pub fn delivery_time(&self) -> Option<SystemTime> {
        Some(self.timestamp()? + Duration::from_millis(self.delay_millis()))
    }

    /// Returns the delivery count (`JMSXDeliveryCount`), which is 1 on the first delivery. A
    /// browsed message returns the count of its next delivery, and an unsent message returns 0.
    #[inline]
    pub fn delivery_count(&self) -> u32 {
        self.delivery_info.count
    }

    /// Returns `true` if the message may have been delivered before (`JMSRedelivered`).
    #[inline]
    pub fn redelivered(&self) -> bool {
        self.delivery_info.count > 1
    }

    /// Returns the cause and origin of a dead letter, or `None` for any other message.
    pub fn dead_letter_info(&self) -> Option<&DeadLetter> {
        self.sent_content()?.extended.as_ref()?.dead_letter.as_deref()
    }
}
