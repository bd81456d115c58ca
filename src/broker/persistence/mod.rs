//! The broker's records in the store. It does not depend on batches or queue locks.

mod annotation;
mod cache;
mod delivery_marks;
mod duplicates;
mod journal;
mod optional_fields;
mod queue_records;
mod records;

pub(super) use annotation::decode_stored_message;
pub(super) use journal::Journal;
pub(super) use queue_records::{OptionalFrame, QueueRecords};
pub(crate) use records::SubscriptionRecord;
pub(super) use records::{
    CONSUMED_COUNT, MessageCopy, MessageSummary, MoveSource, QueueStateRecord, Record,
    convert_to_entry_id, estimate_move_size, estimate_stored_size, read_record, write_message,
};
