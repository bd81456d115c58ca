//! Reads an export and adds its items to a broker.

use std::io::BufRead;
use std::sync::Arc;

use serde::de::IgnoredAny;

use super::line::LineRecord;
use super::line_reader::read_line;
use super::{FORMAT_VERSION, Result, count_item, reject_line};
use crate::broker::admin::{ExportItem, Importer};
use crate::broker::engine::Engine;
use crate::error::{Error, ImportError, Transferred};
use crate::util::escape::truncate_str;

/// A parse error quotes the invalid value, which may be as long as the line.
const MAX_ERROR_BYTES: usize = 400;

pub(crate) fn import_items(
    engine: &Arc<Engine>,
    input: impl BufRead,
) -> std::result::Result<Transferred, ImportError> {
    let start = ImportProgress { line: 1, counts: Transferred::default() };
    let mut reader = ExportReader {
        engine,
        importer: Importer::new(engine),
        added: start,
        committed: start,
        is_in_export: false,
        has_failed: false,
    };
    let result = reader.read_lines(input);
    let result = reader.commit_items().and(result);
    let ImportProgress { line, counts: imported } = reader.committed;
    result.map(|()| imported).map_err(|cause| ImportError { line, imported, cause })
}

/// A line number, and the item counts of the preceding lines.
#[derive(Clone, Copy)]
struct ImportProgress {
    line: u64,
    counts: Transferred,
}

struct ExportReader<'a> {
    engine: &'a Arc<Engine>,
    importer: Importer<'a>,
    added: ImportProgress,
    committed: ImportProgress,
    /// A `begin` line has been read, but not its `end` line.
    is_in_export: bool,
    /// A commit has failed, so the uncommitted items are lost.
    has_failed: bool,
}

impl ExportReader<'_> {
    fn read_lines(&mut self, mut input: impl BufRead) -> Result<()> {
        let mut bytes = Vec::new();
        while read_line(&mut input, &self.engine.settings.limits, &mut bytes)? {
            if let Some(line) = parse_line(&bytes)? {
                self.apply_line(line)?;
            }
            self.added.line += 1;
            if self.importer.should_commit() {
                self.commit_items()?;
            }
            bytes.clear();
        }
        if self.added.line == 1 {
            return reject_line("the input is empty; an export has at least 2 lines");
        }
        self.check_export_ended()
    }

    fn apply_line(&mut self, line: LineRecord<'_>) -> Result<()> {
        let limits = &self.engine.settings.limits;
        let item = match line {
            LineRecord::Begin { version: FORMAT_VERSION } => {
                self.check_export_ended()?;
                // A concatenated export may repeat the messages of the preceding ones.
                self.commit_items()?;
                self.importer = Importer::new(self.engine);
                self.is_in_export = true;
                return Ok(());
            }
            LineRecord::Begin { version } => {
                return reject_line(format!(
                    "this nookmq reads exports of version {FORMAT_VERSION}, not {version}"
                ));
            }
            LineRecord::End {} => {
                self.is_in_export = false;
                return Ok(());
            }
            LineRecord::Subscription(line) => line.into_item(limits)?,
            LineRecord::Message(line) => line.into_item(self.engine)?,
            LineRecord::DuplicateKey { queue, key } => {
                limits.check_name(&key)?;
                ExportItem::DuplicateKey(queue.into_persistent_queue(limits)?, key.into())
            }
            LineRecord::ParkedUnit { queue, unit } => {
                limits.check_name(&unit)?;
                ExportItem::ParkedUnit(queue.into_persistent_queue(limits)?, unit.into())
            }
        };
        let is_new = match self.importer.add_item(&item) {
            // Uncommitted messages use more capacity than stored ones, and cannot be dropped.
            Err(Error::Full(_)) => {
                self.commit_items()?;
                self.importer.add_item(&item)?
            }
            added => added?,
        };
        if is_new {
            count_item(&mut self.added.counts, &item);
        }
        Ok(())
    }

    fn commit_items(&mut self) -> Result<()> {
        if !self.has_failed {
            self.importer.commit_items().inspect_err(|_| self.has_failed = true)?;
            self.committed = self.added;
        }
        Ok(())
    }

    fn check_export_ended(&self) -> Result<()> {
        if self.is_in_export {
            return reject_line(
                r#"the export is truncated: its last line, {"end":{}}, is missing"#,
            );
        }
        Ok(())
    }
}

/// Returns `None` for a blank line.
fn parse_line(bytes: &[u8]) -> Result<Option<LineRecord<'_>>> {
    let Ok(text) = std::str::from_utf8(bytes) else {
        return reject_line("the line is not valid UTF-8");
    };
    let text = text.trim_start_matches('\u{feff}').trim_end();
    if text.is_empty() {
        return Ok(None);
    }
    serde_json::from_str(text).map(Some).or_else(|error| {
        let message = error.to_string();
        let column = error.column();
        // The parser receives one line at a time, so it always reports line 1.
        let message = message
            .strip_suffix(&format!(" at line 1 column {column}"))
            .unwrap_or(&message);
        let message = truncate_str(message, MAX_ERROR_BYTES);
        if error.is_data() {
            reject_line(format!("{message} (column {column})"))
        } else if serde_json::from_str::<IgnoredAny>(text).is_ok() {
            // The parser reports a wrongly structured enum as a syntax error.
            reject_line(format!(r#"expected an object with one key that names its kind, such as {{"int": 1}} or {{"queue": "orders"}} (column {column})"#))
        } else {
            reject_line(format!(
                "the line is not a single valid JSON object: {message} (column {column}); an export is JSON Lines, with one object and a line feed on each line"
            ))
        }
    })
}
