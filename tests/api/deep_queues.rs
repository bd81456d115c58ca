//! Queues with more messages than the broker processes per lock acquisition, so that each operation
//! runs in several batches.

use nookmq::{AckMode, Broker, Message};

use crate::common::*;

const MESSAGE_COUNT: usize = 2100;

fn create_numbered_messages(count: usize) -> impl Iterator<Item = Message> {
    (0..count)
        .map(|number| Message::text(number.to_string()).with_property("number", number as i32))
}

fn create_numbered_texts(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

#[test]
fn selector_on_deep_mixed_queue_returns_matches_in_order() {
    run_on_all_backends(|fixture| {
        let messages = create_numbered_messages(MESSAGE_COUNT).enumerate();
        fixture.send_batch(messages.map(|(number, message)| match number % 3 {
            0 => message,
            1 => message.with_unit_of_order(number.to_string()),
            _ => message.with_group("group"),
        }));
        let session = fixture.create_session(AckMode::Auto);
        let selector = "number = 2 OR number BETWEEN 2094 AND 2096";
        let consumer = session.create_consumer_with_selector(&fixture.queue, selector)?;
        assert_eq!(receive_all_texts(&consumer), ["2", "2094", "2095", "2096"]);
        Ok(())
    });
}

#[test]
fn high_priority_message_with_longest_delay_is_delivered_first() {
    run_on_all_backends(|fixture| {
        fixture.send_batch(
            create_numbered_messages(MESSAGE_COUNT).map(|message| message.with_delay(SECOND)),
        );
        fixture.send_messages([Message::text("urgent").with_delay(2 * SECOND).with_priority(9)]);
        fixture.clock.advance(2 * SECOND);
        receive_expected(&fixture.create_consumer(AckMode::Auto), "urgent");
        assert_eq!(fixture.get_queue_stats().ready, MESSAGE_COUNT as u64);
        Ok(())
    });
}

#[test]
fn messages_expired_before_commit_are_not_delivered() {
    run_on_all_backends(|fixture| {
        let (session, consumer) =
            (fixture.create_session(AckMode::Transacted), fixture.create_consumer(AckMode::Auto));
        for message in create_numbered_messages(MESSAGE_COUNT) {
            session.send(&fixture.queue, message.with_time_to_live(SECOND))?;
        }
        session.send(&fixture.queue, "alive")?;
        fixture.clock.advance(SECOND);
        session.commit()?;
        receive_expected(&consumer, "alive");
        assert_no_delivery(&consumer);
        assert_eq!(fixture.get_queue_stats().counts.expired, MESSAGE_COUNT as u64);
        Ok(())
    });
}

#[test]
fn browse_and_purge_on_deep_queue_cover_all_unit_messages() {
    const LARGE_MESSAGE_COUNT: usize = 9000;
    run_in_memory(Broker::builder(), |fixture| {
        // Settling these messages frees slab indexes, so that later messages are not stored in send
        // order.
        fixture.send_batch(
            create_numbered_messages(100).map(|message| message.with_unit_of_order("unit")),
        );
        assert_eq!(fixture.receive_all_texts(), create_numbered_texts(100));
        let messages = create_numbered_messages(LARGE_MESSAGE_COUNT).enumerate();
        fixture.send_batch(messages.map(|(number, message)| match number % 20 {
            0 => message,
            _ => message.with_unit_of_order("unit"),
        }));
        assert_eq!(
            get_texts(&fixture.browse_queue(&fixture.queue)),
            create_numbered_texts(LARGE_MESSAGE_COUNT)
        );
        assert_eq!(fixture.broker.purge(&fixture.queue)?, LARGE_MESSAGE_COUNT as u64);
        assert_eq!(fixture.get_queue_stats().memory, 0);
        Ok(())
    });
}

#[test]
fn browser_excludes_messages_sent_after_creation() {
    run_on_all_backends(|fixture| {
        for late_message in
            [Message::text("ordinary"), Message::text("in a unit").with_unit_of_order("unit")]
        {
            let expected = get_texts(&fixture.browse_queue(&fixture.queue));
            let browser = fixture.broker.browse(&fixture.queue, "")?;
            fixture.send_messages([late_message]);
            assert_eq!(fixture.get_queue_stats().depth(), expected.len() as u64 + 1);
            assert_eq!(get_texts(&browser.collect::<Result<Vec<_>, _>>()?), expected);
        }
        Ok(())
    });
}
