//! Creates, on each backend, the broker configuration that the scenarios assume.

use std::time::Duration;

use nookmq::{Backoff, Broker, BrokerSettings, ConnectionFactory, ManualClock, Policy};

use super::script::Scenario;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Memory,
    File,
    #[cfg(all(feature = "server", feature = "serde"))]
    Server,
    #[cfg(feature = "amqp")]
    Amqp,
    #[cfg(feature = "amqp")]
    Classic,
}

/// A running broker, with the operations that scenarios need beyond the client API.
pub trait BackendFixture {
    /// Identifies this configuration in failure messages.
    fn name(&self) -> &'static str;

    fn create_factory(&self) -> ConnectionFactory;

    fn advance_clock(&mut self, duration: Duration);

    /// Stops the broker without closing its handles, and starts it again.
    fn restart(&mut self) -> Result<(), Box<dyn std::error::Error>> {
        Err("this backend cannot restart; the scenario lacks `needs restart`".into())
    }

    /// Maps a destination, subscription or client name to its name on this broker.
    fn qualify_name(&self, name: &str) -> String {
        name.to_owned()
    }

    /// Waits for the broker to remove a shared subscription, if closing its last consumer does not.
    fn wait_for_subscription_removal(&self) {}

    /// The timeout of a receive that expects a message.
    fn get_receive_timeout(&self) -> Duration {
        Duration::ZERO
    }

    /// The timeout of a receive that expects no message.
    fn get_empty_receive_timeout(&self) -> Duration {
        Duration::ZERO
    }
}

impl Backend {
    /// The backends that run the nookmq engine, and therefore support every feature.
    pub const NOOKMQ: &[Self] = &[
        Self::Memory,
        Self::File,
        #[cfg(all(feature = "server", feature = "serde"))]
        Self::Server,
    ];

    /// Returns the backends that `NOOKMQ_BACKEND` selects.
    pub fn from_environment() -> Vec<Self> {
        match std::env::var("NOOKMQ_BACKEND").unwrap_or_default().as_str() {
            "" => Self::NOOKMQ.to_vec(),
            "memory" => vec![Self::Memory],
            "file" => vec![Self::File],
            #[cfg(all(feature = "server", feature = "serde"))]
            "server" => vec![Self::Server],
            #[cfg(feature = "amqp")]
            "amqp" => vec![Self::Amqp],
            #[cfg(feature = "amqp")]
            "classic" => vec![Self::Classic],
            other => panic!("NOOKMQ_BACKEND={other:?} is unknown, or its cargo feature is off"),
        }
    }

    pub fn get_skip_reason(self, scenario: &Scenario) -> Option<&'static str> {
        match self {
            Self::Memory => {
                scenario.has_requirement("restart").then_some("a broker in memory cannot restart")
            }
            Self::File => None,
            #[cfg(all(feature = "server", feature = "serde"))]
            Self::Server => None,
            #[cfg(feature = "amqp")]
            Self::Amqp => super::remote::get_skip_reason("artemis", scenario),
            #[cfg(feature = "amqp")]
            Self::Classic => super::remote::get_skip_reason("classic", scenario),
        }
    }

    /// Only a broker other than nookmq may return `Unsupported`.
    pub fn is_third_party(self) -> bool {
        !Self::NOOKMQ.contains(&self)
    }

    /// Starts one empty broker per configuration. A case must pass on all of them.
    pub fn start_brokers(self) -> Vec<Box<dyn BackendFixture>> {
        match self {
            Self::Memory => {
                let clock = ManualClock::new();
                let broker = create_settings(&clock)
                    .accept_persistent(true)
                    .in_memory()
                    .expect("cannot create the in-memory broker");
                vec![Box::new(InMemoryFixture { broker, clock })]
            }
            Self::File => super::on_disk::OnDiskFixture::with_and_without_cache(),
            #[cfg(all(feature = "server", feature = "serde"))]
            Self::Server => vec![Box::new(super::server::ServerFixture::start())],
            #[cfg(feature = "amqp")]
            Self::Amqp => vec![Box::new(super::remote::RemoteFixture::open("artemis"))],
            #[cfg(feature = "amqp")]
            Self::Classic => vec![Box::new(super::remote::RemoteFixture::open("classic"))],
        }
    }
}

/// Returns the default settings, except that redelivery is immediate.
pub(super) fn create_settings(clock: &ManualClock) -> BrokerSettings {
    Broker::builder().clock(clock).policy(">", Policy::new().backoff(Backoff::none()))
}

struct InMemoryFixture {
    broker: Broker,
    clock: ManualClock,
}

impl BackendFixture for InMemoryFixture {
    fn name(&self) -> &'static str {
        "in memory"
    }

    fn create_factory(&self) -> ConnectionFactory {
        ConnectionFactory::new(&self.broker)
    }

    fn advance_clock(&mut self, duration: Duration) {
        self.clock.advance(duration);
    }
}
