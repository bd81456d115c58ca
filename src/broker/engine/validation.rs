//! Validation of what clients send and request. A client of a remote broker applies it too.

use crate::error::{Error, Result};
use crate::message::{DeliveryMode, MAX_PRIORITY, Message, SendError, SendOptions};
use crate::names::Destination;
use crate::settings::Limits;
use crate::settings::{ConsumerRequest, SubscriptionKind};

/// A message that a [`Validator`] has accepted, or that the broker already holds. The engine
/// enqueues no other.
#[derive(Clone)]
pub(crate) struct ValidMessage(pub(in crate::broker) Message);

impl ValidMessage {
    pub(crate) fn message(&self) -> &Message {
        &self.0
    }

    /// For setting the headers that a send assigns.
    #[inline]
    pub(crate) fn message_mut(&mut self) -> &mut Message {
        &mut self.0
    }

    #[inline]
    pub(crate) fn into_message(self) -> Message {
        self.0
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Validator {
    pub limits: Limits,
    accepts_persistent: bool,
}

impl Validator {
    pub(crate) fn new(limits: Limits, accepts_persistent: bool) -> Self {
        Self { limits, accepts_persistent }
    }

    /// Validates a message that will be sent with `options`. An error returns it unchanged.
    #[inline(always)]
    pub(crate) fn validate_message(
        &self,
        message: Message,
        options: &SendOptions,
        default_unit: Option<&str>,
    ) -> Result<ValidMessage, SendError> {
        let priority = options.priority.unwrap_or(message.priority());
        let result = if priority > MAX_PRIORITY {
            Err(Error::InvalidPriority(priority))
        } else if options.mode == Some(DeliveryMode::Persistent) && !self.accepts_persistent {
            Err(Error::NoPersistence)
        } else {
            let result = self.limits.check_message(&message);
            result.and_then(|()| default_unit.map_or(Ok(()), |unit| self.limits.check_name(unit)))
        };
        match result {
            Ok(()) => Ok(ValidMessage(message)),
            Err(error) => Err(SendError::new(error, message)),
        }
    }

    pub(crate) fn validate_client_id(&self, client_id: Option<&str>) -> Result<()> {
        client_id.map_or(Ok(()), |id| self.limits.check_name(id))
    }

    pub(crate) fn validate_send_destination(&self, destination: &Destination) -> Result<()> {
        self.limits.check_destination(destination)?;
        if destination.has_wildcards() {
            let reason = "a send requires a topic without wildcards";
            return Err(Error::invalid_destination(destination, reason));
        }
        Ok(())
    }

    pub(crate) fn validate_browsed_queue(&self, queue: &Destination) -> Result<()> {
        self.limits.check_destination(queue)?;
        if queue.is_topic() {
            return Err(Error::invalid_destination(
                queue,
                "a browser requires a queue, not a topic",
            ));
        }
        Ok(())
    }

    pub(crate) fn validate_consumer_request(
        &self,
        request: &ConsumerRequest,
        has_client_id: bool,
    ) -> Result<()> {
        let destination = &request.destination;
        self.limits.check_destination(destination)?;
        if !destination.is_topic() && (request.is_no_local || request.subscription.is_some()) {
            let reason = "a named subscription or no_local requires a topic";
            return Err(Error::invalid_destination(destination, reason));
        }
        let Some((kind, name)) = &request.subscription else {
            return Ok(());
        };
        self.limits.check_name(name)?;
        if *kind != SubscriptionKind::Shared && destination.is_temporary() {
            let reason = "a durable subscription requires a topic that is not temporary";
            return Err(Error::invalid_destination(destination, reason));
        }
        if *kind == SubscriptionKind::Durable && !has_client_id {
            return Err(Error::ClientIdRequired);
        }
        if kind.is_shared() && request.is_no_local {
            return Err(Error::IllegalState(
                "no_local is not allowed on a shared subscription, which can span connections",
            ));
        }
        Ok(())
    }
}
