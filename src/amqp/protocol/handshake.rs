//! The protocol headers and the SASL exchange (AMQP 1.0, sections 2.2 and 5.3).

use bytes::{Buf, BytesMut};
use fe2o3_amqp_types::definitions::ConnectionError;
use fe2o3_amqp_types::sasl::{
    SaslChallenge, SaslCode, SaslInit, SaslMechanisms, SaslOutcome, SaslResponse,
};
use serde_amqp::primitives::{Array, Symbol};
use serde_amqp::serde::de::DeserializeOwned;

use super::event::CloseReason;
use super::frames::{Violation, create_violation};
use super::writer::FrameWriter;
use crate::amqp::codec::frame::{Frame, FrameType};
use crate::error::{Error, RemoteError};

const SASL_HEADER: &[u8] = b"AMQP\x03\x01\x00\x00";
const AMQP_HEADER: &[u8] = b"AMQP\x00\x01\x00\x00";
/// Bounds the memory that a peer occupies before it has authenticated.
const MAX_SASL_FRAME_BYTES: u32 = 16 << 10;

/// The state of the handshake. Each variant is named after what it waits for.
pub(super) enum Handshake {
    ServerHeader(SaslInit),
    Mechanisms(SaslInit),
    Outcome,
    ClientHeader(Array<Symbol>),
    Init,
    Response(SaslInit),
    Verification { uses_sasl: bool },
    AmqpHeader,
    Done,
}

pub(super) enum HandshakeProgress {
    Pending,
    /// One step completed. After a client's last step, it may write its open frame.
    Advanced,
    AuthenticationRequested(Option<SaslInit>),
}

impl Handshake {
    pub(super) fn start_client(credentials: SaslInit, writer: &mut FrameWriter) -> Self {
        writer.flush_buffer().extend_from_slice(SASL_HEADER);
        Self::ServerHeader(credentials)
    }

    /// Whether the local AMQP header has been written, so that AMQP frames may follow.
    pub(super) fn has_written_amqp_header(&self) -> bool {
        matches!(self, Self::AmqpHeader | Self::Done)
    }

    /// Consumes at most one header or frame from `input`.
    pub(super) fn advance(
        &mut self,
        input: &mut BytesMut,
        writer: &mut FrameWriter,
    ) -> Result<HandshakeProgress, CloseReason> {
        let mut progress = HandshakeProgress::Advanced;
        *self = match self {
            Self::ServerHeader(init) if split_header(input, SASL_HEADER)? => {
                Self::Mechanisms(init.clone())
            }
            Self::Mechanisms(init) if let Some(offer) = split_body::<SaslMechanisms>(input)? => {
                if !offer.sasl_server_mechanisms.contains(&init.mechanism) {
                    return Err(CloseReason::MechanismNotOffered);
                }
                writer.write_sasl_frame(init);
                Self::Outcome
            }
            Self::Outcome if let Some(outcome) = split_body::<SaslOutcome>(input)? => {
                if outcome.code != SaslCode::Ok {
                    return Err(CloseReason::AuthenticationFailed(outcome.code));
                }
                writer.flush_buffer().extend_from_slice(AMQP_HEADER);
                Self::AmqpHeader
            }
            Self::ClientHeader(_) if input.starts_with(AMQP_HEADER) => {
                progress = HandshakeProgress::AuthenticationRequested(None);
                Self::Verification { uses_sasl: false }
            }
            Self::ClientHeader(mechanisms) if !AMQP_HEADER.starts_with(input) => {
                let result = split_header(input, SASL_HEADER);
                if matches!(result, Ok(false)) {
                    return Ok(HandshakeProgress::Pending);
                }
                // The response to an unsupported header is a supported header.
                writer.flush_buffer().extend_from_slice(SASL_HEADER);
                result?;
                writer.write_sasl_frame(&SaslMechanisms {
                    sasl_server_mechanisms: mechanisms.clone(),
                });
                Self::Init
            }
            Self::Init if let Some(init) = split_body::<SaslInit>(input)? => {
                // A client without an initial response expects an empty challenge (RFC 4422).
                if init.initial_response.is_none() && init.mechanism.0 == "PLAIN" {
                    writer.write_sasl_frame(&SaslChallenge { challenge: Vec::new().into() });
                    Self::Response(init)
                } else {
                    progress = HandshakeProgress::AuthenticationRequested(Some(init));
                    Self::Verification { uses_sasl: true }
                }
            }
            Self::Response(init) if let Some(body) = split_body::<SaslResponse>(input)? => {
                let init = SaslInit { initial_response: Some(body.response), ..init.clone() };
                progress = HandshakeProgress::AuthenticationRequested(Some(init));
                Self::Verification { uses_sasl: true }
            }
            Self::AmqpHeader if split_header(input, AMQP_HEADER)? => Self::Done,
            _ => return Ok(HandshakeProgress::Pending),
        };
        Ok(progress)
    }

    /// Writes a server's response to the client's credentials.
    pub(super) fn complete_verification(
        &mut self,
        code: SaslCode,
        writer: &mut FrameWriter,
    ) -> Result<(), CloseReason> {
        let Self::Verification { uses_sasl } = *self else {
            return Ok(());
        };
        if uses_sasl {
            writer.write_sasl_frame(&SaslOutcome { code: code.clone(), additional_data: None });
        }
        if code != SaslCode::Ok {
            if !uses_sasl {
                writer.flush_buffer().extend_from_slice(SASL_HEADER);
            }
            return Err(CloseReason::AuthenticationFailed(code));
        }
        writer.flush_buffer().extend_from_slice(AMQP_HEADER);
        *self = Self::AmqpHeader;
        Ok(())
    }
}

/// Removes `header` from `input`. Returns `false` if `input` contains only a prefix of `header`.
fn split_header(input: &mut BytesMut, header: &[u8]) -> Result<bool, CloseReason> {
    if input.starts_with(header) {
        input.advance(header.len());
        Ok(true)
    } else if header.starts_with(input) {
        Ok(false)
    } else {
        Err(CloseReason::UnsupportedProtocol)
    }
}

fn split_body<T: DeserializeOwned>(input: &mut BytesMut) -> Result<Option<T>, CloseReason> {
    let decode_body = |frame: Frame| Ok(frame.decode_performative().map_err(convert_error)?.0);
    split_frame(input, FrameType::Sasl, MAX_SASL_FRAME_BYTES)
        .and_then(|frame| frame.map(decode_body).transpose())
        .map_err(|violation| CloseReason::Violation(*violation))
}

/// Removes the first frame from `input` if it is complete, and fails if it exceeds `max_bytes`.
pub(super) fn split_frame(
    input: &mut BytesMut,
    frame_type: FrameType,
    max_bytes: u32,
) -> Result<Option<Frame>, Violation> {
    let check_size = |input: &[u8]| match input.first_chunk().copied().map(u32::from_be_bytes) {
        Some(size) if size > max_bytes => Err(create_violation(
            ConnectionError::FramingError,
            format_args!("a frame of {size} bytes exceeds the negotiated limit of {max_bytes}"),
        )),
        _ => Ok(()),
    };
    check_size(input)?;
    let frame = Frame::split_from(input, frame_type).map_err(convert_error)?;
    if frame.is_none() {
        // Heartbeats may have preceded the incomplete frame.
        check_size(input)?;
    }
    Ok(frame)
}

/// Converts an error of the codec.
pub(super) fn convert_error(error: Error) -> Violation {
    match error {
        Error::Remote(RemoteError::Malformed(text)) => {
            create_violation(ConnectionError::FramingError, text)
        }
        error => create_violation(ConnectionError::FramingError, error),
    }
}
