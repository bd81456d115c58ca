//! Latency under a fixed load, and the stalls that background operations cause.

#[path = "../common/mod.rs"]
mod common;
mod compaction;
mod load;
mod stalls;

use common::BenchResult;
use common::isolation::{self, create_temp_directory};
use common::measurements::{Measurements, compute_medians};
use common::options::{self, Options};
use common::results::{LatencyResult, Results};
use compaction::{create_retained_queue, measure_with_bulk_traffic};
use load::measure_offered_load;
use nookmq::Broker;
use std::time::Duration;
use std::{env, thread};

const USAGE: &str = "\
cargo bench --bench latency -- [CASE...] [OPTIONS]

  CASE             a name prefix: load, load-disk, stall, stall-purge; all of them by default
  --rounds N       measurements of each case (3)
  --json PATH      where to write the results (target/tmp/latency.json)";

/// A name, a title and the measurement.
type Case = (&'static str, &'static str, fn() -> Measurements);

const CASES: &[Case] = &[
    ("load-memory-100k", "In memory, 100,000 messages/s", || {
        measure_offered_load(&Broker::in_memory(), 100_000, 2)
    }),
    ("load-memory-1m", "In memory, 1,000,000 messages/s", || {
        measure_offered_load(&Broker::in_memory(), 1_000_000, 2)
    }),
    ("load-disk-alone", "On disk, 1,000 messages/s", || {
        let directory = create_temp_directory();
        measure_offered_load(&Broker::open(&directory).unwrap(), 1_000, 4)
    }),
    ("load-disk-traffic", "On disk, 1,000 messages/s, with bulk traffic", || {
        measure_with_bulk_traffic(false, |broker| measure_offered_load(broker, 1_000, 4))
    }),
    ("load-disk-compaction", "On disk, 1,000 messages/s, with bulk traffic and compaction", || {
        measure_with_bulk_traffic(true, |broker| measure_offered_load(broker, 1_000, 4))
    }),
    ("stall-nothing", "Probe client, with a busy thread", stalls::measure_baseline),
    ("stall-growth", "Probe client, while 1 M messages arrive", stalls::measure_growth),
    ("stall-expiry", "Probe client, while 1 M messages expire", stalls::measure_expiry),
    ("stall-selector", "Probe client, while a selector scans 1 M", stalls::measure_selector_scan),
    ("stall-purge", "Probe client, while 1 M are purged", stalls::measure_purge),
    ("stall-compaction", "Probe client, while its queue is compacted", || {
        measure_with_bulk_traffic(true, |broker| {
            stalls::run_lossless_probe_client(broker, &create_retained_queue(), || {
                thread::sleep(Duration::from_secs(3))
            })
        })
    }),
];

fn main() -> BenchResult {
    isolation::run_child_measurement(|arguments| {
        CASES.iter().find(|(name, ..)| *name == arguments[0]).expect("unknown case name").2()
    });
    let options = Options::parse(options::read_arguments(USAGE), 3)?;
    if let Some(unknown) =
        options.names.iter().find(|start| !CASES.iter().any(|(name, ..)| name.starts_with(*start)))
    {
        return Err(format!("unknown case {unknown}; try --help").into());
    }
    let program = env::current_exe()?;
    let mut results = Vec::new();
    for (name, title, _) in CASES {
        if options.names.is_empty() || options.names.iter().any(|start| name.starts_with(start)) {
            let rounds: BenchResult<Vec<_>> =
                (0..options.rounds).map(|_| isolation::measure(&program, &[name])).collect();
            let medians = compute_medians(&rounds?);
            let columns: Vec<_> = medians
                .iter()
                .map(|(metric, value)| {
                    format!("{} {:>8}", metric.label(), metric.format_value(*value))
                })
                .collect();
            println!("{name:<22}{}", columns.join("   "));
            results.push(LatencyResult {
                name: name.to_string(),
                title: title.to_string(),
                medians,
            });
        }
    }
    Results::new(options.rounds, results).write(&options.json)
}
