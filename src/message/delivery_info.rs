//! The data that differs between deliveries of the same message.

use std::num::NonZeroU64;

use crate::names::TransactionId;

/// The value of the property `JMSXState`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MessageState {
    Waiting = 1,
    Ready = 2,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeliveryInfo {
    /// The delivery count: 1 for the first delivery, and 0 for an unsent message.
    pub count: u32,
    pub state: Option<MessageState>,
    /// The receive time in Unix milliseconds, if receive timestamps are enabled.
    pub received_at: Option<NonZeroU64>,
    pub transaction: Option<TransactionId>,
}

impl DeliveryInfo {
    #[inline]
    pub(crate) fn from_count(count: u32) -> Self {
        Self { count, state: Some(MessageState::Ready), ..Self::default() }
    }
}
