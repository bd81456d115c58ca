//! A real broker over AMQP: the one at `NOOKMQ_AMQP_URL`, or else one that the runner starts.

#[allow(dead_code, reason = "the interop tests use the rest")]
#[path = "../interop/jvm.rs"]
mod jvm;

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use jvm::BrokerProcess;
use nookmq::{AckMode, ConnectionFactory, Queue};
use tempfile::TempDir;

use super::backend::{Backend, BackendFixture};
use super::command::Command;
use super::script::Scenario;

thread_local! {
    /// One server per test thread, so that a restart does not affect other tests.
    static MANAGED_SERVER: RefCell<Option<Rc<RefCell<ManagedServer>>>> = const { RefCell::new(None) };
}

struct ManagedServer {
    kind: &'static str,
    server: BrokerProcess,
    store: TempDir,
}

impl ManagedServer {
    fn new(kind: &'static str) -> Self {
        let store = TempDir::new().expect("cannot create a temporary directory");
        let server = Self::spawn_server(kind, jvm::find_free_port(), &store);
        Self { kind, server, store }
    }

    fn spawn_server(kind: &str, port: u16, store: &TempDir) -> BrokerProcess {
        BrokerProcess::spawn(kind, port, &[format!("data={}", store.path().display())])
            .wait_until_ready()
    }

    /// Kills the server, because a graceful shutdown may close consumers first, which resets their
    /// delivery counts.
    fn restart(&mut self) {
        self.server.kill();
        self.server = Self::spawn_server(self.kind, self.server.port, &self.store);
    }
}

fn get_external_url() -> Option<String> {
    std::env::var("NOOKMQ_AMQP_URL").ok().filter(|url| !url.is_empty())
}

pub struct RemoteFixture {
    factory: ConnectionFactory,
    server: Option<Rc<RefCell<ManagedServer>>>,
    /// A unique prefix for every name, which simulates an empty broker.
    scope: String,
}

impl RemoteFixture {
    /// `kind` is `artemis` or `classic`.
    pub fn open(kind: &'static str) -> Self {
        let start = || Rc::new(ManagedServer::new(kind).into());
        let (url, server) = match get_external_url() {
            Some(url) => (url, None),
            None => {
                let server = MANAGED_SERVER
                    .with_borrow_mut(|server| server.get_or_insert_with(start).clone());
                // A restart discards every handle, so connections must not reconnect.
                let options = "reconnect_timeout=0s&classic_scheduler=true";
                let url = format!("{}?{options}", server.borrow().server.get_url());
                (url, Some(server))
            }
        };
        Self {
            factory: ConnectionFactory::from_url(url).expect("NOOKMQ_AMQP_URL is invalid"),
            server,
            scope: format!("s{:x}", fastrand::u64(..)),
        }
    }
}

impl BackendFixture for RemoteFixture {
    fn name(&self) -> &'static str {
        "over AMQP"
    }

    fn create_factory(&self) -> ConnectionFactory {
        self.factory.clone()
    }

    fn advance_clock(&mut self, duration: Duration) {
        std::thread::sleep(duration);
    }

    fn restart(&mut self) -> Result<(), Box<dyn std::error::Error>> {
        let server =
            self.server.as_ref().ok_or("cannot restart the external broker at NOOKMQ_AMQP_URL")?;
        // The journal is written in order, so this send also persists every earlier delivery count.
        let session = self.factory.create_session(AckMode::Auto)?;
        session.send(Queue::new("restarts")?, "")?;
        server.borrow_mut().restart();
        Ok(())
    }

    /// Artemis may confirm the last consumer's close before it removes the subscription, and does
    /// not notify clients of the removal.
    fn wait_for_subscription_removal(&self) {
        std::thread::sleep(Duration::from_millis(500));
    }

    fn get_receive_timeout(&self) -> Duration {
        Duration::from_secs(2)
    }

    fn qualify_name(&self, name: &str) -> String {
        match name.strip_prefix("DLQ.") {
            _ if name.trim().is_empty() => name.to_owned(),
            Some(origin) => format!("DLQ.{}", self.qualify_name(origin)),
            None => format!("{}.{name}", self.scope),
        }
    }
}

/// A scenario is also skipped if the API returns `Unsupported` for one of its lines.
pub fn get_skip_reason(kind: &str, scenario: &Scenario) -> Option<&'static str> {
    if scenario.has_requirement("restart") && get_external_url().is_some() {
        Some("the runner cannot restart a broker that it did not start")
    } else if kind == "classic" {
        find_classic_deviation(scenario)
    } else {
        find_artemis_deviation(scenario)
    }
}

/// Returns a deviation of ActiveMQ Classic that a client can neither detect nor reject.
fn find_classic_deviation(scenario: &Scenario) -> Option<&'static str> {
    Some(match &*scenario.name {
        _ if scenario.has_requirement("dlq") => {
            "ActiveMQ Classic counts deliveries only in its own client"
        }
        "count-follows-the-message-across-sessions" => {
            "ActiveMQ Classic counts one attempt for a consumer that closes, however many it made"
        }
        "unacked-message-returns-flagged"
        | "open-transaction-is-undone-by-restart"
        | "durable-unacked-message-returns-flagged" => {
            "ActiveMQ Classic loses a message's delivery state in a crash"
        }
        _ => return None,
    })
}

/// Returns a deviation of Artemis that a client can neither detect nor reject.
fn find_artemis_deviation(scenario: &Scenario) -> Option<&'static str> {
    let (mut queues, mut topics, mut groups) = (HashSet::new(), HashSet::new(), HashSet::new());
    let (mut durable, mut shared_durable, mut consumer_count) = (HashSet::new(), HashSet::new(), 0);
    for step in &scenario.steps {
        let tokens = || step.text.split_whitespace();
        let find_values = |prefix| tokens().filter_map(move |token| token.strip_prefix(prefix));
        queues.extend(find_values("queue:"));
        topics.extend(find_values("topic:"));
        durable.extend(find_values("durable="));
        shared_durable.extend(find_values("shared-durable="));
        match step.command {
            Command::Send { .. } => groups.extend([find_values("group=").next()]),
            Command::Consumer { .. } => consumer_count += 1,
            _ => {}
        }
    }
    if !queues.is_disjoint(&topics) {
        Some("Artemis does not let a queue and a topic have one name")
    } else if !durable.is_disjoint(&shared_durable) {
        Some("Artemis does not reject a durable subscription's name for a shared one")
    } else if groups.len() > 1 && consumer_count > 1 {
        Some("on Artemis a group whose consumer is not receiving blocks the messages behind it")
    } else {
        None
    }
}

/// Asserts that `docs/amqp.md` lists every skipped scenario, so that a new `Unsupported` is
/// noticed.
pub fn assert_documented(backend: Backend, skipped: &[String]) {
    let broker = if backend == Backend::Classic { "Classic" } else { "Artemis" };
    let lines = include_str!("../../docs/amqp.md").lines();
    let is_row = |line: &&str| {
        [broker, "Both"].iter().any(|label| line.starts_with(&format!("| {label} |")))
    };
    let manual: String = lines.filter(is_row).collect();
    if get_external_url().is_none() && std::env::var_os("NOOKMQ_SCENARIOS").is_none() {
        for (name, _) in skipped.iter().filter_map(|case| case.split_once(": ")) {
            let is_selector_case = name.contains(".jsonl");
            assert!(
                is_selector_case || manual.contains(&format!("`{name}`")),
                "docs/amqp.md does not list {name} for {broker}"
            );
        }
    }
}
