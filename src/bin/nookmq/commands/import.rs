//! The `import` command.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use nookmq::{Broker, Error, StoreError};

use super::arguments::is_standard_stream;
use super::error::{CommandError, Result};
use super::output::Output;
use super::progress;
use super::store::{create_limits, create_settings};

pub fn import_file(store: &Path, path: &Path, max_message_mib: u16, output: &mut Output) -> Result {
    // Open the input first, so that a mistyped path does not create a store.
    let (input, length) =
        open_input(path).map_err(|error| CommandError::from_file_error("read", path, error))?;

    // A send adds the user and the application id after it has checked the size.
    let message_size = ((usize::from(max_message_mib) << 20) + (64 << 10)).min(1 << 30);
    let settings = create_settings().limits(create_limits().message_size(message_size));
    let open_store = || settings.clone().open_for_maintenance(store);
    let broker = progress::run_with_indicator("Opening", || match open_store() {
        Err(Error::Store(StoreError::NotAStore { .. })) => {
            Broker::open(store)?.close().and_then(|()| open_store())
        }
        result => result,
    })?;

    let bar = length.map_or_else(
        || progress::start_byte_counter("Importing"),
        |length| progress::start_bar("Importing", length),
    );
    let imported = broker.import(BufReader::with_capacity(64 << 10, bar.wrap_read(input)))?;
    drop(bar);
    broker.close()?;
    output.print_result(&imported, || [format!("Imported {imported}.")])
}

/// Returns the input, and its length if it is a regular file.
fn open_input(path: &Path) -> io::Result<(Box<dyn Read>, Option<u64>)> {
    if is_standard_stream(path) {
        return Ok((Box::new(io::stdin().lock()), None));
    }
    let mut file = BufReader::new(File::open(path)?);
    // Opening a directory succeeds; only reading it fails.
    file.fill_buf()?;
    let metadata = file.get_ref().metadata()?;
    Ok((Box::new(file), metadata.is_file().then_some(metadata.len())))
}
