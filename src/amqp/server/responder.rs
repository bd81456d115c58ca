//! The output of a connection: responses that wait for the disk, and back pressure on deliveries.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use fe2o3_amqp_types::messaging::{Accepted, DeliveryState, Outcome, Rejected};
use fe2o3_amqp_types::transaction::{TransactionError, TransactionId, TransactionalState};
use indexmap::IndexSet;

use crate::amqp::protocol::conditions::encode_error;
use crate::amqp::protocol::{Endpoint, IncomingId, LinkId, OutgoingId};
use crate::broker::engine::Confirmation;
use crate::error::{CommitError, Error, Result};
use crate::runtime::{BlockingExecutor, Caller, Oneshot, block_on};

/// Beyond this much unread output, messages stay in their queues for other consumers.
const MAX_OUTPUT_BYTES_FOR_DELIVERIES: usize = 256 << 10;

/// The delivery whose disposition reports the result of an operation.
pub(super) enum Response {
    None,
    Send {
        link: LinkId,
        id: IncomingId,
        transaction: Option<TransactionId>,
    },
    /// `settlements` are the enlisted deliveries that the client has not settled.
    Discharge {
        link: LinkId,
        id: IncomingId,
        settlements: Vec<(LinkId, OutgoingId)>,
    },
    Settlement {
        link: LinkId,
        ids: Vec<OutgoingId>,
    },
}

type CommitResults = Vec<(Response, Result<(), CommitError>)>;

/// A connection's endpoint, with the responses that wait for the disk.
pub(super) struct Responder {
    pub endpoint: Endpoint,
    /// Whether the client has negotiated `EXTENSIONS`.
    pub has_extensions: bool,
    unsubmitted: Vec<(Response, Confirmation)>,
    submitted: VecDeque<Oneshot<CommitResults>>,
    /// The links that have credit, but wait for the client to read the output.
    congested_links: IndexSet<LinkId>,
}

impl Responder {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            has_extensions: false,
            unsubmitted: Vec::new(),
            submitted: VecDeque::new(),
            congested_links: IndexSet::new(),
        }
    }

    /// Whether `link` may send a message now. If only the unread output prevents that,
    /// [`take_uncongested_links`](Self::take_uncongested_links) returns the link later.
    pub(super) fn is_link_writable(&mut self, link: LinkId) -> bool {
        let can_send = self.endpoint.can_send(link);
        if can_send && self.is_congested() {
            self.congested_links.insert(link);
            return false;
        }
        can_send
    }

    fn is_congested(&self) -> bool {
        self.endpoint.get_output_len() > MAX_OUTPUT_BYTES_FOR_DELIVERIES
    }

    /// The first link filled the output, so it is returned last.
    pub(super) fn take_uncongested_links(&mut self) -> Vec<LinkId> {
        if self.congested_links.is_empty() || self.is_congested() {
            return Vec::new();
        }
        let mut links: Vec<_> = self.congested_links.drain(..).collect();
        links.rotate_left(1);
        links
    }

    pub(super) fn has_pending_responses(&self) -> bool {
        !(self.unsubmitted.is_empty() && self.submitted.is_empty())
    }

    pub(super) fn respond_when_confirmed(
        &mut self,
        response: Response,
        confirmation: Confirmation,
    ) {
        match confirmation {
            Confirmation::Done => self.send_response(response, Ok(())),
            confirmation => self.unsubmitted.push((response, confirmation)),
        }
    }

    /// Sends the confirmed responses, and submits the new confirmations as one job. A job for each
    /// would wait for one sync each.
    pub(super) fn poll_confirmations(&mut self, executor: &BlockingExecutor, waker: &Waker) {
        if !self.unsubmitted.is_empty() {
            let pending = std::mem::take(&mut self.unsubmitted);
            let results = self.submitted.push_back_mut(Oneshot::new()).clone();
            let wait_for_commit = |(response, confirmation): (Response, Confirmation)| {
                (response, block_on(confirmation.wait_for_result(Caller::Thread)))
            };
            executor.spawn_job(move || {
                results.send(pending.into_iter().map(wait_for_commit).collect())
            });
        }
        while let Some(Poll::Ready(results)) =
            self.submitted.front().map(|job| job.poll_take(waker))
        {
            self.submitted.pop_front();
            for (response, result) in results {
                self.send_response(response, result.map_err(Error::from));
            }
        }
    }

    pub(super) fn encode_error(&self, error: &Error) -> fe2o3_amqp_types::definitions::Error {
        encode_error(error, self.has_extensions)
    }

    pub(super) fn create_outcome(&self, result: &Result<()>) -> Outcome {
        match result {
            Ok(()) => Outcome::Accepted(Accepted {}),
            Err(error) => Outcome::Rejected(Rejected { error: Some(self.encode_error(error)) }),
        }
    }

    pub(super) fn send_response(&mut self, response: Response, result: Result<()>) {
        let mut outcome = self.create_outcome(&result);
        match response {
            Response::None => {}
            Response::Send { link, id, transaction } => {
                let state = match transaction {
                    Some(txn_id) => DeliveryState::TransactionalState(TransactionalState {
                        txn_id,
                        outcome: Some(outcome),
                    }),
                    None => outcome.into(),
                };
                self.endpoint.update_incoming(link, id, state, true, false);
            }
            Response::Discharge { link, id, settlements } => {
                if let Outcome::Rejected(Rejected { error: Some(error) }) = &mut outcome
                    && !matches!(result, Err(Error::OutcomeUnknown(_)))
                {
                    error.condition = TransactionError::Rollback.into();
                }
                for (link, id) in settlements {
                    self.endpoint.update_outgoing(link, id, None, true);
                }
                self.endpoint.update_incoming(link, id, outcome.into(), true, false);
            }
            Response::Settlement { link, ids } => {
                for id in ids {
                    self.endpoint.update_outgoing(link, id, Some(outcome.clone().into()), true);
                }
            }
        }
    }
}
