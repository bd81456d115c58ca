//! The annotation of a moved message, which overrides the dead-letter headers of its stored body.

use super::optional_fields::{read_fields, write_field};
use crate::message::{DeadLetterProvenance, Message, codec};
use crate::names::Destination;
use crate::util::varint::{ByteReader, ByteWriter};

/// The dead-letter headers. It is empty for a message that has been redriven.
const DEAD_LETTER_FIELD: u8 = 0;
const UNIT_SEQUENCE_FIELD: u8 = 1;
const ARRIVAL_SEQUENCE_FIELD: u8 = 2;
const FINGERPRINT_FIELD: u8 = 3;
const TRACKED_VALUE_FIELD: u8 = 4;

pub(super) fn encode_annotation(message: &Message) -> Vec<u8> {
    let mut output = Vec::new();
    let dead_letter = message.dead_letter_info();
    write_field(&mut output, DEAD_LETTER_FIELD, |field| {
        if let Some(dead_letter) = dead_letter {
            codec::write_dead_letter(field, dead_letter);
        }
    });
    let provenance =
        dead_letter.map_or_else(Default::default, |dead_letter| dead_letter.provenance);
    for (tag, value) in [
        (UNIT_SEQUENCE_FIELD, provenance.unit_sequence_bits),
        (ARRIVAL_SEQUENCE_FIELD, provenance.arrival_sequence),
        (FINGERPRINT_FIELD, provenance.subscription_fingerprint.map(u64::from)),
        (TRACKED_VALUE_FIELD, provenance.is_latest_value_tracked.then_some(1)),
    ] {
        if let Some(value) = value {
            write_field(&mut output, tag, |field| field.write_varint(value));
        }
    }
    output
}

/// Returns `None` if `payload` or `annotation` is invalid.
#[inline]
pub(in crate::broker) fn decode_stored_message(
    payload: &[u8],
    annotation: &[u8],
    destination: &Destination,
) -> Option<Message> {
    let mut message = codec::decode_message(payload, Some(destination))?;
    if !annotation.is_empty() {
        apply_annotation(&mut message, annotation)?;
    }
    Some(message)
}

fn apply_annotation(message: &mut Message, annotation: &[u8]) -> Option<()> {
    let mut headers = None;
    let mut provenance = DeadLetterProvenance::default();
    read_fields(annotation, |tag, field: &mut ByteReader<'_>| {
        match tag {
            DEAD_LETTER_FIELD if field.0.is_empty() => headers = Some(None),
            DEAD_LETTER_FIELD => headers = Some(Some(codec::read_dead_letter(field)?)),
            UNIT_SEQUENCE_FIELD => provenance.unit_sequence_bits = Some(field.read_varint()?),
            ARRIVAL_SEQUENCE_FIELD => provenance.arrival_sequence = Some(field.read_varint()?),
            FINGERPRINT_FIELD => {
                provenance.subscription_fingerprint = Some(field.read_varint()?.try_into().ok()?)
            }
            TRACKED_VALUE_FIELD => provenance.is_latest_value_tracked = true,
            _ => {}
        }
        Some(())
    })?;
    if let Some(mut dead_letter) = headers {
        if let Some(dead_letter) = &mut dead_letter {
            dead_letter.provenance = provenance;
        }
        message.set_dead_letter(dead_letter);
    }
    Some(())
}
