//! Every later version must open the stores in `tests/fixtures`. Never change their files.
//!
//! Versions that wrote format 1 ran `write_fixture_store`. For `store-1-crashed`, the process
//! exited instead of closing the broker.

use crate::browse_texts;
use crate::common::{create_queue, create_session};
use nookmq::{
    AckMode, Broker, Consumer, DeadLetterCause, Delivery, ManualClock, Message, Policy, QueueName,
    Topic, Value,
};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

const HOUR: Duration = Duration::from_secs(3600);

fn open_broker(directory: &Path) -> (Broker, ManualClock) {
    let clock = ManualClock::new();
    clock.set(SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    let broker = Broker::builder()
        .clock(&clock)
        .segment_size(1024)
        .policy("parking", Policy::new().park_units(true))
        .policy("prices", Policy::new().last_value_property("symbol"))
        .open(directory);
    (broker.unwrap(), clock)
}

fn create_consumer(broker: &Broker, name: &str) -> Consumer {
    create_session(broker, AckMode::Individual).create_consumer(create_queue(name)).unwrap()
}

fn receive_delivery(consumer: &Consumer) -> Delivery {
    consumer.try_receive().unwrap().expect("no message is available")
}

fn create_property_values() -> Vec<Value<'static>> {
    vec![
        true.into(),
        (-1_i8).into(),
        2_i16.into(),
        3_i32.into(),
        4_i64.into(),
        0.5_f32.into(),
        0.25_f64.into(),
        "é".into(),
    ]
}

fn create_stream_items() -> Vec<Value<'static>> {
    [create_property_values(), vec![Value::Null, Value::Char('c'), Value::Bytes(vec![0, 1].into())]]
        .concat()
}

/// Writes the content from which the fixture store was generated.
fn write_fixture_store(directory: &Path) {
    let (broker, _) = open_broker(directory);
    let sender = create_session(&broker, AckMode::Auto);
    let send = |name, message| _ = sender.send(create_queue(name), message).unwrap();
    let mut full_message = Message::text("full")
        .with_priority(7)
        .with_correlation_id("c-1")
        .with_message_type("order")
        .with_content_type("text/plain")
        .with_reply_to(create_queue("replies"))
        .with_group("g")
        .with_duplicate_key("once");
    create_property_values()
        .into_iter()
        .enumerate()
        .for_each(|(index, value)| full_message.set_property(format!("p{index}"), value));
    let bodies = [
        Message::empty(),
        Message::bytes(vec![0, 255]),
        Message::map([("k", 1)]),
        Message::stream(create_stream_items()),
    ];
    bodies.into_iter().chain([full_message]).for_each(|message| send("kinds", message));
    send("times", Message::text("retried"));
    receive_delivery(&create_consumer(&broker, "times")).retry_after(HOUR).unwrap();
    for _ in 0..30 {
        send("passing", Message::text("makes compaction copy all the above"));
        receive_delivery(&create_consumer(&broker, "passing")).acknowledge().unwrap();
    }
    send("times", Message::text("expires").with_time_to_live(HOUR));
    send("times", Message::text("delayed").with_delay(2 * HOUR));
    send("parking", Message::text("dead").with_unit_of_order("u"));
    send("parking", Message::text("parked").with_unit_of_order("u"));
    receive_delivery(&create_consumer(&broker, "parking")).dead_letter("why").unwrap();
    send("prices", Message::text("old").with_property("symbol", "x"));
    let news = Topic::new("news").unwrap();
    sender.consumer(&news).shared_durable("all").create().unwrap();
    sender.consumer(&news).shared_durable("urgent").selector("urgent").create().unwrap();
    sender.send(&news, Message::text("shared").with_property("urgent", true)).unwrap();
    broker.close().unwrap();
}

fn check_fixture_store(directory: &Path) {
    assert!(nookmq::verify_store(directory, |_| {}).unwrap().is_sound());
    let (broker, clock) = open_broker(directory);
    let sender = create_session(&broker, AckMode::Auto);
    sender.send(create_queue("kinds"), Message::text("again").with_duplicate_key("once")).unwrap();
    let kinds =
        create_session(&broker, AckMode::Auto).create_consumer(create_queue("kinds")).unwrap();
    let full_message = receive_delivery(&kinds);
    assert_eq!(
        (full_message.as_text(), full_message.priority(), full_message.group()),
        (Some("full"), 7, Some("g"))
    );
    assert_eq!(
        (full_message.correlation_id(), full_message.message_type()),
        (Some("c-1"), Some("order"))
    );
    assert_eq!(
        (full_message.content_type(), full_message.timestamp()),
        (Some("text/plain"), Some(clock.now()))
    );
    assert_eq!(full_message.reply_to().unwrap().name(), "replies");
    for (index, value) in create_property_values().into_iter().enumerate() {
        assert_eq!(full_message.property(&format!("p{index}")), Some(value));
    }
    assert!(matches!(receive_delivery(&kinds).body(), nookmq::Body::Empty));
    assert_eq!(receive_delivery(&kinds).as_bytes(), Some(&[0, 255][..]));
    assert_eq!(
        receive_delivery(&kinds).as_map(),
        Some(&BTreeMap::from([("k".to_owned(), 1.into())]))
    );
    assert_eq!(receive_delivery(&kinds).as_stream(), Some(&create_stream_items()[..]));
    assert!(kinds.try_receive().unwrap().is_none() && browse_texts(&broker, "passing").is_empty());

    let dead = receive_delivery(&create_consumer(&broker, "DLQ.parking"));
    assert_eq!(dead.dead_letter_info().unwrap().cause, DeadLetterCause::Rejected("why".into()));
    let parking = create_consumer(&broker, "parking");
    assert!(parking.try_receive().unwrap().is_none());
    assert!(broker.resume_unit(create_queue("parking"), "u").unwrap());
    assert_eq!(receive_delivery(&parking).as_text(), Some("parked"));

    assert_eq!(browse_texts(&broker, "prices"), ["old"]);
    sender.send(create_queue("prices"), Message::text("new").with_property("symbol", "x")).unwrap();
    assert_eq!(browse_texts(&broker, "prices"), ["new"]);

    sender.send(Topic::new("news").unwrap(), Message::text("unselected")).unwrap();
    let get_depth = |name| broker.queue_stats(QueueName::durable(None, name)).unwrap().depth();
    assert_eq!((get_depth("all"), get_depth("urgent")), (2, 1));

    let times = broker.queue_stats(create_queue("times")).unwrap();
    assert_eq!((times.ready, times.delayed), (1, 2));
    let times =
        create_session(&broker, AckMode::Auto).create_consumer(create_queue("times")).unwrap();
    for expected in [("retried", 2), ("delayed", 1)] {
        clock.advance(HOUR);
        let delivery = receive_delivery(&times);
        assert_eq!((delivery.as_text().unwrap(), delivery.delivery_count()), expected);
        assert!(times.try_receive().unwrap().is_none());
    }
}

#[test]
fn format_1_stores_open_with_all_content() {
    for name in ["store-1", "store-1-closed", "store-1-crashed"] {
        let temp_directory = tempfile::tempdir().unwrap();
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
        for file in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
            fs::write(temp_directory.path().join(file.file_name()), fs::read(file.path()).unwrap())
                .unwrap();
        }
        check_fixture_store(temp_directory.path());
    }
}

/// If `NOOKMQ_NEW_FIXTURE` is set, the store is also written to that directory, as the fixture for
/// a new format.
#[test]
fn newly_written_store_opens_with_all_content() {
    if let Some(directory) = std::env::var_os("NOOKMQ_NEW_FIXTURE") {
        write_fixture_store(directory.as_ref());
    }
    let temp_directory = tempfile::tempdir().unwrap();
    write_fixture_store(temp_directory.path());
    check_fixture_store(temp_directory.path());
}
