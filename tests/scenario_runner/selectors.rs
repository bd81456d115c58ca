//! Converts a line of `selectors.jsonl` into a scenario that evaluates the selector in a browser, a
//! queue consumer and a topic subscription.

use serde_json::{Map, Value as Json};

use super::command::{
    Attribute, Command, ConsumerOptions, DestinationSpec, Exception, SendOption,
    format_unknown_token, parse_property,
};
use super::script::{Failure, ScenarioStep};

const FIELDS: [&str; 7] =
    ["topic", "selector", "properties", "headers", "expect", "origin", "note"];

pub fn create_steps(line: usize, json: &str) -> Result<Vec<ScenarioStep>, Failure> {
    let commands = create_commands(&format!("selectors.line{line}"), json)
        .map_err(|reason| Failure { line, reason })?;
    let step = |(text, command): (&str, _)| ScenarioStep { line, text: text.into(), command };
    Ok(commands.into_iter().map(step).collect())
}

fn create_commands(name: &str, json: &str) -> Result<Vec<(&'static str, Command)>, String> {
    let case: Json = serde_json::from_str(json).map_err(|error| error.to_string())?;
    if let Some(field) = get_object(&case)?.keys().find(|field| !FIELDS.contains(&field.as_str())) {
        return Err(format_unknown_token(field));
    }
    let selector = get_string(&case["selector"])?;
    let (queue, topic) =
        (|| DestinationSpec::Queue(name.into()), || DestinationSpec::Topic(format!("{name}.all")));
    let create_consumer_command = |name: &str, from, selector: &str| Command::Consumer {
        name: name.into(),
        session: "s".into(),
        from,
        options: ConsumerOptions { selector: Some(selector.into()), ..ConsumerOptions::default() },
    };
    let get_expected_bodies = |is_present: bool| Vec::from_iter(is_present.then(|| "m".to_owned()));
    let create_browse_command = |is_selected| Command::Browse {
        session: "s".into(),
        queue: queue(),
        selector: Some(selector.into()),
        bodies: get_expected_bodies(is_selected),
    };
    let create_drain_command = |name: &str, is_selected| Command::Drain {
        consumers: vec![name.into()],
        bodies: get_expected_bodies(is_selected),
        ordered: true,
    };
    let create_send_command = |to| {
        parse_send_options(&case).map(|options| Command::Send {
            session: "s".into(),
            to,
            body: "m".into(),
            options,
        })
    };
    let expect_invalid_selector =
        |command| Command::Error(Exception::InvalidSelector, Box::new(command));

    let mut commands = vec![
        ("connect", Command::Connection { name: "c".into(), client_id: None, unit_of_order: None }),
        ("start", Command::Start("c".into())),
        (
            "session",
            Command::Session {
                name: "s".into(),
                connection: "c".into(),
                mode: nookmq::AckMode::Auto,
            },
        ),
    ];
    match get_string(&case["expect"])? {
        "invalid" => commands.extend([
            ("browse", expect_invalid_selector(create_browse_command(false))),
            ("consume", expect_invalid_selector(create_consumer_command("k", queue(), selector))),
            (
                "subscribe",
                expect_invalid_selector(create_consumer_command("sub", topic(), selector)),
            ),
        ]),
        expected @ ("match" | "no-match") => {
            let is_selected = expected == "match";
            commands.extend([
                ("subscribe", create_consumer_command("sub", topic(), selector)),
                ("publish", create_send_command(topic())?),
                ("drain the subscription", create_drain_command("sub", is_selected)),
                ("send", create_send_command(queue())?),
                ("browse", create_browse_command(is_selected)),
                ("consume", create_consumer_command("k", queue(), selector)),
                ("drain the queue", create_drain_command("k", is_selected)),
                ("consume the rest", create_consumer_command("rest", queue(), "")),
                ("drain the rest", create_drain_command("rest", !is_selected)),
            ]);
        }
        other => return Err(format_unknown_token(other)),
    }
    Ok(commands)
}

fn parse_send_options(case: &Json) -> Result<Vec<SendOption>, String> {
    let mut attributes = Vec::new();
    for (name, typed) in get_object(&case["properties"])? {
        attributes.push(parse_property(
            get_string(&typed["type"])?,
            name,
            get_string(&typed["value"])?,
        )?);
    }
    for (name, value) in get_object(&case["headers"])? {
        attributes.push(match name.as_str() {
            "JMSPriority" => {
                Attribute::Priority(value.as_i64().ok_or("JMSPriority must be an integer")?)
            }
            "JMSDeliveryMode" => match get_string(value)? {
                "PERSISTENT" => Attribute::Persistent(true),
                "NON_PERSISTENT" => Attribute::Persistent(false),
                other => return Err(format_unknown_token(other)),
            },
            "JMSType" => Attribute::Type(get_string(value)?.into()),
            "JMSCorrelationID" => Attribute::CorrelationId(get_string(value)?.into()),
            // The send sets these headers, and the format guarantees the same result for any value.
            "JMSTimestamp" | "JMSMessageID" => continue,
            other => return Err(format_unknown_token(other)),
        });
    }
    Ok(attributes.into_iter().map(SendOption::Set).collect())
}

fn get_string(json: &Json) -> Result<&str, String> {
    json.as_str().ok_or_else(|| format!("expected a string, found {json}"))
}

fn get_object(json: &Json) -> Result<&Map<String, Json>, String> {
    json.as_object().ok_or_else(|| format!("expected an object, found {json}"))
}
