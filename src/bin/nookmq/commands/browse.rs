//! The `browse` command.

use std::fmt::Write;
use std::time::SystemTime;

use nookmq::{Body, Broker, Message, Value};

use super::arguments::BrowseArguments;
use super::error::{CommandError, ExitStatus, Result};
use super::escape::truncate_str;
use super::output::{Output, format_count};
use super::progress;
use super::store::check_queue_exists;

/// Text output truncates a body or a value to these lengths.
const MAX_DISPLAY_BYTES: usize = 400;
const MAX_DISPLAY_ITEMS: usize = 20;

pub fn browse_messages(
    broker: &Broker,
    arguments: &BrowseArguments,
    output: &mut Output,
) -> Result {
    let queue = arguments.get_queue_name();
    check_queue_exists(broker, &queue)?;
    let mut message_count = 0;
    let mut corrupt_count = 0;
    let mut messages = broker.browse(&queue, &arguments.selector)?;
    let first = progress::run_with_indicator("Searching", || messages.next());
    for message in first.into_iter().chain(messages) {
        match message.map_err(CommandError::from) {
            Ok(message) => {
                output.print_result(&message, || format_message(&message))?;
                message_count += 1;
            }
            Err(error) if error.status == ExitStatus::Corrupt => corrupt_count += 1,
            Err(error) => return Err(error),
        }
        if Some(message_count) == arguments.limit {
            break;
        }
    }
    output.print_text(&format_count(message_count, "message"))?;
    if corrupt_count > 0 {
        let message = format!(
            "skipped {}; run `nookmq verify` for details",
            format_count(corrupt_count, "corrupt message")
        );
        return Err(CommandError::new(ExitStatus::Corrupt, message));
    }
    Ok(())
}

fn format_message(message: &Message) -> Vec<String> {
    let deliveries = message.delivery_count().saturating_sub(1);
    let dead_letter = message.dead_letter_info();
    let send = message.timestamp().zip(message.destination());
    let delivery_time = message.delivery_time().filter(|time| Some(*time) != message.timestamp());
    let headers = [
        ("sent", send.map(|(time, destination)| format!("{} to {destination}", format_time(time)))),
        ("priority", Some(message.priority().to_string())),
        ("deliveries", (deliveries > 0).then(|| deliveries.to_string())),
        ("not before", delivery_time.map(format_time)),
        ("expires", message.expiration().map(format_time)),
        ("correlation id", message.correlation_id().map(format_truncated)),
        ("type", message.message_type().map(format_truncated)),
        ("content type", message.content_type().map(format_truncated)),
        ("reply to", message.reply_to().map(ToString::to_string)),
        ("unit of order", message.unit_of_order().map(format_truncated)),
        ("group", message.group().map(format_truncated)),
        ("duplicate key", message.duplicate_key().map(format_truncated)),
        ("dead letter", dead_letter.map(|info| format!("from {}, {}", info.origin, info.cause))),
    ];
    let headers = headers.into_iter().filter_map(|(label, value)| Some((label, value?)));
    let properties = message.properties().filter(|(name, _)| !is_displayed_as_header(name));
    let properties = properties.map(|(name, value)| ("property", format_named_value(name, &value)));
    let lines = headers.chain(properties).chain([format_body(message.body())]);

    let id = message.id().map(|id| id.to_string()).unwrap_or_default();
    let lines = lines.map(|(label, value)| format!("  {label:<15} {value}").trim_end().to_owned());
    [id].into_iter().chain(lines).chain([String::new()]).collect()
}

fn is_displayed_as_header(property: &str) -> bool {
    property.starts_with("JMS_NookMQ_DeadLetter")
        || ["JMSXDeliveryCount", "JMSXState", "JMSXGroupID", "JMS_BEA_UnitOfOrder"]
            .contains(&property)
}

fn format_body(body: Body<'_>) -> (&'static str, String) {
    match body {
        Body::Empty => ("no body", String::new()),
        Body::Text(text) => ("text", format_truncated(text)),
        Body::Bytes(bytes) => ("bytes", format_value(&Value::from(bytes))),
        Body::Map(map) => {
            ("map", format_items(map.iter().map(|(name, item)| format_named_value(name, item))))
        }
        Body::Stream(items) => ("stream", format_items(items.iter().map(format_value))),
    }
}

fn format_items(items: impl ExactSizeIterator<Item = String>) -> String {
    let count = items.len();
    let mut text = items.take(MAX_DISPLAY_ITEMS).collect::<Vec<_>>().join(", ");
    if count > MAX_DISPLAY_ITEMS {
        _ = write!(text, " ... ({count} items)");
    }
    text
}

fn format_named_value(name: &str, item: &Value<'_>) -> String {
    format!("{} = {}", format_truncated(name), format_value(item))
}

/// Strings are quoted as in a selector, so that `'1'` and `1` are distinguishable.
fn format_value(value: &Value<'_>) -> String {
    match value {
        Value::String(text) => format!("'{}'", format_truncated(text).replace('\'', "''")),
        Value::Bytes(bytes) if bytes.len() > MAX_DISPLAY_BYTES / 2 => {
            format!("{} ... ({} bytes)", Value::from(&bytes[..MAX_DISPLAY_BYTES / 2]), bytes.len())
        }
        other => other.to_string(),
    }
}

fn format_truncated(text: &str) -> String {
    match truncate_str(text, MAX_DISPLAY_BYTES) {
        prefix if prefix.len() < text.len() => format!("{prefix} ... ({} bytes)", text.len()),
        text => text.to_owned(),
    }
}

fn format_time(time: SystemTime) -> String {
    let mut text = String::new();
    match write!(text, "{}", humantime::format_rfc3339_millis(time)) {
        Ok(()) => text,
        Err(_) => "after the year 9999".to_owned(),
    }
}
