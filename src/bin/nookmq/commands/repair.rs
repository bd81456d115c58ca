//! The `verify` and `salvage` commands.

use std::path::Path;

use indicatif::ProgressBar;
use nookmq::{StoreProgress, StoreReport};
use serde_json::json;

use super::error::{CommandError, ExitStatus, Result};
use super::output::Output;
use super::progress;

pub fn verify_store(store: &Path, output: &mut Output) -> Result {
    let bar = progress::start_bar("Verifying", 1);
    let report = nookmq::verify_store(store, move |progress| update_bar(&bar, progress))?;
    let error_message =
        "the store is corrupt; `nookmq salvage` copies the readable entries into a new directory";
    print_report(&report, "The store has no corruption.", error_message, output)
}

pub fn salvage_store(store: &Path, new_store: &Path, output: &mut Output) -> Result {
    let bar = progress::start_bar("Salvaging", 1);
    let report =
        nookmq::salvage_store(store, new_store, move |progress| update_bar(&bar, progress))?;
    let success_message = "The store has no corruption, and every entry was copied.";
    let error_message = "the new store is ready, but omits the corrupt entries; messages whose acknowledgement was lost are redelivered";
    print_report(&report, success_message, error_message, output)
}

fn update_bar(bar: &ProgressBar, progress: StoreProgress) {
    bar.set_length(progress.total);
    bar.set_position(progress.done);
}

/// Prints `report`, and fails with `error_message` if it contains corruption.
fn print_report(
    report: &StoreReport,
    success_message: &str,
    error_message: &str,
    output: &mut Output,
) -> Result {
    let errors: Vec<_> = report.problems.iter().map(ToString::to_string).collect();
    let quarantined_files: Vec<_> =
        report.set_aside.iter().map(|file| file.to_string_lossy()).collect();
    let json = json!({
        "sound": report.is_sound(),
        "entries": report.entries,
        "damaged_entries": report.damaged_entries,
        "problems": errors,
        "more_problems": report.more_problems,
        "set_aside": quarantined_files,
    });
    output.print_result(&json, || {
        let mut lines = errors;
        if report.more_problems > 0 {
            lines.push(format!("... and {} more", report.more_problems));
        }
        for file in &quarantined_files {
            lines.push(format!("A corrupt body is quarantined in {file}"));
        }
        lines.push(format!(
            "Entries: {} valid, {} corrupt.",
            report.entries, report.damaged_entries
        ));
        if report.is_sound() {
            lines.push(success_message.to_owned());
        }
        lines
    })?;
    if !report.is_sound() {
        return Err(CommandError::new(ExitStatus::Corrupt, error_message));
    }
    Ok(())
}
