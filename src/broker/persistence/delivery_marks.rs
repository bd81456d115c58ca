//! Delivery counts that are in the log while their tasks have not yet received the message.
//!
//! A task may leave its future unpolled while the broker closes. Closing reverts those counts, or
//! an automatic acknowledgement would remain for a message that was never delivered.

use slab::Slab;

use crate::error::{Error, Handle, Result};
use crate::store::{EntryId, LogPosition};
use crate::util::sync::Mutex;

/// Appends an entry's delivery count to the log.
pub(super) type AppendCount<'a> = &'a (dyn Fn(EntryId, u32) -> Result<LogPosition> + Sync);

/// Its lock is acquired before the store's.
#[derive(Default)]
pub(super) struct PendingDeliveryMarks(Mutex<MarkTable>);

#[derive(Default)]
struct MarkTable {
    /// Each entry with its delivery count before the mark.
    previous_counts: Slab<(EntryId, u32)>,
    is_closed: bool,
}

/// Reverts the delivery count on drop, unless it is completed.
pub(super) struct PendingDeliveryMark<'a> {
    marks: &'a PendingDeliveryMarks,
    append_count: AppendCount<'a>,
    key: Option<usize>,
}

impl PendingDeliveryMarks {
    pub fn begin_mark<'a>(
        &'a self,
        append_count: AppendCount<'a>,
        id: EntryId,
        previous_count: u32,
        count: u32,
    ) -> Result<(PendingDeliveryMark<'a>, LogPosition)> {
        let mut table = self.0.lock();
        if table.is_closed {
            return Err(Error::Closed(Handle::Broker));
        }
        let position = append_count(id, count)?;
        let mark = PendingDeliveryMark {
            marks: self,
            append_count,
            key: Some(table.previous_counts.insert((id, previous_count))),
        };
        Ok((mark, position))
    }

    pub fn revert_all(&self, append_count: AppendCount<'_>) {
        let mut table = self.0.lock();
        table.is_closed = true;
        for (id, count) in table.previous_counts.drain() {
            // A stopped store reports its error on its next use.
            _ = append_count(id, count);
        }
    }
}

impl PendingDeliveryMark<'_> {
    /// Fails if closing has reverted the count.
    pub fn complete(mut self) -> Result<()> {
        let counts = &mut self.marks.0.lock().previous_counts;
        let removed = self.key.take().and_then(|key| counts.try_remove(key));
        removed.map(drop).ok_or(Error::Closed(Handle::Broker))
    }
}

impl Drop for PendingDeliveryMark<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            let mut table = self.marks.0.lock();
            if let Some((id, count)) = table.previous_counts.try_remove(key) {
                _ = (self.append_count)(id, count);
            }
        }
    }
}
