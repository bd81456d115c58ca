//! Starts and stops the threads of a server.

use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::acceptor::Acceptor;
use super::context::ServerContext;
use super::event_loop::EventLoop;
use super::listener::ServerListener;
use super::mailbox::{LoopCommand, Mailbox};
use super::tls::create_server_config;
use crate::broker::engine::Engine;
use crate::error::{Error, Result};
use crate::settings::ServerSettings;

/// Further event loops would contend for the locks of the same queues.
const MAX_EVENT_LOOPS: usize = 8;

/// A running server. Dropping it closes every connection and waits for the threads.
pub(crate) struct ServerThreads {
    pub urls: Vec<String>,
    context: Arc<ServerContext>,
    acceptor: Option<(mio::Waker, JoinHandle<()>)>,
    event_loops: Vec<(Arc<Mailbox>, JoinHandle<()>)>,
}

impl ServerThreads {
    pub(crate) fn start(engine: &Arc<Engine>, settings: &ServerSettings) -> Result<Self> {
        engine.check_open()?;
        settings.validate()?;
        if settings.listen.is_empty() {
            let reason = "a server requires at least 1 listener, such as amqp://127.0.0.1:5672";
            return Err(Error::InvalidSettings(reason.to_owned()));
        }
        let context = ServerContext::new(engine, settings)?;
        let tls = settings.tls.as_ref().map(create_server_config).transpose()?;
        let listeners =
            settings.listen.iter().map(|url| ServerListener::bind(&url.0, settings, tls.as_ref()));
        let listeners = listeners.collect::<Result<Vec<_>>>()?;
        let urls = listeners.iter().map(|listener| listener.url.clone()).collect();
        let mut threads = Self { urls, context, acceptor: None, event_loops: Vec::new() };
        threads.spawn_threads(listeners).map_err(|error| Error::Thread(Arc::new(error)))?;
        Ok(threads)
    }

    fn spawn_threads(&mut self, listeners: Vec<ServerListener>) -> io::Result<()> {
        let core_count = thread::available_parallelism().map_or(1, NonZero::get);
        for _ in 0..core_count.min(MAX_EVENT_LOOPS) {
            let (poll, mailbox) = EventLoop::create_poll()?;
            let (context, loop_mailbox) = (self.context.clone(), mailbox.clone());
            let run_loop =
                move || EventLoop::new(poll, loop_mailbox, context).run_until_shut_down();
            let thread = thread::Builder::new().name("nookmq-server".into()).spawn(run_loop)?;
            self.event_loops.push((mailbox, thread));
        }
        let mailboxes = self.event_loops.iter().map(|(mailbox, _)| mailbox.clone()).collect();
        let (acceptor, stop_waker) = Acceptor::new(listeners, self.context.clone(), mailboxes)?;
        let builder = thread::Builder::new().name("nookmq-accept".into());
        self.acceptor = Some((stop_waker, builder.spawn(move || acceptor.run_until_stopped())?));
        Ok(())
    }

    pub(crate) fn count_connections(&self) -> usize {
        self.context.count_connections()
    }
}

impl Drop for ServerThreads {
    /// The panic of a thread has been reported by the panic hook, so its result is ignored.
    fn drop(&mut self) {
        if let Some((stop_waker, thread)) = self.acceptor.take()
            && stop_waker.wake().is_ok()
        {
            _ = thread.join();
        }
        for (mailbox, _) in &self.event_loops {
            mailbox.send_command(LoopCommand::ShutDown);
        }
        for (_, thread) in self.event_loops.drain(..) {
            _ = thread.join();
        }
    }
}
