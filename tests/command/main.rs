//! The `nookmq` command, run as a process.

mod cli_fixture;
#[path = "../common/mod.rs"]
mod common;

use std::fs;
use std::io::Read;
use std::time::Duration;

use cli_fixture::{CliFixture, SAMPLE};
use common::TestResult;
use nookmq::{
    AckMode, Backoff, Broker, ConnectionFactory, Error, ManualClock, Message, OnExpiry, Policy,
    Queue,
};
use serde_json::{Value, json};

const STORE_COMMANDS: [&[&str]; 6] = [
    &["list", "store"],
    &["browse", "store", "orders"],
    &["redrive", "store", "DLQ.orders"],
    &["export", "store", "out.jsonl"],
    &["verify", "store"],
    &["salvage", "store", "new"],
];

#[test]
fn help_lists_all_commands_and_usage_error_exits_with_2() {
    let fixture = CliFixture::with_sample();
    let help = fixture.run_successfully(&["--help"]);
    for command in ["list", "browse", "redrive", "export", "import", "verify", "salvage"] {
        assert!(
            help.contains(command)
                && fixture.run_successfully(&[command, "--help"]).contains("--json")
        );
    }
    fixture.assert_failure(&[], 2, "Usage");
    fixture.assert_failure(&["browse", "store"], 2, "<QUEUE>");
    fixture.assert_failure(&["browse", "store", "orders.*"], 2, "wildcards");
    fixture.assert_failure(&["browse", "store", "orders", "-s", "tier == 'vip'"], 2, ">>>==");
}

#[test]
fn export_matches_imported_input() -> TestResult {
    let fixture = CliFixture::with_sample();
    assert_eq!(fixture.run_successfully(&["export", "store"]), SAMPLE);
    assert_eq!(
        fixture.run_successfully(&["export", "store", "out.jsonl"]),
        "Exported 7 messages, 1 subscription, 1 duplicate key, 1 parked unit.\n"
    );
    assert_eq!(
        fixture.run_json(&["import", "copy", "out.jsonl"]),
        [json!({"messages": 7, "subscriptions": 1, "duplicate_keys": 1, "parked_units": 1})]
    );
    assert_eq!(fixture.run_successfully(&["export", "copy"]), SAMPLE);

    fixture.assert_failure(&["export", "copy", "out.jsonl"], 1, "cannot create");
    assert_eq!(fs::read_to_string(fixture.get_path("out.jsonl"))?, SAMPLE);
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&fs::metadata(fixture.get_path("out.jsonl"))?) & 0o077,
        0
    );
    Ok(())
}

#[test]
fn import_accepts_bom_and_crlf() {
    let fixture = CliFixture::new();
    let windows_text = format!("\u{feff}{}", SAMPLE.trim_end().replace('\n', " \r\n\r\n"));
    assert_eq!(
        fixture.run_with_stdin(&["import", "store", "-"], windows_text.as_bytes()).exit_code,
        0
    );
    assert_eq!(fixture.run_successfully(&["export", "store"]), SAMPLE);
}

#[test]
fn list_shows_queues_and_subscriptions() {
    let fixture = CliFixture::with_sample();
    let rows = fixture.run_json(&["list", "store"]);
    let select_columns = |row: &Value| {
        json!([
            row["name"],
            row["topic"],
            row["depth"],
            row["ready"],
            row["blocked"],
            row["delayed"]
        ])
    };
    assert_eq!(
        Vec::from_iter(rows.iter().map(select_columns)),
        [
            json!([{"queue": "DLQ.orders"}, null, 2, 2, 0, 0]),
            json!([{"queue": "orders"}, null, 4, 2, 1, 1]),
            json!([{"durable": {"client_id": "shop", "name": "audit"}}, "prices.>", 1, 1, 0, 0]),
        ]
    );
    let table = fixture.run_successfully(&["list", "store"]);
    let orders = table.lines().find(|line| line.ends_with("queue orders")).unwrap();
    assert_eq!(Vec::from_iter(orders.split_whitespace().take(4)), ["4", "2", "1", "1"]);
}

#[test]
fn browse_supports_selector_limit_and_subscription() {
    let fixture = CliFixture::with_sample();
    let browse_id_suffixes = |arguments: &[&str]| -> String {
        let messages = fixture.run_json(&[&["browse", "store"], arguments].concat());
        messages
            .iter()
            .map(|message| message["id"].as_str().unwrap().chars().last().unwrap())
            .collect()
    };
    assert_eq!(browse_id_suffixes(&["orders"]), "4356");
    assert_eq!(browse_id_suffixes(&["orders", "-n", "2"]), "43");
    assert_eq!(browse_id_suffixes(&["orders", "--selector", "serial = 9007199254740993"]), "4");
    assert_eq!(browse_id_suffixes(&["--subscription", "audit", "--client-id", "shop"]), "7");
    fixture.assert_failure(&["browse", "store", "ordres"], 5, "no queue ordres");
    fixture.assert_failure(
        &["browse", "store", "--subscription", "audit"],
        5,
        "no durable subscription audit",
    );

    let output_text = fixture.run_successfully(&["browse", "store", "DLQ.orders"]);
    for expected in [
        "2023-11-14T22:13:20.000Z to queue orders",
        "rejected: no such customer",
        "tier = 'vip'",
        "00ff10",
        "2 messages",
    ] {
        assert!(output_text.contains(expected), "{output_text}");
    }
}

#[test]
fn redrive_moves_selected_dead_letters_to_origin() -> TestResult {
    let fixture = CliFixture::with_sample();
    assert_eq!(
        fixture.run_json(&["redrive", "store", "DLQ.orders", "-s", "tier = 'vip'"]),
        [json!({"moved": 1, "left": 0})]
    );
    assert_eq!(fixture.run_json(&["browse", "store", "DLQ.orders"]).len(), 1);

    let (broker, orders) = (Broker::open(fixture.get_path("store"))?, Queue::new("orders")?);
    assert!(broker.resume_unit(&orders, "account-7")?);
    let consumer =
        ConnectionFactory::new(&broker).create_session(AckMode::Auto)?.create_consumer(&orders)?;
    for text in ["open", "deposit 10 €"] {
        assert_eq!(consumer.try_receive()?.unwrap().as_text(), Some(text));
    }
    Ok(())
}

#[test]
fn read_only_commands_preserve_state_retained_by_application_policies() -> TestResult {
    let (fixture, clock, orders) = (CliFixture::new(), ManualClock::new(), Queue::new("orders")?);
    clock.set(clock.now() - Duration::from_secs(3600));
    let policy = Policy::new()
        .max_deliveries(100)
        .backoff(Backoff::none())
        .on_expiry(OnExpiry::DeadLetter)
        .duplicate_window(30_000);
    let open = || {
        Broker::builder().policy(">", policy.clone()).clock(&clock).open(fixture.get_path("store"))
    };
    {
        let session = ConnectionFactory::new(&open()?).create_session(AckMode::Transacted)?;
        session.send(&orders, "redelivered")?;
        session
            .send(&orders, Message::text("expired").with_time_to_live(Duration::from_secs(1)))?;
        session.commit()?;
        let consumer = session.create_consumer(&orders)?;
        for _ in 0..20 {
            consumer.receive()?;
            session.rollback()?;
        }
    }
    let keys: String = (0..20_001)
        .map(|key| {
            json!({"duplicate_key": {"in": {"queue": "orders"}, "key": key.to_string()}})
                .to_string()
                + "\n"
        })
        .collect();
    open()?.import(keys.as_bytes())?;

    assert_eq!(fixture.run_json(&["list", "store"])[0]["depth"], 2);
    assert_eq!(fixture.run_json(&["browse", "store", "orders"]).len(), 2);
    assert_eq!(fixture.run_json(&["export", "store", "out.jsonl"])[0]["duplicate_keys"], 20_001);

    clock.set(clock.now() + Duration::from_secs(3600));
    let session = ConnectionFactory::new(&open()?).create_session(AckMode::Auto)?;
    session.send(&orders, Message::text("duplicate").with_duplicate_key("0"))?;
    let consumer = session.create_consumer(&orders)?;
    assert_eq!(consumer.try_receive()?.unwrap().delivery_count(), 21);
    assert!(consumer.try_receive()?.is_none());
    assert_eq!(
        session.create_consumer(Queue::new("DLQ.orders")?)?.try_receive()?.unwrap().as_text(),
        Some("expired")
    );
    Ok(())
}

#[test]
fn maintenance_broker_rejects_consumers() -> TestResult {
    let fixture = CliFixture::with_sample();
    let broker = Broker::builder().open_for_maintenance(fixture.get_path("store"))?;
    let session = ConnectionFactory::new(&broker).create_session(AckMode::Auto)?;
    assert!(matches!(session.create_consumer(Queue::new("orders")?), Err(Error::IllegalState(_))));
    Ok(())
}

#[test]
fn invalid_path_creates_no_files() -> TestResult {
    let fixture = CliFixture::new();
    for arguments in STORE_COMMANDS {
        fixture.assert_failure(arguments, 5, "no nookmq store");
    }
    fixture.assert_failure(&["import", "store", "missing.jsonl"], 5, "missing.jsonl");
    fixture.assert_failure(&["import", "store", "."], 1, "cannot read");
    assert_eq!(fs::read_dir(&fixture.0)?.count(), 0);

    fs::create_dir(fixture.get_path("store"))?;
    for arguments in STORE_COMMANDS {
        fixture.assert_failure(arguments, 5, "no nookmq store");
    }
    fs::write(fixture.get_path("store/notes.txt"), "")?;
    fixture.assert_failure(&["import", "store", "-"], 5, "no nookmq store");
    assert_eq!(fs::read_dir(fixture.get_path("store"))?.count(), 1);
    Ok(())
}

#[test]
fn locked_store_exits_with_3() -> TestResult {
    let fixture = CliFixture::with_sample();
    let _broker = Broker::open(fixture.get_path("store"))?;
    std::thread::scope(|scope| {
        for arguments in STORE_COMMANDS.into_iter().chain([&["import", "store", "-"][..]]) {
            scope.spawn(|| fixture.assert_failure(arguments, 3, "in use"));
        }
    });
    Ok(())
}

#[test]
fn invalid_import_line_exits_with_6_and_import_can_resume() -> TestResult {
    let fixture = CliFixture::new();
    let output = fixture.run_with_stdin(
        &["import", "store", "-", "--json"],
        SAMPLE.replace(r#""priority":7"#, r#""priority":70"#).as_bytes(),
    );
    let error: Value = serde_json::from_str(&output.stderr)?;
    assert_eq!(
        (output.exit_code, &error["line"], &error["imported"]["messages"]),
        (6, &json!(7), &json!(3))
    );

    let remaining_lines: String = SAMPLE.split_inclusive('\n').skip(6).collect();
    assert_eq!(
        fixture.run_with_stdin(&["import", "store", "-"], remaining_lines.as_bytes()).exit_code,
        0
    );
    assert_eq!(fixture.run_successfully(&["export", "store"]), SAMPLE);
    Ok(())
}

#[test]
fn corruption_exits_with_4_and_salvage_recovers_other_messages() -> TestResult {
    let fixture = CliFixture::with_sample();
    assert_eq!(fixture.run_json(&["verify", "store"])[0]["sound"], true);
    let journal = fixture.get_path("store/0000000000000000.journal");
    let mut bytes = fs::read(&journal)?;
    let offset = bytes.windows(7).position(|window| window == b"deposit").unwrap();
    bytes[offset] ^= 1;
    fs::write(journal, bytes)?;

    assert!(
        fixture
            .assert_failure(&["browse", "store", "orders"], 4, "1 corrupt message")
            .stdout
            .ends_with("3 messages\n")
    );
    fixture.assert_failure(&["export", "store", "out.jsonl"], 4, "salvage");
    assert!(!fixture.get_path("out.jsonl").exists());
    assert!(
        fixture.assert_failure(&["verify", "store"], 4, "salvage").stdout.contains("is corrupt")
    );

    fixture.assert_failure(&["salvage", "store", "new"], 4, "the new store is ready");
    fixture.assert_failure(&["salvage", "store", "new"], 1, "not empty");
    assert!(fixture.run_successfully(&["verify", "new"]).contains("quarantined"));
    let remaining_lines: String =
        SAMPLE.split_inclusive('\n').filter(|line| !line.contains("deposit")).collect();
    assert_eq!(fixture.run_successfully(&["export", "new"]), remaining_lines);
    Ok(())
}

#[test]
fn output_escapes_terminal_control_characters() -> TestResult {
    let (fixture, control_text) =
        (CliFixture::new(), "a\u{1b}[2J\u{7}\r\nforged\u{7f}\u{9b}\u{202e}\u{2028}");
    let queue = json!({"queue": control_text});
    let message = |body| {
        json!({"message": {
            "in": queue, "id": control_text, "correlation_id": control_text, "type": control_text, "group": control_text, "reply_to": queue, "body": body,
            "properties": {control_text: {"string": control_text}},
            "dead_letter": {"cause": {"rejected": control_text}, "origin": queue, "deliveries": 1},
        }})
    };
    let lines = [
        message(json!({"text": control_text})),
        message(json!({"map": {control_text: {"char": "\u{1b}"}}})),
        json!({"subscription": {"client_id": control_text, "name": control_text, "topic": control_text}}),
        json!({control_text: {}}),
    ];
    let import_output = fixture.run_with_stdin(
        &["import", "store", "-"],
        lines.map(|line| line.to_string()).join("\n").as_bytes(),
    );
    assert!(import_output.stderr.contains("line 4"), "{}", import_output.stderr);

    let mut outputs = vec![
        import_output.stderr,
        fixture.assert_failure(&["list", control_text], 5, "no nookmq store").stderr,
    ];
    for arguments in
        [&["list", "store"][..], &["browse", "store", control_text], &["export", "store"]]
    {
        outputs.extend([
            fixture.run_successfully(arguments),
            fixture.run_successfully(&[arguments, &["--json"]].concat()),
        ]);
    }
    for printed in outputs {
        assert!(printed.contains("forged") && !printed.contains("\nforged"), "{printed:?}");
        assert!(
            printed.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)),
            "{printed:?}"
        );
    }
    assert_eq!(
        fixture.run_json(&["browse", "store", control_text])[0]["body"]["text"],
        control_text
    );
    Ok(())
}

#[test]
fn closed_stdout_exits_with_141_and_empty_stderr() -> TestResult {
    let fixture = CliFixture::new();
    let line = json!({"message": {"in": {"queue": "orders"}, "body": {"text": "x".repeat(400)}}})
        .to_string()
        + "\n";
    assert_eq!(
        fixture.run_with_stdin(&["import", "store", "-"], line.repeat(2000).as_bytes()).exit_code,
        0
    );
    for arguments in [
        &["browse", "store", "orders"][..],
        &["browse", "store", "orders", "--json"],
        &["export", "store"],
    ] {
        let mut child = fixture.create_command(arguments).spawn()?;
        child.stdout.take().unwrap().read_exact(&mut [0])?;
        let output = child.wait_with_output()?;
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &b""[..]));
    }
    Ok(())
}
