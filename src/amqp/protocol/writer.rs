//! The output buffer of an endpoint.

use bytes::BytesMut;
use fe2o3_amqp_types::definitions::{self, Role};
use fe2o3_amqp_types::messaging::{DeliveryState, Outcome, Rejected};
use fe2o3_amqp_types::performatives::Disposition;
use fe2o3_amqp_types::transaction::TransactionalState;
use serde_amqp::serde::Serialize;

use crate::amqp::codec::frame::{self, FrameType, MIN_MAX_FRAME_BYTES};
use crate::error::Error;
use crate::util::escape::truncate_str;

/// An upper bound on the size of a frame without its payload, error and transaction id.
pub(super) const FRAME_OVERHEAD_BYTES: usize = 128;
/// An error with a description of this size fits in a frame of `MIN_MAX_FRAME_BYTES`.
const SHORT_DESCRIPTION_BYTES: usize = 256;

/// Encodes frames within the peer's size limit, and merges dispositions of consecutive deliveries.
pub(super) struct FrameWriter {
    buffer: BytesMut,
    pub max_frame_bytes: usize,
    /// The last disposition and its channel. It is encoded when the next frame cannot extend it.
    pending_disposition: Option<(u16, Disposition)>,
}

impl FrameWriter {
    pub(super) fn new() -> Self {
        Self {
            buffer: BytesMut::new(),
            max_frame_bytes: MIN_MAX_FRAME_BYTES as usize,
            pending_disposition: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.buffer.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.buffer.is_empty() && self.pending_disposition.is_none()
    }

    /// Returns the buffer, which then contains every frame that has been written.
    pub(super) fn flush_buffer(&mut self) -> &mut BytesMut {
        if let Some((channel, disposition)) = self.pending_disposition.take() {
            frame::write_frame(&mut self.buffer, FrameType::Amqp, channel, &disposition, &[]);
        }
        &mut self.buffer
    }

    pub(super) fn write_sasl_frame(&mut self, body: &impl Serialize) {
        frame::write_frame(&mut self.buffer, FrameType::Sasl, 0, body, &[]);
    }

    /// Writes a frame that is known to fit.
    pub(super) fn write_frame(&mut self, channel: u16, body: &impl Serialize, payload: &[u8]) {
        frame::write_frame(self.flush_buffer(), FrameType::Amqp, channel, body, payload);
    }

    /// Writes a frame, or returns `Error::LimitExceeded` if the frame exceeds the peer's limit.
    pub(super) fn try_write_frame(
        &mut self,
        channel: u16,
        body: &impl Serialize,
    ) -> Result<(), Error> {
        let start = self.flush_buffer().len();
        self.write_frame(channel, body, &[]);
        let size = self.buffer.len() - start;
        if size <= self.max_frame_bytes {
            return Ok(());
        }
        self.buffer.truncate(start);
        Err(Error::LimitExceeded {
            what: "the frame's size in bytes",
            size: size as u64,
            limit: self.max_frame_bytes as u64,
        })
    }

    pub(super) fn write_disposition(
        &mut self,
        channel: u16,
        role: Role,
        (first, last): (u32, u32),
        mut state: Option<DeliveryState>,
        settled: bool,
        batchable: bool,
    ) {
        if let Some(
            DeliveryState::Rejected(Rejected { error })
            | DeliveryState::TransactionalState(TransactionalState {
                outcome: Some(Outcome::Rejected(Rejected { error })),
                ..
            }),
        ) = &mut state
        {
            *error = self.fit_error(error.take());
        }
        if let Some((pending_channel, pending)) = &mut self.pending_disposition
            && *pending_channel == channel
            && pending.last.unwrap_or(pending.first).checked_add(1) == Some(first)
            && (&pending.role, pending.settled, pending.batchable) == (&role, settled, batchable)
            && pending.state == state
        {
            pending.last = Some(last);
            return;
        }
        self.flush_buffer();
        let last = (last != first).then_some(last);
        let disposition = Disposition { role, first, last, settled, state, batchable };
        self.pending_disposition = Some((channel, disposition));
    }

    /// Removes the details of an error that would make its frame exceed the peer's limit.
    pub(super) fn fit_error(
        &self,
        error: Option<definitions::Error>,
    ) -> Option<definitions::Error> {
        let mut error = error?;
        let size = serde_amqp::serialized_size(&error).unwrap_or(usize::MAX);
        if size > self.max_frame_bytes - FRAME_OVERHEAD_BYTES {
            error.info = None;
            if let Some(description) = &mut error.description {
                description.truncate(truncate_str(description, SHORT_DESCRIPTION_BYTES).len());
            }
        }
        Some(error)
    }
}
