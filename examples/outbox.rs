//! A device records readings on its own disk, and a forwarder sends them to a remote broker
//! whenever that broker is reachable.
//!
//! ```text
//! cargo run --features amqp --example outbox -- DIRECTORY URL QUEUE COUNT
//! ```
//!
//! Stop the broker, or kill this program and run it again: it resumes where it stopped. At the
//! end it checks that the remote queue has each reading once, in order.

use std::error::Error;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use nookmq::{AckMode, Broker, ConnectionFactory, Forwarder, Message, Queue};

type ExampleResult<T = ()> = Result<T, Box<dyn Error>>;

const READING_INTERVAL: Duration = Duration::from_millis(2);

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match &arguments[..] {
        [directory, url, queue, count] => run_device(directory, url, queue, count),
        _ => Err("usage: outbox DIRECTORY URL QUEUE COUNT".into()),
    };
    result.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run_device(directory: &str, url: &str, queue: &str, count: &str) -> ExampleResult {
    let count: i64 =
        count.parse().map_err(|_| format!("COUNT must be an integer, got {count:?}"))?;
    let (remote, readings) = (ConnectionFactory::from_url(url)?, Queue::new(queue)?);
    let broker = Broker::open(directory)?;
    let (local, outbox) = (ConnectionFactory::new(&broker), Queue::new("outbox")?);

    let forwarder = Forwarder::builder(&local, &outbox, &remote, &readings)
        .on_error(|error| println!("forwarding failed, will retry: {error}"))
        .start()?;
    record_readings(&local, &outbox, count)?;
    loop {
        let outbox_stats = broker.queue_stats(&outbox)?;
        if outbox_stats.ready + outbox_stats.in_flight == 0 {
            break;
        }
        sleep(Duration::from_millis(50));
    }
    forwarder.stop();

    let mut received_readings = Vec::new();
    for message in remote.create_session(AckMode::Auto)?.create_browser(&readings)? {
        received_readings.extend(message?.property_as::<i64>("reading")?);
    }
    assert_eq!(received_readings, Vec::from_iter(1..=count));
    println!("all {count} readings arrived, once each");
    Ok(broker.close()?)
}

/// The number of the last reading is stored as a message, and replaced in the transaction that
/// records the next reading. A crash therefore never skips or duplicates a reading.
fn record_readings(local: &ConnectionFactory, outbox: &Queue, count: i64) -> ExampleResult {
    let session = local.create_session(AckMode::Transacted)?;
    let progress = Queue::new("progress")?;
    let last_reading = session.create_consumer(&progress)?;
    let last = match session.create_browser(&progress)?.next().transpose()? {
        Some(message) => message.property_as("reading")?.unwrap_or(0),
        None => 0,
    };
    for number in last + 1..=count {
        if number > 1 {
            last_reading.receive()?;
        }
        session.send(outbox, Message::text("21.5 °C").with_property("reading", number))?;
        session.send(&progress, Message::empty().with_property("reading", number))?;
        session.commit()?;
        println!("recorded {number}");
        sleep(READING_INTERVAL);
    }
    Ok(())
}
