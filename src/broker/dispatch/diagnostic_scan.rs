//! A paged scan that collects the reasons why a queue's messages are not delivered.

use std::time::Duration;

use super::consumers::{ConsumerRecord, ConsumerStatus, Consumers};
use super::deadlines::Deadlines;
use super::order_units::OrderUnit;
use super::reasons::{Blocker, ConsumerInfo, Reason};
use super::{Backlog, DeliverySchedule, MAX_ENTRIES_PER_LOCK};
use crate::selector::Selector;

/// Maximum number of reasons reported for each of consumers, units and groups.
const MAX_REASONS_PER_KIND: usize = 10;

/// The position and accumulated results of the scan.
#[derive(Default)]
pub(crate) struct DiagnosticScan {
    stage_index: usize,
    start_index: usize,
    consumers: TopReasons,
    units: TopReasons,
    groups: TopReasons,
    schedule_reasons: [Option<Reason>; 2],
    pub started_consumer_count: u64,
    pub selectors: Vec<Selector>,
    pub has_consumer_without_selector: bool,
}

/// The current time on the two clocks that a scan compares with.
#[derive(Clone, Copy)]
pub(crate) struct ClockSnapshot {
    pub coarse_millis: u64,
    pub monotonic_nanos: u64,
}

impl ClockSnapshot {
    fn get_time_until(self, deadline_nanos: u64) -> Duration {
        Duration::from_millis(
            deadline_nanos.saturating_sub(self.monotonic_nanos).div_ceil(1_000_000),
        )
    }
}

/// The reasons with the highest ranks, and the total number of reasons.
#[derive(Default)]
struct TopReasons {
    ranked: Vec<(u64, Reason)>,
    total_count: u64,
}

impl TopReasons {
    /// Counts a reason, and calls `create_reason` only if `rank` is high enough to retain it.
    fn add_reason(&mut self, rank: u64, create_reason: impl FnOnce() -> Option<Reason>) {
        self.total_count += 1;
        let index = self.ranked.partition_point(|(other_rank, _)| *other_rank >= rank);
        if index < MAX_REASONS_PER_KIND
            && let Some(reason) = create_reason()
        {
            self.ranked.insert(index, (rank, reason));
            self.ranked.truncate(MAX_REASONS_PER_KIND);
        }
    }
}

impl DiagnosticScan {
    /// Returns the reasons, and the number of consumer, unit and group reasons that were omitted.
    pub(crate) fn into_reasons(self) -> (Vec<Reason>, u64) {
        let mut reasons = Vec::new();
        let mut omitted_count = 0;
        for top in [self.consumers, self.units, self.groups] {
            omitted_count += top.total_count - top.ranked.len() as u64;
            reasons.extend(top.ranked.into_iter().map(|(_, reason)| reason));
        }
        reasons.extend(self.schedule_reasons.into_iter().flatten());
        (reasons, omitted_count)
    }

    /// Returns whether the scan is complete. Each stage returns the index of its next page.
    pub(crate) fn scan_next_page(&mut self, backlog: &Backlog, now: ClockSnapshot) -> bool {
        let next_index = match self.stage_index {
            0 => self.scan_consumers(&backlog.index.consumers, now),
            1 => self.scan_units(backlog, now),
            _ => self.scan_groups(backlog),
        };
        let Deadlines { retries, delays, .. } = &backlog.deadlines;
        self.schedule_reasons = [
            retries.get_first_deadline().map(|nanos| Reason::Retrying {
                messages: retries.len() as u64,
                due_in: now.get_time_until(nanos),
            }),
            delays.get_first_deadline().map(|nanos| Reason::Delayed {
                messages: delays.len() as u64,
                due_in: now.get_time_until(nanos),
            }),
        ];
        self.start_index = next_index.unwrap_or(0);
        self.stage_index += usize::from(next_index.is_none());
        self.stage_index > 2
    }

    fn scan_consumers(&mut self, consumers: &Consumers, now: ClockSnapshot) -> Option<usize> {
        let exclusive_id = consumers.get_active_exclusive();
        let (page, next_index) = consumers.table.get_page(self.start_index, MAX_ENTRIES_PER_LOCK);
        for (id, record) in page {
            let is_open = record.status != ConsumerStatus::Closed;
            match record.status {
                ConsumerStatus::NeverStarted => {
                    self.consumers.add_reason(u64::MAX - 1, || {
                        Some(Reason::NeverStarted { consumer: describe_consumer(record) })
                    });
                }
                ConsumerStatus::Stopped => {
                    self.consumers.add_reason(u64::MAX - 1, || {
                        Some(Reason::Stopped { consumer: describe_consumer(record) })
                    });
                }
                ConsumerStatus::Started => self.started_consumer_count += 1,
                ConsumerStatus::Closed => {}
            }
            if exclusive_id == Some(id) && consumers.open_count > usize::from(is_open) {
                self.consumers.add_reason(u64::MAX, || {
                    Some(Reason::Exclusive { consumer: describe_consumer(record) })
                });
            }
            if record.in_flight_count > 0 {
                let held_millis = now.coarse_millis.saturating_sub(record.in_flight_since);
                self.consumers.add_reason(held_millis, || {
                    Some(Reason::Held {
                        consumer: describe_consumer(record),
                        messages: record.in_flight_count as u64,
                        held_for: Duration::from_millis(held_millis),
                    })
                });
            }
            if is_open && exclusive_id.is_none_or(|exclusive_id| exclusive_id == id) {
                self.selectors.extend(record.config.selector.clone());
                self.has_consumer_without_selector |= record.config.selector.is_none();
            }
        }
        next_index
    }

    fn scan_units(&mut self, backlog: &Backlog, now: ClockSnapshot) -> Option<usize> {
        let units = &backlog.index.units;
        let (page, next_index) = units.get_page(self.start_index, MAX_ENTRIES_PER_LOCK);
        for (id, unit) in page {
            let waiting = unit.count_waiting() as u64;
            let find_blocker = || find_unit_blocker(backlog, unit, now);
            if unit.is_parked || waiting > 0 && (unit.owner.is_some() || find_blocker().is_some()) {
                // Parked units rank first, because only an operator can unblock them.
                self.units.add_reason(waiting | u64::from(unit.is_parked) << 63, || {
                    let name = units.get_name(id).to_owned();
                    Some(Reason::Unit { name, waiting, blocker: find_blocker()? })
                });
            }
        }
        next_index
    }

    fn scan_groups(&mut self, backlog: &Backlog) -> Option<usize> {
        let groups = &backlog.index.groups.table;
        let (page, next_index) = groups.get_page(self.start_index, MAX_ENTRIES_PER_LOCK);
        for (id, group) in page {
            let waiting = u64::from(group.waiting_count);
            if waiting > 0 && (group.retry_count > 0 || group.owner.is_some()) {
                self.groups.add_reason(waiting, || {
                    let blocker = match group.retry_count {
                        0 => Blocker::HeldBy(describe_consumer(
                            &backlog.index.consumers.table[group.owner?],
                        )),
                        _ => Blocker::Retry,
                    };
                    Some(Reason::Group { name: groups.get_name(id).to_owned(), waiting, blocker })
                });
            }
        }
        next_index
    }
}

fn find_unit_blocker(backlog: &Backlog, unit: &OrderUnit, now: ClockSnapshot) -> Option<Blocker> {
    if unit.is_parked {
        return Some(Blocker::Parked);
    }
    if let Some(owner) = unit.owner {
        let mut records = backlog.index.consumers.table.iter().map(|(_, record)| record);
        let record =
            records.find(|record| record.session == owner.session && record.in_flight_count > 0)?;
        return Some(Blocker::HeldBy(describe_consumer(record)));
    }
    let head = &backlog.index.entries.constrained[unit.get_head()?];
    match head.schedule {
        Some(DeliverySchedule::Retry(_)) => Some(Blocker::Retry),
        Some(DeliverySchedule::Delay(nanos)) => Some(Blocker::Delay(now.get_time_until(nanos))),
        None => head.entry.is_none().then_some(Blocker::Uncommitted),
    }
}

fn describe_consumer(ConsumerRecord { config, .. }: &ConsumerRecord) -> ConsumerInfo {
    ConsumerInfo {
        number: config.global_id,
        session: config.session_id,
        connection: config.connection_id,
        client_id: config.client_id.as_deref().map(str::to_owned),
        selector: config.selector.as_ref().map(Selector::to_string),
    }
}
