//! SIGKILL of a server on disk and of its clients, under transacted load.
//!
//! Producers send to `in`, and workers move messages from `in` to `out`. Nothing consumes `out`, so
//! the effect of every transaction is still in the store when the test ends.
//!
//! `NOOKMQ_KILLS` sets the number of kills of the server, and the equal number of kills of clients.
//! `NOOKMQ_KILL_SEED` selects their order and delays.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use nookmq::{AckMode, Broker, CommitError, ConnectionFactory, Consumer, Session};
use socket2::{Domain, Socket, Type};

use crate::common::{MILLISECOND, TEST_TIMEOUT, create_queue, get_text};
use crate::server_process::ServerProcess;

const URL_VARIABLE: &str = "NOOKMQ_CHILD_URL";
const ROLE_VARIABLE: &str = "NOOKMQ_CHILD_ROLE";
const REPORT_PREFIX: &str = "child report: ";
const CLIENT_ROLES: [&str; 4] = ["producer", "worker", "producer", "worker"];
const MESSAGES_PER_TRANSACTION: usize = 4;
/// Small segments and a small cache cause compaction and reads from disk. The queue's limit makes
/// producers wait for capacity.
const SETTINGS: &str = r#"
[broker]
segment_size = "64KiB"
cache_size = "4KiB"

[broker.policies.in]
max_messages = 200
max_deliveries = 1_000_000
backoff = "0s"
"#;

/// The result of a commit, as the client has seen it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum CommitResult {
    Confirmed,
    RolledBack,
    Unknown,
}

#[derive(PartialEq, Eq)]
enum KillTarget {
    Server,
    Client,
}

struct CommitReport {
    process_id: u32,
    transaction_id: String,
    result: CommitResult,
}

/// A client, which is this test in a child process. It is killed on drop.
struct ClientProcess(Child);

impl ClientProcess {
    fn start(url: &str, role: &str, reports: Sender<CommitReport>) -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .envs([(URL_VARIABLE, url), (ROLE_VARIABLE, role)])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (process_id, output) = (child.id(), BufReader::new(child.stdout.take().unwrap()));
        thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                if let Some(report) = parse_report(process_id, &line) {
                    // The receiver is dropped only if the test has failed.
                    _ = reports.send(report);
                }
            }
        });
        Self(child)
    }
}

impl Drop for ClientProcess {
    fn drop(&mut self) {
        assert_is_running(&mut self.0);
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn assert_is_running(child: &mut Child) {
    let status = child.try_wait().unwrap();
    assert!(status.is_none() || thread::panicking(), "a process exited by itself with {status:?}");
}

fn parse_report(process_id: u32, line: &str) -> Option<CommitReport> {
    let (transaction_id, result) = line.strip_prefix(REPORT_PREFIX)?.split_once(' ')?;
    let result = [CommitResult::Confirmed, CommitResult::RolledBack, CommitResult::Unknown]
        .into_iter()
        .find(|candidate| format!("{candidate:?}") == result)?;
    Some(CommitReport { process_id, transaction_id: transaction_id.to_owned(), result })
}

/// Commits transactions until the process is killed. The session is opened once, so the client's
/// own reconnection must handle every kill of the server.
fn run_client(url: &str, role: &str) -> ! {
    let open_session = || -> nookmq::Result<_> {
        let session = ConnectionFactory::from_url(url)?.create_session(AckMode::Transacted)?;
        let consumer = (role == "worker").then(|| session.create_consumer(create_queue("in")));
        Ok((session, consumer.transpose()?))
    };
    let (session, consumer) = loop {
        match open_session() {
            Ok(handles) => break handles,
            Err(_) => thread::sleep(10 * MILLISECOND),
        }
    };
    loop {
        let transaction_id = format!("{role}-{:x}", fastrand::u64(..));
        let result = match stage_transaction(&session, consumer.as_ref(), &transaction_id) {
            Ok(()) => match session.commit() {
                Ok(()) => CommitResult::Confirmed,
                Err(CommitError::RolledBack(_)) => CommitResult::RolledBack,
                Err(_) => CommitResult::Unknown,
            },
            Err(_) => {
                // A rollback that fails must discard the transaction too.
                _ = session.rollback();
                CommitResult::RolledBack
            }
        };
        // A single write prevents a kill from truncating the report.
        let line = format!("\n{REPORT_PREFIX}{transaction_id} {result:?}\n");
        print!("{line}");
    }
}

/// A message's text is its index and the id of each transaction that has sent it.
fn stage_transaction(
    session: &Session,
    consumer: Option<&Consumer>,
    transaction_id: &str,
) -> nookmq::Result<()> {
    for index in 0..MESSAGES_PER_TRANSACTION {
        let (queue, text) = match consumer {
            Some(consumer) => ("out", get_text(consumer.receive()?.message())),
            None => ("in", index.to_string()),
        };
        session.send(create_queue(queue), format!("{text} {transaction_id}"))?;
    }
    Ok(())
}

/// Binds a loopback port without listening, so that no other process is assigned the port while the
/// server is down. Linux lets the server bind it too, because both set `SO_REUSEADDR`.
fn reserve_port() -> (Socket, String) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let url = format!("amqp://{}", socket.local_addr().unwrap().as_socket().unwrap());
    (socket, url)
}

fn read_number_variable(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| panic!("{name} must be a number, got {text:?}"))
    })
}

/// Collects reports until `client_count` of `clients` have had a further commit confirmed.
fn wait_for_commits(
    clients: &[ClientProcess],
    client_count: usize,
    receiver: &Receiver<CommitReport>,
    reports: &mut Vec<CommitReport>,
) {
    reports.extend(receiver.try_iter());
    let mut pending_ids: BTreeSet<_> = clients.iter().map(|client| client.0.id()).collect();
    let deadline = Instant::now() + TEST_TIMEOUT;
    let first_index = reports.len();
    while clients.len() - pending_ids.len() < client_count {
        let Some(timeout) = deadline.checked_duration_since(Instant::now()) else {
            let mut counts = BTreeMap::<_, usize>::new();
            for report in &reports[first_index..] {
                *counts.entry((report.process_id, report.result)).or_default() += 1;
            }
            let roles = clients.iter().map(|client| client.0.id()).zip(CLIENT_ROLES);
            panic!(
                "the clients {pending_ids:?} committed nothing within {TEST_TIMEOUT:?}; \
                 roles: {:?}, reports: {counts:?}",
                Vec::from_iter(roles)
            );
        };
        if let Ok(report) = receiver.recv_timeout(timeout) {
            if report.result == CommitResult::Confirmed {
                pending_ids.remove(&report.process_id);
            }
            reports.push(report);
        }
    }
}

/// Compares the store with `reports`, and returns its number of messages.
fn verify_transactions(broker: &Broker, reports: &[CommitReport]) -> usize {
    let messages = ["in", "out"].map(|name| broker.browse(create_queue(name), "").unwrap());
    let mut message_ids = BTreeSet::new();
    let mut message_counts = BTreeMap::<String, usize>::new();
    for message in messages.into_iter().flatten() {
        let text = get_text(&message.unwrap());
        let words: Vec<_> = text.split(' ').collect();
        assert!(message_ids.insert(words[..2].join(" ")), "the message {text:?} is duplicated");
        for transaction_id in &words[1..] {
            *message_counts.entry(transaction_id.to_string()).or_default() += 1;
        }
    }
    for (transaction_id, &count) in &message_counts {
        assert_eq!(count, MESSAGES_PER_TRANSACTION, "the transaction {transaction_id} is partial");
    }
    for CommitReport { transaction_id, result, .. } in reports {
        let is_stored = message_counts.contains_key(transaction_id);
        match result {
            CommitResult::Confirmed => assert!(is_stored, "the commit {transaction_id} is lost"),
            CommitResult::RolledBack => {
                assert!(!is_stored, "the rolled back transaction {transaction_id} is stored")
            }
            CommitResult::Unknown => {}
        }
    }
    message_ids.len()
}

#[test]
fn server_and_client_kills_preserve_transactions() {
    if let (Ok(url), Ok(role)) = (env::var(URL_VARIABLE), env::var(ROLE_VARIABLE)) {
        run_client(&url, &role);
    }
    let kill_count = read_number_variable("NOOKMQ_KILLS", 5);
    let mut rng = fastrand::Rng::with_seed(read_number_variable("NOOKMQ_KILL_SEED", 1));
    let directory = tempfile::tempdir().unwrap();
    let [store, settings] = ["store", "settings.toml"]
        .map(|name| directory.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&settings, SETTINGS).unwrap();
    let (_port_reservation, url) = reserve_port();
    let arguments = [&store, "--listen", &url, "--allow-anonymous", "--settings", &settings];
    let (report_sender, report_receiver) = mpsc::channel();
    let start_client = |role| ClientProcess::start(&url, role, report_sender.clone());

    let mut server = ServerProcess::start(&arguments);
    let mut clients = CLIENT_ROLES.map(start_client);
    let mut reports = Vec::new();
    let mut kill_targets: Vec<_> =
        (0..kill_count).flat_map(|_| [KillTarget::Server, KillTarget::Client]).collect();
    rng.shuffle(&mut kill_targets);
    for target in kill_targets {
        // With a count below all, the kill occurs while clients recover from the previous one.
        let client_count = rng.choice([0, 0, 1, 1, 1, 2, 2, clients.len()]).unwrap();
        wait_for_commits(&clients, client_count, &report_receiver, &mut reports);
        thread::sleep(Duration::from_micros(rng.u64(..20_000)));
        if target == KillTarget::Server {
            assert_is_running(&mut server.child);
            drop(server);
            server = ServerProcess::start(&arguments);
        } else {
            let index = rng.usize(..clients.len());
            clients[index] = start_client(CLIENT_ROLES[index]);
        }
    }
    wait_for_commits(&clients, clients.len(), &report_receiver, &mut reports);
    drop((server, clients, report_sender));
    reports.extend(report_receiver);

    let message_count = verify_transactions(&Broker::open(&store).unwrap(), &reports);
    let count_reports = |result| reports.iter().filter(|report| report.result == result).count();
    println!(
        "{kill_count} server kills and {kill_count} client kills: {message_count} messages, \
         {} confirmed commits, {} rollbacks, {} unknown outcomes",
        count_reports(CommitResult::Confirmed),
        count_reports(CommitResult::RolledBack),
        count_reports(CommitResult::Unknown),
    );
}
