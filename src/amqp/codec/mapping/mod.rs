//! The AMQP JMS Mapping of messages and destinations, for interoperability with Java clients.

mod body_template;
mod decode;
mod encode;
mod id;
#[cfg(any(feature = "server", test))]
mod pass_through;
mod retained;

pub(crate) use decode::decode_message;
pub(crate) use encode::encode_message;
#[cfg(any(feature = "server", test))]
pub(crate) use pass_through::{IncomingContext, decode_incoming_message, encode_delivery};

use crate::names::DestinationKind;

const BODY_KIND: &str = "x-opt-jms-msg-type";
const DESTINATION_KIND: &str = "x-opt-jms-dest";
const REPLY_TO_KIND: &str = "x-opt-jms-reply-to";
const DELIVERY_TIME: &str = "x-opt-delivery-time";
const DELAY_MILLIS: &str = "x-opt-delivery-delay";
const DELAY_NANOS: &str = "x-opt-nookmq-delay-nanos";
const TRANSACTION: &str = "x-opt-nookmq-transaction";
const DEAD_LETTER: &str = "x-opt-nookmq-dead-letter";
/// The annotations that are written for each transfer, and never passed on from the sender.
const BROKER_ANNOTATIONS: [&str; 5] =
    [DELIVERY_TIME, DELAY_MILLIS, DELAY_NANOS, TRANSACTION, DEAD_LETTER];

/// The content type of a body with no JMS equivalent, which is delivered as its encoded sections.
const AMQP_CONTENT_TYPE: &str = "application/amqp";

const USER_ID: &str = "JMSXUserID";
const DUPLICATE_KEY: &str = "_AMQ_DUPL_ID";
const GROUP_SEQUENCE: &str = "JMSXGroupSeq";

/// The values of the annotation [`BODY_KIND`].
mod body_kind {
    pub const EMPTY: i8 = 0;
    pub const MAP: i8 = 2;
    pub const BYTES: i8 = 3;
    pub const STREAM: i8 = 4;
    pub const TEXT: i8 = 5;
}

/// Destination kinds and their terminus capabilities. The index is the value used in annotations.
const DESTINATION_KINDS: [(DestinationKind, &str); 4] = [
    (DestinationKind::Queue, "queue"),
    (DestinationKind::Topic, "topic"),
    (DestinationKind::TemporaryQueue, "temporary-queue"),
    (DestinationKind::TemporaryTopic, "temporary-topic"),
];

fn get_kind_index(kind: DestinationKind) -> usize {
    let index = DESTINATION_KINDS.iter().position(|(candidate, _)| *candidate == kind);
    index.expect("every kind is listed")
}

pub(crate) fn get_terminus_capability(kind: DestinationKind) -> &'static str {
    DESTINATION_KINDS[get_kind_index(kind)].1
}

/// The descriptor codes of message sections.
mod section {
    pub const HEADER: u64 = 0x70;
    pub const DELIVERY_ANNOTATIONS: u64 = 0x71;
    pub const ANNOTATIONS: u64 = 0x72;
    pub const PROPERTIES: u64 = 0x73;
    pub const APPLICATION_PROPERTIES: u64 = 0x74;
    pub const DATA: u64 = 0x75;
    pub const SEQUENCE: u64 = 0x76;
    pub const VALUE: u64 = 0x77;
    pub const FOOTER: u64 = 0x78;

    /// The symbolic descriptors, in code order starting at [`HEADER`].
    pub const NAMES: [&str; 9] = [
        "amqp:header:list",
        "amqp:delivery-annotations:map",
        "amqp:message-annotations:map",
        "amqp:properties:list",
        "amqp:application-properties:map",
        "amqp:data:binary",
        "amqp:amqp-sequence:list",
        "amqp:amqp-value:*",
        "amqp:footer:map",
    ];
}

#[cfg(test)]
mod pass_through_tests;
#[cfg(test)]
mod tests;
