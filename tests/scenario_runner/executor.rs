//! Executes scenario commands on one broker.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use nookmq::{
    AckMode, Connection, Consumer, Delivery, DeliveryMode, Destination, Error, FactorySettings,
    Message, MessageId, Queue, Session, Topic,
};

use super::backend::BackendFixture;
use super::command::{
    Attribute, Check, Command, ConsumerOptions, DestinationSpec, Exception, SendOption,
    Subscription,
};
use super::compare::{CommandError, check_equal, check_error, convert_number};
use super::script::{Failure, ScenarioStep};

type CommandResult<T = ()> = Result<T, CommandError>;

pub struct ScenarioExecutor<'a> {
    fixture: &'a mut dyn BackendFixture,
    /// Oldest first. A handle whose name is reused is retained, because dropping it would close it.
    handles: Vec<(String, Handle)>,
    /// Oldest first. Deliveries are retained, because dropping one may requeue its message.
    received: Vec<Received>,
    ids_by_body: HashMap<String, MessageId>,
}

enum Handle {
    Connection(Connection),
    Session(Session),
    Consumer(Consumer),
    Temporary(Destination, Connection),
}

struct Received {
    consumer: String,
    message: Message,
    /// `None` if retaining the delivery would block a unit that the application has finished with.
    delivery: Option<Delivery>,
}

/// Looks up a handle of one kind.
macro_rules! get_handle {
    ($run:expr, $kind:ident, $name:expr) => {
        match $run.find_handle($name)? {
            Handle::$kind(handle, ..) => handle,
            _ => {
                return Err(CommandError::Mismatch(format!(
                    "{} is not a {}",
                    $name,
                    stringify!($kind)
                )))
            }
        }
    };
}

impl<'a> ScenarioExecutor<'a> {
    pub fn new(fixture: &'a mut dyn BackendFixture) -> Self {
        Self { fixture, handles: Vec::new(), received: Vec::new(), ids_by_body: HashMap::new() }
    }

    /// Stops at the first step that fails.
    pub fn run_steps(mut self, steps: &[ScenarioStep]) -> Result<(), Failure> {
        for step in steps {
            let reason = match catch_unwind(AssertUnwindSafe(|| {
                self.execute_command(&step.command)
            })) {
                Ok(Ok(())) => continue,
                Ok(Err(CommandError::Api(_, reason) | CommandError::Mismatch(reason))) => reason,
                Err(_) => "the command panicked".into(),
            };
            let reason = format!("`{}` {}: {reason}", step.text, self.fixture.name());
            return Err(Failure { line: step.line, reason });
        }
        Ok(())
    }

    fn execute_command(&mut self, command: &Command) -> CommandResult {
        match command {
            Command::Connection { name, client_id, unit_of_order } => {
                let connection = self.connect(client_id.as_deref(), unit_of_order.as_deref())?;
                self.add_handle(name, Handle::Connection(connection));
            }
            Command::Start(name) => get_handle!(self, Connection, name).start()?,
            Command::Stop(name) => get_handle!(self, Connection, name).stop()?,
            Command::Session { name, connection, mode } => {
                let session = get_handle!(self, Connection, connection).create_session(*mode)?;
                self.add_handle(name, Handle::Session(session));
            }
            Command::Close(name) => match self.find_handle(name)? {
                Handle::Connection(connection) => connection.close()?,
                Handle::Session(session) => session.close()?,
                _ => get_handle!(self, Consumer, name).close()?,
            },
            Command::Send { session, to, body, options } => {
                let producer = get_handle!(self, Session, session)
                    .create_producer(self.resolve_destination(to)?)?;
                let apply_option = |message, option| self.apply_send_option(message, option);
                let id = producer.send(
                    options.iter().try_fold(create_persistent_message(body), apply_option)?,
                )?;
                self.ids_by_body.insert(body.clone(), id);
            }
            Command::Reply { session, consumer, body } => {
                let request = &self.find_latest_received(consumer, None)?.message;
                get_handle!(self, Session, session)
                    .reply(request, create_persistent_message(body))?;
            }
            Command::Consumer { name, session, from, options } => {
                let consumer = create_consumer(
                    get_handle!(self, Session, session),
                    self.resolve_destination(from)?,
                    options,
                    self.fixture,
                )?;
                self.add_handle(name, Handle::Consumer(consumer));
            }
            Command::Receive { consumer, body, checks } => {
                let message = self.receive_message(consumer, self.fixture.get_receive_timeout())?;
                check_equal("body", message.as_ref().map(format_body), Some(body.clone()))?;
                let message = message.expect("the body comparison rejects None");
                checks.iter().try_for_each(|check| self.check_message(&message, check))?;
            }
            Command::ReceiveNone(consumer) => {
                let message =
                    self.receive_message(consumer, self.fixture.get_empty_receive_timeout())?;
                check_equal("body", message.as_ref().map(format_body), None)?;
            }
            Command::Drain { consumers, bodies, ordered } => {
                let (mut actual, mut expected) =
                    (self.drain_consumers(consumers, bodies.len())?, bodies.clone());
                if !ordered {
                    actual.sort();
                    expected.sort();
                }
                check_equal("bodies", actual, expected)?;
            }
            Command::Ack { consumer, body } => {
                let delivery = self.find_latest_received(consumer, Some(body))?.delivery.as_ref();
                delivery.map_or(Ok(()), Delivery::acknowledge)?;
            }
            Command::Recover(name) => get_handle!(self, Session, name).recover()?,
            Command::Commit(name) => get_handle!(self, Session, name).commit()?,
            Command::Rollback(name) => get_handle!(self, Session, name).rollback()?,
            Command::Browse { session, queue, selector, bodies } => {
                let (session, queue) =
                    (get_handle!(self, Session, session), self.resolve_destination(queue)?);
                let browser = match selector {
                    Some(selector) => session.create_browser_with_selector(queue, selector),
                    None => session.create_browser(queue),
                }?;
                let actual = browser.map(|message| Ok(format_body(&message?)));
                check_equal("bodies", &actual.collect::<CommandResult<Vec<_>>>()?, bodies)?;
            }
            Command::TempQueue { name, session } => {
                self.create_temporary(name, session, Session::create_temporary_queue)?
            }
            Command::TempTopic { name, session } => {
                self.create_temporary(name, session, Session::create_temporary_topic)?
            }
            Command::Delete(name) => match self.find_handle(name)? {
                Handle::Temporary(destination, owner) => owner.delete_temporary(destination)?,
                _ => return Err(CommandError::Mismatch(format!("{name} is not temporary"))),
            },
            Command::Unsubscribe { session, name } => {
                get_handle!(self, Session, session).unsubscribe(self.fixture.qualify_name(name))?
            }
            Command::Advance(millis) => self.fixture.advance_clock(Duration::from_millis(*millis)),
            Command::Restart => {
                self.fixture
                    .restart()
                    .map_err(|error| CommandError::Mismatch(error.to_string()))?;
                self.received.clear();
                self.handles.clear();
            }
            Command::Error(expected, command) => {
                check_error(self.execute_command(command), *expected)?
            }
        }
        Ok(())
    }

    fn add_handle(&mut self, name: &str, handle: Handle) {
        self.handles.push((name.into(), handle));
    }

    fn find_handle(&self, name: &str) -> CommandResult<&Handle> {
        match self.handles.iter().rfind(|(handle_name, _)| handle_name == name) {
            Some((_, handle)) => Ok(handle),
            None => Err(CommandError::Mismatch(format!("there is no handle {name:?}"))),
        }
    }

    fn resolve_destination(&self, destination: &DestinationSpec) -> CommandResult<Destination> {
        Ok(match destination {
            DestinationSpec::Queue(name) => Queue::new(self.fixture.qualify_name(name))?.into(),
            DestinationSpec::Topic(name) => Topic::new(self.fixture.qualify_name(name))?.into(),
            DestinationSpec::Temporary(name) => get_handle!(self, Temporary, name).clone(),
        })
    }

    fn connect(&self, client_id: Option<&str>, unit: Option<&str>) -> CommandResult<Connection> {
        let mut factory = self.fixture.create_factory();
        if let Some(unit) = unit {
            factory = factory.with_settings(FactorySettings::new().unit_of_order(unit));
        }
        match client_id
            .map(|id| factory.create_connection_with_client_id(self.fixture.qualify_name(id)))
        {
            // JMS has one exception per kind of invalid name, while nookmq has one error for all.
            Some(Err(error @ Error::InvalidName { .. })) => {
                Err(CommandError::Api(Exception::InvalidClientId, error.to_string()))
            }
            Some(connection) => Ok(connection?),
            None => Ok(factory.create_connection()?),
        }
    }

    fn create_temporary(
        &mut self,
        name: &str,
        session: &str,
        create: fn(&Session) -> Result<Destination, Error>,
    ) -> CommandResult {
        let session = get_handle!(self, Session, session);
        self.add_handle(name, Handle::Temporary(create(session)?, session.connection()));
        Ok(())
    }

    fn apply_send_option(&self, message: Message, option: &SendOption) -> CommandResult<Message> {
        let to_duration = |millis: &i64| convert_number(*millis).map(Duration::from_millis);
        let attribute = match option {
            SendOption::TimeToLive(time) => {
                return Ok(message.with_time_to_live(to_duration(time)?));
            }
            SendOption::Delay(time) => return Ok(message.with_delay(to_duration(time)?)),
            SendOption::Set(attribute) => attribute,
        };
        Ok(match attribute {
            Attribute::Priority(priority) => message.with_priority(convert_number(*priority)?),
            Attribute::Persistent(persistent) => {
                message.with_delivery_mode(to_delivery_mode(*persistent))
            }
            Attribute::CorrelationId(id) => message.with_correlation_id(id),
            Attribute::Type(name) => message.with_message_type(name),
            Attribute::ReplyTo(destination) => {
                message.with_reply_to(self.resolve_destination(destination)?)
            }
            Attribute::UnitOfOrder(unit) => message.with_unit_of_order(unit),
            Attribute::Property(name, value) => message.with_property(name, value.clone()),
        })
    }

    fn receive_message(&mut self, name: &str, timeout: Duration) -> CommandResult<Option<Message>> {
        let consumer = get_handle!(self, Consumer, name);
        let Some(delivery) = consumer.receive_timeout(timeout)? else {
            return Ok(None);
        };
        let message = delivery.message().clone();
        let is_automatic = matches!(consumer.session().ack_mode(), AckMode::Auto | AckMode::DupsOk);
        let owns_unit = is_automatic && message.unit_of_order().is_some();
        self.received.push(Received {
            consumer: name.into(),
            message: message.clone(),
            delivery: (!owns_unit).then_some(delivery),
        });
        Ok(Some(message))
    }

    /// Stops after more than `expected` messages, in case a message is redelivered indefinitely.
    fn drain_consumers(
        &mut self,
        consumers: &[String],
        expected: usize,
    ) -> CommandResult<Vec<String>> {
        let mut actual = Vec::new();
        let mut timeout = self.fixture.get_empty_receive_timeout();
        let mut is_last_round = false;
        while actual.len() <= expected {
            let previous_count = actual.len();
            for consumer in consumers {
                actual.extend(self.receive_message(consumer, timeout)?.as_ref().map(format_body));
            }
            if actual.len() == previous_count && (is_last_round || previous_count == expected) {
                break;
            }
            is_last_round = actual.len() == previous_count;
            timeout = if is_last_round {
                self.fixture.get_receive_timeout()
            } else {
                self.fixture.get_empty_receive_timeout()
            };
        }
        Ok(actual)
    }

    fn find_latest_received(&self, consumer: &str, body: Option<&str>) -> CommandResult<&Received> {
        self.received
            .iter()
            .filter(|received| received.consumer == consumer)
            .rfind(|received| body.is_none() || received.message.as_text() == body)
            .ok_or_else(|| {
                CommandError::Mismatch(format!("{consumer} has not received a matching message"))
            })
    }

    fn check_message(&self, message: &Message, check: &Check) -> CommandResult {
        match check {
            Check::Has(attribute) => self.check_attribute(message, attribute),
            Check::Redelivered(flag) => check_equal("redelivered", message.redelivered(), *flag),
            Check::DeliveryCount(count) => {
                check_equal("delivery count", message.delivery_count(), *count)?;
                check_equal(
                    "JMSXDeliveryCount",
                    message.property_as("JMSXDeliveryCount"),
                    Ok(Some(i64::from(*count))),
                )
            }
            Check::Destination(destination) => check_equal(
                "destination",
                message.destination(),
                Some(&self.resolve_destination(destination)?),
            ),
            Check::Expires(flag) => check_equal("expires", message.expiration().is_some(), *flag),
            Check::Absent(name) => check_equal(name, message.property(name), None),
            Check::CorrelatesWith(body) => match self.ids_by_body.get(body) {
                Some(id) => {
                    check_equal("correlation id", message.correlation_id(), Some(&id.to_string()))
                }
                None => Err(CommandError::Mismatch(format!("{body:?} was never sent"))),
            },
        }
    }

    fn check_attribute(&self, message: &Message, attribute: &Attribute) -> CommandResult {
        match attribute {
            Attribute::Priority(priority) => {
                check_equal("priority", message.priority().into(), *priority)
            }
            Attribute::Persistent(persistent) => check_equal(
                "delivery mode",
                message.delivery_mode(),
                Some(to_delivery_mode(*persistent)),
            ),
            Attribute::CorrelationId(id) => {
                check_equal("correlation id", message.correlation_id(), Some(id))
            }
            Attribute::Type(name) => check_equal("type", message.message_type(), Some(name)),
            Attribute::ReplyTo(destination) => check_equal(
                "reply-to",
                message.reply_to(),
                Some(&self.resolve_destination(destination)?),
            ),
            Attribute::UnitOfOrder(unit) => {
                check_equal("unit of order", message.unit_of_order(), Some(unit))
            }
            // Compares `Debug` output, in which NaN equals itself and -0.0 differs from 0.0.
            Attribute::Property(name, value) => check_equal(
                name,
                format!("{:?}", message.property(name)),
                format!("{:?}", Some(value)),
            ),
        }
    }
}

fn create_consumer(
    session: &Session,
    from: Destination,
    options: &ConsumerOptions,
    fixture: &dyn BackendFixture,
) -> CommandResult<Consumer> {
    let mut builder = session.consumer(from);
    if let Some(selector) = &options.selector {
        builder = builder.selector(selector);
    }
    if options.no_local {
        builder = builder.no_local();
    }
    if options.exclusive {
        builder = builder.exclusive();
    }
    builder = match &options.subscription {
        Some(Subscription::Durable(name)) => builder.durable(fixture.qualify_name(name)),
        Some(Subscription::Shared(name)) => {
            fixture.wait_for_subscription_removal();
            builder.shared(fixture.qualify_name(name))
        }
        Some(Subscription::SharedDurable(name)) => {
            builder.shared_durable(fixture.qualify_name(name))
        }
        None => builder,
    };
    Ok(builder.create()?)
}

fn to_delivery_mode(persistent: bool) -> DeliveryMode {
    if persistent { DeliveryMode::Persistent } else { DeliveryMode::NonPersistent }
}

fn create_persistent_message(body: &str) -> Message {
    Message::text(body).with_delivery_mode(DeliveryMode::Persistent)
}

fn format_body(message: &Message) -> String {
    message.as_text().map_or_else(|| format!("{:?}", message.body()), Into::into)
}
