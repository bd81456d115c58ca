//! Moves, reservations and waiters in a store that is full by its limit or by the file system.

use super::model::{
    create_channel_waker, move_entry, open_store, put_and_sync, read_contents, run_maintenance,
};
use super::operations::create_store;
use super::space::{SMALL_SEGMENTS, consume_entry, fill_store, fill_store_with_payload};
use crate::store::log::maintenance;
use crate::store::{InsufficientSpace, SimulatedDisk, SpaceClass, Store, StoreOptions};
use std::task::Waker;

const CAPACITY: u64 = 1 << 19;
const LIMITED: StoreOptions = StoreOptions { disk_limit: Some(CAPACITY), ..SMALL_SEGMENTS };

/// Creates a store whose writes fail beyond `CAPACITY`, with or without that `disk_limit`.
fn create_store_on_small_disk(options: StoreOptions) -> (SimulatedDisk, Store) {
    let (disk, store) = create_store(options);
    disk.set_capacity(Some(CAPACITY));
    (disk, store)
}

#[test]
fn full_store_moves_every_entry_repeatedly_then_reopens_and_drains() {
    let payloads = [&[1; 200][..], &[1; 10]];
    for (options, payload) in
        payloads.into_iter().flat_map(|payload| [(LIMITED, payload), (SMALL_SEGMENTS, payload)])
    {
        let (disk, store) = create_store_on_small_disk(options);
        let mut ids = fill_store_with_payload(&store, payload);
        for owner in 0..4 {
            for id in &mut ids {
                *id = move_entry(&store, *id, owner);
                store.sync_up_to(store.end_position()).unwrap();
                run_maintenance(&store);
            }
        }
        // The limit must hold without the help of a full file system.
        assert!(options.disk_limit.is_none() || store.get_disk_full_error().is_none());
        store.simulate_crash();
        let (store, contents) = open_store(&disk, options).unwrap();
        assert!(contents.keys().eq(&ids));
        assert!(contents.values().all(|entry| entry.payload == payload));
        ids.into_iter().for_each(|id| consume_entry(&store, id));
        assert!(fill_store(&store).len() > 1000);
    }
}

#[test]
fn full_disk_drains_and_reopens_while_another_program_takes_freed_space() {
    for is_newest_first in [false, true] {
        let (disk, mut store) = create_store_on_small_disk(SMALL_SEGMENTS);
        let mut ids = Vec::from(fill_store(&store));
        if is_newest_first {
            ids.reverse();
        }
        disk.start_competing_writer();
        for batch in ids.chunks(300) {
            batch.iter().for_each(|&id| consume_entry(&store, id));
            store.simulate_crash();
            store = open_store(&disk, SMALL_SEGMENTS).unwrap().0;
        }
        store.close().unwrap();
        assert!(read_contents(&disk, SMALL_SEGMENTS).is_empty());
    }
}

#[test]
fn reserved_class_forwards_entries_behind_old_backlog_in_full_store() {
    for options in [LIMITED, SMALL_SEGMENTS] {
        let (_, store) = create_store_on_small_disk(options);
        let mut id = fill_store(&store).pop_back().unwrap();
        let (waker, _wake_receiver) = create_channel_waker();
        assert!(store.reserve_space(250, SpaceClass::Normal, Some(&waker)).is_err());
        for _ in 0..3000 {
            if store.reserve_space(250, SpaceClass::Reserved, Some(&waker)).is_err() {
                run_maintenance(&store);
                store.reserve_space(250, SpaceClass::Reserved, Some(&waker)).unwrap();
            }
            let forwarded_id = put_and_sync(&store, &[1; 200]);
            store.release_space(250);
            consume_entry(&store, std::mem::replace(&mut id, forwarded_id));
        }
        assert!(options.disk_limit.is_none() || store.get_disk_full_error().is_none());
    }
}

fn reserve_normal_space(store: &Store, bytes: u64, waker: &Waker) -> Result<(), InsufficientSpace> {
    store.reserve_space(bytes, SpaceClass::Normal, Some(waker))
}

/// Creates a store in which reservations hold all `Normal` space.
fn create_fully_reserved_store() -> Store {
    let (_, store) = create_store(LIMITED);
    while store.reserve_space(1024, SpaceClass::Normal, None).is_ok() {}
    store
}

#[test]
fn waiters_are_admitted_in_fifo_order_and_woken_only_if_they_fit() {
    let store = create_fully_reserved_store();
    let waiters = [4096, 1024, 1024].map(|bytes| (bytes, create_channel_waker()));
    let get_wake_counts = || waiters.each_ref().map(|(_, (_, receiver))| receiver.len());
    let retry = |index: usize| {
        let (bytes, (waker, _)) = &waiters[index];
        reserve_normal_space(&store, *bytes, waker).is_ok()
    };
    assert_eq!([0, 1, 2].map(retry), [false; 3]);
    store.release_space(2048);
    assert_eq!(get_wake_counts(), [0, 0, 0]);
    assert!(!retry(1) && store.reserve_space(1, SpaceClass::Normal, None).is_err());
    store.release_space(3072);
    assert_eq!(get_wake_counts(), [1, 1, 0]);
    assert_eq!([2, 1, 0].map(retry), [false, true, true]);
}

#[test]
fn cancelled_or_unresponsive_waiter_stops_blocking_later_waiter() {
    for is_cancelled in [true, false] {
        let store = create_fully_reserved_store();
        let [(first_waker, _), (second_waker, wake_receiver)] =
            [(); 2].map(|()| create_channel_waker());
        assert!(reserve_normal_space(&store, 4096, &first_waker).is_err());
        assert!(reserve_normal_space(&store, 1024, &second_waker).is_err());
        store.release_space(1024);
        assert!(wake_receiver.is_empty());
        if is_cancelled {
            store.cancel_space_wait(&first_waker);
        } else {
            (0..3).for_each(|_| maintenance::handle_tick(&store.log, &mut 0));
        }
        assert_eq!(
            (wake_receiver.len(), reserve_normal_space(&store, 1024, &second_waker)),
            (1, Ok(()))
        );
    }
}
