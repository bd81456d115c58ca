//! Reads the bodies of a store that may be corrupt, for a verification or a salvage.

use super::report::StoreReport;
use super::salvage_scan::SalvageScan;
use crate::store::format::body::{self, ChecksumStatus};
use crate::store::format::record::{EntryRecord, PutRecord};
use crate::store::io::Result;
use crate::store::log::scanner::LogScanner;
use std::collections::BTreeSet;

pub(super) enum VerifiedPayload<'a> {
    Valid(&'a [u8]),
    Corrupt(&'a [u8]),
    /// A file that contained part of the body is missing, which is reported only once.
    Missing,
}

/// Adds an error to its report for each corrupt body, however many entries share that body.
pub(super) struct BodyVerifier<'a> {
    scan: &'a SalvageScan,
    /// Linked bodies are elsewhere in the log, so they have their own read-ahead window.
    link_scanner: LogScanner<'a>,
    pub(super) scanner: LogScanner<'a>,
    corrupt_positions: BTreeSet<u64>,
    pub(super) report: StoreReport,
}

impl<'a> BodyVerifier<'a> {
    pub(super) fn new(scan: &'a SalvageScan, report: StoreReport) -> Self {
        let create_scanner = || LogScanner::new(&scan.segments, scan.salt, scan.segments.end());
        Self {
            scan,
            link_scanner: create_scanner(),
            scanner: create_scanner(),
            corrupt_positions: BTreeSet::new(),
            report,
        }
    }

    /// Reads the body at `position`. `payload_len` is `None` for a linked body.
    pub(super) fn read_body(
        &mut self,
        position: u64,
        payload_len: Option<u32>,
    ) -> Result<VerifiedPayload<'_>> {
        let (payload, checksum_status) = match payload_len {
            Some(payload_len) => self.scanner.read_payload(position, payload_len)?,
            None => self.link_scanner.read_linked_payload(position)?,
        };
        if checksum_status == ChecksumStatus::Valid {
            return Ok(VerifiedPayload::Valid(payload));
        }
        let segments = &self.scan.segments;
        if segments.find_gap(position..position + body::get_size(payload.len() as u32)).is_some() {
            return Ok(VerifiedPayload::Missing);
        }
        if self.corrupt_positions.insert(position) {
            self.report.record_error(segments.create_corrupt_body_error(position));
        }
        Ok(VerifiedPayload::Corrupt(payload))
    }

    /// Returns the live entries of `put`, grouped by the position of their payload.
    pub(super) fn group_live_entries(&self, put: &PutRecord<'_>) -> Vec<(u64, Vec<EntryRecord>)> {
        let index = &self.scan.index;
        let mut groups: Vec<(u64, Vec<_>)> = Vec::new();
        for entry in index.iterate_live_entries(put) {
            let position =
                index.get_payload_link(entry.id).map_or(put.body_position, |link| link.position);
            match groups.last_mut() {
                Some((last_position, entries)) if *last_position == position => entries.push(entry),
                _ => groups.push((position, vec![entry])),
            }
        }
        groups
    }

    /// Reads the payload at `position` of a group of the entries of `put`.
    pub(super) fn read_group_payload(
        &mut self,
        put: &PutRecord<'_>,
        position: u64,
    ) -> Result<VerifiedPayload<'_>> {
        self.read_body(position, (position == put.body_position).then_some(put.payload_len))
    }
}
