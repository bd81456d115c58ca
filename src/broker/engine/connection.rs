//! Connections and sessions: identity, and ownership of temporary destinations.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::lease::create_deleted_error;
use super::{Engine, QueueBrowser, QueueLease, QueueReceiver, QueueSender};
use crate::broker::dispatch::ConsumerConfig;
use crate::broker::routing::{LocalPublisher, SubscriptionDefinition};
use crate::error::{Error, Handle, Result};
use crate::names::{Destination, DestinationKind, QueueName, SubscriptionName};
use crate::runtime::Caller;
use crate::selector::Selector;
use crate::settings::{ConsumerRequest, SubscriptionKind};
use crate::util::sync::Mutex;

const TEMPORARY_PREFIX: &str = "ID:";

/// The names that open connections own.
#[derive(Default)]
pub(super) struct ConnectionTable {
    client_ids: HashSet<Arc<str>>,
    /// The id of the connection that owns each temporary destination.
    pub temporary_owners: HashMap<Destination, u64>,
}

pub(crate) struct EngineConnection {
    pub engine: Arc<Engine>,
    pub(super) id: u64,
    pub(super) client_id: Option<Arc<str>>,
    /// Its temporary destinations, with a lease for each queue. `None` once it is closed.
    temporaries: Mutex<Option<HashMap<Destination, Option<QueueLease>>>>,
}

impl EngineConnection {
    pub(crate) fn open(engine: &Arc<Engine>, client_id: Option<&str>) -> Result<Self> {
        engine.validator.validate_client_id(client_id)?;
        engine.check_open()?;
        let client_id = client_id.map(Arc::<str>::from);
        if let Some(id) = &client_id
            && !engine.connections.lock().client_ids.insert(id.clone())
        {
            return Err(Error::ClientIdInUse(id.to_string()));
        }
        Ok(Self {
            engine: engine.clone(),
            id: engine.allocate_id(),
            client_id,
            temporaries: Mutex::new(Some(HashMap::default())),
        })
    }

    /// Call this after closing the connection's receivers.
    pub(crate) fn close(&self) {
        let Some(temporaries) = self.temporaries.lock().take() else {
            return;
        };
        for (destination, queue) in temporaries {
            self.destroy_temporary(&destination, queue);
        }
        if let Some(id) = &self.client_id {
            self.engine.connections.lock().client_ids.remove(id);
        }
    }

    /// Waits until every settlement so far would survive power loss. Closing the broker syncs too.
    pub(crate) async fn sync_store(&self, caller: Caller) -> Result<()> {
        let (Some(journal), engine) = (self.engine.journal.get(), self.engine.clone()) else {
            return Ok(());
        };
        match journal.run_io(caller, move || engine.sync_all()).await {
            Err(Error::Closed(_)) => Ok(()),
            result => result,
        }
    }

    pub(crate) fn open_session(self: &Arc<Self>) -> Result<EngineSession> {
        self.engine.check_open()?;
        Ok(EngineSession {
            connection: self.clone(),
            id: self.engine.allocate_id(),
            subscription_scope: self.client_id.clone(),
        })
    }

    pub(crate) fn create_temporary_destination(
        &self,
        kind: DestinationKind,
    ) -> Result<Destination> {
        let engine = &self.engine;
        engine.check_open()?;
        let name = format!("{TEMPORARY_PREFIX}{}", uuid::Uuid::new_v4());
        let destination = Destination::new_unchecked(kind, name);
        let mut temporaries = self.temporaries.lock();
        let temporaries = temporaries.as_mut().ok_or(Error::Closed(Handle::Connection))?;
        let queue = if destination.is_topic() {
            None
        } else {
            Some(engine.get_or_create_queue((&destination).into(), destination.clone())?)
        };
        temporaries.insert(destination.clone(), queue);
        let owners = &mut engine.connections.lock().temporary_owners;
        owners.insert(destination.clone(), self.id);
        Ok(destination)
    }

    /// Returns the temporary queue or topic with `name`, whichever connection owns it.
    #[cfg(feature = "server")]
    pub(crate) fn find_temporary_destination(&self, name: &str) -> Option<Destination> {
        // Most names are not generated, and need no lock.
        if !name.starts_with(TEMPORARY_PREFIX) {
            return None;
        }
        let owners = &self.engine.connections.lock().temporary_owners;
        [DestinationKind::TemporaryQueue, DestinationKind::TemporaryTopic]
            .into_iter()
            .map(|kind| Destination::new_unchecked(kind, name))
            .find(|destination| owners.contains_key(destination))
    }

    pub(crate) fn delete_temporary_destination(&self, destination: &Destination) -> Result<()> {
        let mut temporaries = self.temporaries.lock();
        let temporaries = temporaries.as_mut().ok_or(Error::Closed(Handle::Connection))?;
        self.check_ownership(destination)?;
        let has_consumers = match temporaries.get(destination) {
            Some(Some(queue)) => {
                queue.update_state(|state| state.backlog.count_messages().consumers > 0)
            }
            _ => self.engine.subscriptions.lock().has_temporary_subscription(destination),
        };
        if has_consumers {
            return Err(Error::in_use(destination, "the destination has an open consumer"));
        }
        self.destroy_temporary(destination, temporaries.remove(destination).flatten());
        Ok(())
    }

    fn destroy_temporary(&self, destination: &Destination, queue: Option<QueueLease>) {
        self.engine.connections.lock().temporary_owners.remove(destination);
        match queue {
            Some(queue) => self.engine.destroy_queue(&queue),
            None => self.engine.topics.invalidate_routes(),
        }
    }

    fn check_ownership(&self, temporary: &Destination) -> Result<()> {
        self.engine.check_open()?;
        match self.engine.connections.lock().temporary_owners.get(temporary) {
            Some(owner_id) if *owner_id == self.id => Ok(()),
            Some(_) => Err(Error::invalid_destination(
                temporary,
                "the destination belongs to another connection",
            )),
            None => Err(create_deleted_error(temporary)),
        }
    }

    fn subscribe(
        &self,
        consumer_id: u64,
        scope: Option<&str>,
        request: &ConsumerRequest,
    ) -> Result<QueueLease> {
        let name = match &request.subscription {
            None => QueueName::Subscriber(consumer_id),
            Some((SubscriptionKind::Shared, name)) => QueueName::Shared(qualify_name(scope, name)),
            Some((_, name)) => QueueName::Durable(qualify_name(scope, name)),
        };
        // A durable subscription outlives its connection, so "local" means the same client id.
        let local_publisher = match (&name, &self.client_id) {
            (QueueName::Durable(_), Some(id)) => LocalPublisher::ClientId(id.clone()),
            _ => LocalPublisher::ConnectionId(self.id),
        };
        let definition = SubscriptionDefinition {
            topic: request.destination.clone(),
            selector: request.selector.clone(),
            excluded_publisher: request.is_no_local.then_some(local_publisher),
            is_shared: matches!(&request.subscription, Some((kind, _)) if kind.is_shared()),
        };
        self.engine.join_subscription(name, definition)
    }
}

fn qualify_name(client_id: Option<&str>, name: &str) -> SubscriptionName {
    SubscriptionName { client_id: client_id.map(str::to_owned), name: name.to_owned() }
}

/// The identity under which consumers own a Unit-of-Order.
pub(crate) struct EngineSession {
    connection: Arc<EngineConnection>,
    id: u64,
    /// The client id in the names of its subscriptions.
    subscription_scope: Option<Arc<str>>,
}

impl EngineSession {
    #[inline]
    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.connection.engine
    }

    pub(crate) fn open_sender(&self, destination: &Destination) -> Result<QueueSender> {
        let engine = self.engine();
        engine.validator.validate_send_destination(destination)?;
        if destination.is_topic() {
            QueueSender::for_topic(&self.connection, destination)
        } else {
            Ok(QueueSender::for_queue(engine.lease_queue(&destination.into())?))
        }
    }

    /// The receiver delivers nothing until it is started.
    pub(crate) fn open_receiver(&self, request: &ConsumerRequest) -> Result<QueueReceiver> {
        let (connection, engine) = (&self.connection, self.engine());
        let has_client_id = self.subscription_scope.is_some();
        engine.validator.validate_consumer_request(request, has_client_id)?;
        if engine.settings.is_maintenance_mode {
            return Err(Error::IllegalState(
                "a broker that is open for maintenance delivers nothing",
            ));
        }
        let destination = &request.destination;
        // Held so that a temporary destination cannot be deleted between the check and its use.
        let temporaries = destination.is_temporary().then(|| connection.temporaries.lock());
        if temporaries.is_some() {
            connection.check_ownership(destination)?;
        }
        let consumer_id = engine.allocate_id();
        // A subscription's selector has been applied to every message in its queue.
        let (queue, selector) = if destination.is_topic() {
            (connection.subscribe(consumer_id, self.subscription_scope.as_deref(), request)?, None)
        } else {
            (engine.lease_queue(&destination.into())?, request.selector.clone())
        };
        let config = ConsumerConfig {
            global_id: consumer_id,
            session_id: self.id,
            connection_id: connection.id,
            client_id: connection.client_id.clone(),
            selector,
            is_exclusive: request.is_exclusive,
            allows_multiple_in_flight: request.allows_multiple_in_flight && !request.is_pooled,
            is_pooled: request.is_pooled,
        };
        Ok(QueueReceiver::new(queue, config))
    }

    pub(crate) fn open_browser(
        &self,
        queue: &Destination,
        selector: Option<Selector>,
    ) -> Result<QueueBrowser> {
        self.engine().validator.validate_browsed_queue(queue)?;
        if queue.is_temporary() {
            self.connection.check_ownership(queue)?;
        }
        let queue = self.engine().lease_queue(&queue.into())?;
        Ok(QueueBrowser::new(queue, selector, false))
    }

    pub(crate) fn unsubscribe(&self, name: &str) -> Result<()> {
        self.engine().validator.limits.check_name(name)?;
        let name = QueueName::Durable(qualify_name(self.subscription_scope.as_deref(), name));
        self.engine().unsubscribe(&name)
    }
}

#[cfg(feature = "server")]
impl EngineSession {
    /// Returns the same session, whose subscription names have `client_id` in place of the
    /// connection's client id.
    pub(crate) fn with_subscription_scope(&self, client_id: Option<&str>) -> Result<Self> {
        self.engine().validator.validate_client_id(client_id)?;
        let subscription_scope = client_id.map(Arc::from);
        Ok(Self { connection: self.connection.clone(), id: self.id, subscription_scope })
    }

    /// Returns the topic, the selector and the no-local flag of the durable subscription `name`.
    pub(crate) fn find_durable_subscription(
        &self,
        name: &str,
    ) -> Result<(Destination, Option<Selector>, bool)> {
        self.engine().check_open()?;
        self.engine().validator.limits.check_name(name)?;
        let name = QueueName::Durable(qualify_name(self.subscription_scope.as_deref(), name));
        let definition = self.engine().get_subscription_definition(&name);
        let definition = definition.ok_or_else(|| Error::NotFound(Box::new(name)))?;
        Ok((definition.topic, definition.selector, definition.excluded_publisher.is_some()))
    }
}
