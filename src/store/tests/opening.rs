//! The data that opening truncates, deletes and preserves.

use super::corruption::{
    FIRST_SEGMENT, clone_with_bit_flip, clone_with_changes, create_store_with_40_entries,
};
use super::model::{
    TINY_SEGMENTS, get_payload_texts, open_store, put_and_sync, put_entry, read_contents,
    remove_entry, run_maintenance,
};
use crate::store::format::manifest::ManifestFile;
use crate::store::io::directory::{FileName, StoreDirectory};
use crate::store::log::scanner::LogScanner;
use crate::store::log::segments::Segments;
use crate::store::{Disk, SimulatedDisk, StoreOptions};
use std::sync::Arc;

const RESERVE_FILE: &str = "nookmq.ballast";

/// Creates a crashed store with `m1` synced and `m2` and `m3` only written. Also returns the
/// position of `m2`.
fn create_store_with_unconfirmed_tail() -> (SimulatedDisk, usize) {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    run_maintenance(&store);
    put_and_sync(&store, b"m1");
    let second_position = store.end_position().0 as usize;
    put_entry(&store, b"m2");
    put_entry(&store, b"m3");
    store.write_up_to(store.end_position()).unwrap();
    store.simulate_crash();
    (disk, second_position)
}

/// Opens a store whose `m2` is torn, and appends a frame that ends exactly where `m3` started.
fn assert_only_confirmed_entries_recover(disk: &SimulatedDisk) {
    let (store, actual) = open_store(disk, TINY_SEGMENTS).unwrap();
    assert_eq!(get_payload_texts(&actual), ["m1"]);
    put_and_sync(&store, b"m4");
    let (_, actual) = open_store(&disk.clone_after_power_loss(0), TINY_SEGMENTS).unwrap();
    assert_eq!(get_payload_texts(&actual), ["m1", "m4"]);
}

#[test]
fn frame_with_torn_body_is_truncated_with_later_frames() {
    let (disk, _) = create_store_with_unconfirmed_tail();
    let body = disk.snapshot_files()[FIRST_SEGMENT].windows(2).rposition(|window| window == b"m2");
    assert_only_confirmed_entries_recover(&clone_with_bit_flip(
        &disk,
        FIRST_SEGMENT,
        body.unwrap(),
    ));
}

#[test]
fn truncated_frames_stay_erased_after_failed_erase() {
    let (disk, second_position) = create_store_with_unconfirmed_tail();
    for prior_operation_count in 0..20 {
        for operation_index in prior_operation_count.. {
            let torn = clone_with_bit_flip(&disk, FIRST_SEGMENT, second_position);
            // The operation index seeds the selection of changes that a failed sync loses.
            (0..prior_operation_count).for_each(|_| torn.sync().unwrap());
            torn.inject_failure_at(operation_index);
            if open_store(&torn, TINY_SEGMENTS).is_ok() {
                break;
            }
            assert_only_confirmed_entries_recover(&torn);
        }
    }
}

#[test]
fn garbage_is_erased_and_next_segment_is_deleted_only_if_dirty() {
    const LEN: usize = 8192;
    // The log is empty, so that the search is aligned to pages.
    let disk = SimulatedDisk::new();
    open_store(&disk, TINY_SEGMENTS).unwrap().0.simulate_crash();
    let next = FileName::Segment(LEN as u64).to_string();
    for (next_file_byte, expected_file_count) in [(0, 2), (0xEE, 1)] {
        let torn = clone_with_changes(&disk, |files| {
            files.insert(FIRST_SEGMENT.into(), vec![0xEE; LEN]);
            files.insert(next.clone(), vec![next_file_byte; LEN]);
        });
        let _store = open_store(&torn, TINY_SEGMENTS).unwrap();
        let disk_after_loss = torn.clone_after_power_loss(0);
        assert_eq!(disk_after_loss.snapshot_files()[FIRST_SEGMENT], [0; LEN]);
        assert_eq!(list_file_names(&disk_after_loss, ".journal").len(), expected_file_count);
    }
}

fn list_file_names(disk: &SimulatedDisk, suffix: &str) -> Vec<String> {
    let names = disk.snapshot_files().into_keys();
    names.filter(|name| name.ends_with(suffix)).collect()
}

#[test]
fn missing_summary_is_regenerated_from_its_position() {
    let (disk, _) = create_store_with_40_entries();
    run_maintenance(&open_store(&disk, TINY_SEGMENTS).unwrap().0);
    let summaries = list_file_names(&disk, ".summary");
    assert!(summaries.len() > 3);
    for name in &summaries {
        let disk_without_summary = clone_with_changes(&disk, |files| drop(files.remove(name)));
        let (store, _) = open_store(&disk_without_summary, TINY_SEGMENTS).unwrap();
        let next = store.log.tail.lock().space.get_summarized_end();
        assert_eq!(FileName::Summary(next).to_string(), *name);
        run_maintenance(&store);
        assert_eq!(disk_without_summary.snapshot_files()[name], disk.snapshot_files()[name]);
    }
}

#[test]
fn obsolete_files_after_crash_are_deleted_on_open() {
    let (disk, contents) = create_store_with_40_entries();
    let before = disk.snapshot_files();
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    contents.keys().take(30).for_each(|&id| remove_entry(&store, id));
    run_maintenance(&store);
    drop(store);
    let expected_names = list_file_names(&disk, "");
    let disk_with_stale_files = clone_with_changes(&disk, |files| {
        for (name, bytes) in before.into_iter().filter(|(name, _)| !name.ends_with(".ballast")) {
            files.entry(name).or_insert(bytes);
        }
    });
    for kind in [".journal", ".summary"] {
        assert!(
            list_file_names(&disk_with_stale_files, kind).len()
                > list_file_names(&disk, kind).len()
        );
    }
    assert_eq!(read_contents(&disk_with_stale_files, TINY_SEGMENTS).len(), 10);
    assert_eq!(list_file_names(&disk_with_stale_files, ""), expected_names);
}

#[test]
fn space_reserve_survives_open_after_crash_and_close() {
    let (disk, _) = create_store_with_unconfirmed_tail();
    assert!(disk.snapshot_files().contains_key(RESERVE_FILE));
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    assert!(disk.snapshot_files().contains_key(RESERVE_FILE));
    run_maintenance(&store);
    drop(store);
    let _reopened = open_store(&disk, TINY_SEGMENTS).unwrap();
    assert!(disk.snapshot_files().contains_key(RESERVE_FILE));
}

/// Calls `test` with a scanner over one segment that contains `log`.
fn run_with_scanner(log: Vec<u8>, test: impl FnOnce(&SimulatedDisk, LogScanner<'_>)) {
    let disk = SimulatedDisk::new();
    drop(open_store(&disk, TINY_SEGMENTS).unwrap());
    let disk = clone_with_changes(&disk, |files| drop(files.insert(FIRST_SEGMENT.into(), log)));
    let directory = StoreDirectory(Arc::new(disk.clone()));
    let manifest = ManifestFile::open(&directory).unwrap().get();
    let segments = Segments::open(&directory, &directory.list_files().unwrap(), &manifest).unwrap();
    test(&disk, LogScanner::new(&segments, 0x5a17_5a17, segments.end()));
}

#[test]
fn frame_search_reports_garbage_end_within_one_page() {
    const LEN: u64 = 1 << 14;
    for garbage_end in [102, 4096, 4197, 4200, 9000, LEN] {
        let mut log = vec![0; LEN as usize];
        log[garbage_end as usize - 2..][..2].fill(0xEE);
        run_with_scanner(log, |_, mut scanner| {
            let actual = scanner.search_frame(100, LEN).unwrap().dirty_end;
            let expected_range = garbage_end..=LEN.min(garbage_end + 4096);
            assert!(
                expected_range.contains(&actual),
                "dirty_end is {actual} for garbage_end {garbage_end}"
            );
        });
    }
}

#[test]
fn frame_search_finds_tag_across_block_boundary() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, StoreOptions::default()).unwrap();
    put_and_sync(&store, &[0; 5000]);
    let second_position = store.end_position().0;
    put_and_sync(&store, b"m2");
    let log = &store.log;
    for from in second_position - 4100..second_position - 4090 {
        let mut scanner = LogScanner::new(&log.segments, log.salt, log.end());
        let actual = scanner.search_frame(from, log.end()).unwrap().header;
        assert_eq!(actual.map(|header| header.layout.start), Some(second_position));
    }
}

#[test]
fn scanner_reads_nearby_bytes_once() {
    run_with_scanner(vec![1; 4096], |disk, mut scanner| {
        let (before, _) = disk.get_read_counts();
        for (position, len) in [(0, 24), (0, 100), (4000, 96)] {
            assert_eq!(scanner.read_bytes(position, len).unwrap().len() as u64, len);
        }
        assert_eq!(disk.get_read_counts().0, before + 1);
    });
}
