//! `tracing` spans that follow OpenTelemetry's messaging conventions, and error events.
//!
//! Without a subscriber, each call costs one atomic load. User-supplied text is escaped before it
//! is recorded, because a subscriber may write it to a terminal unmodified.

use tracing::field::{Empty, display};
use tracing::{Level, error, level_enabled, warn};

use crate::error::{CommitError, Error};
use crate::message::{Message, SendError};
use crate::names::{Destination, MessageId};
use crate::settings::ConsumerRequest;
use crate::util::escape::Escaped;

/// The span of one operation. It closes on [`end`](Self::end) or on drop.
pub(crate) struct Span(Option<Box<tracing::Span>>);

/// A macro, because `tracing` requires a constant level, name and field list.
macro_rules! create_span {
    ($level:ident, $kind:literal, $type:literal, $name:expr, $client_id:expr, $destination:expr, $subscription:expr) => {{
        let (name, destination): (&str, Option<&Destination>) = ($name, $destination);
        let named_destination = destination.filter(|destination| !destination.is_temporary());
        tracing::span!(
            target: "nookmq",
            Level::$level,
            $type,
            otel.name = match named_destination {
                Some(destination) => format!("{name} {}", Escaped(destination.name())),
                None => name.to_owned(),
            },
            otel.kind = $kind,
            otel.status_code = Empty,
            messaging.system = "nookmq",
            messaging.operation.name = name,
            "messaging.operation.type" = $type,
            messaging.destination.name = escape_field(destination.map(Destination::name)),
            messaging.destination.temporary = (named_destination != destination).then_some(true),
            messaging.destination.subscription.name = escape_field($subscription),
            messaging.client.id = escape_field($client_id),
            messaging.message.id = Empty,
            messaging.message.conversation_id = Empty,
            messaging.nookmq.message.delivery_count = Empty,
            messaging.nookmq.outcome = Empty,
            "error.type" = Empty,
        )
    }};
}

pub(crate) fn escape_field(text: Option<&str>) -> Option<impl tracing::Value + '_> {
    text.map(|text| display(Escaped(text)))
}

fn get_subscription_name(request: &ConsumerRequest) -> Option<&str> {
    request.subscription.as_ref().map(|(_, name)| name.as_str())
}

impl Span {
    /// Calls `create` out of line, to keep the per-message hot paths small.
    #[inline(always)]
    fn start_if(is_enabled: bool, create: impl FnOnce() -> tracing::Span) -> Self {
        #[cold]
        #[inline(never)]
        fn start_span(create: impl FnOnce() -> tracing::Span) -> Span {
            let span = create();
            Span((!span.is_disabled()).then(|| Box::new(span)))
        }
        if is_enabled { start_span(create) } else { Self(None) }
    }

    /// The span kind is `client`, because `producer` requires that the message carries the context.
    #[inline(always)]
    pub(crate) fn start_send(
        client_id: &Option<String>,
        destination: &Destination,
        message: &Message,
    ) -> Self {
        Self::start_if(level_enabled!(Level::DEBUG), || {
            let span = create_span!(
                DEBUG,
                "client",
                "send",
                "send",
                client_id.as_deref(),
                Some(destination),
                None
            );
            span.record(
                "messaging.message.conversation_id",
                escape_field(message.correlation_id()),
            );
            span
        })
    }

    #[inline(always)]
    pub(crate) fn start_receive(client_id: &Option<String>, request: &ConsumerRequest) -> Self {
        Self::start_if(level_enabled!(Level::DEBUG), || {
            create_span!(
                DEBUG,
                "client",
                "receive",
                "receive",
                client_id.as_deref(),
                Some(&request.destination),
                get_subscription_name(request)
            )
        })
    }

    #[inline(always)]
    pub(crate) fn start_process(
        client_id: &Option<String>,
        request: &ConsumerRequest,
        message: &Message,
    ) -> Self {
        Self::start_if(level_enabled!(Level::INFO), || {
            let span = create_span!(
                INFO,
                "consumer",
                "process",
                "process",
                client_id.as_deref(),
                Some(&request.destination),
                get_subscription_name(request)
            );
            message.record(&span);
            span
        })
    }

    /// If `message` is `None`, the operation settles all messages of a session.
    #[inline(always)]
    pub(crate) fn start_settle(name: &'static str, message: Option<&Message>) -> Self {
        Self::start_if(level_enabled!(Level::DEBUG), || {
            let span = create_span!(
                DEBUG,
                "client",
                "settle",
                name,
                None,
                message.and_then(Message::destination),
                None
            );
            if let Some(message) = message {
                message.record(&span);
            }
            span
        })
    }

    /// Runs `operation` with this span as the parent of the spans that it creates.
    #[inline(always)]
    pub(crate) fn in_scope<R>(&self, operation: impl FnOnce() -> R) -> R {
        let _entered = self.0.as_ref().map(|span| span.enter());
        operation()
    }

    #[inline(always)]
    pub(crate) fn end<R: Traced>(self, result: R) -> R {
        if let Some(span) = self.0 {
            result.record(&span);
        }
        result
    }
}

/// An operation's result that records fields on the operation's span.
pub(crate) trait Traced {
    fn record(&self, _: &tracing::Span) {}
}

impl Traced for () {}

impl<T: Traced> Traced for Option<T> {
    fn record(&self, span: &tracing::Span) {
        if let Some(value) = self {
            value.record(span);
        }
    }
}

impl<T: Traced, E: Traced> Traced for Result<T, E> {
    #[cold]
    fn record(&self, span: &tracing::Span) {
        match self {
            Ok(value) => value.record(span),
            Err(error) => {
                span.record("otel.status_code", "error");
                error.record(span);
            }
        }
    }
}

impl Traced for MessageId {
    fn record(&self, span: &tracing::Span) {
        self.with_text(|id| span.record("messaging.message.id", escape_field(Some(id))));
    }
}

impl Traced for Message {
    fn record(&self, span: &tracing::Span) {
        self.id().record(span);
        span.record("messaging.message.conversation_id", escape_field(self.correlation_id()));
        span.record("messaging.nookmq.message.delivery_count", self.delivery_count());
    }
}

impl Traced for Error {
    fn record(&self, span: &tracing::Span) {
        span.record("error.type", get_variant_name(self));
    }
}

impl Traced for SendError {
    fn record(&self, span: &tracing::Span) {
        self.error().record(span);
    }
}

impl Traced for CommitError {
    fn record(&self, span: &tracing::Span) {
        self.error().record(span);
    }
}

/// Logs an error that cannot be returned to a caller.
pub(crate) fn log_error(error: &Error) {
    match error {
        Error::HandlerFailed { .. } | Error::NeverStarted => {
            warn!(target: "nookmq", { "error.type" = get_variant_name(error) }, "{error}")
        }
        _ => error!(target: "nookmq", { "error.type" = get_variant_name(error) }, "{error}"),
    }
}

fn get_variant_name(error: &Error) -> String {
    format!("{error:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}
