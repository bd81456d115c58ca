//! The interface between the client and a broker.
//!
//! Each type is an enum with one variant for each back end. Acknowledgement modes, listeners and
//! waiting are implemented once, above it.

/// Evaluates `$body` with `$inner` bound to the value in either variant of `$value`.
macro_rules! forward {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            Self::Embedded($inner) => $body,
            #[cfg(feature = "amqp")]
            Self::Amqp($inner) => $body,
        }
    };
}

mod receiver;
mod sender;
mod transaction;
mod url;

use std::sync::Arc;

pub(crate) use receiver::{BackendBrowser, BackendReceiver, BackendWaiter};
pub(crate) use sender::{BackendSender, UnconfirmedSend, UnfinishedSend};
pub(crate) use transaction::{
    BackendDelivery, Confirmation, PendingSettlement, StagedSends, TransactionState,
};

#[cfg(feature = "amqp")]
use crate::amqp;
use crate::broker::Event;
use crate::broker::engine::Durability;
use crate::broker::engine::{EngineConnection, EngineGuard, EngineSession, Validator};
use crate::error::{Error, Result};
use crate::message::{DeliveryMode, Disposition};
use crate::names::{Destination, DestinationKind};
use crate::runtime::{Caller, Timers};
use crate::selector::Selector;
use crate::settings::ConsumerRequest;
use crate::settings::FactorySettings;

/// Passes an error that no call returns to a connection's error listener.
type ErrorReporter = Arc<dyn Fn(Error) + Send + Sync>;

/// The broker to which a factory connects.
#[derive(Clone)]
pub(crate) enum Provider {
    Embedded(Arc<EngineGuard>),
    #[cfg(feature = "amqp")]
    Amqp(Arc<amqp::Provider>),
}

impl Provider {
    pub(crate) fn get_validator(&self) -> Validator {
        match self {
            Self::Embedded(engine) => engine.validator,
            #[cfg(feature = "amqp")]
            Self::Amqp(provider) => Validator::new(provider.limits, true),
        }
    }

    #[cfg_attr(not(feature = "amqp"), expect(unused_variables))]
    pub(crate) fn open_connection(
        &self,
        settings: &FactorySettings,
        client_id: Option<&str>,
        report_error: ErrorReporter,
    ) -> Result<BackendConnection> {
        Ok(match self {
            Self::Embedded(engine) => {
                BackendConnection::Embedded(Arc::new(EngineConnection::open(engine, client_id)?))
            }
            #[cfg(feature = "amqp")]
            Self::Amqp(provider) => {
                self.get_validator().validate_client_id(client_id)?;
                BackendConnection::Amqp(provider.connect(settings, client_id, report_error)?)
            }
        })
    }
}

pub(crate) enum BackendConnection {
    Embedded(Arc<EngineConnection>),
    #[cfg(feature = "amqp")]
    Amqp(amqp::Connection),
}

impl BackendConnection {
    pub(crate) fn is_remote(&self) -> bool {
        !matches!(self, Self::Embedded(_))
    }

    /// Whether the broker delays a redelivery as a disposition or its own policy specifies.
    pub(crate) fn applies_retry_delays(&self) -> bool {
        match self {
            Self::Embedded(_) => true,
            #[cfg(feature = "amqp")]
            Self::Amqp(connection) => connection.get_peer().is_nookmq,
        }
    }

    /// Adapts the provider's `validator` to the broker that this connection has reached.
    pub(crate) fn adapt_validator(&self, validator: Validator) -> Validator {
        match self {
            Self::Embedded(_) => validator,
            #[cfg(feature = "amqp")]
            Self::Amqp(connection) => {
                Validator::new(validator.limits, !connection.get_peer().rejects_persistent)
            }
        }
    }

    pub(crate) fn get_default_delivery_mode(&self) -> DeliveryMode {
        match self {
            Self::Embedded(connection) if !connection.engine.has_store => {
                DeliveryMode::NonPersistent
            }
            #[cfg(feature = "amqp")]
            Self::Amqp(connection) if connection.get_peer().is_in_memory => {
                DeliveryMode::NonPersistent
            }
            _ => DeliveryMode::Persistent,
        }
    }

    /// Fails once the broker is permanently unavailable.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        match self {
            Self::Embedded(connection) => connection.engine.check_open(),
            #[cfg(feature = "amqp")]
            Self::Amqp(connection) => connection.check_open(),
        }
    }

    #[inline(always)]
    pub(crate) fn get_unix_millis(&self) -> u64 {
        match self {
            Self::Embedded(connection) => connection.engine.clock.get_unix_millis(),
            #[cfg(feature = "amqp")]
            Self::Amqp(connection) => connection.get_unix_millis(),
        }
    }

    #[inline]
    pub(crate) fn timers(&self) -> &Timers {
        match self {
            Self::Embedded(connection) => &connection.engine.clock.timers,
            #[cfg(feature = "amqp")]
            Self::Amqp(connection) => connection.timers(),
        }
    }

    /// Reports to the broker's operators an error that the connection's error listener receives.
    pub(crate) fn log_error(&self, error: &Error) {
        match self {
            Self::Embedded(connection) => {
                connection.engine.events.emit_event(|| Event::Problem(error.clone()));
            }
            #[cfg(feature = "amqp")]
            Self::Amqp(_) => crate::trace::log_error(error),
        }
    }

    /// The engine validates for itself, so only a remote session uses `validator` and `has_client_id`.
    #[cfg_attr(not(feature = "amqp"), expect(unused_variables))]
    pub(crate) fn open_session(
        &self,
        validator: Validator,
        has_client_id: bool,
    ) -> Result<BackendSession> {
        Ok(match self {
            Self::Embedded(connection) => BackendSession::Embedded(connection.open_session()?),
            #[cfg(feature = "amqp")]
            Self::Amqp(connection) => BackendSession::Amqp {
                session: connection.open_session()?,
                validator,
                has_client_id,
            },
        })
    }

    pub(crate) fn create_temporary_destination(
        &self,
        kind: DestinationKind,
    ) -> Result<Destination> {
        forward!(self, connection => connection.create_temporary_destination(kind))
    }

    pub(crate) fn delete_temporary_destination(&self, destination: &Destination) -> Result<()> {
        forward!(self, connection => connection.delete_temporary_destination(destination))
    }

    /// Waits until every settlement so far is durable. A remote broker confirms that on closing.
    pub(crate) async fn sync_store(&self, caller: Caller) -> Result<()> {
        match self {
            Self::Embedded(connection) => connection.sync_store(caller).await,
            #[cfg(feature = "amqp")]
            Self::Amqp(_) => Ok(()),
        }
    }

    /// Call this after all its sessions have closed. It never waits.
    pub(crate) fn close(&self) -> Confirmation {
        match self {
            Self::Embedded(connection) => {
                connection.close();
                Confirmation::Done
            }
            #[cfg(feature = "amqp")]
            Self::Amqp(connection) => connection.close().into(),
        }
    }
}

pub(crate) enum BackendSession {
    Embedded(EngineSession),
    #[cfg(feature = "amqp")]
    Amqp {
        session: amqp::Session,
        validator: Validator,
        has_client_id: bool,
    },
}

impl BackendSession {
    pub(crate) fn open_sender(&self, destination: &Destination) -> Result<BackendSender> {
        match self {
            Self::Embedded(session) => {
                session.open_sender(destination).map(BackendSender::Embedded)
            }
            #[cfg(feature = "amqp")]
            Self::Amqp { session, validator, .. } => {
                validator.validate_send_destination(destination)?;
                session.open_sender(destination).map(BackendSender::Amqp)
            }
        }
    }

    /// The receiver delivers nothing until it is started.
    pub(crate) fn open_receiver(&self, request: &ConsumerRequest) -> Result<BackendReceiver> {
        match self {
            Self::Embedded(session) => {
                session.open_receiver(request).map(BackendReceiver::Embedded)
            }
            #[cfg(feature = "amqp")]
            Self::Amqp { session, validator, has_client_id } => {
                validator.validate_consumer_request(request, *has_client_id)?;
                session.open_receiver(request).map(BackendReceiver::Amqp)
            }
        }
    }

    pub(crate) fn open_browser(
        &self,
        queue: &Destination,
        selector: Option<Selector>,
    ) -> Result<BackendBrowser> {
        match self {
            Self::Embedded(session) => {
                session.open_browser(queue, selector).map(BackendBrowser::Embedded)
            }
            #[cfg(feature = "amqp")]
            Self::Amqp { session, validator, .. } => {
                validator.validate_browsed_queue(queue)?;
                session.open_browser(queue, selector).map(BackendBrowser::Amqp)
            }
        }
    }

    pub(crate) fn unsubscribe(&self, name: &str) -> Result<()> {
        match self {
            Self::Embedded(session) => session.unsubscribe(name),
            #[cfg(feature = "amqp")]
            Self::Amqp { session, validator, .. } => {
                validator.limits.check_name(name)?;
                session.unsubscribe(name)
            }
        }
    }

    /// Commits and empties `sends`, and settles `deliveries`. It never waits, and the commit finishes
    /// even if the confirmation is dropped. With [`Durability::Committed`] it is atomic.
    #[inline]
    pub(crate) fn commit_batch(
        &self,
        sends: &mut StagedSends,
        deliveries: impl Iterator<Item = (BackendDelivery, Disposition)>,
        durability: Durability,
    ) -> Confirmation {
        match self {
            Self::Embedded(session) => {
                let deliveries = deliveries
                    .map(|(delivery, disposition)| (delivery.into_embedded(), disposition));
                session.engine().commit_batch(&mut sends.embedded, deliveries, durability).into()
            }
            #[cfg(feature = "amqp")]
            Self::Amqp { session, .. } => {
                let deliveries =
                    deliveries.map(|(delivery, disposition)| (delivery.into_remote(), disposition));
                let confirmation =
                    session.apply_batch(sends.remote.drain(..), deliveries, durability);
                confirmation.map_or(Confirmation::Done, Confirmation::Amqp)
            }
        }
    }

    /// Call this after its receivers have closed and its last batch is committed. It never waits.
    pub(crate) fn close(&self) -> Confirmation {
        match self {
            Self::Embedded(_) => Confirmation::Done,
            #[cfg(feature = "amqp")]
            Self::Amqp { session, .. } => session.close().into(),
        }
    }
}
