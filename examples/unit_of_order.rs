//! Unit-of-Order: two client-acknowledge listeners on one queue, without a unit and then with one.
//!
//! A listener acknowledges only when it receives "quit". Until then its messages are in flight, so
//! it also owns their unit.

mod common;

use std::sync::mpsc;

use common::wait_until_idle;
use nookmq::{AckMode, Broker, ConnectionFactory, FactorySettings, Queue};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The result of sending msg1 to msg4 and "quit".
struct RunResult {
    /// The listener that received each message.
    receivers: Vec<u64>,
    /// The `JMS_BEA_UnitOfOrder` property of each message.
    units: Vec<Option<String>>,
    unacknowledged: u64,
}

fn main() -> Result<()> {
    println!(
        "Without a unit the listeners split the messages, and \"quit\" settles only one listener's messages."
    );
    let split = run_listeners(FactorySettings::new())?;
    assert_eq!(split.receivers, [1, 2, 1, 2, 1]);
    assert!(split.units.iter().all(Option::is_none));
    assert_eq!(split.unacknowledged, 2);

    println!("\nWith the factory's default unit, one listener receives every message.");
    let ordered = run_listeners(FactorySettings::new().unit_of_order("uoo-test"))?;
    assert_eq!(ordered.receivers, [1, 1, 1, 1, 1]);
    assert!(ordered.units.iter().all(|unit| unit.as_deref() == Some("uoo-test")));
    assert_eq!(ordered.unacknowledged, 0);
    Ok(())
}

fn run_listeners(settings: FactorySettings) -> Result<RunResult> {
    let broker = Broker::in_memory();
    let factory = ConnectionFactory::new(&broker).with_settings(settings);
    let queue = Queue::new("work")?;
    let (result_sender, result_receiver) = mpsc::channel();

    let mut listeners = Vec::new();
    for number in 1..=2 {
        let result_sender = result_sender.clone();
        let consumer = factory.create_session(AckMode::Client)?.create_consumer(&queue)?;
        listeners.push(consumer.listen(move |delivery| {
            if delivery.as_text() == Some("quit") {
                delivery.acknowledge()?;
            }
            Ok(result_sender.send((number, delivery.message().clone()))?)
        })?);
        wait_until_idle(&broker, &queue, number)?;
    }

    let producer = factory.create_session(AckMode::Auto)?.create_producer(&queue)?;
    let (mut receivers, mut units) = (Vec::new(), Vec::new());
    for text in ["msg1", "msg2", "msg3", "msg4", "quit"] {
        producer.send(text)?;
        let (number, message) = result_receiver.recv()?;
        assert_eq!(message.as_text(), Some(text));
        let unit = message.property_as::<String>("JMS_BEA_UnitOfOrder")?;
        match &unit {
            Some(unit) => {
                println!("  listener {number} received {text}, JMS_BEA_UnitOfOrder = {unit}")
            }
            None => println!("  listener {number} received {text}"),
        }
        receivers.push(number);
        units.push(unit);
        wait_until_idle(&broker, &queue, 2)?;
    }

    let stats = broker.queue_stats(&queue)?;
    println!(
        "  {queue}: {} sent, {} acknowledged, {} still in flight",
        stats.counts.sent, stats.counts.acknowledged, stats.in_flight
    );
    Ok(RunResult { receivers, units, unacknowledged: stats.in_flight })
}
