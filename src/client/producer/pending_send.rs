use std::fmt;

use crate::client::backend::UnconfirmedSend;
use crate::error::Result;
use crate::message::SendError;
use crate::names::MessageId;
use crate::runtime::{Caller, block_on};

/// A submitted message whose send may not be confirmed yet. JMS calls this an asynchronous send.
///
/// Dropping it does not cancel the send, and discards only the result. If the process crashes
/// before the confirmation, the message may or may not have been stored.
#[must_use = "call `wait` to learn whether the message was sent"]
pub struct PendingSend {
    pub(super) id: MessageId,
    pub(super) unconfirmed: Option<UnconfirmedSend>,
}

impl PendingSend {
    /// Returns the id of the message.
    pub fn id(&self) -> &MessageId {
        &self.id
    }

    /// Returns whether the result is available, so that [`wait`](Self::wait) would not block.
    pub fn is_finished(&self) -> bool {
        self.unconfirmed.as_ref().is_none_or(|send| send.confirmation.is_complete())
    }

    /// Returns whether the broker discarded the message because it had the message's duplicate key
    /// already. [`wait`](Self::wait) then confirms that the original is durable.
    ///
    /// It is `false` in a transaction, whose duplicates are known only at the commit, and on a
    /// remote broker that does not report duplicates.
    pub fn is_duplicate(&self) -> bool {
        self.unconfirmed.as_ref().is_some_and(|send| send.is_duplicate)
    }

    /// Blocks until the send is confirmed. The session's earlier sends with the same delivery mode
    /// and destination are then confirmed too.
    ///
    /// # Errors
    ///
    /// Fails if the store or the connection has failed.
    pub fn wait(self) -> Result<MessageId, SendError> {
        block_on(self.wait_for_confirmation(Caller::Thread))
    }

    /// The async version of [`wait`](Self::wait).
    ///
    /// # Cancel safety
    ///
    /// Cancellation discards only the result. The send continues.
    #[cfg(feature = "async")]
    pub async fn wait_async(self) -> Result<MessageId, SendError> {
        self.wait_for_confirmation(Caller::Task).await
    }

    #[inline]
    async fn wait_for_confirmation(self, caller: Caller) -> Result<MessageId, SendError> {
        if let Some(UnconfirmedSend { confirmation, message, .. }) = self.unconfirmed {
            let result = confirmation.wait_for_result(caller).await;
            result.map_err(|error| SendError::from_sent_message(error.into(), message))?;
        }
        Ok(self.id)
    }
}

#[cfg(feature = "tracing")]
impl crate::trace::Traced for PendingSend {
    fn record(&self, span: &tracing::Span) {
        self.id.record(span);
    }
}

impl fmt::Debug for PendingSend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingSend").field("id", &self.id).finish_non_exhaustive()
    }
}
