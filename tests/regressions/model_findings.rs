//! Faults that the model test has found.

use std::time::Duration;

use nookmq::{AckMode, DeliveryMode, Message, OnExpiry, Policy};

use crate::common::*;
use crate::restart_fixture::*;

const TIME_TO_LIVE: Duration = Duration::from_secs(1);

#[test]
fn stored_and_resident_messages_expire_in_order() -> TestResult {
    let settings = create_settings(Policy::new().on_expiry(OnExpiry::DeadLetter)).cache_size(0);
    let store = RestartFixture::new(settings)?;
    let messages = [
        Message::text("stored"),
        Message::text("resident").with_delivery_mode(DeliveryMode::NonPersistent),
    ];
    store.fixture.send_messages(messages.map(|message| message.with_time_to_live(TIME_TO_LIVE)));
    store.fixture.clock.advance(TIME_TO_LIVE);
    assert_eq!(get_texts(&store.fixture.browse_dead_letters()), ["stored", "resident"]);
    Ok(())
}

#[test]
fn value_superseded_during_blocked_move_is_not_redriven() {
    let policy = Policy::new().last_value_property("key").on_expiry(OnExpiry::DeadLetter);
    let settings = create_settings(policy).policy("DLQ.work", Policy::new().max_messages(1));
    let prepare = |fixture: &BrokerFixture| {
        let create_value = |text: &str| Message::text(text).with_property("key", "a");
        fixture.send_messages(["occupant"]);
        reject_messages(fixture, &["occupant"]);
        fixture.send_messages([create_value("a1").with_time_to_live(TIME_TO_LIVE)]);
        fixture.clock.advance(TIME_TO_LIVE);
        fixture.send_messages([create_value("a2")]);
        Ok(receive_expected(&fixture.create_consumer(AckMode::Individual), "a2").acknowledge()?)
    };
    run_across_restarts(settings, prepare, |fixture| {
        assert_eq!(fixture.broker.purge(fixture.get_dead_letter_queue())?, 1);
        assert_eq!(redrive_all(fixture).0, 0);
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        Ok(())
    });
}
