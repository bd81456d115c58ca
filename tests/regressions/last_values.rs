//! An older value of a last-value queue never replaces or follows a newer one.

use nookmq::{AckMode, Broker, BrokerSettings, DeliveryMode, Message, Policy};

use crate::common::*;
use crate::restart_fixture::*;

fn create_last_value_settings() -> BrokerSettings {
    create_settings(Policy::new().last_value_property("key"))
}

/// The key is the first letter of `text`.
fn send_value(fixture: &BrokerFixture, text: &str) {
    fixture.send_messages([Message::text(text).with_property("key", &text[..1])]);
}

fn send_and_reject_values(fixture: &BrokerFixture, texts: &[&str]) {
    for text in texts {
        send_value(fixture, text);
        reject_messages(fixture, &[text]);
    }
}

fn send_and_acknowledge_value(fixture: &BrokerFixture, text: &str) -> TestResult {
    send_value(fixture, text);
    Ok(receive_expected(&fixture.create_consumer(AckMode::Individual), text).acknowledge()?)
}

#[test]
fn redrive_does_not_replace_waiting_value() {
    let prepare = |fixture: &BrokerFixture| {
        send_and_reject_values(fixture, &["a1", "b1"]);
        send_value(fixture, "a2");
        Ok(())
    };
    run_across_restarts(create_last_value_settings(), prepare, |fixture| {
        assert_eq!(redrive_all(fixture), (1, 1));
        assert_eq!(fixture.receive_all_texts(), ["a2", "b1"]);
        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["a1"]);
        Ok(())
    });
}

#[test]
fn redrive_skips_value_older_than_one_in_flight_or_consumed() {
    let prepare = |fixture: &BrokerFixture| {
        send_and_reject_values(fixture, &["a1", "b1"]);
        send_and_acknowledge_value(fixture, "b2")?;
        send_value(fixture, "a2");
        Ok(())
    };
    run_across_restarts(create_last_value_settings(), prepare, |fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        let in_flight = receive_expected(&consumer, "a2");
        assert_eq!(redrive_all(fixture), (0, 2));
        in_flight.acknowledge()?;
        assert_eq!(redrive_all(fixture), (0, 2));
        Ok(())
    });
}

#[test]
fn redrive_of_values_rejected_in_reverse_moves_only_newest() {
    let prepare = |fixture: &BrokerFixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        let deliveries = ["a1", "a2"].map(|text| {
            send_value(fixture, text);
            receive_expected(&consumer, text)
        });
        deliveries[1].dead_letter("rejected")?;
        Ok(deliveries[0].dead_letter("rejected")?)
    };
    run_across_restarts(create_last_value_settings(), prepare, |fixture| {
        assert_eq!(redrive_all(fixture), (1, 1));
        assert_eq!(fixture.receive_all_texts(), ["a2"]);
        Ok(())
    });
}

#[test]
fn redrive_without_policies_moves_only_latest_values() -> TestResult {
    let store = RestartFixture::new(create_last_value_settings())?;
    send_and_reject_values(&store.fixture, &["a1", "a2", "b1", "c1"]);
    send_and_acknowledge_value(&store.fixture, "b2")?;
    send_value(&store.fixture, "c2");
    store.fixture.broker.close()?;

    let tool = Broker::builder().open_for_maintenance(store.directory.path())?;
    let counts = tool.redrive(store.fixture.get_dead_letter_queue(), "")?;
    tool.close()?;

    assert_eq!((counts.moved, counts.left), (1, 3));
    assert_eq!(store.restart_broker(Shutdown::Close)?.fixture.receive_all_texts(), ["c2", "a2"]);
    Ok(())
}

#[test]
fn value_superseded_in_flight_is_not_redelivered() {
    let prepare = |fixture: &BrokerFixture| {
        send_value(fixture, "a1");
        let consumer = fixture.create_consumer(AckMode::Individual);
        let in_flight = receive_expected(&consumer, "a1");
        send_and_acknowledge_value(fixture, "a2")?;
        Ok((in_flight, consumer))
    };
    for max_deliveries in [10, 1] {
        let policy = Policy::new().last_value_property("key").max_deliveries(max_deliveries);
        run_across_restarts(create_settings(policy), prepare, |fixture| {
            assert_eq!(redrive_all(fixture).0, 0);
            assert!(fixture.receive_all_texts().is_empty());
            send_and_acknowledge_value(fixture, "a3")
        });
    }
}

#[test]
fn supersession_survives_consecutive_restarts() -> TestResult {
    for shutdown in SHUTDOWNS {
        let store = RestartFixture::new(create_last_value_settings())?;
        send_value(&store.fixture, "a1");
        let consumer = store.fixture.create_consumer(AckMode::Client);
        let _in_flight = receive_expected(&consumer, "a1");
        send_and_acknowledge_value(&store.fixture, "a2")?;

        let store = store.restart_broker(shutdown)?.restart_broker(shutdown)?;
        assert!(store.fixture.receive_all_texts().is_empty(), "{shutdown:?}");
    }
    Ok(())
}

#[test]
fn non_persistent_value_replaces_earlier_value_that_awaits_its_sync() {
    run_with_settings(create_last_value_settings(), |fixture| {
        let producer = fixture.create_session(AckMode::Auto).create_producer(&fixture.queue)?;
        let create_value = |text| Message::text(text).with_property("key", "a");
        let pending = producer.send_pipelined(create_value("a1"))?;
        producer.send(create_value("a2").with_delivery_mode(DeliveryMode::NonPersistent))?;
        pending.wait()?;
        assert_eq!(fixture.receive_all_texts(), ["a2"]);
        Ok(())
    });
}
