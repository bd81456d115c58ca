//! Copies the readable entries of a corrupt store into a new store.

use super::body_verifier::{BodyVerifier, VerifiedPayload};
use super::lock::lock_directory;
use super::open::recover_log;
use super::replay;
use super::report::{ProgressMeter, StoreProgress, StoreReport};
use super::salvage_scan::SalvageScan;
use crate::error::StoreError;
use crate::store::format::body::BodyRole;
use crate::store::format::record::{EntryRecord, PutRecord};
use crate::store::index::entry_index::EntryIndex;
use crate::store::io::Result;
use crate::store::io::directory::{FileName, StoreDirectory};
use crate::store::io::disk::Disk;
use crate::store::io::os_disk::OsDisk;
use crate::store::log::maintenance;
use crate::store::log::write_ahead_log::WriteAheadLog;
use crate::store::space::manager::StoreOptions;
use std::path::Path;
use std::sync::Arc;

const MAX_BATCH_BYTES: usize = 1 << 18;

/// Copies every readable entry of the store in `from` into `to`, a new or empty directory. `from`
/// is not modified. On Unix, a new directory gets the owner of `from` if the process may set it.
///
/// The sends in a corrupt frame are lost, and the messages that the frame acknowledged reappear. A
/// message with a corrupt body is omitted, and its bytes are written to a quarantine file in `to`.
/// The report lists both cases. If a crash or an error interrupts the salvage, `to` cannot be
/// opened and can be deleted.
///
/// # Errors
///
/// The call fails as [`verify_store`](crate::verify_store) does, and if `to` is not empty or cannot
/// be written.
pub fn salvage_store(
    from: impl AsRef<Path>,
    to: impl AsRef<Path>,
    mut progress: impl FnMut(StoreProgress),
) -> Result<StoreReport, StoreError> {
    let from = OsDisk::read_only(from.as_ref());
    let to = OsDisk::with_owner_of(to.as_ref(), &from);
    salvage_disk(Arc::new(from), Arc::new(to), &mut progress)
}

pub(crate) fn salvage_disk(
    from: Arc<dyn Disk>,
    to: Arc<dyn Disk>,
    progress: &mut dyn FnMut(StoreProgress),
) -> Result<StoreReport> {
    let mut report = StoreReport::default();
    let (from, to) = (StoreDirectory(from), StoreDirectory(to));
    let mut scan = SalvageScan::scan_store(&from, &mut report)?;
    to.create_directory()?;
    let listing = to.list_files()?;
    if listing.has_store_files() || listing.has_unknown_files {
        return Err(StoreError::NotEmpty { folder: to.path() });
    }
    let (lock, listing) = lock_directory(&to, true)?;
    to.write_file_durably(FileName::Salvaging, &[])?;
    let log = recover_log(&to, &listing, StoreOptions::default(), |_| {})?;
    for &name in &scan.quarantined_files {
        report.set_aside.push(to.get_file_path(name));
        to.write_file_durably(name, &from.open_file(name)?.read_all()?)?;
    }

    let summaries = std::mem::take(&mut scan.summaries);
    let mut meter = ProgressMeter::new(progress, scan.index.live_bytes());
    let verifier = BodyVerifier::new(&scan, report);
    let mut writer = SalvageWriter {
        index: &scan.index,
        verifier,
        log: &log,
        batch: Vec::new(),
        batch_bytes: 0,
    };
    let mut result = Ok(());
    replay::for_each_put(summaries, |put| {
        if result.is_ok() {
            result = writer.salvage_put(put, &mut meter);
        }
    });
    result?;
    writer.write_batch()?;
    while maintenance::run_next_job(&log) {}
    log.close();
    if let Some(error) = log.get_failure() {
        return Err(error);
    }
    drop(lock);
    to.remove_file(FileName::Salvaging)?;
    to.sync()?;
    meter.finish();
    Ok(writer.verifier.report)
}

/// Entries that share `meta` and `payload`.
struct SalvagedPut {
    entries: Vec<EntryRecord>,
    meta: Vec<u8>,
    payload: Vec<u8>,
    annotations: Vec<(u64, Vec<u8>)>,
}

/// Copies entries into the new store, in batches that each become a frame.
struct SalvageWriter<'a> {
    /// The index of the corrupt store.
    index: &'a EntryIndex,
    verifier: BodyVerifier<'a>,
    log: &'a WriteAheadLog,
    batch: Vec<SalvagedPut>,
    batch_bytes: usize,
}

impl SalvageWriter<'_> {
    fn salvage_put(&mut self, put: &PutRecord<'_>, meter: &mut ProgressMeter<'_>) -> Result<()> {
        for (position, entries) in self.verifier.group_live_entries(put) {
            let entry_count = entries.len() as u64;
            meter.advance(u64::from(put.get_live_bytes_per_entry()) * entry_count);
            match self.verifier.read_group_payload(put, position)? {
                VerifiedPayload::Valid(payload) => {
                    let (meta, payload) = (put.meta.to_vec(), payload.to_vec());
                    let annotations = self.read_annotations(&entries)?;
                    self.verifier.report.entries += entry_count;
                    self.batch_bytes += size_of_val(&entries[..]) + meta.len() + payload.len();
                    self.batch.push(SalvagedPut { entries, meta, payload, annotations });
                    continue;
                }
                VerifiedPayload::Corrupt(payload) => {
                    let (directory, name) =
                        (self.log.segments.directory(), FileName::Quarantined(entries[0].id));
                    directory.write_file_durably(name, payload)?;
                    self.verifier.report.set_aside.push(directory.get_file_path(name));
                }
                VerifiedPayload::Missing => {}
            }
            self.verifier.report.damaged_entries += entry_count;
        }
        if self.batch_bytes >= MAX_BATCH_BYTES { self.write_batch() } else { Ok(()) }
    }

    /// Returns the valid annotations of `entries`. An entry is salvaged even if its annotation is lost.
    fn read_annotations(&mut self, entries: &[EntryRecord]) -> Result<Vec<(u64, Vec<u8>)>> {
        let mut annotations = Vec::new();
        for entry in entries {
            if let Some(link) = self.index.get_link(entry.id, BodyRole::Annotation)
                && let VerifiedPayload::Valid(annotation) =
                    self.verifier.read_body(link.position, None)?
            {
                self.batch_bytes += annotation.len();
                annotations.push((entry.id, annotation.to_vec()));
            }
        }
        Ok(annotations)
    }

    fn write_batch(&mut self) -> Result<()> {
        let (end, ()) = self.log.append_frame(|frame| {
            for put in self.batch.drain(..) {
                frame.copy_entries(&put.entries, &put.meta, &put.payload, true);
                for (id, annotation) in put.annotations {
                    frame.add_linked_body(id, BodyRole::Annotation, &annotation, true);
                }
            }
        })?;
        self.batch_bytes = 0;
        self.log.write_up_to(end)
    }
}
