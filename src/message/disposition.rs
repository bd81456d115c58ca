//! How a session settles a delivered message.

use std::time::Duration;

use super::Message;
use crate::util::escape::truncate_str;

pub(crate) const MAX_REASON_BYTES: usize = 4096;

#[derive(Clone)]
pub(crate) enum Disposition {
    Acknowledge,
    /// Counts a failed delivery, and redelivers after the policy's backoff.
    Fail,
    /// Counts a failed delivery, and redelivers after this delay.
    RetryAfter(Duration),
    /// Requeues the message without counting the delivery.
    Release,
    /// Requeues the message without counting the delivery, and redelivers after this delay.
    Defer(Duration),
    /// Requeues a message whose handler was interrupted. Only a first delivery is counted, so that
    /// the next one has the redelivered flag.
    Interrupt,
    DeadLetter(Box<Rejection>),
}

impl Disposition {
    pub(crate) fn from_rejection(message: &Message, reason: &str) -> Self {
        Self::from_reason(Some(message), reason)
    }

    pub(crate) fn from_reason(message: Option<&Message>, reason: &str) -> Self {
        Self::DeadLetter(Box::new(Rejection {
            reason: truncate_str(reason, MAX_REASON_BYTES).to_owned(),
            message: message.cloned(),
        }))
    }
}

#[derive(Clone)]
pub(crate) struct Rejection {
    pub reason: String,
    /// Lets the broker dead-letter the message without reading it from disk again.
    pub message: Option<Message>,
}
