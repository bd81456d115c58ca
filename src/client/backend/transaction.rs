//! What a session has sent and received, and has yet to commit or acknowledge.

#[cfg(feature = "amqp")]
use crate::amqp;
use crate::broker::TransactionUsage;
use crate::broker::engine::{self, Batch, UnsettledDelivery};
use crate::error::CommitError;
use crate::message::Disposition;
use crate::runtime::Caller;
use crate::util::collections::{Keyed, SortedMap};

/// A transaction's sends, in the form that its back end commits. Dropping them cancels them.
#[derive(Default)]
pub(crate) struct StagedSends {
    pub(super) embedded: Batch,
    #[cfg(feature = "amqp")]
    pub(super) remote: Vec<amqp::StagedSend>,
    /// The tag of the last delivery that a nookmq server counts as part of the transaction.
    #[cfg(feature = "amqp")]
    pub(super) enlisted_tag: u64,
}

/// A guard for one unsettled message. Dropping it requeues the message without counting the delivery.
pub(crate) enum BackendDelivery {
    Embedded(UnsettledDelivery),
    #[cfg(feature = "amqp")]
    Amqp(Box<amqp::RemoteDelivery>),
}

impl BackendDelivery {
    #[inline]
    pub(super) fn into_embedded(self) -> UnsettledDelivery {
        match self {
            Self::Embedded(delivery) => delivery,
            #[cfg(feature = "amqp")]
            Self::Amqp(_) => unreachable!("a session has one back end"),
        }
    }

    #[cfg(feature = "amqp")]
    pub(crate) fn into_remote(self) -> amqp::RemoteDelivery {
        match self {
            Self::Amqp(delivery) => *delivery,
            Self::Embedded(_) => unreachable!("a session has one back end"),
        }
    }

    pub(super) fn record_removal(&self, usage: &mut TransactionUsage) {
        match self {
            Self::Embedded(delivery) => delivery.record_removal(usage),
            #[cfg(feature = "amqp")]
            Self::Amqp(_) => {}
        }
    }
}

pub(crate) struct PendingSettlement {
    /// Increases with each delivery of the session, so it identifies one attempt.
    pub tag: u64,
    pub delivery: BackendDelivery,
    /// The disposition that an acknowledgement or a commit applies.
    pub disposition: Disposition,
}

impl Keyed for PendingSettlement {
    type Key = u64;

    #[inline]
    fn key(&self) -> u64 {
        self.tag
    }
}

#[derive(Default)]
pub(crate) struct TransactionState {
    pub sends: StagedSends,
    pub deliveries: SortedMap<PendingSettlement>,
    pub last_tag: u64,
    /// The tag and the guard of an automatically acknowledged delivery that still owns its unit.
    pub unit_guard: Option<(u64, BackendDelivery)>,
    /// The session's final rollback has begun, so no send may be staged.
    pub is_closed: bool,
}

/// The result of a commit, which finishes whether or not anyone waits for it.
pub(crate) enum Confirmation {
    Done,
    Embedded(engine::Confirmation),
    #[cfg(feature = "amqp")]
    Amqp(amqp::Confirmation),
}

impl From<engine::Confirmation> for Confirmation {
    #[inline]
    fn from(confirmation: engine::Confirmation) -> Self {
        match confirmation {
            engine::Confirmation::Done => Self::Done,
            confirmation => Self::Embedded(confirmation),
        }
    }
}

#[cfg(feature = "amqp")]
impl From<amqp::Confirmation> for Confirmation {
    fn from(confirmation: amqp::Confirmation) -> Self {
        Self::Amqp(confirmation)
    }
}

impl Confirmation {
    /// Whether [`wait_for_result`](Self::wait_for_result) would return without waiting.
    pub(crate) fn is_complete(&self) -> bool {
        match self {
            Self::Done => true,
            Self::Embedded(confirmation) => confirmation.is_complete(),
            #[cfg(feature = "amqp")]
            Self::Amqp(confirmation) => confirmation.is_complete(),
        }
    }

    /// Starts the sync in the background, for a caller that will not wait yet.
    pub(crate) fn request_sync(&self) {
        if let Self::Embedded(confirmation) = self {
            confirmation.request_sync();
        }
    }

    #[inline]
    pub(crate) async fn wait_for_result(self, caller: Caller) -> Result<(), CommitError> {
        match self {
            Self::Done => Ok(()),
            Self::Embedded(confirmation) => confirmation.wait_for_result(caller).await,
            #[cfg(feature = "amqp")]
            Self::Amqp(confirmation) => Box::pin(confirmation.wait_for_result(caller)).await,
        }
    }
}
