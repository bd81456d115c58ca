//! The Python and JavaScript clients in `interop/clients`, and the clients in the manual.

mod common;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use common::{create_queue, wait_until};
use nookmq::{
    AckMode, Broker, ConnectionFactory, DeliveryMode, FactorySettings, Message, Server, Session,
    Value,
};

const TEXT: &str = "größe 消息 🦀";
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(60);

fn get_interop_path(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("interop").join(name);
    assert!(path.exists(), "{} is missing: run interop/clients/run", path.display());
    path
}

fn create_python_command() -> Command {
    Command::new(get_interop_path("clients/.venv/bin/python"))
}

fn start_server(broker: &Broker) -> Server {
    Server::builder(broker).listen("amqp://127.0.0.1:0").user("shop", "secret").start().unwrap()
}

fn get_port(server: &Server) -> &str {
    server.url().rsplit_once(':').unwrap().1
}

fn create_properties() -> [(&'static str, Value<'static>); 5] {
    [
        ("bool", true.into()),
        ("int", (-7i32).into()),
        ("long", (1i64 << 40).into()),
        ("double", (-0.125).into()),
        ("string", TEXT.into()),
    ]
}

/// Checks each of the client's requests, and replies with an equal body that is built in Rust.
fn reply_to_samples(session: &Session) {
    let samples = [
        Message::text(TEXT),
        Message::bytes(Vec::from_iter((0..300_000).map(|index| (index % 251) as u8))),
        Message::map(create_properties()),
    ];
    let consumer = session.create_consumer(create_queue("requests")).unwrap();
    for (index, sample) in samples.into_iter().enumerate() {
        let request = consumer.receive_timeout(RECEIVE_TIMEOUT).unwrap().expect("no request");
        let correlation_id = format!("request-{index}");
        assert_eq!(request.body(), sample.body());
        assert_eq!(request.correlation_id(), Some(&*correlation_id));
        assert_eq!(request.delivery_mode(), Some(DeliveryMode::Persistent));
        assert_eq!(request.priority(), 7);
        assert_eq!(request.message_type(), Some("sample"));
        assert_eq!(request.unit_of_order(), Some("customer-7"));
        assert_eq!(request.property("JMSXUserID"), Some("shop".into()));

        let mut reply = sample.with_correlation_id(correlation_id);
        for (name, value) in create_properties() {
            assert_eq!(request.property(name), Some(value.clone()), "property {name}");
            reply.set_property(name, value);
        }
        session.send(request.reply_to().unwrap(), reply).unwrap();
    }
}

/// Runs the client against a Rust consumer in the server's process, and then against a remote one.
fn check_exchange(create_command: impl Fn() -> Command) {
    for is_remote in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let broker = Broker::open(directory.path()).unwrap();
        let server = start_server(&broker);
        let factory = if is_remote {
            let credentials = FactorySettings::new().user("shop").password("secret");
            ConnectionFactory::from_url(server.url()).unwrap().with_settings(credentials)
        } else {
            ConnectionFactory::new(&broker)
        };
        let session = factory.create_session(AckMode::Auto).unwrap();
        let tasks = create_queue("tasks");
        for (text, region) in [("skipped", "us"), ("selected", "eu")] {
            session.send(&tasks, Message::text(text).with_property("region", region)).unwrap();
        }

        let mut client = create_command().arg(get_port(&server)).spawn().unwrap();
        reply_to_samples(&session);
        assert!(client.wait().unwrap().success(), "the client failed, is_remote = {is_remote}");
        wait_until(|| broker.queue_stats(&tasks).unwrap().depth() == 1);
        let remaining_task = session.create_browser(&tasks).unwrap().next().unwrap().unwrap();
        assert_eq!(remaining_task.as_text(), Some("skipped"));
    }
}

/// Runs the code block in `language` of `docs/server.md`, with only the port replaced.
fn check_manual_client(language: &str, file_name: &str, mut command: Command) {
    let broker = Broker::in_memory();
    let server = start_server(&broker);
    let page = include_str!("../docs/server.md");
    let (_, block) = page.split_once(&format!("```{language}\n")).unwrap();
    let (source, _) = block.split_once("```").unwrap();
    assert!(source.contains("127.0.0.1:5672"), "the {language} client has another address");
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(file_name);
    std::fs::write(&path, source.replace(":5672", &format!(":{}", get_port(&server)))).unwrap();

    let output = command.arg(path).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim_end(), "order 1");
    wait_until(|| broker.queue_stats(create_queue("orders")).unwrap().depth() == 0);
}

#[test]
#[ignore = "requires Python 3.15: run interop/clients/run"]
fn python_client_exchanges_messages_with_rust_consumer() {
    check_exchange(|| {
        let mut command = create_python_command();
        command.arg(get_interop_path("clients/client.py"));
        command
    });
}

#[test]
#[ignore = "requires Node.js 26: run interop/clients/run"]
fn javascript_client_exchanges_messages_with_rust_consumer() {
    check_exchange(|| {
        let mut command = Command::new("node");
        command.arg(get_interop_path("clients/client.js"));
        command
    });
}

#[test]
#[ignore = "requires Python 3.15: run interop/clients/run"]
fn python_client_in_manual_receives_its_message() {
    check_manual_client("python", "client.py", create_python_command());
}

#[test]
#[ignore = "requires Java 25 and Maven 3.10: run interop/clients/run"]
fn java_client_in_manual_receives_its_message() {
    let classpath = std::fs::read_to_string(get_interop_path("target/classpath")).unwrap();
    let mut command = Command::new("java");
    command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", &classpath]);
    check_manual_client("java", "Client.java", command);
}
