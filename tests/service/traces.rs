//! Spans and events of the `tracing` feature.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, OnceLock};

use nookmq::{AckMode, Broker, Message, Outcome::Done, Queue};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::common::*;

#[derive(Clone, Debug, Default)]
struct Fields(BTreeMap<&'static str, String>);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.insert(field.name(), format!("{value:?}"));
    }
}

/// Records only spans and events that mention a queue named `traced.*`, because other tests run
/// concurrently.
#[derive(Default)]
struct Recorder(Mutex<Vec<Fields>>);

const IGNORED_SPAN_ID: u64 = u64::MAX;

thread_local!(static CURRENT_SPAN_ID: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

impl Recorder {
    fn get_or_install() -> &'static Self {
        static RECORDER: OnceLock<Arc<Recorder>> = OnceLock::new();
        RECORDER.get_or_init(|| {
            let recorder = Arc::new(Self::default());
            tracing::subscriber::set_global_default(recorder.clone()).unwrap();
            recorder
        })
    }

    fn record_fields(&self, populate: impl FnOnce(&mut Fields)) -> u64 {
        let mut fields = Fields::default();
        populate(&mut fields);
        if !fields.0.values().any(|value| value.contains("traced.")) {
            return IGNORED_SPAN_ID;
        }
        let mut records = self.0.lock().unwrap();
        if let Some(parent) = records.get(CURRENT_SPAN_ID.get().wrapping_sub(1) as usize) {
            fields.0.insert("parent", parent.0["otel.name"].clone());
        }
        records.push(fields);
        records.len() as u64
    }

    /// Formats the fields `names` of each record that mentions `queue`, with `-` for an unset
    /// field.
    fn format_rows(&self, queue: &str, names: &[&str]) -> Vec<String> {
        let records = self.0.lock().unwrap();
        let matching_records =
            records.iter().filter(|fields| fields.0.values().any(|value| value.contains(queue)));
        matching_records
            .map(|fields| {
                names
                    .iter()
                    .map(|name| fields.0.get(name).map_or("-", |value| value))
                    .collect::<Vec<_>>()
                    .join(" | ")
            })
            .collect()
    }
}

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "nookmq"
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        Id::from_u64(self.record_fields(|fields| span.record(fields)))
    }

    fn record(&self, span: &Id, values: &Record<'_>) {
        if let Some(fields) = self.0.lock().unwrap().get_mut(span.into_u64() as usize - 1) {
            values.record(fields);
        }
    }

    fn event(&self, event: &Event<'_>) {
        self.record_fields(|fields| event.record(fields));
    }

    fn enter(&self, span: &Id) {
        CURRENT_SPAN_ID.set(span.into_u64());
    }

    fn exit(&self, _: &Id) {
        CURRENT_SPAN_ID.set(0);
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

#[test]
fn send_receive_and_settle_spans_follow_opentelemetry_conventions() {
    let recorder = Recorder::get_or_install();
    run_in_memory(Broker::builder(), |fixture| {
        let (session, queue) =
            (fixture.create_session(AckMode::Individual), Queue::new("traced.pull")?);
        let id = session.send(&queue, Message::text("secret").with_correlation_id("c\n1"))?;
        session.send(&queue, Message::empty().with_priority(10)).unwrap_err();
        let consumer = session.create_consumer(&queue)?;
        consumer.receive()?.acknowledge()?;
        let names = [
            "otel.name",
            "otel.kind",
            "messaging.system",
            "messaging.operation.type",
            "messaging.message.id",
            "messaging.message.conversation_id",
            "error.type",
        ];
        assert_eq!(
            recorder.format_rows("traced.pull", &names),
            [
                format!(r"send traced.pull | client | nookmq | send | {id} | c\n1 | -"),
                "send traced.pull | client | nookmq | send | - | - | InvalidPriority".into(),
                format!(r"receive traced.pull | client | nookmq | receive | {id} | c\n1 | -"),
                format!(r"ack traced.pull | client | nookmq | settle | {id} | c\n1 | -"),
            ]
        );
        assert!(!format!("{:?}", recorder.0).contains("secret"));
        Ok(())
    });
}

#[test]
fn handler_runs_in_process_span_and_failures_emit_events() {
    let recorder = Recorder::get_or_install();
    run_in_memory(Broker::builder(), |fixture| {
        let (queue, output_queue) = (Queue::new("traced.push")?, Queue::new("traced.out")?);
        fixture.sender.send(&queue, "fails")?;
        fixture.sender.send(&queue, "works")?;
        let results = fixture.sender.create_consumer(&output_queue)?;
        let pool = fixture.factory.workers(&queue).start(move |job| {
            match (&*get_text(&job), job.redelivered()) {
                ("works", _) => Ok(job.send(&output_queue, "m").map(|_| Done)?),
                (_, false) => Err("red\u{1b}[31m".into()),
                (_, true) => Ok(nookmq::Outcome::DeadLetter("two\nlines".into())),
            }
        })?;
        results.receive()?;
        pool.drain(TEST_TIMEOUT)?;
        let names = [
            "otel.name",
            "parent",
            "messaging.nookmq.outcome",
            "otel.status_code",
            "message",
            "cause",
        ];
        assert_eq!(
            recorder.format_rows("traced.push", &names)[2..],
            [
                "process traced.push | - | - | error | - | -",
                r"- | - | - | - | a handler on queue traced.push failed: red\u{1b}[31m | -",
                "process traced.push | - | dead_letter | - | - | -",
                r"- | - | - | - | a message became a dead letter | rejected: two\nlines",
                "process traced.push | - | done | - | - | -",
                "send traced.out | process traced.push | - | - | - | -",
            ]
        );
        Ok(())
    });
}
