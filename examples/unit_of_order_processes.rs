//! Unit-of-Order across processes: a server, a producer and two consumers of one queue, without a
//! unit and then with one.
//!
//! This process is the server, and starts itself again for each client. The consumers do not
//! acknowledge, so their messages stay in flight, and the first one to receive a unit owns it.

mod common;

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use common::wait_until_idle;
use nookmq::{AckMode, Broker, ConnectionFactory, FactorySettings, Queue, Server};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const QUEUE: &str = "work";
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => run_tutorial(),
        ["consumer", url] => run_consumer(url),
        ["producer", url] => run_producer(url, FactorySettings::new()),
        ["producer", url, unit] => run_producer(url, FactorySettings::new().unit_of_order(unit)),
        _ => Err(format!("expected no arguments, got {arguments:?}").into()),
    }
}

fn run_tutorial() -> Result<()> {
    println!("Without a unit the consumers split the messages.");
    assert_eq!(run_server(None)?, [["msg1", "msg3"], ["msg2", "msg4"]]);

    println!("\nWith the factory's default unit, one consumer receives every message, in order.");
    let [first_texts, second_texts] = run_server(Some("uoo-test"))?;
    assert_eq!(first_texts, ["msg1", "msg2", "msg3", "msg4"]);
    assert!(second_texts.is_empty());
    Ok(())
}

/// Sends each line of standard input as a message.
fn run_producer(url: &str, settings: FactorySettings) -> Result<()> {
    let factory = ConnectionFactory::from_url(url)?.with_settings(settings);
    let producer = factory.create_session(AckMode::Auto)?.create_producer(Queue::new(QUEUE)?)?;
    for line in io::stdin().lines() {
        producer.send(line?)?;
    }
    Ok(())
}

/// Prints the text of each message, until standard input is closed.
fn run_consumer(url: &str) -> Result<()> {
    let session = ConnectionFactory::from_url(url)?.create_session(AckMode::Client)?;
    let _listener = session.create_consumer(Queue::new(QUEUE)?)?.listen(|delivery| {
        println!("{}", delivery.as_text().unwrap_or_default());
        Ok(())
    })?;
    io::read_to_string(io::stdin())?;
    Ok(())
}

/// Returns the texts that each consumer has received. `unit` is the producer's default unit.
fn run_server(unit: Option<&str>) -> Result<[Vec<String>; 2]> {
    let broker = Broker::in_memory();
    let server = Server::builder(&broker).listen("amqp://127.0.0.1:0").allow_anonymous().start()?;
    let queue = Queue::new(QUEUE)?;
    // An open producer creates the queue, whose statistics show when a consumer is waiting.
    let session = ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
    let _local_producer = session.create_producer(&queue)?;
    let (text_sender, text_receiver) = mpsc::channel();

    let mut clients = Vec::new();
    for index in 0..2 {
        let mut consumer = start_client(["consumer", server.url()])?;
        let output = BufReader::new(consumer.stdout.take().ok_or("stdout is not a pipe")?);
        let text_sender = text_sender.clone();
        thread::spawn(move || output.lines().try_for_each(|text| text_sender.send((index, text))));
        clients.push(consumer);
        wait_until_idle(&broker, &queue, clients.len() as u64)?;
    }

    let mut producer = start_client(["producer", server.url()].into_iter().chain(unit))?;
    let producer_input = producer.stdin.as_mut().ok_or("stdin is not a pipe")?;
    let mut texts = [Vec::new(), Vec::new()];
    for number in 1..=4 {
        writeln!(producer_input, "msg{number}")?;
        let (index, text) = text_receiver.recv_timeout(RECEIVE_TIMEOUT)?;
        let text = text?;
        println!("  consumer {} (process {}) received {text}", index + 1, clients[index].id());
        texts[index].push(text);
        wait_until_idle(&broker, &queue, 2)?;
    }

    // `wait` closes the client's standard input, which makes the client exit.
    clients.push(producer);
    for client in &mut clients {
        let status = client.wait()?;
        assert!(status.success(), "a client failed with {status}");
    }
    Ok(texts)
}

fn start_client<'a>(arguments: impl IntoIterator<Item = &'a str>) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
}
