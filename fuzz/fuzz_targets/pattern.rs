//! Subscribes and publishes to arbitrary topic names. The last line of the input is the topic to
//! publish to, and the other lines are subscription patterns.

#![no_main]

use libfuzzer_sys::fuzz_target;
use nookmq::{AckMode, Broker, ConnectionFactory, Error, Message, Topic};

fuzz_target!(|input: &str| {
    let mut lines = input.rsplit('\n');
    let Some(published) = lines.next().and_then(parse_topic) else {
        return;
    };
    let broker = Broker::in_memory();
    let session = ConnectionFactory::new(&broker)
        .create_session(AckMode::Auto)
        .expect("failed to create a session");
    let mut subscribers: Vec<_> = lines
        .filter_map(parse_topic)
        .filter_map(|pattern| {
            Some((check_name_result(session.create_consumer(&pattern))?, pattern))
        })
        .collect();

    let name = split_segments(&published);
    // The second iteration checks that closing some subscriptions does not affect the others.
    for _ in 0..2 {
        let sent =
            check_name_result(session.send(&published, Message::empty()).map_err(Error::from))
                .is_some();
        assert!(!(sent && name.iter().any(|segment| ["*", ">"].contains(segment))));
        for (consumer, pattern) in &subscribers {
            let copies =
                std::iter::from_fn(|| consumer.try_receive().expect("the consumer must be open"))
                    .count();
            let expected = sent && matches_pattern(&split_segments(pattern), &name);
            assert_eq!(copies, usize::from(expected), "{pattern:?} and {published:?}");
        }
        subscribers.truncate(subscribers.len() / 2);
    }
});

fn parse_topic(name: &str) -> Option<Topic> {
    check_name_result(Topic::new(name))
}

/// Returns `None` on an error, which must be a name or limit error without control characters.
fn check_name_result<T>(result: Result<T, Error>) -> Option<T> {
    let assert_name_error = |error: &Error| {
        assert!(
            matches!(
                error,
                Error::InvalidName { .. }
                    | Error::InvalidDestination { .. }
                    | Error::LimitExceeded { .. }
            ),
            "{error}"
        );
        assert!(!error.to_string().contains(char::is_control));
    };
    result.inspect_err(assert_name_error).ok()
}

fn split_segments(topic: &Topic) -> Vec<&str> {
    topic.name().split('.').collect()
}

fn matches_pattern(pattern: &[&str], name: &[&str]) -> bool {
    match (pattern, name) {
        ([], []) | ([">"], [_, ..]) => true,
        ([expected, pattern @ ..], [actual, name @ ..]) => {
            ["*", actual].contains(expected) && matches_pattern(pattern, name)
        }
        _ => false,
    }
}
