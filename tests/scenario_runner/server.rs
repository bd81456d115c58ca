//! A server in this process, which clients reach through a loopback socket.

use std::error::Error;
use std::time::Duration;

use nookmq::{Broker, ConnectionFactory, ManualClock, Server, Settings};

use super::backend::BackendFixture;
use super::on_disk::OnDiskFixture;

pub struct ServerFixture {
    factory: ConnectionFactory,
    server: Server,
    store: OnDiskFixture,
}

impl ServerFixture {
    pub fn start() -> Self {
        let store = OnDiskFixture::open("through a server", |settings| settings);
        let (server, factory) =
            start_server(&store.broker, &store.clock).expect("cannot start the server");
        Self { factory, server, store }
    }
}

fn start_server(
    broker: &Broker,
    clock: &ManualClock,
) -> nookmq::Result<(Server, ConnectionFactory)> {
    let server = Server::builder(broker).listen("amqp://127.0.0.1:0").allow_anonymous().start()?;
    // A restart discards every handle, so connections must not reconnect.
    let mut settings =
        Settings::from_toml(&format!("url = '{}?reconnect_timeout=0s'", server.url()))?;
    settings.broker = settings.broker.clock(clock);
    Ok((server, ConnectionFactory::from_settings(settings)?))
}

impl BackendFixture for ServerFixture {
    fn name(&self) -> &'static str {
        self.store.name()
    }

    fn create_factory(&self) -> ConnectionFactory {
        self.factory.clone()
    }

    fn advance_clock(&mut self, duration: Duration) {
        self.store.advance_clock(duration);
    }

    fn restart(&mut self) -> Result<(), Box<dyn Error>> {
        self.store.restart()?;
        (self.server, self.factory) = start_server(&self.store.broker, &self.store.clock)?;
        Ok(())
    }
}
