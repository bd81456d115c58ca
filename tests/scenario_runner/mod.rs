//! Runs scenario and selector files through the public API.

pub mod backend;
mod command;
mod compare;
mod executor;
mod on_disk;
#[cfg(feature = "amqp")]
pub mod remote;
mod script;
mod selectors;
#[cfg(all(feature = "server", feature = "serde"))]
mod server;

use std::fmt;
use std::path::{Path, PathBuf};

use backend::Backend;
use executor::ScenarioExecutor;
use script::{Failure, Scenario};

/// The results of the cases on one backend.
#[derive(Default)]
pub struct CaseResults {
    pub passed: usize,
    /// Each entry starts with the file name and line number.
    pub failed: Vec<String>,
    pub skipped: Vec<String>,
}

impl CaseResults {
    fn record_result(&mut self, file: &str, case: &str, result: Result<(), Failure>) {
        match result {
            Ok(()) => self.passed += 1,
            Err(Failure { line, reason }) => {
                self.failed.push(format!("{file}:{line}: {case}: {reason}"))
            }
        }
    }

    pub fn run_scenarios(&mut self, backend: Backend, file: &str, text: &str) {
        for scenario in script::parse_scenarios(text) {
            if let Some(failure) = &scenario.parse_failure {
                self.record_result(file, &scenario.name, Err(failure.clone()));
            } else if let Some(reason) = backend.get_skip_reason(&scenario) {
                self.skipped.push(format!("{}: {reason}", scenario.name));
            } else {
                match run_scenario(backend, &scenario) {
                    Err(failure)
                        if backend.is_third_party()
                            && failure.reason.contains(compare::UNSUPPORTED) =>
                    {
                        self.skipped.push(format!("{}: {}", scenario.name, failure.reason))
                    }
                    result => self.record_result(file, &scenario.name, result),
                }
            }
        }
    }

    /// The cases share brokers, and each case uses its own destinations.
    pub fn run_selectors(&mut self, backend: Backend, file: &str, text: &str) {
        let mut brokers = backend.start_brokers();
        for (line, json) in script::enumerate_lines(text) {
            let result = selectors::create_steps(line, json).and_then(|steps| {
                brokers
                    .iter_mut()
                    .try_for_each(|broker| ScenarioExecutor::new(&mut **broker).run_steps(&steps))
            });
            match result {
                Err(failure)
                    if backend.is_third_party()
                        && failure.reason.contains(compare::UNSUPPORTED) =>
                {
                    self.skipped.push(format!("{file}:{line}: {}", failure.reason))
                }
                result => self.record_result(file, json, result),
            }
        }
    }
}

/// Lists the skipped and the failed cases.
impl fmt::Display for CaseResults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.skipped.iter().try_for_each(|case| writeln!(f, "  skipped {case}"))?;
        self.failed.iter().try_for_each(|case| writeln!(f, "  FAILED {case}"))
    }
}

fn run_scenario(backend: Backend, scenario: &Scenario) -> Result<(), Failure> {
    let mut brokers = backend.start_brokers().into_iter();
    brokers
        .try_for_each(|mut broker| ScenarioExecutor::new(&mut *broker).run_steps(&scenario.steps))
}

/// Returns the path and text of each file in `directory` whose name ends in `suffix`, sorted by
/// name.
pub fn read_files(directory: &Path, suffix: &str) -> Vec<(String, String)> {
    let panic_on_read_error =
        |path: &Path, error| -> ! { panic!("cannot read {}: {error}", path.display()) };
    let mut paths: Vec<PathBuf> = std::fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .unwrap_or_else(|error| panic_on_read_error(directory, error));
    paths.retain(|path| path.to_string_lossy().ends_with(suffix));
    paths.sort();
    let read_file = |path: PathBuf| {
        let text = std::fs::read_to_string(&path)
            .unwrap_or_else(|error| panic_on_read_error(&path, error));
        (path.display().to_string(), text)
    };
    paths.into_iter().map(read_file).collect()
}
