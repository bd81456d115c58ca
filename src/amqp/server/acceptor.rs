//! Accepts sockets and assigns them to event loops.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use mio::{Events, Interest, Poll, Token};

use super::context::{ConnectionPermit, ServerContext};
use super::listener::ServerListener;
use super::mailbox::{LoopCommand, Mailbox};

const STOP_TOKEN: Token = Token(0);
const LISTENER_TOKEN: Token = Token(1);
/// The delay after an error such as exhausted file descriptors, which raises no further event.
const ERROR_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The number of sockets from one listener after which the others and a stop request are checked.
const MAX_ACCEPTS_PER_POLL: usize = 128;

pub(super) struct Acceptor {
    poll: Poll,
    listeners: Vec<ServerListener>,
    context: Arc<ServerContext>,
    mailboxes: Vec<Arc<Mailbox>>,
    accepted_count: usize,
}

impl Acceptor {
    /// Returns the acceptor, and the waker that stops it.
    pub(super) fn new(
        mut listeners: Vec<ServerListener>,
        context: Arc<ServerContext>,
        mailboxes: Vec<Arc<Mailbox>>,
    ) -> io::Result<(Self, mio::Waker)> {
        let poll = Poll::new()?;
        for listener in &mut listeners {
            poll.registry().register(
                listener.get_event_source(),
                LISTENER_TOKEN,
                Interest::READABLE,
            )?;
        }
        let stop_waker = mio::Waker::new(poll.registry(), STOP_TOKEN)?;
        Ok((Self { poll, listeners, context, mailboxes, accepted_count: 0 }, stop_waker))
    }

    pub(super) fn run_until_stopped(mut self) {
        let mut events = Events::with_capacity(self.listeners.len() + 1);
        let mut timeout = None;
        loop {
            // An interrupted poll is equivalent to a spurious wake-up.
            _ = self.poll.poll(&mut events, timeout);
            if events.iter().any(|event| event.token() == STOP_TOKEN) {
                return;
            }
            timeout =
                (0..self.listeners.len()).filter_map(|index| self.accept_sockets(index)).min();
        }
    }

    /// Returns when to accept again without an event.
    fn accept_sockets(&mut self, listener_index: usize) -> Option<Duration> {
        for _ in 0..MAX_ACCEPTS_PER_POLL {
            match self.listeners[listener_index].accept_transport() {
                // A socket beyond the limit is closed immediately.
                Ok(transport) => {
                    if let Some(permit) = ConnectionPermit::try_acquire(&self.context) {
                        let mailbox = &self.mailboxes[self.accepted_count % self.mailboxes.len()];
                        mailbox.send_command(LoopCommand::Accept(transport, permit));
                        self.accepted_count += 1;
                    }
                }
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return None,
                    ErrorKind::Interrupted | ErrorKind::ConnectionAborted => {}
                    _ => return Some(ERROR_RETRY_DELAY),
                },
            }
        }
        Some(Duration::ZERO)
    }
}
