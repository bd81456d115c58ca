/// Determines when a session settles the messages that it receives. Settling a message removes it
/// from its queue permanently.
///
/// An unsettled message is hidden from other consumers. It is delivered again if its session
/// recovers, rolls back or closes, or if the process crashes and the message is persistent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
pub enum AckMode {
    /// A message is settled when `receive` returns it or when a listener returns `Ok`. If the
    /// application fails after `receive` returns, the message is lost.
    Auto,
    /// Calling [`Delivery::acknowledge`](crate::Delivery::acknowledge) on any delivery settles
    /// every message that the session has delivered.
    Client,
    /// Messages are settled as in `Auto`, but the acknowledgement is recorded lazily. A crash can
    /// therefore cause duplicate deliveries.
    DupsOk,
    /// [`Session::commit`](crate::Session::commit) settles the received messages, atomically with
    /// the session's sends.
    Transacted,
    /// Calling [`Delivery::acknowledge`](crate::Delivery::acknowledge) settles only that message. A
    /// delivery that is dropped unsettled counts as failed and is retried.
    Individual,
}
