//! A broker on disk, which restarts as if its process had been killed.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use nookmq::{Broker, BrokerSettings, ConnectionFactory, ManualClock};
use tempfile::TempDir;

use super::backend::{BackendFixture, create_settings};

pub struct OnDiskFixture {
    name: &'static str,
    settings: BrokerSettings,
    pub clock: ManualClock,
    pub broker: Broker,
    directory: TempDir,
}

impl OnDiskFixture {
    pub fn with_and_without_cache() -> Vec<Box<dyn BackendFixture>> {
        vec![
            Box::new(Self::open("on disk", |settings| settings)),
            Box::new(Self::open("on disk with no cache", |settings| settings.cache_size(0))),
        ]
    }

    pub fn open(name: &'static str, adjust: fn(BrokerSettings) -> BrokerSettings) -> Self {
        let clock = ManualClock::new();
        let settings = adjust(create_settings(&clock));
        let directory = TempDir::new().expect("cannot create a temporary directory");
        let broker = settings.clone().open(&directory).expect("cannot create the store");
        Self { name, settings, clock, broker, directory }
    }
}

impl BackendFixture for OnDiskFixture {
    fn name(&self) -> &'static str {
        self.name
    }

    fn create_factory(&self) -> ConnectionFactory {
        ConnectionFactory::new(&self.broker)
    }

    fn advance_clock(&mut self, duration: Duration) {
        self.clock.advance(duration);
    }

    /// Reopens a copy of the files that is taken while the broker runs. The copy excludes any
    /// rollback, flush or cleanup that closing performs.
    fn restart(&mut self) -> Result<(), Box<dyn Error>> {
        let copy = TempDir::new()?;
        for (name, bytes) in read_consistent_snapshot(self.directory.path())? {
            fs::write(copy.path().join(name), bytes)?;
        }
        self.broker.close()?;
        self.broker = self.settings.clone().open(&copy)?;
        self.directory = copy;
        Ok(())
    }
}

type Files = BTreeMap<OsString, Vec<u8>>;

/// The store's background thread may be writing, so this repeats until two consecutive reads are
/// equal.
fn read_consistent_snapshot(directory: &Path) -> io::Result<Files> {
    let mut previous = None;
    for _ in 0..1000 {
        match read_directory(directory) {
            Ok(files) if previous.as_ref() == Some(&files) => return Ok(files),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            result => previous = result.ok(),
        }
    }
    Err(io::Error::other("the files of an idle store keep changing"))
}

fn read_directory(directory: &Path) -> io::Result<Files> {
    let read_entry = |entry: fs::DirEntry| Ok((entry.file_name(), fs::read(entry.path())?));
    fs::read_dir(directory)?.map(|entry| read_entry(entry?)).collect()
}
