//! The events that an endpoint reports, and the ids in them.

use std::ops::Range;

use fe2o3_amqp_types::definitions::{self, Fields};
use fe2o3_amqp_types::messaging::DeliveryState;
use fe2o3_amqp_types::performatives::{Attach, Open};
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SessionId(pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LinkId(pub(super) u64);

/// The id of a sent delivery within its session. Unlike the id in a frame, it never wraps around.
pub(crate) type OutgoingId = u64;

/// The id that the peer assigned to a delivery within its session.
pub(crate) type IncomingId = u32;

/// An inclusive range of incoming ids, which may wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IncomingRange {
    pub first: IncomingId,
    pub last: IncomingId,
}

impl IncomingRange {
    pub(crate) fn contains(self, id: IncomingId) -> bool {
        id.wrapping_sub(self.first) <= self.last.wrapping_sub(self.first)
    }
}

impl From<IncomingId> for IncomingRange {
    fn from(id: IncomingId) -> Self {
        Self { first: id, last: id }
    }
}

#[derive(Debug)]
pub(crate) enum Event {
    /// A client sent its credentials, or `None` if it skipped SASL. No input is decoded until
    /// `complete_authentication` is called.
    AuthenticationRequested(Option<SaslInit>),
    /// The peer's open frame arrived. A server must respond with `send_open` or `close`.
    Opened(Box<Open>),
    /// This is the last event. Call `close`, unless it has been called, and write the output.
    Closed(CloseReason),
    /// The peer responded to `begin_session`, or began a session, which was accepted.
    SessionBegun(SessionId),
    /// The peer ended the session, which detaches `links`. Call `end_session`, unless it has been
    /// called.
    SessionEnded { session: SessionId, links: Vec<LinkId>, error: Option<definitions::Error> },
    /// The peer requested a link. Respond with `accept_link` or `reject_link`.
    LinkRequested { session: SessionId, link: LinkId, attach: Box<Attach> },
    /// The peer responded to `attach_link`. If its terminus is null, `LinkDetached` follows.
    LinkAttached { link: LinkId, attach: Box<Attach> },
    /// The peer detached the link. Call `detach_link`, unless it has been called.
    LinkDetached { link: LinkId, is_closed: bool, error: Option<definitions::Error> },
    /// The link's credit, its drain flag or its session's window changed. `drained_credit` is the
    /// credit that a remote sender discarded. An echo request is answered by the next `poll_event`.
    Flow { link: LinkId, drained_credit: u32, properties: Option<Fields> },
    /// The last frame of a delivery arrived. The delivery has consumed one credit.
    Delivery { link: LinkId, delivery: Delivery },
    /// The remote receiver updated deliveries, all of which were unsettled.
    ReceiverDisposition {
        link: LinkId,
        deliveries: Range<OutgoingId>,
        state: Option<DeliveryState>,
        is_settled: bool,
        is_batchable: bool,
    },
    /// The remote sender updated deliveries. The range is not validated.
    SenderDisposition {
        session: SessionId,
        deliveries: IncomingRange,
        state: Option<DeliveryState>,
        is_settled: bool,
    },
}

#[derive(Debug)]
pub(crate) struct Delivery {
    pub id: IncomingId,
    pub message_format: u32,
    /// The transactional state, if the delivery is part of a transaction.
    pub state: Option<DeliveryState>,
    pub is_settled: bool,
    pub payload: Result<Vec<u8>, PayloadError>,
}

/// The reason why the payload of a delivery was discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PayloadError {
    /// The sender aborted the delivery, or resumed it from an earlier link. It needs no settlement.
    Aborted,
    /// The payload exceeds `max_message_bytes`.
    TooLarge { size: u64 },
    /// The connection's incomplete deliveries exceed `max_reassembly_bytes`.
    ReassemblyLimit,
}

#[derive(Debug)]
pub(crate) enum CloseReason {
    /// The peer sent a close frame, as a request or as a response.
    Remote(Option<definitions::Error>),
    /// The peer violated the protocol or a limit. A close frame with this error has been written.
    Violation(definitions::Error),
    /// The peer's protocol header is not the expected one.
    UnsupportedProtocol,
    /// The server does not offer the client's SASL mechanism.
    MechanismNotOffered,
    AuthenticationFailed(SaslCode),
    HandshakeTimeout,
    IdleTimeout,
}
