//! Each measurement runs in a fresh process, so that none inherits another's heap or threads.

use super::BenchResult;
use super::measurements::Measurements;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::{Duration, UNIX_EPOCH};
use std::{env, fs, io, panic, thread};
use tempfile::TempDir;

const MEASURE_FLAG: &str = "--measure";
const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(120);

/// Runs the measurement that `arguments` identify in a new process of `program`.
pub fn measure(program: &Path, arguments: &[&str]) -> BenchResult<Measurements> {
    Ok(serde_json::from_str(&capture_output(
        Command::new(program).arg(MEASURE_FLAG).args(arguments),
    )?)?)
}

/// Runs `command` and returns its standard output, or an error if it fails.
pub fn capture_output(command: &mut Command) -> BenchResult<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    let stdout = String::from_utf8(output.stdout)?;
    if output.status.success() {
        Ok(stdout)
    } else {
        Err(format!("{program} failed: {stdout}").into())
    }
}

/// In a process started by [`measure`], runs `measurement` and exits. Otherwise does nothing.
pub fn run_child_measurement(measurement: impl FnOnce(&[String]) -> Measurements) {
    let process_arguments: Vec<String> = env::args().skip(1).collect();
    let Some((MEASURE_FLAG, arguments)) =
        process_arguments.split_first().map(|(first, rest)| (first.as_str(), rest))
    else {
        return;
    };
    // Exit on any panic, because the other threads would otherwise block forever.
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        process::exit(1);
    }));
    thread::spawn(|| {
        thread::sleep(MEASUREMENT_TIMEOUT);
        panic!("no result after {MEASUREMENT_TIMEOUT:?}; a message may be lost");
    });
    println!(
        "{}",
        serde_json::to_string(&measurement(arguments)).expect("measurements must serialize")
    );
    process::exit(0);
}

/// Creates a directory under Cargo's target directory, because the system's temporary directory may
/// be in memory.
pub fn create_output_directory() -> io::Result<PathBuf> {
    let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
    fs::create_dir_all(&directory)?;
    Ok(directory)
}

pub fn create_temp_directory() -> TempDir {
    create_output_directory()
        .and_then(tempfile::tempdir_in)
        .expect("failed to create a temporary directory")
}

/// Includes the time, because a remote broker outlives this process and process ids are reused.
pub fn generate_unique_name(prefix: &str) -> String {
    let now = UNIX_EPOCH.elapsed().expect("the system time must be after 1970");
    format!("{prefix}-{}-{}", process::id(), now.as_nanos())
}
