//! The in-memory index of live entries.

pub(super) mod entry_index;
pub(super) mod entry_map;
