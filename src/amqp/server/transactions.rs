//! The local transactions of a connection (AMQP 1.0, part 4).

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use fe2o3_amqp_types::messaging::{DeliveryState, Rejected};
use fe2o3_amqp_types::transaction::{
    Declare, Declared, Discharge, TransactionError, TransactionId,
};
use foldhash::HashMap;

use super::responder::{Responder, Response};
use crate::amqp::codec::errors::{create_amqp_error, create_malformed_error};
use crate::amqp::codec::validate::split_validated_value;
use crate::amqp::codec::value::decode_value;
use crate::amqp::protocol::{IncomingId, LinkId, OutgoingId};
use crate::broker::engine::{Batch, Durability, Engine, UnsettledDelivery};
use crate::error::{Error, Result};
use crate::message::{Disposition, Message};

/// The encodings of the descriptor `amqp-value`, which precedes a declare or a discharge.
const VALUE_DESCRIPTORS: [&[u8]; 3] =
    [b"\0\x53\x77", b"\0\x80\0\0\0\0\0\0\0\x77", b"\0\xa3\x11amqp:amqp-value:*"];

pub(super) type SharedTransaction = Rc<RefCell<RemoteTransaction>>;

/// A message that a client has received and not settled.
pub(super) struct SentDelivery {
    pub guard: UnsettledDelivery,
    /// Lets a rejection move a stored message without reading it again.
    pub message: Option<Message>,
}

/// A delivery whose disposition takes effect at the commit.
pub(super) struct EnlistedDelivery {
    pub guard: UnsettledDelivery,
    pub disposition: Disposition,
    /// Set until the client settles the delivery. A rollback returns such a delivery to its link.
    pub unsettled: Option<(LinkId, OutgoingId, Option<Message>)>,
}

pub(super) struct RemoteTransaction {
    coordinator: LinkId,
    pub batch: Batch,
    /// In order of enlistment. An entry is `None` if the client has withdrawn it.
    pub deliveries: Vec<Option<EnlistedDelivery>>,
    /// The number of its sends that wait for capacity, which a commit waits for.
    pub waiting_send_count: usize,
    /// The error of a send, if the transaction must not commit without that send.
    pub failure: Option<Error>,
    pub has_ended: bool,
}

/// The deliveries that a discharge takes from their links or returns to them.
pub(super) struct ReturnedDelivery {
    pub link: LinkId,
    pub id: OutgoingId,
    /// `None` if the delivery was committed.
    pub delivery: Option<SentDelivery>,
}

pub(super) struct TransactionTable {
    engine: Arc<Engine>,
    max_count: usize,
    last_number: u64,
    open: HashMap<TransactionId, SharedTransaction>,
    /// The commits that wait for sends, each with the delivery of its discharge.
    waiting_commits: Vec<(SharedTransaction, LinkId, IncomingId)>,
    /// For the connection to pass to the links.
    pub returned_deliveries: Vec<ReturnedDelivery>,
}

impl TransactionTable {
    pub(super) fn new(engine: Arc<Engine>, max_count: usize) -> Self {
        Self {
            engine,
            max_count,
            last_number: 0,
            open: HashMap::default(),
            waiting_commits: Vec::new(),
            returned_deliveries: Vec::new(),
        }
    }

    pub(super) fn find_transaction(&self, id: &TransactionId) -> Result<&SharedTransaction> {
        self.open
            .get(id)
            .ok_or(Error::IllegalState("the transaction id is unknown, or has been discharged"))
    }

    /// Executes the declare or discharge in `payload`, and responds to delivery `id` of `link`.
    pub(super) fn handle_command(
        &mut self,
        link: LinkId,
        id: IncomingId,
        payload: &[u8],
        responder: &mut Responder,
    ) {
        let state = match decode_command(payload) {
            Ok(CoordinatorCommand::Declare(declare)) => {
                match self.declare_transaction(link, &declare) {
                    Ok(txn_id) => DeliveryState::Declared(Declared { txn_id }),
                    Err(error) => responder.create_outcome(&Err(error)).into(),
                }
            }
            Ok(CoordinatorCommand::Discharge(discharge)) => {
                match self.open.remove(&discharge.txn_id) {
                    Some(transaction) if discharge.fail == Some(true) => {
                        self.roll_back(
                            &transaction,
                            Response::Send { link, id, transaction: None },
                            responder,
                        );
                        return;
                    }
                    Some(transaction) => {
                        self.waiting_commits.push((transaction, link, id));
                        return self.start_ready_commits(responder);
                    }
                    None => {
                        let description = "the transaction id is unknown, or has been discharged";
                        let error = create_amqp_error(TransactionError::UnknownId, description);
                        DeliveryState::Rejected(Rejected { error: Some(error) })
                    }
                }
            }
            Err(error) => responder.create_outcome(&Err(error)).into(),
        };
        responder.endpoint.update_incoming(link, id, state, true, false);
    }

    fn declare_transaction(
        &mut self,
        coordinator: LinkId,
        declare: &Declare,
    ) -> Result<TransactionId> {
        if declare.global_id.is_some() {
            return Err(Error::Unsupported("distributed transactions".to_owned()));
        }
        let count = self.open.len() + self.waiting_commits.len();
        if count >= self.max_count {
            let what = "the connection's number of open transactions";
            return Err(Error::LimitExceeded {
                what,
                size: count as u64 + 1,
                limit: self.max_count as u64,
            });
        }
        self.last_number += 1;
        let id = TransactionId::from(self.last_number.to_be_bytes());
        let transaction = RemoteTransaction {
            coordinator,
            batch: Batch::default(),
            deliveries: Vec::new(),
            waiting_send_count: 0,
            failure: None,
            has_ended: false,
        };
        self.open.insert(id.clone(), Rc::new(RefCell::new(transaction)));
        Ok(id)
    }

    /// Commits the discharged transactions whose sends have all been reserved.
    pub(super) fn start_ready_commits(&mut self, responder: &mut Responder) {
        while let Some(index) = (self.waiting_commits.iter())
            .position(|(transaction, ..)| transaction.borrow().waiting_send_count == 0)
        {
            let (transaction, link, id) = self.waiting_commits.remove(index);
            let failure = transaction.borrow_mut().failure.take();
            if let Some(error) = failure {
                self.roll_back(&transaction, Response::None, responder);
                responder.send_response(
                    Response::Discharge { link, id, settlements: Vec::new() },
                    Err(error),
                );
                continue;
            }
            let RemoteTransaction { batch, deliveries, has_ended, .. } =
                &mut *transaction.borrow_mut();
            *has_ended = true;
            let mut settlements = Vec::new();
            let deliveries = deliveries.drain(..).flatten().map(|enlisted| {
                settlements.extend(enlisted.unsettled.map(|(link, id, _)| (link, id)));
                (enlisted.guard, enlisted.disposition)
            });
            let confirmation = self.engine.commit_batch(batch, deliveries, Durability::Committed);
            let committed =
                settlements.iter().map(|&(link, id)| ReturnedDelivery { link, id, delivery: None });
            self.returned_deliveries.extend(committed);
            responder.respond_when_confirmed(
                Response::Discharge { link, id, settlements },
                confirmation,
            );
        }
    }

    /// Discards the sends, fails the settled deliveries and returns the others to their links.
    fn roll_back(
        &mut self,
        transaction: &SharedTransaction,
        response: Response,
        responder: &mut Responder,
    ) {
        let transaction = &mut *transaction.borrow_mut();
        transaction.has_ended = true;
        transaction.batch = Batch::default();
        let mut failed = Vec::new();
        for EnlistedDelivery { guard, unsettled, .. } in transaction.deliveries.drain(..).flatten()
        {
            match unsettled {
                Some((link, id, message)) => {
                    let delivery = Some(SentDelivery { guard, message });
                    self.returned_deliveries.push(ReturnedDelivery { link, id, delivery });
                }
                None => failed.push((guard, Disposition::Fail)),
            }
        }
        let confirmation =
            self.engine.commit_batch(&mut Batch::default(), failed, Durability::OsBuffer);
        responder.respond_when_confirmed(response, confirmation);
    }

    /// Rolls back the transactions that were declared on the link `coordinator`.
    pub(super) fn roll_back_coordinator(&mut self, coordinator: LinkId, responder: &mut Responder) {
        let is_declared_here =
            |transaction: &SharedTransaction| transaction.borrow().coordinator == coordinator;
        let open = self.open.extract_if(|_, transaction| is_declared_here(transaction));
        let waiting =
            self.waiting_commits.extract_if(.., |(transaction, ..)| is_declared_here(transaction));
        let transactions: Vec<_> = open
            .map(|(_, transaction)| transaction)
            .chain(waiting.map(|(transaction, ..)| transaction))
            .collect();
        for transaction in transactions {
            self.roll_back(&transaction, Response::None, responder);
        }
    }
}

enum CoordinatorCommand {
    Declare(Declare),
    Discharge(Discharge),
}

fn decode_command(mut payload: &[u8]) -> Result<CoordinatorCommand> {
    while !payload.is_empty() {
        let section = split_validated_value(&mut payload)?;
        if VALUE_DESCRIPTORS.contains(&section.descriptor().bytes())
            && let Some(body) = section.get_content()
        {
            let discharge = decode_value(body).map(CoordinatorCommand::Discharge);
            return discharge.or_else(|_| decode_value(body).map(CoordinatorCommand::Declare));
        }
    }
    Err(create_malformed_error("a message to the coordinator has no amqp-value section"))
}
