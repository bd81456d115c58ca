//! Reruns the current test in a child process that the parent can kill.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const DIRECTORY_VARIABLE: &str = "NOOKMQ_CHILD_DIRECTORY";
const REPORT_PREFIX: &str = "child report: ";

/// Returns the store directory in the child process, and `None` in the parent.
pub fn get_store_directory() -> Option<PathBuf> {
    std::env::var_os(DIRECTORY_VARIABLE).map(PathBuf::from)
}

/// Sends one line from the child to the parent in a single write.
pub fn report_to_parent(text: impl std::fmt::Display) {
    let line = format!("\n{REPORT_PREFIX}{text}\n");
    print!("{line}");
}

pub struct Child {
    process: std::process::Child,
    reports: Box<dyn Iterator<Item = String>>,
}

impl Child {
    pub fn start(directory: &Path) -> Self {
        Self::spawn(&mut Command::new(std::env::current_exe().unwrap()), directory)
    }

    #[cfg(unix)]
    pub fn start_with_descriptor_limit(directory: &Path) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"ulimit -n 64 && exec "$0" "$@""#]);
        Self::spawn(shell.arg(std::env::current_exe().unwrap()), directory)
    }

    fn spawn(command: &mut Command, directory: &Path) -> Self {
        let mut process = command
            .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(DIRECTORY_VARIABLE, directory)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
        let reports = lines.filter_map(|line| Some(line.strip_prefix(REPORT_PREFIX)?.to_owned()));
        Self { process, reports: Box::new(reports) }
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// Yields the child's reports until it exits.
impl Iterator for Child {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        self.reports.next()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
