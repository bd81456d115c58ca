//! Regenerates the chart and the tables of docs/performance.md and benches/README.md from the JSON
//! in benches/results.

mod chart;
#[path = "../common/mod.rs"]
mod common;
mod tables;

use common::BenchResult;
use common::results::{LatencyResult, Results, WorkloadResult};
use serde::de::DeserializeOwned;
use std::fs;
use std::path::Path;

const BENCHES_DIRECTORY: &str = env!("CARGO_MANIFEST_DIR");
const USER_PAGE: &str = "../docs/performance.md";
const DEVELOPER_PAGE: &str = "README.md";

fn main() -> BenchResult {
    common::options::read_arguments("cargo bench --bench report");
    if let Some(results) = read_results::<WorkloadResult>("peers")? {
        let Results { machine, rounds, rows } = results;
        let chart_path = Path::new(BENCHES_DIRECTORY).join("../docs/performance.svg");
        fs::write(chart_path, chart::render_chart(&rows)?)?;
        let conditions =
            format!("Measured on {machine}. Each value is the median of up to {rounds} rounds.\n");
        replace_section(USER_PAGE, "machine", &conditions)?;
        replace_section(USER_PAGE, "results", &tables::format_results(&rows))?;
        replace_section(USER_PAGE, "allocators", &tables::format_allocators(&rows))?;
        replace_section(DEVELOPER_PAGE, "interfaces", &tables::format_interfaces(&rows))?;
        replace_section(
            DEVELOPER_PAGE,
            "configurations",
            &tables::format_slower_configurations(&rows),
        )?;
    }
    if let Some(results) = read_results::<WorkloadResult>("server")? {
        replace_section(USER_PAGE, "server", &tables::format_results(&results.rows))?;
    }
    if let Some(results) = read_results::<LatencyResult>("latency")? {
        replace_section(USER_PAGE, "latency", &tables::format_latency(&results.rows, "load-"))?;
        replace_section(
            DEVELOPER_PAGE,
            "stalls",
            &tables::format_latency(&results.rows, "stall-"),
        )?;
    }
    if let Some(results) = read_results("sweep")? {
        replace_section(DEVELOPER_PAGE, "sweep", &tables::format_sweep(&results.rows))?;
    }
    Ok(())
}

/// Returns `None` if `program` has no recorded results.
fn read_results<T: DeserializeOwned>(program: &str) -> BenchResult<Option<Results<T>>> {
    let path = Path::new(BENCHES_DIRECTORY).join(format!("results/{program}.json"));
    if !path.exists() {
        eprintln!("{} does not exist; its tables are unchanged", path.display());
        return Ok(None);
    }
    Ok(Some(serde_json::from_slice(&fs::read(path)?)?))
}

/// Replaces the text between `<!-- name -->` and `<!-- /name -->` in the file `page`.
fn replace_section(page: &str, name: &str, text: &str) -> BenchResult {
    let path = Path::new(BENCHES_DIRECTORY).join(page);
    let content = fs::read_to_string(&path)?;
    let start_marker = format!("<!-- {name} -->");
    let end_marker = format!("<!-- /{name} -->");
    let (before, remainder) =
        content.split_once(&start_marker).ok_or(format!("{page} has no {start_marker}"))?;
    let (_, after) =
        remainder.split_once(&end_marker).ok_or(format!("{page} has no {end_marker}"))?;
    Ok(fs::write(path, format!("{before}{start_marker}\n\n{text}\n{end_marker}{after}"))?)
}
