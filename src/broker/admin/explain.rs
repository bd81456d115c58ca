//! Diagnosis of why a queue's messages are not being delivered.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::QueueStats;
use super::stats::collect_stats;
use crate::broker::dispatch::{ClockSnapshot, DiagnosticScan, Reason};
use crate::broker::engine::{Engine, QueueLease, QueueScan};
use crate::error::Result;
use crate::names::QueueName;
use crate::selector::Selector;

/// The number of messages on which selectors are evaluated. Each may have to be read from disk.
const MAX_EXAMINED_MESSAGES: u64 = 10_000;

/// The reasons that a queue's messages are not being delivered. See [`Broker::explain`](crate::Broker::explain).
///
/// It displays as a line of statistics, and a line for each reason.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Explanation {
    /// The broker's time, from which the reasons' durations count.
    #[cfg_attr(
        feature = "serde",
        serde(serialize_with = "crate::message::serialization::as_rfc3339")
    )]
    pub at: SystemTime,
    /// The queue's statistics.
    pub stats: QueueStats,
    /// The reasons, starting with those about the whole queue. Of consumers, units and groups, only
    /// the ten most significant are listed.
    pub reasons: Vec<Reason>,
    /// The number of further reasons about consumers, units and groups that were omitted.
    pub omitted: u64,
}

pub(crate) fn explain_queue(engine: &Arc<Engine>, name: &QueueName) -> Result<Explanation> {
    let queue = engine.lease_queue(name)?;
    let stats = collect_stats(engine, &queue);
    let now = ClockSnapshot {
        coarse_millis: engine.clock.get_coarse_millis(),
        monotonic_nanos: engine.clock.get_monotonic_nanos(),
    };
    let mut scan = DiagnosticScan::default();
    while !queue.update_state(|state| scan.scan_next_page(&state.backlog, now)) {}

    let (unmatched_count, examined_count) =
        if scan.has_consumer_without_selector || scan.selectors.is_empty() {
            (0, 0)
        } else {
            count_unmatched_messages(&queue, &scan.selectors)?
        };
    let is_deliverable = !stats.paused
        && stats.ready > 0
        && scan.started_consumer_count > 0
        && (unmatched_count == 0 || unmatched_count < examined_count);
    let queue_reasons = [
        (stats.depth() == 0).then_some(Reason::Empty),
        stats.paused.then_some(Reason::Paused),
        (stats.consumers == 0).then_some(Reason::NoConsumers),
        (unmatched_count > 0).then_some(Reason::NoSelectorMatches {
            messages: unmatched_count,
            examined: examined_count,
        }),
        (is_deliverable && stats.waiting_consumers == 0)
            .then_some(Reason::NotReceiving { messages: stats.ready }),
        (stats.waiting_senders > 0)
            .then_some(Reason::SendersWaiting { senders: stats.waiting_senders }),
    ];
    let (specific_reasons, omitted) = scan.into_reasons();
    Ok(Explanation {
        at: SystemTime::UNIX_EPOCH + Duration::from_millis(engine.clock.get_unix_millis()),
        reasons: queue_reasons.into_iter().flatten().chain(specific_reasons).collect(),
        stats,
        omitted,
    })
}

/// Among the first unscheduled messages, returns how many no selector matches and how many were read.
fn count_unmatched_messages(queue: &QueueLease, selectors: &[Selector]) -> Result<(u64, u64)> {
    let mut unmatched_count = 0;
    let mut examined_count = 0;
    for scanned in QueueScan::new(&queue.engine, queue).filter(|scanned| scanned.schedule.is_none())
    {
        let message = match queue.engine.read_message(queue, &scanned.entry) {
            Ok(Some(message)) => message,
            Err(error) if !error.is_message_corruption() => return Err(error),
            Ok(None) | Err(_) => continue,
        };
        unmatched_count += u64::from(!selectors.iter().any(|selector| selector.matches(&message)));
        examined_count += 1;
        if examined_count == MAX_EXAMINED_MESSAGES {
            break;
        }
    }
    Ok((unmatched_count, examined_count))
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let QueueStats { name, ready, blocked, delayed, in_flight, .. } = &self.stats;
        write!(
            f,
            "{name}: {ready} ready, {blocked} blocked, {delayed} delayed, {in_flight} in flight"
        )?;
        self.reasons.iter().try_for_each(|reason| write!(f, "\n- {reason}"))?;
        match self.omitted {
            0 if self.reasons.is_empty() => f.write_str("\n- nothing blocks delivery"),
            0 => Ok(()),
            count => write!(f, "\n- and {count} more"),
        }
    }
}
