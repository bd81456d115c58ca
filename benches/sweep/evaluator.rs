//! Measures a case and compares it with its baseline.

use crate::backend::Backend;
use crate::cases::BenchmarkCase;
use crate::common::measurements::{Metric, Stopwatch, compute_medians};
use crate::common::results::CaseResult;
use crate::common::{BenchResult, isolation};
use crate::reasons::{self, ReferenceCost};
use std::collections::HashMap;
use std::env;
use std::path::PathBuf;

/// Minimum rounds for a baseline, which many cases depend on, and for a suspected regression.
const CONFIRMATION_ROUNDS: usize = 5;
/// Warm-up time of a Java broker before its first case.
const WARM_UP_SECONDS: f64 = 15.0;

pub struct Evaluator<'a> {
    cases: &'a [BenchmarkCase],
    program: PathBuf,
    url: String,
    rounds: usize,
    costs: HashMap<&'a str, f64>,
    is_warm: bool,
}

impl<'a> Evaluator<'a> {
    pub fn new(cases: &'a [BenchmarkCase], url: String, rounds: usize) -> BenchResult<Self> {
        Ok(Self {
            cases,
            program: env::current_exe()?,
            url,
            rounds,
            costs: HashMap::new(),
            is_warm: false,
        })
    }

    /// Cases must be passed in definition order, which has the baseline and the smaller sizes
    /// first.
    pub fn evaluate_case(&mut self, case: &'a BenchmarkCase) -> BenchResult<CaseResult> {
        if case.backend == Backend::Amqp && !std::mem::replace(&mut self.is_warm, true) {
            let stopwatch = Stopwatch::start();
            while stopwatch.get_elapsed_seconds() < WARM_UP_SECONDS {
                self.measure_median_costs(1, [&[&case.name, &self.url]])?;
            }
        }
        let confirmation_rounds = self.rounds.max(CONFIRMATION_ROUNDS);
        let rounds = if case.dimension == "plain" { confirmation_rounds } else { self.rounds };
        let (case_arguments, baseline) = ([&*case.name, &self.url], case.get_baseline_name());
        let [cost] = self.measure_median_costs(rounds, [&case_arguments])?;
        let baseline_cost = self.costs.get(&*baseline).copied().unwrap_or(cost);
        let mut result = self.compare_with_baseline(case, cost, baseline_cost, self.rounds)?;
        if result.is_regression() {
            let [cost, baseline_cost] = self.measure_median_costs(
                confirmation_rounds,
                [&case_arguments, &[&baseline, &self.url]],
            )?;
            result = self.compare_with_baseline(case, cost, baseline_cost, confirmation_rounds)?;
        }
        self.costs.insert(&case.name, result.cost);
        Ok(result)
    }

    /// Returns the median cost of each measurement, from interleaved rounds.
    fn measure_median_costs<const N: usize>(
        &self,
        rounds: usize,
        argument_lists: [&[&str]; N],
    ) -> BenchResult<[f64; N]> {
        let mut measurements = argument_lists.map(|_| Vec::new());
        for _ in 0..rounds {
            for (measurements, arguments) in measurements.iter_mut().zip(argument_lists) {
                measurements.push(isolation::measure(&self.program, arguments)?);
            }
        }
        Ok(measurements.map(|rounds| compute_medians(&rounds)[&Metric::Cost]))
    }

    fn compare_with_baseline(
        &self,
        case: &BenchmarkCase,
        cost: f64,
        baseline_cost: f64,
        rounds: usize,
    ) -> BenchResult<CaseResult> {
        let series = self.cases.iter().filter(|other| other.series == case.series);
        let smaller_cases: Vec<_> =
            series.filter_map(|other| Some((other, *self.costs.get(&*other.name)?))).collect();
        let slowdown = cost / baseline_cost;
        let needs_reason = slowdown > CaseResult::TOLERATED_SLOWDOWN;
        let reason = if needs_reason { reasons::find_reason(case) } else { None };
        let reason = reason.map(|reason| {
            let reference_cost = match reason.reference_cost {
                ReferenceCost::NoBroker => {
                    self.measure_median_costs(rounds, [&[&case.name, &self.url, "bare"]])?[0]
                }
                ReferenceCost::BaselineMultiple(factor) => factor * baseline_cost,
                ReferenceCost::SmallestSize => {
                    smaller_cases.first().map_or(cost, |(_, cost)| *cost)
                }
            };
            BenchResult::Ok((reason.text.to_owned(), cost / reference_cost))
        });
        Ok(CaseResult {
            name: case.name.clone(),
            cost,
            slowdown,
            growth: smaller_cases
                .last()
                .and_then(|smaller_case| compute_growth(*smaller_case, (case, cost))),
            reason: reason.transpose()?,
        })
    }
}

/// Returns the factor by which the total time grows per tenfold increase in size.
fn compute_growth(
    (smaller_case, smaller_cost): (&BenchmarkCase, f64),
    (case, cost): (&BenchmarkCase, f64),
) -> Option<f64> {
    let decades = (case.size? as f64 / smaller_case.size.filter(|size| *size > 0)? as f64).log10();
    let item_growth = (cost / smaller_cost).powf(decades.recip());
    Some(if case.has_message_size() { item_growth } else { 10.0 * item_growth })
}
