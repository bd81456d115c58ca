//! The encoded AMQP sections that a message retains from the client that sent it.

use super::allocation::get_arc_bytes;

/// What the AMQP server needs in addition to the body to reproduce a message byte for byte. Only
/// the AMQP codec interprets the bytes, so a build without that codec still stores and exports them.
#[derive(Clone)]
pub(crate) struct AmqpSections {
    pub bytes: triomphe::Arc<[u8]>,
    /// The message has been sent again, so its headers and properties override the sections.
    pub is_resent: bool,
}

impl AmqpSections {
    pub(crate) fn new(bytes: &[u8], is_resent: bool) -> Self {
        Self { bytes: bytes.into(), is_resent }
    }

    pub(super) fn get_allocated_bytes(&self) -> usize {
        get_arc_bytes(self.bytes.len())
    }
}
