//! Opening and deleting named subscriptions.
//!
//! ActiveMQ compares selectors as text. It deletes a durable subscription's backlog, or rejects a
//! consumer of a shared one, if the text differs at all.

use std::sync::Arc;

use fe2o3_amqp_types::messaging::Source;

use super::receiver::RemoteReceiver;
use super::shared::{ConnectionShared, LinkLease};
use super::state::{
    ClientConnection, DetachMode, Selection, Subscription, Terminus, get_selector_dialect,
    rewrite_selector,
};
use crate::amqp::codec::capabilities::Product;
use crate::error::{Error, RemoteError, Result};
use crate::names::QueueName;
use crate::runtime::{Caller, block_on};
use crate::selector::SelectorDialect;

/// Attaches a consumer, with the filter text of its subscription if that text is equivalent.
pub(super) fn attach_consumer(
    shared: &Arc<ConnectionShared>,
    mut selection: Selection,
) -> Result<RemoteReceiver> {
    let attach =
        |selection| LinkLease::attach(shared, Terminus::Source(selection)).map(RemoteReceiver::new);
    let Some(subscription) = selection.subscription.clone() else { return attach(selection) };
    let _guard = shared.subscription_lock.lock();
    let (peer, open_selection) = shared.driver.inspect_state(|state| {
        let open_selection = state.find_source(|open| open.subscription == selection.subscription);
        (state.peer(), open_selection.cloned())
    });
    let (Some(selector), Some(dialect)) = (selection.selector.clone(), get_selector_dialect(peer))
    else {
        return attach(selection);
    };
    if dialect == SelectorDialect::Classic {
        // Classic deletes the backlog when an attach reads the filter. The caller's text is therefore
        // the only safe choice: nookmq 0.1.0 and Java clients have stored that text.
        rewrite_selector(&selector, dialect)?;
        selection.stored_filter = Some(selector.format_with_parentheses());
        return Ok(attach(selection)?.with_local_selector(selector));
    }
    if let Some(open_selection) = open_selection {
        selection.stored_filter = open_selection.stored_filter;
    } else if subscription.durable {
        let source = attach_and_detach(shared, &subscription, DetachMode::Detach)?;
        selection.stored_filter =
            source.and_then(|source| selection.find_equivalent_filter(&source, peer));
    } else {
        // The filter of a non-durable subscription cannot be read. If Artemis rejects the rewritten
        // text, another client may have sent the original.
        match attach(selection.clone()) {
            Err(Error::Remote(RemoteError::Refused(_))) => {
                selection.stored_filter = Some(selector.as_str().to_owned())
            }
            result => return result,
        }
    }
    attach(selection)
}

pub(super) fn delete_subscription(shared: &Arc<ConnectionShared>, name: &str) -> Result<()> {
    let queue_name = QueueName::durable(shared.client_id.as_deref(), name);
    let in_use_error =
        Error::in_use(&queue_name, "the subscription has a consumer or unsettled messages");
    block_on(shared.wait_for_pending_operations(Caller::Thread));
    let _guard = shared.subscription_lock.lock();
    if shared.driver.inspect_state(|state| {
        !state.peer().is_nookmq
            && state.has_source(|selection| selection.durable_name() == Some(name))
    }) {
        return Err(in_use_error);
    }
    let global = shared.client_id.is_none();
    let subscription =
        Subscription { name: name.to_owned(), durable: true, shared: global, global };
    if attach_and_detach(shared, &subscription, DetachMode::Close)?.is_none() {
        return Err(Error::NotFound(Box::new(queue_name)));
    }
    // Artemis silently retains a subscription that has other consumers.
    let is_artemis = shared.driver.inspect_state(|state| state.peer().product == Product::Artemis);
    if is_artemis && attach_and_detach(shared, &subscription, DetachMode::Detach)?.is_some() {
        return Err(in_use_error);
    }
    Ok(())
}

/// Returns the definition of a durable subscription, or `None` if it does not exist.
fn attach_and_detach(
    shared: &Arc<ConnectionShared>,
    subscription: &Subscription,
    detach_mode: DetachMode,
) -> Result<Option<Box<Source>>> {
    let lease = match LinkLease::attach(shared, Terminus::Subscription(subscription.clone())) {
        Err(Error::NotFound(_)) => return Ok(None),
        lease => lease?,
    };
    let source = lease.update_state(ClientConnection::take_remote_source);
    if let Some(closed) = lease.update_state(|state, id| state.manager.close(id, detach_mode)) {
        shared.wait_for_result(&closed)?;
    }
    Ok(source)
}
