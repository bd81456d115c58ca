//! A process that has run out of file descriptors.

use super::model::{
    TINY_SEGMENTS, open_store, put_and_sync, put_entry, read_contents, run_maintenance,
};
use crate::store::SimulatedDisk;

#[test]
fn log_adds_segments_when_descriptors_are_exhausted() {
    // Maintenance may or may not have preallocated the next segment.
    for is_maintained in [false, true] {
        let disk = SimulatedDisk::new();
        let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
        if is_maintained {
            run_maintenance(&store);
        }
        disk.exhaust_descriptors();
        let first = put_and_sync(&store, b"first");
        for _ in 0..100 {
            put_and_sync(&store, &[1; 100]);
            run_maintenance(&store);
        }
        assert_eq!(store.read_payload(first, |payload, _| payload.len()).unwrap(), Some(5));
        assert_eq!(read_contents(&disk.clone_after_power_loss(0), TINY_SEGMENTS).len(), 101);
        store.close().unwrap();
    }
}

#[test]
fn write_retries_while_open_fails_with_emfile() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    disk.inject_open_failures(10);
    put_and_sync(&store, &[1; 1000]);
    assert_eq!(read_contents(&disk.clone_after_power_loss(0), TINY_SEGMENTS).len(), 1);
}

#[test]
fn write_without_descriptor_times_out_and_stops_store() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    put_and_sync(&store, b"first");
    disk.inject_open_failures(u32::MAX);
    put_entry(&store, &[1; 1000]);
    let error = store.sync_up_to(store.end_position()).unwrap_err();
    assert!(error.to_string().contains("open files"), "{error}");
    assert!(store.get_failure().is_some());
    assert_eq!(read_contents(&disk.clone_after_crash(), TINY_SEGMENTS).len(), 1);
}

#[test]
fn descriptor_reserve_refills_when_descriptors_are_available() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    // Each iteration closes one reserved descriptor.
    for _ in 0..10 {
        disk.inject_open_failures(1);
        put_entry(&store, &[1; 600]);
        store.write_up_to(store.end_position()).unwrap();
    }
    disk.exhaust_descriptors();
    put_and_sync(&store, &[1; 600]);
}
