//! One end of a session: its transfer windows, its link handles and its unsettled deliveries.

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, Bytes};
use fe2o3_amqp_types::definitions::Handle;
use fe2o3_amqp_types::messaging::DeliveryState;
use fe2o3_amqp_types::performatives::{Begin, Disposition, Flow, Transfer};
use fe2o3_amqp_types::transaction::{TransactionId, TransactionalState};
use foldhash::HashMap;
use slab::Slab;

use super::event::{Event, LinkId, OutgoingId};
use super::link::LinkEndpoint;
use super::writer::{FRAME_OVERHEAD_BYTES, FrameWriter};

/// Effectively unlimited, so that only link credit limits transfers and no link blocks another.
const SESSION_WINDOW: u32 = i32::MAX as u32;

/// The rest of a delivery whose first frames exhausted the peer's window.
struct BlockedTransfer {
    link: LinkId,
    transfer: Transfer,
    payload: Bytes,
}

#[derive(Default)]
pub(super) struct SessionEndpoint {
    pub channel: u16,
    pub has_received_begin: bool,
    pub has_sent_end: bool,
    pub has_received_end: bool,
    /// The links by local handle.
    pub links: Slab<LinkId>,
    pub links_by_remote_handle: HashMap<u32, LinkId>,
    /// The links whose attach frame awaits a response.
    pub attaching_links: Vec<LinkId>,
    pub remote_handle_max: u32,
    next_outgoing_frame: u32,
    next_incoming_frame: u32,
    /// The number of transfer frames received since the window was last advertised.
    used_window: u32,
    /// The number of further transfer frames that the peer accepts.
    remote_window: u32,
    next_delivery_id: OutgoingId,
    pub unsettled: BTreeMap<OutgoingId, LinkId>,
    blocked_transfer: Option<Box<BlockedTransfer>>,
}

impl SessionEndpoint {
    pub(super) fn begin(
        channel: u16,
        remote_channel: Option<u16>,
        handle_max: u32,
        writer: &mut FrameWriter,
    ) -> Self {
        let begin = Begin {
            remote_channel,
            next_outgoing_id: 0,
            incoming_window: SESSION_WINDOW,
            outgoing_window: SESSION_WINDOW,
            handle_max: Handle(handle_max),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        writer.write_frame(channel, &begin, &[]);
        Self { channel, remote_handle_max: u32::MAX, ..Self::default() }
    }

    pub(super) fn handle_begin(&mut self, begin: &Begin) {
        self.has_received_begin = true;
        self.next_incoming_frame = begin.next_outgoing_id;
        self.remote_window = begin.incoming_window;
        self.remote_handle_max = begin.handle_max.0;
    }

    /// Applies the session fields of `flow`. Returns whether that has reopened the window.
    pub(super) fn handle_flow(&mut self, flow: &Flow, writer: &mut FrameWriter) -> bool {
        let was_closed = !self.can_transfer();
        self.next_incoming_frame = flow.next_outgoing_id;
        let in_transit_count =
            self.next_outgoing_frame.wrapping_sub(flow.next_incoming_id.unwrap_or(0));
        self.remote_window = flow.incoming_window.saturating_sub(in_transit_count);
        if let Some(mut blocked) = self.blocked_transfer.take() {
            let written_len = self.write_frames(&mut blocked.transfer, &blocked.payload, writer);
            blocked.payload.advance(written_len);
            if !blocked.payload.is_empty() {
                self.blocked_transfer = Some(blocked);
            }
        }
        was_closed && self.can_transfer()
    }

    pub(super) fn record_incoming_frame(&mut self, writer: &mut FrameWriter) {
        self.next_incoming_frame = self.next_incoming_frame.wrapping_add(1);
        self.used_window += 1;
        if self.used_window > SESSION_WINDOW / 2 {
            writer.write_frame(self.channel, &self.create_flow(None), &[]);
        }
    }

    pub(super) fn can_transfer(&self) -> bool {
        self.remote_window > 0
    }

    pub(super) fn has_blocked_transfer(&self, link: LinkId) -> bool {
        self.blocked_transfer.as_ref().is_some_and(|blocked| blocked.link == link)
    }

    pub(super) fn discard_blocked_transfer(&mut self, link: LinkId) {
        self.blocked_transfer.take_if(|blocked| blocked.link == link);
    }

    /// Creates a flow frame with the session's state, and with the state of `link` if there is one.
    pub(super) fn create_flow(&mut self, link: Option<&LinkEndpoint>) -> Flow {
        self.used_window = 0;
        Flow {
            next_incoming_id: self.has_received_begin.then_some(self.next_incoming_frame),
            incoming_window: SESSION_WINDOW,
            next_outgoing_id: self.next_outgoing_frame,
            outgoing_window: SESSION_WINDOW,
            handle: link.map(|link| Handle(link.handle)),
            delivery_count: link.map(|link| link.delivery_count),
            link_credit: link.map(|link| link.credit),
            available: None,
            drain: link.is_some_and(|link| link.has_drain_flag),
            echo: false,
            properties: None,
        }
    }

    /// Requires [`can_transfer`](Self::can_transfer).
    pub(super) fn send_delivery(
        &mut self,
        (link, handle): (LinkId, u32),
        payload: &[u8],
        transaction: Option<TransactionId>,
        is_settled: bool,
        writer: &mut FrameWriter,
    ) -> OutgoingId {
        let id = self.next_delivery_id;
        self.next_delivery_id += 1;
        if !is_settled {
            self.unsettled.insert(id, link);
        }
        let mut transfer = Transfer {
            handle: Handle(handle),
            delivery_id: Some(id as u32),
            delivery_tag: Some((id as u32).to_be_bytes().to_vec().into()),
            message_format: Some(0),
            settled: Some(is_settled),
            more: false,
            rcv_settle_mode: None,
            state: transaction.map(|txn_id| {
                DeliveryState::TransactionalState(TransactionalState { txn_id, outcome: None })
            }),
            resume: false,
            aborted: false,
            batchable: false,
        };
        let written_len = self.write_frames(&mut transfer, payload, writer);
        if written_len < payload.len() {
            let payload = Bytes::copy_from_slice(&payload[written_len..]);
            self.blocked_transfer = Some(Box::new(BlockedTransfer { link, transfer, payload }));
        }
        id
    }

    /// Writes as much of `payload` as the peer's window allows, and returns that length.
    fn write_frames(
        &mut self,
        transfer: &mut Transfer,
        payload: &[u8],
        writer: &mut FrameWriter,
    ) -> usize {
        let transaction_id_len = match &transfer.state {
            Some(DeliveryState::TransactionalState(state)) => state.txn_id.len(),
            _ => 0,
        };
        let overhead = FRAME_OVERHEAD_BYTES + transaction_id_len;
        let max_chunk_len = writer.max_frame_bytes.saturating_sub(overhead).max(1);
        let mut remaining = payload;
        while self.can_transfer() {
            let (chunk, rest) = remaining.split_at(remaining.len().min(max_chunk_len));
            remaining = rest;
            transfer.more = !remaining.is_empty();
            writer.write_frame(self.channel, transfer, chunk);
            self.next_outgoing_frame = self.next_outgoing_frame.wrapping_add(1);
            self.remote_window -= 1;
            if !transfer.more {
                break;
            }
        }
        payload.len() - remaining.len()
    }

    /// Reports a remote receiver's disposition, with one event for each run of one link's ids.
    pub(super) fn handle_disposition(
        &mut self,
        disposition: Disposition,
        events: &mut VecDeque<Event>,
    ) {
        let Disposition { first, last, settled: is_settled, state, batchable, .. } = disposition;
        let unwrap_id = |id: u32| {
            let offset = id.wrapping_sub(self.next_delivery_id as u32).cast_signed();
            self.next_delivery_id.saturating_add_signed(offset.into())
        };
        let start = unwrap_id(first);
        let range = start..unwrap_id(last.unwrap_or(first).wrapping_add(1)).max(start);
        let first_event_index = events.len();
        let mut report_delivery = |id: OutgoingId, owner: LinkId| {
            if events.len() > first_event_index
                && let Some(Event::ReceiverDisposition { link, deliveries, .. }) = events.back_mut()
                && (*link, deliveries.end) == (owner, id)
            {
                deliveries.end += 1;
                return;
            }
            events.push_back(Event::ReceiverDisposition {
                link: owner,
                deliveries: id..id + 1,
                state: state.clone(),
                is_settled,
                is_batchable: batchable,
            });
        };
        if is_settled {
            for (id, link) in self.unsettled.extract_if(range, |_, _| true) {
                report_delivery(id, link);
            }
        } else {
            for (&id, &link) in self.unsettled.range(range) {
                report_delivery(id, link);
            }
        }
    }
}
