//! Runs the CLI in a temporary directory.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

pub const SAMPLE: &str = include_str!("sample.jsonl");

/// A temporary working directory, in which the store directory is `store`.
pub struct CliFixture(pub TempDir);

pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CliFixture {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with_sample() -> Self {
        let fixture = Self::new();
        assert_eq!(
            fixture.run_with_stdin(&["import", "store", "-"], SAMPLE.as_bytes()).exit_code,
            0
        );
        fixture
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn create_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nookmq"));
        command.args(arguments).current_dir(&self.0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run_with_stdin(&self, arguments: &[&str], input: &[u8]) -> CommandOutput {
        let mut child = self.create_command(arguments).spawn().unwrap();
        // A failing command may close stdin before it has read all input.
        _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
        CommandOutput {
            exit_code: output.status.code().unwrap(),
            stdout: decode_utf8(output.stdout),
            stderr: decode_utf8(output.stderr),
        }
    }

    /// Asserts exit code 0 and empty stderr, and returns stdout.
    #[track_caller]
    pub fn run_successfully(&self, arguments: &[&str]) -> String {
        let output = self.run_with_stdin(arguments, b"");
        assert_eq!((output.exit_code, output.stderr.as_str()), (0, ""), "{arguments:?}");
        output.stdout
    }

    #[track_caller]
    pub fn run_json(&self, arguments: &[&str]) -> Vec<Value> {
        let lines = self.run_successfully(&[arguments, &["--json"]].concat());
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_failure(
        &self,
        arguments: &[&str],
        exit_code: i32,
        expected_text: &str,
    ) -> CommandOutput {
        let output = self.run_with_stdin(arguments, b"");
        assert_eq!(output.exit_code, exit_code, "{arguments:?}: {}", output.stderr);
        assert!(output.stderr.contains(expected_text), "{arguments:?}: {}", output.stderr);
        output
    }
}
