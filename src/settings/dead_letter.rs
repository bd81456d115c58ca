//! The names of dead-letter queues.

use super::{OnExpiry, ResolvedPolicy};
use crate::message::DeadLetterCause;
use crate::names::{Destination, DestinationKind, QueueName, pattern};

/// The dead-letter queue of temporary queues and non-durable subscriptions.
pub(crate) const DEFAULT_DEAD_LETTER_QUEUE: &str = "DLQ";
/// The prefix of a dead-letter queue name that is derived from a queue or subscription name.
const DERIVED_NAME_PREFIX: &str = "DLQ.";

/// Returns the queue that receives a message which is dead-lettered from `queue_name` for `cause`.
pub(crate) fn get_dead_letter_queue(
    policy: &ResolvedPolicy,
    queue_name: &QueueName,
    cause: &DeadLetterCause,
) -> Destination {
    if let (OnExpiry::MoveTo(queue), DeadLetterCause::Expired) = (&policy.on_expiry, cause) {
        return queue.clone().into();
    }
    if let Some(queue) = &policy.dead_letter_queue {
        return queue.clone().into();
    }
    let name = match queue_name {
        QueueName::Queue(queue) if !queue.is_temporary() => {
            format!("{DERIVED_NAME_PREFIX}{}", queue.name())
        }
        QueueName::Durable(subscription) => {
            let mut name = format!("{DERIVED_NAME_PREFIX}subscription");
            let parts = subscription.client_id.iter().chain([&subscription.name]);
            for segment in parts.flat_map(|part| part.split('.')) {
                name.push('.');
                // A subscription name may contain wildcards, but a queue name may not.
                name.push_str(if pattern::is_wildcard(segment) { "_" } else { segment });
            }
            name
        }
        _ => DEFAULT_DEAD_LETTER_QUEUE.to_owned(),
    };
    Destination::new_unchecked(DestinationKind::Queue, name)
}

/// Returns whether `name` is a dead-letter queue even if no policy refers to it.
pub(super) fn is_implicit_dead_letter_queue(name: &str) -> bool {
    name == DEFAULT_DEAD_LETTER_QUEUE || name.starts_with(DERIVED_NAME_PREFIX)
}

/// Returns whether a policy for `pattern` was written for the dead-letter queues that it matches.
pub(super) fn is_explicit_dead_letter_pattern(pattern: &str) -> bool {
    is_implicit_dead_letter_queue(pattern) || !pattern::has_wildcards(pattern)
}

/// Returns the size limit for the destination `name`, given the `name_size` setting. A derived
/// dead-letter queue name contains a prefix and up to two other names.
pub(super) fn get_destination_name_limit(name: &str, name_size: usize) -> usize {
    if name.starts_with(DERIVED_NAME_PREFIX) { 2 * name_size + 32 } else { name_size }
}
