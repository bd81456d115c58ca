//! A server without sockets, threads or real time, for the fuzz targets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::authentication::PeerCredentials;
use super::connection::{ClosePhase, ServerConnection};
use super::context::ServerContext;
use super::event_loop::EventLoop;
use super::mailbox::{LoopCommand, Mailbox, PollScheduler};
use crate::broker::engine::Engine;
use crate::error::{Error, Result};
use crate::runtime::BlockingExecutor;
use crate::settings::ServerSettings;

/// Runs connections and executor jobs on the calling thread. Each `key` is a result of
/// [`accept_connection`](Self::accept_connection).
pub struct SimulatedServer {
    connections: Vec<ServerConnection>,
    context: Arc<ServerContext>,
    mailbox: Arc<Mailbox>,
    now: Instant,
}

impl SimulatedServer {
    pub(crate) fn new(engine: &Arc<Engine>, settings: &ServerSettings) -> Result<Self> {
        settings.validate()?;
        let (_, mailbox) =
            EventLoop::create_poll().map_err(|error| Error::Thread(Arc::new(error)))?;
        let context = ServerContext::new(engine, settings)?;
        let server = Self { connections: Vec::new(), context, mailbox, now: Instant::now() };
        for executor in server.list_executors() {
            executor.disable_thread();
        }
        Ok(server)
    }

    fn list_executors(&self) -> [&BlockingExecutor; 4] {
        let ServerContext {
            authenticator, control_executor, browse_executor, sync_executor, ..
        } = &*self.context;
        [&authenticator.executor, control_executor, browse_executor, sync_executor]
    }

    /// Returns the key of a new connection, whose client may have a verified certificate.
    pub fn accept_connection(&mut self, certificate_name: Option<&str>) -> usize {
        let key = self.connections.len();
        let scheduler = PollScheduler::new(self.mailbox.clone(), key, None);
        let mut connection = ServerConnection::new(self.context.clone(), scheduler, self.now);
        connection.set_peer_credentials(match certificate_name {
            Some(name) => PeerCredentials::Certificate(name.to_owned()),
            None => PeerCredentials::None,
        });
        self.connections.push(connection);
        key
    }

    /// Passes `bytes` from the client to the connection.
    pub fn write_input(&mut self, key: usize, bytes: &[u8]) {
        self.connections[key].handle_input(bytes, self.now);
    }

    /// Removes and returns the connection's unsent bytes.
    pub fn read_output(&mut self, key: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        let result = self.connections[key].write_output(|output| {
            bytes = output.split().to_vec();
            Ok(())
        });
        result.expect("the closure returns no error");
        bytes
    }

    /// Simulates the loss of the connection's socket.
    pub fn drop_socket(&mut self, key: usize) {
        self.connections[key].handle_transport_loss();
    }

    /// Closes the connection as a shutdown of the server does.
    pub fn request_shutdown(&mut self, key: usize) {
        self.connections[key].request_shutdown();
        self.connections[key].poll_work();
    }

    /// Whether the connection has released its resources and written its last frame.
    pub fn is_closed(&self, key: usize) -> bool {
        self.connections[key].close_phase == ClosePhase::Closed
    }

    /// Advances the time of the connections, and handles the timeouts that have elapsed.
    pub fn advance_time(&mut self, duration: Duration) {
        self.now += duration;
        for connection in &mut self.connections {
            if connection.poll_timeout().is_some_and(|deadline| deadline <= self.now) {
                connection.handle_timeout(self.now);
            }
        }
    }

    /// Runs one job of each executor, and then polls only the connections that were woken, so a
    /// lost wake-up has its real effect. Returns `false` if there was no work.
    pub fn run_iteration(&mut self) -> bool {
        let has_run_job = self.list_executors().map(BlockingExecutor::run_next_job).contains(&true);
        let mut commands = Vec::new();
        self.mailbox.receive_commands(&mut commands);
        for command in &commands {
            if let &LoopCommand::Poll(key, link) = command {
                if let Some(link) = link {
                    self.connections[key].schedule_link(link);
                }
                self.connections[key].poll_work();
            }
        }
        has_run_job || !commands.is_empty()
    }
}
