//! Behaviour that requires the operating system's file system.

use super::model::{TINY_SEGMENTS, put_and_sync};
use crate::error::StoreError;
use crate::store::io::directory::StoreDirectory;
use crate::store::space::reserve::{ReserveTarget, SpaceReserve};
use crate::store::{Disk, OsDisk, Store, salvage_store, verify_store};
use crate::{Broker, Error};
use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

fn open_store(directory: &Path) -> Result<Store, StoreError> {
    Store::open(Arc::new(OsDisk::new(directory)), TINY_SEGMENTS, |_| {})
}

#[test]
fn open_store_holds_exclusive_lock() {
    let temp_directory = tempfile::tempdir().unwrap();
    let store = open_store(temp_directory.path()).unwrap();
    assert!(matches!(open_store(temp_directory.path()), Err(StoreError::Locked { .. })));
    assert!(matches!(verify_store(temp_directory.path(), |_| {}), Err(StoreError::Locked { .. })));
    store.simulate_crash();
    open_store(temp_directory.path()).unwrap();
}

#[test]
fn read_only_lock_is_shared_and_blocks_open() {
    let temp_directory = tempfile::tempdir().unwrap();
    open_store(temp_directory.path()).unwrap().simulate_crash();
    let shared_lock = OsDisk::read_only(temp_directory.path()).lock("nookmq.lock").unwrap();
    assert!(shared_lock.is_some());
    assert!(verify_store(temp_directory.path(), |_| {}).unwrap().is_sound());
    assert!(matches!(open_store(temp_directory.path()), Err(StoreError::Locked { .. })));
}

#[test]
fn store_stays_locked_after_lock_file_is_deleted() {
    let temp_directory = tempfile::tempdir().unwrap();
    let _store = open_store(temp_directory.path()).unwrap();
    let deleted = fs::remove_file(temp_directory.path().join("nookmq.lock"));
    assert_eq!(deleted.is_ok(), cfg!(unix));
    assert!(matches!(verify_store(temp_directory.path(), |_| {}), Err(StoreError::Locked { .. })));
    assert!(matches!(open_store(temp_directory.path()), Err(StoreError::Locked { .. })));
}

#[test]
fn space_reserve_is_incompressible() {
    let temp_directory = tempfile::tempdir().unwrap();
    let directory = StoreDirectory(Arc::new(OsDisk::new(temp_directory.path())));
    let space_reserve = SpaceReserve::open(&directory, &directory.list_files().unwrap()).unwrap();
    for file_len in [4096, 1 << 17] {
        let target = ReserveTarget { file_len, min_len: file_len, max_len: u64::MAX };
        assert!(space_reserve.resize_to(target).unwrap());
    }
    let bytes = fs::read(temp_directory.path().join("nookmq.ballast")).unwrap();
    let unique_chunks: HashSet<_> = bytes.chunks(8).collect();
    assert_eq!(unique_chunks.len(), (1 << 17) / 8);
}

#[test]
fn directory_with_unknown_files_is_rejected_and_unmodified() {
    let temp_directory = tempfile::tempdir().unwrap();
    assert!(matches!(
        verify_store(temp_directory.path(), |_| {}),
        Err(StoreError::NotAStore { .. })
    ));
    let unknown_file = temp_directory.path().join("notes.txt");
    fs::write(&unknown_file, "unrelated content").unwrap();
    assert!(matches!(open_store(temp_directory.path()), Err(StoreError::NotAStore { .. })));
    assert!(open_store(&unknown_file).err().unwrap().to_string().contains("notes.txt"));
    assert_eq!(fs::read_dir(temp_directory.path()).unwrap().count(), 1);
}

#[test]
fn small_writes_match_expected_content() {
    let temp_directory = tempfile::tempdir().unwrap();
    let file = OsDisk::new(temp_directory.path()).create("file").unwrap();
    let (mut rng, mut expected) = (fastrand::Rng::with_seed(1), Vec::new());
    // The writes cross pages and the end of the file.
    file.set_len(600_001).unwrap();
    while expected.len() < 650_000 {
        let bytes = vec![rng.u8(1..); rng.usize(1..300)];
        file.write_at(expected.len() as u64, &bytes).unwrap();
        expected.extend(bytes);
        if rng.u16(..300) == 0 {
            file.sync().unwrap();
        }
    }
    assert!(fs::read(temp_directory.path().join("file")).unwrap() == expected);
}

#[test]
fn directory_with_only_system_files_counts_as_empty() {
    let temp_directory = tempfile::tempdir().unwrap();
    fs::create_dir(temp_directory.path().join("lost+found")).unwrap();
    fs::write(temp_directory.path().join(".DS_Store"), "").unwrap();
    open_store(temp_directory.path()).unwrap();
}

#[cfg(unix)]
#[test]
fn directory_and_files_have_owner_only_permissions() {
    use std::os::unix::fs::PermissionsExt;
    let temp_directory = tempfile::tempdir().unwrap();
    let directory = temp_directory.path().join("new/store");
    put_and_sync(&open_store(&directory).unwrap(), b"secret");
    let files = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path());
    for path in files.chain([directory.clone()]) {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn salvage_reports_progress_and_rejects_nonempty_target() {
    let temp_directory = tempfile::tempdir().unwrap();
    let (from, to) = (temp_directory.path().join("from"), temp_directory.path().join("to"));
    put_and_sync(&open_store(&from).unwrap(), &[1; 5000]);
    let mut last_progress = None;
    assert_eq!(
        salvage_store(&from, &to, |progress| last_progress = Some(progress)).unwrap().entries,
        1
    );
    assert!(
        last_progress
            .is_some_and(|progress| progress.done == progress.total && progress.total >= 5000)
    );
    assert_eq!(verify_store(&to, |_| {}).unwrap().entries, 1);
    for nonempty_directory in [&to, &from] {
        assert!(matches!(
            salvage_store(&from, nonempty_directory, |_| {}),
            Err(StoreError::NotEmpty { .. })
        ));
    }
}

#[test]
fn open_for_maintenance_rejects_non_store_and_creates_no_files() {
    let temp_directory = tempfile::tempdir().unwrap();
    let [missing, empty, file] =
        ["missing", "empty", "file"].map(|name| temp_directory.path().join(name));
    fs::create_dir(&empty).unwrap();
    fs::write(&file, "").unwrap();
    for path in [&missing, &empty, &file] {
        let error = Broker::builder().open_for_maintenance(path).unwrap_err();
        assert!(matches!(error, Error::Store(StoreError::NotAStore { .. })), "{error}");
    }
    assert!(!missing.exists() && fs::read_dir(empty).unwrap().count() == 0);
}

#[cfg(unix)]
#[test]
fn unlistable_directory_returns_io_error() {
    let temp_directory = tempfile::tempdir().unwrap();
    let link = temp_directory.path().join("link");
    std::os::unix::fs::symlink(&link, &link).unwrap();
    let error = verify_store(&link, |_| {}).unwrap_err();
    assert!(matches!(error, StoreError::Io { action: "list", .. }), "{error}");
}
