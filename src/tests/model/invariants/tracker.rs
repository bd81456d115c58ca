//! What the clients have been told, and the invariants that follow from it.
//!
//! The tracker predicts nothing: it does not know which message is delivered, dropped or refused next.

use std::collections::BTreeSet;

use super::history::FaultConfig;
use crate::QueueStats;
use crate::tests::model::history::MessageSpec;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MessageStatus {
    Unconfirmed,
    Confirmed,
    /// Acknowledged, or non-persistent at a restart.
    Settled,
    /// Removed by the broker. A crash may undo this.
    Discarded,
}

#[derive(Debug)]
pub(super) struct TrackedMessage {
    pub queue: usize,
    pub spec: MessageSpec,
    pub sent_at: u64,
    pub status: MessageStatus,
    /// The position in the order of confirmation.
    pub confirmation_index: usize,
    /// Whether it has been browsed or received, which proves that it was not a duplicate.
    pub was_observed: bool,
}

/// The broker's state after an operation.
pub(super) struct Observation {
    /// The statistics of each queue, then those of each dead-letter queue.
    pub stats: Vec<QueueStats>,
    /// The serial numbers that browsers list, in the same order. `None` while reads fail.
    pub waiting: Option<Vec<Vec<usize>>>,
    /// The serial numbers of the unsettled deliveries.
    pub in_flight: Vec<usize>,
}

/// What has happened to a queue since the last time that every message could be located.
#[derive(Clone, Copy, Default)]
pub(super) struct QueueActivity {
    pub confirmed_count: u64,
    pub has_requeued: bool,
    pub was_purged: bool,
}

#[derive(Default)]
pub(super) struct MessageTracker {
    /// Indexed by serial number.
    pub messages: Vec<TrackedMessage>,
    pub activity: [QueueActivity; 2],
    /// The latest wall-clock time so far, in Unix milliseconds.
    pub max_unix_millis: u64,
    confirmed_count: usize,
    /// The statistics when every message was last located. `None` after a restart, which resets the counters.
    baseline: Option<Vec<QueueStats>>,
    /// The result of browsing after the previous operation, if that located every message.
    previous_waiting: Option<Vec<Vec<usize>>>,
    may_restore_discarded: bool,
}

impl MessageTracker {
    pub(super) fn record_confirmation(&mut self, serial: usize) {
        self.confirmed_count += 1;
        let message = &mut self.messages[serial];
        message.status = MessageStatus::Confirmed;
        message.confirmation_index = self.confirmed_count;
        self.activity[message.queue].confirmed_count += 1;
    }

    pub(super) fn record_restart(&mut self, is_clean: bool) {
        for message in self.messages.iter_mut().filter(|message| !message.spec.persistent) {
            message.status = MessageStatus::Settled;
        }
        self.baseline = None;
        self.previous_waiting = None;
        self.may_restore_discarded |= !is_clean;
    }

    pub(super) fn check_delivery(
        &mut self,
        config: &FaultConfig,
        serial: usize,
    ) -> Result<(), String> {
        self.check_presence(serial)?;
        self.check_last_value(config, serial)?;
        let TrackedMessage { queue, spec, .. } = self.messages[serial];
        let mut waiting = self.previous_waiting.iter().flat_map(|waiting| &waiting[queue]);
        if spec.unit.is_some()
            && let Some(earlier) = waiting
                .find(|&&other| other < serial && self.messages[other].spec.unit == spec.unit)
        {
            return Err(format!(
                "unit order: message {serial} was delivered while {earlier} was waiting"
            ));
        }
        self.messages[serial].was_observed = true;
        self.messages[serial].status = MessageStatus::Confirmed;
        Ok(())
    }

    fn check_presence(&self, serial: usize) -> Result<(), String> {
        match self.messages[serial].status {
            MessageStatus::Confirmed => Ok(()),
            MessageStatus::Discarded if self.may_restore_discarded => Ok(()),
            status => {
                Err(format!("conservation: message {serial} is in a queue, but is {status:?}"))
            }
        }
    }

    fn iterate_later_values(
        &self,
        config: &FaultConfig,
        serial: usize,
    ) -> impl Iterator<Item = &TrackedMessage> {
        let message = &self.messages[serial];
        let has_key = config.policies[message.queue].last_value && message.spec.value.is_some();
        self.messages.iter().filter(move |other| {
            has_key
                && (other.queue, other.spec.value) == (message.queue, message.spec.value)
                && other.confirmation_index > message.confirmation_index
        })
    }

    /// A crash may lose every record of a non-persistent value.
    fn check_last_value(&self, config: &FaultConfig, serial: usize) -> Result<(), String> {
        let is_remembered = |later: &&TrackedMessage| {
            later.was_observed && (later.spec.persistent || !self.may_restore_discarded)
        };
        match self.iterate_later_values(config, serial).find(is_remembered) {
            Some(later) => {
                Err(format!("last value: message {serial} is available after {later:?}"))
            }
            None => Ok(()),
        }
    }

    /// Checks `observation`, and records it only if it satisfies every invariant.
    pub(super) fn check_observation(
        &mut self,
        config: &FaultConfig,
        observation: Observation,
    ) -> Result<(), String> {
        let Observation { stats, waiting, in_flight } = observation;
        for queue in 0..2 {
            self.check_message_count(config, queue, &stats)?;
        }
        let mut located = BTreeSet::from_iter(in_flight);
        for (index, serials) in waiting.iter().flatten().enumerate() {
            for &serial in serials {
                self.check_presence(serial)?;
                if !located.insert(serial) || self.messages[serial].queue != index % 2 {
                    return Err(format!(
                        "conservation: {} has an extra message {serial}",
                        stats[index].name
                    ));
                }
                if index < 2 {
                    self.check_last_value(config, serial)?;
                }
            }
        }
        // No browser lists a message whose move to a dead-letter queue is blocked.
        let is_complete = waiting.is_some()
            && located.len() as u64 == stats.iter().map(QueueStats::depth).sum::<u64>();
        let is_missing = |serial: &usize| {
            is_complete
                && self.messages[*serial].status == MessageStatus::Confirmed
                && !located.contains(serial)
        };
        let missing: Vec<_> = (0..self.messages.len()).filter(is_missing).collect();
        if let Some(serial) =
            missing.iter().find(|serial| !self.may_discard(config, **serial, &stats))
        {
            return Err(format!(
                "allowed loss: no policy discards message {serial}, {:?}",
                self.messages[*serial]
            ));
        }

        for serial in missing {
            self.messages[serial].status = MessageStatus::Discarded;
        }
        for serial in located {
            self.messages[serial].status = MessageStatus::Confirmed;
            self.messages[serial].was_observed = true;
        }
        self.previous_waiting = None;
        if is_complete {
            self.previous_waiting = waiting;
            self.baseline = Some(stats);
            self.activity = Default::default();
        }
        Ok(())
    }

    /// Every confirmed message is in its queue or its dead-letter queue, or a counter includes it.
    fn check_message_count(
        &self,
        config: &FaultConfig,
        queue: usize,
        stats: &[QueueStats],
    ) -> Result<(), String> {
        let Some(baseline) = &self.baseline else { return Ok(()) };
        let count_discarded = |QueueStats { counts, .. }: &QueueStats| {
            let expired_count =
                if config.policies[queue].retains_expired_messages { 0 } else { counts.expired };
            counts.dropped + counts.duplicates + counts.removed + expired_count
        };
        let discarded_count = count_discarded(&stats[queue]) - count_discarded(&baseline[queue]);
        let depth = stats[queue].depth() + stats[queue + 2].depth();
        let confirmed_count = (self.messages.iter())
            .filter(|message| message.queue == queue && message.status == MessageStatus::Confirmed)
            .count() as u64;
        if confirmed_count == depth + discarded_count {
            return Ok(());
        }
        Err(format!(
            "conservation: {} has {confirmed_count} confirmed messages, but {depth} are queued and {discarded_count} are counted as discarded",
            stats[queue].name
        ))
    }

    fn may_discard(&self, config: &FaultConfig, serial: usize, stats: &[QueueStats]) -> bool {
        let message @ TrackedMessage { queue, spec, .. } = &self.messages[serial];
        let is_expired =
            spec.time_to_live > 0 && message.sent_at + spec.time_to_live <= self.max_unix_millis;
        let has_earlier_key = self.messages.iter().any(|other| {
            (other.queue, other.spec.key) == (*queue, spec.key)
                && (1..message.confirmation_index).contains(&other.confirmation_index)
        });
        self.activity[*queue].was_purged
            || (is_expired && !config.policies[*queue].retains_expired_messages)
            || (spec.key.is_some() && has_earlier_key && !message.was_observed)
            || self.iterate_later_values(config, serial).next().is_some()
            || self.may_drop_oldest(config, *queue, &stats[*queue])
    }

    /// `DropOldest` applies only to a full queue that has gained a message.
    fn may_drop_oldest(&self, config: &FaultConfig, queue: usize, stats: &QueueStats) -> bool {
        let (policy, activity) = (config.policies[queue], self.activity[queue]);
        let before = self.baseline.as_ref().map_or(stats.counts, |baseline| baseline[queue].counts);
        let has_gained = activity.has_requeued
            || activity.confirmed_count > stats.counts.duplicates - before.duplicates;
        // A disk can be full without a limit, and the depth is known only for the latest operation.
        let may_be_full =
            config.cache_size.or(config.memory_limit).or(config.queue_memory_limit).is_some()
                || self.previous_waiting.is_none()
                || stats.depth() + stats.counts.expired - before.expired >= policy.max_messages;
        policy.drops_oldest && has_gained && may_be_full
    }

    /// Returns the messages that a snapshot must contain, if every message has been located.
    #[cfg(feature = "serde")]
    pub(super) fn list_current_messages(&self, config: &FaultConfig) -> Option<Vec<usize>> {
        let is_current = |serial: &usize| {
            self.messages[*serial].status == MessageStatus::Confirmed
                && self.iterate_later_values(config, *serial).next().is_none()
        };
        self.previous_waiting
            .is_some()
            .then(|| (0..self.messages.len()).filter(is_current).collect())
    }
}
