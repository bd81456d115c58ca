//! The Markdown tables. Each measurement appears in only one table.

use crate::common::measurements::{Metric, format_three_digits};
use crate::common::results::{CaseResult, LatencyResult, WorkloadResult, get_family};
use std::collections::{BTreeMap, BTreeSet};

const INTERFACES_WORKLOAD: &str = "interfaces";
const MIMALLOC_PREFIX: &str = "mimalloc:";

fn format_table<const N: usize>(
    headers: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let lines = [headers.join(" | "), ["---"; N].join(" | ")]
        .into_iter()
        .chain(rows.into_iter().map(|row| row.join(" | ")));
    lines.map(|line| format!("| {line} |\n")).collect()
}

fn format_ratio(ratio: f64) -> String {
    format_three_digits(ratio) + "×"
}

/// Yields each metric of each workload, except for the comparison of nookmq's interfaces.
fn iterate_metrics(
    workloads: &[WorkloadResult],
) -> impl Iterator<Item = (&WorkloadResult, Metric)> {
    workloads.iter().filter(|workload| workload.name != INTERFACES_WORKLOAD).flat_map(|workload| {
        let metrics = workload.implementations[0].medians.keys();
        metrics.map(move |metric| (workload, *metric))
    })
}

/// Returns nookmq's median and the best median of each peer family, among the implementations
/// whose names start with `prefix`.
fn format_medians(workload: &WorkloadResult, metric: Metric, prefix: &str) -> Option<[String; 2]> {
    let format_best = |family: &str| {
        let median = workload.get_best_median(&format!("{prefix}{family}"), metric)?;
        Some(metric.format_value(median))
    };
    let peer_families: BTreeSet<_> = workload
        .implementations
        .iter()
        .map(|implementation| get_family(&implementation.name))
        .filter(|family| *family != "nookmq" && !family.starts_with(MIMALLOC_PREFIX))
        .collect();
    let peers: Vec<_> = peer_families
        .into_iter()
        .filter_map(|family| Some(format!("{family} {}", format_best(family)?)))
        .collect();
    Some([format_best("nookmq")?, peers.join("; ")])
}

pub fn format_results(workloads: &[WorkloadResult]) -> String {
    let mut previous_name = "";
    let rows = iterate_metrics(workloads).filter_map(|(workload, metric)| {
        let [nookmq, peers] = format_medians(workload, metric, "")?;
        let heading = if workload.name == previous_name {
            String::new()
        } else {
            format!("**{}** {}", workload.name, workload.title)
        };
        previous_name = &workload.name;
        Some([heading, metric.label().to_owned(), nookmq, peers])
    });
    format_table(["Workload", "Metric", "nookmq", "Peers"], rows)
}

pub fn format_allocators(workloads: &[WorkloadResult]) -> String {
    let rows = iterate_metrics(workloads).filter_map(|(workload, metric)| {
        let [nookmq, peers] = format_medians(workload, metric, MIMALLOC_PREFIX)?;
        Some([format!("{} {}", workload.name, metric.label()), nookmq, peers])
    });
    format_table(["Workload", "nookmq on mimalloc", "Channels on mimalloc"], rows)
}

/// Lists the peer configurations that are not the best of their family.
pub fn format_slower_configurations(workloads: &[WorkloadResult]) -> String {
    let rows = iterate_metrics(workloads).filter_map(|(workload, metric)| {
        let mut medians = Vec::new();
        for implementation in &workload.implementations {
            let name = &implementation.name;
            if !name.starts_with(MIMALLOC_PREFIX)
                && let Some(&median) = implementation.medians.get(&metric)
                && workload.get_best_median(get_family(name), metric) != Some(median)
            {
                medians.push(format!("{name} {}", metric.format_value(median)));
            }
        }
        let heading = format!("{} {}", workload.name, metric.label());
        (!medians.is_empty()).then(|| [heading, medians.join("; ")])
    });
    format_table(["Workload", "Medians"], rows)
}

pub fn format_interfaces(workloads: &[WorkloadResult]) -> String {
    let rows = workloads
        .iter()
        .filter(|workload| workload.name == INTERFACES_WORKLOAD)
        .flat_map(|workload| &workload.implementations)
        .map(|implementation| {
            let rate = implementation.medians[&Metric::Rate];
            [implementation.name.clone(), Metric::Rate.format_value(rate)]
        });
    format_table(["Interface", "1 → 1 in memory"], rows)
}

pub fn format_latency(results: &[LatencyResult], name_prefix: &str) -> String {
    let rows = results.iter().filter(|result| result.name.starts_with(name_prefix)).map(|result| {
        let [p50, p99, p999, max] = [Metric::P50, Metric::P99, Metric::P999, Metric::Max]
            .map(|metric| metric.format_value(result.medians[&metric]));
        [result.title.clone(), p50, p99, p999, max]
    });
    format_table(["Case", "p50", "p99", "p99.9", "Max"], rows)
}

/// Lists the worst case of each dimension on each back end.
pub fn format_sweep(cases: &[CaseResult]) -> String {
    let mut dimensions: BTreeMap<_, Vec<&CaseResult>> = BTreeMap::new();
    for case in cases {
        let parts: Vec<_> = case.name.split(['/', '=']).collect();
        dimensions.entry((parts[0], parts[2])).or_default().push(case);
    }
    let rows = dimensions.into_values().filter_map(|cases| {
        let worst = cases.iter().max_by(|a, b| a.compare_severity(b))?;
        let growth = cases.iter().filter_map(|case| case.growth).reduce(f64::max);
        Some([
            format!("`{}`", worst.name),
            Metric::Cost.format_value(worst.cost),
            format_ratio(worst.slowdown),
            growth.map(format_ratio).unwrap_or_default(),
            worst.format_explanation(),
        ])
    });
    format_table(
        [
            "Worst case",
            "Time per item",
            "Slowdown",
            "Max growth",
            "Reason, and ratio to the reference cost",
        ],
        rows,
    )
}
