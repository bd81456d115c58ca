//! No-op tracing, for builds without the `tracing` feature.

use crate::error::Error;
use crate::message::Message;
use crate::names::Destination;
use crate::settings::ConsumerRequest;

pub(crate) struct Span;

impl Span {
    #[inline(always)]
    pub(crate) fn start_send(_: &Option<String>, _: &Destination, _: &Message) -> Self {
        Self
    }

    #[inline(always)]
    pub(crate) fn start_receive(_: &Option<String>, _: &ConsumerRequest) -> Self {
        Self
    }

    #[inline(always)]
    pub(crate) fn start_process(_: &Option<String>, _: &ConsumerRequest, _: &Message) -> Self {
        Self
    }

    #[inline(always)]
    pub(crate) fn start_settle(_: &'static str, _: Option<&Message>) -> Self {
        Self
    }

    #[inline(always)]
    pub(crate) fn in_scope<R>(&self, operation: impl FnOnce() -> R) -> R {
        operation()
    }

    #[inline(always)]
    pub(crate) fn end<R>(self, result: R) -> R {
        result
    }
}

#[inline(always)]
pub(crate) fn log_error(_: &Error) {}
