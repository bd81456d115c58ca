//! Writes results to standard output as text or JSON, with control characters escaped.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};

use serde::Serialize;

use super::error::Result;
use super::escape::{Escaped, write_json_line};

pub struct Output {
    stdout: BufWriter<StdoutLock<'static>>,
    is_terminal: bool,
    is_json: bool,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        let stdout = io::stdout().lock();
        Self { is_terminal: stdout.is_terminal(), stdout: BufWriter::new(stdout), is_json }
    }

    /// Prints one result: `json` in JSON mode, and otherwise the text from `format_lines`.
    pub fn print_result<L: IntoIterator<Item: Display>>(
        &mut self,
        json: &impl Serialize,
        format_lines: impl FnOnce() -> L,
    ) -> Result {
        if self.is_json {
            write_json_line(&mut self.stdout, json)?;
        } else {
            for line in format_lines() {
                writeln!(self.stdout, "{}", Escaped(&line.to_string()))?;
            }
        }
        if self.is_terminal { self.flush() } else { Ok(()) }
    }

    /// Prints `line`, except in JSON mode.
    pub fn print_text(&mut self, line: &str) -> Result {
        if self.is_json {
            return Ok(());
        }
        self.print_result(&(), || [line])
    }

    pub fn flush(&mut self) -> Result {
        Ok(self.stdout.flush()?)
    }
}

/// Formats a count with its noun, such as `1 message` or `2 messages`.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
