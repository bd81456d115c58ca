//! The disk space policy, the space reserve and the callers that wait for space.

pub(super) mod manager;
pub(super) mod reserve;
pub(super) mod waiters;
