//! The part of ending links that may wait for the disk.

use std::sync::Arc;

use parking_lot::Mutex;

use super::subscriptions::DurableSubscription;
use crate::broker::engine::{EngineConnection, QueueReceiver};
use crate::error::{Error, Result};
use crate::names::Destination;

/// What ended links leave to the control executor.
pub(super) struct LinkCleanup {
    pub receivers: Vec<Arc<QueueReceiver>>,
    pub temporaries: Vec<Destination>,
    pub subscriptions: Vec<DurableSubscription>,
    connection: Arc<EngineConnection>,
    undeleted_temporaries: UndeletedTemporaries,
}

/// A connection's temporary destinations whose link ended while they had a consumer. Each cleanup
/// retries their deletion.
pub(super) type UndeletedTemporaries = Arc<Mutex<Vec<Destination>>>;

impl LinkCleanup {
    pub(super) fn new(
        connection: &Arc<EngineConnection>,
        undeleted_temporaries: &UndeletedTemporaries,
    ) -> Self {
        Self {
            receivers: Vec::new(),
            temporaries: Vec::new(),
            subscriptions: Vec::new(),
            connection: connection.clone(),
            undeleted_temporaries: undeleted_temporaries.clone(),
        }
    }

    /// Returns the reason why a temporary destination or a subscription was not deleted.
    pub(super) fn release_resources(self) -> Result<()> {
        for receiver in self.receivers {
            receiver.close();
        }
        let delete = |temporary: &_| self.connection.delete_temporary_destination(temporary);
        let mut undeleted = self.undeleted_temporaries.lock();
        undeleted.retain(|temporary| matches!(delete(temporary), Err(Error::InUse { .. })));
        let mut result = Ok(());
        for temporary in self.temporaries {
            if let Err(error @ Error::InUse { .. }) = delete(&temporary) {
                undeleted.push(temporary);
                result = Err(error);
            }
        }
        self.subscriptions.iter().try_for_each(DurableSubscription::delete).and(result)
    }
}
