//! Eight threads share one requestor, and each receives the reply to its own request.

use std::error::Error;
use std::thread;
use std::time::Duration;

use nookmq::{ConnectionFactory, Outcome, Queue};

const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn Error>> {
    let factory = ConnectionFactory::from_url("mem://")?;
    let squares = Queue::new("squares")?;
    let requestor = factory.create_requestor(&squares)?;

    // The queue has no consumer yet, so this request times out and its late reply is discarded.
    let timed_out_request = requestor.request("99", Duration::from_millis(10));
    assert!(matches!(timed_out_request, Err(nookmq::Error::TimedOut(_))));

    let servers = factory.workers(&squares).concurrency(2).start(|request| {
        let number: u64 = request.as_text().unwrap_or_default().parse()?;
        request.reply((number * number).to_string())?;
        Ok(Outcome::Done)
    })?;

    let clients = (1..=8u64).map(|number| {
        let requestor = requestor.clone();
        (number, thread::spawn(move || requestor.request(number.to_string(), TIMEOUT)))
    });
    for (number, client) in clients.collect::<Vec<_>>() {
        let reply = client.join().expect("the client does not panic")?;
        let square = reply.as_text().unwrap_or_default();
        assert_eq!(square.parse(), Ok(number * number));
        println!("{number} squared is {square}");
    }
    servers.drain(TIMEOUT)?;
    Ok(())
}
