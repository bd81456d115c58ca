//! Parameter sweep: varies one parameter at a time, and compares each case with the baseline.

mod backend;
mod cases;
#[path = "../common/mod.rs"]
mod common;
mod evaluator;
mod no_broker;
mod operations;
mod reasons;

use backend::Backend;
use cases::{BenchmarkCase, list_cases};
use common::jvm_pool::JvmPool;
use common::measurements::{Measurements, Metric, format_three_digits};
use common::options::{self, Options};
use common::results::{CaseResult, Results};
use common::{BenchResult, isolation};
use evaluator::Evaluator;

const USAGE: &str = "\
cargo bench --bench sweep -- [PATTERN...] [OPTIONS]

  PATTERN          selects the cases that match all of its parts: memory, disk/listener,
                   memory/body, depth=1000, operation/purge; all of them by default
  --list           list the cases without measuring them
  --up-to N        skip sizes above N
  --with amqp      also sweep Artemis over AMQP (needs Java 25, Maven 3.10 and --features amqp)
  --rounds N       measurements of each case (1; at least 5 for a baseline or a regression)
  --json PATH      where to write the results (target/tmp/sweep.json)";

fn main() -> BenchResult {
    isolation::run_child_measurement(measure);
    let mut arguments = options::read_arguments(USAGE);
    let should_list = arguments.contains("--list");
    let max_size = arguments.opt_value_from_str("--up-to")?.unwrap_or(u64::MAX);
    let is_remote = match &options::parse_list(&mut arguments, "--with")?[..] {
        [] => false,
        [value] if value == "amqp" => true,
        values => return Err(format!("--with must be amqp, got {values:?}").into()),
    };
    let options = Options::parse(arguments, 1)?;
    let cases = select_cases(&options.names, max_size, is_remote)?;
    if should_list {
        cases.iter().for_each(|case| println!("{}", case.name));
        return Ok(());
    }

    let mut jvm_pool = is_remote.then(JvmPool::build).transpose()?;
    let url = jvm_pool.as_mut().map(JvmPool::serve_amqp).transpose()?.unwrap_or_default();
    let mut evaluator = Evaluator::new(&cases, url, options.rounds)?;
    let (mut results, mut failed) = (Vec::new(), Vec::new());
    for case in &cases {
        match evaluator.evaluate_case(case) {
            Ok(result) => {
                eprintln!(
                    "{} {} {}",
                    case.name,
                    Metric::Cost.format_value(result.cost),
                    result.format_explanation()
                );
                results.push(result);
            }
            Err(_) => failed.push(case.name.as_str()),
        }
    }
    results.sort_by(|a, b| b.compare_severity(a));
    print_results(&results);
    Results::new(options.rounds, results).write(&options.json)?;
    if failed.is_empty() {
        Ok(())
    } else {
        Err(format!("these cases failed: {}", failed.join(", ")).into())
    }
}

fn measure(arguments: &[String]) -> Measurements {
    let [name, url, variant @ ..] = arguments else { panic!("expected CASE URL [bare]") };
    let case = list_cases().into_iter().find(|case| case.name == *name).expect("unknown case name");
    let cost = match variant {
        [] => case.measure_cost(url),
        _ => case.measure_no_broker_cost(url),
    };
    [(Metric::Cost, cost)].into()
}

/// Returns the cases that match `patterns`, and their baselines.
fn select_cases(
    patterns: &[String],
    max_size: u64,
    is_remote: bool,
) -> BenchResult<Vec<BenchmarkCase>> {
    let matches = |case: &BenchmarkCase, pattern: &String| {
        pattern
            .split('/')
            .all(|part| part == case.dimension || case.name.split('/').any(|own| own == part))
    };
    let mut cases = list_cases();
    cases.retain(|case| {
        (is_remote || case.backend != Backend::Amqp)
            && case.size.is_none_or(|size| size <= max_size)
    });
    if let Some(unknown) =
        patterns.iter().find(|pattern| !cases.iter().any(|case| matches(case, pattern)))
    {
        return Err(format!("no case matches {unknown}; try --list").into());
    }
    let is_selected = |case: &BenchmarkCase| {
        patterns.is_empty() || patterns.iter().any(|pattern| matches(case, pattern))
    };
    let baseline: Vec<_> = cases
        .iter()
        .filter(|case| is_selected(case))
        .map(BenchmarkCase::get_baseline_name)
        .collect();
    cases.retain(|case| is_selected(case) || baseline.contains(&case.name));
    Ok(cases)
}

fn print_results(results: &[CaseResult]) {
    println!("{:<46}{:>10}{:>10}{:>10}", "case", "per item", "slowdown", "10× size");
    for result in results {
        let format_explanation = result.format_explanation();
        let (cost, slowdown) =
            (Metric::Cost.format_value(result.cost), format_three_digits(result.slowdown));
        let growth = result.growth.map(format_three_digits).unwrap_or_default();
        println!("{:<46}{cost:>10}{slowdown:>10}{growth:>10}  {format_explanation}", result.name);
    }
    println!(
        "{} cases, {} regressions",
        results.len(),
        results.iter().filter(|result| result.is_regression()).count()
    );
}
