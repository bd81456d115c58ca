//! Dead letters and redrives at the limits of a queue and of the disk.

use nookmq::{AckMode, Broker, Error, ManualClock, Message, OnExpiry, Policy, WhenFull};

use crate::admission::{DISK_LIMIT, KIB, MIB, create_message, run_on_disk, send_until_full};
use crate::common::*;

pub fn create_expiry_policy() -> Policy {
    Policy::new().on_expiry(OnExpiry::MoveTo(create_queue("DLQ.work")))
}

pub fn count_dead_letters(fixture: &BrokerFixture) -> u64 {
    fixture.broker.queue_stats(fixture.get_dead_letter_queue()).unwrap().depth()
}

fn reject_messages(fixture: &BrokerFixture, texts: &[&str]) -> TestResult {
    let consumer = fixture.create_consumer(AckMode::Individual);
    for text in texts {
        fixture.send_messages([*text]);
        receive_expected(&consumer, text).dead_letter("invalid")?;
    }
    Ok(())
}

#[test]
fn expiry_and_redrive_stay_within_disk_limit() -> TestResult {
    let (directory, clock) = (tempfile::tempdir()?, ManualClock::new());
    let settings = Broker::builder().disk_limit(DISK_LIMIT).policy("work", create_expiry_policy());
    let open_fixture =
        || BrokerFixture::new(settings.clone().clock(&clock).open(&directory)?, clock.clone());
    let assert_within_limit = || {
        let size = get_directory_size(directory.path());
        assert!(size <= DISK_LIMIT, "the store has {size} bytes");
    };
    let fixture = open_fixture()?;
    let producer = fixture.sender.create_producer(&fixture.queue)?.with_time_to_live(SECOND);
    let count = send_until_full(&producer, &create_message(128 * KIB));

    clock.advance(2 * SECOND);
    wait_until(|| count_dead_letters(&fixture) == count);
    assert_within_limit();
    assert_eq!(fixture.broker.redrive(fixture.get_dead_letter_queue(), "")?.moved, count);
    assert_within_limit();

    let consumer = fixture.create_consumer(AckMode::Individual);
    while let Some(delivery) = consumer.try_receive()? {
        delivery.dead_letter("x".repeat(4000))?;
        assert_within_limit();
    }
    wait_until(|| count_dead_letters(&fixture) == count);
    fixture.broker.close()?;

    let fixture = open_fixture()?;
    assert_eq!(fixture.broker.redrive(fixture.get_dead_letter_queue(), "")?.moved, count);
    assert_within_limit();
    let consumer = fixture.create_consumer(AckMode::Auto);
    for _ in 0..count {
        assert_eq!(consumer.receive()?.as_bytes(), create_message(128 * KIB).as_bytes());
    }
    fixture.send_messages([create_message(128 * KIB)]);
    Ok(())
}

#[test]
fn dead_letters_fill_only_their_origin_queue() {
    let settings = Broker::builder().memory_limit(64 * KIB);
    run_with_settings(settings.policy("work", Policy::new().memory_limit(4 * KIB)), |fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?;
        let consumer = fixture.create_consumer(AckMode::Individual);
        let mut count = 0;
        let error = loop {
            match producer.try_send("failing") {
                Ok(_) => consumer.receive()?.dead_letter("invalid")?,
                Err(error) => break Error::from(error),
            }
            count += 1;
            assert!(count < 200, "the dead letters exceed the limit of their origin");
            wait_until(|| count_dead_letters(fixture) == count);
        };
        assert!(matches!(error, Error::Full(_)), "{error:?}");
        assert!(error.to_string().contains("DLQ.work"), "{error}");
        fixture
            .sender
            .create_producer(create_queue("other"))?
            .try_send(create_message(32 * KIB))?;

        assert_eq!(fixture.broker.purge(fixture.get_dead_letter_queue())?, count);
        producer.try_send("accepted")?;
        Ok(())
    });
}

#[test]
fn dead_letters_count_towards_origin_limit_after_restart() -> TestResult {
    let (directory, clock) = (tempfile::tempdir()?, ManualClock::new());
    let open_fixture = |policy| {
        let settings = Broker::builder().clock(&clock).policy("work", policy);
        BrokerFixture::new(settings.open(&directory)?, clock.clone())
    };
    let fixture = open_fixture(create_expiry_policy())?;
    fixture.send_batch((0..200).map(|_| Message::empty().with_time_to_live(SECOND)));
    clock.advance(2 * SECOND);
    wait_until(|| count_dead_letters(&fixture) == 200);
    fixture.broker.close()?;

    let fixture = open_fixture(create_expiry_policy().memory_limit(4 * KIB))?;
    let producer = fixture.sender.create_producer(&fixture.queue)?;
    assert_fails!(producer.try_send("rejected"), Error::Full(_));
    assert_eq!(fixture.broker.purge(fixture.get_dead_letter_queue())?, 200);
    producer.try_send("accepted")?;
    Ok(())
}

#[test]
fn full_dead_letter_queue_defers_move_until_it_has_capacity() {
    let settings = Broker::builder().policy("DLQ.work", Policy::new().max_messages(2));
    run_with_settings(settings, |fixture| {
        reject_messages(fixture, &["m1", "m2", "m3"])?;
        wait_until(|| count_dead_letters(fixture) >= 2);
        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["m1", "m2"]);
        assert_eq!(fixture.get_queue_stats().depth(), 1);
        assert_eq!(fixture.receive_all_texts(), [""; 0]);

        let session = fixture.create_session(AckMode::Auto);
        let consumer = session.create_consumer(fixture.get_dead_letter_queue())?;
        for expected in ["m1", "m2", "m3"] {
            assert_eq!(get_text(&*consumer.receive()?), expected);
        }
        fixture.wait_for_stats(|stats| stats.depth() == 0);
        Ok(())
    });
}

#[test]
fn dead_letter_above_memory_limit_of_its_queue_is_moved() {
    let settings = Broker::builder().policy("DLQ.work", Policy::new().memory_limit(MIB / 16));
    run_with_settings(settings, |fixture| {
        fixture.send_messages([create_message(100 * KIB)]);
        fixture.create_consumer(AckMode::Individual).receive()?.dead_letter("invalid")?;
        assert_eq!((count_dead_letters(fixture), fixture.get_queue_stats().depth()), (1, 0));
        Ok(())
    });
}

#[test]
fn transaction_with_output_is_rolled_back_if_its_rejection_cannot_be_stored() {
    let settings = Broker::builder().policy("DLQ.work", Policy::new().max_messages(1));
    run_on_disk(settings, |fixture| {
        reject_messages(fixture, &["m1"])?;
        fixture.send_messages(["m2"]);
        let (session, output) =
            (fixture.create_session(AckMode::Transacted), create_queue("output"));
        let consumer = session.create_consumer(&fixture.queue)?;
        let delivery = receive_expected(&consumer, "m2");
        session.send(&output, "result")?;
        delivery.dead_letter("invalid")?;
        assert_fails!(session.commit(), Error::Full(_));
        assert_eq!(fixture.broker.queue_stats(&output)?.depth(), 0);
        assert_eq!((count_dead_letters(fixture), fixture.get_queue_stats().depth()), (1, 1));
        Ok(())
    });
}

#[test]
fn expired_message_counts_as_blocked_while_dead_letter_queue_is_full() {
    let settings = Broker::builder().policy("DLQ.work", Policy::new().max_messages(2));
    run_with_settings(settings.policy("work", create_expiry_policy()), |fixture| {
        fixture.send_batch((0..5).map(|_| Message::empty().with_time_to_live(SECOND)));
        fixture.clock.advance(2 * SECOND);
        assert_eq!((count_dead_letters(fixture), fixture.get_queue_stats().blocked), (2, 3));
        Ok(())
    });
}

#[test]
fn dead_letter_queue_with_drop_oldest_retains_newest_dead_letters() {
    let policy = Policy::new().max_messages(2).when_full(WhenFull::DropOldest);
    run_with_settings(Broker::builder().policy("DLQ.>", policy), |fixture| {
        reject_messages(fixture, &["m1", "m2", "m3"])?;
        fixture.wait_for_stats(|stats| stats.depth() == 0);
        wait_until(|| count_dead_letters(fixture) >= 2);
        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["m2", "m3"]);
        Ok(())
    });
}

#[test]
fn redrive_of_stored_messages_above_queue_memory_limit_moves_all() {
    let policy = create_expiry_policy().memory_limit(MIB);
    run_on_disk(Broker::builder().policy("work", policy), |fixture| {
        for _ in 0..10 {
            fixture.send_batch((0..20).map(|_| create_message(16 * KIB).with_time_to_live(SECOND)));
        }
        fixture.clock.advance(2 * SECOND);
        wait_until(|| count_dead_letters(fixture) == 200);
        let redriven = fixture.broker.redrive(fixture.get_dead_letter_queue(), "")?;
        assert_eq!((redriven.moved, redriven.left), (200, 0));
        assert_eq!(fixture.get_queue_stats().ready, 200);
        Ok(())
    });
}
