//! Memory usage of a backlog on disk. This is a separate test binary, so that its global allocator
//! counts only this test.
//!
//! `NOOKMQ_FULL_SIZE=1` runs it unscaled; use `--release` with it.

mod common;

use common::{create_queue, create_session, is_full_size};
use nookmq::{AckMode, Broker, Message};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const MIB: usize = 1 << 20;

/// Fills a queue, restarts the broker and drains the queue. Heap usage must not exceed
/// `cache_bytes`, plus 64 bytes per message, plus 3 MiB of buffers.
fn fill_and_drain(message_count: usize, body_bytes: usize, cache_bytes: usize) {
    let (directory, queue) = (tempfile::tempdir().unwrap(), create_queue("q"));
    let open_session = || {
        let broker =
            Broker::builder().cache_size(cache_bytes as u64).open(directory.path()).unwrap();
        create_session(&broker, AckMode::Transacted)
    };
    let (baseline_bytes, messages_per_commit) =
        (HEAP.current_usage(), (MIB / 2 / body_bytes).min(1000));
    let assert_peak_usage = |phase| {
        let peak = HEAP.peak_usage() - baseline_bytes;
        println!(
            "{message_count} of {body_bytes} bytes, {phase}: peak {peak} bytes, current {} bytes",
            HEAP.current_usage().saturating_sub(baseline_bytes)
        );
        assert!(
            peak <= cache_bytes + 64 * message_count + 3 * MIB,
            "peak heap usage while {phase} is {peak} bytes"
        );
        HEAP.reset_peak_usage();
    };
    HEAP.reset_peak_usage();

    let session = open_session();
    let (producer, mut body) = (session.create_producer(&queue).unwrap(), vec![0; body_bytes]);
    for number in 1..=message_count {
        body[..8].copy_from_slice(&(number as u64).to_le_bytes());
        producer.send(Message::bytes(&body[..])).unwrap();
        if number % messages_per_commit == 0 || number == message_count {
            session.commit().unwrap();
        }
    }
    assert_peak_usage("filling");
    drop((session, producer));

    let session = open_session();
    assert_peak_usage("opening");
    let consumer = session.create_consumer(&queue).unwrap();
    for number in 1..=message_count {
        let delivery = consumer.try_receive().unwrap().unwrap();
        assert_eq!(delivery.as_bytes().unwrap()[..8], (number as u64).to_le_bytes());
        if number % messages_per_commit == 0 || number == message_count {
            session.commit().unwrap();
        }
    }
    assert!(consumer.try_receive().unwrap().is_none());
    assert_peak_usage("draining");
}

/// Both cases are in one test, because concurrent tests would count each other's memory.
#[test]
fn backlog_memory_is_bounded_by_cache_plus_64_bytes_per_message() {
    let (large_message_count, cache_bytes, small_message_count) =
        if is_full_size() { (16_384, 13 * MIB, 10_000_000) } else { (1000, MIB, 200_000) };
    fill_and_drain(large_message_count, 64 << 10, cache_bytes);
    fill_and_drain(small_message_count, 100, MIB);
}
