//! One thread's sockets and timers.

use std::collections::BTreeSet;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use slab::Slab;

use super::context::{ConnectionPermit, ServerContext};
use super::mailbox::{LoopCommand, Mailbox, PollScheduler};
use super::socket_driver::{DriverStatus, SocketDriver};
use crate::amqp::transport::Transport;

const MAILBOX_TOKEN: Token = Token(usize::MAX);
const MAX_EVENTS_PER_POLL: usize = 1024;
const READ_BUFFER_BYTES: usize = 64 << 10;

struct DriverEntry {
    driver: Box<SocketDriver>,
    /// The driver's entry in `timers`. It may be earlier than the driver's deadline.
    timer: Option<Instant>,
    /// Whether the driver's key is in `ready_keys`.
    is_ready: bool,
}

pub(super) struct EventLoop {
    poll: Poll,
    mailbox: Arc<Mailbox>,
    context: Arc<ServerContext>,
    drivers: Slab<DriverEntry>,
    ready_keys: Vec<usize>,
    timers: BTreeSet<(Instant, usize)>,
    read_buffer: Vec<u8>,
    is_shutting_down: bool,
}

impl EventLoop {
    pub(super) fn create_poll() -> io::Result<(Poll, Arc<Mailbox>)> {
        let poll = Poll::new()?;
        let mailbox = Mailbox::new(mio::Waker::new(poll.registry(), MAILBOX_TOKEN)?);
        Ok((poll, Arc::new(mailbox)))
    }

    pub(super) fn new(poll: Poll, mailbox: Arc<Mailbox>, context: Arc<ServerContext>) -> Self {
        Self {
            poll,
            mailbox,
            context,
            drivers: Slab::new(),
            ready_keys: Vec::new(),
            timers: BTreeSet::new(),
            read_buffer: vec![0; READ_BUFFER_BYTES],
            is_shutting_down: false,
        }
    }

    pub(super) fn run_until_shut_down(mut self) {
        let mut events = Events::with_capacity(MAX_EVENTS_PER_POLL);
        let mut commands = Vec::new();
        while !(self.is_shutting_down && self.drivers.is_empty()) {
            let timeout = match self.mailbox.prepare_to_block() {
                true => {
                    self.timers.first().map(|(at, _)| at.saturating_duration_since(Instant::now()))
                }
                false => Some(Duration::ZERO),
            };
            // An interrupted poll is equivalent to a spurious wake-up.
            _ = self.poll.poll(&mut events, timeout);
            let now = Instant::now();
            for event in &events {
                if let Some(entry) = self.mark_ready(event.token().0) {
                    entry.driver.handle_readiness(event);
                }
            }
            self.mailbox.receive_commands(&mut commands);
            for command in commands.drain(..) {
                self.handle_command(command, now);
            }
            while let Some(&(at, key)) = self.timers.first()
                && at <= now
            {
                self.timers.pop_first();
                if let Some(entry) = self.mark_ready(key) {
                    entry.timer = None;
                    entry.driver.has_expired_timer = true;
                }
            }
            for index in 0..self.ready_keys.len() {
                self.run_driver(self.ready_keys[index], now);
            }
            self.ready_keys.clear();
        }
    }

    fn mark_ready(&mut self, key: usize) -> Option<&mut DriverEntry> {
        let entry = self.drivers.get_mut(key)?;
        if !std::mem::replace(&mut entry.is_ready, true) {
            self.ready_keys.push(key);
        }
        Some(entry)
    }

    fn handle_command(&mut self, command: LoopCommand, now: Instant) {
        match command {
            LoopCommand::Accept(transport, permit) => self.add_driver(transport, permit, now),
            LoopCommand::Poll(key, link) => {
                if let (Some(entry), Some(link)) = (self.mark_ready(key), link) {
                    entry.driver.connection.schedule_link(link);
                }
            }
            LoopCommand::ShutDown => {
                self.is_shutting_down = true;
                for key in 0..self.drivers.capacity() {
                    if let Some(entry) = self.mark_ready(key) {
                        entry.driver.connection.request_shutdown();
                    }
                }
            }
        }
    }

    fn add_driver(&mut self, mut transport: Transport, permit: ConnectionPermit, now: Instant) {
        let key = self.drivers.vacant_key();
        let interests = Interest::READABLE | Interest::WRITABLE;
        if self.poll.registry().register(&mut transport.socket, Token(key), interests).is_ok() {
            let scheduler = PollScheduler::new(self.mailbox.clone(), key, None);
            let driver = SocketDriver::new(transport, permit, &self.context, scheduler, now);
            self.drivers.insert(DriverEntry {
                driver: Box::new(driver),
                timer: None,
                is_ready: false,
            });
            self.mark_ready(key);
        }
    }

    fn run_driver(&mut self, key: usize, now: Instant) {
        let entry = &mut self.drivers[key];
        entry.is_ready = false;
        // A panic in one connection must not end the others.
        let run = AssertUnwindSafe(|| entry.driver.run_connection(&mut self.read_buffer, now));
        let status = panic::catch_unwind(run).unwrap_or(DriverStatus::Finished);
        let deadline = match status {
            DriverStatus::Running(None) => return,
            DriverStatus::Running(Some(at)) if entry.timer.is_some_and(|timer| timer <= at) => {
                return;
            }
            DriverStatus::Running(deadline) => deadline,
            DriverStatus::Finished => None,
        };
        if let Some(at) = std::mem::replace(&mut entry.timer, deadline) {
            self.timers.remove(&(at, key));
        }
        match deadline {
            Some(at) => _ = self.timers.insert((at, key)),
            None => _ = self.drivers.remove(key),
        }
    }
}
