use std::fmt;
use std::num::NonZeroU64;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::broker::engine::Durability;
use crate::client::backend::{BackendDelivery, Confirmation};
use crate::client::session::{AckMode, SessionState};
use crate::error::{Error, Handle, Result};
use crate::message::{Disposition, Message};
use crate::runtime::{Caller, block_on};
use crate::trace::Span;
use crate::util::sync::atomic::{AtomicBool, Ordering};

/// One attempt to deliver a message. It dereferences to the [`Message`], and does not keep its
/// consumer or session open.
///
/// | Mode | [`acknowledge`](Self::acknowledge) | Drop |
/// |---|---|---|
/// | `Auto`, `DupsOk` | Does nothing, because the message is already settled. | Releases the message's Unit-of-Order to other consumers. |
/// | `Client` | Settles every message that the session has delivered. | Does nothing. |
/// | `Individual` | Settles this message. | Fails an unsettled delivery, which is then retried. |
/// | `Transacted` | Does nothing, because the commit settles the message. | Does nothing. |
///
/// An unsettled message can instead be [retried](Self::retry_after), [released](Self::release),
/// [deferred](Self::defer) or [dead-lettered](Self::dead_letter). These calls take effect
/// immediately or, in a transacted session, at the commit. If the process crashes, an unsettled
/// persistent message is redelivered.
pub struct Delivery {
    message: Message,
    settlement: Option<SettlementHandle>,
}

/// Identifies a delivery in its session.
struct SettlementHandle {
    session: Weak<SessionState>,
    tag: u64,
    drop_action: DropAction,
    /// Whether the delivery was settled through this handle.
    is_settled: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DropAction {
    None,
    FailIfUnsettled,
    ReleaseOrderUnit,
}

impl Delivery {
    #[inline(always)]
    pub(super) fn new_settled(session: &SessionState, mut message: Message) -> Self {
        set_receive_timestamp(session, &mut message);
        Self::from_settled_message(message)
    }

    /// Wraps a settled message that already has its receive timestamp.
    #[inline]
    pub(crate) fn from_settled_message(message: Message) -> Self {
        Self { message, settlement: None }
    }

    /// Registers the delivery with `session`. If the session has closed, this requeues the message
    /// and returns `None`.
    #[inline(always)]
    pub(super) fn new_unsettled(
        session: &Arc<SessionState>,
        mut message: Message,
        unsettled: BackendDelivery,
    ) -> Option<Self> {
        set_receive_timestamp(session, &mut message);
        message.delivery_info_mut().transaction = session.get_transaction_id();
        let tag = session.register_delivery(unsettled)?;
        let drop_action = match session.ack_mode {
            AckMode::Individual => DropAction::FailIfUnsettled,
            _ => DropAction::None,
        };
        Some(Self::with_tag(session, message, tag, drop_action))
    }

    /// Creates a settled delivery that retains its Unit-of-Order until it is dropped or the
    /// session receives again.
    pub(crate) fn new_retaining_order_unit(
        session: &Arc<SessionState>,
        mut message: Message,
        unit_guard: BackendDelivery,
    ) -> Self {
        set_receive_timestamp(session, &mut message);
        let tag = session.retain_order_unit(unit_guard);
        Self::with_tag(session, message, tag, DropAction::ReleaseOrderUnit)
    }

    #[inline]
    fn with_tag(
        session: &Arc<SessionState>,
        message: Message,
        tag: u64,
        drop_action: DropAction,
    ) -> Self {
        let settlement = Some(SettlementHandle {
            session: Arc::downgrade(session),
            tag,
            drop_action,
            is_settled: AtomicBool::new(false),
        });
        Self { message, settlement }
    }

    /// Returns the message. Cloning it is cheap, so clone it to store or forward it.
    #[inline]
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Acknowledges according to the session's mode, as the table on [`Delivery`] shows.
    ///
    /// The acknowledgement of a persistent message is on disk when this call returns. In
    /// `Individual` mode the first settlement is final, and a later `acknowledge` does nothing.
    ///
    /// # Errors
    ///
    /// Fails if the session has closed or, in `Individual` mode, has recovered. The message has
    /// then been requeued.
    #[inline]
    pub fn acknowledge(&self) -> Result<()> {
        block_on(self.settle_and_wait(Disposition::Acknowledge, Caller::Thread))
    }

    /// Requeues the message as a failed delivery. It is redelivered after `delay`, which replaces
    /// the policy's backoff. If this was its last attempt, it becomes a dead letter.
    ///
    /// # Errors
    ///
    /// Fails if the message is already settled or requeued.
    pub fn retry_after(&self, delay: Duration) -> Result<()> {
        block_on(self.settle_and_wait(Disposition::RetryAfter(delay), Caller::Thread))
    }

    /// Requeues the message without a delay. This delivery does not count as an attempt.
    ///
    /// # Errors
    ///
    /// Fails if the message is already settled or requeued.
    pub fn release(&self) -> Result<()> {
        block_on(self.settle_and_wait(Disposition::Release, Caller::Thread))
    }

    /// Requeues the message for redelivery after `delay`. This delivery does not count as an
    /// attempt, so a message can be deferred any number of times. Later messages of its
    /// Unit-of-Order or group wait for it.
    ///
    /// # Errors
    ///
    /// Fails if the message is already settled or requeued. A remote broker that accepts no delay
    /// returns [`Error::Unsupported`], and counts the delivery as failed.
    pub fn defer(&self, delay: Duration) -> Result<()> {
        block_on(self.settle_and_wait(Disposition::Defer(delay), Caller::Thread))
    }

    /// Moves the message to its dead-letter queue, and records the first 4 KiB of `reason`. A
    /// message that is already in a dead-letter queue stays there, as after a failed delivery.
    ///
    /// # Errors
    ///
    /// Fails if the message is already settled or requeued.
    pub fn dead_letter(&self, reason: impl AsRef<str>) -> Result<()> {
        let disposition = Disposition::from_rejection(self, reason.as_ref());
        block_on(self.settle_and_wait(disposition, Caller::Thread))
    }

    /// Removes the unsettled delivery from `session`, so that the caller can settle it. Returns
    /// `None` if the session has already requeued the message.
    pub(crate) fn detach_from_session(
        self,
        session: &SessionState,
    ) -> Option<(Message, BackendDelivery)> {
        let unsettled = session.unregister_delivery(self.settlement.as_ref()?.tag)?;
        Some((self.into_message(), unsettled))
    }

    /// Cancels the drop action. The session's next commit or rollback settles the delivery.
    pub(crate) fn into_message(self) -> Message {
        if let Some(handle) = &self.settlement {
            handle.is_settled.store(true, Ordering::Relaxed);
        }
        self.message
    }

    /// Returns `None` for a message that was settled when it was received.
    fn get_settlement_handle(&self) -> Option<&SettlementHandle> {
        let handle = self.settlement.as_ref()?;
        (handle.drop_action != DropAction::ReleaseOrderUnit).then_some(handle)
    }

    #[inline]
    async fn settle_and_wait(&self, disposition: Disposition, caller: Caller) -> Result<()> {
        let (operation_name, durability) = match disposition {
            Disposition::Acknowledge => ("ack", Durability::Synced),
            Disposition::DeadLetter(_) => ("dead_letter", Durability::Synced),
            Disposition::Release => ("release", Durability::OsBuffer),
            Disposition::Defer(_) => ("defer", Durability::OsBuffer),
            _ => ("retry", Durability::OsBuffer),
        };
        let span = Span::start_settle(operation_name, Some(&self.message));
        span.end(match self.begin_settlement(disposition, durability) {
            Ok(confirmation) => confirmation.wait_for_result(caller).await.map_err(Error::from),
            Err(error) => Err(error),
        })
    }

    fn begin_settlement(
        &self,
        disposition: Disposition,
        durability: Durability,
    ) -> Result<Confirmation> {
        match (self.get_settlement_handle(), disposition) {
            (None, Disposition::Acknowledge) => Ok(Confirmation::Done),
            (Some(handle), Disposition::Acknowledge) => {
                let session = handle.get_open_session()?;
                match session.ack_mode {
                    AckMode::Client => session.commit_all_if_open(durability),
                    AckMode::Individual if !handle.is_settled.load(Ordering::Relaxed) => {
                        handle.settle(&session, Disposition::Acknowledge, durability)
                    }
                    _ => Ok(Confirmation::Done),
                }
            }
            (Some(handle), disposition) if !handle.is_settled.load(Ordering::Relaxed) => {
                handle.settle(&*handle.get_open_session()?, disposition, durability)
            }
            _ => Err(Error::IllegalState(
                "the message is already settled; use AckMode::Individual to settle a message after receiving it",
            )),
        }
    }

    /// Returns the delivery's tag in its session, or `None` if it was settled when it was received.
    pub(in crate::client) fn get_tag(&self) -> Option<u64> {
        Some(self.get_settlement_handle()?.tag)
    }

    /// Acknowledges the delivery unless a listener's handler has settled it. It does not check that
    /// `session` is open, because the handler may have closed it.
    pub(in crate::client) fn acknowledge_if_unsettled(
        &self,
        session: &SessionState,
        durability: Durability,
    ) -> Confirmation {
        self.get_settlement_handle()
            .and_then(|handle| handle.settle(session, Disposition::Acknowledge, durability).ok())
            .unwrap_or(Confirmation::Done)
    }
}

/// The async versions of the settlement calls.
///
/// # Cancel safety
///
/// A future that is dropped before its first poll has no effect. After the first poll the
/// settlement runs to completion, and cancellation discards only the result.
#[cfg(feature = "async")]
impl Delivery {
    /// The async version of [`acknowledge`](Self::acknowledge).
    pub async fn acknowledge_async(&self) -> Result<()> {
        self.settle_and_wait(Disposition::Acknowledge, Caller::Task).await
    }

    /// The async version of [`retry_after`](Self::retry_after).
    pub async fn retry_after_async(&self, delay: Duration) -> Result<()> {
        self.settle_and_wait(Disposition::RetryAfter(delay), Caller::Task).await
    }

    /// The async version of [`release`](Self::release).
    pub async fn release_async(&self) -> Result<()> {
        self.settle_and_wait(Disposition::Release, Caller::Task).await
    }

    /// The async version of [`defer`](Self::defer).
    pub async fn defer_async(&self, delay: Duration) -> Result<()> {
        self.settle_and_wait(Disposition::Defer(delay), Caller::Task).await
    }

    /// The async version of [`dead_letter`](Self::dead_letter).
    pub async fn dead_letter_async(&self, reason: impl AsRef<str>) -> Result<()> {
        self.settle_and_wait(Disposition::from_rejection(self, reason.as_ref()), Caller::Task).await
    }
}

#[inline(always)]
fn set_receive_timestamp(session: &SessionState, message: &mut Message) {
    if session.connection.settings.receive_timestamps {
        message.delivery_info_mut().received_at =
            NonZeroU64::new(session.connection.backend.get_unix_millis());
    }
}

impl SettlementHandle {
    fn get_open_session(&self) -> Result<Arc<SessionState>> {
        let session = self.session.upgrade().ok_or(Error::Closed(Handle::Session))?;
        session.check_open()?;
        Ok(session)
    }

    fn settle(
        &self,
        session: &SessionState,
        disposition: Disposition,
        durability: Durability,
    ) -> Result<Confirmation> {
        let confirmation = session
            .settle_delivery(self.tag, disposition, durability)
            .ok_or(Error::DeliveryEnded)?;
        self.is_settled.store(true, Ordering::Relaxed);
        Ok(confirmation)
    }
}

impl Drop for SettlementHandle {
    #[inline]
    fn drop(&mut self) {
        if self.drop_action != DropAction::None
            && !self.is_settled.load(Ordering::Relaxed)
            && let Some(session) = self.session.upgrade()
        {
            if self.drop_action == DropAction::ReleaseOrderUnit {
                session.release_order_unit(Some(self.tag));
            } else {
                session.settle_delivery(self.tag, Disposition::Fail, Durability::Deferred);
            }
        }
    }
}

impl Deref for Delivery {
    type Target = Message;

    #[inline]
    fn deref(&self) -> &Message {
        &self.message
    }
}

impl AsRef<Message> for Delivery {
    fn as_ref(&self) -> &Message {
        &self.message
    }
}

/// Allows a delivery to be forwarded with `producer.send(&delivery)`.
impl From<&Delivery> for Message {
    fn from(delivery: &Delivery) -> Self {
        delivery.message.clone()
    }
}

#[cfg(feature = "tracing")]
impl crate::trace::Traced for Delivery {
    fn record(&self, span: &tracing::Span) {
        self.message.record(span);
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Delivery").field(&self.message).finish()
    }
}
