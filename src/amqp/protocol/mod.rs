//! The AMQP 1.0 protocol for both roles, without I/O, threads or clocks.
//!
//! A driver owns one [`Endpoint`] for each socket, and repeats these steps:
//!
//! 1. It passes received bytes to [`Endpoint::handle_input`], and calls
//!    [`Endpoint::handle_timeout`] at the time that [`Endpoint::poll_timeout`] returns.
//! 2. It handles each [`Event`] from [`Endpoint::poll_event`]. A frame is decoded only when the
//!    events of the previous frame have been polled, so a driver that stops polling pauses the input.
//! 3. It writes the bytes of [`Endpoint::poll_transmit`] to the socket.
//!
//! Session and link ids are never reused. A call with the id of an ended session or a detached link
//! does nothing.

#![cfg_attr(not(feature = "server"), allow(dead_code, reason = "the client uses a subset"))]

pub(crate) mod conditions;
mod endpoint;
mod event;
pub(crate) mod extensions;
mod frames;
mod handshake;
mod link;
mod session;
mod writer;

pub(crate) use endpoint::{Endpoint, EndpointLimits};
pub(crate) use event::{
    CloseReason, Delivery, Event, IncomingId, IncomingRange, LinkId, OutgoingId, PayloadError,
    SessionId,
};
pub(crate) use frames::{ESTABLISHMENT_FAILED, create_attach, create_open};
pub(crate) use link::FlowRequest;

#[cfg(test)]
mod tests;
