//! The behaviour suite: `*.scenario` scripts and `selectors.jsonl`, as `scenarios/FORMAT.md`
//! describes them.
//!
//! `NOOKMQ_SCENARIOS` overrides their directory. `NOOKMQ_BACKEND` selects one backend: `memory`,
//! `file`, `server` (a nookmq server on a loopback socket), `amqp` (the broker at `NOOKMQ_AMQP_URL`, or
//! else an Artemis that the runner starts) or `classic`. If it is unset, the first three run.
//! `--nocapture` shows the counts.

mod scenario_runner;

use std::path::{Path, PathBuf};

use scenario_runner::backend::Backend;
use scenario_runner::{CaseResults, read_files};

fn get_scenario_directory() -> PathBuf {
    std::env::var_os("NOOKMQ_SCENARIOS").map_or_else(|| "tests/scenarios".into(), Into::into)
}

fn run_files(
    backend: Backend,
    files: &[(String, String)],
    run: fn(&mut CaseResults, Backend, &str, &str),
) -> CaseResults {
    let mut results = CaseResults::default();
    files.iter().for_each(|(file, text)| run(&mut results, backend, file, text));
    results
}

/// Runs the files on every selected backend before it asserts that none failed.
fn run_and_report(
    suffix: &str,
    run: fn(&mut CaseResults, Backend, &str, &str),
    format_summary: fn(&CaseResults) -> String,
) {
    let files = read_files(&get_scenario_directory(), suffix);
    let mut failed_count = 0;
    for backend in Backend::from_environment() {
        let results = run_files(backend, &files, run);
        println!("\non the {backend:?} back end\n{results}{}", format_summary(&results));
        failed_count += results.failed.len();
        #[cfg(feature = "amqp")]
        if backend.is_third_party() {
            scenario_runner::remote::assert_documented(backend, &results.skipped);
        }
    }
    assert_eq!(failed_count, 0, "the count of failed cases must be 0");
}

#[test]
fn all_scenarios_pass() {
    run_and_report(".scenario", CaseResults::run_scenarios, |results| {
        let (passed, failed_count, skipped) =
            (results.passed, results.failed.len(), results.skipped.len());
        format!("scenarios: {passed} passed, {failed_count} failed, {skipped} skipped")
    });
}

#[test]
fn all_selector_cases_pass() {
    run_and_report("selectors.jsonl", CaseResults::run_selectors, |results| {
        let (passed, failed_count) = (results.passed, results.failed.len());
        match results.skipped.len() {
            0 => format!("selectors: {passed} passed, {failed_count} failed"),
            skipped => {
                format!("selectors: {passed} passed, {failed_count} failed, {skipped} skipped")
            }
        }
    });
}

#[test]
fn scenario_directory_contains_cases() {
    let has_files = |suffix| !read_files(&get_scenario_directory(), suffix).is_empty();
    assert!(
        has_files(".scenario") || has_files("selectors.jsonl"),
        "{} has no cases",
        get_scenario_directory().display()
    );
}

#[test]
fn additional_specification_scenarios_pass() {
    let files = read_files(Path::new("tests/scenario_runner"), "specification.scenario");
    for &backend in Backend::NOOKMQ {
        let results = run_files(backend, &files, CaseResults::run_scenarios);
        assert!(results.failed.is_empty() && results.passed > 0, "{results}");
    }
}

#[test]
fn runner_reports_line_of_wrong_result_or_unknown_token() {
    let setup = "scenario x\nconnection c\nstart c\nsession s c auto\nconsumer k s queue:q\nsend s queue:q #1 int:n=1\n";
    let run = |last_line: &str| {
        run_files(
            Backend::Memory,
            &[("f".into(), format!("{setup}{last_line}"))],
            CaseResults::run_scenarios,
        )
    };
    assert_eq!(run("receive k \"#\"1 int:n=1").passed, 1);
    for last_line in [
        "receive k none",
        "receive k #2",
        "receive k #1 long:n=1",
        "receive k #1 absent=n",
        "receive k #1 priority=5",
        "receive k #1 redelivered=true",
        "receive k #1 delivery-count=2",
        "receive k #1 persistent=false",
        "receive k #1 destination=topic:q",
        "receive k #1 expires=true",
        "receive k #1 answers=#1",
        "receive k #1 group=g",
        "drain k",
        "drain k #1 #1",
        "drain-unordered k #2",
        "browse s queue:q",
        "ack k #1",
        "restart",
        "error JMSException start c",
        "error InvalidSelectorException commit s",
        "error JMSException receive k #2",
        "error JMSException commit nobody",
        "error JMSException send s queue:q a priorty=10",
        "error Oops commit s",
        "frobnicate",
        "start c now",
        "start k",
        "needs magic",
        "origin nowhere",
        "send s queue:q \"a",
        "receive k #1 ttl=1",
    ] {
        let results = run(last_line);
        assert!(
            results.failed.len() == 1 && results.failed[0].starts_with("f:7: "),
            "{last_line}: {results}"
        );
    }
}

#[test]
fn runner_fails_selector_case_with_wrong_expectation() {
    let case = |(selector, expect)| {
        format!(
            r#"{{"selector": "{selector}", "properties": {{}}, "headers": {{}}, "expect": "{expect}"}}"#
        )
    };
    let cases = [
        ("TRUE", "no-match"),
        ("FALSE", "match"),
        ("TRUE", "invalid"),
        ("=", "no-match"),
        ("TRUE", "yes"),
        ("TRUE", "match"),
    ];
    let results = run_files(
        Backend::Memory,
        &[("f".into(), cases.map(case).join("\n"))],
        CaseResults::run_selectors,
    );
    assert_eq!((results.passed, results.failed.len()), (1, 5), "{results}");
}
