//! Tests of behaviour that the public API does not expose: cleanup, and state between batches.

use std::sync::Arc;

use super::IdleGroupBudget;
use super::UnitSequence;
use super::{
    Backlog, BrowseCursor, ConsumerConfig, ConsumerId, ConsumerStatus, DeliverySchedule, Entry,
    InFlightToken, InFlightTokenBatch, MAX_ENTRIES_PER_LOCK, NextEntry, OrderingKeys, SortKey,
    UnitInsertPosition,
};
use crate::message::{ContentRef, Message};
use crate::selector::Selector;
use crate::settings::ResolvedPolicy;

fn create_backlog() -> Backlog {
    Backlog::new(Arc::new(ResolvedPolicy::default()), IdleGroupBudget::new(1 << 30))
}

fn create_config(id: u64) -> ConsumerConfig {
    ConsumerConfig {
        global_id: id,
        session_id: 1,
        connection_id: 1,
        client_id: None,
        selector: None,
        is_exclusive: false,
        allows_multiple_in_flight: true,
        is_pooled: false,
    }
}

fn add_started_consumer(backlog: &mut Backlog, id: u64) -> ConsumerId {
    let consumer = backlog.add_consumer(create_config(id));
    backlog.set_consumer_status(consumer, ConsumerStatus::Started);
    consumer
}

fn add_selector_consumer(backlog: &mut Backlog, id: u64, selector: &str) -> ConsumerId {
    let consumer = backlog.add_consumer(ConsumerConfig {
        selector: Some(Selector::parse(selector).unwrap()),
        ..create_config(id)
    });
    backlog.set_consumer_status(consumer, ConsumerStatus::Started);
    consumer
}

fn dequeue_next_entry(backlog: &mut Backlog, consumer: ConsumerId) -> (Entry, InFlightToken) {
    let NextEntry::Found(position) = backlog.find_next_entry(consumer) else {
        panic!("expected a ready entry")
    };
    backlog.dequeue_entry(consumer, position, || 1).unwrap()
}

fn create_unit_keys(name: &str) -> OrderingKeys<'_> {
    OrderingKeys { unit: Some(name), ..OrderingKeys::default() }
}

fn create_entry() -> Entry {
    Entry::new(Message::empty())
}

fn create_on_disk_entry() -> Entry {
    Entry { content: ContentRef::default(), ..create_entry() }
}

fn create_expiring_entry(expires_at: u64) -> Entry {
    Entry { expires_at, ..create_entry() }
}

#[test]
fn tables_are_empty_after_messages_settle_and_consumers_close() {
    let mut backlog = create_backlog();
    let consumers = [1, 2].map(|id| add_started_consumer(&mut backlog, id));
    for (consumer, name) in consumers.into_iter().zip(["a", "b"]) {
        let keys = OrderingKeys {
            unit: Some(name),
            group: Some(name),
            closes_group: false,
            last_value: Some(name.into()),
        };
        let position = backlog.push_entry(create_expiring_entry(100), &keys, None, None).unwrap();
        let (_, token) = backlog.dequeue_entry(consumer, position, || 1).unwrap();
        backlog.settle_entry(token, false);
        backlog.set_consumer_status(consumer, ConsumerStatus::Closed);
        backlog.remove_consumer(consumer);
    }
    assert!(
        backlog.index.consumers.table.is_empty() && backlog.index.consumers.sessions.is_empty()
    );
    assert!(backlog.index.units.is_empty() && backlog.index.groups.table.is_empty());
    assert!(backlog.index.entries.constrained.is_empty() && backlog.last_values.table.is_empty());
    assert!(!backlog.has_deadlines());
    assert_eq!((backlog.get_next_expiry_millis(), backlog.get_next_delivery_nanos()), (None, None));
}

#[test]
fn closed_consumer_stays_closed_when_started() {
    let mut backlog = create_backlog();
    let consumer = add_started_consumer(&mut backlog, 1);
    backlog.set_consumer_status(consumer, ConsumerStatus::Closed);
    backlog.set_consumer_status(consumer, ConsumerStatus::Started);
    assert_eq!(backlog.get_consumer_status(consumer), ConsumerStatus::Closed);
}

#[test]
fn next_entry_during_expiry_is_found_only_if_unexpired() {
    for (expires_at, is_found) in [(0, true), (99, false), (100, false), (101, true)] {
        let mut backlog = create_backlog();
        let consumer = add_started_consumer(&mut backlog, 1);
        backlog.push_unconstrained_entry(create_expiring_entry(expires_at));
        let next = backlog.find_next_unexpired_entry(consumer, 100);
        assert_eq!(matches!(next, NextEntry::Found(_)), is_found, "{expires_at}");
    }
}

#[test]
fn selector_result_is_ignored_after_entry_is_requeued() {
    let mut backlog = create_backlog();
    let consumer = add_started_consumer(&mut backlog, 1);
    let selector_consumer = add_selector_consumer(&mut backlog, 2, "JMSXDeliveryCount > 1");
    backlog.push_unconstrained_entry(create_on_disk_entry());
    assert!(matches!(backlog.find_next_entry(selector_consumer), NextEntry::NeedsDiskRead));
    let evaluated = backlog.collect_unevaluated_entries(selector_consumer).remove(0);

    let (entry, token) = dequeue_next_entry(&mut backlog, consumer);
    backlog.requeue_entry(entry, token, None);
    for is_match in [false, true] {
        backlog.record_selector_result(selector_consumer, &evaluated, is_match);
        assert!(matches!(backlog.find_next_entry(selector_consumer), NextEntry::NeedsDiskRead));
    }
}

#[test]
fn selector_scan_without_match_yields_once_per_batch() {
    for are_constrained in [false, true] {
        let mut backlog = create_backlog();
        let consumer = add_selector_consumer(&mut backlog, 1, "missing_property");
        for index in 0..4 * MAX_ENTRIES_PER_LOCK {
            let name = index.to_string();
            let keys =
                OrderingKeys { unit: are_constrained.then_some(&name), ..OrderingKeys::default() };
            backlog.push_entry(create_entry(), &keys, None, None);
        }
        let yields = (0..)
            .take_while(|_| matches!(backlog.find_next_entry(consumer), NextEntry::Incomplete));
        let yield_count = yields.take(100).count();
        assert!((3..=5).contains(&yield_count), "{yield_count}");
    }
}

#[test]
fn selector_scan_requests_no_disk_read_after_its_match() {
    let mut backlog = create_backlog();
    let consumer = add_selector_consumer(&mut backlog, 1, "missing_property IS NULL");
    backlog.push_entry(create_entry(), &create_unit_keys("a"), None, None);
    backlog.push_unconstrained_entry(create_on_disk_entry());
    assert!(matches!(backlog.find_next_entry(consumer), NextEntry::Found(_)));
    assert!(backlog.collect_unevaluated_entries(consumer).is_empty());
}

#[test]
fn entry_without_ordering_keys_is_unconstrained() {
    let mut backlog = create_backlog();
    backlog.push_entry(create_entry(), &OrderingKeys::default(), None, None);
    assert!(backlog.index.entries.constrained.is_empty() && backlog.get_ready_count() == 1);
}

#[test]
fn browse_cursor_skips_entries_pushed_after_its_creation() {
    for keys in [OrderingKeys::default(), create_unit_keys("a")] {
        let mut backlog = create_backlog();
        backlog.push_entry(create_entry(), &keys, None, None);
        // Reserve first, so that the second entry gets the first sequence after the cursor's range.
        let reservation =
            keys.unit.map(|unit| backlog.reserve_unit_position(unit, UnitInsertPosition::Back));
        let mut cursor = BrowseCursor::new(&backlog);
        let mut position_count = 0;
        backlog.push_entry(create_entry(), &keys, reservation, None);
        while let Some(positions) = cursor.read_page(&backlog, MAX_ENTRIES_PER_LOCK) {
            position_count += positions.len();
        }
        assert_eq!(position_count, 1);
    }
}

#[test]
fn token_batch_with_many_units_is_bounded_and_frees_units() {
    let mut backlog = create_backlog();
    let consumer = add_started_consumer(&mut backlog, 1);
    let mut tokens = InFlightTokenBatch::default();
    for index in 0..MAX_ENTRIES_PER_LOCK * 2 {
        assert_eq!(tokens.is_full(), index >= MAX_ENTRIES_PER_LOCK);
        backlog.push_entry(create_entry(), &create_unit_keys(&index.to_string()), None, None);
        tokens.push(dequeue_next_entry(&mut backlog, consumer).1);
    }
    backlog.acknowledge_entries(consumer, &mut tokens);
    assert!(backlog.index.units.is_empty());
}

#[test]
fn delivery_count_saturates_below_consumed_marker() {
    let mut backlog = create_backlog();
    let consumer = add_started_consumer(&mut backlog, 1);
    backlog.push_unconstrained_entry(Entry { delivery_count: u32::MAX - 1, ..create_entry() });
    assert_eq!(dequeue_next_entry(&mut backlog, consumer).0.delivery_count, u32::MAX - 1);
}

#[test]
fn restored_unit_sequence_is_not_reallocated() {
    let stored =
        create_backlog().reserve_unit_position("a", UnitInsertPosition::Back).unit_sequence;
    for insert_position in [UnitInsertPosition::Back, UnitInsertPosition::At(stored)] {
        let mut backlog = create_backlog();
        assert_eq!(
            backlog.reserve_unit_position("a", UnitInsertPosition::At(stored)).unit_sequence,
            stored
        );
        assert!(backlog.reserve_unit_position("a", insert_position).unit_sequence > stored);
    }
}

#[test]
fn stored_unit_sequence_above_maximum_is_rejected() {
    assert!(UnitSequence::from_bits((1 << 59) - 1).is_some());
    assert!(UnitSequence::from_bits(1 << 59).is_none());
}

#[test]
fn delay_index_drops_indexed_and_unindexed_entries_on_release() {
    let mut backlog = create_backlog();
    let [indexed, _unindexed] = [(); 2].map(|()| {
        let schedule = Some(DeliverySchedule::Delay(5));
        backlog.push_entry(create_entry(), &OrderingKeys::default(), None, schedule).unwrap()
    });
    backlog.index_delayed_entry(indexed.sort_key, 77);
    let count_entries = |backlog: &Backlog| {
        [backlog.find_delayed_entries(77).len(), backlog.collect_unindexed_delayed_entries().len()]
    };
    assert_eq!(count_entries(&backlog), [1, 1]);
    backlog.release_scheduled_entries(5);
    assert_eq!(count_entries(&backlog), [0, 0]);
}

#[test]
fn sort_key_with_new_sequence_keeps_only_priority() {
    assert_eq!(SortKey::new(7, 100).with_sequence(3), SortKey::new(7, 3));
}

#[test]
fn direct_dequeue_is_disallowed_while_any_entry_waits() {
    for (unconstrained_count, constrained_count) in [(0, 0), (1, 0), (0, 1), (1, 1)] {
        let mut backlog = create_backlog();
        let consumer = add_started_consumer(&mut backlog, 1);
        for _ in 0..unconstrained_count {
            backlog.push_unconstrained_entry(create_entry());
        }
        for _ in 0..constrained_count {
            backlog.push_entry(create_entry(), &create_unit_keys("a"), None, None);
        }
        assert_eq!(
            backlog.allows_direct_dequeue(consumer),
            unconstrained_count + constrained_count == 0
        );
    }
}

/// Returns the peak bytes per entry that the backlog allocates beyond the entries themselves.
fn measure_constraint_bytes(
    keys: &[OrderingKeys<'_>],
    is_scheduled: bool,
    has_expiry: bool,
) -> u64 {
    let mut random = fastrand::Rng::with_seed(3);
    let mut backlog = create_backlog();
    let consumer = add_started_consumer(&mut backlog, 1);
    let template = create_on_disk_entry();
    let allocations = allocation_counter::measure(|| {
        for keys in keys {
            let entry = Entry {
                // Mixed priorities and deadlines leave the chunks of the sorted maps partly filled.
                sort_key: SortKey::new(random.u8(..10), 0),
                expires_at: u64::from(has_expiry) * random.u64(1..1 << 40),
                ..template.clone()
            };
            let schedule = is_scheduled.then(|| DeliverySchedule::Delay(random.u64(1..1 << 40)));
            if let Some(position) = backlog.push_entry(entry, keys, None, schedule) {
                backlog.index_delayed_entry(position.sort_key, random.u64(..));
            }
        }
        while !backlog.release_scheduled_entries(u64::MAX) {}
        for _ in keys.iter().filter(|keys| keys.group.is_some()) {
            // Assigns the group, and leaves its entry waiting.
            let (entry, token) = dequeue_next_entry(&mut backlog, consumer);
            backlog.requeue_entry(entry, token, Some(1));
        }
    });
    (allocations.bytes_max / keys.len() as u64).saturating_sub(size_of::<Entry>() as u64)
}

#[test]
fn constraint_estimate_bounds_allocated_bytes_within_factor_of_three() {
    // Each count is just above a size at which a hash table doubles.
    for (entry_count, name_length, share_count) in [(7200, 8, 1), (7200, 100, 1), (7200, 8, 2)] {
        let names = Vec::from_iter(
            (0..entry_count).map(|index| format!("{:0name_length$}", index / share_count)),
        );
        for mask in [1, 2, 4, 8, 16, 9, 31] {
            let [has_unit, has_group, has_last_value, is_scheduled, has_expiry] =
                std::array::from_fn(|bit| mask & (1 << bit) != 0);
            if share_count > 1 && (has_group || has_last_value) {
                continue;
            }
            let keys = Vec::from_iter(names.iter().map(|name| OrderingKeys {
                unit: has_unit.then_some(name),
                group: has_group.then_some(name),
                closes_group: false,
                last_value: has_last_value.then(|| name.into()),
            }));
            let estimate =
                u64::from(super::estimate_constraint_bytes(&keys[0], is_scheduled, has_expiry));
            let measured = measure_constraint_bytes(&keys, is_scheduled, has_expiry);
            assert!(
                measured <= estimate && estimate <= 3 * measured,
                "mask {mask}: {measured} of {estimate}"
            );
        }
    }
}

/// Dequeues and settles every entry that `consumer` can receive, and returns their `size` fields.
fn drain_sizes(backlog: &mut Backlog, consumer: ConsumerId) -> Vec<u32> {
    let mut sizes = Vec::new();
    loop {
        match backlog.find_next_entry(consumer) {
            NextEntry::Found(_) => {
                let (entry, token) = dequeue_next_entry(backlog, consumer);
                sizes.push(entry.size);
                backlog.settle_entry(token, false);
            }
            NextEntry::Incomplete => {}
            NextEntry::Empty | NextEntry::NeedsDiskRead => return sizes,
        }
    }
}

#[test]
fn selector_with_more_matches_than_candidates_receives_all_in_order() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut backlog = create_backlog();
    let consumer = add_selector_consumer(&mut backlog, 1, "is_match");
    assert!(drain_sizes(&mut backlog, consumer).is_empty());
    let mut expected = Vec::new();
    for number in 0..5000 {
        let (is_match, priority, name) = (random.bool(), random.u8(3..6), number.to_string());
        let message = Message::empty().with_property("is_match", is_match);
        let entry =
            Entry { size: number, sort_key: SortKey::new(priority, 0), ..Entry::new(message) };
        let keys = OrderingKeys { unit: random.bool().then_some(&name), ..OrderingKeys::default() };
        backlog.push_entry(entry, &keys, None, None);
        if is_match {
            expected.push((9 - priority, number));
        }
    }
    expected.sort_unstable();
    assert!(drain_sizes(&mut backlog, consumer).into_iter().eq(expected.iter().map(|item| item.1)));
}

#[test]
fn selectors_receive_skipped_group_members_after_owner_closes() {
    const SELECTOR_COUNT: u64 = 8;
    let mut backlog = create_backlog();
    let owner = add_started_consumer(&mut backlog, 0);
    for number in 0..3000 {
        let name = (number % 1000).to_string();
        let keys = OrderingKeys { group: Some(&name), ..OrderingKeys::default() };
        let sort_key = SortKey::new(5 - (number / 2000) as u8, 0);
        backlog.push_entry(Entry { size: number, sort_key, ..create_entry() }, &keys, None, None);
    }
    for _ in 0..1000 {
        let (_, token) = dequeue_next_entry(&mut backlog, owner);
        backlog.settle_entry(token, false);
    }
    let consumers = Vec::from_iter(
        (1..=SELECTOR_COUNT).map(|id| add_selector_consumer(&mut backlog, id, "x IS NULL")),
    );
    for &consumer in &consumers {
        assert!(drain_sizes(&mut backlog, consumer).is_empty());
    }
    backlog.set_consumer_status(owner, ConsumerStatus::Closed);
    assert_eq!(drain_sizes(&mut backlog, consumers[5]), Vec::from_iter(1000..3000));
}

#[test]
fn stored_unit_position_precedes_later_messages_in_every_unit_state() {
    for state in ["parked", "in flight", "retrying"] {
        let mut backlog = create_backlog();
        let consumer = add_started_consumer(&mut backlog, 1);
        let keys = create_unit_keys("a");
        for size in 1..=3 {
            backlog.push_entry(Entry { size, ..create_entry() }, &keys, None, None);
        }
        let (first, token) = dequeue_next_entry(&mut backlog, consumer);
        let sequence = backlog.get_in_flight_unit_sequence(token).unwrap();
        backlog.settle_entry(token, true);
        let mut in_flight = Some(dequeue_next_entry(&mut backlog, consumer));
        if let Some((entry, token)) = in_flight.take_if(|_| state != "in flight") {
            backlog.requeue_entry(entry, token, (state == "retrying").then_some(5));
        }
        if state == "parked" {
            backlog.park_unit("a");
        }

        let reservation = backlog.reserve_unit_position("a", UnitInsertPosition::At(sequence));
        backlog.push_entry(first, &keys, Some(reservation), None);
        if let Some((entry, token)) = in_flight {
            backlog.requeue_entry(entry, token, None);
        }
        backlog.resume_unit("a");
        backlog.release_scheduled_entries(5);
        assert_eq!(drain_sizes(&mut backlog, consumer), [1, 2, 3], "{state}");
    }
}
