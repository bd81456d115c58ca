//! Message expiry, including on queues without a consumer.

use std::thread;

use nookmq::{AckMode, DeadLetterCause, Message, OnExpiry, Policy, Queue};

use crate::common::*;

fn create_expiring_message(text: &str) -> Message {
    Message::text(text).with_time_to_live(SECOND)
}

#[test]
fn expiry_releases_capacity_to_blocked_sender() {
    run_with_policy(Policy::new().max_messages(100), |fixture| {
        fixture.send_messages(["unexpired"]);
        fixture.send_batch((0..99).map(|_| create_expiring_message("expiring")));
        let (session, queue) = (fixture.create_session(AckMode::Transacted), fixture.queue.clone());
        let sender = thread::spawn(move || session.send(&queue, "late").map(|_| session));
        fixture.wait_for_stats(|stats| stats.waiting_senders == 1);

        fixture.clock.advance(2 * SECOND);
        let session = sender.join().unwrap()?;
        assert_eq!(
            (fixture.get_queue_stats().depth(), fixture.get_queue_stats().counts.expired),
            (1, 99)
        );
        session.commit()?;
        assert_eq!(fixture.receive_all_texts(), ["unexpired", "late"]);
        Ok(())
    });
}

#[test]
fn message_expires_exactly_at_expiration_time() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Auto);
        fixture.send_messages([create_expiring_message("m1"), create_expiring_message("m2")]);
        fixture.clock.advance(SECOND - MILLISECOND);
        assert_eq!(
            receive_expected(&consumer, "m1").expiration(),
            Some(fixture.clock.now() + MILLISECOND)
        );
        fixture.clock.advance(MILLISECOND);
        assert_no_delivery(&consumer);
        Ok(())
    });
}

#[test]
fn expired_message_moves_to_queue_set_by_policy() {
    let expired = Queue::new("expired").unwrap();
    for (on_expiry, name) in
        [(OnExpiry::DeadLetter, "DLQ.work"), (OnExpiry::MoveTo(expired), "expired")]
    {
        run_with_policy(Policy::new().on_expiry(on_expiry), move |fixture| {
            fixture.send_messages([create_expiring_message("m1")]);
            fixture.clock.advance(SECOND);
            let moved = fixture.browse_queue(&Queue::new(name)?);
            assert_eq!(get_texts(&moved), ["m1"]);
            assert_eq!(moved[0].dead_letter_info().unwrap().cause, DeadLetterCause::Expired);
            assert_eq!(
                (fixture.get_queue_stats().depth(), fixture.get_queue_stats().counts.expired),
                (0, 1)
            );
            Ok(())
        });
    }
}

#[test]
fn message_awaiting_retry_expires() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages([create_expiring_message("m1")]);
        receive_expected(&consumer, "m1").retry_after(60 * SECOND)?;
        fixture.clock.advance(SECOND);
        assert_eq!((fixture.get_queue_stats().depth(), fixture.get_queue_stats().memory), (0, 0));
        Ok(())
    });
}

#[test]
fn receive_during_mass_expiry_returns_unexpired_messages_in_order() {
    run_on_all_backends(|fixture| {
        fixture.send_batch((0..10_000).map(|_| create_expiring_message("expiring")));
        fixture.send_messages([
            create_expiring_message("expired last").with_priority(8),
            Message::text("urgent").with_priority(9),
            Message::text("priority 7").with_priority(7),
            Message::text("priority 4"),
        ]);
        let start = fixture.clock.now();
        thread::scope(|scope| {
            scope.spawn(|| fixture.clock.advance(2 * SECOND));
            while fixture.clock.now() == start {
                thread::yield_now();
            }
            assert_eq!(fixture.receive_all_texts(), ["urgent", "priority 7", "priority 4"]);
        });
        fixture.wait_for_stats(|stats| stats.counts.expired == 10_001);
        Ok(())
    });
}
