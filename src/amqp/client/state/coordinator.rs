//! Runs the transactions of one session sequentially.
//!
//! Every settlement that a caller waits for is a transaction, because brokers confirm only a
//! discharge. Sends are transferred first. Acknowledgements follow after every send is accepted, so
//! a transaction that fails earlier has no delivery enlisted.
//!
//! A nookmq server reserves capacity and order positions when a send arrives, so a session transfers
//! each send to it immediately, in a transaction that stays open until the commit.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Instant;

use fe2o3_amqp_types::messaging::AmqpValue;
use fe2o3_amqp_types::transaction::{Declare, Discharge, TransactionId};
use serde_amqp::serde::Serialize;

use super::errors::create_lost_deliveries_error;
use super::link::{ClientLink, LinkKind};
use super::link_manager::LinkManager;
use super::link_table::LinkKey;
use super::sender::{SendRequest, SendResult};
use super::terminus::Terminus;
use super::transaction::{
    CommitResult, DeclaredTransaction, SessionBatch, Transaction, TransactionPhase,
    to_commit_error, to_rollback_error,
};
use super::unconfirmed::OperationResult;
use crate::amqp::codec::errors::create_malformed_error;
use crate::amqp::codec::value::write_value;
use crate::error::{Capacity, CommitError, Error, RemoteError};
use crate::runtime::Oneshot;

#[derive(Default)]
pub(super) struct Coordinator {
    link: Option<LinkKey>,
    /// The next transaction is declared in advance, which saves each commit a round trip.
    pending_declare: Option<(SendResult, u32)>,
    queue: VecDeque<Transaction>,
    /// Failed transactions. Each is discharged only when none of its messages is partially sent.
    pending_rollbacks: Vec<DeclaredTransaction>,
    /// The transaction that has sends on a nookmq server, and has not been committed.
    open: Option<DeclaredTransaction>,
    /// Identifies `open`. Unlike a transaction id, it is unique across reconnections.
    open_number: u64,
    last_committed_number: u64,
    pub closing: bool,
}

impl Coordinator {
    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.pending_rollbacks.is_empty()
    }

    pub(super) fn push(&mut self, batch: SessionBatch, manager: &mut LinkManager) -> CommitResult {
        // A send that ran concurrently with the previous commit became part of it.
        let is_rolled_back = |number: &u64| {
            *number != self.last_committed_number
                && (*number != self.open_number || self.open.is_none())
        };
        let has_lost_sends = batch.transferred_sends.iter().any(is_rolled_back);
        let mut transaction = Transaction::begin(batch, manager);
        let commit_result = transaction.commit_result.clone();
        let mut local_result = transaction.get_local_result(manager);
        if has_lost_sends {
            let reason = "an earlier send of the transaction was cancelled or disconnected";
            local_result =
                Some(Err(to_rollback_error(RemoteError::Refused(reason.to_owned()).into())));
        }
        if let Some(declared) = self.open.take() {
            transaction.phase = TransactionPhase::Sending(declared, VecDeque::new());
            if local_result.is_none() {
                self.last_committed_number = self.open_number;
            }
        }
        match local_result {
            Some(result) => self.complete_transaction(transaction, result, manager),
            None => self.queue.push_back(transaction),
        }
        commit_result
    }

    /// Returns the number and the id of the open transaction, which this opens if necessary.
    pub(super) fn poll_open_transaction(
        &mut self,
        manager: &mut LinkManager,
    ) -> Poll<Result<(u64, TransactionId), Error>> {
        if self.open.as_ref().is_some_and(|open| !self.is_current(open.generation, manager)) {
            self.open = None;
        }
        if self.open.is_none() && self.queue.is_empty() {
            self.open = self.acquire_transaction(manager)?;
            self.open_number += u64::from(self.open.is_some());
        }
        match &self.open {
            Some(open) => Poll::Ready(Ok((self.open_number, open.id.clone()))),
            None => Poll::Pending,
        }
    }

    /// Rolls back the open transaction if it has `number`.
    pub(super) fn roll_back_open_transaction(&mut self, number: u64, manager: &mut LinkManager) {
        if number == self.open_number
            && let Some(open) = self.open.take()
            && let Ok(result) = self.discharge(&open, true, manager)
        {
            manager.effects.unconfirmed.add_operation(OperationResult::Send(result));
            drop(self.declare(manager));
        }
    }

    pub(super) fn advance(&mut self, manager: &mut LinkManager) {
        self.roll_back(manager);
        while let Some(mut transaction) = self.queue.pop_front() {
            let local_result = match transaction.phase {
                TransactionPhase::Queued => transaction.get_local_result(manager),
                _ => None,
            };
            match local_result
                .or_else(|| self.advance_transaction(&mut transaction, manager).transpose())
            {
                Some(result) => self.complete_transaction(transaction, result, manager),
                None => return self.queue.push_front(transaction),
            }
        }
        if self.closing && self.is_idle() {
            if let Ok(Some(unused)) = self.take_predeclared(manager) {
                drop(self.discharge(&unused, true, manager));
            }
            if let Some(link) = self.link.take() {
                manager.release(link);
            }
        }
    }

    /// Advances `transaction` as far as possible. Returns `Some` once it has committed.
    fn advance_transaction(
        &mut self,
        transaction: &mut Transaction,
        manager: &mut LinkManager,
    ) -> Result<Option<()>, CommitError> {
        if let TransactionPhase::Queued = transaction.phase {
            let Some(declared) = self.acquire_transaction(manager).map_err(to_rollback_error)?
            else {
                return Ok(None);
            };
            let sends = transaction.sends.drain(..).map(|(link, payload)| {
                let transaction = Some(declared.id.clone());
                manager.send_payload(link, SendRequest { transaction, ..SendRequest::new(payload) })
            });
            let sends: Result<_, _> = sends.collect();
            transaction.phase =
                TransactionPhase::Sending(declared, sends.clone().unwrap_or_default());
            sends.map_err(to_rollback_error)?;
        }
        if let TransactionPhase::Sending(declared, sends) = &mut transaction.phase {
            while let Some(result) = sends.front().and_then(Oneshot::get_result) {
                result.map_err(to_rollback_error)?;
                sends.pop_front();
            }
            let is_releasing = |id: &LinkKey| {
                manager.links.get_receiver_mut(*id).is_some_and(|receiver| receiver.is_releasing())
            };
            if !sends.is_empty() || transaction.returning_links.iter().any(is_releasing) {
                return Ok(None);
            }
            let declared = declared.clone();
            if !self.is_current(declared.generation, manager)
                || (transaction.is_atomic && transaction.has_lost_deliveries(manager))
            {
                return Err(to_rollback_error(create_lost_deliveries_error()));
            }
            transaction.enlist_deliveries(&declared, manager);
            let discharged =
                self.discharge(&declared, false, manager).map_err(to_rollback_error)?;
            transaction.phase = TransactionPhase::Discharging(discharged);
            drop(self.declare(manager));
        }
        match &transaction.phase {
            TransactionPhase::Discharging(discharged) => match discharged.get_result() {
                None => Ok(None),
                Some(Err(error)) => Err(to_commit_error(error)),
                Some(Ok(_)) if transaction.has_lost_deliveries(manager) => {
                    Err(CommitError::OutcomeUnknown(create_lost_deliveries_error()))
                }
                Some(Ok(_)) => Ok(Some(())),
            },
            _ => Ok(None),
        }
    }

    fn complete_transaction(
        &mut self,
        transaction: Transaction,
        result: Result<(), CommitError>,
        manager: &mut LinkManager,
    ) {
        if let TransactionPhase::Sending(declared, _) = &transaction.phase {
            for target in &transaction.targets {
                if let Some(ClientLink { kind: LinkKind::Sender(sender), .. }) =
                    manager.links.get_mut(*target)
                {
                    sender.cancel_queued_sends(&declared.id);
                }
            }
            self.pending_rollbacks.push(declared.clone());
            self.roll_back(manager);
        }
        transaction.finish(result, manager);
    }

    fn roll_back(&mut self, manager: &mut LinkManager) {
        for declared in std::mem::take(&mut self.pending_rollbacks) {
            let has_partial_send = |link: &ClientLink| matches!(&link.kind, LinkKind::Sender(sender) if sender.has_partial_send(&declared.id, &mut manager.effects.endpoint));
            if manager.links.iter().any(has_partial_send) {
                self.pending_rollbacks.push(declared);
            } else {
                drop(self.discharge(&declared, true, manager));
            }
        }
    }

    fn is_current(&self, generation: u32, manager: &LinkManager) -> bool {
        let link = self.link.and_then(|id| manager.links.get(id));
        link.is_some_and(|link| link.generation == generation)
    }

    fn send_control_message(
        &mut self,
        body: impl Serialize,
        manager: &mut LinkManager,
    ) -> Result<SendResult, Error> {
        let link = match self.link {
            Some(link) => link,
            None => manager.open(Terminus::Coordinator, None).0,
        };
        self.link = Some(link);
        let mut payload = Vec::new();
        write_value(&mut payload, &AmqpValue(body));
        manager.send_payload(link, SendRequest::new(payload))
    }

    fn declare(&mut self, manager: &mut LinkManager) -> Result<(), Error> {
        if self.pending_declare.is_some() {
            return Ok(());
        }
        let declared = self.send_control_message(Declare { global_id: None }, manager)?;
        let link = self.link.and_then(|id| manager.links.get(id));
        self.pending_declare = Some((declared, link.map_or(0, |link| link.generation)));
        Ok(())
    }

    /// Takes the transaction that was declared in advance, once the broker has assigned its id.
    fn take_predeclared(
        &mut self,
        manager: &LinkManager,
    ) -> Result<Option<DeclaredTransaction>, Error> {
        let Some((result, generation)) = (self.pending_declare.as_ref())
            .and_then(|(declared, generation)| Some((declared.get_result()?, *generation)))
        else {
            return Ok(None);
        };
        self.pending_declare = None;
        let link_error = self.link.and_then(|id| manager.links.get(id)?.failure.clone());
        match result {
            _ if !self.is_current(generation, manager) => link_error.map_or(Ok(None), Err),
            Ok(Some(id)) => Ok(Some(DeclaredTransaction { id, generation })),
            Ok(None) => Err(create_malformed_error("a new transaction has no id")),
            Err(error) => Err(error),
        }
    }

    fn acquire_transaction(
        &mut self,
        manager: &mut LinkManager,
    ) -> Result<Option<DeclaredTransaction>, Error> {
        let declared = self.take_predeclared(manager)?;
        if declared.is_none() {
            self.declare(manager)?;
        }
        Ok(declared)
    }

    fn discharge(
        &mut self,
        declared: &DeclaredTransaction,
        fail: bool,
        manager: &mut LinkManager,
    ) -> Result<SendResult, Error> {
        if !self.is_current(declared.generation, manager) {
            return Err(create_lost_deliveries_error());
        }
        self.send_control_message(
            Discharge { txn_id: declared.id.clone(), fail: Some(fail) },
            manager,
        )
    }

    /// Fails transactions that have waited `request_timeout` for a connection or for credit.
    pub(super) fn handle_tick(
        &mut self,
        now: Instant,
        is_uploading: bool,
        manager: &mut LinkManager,
    ) {
        let mut has_predecessor = false;
        for mut transaction in std::mem::take(&mut self.queue) {
            let (unconfirmed, cause) = match &transaction.phase {
                _ if is_uploading => (None, None),
                TransactionPhase::Queued if has_predecessor && manager.context.is_online => {
                    (None, None)
                }
                TransactionPhase::Queued => {
                    (Some(0), Some(Error::TimedOut("a connection to the broker")))
                }
                TransactionPhase::Sending(_, sends) => {
                    (Some(sends.len()), Some(Error::Full(Capacity::Remote)))
                }
                TransactionPhase::Discharging(_) => (None, None),
            };
            let unchanged =
                transaction.last_progress.filter(|(_, count)| Some(*count) == unconfirmed);
            transaction.last_progress = unchanged.or(unconfirmed.map(|count| (now, count)));
            let timeout = manager.context.request_timeout;
            let has_timed_out = unchanged.is_some_and(|(since, _)| now - since >= timeout);
            match cause {
                Some(cause) if has_timed_out => {
                    self.complete_transaction(transaction, Err(to_rollback_error(cause)), manager)
                }
                _ => self.queue.push_back(transaction),
            }
            has_predecessor = true;
        }
    }

    /// Fails all queued transactions when the connection terminates.
    pub(super) fn abort(&mut self, cause: &Error, manager: &mut LinkManager) {
        for transaction in std::mem::take(&mut self.queue) {
            transaction.finish(Err(to_rollback_error(cause.clone())), manager);
        }
    }
}
