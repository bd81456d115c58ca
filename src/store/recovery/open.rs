//! Rebuilds the log and its index from a store's files.

use super::log_scan::LogScan;
use super::replay;
use crate::store::format::manifest::ManifestFile;
use crate::store::format::record::{DeliveryState, EntryId, EntryRecord};
use crate::store::index::entry_index::EntryIndex;
use crate::store::io::Result;
use crate::store::io::directory::{DirectoryListing, StoreDirectory};
use crate::store::log::segments::Segments;
use crate::store::log::summary::FRAME_CHECKSUM_MISMATCH;
use crate::store::log::write_ahead_log::WriteAheadLog;
use crate::store::space::manager::{SpaceManager, StoreOptions, SummaryRange};
use crate::store::space::reserve::SpaceReserve;

/// A live entry that was found when the store was opened.
pub(crate) struct RecoveredEntry<'a> {
    pub(crate) id: EntryId,
    pub(crate) owner: u64,
    pub(crate) meta: &'a [u8],
    pub(crate) delivery_state: DeliveryState,
}

/// Opens or creates the log in a locked `directory`, and calls `visit` for each live entry in
/// ascending id order.
pub(crate) fn recover_log(
    directory: &StoreDirectory,
    listing: &DirectoryListing,
    options: StoreOptions,
    mut visit: impl FnMut(RecoveredEntry<'_>),
) -> Result<WriteAheadLog> {
    if !listing.has_store_files() {
        ManifestFile::create(directory)?;
    }
    let mut manifest_file = ManifestFile::open(directory)?;
    let manifest = manifest_file.get();
    let segments = Segments::open(directory, listing, &manifest)?;
    let scan = LogScan::scan_log(&segments, &manifest)?;
    if scan.synced_position > scan.end {
        return Err(segments.create_corruption_error(scan.end, FRAME_CHECKSUM_MISMATCH));
    }
    let mut space = SpaceManager::new(&options, manifest.start, scan.end);
    let mut index =
        EntryIndex::new(manifest.next_id, manifest.start, space.get_granularity_bytes());
    for summary in &scan.summaries {
        replay::apply_summary(&mut index, summary, &segments)?;
    }
    for summary in &scan.summaries[..scan.saved_summary_count] {
        space.push_range(SummaryRange { end: summary.end, summary_bytes: summary.file_len() });
    }
    let space_reserve = SpaceReserve::open(directory, listing)?;
    scan.save_truncated_tail(&segments)?;
    space_reserve
        .write_or_release(|| scan.repair_log_tail(&segments, listing, &mut manifest_file))?;
    replay::for_each_put(
        scan.summaries,
        #[inline(always)]
        |put| {
            for EntryRecord { id, owner, delivery_state } in index.iterate_live_entries(put) {
                let id = EntryId::from_nonzero(id);
                visit(RecoveredEntry { id, owner, meta: put.meta, delivery_state });
            }
        },
    );
    Ok(WriteAheadLog::new(segments, space_reserve, manifest_file, index, space))
}
