//! How a connection controls its sessions, and a session its consumers.

use std::sync::{Arc, Weak};

use slab::Slab;

use crate::client::backend::Confirmation;
use crate::error::{CommitError, Error, Result};
use crate::runtime::Caller;

/// The operations that closing has started. A `close` call waits for them, and a drop does not.
pub(crate) type PendingClose = Vec<Confirmation>;

/// Waits for every operation and returns the first error, ignoring an already closed broker.
pub(crate) async fn wait_for_close(pending_close: PendingClose, caller: Caller) -> Result<()> {
    let mut first_result = Ok(());
    for confirmation in pending_close {
        match confirmation.wait_for_result(caller).await {
            Err(CommitError::RolledBack(Error::Closed(_))) => {}
            result => first_result = first_result.and(result),
        }
    }
    Ok(first_result?)
}

/// A session or a consumer, as its parent sees it. No send or receive calls these methods.
pub(crate) trait ChildHandle: Send + Sync {
    /// Starts or pauses delivery.
    fn set_running(&self, is_running: bool);

    /// Pauses delivery to listeners only.
    fn pause_listeners(&self);

    /// Waits for a running listener handler to return, unless the caller is a listener.
    fn wait_for_handler(&self);

    /// Stops delivery permanently and fails blocked receives.
    fn stop_delivery(&self) -> PendingClose;

    fn close(&self) -> PendingClose;
}

/// Weak references to the open children of a connection or a session.
#[derive(Default)]
pub(in crate::client) struct ChildSet(Slab<Weak<dyn ChildHandle>>);

impl ChildSet {
    /// Inserts the child that `create_child` builds from its key in this set.
    pub fn insert_with<T: ChildHandle + 'static>(
        &mut self,
        create_child: impl FnOnce(usize) -> T,
    ) -> Arc<T> {
        let vacant_entry = self.0.vacant_entry();
        let child = Arc::new(create_child(vacant_entry.key()));
        vacant_entry.insert(Arc::<T>::downgrade(&child));
        child
    }

    pub fn remove(&mut self, key: usize) {
        self.0.remove(key);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn upgrade_all(&self) -> Vec<Arc<dyn ChildHandle>> {
        self.0.iter().filter_map(|(_, child)| child.upgrade()).collect()
    }

    /// Whether another thread is dropping a child. The parent cannot upgrade that child to close
    /// it, and must wait for the drop to finish.
    pub fn has_dropping_child(&self) -> bool {
        self.0.iter().any(|(_, child)| child.strong_count() == 0)
    }
}
