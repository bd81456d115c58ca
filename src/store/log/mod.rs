//! The log: segments, appends, syncs, reads, maintenance and compaction.

pub(super) mod body_reader;
pub(super) mod compaction;
pub(super) mod frame;
pub(super) mod group_commit;
pub(super) mod maintenance;
pub(super) mod scanner;
pub(super) mod segments;
pub(super) mod summary;
pub(super) mod write_ahead_log;
