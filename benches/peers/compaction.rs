//! The send rate under the maximum compaction load.

use crate::common::isolation::create_temp_directory;
use crate::common::measurements::{Measurements, Stopwatch};
use crate::common::sequence::{BODY_BYTES, SequenceText};
use nookmq::{AckMode, Broker, ConnectionFactory, Message, Queue};
use std::fs;
use std::path::Path;

const BULK_BODY_BYTES: usize = 4 << 10;

/// Purges three in four of `backlog` messages, so that every segment has live entries to copy. One
/// producer then sends until a third of the store's size has been reclaimed.
pub fn measure_send_during_compaction(backlog: u64) -> Measurements {
    let directory = create_temp_directory();
    let broker = Broker::open(&directory).unwrap();
    let factory = ConnectionFactory::new(&broker);
    let [retained, purged, measured] =
        ["retained", "purged", "measured"].map(|q| Queue::new(q).unwrap());
    let session = factory.create_session(AckMode::Transacted).unwrap();
    for sent in 1..=backlog {
        let queue = if sent % 4 == 0 { &retained } else { &purged };
        session.send(queue, Message::bytes(&[7; BULK_BODY_BYTES][..])).unwrap();
        if sent % 32 == 0 {
            session.commit().unwrap();
        }
    }
    let initial_bytes = get_directory_size(directory.path());
    let session = factory.create_session(AckMode::Auto).unwrap();
    let (producer, mut sequence_text) =
        (session.create_producer(&measured).unwrap(), SequenceText::new(BODY_BYTES));
    broker.purge(&purged).unwrap();

    let (stopwatch, mut sent) = (Stopwatch::start(), 0);
    while sent % 200 != 0 || get_directory_size(directory.path()) > initial_bytes / 3 * 2 {
        producer
            .send(Message::text(sequence_text.format_text(sent)).with_property("colour", "blue"))
            .unwrap();
        sent += 1;
    }
    let measurements = stopwatch.get_throughput(sent);
    assert!(sent > 0, "compaction was over before the first send");
    assert_eq!(broker.queue_stats(&measured).unwrap().depth(), sent);
    assert_eq!(broker.queue_stats(&retained).unwrap().depth(), backlog / 4);
    measurements
}

fn get_directory_size(directory: &Path) -> u64 {
    let files = fs::read_dir(directory).unwrap();
    files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum()
}
