//! Bodies, headers, properties and ids.

use std::collections::HashSet;

use nookmq::{
    AckMode, Body, Broker, DeliveryMode, Error, FactorySettings, Message, MessageId, Queue, Topic,
    Value,
};

use crate::common::*;

fn create_values_of_all_types() -> [Value<'static>; 11] {
    [
        Value::Bool(true),
        Value::Byte(i8::MIN),
        Value::Short(i16::MIN),
        Value::Int(i32::MIN),
        Value::Long(i64::MAX),
        Value::Float(f32::MIN_POSITIVE),
        Value::Double(f64::NEG_INFINITY),
        Value::from("ü\0"),
        Value::Char('𝄞'),
        Value::from(vec![0, 255]),
        Value::Null,
    ]
}

#[test]
fn all_body_types_round_trip() {
    run_on_all_backends(|fixture| {
        let messages = [
            Message::empty(),
            Message::text(""),
            Message::text("é".repeat(5000)),
            Message::bytes(b""),
            Message::bytes([0, 159, 146, 150]),
            Message::bytes(vec![7; 100_000]),
            Message::map(create_values_of_all_types().map(|value| (value.type_name(), value))),
            Message::stream(create_values_of_all_types()),
            Message::stream([0; 0]),
        ];
        fixture.send_messages(messages.clone());
        let consumer = fixture.create_consumer(AckMode::Auto);
        for sent in &messages {
            assert_eq!(consumer.receive()?.body(), sent.body());
        }
        assert_ne!(messages[0].body(), Body::Text(""));
        assert_eq!((messages[1].as_bytes(), messages[3].as_text()), (None, None));
        Ok(())
    });
}

#[test]
fn property_conversions_follow_jms_table() {
    run_on_all_backends(|fixture| {
        let table: [(Value, &str); 8] = [
            (true.into(), "bool string"),
            (1i8.into(), "byte short int long string"),
            (1i16.into(), "short int long string"),
            (1i32.into(), "int long string"),
            (1i64.into(), "long string"),
            (1f32.into(), "float double string"),
            (1f64.into(), "double string"),
            ("1".into(), "bool byte short int long float double string"),
        ];
        let consumer = fixture.create_consumer(AckMode::Auto);
        for (value, expected) in table {
            fixture.send_messages([Message::empty().with_property("p", value.clone())]);
            let message = consumer.receive()?;
            assert_eq!(message.property("p"), Some(value));
            let conversions = [
                message.property_as::<bool>("p").map(|_| "bool"),
                message.property_as::<i8>("p").map(|_| "byte"),
                message.property_as::<i16>("p").map(|_| "short"),
                message.property_as::<i32>("p").map(|_| "int"),
                message.property_as::<i64>("p").map(|_| "long"),
                message.property_as::<f32>("p").map(|_| "float"),
                message.property_as::<f64>("p").map(|_| "double"),
                message.property_as::<String>("p").map(|_| "string"),
            ];
            assert_eq!(Vec::from_iter(conversions.into_iter().flatten()).join(" "), expected);
            assert_eq!(message.property_as::<i32>("P"), Ok(None));
        }
        Ok(())
    });
}

#[test]
fn string_conversions_match_java() {
    assert_eq!(bool::try_from(Value::from("TRUE")), Ok(true));
    assert_eq!(bool::try_from(Value::from("yes")), Ok(false));
    assert_eq!(i8::try_from(Value::from("-128")), Ok(i8::MIN));
    assert!(i8::try_from(Value::from("128")).is_err());
    assert!(i32::try_from(Value::from("1.0")).is_err());
    assert_eq!(f64::try_from(Value::from("1e3")), Ok(1000.0));
    assert_eq!(String::try_from(Value::Double(1.0)).unwrap(), "1.0");
    assert_eq!(String::try_from(Value::Float(f32::INFINITY)).unwrap(), "Infinity");
    assert!(String::try_from(Value::from(vec![1])).is_err());
}

#[test]
fn invalid_message_fails_send_and_is_returned() {
    run_on_all_backends(|fixture| {
        let send = |message: Message| {
            let (error, message) =
                fixture.sender.send(&fixture.queue, message).unwrap_err().into_parts();
            assert_eq!(message.as_text(), Some("m"));
            Err::<(), _>(error)
        };
        let message = || Message::text("m");
        assert_fails!(send(message().with_priority(10)), Error::InvalidPriority(10));
        assert_fails!(send(message().with_property("", 1)), Error::InvalidProperty { .. });
        assert_fails!(
            send(message().with_property("JMSPriority", 1)),
            Error::InvalidProperty { .. }
        );
        assert_fails!(send(message().with_property("p", 'c')), Error::InvalidProperty { .. });
        assert_fails!(
            send(message().with_property("JMSXGroupID", 1)),
            Error::InvalidProperty { .. }
        );
        assert_fails!(send(message().with_unit_of_order("")), Error::InvalidName { .. });
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        Ok(())
    });
}

#[test]
fn rejected_message_can_be_corrected_and_resent() {
    run_on_all_backends(|fixture| {
        let send_and_get_rejected =
            |message| fixture.sender.send(&fixture.queue, message).unwrap_err().into_message();
        let mut removed = send_and_get_rejected(Message::text("removed").with_property("p", 'c'));
        removed.remove_property("p");
        fixture.send_messages([
            send_and_get_rejected(Message::text("priority").with_priority(10)).with_priority(4),
            send_and_get_rejected(Message::text("replaced").with_property("p", 'c'))
                .with_property("p", "c"),
            send_and_get_rejected(Message::text("group").with_property("JMSXGroupID", 1))
                .with_group("1"),
            removed,
        ]);
        assert_eq!(fixture.receive_all_texts(), ["priority", "replaced", "group", "removed"]);

        let doubly_invalid = Message::text("m").with_property("p", 'c').with_property("q", 'c');
        assert_fails!(fixture.sender.send(&fixture.queue, send_and_get_rejected(doubly_invalid).with_property("p", 1)), Error::InvalidProperty { name, .. } if name == "q");
        Ok(())
    });
}

#[test]
fn headers_round_trip_and_send_sets_provider_headers() {
    run_on_all_backends(|fixture| {
        let replies = Topic::new("replies")?;
        let message = Message::text("m")
            .with_correlation_id("c")
            .with_message_type("t")
            .with_content_type("text/plain")
            .with_reply_to(&replies);
        assert_eq!(
            (message.id(), message.destination(), message.delivery_count()),
            (None, None, 0)
        );
        let id = fixture.sender.send(&fixture.queue, message)?;

        let delivery = receive_expected(&fixture.create_consumer(AckMode::Auto), "m");
        assert_eq!(
            (delivery.correlation_id(), delivery.message_type(), delivery.content_type()),
            (Some("c"), Some("t"), Some("text/plain"))
        );
        assert_eq!(
            (delivery.id(), delivery.reply_to(), delivery.destination()),
            (Some(id), Some(&*replies), Some(&*fixture.queue))
        );
        assert_eq!(
            (delivery.timestamp(), delivery.delivery_time(), delivery.expiration()),
            (Some(fixture.clock.now()), Some(fixture.clock.now()), None)
        );
        assert_eq!((delivery.priority(), delivery.redelivered()), (4, false));
        Ok(())
    });
}

#[test]
fn message_headers_override_producer_defaults() {
    run_on_all_backends(|fixture| {
        let producer = fixture
            .sender
            .create_producer(&fixture.queue)?
            .with_priority(2)
            .with_time_to_live(9 * SECOND)
            .with_delay(SECOND)
            .with_delivery_mode(DeliveryMode::NonPersistent);
        let (start, zero) = (fixture.clock.now(), std::time::Duration::ZERO);
        producer.send("default")?;
        producer.send(
            Message::text("overriding").with_priority(4).with_time_to_live(zero).with_delay(zero),
        )?;

        let consumer = fixture.create_consumer(AckMode::Auto);
        let overriding = receive_expected(&consumer, "overriding");
        assert_eq!((overriding.priority(), overriding.expiration()), (4, None));
        assert_no_delivery(&consumer);
        fixture.clock.advance(SECOND);
        let default = receive_expected(&consumer, "default");
        assert_eq!((default.priority(), default.expiration()), (2, Some(start + 9 * SECOND)));
        assert_eq!(default.delivery_mode(), Some(DeliveryMode::NonPersistent));
        Ok(())
    });
}

#[test]
fn unset_delivery_mode_uses_broker_default() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(["m"]);
        let default_mode = fixture.sender.connection().metadata().default_delivery_mode;
        assert_eq!(
            receive_expected(&fixture.create_consumer(AckMode::Auto), "m").delivery_mode(),
            Some(default_mode)
        );
        let is_in_memory = std::thread::current().name() == Some("in memory");
        assert_eq!(default_mode == DeliveryMode::NonPersistent, is_in_memory);
        Ok(())
    });
}

#[test]
fn in_memory_broker_rejects_persistent_message_without_accept_persistent() {
    let create_persistent_message =
        || Message::text("m").with_delivery_mode(DeliveryMode::Persistent);
    run_in_memory(Broker::builder(), move |fixture| {
        assert_fails!(
            fixture.sender.send(&fixture.queue, create_persistent_message()),
            Error::NoPersistence
        );
        Ok(())
    });
    run_in_memory(Broker::builder().accept_persistent(true), move |fixture| {
        fixture.send_messages([create_persistent_message()]);
        assert_eq!(
            receive_expected(&fixture.create_consumer(AckMode::Auto), "m").delivery_mode(),
            Some(DeliveryMode::Persistent)
        );
        Ok(())
    });
}

#[test]
fn delivery_has_all_jmsx_properties_listed_in_metadata() {
    run_on_all_backends(|fixture| {
        let settings = FactorySettings::new().user("ann").app_id("shop").receive_timestamps(true);
        let session =
            fixture.factory.clone().with_settings(settings).create_session(AckMode::Transacted)?;
        for text in ["m1", "m2"] {
            session
                .send(&fixture.queue, Message::text(text).with_group("g").with_group_sequence(3))?;
        }
        session.commit()?;
        fixture.clock.advance(SECOND);
        let consumer = session.create_consumer(&fixture.queue)?;
        let (first, second) =
            (receive_expected(&consumer, "m1"), receive_expected(&consumer, "m2"));

        let property_names: HashSet<_> = first.properties().map(|(name, _)| name).collect();
        assert_eq!(
            property_names,
            session.connection().metadata().jmsx_properties.iter().copied().collect()
        );
        let now = fixture.clock.now().duration_since(std::time::UNIX_EPOCH)?.as_millis();
        for (name, value) in [
            ("JMSXUserID", Value::from("ann")),
            ("JMSXAppID", "shop".into()),
            ("JMSXDeliveryCount", 1.into()),
            ("JMSXGroupID", "g".into()),
            ("JMSXGroupSeq", 3.into()),
            ("JMSXRcvTimestamp", Value::Long(now.try_into()?)),
            ("JMSXState", 2.into()),
        ] {
            assert_eq!(first.property(name), Some(value), "{name}");
        }
        for name in ["JMSXProducerTXID", "JMSXConsumerTXID"] {
            assert_eq!(first.property(name), second.property(name));
        }
        assert_ne!(first.property("JMSXProducerTXID"), first.property("JMSXConsumerTXID"));
        Ok(())
    });
}

#[test]
fn forwarding_creates_new_message_and_preserves_original() {
    run_on_all_backends(|fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        session.send(
            &fixture.queue,
            create_unit_message("A1").with_priority(7).with_time_to_live(SECOND),
        )?;
        session.commit()?;
        let original = receive_expected(&fixture.create_consumer(AckMode::Auto), "A1");
        let other = Queue::new("other")?;
        fixture.sender.send(&other, original.message().clone().with_property("hop", 1))?;

        let copy = receive_expected(&fixture.sender.create_consumer(&other)?, "A1");
        assert_ne!(copy.id(), original.id());
        assert_eq!(
            (copy.priority(), copy.unit_of_order(), copy.expiration()),
            (7, Some("A"), None)
        );
        assert_eq!((copy.property("JMSXProducerTXID"), original.property("hop")), (None, None));
        assert_eq!(original.destination(), Some(&*fixture.queue));
        Ok(())
    });
}

#[test]
fn reply_uses_reply_to_and_correlates_with_request() {
    run_on_all_backends(|fixture| {
        let replies = fixture.sender.create_temporary_queue()?;
        let id = fixture
            .sender
            .send(&fixture.queue, Message::text("request").with_reply_to(&replies))?;
        let server = fixture.create_consumer(AckMode::Auto);
        server.session().reply(&receive_expected(&server, "request"), "reply")?;

        let reply = receive_expected(&fixture.sender.create_consumer(&replies)?, "reply");
        assert_eq!(reply.correlation_id().map(MessageId::from), Some(id));
        assert_fails!(fixture.sender.reply(&reply, "thanks"), Error::NoReplyTo);
        Ok(())
    });
}

#[test]
fn message_ids_are_unique_across_sessions_and_brokers() {
    let ids = std::sync::Arc::new(std::sync::Mutex::new(HashSet::new()));
    run_on_all_backends(move |fixture| {
        for _ in 0..10 {
            let session = fixture.create_session(AckMode::Transacted);
            for _ in 0..100 {
                let id = session.send(&fixture.queue, "m")?;
                assert!(id.to_string().starts_with("ID:"));
                assert_eq!(MessageId::from(id.to_string().as_str()), id);
                assert!(ids.lock().unwrap().insert(id));
            }
        }
        Ok(())
    });
}
