//! The I/O thread of a connection: connects, reads, handles timeouts and reconnects.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};

use super::handshake::{Connector, Identity, OpenSocket, SOCKET_TOKEN};
use super::notifier::{ErrorCallback, ErrorNotifier};
use super::settings::UrlSettings;
use super::shared::{Driver, DriverState, create_disconnected_error, unlock_and_wake};
use crate::amqp::client::state::{ClientConnection, convert_close_reason};
use crate::amqp::protocol::CloseReason;
use crate::amqp::transport::create_tls_config;
use crate::error::{Error, Handle, RemoteError};
use crate::runtime::get_backoff_delay;
use crate::settings::Limits;
use crate::util::sync::thread;

const WAKER_TOKEN: Token = Token(0);
const TICK_INTERVAL: Duration = Duration::from_millis(10);
const WRITE_LINGER: Duration = Duration::from_millis(1);
const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
const READ_BUFFER_BYTES: usize = 64 << 10;

struct IoThread {
    driver: Arc<Driver>,
    poll: Poll,
    events: Events,
    connector: Connector,
    notifier: ErrorNotifier,
    /// The number of reconnection attempts since the last stable connection.
    attempt_count: u32,
}

/// The timers of one socket.
struct SocketTimers {
    last_read: Instant,
    last_tick: Instant,
    /// The transport's counters at the last tick.
    write_counters: (u64, u64),
    close_sent_at: Option<Instant>,
}

/// Spawns the I/O thread, which connects and runs until the connection terminates.
pub(crate) fn spawn_io_thread(
    connection: ClientConnection,
    settings: UrlSettings,
    identity: Identity,
    limits: Limits,
    error_callback: ErrorCallback,
) -> Result<Arc<Driver>, Error> {
    let client_files = settings.certificate_file.as_deref().zip(settings.key_file.as_deref());
    let tls = settings
        .tls
        .then(|| create_tls_config(settings.ca_file.as_deref(), client_files))
        .transpose()?;
    let to_thread_error = |error| Error::Thread(Arc::new(error));
    let poll = Poll::new().map_err(to_thread_error)?;
    let waker = mio::Waker::new(poll.registry(), WAKER_TOKEN).map_err(to_thread_error)?;
    let driver = Arc::new(Driver::new(connection, waker));
    let io_thread = IoThread {
        driver: driver.clone(),
        poll,
        events: Events::with_capacity(2),
        connector: Connector { settings, identity, limits, tls },
        notifier: ErrorNotifier::new(error_callback),
        attempt_count: 0,
    };
    let builder = thread::Builder::new().name("nookmq-amqp".to_owned());
    builder.spawn(|| io_thread.run()).map_err(to_thread_error)?;
    Ok(driver)
}

/// Terminates the connection even if the thread panics, so that no caller blocks forever.
impl Drop for IoThread {
    fn drop(&mut self) {
        self.update_driver_state(|state| {
            state.transport = None;
            state.connection.terminate(Error::Closed(Handle::Connection));
        });
    }
}

impl IoThread {
    fn run(mut self) {
        let Err(cause) = self.run_with_reconnection();
        self.update_driver_state(|state| {
            let connection = &mut state.connection;
            if connection.opened.has_result() && !connection.is_closing() {
                self.driver.terminal_error.get_or_init(|| cause.clone());
                connection.manager.effects.errors.push(cause.clone());
            }
            connection.terminate(cause);
        });
    }

    fn run_with_reconnection(&mut self) -> Result<Infallible, Error> {
        let mut socket = self.connect()?;
        loop {
            let connected_at = Instant::now();
            let Err(cause) = self.run_event_loop(socket);
            let should_reconnect = self.update_driver_state(|state| {
                state.connection.write_close_frames(&cause);
                state.flush_output();
                state.transport = None;
                state.write_error = None;
                state.connection.on_disconnected(&cause);
                let should_reconnect = !state.connection.is_closing()
                    && !self.connector.settings.reconnect_timeout.is_zero();
                if should_reconnect {
                    state.connection.manager.effects.errors.push(cause.clone());
                }
                should_reconnect
            });
            if !should_reconnect {
                return Err(cause);
            }
            // The backoff also applies to a broker that accepts and then closes the connection.
            if connected_at.elapsed() > MAX_RETRY_DELAY {
                self.attempt_count = 0;
            }
            socket = self.reconnect()?;
        }
    }

    fn update_driver_state<T>(&self, operation: impl FnOnce(&mut DriverState) -> T) -> T {
        let mut state = self.driver.state.lock();
        let result = operation(&mut state);
        let errors = std::mem::take(&mut state.connection.manager.effects.errors);
        unlock_and_wake(state);
        for error in errors {
            self.notifier.notify_listener(error);
        }
        result
    }

    fn poll_events(&mut self, timeout: Duration) {
        // An interrupted poll is equivalent to a spurious wakeup.
        let _ = self.poll.poll(&mut self.events, Some(timeout));
    }

    /// Tries each broker once, in order. Stops at an authorization or client id error.
    fn connect(&mut self) -> Result<OpenSocket, Error> {
        let mut failures = Vec::new();
        for broker in &self.connector.settings.brokers {
            let cause = match self.connector.open_socket(broker, &mut self.poll) {
                Ok(socket) => return Ok(socket),
                Err(Error::Remote(RemoteError::Unreachable(cause))) => cause,
                Err(
                    error @ (Error::ClientIdInUse(_) | Error::Remote(RemoteError::Unauthorized(_))),
                ) => return Err(error),
                Err(error) => error.to_string(),
            };
            failures.push(format!("{broker}: {cause}"));
        }
        Err(RemoteError::Unreachable(failures.join("; ")).into())
    }

    fn reconnect(&mut self) -> Result<OpenSocket, Error> {
        let deadline = Instant::now() + self.connector.settings.reconnect_timeout;
        loop {
            let delay = match self.attempt_count {
                0 => Duration::ZERO,
                count => get_backoff_delay(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY, count - 1),
            };
            // Jitter prevents the clients of a failed broker from reconnecting simultaneously.
            let jitter = f64::from(uuid::Uuid::new_v4().as_bytes()[0]) / 512.0;
            let retry_at = Instant::now() + delay.mul_f64(1.0 - jitter);
            self.sleep_until(retry_at.min(deadline))?;
            self.attempt_count = self.attempt_count.saturating_add(1);
            match self.connect() {
                // The client id may be in use because the broker has not detected the disconnect
                // yet.
                Err(
                    error @ (Error::Remote(RemoteError::Unreachable(_)) | Error::ClientIdInUse(_)),
                ) if Instant::now() < deadline => self.notifier.notify_listener(error),
                result => return result,
            }
        }
    }

    fn sleep_until(&mut self, deadline: Instant) -> Result<(), Error> {
        loop {
            let now = Instant::now();
            let is_ticking = self.update_driver_state(|state| {
                if state.connection.is_closing() {
                    return Err(Error::Closed(Handle::Connection));
                }
                state.is_ticking = state.connection.handle_tick(now, false)?;
                Ok(state.is_ticking)
            })?;
            if now >= deadline {
                return Ok(());
            }
            self.poll_events(if is_ticking { TICK_INTERVAL } else { deadline - now });
        }
    }

    fn run_event_loop(&mut self, socket: OpenSocket) -> Result<Infallible, Error> {
        let OpenSocket { transport, mut endpoint, peer } = socket;
        let short_read_means_exhausted = transport.short_read_means_exhausted();
        self.update_driver_state(|state| {
            state.transport = Some(transport);
            if state.connection.is_closing() {
                endpoint.close(None);
                state.connection.manager.effects.endpoint = endpoint;
                return Err(Error::Closed(Handle::Connection));
            }
            state.is_ticking = true;
            state.connection.on_connected(endpoint, peer);
            Ok(())
        })?;
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        let now = Instant::now();
        let mut timers = SocketTimers {
            last_read: now,
            last_tick: now,
            write_counters: (0, 0),
            close_sent_at: None,
        };
        // An EOF that arrives with the last bytes raises no separate event, so read again.
        let mut may_have_eof = true;
        let mut may_have_input = true;
        loop {
            let now = Instant::now();
            let timeout = self.update_driver_state(|state| {
                let len = match may_have_input {
                    true => read_input(state, &mut buffer, now)?,
                    false => 0,
                };
                if len > 0 {
                    timers.last_read = now;
                }
                let is_exhausted =
                    len < buffer.len() && short_read_means_exhausted && !may_have_eof;
                let should_read_again = len > 0 && !is_exhausted;
                let timeout = timers.handle_timeouts(now, state, &self.connector.settings)?;
                // The write linger continues while each iteration has bytes to write.
                state.is_lingering &=
                    should_read_again || state.connection.manager.effects.endpoint.has_output();
                state.flush_output();
                state.connection.on_written();
                match state.write_error.take() {
                    Some(cause) => Err(cause),
                    None if should_read_again => Ok(None),
                    None if state.is_lingering => Ok(Some(timeout.min(WRITE_LINGER))),
                    None => Ok(Some(timeout)),
                }
            })?;
            if let Some(timeout) = timeout {
                self.poll_events(timeout);
                may_have_input = self.events.iter().any(|event| event.token() == SOCKET_TOKEN);
                may_have_eof =
                    (self.events.iter()).any(|event| event.is_read_closed() || event.is_error());
            }
        }
    }
}

/// Reads from the socket once and handles complete frames. Returns the number of bytes read.
fn read_input(state: &mut DriverState, buffer: &mut [u8], now: Instant) -> Result<usize, Error> {
    let transport = state.transport.as_mut().ok_or(Error::Closed(Handle::Connection))?;
    // Frames may have arrived with the open frame, and must be handled even if this read fails.
    let result = transport.read(buffer);
    if let Ok(len @ 1..) = result {
        state.connection.manager.effects.endpoint.handle_input(&buffer[..len], now);
    }
    state.is_ticking |= state.connection.handle_events()?;
    result.map_err(create_disconnected_error)
}

impl SocketTimers {
    /// Handles expired timers and returns the time until the next one expires.
    fn handle_timeouts(
        &mut self,
        now: Instant,
        state: &mut DriverState,
        settings: &UrlSettings,
    ) -> Result<Duration, Error> {
        // This precedes the idle timeout of the endpoint, which would close without dispositions.
        let mut next_deadline = self.last_read + settings.idle_timeout;
        if now >= next_deadline {
            return Err(convert_close_reason(&CloseReason::IdleTimeout));
        }
        if state.connection.has_sent_close() {
            let limit = *self.close_sent_at.get_or_insert(now) + settings.request_timeout;
            let remaining = limit.checked_duration_since(now);
            return remaining.ok_or(Error::TimedOut("the broker to close"));
        }
        let endpoint = &mut state.connection.manager.effects.endpoint;
        if endpoint.poll_timeout().is_some_and(|deadline| now >= deadline) {
            endpoint.handle_timeout(now);
        }
        match endpoint.poll_timeout() {
            Some(deadline) => next_deadline = next_deadline.min(deadline),
            None => _ = state.connection.handle_events()?,
        }
        if state.is_ticking && now >= self.last_tick + TICK_INTERVAL {
            self.last_tick = now;
            let counts = (state.transport.as_ref()).map_or((0, 0), |transport| {
                (transport.blocked_write_count, transport.bytes_written)
            });
            let previous = std::mem::replace(&mut self.write_counters, counts);
            let is_uploading = counts.0 > previous.0 && counts.1 > previous.1;
            state.is_ticking = state.connection.handle_tick(now, is_uploading)?;
        }
        if state.is_ticking {
            next_deadline = next_deadline.min(self.last_tick + TICK_INTERVAL);
        }
        Ok(next_deadline - now)
    }
}
