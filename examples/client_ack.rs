//! Client acknowledgement: unacknowledged messages are redelivered, and one acknowledgement covers
//! the whole session.

mod common;

use std::sync::mpsc;

use common::wait_until_idle;
use nookmq::{AckMode, Broker, ConnectionFactory, Queue};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

const TEXTS: [&str; 4] = ["msg1", "msg2", "msg3", "msg4"];

fn main() -> Result {
    show_session_acknowledgement()?;
    println!();
    show_listener_alternation()
}

fn show_session_acknowledgement() -> Result {
    let broker = Broker::in_memory();
    let factory = ConnectionFactory::new(&broker);
    let queue = Queue::new("work")?;
    let producer = factory.create_session(AckMode::Auto)?.create_producer(&queue)?;
    for text in TEXTS {
        producer.send(text)?;
    }

    println!("A session receives four messages, and closes without acknowledging.");
    let first_session = factory.create_session(AckMode::Client)?;
    let consumer = first_session.create_consumer(&queue)?;
    for text in TEXTS {
        let delivery = consumer.receive()?;
        println!("  {text}: redelivered = {}", delivery.redelivered());
        assert_eq!((delivery.as_text(), delivery.redelivered()), (Some(text), false));
    }
    first_session.close()?;

    println!("The next session receives them again, marked as redelivered.");
    let second_session = factory.create_session(AckMode::Client)?;
    let consumer = second_session.create_consumer(&queue)?;
    let mut deliveries = Vec::new();
    for text in TEXTS {
        let delivery = consumer.receive()?;
        println!("  {text}: redelivered = {}", delivery.redelivered());
        assert_eq!((delivery.as_text(), delivery.redelivered()), (Some(text), true));
        deliveries.push(delivery);
    }

    println!("It acknowledges only msg1, and that settles all four.");
    deliveries[0].acknowledge()?;
    second_session.close()?;
    assert_eq!(broker.queue_stats(&queue)?.depth(), 0);
    Ok(())
}

fn show_listener_alternation() -> Result {
    let broker = Broker::in_memory();
    let factory = ConnectionFactory::new(&broker);
    let queue = Queue::new("work")?;
    let (result_sender, result_receiver) = mpsc::channel();

    println!("Two idle listeners alternate, since the longest waiter is woken first.");
    let mut listeners = Vec::new();
    for number in 1..=2 {
        let result_sender = result_sender.clone();
        let consumer = factory.create_session(AckMode::Client)?.create_consumer(&queue)?;
        listeners.push(consumer.listen(move |delivery| {
            delivery.acknowledge()?;
            Ok(result_sender.send((number, delivery.as_text().unwrap_or_default().to_owned()))?)
        })?);
        wait_until_idle(&broker, &queue, number)?;
    }

    let producer = factory.create_session(AckMode::Auto)?.create_producer(&queue)?;
    for (text, expected) in TEXTS.into_iter().zip([1, 2, 1, 2]) {
        producer.send(text)?;
        let (number, received) = result_receiver.recv()?;
        println!("  listener {number} received {received}");
        assert_eq!((number, received.as_str()), (expected, text));
        wait_until_idle(&broker, &queue, 2)?;
    }
    assert_eq!(broker.queue_stats(&queue)?.depth(), 0);
    Ok(())
}
