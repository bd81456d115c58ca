//! The migration from format 1, optional fields, and opening without writes.

use super::corruption::{MANIFEST_FILE, clone_with_changes, create_store_with_40_entries};
use super::model::{
    StoreModel, TINY_SEGMENTS, move_entry, open_store, read_bodies, read_contents, run_maintenance,
};
use crate::store::format::record::{Record, RecordReader};
use crate::store::{CopyOnWriteDisk, SimulatedDisk, Store};
use std::fs;
use std::path::Path;
use std::sync::Arc;

fn load_fixture(name: &str) -> SimulatedDisk {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
    let files = fs::read_dir(directory).unwrap().map(Result::unwrap);
    SimulatedDisk::with_files(
        files.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())),
    )
}

/// Returns the format version in each copy of the manifest.
fn get_manifest_formats(disk: &SimulatedDisk) -> [u8; 2] {
    let manifest = &disk.snapshot_files()[MANIFEST_FILE];
    [manifest[8], manifest[4096 + 8]]
}

#[test]
fn power_loss_at_any_operation_of_migration_preserves_format_1_store() {
    for name in ["store-1", "store-1-closed", "store-1-crashed"] {
        assert_eq!(get_manifest_formats(&load_fixture(name)), [1, 1]);
        let before_move = read_contents(&load_fixture(name), TINY_SEGMENTS);
        let (&source_id, source) = before_move.last_key_value().unwrap();
        assert!(before_move.len() > 15);
        for operation_index in 0.. {
            let disk = load_fixture(name);
            disk.inject_power_loss_at(operation_index);
            let result = open_store(&disk, TINY_SEGMENTS).and_then(|(store, _)| {
                assert_eq!(get_manifest_formats(&disk.clone_after_power_loss(0)), [2, 2]);
                move_entry(&store, source_id, source.owner);
                run_maintenance(&store);
                store.close()
            });
            for loss_seed in 0..8 {
                let disk = disk.clone_after_power_loss(loss_seed * (operation_index + 1));
                let mut contents = read_contents(&disk, TINY_SEGMENTS);
                let (id, entry) = contents.pop_last().unwrap();
                assert!(
                    contents.iter().eq(before_move.range(..source_id)),
                    "{name}, operation {operation_index}"
                );
                assert_eq!(entry.payload, source.payload);
                assert!(id > source_id || (result.is_err() && entry == *source));
            }
            if result.is_ok() {
                break;
            }
        }
    }
}

#[test]
fn optional_fields_of_manifest_and_summary_are_ignored() {
    let (disk, expected) = create_store_with_40_entries();
    let fields = [9, 3, 1, 2, 3];
    let extended_disk = clone_with_changes(&disk, |files| {
        for (name, bytes) in files {
            if name.ends_with(".summary") {
                bytes.extend(fields);
                let checksum = crc32fast::hash(&bytes[4..]);
                bytes[..4].copy_from_slice(&checksum.to_le_bytes());
            } else if name == MANIFEST_FILE {
                bytes[80..85].copy_from_slice(&fields);
                bytes.extend(fields);
            }
        }
    });
    let [(original_store, _), (store, contents)] =
        [disk, extended_disk].map(|disk| open_store(&disk, TINY_SEGMENTS).unwrap());
    assert_eq!(contents, expected);
    let get_summarized_end = |store: &Store| store.log.tail.lock().space.get_summarized_end();
    assert_eq!(get_summarized_end(&store), get_summarized_end(&original_store));
}

#[test]
fn optional_record_and_field_are_skipped_and_unknown_required_record_is_malformed() {
    let optional_record = [200, 2, 0xff, 0xff];
    let retry_state_with_field = [5, 7, 1, 2, 3, 4, 9, 1, 0];
    let records = [&optional_record[..], &retry_state_with_field].concat();
    let mut delays = Vec::new();
    assert!(RecordReader::new(&records, 24..24).for_each(|record| {
        if let Record::DeliveryState(1, state) = record {
            delays.push(state.retry_delay_millis);
        }
    }));
    assert_eq!(delays, [4]);
    assert!(!RecordReader::new(&[100, 0], 24..24).for_each(|_| {}));
}

#[test]
fn copy_on_write_disk_recovers_crashed_store_without_operations_on_base() {
    let mut disks = vec![load_fixture("store-1-crashed")];
    for seed in 1..40 {
        let disk = SimulatedDisk::new();
        StoreModel::new().run_workload(&disk, seed, 60).unwrap();
        disks.push(disk.clone_after_power_loss(seed));
    }
    for disk in disks {
        let expected = read_contents(&disk.clone_after_crash(), TINY_SEGMENTS);
        let mut ids = Vec::new();
        let overlay = Arc::new(CopyOnWriteDisk::new(disk.clone()));
        let store = Store::open(overlay, TINY_SEGMENTS, |entry| ids.push(entry.id)).unwrap();
        assert!(expected.keys().eq(&ids));
        for (id, entry) in expected {
            assert_eq!(
                read_bodies(&store, id).unwrap(),
                Some((entry.payload.clone(), entry.annotation))
            );
            let moved_id = move_entry(&store, id, 1);
            assert_eq!(read_bodies(&store, moved_id).unwrap().unwrap().0, entry.payload);
        }
        store.close().unwrap();
        assert_eq!(disk.operation_count(), 0);
    }
}
