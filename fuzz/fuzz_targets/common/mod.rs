//! Frame encoding and checks that the server's targets share.

use arbitrary::Arbitrary;
use fe2o3_amqp_types::definitions::{Handle, Role};
use fe2o3_amqp_types::messaging::{Source, TargetArchetype};
use fe2o3_amqp_types::performatives::{Attach, Begin, Open, Transfer};
use nookmq::SimulatedServer;
use serde_amqp::descriptor::Descriptor;
use serde_amqp::serde::Serialize;

pub const AMQP_HEADER: &[u8] = b"AMQP\0\x01\0\0";
pub const AMQP_FRAME: u8 = 0;
pub const AMQP_VALUE_SECTION: u64 = 0x77;
pub const WINDOW: u32 = 1 << 20;
/// Far more than a finite input can require.
const MAX_ITERATIONS: usize = 100_000;

/// Corrupts one byte of an otherwise valid encoding.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Mutation {
    offset: u8,
    value: u8,
}

impl Mutation {
    pub fn apply_to(self, bytes: &mut [u8]) {
        if let Some(index) = usize::from(self.offset).checked_rem(bytes.len()) {
            bytes[index] = self.value;
        }
    }
}

pub fn select_text(texts: &[&'static str], index: u8) -> &'static str {
    texts[usize::from(index) % texts.len()]
}

pub fn encode_value(value: &impl Serialize) -> Vec<u8> {
    serde_amqp::to_vec(value).expect("failed to encode a value")
}

pub fn encode_section(code: u64, content: &impl Serialize) -> Vec<u8> {
    [encode_value(&Descriptor::Code(code)), encode_value(content)].concat()
}

pub fn encode_frame(frame_type: u8, channel: u16, body: &[u8]) -> Vec<u8> {
    let size = (8 + body.len()) as u32;
    [&size.to_be_bytes()[..], &[2, frame_type], &channel.to_be_bytes(), body].concat()
}

/// Splits the server's output into protocol headers and frames, which must all be complete.
pub fn split_output(mut output: &[u8]) -> Vec<&[u8]> {
    let mut frames = Vec::new();
    while !output.is_empty() {
        let size = match output.first_chunk().expect("the output ends within a frame's size") {
            b"AMQP" => AMQP_HEADER.len(),
            size => u32::from_be_bytes(*size) as usize,
        };
        assert!(size >= 8, "a frame's size must be at least 8, got {size}");
        frames.push(output.split_off(..size).expect("the output ends within a frame"));
    }
    frames
}

pub fn run_until_idle(server: &mut SimulatedServer) {
    let is_idle = (0..MAX_ITERATIONS).any(|_| !server.run_iteration());
    assert!(is_idle, "the server is still busy after {MAX_ITERATIONS} iterations without input");
}

pub fn create_open(container_id: &str) -> Open {
    Open {
        container_id: container_id.to_owned(),
        hostname: None,
        max_frame_size: Default::default(),
        channel_max: Default::default(),
        idle_time_out: None,
        outgoing_locales: None,
        incoming_locales: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

pub fn create_begin() -> Begin {
    Begin {
        remote_channel: None,
        next_outgoing_id: 0,
        incoming_window: WINDOW,
        outgoing_window: WINDOW,
        handle_max: Handle(u32::MAX),
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

pub fn create_attach(role: Role, source: Option<Source>, target: TargetArchetype) -> Attach {
    Attach {
        name: String::new(),
        handle: Handle(0),
        initial_delivery_count: (role == Role::Sender).then_some(0),
        role,
        snd_settle_mode: Default::default(),
        rcv_settle_mode: Default::default(),
        source: source.map(Box::new),
        target: Some(Box::new(target)),
        unsettled: None,
        incomplete_unsettled: false,
        max_message_size: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    }
}

pub fn create_transfer(handle: u32, delivery_id: u32) -> Transfer {
    Transfer {
        handle: Handle(handle),
        delivery_id: Some(delivery_id),
        delivery_tag: Some(delivery_id.to_be_bytes().to_vec().into()),
        message_format: Some(0),
        settled: Some(false),
        more: false,
        rcv_settle_mode: None,
        state: None,
        resume: false,
        aborted: false,
        batchable: false,
    }
}
