//! Tests of the public API on the simulated disk.

mod disk_faults;
mod full_disk;
mod power_loss;
mod read_failures;
mod recovery;

use crate::store::SimulatedDisk;
use crate::{AckMode, Broker, BrokerSettings, ConnectionFactory, Message, Queue, Result, Session};
use std::sync::Arc;

fn open_broker(settings: BrokerSettings, disk: &SimulatedDisk) -> Result<Broker> {
    settings.open_on_disk(Arc::new(disk.clone()))
}

fn create_session(broker: &Broker, mode: AckMode) -> Result<Session> {
    ConnectionFactory::new(broker).create_session(mode)
}

fn create_queue(name: &str) -> Queue {
    Queue::new(name).unwrap()
}

fn send_texts(broker: &Broker, name: &str, texts: &[&str]) {
    let session = create_session(broker, AckMode::Auto).unwrap();
    texts
        .iter()
        .for_each(|text| _ = session.send(create_queue(name), Message::text(*text)).unwrap());
}

fn drain_queue(broker: &Broker, name: &str) -> Vec<String> {
    let consumer =
        create_session(broker, AckMode::Auto).unwrap().create_consumer(create_queue(name)).unwrap();
    let received = std::iter::from_fn(|| consumer.try_receive().unwrap());
    received.map(|delivery| delivery.as_text().unwrap().to_owned()).collect()
}

/// Returns a copy of `disk` with one bit flipped in the first occurrence of `text` in the log.
fn clone_with_corruption(disk: &SimulatedDisk, text: &str) -> SimulatedDisk {
    let mut files = disk.snapshot_files();
    let log = files.get_mut("0000000000000000.journal").unwrap();
    let index = log.windows(text.len()).position(|found| found == text.as_bytes()).unwrap();
    log[index] ^= 1;
    SimulatedDisk::with_files(files)
}
