//! Messages to and from a Java JMS client. `Samples.java` has the same samples in Java.

use std::process::Child;
use std::time::{Duration, SystemTime};

use nookmq::{AckMode, DeliveryMode, Message, Queue, Topic, Value};

use crate::jvm::{BrokerProcess, create_java_command};
use crate::{ARTEMIS, CLASSIC, create_session, create_unique_queue, receive_message};

const TEXT: &str = "größe 消息 🦀";
const TIME_TO_LIVE: Duration = Duration::from_secs(600);
const DELAY: Duration = Duration::from_millis(50);

fn create_properties() -> Vec<(&'static str, Value<'static>)> {
    vec![
        ("bool", true.into()),
        ("byte", i8::MIN.into()),
        ("short", i16::MAX.into()),
        ("int", i32::MIN.into()),
        ("long", i64::MAX.into()),
        ("float", 1.5f32.into()),
        ("double", (-0.125).into()),
        ("string", TEXT.into()),
    ]
}

fn create_body_samples() -> [Message; 5] {
    let mut items = create_properties();
    let bytes = Value::Bytes(vec![0, 0xff].into());
    items.extend([("char", Value::Char('消')), ("bytes", bytes), ("null", Value::Null)]);
    [
        Message::empty(),
        Message::text(TEXT),
        Message::bytes(Vec::from_iter((0..3_000_000).map(|index| (index % 251) as u8))),
        Message::map(items.clone()),
        Message::stream(items.into_iter().map(|(_, item)| item)),
    ]
}

fn spawn_java_peer(server: &BrokerProcess, command: &str, queue: &Queue) -> Child {
    create_java_command("Peer").args([&server.get_url(), command, queue.name()]).spawn().unwrap()
}

fn assert_peer_succeeds(mut peer: Child) {
    assert!(peer.wait().unwrap().success(), "the Java peer failed");
}

fn check_rust_to_java(server: &BrokerProcess) {
    let url = format!("{}?classic_scheduler=true", server.get_url());
    let (queue, session) = (create_unique_queue(), create_session(&url, AckMode::Auto));
    let mut header_sample = Message::text("headers")
        .with_correlation_id("order-17")
        .with_message_type("invoice")
        .with_reply_to(Topic::new("answers").unwrap())
        .with_group("customer-3")
        .with_group_sequence(2)
        .with_delivery_mode(DeliveryMode::NonPersistent)
        .with_priority(2)
        .with_time_to_live(TIME_TO_LIVE)
        .with_delay(DELAY);
    for (name, value) in create_properties() {
        header_sample.set_property(name, value);
    }
    for message in create_body_samples().into_iter().chain([header_sample]) {
        session.send(&queue, message).unwrap();
    }
    session.close().unwrap();
    assert_peer_succeeds(spawn_java_peer(server, "check", &queue));
}

fn check_java_to_rust(server: &BrokerProcess) {
    let (queue, started) = (create_unique_queue(), SystemTime::now() - Duration::from_millis(1));
    assert_peer_succeeds(spawn_java_peer(server, "send", &queue));
    let consumer =
        create_session(&server.get_url(), AckMode::Auto).create_consumer(&queue).unwrap();
    for expected in create_body_samples() {
        let message = receive_message(&consumer);
        assert_eq!(message.body(), expected.body());
        assert_eq!(message.delivery_mode(), Some(DeliveryMode::Persistent));
        assert_eq!((message.priority(), message.expiration()), (4, None));
    }
    let header_sample = receive_message(&consumer);
    for (name, value) in create_properties() {
        assert_eq!(header_sample.property(name), Some(value));
    }
    let sent = header_sample.timestamp().unwrap();
    assert!((started..=SystemTime::now()).contains(&sent));
    assert_eq!(header_sample.expiration(), Some(sent + TIME_TO_LIVE));
    assert_eq!(header_sample.delivery_time(), Some(sent + DELAY));
    assert_eq!(header_sample.destination(), Some(&*queue));
    assert_eq!(header_sample.reply_to(), Some(&*Topic::new("answers").unwrap()));
    assert_eq!(header_sample.delivery_mode(), Some(DeliveryMode::NonPersistent));
    assert_eq!((header_sample.priority(), header_sample.delivery_count()), (2, 1));
    assert!(header_sample.id().unwrap().to_string().starts_with("ID:"));
    assert_eq!(header_sample.correlation_id(), Some("order-17"));
    assert_eq!(header_sample.message_type(), Some("invoice"));
    assert_eq!(
        (header_sample.group(), header_sample.group_sequence()),
        (Some("customer-3"), Some(2))
    );
}

fn check_request_and_reply(server: &BrokerProcess) {
    let session = create_session(&server.get_url(), AckMode::Auto);
    let (java_queue, rust_queue) = (create_unique_queue(), create_unique_queue());
    let (replier, requestor) = (
        spawn_java_peer(server, "reply", &java_queue),
        spawn_java_peer(server, "request", &rust_queue),
    );

    let reply_queue = session.create_temporary_queue().unwrap();
    let id = session.send(&java_queue, Message::text("ping").with_reply_to(&reply_queue)).unwrap();
    let reply = receive_message(&session.create_consumer(&reply_queue).unwrap());
    assert_eq!(reply.as_text(), Some("PING"));
    assert_eq!(reply.correlation_id(), Some(&*id.to_string()));

    let request = receive_message(&session.create_consumer(&rust_queue).unwrap());
    assert!(request.reply_to().unwrap().is_temporary());
    session.reply(&request, request.as_text().unwrap().to_uppercase()).unwrap();
    assert_peer_succeeds(replier);
    assert_peer_succeeds(requestor);
}

macro_rules! test_on_both_brokers {
    ($($name:ident: $check:ident,)*) => {$(
        #[test]
        #[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
        fn $name() {
            $check(&ARTEMIS);
            $check(&CLASSIC);
        }
    )*};
}

test_on_both_brokers! {
    java_client_reads_all_body_header_and_property_types: check_rust_to_java,
    rust_client_reads_all_body_header_and_property_types: check_java_to_rust,
    request_and_reply_works_in_both_directions: check_request_and_reply,
}
