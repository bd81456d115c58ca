//! Connection establishment: the socket, TLS, SASL and the exchange of open frames.

use std::sync::Arc;
use std::time::Instant;

use fe2o3_amqp_types::definitions::{self, AmqpError, Fields};
use fe2o3_amqp_types::performatives::Open;
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit};
use mio::{Events, Interest, Poll, Token};
use rustls::ClientConfig;

use super::settings::{BrokerAddress, Credentials, UrlSettings};
use crate::amqp::client::state::{convert_close_reason, convert_remote_error};
use crate::amqp::codec::capabilities::{
    DELAYED_DELIVERY, EXTENSIONS, NOOKMQ_PRODUCT, PeerCapabilities, SHARED_SUBSCRIPTIONS,
    SOLE_CONNECTION,
};
use crate::amqp::codec::errors::has_condition;
use crate::amqp::codec::frame::MAX_FRAME_BYTES;
use crate::amqp::codec::value::create_symbol_array;
use crate::amqp::protocol::conditions::decode_error;
use crate::amqp::protocol::extensions::get_field;
use crate::amqp::protocol::{
    CloseReason, ESTABLISHMENT_FAILED, Endpoint, EndpointLimits, Event, create_open,
};
use crate::amqp::transport::Transport;
use crate::error::{Error, RemoteError};
use crate::settings::Limits;

/// Encoding overhead that is allowed in addition to `max_message_size`.
const MAX_ENCODING_OVERHEAD_BYTES: usize = 1 << 20;
/// The poll token of the socket.
pub(super) const SOCKET_TOKEN: Token = Token(1);

/// The container id and credentials of a connection.
pub(crate) struct Identity {
    /// The client id, or a unique id if there is no client id.
    pub container_id: String,
    pub has_client_id: bool,
    pub credentials: Option<Credentials>,
}

/// A socket on which the handshake has completed.
pub(super) struct OpenSocket {
    pub transport: Transport,
    pub endpoint: Endpoint,
    pub peer: PeerCapabilities,
}

/// The parameters that are the same for every connection attempt.
pub(super) struct Connector {
    pub settings: UrlSettings,
    pub identity: Identity,
    pub limits: Limits,
    pub tls: Option<Arc<ClientConfig>>,
}

fn create_unreachable_error(cause: impl ToString) -> Error {
    RemoteError::Unreachable(cause.to_string()).into()
}

impl Connector {
    pub(super) fn open_socket(
        &self,
        broker: &BrokerAddress,
        poll: &mut Poll,
    ) -> Result<OpenSocket, Error> {
        let UrlSettings { connect_timeout, prefetch, classic_scheduler, .. } = self.settings;
        let deadline = Instant::now() + connect_timeout;
        let mut transport =
            broker.connect(deadline, self.tls.as_ref()).map_err(create_unreachable_error)?;
        poll.registry()
            .register(&mut transport.socket, SOCKET_TOKEN, Interest::READABLE | Interest::WRITABLE)
            .map_err(create_unreachable_error)?;
        let mut endpoint = Endpoint::new_client(
            self.create_endpoint_limits(),
            self.create_sasl_init(broker),
            self.create_open_frame(broker),
            Instant::now(),
        );
        loop {
            match endpoint.poll_event() {
                Some(Event::Opened(open))
                    if get_field(open.properties.as_ref(), ESTABLISHMENT_FAILED).is_none() =>
                {
                    let peer = PeerCapabilities::from_open(&open, prefetch, classic_scheduler);
                    return Ok(OpenSocket { transport, endpoint, peer });
                }
                Some(Event::Closed(reason)) => {
                    endpoint.close(None);
                    // Best effort: the socket is closed regardless.
                    let _ = transport.write(endpoint.poll_transmit());
                    return Err(self.convert_handshake_failure(&reason));
                }
                Some(_) => {}
                None => transfer_bytes(&mut transport, &mut endpoint, poll, deadline)?,
            }
        }
    }

    fn create_endpoint_limits(&self) -> EndpointLimits {
        EndpointLimits {
            max_frame_bytes: MAX_FRAME_BYTES,
            max_sessions: 1 << 16,
            max_links: 1 << 16,
            max_message_bytes: self.limits.message_size.saturating_add(MAX_ENCODING_OVERHEAD_BYTES),
            // Each consumer reassembles one message at a time.
            max_reassembly_bytes: usize::MAX,
            handshake_timeout: self.settings.connect_timeout,
            idle_timeout: self.settings.idle_timeout,
        }
    }

    fn create_sasl_init(&self, broker: &BrokerAddress) -> SaslInit {
        let (mechanism, response) = match &self.identity.credentials {
            Some(Credentials { user, password }) => ("PLAIN", format!("\0{user}\0{password}")),
            None if self.settings.certificate_file.is_some() => ("EXTERNAL", String::new()),
            None => ("ANONYMOUS", String::new()),
        };
        SaslInit {
            mechanism: mechanism.into(),
            initial_response: Some(response.into_bytes().into()),
            hostname: broker.get_host(),
        }
    }

    fn create_open_frame(&self, broker: &BrokerAddress) -> Open {
        let mut capabilities = vec![DELAYED_DELIVERY, SHARED_SUBSCRIPTIONS, EXTENSIONS];
        capabilities.extend(self.identity.has_client_id.then_some(SOLE_CONNECTION));
        Open {
            hostname: broker.get_host(),
            desired_capabilities: Some(create_symbol_array(capabilities)),
            properties: Some(Fields::from_iter([
                ("product".into(), NOOKMQ_PRODUCT.into()),
                ("version".into(), env!("CARGO_PKG_VERSION").into()),
            ])),
            ..create_open(&self.identity.container_id)
        }
    }

    fn convert_handshake_failure(&self, reason: &CloseReason) -> Error {
        let has_user = self.identity.credentials.is_some();
        let text = match reason {
            CloseReason::MechanismNotOffered if has_user => {
                "the broker does not offer the SASL mechanism PLAIN"
            }
            CloseReason::MechanismNotOffered if self.settings.certificate_file.is_some() => {
                "the broker does not offer the SASL mechanism EXTERNAL for this certificate"
            }
            CloseReason::AuthenticationFailed(SaslCode::Auth) if has_user => {
                "the user name or the password is wrong"
            }
            CloseReason::AuthenticationFailed(SaslCode::Auth)
                if self.settings.certificate_file.is_some() =>
            {
                "the broker has no user for this certificate"
            }
            CloseReason::MechanismNotOffered
            | CloseReason::AuthenticationFailed(SaslCode::Auth) => {
                "the broker requires a user name and a password"
            }
            CloseReason::AuthenticationFailed(_) => {
                return create_unreachable_error("the broker could not verify the password");
            }
            CloseReason::UnsupportedProtocol => {
                return create_unreachable_error(
                    "the peer does not respond with AMQP 1.0 and SASL; check the port, and whether \
                     it requires amqps://",
                );
            }
            CloseReason::Remote(error) => return self.convert_open_error(error.as_ref()),
            reason => return convert_close_reason(reason),
        };
        RemoteError::Unauthorized(text.to_owned()).into()
    }

    fn convert_open_error(&self, error: Option<&definitions::Error>) -> Error {
        if has_condition(error, AmqpError::InvalidField) && error.and_then(decode_error).is_none() {
            return Error::ClientIdInUse(self.identity.container_id.clone());
        }
        convert_remote_error(error)
    }
}

/// Writes pending output and waits until at least one byte has been read.
fn transfer_bytes(
    transport: &mut Transport,
    endpoint: &mut Endpoint,
    poll: &mut Poll,
    deadline: Instant,
) -> Result<(), Error> {
    let mut buffer = [0; 4096];
    loop {
        let now = Instant::now();
        if now >= deadline {
            return Err(create_unreachable_error(
                "the broker did not respond within connect_timeout",
            ));
        }
        let len = transport.read(&mut buffer).map_err(create_unreachable_error)?;
        if len > 0 {
            endpoint.handle_input(&buffer[..len], now);
            return Ok(());
        }
        transport.write(endpoint.poll_transmit()).map_err(create_unreachable_error)?;
        // An interrupted poll is equivalent to a spurious wakeup.
        let _ = poll.poll(&mut Events::with_capacity(2), Some(deadline - now));
    }
}
