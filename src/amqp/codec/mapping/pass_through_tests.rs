use std::time::Duration;

use fe2o3_amqp_types::messaging::{Header, MessageId, Properties};
use serde_amqp::primitives::Timestamp;
use serde_amqp::to_vec;

use super::decode::Sections;
use super::*;
use crate::amqp::codec::capabilities::PeerCapabilities;
use crate::error::{Error, RemoteError};
use crate::message::{
    DeadLetter, DeadLetterCause, DeliveryMode, Message, SendHeaders, Value, codec,
};
use crate::names::{IdGenerator, Queue, QueueName};

const NOW_MILLIS: u64 = 1_000_000;

fn create_queue() -> Queue {
    Queue::new("work").unwrap()
}

fn get_capabilities() -> PeerCapabilities {
    PeerCapabilities { is_nookmq: true, ..PeerCapabilities::default() }
}

fn decode_with_context(
    bytes: &[u8],
    configure: fn(&mut IncomingContext<'_>),
) -> Result<Message, Error> {
    let mut context = IncomingContext {
        find_temporary: &|_| None,
        target: Some(&create_queue().into()),
        user: None,
        now_millis: NOW_MILLIS,
        max_properties: 16,
        has_store: true,
        id_generator: &IdGenerator::new(),
    };
    configure(&mut context);
    decode_incoming_message(bytes, &context)
}

fn decode_on_server(bytes: &[u8]) -> Message {
    decode_with_context(bytes, |_| {}).unwrap()
}

fn encode_on_server(message: &Message) -> Vec<u8> {
    let mut output = Vec::new();
    encode_delivery(message, NOW_MILLIS, &mut output);
    output
}

fn decode_on_client(bytes: &[u8]) -> Message {
    decode_message(bytes, &create_queue(), get_capabilities(), NOW_MILLIS, 16).unwrap()
}

fn encode_for_store(message: &Message) -> Vec<u8> {
    let mut output = Vec::new();
    codec::encode_message(message, &mut output);
    output
}

fn store_and_load(message: &Message) -> Message {
    codec::decode_message(&encode_for_store(message), None).unwrap()
}

fn mark_sent(mut message: Message, delay: Duration) -> Message {
    message.set_send_headers(SendHeaders {
        id: Some("ID:new".into()),
        destination: &create_queue(),
        priority: 7,
        mode: DeliveryMode::Persistent,
        timestamp: NOW_MILLIS - 5,
        time_to_live: 0,
        delay,
        default_unit: None,
    });
    message
}

fn contains_bytes(bytes: &[u8], expected: &[u8]) -> bool {
    bytes.windows(expected.len()).any(|window| window == expected)
}

fn encode_section(code: u64, content: &[u8]) -> Vec<u8> {
    [&[0, 0x53, code as u8], content].concat()
}

/// Encodes a binary, a string or a symbol with the four-byte size that `format_code` requires.
fn encode_variable(format_code: u8, bytes: &[u8]) -> Vec<u8> {
    [&[format_code][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn encode_string(text: &str) -> Vec<u8> {
    encode_variable(0xb1, text.as_bytes())
}

fn encode_compound(format_code: u8, items: &[&[u8]]) -> Vec<u8> {
    encode_variable(
        format_code,
        &[&(items.len() as u32).to_be_bytes()[..], &items.concat()].concat(),
    )
}

fn encode_map(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let items: Vec<_> =
        entries.iter().flat_map(|(name, value)| [encode_string(name), value.to_vec()]).collect();
    encode_compound(0xd1, &items.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

/// Application properties of types that JMS lacks, in encodings that nookmq would not choose.
const PROPERTY_ENTRIES: [(&str, &[u8]); 8] = [
    ("unsigned", &[0x70, 0, 0, 0, 7]),
    ("binary", &[0xa0, 2, 0xff, 0]),
    ("symbol", &[0xa3, 1, b's']),
    ("list", &[0xc0, 2, 1, 0x41]),
    ("described", &[0, 0x53, 9, 0x42]),
    ("array of lists", &[0xe0, 5, 1, 0xc0, 2, 1, 0x41]),
    ("empty array", &[0xe0, 2, 0, 0x70]),
    ("JMSType", &[0x41]),
];

fn encode_bare_message(body: &[u8]) -> Vec<u8> {
    let properties = Properties {
        message_id: Some(MessageId::Ulong(7)),
        content_encoding: Some("identity".into()),
        absolute_expiry_time: Some(Timestamp::from(2_000_000)),
        ..Properties::default()
    };
    let application_properties =
        encode_section(section::APPLICATION_PROPERTIES, &encode_map(&PROPERTY_ENTRIES));
    [&to_vec(&properties).unwrap(), &application_properties, body].concat()
}

fn encode_annotations(name: &str, value: &[u8]) -> Vec<u8> {
    let name = encode_variable(0xb3, name.as_bytes());
    encode_section(section::ANNOTATIONS, &encode_compound(0xd1, &[&name, value]))
}

fn encode_footer() -> Vec<u8> {
    encode_section(section::FOOTER, &encode_compound(0xd1, &[b"\xa3\x03sig", &[0xa0, 1, 9]]))
}

/// Returns each form of body, with `text` as its largest value.
fn encode_bodies(text: &str) -> [Vec<u8>; 9] {
    let string = encode_string(text);
    let binary = encode_variable(0xb0, text.as_bytes());
    let data = encode_section(section::DATA, &binary);
    let list = encode_compound(0xd0, &[&[0x52, 1], &string]);
    let sequence = encode_section(section::SEQUENCE, &list);
    [
        encode_section(section::VALUE, &string),
        encode_section(section::VALUE, &binary),
        data.clone(),
        [&encode_section(section::DATA, &[0xa0, 1, 1]), &data[..], &[0, 0x53, 0x75, 0xa0, 0]]
            .concat(),
        encode_section(
            section::VALUE,
            &encode_map(&[("zebra", &string), ("a", &[0x44]), ("a", &[0x43])]),
        ),
        encode_section(section::VALUE, &list),
        [encode_section(section::SEQUENCE, &[0x45]), sequence].concat(),
        encode_section(section::VALUE, &encode_compound(0xd0, &[&list])),
        encode_section(section::VALUE, &[&[0, 0x53, 1], &string[..]].concat()),
    ]
}

fn create_dead_letter() -> DeadLetter {
    DeadLetter {
        cause: DeadLetterCause::Rejected("line 1\nline 2".to_owned()),
        origin: QueueName::durable(Some("client"), "name"),
        deliveries: 4,
        provenance: Default::default(),
    }
}

#[test]
fn bare_message_annotations_and_footer_are_delivered_unchanged() {
    let empty_bodies = [Vec::new(), encode_section(section::VALUE, &[0x40])];
    for body in encode_bodies("some text").into_iter().chain(empty_bodies) {
        let input = [
            encode_annotations(BODY_KIND, &[0x51, 1]),
            encode_bare_message(&body),
            encode_footer(),
        ]
        .concat();
        let message = decode_on_server(&input);
        assert_eq!(message.property("unsigned"), Some(Value::Long(7)));
        assert_eq!(message.id().unwrap().to_string(), "ID:AMQP_ULONG:7");
        assert!(encode_on_server(&message).ends_with(&input), "{body:x?}");
        assert!(encode_on_server(&store_and_load(&message)).ends_with(&input), "{body:x?}");
    }
}

#[test]
fn body_is_held_and_stored_once() {
    for body in encode_bodies(&"x".repeat(100_000)) {
        let message = decode_on_server(&body);
        assert!((100_000..103_000).contains(&message.get_allocated_bytes()));
        assert!(encode_for_store(&message).len() < 100_200);
    }
}

#[test]
fn dead_letter_gains_properties_and_loses_expiry_until_redrive() {
    let body = &encode_bodies("text")[0];
    let mut message = decode_on_server(&[encode_bare_message(body), encode_footer()].concat());
    message.set_dead_letter(Some(create_dead_letter()));
    let output = encode_on_server(&store_and_load(&message));
    let entries = &encode_map(&PROPERTY_ENTRIES)[9..];
    assert!(contains_bytes(&output, entries));
    assert!(contains_bytes(&output, b"JMS_NookMQ_DeadLetterOrigin"));
    assert!(output.ends_with(&[body.clone(), encode_footer()].concat()));
    let received = decode_on_client(&output);
    assert_eq!(received.dead_letter_info(), Some(&create_dead_letter()));
    assert_eq!(received.expiration(), None);
    assert!(received.stored_properties().all(|(name, _)| !name.starts_with("JMS_NookMQ")));

    message.set_dead_letter(None);
    let output = encode_on_server(&message);
    assert!(contains_bytes(&output, &encode_map(&PROPERTY_ENTRIES)));
    assert!(!contains_bytes(&output, b"JMS_NookMQ"));
    assert_eq!(decode_on_client(&output).expiration(), None);
}

#[test]
fn dead_letter_annotation_of_client_is_discarded() {
    let mut forged = mark_sent(Message::empty(), Duration::ZERO);
    forged.set_dead_letter(Some(create_dead_letter()));
    let message = decode_on_server(&encode_on_server(&forged));
    assert_eq!(message.dead_letter_info(), None);
    assert_eq!(decode_on_client(&encode_on_server(&message)).dead_letter_info(), None);
}

#[test]
fn authenticated_user_replaces_user_of_sender() {
    let properties =
        Properties { user_id: Some(b"admin".to_vec().into()), ..Properties::default() };
    let entries = encode_map(&[(USER_ID, &encode_string("admin")), PROPERTY_ENTRIES[0]]);
    let input =
        [to_vec(&properties).unwrap(), encode_section(section::APPLICATION_PROPERTIES, &entries)];
    let message =
        decode_with_context(&input.concat(), |context| context.user = Some("shop")).unwrap();
    let output = encode_on_server(&message);
    assert_eq!(message.property(USER_ID), Some("shop".into()));
    assert_eq!(decode_on_client(&output).property(USER_ID), Some("shop".into()));
    assert!(!contains_bytes(&output, b"admin"));
    assert!(contains_bytes(&output, PROPERTY_ENTRIES[0].1));
}

#[test]
fn resent_message_has_new_headers_and_original_encodings() {
    for body in encode_bodies("some text") {
        let annotations = encode_annotations(BODY_KIND, &[0x51, 1]);
        let input = [annotations.clone(), encode_bare_message(&body), encode_footer()].concat();
        let original = decode_on_server(&input);
        let mut modified = original.clone().with_property("symbol", 5).with_unit_of_order("unit");
        modified.remove_property("binary");
        let output = encode_on_server(&store_and_load(&mark_sent(modified, Duration::ZERO)));

        assert!(output.ends_with(&body));
        assert!(contains_bytes(&output, &annotations[12..]));
        assert!(contains_bytes(&output, &encode_map(&PROPERTY_ENTRIES[..1])[9..]));
        let properties = Sections::decode_from(&output).unwrap().properties;
        assert_eq!(properties.content_encoding, Some("identity".into()));
        assert_eq!(properties.content_type, None);
        let received = decode_on_client(&output);
        assert_eq!(received.id(), Some("ID:new".into()));
        assert_eq!((received.expiration(), received.unit_of_order()), (None, Some("unit")));
        assert_eq!(received.property("symbol"), Some(Value::Int(5)));
        assert_eq!(received.property("binary"), None);
        assert!(encode_on_server(&original).ends_with(&input));
    }
}

#[test]
fn nookmq_headers_survive_transfer_through_server() {
    let message = Message::text("body")
        .with_unit_of_order("unit")
        .with_group("group")
        .with_group_sequence(-1)
        .with_duplicate_key("key");
    let mut sent = mark_sent(message, Duration::from_micros(16_667));
    sent.set_producer_transaction(IdGenerator::new().get_transaction_id(0));
    get_capabilities().validate_message(&sent, &create_queue(), true).unwrap();
    let on_server =
        decode_on_server(&encode_message(&sent, &create_queue(), None, get_capabilities()));
    assert_eq!(on_server.get_delay_nanos(), 16_667_000);
    for message in [&on_server, &decode_on_client(&encode_on_server(&on_server))] {
        assert_eq!((message.id(), message.body()), (sent.id(), sent.body()));
        assert_eq!((message.unit_of_order(), message.duplicate_key()), (Some("unit"), Some("key")));
        assert_eq!((message.group(), message.group_sequence()), (Some("group"), Some(-1)));
        assert_eq!(message.delivery_time(), sent.delivery_time());
        assert_eq!(message.producer_transaction(), sent.producer_transaction());
    }
}

#[test]
fn absolute_delivery_time_gives_remaining_delay() {
    let sent = mark_sent(Message::empty(), Duration::from_millis(20));
    let message = decode_on_server(&encode_message(
        &sent,
        &create_queue(),
        None,
        PeerCapabilities::default(),
    ));
    assert_eq!(message.get_delay_nanos(), 15_000_000);
    assert_eq!(message.delivery_time(), sent.delivery_time());
}

#[test]
fn durable_message_without_store_is_delivered_as_durable() {
    let input = to_vec(&Header { durable: true, ..Header::default() }).unwrap();
    let message = decode_with_context(&input, |context| context.has_store = false).unwrap();
    assert!(!message.is_persistent());
    assert!(message.id().is_some());
    assert!(decode_on_client(&encode_on_server(&message)).is_persistent());
}

#[test]
fn link_without_target_uses_validated_to_address() {
    let decode_for_relay = |to: Option<&str>, kind| {
        let properties = Properties { to: to.map(str::to_owned), ..Properties::default() };
        let input =
            [encode_annotations(DESTINATION_KIND, &[0x51, kind]), to_vec(&properties).unwrap()];
        decode_with_context(&input.concat(), |context| context.target = None)
    };
    let message = decode_for_relay(Some("news"), 1).unwrap();
    assert_eq!(message.destination().unwrap().to_string(), "topic news");
    assert!(matches!(decode_for_relay(Some("a.*"), 0), Err(Error::InvalidName { .. })));
    assert!(matches!(decode_for_relay(None, 0), Err(Error::InvalidName { .. })));
}

#[test]
fn malformed_message_is_rejected() {
    let [value, _, data, ..] = encode_bodies("text");
    let nested_lists = (0..40).fold(vec![0x40], |inner, _| encode_compound(0xd0, &[&inner]));
    let nested_arrays = (0..40)
        .fold(encode_compound(0xf0, &[&[0x40]]), |inner, _| encode_compound(0xf0, &[&inner]));
    for input in [
        value.repeat(2),
        [value.clone(), data.clone()].concat(),
        [encode_footer(), data].concat(),
        encode_section(section::APPLICATION_PROPERTIES, &[0x45]),
        encode_section(section::VALUE, &nested_lists),
        encode_section(section::VALUE, &nested_arrays),
        value[..value.len() - 1].to_vec(),
    ] {
        let result = decode_with_context(&input, |_| {});
        assert!(matches!(result, Err(Error::Remote(RemoteError::Malformed(_)))), "{input:x?}");
    }
}

#[test]
fn corrupt_message_is_rejected_or_delivered_without_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for body in encode_bodies("some text") {
        let intact = [encode_bare_message(&body), encode_footer()].concat();
        for _ in 0..1500 {
            let mut corrupt = intact.clone();
            corrupt[random.usize(..intact.len())] = random.u8(..);
            if let Ok(message) =
                decode_with_context(&corrupt, |context| context.user = Some("shop"))
            {
                let output = encode_on_server(&message);
                let expected = Sections::decode_from(&corrupt).unwrap().encoded_body;
                assert_eq!(Sections::decode_from(&output).unwrap().encoded_body, expected);
                encode_on_server(&mark_sent(message, Duration::ZERO));
            }
        }
    }
}

#[test]
fn unknown_optional_field_of_stored_message_is_skipped() {
    let message = decode_on_server(&encode_bodies("text")[0]);
    let mut stored = encode_for_store(&message);
    let destination_end = stored.windows(4).position(|window| window == b"work").unwrap() + 4;
    stored.splice(destination_end..destination_end, [99, 2, 0xaa, 0xbb]);
    let loaded = codec::decode_message(&stored, None).unwrap();
    assert_eq!(encode_for_store(&loaded), encode_for_store(&message));
}

#[cfg(feature = "serde")]
#[test]
fn export_and_import_preserve_sections_and_reject_edited_message() {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use crate::{AckMode, Broker, ConnectionFactory};

    let body = &encode_bodies("some text")[0];
    let entries = encode_section(section::APPLICATION_PROPERTIES, &encode_map(&PROPERTY_ENTRIES));
    let message = decode_on_server(&[&entries, &body[..], &encode_footer()].concat());
    let sections = BASE64_STANDARD.encode(&*message.amqp_sections().unwrap().bytes);
    let source = Broker::in_memory();
    let session = ConnectionFactory::new(&source).create_session(AckMode::Auto).unwrap();
    session.send(create_queue(), message).unwrap();
    let mut exported = Vec::new();
    source.export(&mut exported).unwrap();
    let exported = String::from_utf8(exported).unwrap();
    assert!(exported.contains(&sections));

    let target = Broker::in_memory();
    let error = target.import(exported.replace("some text", "edited").as_bytes()).unwrap_err();
    assert!(error.to_string().contains("`amqp` does not match"), "{error}");
    target.import(exported.as_bytes()).unwrap();
    let [expected, actual] = [source, target].map(|broker| {
        let session = ConnectionFactory::new(&broker).create_session(AckMode::Auto).unwrap();
        encode_on_server(&session.create_consumer(create_queue()).unwrap().receive().unwrap())
    });
    assert_eq!(actual, expected);
    assert!(actual.ends_with(body));
}
