//! Consumes orders, prices them and produces invoices, each in one transaction.
//!
//! Four workers share the queue, and each customer's orders are still invoiced in order. One order
//! fails on its first attempt, one has no price, and one message is not a valid order.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Duration;

use nookmq::{AckMode, Broker, ConnectionFactory, HandlerError, Job, Message, Outcome, Queue};
use serde::{Deserialize, Serialize};

const CUSTOMERS: [&str; 3] = ["north", "south", "east"];
const ORDERS_PER_CUSTOMER: u32 = 20;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Order {
    customer: String,
    number: u32,
    item: String,
}

#[derive(Serialize, Deserialize)]
struct Invoice {
    customer: String,
    order: u32,
    cents: u32,
}

fn create_invoice(job: &Job<Order>, invoices: &Queue) -> Result<Outcome, HandlerError> {
    let order = job.value();
    let cents = match order.item.as_str() {
        "tea" => 450,
        other => return Ok(Outcome::DeadLetter(format!("no price for {other}"))),
    };
    let invoice = Invoice { customer: order.customer.clone(), order: order.number, cents };
    job.send(invoices, Message::json(&invoice)?.with_unit_of_order(&order.customer))?;

    // An error after the send rolls back the invoice, so the retry does not bill twice.
    if order.number == 7 && !job.redelivered() {
        return Err("the billing system is busy".into());
    }
    Ok(Outcome::Done)
}

fn main() -> Result<(), Box<dyn Error>> {
    let broker = Broker::in_memory();
    let factory = ConnectionFactory::new(&broker);
    let (orders, invoices) = (Queue::new("orders")?, Queue::new("invoices")?);
    let session = factory.create_session(AckMode::Auto)?;

    let order_producer = session
        .create_producer(&orders)?
        .typed::<Order>()
        .with_headers(|order, message| message.with_unit_of_order(&order.customer));
    session.send(&orders, Message::text("<order/>").with_unit_of_order("north"))?;
    order_producer.send(&Order {
        customer: "south".into(),
        number: 0,
        item: "unlisted item".into(),
    })?;
    for number in 1..=ORDERS_PER_CUSTOMER {
        for customer in CUSTOMERS {
            order_producer.send(&Order {
                customer: customer.into(),
                number,
                item: "tea".into(),
            })?;
        }
    }

    let invoice_consumer = session.create_consumer(&invoices)?.typed::<Invoice>();
    let pool = factory
        .workers(&orders)
        .typed::<Order>()
        .concurrency(4)
        .transacted()
        .on_error(|error| println!("will retry: {error}"))
        .start(move |job| create_invoice(&job, &invoices))?;

    let mut invoiced = BTreeMap::<String, Vec<u32>>::new();
    for _ in 0..CUSTOMERS.len() as u32 * ORDERS_PER_CUSTOMER {
        let invoice =
            invoice_consumer.receive_timeout(TIMEOUT)?.ok_or("an invoice is missing")?.into_value();
        invoiced.entry(invoice.customer).or_default().push(invoice.order);
    }
    pool.drain(TIMEOUT)?;

    for (customer, numbers) in &invoiced {
        assert_eq!(
            *numbers,
            Vec::from_iter(1..=ORDERS_PER_CUSTOMER),
            "{customer} is billed once each, in order"
        );
        println!("{customer}: {} invoices, in order", numbers.len());
    }
    assert!(invoice_consumer.try_receive()?.is_none());
    assert_eq!(broker.queue_stats(&orders)?.depth(), 0);

    let dead_letters: Vec<Message> =
        broker.browse(&Queue::new("DLQ.orders")?, "")?.collect::<Result<_, _>>()?;
    for info in dead_letters.iter().filter_map(Message::dead_letter_info) {
        assert_eq!(info.deliveries, 1, "an invalid order is not retried");
        println!("dead letter: {}", info.cause);
    }
    assert_eq!(dead_letters.len(), 2);
    Ok(())
}
