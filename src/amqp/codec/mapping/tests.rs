use std::time::{Duration, SystemTime};

use fe2o3_amqp_types::messaging::{
    AmqpSequence, AmqpValue, ApplicationProperties, Data, Header, MessageId, Priority, Properties,
};
use serde_amqp::Value as EncodedValue;
use serde_amqp::primitives::OrderedMap;
use serde_amqp::to_vec;

use super::decode::decode_message;
use super::encode::encode_message;
use super::id;
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::error::Error;
use crate::message::{Body, DeliveryMode, Message, SendHeaders, Value};
use crate::names::{Queue, Topic};

const NOW_MILLIS: u64 = 1_000_000;

fn decode_test_message(bytes: &[u8]) -> Result<Message, Error> {
    decode_message(bytes, &Queue::new("work").unwrap(), PeerCapabilities::default(), NOW_MILLIS, 16)
}

fn encode_test_message(mut message: Message) -> Vec<u8> {
    let destination = Topic::new("news").unwrap();
    message.set_send_headers(SendHeaders {
        id: Some("ID:7".into()),
        destination: &destination,
        priority: 7,
        mode: DeliveryMode::Persistent,
        timestamp: 5000,
        time_to_live: 1 << 33,
        delay: Duration::from_millis(20),
        default_unit: None,
    });
    encode_message(&message, &destination, message.reply_to(), PeerCapabilities::default())
}

fn create_message_with_all_headers() -> Message {
    Message::map([("a", 1)])
        .with_property("n", 5i16)
        .with_correlation_id("c")
        .with_message_type("t")
        .with_content_type("a/b")
        .with_group("g")
        .with_group_sequence(-1)
        .with_duplicate_key("k")
        .with_reply_to(Queue::new("replies").unwrap())
}

#[test]
fn headers_survive_round_trip() {
    let message =
        decode_test_message(&encode_test_message(create_message_with_all_headers())).unwrap();
    let to_time = |millis| Some(SystemTime::UNIX_EPOCH + Duration::from_millis(millis));
    assert_eq!(message.id().unwrap().to_string(), "ID:7");
    assert_eq!(message.destination().unwrap().to_string(), "topic news");
    assert_eq!(message.reply_to().unwrap().to_string(), "queue replies");
    assert_eq!(message.delivery_mode(), Some(DeliveryMode::Persistent));
    assert_eq!((message.priority(), message.delivery_count()), (7, 1));
    assert_eq!(message.timestamp(), to_time(5000));
    assert_eq!(message.expiration(), to_time(5000 + (1 << 33)));
    assert_eq!(message.delivery_time(), to_time(5020));
    assert_eq!(message.correlation_id(), Some("c"));
    assert_eq!(message.message_type(), Some("t"));
    assert_eq!(message.content_type(), Some("a/b"));
    assert_eq!((message.group(), message.group_sequence()), (Some("g"), Some(-1)));
    assert_eq!(message.duplicate_key(), Some("k"));
    assert_eq!(message.property("n"), Some(Value::Short(5)));
}

#[test]
fn bodies_survive_round_trip() {
    for message in [
        Message::empty(),
        Message::text(""),
        Message::text("é".repeat(300)),
        Message::bytes([]),
        Message::bytes(*b"text").with_content_type("text/plain"),
        Message::map::<'_>([("", 0); 0]),
        Message::map([("c", Value::Char('é')), ("none", Value::Null)]),
        Message::stream([0; 0]),
        Message::stream(0..100_000),
    ] {
        let decoded = decode_test_message(&encode_test_message(message.clone())).unwrap();
        assert_eq!(decoded.body(), message.body());
    }
}

#[test]
fn message_id_of_each_type_survives_round_trip() {
    for (id, text) in [
        (MessageId::String("ID:a".into()), "ID:a"),
        (MessageId::String("a".into()), "ID:AMQP_NO_PREFIX:a"),
        (MessageId::String("ID:AMQP_ULONG:1".into()), "ID:AMQP_STRING:ID:AMQP_ULONG:1"),
        (MessageId::Ulong(7), "ID:AMQP_ULONG:7"),
        (MessageId::Binary(vec![0, 0xab].into()), "ID:AMQP_BINARY:00AB"),
        (MessageId::Uuid([0x11; 16].into()), "ID:AMQP_UUID:11111111-1111-1111-1111-111111111111"),
    ] {
        assert_eq!(id::format_message_id(id.clone()), text);
        assert_eq!(id::parse_id(text), id);
    }
}

#[test]
fn non_jms_message_is_decoded() {
    let header = Header { priority: Priority(200), ttl: Some(10), ..Header::default() };
    let properties =
        Properties { content_type: Some("text/plain".into()), ..Properties::default() };
    let application_properties = ApplicationProperties::builder().insert("n", u32::MAX).build();
    let sections = [
        to_vec(&header),
        to_vec(&properties),
        to_vec(&application_properties),
        to_vec(&Data(b"one ".to_vec().into())),
        to_vec(&Data(b"two".to_vec().into())),
    ];
    let message = decode_test_message(&sections.map(Result::unwrap).concat()).unwrap();
    assert_eq!(message.as_text(), Some("one two"));
    assert_eq!((message.priority(), message.expiration_millis()), (9, NOW_MILLIS + 10));
    assert_eq!(message.property("n"), Some(Value::Long(u32::MAX.into())));
    assert_eq!(message.destination().unwrap().name(), "work");
}

#[test]
fn body_without_jms_type_is_decoded_as_bytes() {
    let nested = EncodedValue::Map(OrderedMap::from_iter([(
        EncodedValue::from("a"),
        EncodedValue::List(vec![]),
    )]));
    for section in [to_vec(&AmqpValue(&nested)), to_vec(&AmqpSequence(vec![&nested]))] {
        let section = section.unwrap();
        let message = decode_test_message(&section).unwrap();
        assert_eq!(message.body(), Body::Bytes(&section));
        assert_eq!(message.content_type(), Some("application/amqp"));
    }
}

#[test]
fn property_count_over_limit_is_rejected() {
    let create_message = |count| {
        (0..count).fold(Message::empty(), |message, index| {
            message.with_property(format!("p{index}"), index)
        })
    };
    assert!(decode_test_message(&encode_test_message(create_message(16))).is_ok());
    assert!(matches!(
        decode_test_message(&encode_test_message(create_message(17))),
        Err(Error::LimitExceeded { .. })
    ));
}

#[test]
fn corrupt_message_does_not_panic_decoder() {
    let intact = encode_test_message(create_message_with_all_headers());
    let mut error_count = 0;
    for offset in 0..intact.len() {
        for byte in 0..=u8::MAX {
            let mut corrupt = intact.clone();
            corrupt[offset] = byte;
            error_count += usize::from(decode_test_message(&corrupt).is_err());
        }
    }
    assert!(error_count > intact.len());
}

#[test]
fn data_section_is_text_only_with_utf8_compatible_charset() {
    let data = b"h\0i\0";
    for (content_type, is_text) in [
        ("Text/Plain", true),
        ("text/plain; format=flowed; Charset=\"UTF-8\"", true),
        ("text/plain;charset=us-ascii", true),
        ("text/plain; charset=UTF-16LE", false),
    ] {
        let properties =
            Properties { content_type: Some(content_type.into()), ..Properties::default() };
        let sections = [to_vec(&properties), to_vec(&Data(data.to_vec().into()))];
        let message = decode_test_message(&sections.map(Result::unwrap).concat()).unwrap();
        assert_eq!(message.as_text().is_some(), is_text, "{content_type}");
        assert_eq!(message.content_type(), Some(content_type));
    }
}

#[test]
fn non_ascii_content_type_is_rejected() {
    let destination = Queue::new("work").unwrap().into();
    let check = |name| {
        PeerCapabilities::default().validate_message(
            &Message::empty().with_content_type(name),
            &destination,
            false,
        )
    };
    assert!(check("text/plain; name=e").is_ok());
    assert!(matches!(check("text/plain; name=é"), Err(Error::Unsupported(_))));
}
