//! Settling one delivery: retry, release, dead letter and drop.

use nookmq::{AckMode, DeadLetterCause, Error, Handle, Policy};

use crate::common::*;

#[test]
fn retry_after_delays_only_retried_message() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["m1", "m2"]);
        receive_expected(&consumer, "m1").retry_after(5 * SECOND)?;
        receive_expected(&consumer, "m2").acknowledge()?;
        assert_eq!(fixture.get_queue_stats().delayed, 1);

        fixture.clock.advance(5 * SECOND - MILLISECOND);
        assert_no_delivery(&consumer);
        fixture.clock.advance(MILLISECOND);
        assert_eq!(receive_expected(&consumer, "m1").delivery_count(), 2);
        Ok(())
    });
}

#[test]
fn release_does_not_increment_delivery_count() {
    run_with_policy(Policy::new().max_deliveries(1), |fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["m1", "m2"]);
        for _ in 0..3 {
            let delivery = receive_expected(&consumer, "m1");
            assert_eq!((delivery.delivery_count(), delivery.redelivered()), (1, false));
            delivery.release()?;
        }
        assert!(fixture.browse_dead_letters().is_empty());
        Ok(())
    });
}

#[test]
fn retry_at_max_deliveries_dead_letters_message() {
    run_with_policy(Policy::new().max_deliveries(1), |fixture| {
        fixture.send_messages(["m1"]);
        let consumer = fixture.create_consumer(AckMode::Individual);
        receive_expected(&consumer, "m1").retry_after(SECOND)?;
        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["m1"]);
        Ok(())
    });
}

#[test]
fn dead_letter_reason_is_truncated_to_limit() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["m1", "m2"]);
        receive_expected(&consumer, "m1").dead_letter("no such customer")?;
        receive_expected(&consumer, "m2").dead_letter("€".repeat(2000))?;

        let causes: Vec<_> = fixture
            .browse_dead_letters()
            .iter()
            .map(|dead| dead.dead_letter_info().unwrap().cause.clone())
            .collect();
        assert_eq!(
            causes,
            ["no such customer".to_owned(), "€".repeat(4096 / 3)].map(DeadLetterCause::Rejected)
        );
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        Ok(())
    });
}

#[test]
fn transacted_dead_letter_takes_effect_on_commit() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Transacted);
        fixture.send_messages(["m1"]);
        receive_expected(&consumer, "m1").dead_letter("rolled back")?;
        consumer.session().rollback()?;
        receive_expected(&consumer, "m1").dead_letter("committed")?;
        assert!(fixture.browse_dead_letters().is_empty());

        consumer.session().commit()?;
        let dead = fixture.browse_dead_letters();
        assert_eq!(get_texts(&dead), ["m1"]);
        assert_eq!(
            dead[0].dead_letter_info().unwrap().cause,
            DeadLetterCause::Rejected("committed".into())
        );
        Ok(())
    });
}

#[test]
fn dropping_unsettled_delivery_counts_as_failure() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["m1"]);
        drop(receive_expected(&consumer, "m1"));
        let delivery = receive_expected(&consumer, "m1");
        assert_eq!(delivery.delivery_count(), 2);

        let worker = std::thread::spawn(move || panic!("intentional panic with {delivery:?}"));
        assert!(worker.join().is_err());
        assert_no_delivery(&consumer);
        fixture.clock.advance(SECOND);
        assert_eq!(receive_expected(&consumer, "m1").delivery_count(), 3);
        Ok(())
    });
}

#[test]
fn stale_delivery_cannot_settle_redelivered_message() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["m1"]);
        let stale = receive_expected(&consumer, "m1");
        consumer.session().recover()?;
        let current = receive_expected(&consumer, "m1");

        assert_fails!(stale.acknowledge(), Error::DeliveryEnded);
        assert_fails!(stale.release(), Error::DeliveryEnded);
        assert_fails!(stale.dead_letter("late"), Error::DeliveryEnded);
        drop(stale);
        assert_eq!(fixture.get_queue_stats().in_flight, 1);
        current.acknowledge()?;
        assert_eq!(fixture.get_queue_stats().depth(), 0);
        Ok(())
    });
}

#[test]
fn settled_delivery_cannot_be_settled_differently() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["m1", "m2"]);
        let delivery = receive_expected(&consumer, "m1");
        delivery.acknowledge()?;
        delivery.acknowledge()?;
        assert_fails!(delivery.retry_after(SECOND), Error::IllegalState(_));

        let auto_consumer = fixture.create_consumer(AckMode::Auto);
        assert_fails!(receive_expected(&auto_consumer, "m2").release(), Error::IllegalState(_));
        assert_eq!(
            (fixture.get_queue_stats().depth(), fixture.get_queue_stats().counts.acknowledged),
            (0, 2)
        );
        Ok(())
    });
}

#[test]
fn delivery_does_not_keep_session_open() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(["m1"]);
        let delivery = receive_expected(&fixture.create_consumer(AckMode::Individual), "m1");
        assert_eq!((fixture.get_queue_stats().consumers, fixture.get_queue_stats().ready), (0, 1));
        assert_eq!(delivery.as_text(), Some("m1"));
        assert_fails!(delivery.acknowledge(), Error::Closed(Handle::Session));
        Ok(())
    });
}
