//! Brokers and the JMS peer, from the Maven project in `interop/`.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Returns the path of a file that `interop/build` created.
pub fn get_build_output(name: &str) -> PathBuf {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("interop/target").join(name);
    assert!(file.exists(), "{} is missing: run interop/build", file.display());
    file
}

pub fn create_java_command(class: &str) -> Command {
    let libraries = std::fs::read_to_string(get_build_output("classpath")).unwrap();
    let paths = std::env::split_paths(&libraries).chain([get_build_output("classes")]);
    let mut command = Command::new("java");
    command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g", "-cp"]);
    command.arg(std::env::join_paths(paths).unwrap());
    command.arg(format!("nookmq.interop.{class}"));
    command
}

pub fn find_free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A broker on loopback. The broker stops when this value is dropped or this process exits.
pub struct BrokerProcess {
    process: Child,
    pub port: u16,
}

impl BrokerProcess {
    /// `kind` is `artemis` or `classic`. `Artemis.java` lists the options.
    pub fn spawn(kind: &str, port: u16, options: &[String]) -> Self {
        let mut command = create_java_command("Launcher");
        command.args([kind, &format!("port={port}")]).args(options);
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        Self { process: process.expect("java must be on PATH"), port }
    }

    pub fn wait_until_ready(mut self) -> Self {
        let mut lines = BufReader::new(self.process.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "ready"), "the broker did not start");
        self
    }

    pub fn get_url(&self) -> String {
        format!("amqp://127.0.0.1:{}", self.port)
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

impl Drop for BrokerProcess {
    fn drop(&mut self) {
        // `wait` first closes standard input, which makes the broker stop.
        let _ = self.process.wait();
    }
}
