//! The `export` command.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use indicatif::ProgressBar;
use nookmq::{Broker, TransferError, Transferred};

use super::arguments::is_standard_stream;
use super::error::{CommandError, Result};
use super::output::Output;
use super::progress;

pub fn export_store(broker: &Broker, path: &Path, output: &mut Output) -> Result {
    let depth = broker.stats()?.queues.iter().map(|queue| queue.depth()).sum();
    if is_standard_stream(path) {
        // On one terminal, the progress bar and the export would overwrite each other.
        let bar = if io::stdout().is_terminal() {
            ProgressBar::hidden()
        } else {
            progress::start_bar("Exporting", depth)
        };
        broker.export(LineCountingWriter(io::stdout().lock(), bar))?;
        return Ok(());
    }
    let file = create_private_file(path)
        .map_err(|error| CommandError::from_file_error("create", path, error))?;
    let exported = export_to_file(broker, &file, path, progress::start_bar("Exporting", depth));
    drop(file);
    let exported = exported.map_err(|error| {
        // A partial export must not be mistaken for a backup. If the removal fails, an import still
        // detects the truncation.
        _ = fs::remove_file(path);
        match error {
            TransferError::Io(error) => CommandError::from_file_error("write", path, error),
            other => other.into(),
        }
    })?;
    output.print_result(&exported, || [format!("Exported {exported}.")])
}

fn export_to_file(
    broker: &Broker,
    file: &File,
    path: &Path,
    bar: ProgressBar,
) -> std::result::Result<Transferred, TransferError> {
    let exported = broker.export(LineCountingWriter(file, bar))?;
    file.sync_all()?;
    // Sync the directory entry, unless the process lacks permission to open the directory.
    if let Some(Ok(directory)) = std::path::absolute(path)?.parent().map(File::open) {
        directory.sync_all()?;
    }
    Ok(exported)
}

/// An export contains the messages, so only its owner may access it, as with the store.
fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path)
}

struct LineCountingWriter<W>(W, ProgressBar);

impl<W: Write> Write for LineCountingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written_length = self.0.write(bytes)?;
        self.1.inc(bytes[..written_length].iter().filter(|byte| **byte == b'\n').count() as u64);
        Ok(written_length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
