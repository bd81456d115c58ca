//! Receives only the messages whose bodies decode, and dead-letters the others.

use std::time::Duration;

use crate::broker::engine::Durability;
use crate::client::Delivery;
use crate::client::backend::BackendWaiter;
use crate::client::connection::catch_panic;
use crate::client::consumer::ConsumerState;
use crate::error::{Error, Result};
use crate::message::{Disposition, Message};
use crate::runtime::Wait;

/// The retry delay of a rejected message that is redelivered immediately, which happens when the
/// consumer reads a dead-letter queue.
const REJECTED_RETRY_DELAY: Duration = Duration::from_secs(60);

pub(super) type Decoder<T> = fn(&Message) -> Result<T>;

/// Decodes `message`, or returns its dead-letter reason. A decoder is user code, and an uncaught
/// panic would let one message terminate every worker.
pub(super) fn decode_message<T>(decoder: Decoder<T>, message: &Message) -> Result<T, String> {
    // The panic message can quote the body, which must not reach events and logs.
    catch_panic(|| decoder(message))
        .unwrap_or_else(|_| Err(Error::Decode("the decoder panicked".to_owned())))
        .map_err(|error| error.to_string())
}

/// Waits for a message that decodes, and returns it unsettled.
///
/// Other messages become dead letters immediately and outside any transaction, because a rollback
/// would retry them and a commit may never happen.
#[inline]
pub(super) async fn receive_decoded<T>(
    consumer: &ConsumerState,
    decoder: Decoder<T>,
    create_waiter: fn() -> BackendWaiter,
    wait: &mut Wait<'_>,
) -> Result<Option<(T, Delivery)>> {
    let session = &consumer.session;
    let mut last_rejected_id = None;
    while let Some(delivery) = consumer.receive_unsettled(create_waiter, wait).await? {
        let reason = match decode_message(decoder, &delivery) {
            Ok(value) => return Ok(Some((value, delivery))),
            Err(reason) => reason,
        };
        let Some((message, unsettled)) = delivery.detach_from_session(session) else {
            continue;
        };
        let disposition = if last_rejected_id.is_some() && last_rejected_id == message.id() {
            Disposition::RetryAfter(REJECTED_RETRY_DELAY)
        } else {
            Disposition::from_rejection(&message, &reason)
        };
        last_rejected_id = message.id();
        let confirmation = session.settle_immediately(unsettled, disposition, Durability::Synced);
        confirmation.wait_for_result(wait.caller).await?;
        wait.start_timeout();
        // With a zero timeout the loop continues, because `None` then means an empty queue.
        if wait.has_timed_out() && !wait.has_zero_timeout() {
            break;
        }
    }
    Ok(None)
}
