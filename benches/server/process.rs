//! A server in a child process, and its resource usage.

use crate::common::BenchResult;
use crate::common::isolation::create_temp_directory;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tempfile::TempDir;

/// The child receives a data directory as its last argument, prints its `HOST:PORT`, and exits when
/// its standard input closes.
pub struct ServerProcess {
    pub name: &'static str,
    pub address: String,
    child: Child,
    _data_directory: TempDir,
}

pub struct ProcessUsage {
    pub cpu_seconds: f64,
    pub resident_bytes: f64,
}

impl ServerProcess {
    pub fn start(name: &'static str, command: &mut Command) -> BenchResult<Self> {
        let directory = create_temp_directory();
        command.arg(directory.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let output = BufReader::new(child.stdout.take().expect("the stream must be piped"));
        let address = output.lines().next().ok_or(format!("{name} printed no address"))??;
        Ok(Self { name, address, child, _data_directory: directory })
    }

    pub fn read_usage(&self) -> BenchResult<ProcessUsage> {
        let (mut system, pid) = (System::new()?, Pid::from_u32(self.child.id()));
        let fields = ProcessRefreshKind::nothing().with_cpu().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, fields);
        let process = system.process(pid).ok_or(format!("{} has exited", self.name))?;
        Ok(ProcessUsage {
            cpu_seconds: process.accumulated_cpu_time() as f64 / 1e3,
            resident_bytes: process.memory() as f64,
        })
    }
}

impl Drop for ServerProcess {
    /// `wait` first closes standard input.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
