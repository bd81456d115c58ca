//! Export and import of a broker's content as JSON Lines. `docs/command.md` describes the format.

mod line;
mod line_reader;
mod message;
mod name;
mod reader;
mod value;

use std::io::{BufWriter, Write};

use line::LineRecord;
pub(crate) use reader::import_items;

use crate::broker::admin::ExportItem;
use crate::broker::engine::Engine;
use crate::error::{TransferError, Transferred};
use crate::util::escape::write_json_line;

const FORMAT_VERSION: u32 = 1;

type Result<T> = std::result::Result<T, TransferError>;

fn reject_line<T>(reason: impl Into<String>) -> Result<T> {
    Err(TransferError::Malformed(reason.into()))
}

fn count_item(counts: &mut Transferred, item: &ExportItem) {
    *match item {
        ExportItem::Subscription(_) => &mut counts.subscriptions,
        ExportItem::Message(..) => &mut counts.messages,
        ExportItem::DuplicateKey(..) => &mut counts.duplicate_keys,
        ExportItem::ParkedUnit(..) => &mut counts.parked_units,
    } += 1;
}

pub(crate) fn export_items(
    engine: &std::sync::Arc<Engine>,
    output: impl Write,
) -> Result<Transferred> {
    let mut output = BufWriter::with_capacity(64 << 10, output);
    let mut exported = Transferred::default();
    write_json_line(&mut output, &LineRecord::Begin { version: FORMAT_VERSION })?;
    crate::broker::admin::export_items(engine, |item| {
        count_item(&mut exported, &item);
        Result::Ok(write_json_line(&mut output, &LineRecord::from_item(&item))?)
    })?;
    write_json_line(&mut output, &LineRecord::End {})?;
    output.flush()?;
    Ok(exported)
}
