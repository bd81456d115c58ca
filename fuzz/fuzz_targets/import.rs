#![no_main]

use std::time::{Duration, UNIX_EPOCH};

use libfuzzer_sys::fuzz_target;
use nookmq::{AckMode, Broker, ConnectionFactory, ManualClock, QueueName};

fn export_to_string(broker: &Broker) -> String {
    let mut lines = Vec::new();
    broker.export(&mut lines).unwrap();
    String::from_utf8(lines).unwrap()
}

fuzz_target!(|input: &[u8]| {
    let clock = ManualClock::new();
    clock.set(UNIX_EPOCH + Duration::from_millis(1_800_000_000_000));
    let new_broker = || Broker::builder().clock(&clock).in_memory().unwrap();

    let first = new_broker();
    let imported = first.import(input).unwrap_or_else(|error| {
        assert!(!error.to_string().contains(char::is_control));
        error.imported
    });
    assert_eq!(first.stats().unwrap().counts.sent, imported.messages);

    let (exported, second) = (export_to_string(&first), new_broker());
    assert!(!exported.contains(|character: char| character.is_control() && character != '\n'));
    second.import(exported.as_bytes()).unwrap();
    assert_eq!(export_to_string(&second), exported);

    let session = ConnectionFactory::new(&second).create_session(AckMode::Transacted).unwrap();
    for stats in second.stats().unwrap().queues {
        if let QueueName::Queue(queue) = stats.name {
            let consumer = session.create_consumer(queue).unwrap();
            let received = std::iter::from_fn(|| consumer.try_receive().unwrap()).count();
            assert!(received as u64 >= stats.ready);
        }
    }
    session.rollback().unwrap();
    clock.advance(Duration::MAX);
});
