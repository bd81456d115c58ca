//! The subscriptions that a published message reaches.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{LocalPublisher, SubscriptionDefinition};
use crate::broker::queue::QueueShared;
use crate::message::Message;
use crate::names::{Destination, pattern};
use crate::selector::SelectorIndex;
use crate::util::sync::RwLock;
use crate::util::sync::atomic::{AtomicU64, Ordering};

struct Subscriber {
    queue: Arc<QueueShared>,
    excluded_publisher: Option<LocalPublisher>,
}

/// The subscriptions that have the same topic or pattern.
type SubscriberIndex = Arc<RwLock<SelectorIndex<Subscriber>>>;

#[derive(Default)]
pub(in crate::broker) struct TopicRouter {
    table: RwLock<TopicTable>,
    /// Incremented whenever a [`TopicRoute`] may have become stale.
    version: AtomicU64,
}

#[derive(Default)]
struct TopicTable {
    by_topic: HashMap<Destination, SubscriberIndex>,
    /// Sorted, so that the patterns with a given prefix can be found as in a trie.
    by_pattern: BTreeMap<String, SubscriberIndex>,
}

/// The cached lookup of one topic, so that publishing hashes no name.
pub(in crate::broker) struct TopicRoute {
    version: u64,
    indexes: Vec<SubscriberIndex>,
}

impl TopicRoute {
    /// Calls `operation` with the queues that select `message` and do not exclude its publisher.
    #[inline]
    pub fn with_matched_queues<R>(
        &self,
        message: Message,
        is_own_publisher: impl Fn(&LocalPublisher) -> bool,
        operation: impl FnOnce(Message, &[&Arc<QueueShared>]) -> R,
    ) -> R {
        // Holding several read locks cannot deadlock: the table's lock admits one writer at a time.
        let indexes: SmallVec<_, 2> = self.indexes.iter().map(|index| index.read()).collect();
        let mut queues = SmallVec::<_, 16>::new();
        for index in &indexes {
            index.for_each_match(&message, |subscriber| {
                let excluded_publisher = subscriber.excluded_publisher.as_ref();
                if !excluded_publisher.is_some_and(&is_own_publisher) {
                    queues.push(&subscriber.queue);
                }
            });
        }
        operation(message, &queues)
    }
}

impl TopicRouter {
    pub fn add_subscriber(&self, queue: &Arc<QueueShared>, definition: &SubscriptionDefinition) {
        let mut table = self.table.write();
        let topic = &queue.destination;
        let create_index = || {
            self.invalidate_routes();
            SubscriberIndex::default()
        };
        let index = if topic.has_wildcards() {
            let entry = table.by_pattern.entry(topic.name().to_owned());
            entry.or_insert_with(create_index)
        } else {
            let entry = table.by_topic.entry(topic.clone());
            entry.or_insert_with(create_index)
        };
        let subscriber = Subscriber {
            queue: queue.clone(),
            excluded_publisher: definition.excluded_publisher.clone(),
        };
        let selector = definition.selector.clone();
        index.write().insert(queue.id, selector, subscriber);
    }

    pub fn remove_subscriber(&self, queue: &QueueShared) {
        let mut table = self.table.write();
        let topic = &queue.destination;
        let index = if topic.has_wildcards() {
            table.by_pattern.get(topic.name())
        } else {
            table.by_topic.get(topic)
        };
        let Some(mut index) = index.map(|index| index.write()) else {
            return;
        };
        index.remove(queue.id);
        let is_empty = index.is_empty();
        drop(index);
        if is_empty {
            if table.by_topic.remove(topic).is_none() {
                table.by_pattern.remove(topic.name());
            }
            self.invalidate_routes();
        }
    }

    pub fn clear(&self) {
        *self.table.write() = TopicTable::default();
        self.invalidate_routes();
    }

    pub fn invalidate_routes(&self) {
        self.version.fetch_add(1, Ordering::AcqRel);
    }

    #[inline]
    pub fn is_route_current(&self, route: &TopicRoute) -> bool {
        route.version == self.version.load(Ordering::Acquire)
    }

    pub fn find_route(&self, topic: &Destination) -> TopicRoute {
        let table = self.table.read();
        let mut indexes = Vec::from_iter(table.by_topic.get(topic).cloned());
        if !topic.is_temporary() && !table.by_pattern.is_empty() {
            table.find_matching_patterns(topic.name(), &mut indexes);
        }
        TopicRoute { version: self.version.load(Ordering::Acquire), indexes }
    }
}

impl TopicTable {
    fn find_matching_patterns(&self, name: &str, output: &mut Vec<SubscriberIndex>) {
        let mut stack = vec![(String::new(), name)];
        while let Some((prefix, suffix)) = stack.pop() {
            let get_index = |segment| self.by_pattern.get(&format!("{prefix}{segment}")).cloned();
            output.extend(get_index(pattern::MULTI_SEGMENT_WILDCARD));
            let Some((segment, suffix)) = suffix.split_once('.') else {
                output.extend(
                    [suffix, pattern::SINGLE_SEGMENT_WILDCARD].into_iter().filter_map(get_index),
                );
                continue;
            };
            for segment in [segment, pattern::SINGLE_SEGMENT_WILDCARD] {
                let prefix = format!("{prefix}{segment}.");
                let bounds = (Bound::Included(&*prefix), Bound::Unbounded);
                let first_match = self.by_pattern.range::<str, _>(bounds).next();
                if first_match.is_some_and(|(pattern, _)| pattern.starts_with(&prefix)) {
                    stack.push((prefix, suffix));
                }
            }
        }
    }
}
