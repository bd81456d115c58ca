//! Corruption, deletion and ownership of a store's files.

use crate::common::{TestResult, create_queue, create_session, wait_until};
use nookmq::{AckMode, Broker, Message, verify_store};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

const FIRST_SEGMENT: &str = "0000000000000000.journal";

fn send_text(broker: &Broker, text: &str) -> nookmq::Result<()> {
    create_session(broker, AckMode::Auto).send(create_queue("q"), Message::text(text))?;
    Ok(())
}

/// Returns the name and the content of each file, except a file that the store has just removed.
fn read_files(directory: &Path) -> BTreeMap<String, Vec<u8>> {
    let files = fs::read_dir(directory).unwrap().map(Result::unwrap);
    files
        .filter_map(|file| {
            Some((file.file_name().into_string().ok()?, fs::read(file.path()).ok()?))
        })
        .collect()
}

/// Copies an open store as a crash would leave it, and flips one bit of the last `text` in it.
fn copy_with_bit_flip(directory: &Path, text: &str) -> tempfile::TempDir {
    let (copy, mut files) = (tempfile::tempdir().unwrap(), read_files(directory));
    let segment = files.get_mut(FIRST_SEGMENT).unwrap();
    let offset = segment.windows(text.len()).rposition(|bytes| bytes == text.as_bytes()).unwrap();
    segment[offset] ^= 1;
    for (name, bytes) in files {
        fs::write(copy.path().join(name), bytes).unwrap();
    }
    copy
}

fn get_depth(broker: &Broker) -> u64 {
    broker.queue_stats(create_queue("q")).unwrap().depth()
}

#[test]
fn corruption_in_last_commit_of_idle_store_is_reported_after_crash() -> TestResult {
    let directory = tempfile::tempdir()?;
    let broker = Broker::open(directory.path())?;
    send_text(&broker, "first")?;
    let session = create_session(&broker, AckMode::Transacted);
    for _ in 0..100 {
        session.send(create_queue("q"), Message::text("committed"))?;
    }
    session.commit()?;
    let create_copy = || copy_with_bit_flip(directory.path(), "committed");
    wait_until(|| !verify_store(create_copy(), |_| {}).unwrap().is_sound());
    assert_eq!(get_depth(&Broker::open(create_copy().path())?), 101);
    Ok(())
}

#[test]
fn truncated_tail_is_saved_in_file() -> TestResult {
    let (directory, crashed) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let broker = Broker::open(directory.path())?;
    send_text(&broker, "first")?;
    let manifest = fs::read(directory.path().join("nookmq.manifest"))?;
    send_text(&broker, "torn prefix, intact suffix")?;
    for (name, bytes) in read_files(copy_with_bit_flip(directory.path(), "torn").path()) {
        fs::write(crashed.path().join(name), bytes)?;
    }
    // The earlier manifest does not record the last sync, however long this test has taken.
    fs::write(crashed.path().join("nookmq.manifest"), manifest)?;
    assert_eq!(get_depth(&Broker::open(crashed.path())?), 1);
    let files = read_files(crashed.path());
    let (_, tail) =
        files.iter().find(|(name, _)| name.ends_with(".truncated")).ok_or("no file was saved")?;
    assert!(String::from_utf8_lossy(tail).contains("intact suffix"));
    Ok(())
}

#[cfg(unix)]
#[test]
fn send_to_deleted_store_fails() -> TestResult {
    let parent = tempfile::tempdir()?;
    let directory = parent.path().join("store");
    let broker = Broker::open(&directory)?;
    send_text(&broker, "first")?;
    // Maintenance may create a file during the removal.
    wait_until(|| fs::remove_dir_all(&directory).is_ok());
    let error = send_text(&broker, "second").unwrap_err();
    assert!(error.to_string().contains("deleted"), "{error}");
    assert!(broker.close().is_err());
    Ok(())
}

#[cfg(unix)]
#[test]
fn renamed_store_does_not_modify_new_store_at_its_path() -> TestResult {
    let parent = tempfile::tempdir()?;
    let (directory, renamed) = (parent.path().join("store"), parent.path().join("renamed"));
    let open_broker = |path| Broker::builder().segment_size(1024).open(path);
    let first_broker = open_broker(&directory)?;
    fs::rename(&directory, &renamed)?;
    let second_broker = open_broker(&directory)?;
    send_text(&second_broker, "second store")?;
    second_broker.close()?;
    let expected_files = read_files(&directory);
    for _ in 0..50 {
        send_text(&first_broker, "first store")?;
    }
    first_broker.close()?;
    assert!(read_files(&directory) == expected_files);
    assert_eq!(get_depth(&open_broker(&renamed)?), 50);
    Ok(())
}

#[cfg(unix)]
#[test]
fn files_created_by_root_get_owner_of_store() -> TestResult {
    use std::os::unix::fs::{MetadataExt, chown};
    let parent = tempfile::tempdir()?;
    let (directory, salvaged) = (parent.path().join("store"), parent.path().join("salvaged"));
    Broker::open(&directory)?.close()?;
    fs::remove_file(directory.join("nookmq.lock"))?;
    // Only root can give files away. Any other user verifies that the owner stays the same.
    let metadata = fs::metadata(&directory)?;
    let expected_owner =
        if metadata.uid() == 0 { (54_321, 54_322) } else { (metadata.uid(), metadata.gid()) };
    let list_paths = |directory: &Path| -> Vec<_> {
        let files = fs::read_dir(directory).unwrap().map(|file| file.unwrap().path());
        files.chain([directory.to_owned()]).collect()
    };
    for path in list_paths(&directory) {
        chown(path, Some(expected_owner.0), Some(expected_owner.1))?;
    }
    let broker = Broker::builder().segment_size(1024).open_for_maintenance(&directory)?;
    send_text(&broker, &"x".repeat(200_000))?;
    broker.close()?;
    nookmq::salvage_store(&directory, &salvaged, |_| {})?;
    for path in [list_paths(&directory), list_paths(&salvaged)].concat() {
        let metadata = fs::metadata(&path)?;
        assert_eq!((metadata.uid(), metadata.gid()), expected_owner, "{path:?}");
    }
    Ok(())
}

#[cfg(all(feature = "cli", unix))]
#[test]
fn read_only_commands_do_not_modify_crashed_format_1_store() -> TestResult {
    let (store, output) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-1-crashed");
    let mut expected_files = read_files(&fixture);
    expected_files.remove("nookmq.lock");
    for (name, bytes) in &expected_files {
        fs::write(store.path().join(name), bytes)?;
    }
    let commands = [
        ("list", None),
        ("browse", Some("kinds")),
        ("export", Some("export.jsonl")),
        ("verify", None),
    ];
    for (name, argument) in commands {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_nookmq"));
        let result =
            command.current_dir(&output).arg(name).arg(store.path()).args(argument).output()?;
        assert!(result.status.success(), "{name}: {result:?}");
        assert!(read_files(store.path()) == expected_files, "{name} modified the store");
    }
    Ok(())
}

/// A write through a mapping raises `SIGBUS` where a system call would return an error.
#[cfg(target_os = "linux")]
#[test]
fn consecutive_deliveries_map_no_store_file() -> TestResult {
    let directory = tempfile::tempdir()?;
    let broker = Broker::open(directory.path())?;
    let session = create_session(&broker, AckMode::Transacted);
    for _ in 0..100 {
        session.send(create_queue("q"), Message::text("message"))?;
    }
    session.commit()?;
    let consumer = session.create_consumer(create_queue("q"))?;
    for _ in 0..100 {
        consumer.receive()?;
    }
    assert!(!fs::read_to_string("/proc/self/maps")?.contains(directory.path().to_str().unwrap()));
    Ok(())
}
