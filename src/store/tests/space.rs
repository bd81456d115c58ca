//! Disk space is reclaimed automatically, and a full disk loses no entry.

use super::model::{
    TINY_SEGMENTS, create_channel_waker, get_payload_texts, open_store, put_and_sync, put_entry,
    read_contents, remove_entry, run_maintenance,
};
use crate::error::StoreError;
use crate::store::log::maintenance;
use crate::store::{
    DeliveryState, EntryId, InsufficientSpace, SimulatedDisk, SpaceClass, Store, StoreOptions,
};
use crate::util::sync::thread;
use std::collections::VecDeque;
use std::sync::Arc;

pub(super) const SMALL_SEGMENTS: StoreOptions =
    StoreOptions { segment_bytes: 1 << 14, disk_limit: None };

pub(super) fn fill_store(store: &Store) -> VecDeque<EntryId> {
    fill_store_with_payload(store, &[1; 200])
}

/// Reserves and appends as the broker does, until a reservation fails.
pub(super) fn fill_store_with_payload(store: &Store, payload: &[u8]) -> VecDeque<EntryId> {
    let (mut ids, bytes) = (VecDeque::new(), payload.len() as u64 + 50);
    while store.reserve_space(bytes, SpaceClass::Normal, None).is_ok() {
        ids.push_back(put_and_sync(store, payload));
        store.release_space(bytes);
        run_maintenance(store);
    }
    ids
}

/// Updates and removes an entry, as the broker does for a receive.
pub(super) fn consume_entry(store: &Store, id: EntryId) {
    store
        .append_frame(|frame| {
            frame.set_delivery_state(
                id,
                DeliveryState { delivery_count: 1, retry_at_millis: 0, retry_delay_millis: 0 },
            )
        })
        .unwrap();
    remove_entry(store, id);
    store.sync_up_to(store.end_position()).unwrap();
    run_maintenance(store);
}

#[test]
fn small_store_stays_small_after_repeated_opens() {
    let disk = SimulatedDisk::new();
    for _ in 0..100 {
        let (store, _) = open_store(&disk, StoreOptions::default()).unwrap();
        put_and_sync(&store, b"hello");
        run_maintenance(&store);
    }
    assert!(disk.used_bytes() < 140_000, "{}", disk.used_bytes());
}

#[test]
fn single_old_entry_does_not_prevent_space_reclamation() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, SMALL_SEGMENTS).unwrap();
    put_entry(&store, b"old");
    for _ in 0..2000 {
        consume_entry(&store, put_and_sync(&store, &[1; 1000]));
        assert!(disk.used_bytes() < 6 * SMALL_SEGMENTS.segment_bytes, "{}", disk.used_bytes());
    }
    assert_eq!(
        get_payload_texts(&read_contents(&disk.clone_after_power_loss(0), SMALL_SEGMENTS)),
        ["old"]
    );
}

#[test]
fn draining_queue_frees_segments_before_half_is_consumed() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, SMALL_SEGMENTS).unwrap();
    let ids: Vec<_> = (0..1000).map(|_| put_and_sync(&store, &[1; 1000])).collect();
    run_maintenance(&store);
    let initial_bytes = disk.used_bytes();
    ids[..250].iter().for_each(|&id| consume_entry(&store, id));
    assert!(disk.used_bytes() < initial_bytes - 200_000);
}

#[test]
fn power_loss_during_compaction_preserves_entries() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    for number in 0..60 {
        let id = put_and_sync(&store, format!("message {number}").as_bytes());
        store
            .append_frame(|frame| {
                frame.set_delivery_state(
                    id,
                    DeliveryState {
                        delivery_count: number,
                        retry_at_millis: number.into(),
                        retry_delay_millis: 0,
                    },
                )
            })
            .unwrap();
        if number % 7 != 0 {
            remove_entry(&store, id);
        }
    }
    drop(store);
    let (_, expected) = open_store(&disk, TINY_SEGMENTS).unwrap();
    for operation_index in 0.. {
        let copy = disk.clone_after_power_loss(0);
        let (store, _) = open_store(&copy, TINY_SEGMENTS).unwrap();
        copy.inject_power_loss_at(copy.operation_count() + operation_index);
        run_maintenance(&store);
        for loss_seed in 0..4 {
            assert_eq!(
                read_contents(
                    &copy.clone_after_power_loss(loss_seed * operation_index),
                    TINY_SEGMENTS
                ),
                expected
            );
        }
        if store.close().is_ok() {
            assert!(
                !copy.snapshot_files().contains_key("0000000000000000.journal"),
                "compaction did not delete the first segment"
            );
            break;
        }
    }
}

#[test]
fn disk_limit_blocks_reservations_and_is_never_exceeded() {
    const LIMIT: u64 = 1 << 19;
    let options = StoreOptions { disk_limit: Some(LIMIT), ..StoreOptions::default() };
    let disk = SimulatedDisk::new();
    disk.set_capacity(Some(LIMIT));
    let (store, _) = open_store(&disk, options).unwrap();
    assert_eq!(
        store.reserve_space(LIMIT, SpaceClass::Normal, None),
        Err(InsufficientSpace::Permanent)
    );
    let mut ids = fill_store(&store);
    assert!(ids.len() as u64 * 250 > LIMIT / 8 * 5);
    let (waker, wake_receiver) = create_channel_waker();
    assert_eq!(
        store.reserve_space(250, SpaceClass::Normal, Some(&waker)),
        Err(InsufficientSpace::Temporary)
    );
    // The newest entries are removed first, so that only compaction frees space.
    for _ in 0..3 {
        (0..ids.len() / 2).for_each(|_| consume_entry(&store, ids.pop_back().unwrap()));
        assert!(store.get_disk_full_error().is_none());
        let new_ids = fill_store(&store);
        assert!(!new_ids.is_empty());
        ids.extend(new_ids);
    }
    assert_eq!(wake_receiver.len(), 1);
    assert_eq!(read_contents(&disk.clone_after_power_loss(0), options).len(), ids.len());
}

#[test]
fn reserved_space_counts_until_released() {
    let options = StoreOptions { disk_limit: Some(1 << 20), ..StoreOptions::default() };
    let (store, _) = open_store(&SimulatedDisk::new(), options).unwrap();
    let (waker, wake_receiver) = create_channel_waker();
    store.reserve_space(500_000, SpaceClass::Normal, None).unwrap();
    assert_eq!(
        store.reserve_space(500_000, SpaceClass::Normal, Some(&waker)),
        Err(InsufficientSpace::Temporary)
    );
    store.release_space(500_000);
    assert_eq!(
        (wake_receiver.len(), store.reserve_space(500_000, SpaceClass::Normal, Some(&waker))),
        (1, Ok(()))
    );
}

#[test]
fn full_disk_blocks_reservations_and_allows_draining() {
    for (capacity, retained_count, should_reopen) in
        [(300_000, 0, false), (400_000, 3, false), (350_000, 3, true)]
    {
        let disk = SimulatedDisk::new();
        disk.set_capacity(Some(capacity));
        let (mut store, _) = open_store(&disk, SMALL_SEGMENTS).unwrap();
        run_maintenance(&store);
        let mut ids = fill_store(&store);
        assert!(store.get_disk_full_error().is_some() && store.get_failure().is_none());
        if should_reopen {
            store.simulate_crash();
            store = open_store(&disk, SMALL_SEGMENTS).unwrap().0;
            run_maintenance(&store);
        }
        let (waker, wake_receiver) = create_channel_waker();
        assert_eq!(
            store.reserve_space(250, SpaceClass::Normal, Some(&waker)),
            Err(InsufficientSpace::Temporary)
        );
        ids.drain(retained_count..).for_each(|id| consume_entry(&store, id));
        assert!(!wake_receiver.is_empty());
        assert!(fill_store(&store).len() > 500);
    }
}

#[test]
fn disk_filled_before_first_maintenance_allows_draining() {
    let disk = SimulatedDisk::new();
    disk.set_capacity(Some(300_000));
    let (store, _) = open_store(&disk, SMALL_SEGMENTS).unwrap();
    let mut ids = Vec::new();
    while store.reserve_space(250, SpaceClass::Normal, None).is_ok() {
        ids.push(put_and_sync(&store, &[1; 200]));
    }
    assert!(store.get_disk_full_error().is_some() && ids.len() > 500);
    ids.into_iter().for_each(|id| consume_entry(&store, id));
    assert!(fill_store(&store).len() > 500);
}

#[test]
fn waiter_on_full_disk_resumes_after_external_space_is_freed() {
    let disk = SimulatedDisk::new();
    disk.set_capacity(Some(10_000));
    let (store, _) = open_store(&disk, SMALL_SEGMENTS).unwrap();
    run_maintenance(&store);
    let (waker, wake_receiver) = create_channel_waker();
    assert_eq!(
        store.reserve_space(250, SpaceClass::Normal, Some(&waker)),
        Err(InsufficientSpace::Temporary)
    );
    let log = Arc::clone(&store.log);
    let maintenance_thread = thread::spawn(move || maintenance::run_loop(&log));
    disk.set_capacity(None);
    wake_receiver.recv().unwrap();
    while store.reserve_space(250, SpaceClass::Normal, Some(&waker)).is_err() {
        wake_receiver.recv().unwrap();
    }
    store.close().unwrap();
    maintenance_thread.join().unwrap();
}

#[test]
fn disk_filled_faster_than_maintenance_blocks_reservations() {
    let disk = SimulatedDisk::new();
    disk.set_capacity(Some(200_000));
    let (store, _) = open_store(&disk, SMALL_SEGMENTS).unwrap();
    run_maintenance(&store);
    let sends = std::iter::from_fn(|| {
        store
            .reserve_space(250, SpaceClass::Normal, None)
            .ok()
            .map(|()| put_and_sync(&store, &[1; 200]))
    });
    let ids: Vec<_> = sends.collect();
    ids.into_iter().for_each(|id| consume_entry(&store, id));
    assert_eq!(store.reserve_space(250, SpaceClass::Normal, None), Ok(()));
}

#[test]
fn frame_larger_than_disk_returns_disk_full_and_store_reopens() {
    let disk = SimulatedDisk::new();
    disk.set_capacity(Some(200_000));
    let (store, _) = open_store(&disk, SMALL_SEGMENTS).unwrap();
    put_and_sync(&store, b"m1");
    run_maintenance(&store);
    put_entry(&store, &[1; 300_000]);
    assert!(matches!(store.sync_up_to(store.end_position()), Err(StoreError::DiskFull { .. })));
    drop(store);
    let (store, contents) = open_store(&disk, SMALL_SEGMENTS).unwrap();
    assert_eq!(get_payload_texts(&contents), ["m1"]);
    let entry_count = fill_store(&store).len();
    assert!(entry_count > 450, "{entry_count}");
}

#[test]
fn large_commits_disable_preallocation() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, StoreOptions::default()).unwrap();
    for _ in 0..10 {
        put_and_sync(&store, &[1; 1 << 20]);
        run_maintenance(&store);
    }
    let last = store.log.segments.get_segment(store.log.segments.end() - 1).unwrap();
    assert!(
        last.range.start < store.end_position().0,
        "a segment was preallocated at {}",
        last.range.start
    );
}
