//! Torn tails, flipped bits and missing files, for opening, verification and salvage.

use super::model::{
    StoreContents, StoreModel, TINY_SEGMENTS, get_payload_texts, open_store, open_without_payloads,
    put_and_sync, put_entry, read_contents, remove_entry, run_maintenance,
};
use crate::error::StoreError;
use crate::store::recovery::verify::verify_disk;
use crate::store::{SimulatedDisk, StoreReport, salvage_disk};
use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) const FIRST_SEGMENT: &str = "0000000000000000.journal";
pub(super) const MANIFEST_FILE: &str = "nookmq.manifest";

pub(super) fn clone_with_changes(
    disk: &SimulatedDisk,
    change: impl FnOnce(&mut BTreeMap<String, Vec<u8>>),
) -> SimulatedDisk {
    let mut files = disk.snapshot_files();
    change(&mut files);
    SimulatedDisk::with_files(files)
}

pub(super) fn clone_with_bit_flip(
    disk: &SimulatedDisk,
    name: &str,
    offset: usize,
) -> SimulatedDisk {
    clone_with_changes(disk, |files| files.get_mut(name).unwrap()[offset] ^= 1 << (offset % 8))
}

pub(super) fn run_verify(disk: &SimulatedDisk) -> StoreReport {
    verify_disk(Arc::new(disk.clone()), &mut |_| {}).unwrap()
}

pub(super) fn run_salvage(disk: &SimulatedDisk) -> (StoreReport, StoreContents) {
    let (before, to) = (disk.snapshot_files(), SimulatedDisk::new());
    let report = salvage_disk(Arc::new(disk.clone()), Arc::new(to.clone()), &mut |_| {}).unwrap();
    assert_eq!(disk.snapshot_files(), before);
    let (_, contents) = open_store(&to.clone_after_power_loss(0), TINY_SEGMENTS).unwrap();
    assert_eq!(report.entries, contents.len() as u64);
    (report, contents)
}

/// Creates a closed store with 40 entries, in segments with and without summaries.
pub(super) fn create_store_with_40_entries() -> (SimulatedDisk, StoreContents) {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    for number in 0..40 {
        put_and_sync(
            &store,
            format!("message {number:02} of forty, with a longer body").as_bytes(),
        );
        if number == 20 {
            run_maintenance(&store);
        }
    }
    drop(store);
    let (_, contents) = open_store(&disk, TINY_SEGMENTS).unwrap();
    (disk, contents)
}

#[test]
fn tail_truncated_at_any_byte_is_recovered() {
    let disk = SimulatedDisk::new();
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    put_and_sync(&store, b"m1");
    put_and_sync(&store, b"m2");
    let start = store.end_position().0 as usize;
    put_entry(&store, b"m3");
    store.write_up_to(store.end_position()).unwrap();
    let end = store.end_position().0 as usize;
    for (offset, filler) in (start..end).flat_map(|offset| [(offset, 0), (offset, 0xEE)]) {
        let torn = clone_with_changes(&disk, |files| {
            files.get_mut(FIRST_SEGMENT).unwrap()[offset..].fill(filler)
        });
        assert!(run_verify(&torn).is_sound());
        let (store, contents) = open_store(&torn, TINY_SEGMENTS).unwrap();
        assert_eq!(get_payload_texts(&contents), ["m1", "m2"]);
        put_and_sync(&store, b"m4");
        assert_eq!(
            get_payload_texts(&read_contents(&torn.clone_after_power_loss(0), TINY_SEGMENTS)),
            ["m1", "m2", "m4"]
        );
    }
}

/// Flips one bit of each byte. The store must return an error or contain one of `allowed`.
fn assert_bit_flips_are_detected(disk: &SimulatedDisk, allowed: &[StoreContents]) {
    let mut error_count = 0;
    for (name, bytes) in disk.snapshot_files() {
        let is_padding = |offset: &usize| name == MANIFEST_FILE && (100..4000).contains(offset);
        for offset in (0..bytes.len()).filter(|offset| !is_padding(offset)) {
            let corrupt_disk = clone_with_bit_flip(disk, &name, offset);
            let (before, report) = (corrupt_disk.snapshot_files(), run_verify(&corrupt_disk));
            match open_store(&corrupt_disk, TINY_SEGMENTS) {
                Ok((_, recovered)) => assert!(
                    allowed.contains(&recovered),
                    "undetected corruption at {name}:{offset}"
                ),
                Err(error) => {
                    error_count += 1;
                    assert!(error.to_string().contains(".journal"), "{error}");
                    assert!(
                        error.is_damage() || corrupt_disk.snapshot_files() == before,
                        "opening modified the files before it failed with: {error}"
                    );
                    assert!(!report.is_sound(), "verification did not report: {error}");
                }
            }
        }
    }
    assert!(error_count > 100);
}

/// Creates a compacted store, and returns its contents before and after its last sync.
fn create_compacted_store(is_closed: bool) -> (SimulatedDisk, [StoreContents; 2]) {
    let (disk, mut model, mut rng) =
        (SimulatedDisk::new(), StoreModel::new(), fastrand::Rng::with_seed(4));
    let (store, _) = open_store(&disk, TINY_SEGMENTS).unwrap();
    let mut before_last = StoreContents::new();
    for index in 0..50 {
        before_last = model.get_latest_contents().clone();
        store.sync_up_to(model.append_random_frame(&store, &mut rng).unwrap()).unwrap();
        if index == 40 {
            run_maintenance(&store);
        }
    }
    if !is_closed {
        store.simulate_crash();
    }
    (disk, [before_last, model.get_latest_contents().clone()])
}

#[test]
fn bit_flip_in_closed_store_is_detected_or_harmless() {
    let (disk, [_, latest]) = create_compacted_store(true);
    assert_bit_flips_are_detected(&disk, &[latest]);
}

#[test]
fn undetected_bit_flip_after_crash_loses_at_most_last_sync() {
    let (disk, allowed) = create_compacted_store(false);
    assert_bit_flips_are_detected(&disk, &allowed);
}

#[test]
fn missing_or_truncated_file_is_reported_if_required() {
    let (disk, expected) = create_store_with_40_entries();
    for (name, bytes) in disk.snapshot_files() {
        let truncate_file =
            |len| clone_with_changes(&disk, |files| files.get_mut(&name).unwrap().truncate(len));
        let missing = clone_with_changes(&disk, |files| drop(files.remove(&name)));
        let is_regenerated = name.ends_with(".summary") || name.ends_with(".ballast");
        let is_needed = !is_regenerated && bytes.iter().any(|&byte| byte != 0);
        for corrupt_disk in [missing, truncate_file(0), truncate_file(50)] {
            let (before, report) = (corrupt_disk.snapshot_files(), run_verify(&corrupt_disk));
            assert_eq!(report.is_sound(), !is_needed, "{name}: {report:?}");
            match open_store(&corrupt_disk, TINY_SEGMENTS) {
                Ok((_, recovered)) => assert!(!is_needed && recovered == expected, "{name}"),
                Err(error) => {
                    assert!(is_needed && error.to_string().contains(&name), "{name}: {error}");
                    assert!(report.problems[0].to_string().contains(&name));
                    assert_eq!(corrupt_disk.snapshot_files(), before);
                }
            }
        }
    }
}

#[test]
fn newer_format_is_reported_with_version() {
    let (disk, _) = create_store_with_40_entries();
    let newer = clone_with_changes(&disk, |files| {
        let copy = &mut files.get_mut(MANIFEST_FILE).unwrap()[..80];
        copy[8] = 3;
        let checksum = crc32fast::hash(&[&copy[..12], &copy[16..]].concat());
        copy[12..16].copy_from_slice(&checksum.to_le_bytes());
    });
    let error = open_store(&newer, TINY_SEGMENTS).err().unwrap();
    assert!(matches!(error, StoreError::NewerFormat { found: 3, supported: 2, .. }), "{error}");
}

#[test]
fn corrupt_body_is_reported_after_compaction_and_quarantined() {
    // Offsets in the first body's length field and in its payload.
    for offset in [31, 40] {
        let (disk, expected) = create_store_with_40_entries();
        let disk = clone_with_bit_flip(&disk, FIRST_SEGMENT, offset);
        let ids: Vec<_> = expected.keys().copied().collect();
        let (store, _) = open_without_payloads(&disk, TINY_SEGMENTS).unwrap();
        let error = store.read_payload(ids[0], |_, _| ()).unwrap_err();
        assert!(matches!(error, StoreError::DamagedBody { offset: 24, .. }), "{error}");
        ids[2..].iter().for_each(|&id| remove_entry(&store, id));
        run_maintenance(&store);
        assert!(!disk.snapshot_files().contains_key(FIRST_SEGMENT));
        assert!(store.read_payload(ids[0], |_, _| ()).unwrap_err().is_damage());
        store.quarantine_entry(ids[0]);
        drop(store);
        assert_eq!(read_contents(&disk, TINY_SEGMENTS).into_keys().collect::<Vec<_>>(), [ids[1]]);
        assert!(disk.snapshot_files()["0000000000000001.damaged"].ends_with(b"a longer body"));
        assert_eq!(run_verify(&disk).set_aside.len(), 1);
        assert_eq!(run_salvage(&disk).0.set_aside.len(), 1);
    }
}

#[test]
fn salvage_of_valid_store_copies_all_entries() {
    let (disk, [_, latest]) = create_compacted_store(false);
    let (report, contents) = run_salvage(&disk);
    assert!(report.is_sound());
    assert_eq!((run_verify(&disk).entries, contents), (latest.len() as u64, latest));
}

#[test]
fn salvage_after_bit_flip_omits_and_reports_one_entry() {
    let (disk, expected) = create_store_with_40_entries();
    for (name, bytes) in disk.snapshot_files().iter().filter(|(name, _)| name.ends_with(".journal"))
    {
        for offset in (0..bytes.len()).step_by(11) {
            let (report, recovered) = run_salvage(&clone_with_bit_flip(&disk, name, offset));
            assert!(recovered.iter().all(|(id, entry)| expected[id] == *entry));
            assert!(recovered.len() >= 39);
            assert_eq!(report.problems.len(), 40 - recovered.len(), "{name}:{offset} {report:?}");
        }
    }
}

#[test]
fn salvage_continues_after_missing_file() {
    let (disk, expected) = create_store_with_40_entries();
    for name in disk.snapshot_files().into_keys() {
        let (report, recovered) =
            run_salvage(&clone_with_changes(&disk, |files| drop(files.remove(&name))));
        assert!(recovered.iter().all(|(id, entry)| expected[id] == *entry));
        assert!(recovered.len() >= if name.ends_with(".journal") { 32 } else { 40 }, "{name}");
        assert!(recovered.len() == 40 || report.problems[0].to_string().contains(&name));
    }
}

#[test]
fn salvage_with_unexpected_segment_past_log_end_completes() {
    let (disk, expected) = create_store_with_40_entries();
    let corrupt_disk = clone_with_changes(&disk, |files| {
        files.remove(MANIFEST_FILE);
        files.insert("0000ffffffff0000.journal".into(), vec![1; 512]);
    });
    assert_eq!(run_salvage(&corrupt_disk).1, expected);
}

#[test]
fn interrupted_salvage_is_rejected_on_open() {
    let (disk, expected) = create_store_with_40_entries();
    for operation_index in 0.. {
        let to = SimulatedDisk::new();
        to.inject_power_loss_at(operation_index);
        let result = salvage_disk(Arc::new(disk.clone()), Arc::new(to.clone()), &mut |_| {});
        let disk_after_loss = to.clone_after_power_loss(operation_index);
        let is_untouched = disk_after_loss.snapshot_files().is_empty();
        match open_store(&disk_after_loss, TINY_SEGMENTS) {
            Ok((_, recovered)) => assert!(recovered == expected || is_untouched),
            Err(error) => {
                assert!(matches!(error, StoreError::UnfinishedSalvage { .. }) && result.is_err())
            }
        }
        if result.is_ok() {
            break;
        }
    }
}
