//! When a message is settled, and how durable a commit is.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SettleMode {
    /// Before the receive returns.
    OnReceive,
    /// At approximately that time, so a crash may cause a redelivery.
    Lazy,
    /// When the session acknowledges or commits.
    Explicit,
}

/// The point at which a commit is confirmed. One that adds a persistent message is always synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    /// It survives power loss: a send or an explicit acknowledgement.
    Synced,
    /// It survives power loss and is atomic: a transaction.
    Committed,
    /// It survives a crash of the process: a rollback, or a listener's acknowledgement.
    OsBuffer,
    /// Nobody waits for it.
    Deferred,
}
