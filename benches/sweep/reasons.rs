//! Why some cases inherently cost more than the baseline, and their reference costs.

use crate::backend::Backend;
use crate::cases::{BenchmarkCase, CaseKind};
use crate::common::interfaces::Interface;

/// Over AMQP, with this many consumers each receives too few messages to start prefetching.
pub const NO_PREFETCH_CONSUMER_COUNT: u64 = 100;

pub struct Reason {
    pub text: &'static str,
    pub reference_cost: ReferenceCost,
}

/// The inherent cost of a case's work.
pub enum ReferenceCost {
    /// The same flow with no broker.
    NoBroker,
    /// The baseline's cost multiplied by this factor.
    BaselineMultiple(f64),
    /// The cost at the smallest size of the series, for operations that are not per message.
    SmallestSize,
}

pub fn find_reason(case: &BenchmarkCase) -> Option<Reason> {
    use ReferenceCost::{BaselineMultiple, NoBroker, SmallestSize};
    let flow = match case.kind {
        CaseKind::Flow(flow) => Some(flow),
        CaseKind::Operation(_) => None,
    };
    let interface = flow.map(|flow| flow.interface);
    let has_confirmation_wait = case.backend != Backend::Memory;
    let settles_each = flow.is_some_and(|flow| flow.settles_each());
    let has_handler = matches!(interface, Some(Interface::Listener | Interface::Pool));
    let (reference_cost, text) = match (case.dimension, case.size) {
        ("body", Some(1_000..)) => (NoBroker, "every byte is copied"),
        ("properties", Some(5..)) => (NoBroker, "each property is written"),
        ("ack" | "plain", _) if has_confirmation_wait && settles_each => {
            (NoBroker, "each message waits for its own sync or round trip")
        }
        ("ack" | "plain", _) if settles_each || has_handler => {
            (BaselineMultiple(2.0), "each message is marked in flight and settled individually")
        }
        ("plain", _) if interface == Some(Interface::Typed) => {
            (NoBroker, "each body is written as JSON and parsed")
        }
        ("plain", _) if case.backend == Backend::Disk && interface == Some(Interface::Async) => {
            (NoBroker, "another thread logs each delivery")
        }
        ("delay", _) => (BaselineMultiple(2.0), "each message is scheduled, and later released"),
        ("depth", Some(..=100)) => (NoBroker, "producer and consumer alternate"),
        ("depth", Some(10_000..)) => (NoBroker, "every message allocates new memory"),
        ("destinations" | "subscribers", Some(NO_PREFETCH_CONSUMER_COUNT..))
            if case.backend == Backend::Amqp =>
        {
            (
                NoBroker,
                "each consumer receives too few messages to prefetch, so each message is a round trip",
            )
        }
        ("destinations" | "subscribers", Some(10..)) if interface == Some(Interface::Pool) => {
            (NoBroker, "each pool has a thread to wake")
        }
        ("destinations" | "subscribers", Some(1_000..)) => {
            (NoBroker, "the queues do not fit in the processor's cache")
        }
        ("redrive", _) => (BaselineMultiple(3.0), "each message is dequeued, copied and sent"),
        _ if case.has_handle_count() => (SmallestSize, "the unit is a handle, not a message"),
        _ => return None,
    };
    Some(Reason { text, reference_cost })
}
