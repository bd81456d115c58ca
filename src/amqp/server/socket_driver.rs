//! Moves bytes between one socket and its connection.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::authentication::PeerCredentials;
use super::connection::{ClosePhase, ServerConnection};
use super::context::{ConnectionPermit, ServerContext};
use super::mailbox::PollScheduler;
use super::tls::find_client_name;
use crate::amqp::transport::{Socket, Transport};

/// The number of reads after which the other connections of the event loop run.
const MAX_READS_PER_RUN: usize = 4;
/// How long a closed connection waits for the client to read the last frame and close its socket.
/// Closing a socket with unread input would reset it, which can discard that frame.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) enum DriverStatus {
    /// Contains the time at which the driver must run without an event.
    Running(Option<Instant>),
    Finished,
}

pub(super) struct SocketDriver {
    pub connection: ServerConnection,
    pub has_expired_timer: bool,
    /// Precedes `transport`, so that a client that sees the socket close can connect again.
    permit: Option<ConnectionPermit>,
    /// `None` once the socket is closed.
    transport: Option<Transport>,
    is_readable: bool,
    /// Once the peer has closed its end, a short read no longer implies a further event.
    is_read_closed: bool,
    has_identified_peer: bool,
    idle_timeout: Duration,
    /// The time since which the socket has accepted none of the pending output.
    write_blocked_since: Option<Instant>,
    linger_deadline: Option<Instant>,
}

impl SocketDriver {
    pub(super) fn new(
        transport: Transport,
        permit: ConnectionPermit,
        context: &Arc<ServerContext>,
        scheduler: PollScheduler,
        now: Instant,
    ) -> Self {
        Self {
            connection: ServerConnection::new(context.clone(), scheduler, now),
            has_expired_timer: false,
            permit: Some(permit),
            transport: Some(transport),
            is_readable: true,
            is_read_closed: false,
            has_identified_peer: false,
            idle_timeout: context.limits.idle_timeout,
            write_blocked_since: None,
            linger_deadline: None,
        }
    }

    pub(super) fn handle_readiness(&mut self, event: &mio::event::Event) {
        self.is_read_closed |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.is_read_closed;
    }

    pub(super) fn run_connection(&mut self, read_buffer: &mut [u8], now: Instant) -> DriverStatus {
        self.connection.poll_work();
        if self.transfer_bytes(read_buffer, now).is_err() {
            self.permit = None;
            self.transport = None;
            self.connection.handle_transport_loss();
        }
        let is_closed = self.connection.close_phase == ClosePhase::Closed;
        if self.transport.is_none() {
            return if is_closed { DriverStatus::Finished } else { DriverStatus::Running(None) };
        }
        let write_deadline = self.get_write_deadline();
        let deadlines = [self.linger_deadline, write_deadline, self.connection.poll_timeout()];
        DriverStatus::Running(deadlines.into_iter().flatten().min())
    }

    fn get_write_deadline(&self) -> Option<Instant> {
        self.write_blocked_since?.checked_add(self.idle_timeout)
    }

    /// Returns an error if the socket is to be closed.
    fn transfer_bytes(&mut self, read_buffer: &mut [u8], now: Instant) -> io::Result<()> {
        let read_result = self.read_input(read_buffer, now);
        if std::mem::take(&mut self.has_expired_timer) {
            self.connection.handle_timeout(now);
        }
        // A client that has closed only its sending side still receives the responses.
        self.write_output(now).and(read_result)?;
        if self.connection.close_phase == ClosePhase::Closed && self.linger_deadline.is_none() {
            self.linger_deadline = Some(now + LINGER_TIMEOUT);
        }
        let deadlines = [self.linger_deadline, self.get_write_deadline()];
        if deadlines.into_iter().flatten().any(|deadline| now >= deadline) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }

    fn read_input(&mut self, buffer: &mut [u8], now: Instant) -> io::Result<()> {
        let Some(transport) = &mut self.transport else { return Ok(()) };
        for _ in 0..MAX_READS_PER_RUN {
            if !self.is_readable || !self.connection.accepts_input() {
                return Ok(());
            }
            let len = transport.read(buffer)?;
            let is_exhausted = len < buffer.len() && transport.short_read_means_exhausted();
            self.is_readable = len > 0 && (self.is_read_closed || !is_exhausted);
            if len > 0 {
                // The first plaintext follows the TLS handshake, which verifies the certificate.
                if !std::mem::replace(&mut self.has_identified_peer, true) {
                    self.connection.set_peer_credentials(get_peer_credentials(transport));
                }
                self.connection.handle_input(&buffer[..len], now);
            }
        }
        self.connection.schedule_poll();
        Ok(())
    }

    fn write_output(&mut self, now: Instant) -> io::Result<()> {
        let Some(transport) = &mut self.transport else { return Ok(()) };
        let previous_count = transport.bytes_written;
        let previous_blocked_count = transport.blocked_write_count;
        self.connection.write_output(|output| transport.write(output))?;
        if transport.blocked_write_count > previous_blocked_count {
            if transport.bytes_written > previous_count || self.write_blocked_since.is_none() {
                self.write_blocked_since = Some(now);
            }
            return Ok(());
        }
        self.write_blocked_since = None;
        if self.connection.close_phase == ClosePhase::Closed {
            transport.shut_down_writes();
        }
        Ok(())
    }
}

fn get_peer_credentials(transport: &Transport) -> PeerCredentials {
    match (&transport.socket, transport.tls.as_deref().and_then(find_client_name)) {
        #[cfg(unix)]
        (Socket::Unix(_), _) => PeerCredentials::SocketOwner,
        (Socket::Tcp(_), Some(name)) => PeerCredentials::Certificate(name),
        (Socket::Tcp(_), None) => PeerCredentials::None,
    }
}
