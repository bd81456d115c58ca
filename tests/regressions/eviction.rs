//! A full queue that drops its oldest messages does so only for a committed, additional message.

use nookmq::{AckMode, BrokerSettings, Message, Policy, WhenFull};

use crate::common::*;
use crate::restart_fixture::*;

fn create_dropping_settings(policy: Policy) -> BrokerSettings {
    create_settings(policy.max_messages(3).when_full(WhenFull::DropOldest))
}

fn expect_texts(
    expected: &'static [&'static str],
) -> impl Fn(&BrokerFixture) -> TestResult + Clone + Send + 'static {
    move |fixture| {
        assert_eq!(fixture.receive_all_texts(), expected);
        Ok(())
    }
}

#[test]
fn rolled_back_sends_evict_nothing() {
    let prepare = |fixture: &BrokerFixture| {
        fixture.send_messages(["a", "b", "c"]);
        let session = fixture.create_session(AckMode::Transacted);
        for text in ["x", "y", "z"] {
            session.send(&fixture.queue, text)?;
        }
        session.rollback()?;
        session.send(&fixture.queue, "uncommitted")?;
        Ok(session)
    };
    let settings = create_dropping_settings(Policy::new());
    run_across_restarts(settings, prepare, expect_texts(&["a", "b", "c"]));
}

#[test]
fn transacted_sends_evict_at_commit() {
    let prepare = |fixture: &BrokerFixture| {
        fixture.send_messages(["a", "b", "c"]);
        let session = fixture.create_session(AckMode::Transacted);
        session.send(&fixture.queue, "d")?;
        session.send(&fixture.queue, "e")?;
        assert_eq!(get_texts(&fixture.browse_queue(&fixture.queue)), ["a", "b", "c"]);
        session.commit()?;
        assert_eq!(fixture.get_queue_stats().counts.dropped, 2);
        // The broker does not wait for the sync of an eviction, but a later sync covers it.
        Ok(fixture.sender.send(create_queue("other"), "sync")?)
    };
    let settings = create_dropping_settings(Policy::new());
    run_across_restarts(settings, prepare, expect_texts(&["c", "d", "e"]));
}

#[test]
fn duplicate_send_evicts_nothing() {
    let prepare = |fixture: &BrokerFixture| {
        let create_message = |key| Message::text(key).with_duplicate_key(key);
        fixture.send_messages(["a", "b", "c", "c", "c"].map(create_message));
        fixture.send_batch(["c", "a"].map(create_message));
        Ok(())
    };
    let settings = create_dropping_settings(Policy::new());
    run_across_restarts(settings, prepare, expect_texts(&["a", "b", "c"]));
}

#[test]
fn replacing_last_value_evicts_nothing() {
    let prepare = |fixture: &BrokerFixture| {
        let create_message = |text: &str| Message::text(text).with_property("key", &text[..1]);
        fixture.send_messages(["a1", "b1", "c1", "c2", "c3"].map(create_message));
        fixture.send_batch(["c4", "c5"].map(create_message));
        Ok(())
    };
    let settings = create_dropping_settings(Policy::new().last_value_property("key"));
    run_across_restarts(settings, prepare, expect_texts(&["a1", "b1", "c5"]));
}

#[test]
fn redrive_into_full_queue_moves_what_fits_and_evicts_nothing() {
    let prepare = |fixture: &BrokerFixture| {
        fixture.send_messages(["x", "y", "z"]);
        reject_messages(fixture, &["x", "y", "z"]);
        fixture.send_messages(["a", "b"]);
        Ok(())
    };
    run_across_restarts(create_dropping_settings(Policy::new()), prepare, |fixture| {
        assert_eq!(redrive_all(fixture), (1, 2));
        assert_eq!(redrive_all(fixture), (0, 2));
        assert_eq!(fixture.receive_all_texts(), ["a", "b", "x"]);
        assert_eq!(redrive_all(fixture), (2, 0));
        assert_eq!(fixture.receive_all_texts(), ["y", "z"]);
        assert_eq!(fixture.broker.stats()?.counts.dropped, 0);
        Ok(())
    });
}
