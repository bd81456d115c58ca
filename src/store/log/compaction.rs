//! Copies the oldest range's live entries to the end of the log, so that the range can be deleted.

use super::frame::FrameBuilder;
use super::maintenance::{self, SYNC_INTERVAL_BYTES};
use super::scanner::LogScanner;
use super::summary::LogSummary;
use super::write_ahead_log::WriteAheadLog;
use crate::error::StoreError;
use crate::store::format::body::{self, BodyRole, ChecksumStatus};
use crate::store::format::record::{BodyLink, PutRecord};
use crate::store::io::Result;
use crate::store::space::manager::{MaintenanceJob, SummaryRange};
use crate::util::sync::Instant;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::time::Duration;

/// Senders wait while a batch is appended, so batches are small.
const MAX_BATCH_BODIES: usize = 256;
const MAX_BATCH_BYTES: usize = 1 << 17;
const MAX_LINKS_PER_LOCK: usize = 2048;
/// Foreground syncs also flush the copies, so under load compaction sleeps this many times longer
/// than it runs.
const SLEEP_RATIO: u32 = 12;
const MAX_SLEEP_DURATION: Duration = Duration::from_millis(20);

pub(crate) fn copy_live_entries(log: &WriteAheadLog) -> Result<()> {
    let tail = log.tail.lock();
    let start = tail.space.start;
    let Some(SummaryRange { end, .. }) = tail.space.oldest_range() else {
        return Ok(());
    };
    drop(tail);
    let mut scanner = LogScanner::new(&log.segments, log.salt, end);
    let summary = LogSummary::load_or_scan(&mut scanner, start, end)?;
    let live_puts = collect_live_puts(log, &summary);
    if log.space_reserve.is_disk_full() {
        check_space_for_copies(log, &live_puts, end)?;
    }
    let mut compactor = Compactor::new(log, scanner);
    compactor.copy_bodies(live_puts.into_iter().map(LiveBody::Put))?;
    // A concurrent move links a new entry to the range, for as long as its source is in the range.
    while let links = collect_links(log, end)
        && !links.is_empty()
    {
        compactor.copy_bodies(links.into_iter().map(|(id, link)| LiveBody::Linked(id, link)))?;
    }
    Ok(())
}

/// Fails unless the space that the store owns on a full disk can hold the range's live bodies.
fn check_space_for_copies(
    log: &WriteAheadLog,
    live_puts: &[PutRecord<'_>],
    range_end: u64,
) -> Result<()> {
    // On a full disk the reserve grows into all free space, so its length measures that space.
    maintenance::resize_reserve(log)?;
    let get_copy_size =
        |put: &PutRecord<'_>| body::get_size(put.payload_len) + put.meta.len() as u64 + 16;
    let link_sizes =
        collect_links(log, range_end).into_iter().map(|(_, link)| u64::from(link.live_bytes));
    let copy_bytes: u64 = live_puts.iter().map(get_copy_size).chain(link_sizes).sum();
    let status = log.get_status(&log.tail.lock());
    if status.is_disk_full && copy_bytes > status.get_allocated_bytes() {
        return Err(StoreError::DiskFull { file: log.segments.directory().path() });
    }
    Ok(())
}

fn collect_live_puts<'a>(log: &WriteAheadLog, summary: &'a LogSummary) -> Vec<PutRecord<'a>> {
    let mut puts = summary.frames().flat_map(|(_, records)| records.iterate_puts()).peekable();
    let (mut live_puts, mut batch) = (Vec::new(), Vec::new());
    while puts.peek().is_some() {
        batch.extend(puts.by_ref().take(MAX_BATCH_BODIES));
        let tail = log.tail.lock();
        live_puts.extend(
            batch.drain(..).filter(|put| tail.index.iterate_live_entries(put).next().is_some()),
        );
    }
    live_puts
}

/// Returns the links to bodies before `range_end`, in position order. A moved entry has a higher
/// id than its source, so the scan cannot miss both.
fn collect_links(log: &WriteAheadLog, range_end: u64) -> Vec<(u64, BodyLink)> {
    let mut links = Vec::new();
    for role in BodyRole::ALL {
        let mut next_id = Some(0);
        while let Some(first_id) = next_id {
            let tail = log.tail.lock();
            let mut unread_links = tail.index.iterate_links(role, first_id);
            let batch = unread_links.by_ref().take(MAX_LINKS_PER_LOCK);
            links.extend(batch.filter(|(_, link)| link.position < range_end));
            next_id = unread_links.next().map(|(id, _)| id);
        }
    }
    links.sort_unstable_by_key(|(_, link)| link.position);
    links
}

/// A body that was live when the index was last queried.
enum LiveBody<'a> {
    Put(PutRecord<'a>),
    /// The id of an entry, and its link to the body.
    Linked(u64, BodyLink),
}

/// Copies the bodies of one range in batches, each of which becomes a frame.
struct Compactor<'a> {
    log: &'a WriteAheadLog,
    scanner: LogScanner<'a>,
    /// Each body, the range of its payload in `payloads`, and whether its checksum is valid.
    batch: Vec<(LiveBody<'a>, Range<usize>, bool)>,
    payloads: Vec<u8>,
    /// Maps the old position of a copied body to its new position, so that it remains shared.
    new_positions: BTreeMap<u64, u64>,
    resume_time: Instant,
    /// The end of the log when the previous batch had been appended.
    resume_position: u64,
}

impl<'a> Compactor<'a> {
    fn new(log: &'a WriteAheadLog, scanner: LogScanner<'a>) -> Self {
        Self {
            log,
            scanner,
            batch: Vec::new(),
            payloads: Vec::new(),
            new_positions: BTreeMap::new(),
            resume_time: Instant::now(),
            resume_position: log.end(),
        }
    }

    fn copy_bodies(&mut self, bodies: impl Iterator<Item = LiveBody<'a>>) -> Result<()> {
        for body in bodies {
            if !self.can_accept(&body) {
                let copied_bytes = self.append_batch()?;
                self.throttle_compaction(copied_bytes);
                let next_job = self.log.select_next_job(&self.log.tail.lock());
                if let Some(MaintenanceJob::Preallocate(len)) = next_job {
                    maintenance::preallocate_segment(self.log, len)?;
                }
            }
            let (payload, checksum_status) = match &body {
                LiveBody::Put(put) => {
                    self.scanner.read_payload(put.body_position, put.payload_len)?
                }
                LiveBody::Linked(_, link) if self.new_positions.contains_key(&link.position) => {
                    (&[][..], ChecksumStatus::Valid)
                }
                LiveBody::Linked(_, link) => self.scanner.read_linked_payload(link.position)?,
            };
            let payload_range = self.payloads.len()..self.payloads.len() + payload.len();
            self.payloads.extend_from_slice(payload);
            self.batch.push((body, payload_range, checksum_status == ChecksumStatus::Valid));
        }
        self.append_batch().map(drop)
    }

    fn can_accept(&self, body: &LiveBody<'_>) -> bool {
        let are_ids_ascending = match (self.batch.last(), body) {
            (Some((LiveBody::Put(last), ..)), LiveBody::Put(put)) => last.first_id < put.first_id,
            _ => true,
        };
        are_ids_ascending
            && self.batch.len() < MAX_BATCH_BODIES
            && self.payloads.len() < MAX_BATCH_BYTES
    }

    /// Appends the copies and returns the frame's size.
    fn append_batch(&mut self) -> Result<u64> {
        let log = self.log;
        let (end, start) = log.append_frame(|frame| {
            self.write_copies(frame);
            log.end()
        })?;
        self.payloads.clear();
        if end.saturating_sub(log.synced_position()) >= SYNC_INTERVAL_BYTES {
            log.sync_up_to(end)?;
        } else {
            log.write_up_to(end)?;
        }
        Ok(end - start)
    }

    /// Entries may have been updated or removed since they were read, so this queries the index again.
    fn write_copies(&mut self, frame: &mut FrameBuilder<'_>) {
        let mut entries = Vec::new();
        for (body, payload_range, is_valid) in self.batch.drain(..) {
            let payload = &self.payloads[payload_range];
            match body {
                LiveBody::Put(put) => {
                    entries.clear();
                    entries.extend(frame.index().iterate_live_entries(&put));
                    if entries.is_empty() {
                        continue;
                    }
                    let position = frame.copy_entries(&entries, put.meta, payload, is_valid);
                    if put.entries.count() > 1 {
                        self.new_positions.insert(put.body_position, position);
                    }
                }
                LiveBody::Linked(id, link)
                    if frame.index().get_link(id, link.role) == Some(link) =>
                {
                    match self.new_positions.entry(link.position) {
                        Entry::Occupied(copy) => {
                            frame.add_link(id, BodyLink::new(link.role, *copy.get(), 0))
                        }
                        Entry::Vacant(copy) => {
                            copy.insert(frame.add_linked_body(id, link.role, payload, is_valid));
                        }
                    }
                }
                LiveBody::Linked(..) => {}
            }
        }
    }

    /// Sleeps if other threads append, unless they append faster than compaction or space is low.
    fn throttle_compaction(&mut self, copied_bytes: u64) {
        let log = self.log;
        let mut tail = log.tail.lock();
        let foreground_bytes = log.end() - self.resume_position - copied_bytes;
        self.resume_position = log.end();
        if (1..copied_bytes).contains(&foreground_bytes)
            && !tail.is_closing
            && !tail.space.is_low_on_space(log.get_status(&tail))
        {
            let timeout = (self.resume_time.elapsed() * SLEEP_RATIO).min(MAX_SLEEP_DURATION);
            log.maintenance_condvar.wait_for(&mut tail, timeout);
        }
        self.resume_time = Instant::now();
    }
}
