//! Broker events as `tracing` events.

use tracing::{info, warn};

use super::Event;
use crate::trace::{escape_field, log_error};
use crate::util::escape::Escaped;

pub(super) fn log_event(event: &Event) {
    match event {
        Event::DeadLettered { queue, message, cause, moved_to } => {
            let id = message.as_ref().map(ToString::to_string);
            let id = escape_field(id.as_deref());
            warn!(target: "nookmq", %queue, messaging.message.id = id, %cause, %moved_to, "a message became a dead letter");
        }
        Event::Expired { queue, count } => {
            info!(target: "nookmq", %queue, count, "messages expired")
        }
        Event::Dropped { queue, count } => {
            warn!(target: "nookmq", %queue, count, "messages were dropped from a full queue")
        }
        Event::UnitParked { queue, unit } => {
            warn!(target: "nookmq", %queue, unit = %Escaped(unit), "a unit was parked")
        }
        Event::SubscriptionReplaced { queue, discarded } => {
            warn!(target: "nookmq", %queue, discarded, "a durable subscription was replaced")
        }
        Event::DuplicateKeysEvicted { queue, count } => {
            warn!(target: "nookmq", %queue, count, "duplicate keys were evicted")
        }
        Event::Full(capacity) => {
            warn!(target: "nookmq", %capacity, "a send reached a capacity limit")
        }
        Event::Problem(error) => log_error(error),
        Event::Missed(_) => {}
    }
}
