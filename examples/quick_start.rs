//! A transaction from send to commit, including one rollback.

use nookmq::{AckMode, Broker, ConnectionFactory, Message, Queue};
use std::time::Duration;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::in_memory(); // or Broker::open("data")?
    let factory = ConnectionFactory::new(&broker); // or ConnectionFactory::from_url("amqp://host")?
    let connection = factory.create_connection()?;
    connection.start()?;
    let session = connection.create_session(AckMode::Transacted)?;

    let orders = Queue::new("orders")?; // or Topic::new("prices.eu")?
    let producer = session.create_producer(&orders)?;
    let consumer = session.create_consumer(&orders)?;

    producer.send(Message::text("order 1").with_property("tier", "vip").with_priority(7))?;
    assert!(consumer.try_receive()?.is_none());
    session.commit()?;

    let delivery = consumer.receive()?;
    assert_eq!(delivery.as_text(), Some("order 1"));
    session.rollback()?;

    let again = consumer.receive_timeout(Duration::from_secs(1))?.expect("rolled back");
    assert!(again.redelivered());
    assert_eq!(again.delivery_count(), 2);
    session.commit()?;
    println!("order 1 was rolled back, delivered again and committed");
    Ok(())
}
