//! Waiting for the broker to confirm an operation.

use std::future::poll_fn;
use std::task::{Poll, Waker, ready};

use super::state::{
    ClientConnection, CommitResult, LinkResult, OperationResult, SendResult, to_commit_error,
};
use crate::error::CommitError;
use crate::runtime::{Caller, Parker};

/// Waiting needs no deadline: the connection sets every result within `request_timeout`,
/// or within the timeout of a send.
pub(crate) struct Confirmation(PendingOperation);

enum PendingOperation {
    Send(SendResult),
    Batch(CommitResult),
    Multiple(Vec<OperationResult>),
}

impl Confirmation {
    pub(super) fn for_send(send_result: SendResult) -> Self {
        Self(PendingOperation::Send(send_result))
    }

    pub(super) fn for_batch(commit_result: CommitResult) -> Self {
        Self(PendingOperation::Batch(commit_result))
    }

    pub(super) fn for_links(results: impl IntoIterator<Item = LinkResult>) -> Self {
        Self(PendingOperation::Multiple(results.into_iter().map(OperationResult::Link).collect()))
    }

    /// Covers the connection's sends and consumer closes that no caller has waited for, and its
    /// unconfirmed operations if `is_own`, or else those of the factory's other connections.
    pub(super) fn for_pending_operations(connection: &mut ClientConnection, is_own: bool) -> Self {
        let mut results = connection.manager.effects.unconfirmed.list_operations(is_own);
        results.extend(connection.get_unawaited_sends().into_iter().map(OperationResult::Send));
        results
            .extend(connection.manager.get_pending_closes().into_iter().map(OperationResult::Link));
        Self(PendingOperation::Multiple(results))
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.poll(Waker::noop()).is_ready()
    }

    pub(crate) async fn wait_for_result(self, caller: Caller) -> Result<(), CommitError> {
        match caller {
            Caller::Thread => Parker::new().poll_until_ready(None, |waker| self.poll(waker)),
            Caller::Task => poll_fn(|context| self.poll(context.waker())).await,
        }
    }

    fn poll(&self, waker: &Waker) -> Poll<Result<(), CommitError>> {
        match &self.0 {
            PendingOperation::Send(send_result) => {
                send_result.poll_result(waker).map_ok(drop).map_err(to_commit_error)
            }
            PendingOperation::Batch(commit_result) => commit_result.poll_result(waker),
            PendingOperation::Multiple(operations) => {
                let mut result = Ok(());
                for operation in operations {
                    result = result.and(match operation {
                        OperationResult::Send(send) => ready!(send.poll_result(waker)).map(drop),
                        OperationResult::Link(link) => ready!(link.poll_result(waker)),
                    });
                }
                Poll::Ready(result.map_err(to_commit_error))
            }
        }
    }
}
