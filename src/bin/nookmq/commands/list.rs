//! The `list` command.

use indicatif::{HumanBytes, HumanDuration};
use nookmq::{Broker, QueueName, QueueStats};
use serde::Serialize;

use super::error::Result;
use super::output::Output;

#[derive(Serialize)]
struct QueueRow<'a> {
    name: &'a QueueName,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<&'a str>,
    depth: u64,
    ready: u64,
    blocked: u64,
    delayed: u64,
    bytes: u64,
    oldest_age_ms: Option<u128>,
}

impl<'a> From<&'a QueueStats> for QueueRow<'a> {
    fn from(stats: &'a QueueStats) -> Self {
        Self {
            name: &stats.name,
            topic: stats.destination.is_topic().then(|| stats.destination.name()),
            depth: stats.depth(),
            ready: stats.ready,
            blocked: stats.blocked,
            delayed: stats.delayed,
            bytes: stats.bytes,
            oldest_age_ms: stats.oldest_age.map(|age| age.as_millis()),
        }
    }
}

pub fn list_queues(broker: &Broker, output: &mut Output) -> Result {
    let queues = broker.stats()?.queues;
    if queues.is_empty() {
        return output.print_text("The store is empty.");
    }
    let headings = ["DEPTH", "READY", "BLOCKED", "DELAYED", "SIZE", "OLDEST"];
    output.print_text(&format_row(headings.map(String::from), "NAME"))?;
    for stats in &queues {
        let row = QueueRow::from(stats);
        let [depth, ready, blocked, delayed] =
            [row.depth, row.ready, row.blocked, row.delayed].map(|count| count.to_string());
        let size = HumanBytes(row.bytes).to_string();
        let age = stats.oldest_age.map_or("-".into(), |age| format!("{:#}", HumanDuration(age)));
        let name = row
            .topic
            .map_or(row.name.to_string(), |topic| format!("{}, to topic {topic}", row.name));
        output.print_result(&row, || {
            [format_row([depth, ready, blocked, delayed, size, age], &name)]
        })?;
    }
    Ok(())
}

/// The name is the last column, so that its width cannot misalign the other columns.
fn format_row([depth, ready, blocked, delayed, size, age]: [String; 6], name: &str) -> String {
    format!("{depth:>8} {ready:>8} {blocked:>8} {delayed:>8} {size:>11} {age:>6}  {name}")
}
