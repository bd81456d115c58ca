//! Features for an application's own tests: the manual clock and forced redelivery.

use std::collections::HashSet;
use std::time::Duration;

use nookmq::{AckMode, Broker, ConnectionFactory, ManualClock, Message, Policy, Queue};

use crate::common::*;

#[test]
fn manual_clock_delivers_delayed_message_after_exactly_24_hours() -> TestResult {
    let clock = ManualClock::new();
    let broker = Broker::builder().clock(&clock).in_memory()?;
    let session = ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
    let reminders = Queue::new("reminders")?;
    let consumer = session.create_consumer(&reminders)?;
    let day = Duration::from_secs(24 * 60 * 60);

    session.send(&reminders, Message::text("renew").with_delay(day))?;
    clock.advance(day - Duration::from_millis(1));
    assert!(consumer.try_receive()?.is_none());
    clock.advance(Duration::from_millis(1));
    assert_eq!(consumer.receive()?.as_text(), Some("renew"));
    Ok(())
}

#[test]
fn force_redelivery_delivers_each_message_twice_in_all_modes() {
    run_with_policy(Policy::new().force_redelivery(true), |fixture| {
        for mode in ACK_MODES {
            fixture.send_messages([
                create_unit_message("A1"),
                create_unit_message("A2"),
                Message::text("ordinary"),
            ]);
            let (consumer, mut deliveries, mut ids) =
                (fixture.create_consumer(mode), Vec::new(), HashSet::new());
            while let Some(delivery) = consumer.try_receive()? {
                deliveries.push(format!("{}#{}", get_text(&delivery), delivery.delivery_count()));
                ids.insert(delivery.id());
                delivery.acknowledge()?;
                if mode == AckMode::Transacted {
                    consumer.session().commit()?;
                }
            }
            assert_eq!(
                deliveries,
                ["A1#1", "A1#2", "A2#1", "A2#2", "ordinary#1", "ordinary#2"],
                "{mode:?}"
            );
            assert_eq!((ids.len(), fixture.get_queue_stats().depth()), (3, 0));
        }
        Ok(())
    });
}
