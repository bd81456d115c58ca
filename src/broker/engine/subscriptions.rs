//! Creating, joining and deleting subscriptions.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Engine, Event, QueueLease};
use crate::broker::queue::QueueShared;
use crate::broker::routing::SubscriptionDefinition;
use crate::error::{Error, Result};
use crate::names::{Destination, QueueName};

struct Subscription {
    queue: QueueLease,
    definition: SubscriptionDefinition,
    consumer_count: usize,
}

impl Subscription {
    /// Returns `Error::InUse` if a consumer with the `requested` definition cannot use this name.
    fn validate_join(&self, requested: &SubscriptionDefinition) -> Result<()> {
        let has_consumers = self.consumer_count > 0;
        let reason = match (self.definition.is_shared, requested.is_shared) {
            (true, false) => "the subscription is shared, but the request is not",
            (false, true) => "the subscription is unshared, but the request is shared",
            (false, false) if has_consumers => "the unshared subscription already has a consumer",
            _ if has_consumers && self.definition != *requested => {
                "the subscription's open consumers have another topic or selector"
            }
            _ => return Ok(()),
        };
        Err(Error::in_use(&self.queue.name, reason))
    }
}

#[derive(Default)]
pub(super) struct SubscriptionTable {
    by_name: HashMap<QueueName, Subscription>,
    /// The number of subscriptions to each temporary topic, which prevent its deletion.
    temporary_topic_counts: HashMap<Destination, usize>,
}

impl SubscriptionTable {
    pub fn has_temporary_subscription(&self, topic: &Destination) -> bool {
        self.temporary_topic_counts.contains_key(topic)
    }

    /// Adds a subscription without consumers, and routes messages to it.
    pub fn insert_subscription(&mut self, queue: QueueLease, definition: SubscriptionDefinition) {
        queue.subscription_fingerprint.get_or_init(|| definition.get_fingerprint());
        queue.engine.topics.add_subscriber(&queue, &definition);
        if definition.topic.is_temporary() {
            let topic = definition.topic.clone();
            *self.temporary_topic_counts.entry(topic).or_default() += 1;
        }
        let subscription = Subscription { queue, definition, consumer_count: 0 };
        self.by_name.insert(subscription.queue.name.clone(), subscription);
    }

    /// Like [`insert_subscription`](Self::insert_subscription), after storing a durable definition.
    fn create_subscription(
        &mut self,
        engine: &Arc<Engine>,
        name: &QueueName,
        definition: SubscriptionDefinition,
    ) -> Result<()> {
        let queue = engine.get_or_create_queue(name.clone(), definition.topic.clone())?;
        if let (QueueName::Durable(name), Some(journal)) = (name, engine.journal.get()) {
            let record = definition.to_record(name);
            journal
                .store
                .append_frame(|frame| queue.records.lock().define_subscription(frame, &record))
                .map_err(Error::from)
                .and_then(|(position, ())| engine.sync_log(position))
                .inspect_err(|_| engine.destroy_queue(&queue))?;
        }
        self.insert_subscription(queue, definition);
        Ok(())
    }

    /// Deletes a subscription that is not in use, and syncs the deletion. Returns the number of its messages.
    fn delete_subscription(&mut self, engine: &Arc<Engine>, name: &QueueName) -> Result<u64> {
        engine.check_open()?;
        let Some(subscription) = self.by_name.get(name) else {
            return Err(Error::NotFound(Box::new(name.clone())));
        };
        if subscription.consumer_count > 0 {
            return Err(Error::in_use(name, "the subscription has an open consumer"));
        }
        let queue = Arc::clone(&subscription.queue);
        // An acknowledgement that is waiting for its sync must not prevent the deletion.
        engine.sync_all()?;
        if engine.update_queue(&queue, |state| state.backlog.count_messages().in_flight) > 0 {
            return Err(Error::in_use(name, "the subscription has an unsettled message"));
        }
        engine.stop_storing_messages(&queue)?;
        let message_count =
            engine.drain_and_update_queue(&queue, |state| state.queued_usage.message_count);
        self.remove_subscription(engine, &queue);
        engine.sync_all().map(|()| message_count)
    }

    fn remove_subscription(&mut self, engine: &Arc<Engine>, queue: &Arc<QueueShared>) {
        engine.topics.remove_subscriber(queue);
        engine.destroy_queue(queue);
        self.by_name.remove(&queue.name);
        let topic = queue.destination.clone();
        if let Entry::Occupied(mut count) = self.temporary_topic_counts.entry(topic) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

impl Engine {
    /// Adds a consumer to a subscription. As JMS specifies, a subscription that has another
    /// definition and no consumer is deleted and created again.
    pub(super) fn join_subscription(
        self: &Arc<Self>,
        name: QueueName,
        definition: SubscriptionDefinition,
    ) -> Result<QueueLease> {
        let mut table = self.subscriptions.lock();
        if let Some(existing) = table.by_name.get(&name) {
            existing.validate_join(&definition)?;
            if existing.definition != definition {
                let discarded = table.delete_subscription(self, &name)?;
                self.events
                    .emit_event(|| Event::SubscriptionReplaced { queue: name.clone(), discarded });
            }
        }
        if !table.by_name.contains_key(&name) {
            table.create_subscription(self, &name, definition)?;
        }
        let subscription = table.by_name.get_mut(&name).expect("the subscription exists");
        subscription.consumer_count += 1;
        Ok(subscription.queue.clone())
    }

    /// Removes a consumer. A subscription that is not durable is deleted with its last consumer.
    pub(super) fn leave_subscription(self: &Arc<Self>, queue: &Arc<QueueShared>) {
        let mut table = self.subscriptions.lock();
        let Some(subscription) = table.by_name.get_mut(&queue.name) else {
            return;
        };
        subscription.consumer_count -= 1;
        if subscription.consumer_count == 0 && !matches!(queue.name, QueueName::Durable(_)) {
            table.remove_subscription(self, queue);
        }
    }

    /// Creates a subscription unless it exists. One with another definition is an error.
    #[cfg(feature = "serde")]
    pub(in crate::broker) fn ensure_subscription(
        self: &Arc<Self>,
        name: &QueueName,
        definition: SubscriptionDefinition,
    ) -> Result<()> {
        let mut table = self.subscriptions.lock();
        match table.by_name.get(name) {
            None => table.create_subscription(self, name, definition),
            Some(existing) if existing.definition == definition => Ok(()),
            Some(_) => Err(Error::in_use(
                name,
                "the subscription exists with another topic, selector or options",
            )),
        }
    }

    pub(in crate::broker) fn get_subscription_definition(
        &self,
        name: &QueueName,
    ) -> Option<SubscriptionDefinition> {
        Some(self.subscriptions.lock().by_name.get(name)?.definition.clone())
    }

    /// Deletes a subscription and its messages, and syncs the deletion.
    pub(in crate::broker) fn unsubscribe(self: &Arc<Self>, name: &QueueName) -> Result<()> {
        self.subscriptions.lock().delete_subscription(self, name).map(drop)
    }

    /// Releases every subscription of a closing broker without deleting its records.
    pub(super) fn clear_subscriptions(&self) {
        let mut table = self.subscriptions.lock();
        self.topics.clear();
        *table = SubscriptionTable::default();
    }
}
