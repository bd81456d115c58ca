//! The back ends of the parameter sweep.

use crate::common::isolation::create_temp_directory;
use nookmq::{Broker, ConnectionFactory, Policy};
use std::fmt;
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Memory,
    Disk,
    Amqp,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub struct BackendHandle {
    pub factory: ConnectionFactory,
    _directory: Option<TempDir>,
}

impl Backend {
    /// Opens a broker with default settings, but with higher memory limits if `depth` exceeds one
    /// million.
    pub fn open(self, url: &str, depth: u64) -> BackendHandle {
        let mut settings = Broker::builder();
        if depth > 1_000_000 {
            settings =
                settings.memory_limit(8 << 30).policy(">", Policy::new().memory_limit(8 << 30));
        }
        let directory = (self == Self::Disk).then(create_temp_directory);
        let factory = match &directory {
            Some(directory) => ConnectionFactory::new(&settings.open(directory).unwrap()),
            None if self == Self::Amqp => ConnectionFactory::from_url(url).unwrap(),
            None => ConnectionFactory::new(&settings.in_memory().unwrap()),
        };
        BackendHandle { factory, _directory: directory }
    }
}
