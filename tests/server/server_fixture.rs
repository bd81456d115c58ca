//! A broker with a server on loopback, and a local session.

use nookmq::{AckMode, Broker, Message, Policy, QueueStats, Server, ServerBuilder, Session};

use crate::common::{create_queue, create_session};
use crate::raw_client::RawClient;

pub const LOOPBACK_URL: &str = "amqp://127.0.0.1:0";
pub const QUEUE: &str = "work";

pub struct ServerFixture {
    pub server: Server,
    pub broker: Broker,
    pub session: Session,
}

impl ServerFixture {
    pub fn new() -> Self {
        Self::with_broker(Broker::in_memory(), ServerBuilder::allow_anonymous)
    }

    pub fn with_policy(policy: Policy) -> Self {
        let broker = Broker::builder().policy(QUEUE, policy).in_memory().unwrap();
        Self::with_broker(broker, ServerBuilder::allow_anonymous)
    }

    pub fn with_server(configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Self {
        Self::with_broker(Broker::in_memory(), configure)
    }

    pub fn with_broker(
        broker: Broker,
        configure: impl FnOnce(ServerBuilder) -> ServerBuilder,
    ) -> Self {
        let server = configure(Server::builder(&broker).listen(LOOPBACK_URL)).start().unwrap();
        Self { server, session: create_session(&broker, AckMode::Auto), broker }
    }

    pub fn connect(&self) -> RawClient {
        RawClient::open_anonymous(self.server.url())
    }

    pub fn send_locally<M: Into<Message>>(&self, messages: impl IntoIterator<Item = M>) {
        for message in messages {
            self.session.send(create_queue(QUEUE), message).unwrap();
        }
    }

    /// Consumes every available message of the queue `name`.
    pub fn receive_all(&self, name: &str) -> Vec<Message> {
        let consumer = self.session.create_consumer(create_queue(name)).unwrap();
        std::iter::from_fn(|| consumer.try_receive().unwrap())
            .map(|delivery| delivery.message().clone())
            .collect()
    }

    pub fn receive_all_texts(&self) -> Vec<String> {
        self.receive_all(QUEUE)
            .iter()
            .map(|message| message.as_text().unwrap().to_owned())
            .collect()
    }

    pub fn get_queue_stats(&self) -> QueueStats {
        self.broker.queue_stats(create_queue(QUEUE)).unwrap()
    }
}
