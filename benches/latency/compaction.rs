//! Generates compaction load during a measurement.

use crate::common::isolation::create_temp_directory;
use crate::common::measurements::Measurements;
use nookmq::{AckMode, Broker, ConnectionFactory, Message, Queue};
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

const BODY_BYTES: usize = 16 << 10;
/// With `COMMIT_INTERVAL` between commits, this batch size gives about 50 MB/s.
const BATCH_SIZE: usize = 16;
const COMMIT_INTERVAL: Duration = Duration::from_millis(4);
/// Makes the journal mostly dead records, so that compaction is running when the measurement
/// starts.
const WARM_UP_BYTES: u64 = 256 << 20;

/// Returns the queue whose messages are never consumed.
pub fn create_retained_queue() -> Queue {
    Queue::new("retained").unwrap()
}

/// Runs `measure` while bulk traffic passes through the same store.
///
/// With `retain_live_entries`, one message in 17 stays queued, so compaction must copy live entries
/// from every segment. Otherwise old segments are deleted without copying.
pub fn measure_with_bulk_traffic(
    retain_live_entries: bool,
    measure: impl FnOnce(&Broker) -> Measurements + Send,
) -> Measurements {
    let directory = create_temp_directory();
    let broker = Broker::open(&directory).unwrap();
    let session = ConnectionFactory::new(&broker).create_session(AckMode::Transacted).unwrap();
    let bulk = Queue::new("bulk").unwrap();
    let consumer = session.create_consumer(&bulk).unwrap();
    let transfer_batch = || {
        let destinations = std::iter::repeat_n(bulk.clone(), BATCH_SIZE)
            .chain(retain_live_entries.then(create_retained_queue));
        destinations.for_each(|queue| {
            drop(session.send(&queue, Message::bytes(vec![7; BODY_BYTES])).unwrap())
        });
        session.commit().unwrap();
        (0..BATCH_SIZE).for_each(|_| {
            assert_eq!(consumer.receive().unwrap().as_bytes().map(<[u8]>::len), Some(BODY_BYTES))
        });
    };
    (0..WARM_UP_BYTES / (BATCH_SIZE * BODY_BYTES) as u64).for_each(|_| transfer_batch());
    let files_before = list_files(directory.path());
    let measurements = thread::scope(|scope| {
        let measurement_thread = scope.spawn(|| measure(&broker));
        while !measurement_thread.is_finished() {
            transfer_batch();
            thread::sleep(COMMIT_INTERVAL);
        }
        measurement_thread.join().unwrap()
    });
    assert!(
        files_before.iter().any(|file| !file.exists()),
        "no segment was reclaimed during the measurement"
    );
    measurements
}

fn list_files(directory: &Path) -> Vec<std::path::PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}
