//! Verifies every frame and body of a closed store.

use super::body_verifier::{BodyVerifier, VerifiedPayload};
use super::report::{ProgressMeter, StoreProgress, StoreReport};
use super::salvage_scan::SalvageScan;
use crate::error::StoreError;
use crate::store::io::Result;
use crate::store::io::directory::StoreDirectory;
use crate::store::io::disk::Disk;
use crate::store::io::os_disk::OsDisk;
use std::path::Path;
use std::sync::Arc;

/// Reads every frame and body of a store that no broker has open, without modifying the store.
///
/// The unconfirmed tail that a crash leaves is not an error. `progress` is called periodically and
/// at the end.
///
/// # Errors
///
/// Corruption is listed in the report. The call fails if `directory` is not a store, is in use, has
/// a newer format or cannot be read.
pub fn verify_store(
    directory: impl AsRef<Path>,
    mut progress: impl FnMut(StoreProgress),
) -> Result<StoreReport, StoreError> {
    verify_disk(Arc::new(OsDisk::read_only(directory.as_ref())), &mut progress)
}

pub(crate) fn verify_disk(
    disk: Arc<dyn Disk>,
    progress: &mut dyn FnMut(StoreProgress),
) -> Result<StoreReport> {
    let mut report = StoreReport::default();
    let scan = SalvageScan::scan_store(&StoreDirectory(disk), &mut report)?;
    let mut verifier = BodyVerifier::new(&scan, report);
    let total = scan.summaries.iter().map(|summary| summary.end - summary.start).sum();
    let mut meter = ProgressMeter::new(progress, total);
    for (layout, records) in scan.summaries.iter().flat_map(|summary| summary.frames()) {
        if verifier.scanner.read_frame(layout.start)?.is_none() {
            scan.record_corrupt_frame(layout.start..layout.end(), &mut verifier.report);
        }
        let mut valid_positions = Vec::new();
        for (position, payload_len) in records.clone().collect_bodies() {
            if let VerifiedPayload::Valid(_) = verifier.read_body(position, Some(payload_len))? {
                valid_positions.push(position);
            }
        }
        for put in records.iterate_puts() {
            for (position, entries) in verifier.group_live_entries(&put) {
                if valid_positions.binary_search(&position).is_ok()
                    || matches!(
                        verifier.read_group_payload(&put, position)?,
                        VerifiedPayload::Valid(_)
                    )
                {
                    verifier.report.entries += entries.len() as u64;
                } else {
                    verifier.report.damaged_entries += entries.len() as u64;
                }
            }
        }
        meter.advance(layout.end() - layout.start);
    }
    let mut report = verifier.report;
    let path = |&name| scan.segments.directory().get_file_path(name);
    report.set_aside = scan.quarantined_files.iter().map(path).collect();
    meter.finish();
    Ok(report)
}
