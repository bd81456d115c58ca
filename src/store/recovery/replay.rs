//! Replays frames into the index, and iterates over puts in id order.

use crate::store::format::record::{PutRecord, Record, RecordReader};
use crate::store::index::entry_index::EntryIndex;
use crate::store::io::Result;
use crate::store::log::segments::Segments;
use crate::store::log::summary::LogSummary;
use std::collections::BTreeMap;

const MALFORMED_FRAME: &str = "a frame has a valid checksum but malformed records";

pub(crate) fn apply_summary(
    index: &mut EntryIndex,
    summary: &LogSummary,
    segments: &Segments,
) -> Result<()> {
    for (layout, records) in summary.frames() {
        if !index.apply_records(records) {
            return Err(segments.create_corruption_error(layout.start, MALFORMED_FRAME));
        }
    }
    Ok(())
}

/// Calls `visit` for every put, so that live entries appear in ascending id order, and frees each
/// summary after use.
///
/// New entries are in ascending id order in the log. Copies ascend only within their frame, so the
/// frames with copies are merged in.
pub(crate) fn for_each_put(summaries: Vec<LogSummary>, mut visit: impl FnMut(&PutRecord<'_>)) {
    let copy_frames: Vec<_> = (summaries.iter().flat_map(LogSummary::raw_frames))
        .filter(|(layout, records)| RecordReader::new(records, layout.bodies()).are_copies())
        .map(|(layout, records)| (layout, records.to_vec()))
        .collect();
    let mut copies = PutMerger::default();
    for (layout, records) in &copy_frames {
        copies.insert_run(RecordReader::new(records, layout.bodies()));
    }
    for summary in summaries {
        for (_, records) in summary.frames().filter(|(_, records)| !records.are_copies()) {
            records.for_each(
                #[inline(always)]
                |record| {
                    let Record::Put(put) = record else { return };
                    while let Some(copy) = copies.pop_below(put.first_id) {
                        visit(&copy);
                    }
                    visit(&put);
                },
            );
        }
    }
    while let Some(copy) = copies.pop_below(u64::MAX) {
        visit(&copy);
    }
}

/// Merges runs of puts that are each in ascending id order. It maps the id and the position of each
/// run's next put to that put and the run's unread records.
#[derive(Default)]
struct PutMerger<'a>(BTreeMap<(u64, u64), (PutRecord<'a>, RecordReader<'a>)>);

impl<'a> PutMerger<'a> {
    fn insert_run(&mut self, mut records: RecordReader<'a>) {
        if let Some(put) = records.read_next_put() {
            self.0.insert((put.first_id, put.body_position), (put, records));
        }
    }

    #[inline]
    fn pop_below(&mut self, id: u64) -> Option<PutRecord<'a>> {
        let (put, records) = self.0.first_entry().filter(|run| run.key().0 < id)?.remove();
        self.insert_run(records);
        Some(put)
    }
}
