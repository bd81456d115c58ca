//! Moves between queues on a full file system.

use std::thread;
use std::time::{Duration, Instant};

use super::{create_queue, create_session, drain_queue, open_broker};
use crate::store::SimulatedDisk;
use crate::{AckMode, Broker, Error, ManualClock, OnExpiry, Policy, Result, StoreError};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn full_file_system_expires_redrives_reopens_and_drains() -> Result<()> {
    for message_size in [100, 16 << 10] {
        let (disk, clock) = (SimulatedDisk::new(), ManualClock::new());
        disk.set_capacity(Some(if message_size == 100 { 1 << 20 } else { 4 << 20 }));
        let (queue, dead_letter_queue) = (create_queue("q"), create_queue("DLQ.q"));
        let policy = Policy::new().on_expiry(OnExpiry::MoveTo(dead_letter_queue.clone()));
        let settings = Broker::builder().segment_size(64 << 10).clock(&clock).policy("q", policy);
        let broker = open_broker(settings.clone(), &disk)?;
        let producer = create_session(&broker, AckMode::Auto)?
            .create_producer(&queue)?
            .with_time_to_live(Duration::from_secs(1));
        let mut texts = Vec::new();
        let error = loop {
            let text = format!("{:0message_size$}", texts.len());
            match producer.try_send(text.as_str()) {
                Ok(_) => texts.push(text),
                Err(error) => break Error::from(error),
            }
        };
        assert!(matches!(error, Error::Store(StoreError::DiskFull { .. })), "{error:?}");
        let count = texts.len() as u64;

        clock.advance(Duration::from_secs(2));
        let count_dead_letters =
            |broker: &Broker| broker.queue_stats(&dead_letter_queue).unwrap().depth();
        // A move may have to wait until the store has reclaimed space.
        let deadline = Instant::now() + TEST_TIMEOUT;
        while broker.queue_stats(&queue)?.depth() > 0 {
            assert!(Instant::now() < deadline, "moved {} of {count}", count_dead_letters(&broker));
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(count_dead_letters(&broker), count);
        broker.close()?;

        let broker = open_broker(settings.clone(), &disk)?;
        assert_eq!(count_dead_letters(&broker), count, "message_size {message_size}");
        let redriven = broker.redrive(&dead_letter_queue, "")?;
        assert!(redriven.moved > 0 && redriven.moved + redriven.left == count, "{redriven:?}");
        broker.close()?;

        // Draining frees the space for the dead letters that did not fit.
        let broker = open_broker(settings, &disk)?;
        let mut drained_texts = drain_queue(&broker, "q");
        while count_dead_letters(&broker) > 0 {
            assert!(Instant::now() < deadline, "drained {} of {count}", drained_texts.len());
            broker.redrive(&dead_letter_queue, "")?;
            drained_texts.extend(drain_queue(&broker, "q"));
        }
        assert!(drained_texts == texts, "the drained messages differ");
        create_session(&broker, AckMode::Auto)?.send(&queue, "accepted")?;
        broker.close()?;
    }
    Ok(())
}
