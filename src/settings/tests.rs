//! Tests of validation and of dead-letter queue names.

use std::time::Duration;

use super::*;
use crate::message::DeadLetterCause;
use crate::names::{Queue, QueueName};

#[test]
fn invalid_value_is_rejected_by_builder_and_file_with_same_message() {
    let builder = BrokerSettings::new;
    let with_policy = |policy| builder().policy("q", policy);
    let inverted_backoff = Backoff::doubling(Duration::from_secs(2), Duration::from_secs(1));
    for (settings, toml, expected) in [
        (builder().memory_limit(0), "memory_limit = 0", "memory_limit must be at least 1, got 0"),
        (builder().disk_limit(0), "disk_limit = 0", "disk_limit must be at least 1, got 0"),
        (builder().segment_size(0), "segment_size = 0", "segment_size must be at least 1, got 0"),
        (
            with_policy(Policy::new().max_deliveries(0)),
            "policies.q.max_deliveries = 0",
            "max_deliveries must be at least 1, got 0",
        ),
        (
            with_policy(Policy::new().memory_limit(0)),
            "policies.q.memory_limit = 0",
            "memory_limit must be at least 1, got 0",
        ),
        (
            with_policy(Policy::new().max_messages(0)),
            "policies.q.max_messages = 0",
            "max_messages must be at least 1, got 0",
        ),
        (
            with_policy(Policy::new().duplicate_window(0)),
            "policies.q.duplicate_window = 0",
            "duplicate_window must be at least 1, got 0",
        ),
        (
            with_policy(Policy::new().backoff(inverted_backoff)),
            "policies.q.backoff = { start = '2s', max = '1s' }",
            "backoff max must be at least start (2s), got 1s",
        ),
        (
            builder().limits(Limits::new().message_size((1 << 30) + 1)),
            "limits.message_size = 1073741825",
            "1073741824",
        ),
        (builder().limits(Limits::new().name_size(16_385)), "limits.name_size = 16385", "16384"),
        (builder().limits(Limits::new().selector_depth(201)), "limits.selector_depth = 201", "200"),
    ] {
        let message = settings.in_memory().unwrap_err().to_string();
        assert!(message.contains(expected), "{toml}: {message}");
        #[cfg(feature = "serde")]
        {
            let message = parse_broker_settings(toml).unwrap_err().to_string();
            assert!(message.contains(expected) && message.contains("line 3"), "{message}");
        }
    }
}

#[cfg(feature = "serde")]
fn parse_broker_settings(toml: &str) -> crate::Result<BrokerSettings> {
    Ok(Settings::from_toml(&format!("url = 'mem://'\n[broker]\n{toml}"))?.broker)
}

#[cfg(feature = "serde")]
#[test]
fn size_above_u64_max_is_rejected() {
    let parse_size = |size| parse_broker_settings(&format!("memory_limit = '{size}'"));
    for size in ["99999999999EiB", "16EiB", "18446744073709551616"] {
        let message = parse_size(size).unwrap_err().to_string();
        assert!(message.contains("broker.memory_limit") && message.contains(size), "{message}");
    }
    for (size, expected) in [
        ("15EiB", 15 << 60),
        ("18446744073709551615", u64::MAX),
        ("18446744073709551615 B", u64::MAX),
    ] {
        assert_eq!(parse_size(size).unwrap().memory_limit, expected);
    }
}

#[cfg(feature = "serde")]
#[test]
fn factory_from_url_with_invalid_builder_value_fails() {
    let mut settings = Settings::from_toml("url = 'mem://'").unwrap();
    settings.broker = settings.broker.disk_limit(0);
    let error = crate::ConnectionFactory::from_settings(settings).unwrap_err();
    assert!(error.to_string().contains("disk_limit"), "{error}");
}

#[test]
fn dead_letter_queue_without_policy_is_derived_from_queue_name() {
    for (queue_name, expected) in [
        (QueueName::from(&Queue::new("orders").unwrap()), "DLQ.orders"),
        (QueueName::durable(Some("shop"), "a.*.>"), "DLQ.subscription.shop.a._._"),
        (QueueName::durable(None, "audit"), "DLQ.subscription.audit"),
        (QueueName::Subscriber(1), "DLQ"),
    ] {
        let queue = get_dead_letter_queue(
            &ResolvedPolicy::default(),
            &queue_name,
            &DeadLetterCause::Expired,
        );
        assert_eq!(queue.name(), expected);
        assert!(dead_letter::is_implicit_dead_letter_queue(expected));
    }
}

#[test]
fn dead_letter_queue_with_policy_depends_on_cause() {
    let policy = ResolvedPolicy {
        dead_letter_queue: Some(Queue::new("failed").unwrap()),
        on_expiry: OnExpiry::MoveTo(Queue::new("expired").unwrap()),
        ..ResolvedPolicy::default()
    };
    for (cause, expected) in
        [(DeadLetterCause::Expired, "expired"), (DeadLetterCause::TooManyDeliveries, "failed")]
    {
        let queue = get_dead_letter_queue(&policy, &QueueName::Subscriber(1), &cause);
        assert_eq!(queue.name(), expected);
    }
}

#[test]
fn dead_letter_queue_takes_capacity_only_from_explicit_patterns() {
    let bounded = Policy::new().memory_limit(4096).max_messages(5).when_full(WhenFull::DropOldest);
    for (pattern, name, is_explicit) in [
        (">", "DLQ.orders", false),
        ("*.orders", "DLQ.orders", false),
        ("*", "DLQ", false),
        ("failed.>", "failed.orders", false),
        ("DLQs.*", "DLQs.expired", false),
        ("DLQ", "DLQ", true),
        ("DLQ.>", "DLQ.orders", true),
        ("DLQ.*", "DLQ.orders", true),
        ("DLQ.orders", "DLQ.orders", true),
        ("failed.orders", "failed.orders", true),
    ] {
        let origin_policy = Policy::new()
            .dead_letter_queue(Queue::new("failed.orders").unwrap())
            .on_expiry(OnExpiry::MoveTo(Queue::new("DLQs.expired").unwrap()));
        let settings = BrokerSettings::new()
            .policy("orders", origin_policy)
            .policy(pattern, bounded.clone().exclusive(true));
        let queue = Queue::new(name).unwrap().into();
        let policy = settings.into_validated().unwrap().resolve_policy(&queue);
        let expected = if is_explicit {
            (4096, 5, WhenFull::DropOldest)
        } else {
            (u64::MAX, u64::MAX, WhenFull::Wait)
        };
        let actual = (policy.memory_limit, policy.max_messages, policy.when_full);
        assert_eq!(actual, expected, "{pattern} on {name}");
        assert!(policy.is_dead_letter_queue && policy.exclusive, "{pattern} on {name}");
    }
}

#[test]
fn dead_letter_queue_with_several_policies_ignores_more_specific_general_pattern() {
    let settings = BrokerSettings::new()
        .policy("DLQ.shop.*", Policy::new().memory_limit(2000))
        .policy("DLQ.>", Policy::new().max_messages(5).memory_limit(1000))
        .policy("*.shop.orders", Policy::new().max_messages(1).when_full(WhenFull::DropOldest));
    let queue = Queue::new("DLQ.shop.orders").unwrap().into();
    let policy = settings.into_validated().unwrap().resolve_policy(&queue);
    let actual = (policy.memory_limit, policy.max_messages, policy.when_full);
    assert_eq!(actual, (2000, 5, WhenFull::Wait));
}

#[cfg(feature = "serde")]
#[test]
fn json_syntax_error_names_format_and_omits_unknown_key() {
    for (json, expected) in [
        ("{\"url\": \"mem://\",\n}", "line 2: invalid JSON: trailing comma"),
        ("// settings\n{}", "line 1: invalid JSON: expected value"),
        (r#"{"broker": {"cache_size": NaN}}"#, "line 1: broker.cache_size: invalid JSON"),
    ] {
        let message = Settings::from_json(json).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
