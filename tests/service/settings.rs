//! Settings files.

use nookmq::{
    AckMode, Backoff, Broker, ConnectionFactory, Error, FactorySettings, Limits, OnExpiry, Policy,
    Queue, Settings, WhenFull,
};

use crate::common::*;

const SAMPLE: &str = include_str!("settings.toml");

fn get_parse_error(toml: &str) -> String {
    Settings::from_toml(toml).unwrap_err().to_string()
}

#[test]
fn settings_file_matches_equivalent_builders() -> TestResult {
    let limits = Limits::new()
        .message_size(1 << 20)
        .name_size(200)
        .properties(16)
        .selector_size(4096)
        .selector_depth(20);
    let payments = Policy::new()
        .max_deliveries(20)
        .backoff(Backoff::doubling(500 * MILLISECOND, 90 * SECOND).after_immediate(2))
        .dead_letter_queue(Queue::new("payments-failed")?)
        .on_expiry(OnExpiry::MoveTo(Queue::new("payments-late")?))
        .park_units(true)
        .exclusive(true);
    let prices = Policy::new()
        .backoff(Backoff::fixed(5 * SECOND))
        .on_expiry(OnExpiry::DeadLetter)
        .memory_limit(64 << 20)
        .max_messages(1000)
        .when_full(WhenFull::DropOldest)
        .last_value_property("symbol")
        .duplicate_window(50)
        .max_idle_groups(10)
        .force_redelivery(true);
    let broker = Broker::builder()
        .memory_limit(1 << 30)
        .cache_size(32_000_000)
        .disk_limit(3 << 29)
        .segment_size(1 << 20);
    let broker = broker
        .accept_persistent(true)
        .limits(limits)
        .policy("payments.*", payments)
        .policy("*.prices", prices);
    let factory = FactorySettings::new()
        .client_id("till-1")
        .user("shop")
        .password("hunter2")
        .app_id("checkout");
    let factory =
        factory.unit_of_order_per_session().send_timeout(2 * SECOND).receive_timestamps(true);

    let directory = tempfile::tempdir()?;
    for text in [SAMPLE.to_owned(), format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"))] {
        std::fs::write(directory.path().join("mq.toml"), text)?;
        let parsed = Settings::from_file(directory.path().join("mq.toml"))?;
        assert_eq!(format!("{:?}", parsed.broker), format!("{broker:?}"));
        assert_eq!(format!("{:?}", parsed.factory), format!("{factory:?}"));
    }
    Ok(())
}

#[test]
fn factory_from_settings_file_applies_settings() -> TestResult {
    let directory = tempfile::tempdir()?;
    let json = r#"{"url": "mem://", "factory": {"unit_of_order": "u"}, "broker": {"policies": {">": {"max_messages": 1}}}}"#;
    std::fs::write(directory.path().join("MQ.JSON"), format!("\u{feff}{json}"))?;
    let factory =
        ConnectionFactory::from_settings(Settings::from_file(directory.path().join("MQ.JSON"))?)?;
    let (session, queue) = (factory.create_session(AckMode::Auto)?, Queue::new("q")?);
    let producer = session.create_producer(&queue)?;
    producer.send("m")?;
    assert_fails!(producer.try_send("m"), Error::Full(_));
    assert_eq!(session.create_consumer(&queue)?.receive()?.unit_of_order(), Some("u"));
    Ok(())
}

#[test]
fn durations_and_sizes_parse_in_multiple_formats() {
    let parse_with_replacement =
        |from, to: &str| format!("{:?}", Settings::from_toml(&SAMPLE.replace(from, to)).unwrap());
    for time in [r#""2 seconds""#, r#"" 2S ""#, r#""2000MS""#, r#""1s 1000ms""#, r#""2.0s""#] {
        assert_eq!(
            parse_with_replacement(r#""2s""#, time),
            parse_with_replacement("", ""),
            "{time}"
        );
    }
    for size in [r#""1 gib""#, r#""1024MiB""#, r#""1Gi""#, "1_073_741_824", r#""1073741824""#] {
        assert_eq!(
            parse_with_replacement(r#""1GiB""#, size),
            parse_with_replacement("", ""),
            "{size}"
        );
    }
}

#[test]
fn settings_error_names_line_and_key() {
    for (from, to, expected) in [
        (
            "cache_size",
            "cash_size",
            "line 5: broker.cash_size: unknown field `cash_size`, expected one of",
        ),
        ("[factory]", "[factroy]", "line 36: factroy: unknown field"),
        ("park_units", "park", "line 22: broker.policies.payments.*.park: unknown field"),
        (
            "\"32MB\"",
            "\"32 megs\"",
            "line 5: broker.cache_size: invalid value: string \"32 megs\", expected a size",
        ),
        ("\"32MB\"", "-1", "line 5: broker.cache_size: invalid value: integer `-1`"),
        ("\"1GiB\"", "0", "line 4: broker.memory_limit: memory_limit must be at least 1, got 0"),
        (
            "\"1MiB\"",
            "\"2GiB\"",
            "line 11: broker.limits.message_size: message_size must be at most 1073741824, got 2147483648",
        ),
        (
            "\"2s\"",
            "2",
            "line 42: factory.send_timeout: invalid value: integer `2`, expected a time with its unit",
        ),
        ("\"2s\"", "\"5M\"", "line 42: factory.send_timeout: invalid value: string \"5M\""),
        (
            "max_deliveries = 20",
            "max_deliveries = 0",
            "line 18: broker.policies.payments.*.max_deliveries: max_deliveries must be at least 1, got 0",
        ),
        ("max_deliveries = 20", "max_deliveries = 5000000000", "at most 4294967295"),
        (
            "\"500ms\"",
            "\"1h\"",
            "line 19: broker.policies.payments.*.backoff: backoff max must be at least start",
        ),
        (
            "\"payments-failed\"",
            "\"a.*\"",
            "line 20: broker.policies.payments.*.dead_letter_queue: the name",
        ),
        (
            "\"drop_oldest\"",
            "\"drop\"",
            "line 30: broker.policies.*.prices.when_full: unknown variant `drop`, expected `wait` or",
        ),
        ("\"*.prices\"", "\">.prices\"", "line 25: "),
        ("\"2s\"", "2s", "line 42: "),
        ("url = \"mem://\"", "", "missing field `url`"),
        ("cache_size", "\"\\u001b[2J\"", "unknown field `\\u{1b}[2J`"),
    ] {
        let error_message = get_parse_error(&SAMPLE.replacen(from, to, 1));
        assert!(error_message.contains(expected), "{error_message}");
    }
    let error_message = Settings::from_json("{\"url\": \"mem://\",\n\"factory\": {\"usr\": 1}}")
        .unwrap_err()
        .to_string();
    assert!(error_message.contains("line 2: factory.usr: unknown field"), "{error_message}");
    assert_fails!(Settings::from_file("no/such.toml"), Error::InvalidSettings(text) if text.starts_with("no/such.toml: "));
}

#[test]
fn settings_errors_never_contain_password() {
    for line in [
        "password = 123456",
        "password = 123456.5",
        "password = x123456",
        "password = \"123456",
        "password = \"a\"123456",
        "password = [\"123456\"]",
        "pasword = \"123456\"",
        "password: 123456",
        "password = 999999999999999999999999999123456",
    ] {
        let error_message = get_parse_error(&format!("url = \"mem://\"\n[factory]\n{line}\n"));
        assert!(
            error_message.contains("line 3") && !error_message.contains("123456"),
            "{error_message}"
        );
    }
    for line in [
        "broker = 'amqp://me:123456@host'",
        "url = amqp://me:123456@host",
        "'amqp://me:123456@host' = 1",
        "factory.send_timeout = 'me:123456@host'",
    ] {
        assert!(!get_parse_error(line).contains("123456"), "{}", get_parse_error(line));
    }
    let error_message =
        Settings::from_json(r#"{"factory": {"password": 123456}}"#).unwrap_err().to_string();
    assert!(
        error_message.contains("factory.password") && !error_message.contains("123456"),
        "{error_message}"
    );
    let settings = Settings::from_toml(SAMPLE).unwrap().with_url("amqp://me:hunter2@host");
    assert!(!format!("{settings:?}").contains("hunter2"));
}

#[cfg(feature = "amqp")]
#[test]
fn policies_with_remote_url_are_rejected() {
    let settings = Settings::from_toml(SAMPLE).unwrap().with_url("amqp://broker.invalid");
    assert_fails!(ConnectionFactory::from_settings(settings), Error::InvalidSettings(_));
}
