//! The Java peers, as child processes.

use super::BenchResult;
use super::isolation::capture_output;
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs};

/// Java processes by name, each started on first use and idle between requests.
pub struct JvmPool {
    class_path: OsString,
    running: HashMap<&'static str, Jvm>,
}

impl JvmPool {
    pub fn build() -> BenchResult<Self> {
        let project = Path::new(env!("CARGO_MANIFEST_DIR")).join("jvm");
        capture_output(Command::new("mvn").current_dir(&project).args([
            "--batch-mode",
            "--quiet",
            "compile",
        ]))?;
        let libraries = fs::read_to_string(project.join("target/classpath"))?;
        let class_path =
            env::join_paths(env::split_paths(&libraries).chain([project.join("target/classes")]))?;
        Ok(Self { class_path, running: HashMap::new() })
    }

    pub fn create_command(&self, heap_options: &[&str], main_class: &str) -> Command {
        let mut command = Command::new("java");
        command
            .args(heap_options)
            .args(["-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=off"])
            .args(["-Dio.netty.leakDetection.level=disabled", "-cp"])
            .arg(&self.class_path)
            .arg(main_class);
        command
    }

    /// Sends `WORKLOAD COUNT VARIANT DIRECTORY`. A process that fails is replaced at the next request.
    pub fn send_request<T: DeserializeOwned>(
        &mut self,
        process: &'static str,
        request: &str,
    ) -> BenchResult<T> {
        let command = self.create_command(&["-Xms3g", "-Xmx3g"], "nookmq.bench.Main");
        let jvm = match self.running.entry(process) {
            Entry::Occupied(running) => running.into_mut(),
            Entry::Vacant(vacant_entry) => vacant_entry.insert(Jvm::start(command)?),
        };
        jvm.send_request(request).inspect_err(|_| drop(self.running.remove(process)))
    }

    /// Starts Artemis on a loopback port, and returns its URL.
    pub fn serve_amqp(&mut self) -> BenchResult<String> {
        if !cfg!(feature = "amqp") {
            return Err("--with amqp needs --features amqp".into());
        }
        let response: HashMap<String, f64> = self.send_request("server", "serve 0 artemis .")?;
        Ok(format!("amqp://127.0.0.1:{}", response["port"]))
    }
}

struct Jvm {
    child: Child,
    responses: BufReader<ChildStdout>,
}

impl Jvm {
    fn start(mut command: Command) -> BenchResult<Self> {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| format!("cannot run java: {error}"))?;
        let responses = BufReader::new(child.stdout.take().expect("the stream must be piped"));
        Ok(Self { child, responses })
    }

    fn send_request<T: DeserializeOwned>(&mut self, request: &str) -> BenchResult<T> {
        writeln!(self.child.stdin.as_mut().expect("the stream must be piped"), "{request}")?;
        let mut response = String::new();
        self.responses.read_line(&mut response)?;
        serde_json::from_str(&response)
            .map_err(|_| format!("the Java peer's response is not valid JSON: {response:?}").into())
    }
}

impl Drop for Jvm {
    /// `wait` first closes standard input, which makes the process exit.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
