//! The send path of producers and sessions.

use std::sync::Arc;
use std::time::Duration;

use super::PendingSend;
use crate::broker::engine::ValidMessage;
use crate::client::backend::{TransactionState, UnfinishedSend};
use crate::client::session::{AckMode, ResolvedDestination, SessionState};
use crate::error::Result;
use crate::message::{Message, SendError, SendHeaders, SendOptions};
use crate::names::{Destination, MessageId};
use crate::runtime::{AdaptiveMutex, Caller, Wait, block_on};
use crate::trace::Span;

/// The values that a producer applies to a message that does not set its own.
#[derive(Clone, Debug)]
pub(crate) struct ProducerDefaults {
    pub options: SendOptions,
    pub order_unit: Option<Arc<str>>,
    /// Replaces the current time, in Unix milliseconds, for a forwarded message.
    pub timestamp: Option<u64>,
}

impl ProducerDefaults {
    pub(crate) const NONE: Self = Self {
        options: SendOptions { priority: None, mode: None, time_to_live: None, delay: None },
        order_unit: None,
        timestamp: None,
    };
}

impl SessionState {
    #[inline(always)]
    fn get_send_transaction(&self) -> Option<&AdaptiveMutex<TransactionState>> {
        (self.ack_mode == AckMode::Transacted).then_some(&self.transaction)
    }

    /// The first step of every send, and the only one unless the send has to wait.
    #[inline(always)]
    fn begin_send(
        &self,
        resolved: &ResolvedDestination,
        defaults: &ProducerDefaults,
        message: Message,
    ) -> Result<(MessageId, Option<UnfinishedSend>), SendError> {
        let (id, message) = self.prepare_message(message, &resolved.destination, defaults)?;
        let result = resolved.sender.try_send_message(message, self.get_send_transaction());
        Ok((id, result.err()))
    }

    /// `timeout` limits the wait for capacity. `None` selects the factory's `send_timeout`.
    async fn finish_send(
        &self,
        resolved: &ResolvedDestination,
        id: MessageId,
        send: UnfinishedSend,
        caller: Caller,
        timeout: Option<Duration>,
    ) -> Result<PendingSend, SendError> {
        let timeout = timeout.unwrap_or(self.connection.settings.send_timeout);
        let wait = &mut Wait::with_timeout(caller, timeout).with_cancellation(&self.close_token);
        let holds_deliveries = self.count_unsettled_deliveries() > 0;
        let unconfirmed = resolved
            .sender
            .finish_send(send, self.get_send_transaction(), holds_deliveries, wait)
            .await?;
        Ok(PendingSend { id, unconfirmed })
    }

    #[inline(always)]
    pub(in crate::client) fn send_message(
        &self,
        resolved: &ResolvedDestination,
        defaults: &ProducerDefaults,
        message: Message,
        timeout: Option<Duration>,
    ) -> Result<MessageId, SendError> {
        let span = Span::start_send(&self.connection.client_id, &resolved.destination, &message);
        span.end(match self.begin_send(resolved, defaults, message) {
            Ok((id, None)) => Ok(id),
            Ok((id, Some(send))) => self.block_on_send(resolved, id, send, timeout),
            Err(error) => Err(error),
        })
    }

    #[inline(never)]
    fn block_on_send(
        &self,
        resolved: &ResolvedDestination,
        id: MessageId,
        send: UnfinishedSend,
        timeout: Option<Duration>,
    ) -> Result<MessageId, SendError> {
        block_on(self.finish_send(resolved, id, send, Caller::Thread, timeout))?.wait()
    }

    #[cfg(feature = "async")]
    #[inline]
    pub(in crate::client) async fn send_async(
        &self,
        resolved: &ResolvedDestination,
        defaults: &ProducerDefaults,
        message: Message,
    ) -> Result<MessageId, SendError> {
        self.yield_budget.consume_budget(message.size()).await;
        let span = Span::start_send(&self.connection.client_id, &resolved.destination, &message);
        let finish = match self.begin_send(resolved, defaults, message) {
            Ok((id, None)) => return span.end(Ok(id)),
            Err(error) => return span.end(Err(error)),
            // Boxed so that the future of every send does not contain this rarely used state.
            Ok((id, Some(send))) => Box::pin(async {
                self.finish_send(resolved, id, send, Caller::Task, None).await?.wait_async().await
            }),
        };
        span.end(finish.await)
    }

    pub(in crate::client) fn send_pipelined(
        &self,
        resolved: &ResolvedDestination,
        defaults: &ProducerDefaults,
        message: Message,
    ) -> Result<PendingSend, SendError> {
        let span = Span::start_send(&self.connection.client_id, &resolved.destination, &message);
        let pending = span.end(match self.begin_send(resolved, defaults, message) {
            Ok((id, None)) => Ok(PendingSend { id, unconfirmed: None }),
            Ok((id, Some(send))) => {
                block_on(self.finish_send(resolved, id, send, Caller::Thread, None))
            }
            Err(error) => Err(error),
        })?;
        if let Some(send) = &pending.unconfirmed {
            send.confirmation.request_sync();
        }
        Ok(pending)
    }

    /// Validates `message` and sets its send headers. An error returns it unchanged.
    #[inline(always)]
    pub(crate) fn prepare_message(
        &self,
        message: Message,
        destination: &Destination,
        defaults: &ProducerDefaults,
    ) -> Result<(MessageId, ValidMessage), SendError> {
        let connection = &*self.connection;
        let default_unit = defaults.order_unit.as_deref();
        let options = match self.check_open().and_then(|()| message.get_send_options()) {
            Ok(options) => options.with_defaults(&defaults.options),
            Err(error) => return Err(SendError::new(error, message)),
        };
        let mut valid_message =
            connection.validator.validate_message(message, &options, default_unit)?;
        let message = valid_message.message_mut();
        if let Some(user) = &connection.settings.user {
            message.set_property("JMSXUserID", user);
        }
        if let Some(app_id) = &connection.settings.app_id {
            message.set_property("JMSXAppID", app_id);
        }
        let id = self.id_generator.generate_message_id();
        message.set_send_headers(SendHeaders {
            id: Some(id.clone()),
            destination,
            priority: options.priority.unwrap_or(message.priority()),
            mode: options.mode.unwrap_or(connection.default_delivery_mode),
            timestamp: defaults.timestamp.unwrap_or_else(|| connection.backend.get_unix_millis()),
            time_to_live: options.time_to_live.unwrap_or(0),
            delay: options.delay.unwrap_or_default(),
            default_unit: default_unit.or(self.default_order_unit.as_deref()),
        });
        if let Some(transaction_id) = self.get_transaction_id() {
            message.set_producer_transaction(transaction_id);
        }
        Ok((id, valid_message))
    }
}
