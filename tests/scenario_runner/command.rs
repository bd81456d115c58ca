//! One line of a scenario. Every token is validated before the scenario runs, so that a typo cannot
//! satisfy an `error` line.

use std::fmt::Display;
use std::str::FromStr;

use nookmq::{AckMode, Value};

pub type HandleName = String;

pub enum Command {
    Connection {
        name: HandleName,
        client_id: Option<String>,
        unit_of_order: Option<String>,
    },
    Start(HandleName),
    Stop(HandleName),
    Session {
        name: HandleName,
        connection: HandleName,
        mode: AckMode,
    },
    Close(HandleName),
    Send {
        session: HandleName,
        to: DestinationSpec,
        body: String,
        options: Vec<SendOption>,
    },
    Reply {
        session: HandleName,
        consumer: HandleName,
        body: String,
    },
    Consumer {
        name: HandleName,
        session: HandleName,
        from: DestinationSpec,
        options: ConsumerOptions,
    },
    Receive {
        consumer: HandleName,
        body: String,
        checks: Vec<Check>,
    },
    Drain {
        consumers: Vec<HandleName>,
        bodies: Vec<String>,
        ordered: bool,
    },
    ReceiveNone(HandleName),
    Ack {
        consumer: HandleName,
        body: String,
    },
    Recover(HandleName),
    Commit(HandleName),
    Rollback(HandleName),
    Browse {
        session: HandleName,
        queue: DestinationSpec,
        selector: Option<String>,
        bodies: Vec<String>,
    },
    TempQueue {
        name: HandleName,
        session: HandleName,
    },
    TempTopic {
        name: HandleName,
        session: HandleName,
    },
    Delete(HandleName),
    Unsubscribe {
        session: HandleName,
        name: String,
    },
    Advance(u64),
    Restart,
    Error(Exception, Box<Command>),
}

pub enum DestinationSpec {
    Queue(String),
    Topic(String),
    Temporary(HandleName),
}

/// A header or property that a send can set and a receive can check.
pub enum Attribute {
    Priority(i64),
    Persistent(bool),
    CorrelationId(String),
    Type(String),
    ReplyTo(DestinationSpec),
    UnitOfOrder(String),
    Property(String, Value<'static>),
}

/// Numbers are `i64`, so that a scenario can specify a value that the API cannot represent.
pub enum SendOption {
    Set(Attribute),
    TimeToLive(i64),
    Delay(i64),
}

pub enum Check {
    Has(Attribute),
    Redelivered(bool),
    DeliveryCount(u32),
    Destination(DestinationSpec),
    Expires(bool),
    Absent(String),
    CorrelatesWith(String),
}

#[derive(Default)]
pub struct ConsumerOptions {
    pub selector: Option<String>,
    pub no_local: bool,
    pub exclusive: bool,
    pub subscription: Option<Subscription>,
}

pub enum Subscription {
    Durable(String),
    Shared(String),
    SharedDurable(String),
}

/// The JMS exception that corresponds to an error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exception {
    IllegalState,
    InvalidDestination,
    InvalidSelector,
    InvalidClientId,
    /// `JMSException`, which matches every error.
    Any,
}

pub struct TokenReader<'a>(&'a [String]);

impl<'a> TokenReader<'a> {
    pub fn new(tokens: &'a [String]) -> Self {
        Self(tokens)
    }

    pub fn read_token(&mut self, expected: &str) -> Result<&'a str, String> {
        Ok(self.0.split_off_first().ok_or_else(|| format!("expected {expected}"))?)
    }

    /// Parses all remaining tokens.
    pub fn read_remaining<T>(
        &mut self,
        parse_token: impl FnMut(&'a str) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        std::mem::take(&mut self.0).iter().map(String::as_str).map(parse_token).collect()
    }

    pub fn expect_end(&self) -> Result<(), String> {
        self.0.first().map_or(Ok(()), |token| Err(format_unknown_token(token)))
    }

    fn read_handle(&mut self) -> Result<HandleName, String> {
        self.read_token("a handle").map(Into::into)
    }

    fn read_destination(&mut self) -> Result<DestinationSpec, String> {
        parse_destination(self.read_token("a destination")?)
    }

    fn read_body(&mut self) -> Result<String, String> {
        parse_body(self.read_token("a body")?)
    }

    /// Consumes the next token if it starts with `prefix`, and returns its remainder.
    fn read_with_prefix(&mut self, prefix: &str) -> Option<String> {
        let rest = self.0.first()?.strip_prefix(prefix)?;
        self.0 = &self.0[1..];
        Some(rest.into())
    }
}

impl Command {
    pub fn parse(name: &str, tokens: &mut TokenReader<'_>) -> Result<Self, String> {
        Ok(match name {
            "connection" => parse_connection(tokens)?,
            "start" => Self::Start(tokens.read_handle()?),
            "stop" => Self::Stop(tokens.read_handle()?),
            "session" => Self::Session {
                name: tokens.read_handle()?,
                connection: tokens.read_handle()?,
                mode: parse_ack_mode(tokens.read_token("a mode")?)?,
            },
            "close" => Self::Close(tokens.read_handle()?),
            "send" => Self::Send {
                session: tokens.read_handle()?,
                to: tokens.read_destination()?,
                body: tokens.read_body()?,
                options: tokens.read_remaining(parse_send_option)?,
            },
            "reply" => Self::Reply {
                session: tokens.read_handle()?,
                consumer: tokens.read_handle()?,
                body: tokens.read_body()?,
            },
            "consumer" => Self::Consumer {
                name: tokens.read_handle()?,
                session: tokens.read_handle()?,
                from: tokens.read_destination()?,
                options: parse_consumer_options(tokens)?,
            },
            "receive" => match (tokens.read_handle()?, tokens.read_token("a body or `none`")?) {
                (consumer, "none") => Self::ReceiveNone(consumer),
                (consumer, token) => Self::Receive {
                    consumer,
                    body: parse_body(token)?,
                    checks: tokens.read_remaining(parse_check)?,
                },
            },
            "drain" => Self::Drain {
                consumers: vec![tokens.read_handle()?],
                bodies: tokens.read_remaining(parse_body)?,
                ordered: true,
            },
            "drain-unordered" => Self::Drain {
                consumers: tokens.read_handle()?.split(',').map(Into::into).collect(),
                bodies: tokens.read_remaining(parse_body)?,
                ordered: false,
            },
            "ack" => Self::Ack { consumer: tokens.read_handle()?, body: tokens.read_body()? },
            "recover" => Self::Recover(tokens.read_handle()?),
            "commit" => Self::Commit(tokens.read_handle()?),
            "rollback" => Self::Rollback(tokens.read_handle()?),
            "browse" => Self::Browse {
                session: tokens.read_handle()?,
                queue: tokens.read_destination()?,
                selector: tokens.read_with_prefix("selector="),
                bodies: tokens.read_remaining(parse_body)?,
            },
            "temp-queue" => {
                Self::TempQueue { name: tokens.read_handle()?, session: tokens.read_handle()? }
            }
            "temp-topic" => {
                Self::TempTopic { name: tokens.read_handle()?, session: tokens.read_handle()? }
            }
            "delete" => Self::Delete(tokens.read_handle()?),
            "unsubscribe" => Self::Unsubscribe {
                session: tokens.read_handle()?,
                name: tokens.read_token("a subscription")?.into(),
            },
            "advance" => Self::Advance(parse_value(tokens.read_token("milliseconds")?)?),
            "restart" => Self::Restart,
            "error" => {
                let exception = parse_exception(tokens.read_token("a kind of error")?)?;
                Self::Error(
                    exception,
                    Box::new(Self::parse(tokens.read_token("a command")?, tokens)?),
                )
            }
            _ => return Err(format_unknown_token(name)),
        })
    }
}

pub fn format_unknown_token(token: &str) -> String {
    format!("unknown token {token:?}")
}

fn parse_value<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error| format!("invalid value {text:?}: {error}"))
}

fn parse_body(token: &str) -> Result<String, String> {
    if token.contains('=') || token == "none" {
        Err(format_unknown_token(token))
    } else {
        Ok(token.into())
    }
}

fn parse_destination(token: &str) -> Result<DestinationSpec, String> {
    match token.split_once(':') {
        Some(("queue", name)) => Ok(DestinationSpec::Queue(name.into())),
        Some(("topic", name)) => Ok(DestinationSpec::Topic(name.into())),
        Some(("temp", handle)) => Ok(DestinationSpec::Temporary(handle.into())),
        _ => Err(format_unknown_token(token)),
    }
}

fn parse_ack_mode(token: &str) -> Result<AckMode, String> {
    match token {
        "auto" => Ok(AckMode::Auto),
        "client" => Ok(AckMode::Client),
        "dups-ok" => Ok(AckMode::DupsOk),
        "transacted" => Ok(AckMode::Transacted),
        "individual" => Ok(AckMode::Individual),
        _ => Err(format_unknown_token(token)),
    }
}

fn parse_exception(token: &str) -> Result<Exception, String> {
    match token {
        "IllegalStateException" => Ok(Exception::IllegalState),
        "InvalidDestinationException" => Ok(Exception::InvalidDestination),
        "InvalidSelectorException" => Ok(Exception::InvalidSelector),
        "InvalidClientIDException" => Ok(Exception::InvalidClientId),
        "JMSException" => Ok(Exception::Any),
        _ => Err(format_unknown_token(token)),
    }
}

fn parse_connection(tokens: &mut TokenReader<'_>) -> Result<Command, String> {
    let name = tokens.read_handle()?;
    let (mut client_id, mut unit_of_order) = (None, None);
    for token in tokens.read_remaining(Ok)? {
        match token.split_once('=') {
            Some(("client-id", id)) => client_id = Some(id.into()),
            Some(("unit-of-order", unit)) => unit_of_order = Some(unit.into()),
            _ => return Err(format_unknown_token(token)),
        }
    }
    Ok(Command::Connection { name, client_id, unit_of_order })
}

fn parse_consumer_options(tokens: &mut TokenReader<'_>) -> Result<ConsumerOptions, String> {
    let mut options = ConsumerOptions::default();
    let mut subscriptions = Vec::new();
    for token in tokens.read_remaining(Ok)? {
        match token.split_once('=') {
            None if token == "no-local" => options.no_local = true,
            None if token == "exclusive" => options.exclusive = true,
            Some(("selector", text)) => options.selector = Some(text.into()),
            Some(("durable", name)) => subscriptions.push(Subscription::Durable(name.into())),
            Some(("shared", name)) => subscriptions.push(Subscription::Shared(name.into())),
            Some(("shared-durable", name)) => {
                subscriptions.push(Subscription::SharedDurable(name.into()))
            }
            _ => return Err(format_unknown_token(token)),
        }
    }
    options.subscription = subscriptions.pop();
    if subscriptions.is_empty() {
        Ok(options)
    } else {
        Err("more than one subscription name".into())
    }
}

fn parse_send_option(token: &str) -> Result<SendOption, String> {
    Ok(match token.split_once('=') {
        Some(("ttl", text)) => SendOption::TimeToLive(parse_value(text)?),
        Some(("delay", text)) => SendOption::Delay(parse_value(text)?),
        _ => SendOption::Set(parse_attribute(token)?),
    })
}

fn parse_check(token: &str) -> Result<Check, String> {
    Ok(match token.split_once('=') {
        Some(("redelivered", text)) => Check::Redelivered(parse_value(text)?),
        Some(("delivery-count", text)) => Check::DeliveryCount(parse_value(text)?),
        Some(("destination", text)) => Check::Destination(parse_destination(text)?),
        Some(("expires", text)) => Check::Expires(parse_value(text)?),
        Some(("absent", name)) => Check::Absent(name.into()),
        Some(("answers", body)) => Check::CorrelatesWith(body.into()),
        _ => Check::Has(parse_attribute(token)?),
    })
}

fn parse_attribute(token: &str) -> Result<Attribute, String> {
    let (key, text) = token.split_once('=').ok_or_else(|| format_unknown_token(token))?;
    Ok(match key {
        "priority" => Attribute::Priority(parse_value(text)?),
        "persistent" => Attribute::Persistent(parse_value(text)?),
        "correlation-id" => Attribute::CorrelationId(text.into()),
        "type" => Attribute::Type(text.into()),
        "reply-to" => Attribute::ReplyTo(parse_destination(text)?),
        "unit-of-order" => Attribute::UnitOfOrder(text.into()),
        "group" => parse_property("string", "JMSXGroupID", text)?,
        _ => {
            let (kind, name) = key.split_once(':').ok_or_else(|| format_unknown_token(token))?;
            parse_property(kind, name, text)?
        }
    })
}

pub fn parse_property(kind: &str, name: &str, text: &str) -> Result<Attribute, String> {
    let value = match kind {
        "bool" => Value::Bool(parse_value(text)?),
        "byte" => Value::Byte(parse_value(text)?),
        "short" => Value::Short(parse_value(text)?),
        "int" => Value::Int(parse_value(text)?),
        "long" => Value::Long(parse_value(text)?),
        "float" => Value::Float(parse_value(text)?),
        "double" => Value::Double(parse_value(text)?),
        "string" => Value::String(text.to_owned().into()),
        _ => return Err(format_unknown_token(kind)),
    };
    Ok(Attribute::Property(name.into(), value))
}
