//! Runs a test in two phases, with and without a restart between them.

use std::io::ErrorKind;
use std::path::Path;
use std::{fs, thread};

use nookmq::{AckMode, Broker, BrokerSettings, ManualClock, Policy};
use tempfile::TempDir;

use crate::common::*;

#[derive(Clone, Copy, Debug)]
pub enum Shutdown {
    Close,
    Crash,
}

pub const SHUTDOWNS: [Shutdown; 2] = [Shutdown::Close, Shutdown::Crash];

/// Copies the files of an open store, which is what a crash of its process would leave.
pub fn copy_store(directory: &Path) -> TestResult<TempDir> {
    let copy = tempfile::tempdir()?;
    let mut names: Vec<_> =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect::<TestResult<_>>()?;
    // The manifest must not describe a later state than the segments have.
    names.sort_by_key(|name| name != "nookmq.manifest");
    for name in names.iter().filter(|name| *name != "nookmq.lock") {
        match fs::copy(directory.join(name), copy.path().join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            result => _ = result?,
        }
    }
    Ok(copy)
}

/// A [`BrokerFixture`] on disk that can be restarted.
pub struct RestartFixture {
    pub fixture: BrokerFixture,
    pub directory: TempDir,
    settings: BrokerSettings,
}

impl RestartFixture {
    pub fn new(settings: BrokerSettings) -> TestResult<Self> {
        Self::open_store(settings, ManualClock::new(), tempfile::tempdir()?)
    }

    fn open_store(
        settings: BrokerSettings,
        clock: ManualClock,
        directory: TempDir,
    ) -> TestResult<Self> {
        let broker = settings.clone().clock(&clock).open(directory.path())?;
        Ok(Self { fixture: BrokerFixture::new(broker, clock)?, directory, settings })
    }

    pub fn restart_broker(self, shutdown: Shutdown) -> TestResult<Self> {
        self.restart_with_downtime(shutdown, |_| ())
    }

    /// Calls `change_clock` while no broker is open.
    pub fn restart_with_downtime(
        self,
        shutdown: Shutdown,
        change_clock: impl FnOnce(&ManualClock),
    ) -> TestResult<Self> {
        let crashed_copy = match shutdown {
            Shutdown::Close => None,
            Shutdown::Crash => Some(copy_store(self.directory.path())?),
        };
        self.fixture.broker.close()?;
        change_clock(&self.fixture.clock);
        let directory = crashed_copy.unwrap_or(self.directory);
        Self::open_store(self.settings, self.fixture.clock, directory)
    }
}

/// Applies `policy` to the queue `work`.
pub fn create_settings(policy: Policy) -> BrokerSettings {
    Broker::builder().policy("work", policy)
}

/// Runs `prepare` and then `verify` on every backend, and on disk with each [`Shutdown`] between
/// them. The handles that `prepare` returns are still open at the shutdown.
pub fn run_across_restarts<T: 'static>(
    settings: BrokerSettings,
    prepare: impl Fn(&BrokerFixture) -> TestResult<T> + Clone + Send + 'static,
    verify: impl Fn(&BrokerFixture) -> TestResult + Clone + Send + 'static,
) {
    for shutdown in SHUTDOWNS {
        let (settings, prepare, verify) = (settings.clone(), prepare.clone(), verify.clone());
        // A failed assertion prints the thread's name.
        let thread = thread::Builder::new().name(format!("{shutdown:?}")).spawn(move || {
            let store = RestartFixture::new(settings)?;
            let _handles = prepare(&store.fixture)?;
            verify(&store.restart_broker(shutdown)?.fixture)
        });
        thread.unwrap().join().unwrap().unwrap();
    }
    run_with_settings(settings, move |fixture| {
        drop(prepare(fixture)?);
        verify(fixture)
    });
}

/// Receives the messages with the texts `expected` from `work`, and rejects each.
#[track_caller]
pub fn reject_messages(fixture: &BrokerFixture, expected: &[&str]) {
    let consumer = fixture.create_consumer(AckMode::Individual);
    for text in expected {
        receive_expected(&consumer, text).dead_letter("rejected").unwrap();
    }
}

/// Redrives every dead letter of `work`, and returns the numbers that moved and that stayed.
pub fn redrive_all(fixture: &BrokerFixture) -> (u64, u64) {
    let counts = fixture.broker.redrive(fixture.get_dead_letter_queue(), "").unwrap();
    (counts.moved, counts.left)
}
