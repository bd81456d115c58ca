//! The operations that have returned before a nookmq server confirmed them.
//!
//! A drop or a `stop` takes effect immediately on an embedded broker. A server applies the frames of
//! one connection in order, but another connection could overtake them. The connections of a factory
//! therefore wait for each other's operations before they read a queue.

use std::collections::VecDeque;
use std::sync::Arc;

use super::sender::SendResult;
use crate::error::Error;
use crate::runtime::Oneshot;
use crate::util::sync::Mutex;

/// The result of an attach, a detach, a status change or a settlement.
pub(crate) type LinkResult = Oneshot<Result<(), Error>>;

impl Default for LinkResult {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone)]
pub(crate) enum OperationResult {
    Send(SendResult),
    Link(LinkResult),
}

impl OperationResult {
    fn is_complete(&self) -> bool {
        match self {
            Self::Send(result) => result.has_result(),
            Self::Link(result) => result.has_result(),
        }
    }
}

/// One connection's view of the operations of all connections of its factory.
#[derive(Default)]
pub(crate) struct UnconfirmedOperations {
    operations: Arc<Mutex<VecDeque<(u64, OperationResult)>>>,
    connection_number: u64,
}

impl UnconfirmedOperations {
    pub(crate) fn create_for_connection(&self, connection_number: u64) -> Self {
        Self { operations: self.operations.clone(), connection_number }
    }

    pub(crate) fn add_operation(&self, result: OperationResult) {
        let mut operations = self.operations.lock();
        while operations.pop_front_if(|(_, result)| result.is_complete()).is_some() {}
        operations.push_back((self.connection_number, result));
    }

    /// Returns the operations of this connection if `is_own`, or else those of the others.
    pub(crate) fn list_operations(&self, is_own: bool) -> Vec<OperationResult> {
        let mut operations = self.operations.lock();
        operations.retain(|(_, result)| !result.is_complete());
        let selected =
            operations.iter().filter(|(number, _)| (*number == self.connection_number) == is_own);
        selected.map(|(_, result)| result.clone()).collect()
    }
}
