//! Metrics, their statistics and their formatting.

use cpu_time::ProcessTime;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Instant;

/// Times are in seconds and sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Rate,
    First,
    Cost,
    P50,
    P99,
    P999,
    Max,
    Cpu,
    Idle,
    Memory,
    ClientCpu,
    Resident,
}

impl Metric {
    pub fn label(self) -> &'static str {
        match self {
            Self::Rate => "rate",
            Self::First => "first message",
            Self::Cost => "time per item",
            Self::P50 => "p50",
            Self::P99 => "p99",
            Self::P999 => "p99.9",
            Self::Max => "max",
            Self::Cpu => "CPU per message",
            Self::Idle => "CPU per idle second",
            Self::Memory => "memory per message",
            Self::ClientCpu => "client CPU per message",
            Self::Resident => "resident memory",
        }
    }

    pub fn format_value(self, value: f64) -> String {
        let units: &[(f64, &str)] = match self {
            Self::Rate => &[(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")],
            Self::Memory => &[(1.0, "B")],
            Self::Resident => &[(f64::from(1 << 20), "MiB")],
            _ => &[(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
        };
        let (scale, unit) =
            units.iter().find(|(scale, _)| value >= *scale).unwrap_or(&units[units.len() - 1]);
        format!("{} {unit}", format_three_digits(value / scale))
    }

    pub fn select_better(self, left: f64, right: f64) -> f64 {
        if self == Self::Rate { left.max(right) } else { left.min(right) }
    }
}

pub fn format_three_digits(value: f64) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}")
}

pub type Measurements = BTreeMap<Metric, f64>;

pub fn compute_quantile(values: &mut [f64], fraction: f64) -> f64 {
    let rank = ((values.len() as f64 * fraction) as usize).min(values.len() - 1);
    *values.select_nth_unstable_by(rank, f64::total_cmp).1
}

pub fn compute_percentiles(times: &mut [f64]) -> Measurements {
    [(Metric::P50, 0.5), (Metric::P99, 0.99), (Metric::P999, 0.999), (Metric::Max, 1.0)]
        .map(|(metric, fraction)| (metric, compute_quantile(times, fraction)))
        .into()
}

pub fn compute_medians(rounds: &[Measurements]) -> Measurements {
    let median = |metric| {
        compute_quantile(&mut rounds.iter().map(|round| round[metric]).collect::<Vec<_>>(), 0.5)
    };
    rounds
        .iter()
        .take(1)
        .flat_map(Measurements::keys)
        .map(|metric| (*metric, median(metric)))
        .collect()
}

/// Measures wall-clock and CPU time since its start.
pub struct Stopwatch {
    cpu: ProcessTime,
    wall: Instant,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { cpu: ProcessTime::now(), wall: Instant::now() }
    }

    pub fn get_elapsed_seconds(&self) -> f64 {
        self.wall.elapsed().as_secs_f64()
    }

    pub fn get_cpu_seconds(&self) -> f64 {
        self.cpu.elapsed().as_secs_f64()
    }

    pub fn get_throughput(&self, message_count: u64) -> Measurements {
        let message_count = message_count as f64;
        [
            (Metric::Rate, message_count / self.get_elapsed_seconds()),
            (Metric::Cpu, self.get_cpu_seconds() / message_count),
        ]
        .into()
    }
}

pub fn get_resident_bytes() -> f64 {
    memory_stats::memory_stats().expect("memory statistics must be available").physical_mem as f64
}
