//! Topic wildcards, and consumer options that are invalid for a destination.

use nookmq::{AckMode, Error, Queue, Topic};

use crate::common::*;

#[test]
fn overlapping_patterns_each_receive_one_copy_with_original_topic() {
    run_on_all_backends(|fixture| {
        let names = ["a", "a.b", "a.b.c", "x.b", "ab"];
        let expectations: [(&str, &[&str]); 7] = [
            (">", &names),
            ("*", &["a", "ab"]),
            ("a.>", &["a.b", "a.b.c"]),
            ("*.b", &["a.b", "x.b"]),
            ("*.*.>", &["a.b.c"]),
            ("a.b", &["a.b"]),
            ("a*", &[]),
        ];
        let session = fixture.create_session(AckMode::Auto);
        let subscribers = expectations
            .map(|(pattern, _)| session.create_consumer(Topic::new(pattern).unwrap()).unwrap());
        for name in names {
            session.send(Topic::new(name)?, name)?;
        }
        for (subscriber, (_, expected)) in subscribers.iter().zip(expectations) {
            for name in expected {
                assert_eq!(
                    receive_expected(subscriber, name).destination(),
                    Some(&*Topic::new(name)?)
                );
            }
            assert_no_delivery(subscriber);
        }
        Ok(())
    });
}

#[test]
fn producer_routes_to_patterns_changed_after_its_creation() {
    run_on_all_backends(|fixture| {
        let producer = fixture.sender.create_producer(Topic::new("prices.eu")?)?;
        for pattern in ["prices.*", "prices.>", "prices.*"] {
            producer.send("before subscription")?;
            let subscriber = fixture.sender.create_consumer(Topic::new(pattern)?)?;
            producer.send("after subscription")?;
            assert_eq!(receive_all_texts(&subscriber), ["after subscription"]);
        }
        Ok(())
    });
}

#[test]
fn wildcard_matches_no_queue_or_temporary_topic() {
    run_on_all_backends(|fixture| {
        let wildcard_subscriber = fixture.sender.create_consumer(Topic::new(">")?)?;
        fixture.send_messages(["queued"]);
        fixture.sender.send(fixture.sender.create_temporary_topic()?, "private")?;
        assert_no_delivery(&wildcard_subscriber);
        Ok(())
    });
}

#[test]
fn wildcards_are_valid_only_in_subscriptions() {
    assert_fails!(Queue::new("orders.*"), Error::InvalidName { .. });
    assert_fails!(Topic::new("prices.>.eu"), Error::InvalidName { .. });
    run_on_all_backends(|fixture| {
        assert_fails!(
            fixture.sender.send(Topic::new("prices.*")?, "m"),
            Error::InvalidDestination { .. }
        );
        Ok(())
    });
}

#[test]
fn options_invalid_for_destination_are_rejected() {
    run_on_all_backends(|fixture| {
        let (session, topic) = (&fixture.sender, Topic::new("news")?);
        assert_fails!(
            session.consumer(&fixture.queue).shared("s").create(),
            Error::InvalidDestination { .. }
        );
        assert_fails!(
            session.consumer(&fixture.queue).no_local().create(),
            Error::InvalidDestination { .. }
        );
        assert_fails!(session.create_browser(&topic), Error::InvalidDestination { .. });
        assert_fails!(session.consumer(&topic).shared("").create(), Error::InvalidName { .. });
        assert_fails!(
            session.consumer(&topic).shared("s").no_local().create(),
            Error::IllegalState(_)
        );
        assert_eq!(fixture.list_queue_names(), ["queue work"]);
        Ok(())
    });
}
