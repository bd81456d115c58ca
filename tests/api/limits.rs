//! Input at and just above each documented limit.

use nookmq::{AckMode, Broker, Error, FactorySettings, Limits, Message, Policy, Queue, Topic};

use crate::common::*;

const MAX_MESSAGE_BYTES: usize = 64 << 20;
const MAX_NAME_BYTES: usize = 1024;
const MAX_PROPERTY_COUNT: usize = 1024;
const MAX_SELECTOR_BYTES: usize = 64 << 10;
const MAX_SELECTOR_DEPTH: usize = 100;

/// Reruns this module's other tests in a process whose data limit fits only a few copies of the
/// largest message.
#[cfg(target_os = "linux")]
#[test]
fn limit_tests_pass_under_memory_cap() -> TestResult {
    let output = std::process::Command::new("sh")
        .args(["-c", r#"ulimit -d 393216 && exec "$0" "$@""#])
        .arg(std::env::current_exe()?)
        .args(["limits::", "--skip", "memory_cap", "--test-threads=1"])
        .output()?;
    let child_output =
        String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{child_output}");
    assert!(child_output.contains("message_size_is_limited_to_64_mib ... ok"), "{child_output}");
    Ok(())
}

#[test]
fn message_size_is_limited_to_64_mib() {
    run_on_all_backends(|fixture| {
        let send_error =
            fixture.sender.send(&fixture.queue, vec![1; MAX_MESSAGE_BYTES + 1]).unwrap_err();
        assert_eq!(
            send_error.to_string(),
            "the message's size in bytes is 67108865, over the limit of 67108864"
        );
        assert_eq!(send_error.into_message().size(), MAX_MESSAGE_BYTES + 1);
        let message_with_property =
            Message::bytes(vec![1; MAX_MESSAGE_BYTES]).with_property("p", 1);
        assert_fails!(
            fixture.sender.send(&fixture.queue, message_with_property),
            Error::LimitExceeded { .. }
        );

        fixture.send_messages([vec![1; MAX_MESSAGE_BYTES]]);
        assert_eq!(
            fixture.create_consumer(AckMode::Auto).receive()?.as_bytes().map(<[u8]>::len),
            Some(MAX_MESSAGE_BYTES)
        );
        Ok(())
    });
}

#[test]
fn property_count_is_limited_to_1024() {
    run_on_all_backends(|fixture| {
        let create_message_with_properties = |count| {
            (0..count).fold(Message::text("m"), |message, number| {
                message.with_property(format!("p{number}"), number as i32)
            })
        };
        for count in [MAX_PROPERTY_COUNT + 1, 100 * MAX_PROPERTY_COUNT] {
            assert_fails!(
                fixture.sender.send(&fixture.queue, create_message_with_properties(count)),
                Error::LimitExceeded { limit: 1024, .. }
            );
        }
        fixture.send_messages([
            create_message_with_properties(MAX_PROPERTY_COUNT).with_property("p0", "replaced")
        ]);
        let consumer =
            fixture.sender.create_consumer_with_selector(&fixture.queue, "p1023 = 1023")?;
        assert_eq!(receive_expected(&consumer, "m").property("p0"), Some("replaced".into()));
        Ok(())
    });
}

#[test]
fn names_are_limited_to_1_kib() {
    run_on_all_backends(|fixture| {
        let (session, topic) = (&fixture.sender, Topic::new("news")?);
        let send = |message: Message| Ok(session.send(&fixture.queue, message).map(drop)?);
        let connect = |settings| {
            fixture.factory.clone().with_settings(settings).create_connection().map(drop)
        };
        type NameOperation<'a> = &'a dyn Fn(&str) -> nookmq::Result<()>;
        let operations: [NameOperation; 12] = [
            &|name| session.create_producer(Queue::new(name)?).map(drop),
            &|name| session.create_consumer(Topic::new(name)?).map(drop),
            &|name| session.create_browser(Queue::new(name)?).map(drop),
            &|name| session.consumer(&topic).shared_durable(name).create().map(drop),
            &|name| fixture.factory.create_connection_with_client_id(name).map(drop),
            &|name| connect(FactorySettings::new().unit_of_order(name)),
            &|name| {
                Ok(session
                    .create_producer(&fixture.queue)?
                    .with_unit_of_order(name)
                    .send("m")
                    .map(drop)?)
            },
            &|name| send(Message::empty().with_unit_of_order(name)),
            &|name| send(Message::empty().with_group(name)),
            &|name| send(Message::empty().with_duplicate_key(name)),
            &|name| send(Message::empty().with_reply_to(Queue::new(name)?)),
            &|name| Ok(session.send(Queue::new(name)?, "m").map(drop)?),
        ];
        for operation in operations {
            operation(&"é".repeat(MAX_NAME_BYTES / 2))?;
            assert_fails!(
                operation(&("é".repeat(MAX_NAME_BYTES / 2) + "x")),
                Error::LimitExceeded { size: 1025, limit: 1024, .. }
            );
            assert_fails!(operation(""), Error::InvalidName { .. });
        }
        Ok(())
    });
}

#[test]
fn dead_letter_queue_of_max_length_names_is_consumable() {
    run_on_all_backends(|fixture| {
        let (name, topic) = ("n".repeat(MAX_NAME_BYTES), Topic::new("news")?);
        let connection = fixture.factory.create_connection_with_client_id(&name)?;
        connection.start()?;
        let session = connection.create_session(AckMode::Individual)?;
        let subscriber = session.consumer(&topic).durable(&name).create()?;
        session.send(&topic, "m")?;
        receive_expected(&subscriber, "m").dead_letter("bad")?;
        receive_expected(
            &session.create_consumer(Queue::new(format!("DLQ.subscription.{name}.{name}"))?)?,
            "m",
        );
        Ok(())
    });
}

#[test]
fn selector_size_is_limited_to_64_kib_and_flat_lists_add_no_depth() {
    run_on_all_backends(|fixture| {
        let create_selector_consumer =
            |selector: &str| fixture.sender.create_consumer_with_selector(&fixture.queue, selector);
        let chain = Vec::from_iter((0..4500).map(|number| format!("id = '{number}'"))).join(" OR ");
        let list = format!(
            "id IN ({})",
            Vec::from_iter((0..9000).map(|number| format!("'{number}'"))).join(",")
        );
        for selector in [&chain[chain.find("id = '200'").unwrap()..], &list] {
            let padded = selector.to_owned() + &" ".repeat(MAX_SELECTOR_BYTES - selector.len());
            fixture.send_messages([Message::text("m").with_property("id", "4499")]);
            receive_expected(&create_selector_consumer(&padded)?, "m");
            assert_fails!(create_selector_consumer(&(padded + " ")), Error::InvalidSelector(_));
        }
        Ok(())
    });
}

#[test]
fn selector_depth_is_limited_to_100() {
    run_on_all_backends(|fixture| {
        let create_selector_consumer = |depth| {
            let selector = format!("{}vip{}", "(".repeat(depth), ")".repeat(depth));
            fixture.sender.create_consumer_with_selector(&fixture.queue, selector)
        };
        fixture.send_messages([Message::text("m").with_property("vip", true)]);
        receive_expected(&create_selector_consumer(MAX_SELECTOR_DEPTH)?, "m");
        for depth in [MAX_SELECTOR_DEPTH + 1, 30_000] {
            assert_fails!(create_selector_consumer(depth), Error::InvalidSelector(error) if error.reason().contains("100"));
        }
        Ok(())
    });
}

#[test]
fn custom_limits_are_enforced() {
    let limits = Limits::new()
        .message_size(20)
        .name_size(2 * MAX_NAME_BYTES)
        .properties(1)
        .selector_size(9)
        .selector_depth(1);
    run_with_settings(Broker::builder().limits(limits), |fixture| {
        let session = &fixture.sender;
        session.send(Queue::new("n".repeat(2 * MAX_NAME_BYTES))?, vec![0; 20])?;
        assert_fails!(
            session.send(&fixture.queue, vec![0; 21]),
            Error::LimitExceeded { limit: 20, .. }
        );
        let two_property_message =
            Message::empty().with_property("a", true).with_property("b", true);
        assert_fails!(
            session.send(&fixture.queue, two_property_message),
            Error::LimitExceeded { limit: 1, .. }
        );
        session.create_consumer_with_selector(&fixture.queue, "(a = 123)")?;
        for selector in ["(a = 1234)", "((a))"] {
            assert_fails!(
                session.create_consumer_with_selector(&fixture.queue, selector),
                Error::InvalidSelector(_)
            );
        }
        Ok(())
    });
}

#[test]
fn invalid_settings_are_rejected_with_parameter_name() {
    let builder = Broker::builder;
    for (settings, expected_text) in [
        (builder().memory_limit(0), "memory_limit"),
        (builder().policy("work", Policy::new().max_deliveries(0)), "max_deliveries"),
        (builder().policy("work", Policy::new().max_messages(0)), "max_messages"),
        (builder().policy("a.>.b", Policy::new()), "last segment"),
        (builder().limits(Limits::new().message_size(usize::MAX)), "message"),
        (builder().limits(Limits::new().name_size(usize::MAX)), "name"),
        (builder().limits(Limits::new().selector_depth(201)), "depth"),
    ] {
        let error = settings.in_memory().unwrap_err().to_string();
        assert!(error.contains(expected_text), "{error}");
    }
}

#[test]
fn maximum_settings_do_not_overflow() {
    let policy = Policy::new()
        .memory_limit(u64::MAX)
        .max_messages(u64::MAX)
        .max_deliveries(u32::MAX)
        .duplicate_window(usize::MAX)
        .max_idle_groups(usize::MAX);
    let limits = Limits::new().properties(usize::MAX).selector_size(usize::MAX);
    let settings = Broker::builder()
        .memory_limit(u64::MAX)
        .cache_size(u64::MAX)
        .disk_limit(u64::MAX)
        .limits(limits);
    run_with_settings(settings.policy(">", policy), |fixture| {
        fixture.send_messages(
            ["m1", "m2"].map(|text| Message::text(text).with_group("g").with_duplicate_key(text)),
        );
        assert_eq!(fixture.receive_all_texts(), ["m1", "m2"]);
        Ok(())
    });
}
