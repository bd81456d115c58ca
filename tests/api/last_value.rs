//! Last-value queues.

use nookmq::{AckMode, Message, Policy, Topic};

use crate::common::*;

fn run_with_last_value_policy(test: impl FixtureTest) {
    run_with_policy(Policy::new().last_value_property("symbol"), test);
}

/// Creates a text message whose `symbol` is the first letter of `name`: `A1` has symbol `A`.
fn create_price_message(name: &str) -> Message {
    Message::text(name).with_property("symbol", &name[..1])
}

#[test]
fn newer_value_replaces_queued_value_and_is_appended() {
    run_with_last_value_policy(|fixture| {
        fixture.send_messages([
            create_price_message("A1"),
            "ordinary".into(),
            create_price_message("B1"),
            "ordinary".into(),
            create_price_message("A2"),
        ]);
        assert_eq!(fixture.get_queue_stats().counts.dropped, 1);
        assert_eq!(fixture.receive_all_texts(), ["ordinary", "B1", "ordinary", "A2"]);
        assert_eq!(fixture.get_queue_stats().memory, 0);
        Ok(())
    });
}

#[test]
fn superseded_in_flight_value_is_not_redelivered() {
    run_with_last_value_policy(|fixture| {
        let slow = fixture.create_consumer(AckMode::Client);
        fixture.send_messages([create_price_message("A1")]);
        receive_expected(&slow, "A1");
        fixture.send_messages([create_price_message("A2")]);
        assert_eq!(fixture.receive_all_texts(), ["A2"]);

        slow.session().recover()?;
        assert_no_delivery(&slow);
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        Ok(())
    });
}

#[test]
fn transacted_value_replaces_older_value_only_on_commit() {
    run_with_last_value_policy(|fixture| {
        let session = fixture.create_session(AckMode::Transacted);
        fixture.send_messages([create_price_message("A1")]);
        session.send(&fixture.queue, create_price_message("A2"))?;
        session.rollback()?;
        session.send(&fixture.queue, create_price_message("A3"))?;
        session.send(&fixture.queue, create_price_message("A4"))?;
        assert_eq!(get_texts(&fixture.browse_queue(&fixture.queue)), ["A1"]);

        session.commit()?;
        assert_eq!(fixture.receive_all_texts(), ["A4"]);
        Ok(())
    });
}

#[test]
fn last_values_are_tracked_per_subscription() {
    run_with_last_value_policy(|fixture| {
        let (prices, session) = (Topic::new("work.prices")?, fixture.create_session(AckMode::Auto));
        let (fast, slow) = (
            session.create_consumer(&prices)?,
            session.consumer(&prices).shared_durable("slow").create()?,
        );
        for name in ["A1", "A2"] {
            session.send(&prices, create_price_message(name))?;
            receive_expected(&fast, name);
        }
        assert_eq!(receive_all_texts(&slow), ["A2"]);
        Ok(())
    });
}
