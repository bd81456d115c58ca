//! Appends, reads, syncs and closing on an open store.

use super::model::{
    TINY_SEGMENTS, get_payload_texts, open_store, open_without_payloads, put_and_sync, put_entry,
    read_contents, remove_entry, run_maintenance,
};
use crate::error::StoreError;
use crate::store::{DeliveryState, EntryId, FrameBuilder, SimulatedDisk, Store, StoreOptions};
use crate::util::sync::thread;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub(super) fn create_store(options: StoreOptions) -> (SimulatedDisk, Store) {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, options).unwrap();
    run_maintenance(&store);
    (disk, store)
}

#[test]
fn append_does_no_io_and_empty_frame_uses_no_space() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let operation_count = disk.operation_count();
    put_entry(&store, &[1; 5000]);
    let end = store.end_position();
    assert_eq!(store.append_frame(|_| 5).unwrap(), (end, 5));
    assert_eq!(
        store.append_frame(|frame| frame.put_entries(&[], b"", |buffer| buffer.push(1))).unwrap().0,
        end
    );
    assert_eq!(disk.operation_count(), operation_count);
}

#[test]
fn panic_while_building_frame_has_no_effect() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let first = put_entry(&store, b"m1");
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        store.append_frame(|frame| {
            frame.remove_entry(first);
            frame.put_entries(&[1], b"", |_| panic!("while encoding"));
        })
    }));
    assert!(panicked.is_err());
    put_entry(&store, b"m2");
    drop(store);
    assert_eq!(get_payload_texts(&read_contents(&disk, TINY_SEGMENTS)), ["m1", "m2"]);
}

#[test]
fn ids_that_are_not_live_are_ignored() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let removed_id = put_entry(&store, b"m1");
    for id in [removed_id, removed_id, EntryId::from_nonzero(2), EntryId::from_nonzero(u64::MAX)] {
        remove_entry(&store, id);
        store
            .append_frame(|frame| {
                frame.set_delivery_state(
                    id,
                    DeliveryState { delivery_count: 9, retry_at_millis: 9, retry_delay_millis: 0 },
                )
            })
            .unwrap();
        assert_eq!(store.read_payload(id, |payload, _| payload.len()).unwrap(), None);
    }
    let id = put_entry(&store, b"m2");
    drop(store);
    let (_, contents) = open_store(&disk, TINY_SEGMENTS).unwrap();
    assert_eq!(
        (get_payload_texts(&contents), contents[&id].delivery_state),
        (vec!["m2"], DeliveryState::default())
    );
}

#[test]
fn id_is_not_reused_after_frame_is_deleted() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let id = put_entry(&store, b"m1");
    (0..200).for_each(|_| remove_entry(&store, id));
    run_maintenance(&store);
    drop(store);
    assert!(!disk.snapshot_files().contains_key("0000000000000000.journal"));
    assert!(put_entry(&open_store(&disk, TINY_SEGMENTS).unwrap().0, b"m2") > id);
}

#[test]
fn shared_body_is_stored_once_after_compaction() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let body = [0xAB; 300];
    let (_, first) = store
        .append_frame(|frame| frame.put_entries(&[1, 2, 3], b"", |buffer| buffer.extend(body)))
        .unwrap();
    remove_entry(&store, first);
    (0..100).for_each(|_| remove_entry(&store, put_entry(&store, b"removed")));
    run_maintenance(&store);
    drop(store);
    let files = disk.snapshot_files();
    assert!(!files.contains_key("0000000000000000.journal"));
    let stored_bytes = files.values().flatten().filter(|&&byte| byte == 0xAB).count();
    assert!((300..600).contains(&stored_bytes), "{stored_bytes}");
    let (_, contents) = open_store(&disk, TINY_SEGMENTS).unwrap();
    assert_eq!(contents.values().map(|entry| entry.owner).collect::<Vec<_>>(), [2, 3]);
}

#[test]
fn removal_of_consecutive_ids_uses_one_byte_per_id() {
    let (_, store) = create_store(StoreOptions::default());
    let (before, _) =
        store.append_frame(|frame| frame.put_entries(&[1; 100_000], b"", |_| {})).unwrap();
    let remove_all = |frame: &mut FrameBuilder<'_>| {
        (1..=100_000).for_each(|id| frame.remove_entry(EntryId::from_nonzero(id)));
    };
    let (after, ()) = store.append_frame(remove_all).unwrap();
    assert!(after.0 - before.0 < 100_100);
    assert_eq!(store.log.tail.lock().index.live_bytes(), 0);
}

#[test]
fn write_proceeds_during_sync_and_waiters_share_next_sync() {
    let (disk, store) = create_store(StoreOptions::default());
    put_and_sync(&store, b"first");
    let sync_count = disk.sync_count();
    disk.set_syncs_blocked(true);
    thread::scope(|scope| {
        let store = &store;
        scope.spawn(|| put_and_sync(store, b"leader"));
        disk.wait_for_blocked_sync();
        for _ in 0..8 {
            put_entry(store, b"follower");
            let position = store.end_position();
            store.write_up_to(position).unwrap();
            scope.spawn(move || store.sync_up_to(position).unwrap());
        }
        assert!(store.synced_position() < store.end_position());
        disk.set_syncs_blocked(false);
    });
    assert_eq!(disk.sync_count() - sync_count, 2);
    assert_eq!(read_contents(&disk.clone_after_power_loss(0), TINY_SEGMENTS).len(), 10);
}

#[test]
fn failed_sync_stops_store_until_reopened() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let id = put_and_sync(&store, b"m1");
    put_entry(&store, b"m2");
    store.write_up_to(store.end_position()).unwrap();
    disk.inject_failure_at(disk.operation_count());
    let error_text = store.sync_up_to(store.end_position()).unwrap_err().to_string();
    assert!(
        error_text.starts_with("cannot sync") && error_text.contains(".journal"),
        "{error_text}"
    );
    let later_errors = [
        store.sync_up_to(store.end_position()).err(),
        store.append_frame(|_| ()).err(),
        store.read_payload(id, |_, _| ()).err(),
        store.get_failure(),
        store.close().err(),
    ];
    assert!(later_errors.into_iter().all(|error| error.unwrap().to_string() == error_text));
    assert_eq!(get_payload_texts(&read_contents(&disk, TINY_SEGMENTS))[0], "m1");
}

#[test]
fn second_close_succeeds_and_later_calls_fail() {
    let disk = SimulatedDisk::new();
    let store = Store::open(Arc::new(disk.clone()), TINY_SEGMENTS, |_| {}).unwrap();
    let id = put_entry(&store, b"m1");
    assert!(matches!(open_store(&disk, TINY_SEGMENTS), Err(StoreError::Locked { .. })));
    store.close().unwrap();
    store.close().unwrap();
    assert!(store.get_failure().is_none());
    assert!(matches!(store.append_frame(|_| ()), Err(StoreError::Closed)));
    assert!(matches!(store.read_payload(id, |_, _| ()), Err(StoreError::Closed)));
    assert_eq!(
        get_payload_texts(&read_contents(&disk.clone_after_power_loss(0), TINY_SEGMENTS)),
        ["m1"]
    );
}

#[test]
fn open_reads_few_bytes_and_sequential_reads_are_batched() {
    let options = StoreOptions { segment_bytes: 1 << 18, disk_limit: None };
    let (disk, store) = create_store(options);
    let ids: Vec<_> = (0..10_000).map(|_| put_entry(&store, &[1; 1000])).collect();
    run_maintenance(&store);
    drop(store);
    let (_, before) = disk.get_read_counts();
    let (store, contents) = open_without_payloads(&disk, options).unwrap();
    let (read_count, after) = disk.get_read_counts();
    assert_eq!(contents.len(), 10_000);
    assert!(after - before < 1_000_000, "opening read {} bytes of 10 MB", after - before);
    ids.iter().for_each(|&id| {
        assert_eq!(store.read_payload(id, |payload, _| payload.len()).unwrap(), Some(1000))
    });
    assert!(
        disk.get_read_counts().0 - read_count < 250,
        "{} reads",
        disk.get_read_counts().0 - read_count
    );
}

#[test]
fn cached_read_does_no_io() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let [first, second] = [b"m1", b"m2"].map(|payload| put_and_sync(&store, payload));
    assert_eq!(store.read_cached_payload(first, |payload, _| payload.to_vec()), None);
    store.read_payload(first, |_, _| ()).unwrap();
    let reads = disk.get_read_counts();
    assert_eq!(store.read_cached_payload(second, |payload, _| payload.to_vec()).unwrap(), b"m2");
    remove_entry(&store, second);
    assert_eq!(
        (store.read_cached_payload(second, |_, _| ()), disk.get_read_counts()),
        (None, reads)
    );
}

#[test]
fn concurrent_compaction_loses_no_entries() {
    let disk = SimulatedDisk::new();
    let store = Store::open(Arc::new(disk.clone()), TINY_SEGMENTS, |_| {}).unwrap();
    let run_worker = |seed| {
        let (mut rng, mut live_entries) = (fastrand::Rng::with_seed(seed), Vec::new());
        for count in 0..1500 {
            let text = format!("{seed}-{count}");
            live_entries.push((put_and_sync(&store, text.as_bytes()), text, 0));
            let index = rng.usize(..live_entries.len());
            let (id, text, delivery_count) = &mut live_entries[index];
            assert_eq!(
                store.read_payload(*id, |payload, _| payload == text.as_bytes()).unwrap(),
                Some(true)
            );
            store
                .append_frame(|frame| {
                    frame.set_delivery_state(
                        *id,
                        DeliveryState {
                            delivery_count: count,
                            retry_at_millis: 0,
                            retry_delay_millis: 0,
                        },
                    )
                })
                .unwrap();
            *delivery_count = count;
            if live_entries.len() > 20 {
                remove_entry(&store, live_entries.swap_remove(rng.usize(..live_entries.len())).0);
            }
        }
        live_entries
    };
    let mut expected: Vec<_> = thread::scope(|scope| {
        let workers = [1, 2, 3, 4].map(|seed| scope.spawn(move || run_worker(seed)));
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    store.close().unwrap();
    expected.sort();
    let recovered = read_contents(&disk.clone_after_power_loss(0), TINY_SEGMENTS).into_iter();
    let recovered = recovered.map(|(id, entry)| {
        (id, String::from_utf8(entry.payload).unwrap(), entry.delivery_state.delivery_count)
    });
    assert_eq!(recovered.collect::<Vec<_>>(), expected);
}
