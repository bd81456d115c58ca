//! Compares nookmq with its peers in one interleaved run. benches/README.md describes the
//! workloads.

mod catalogue;
#[path = "../common/mod.rs"]
mod common;
mod compaction;
mod driver;
mod implementations;
mod workloads;

use catalogue::{Reference, Workload, list_workloads};
use common::BenchResult;
use common::isolation::capture_output;
use common::jvm_pool::JvmPool;
use common::options::{self, Options};
use common::results::{Ratio, Results, WorkloadResult};
use driver::Driver;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

const USAGE: &str = "\
cargo bench --bench peers -- [WORKLOAD...] [OPTIONS]

  WORKLOAD         W1, W7 (all of W7a to W7f), W7b, W10x10, interfaces; all of them by default
  --only LIST      implementations, by name prefix: nookmq,crossbeam/bounded
  --with LIST      also run any of: mimalloc, jvm (needs Java 25 and Maven 3.10),
                   amqp (as jvm, and needs --features amqp)
  --rounds N       rounds for each implementation (5)
  --warm-up N      seconds of warm-up for each Java process and workload (6)
  --json PATH      where to write the results (target/tmp/peers.json)";

fn main() -> BenchResult {
    common::isolation::run_child_measurement(catalogue::measure);
    let mut arguments = options::read_arguments(USAGE);
    let only = options::parse_list(&mut arguments, "--only")?;
    let extras = options::parse_list(&mut arguments, "--with")?;
    let warm_up = Duration::from_secs(arguments.opt_value_from_str("--warm-up")?.unwrap_or(6));
    let options = Options::parse(arguments, 5)?;
    let workloads = select_workloads(&options.names)?;

    let rounds = options.rounds;
    let mut driver = Driver {
        rounds,
        only,
        warm_up,
        mimalloc: None,
        jvm_pool: None,
        amqp_url: None,
        failures: Vec::new(),
    };
    for extra in &extras {
        enable_extra(extra, &mut driver)?;
    }

    let mut results = Vec::new();
    for workload in &workloads {
        let (name, title) = (workload.name.to_owned(), workload.title.to_owned());
        let mut result = WorkloadResult {
            name,
            title,
            implementations: driver.run(workload),
            ratios: Vec::new(),
        };
        if !result.implementations.is_empty() {
            result.ratios = compute_ratios(workload, &result, &results);
            result.print();
            results.push(result);
        }
    }
    if results.is_empty() && driver.failures.is_empty() {
        return Err("no implementation matches the arguments; try --help".into());
    }
    let target_results: Vec<bool> =
        results.iter().flat_map(|result| &result.ratios).map(Ratio::is_met).collect();
    let unmeasured_count = workloads.iter().map(|workload| workload.targets.len()).sum::<usize>()
        - target_results.len();
    let met = target_results.iter().filter(|met| **met).count();
    println!(
        "targets: {met} met, {} missed, {unmeasured_count} not measured",
        target_results.len() - met
    );
    Results::new(rounds, results).write(&options.json)?;
    if driver.failures.is_empty() { Ok(()) } else { Err(driver.failures.join("; ").into()) }
}

fn enable_extra(extra: &str, driver: &mut Driver) -> BenchResult {
    match extra {
        "mimalloc" => driver.mimalloc = Some(build_on_mimalloc()?),
        "jvm" | "amqp" => {
            let mut jvm_pool = driver.jvm_pool.take().map_or_else(JvmPool::build, Ok)?;
            if extra == "amqp" {
                driver.amqp_url = Some(jvm_pool.serve_amqp()?);
            }
            driver.jvm_pool = Some(jvm_pool);
        }
        _ => return Err(format!("--with must be mimalloc, jvm or amqp, got {extra}").into()),
    }
    Ok(())
}

/// Builds this program with mimalloc, and returns the executable's path.
fn build_on_mimalloc() -> BenchResult<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    // The outer Cargo set these variables. Build scripts depend on them and would otherwise rerun.
    for (name, _) in std::env::vars_os() {
        let has_prefix = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        if has_prefix("CARGO_PKG_") || has_prefix("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo.args([
        "bench",
        "--no-run",
        "--bench",
        "peers-mimalloc",
        "--message-format=json-render-diagnostics",
    ]);
    if cfg!(feature = "amqp") {
        cargo.arg("--features=amqp");
    }
    let artifacts = capture_output(&mut cargo)?;
    let path = artifacts.lines().rev().find_map(|line| {
        let artifact: serde_json::Value = serde_json::from_str(line).ok()?;
        (artifact["target"]["name"] == "peers-mimalloc")
            .then_some(artifact["executable"].as_str()?.into())
    });
    path.ok_or_else(|| "cargo reported no executable for peers-mimalloc".into())
}

fn select_workloads(names: &[String]) -> BenchResult<Vec<Workload>> {
    let is_selected = |workload: &Workload, name: &String| {
        let workload_name = workload.name.to_lowercase();
        workload_name
            .strip_prefix(name)
            .is_some_and(|rest| !rest.starts_with(|next: char| next.is_ascii_digit()))
    };
    let mut workloads = list_workloads();
    if let Some(unknown) =
        names.iter().find(|name| !workloads.iter().any(|workload| is_selected(workload, name)))
    {
        return Err(format!("unknown workload {unknown}; try --help").into());
    }
    workloads.retain(|workload| {
        names.is_empty() || names.iter().any(|name| is_selected(workload, name))
    });
    Ok(workloads)
}

/// Returns the ratio for each target whose two values were both measured.
fn compute_ratios(
    workload: &Workload,
    result: &WorkloadResult,
    earlier: &[WorkloadResult],
) -> Vec<Ratio> {
    let ratio = |&(metric, reference, target)| {
        let (reference, reference_value) = match reference {
            Reference::Peer(family) => (family, result.get_best_median(family, metric)?),
            Reference::Workload(name) => (
                name,
                earlier
                    .iter()
                    .find(|other| other.name == name)?
                    .get_best_median("nookmq", metric)?,
            ),
            Reference::Resolution(min) => ("resolution", min),
        };
        Some(Ratio {
            metric,
            reference: reference.to_owned(),
            nookmq_value: result.get_best_median("nookmq", metric)?,
            reference_value,
            target,
        })
    };
    workload.targets.iter().filter_map(ratio).collect()
}
