//! Moves, annotations and the retention of removed entries.

use super::corruption::{FIRST_SEGMENT, clone_with_bit_flip, run_salvage, run_verify};
use super::model::{
    TINY_SEGMENTS, get_payload_texts, move_entry, open_store, open_without_payloads, put_and_sync,
    put_entry, read_bodies, read_contents, remove_entry, run_maintenance,
};
use super::operations::create_store;
use crate::error::StoreError;
use crate::store::log::maintenance;
use crate::store::{EntryId, SimulatedDisk, Store, StoreOptions};
use crate::util::sync::thread;
use std::sync::Arc;

fn set_annotation(store: &Store, id: EntryId, annotation: &[u8]) {
    store.append_frame(|frame| frame.set_annotation(id, annotation)).unwrap();
}

/// Appends enough dead frames for compaction to copy every live entry.
fn append_dead_frames(store: &Store) {
    for _ in 0..200 {
        remove_entry(store, put_entry(store, b"removed"));
    }
}

fn assert_bodies(store: &Store, id: EntryId, payload: &[u8], annotation: &[u8]) {
    assert_eq!(read_bodies(store, id).unwrap(), Some((payload.to_vec(), annotation.to_vec())));
}

#[test]
fn move_of_large_entry_appends_few_bytes_and_reads_nothing() {
    let (disk, store) = create_store(StoreOptions::default());
    let source_id = put_and_sync(&store, &[1; 100_000]);
    set_annotation(&store, source_id, b"not inherited");
    let (start, read_counts) = (store.end_position().0, disk.get_read_counts());
    let id = move_entry(&store, source_id, 8);
    assert!(store.end_position().0 - start < 64);
    assert_eq!(disk.get_read_counts(), read_counts);
    assert!(id > source_id);
    assert_bodies(&store, id, &[1; 100_000], b"");
    assert_eq!(store.append_frame(|frame| frame.move_entry(source_id, 9, b"")).unwrap().1, None);
}

#[test]
fn shared_body_of_moved_entries_is_stored_once_after_compaction() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let (_, first_id) = store
        .append_frame(|frame| frame.put_entries(&[1; 8], b"", |buffer| buffer.extend([0xAB; 300])))
        .unwrap();
    for offset in 1..8 {
        move_entry(&store, EntryId::from_nonzero(first_id.get() + offset), 2);
    }
    // The second pass starts with links that the first pass wrote, and without the original put.
    for _ in 0..2 {
        append_dead_frames(&store);
        run_maintenance(&store);
        store.sync_up_to(store.end_position()).unwrap();
        let files = disk.snapshot_files();
        assert!(!files.contains_key(FIRST_SEGMENT));
        let segments = files.iter().filter(|(name, _)| name.ends_with(".journal"));
        let stored_bytes =
            segments.flat_map(|(_, bytes)| bytes).filter(|&&byte| byte == 0xAB).count();
        assert!((300..600).contains(&stored_bytes), "{stored_bytes}");
        remove_entry(&store, first_id);
    }
    drop(store);
    let contents = read_contents(&disk, TINY_SEGMENTS);
    assert_eq!(contents.len(), 7);
    assert!(contents.values().all(|entry| entry.owner == 2 && entry.payload == [0xAB; 300]));
    assert_eq!(run_salvage(&disk).1, contents);
}

#[test]
fn concurrent_moves_and_annotations_survive_compaction() {
    let disk = SimulatedDisk::new();
    let store = Store::open(Arc::new(disk.clone()), TINY_SEGMENTS, |_| {}).unwrap();
    let run_worker = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let texts = (0..20).map(|index| format!("{seed}-{index}"));
        let mut entries: Vec<_> =
            texts.map(|text| (put_entry(&store, text.as_bytes()), text)).collect();
        for _ in 0..1500 {
            let (id, text) = &mut entries[rng.usize(..20)];
            *id = move_entry(&store, *id, seed);
            set_annotation(&store, *id, text.as_bytes());
            store.sync_up_to(store.end_position()).unwrap();
            assert_bodies(&store, *id, text.as_bytes(), text.as_bytes());
        }
        entries
    };
    let mut expected: Vec<_> = thread::scope(|scope| {
        let workers = [1, 2, 3].map(|seed| scope.spawn(move || run_worker(seed)));
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    store.close().unwrap();
    expected.sort();
    let contents = read_contents(&disk.clone_after_power_loss(0), TINY_SEGMENTS);
    assert!(contents.values().all(|entry| entry.annotation == entry.payload));
    assert!(contents.keys().eq(expected.iter().map(|(id, _)| id)));
    assert!(get_payload_texts(&contents).into_iter().eq(expected.iter().map(|(_, text)| text)));
}

#[test]
fn annotation_above_64_kib_fails_its_frame() {
    let (_, store) = create_store(StoreOptions::default());
    let id = put_entry(&store, b"m1");
    set_annotation(&store, id, &[1; 65_536]);
    let result = store.append_frame(|frame| frame.set_annotation(id, &[2; 65_537]));
    assert!(matches!(result, Err(StoreError::TooLarge)));
    assert_bodies(&store, id, b"m1", &[1; 65_536]);
}

#[test]
fn cached_read_passes_annotation() {
    let (_, store) = create_store(TINY_SEGMENTS);
    let id = put_entry(&store, b"m1");
    set_annotation(&store, id, b"a1");
    assert_bodies(&store, id, b"m1", b"a1");
    assert_eq!(
        store
            .read_cached_payload(id, |payload, annotation| [payload, annotation].concat())
            .unwrap(),
        b"m1a1"
    );
}

#[test]
fn corrupt_linked_body_is_reported_before_and_after_compaction() {
    for (corrupt_text, expected_texts) in [(&b"payload"[..], &[][..]), (b"comment", &["payload"])] {
        let (disk, store) = create_store(TINY_SEGMENTS);
        let id = move_entry(&store, put_entry(&store, b"payload"), 8);
        set_annotation(&store, id, b"comment");
        drop(store);
        let offset = disk.snapshot_files()[FIRST_SEGMENT]
            .windows(7)
            .position(|bytes| bytes == corrupt_text)
            .unwrap();
        // Offsets in the high byte of the body's length field and in its payload.
        for offset in [offset - 1, offset] {
            let disk = clone_with_bit_flip(&disk, FIRST_SEGMENT, offset);
            for _ in 0..2 {
                let (report, contents) = run_salvage(&disk);
                assert_eq!(get_payload_texts(&contents), expected_texts);
                assert_eq!((report.problems.len(), run_verify(&disk).problems.len()), (1, 1));
                assert_eq!(run_verify(&disk).entries, report.entries);
                let (store, _) = open_without_payloads(&disk, TINY_SEGMENTS).unwrap();
                assert!(read_bodies(&store, id).unwrap_err().is_damage());
                append_dead_frames(&store);
                run_maintenance(&store);
            }
            assert!(!disk.snapshot_files().contains_key(FIRST_SEGMENT));
        }
    }
}

#[test]
fn removed_entries_stay_readable_until_last_guard_is_dropped() {
    let (disk, store) = create_store(TINY_SEGMENTS);
    let [earlier_id, removed_id, moved_id] =
        [b"m1", b"m2", b"m3"].map(|text| put_entry(&store, text));
    remove_entry(&store, earlier_id);
    set_annotation(&store, removed_id, b"a2");
    let guards = [store.retain_removed_entries(), store.retain_removed_entries()];
    remove_entry(&store, removed_id);
    move_entry(&store, moved_id, 8);
    append_dead_frames(&store);
    for guard in guards {
        run_maintenance(&store);
        assert_eq!(read_bodies(&store, earlier_id).unwrap(), None);
        assert_bodies(&store, removed_id, b"m2", b"a2");
        assert_bodies(&store, moved_id, b"m3", b"");
        drop(guard);
    }
    assert_eq!(read_bodies(&store, removed_id).unwrap(), None);
    run_maintenance(&store);
    assert!(!disk.snapshot_files().contains_key(FIRST_SEGMENT));
}

#[test]
fn transient_read_error_suspends_compaction_and_permanent_error_stops_store() {
    for (failing_read_count, is_stop_expected) in [(5, false), (u32::MAX, true)] {
        let (disk, store) = create_store(TINY_SEGMENTS);
        put_entry(&store, b"m1");
        append_dead_frames(&store);
        disk.inject_read_failures(failing_read_count, SimulatedDisk::EIO);
        for _ in 0..40 {
            run_maintenance(&store);
            maintenance::handle_tick(&store.log, &mut 0);
        }
        assert_eq!(store.get_failure().is_some(), is_stop_expected);
        assert_eq!(disk.snapshot_files().contains_key(FIRST_SEGMENT), is_stop_expected);
        drop(store);
        disk.inject_read_failures(0, SimulatedDisk::EIO);
        assert_eq!(get_payload_texts(&open_store(&disk, TINY_SEGMENTS).unwrap().1), ["m1"]);
    }
}
