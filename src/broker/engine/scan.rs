//! Paged scans of a queue's waiting messages.

use std::sync::Arc;
use std::vec;

use super::{Engine, QueueLease};
use crate::broker::dispatch::{BrowseCursor, DeliverySchedule, Entry, EntryPosition};
use crate::broker::queue::{QueueShared, QueueState};
use crate::error::Result;
use crate::message::{Message, MessageState};
use crate::selector::Selector;

/// The number of entries that a scan visits per lock acquisition.
const PAGE_SIZE: usize = 256;

pub(in crate::broker) struct ScannedEntry {
    pub position: EntryPosition,
    pub entry: Entry,
    pub schedule: Option<DeliverySchedule>,
}

/// A pass in queue order over the entries that were waiting when it began. As an iterator it
/// omits expired entries.
pub(in crate::broker) struct QueueScan {
    engine: Arc<Engine>,
    queue: Arc<QueueShared>,
    cursor: BrowseCursor,
    page: vec::IntoIter<ScannedEntry>,
}

impl QueueScan {
    pub fn new(engine: &Arc<Engine>, queue: &Arc<QueueShared>) -> Self {
        Self {
            engine: engine.clone(),
            queue: queue.clone(),
            cursor: engine.drain_and_update_queue(queue, |state| BrowseCursor::new(&state.backlog)),
            page: vec::IntoIter::default(),
        }
    }

    /// Maps the next page of positions under the queue's lock, or returns `None` at the end.
    pub fn map_next_page<T>(
        &mut self,
        mut visit: impl FnMut(&mut QueueState, EntryPosition) -> Option<T>,
    ) -> Option<Vec<T>> {
        self.engine.update_queue(&self.queue, |state| {
            let positions = self.cursor.read_page(&state.backlog, PAGE_SIZE)?.into_iter();
            Some(positions.filter_map(|position| visit(state, position)).collect())
        })
    }
}

impl Iterator for QueueScan {
    type Item = ScannedEntry;

    fn next(&mut self) -> Option<ScannedEntry> {
        while self.page.len() == 0 {
            self.engine.process_all_deadlines(&self.queue);
            let page = self.map_next_page(|state, position| {
                Some(ScannedEntry {
                    position,
                    entry: state.backlog.peek_entry(position)?.clone(),
                    schedule: state.backlog.get_delivery_schedule(position),
                })
            })?;
            self.page = page.into_iter();
        }
        self.page.next()
    }
}

/// Reads the messages of a queue in order, without consuming them.
pub(crate) struct QueueBrowser {
    queue: QueueLease,
    scan: QueueScan,
    selector: Option<Selector>,
    /// JMS hides delayed messages from browsers, but an administrator needs to see them.
    includes_delayed: bool,
}

impl QueueBrowser {
    pub(in crate::broker) fn new(
        queue: QueueLease,
        selector: Option<Selector>,
        includes_delayed: bool,
    ) -> Self {
        Self { scan: QueueScan::new(&queue.engine, &queue), queue, selector, includes_delayed }
    }

    /// After an error about one corrupt message, the next call continues with the others.
    pub(crate) fn read_next_message(&mut self) -> Result<Option<Message>> {
        Ok(self.read_next_entry()?.map(|(_, message)| message))
    }

    pub(in crate::broker) fn read_next_entry(
        &mut self,
    ) -> Result<Option<(EntryPosition, Message)>> {
        let engine = &self.queue.engine;
        loop {
            engine.check_open()?;
            let Some(scanned) = self.scan.next() else {
                return Ok(None);
            };
            if matches!(scanned.schedule, Some(DeliverySchedule::Delay(_)))
                && !self.includes_delayed
            {
                continue;
            }
            let Some(mut message) = engine.read_message(&self.queue, &scanned.entry)? else {
                continue;
            };
            if scanned.schedule.is_some() {
                message.delivery_info_mut().state = Some(MessageState::Waiting);
            }
            if self.selector.as_ref().is_none_or(|selector| selector.matches(&message)) {
                return Ok(Some((scanned.position, message)));
            }
        }
    }
}
