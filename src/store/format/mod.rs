//! The encoding of format 2, which `docs/store-format.md` specifies.

pub(super) mod body;
pub(super) mod frame_header;
pub(super) mod manifest;
pub(super) mod record;
