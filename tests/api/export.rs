//! Export and import.

use std::io::{self, BufReader};

use nookmq::{
    AckMode, Broker, BrokerSettings, Error, Limits, Message, Policy, Topic, TransferError, Value,
};

use crate::common::*;

fn export_to_string(broker: &Broker) -> String {
    let mut lines = Vec::new();
    broker.export(&mut lines).unwrap();
    String::from_utf8(lines).unwrap()
}

/// Exports the fixture's broker and runs `check` on two imports: one in memory, and one on disk
/// after a restart.
fn check_imported_copies(
    fixture: &BrokerFixture,
    settings: BrokerSettings,
    check: impl Fn(&BrokerFixture) -> TestResult,
) -> TestResult {
    let lines = export_to_string(&fixture.broker);
    let check = |open: &dyn Fn(BrokerSettings) -> TestResult<Broker>| {
        let clock = nookmq::ManualClock::new();
        clock.set(fixture.clock.now());
        let broker = open(settings.clone().clock(&clock))?;
        assert_eq!(export_to_string(&broker), lines);
        check(&BrokerFixture::new(broker, clock)?)
    };
    {
        let directory = tempfile::tempdir()?;
        check(&|settings| {
            settings.clone().open(directory.path())?.import(lines.as_bytes())?;
            Ok(settings.open(directory.path())?)
        })?;
    }
    check(&|settings| {
        let broker = settings.in_memory()?;
        broker.import(lines.as_bytes())?;
        Ok(broker)
    })
}

/// Formats every field that a consumer can read. `Debug` output distinguishes types, and compares
/// NaN as equal to itself.
fn format_visible_fields(message: &Message) -> String {
    format!(
        "{message:?} {:?} {:?} {:?} {:?}",
        (
            message.timestamp(),
            message.expiration(),
            message.delivery_time(),
            message.dead_letter_info()
        ),
        (
            message.correlation_id(),
            message.message_type(),
            message.content_type(),
            message.reply_to(),
            message.duplicate_key()
        ),
        Vec::from_iter(message.properties()),
        (message.as_text(), message.as_bytes(), message.as_map(), message.as_stream()),
    )
}

#[test]
fn import_preserves_headers_properties_and_bodies() {
    run_on_all_backends(|fixture| {
        let values: [Value; 13] = [
            true.into(),
            i8::MIN.into(),
            i16::MIN.into(),
            i32::MAX.into(),
            i64::MIN.into(),
            (i64::MAX - 1).into(),
            0.1f32.into(),
            f32::NAN.into(),
            f64::NEG_INFINITY.into(),
            (-0.0f64).into(),
            5e-324.into(),
            (0.1 + 0.2).into(),
            "\"\\\n\u{9b}\u{202e}𝄞".into(),
        ];
        let create_items =
            || values.iter().cloned().chain(['\0'.into(), vec![0, 255].into(), Value::Null]);
        let name_value = |(number, value)| (format!("v{}", 99 - number), value);
        let with_properties = values
            .iter()
            .cloned()
            .enumerate()
            .map(name_value)
            .fold(Message::empty(), |message, (name, value)| message.with_property(name, value));
        fixture.send_batch([
            with_properties,
            Message::text("").with_priority(0).with_time_to_live(9 * SECOND).with_delay(SECOND),
            Message::bytes(b"")
                .with_correlation_id("c")
                .with_message_type("t")
                .with_content_type("a/b"),
            Message::bytes(Vec::from_iter(0..=255))
                .with_reply_to(fixture.sender.create_temporary_queue()?),
            Message::map(create_items().enumerate().map(name_value))
                .with_group("g")
                .with_group_sequence(-1)
                .with_duplicate_key("k"),
            Message::stream(create_items()).with_unit_of_order("u").with_priority(9),
        ]);
        let format_messages = |fixture: &BrokerFixture| {
            Vec::from_iter(fixture.browse_queue(&fixture.queue).iter().map(format_visible_fields))
        };
        check_imported_copies(fixture, Broker::builder(), |copy| {
            assert_eq!(format_messages(copy), format_messages(fixture));
            Ok(())
        })
    });
}

#[test]
fn import_preserves_delivery_counts_retries_delays_and_expiry() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["retried", "failed"]);
        receive_expected(&consumer, "retried").retry_after(3 * SECOND)?;
        drop(receive_expected(&consumer, "failed"));
        fixture.send_messages([
            Message::text("delayed").with_delay(2 * SECOND),
            Message::text("expiring").with_time_to_live(2 * SECOND),
        ]);
        fixture.clock.advance(SECOND);

        check_imported_copies(fixture, Broker::builder(), |copy| {
            let consumer = copy.create_consumer(AckMode::Auto);
            assert_eq!(receive_expected(&consumer, "failed").delivery_count(), 2);
            assert_eq!((copy.get_queue_stats().ready, copy.get_queue_stats().delayed), (1, 2));
            copy.clock.advance(SECOND);
            assert_eq!(receive_all_texts(&consumer), ["delayed"]);
            copy.clock.advance(SECOND);
            assert_eq!(receive_expected(&consumer, "retried").delivery_count(), 2);
            Ok(())
        })
    });
}

#[test]
fn import_preserves_unit_order_that_differs_from_enqueue_order() {
    run_with_policy(Policy::new().park_units(true), |fixture| {
        let (late_session, consumer) = (
            fixture.create_session(AckMode::Transacted),
            fixture.create_consumer(AckMode::Individual),
        );
        fixture.send_messages([create_unit_message("A1")]);
        late_session.send(&fixture.queue, create_unit_message("A2"))?;
        fixture.send_messages([create_unit_message("A3").with_priority(9), "ordinary".into()]);
        late_session.commit()?;
        receive_expected(&consumer, "A1").dead_letter("bad")?;
        fixture.broker.redrive(fixture.get_dead_letter_queue(), "")?;

        check_imported_copies(fixture, Broker::builder(), |copy| {
            assert_eq!(copy.receive_all_texts(), ["ordinary"]);
            assert!(copy.broker.resume_unit(&copy.queue, "A")?);
            assert_eq!(copy.receive_all_texts(), ["A1", "A2", "A3"]);
            Ok(())
        })
    });
}

#[test]
fn import_preserves_subscriptions_dead_letters_and_duplicate_keys() {
    run_on_all_backends(|fixture| {
        let topic = Topic::new("news.eu")?;
        let subscribe = |fixture: &BrokerFixture| {
            let connection = fixture.factory.create_connection_with_client_id("shop")?;
            connection.start()?;
            let session = connection.create_session(AckMode::Individual)?;
            session
                .consumer(Topic::new("news.*")?)
                .durable("audit")
                .selector("JMSPriority > 0")
                .no_local()
                .create()
        };
        let (audit, _non_durable_subscriber) =
            (subscribe(fixture)?, fixture.sender.create_consumer(&topic)?);
        for text in ["dead", "waiting"] {
            fixture.sender.send(&topic, Message::text(text).with_duplicate_key(text))?;
        }
        receive_expected(&audit, "dead").dead_letter("bad")?;

        check_imported_copies(fixture, Broker::builder(), |copy| {
            assert_eq!(
                copy.list_queue_names(),
                ["queue DLQ.subscription.shop.audit", "durable subscription audit of client shop"]
            );
            for message in [
                Message::text("duplicate").with_duplicate_key("dead"),
                Message::text("unselected").with_priority(0),
                "new".into(),
            ] {
                copy.sender.send(&topic, message)?;
            }
            copy.broker.redrive(&nookmq::Queue::new("DLQ.subscription.shop.audit")?, "")?;
            let audit = subscribe(copy)?;
            for text in ["waiting", "new", "dead"] {
                receive_expected(&audit, text).acknowledge()?;
            }
            assert_no_delivery(&audit);
            Ok(())
        })
    });
}

#[test]
fn imported_expired_message_is_counted_as_expired() {
    run_on_all_backends(|fixture| {
        let line = r#"{"message":{"in":{"queue":"old"},"timestamp":1,"expiration":2}}"#;
        fixture.broker.import(line.as_bytes())?;
        // Reading the statistics expires the message, which also removes its empty queue.
        assert_eq!(fixture.broker.stats()?.counts.sent, 1);
        wait_until(|| fixture.broker.stats().unwrap().counts.expired == 1);
        Ok(())
    });
}

#[test]
fn export_includes_in_flight_message() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Client);
        fixture.send_messages(["m1"]);
        receive_expected(&consumer, "m1");
        assert_eq!(fixture.broker.export(io::sink())?.messages, 1);
        Ok(())
    });
}

fn format_message_line(fields: &str) -> String {
    format!(r#"{{"message":{{"in":{{"queue":"work"}},{fields}}}}}"#)
}

fn format_text_line(text: &str) -> String {
    format_message_line(&format!(r#""body":{{"text":"{text}"}}"#)) + "\n"
}

#[test]
fn import_of_invalid_line_reports_cause_and_keeps_earlier_lines() {
    let cases = [
        ("[1,\u{1b}[2J".to_owned(), "not a single valid JSON object"),
        (r#"{"letter":{}}"#.into(), "unknown variant `letter`"),
        (r#"{"begin":{"version":2}}"#.into(), "version 1, not 2"),
        (r#"{"message":{}}"#.into(), "missing field `in`"),
        (r#"{"message":{"in":{"topic":"t"}}}"#.into(), "a queue or a durable subscription"),
        (r#"{"message":{"in":{"queue":"a.*"}}}"#.into(), "wildcards"),
        (
            r#"{"parked_unit":{"in":{"durable":{"name":"s"}},"unit":"u"}}"#.into(),
            "durable subscription s does not exist",
        ),
        (r#"{"duplicate_key":{"in":{"queue":"q"},"key":""}}"#.into(), "must not be empty"),
        (r#"{"subscription":{"name":"s","topic":"t"}}"#.into(), "needs a client_id"),
        (
            r#"{"subscription":{"name":"s","topic":"t","shared":true,"selector":"a =="}}"#.into(),
            "invalid selector",
        ),
        (format_message_line(r#""prio\u001brity":1"#), r"unknown field `prio\u{1b}rity`"),
        (format_message_line(r#""priority":10"#), "priority must be from 0 to 9, got 10"),
        (format_message_line(r#""properties":{"p":1}"#), "one key that names its kind"),
        (format_message_line(r#""timestamp":0"#), "timestamp"),
        (format_message_line(r#""expiration":1700000000"#), "`expiration`"),
        (format_message_line(r#""deliveries":4294967295"#), "`deliveries`"),
        (format_message_line(r#""transaction":"7""#), "`transaction`"),
        (format_message_line(r#""properties":{"p":{"long":9007199254740993.0}}"#), "fits i64"),
        (format_message_line(r#""properties":{"p":{"char":"c"}}"#), "\"p\" is not valid"),
        (format_message_line(r#""body":{"bytes":"!"}"#), "base64"),
    ];
    run_on_all_backends(move |fixture| {
        for (invalid_line, cause) in cases {
            let input = format!(
                "{}\r\n{invalid_line}\n{}",
                format_text_line("before"),
                format_text_line("after")
            );
            let error = fixture.broker.import(input.as_bytes()).unwrap_err();
            let error_message = error.to_string();
            assert!(
                error_message.starts_with("line 3: ")
                    && error_message.contains(cause)
                    && !error_message.contains(char::is_control),
                "{error_message}"
            );
            assert!(
                error_message.ends_with("the lines before it were imported (1 message)"),
                "{error_message}"
            );
            assert_eq!(fixture.receive_all_texts(), ["before"]);
        }
        Ok(())
    });
}

#[test]
fn import_detects_truncation_at_every_byte() {
    run_in_memory(Broker::builder(), |fixture| {
        fixture.send_messages(["m1", "m2"]);
        let lines = export_to_string(&fixture.broker);
        for length in 0..lines.trim_end().len() {
            let copy = Broker::in_memory();
            let error = copy.import(&lines.as_bytes()[..length]).unwrap_err();
            assert_eq!(copy.queue_stats(&fixture.queue)?.depth(), error.imported.messages);
        }
        Ok(())
    });
}

#[test]
fn import_into_full_queue_can_resume_at_reported_line() {
    run_with_policy(Policy::new().max_messages(1500), |fixture| {
        let numbers = Vec::from_iter((0..2500).map(|number| number.to_string()));
        let lines = Vec::from_iter(numbers.iter().map(|number| format_text_line(number)));
        let error = fixture.broker.import(lines.concat().as_bytes()).unwrap_err();
        assert!(matches!(error.cause, TransferError::Broker(Error::Full(_))));
        assert_eq!((error.line, error.imported.messages), (1501, 1500));

        let mut received = fixture.receive_all_texts();
        fixture.broker.import(lines[1500..].concat().as_bytes())?;
        received.extend(fixture.receive_all_texts());
        assert_eq!(received, numbers);
        Ok(())
    });
}

#[test]
fn import_of_conflicting_subscription_keeps_existing_one() {
    run_on_all_backends(|fixture| {
        let topic = Topic::new("news")?;
        let subscriber = fixture.sender.consumer(&topic).shared_durable("s").create()?;
        fixture.sender.send(&topic, "kept")?;
        let import_subscription = |topic| {
            fixture.broker.import(
                format!(r#"{{"subscription":{{"name":"s","topic":"{topic}","shared":true}}}}"#)
                    .as_bytes(),
            )
        };
        import_subscription("news")?;
        assert!(matches!(
            import_subscription("other").unwrap_err().cause,
            TransferError::Broker(Error::InUse { .. })
        ));
        receive_expected(&subscriber, "kept");
        Ok(())
    });
}

#[test]
fn import_rejects_unbounded_line_and_accepts_longest_exported_line() {
    let settings = Broker::builder().limits(Limits::new().message_size(1 << 17));
    run_with_settings(settings.clone(), |fixture| {
        let error = fixture.broker.import(BufReader::new(io::repeat(b' '))).unwrap_err();
        assert!(error.to_string().starts_with("line 1: the line is longer than"), "{error}");
        fixture.send_messages(["\0".repeat(1 << 17)]);
        check_imported_copies(fixture, settings, |copy| {
            assert_eq!(copy.get_queue_stats().bytes, 1 << 17);
            Ok(())
        })
    });
}
