use std::fmt;
use std::iter::FusedIterator;
use std::sync::Arc;

use super::Session;
use crate::broker::engine::EngineGuard;
use crate::client::backend::BackendBrowser;
use crate::error::Result;
use crate::message::Message;

/// An iterator over a queue's messages, by priority and then in enqueue order. It consumes nothing,
/// and keeps its session or broker open until it is dropped.
///
/// It yields the messages that were queued when it was created, except those that are removed
/// before it reaches them. Messages in flight are omitted. It reads incrementally, so its memory
/// use does not depend on the queue depth.
///
/// A corrupt message yields an `Err` item, and iteration continues. Any other error is the last
/// item.
pub struct Browser {
    cursor: Option<BackendBrowser>,
    parent: BrowserParent,
}

/// The handle that a browser keeps open.
pub(in crate::client) enum BrowserParent {
    Session(Session),
    Broker { _engine_guard: Arc<EngineGuard> },
}

impl Browser {
    pub(in crate::client) fn new(cursor: BackendBrowser, parent: BrowserParent) -> Self {
        Self { cursor: Some(cursor), parent }
    }
}

impl Iterator for Browser {
    type Item = Result<Message>;

    fn next(&mut self) -> Option<Result<Message>> {
        let cursor = self.cursor.as_mut()?;
        let open_result = match &self.parent {
            BrowserParent::Session(session) => session.0.check_open(),
            BrowserParent::Broker { .. } => Ok(()),
        };
        let item = open_result.and_then(|()| cursor.read_next_message()).transpose();
        match &item {
            Some(Ok(_)) => {}
            Some(Err(error)) if error.is_message_corruption() => {}
            Some(Err(_)) | None => self.cursor = None,
        }
        item
    }
}

impl FusedIterator for Browser {}

impl fmt::Debug for Browser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Browser").finish_non_exhaustive()
    }
}
