//! Transactions: sends become visible at commit, a rollback redelivers, and only a commit settles.

use nookmq::{AckMode, Broker, ConnectionFactory, Consumer, Delivery, Message, Queue};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::in_memory();
    let factory = ConnectionFactory::new(&broker);
    let orders = Queue::new("orders")?;
    let producer_session = factory.create_session(AckMode::Transacted)?;
    let consumer_session = factory.create_session(AckMode::Transacted)?;
    let producer = producer_session.create_producer(&orders)?;
    let consumer = consumer_session.create_consumer(&orders)?;

    println!("Three messages are sent in a transaction. No consumer can receive them yet.");
    for number in 1..=3 {
        producer.send(Message::text(format!("order {number}")).with_property("tier", "vip"))?;
    }
    assert!(consumer.try_receive()?.is_none());

    println!("The sender commits, and all three appear.");
    producer_session.commit()?;
    receive_orders(&consumer, 1)?;

    println!("The receiver rolls back, and they are redelivered in the same order.");
    consumer_session.rollback()?;
    let deliveries = receive_orders(&consumer, 2)?;

    println!("It acknowledges them and closes without a commit. That settles nothing.");
    deliveries.iter().try_for_each(Delivery::acknowledge)?;
    consumer_session.close()?;
    assert_eq!(broker.queue_stats(&orders)?.depth(), 3);

    println!("After a second failure redelivery is delayed. Then another session receives them.");
    let consumer_session = factory.create_session(AckMode::Transacted)?;
    receive_orders(&consumer_session.create_consumer(&orders)?, 3)?;

    println!("It commits, and the queue is empty.");
    consumer_session.commit()?;
    assert_eq!(broker.queue_stats(&orders)?.depth(), 0);
    Ok(())
}

fn receive_orders(consumer: &Consumer, attempt: u32) -> nookmq::Result<Vec<Delivery>> {
    let receive = |number| {
        let delivery = consumer.receive()?;
        let text = delivery.as_text().unwrap_or_default();
        let tier = delivery.property("tier").expect("every order has a tier");
        println!("  {text}: tier {tier}, delivery {}", delivery.delivery_count());

        assert_eq!(text, format!("order {number}"));
        assert_eq!(tier.as_str(), Some("vip"));
        assert_eq!(delivery.delivery_count(), attempt);
        assert_eq!(delivery.redelivered(), attempt > 1);
        Ok(delivery)
    };
    (1..=3).map(receive).collect()
}
