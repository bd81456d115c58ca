//! Events that the broker emits, and their subscribers.

use std::sync::{Arc, Weak};
use std::task::Wake;

use crossbeam_channel::{Receiver, Sender, TrySendError};

use crate::error::{Capacity, Error};
use crate::message::DeadLetterCause;
use crate::names::{Destination, MessageId, QueueName};
use crate::runtime::TimerHandle;
use crate::runtime::clock::{Clock, NANOS_PER_MILLI};
use crate::util::sync::Mutex;
use crate::util::sync::atomic::{AtomicBool, Ordering};

const CHANNEL_CAPACITY: usize = 1024;
/// How often a subscriber that has missed events is checked for free capacity.
const MISSED_RETRY_NANOS: u64 = 50 * NANOS_PER_MILLI;

/// An occurrence that an operator may need to know about. See [`Broker::events`](crate::Broker::events).
#[derive(Clone, Debug)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum Event {
    /// A message became a dead letter.
    DeadLettered {
        /// The queue that held the message.
        queue: QueueName,
        /// The id of the message.
        message: Option<MessageId>,
        /// The reason that it became a dead letter.
        cause: DeadLetterCause,
        /// The dead-letter queue that now holds it.
        moved_to: Destination,
    },
    /// Messages expired.
    Expired {
        /// The queue that held the messages.
        queue: QueueName,
        /// The number of messages.
        count: u64,
    },
    /// The oldest messages of a full queue were dropped.
    Dropped {
        /// The queue that held the messages.
        queue: QueueName,
        /// The number of messages.
        count: u64,
    },
    /// A Unit-of-Order was parked behind a dead or expired message.
    UnitParked {
        /// The queue of the unit.
        queue: QueueName,
        /// The name of the unit.
        unit: String,
    },
    /// A durable subscription was opened with another definition, which discarded its messages.
    SubscriptionReplaced {
        /// The subscription.
        queue: QueueName,
        /// The number of messages that it held.
        discarded: u64,
    },
    /// The oldest duplicate keys of a queue were evicted, because the keys of all queues reached
    /// their limit. A send that repeats one of them is no longer discarded.
    DuplicateKeysEvicted {
        /// The queue that held the keys.
        queue: QueueName,
        /// The number of keys.
        count: u64,
    },
    /// A send reached a capacity limit, and is waiting or has failed.
    Full(Capacity),
    /// An error occurred that no call may have returned: a listener failed, a receive waits on
    /// a connection that was never started, a stored message is corrupt, or the store has stopped.
    #[cfg_attr(feature = "serde", serde(serialize_with = "crate::message::serialization::as_text"))]
    Problem(Error),
    /// This many events were omitted at this point, because the channel was full.
    Missed(u64),
}

struct EventSubscriber {
    channel: Sender<Event>,
    missed_count: u64,
}

pub(crate) struct EventBus {
    has_subscribers: AtomicBool,
    subscribers: Arc<SubscriberList>,
}

struct SubscriberList {
    clock: Arc<Clock>,
    /// The subscribers, and the timer that is set while any of them has missed events.
    state: Mutex<(Vec<EventSubscriber>, Option<TimerHandle>)>,
}

impl EventBus {
    pub(super) fn new(clock: Arc<Clock>) -> Self {
        let subscribers = Arc::new(SubscriberList { clock, state: Mutex::default() });
        Self { has_subscribers: AtomicBool::new(false), subscribers }
    }

    pub(super) fn subscribe(&self) -> Receiver<Event> {
        // The extra slot is for the `Missed` event of a closing broker.
        let (channel, receiver) = crossbeam_channel::bounded(CHANNEL_CAPACITY + 1);
        self.subscribers.state.lock().0.push(EventSubscriber { channel, missed_count: 0 });
        self.has_subscribers.store(true, Ordering::Release);
        receiver
    }

    /// Never blocks, and builds the event only if it has a subscriber.
    pub(crate) fn emit_event(&self, create_event: impl FnOnce() -> Event) {
        let is_observed = self.has_subscribers.load(Ordering::Acquire);
        #[cfg(feature = "tracing")]
        let is_observed = is_observed || tracing::level_enabled!(tracing::Level::ERROR);
        if is_observed {
            let event = create_event();
            #[cfg(feature = "tracing")]
            super::event_log::log_event(&event);
            self.subscribers.send_event(Some(&event));
        }
    }

    pub(super) fn close(&self) {
        let (subscribers, _timer) = std::mem::take(&mut *self.subscribers.state.lock());
        for subscriber in subscribers.iter().filter(|subscriber| subscriber.missed_count > 0) {
            _ = subscriber.channel.try_send(Event::Missed(subscriber.missed_count));
        }
    }
}

impl SubscriberList {
    /// Without an `event`, the timer has fired.
    fn send_event(self: &Arc<Self>, event: Option<&Event>) {
        let (subscribers, timer) = &mut *self.state.lock();
        subscribers.retain_mut(|subscriber| subscriber.send_event(event));
        if event.is_none() {
            *timer = None;
        }
        if timer.is_none() && subscribers.iter().any(|subscriber| subscriber.missed_count > 0) {
            let (timers, waker) =
                (&self.clock.timers, Arc::new(MissedEventWaker(Arc::downgrade(self))));
            *timer = Some(timers.set_timer(timers.now() + MISSED_RETRY_NANOS, waker.into()));
        }
    }
}

struct MissedEventWaker(Weak<SubscriberList>);

impl Wake for MissedEventWaker {
    fn wake(self: Arc<Self>) {
        if let Some(subscribers) = self.0.upgrade() {
            subscribers.send_event(None);
        }
    }
}

impl EventSubscriber {
    /// Returns `false` if the receiver has been dropped.
    fn send_event(&mut self, event: Option<&Event>) -> bool {
        let missed = (self.missed_count > 0).then_some(Event::Missed(self.missed_count));
        self.missed_count = 0;
        for event in missed.iter().chain(event) {
            let result = match self.channel.len() {
                CHANNEL_CAPACITY.. => Err(TrySendError::Full(event.clone())),
                _ => self.channel.try_send(event.clone()),
            };
            match result {
                Ok(()) => {}
                Err(TrySendError::Full(Event::Missed(count))) => self.missed_count += count,
                Err(TrySendError::Full(_)) => self.missed_count += 1,
                Err(TrySendError::Disconnected(_)) => return false,
            }
        }
        true
    }
}
