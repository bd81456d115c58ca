//! The commands `serve` and `hash-password`.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use fe2o3_amqp_types::definitions::{AmqpError, ConnectionError};
use fe2o3_amqp_types::messaging::Header;
use nookmq::Broker;

use crate::common::create_queue;
use crate::raw_client::*;
use crate::server_fixture::{LOOPBACK_URL, QUEUE};
use crate::server_process::{PROGRAM, ServerProcess};

fn run_command(arguments: &[&str], input: &str) -> Output {
    let mut command = Command::new(PROGRAM);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

#[test]
fn sigterm_closes_connections_and_store() {
    let directory = tempfile::tempdir().unwrap();
    let store = directory.path().to_str().unwrap();
    let mut process = ServerProcess::start(&[store, "--listen", LOOPBACK_URL, "--allow-anonymous"]);
    let mut client = RawClient::open_anonymous(&process.url);
    let sender = client.attach_sender(QUEUE).unwrap();
    let header = serde_amqp::to_vec(&Header { durable: true, ..Header::default() }).unwrap();
    client.send_payload(&sender, &header).unwrap();

    let kill_command = format!("kill -TERM {}", process.child.id());
    assert!(Command::new("sh").args(["-c", &kill_command]).status().unwrap().success());
    assert_condition(client.wait_for_close(), ConnectionError::ConnectionForced);
    drop(client);
    assert!(process.child.wait().unwrap().success());
    assert_eq!(Broker::open(store).unwrap().queue_stats(create_queue(QUEUE)).unwrap().depth(), 1);
}

#[test]
fn serve_without_users_or_allow_anonymous_fails() {
    let output = run_command(&["serve", "mem://", "--listen", LOOPBACK_URL], "");
    assert!(!output.status.success() && output.stdout.is_empty());
    assert!(String::from_utf8(output.stderr).unwrap().contains("--allow-anonymous"));
}

#[test]
fn settings_file_defines_listeners_users_and_limits() {
    let hash = String::from_utf8(run_command(&["hash-password"], "secret\n").stdout).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let settings = format!(
        r#"
        broker.limits.name_size = 10
        [server]
        listen = ["{LOOPBACK_URL}"]
        limits = {{ links = 1, idle_timeout = "90s", frame_size = "64KiB" }}
        [server.users.shop]
        password_hash = "{}"
        permissions = {{ send = [">"] }}
        "#,
        hash.trim()
    );
    std::fs::write(&file, settings).unwrap();
    let process = ServerProcess::start(&["mem://", "--settings", file.path().to_str().unwrap()]);
    let mut client = RawClient::open_as_user(&process.url, "shop", "secret");
    assert_condition(client.attach_receiver(QUEUE), AmqpError::UnauthorizedAccess);
    assert_condition(client.attach_sender("a.very.long.name"), AmqpError::ResourceLimitExceeded);
    client.attach_sender(QUEUE).unwrap();
    assert_condition(client.attach_sender(QUEUE), AmqpError::ResourceLimitExceeded);
}

#[test]
fn plaintext_password_in_settings_file_is_rejected_and_not_printed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for settings in
        ["[server.users.shop]\npassword = \"secret\"", "[server.users]\nshop = \"secret\""]
    {
        std::fs::write(&file, settings).unwrap();
        let output =
            run_command(&["serve", "mem://", "--settings", file.path().to_str().unwrap()], "");
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(error.contains("password_hash") && !error.contains("secret"), "{error}");
    }
}

#[test]
fn hash_password_rejects_empty_password() {
    assert_eq!(run_command(&["hash-password"], "\n").status.code(), Some(2));
}

#[cfg(target_os = "linux")]
#[test]
fn idle_connections_use_no_cpu() {
    const CONNECTION_COUNT: usize = 5000;
    assert!(rlimit::increase_nofile_limit(u64::MAX).unwrap() > CONNECTION_COUNT as u64 + 500);
    let file = tempfile::NamedTempFile::new().unwrap();
    // These clients send no heartbeats.
    std::fs::write(&file, "server.limits = { idle_timeout = \"1h\", handshake_timeout = \"1h\" }")
        .unwrap();
    let settings = file.path().to_str().unwrap();
    let process = ServerProcess::start(&[
        "mem://",
        "--listen",
        LOOPBACK_URL,
        "--allow-anonymous",
        "--settings",
        settings,
    ]);
    let _clients: Vec<_> = (0..CONNECTION_COUNT)
        .map(|_| {
            let mut client = RawClient::open_anonymous(&process.url);
            let link = client.attach_receiver(QUEUE).unwrap();
            client.grant_credit(&link, 10);
            client
        })
        .collect();

    // Each thread's `schedstat` has its CPU time in nanoseconds, and how often it was scheduled.
    let read_scheduler_statistics = || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", process.child.id())).unwrap();
        threads
            .map(|thread| {
                std::fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap()
            })
            .collect::<Vec<_>>()
    };
    crate::common::wait_until(|| {
        let before = read_scheduler_statistics();
        std::thread::sleep(2 * crate::common::SECOND);
        read_scheduler_statistics() == before
    });
}
