//! Delays and retries that are not a whole number of milliseconds.

use std::time::Duration;

use nookmq::{AckMode, Broker, ConnectionFactory, ManualClock, Message, Queue};

const DELAY: Duration = Duration::from_micros(16_667);
const NANOSECOND: Duration = Duration::from_nanos(1);

#[test]
fn submillisecond_delay_and_retry_end_exactly() -> nookmq::Result<()> {
    let clock = ManualClock::new();
    let broker = Broker::builder().clock(&clock).in_memory()?;
    let session = ConnectionFactory::new(&broker).create_session(AckMode::Individual)?;
    let queue = Queue::new("frames")?;
    let consumer = session.create_consumer(&queue)?;
    let receive_after_delay = || {
        clock.advance(DELAY - NANOSECOND);
        assert!(consumer.try_receive().unwrap().is_none());
        clock.advance(NANOSECOND);
        consumer.try_receive().unwrap().expect("the delay has elapsed")
    };

    session.send(&queue, Message::empty().with_delay(DELAY))?;
    receive_after_delay().retry_after(DELAY)?;
    receive_after_delay().acknowledge()?;
    session.create_producer(&queue)?.with_delay(DELAY).send(Message::empty())?;
    receive_after_delay().acknowledge()
}
