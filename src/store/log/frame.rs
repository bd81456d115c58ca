//! Building one frame at the end of the log.

use crate::error::StoreError;
use crate::store::format::body::{self, BodyRole};
use crate::store::format::frame_header::{FRAME_HEADER_BYTES, FrameHeader, FrameLayout};
use crate::store::format::record::{
    BodyLink, DeliveryState, EntryId, EntryRecord, Record, RecordReader, RecordWriter,
};
use crate::store::index::entry_index::EntryIndex;
use crate::store::io::Result;

const MAX_ANNOTATION_BYTES: usize = 1 << 16;

/// Changes that reach the disk atomically.
pub(crate) struct FrameBuilder<'a> {
    salt: u32,
    start: u64,
    /// The frames that are not yet written, ending with this frame.
    pending_frames: &'a mut Vec<u8>,
    /// The length to which `pending_frames` is truncated on drop.
    committed_len: usize,
    records: &'a mut RecordWriter,
    index: &'a mut EntryIndex,
    next_id: u64,
    is_too_large: bool,
}

impl<'a> FrameBuilder<'a> {
    pub(crate) fn begin(
        salt: u32,
        start: u64,
        pending_frames: &'a mut Vec<u8>,
        records: &'a mut RecordWriter,
        index: &'a mut EntryIndex,
    ) -> Self {
        let (committed_len, next_id) = (pending_frames.len(), index.next_id());
        pending_frames.extend_from_slice(&[0; FRAME_HEADER_BYTES]);
        Self {
            salt,
            start,
            pending_frames,
            committed_len,
            records,
            index,
            next_id,
            is_too_large: false,
        }
    }

    /// Adds one entry for each of `owners`, with consecutive ids, and returns the first id. The
    /// entries share `meta` and the payload. `write_payload` must only append to its argument.
    pub(crate) fn put_entries(
        &mut self,
        owners: &[u64],
        meta: &[u8],
        write_payload: impl FnOnce(&mut Vec<u8>),
    ) -> EntryId {
        let first_id = self.next_id;
        if !owners.is_empty() {
            let (_, payload_len) = self.push_body(true, write_payload);
            self.records.write_put(first_id, owners, meta, payload_len);
            self.next_id += owners.len() as u64;
        }
        EntryId::from_nonzero(first_id)
    }

    /// Adds an entry that shares the stored payload of `source_id`, without reading or copying it.
    /// The entry has no annotation and the default delivery state. The caller removes the source,
    /// at any point in this frame.
    ///
    /// Returns `None` unless the source was live before this frame or was added by this frame.
    pub(crate) fn move_entry(
        &mut self,
        source_id: EntryId,
        owner: u64,
        meta: &[u8],
    ) -> Option<EntryId> {
        let source_id = source_id.get();
        let link =
            self.index.get_payload_link(source_id).or_else(|| self.find_new_payload(source_id))?;
        let id = self.put_entries(&[owner], meta, |_| {});
        self.records.write_link(id.get(), link);
        Some(id)
    }

    /// Returns a link to the payload of an entry that this frame adds, which is not yet indexed.
    fn find_new_payload(&mut self, id: u64) -> Option<BodyLink> {
        if !(self.index.next_id()..self.next_id).contains(&id) {
            return None;
        }
        let bodies = self.start + FRAME_HEADER_BYTES as u64..self.get_next_body_position();
        let mut payload_link = None;
        RecordReader::new(self.records.finish(), bodies).for_each(|record| match record {
            Record::Put(put) if put.first_id <= id => {
                let body_bytes = put.payload_len as usize / put.entries.count();
                payload_link =
                    Some(BodyLink::new(BodyRole::Payload, put.body_position, body_bytes));
            }
            Record::Link(linked_id, link) if linked_id == id && link.role == BodyRole::Payload => {
                payload_link = Some(link);
            }
            _ => {}
        });
        payload_link
    }

    /// Sets or replaces an entry's annotation. An id that is not live is ignored. An `annotation`
    /// above [`MAX_ANNOTATION_BYTES`] fails the frame with `StoreError::TooLarge`.
    pub(crate) fn set_annotation(&mut self, id: EntryId, annotation: &[u8]) {
        self.is_too_large |= annotation.len() > MAX_ANNOTATION_BYTES;
        self.add_linked_body(id.get(), BodyRole::Annotation, annotation, true);
    }

    /// Adds a body, links the entry `id` to it and returns the body's position.
    pub(in crate::store) fn add_linked_body(
        &mut self,
        id: u64,
        role: BodyRole,
        payload: &[u8],
        is_valid: bool,
    ) -> u64 {
        let (position, payload_len) =
            self.push_body(is_valid, |buffer| buffer.extend_from_slice(payload));
        self.records.write_body(payload_len);
        self.add_link(id, BodyLink::new(role, position, body::HEADER_BYTES + payload.len()));
        position
    }

    pub(in crate::store) fn add_link(&mut self, id: u64, link: BodyLink) {
        self.records.write_link(id, link);
    }

    /// Replaces an entry's delivery state. An id that is not live is ignored.
    pub(crate) fn set_delivery_state(&mut self, id: EntryId, delivery_state: DeliveryState) {
        self.records.write_delivery_state(id.get(), delivery_state);
    }

    /// Removes an entry. An id that is not live is ignored.
    pub(crate) fn remove_entry(&mut self, id: EntryId) {
        self.records.write_remove(id.get());
    }

    /// Rewrites `entries` under their existing ids. Ids must ascend within a frame. Returns the
    /// position of their new body.
    pub(in crate::store) fn copy_entries(
        &mut self,
        entries: &[EntryRecord],
        meta: &[u8],
        payload: &[u8],
        is_valid: bool,
    ) -> u64 {
        let (position, payload_len) =
            self.push_body(is_valid, |buffer| buffer.extend_from_slice(payload));
        self.records.write_copy(entries, meta, payload_len);
        // Replay ignores the earlier link records once the entries' earlier put is deleted.
        for entry in entries {
            for link in
                BodyRole::ALL.map(|role| self.index.get_link(entry.id, role)).into_iter().flatten()
            {
                self.add_link(entry.id, link);
            }
        }
        position
    }

    /// The live entries as they were before this frame.
    pub(crate) fn index(&self) -> &EntryIndex {
        self.index
    }

    fn get_next_body_position(&self) -> u64 {
        self.start + (self.pending_frames.len() - self.committed_len) as u64
    }

    /// Returns the body's position and its payload length.
    fn push_body(
        &mut self,
        is_valid: bool,
        write_payload: impl FnOnce(&mut Vec<u8>),
    ) -> (u64, u64) {
        let position = self.get_next_body_position();
        let body_offset = self.pending_frames.len();
        self.pending_frames.extend_from_slice(&[0; body::HEADER_BYTES]);
        write_payload(self.pending_frames);
        body::write_header(self.salt, position, &mut self.pending_frames[body_offset..], is_valid);
        let payload_len = (self.pending_frames.len() - body_offset - body::HEADER_BYTES) as u64;
        self.is_too_large |= payload_len > u32::MAX.into();
        (position, payload_len)
    }

    /// Completes the frame, applies it to the index and returns its end position. A frame that is
    /// dropped without this call, as in a panic, has no effect.
    pub(crate) fn finish(mut self, synced_position: u64) -> Result<u64> {
        let records = self.records.finish();
        if records.is_empty() {
            return Ok(self.start);
        }
        let (Ok(records_len), false) = (u32::try_from(records.len()), self.is_too_large) else {
            return Err(StoreError::TooLarge);
        };
        let bodies_len =
            (self.pending_frames.len() - self.committed_len - FRAME_HEADER_BYTES) as u64;
        let layout = FrameLayout { start: self.start, bodies_len, records_len };
        let header = FrameHeader { layout, synced_position }.encode(self.salt, records);
        self.pending_frames[self.committed_len..][..FRAME_HEADER_BYTES].copy_from_slice(&header);
        self.pending_frames.extend_from_slice(records);
        self.committed_len = self.pending_frames.len();
        let is_valid = self.index.apply_records(RecordReader::new(records, layout.bodies()));
        debug_assert!(is_valid, "the frame at position {} has malformed records", self.start);
        Ok(layout.end())
    }
}

impl Drop for FrameBuilder<'_> {
    fn drop(&mut self) {
        self.pending_frames.truncate(self.committed_len);
        self.records.clear();
    }
}
