//! A session, which opens links and applies batches of sends and settlements.

use std::sync::Arc;

use super::confirmation::Confirmation;
use super::driver::WriteMode;
use super::receiver::{RemoteBrowser, RemoteDelivery, RemoteReceiver};
use super::sender::{RemoteSender, StagedSend};
use super::shared::{ConnectionShared, LinkLease, SessionLease};
use super::state::{
    ClientConnection, ConsumerOptions, Selection, SessionBatch, Subscription, Terminus,
    create_commit_result,
};
use super::subscription::{attach_consumer, delete_subscription};
use crate::amqp::codec::capabilities::Product;
use crate::amqp::codec::errors::create_unsupported_error;
use crate::amqp::codec::outcome::Outcome;
use crate::amqp::protocol::extensions::encode_disposition;
use crate::broker::engine::Durability;
use crate::error::{CommitError, Error, Result};
use crate::message::{Disposition, Message};
use crate::names::Destination;
use crate::runtime::{Caller, block_on};
use crate::selector::Selector;
use crate::settings::{ConsumerRequest, SubscriptionKind};
use crate::util::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct Session {
    shared: Arc<ConnectionShared>,
    lease: Arc<SessionLease>,
    is_forwarder: AtomicBool,
}

impl Session {
    pub(super) fn open(shared: &Arc<ConnectionShared>, number: u64) -> Result<Self> {
        let key = shared.driver.inspect_state(ClientConnection::open_session)?;
        let lease = Arc::new(SessionLease { shared: shared.clone(), key, number });
        Ok(Self { shared: shared.clone(), lease, is_forwarder: AtomicBool::new(false) })
    }

    /// On senders opened after this call, a transacted send waits for credit and may have a
    /// duplicate key. A forwarder expects that one duplicate fails the entire commit.
    pub(crate) fn enable_forwarder_mode(&self) {
        self.is_forwarder.store(true, Ordering::Relaxed);
    }

    /// Does not block, since an async task may call it. The first send reports an attach error.
    pub(crate) fn open_sender(&self, destination: &Destination) -> Result<RemoteSender> {
        // On a nookmq server, a send that waits for capacity delays the later sends of its link.
        let owner = self.shared.get_peer().is_nookmq.then_some(self.lease.number);
        let lease =
            LinkLease::request_link(&self.shared, Terminus::Target(destination.clone()), owner)?;
        let is_forwarder = self.is_forwarder.load(Ordering::Relaxed);
        Ok(RemoteSender::new(lease, destination.clone(), self.lease.clone(), is_forwarder))
    }

    pub(crate) fn open_receiver(&self, request: &ConsumerRequest) -> Result<RemoteReceiver> {
        let client_id = self.shared.client_id.as_deref();
        if request.is_no_local
            && client_id.is_some_and(|id| id.contains('\''))
            && !self.shared.get_peer().is_nookmq
        {
            return Err(create_unsupported_error(
                "no-local with a `'` in the client id, which the broker embeds in a selector",
            ));
        }
        let subscription = request.subscription.as_ref().map(|(kind, name)| Subscription {
            name: name.clone(),
            durable: *kind != SubscriptionKind::Shared,
            shared: kind.is_shared(),
            global: client_id.is_none(),
        });
        let selection = Selection {
            stored_filter: None,
            destination: request.destination.clone(),
            selector: request.selector.clone(),
            no_local: request.is_no_local,
            subscription,
            options: Some(ConsumerOptions {
                session_number: self.lease.number,
                allows_multiple_in_flight: request.allows_multiple_in_flight,
                is_exclusive: request.is_exclusive,
            }),
        };
        if selection.destination.is_topic() {
            self.require_known_broker("a topic subscription")?;
        }
        if selection.selector.is_some() {
            self.require_known_broker("a selector")?;
        }
        block_on(self.shared.wait_for_pending_operations(Caller::Thread));
        attach_consumer(&self.shared, selection)
    }

    pub(crate) fn open_browser(
        &self,
        queue: &Destination,
        selector: Option<Selector>,
    ) -> Result<RemoteBrowser> {
        self.require_known_broker("browsing")?;
        let selection = Selection {
            destination: queue.clone(),
            selector,
            stored_filter: None,
            no_local: false,
            subscription: None,
            options: None,
        };
        block_on(self.shared.wait_for_pending_operations(Caller::Thread));
        let lease = LinkLease::attach(&self.shared, Terminus::Browser(selection))?;
        Ok(RemoteBrowser(RemoteReceiver::new(lease)))
    }

    /// The attach response is no proof of support. RabbitMQ echoes the requested source, and then
    /// treats a browser or a subscriber as a competing consumer.
    fn require_known_broker(&self, feature: &str) -> Result<()> {
        let peer = self.shared.get_peer();
        if peer.product == Product::Other && !peer.is_nookmq {
            return Err(Error::Unsupported(format!(
                "{feature} requires ActiveMQ Artemis, ActiveMQ Classic or nookmq; another broker may ignore the request"
            )));
        }
        Ok(())
    }

    /// Whether the broker discards a message whose duplicate key it has already stored.
    pub(crate) fn supports_duplicate_keys(&self, destination: &Destination) -> bool {
        let peer = self.shared.get_peer();
        peer.validate_message(&Message::empty().with_duplicate_key("key"), destination, false)
            .is_ok()
    }

    pub(crate) fn unsubscribe(&self, name: &str) -> Result<()> {
        delete_subscription(&self.shared, name)
    }

    /// Returns `None` if there is no confirmation to wait for.
    pub(crate) fn apply_batch(
        &self,
        sends: impl Iterator<Item = StagedSend>,
        settlements: impl Iterator<Item = (RemoteDelivery, Disposition)>,
        durability: Durability,
    ) -> Option<Confirmation> {
        let is_atomic = durability == Durability::Committed;
        let mut batch = SessionBatch { is_atomic, ..SessionBatch::default() };
        // The sends keep their links open until the transaction holds its own references.
        let mut sends: Vec<_> = sends.collect();
        for send in &mut sends {
            send.add_to_batch(&mut batch);
        }
        if self.shared.get_peer().is_nookmq {
            batch.settlements.extend(settlements.map(|(delivery, disposition)| {
                (delivery.into_key(), Outcome::Extended(Box::new(encode_disposition(&disposition))))
            }));
            return self.apply_extended_batch(batch, durability);
        }
        let mut batch_error = None;
        let settlements = settlements.map(|(delivery, disposition)| {
            let outcome = to_outcome(disposition, &delivery).unwrap_or_else(|error| {
                batch_error = Some(error);
                Outcome::Fail
            });
            (delivery.into_key(), outcome)
        });
        batch.settlements.extend(settlements);
        if is_atomic
            && batch.sends.len() + batch.settlements.len() > 1
            && batch.has_outcome(Outcome::is_reject)
        {
            batch_error = Some(create_unsupported_error(
                "a remote broker cannot dead-letter a message as one part of a transaction",
            ));
        }
        if let Some(batch_error) = batch_error {
            batch.sends.clear();
            for (_, outcome) in &mut batch.settlements {
                *outcome = Outcome::Fail;
            }
            self.settle(batch, WriteMode::Immediate);
            let result = create_commit_result(Err(CommitError::RolledBack(batch_error)));
            return Some(Confirmation::for_batch(result));
        }
        match durability {
            _ if !batch.has_sends() && batch.settlements.is_empty() => {}
            Durability::Deferred if !batch.has_sends() => self.settle(batch, WriteMode::Deferred),
            Durability::OsBuffer
                if !batch.has_sends()
                    && !batch.has_outcome(|outcome| *outcome != Outcome::Accept) =>
            {
                self.settle(batch, WriteMode::Immediate);
            }
            _ => return Some(self.commit_batch(batch)),
        }
        None
    }

    /// A nookmq server confirms settlements without a transaction.
    fn apply_extended_batch(
        &self,
        batch: SessionBatch,
        durability: Durability,
    ) -> Option<Confirmation> {
        if !batch.has_sends() && batch.settlements.is_empty() {
            return None;
        }
        if batch.is_atomic || batch.has_sends() {
            return Some(self.commit_batch(batch));
        }
        let is_deferred = durability == Durability::Deferred;
        let results = self.shared.driver.update_with_write_mode(|state| {
            let results = state.manager.settle_with_confirmation(batch.settlements, durability);
            (results, if is_deferred { WriteMode::Deferred } else { WriteMode::Immediate })
        });
        (!is_deferred).then(|| Confirmation::for_links(results))
    }

    fn commit_batch(&self, batch: SessionBatch) -> Confirmation {
        let apply_batch = |state: &mut ClientConnection| state.apply_batch(self.lease.key, batch);
        Confirmation::for_batch(self.shared.driver.update_state(apply_batch))
    }

    fn settle(&self, batch: SessionBatch, write_mode: WriteMode) {
        self.shared
            .driver
            .update_with_write_mode(|state| (state.manager.settle(batch.settlements), write_mode));
    }

    pub(crate) fn close(&self) -> Confirmation {
        self.shared.driver.update_state(|state| {
            state.manager.close_owned_senders(self.lease.number);
            Confirmation::for_pending_operations(state, true)
        })
    }
}

fn to_outcome(disposition: Disposition, delivery: &RemoteDelivery) -> Result<Outcome> {
    Ok(match disposition {
        Disposition::Acknowledge => Outcome::Accept,
        Disposition::Fail | Disposition::Interrupt => Outcome::Fail,
        Disposition::Release => Outcome::Release,
        Disposition::DeadLetter(_) if !delivery.can_dead_letter => {
            return Err(create_unsupported_error(
                "ActiveMQ Classic would discard a non-persistent dead letter; the delivery has \
                 failed and is redelivered",
            ));
        }
        Disposition::DeadLetter(rejection) => Outcome::Reject(rejection.reason),
        Disposition::RetryAfter(_) | Disposition::Defer(_) => {
            return Err(create_unsupported_error(
                "a remote broker sets its own retry delay; the delivery has failed and is \
                 redelivered after that delay",
            ));
        }
    })
}
