//! The JSON that the programs write and the report reads.

use super::BenchResult;
use super::measurements::{Measurements, Metric, format_three_digits};
use serde::{Deserialize, Serialize};
use std::cmp::Ordering;
use std::path::Path;
use std::{env, fmt, fs, thread};

#[derive(Serialize, Deserialize)]
pub struct Results<T> {
    pub machine: String,
    pub rounds: usize,
    pub rows: Vec<T>,
}

impl<T: Serialize> Results<T> {
    pub fn new(rounds: usize, rows: Vec<T>) -> Self {
        Self { machine: describe_machine(), rounds, rows }
    }

    pub fn write(&self, path: &Path) -> BenchResult {
        fs::write(path, serde_json::to_string(self)? + "\n")?;
        println!("wrote {}", path.display());
        Ok(())
    }
}

fn describe_machine() -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    format!(
        "{cores} cores of {}, {}",
        model.map_or(env::consts::ARCH, |(_, model)| model),
        env::consts::OS
    )
}

#[derive(Serialize, Deserialize)]
pub struct WorkloadResult {
    pub name: String,
    pub title: String,
    #[serde(rename = "contenders")]
    pub implementations: Vec<ImplementationResult>,
    pub ratios: Vec<Ratio>,
}

#[derive(Serialize, Deserialize)]
pub struct ImplementationResult {
    /// `FAMILY` or `FAMILY/CONFIGURATION`.
    pub name: String,
    pub medians: Measurements,
    pub rounds: Vec<Measurements>,
}

pub fn get_family(implementation: &str) -> &str {
    implementation.split_once('/').map_or(implementation, |(family, _)| family)
}

impl WorkloadResult {
    /// Returns the best median among a family's configurations.
    pub fn get_best_median(&self, family_name: &str, metric: Metric) -> Option<f64> {
        let configurations = self
            .implementations
            .iter()
            .filter(|implementation| get_family(&implementation.name) == family_name);
        configurations
            .filter_map(|implementation| implementation.medians.get(&metric).copied())
            .reduce(|a, b| metric.select_better(a, b))
    }

    pub fn print(&self) {
        println!("{}  {}", self.name, self.title);
        for implementation in &self.implementations {
            print!("  {:<34}", implementation.name);
            for (metric, median) in &implementation.medians {
                let rounds = || implementation.rounds.iter().map(|round| round[metric]);
                let (min, max) =
                    (rounds().fold(*median, f64::min), rounds().fold(*median, f64::max));
                print!(
                    "  {} {:>9} ({} to {})",
                    metric.label(),
                    metric.format_value(*median),
                    metric.format_value(min),
                    metric.format_value(max)
                );
            }
            println!();
        }
        for ratio in &self.ratios {
            let status = if ratio.is_met() { "met" } else { "MISSED" };
            println!(
                "  => {} against {}: {ratio}, target {}, {status}",
                ratio.metric.label(),
                ratio.reference,
                ratio.target
            );
        }
        println!();
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// Lower bound on nookmq's value divided by the reference value.
    AtLeast(f64),
    /// Upper bound on nookmq's value divided by the reference value.
    AtMost(f64),
    /// Lower bound on the reference value divided by nookmq's value.
    #[serde(rename = "quicker")]
    Speedup(f64),
}

#[derive(Serialize, Deserialize)]
pub struct Ratio {
    pub metric: Metric,
    #[serde(rename = "against")]
    pub reference: String,
    #[serde(rename = "ours")]
    pub nookmq_value: f64,
    #[serde(rename = "theirs")]
    pub reference_value: f64,
    pub target: Target,
}

impl Ratio {
    pub fn value(&self) -> f64 {
        match self.target {
            Target::Speedup(_) => self.reference_value / self.nookmq_value,
            Target::AtLeast(_) | Target::AtMost(_) => self.nookmq_value / self.reference_value,
        }
    }

    pub fn is_met(&self) -> bool {
        match self.target {
            Target::AtLeast(bound) | Target::Speedup(bound) => self.value() >= bound,
            Target::AtMost(bound) => self.value() <= bound,
        }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if matches!(self.target, Target::Speedup(_)) { " faster" } else { "" };
        f.pad(&format!("{}×{suffix}", format_three_digits(self.value())))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::AtLeast(bound) | Self::Speedup(bound) => {
                format!("≥ {}×", (bound * 100.0).round() / 100.0)
            }
            Self::AtMost(bound) => format!("≤ {bound}×"),
        })
    }
}

/// One measurement of the sweep.
#[derive(Serialize, Deserialize)]
pub struct CaseResult {
    /// `BACKEND/INTERFACE/DIMENSION=VALUE`.
    pub name: String,
    /// Seconds for each message, delivery or handle.
    pub cost: f64,
    /// `cost` divided by the cost of the baseline.
    pub slowdown: f64,
    /// The factor by which the time grows per tenfold increase in size, from the previous size.
    pub growth: Option<f64>,
    /// Why this case inherently costs more than the baseline, and `cost` divided by the reference
    /// cost of that work.
    pub reason: Option<(String, f64)>,
}

impl CaseResult {
    pub const TOLERATED_SLOWDOWN: f64 = 3.0;

    pub fn is_regression(&self) -> bool {
        let reference_ratio = self.reason.as_ref().map_or(f64::MAX, |(_, ratio)| *ratio);
        self.slowdown.min(reference_ratio) > Self::TOLERATED_SLOWDOWN
    }

    pub fn compare_severity(&self, other: &Self) -> Ordering {
        (self.is_regression().cmp(&other.is_regression()))
            .then(self.slowdown.total_cmp(&other.slowdown))
    }

    /// Returns the reason for a slowdown, if any, and flags a regression.
    pub fn format_explanation(&self) -> String {
        let flag = if self.is_regression() { "**regression**" } else { "" };
        match &self.reason {
            Some((text, ratio)) => format!("{text}: {}× {flag}", format_three_digits(*ratio)),
            None => flag.to_owned(),
        }
        .trim_end()
        .to_owned()
    }
}

#[derive(Serialize, Deserialize)]
pub struct LatencyResult {
    pub name: String,
    pub title: String,
    pub medians: Measurements,
}
