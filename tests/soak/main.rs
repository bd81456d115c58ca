//! A soak test with many threads on one broker. Every message is accounted for, resource usage does
//! not grow, and dropping the last handle releases all resources.
//!
//! `NOOKMQ_SOAK_SECONDS` sets the duration. `NOOKMQ_BACKEND` is `memory` or `file`; if it is unset,
//! both run.

#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod delivery_tracker;
mod usage;
mod workloads;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use common::wait_until_ok;
use nookmq::{Backoff, Broker, ConnectionFactory, OnExpiry, Policy, QueueStats};
use usage::ResourceUsage;
use workloads::SoakContext;

const SAMPLE_COUNT: u32 = 30;
const SEGMENT_BYTES: u64 = 256 << 10;
/// Only a failing run reaches this timeout.
const SOAK_TIMEOUT: Duration = Duration::from_secs(120);

fn open_broker(directory: Option<&Path>) -> Broker {
    // The limits are low enough that every bounded table fills early in the run.
    let policy = Policy::new()
        .max_messages(200)
        .max_idle_groups(64)
        .duplicate_window(64)
        .max_deliveries(4)
        .backoff(Backoff::fixed(Duration::from_millis(2)).after_immediate(1));
    let settings = Broker::builder()
        .policy(">", policy)
        .policy("orders", Policy::new().on_expiry(OnExpiry::DeadLetter))
        .policy("events.>", Policy::new().max_deliveries(u32::MAX))
        .cache_size(4 << 10)
        .segment_size(SEGMENT_BYTES);
    match directory {
        Some(directory) => settings.open(directory).unwrap(),
        None => settings.in_memory().unwrap(),
    }
}

fn run_soak(duration: Duration, directory: Option<&Path>) {
    let before = ResourceUsage::measure(directory);
    let broker = open_broker(directory);
    let context = Arc::new(SoakContext::new(ConnectionFactory::new(&broker)));
    let (senders, receivers) = workloads::start_workloads(&context);

    let mut samples = Vec::with_capacity(SAMPLE_COUNT as usize);
    while samples.len() < SAMPLE_COUNT as usize
        && !senders.iter().chain(&receivers).any(|thread| thread.is_finished())
    {
        thread::sleep(duration / SAMPLE_COUNT);
        samples.push(ResourceUsage::measure(directory));
    }
    context.is_sending.store(false, Ordering::Relaxed);
    assert!(!receivers.iter().any(|thread| thread.is_finished()), "a receiver has failed");
    senders.into_iter().for_each(|thread| thread.join().unwrap());
    wait_until_ok(SOAK_TIMEOUT, || context.tracker.check_all_settled());
    context.is_receiving.store(false, Ordering::Relaxed);
    receivers.into_iter().for_each(|thread| thread.join().unwrap());
    let settled_count = context.tracker.get_settled_count();

    wait_until_ok(SOAK_TIMEOUT, || {
        let stats = broker.stats().unwrap();
        let counts = stats.counts;
        let removed_count =
            counts.acknowledged + counts.dead + counts.expired + counts.dropped + counts.removed;
        (stats.memory == 0 && counts.sent == removed_count)
            .then_some(())
            .ok_or(format!("messages remain: {stats:?}"))
    });
    let stats = broker.stats().unwrap();
    // The durable subscription and the queues with duplicate keys are retained.
    let is_retained =
        |queue: &QueueStats| ["events.>", "orders", "shipped"].contains(&queue.destination.name());
    assert!(stats.queues.iter().all(is_retained), "an unused queue was not removed: {stats:?}");
    let counts = stats.counts;
    drop((stats, context, broker));
    wait_until_ok(SOAK_TIMEOUT, || ResourceUsage::measure(directory).check_released(before));

    let (early, late) = samples.split_at(samples.len() / 2);
    let (early, late) = (ResourceUsage::find_peak(early), ResourceUsage::find_peak(late));
    let after = ResourceUsage::measure(directory);
    println!(
        "{settled_count} settled; {counts:?}\nbefore {before:?}\nfirst half {early:?}\nsecond half {late:?}\nafter {after:?}"
    );
    late.assert_no_growth_since(early);
    if directory.is_some() {
        assert_eq!(
            open_broker(directory).stats().unwrap().counts.sent,
            0,
            "settled messages were recovered after a restart"
        );
    }
}

#[test]
fn broker_under_load_settles_all_messages_without_leaks() {
    let seconds = std::env::var("NOOKMQ_SOAK_SECONDS")
        .map_or(3, |text| text.parse().expect("NOOKMQ_SOAK_SECONDS must be an integer"));
    let is_selected =
        |backend| std::env::var("NOOKMQ_BACKEND").map_or(true, |selected| selected == backend);
    if is_selected("memory") {
        run_soak(Duration::from_secs(seconds), None);
    }
    if is_selected("file") {
        run_soak(Duration::from_secs(seconds), Some(tempfile::tempdir().unwrap().path()));
    }
}
