//! AMQP frames: an eight-byte header, a performative and an optional payload.

use bytes::{Buf, BufMut, BytesMut};
use serde_amqp::serde::Serialize;
use serde_amqp::serde::de::DeserializeOwned;

use super::errors::create_malformed_error;
use super::validate::split_validated_value;
use super::value::{decode_value, write_value};
use crate::error::Error;

/// The maximum size of an incoming frame. Larger messages span several frames.
pub(crate) const MAX_FRAME_BYTES: u32 = 1 << 20;
/// The frame size that every peer must accept.
pub(crate) const MIN_MAX_FRAME_BYTES: u32 = 512;
const HEADER_BYTES: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum FrameType {
    Amqp = 0,
    Sasl = 1,
}

pub(crate) struct Frame {
    pub channel: u16,
    body: BytesMut,
}

impl Frame {
    /// Removes the first frame from `input` if it is complete. Skips heartbeats.
    pub(crate) fn split_from(
        input: &mut BytesMut,
        frame_type: FrameType,
    ) -> Result<Option<Self>, Error> {
        while let Some(mut header) = input.get(..HEADER_BYTES) {
            let size = header.get_u32();
            let body_offset = 4 * usize::from(header.get_u8());
            let type_code = header.get_u8();
            let channel = header.get_u16();
            if size > MAX_FRAME_BYTES {
                return Err(create_malformed_error(format_args!(
                    "a frame of {size} bytes exceeds the negotiated limit of {MAX_FRAME_BYTES}"
                )));
            }
            let size = size as usize;
            if !(HEADER_BYTES..=size).contains(&body_offset) || type_code != frame_type as u8 {
                return Err(create_malformed_error(format_args!(
                    "frame header is not valid: size={size}, offset={body_offset}, type={type_code}"
                )));
            }
            if input.len() < size {
                break;
            }
            let mut body = input.split_to(size);
            body.advance(body_offset);
            if !body.is_empty() {
                return Ok(Some(Self { channel, body }));
            } else if let FrameType::Sasl = frame_type {
                return Err(create_malformed_error("a SASL frame is empty"));
            }
        }
        Ok(None)
    }

    /// Decodes the performative and returns it with the payload that follows it.
    pub(crate) fn decode_performative<T: DeserializeOwned>(&self) -> Result<(T, &[u8]), Error> {
        let mut payload = &self.body[..];
        let performative = split_validated_value(&mut payload)?;
        if !performative.has_undecodable_array() {
            return Ok((decode_value(performative)?, payload));
        }
        let mut normalized = Vec::new();
        performative.write_with_empty_arrays_as_null(&mut normalized);
        Ok((decode_value(split_validated_value(&mut &normalized[..])?)?, payload))
    }
}

/// Appends a frame to `output`.
pub(crate) fn write_frame(
    output: &mut BytesMut,
    frame_type: FrameType,
    channel: u16,
    performative: &impl Serialize,
    payload: &[u8],
) {
    let start = output.len();
    write_header(output, frame_type, channel);
    write_value(output, performative);
    output.put_slice(payload);
    let size = (output.len() - start) as u32;
    output[start..start + 4].copy_from_slice(&size.to_be_bytes());
}

pub(crate) fn write_heartbeat(output: &mut BytesMut) {
    write_header(output, FrameType::Amqp, 0);
}

fn write_header(output: &mut BytesMut, frame_type: FrameType, channel: u16) {
    output.put_u32(HEADER_BYTES as u32);
    output.put_u8((HEADER_BYTES / 4) as u8);
    output.put_u8(frame_type as u8);
    output.put_u16(channel);
}
