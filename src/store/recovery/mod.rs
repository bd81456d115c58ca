//! Opening, verifying and salvaging a store.

mod body_verifier;
pub(super) mod lock;
pub(super) mod log_scan;
pub(super) mod open;
pub(super) mod replay;
pub(super) mod report;
pub(super) mod salvage;
pub(super) mod salvage_scan;
pub(super) mod verify;
