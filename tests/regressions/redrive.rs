//! A redrive restores the order of a unit, and never reaches a redefined subscription.

use nookmq::{AckMode, Broker, Consumer, Message, OnExpiry, Policy, Session, Topic};

use crate::common::*;
use crate::restart_fixture::*;

#[test]
fn redriven_unit_is_in_send_order_regardless_of_priority() {
    let prepare = |fixture: &BrokerFixture| {
        for (text, priority) in [("A1", 1), ("A2", 4), ("A3", 9)] {
            fixture.send_messages([create_unit_message(text).with_priority(priority)]);
        }
        reject_messages(fixture, &["A1", "A2", "A3"]);
        Ok(())
    };
    run_across_restarts(Broker::builder(), prepare, |fixture| {
        fixture.send_messages([create_unit_message("A4")]);
        assert_eq!(redrive_all(fixture), (3, 0));
        assert_eq!(fixture.receive_all_texts(), ["A1", "A2", "A3", "A4"]);
        Ok(())
    });
}

#[test]
fn message_that_expired_behind_its_predecessor_is_redriven_behind_it() {
    for park_units in [false, true] {
        let prepare = |fixture: &BrokerFixture| {
            fixture.send_messages([
                create_unit_message("A1"),
                create_unit_message("A2").with_time_to_live(SECOND),
                create_unit_message("A3"),
            ]);
            let consumer = fixture.create_consumer(AckMode::Individual);
            let first = receive_expected(&consumer, "A1");
            fixture.clock.advance(2 * SECOND);
            wait_until(|| fixture.browse_dead_letters().len() == 1);
            Ok(first.dead_letter("rejected")?)
        };
        let policy = Policy::new().on_expiry(OnExpiry::DeadLetter).park_units(park_units);
        run_across_restarts(create_settings(policy), prepare, move |fixture| {
            assert_eq!(redrive_all(fixture), (2, 0));
            assert_eq!(fixture.broker.resume_unit(&fixture.queue, "A")?, park_units);
            assert_eq!(fixture.receive_all_texts(), ["A1", "A2", "A3"]);
            Ok(())
        });
    }
}

#[test]
fn separately_redriven_messages_keep_unit_order() {
    let prepare = |fixture: &BrokerFixture| {
        let create_message = |text| create_unit_message(text).with_property("name", text);
        fixture.send_messages(["A1", "A2", "A3", "A4"].map(create_message));
        reject_messages(fixture, &["A1", "A2", "A3"]);
        for selector in ["name = 'A3'", "name = 'A1'"] {
            assert_eq!(fixture.broker.redrive(fixture.get_dead_letter_queue(), selector)?.moved, 1);
        }
        Ok(())
    };
    run_across_restarts(Broker::builder(), prepare, |fixture| {
        assert_eq!(redrive_all(fixture), (1, 0));
        assert_eq!(fixture.receive_all_texts(), ["A1", "A2", "A3", "A4"]);
        Ok(())
    });
}

fn create_client_session(fixture: &BrokerFixture) -> TestResult<Session> {
    let connection = fixture.factory.create_connection_with_client_id("shop")?;
    connection.start()?;
    Ok(connection.create_session(AckMode::Individual)?)
}

fn subscribe_to_topic(session: &Session, (topic, selector): (&str, &str)) -> TestResult<Consumer> {
    Ok(session.consumer(&Topic::new(topic)?).selector(selector).durable("audit").create()?)
}

#[test]
fn dead_letters_of_redefined_subscription_are_not_redriven() {
    const ORIGINAL: (&str, &str) = ("prices", "amount > 1");
    for definition in [("wages", "amount > 1"), ("prices", "amount > 100"), ("prices", "")] {
        for unsubscribes in [true, false] {
            let prepare = move |fixture: &BrokerFixture| {
                let session = create_client_session(fixture)?;
                let consumer = subscribe_to_topic(&session, ORIGINAL)?;
                let message = Message::text("price").with_property("amount", 5);
                session.send(&Topic::new("prices")?, message)?;
                receive_expected(&consumer, "price").dead_letter("rejected")?;
                consumer.close()?;
                if unsubscribes {
                    session.unsubscribe("audit")?;
                }
                subscribe_to_topic(&session, definition)?.close()?;
                Ok(session.connection().close()?)
            };
            run_across_restarts(Broker::builder(), prepare, move |fixture| {
                let session = create_client_session(fixture)?;
                let dead_letters = create_queue("DLQ.subscription.shop.audit");
                let consumer = subscribe_to_topic(&session, definition)?;
                let counts = fixture.broker.redrive(&dead_letters, "")?;
                assert_eq!((counts.moved, counts.left), (0, 1));
                assert_no_delivery(&consumer);
                consumer.close()?;

                let consumer = subscribe_to_topic(&session, ORIGINAL)?;
                assert_eq!(fixture.broker.redrive(&dead_letters, "")?.moved, 1);
                Ok(receive_expected(&consumer, "price").acknowledge()?)
            });
        }
    }
}
