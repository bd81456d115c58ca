//! Helpers shared by the test targets.
#![allow(dead_code, unused_imports, unused_macros, reason = "each test target uses a subset")]

mod broker_fixture;

use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

pub use broker_fixture::*;
use nookmq::{AckMode, Broker, ConnectionFactory, Queue, Session};

pub type TestResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The timeout for an event that must occur. Only a failing test reaches it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MILLISECOND: Duration = Duration::from_millis(1);

pub fn create_session(broker: &Broker, mode: AckMode) -> Session {
    ConnectionFactory::new(broker).create_session(mode).unwrap()
}

pub fn create_queue(name: &str) -> Queue {
    Queue::new(name).unwrap()
}

/// Whether `NOOKMQ_FULL_SIZE` requests the large test cases unscaled.
pub fn is_full_size() -> bool {
    env::var_os("NOOKMQ_FULL_SIZE").is_some()
}

/// Returns the total size in bytes of the files in `directory`.
pub fn get_directory_size(directory: &Path) -> u64 {
    // The store may delete a file between `read_dir` and `metadata`.
    fs::read_dir(directory)
        .unwrap()
        .filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()))
        .sum()
}

/// Polls `check` until it succeeds, and panics with its last error after `timeout`.
#[track_caller]
pub fn wait_until_ok(timeout: Duration, mut check: impl FnMut() -> Result<(), String>) {
    let deadline = Instant::now() + timeout;
    while let Err(error) = check() {
        assert!(Instant::now() < deadline, "timed out after {timeout:?}: {error}");
        thread::sleep(MILLISECOND);
    }
}

/// Polls `condition` until it is true, and panics after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    wait_until_ok(TEST_TIMEOUT, || {
        if condition() { Ok(()) } else { Err("the condition is false".into()) }
    });
}

#[track_caller]
pub fn receive_with_timeout<T>(receiver: &Receiver<T>) -> T {
    receiver.recv_timeout(TEST_TIMEOUT).expect("no value was received within TEST_TIMEOUT")
}
