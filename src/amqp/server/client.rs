//! The engine's view of a remote client: its identity, connection, sessions and transactions.

use std::sync::Arc;

use fe2o3_amqp_types::performatives::{Attach, Open};
use foldhash::HashMap;

use super::context::ServerContext;
use super::identity::{Action, Identity};
use super::responder::Responder;
use super::terminus::{has_capability, has_temporary_name, is_global_subscription};
use super::transactions::TransactionTable;
use crate::amqp::codec::capabilities::SOLE_CONNECTION;
use crate::amqp::codec::mapping::{IncomingContext, decode_incoming_message, encode_delivery};
use crate::amqp::protocol::extensions::{self, get_integer_field, get_text_field};
use crate::amqp::protocol::{LinkId, OutgoingId, PayloadError, SessionId};
use crate::broker::engine::{
    Batch, Confirmation, Durability, EngineConnection, EngineSession, QueueSender,
    UnsettledDelivery, ValidMessage,
};
use crate::error::{Capacity, Error, Result};
use crate::message::{Disposition, Message, SendOptions};
use crate::names::{Destination, DestinationKind, IdGenerator};

/// The capacity that the encoding buffer retains after a large message.
const MAX_RETAINED_BUFFER_BYTES: usize = 16 << 10;

/// Identifies the consumers that own a Unit-of-Order together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum SessionKey {
    Amqp(SessionId),
    Numbered(u64),
}

pub(super) struct RemoteClient {
    pub context: Arc<ServerContext>,
    pub identity: Arc<Identity>,
    pub connection: Arc<EngineConnection>,
    pub transactions: TransactionTable,
    /// Qpid JMS returns its prefetched messages before it redelivers an earlier one.
    pub is_jms_client: bool,
    /// The scope of subscription names that are not global.
    subscription_scope: Option<String>,
    sender_session: EngineSession,
    consumer_sessions: HashMap<SessionKey, Arc<EngineSession>>,
    id_generator: IdGenerator,
    /// The size of the messages that wait for capacity.
    waiting_bytes: usize,
    encoding_buffer: Vec<u8>,
}

impl RemoteClient {
    /// The container id is a unique client id only if the client requests that.
    pub(super) fn open(
        context: &Arc<ServerContext>,
        identity: Arc<Identity>,
        open: &Open,
    ) -> Result<Self> {
        let has_client_id = has_capability(&open.desired_capabilities, SOLE_CONNECTION);
        let has_extensions = has_capability(&open.desired_capabilities, extensions::EXTENSIONS);
        let client_id = has_client_id.then_some(&*open.container_id);
        let connection = Arc::new(EngineConnection::open(&context.engine, client_id)?);
        Ok(Self {
            context: context.clone(),
            identity,
            sender_session: connection.open_session().inspect_err(|_| connection.close())?,
            connection,
            transactions: TransactionTable::new(
                context.engine.clone(),
                context.limits.transactions,
            ),
            is_jms_client: get_text_field(open.properties.as_ref(), "product") == Some("QpidJMS"),
            subscription_scope: ((has_client_id || !has_extensions)
                && !open.container_id.is_empty())
            .then(|| open.container_id.clone()),
            consumer_sessions: HashMap::default(),
            id_generator: IdGenerator::new(),
            waiting_bytes: 0,
            encoding_buffer: Vec::new(),
        })
    }

    /// Returns the session for a consumer, with the scope of the consumer's subscription name. The
    /// session's identity is retained for as long as the first value is.
    pub(super) fn get_consumer_session(
        &mut self,
        session: SessionId,
        attach: &Attach,
    ) -> Result<(Arc<EngineSession>, EngineSession)> {
        let number = get_integer_field(attach.properties.as_ref(), extensions::SESSION);
        let key = number.map_or(SessionKey::Amqp(session), SessionKey::Numbered);
        // An unused session is retained if possible, because its transaction may own a unit.
        if self.consumer_sessions.len() > 2 * self.context.limits.links {
            self.consumer_sessions.retain(|_, session| Arc::strong_count(session) > 1);
        }
        let session = match self.consumer_sessions.get(&key) {
            Some(session) => session.clone(),
            None => Arc::new(self.connection.open_session()?),
        };
        self.consumer_sessions.insert(key, session.clone());
        let scope =
            if is_global_subscription(attach) { None } else { self.subscription_scope.as_deref() };
        let scoped_session = session.with_subscription_scope(scope)?;
        Ok((session, scoped_session))
    }

    pub(super) fn remove_session(&mut self, session: SessionId) {
        self.consumer_sessions.remove(&SessionKey::Amqp(session));
    }

    pub(super) fn open_sender(&self, destination: &Destination) -> Result<QueueSender> {
        if has_temporary_name(destination) {
            let open_as =
                |kind| self.open_sender(&Destination::new_unchecked(kind, destination.name()));
            return open_as(DestinationKind::TemporaryTopic)
                .or_else(|_| open_as(DestinationKind::TemporaryQueue));
        }
        self.identity.check_permission(Action::Send, destination)?;
        self.sender_session.open_sender(destination)
    }

    pub(super) fn convert_payload(
        &self,
        payload: Result<Vec<u8>, PayloadError>,
        message_format: u32,
    ) -> Result<Vec<u8>> {
        match payload {
            Ok(payload) if message_format == 0 => Ok(payload),
            Ok(_) => {
                Err(Error::Unsupported(format!("message-format must be 0, got {message_format}")))
            }
            Err(PayloadError::TooLarge { size }) => Err(Error::LimitExceeded {
                what: "the message's size in bytes",
                size,
                limit: self.context.engine.validator.limits.message_size as u64,
            }),
            Err(PayloadError::ReassemblyLimit) => Err(Error::Full(Capacity::Remote)),
            Err(PayloadError::Aborted) => Err(Error::DeliveryEnded),
        }
    }

    /// `target` is `None` for the anonymous relay.
    pub(super) fn decode_message(
        &self,
        payload: &[u8],
        target: Option<&Destination>,
    ) -> Result<ValidMessage> {
        let engine = &self.context.engine;
        engine.check_open()?;
        let context = IncomingContext {
            target,
            user: self.identity.user.as_deref(),
            now_millis: engine.clock.get_unix_millis(),
            max_properties: engine.validator.limits.properties,
            has_store: engine.has_store,
            id_generator: &self.id_generator,
            find_temporary: &|name| self.connection.find_temporary_destination(name),
        };
        let message = decode_incoming_message(payload, &context)?;
        Ok(engine.validator.validate_message(message, &SendOptions::default(), None)?)
    }

    /// Counts a message that waits for capacity. Credit that was granted for small messages can be
    /// used for large ones, so credit alone does not bound their memory.
    pub(super) fn reserve_waiting_bytes(&mut self, size: usize) -> Result<()> {
        if self.waiting_bytes + size > self.context.get_max_buffered_bytes() {
            return Err(Error::Full(Capacity::Remote));
        }
        self.waiting_bytes += size;
        Ok(())
    }

    pub(super) fn has_waiting_sends(&self) -> bool {
        self.waiting_bytes > 0
    }

    pub(super) fn release_waiting_bytes(&mut self, size: usize) {
        self.waiting_bytes -= size;
    }

    pub(super) fn send_message(
        &mut self,
        link: LinkId,
        message: &Message,
        is_settled: bool,
        responder: &mut Responder,
    ) -> Option<OutgoingId> {
        let buffer = &mut self.encoding_buffer;
        encode_delivery(message, self.context.engine.clock.get_unix_millis(), buffer);
        let id = responder.endpoint.send_delivery(link, buffer, None, is_settled);
        buffer.clear();
        buffer.shrink_to(MAX_RETAINED_BUFFER_BYTES);
        id
    }

    pub(super) fn settle_deliveries(
        &self,
        deliveries: impl IntoIterator<Item = (UnsettledDelivery, Disposition)>,
        durability: Durability,
    ) -> Confirmation {
        self.context.engine.commit_batch(&mut Batch::default(), deliveries, durability)
    }
}

impl Drop for RemoteClient {
    /// Frees the client id and deletes the temporary destinations, after the queued jobs that close
    /// the client's consumers.
    fn drop(&mut self) {
        let connection = self.connection.clone();
        self.context.control_executor.spawn_job(move || connection.close());
    }
}
