//! Runs the implementations of one workload in interleaved rounds.

use crate::catalogue::{Implementation, Kind, Runner, Workload};
use crate::common::BenchResult;
use crate::common::isolation::{self, create_temp_directory};
use crate::common::jvm_pool::JvmPool;
use crate::common::measurements::{Measurements, compute_medians};
use crate::common::results::ImplementationResult;
use std::env;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub struct Driver {
    pub rounds: usize,
    /// Name prefixes of the implementations to run. If empty, all run.
    pub only: Vec<String>,
    /// Warm-up time per Java process and workload.
    pub warm_up: Duration,
    pub mimalloc: Option<PathBuf>,
    pub jvm_pool: Option<JvmPool>,
    pub amqp_url: Option<String>,
    pub failures: Vec<String>,
}

struct BenchmarkRun<'a> {
    name: String,
    implementation: &'a Implementation,
    /// The executable that measures a Rust implementation, or `None` for the current executable.
    program: Option<PathBuf>,
    directory: TempDir,
    rounds: Vec<Measurements>,
    has_failed: bool,
}

impl Driver {
    pub fn run(&mut self, workload: &Workload) -> Vec<ImplementationResult> {
        let mut runs = self.create_runs(workload);
        let mut rounds = self.rounds;
        if workload.kind == Kind::Large {
            rounds = rounds.min(3);
        } else {
            self.warm_up(workload, &mut runs);
        }
        let run_count = runs.len();
        for round in 0..rounds {
            // Rotate the order, so that each round starts with a different implementation.
            for index in 0..run_count {
                let run = &mut runs[(round + index) % run_count];
                let measurements = self.run_round(workload, run);
                run.rounds.extend(measurements);
            }
        }
        let finished = runs.into_iter().filter(|run| !run.has_failed);
        finished
            .map(|BenchmarkRun { name, rounds, .. }| ImplementationResult {
                name,
                medians: compute_medians(&rounds),
                rounds,
            })
            .collect()
    }

    fn create_runs<'a>(&self, workload: &'a Workload) -> Vec<BenchmarkRun<'a>> {
        let mut runs = Vec::new();
        let mut add_run = |name: String, implementation, program| {
            if self.only.is_empty() || self.only.iter().any(|prefix| name.starts_with(prefix)) {
                runs.push(BenchmarkRun {
                    name,
                    implementation,
                    program,
                    directory: create_temp_directory(),
                    rounds: Vec::new(),
                    has_failed: false,
                });
            }
        };
        for implementation in &workload.implementations {
            let available = match implementation.runner {
                _ if workload.kind == Kind::Remote => self.amqp_url.is_some(),
                Runner::Rust(_) => true,
                Runner::Java(_) => self.jvm_pool.is_some(),
            };
            if available {
                add_run(implementation.name.clone(), implementation, None);
            }
        }
        if workload.kind == Kind::Allocating && self.mimalloc.is_some() {
            for implementation in workload
                .implementations
                .iter()
                .filter(|implementation| matches!(implementation.runner, Runner::Rust(_)))
            {
                add_run(
                    format!("mimalloc:{}", implementation.name),
                    implementation,
                    self.mimalloc.clone(),
                );
            }
        }
        runs
    }

    fn warm_up(&mut self, workload: &Workload, runs: &mut [BenchmarkRun]) {
        let get_process = |run: &BenchmarkRun| match run.implementation.runner {
            Runner::Java(process) => Some(process),
            Runner::Rust(_) => None,
        };
        runs.sort_by_key(get_process);
        for configurations in runs.chunk_by_mut(|a, b| get_process(a) == get_process(b)) {
            let start = Instant::now();
            let needs_warm_up = |run: &BenchmarkRun| get_process(run).is_some() && !run.has_failed;
            while start.elapsed() < self.warm_up && configurations.iter().any(needs_warm_up) {
                configurations.iter_mut().for_each(|run| drop(self.run_round(workload, run)));
            }
        }
    }

    /// Runs one round. An implementation that fails is reported and skipped for the rest of the
    /// workload.
    fn run_round(&mut self, workload: &Workload, run: &mut BenchmarkRun) -> Option<Measurements> {
        if run.has_failed {
            return None;
        }
        match self.measure(workload, run) {
            Ok(mut measurements) => {
                measurements.retain(|metric, _| workload.metrics.contains(metric));
                Some(measurements)
            }
            Err(error) => {
                run.has_failed = true;
                self.failures.push(format!("{} {}: {error}", workload.name, run.name));
                None
            }
        }
    }

    fn measure(&mut self, workload: &Workload, run: &BenchmarkRun) -> BenchResult<Measurements> {
        let Implementation { name, count, runner } = run.implementation;
        let url = self.amqp_url.as_deref().unwrap_or_default();
        match runner {
            Runner::Rust(_) => {
                let program = run.program.clone().map_or_else(env::current_exe, Ok)?;
                isolation::measure(&program, &[workload.name, name, url])
            }
            Runner::Java(process) => {
                let variant = name.strip_prefix("jvm/").unwrap_or(url);
                let request = format!(
                    "{} {count} {variant} {}",
                    workload.name,
                    run.directory.path().display()
                );
                self.jvm_pool
                    .as_mut()
                    .ok_or("a Java implementation requires --with jvm")?
                    .send_request(process, &request)
            }
        }
    }
}
