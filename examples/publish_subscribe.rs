//! Publish/subscribe: every subscriber receives a copy, and a durable subscription retains messages
//! while its consumer is disconnected.

use nookmq::{AckMode, Broker, ConnectionFactory, Consumer, Topic};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let factory = ConnectionFactory::new(&Broker::in_memory());
    let publisher = factory.create_session(AckMode::Auto)?;
    let (eu, us) = (Topic::new("prices.eu")?, Topic::new("prices.us")?);
    let all_prices = Topic::new("prices.>")?;

    let open_ticker = || factory.create_session(AckMode::Auto)?.create_consumer(&eu);
    let open_audit = || {
        // The client id and the subscription name identify a durable subscription.
        let connection = factory.create_connection_with_client_id("audit")?;
        connection.start()?;
        let session = connection.create_session(AckMode::Auto)?;
        session.consumer(&all_prices).durable("all-prices").create()
    };

    println!("A ticker follows prices.eu, and a durable audit follows prices.>");
    let (ticker, audit) = (open_ticker()?, open_audit()?);
    publisher.send(&eu, "EUR 100")?;
    publisher.send(&us, "USD 110")?;
    assert_eq!(receive_prices("ticker", &ticker)?, ["EUR 100"]);
    assert_eq!(receive_prices("audit", &audit)?, ["EUR 100", "USD 110"]);

    println!("Both disconnect, and two more prices are published.");
    drop((ticker, audit));
    publisher.send(&eu, "EUR 101")?;
    publisher.send(&us, "USD 111")?;

    println!("Both reconnect. Only the durable subscription has retained those prices.");
    let (ticker, audit) = (open_ticker()?, open_audit()?);
    assert!(receive_prices("ticker", &ticker)?.is_empty());
    assert_eq!(receive_prices("audit", &audit)?, ["EUR 101", "USD 111"]);

    println!("The audit unsubscribes, so no more messages are retained for it.");
    audit.close()?;
    audit.session().unsubscribe("all-prices")?;
    drop(audit);
    publisher.send(&eu, "EUR 102")?;
    assert_eq!(receive_prices("ticker", &ticker)?, ["EUR 102"]);
    assert!(receive_prices("audit", &open_audit()?)?.is_empty());
    Ok(())
}

/// Receives all available messages and returns their text.
fn receive_prices(name: &str, consumer: &Consumer) -> nookmq::Result<Vec<String>> {
    let mut prices = Vec::new();
    while let Some(delivery) = consumer.try_receive()? {
        prices.extend(delivery.as_text().map(str::to_owned));
    }
    println!("  {name}: {prices:?}");
    Ok(prices)
}
