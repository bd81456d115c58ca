//! One transaction: its sends and deliveries, and their handling when it completes.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use fe2o3_amqp_types::transaction::TransactionId;

use super::errors::create_lost_deliveries_error;
use super::link::LinkKind;
use super::link_manager::{DeliveryKey, LinkManager};
use super::link_table::LinkKey;
use super::sender::SendResult;
use crate::amqp::codec::outcome::Outcome;
use crate::error::{CommitError, Error};
use crate::runtime::Oneshot;

pub(crate) type CommitResult = Oneshot<Result<(), CommitError>>;

/// Creates a result that is already set.
pub(crate) fn create_commit_result(result: Result<(), CommitError>) -> CommitResult {
    let oneshot = Oneshot::new();
    oneshot.send(result);
    oneshot
}

/// Sends and settlements to apply together.
#[derive(Default)]
pub(crate) struct SessionBatch {
    pub sends: Vec<(LinkKey, Vec<u8>)>,
    /// The transaction number of each send that a nookmq server has already accepted.
    pub transferred_sends: Vec<u64>,
    pub settlements: Vec<(DeliveryKey, Outcome)>,
    /// Whether the entire batch must fail if one acknowledgement fails.
    pub is_atomic: bool,
}

impl SessionBatch {
    pub(crate) fn has_sends(&self) -> bool {
        !self.sends.is_empty() || !self.transferred_sends.is_empty()
    }

    pub(crate) fn has_outcome(&self, predicate: impl Fn(&Outcome) -> bool) -> bool {
        self.settlements.iter().any(|(_, outcome)| predicate(outcome))
    }
}

/// Delivery ids and their outcomes, keyed by link and generation.
type Deliveries = HashMap<(LinkKey, u32), Vec<(u32, Outcome)>>;

pub(super) struct Transaction {
    pub sends: Vec<(LinkKey, Vec<u8>)>,
    /// The link of each send. The transaction holds a reference to each until it completes.
    pub targets: Vec<LinkKey>,
    has_sends: bool,
    enlisted: Deliveries,
    /// Links that are returning deliveries to the broker.
    pub returning_links: Vec<LinkKey>,
    /// Rejections are not transactional. The discharge only confirms that the broker received them.
    rejected: Vec<DeliveryKey>,
    pub is_atomic: bool,
    pub phase: TransactionPhase,
    /// The time of the last progress, and the number of unconfirmed sends at that time.
    pub last_progress: Option<(Instant, usize)>,
    pub commit_result: CommitResult,
}

pub(super) enum TransactionPhase {
    Queued,
    Sending(DeclaredTransaction, VecDeque<SendResult>),
    Discharging(SendResult),
}

#[derive(Clone)]
pub(super) struct DeclaredTransaction {
    pub id: TransactionId,
    pub generation: u32,
}

pub(crate) fn to_commit_error(error: Error) -> CommitError {
    match error {
        Error::OutcomeUnknown(cause) => CommitError::OutcomeUnknown(*cause),
        error => CommitError::RolledBack(error),
    }
}

/// A transaction has no effect before its discharge, even if the outcome of a send is unknown.
pub(super) fn to_rollback_error(error: Error) -> CommitError {
    CommitError::RolledBack(match error {
        Error::OutcomeUnknown(cause) => *cause,
        error => error,
    })
}

impl Transaction {
    /// Retains the batch's sender links, and immediately settles deliveries that are not transactional.
    pub(super) fn begin(batch: SessionBatch, manager: &mut LinkManager) -> Self {
        let rejections = batch.settlements.iter().filter(|(_, outcome)| outcome.is_reject());
        let mut transaction = Self {
            has_sends: batch.has_sends(),
            rejected: rejections.map(|(key, _)| *key).collect(),
            targets: batch.sends.iter().map(|(id, _)| *id).collect(),
            sends: batch.sends,
            enlisted: Deliveries::new(),
            returning_links: Vec::new(),
            is_atomic: batch.is_atomic,
            phase: TransactionPhase::Queued,
            last_progress: None,
            commit_result: Oneshot::new(),
        };
        for target in &transaction.targets {
            if let Some(link) = manager.links.get_mut(*target) {
                link.reference_count += 1;
            }
        }
        let mut settlements = batch.settlements;
        let is_transactional =
            |outcome: &Outcome| matches!(outcome, Outcome::Accept | Outcome::Extended(_));
        for (key, outcome) in settlements.extract_if(.., |(_, outcome)| is_transactional(outcome)) {
            transaction
                .enlisted
                .entry((key.link, key.generation))
                .or_default()
                .push((key.delivery_id, outcome));
        }
        let has_lost_rejection = (transaction.rejected.iter())
            .any(|key| manager.links.get_attached(key.link, key.generation).is_none());
        transaction.returning_links = manager.settle(settlements);
        if has_lost_rejection {
            let error = Err(to_rollback_error(create_lost_deliveries_error()));
            manager.effects.set_result(&transaction.commit_result, error);
        }
        transaction
    }

    pub(super) fn has_lost_deliveries(&self, manager: &mut LinkManager) -> bool {
        let mut attachments = self.enlisted.keys();
        attachments.any(|&(id, generation)| manager.links.get_attached(id, generation).is_none())
    }

    /// Returns the result if it is known without contacting the broker.
    pub(super) fn get_local_result(
        &self,
        manager: &mut LinkManager,
    ) -> Option<Result<(), CommitError>> {
        let only_returns = !self.has_sends && self.enlisted.is_empty();
        if only_returns && (self.returning_links.is_empty() || !manager.context.is_online) {
            return Some(Ok(()));
        }
        let mut attachments = self.enlisted.keys();
        let must_roll_back = match self.is_atomic {
            true => self.has_lost_deliveries(manager),
            false => {
                !self.has_sends
                    && !self.enlisted.is_empty()
                    && attachments.all(|&(id, generation)| {
                        manager.links.get_attached(id, generation).is_none()
                    })
            }
        };
        must_roll_back.then(|| Err(to_rollback_error(create_lost_deliveries_error())))
    }

    pub(super) fn enlist_deliveries(
        &mut self,
        declared: &DeclaredTransaction,
        manager: &mut LinkManager,
    ) {
        for (&(link, generation), deliveries) in &self.enlisted {
            for &(delivery_id, ref outcome) in deliveries {
                let key = DeliveryKey { link, generation, delivery_id };
                manager.enlist_delivery(key, &declared.id, outcome, true);
            }
        }
    }

    pub(super) fn finish(self, result: Result<(), CommitError>, manager: &mut LinkManager) {
        // Returning deliveries cannot fail: the broker requeues them if the connection is lost.
        let only_returns = !self.has_sends && self.enlisted.is_empty();
        let is_discharging = matches!(self.phase, TransactionPhase::Discharging(_));
        for ((id, generation), deliveries) in self.enlisted {
            if let Some(LinkKind::Receiver(receiver)) =
                manager.links.get_attached(id, generation).map(|link| &mut link.kind)
            {
                if is_discharging {
                    receiver.record_settled(deliveries.len());
                } else {
                    for (delivery_id, _) in deliveries {
                        receiver.return_delivery(delivery_id, Outcome::Fail);
                    }
                }
            }
            manager.advance(id);
        }
        for target in self.targets {
            manager.release(target);
        }
        // A link is removed only after its last delivery was settled.
        let was_attachment_lost = |key: &DeliveryKey| {
            let link = manager.links.get(key.link);
            link.map_or(!manager.context.is_online, |link| link.generation != key.generation)
        };
        let result = match result {
            result if !only_returns => result,
            _ if self.rejected.is_empty() => Ok(()),
            Ok(()) if !self.rejected.iter().any(was_attachment_lost) => Ok(()),
            Ok(()) => Err(CommitError::OutcomeUnknown(create_lost_deliveries_error())),
            Err(CommitError::RolledBack(cause) | CommitError::OutcomeUnknown(cause)) => {
                Err(CommitError::OutcomeUnknown(cause))
            }
        };
        manager.effects.set_result(&self.commit_result, result);
    }
}
