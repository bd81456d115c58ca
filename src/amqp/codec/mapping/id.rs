//! Conversion between the four AMQP id types and JMS id strings. A prefix records the type, so that
//! the correlation id of a reply is identical to the message id of the request.

use fe2o3_amqp_types::messaging::MessageId;
use uuid::Uuid;

const JMS_PREFIX: &str = "ID:";
const TYPED_PREFIX: &str = "ID:AMQP_";

pub(super) fn format_message_id(id: MessageId) -> String {
    match id {
        MessageId::String(text) if !text.starts_with(JMS_PREFIX) => {
            format!("{TYPED_PREFIX}NO_PREFIX:{text}")
        }
        id => format_correlation_id(id),
    }
}

pub(super) fn format_correlation_id(id: MessageId) -> String {
    match id {
        MessageId::String(text) if parse_typed_id(&text).is_some() => {
            format!("{TYPED_PREFIX}STRING:{text}")
        }
        MessageId::String(text) => text,
        MessageId::Ulong(number) => format!("{TYPED_PREFIX}ULONG:{number}"),
        MessageId::Uuid(uuid) => {
            format!("{TYPED_PREFIX}UUID:{}", Uuid::from_bytes(uuid.into_inner()))
        }
        MessageId::Binary(bytes) => format!("{TYPED_PREFIX}BINARY:{}", hex::encode_upper(bytes)),
    }
}

pub(super) fn parse_id(text: &str) -> MessageId {
    parse_typed_id(text).unwrap_or_else(|| MessageId::String(text.to_owned()))
}

fn parse_typed_id(text: &str) -> Option<MessageId> {
    Some(match text.strip_prefix(TYPED_PREFIX)?.split_once(':')? {
        ("STRING" | "NO_PREFIX", text) => MessageId::String(text.to_owned()),
        ("ULONG", number) => MessageId::Ulong(number.parse().ok()?),
        ("UUID", uuid) => MessageId::Uuid(Uuid::try_parse(uuid).ok()?.into_bytes().into()),
        ("BINARY", digits) => MessageId::Binary(hex::decode(digits).ok()?.into()),
        _ => return None,
    })
}
