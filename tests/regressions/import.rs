//! The memory usage of an import.

use std::io::Cursor;

use nookmq::{Broker, Limits, Message, Value};

use crate::common::{create_queue, create_session};

const MESSAGE_SIZE: usize = 1 << 20;

fn create_broker() -> Broker {
    Broker::builder().limits(Limits::new().message_size(MESSAGE_SIZE)).in_memory().unwrap()
}

#[test]
fn oversized_line_is_rejected_before_it_is_read_completely() {
    let line_bytes = 11 * MESSAGE_SIZE / 2;
    for body in [
        format!(r#"{{"text":"{}"}}"#, "x".repeat(line_bytes)),
        format!(r#"{{"bytes":"{}"}}"#, "A".repeat(line_bytes)),
        format!(r#"{{"stream":[{}"null"]}}"#, r#""null","#.repeat(line_bytes / 7)),
    ] {
        let mut input =
            Cursor::new(format!(r#"{{"message":{{"in":{{"queue":"q"}},"body":{body}}}}}"#));
        let broker = create_broker();
        let mut result = None;
        let allocations = allocation_counter::measure(|| result = Some(broker.import(&mut input)));

        let error = result.unwrap().unwrap_err();
        // The capacity of the line buffer is up to twice its length.
        assert!(allocations.bytes_max < 7 * MESSAGE_SIZE as u64, "{allocations:?}");
        assert!(input.position() < 3 * MESSAGE_SIZE as u64, "read {} bytes", input.position());
        assert_eq!(error.line, 1);
        assert!(error.to_string().contains("message_size limit of 1048576 bytes"), "{error}");
    }
}

#[test]
fn message_near_size_limit_is_imported_in_every_encoding() {
    let size = MESSAGE_SIZE - 100;
    let item_count = size / size_of::<Value<'_>>();
    for message in [
        Message::text("\u{1}".repeat(size)),
        Message::text("\",\\".repeat(size / 3)),
        Message::bytes(vec![0xff; size]),
        Message::stream(vec![Value::Double(-f64::MIN_POSITIVE); item_count]),
    ] {
        let source = create_broker();
        create_session(&source, nookmq::AckMode::Auto).send(create_queue("q"), message).unwrap();
        let mut export = Vec::new();
        source.export(&mut export).unwrap();
        assert_eq!(create_broker().import(&export[..]).unwrap().messages, 1);
    }
}
