//! The commands that other threads send to an event loop, and the wakers that send them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use super::context::ConnectionPermit;
use crate::amqp::protocol::LinkId;
use crate::amqp::transport::Transport;

pub(super) enum LoopCommand {
    Accept(Transport, ConnectionPermit),
    /// Polls the connection with this key, and one of its links. The key may have been reused.
    Poll(usize, Option<LinkId>),
    ShutDown,
}

pub(super) struct Mailbox {
    state: Mutex<MailboxState>,
    poll_waker: mio::Waker,
}

#[derive(Default)]
struct MailboxState {
    commands: Vec<LoopCommand>,
    /// Only a blocked event loop needs the system call of `poll_waker`.
    is_loop_blocked: bool,
}

impl Mailbox {
    pub(super) fn new(poll_waker: mio::Waker) -> Self {
        Self { state: Mutex::default(), poll_waker }
    }

    pub(super) fn send_command(&self, command: LoopCommand) {
        let mut state = self.state.lock();
        state.commands.push(command);
        let is_loop_blocked = std::mem::take(&mut state.is_loop_blocked);
        drop(state);
        if is_loop_blocked {
            // This fails only if the event loop has ended.
            _ = self.poll_waker.wake();
        }
    }

    /// Returns whether the event loop may block, which requires that no command is queued.
    pub(super) fn prepare_to_block(&self) -> bool {
        let mut state = self.state.lock();
        state.is_loop_blocked = state.commands.is_empty();
        state.is_loop_blocked
    }

    /// Exchanges the queued commands for the empty vector `commands`.
    pub(super) fn receive_commands(&self, commands: &mut Vec<LoopCommand>) {
        let mut state = self.state.lock();
        state.is_loop_blocked = false;
        std::mem::swap(&mut state.commands, commands);
    }
}

/// Schedules a connection or a link, at most once between two polls.
#[derive(Clone)]
pub(super) struct PollScheduler {
    target: Arc<PollTarget>,
    waker: Waker,
}

struct PollTarget {
    mailbox: Arc<Mailbox>,
    connection_key: usize,
    link: Option<LinkId>,
    is_scheduled: AtomicBool,
}

impl Wake for PollTarget {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_scheduled.swap(true, Ordering::AcqRel) {
            self.mailbox.send_command(LoopCommand::Poll(self.connection_key, self.link));
        }
    }
}

impl PollScheduler {
    pub(super) fn new(mailbox: Arc<Mailbox>, connection_key: usize, link: Option<LinkId>) -> Self {
        let is_scheduled = AtomicBool::new(false);
        let target = Arc::new(PollTarget { mailbox, connection_key, link, is_scheduled });
        Self { waker: target.clone().into(), target }
    }

    pub(super) fn create_for_link(&self, link: LinkId) -> Self {
        Self::new(self.target.mailbox.clone(), self.target.connection_key, Some(link))
    }

    pub(super) fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Call this before a poll, so that a wake-up during the poll schedules another.
    pub(super) fn begin_poll(&self) {
        self.target.is_scheduled.swap(false, Ordering::AcqRel);
    }
}
