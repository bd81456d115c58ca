//! Selectors on real brokers, and subscriptions that are reopened with an equivalent selector.

use std::time::Duration;

use nookmq::{
    AckMode, ConnectionFactory, Consumer, DeliveryMode, Error, FactorySettings, Message, Selector,
    Session, Topic, Value,
};

use crate::jvm::create_java_command;
use crate::{ARTEMIS, CLASSIC, create_session, create_unique_queue, parse_number, receive_message};

fn create_unique_topic() -> Topic {
    Topic::new(create_unique_queue().name()).unwrap()
}

/// Uses the topic's name as the client id.
fn create_subscriber_session(url: &str, topic: &Topic) -> Session {
    let settings = FactorySettings::new().client_id(topic.name());
    let factory = ConnectionFactory::from_url(url).unwrap().with_settings(settings);
    factory.create_session(AckMode::Auto).unwrap()
}

fn subscribe_durably(session: &Session, topic: &Topic, selector: &str) -> Consumer {
    session.consumer(topic).durable("orders").selector(selector).create().unwrap()
}

fn publish_amount(session: &Session, topic: &Topic, amount: i32) {
    session.send(topic, Message::text(amount.to_string()).with_property("amount", amount)).unwrap();
}

fn assert_next_number(consumer: &Consumer, expected: u32, context: &str) {
    let delivery = consumer.receive_timeout(Duration::from_secs(10)).unwrap();
    assert_eq!(delivery.map(|delivery| parse_number(&delivery)), Some(expected), "{context}");
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn durable_backlog_survives_only_equivalent_selector() {
    // Classic does not disclose a subscription's filter without deleting its backlog.
    for (url, reopened_text) in [(ARTEMIS.get_url(), "amount>1"), (CLASSIC.get_url(), "amount > 1")]
    {
        let topic = create_unique_topic();
        let session = create_subscriber_session(&url, &topic);
        subscribe_durably(&session, &topic, "amount > 1").close().unwrap();
        publish_amount(&session, &topic, 5);
        publish_amount(&session, &topic, 6);
        let consumer = subscribe_durably(&session, &topic, reopened_text);
        assert_next_number(&consumer, 5, &url);
        consumer.close().unwrap();

        let consumer = subscribe_durably(&session, &topic, "amount > 2");
        publish_amount(&session, &topic, 7);
        assert_next_number(&consumer, 7, &url);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn durable_backlog_survives_filter_text_of_other_client() {
    let (artemis, classic) = (ARTEMIS.get_url(), CLASSIC.get_url());
    for (url, stored_text, selector) in [
        (&artemis, "amount>1 and amount<9", "amount > 1 AND amount < 9"),
        (&classic, "amount>1 and amount<9", "amount>1 and amount<9"),
        // The texts that nookmq 0.1.0 sends for these selectors.
        (&classic, "NOT( amount = 1)", "NOT amount = 1"),
        (
            &artemis,
            "NOT( amount = 1) AND AMQDurable = 'DURABLE'",
            "NOT amount = 1 AND JMSDeliveryMode = 'PERSISTENT'",
        ),
    ] {
        let topic = create_unique_topic();
        let java_url = format!("{url}?jms.clientID={}", topic.name());
        let arguments = [&java_url, "subscribe", topic.name(), "orders", stored_text];
        assert!(create_java_command("Peer").args(arguments).status().unwrap().success());
        let session = create_subscriber_session(url, &topic);
        publish_amount(&session, &topic, 5);
        assert_next_number(&subscribe_durably(&session, &topic, selector), 5, stored_text);
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn shared_and_no_local_backlogs_survive_equivalent_selector() {
    let url = ARTEMIS.get_url();
    let publisher = create_session(&url, AckMode::Auto);
    for is_shared in [true, false] {
        let topic = create_unique_topic();
        let session = create_subscriber_session(&url, &topic);
        let subscribe = |selector| {
            let builder = session.consumer(&topic).selector(selector);
            let builder = match is_shared {
                true => builder.shared_durable("orders"),
                false => builder.durable("orders").no_local(),
            };
            builder.create().unwrap()
        };
        subscribe("amount = 5 OR amount = 6").close().unwrap();
        publish_amount(&publisher, &topic, 5);
        assert_next_number(&subscribe("amount=5 or amount=6"), 5, &format!("shared={is_shared}"));
    }
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn durable_subscription_skips_message_with_unknown_result() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let topic = create_unique_topic();
        let session = create_subscriber_session(&url, &topic);
        let consumer = subscribe_durably(&session, &topic, "5 <> amount");
        session.send(&topic, "0").unwrap();
        publish_amount(&session, &topic, 6);
        session.send(&topic, "0").unwrap();
        assert_next_number(&consumer, 6, &url);
        assert!(consumer.try_receive().unwrap().is_none());
    }
}

const SUPPORTED_SELECTORS: [&str; 30] = [
    "'eu' <> b",
    "NOT (a = b)",
    "a = b",
    "a <> b",
    "a < b",
    "NOT (a >= b)",
    "a NOT IN ('1')",
    "NOT (a IN ('1'))",
    "NOT (a NOT IN ('1'))",
    "a IN ('1', 'it''s')",
    "a NOT LIKE '1%'",
    "a <> 'eu'",
    "a <> 1",
    "a <> TRUE",
    "NOT a",
    "a > 1",
    "a = 0",
    "NOT (a < 0)",
    "a NOT BETWEEN 1 AND 2",
    "NOT (a BETWEEN 1 AND b)",
    "a + b = 2",
    "a + 1 = b",
    "a * 2 > 1 OR b = 'eu'",
    "a / 100.0 = 1.5",
    "a * 100000000L > 2147483647",
    "a = 2.5f",
    "a = 'PERSISTENT'",
    "a = 'PERSISTENT' AND JMSDeliveryMode = 'PERSISTENT'",
    "JMSDeliveryMode IN ('NON_PERSISTENT') OR JMSDeliveryMode LIKE 'P%'",
    "JMSDeliveryMode <> 'DURABLE' AND JMSPriority = 4",
];

/// Returns one message for each pair of values of the properties `a` and `b`.
fn create_property_combinations() -> Vec<Message> {
    let a_values: [Value<'_>; _] = [
        Value::Null,
        "eu".into(),
        "1".into(),
        "PERSISTENT".into(),
        "DURABLE".into(),
        true.into(),
        false.into(),
        1i16.into(),
        150.into(),
        2.5f32.into(),
        (-0.0).into(),
        f64::NAN.into(),
    ];
    let b_values: [Value<'_>; _] =
        [Value::Null, "eu".into(), "11".into(), 1i8.into(), 0.0.into(), f64::NAN.into()];
    let mut messages = Vec::new();
    for a in &a_values {
        for b in &b_values {
            let mut message = Message::text(messages.len().to_string());
            for (name, value) in [("a", a), ("b", b)] {
                if *value != Value::Null {
                    message.set_property(name, value.clone());
                }
            }
            messages.push(message.with_delivery_mode(DeliveryMode::Persistent));
        }
    }
    messages
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn remote_selectors_match_embedded_results() {
    let mut mismatches = Vec::new();
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let (queue, topic) = (create_unique_queue(), create_unique_topic());
        let session = create_session(&url, AckMode::Auto);
        let subscribers =
            SUPPORTED_SELECTORS.map(|text| session.create_consumer_with_selector(&topic, text));
        let sender = create_session(&url, AckMode::Transacted);
        for message in create_property_combinations() {
            sender.send(&queue, message.clone()).unwrap();
            sender.send(&topic, message).unwrap();
        }
        sender.commit().unwrap();
        let messages: Vec<_> =
            session.create_browser(&queue).unwrap().map(Result::unwrap).collect();

        for (text, subscriber) in SUPPORTED_SELECTORS.into_iter().zip(subscribers) {
            let Ok(subscriber) = subscriber else {
                mismatches.push(format!("{text} at {url}: {subscriber:?}"));
                continue;
            };
            let selector = Selector::parse(text).unwrap();
            let expected: Vec<_> = messages
                .iter()
                .filter(|message| selector.matches(message))
                .map(parse_number)
                .collect();
            let browser = session.create_browser_with_selector(&queue, text).unwrap();
            let browsed: Vec<_> = browser.map(|message| parse_number(&message.unwrap())).collect();
            let deliveries = std::iter::from_fn(|| subscriber.try_receive().unwrap());
            let received: Vec<_> = deliveries.map(|delivery| parse_number(&delivery)).collect();
            if browsed != expected || received != expected {
                mismatches.push(format!(
                    "{text} at {url}: expected {expected:?}, queue {browsed:?}, topic {received:?}"
                ));
            }
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/run"]
fn selector_without_remote_equivalent_is_unsupported() {
    for url in [ARTEMIS.get_url(), CLASSIC.get_url()] {
        let (session, queue) = (create_session(&url, AckMode::Auto), create_unique_queue());
        for text in ["cents / 100 = 1", "JMSXUserID = 'alice'", "größe = 1", "(a > 1) = b"] {
            let result = session.create_consumer_with_selector(&queue, text);
            assert!(matches!(result, Err(Error::Unsupported(_))), "{text}: {result:?}");
        }
        session.send(&queue, "1").unwrap();
        assert_eq!(parse_number(&receive_message(&session.create_consumer(&queue).unwrap())), 1);
    }
}
