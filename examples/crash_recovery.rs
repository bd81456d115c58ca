//! A process sends three orders and crashes while it processes them. The next process recovers the
//! remaining orders.

use nookmq::{AckMode, Broker, ConnectionFactory, Message, Queue};
use std::error::Error;
use std::path::Path;
use std::process::{self, Command};
use std::{env, fs};

const CRASH_EXIT_CODE: i32 = 70;

fn main() -> Result<(), Box<dyn Error>> {
    if let Some(directory) = env::args_os().nth(1) {
        return process_orders_and_crash(directory.as_ref());
    }
    let directory = env::temp_dir().join(format!("nookmq-crash-recovery-{}", process::id()));
    let status = Command::new(env::current_exe()?).arg(&directory).status()?;
    assert_eq!(status.code(), Some(CRASH_EXIT_CODE));
    recover_orders(&directory)?;
    Ok(fs::remove_dir_all(directory)?)
}

fn process_orders_and_crash(directory: &Path) -> Result<(), Box<dyn Error>> {
    let broker = Broker::open(directory)?;
    let session = ConnectionFactory::new(&broker).create_session(AckMode::Transacted)?;
    let orders = Queue::new("orders")?;
    for order in ["order 1", "order 2", "order 3"] {
        session.send(&orders, Message::text(order))?;
    }
    session.commit()?;
    println!("sent three orders");

    let consumer = session.create_consumer(&orders)?;
    consumer.receive()?;
    session.commit()?;
    println!("finished order 1");

    consumer.receive()?;
    session.send(&orders, Message::text("never committed"))?;
    println!("crashing while processing order 2");
    // No destructor runs, so nothing is closed or flushed.
    process::exit(CRASH_EXIT_CODE)
}

fn recover_orders(directory: &Path) -> Result<(), Box<dyn Error>> {
    let broker = Broker::open(directory)?;
    let session = ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
    let consumer = session.create_consumer(Queue::new("orders")?)?;
    for (order, count) in [("order 2", 2), ("order 3", 1)] {
        let delivery = consumer.try_receive()?.ok_or("an order is missing")?;
        assert_eq!((delivery.as_text(), delivery.delivery_count()), (Some(order), count));
        println!("after reopening: {order}, delivery {count}");
    }
    assert!(consumer.try_receive()?.is_none());
    Ok(broker.close()?)
}
