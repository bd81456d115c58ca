//! Tests against real brokers and a Java JMS client. They are ignored by default, and `interop/run`
//! runs them. The tests against a scripted peer always run.

mod cluster;
mod delivery;
mod failover;
mod faulty_peers;
mod forwarding;
mod handlers;
mod java;
mod jvm;
mod proxy;
mod rejections;
mod service;
mod subscriptions;

use std::sync::LazyLock;
use std::time::Duration;

use jvm::{BrokerProcess, find_free_port, get_build_output};
use nookmq::{AckMode, ConnectionFactory, Consumer, Delivery, Queue, Session};

/// Long enough for a machine that is starting several JVMs.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

const NO_MESSAGES: [u32; 0] = [];

static TLS_PORT: LazyLock<u16> = LazyLock::new(find_free_port);

static ARTEMIS: LazyLock<BrokerProcess> = LazyLock::new(|| {
    let keystore = format!("keystore={}", get_build_output("localhost.p12").display());
    BrokerProcess::spawn(
        "artemis",
        find_free_port(),
        &[format!("tls-port={}", *TLS_PORT), keystore, "rejecter=true".to_owned()],
    )
    .wait_until_ready()
});

static CLASSIC: LazyLock<BrokerProcess> =
    LazyLock::new(|| BrokerProcess::spawn("classic", find_free_port(), &[]).wait_until_ready());

fn create_session(url: &str, mode: AckMode) -> Session {
    ConnectionFactory::from_url(url).unwrap().create_session(mode).unwrap()
}

fn create_unique_queue() -> Queue {
    Queue::new(format!("q{:x}", fastrand::u64(..))).unwrap()
}

/// Creates a queue with one text message for each of `numbers`.
fn create_filled_queue(url: &str, numbers: std::ops::Range<u32>) -> Queue {
    let (queue, sender) = (create_unique_queue(), create_session(url, AckMode::Transacted));
    for number in numbers {
        sender.send(&queue, number.to_string()).unwrap();
    }
    sender.commit().unwrap();
    queue
}

fn receive_message(consumer: &Consumer) -> Delivery {
    consumer.receive_timeout(TEST_TIMEOUT).unwrap().expect("receive timed out")
}

fn parse_number(message: &nookmq::Message) -> u32 {
    message.as_text().unwrap().parse().unwrap()
}

fn browse_numbers(url: &str, queue: &Queue) -> Vec<u32> {
    let browser = create_session(url, AckMode::Auto).create_browser(queue).unwrap();
    browser.map(|message| parse_number(&message.unwrap())).collect()
}
