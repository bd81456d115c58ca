//! Sends arbitrary handshakes to a server. A client that is admitted then sends a message, whose
//! `JMSXUserID` shows the identity that the server has given the client.

#![no_main]

mod common;

use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Arbitrary;
use argon2::{Algorithm, Argon2, Params, PasswordHasher, Version};
use common::*;
use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::Target;
use fe2o3_amqp_types::sasl::{SaslInit, SaslResponse};
use libfuzzer_sys::fuzz_target;
use nookmq::{Broker, Permissions, Queue, Server, SimulatedServer, User};

const SASL_HEADER: &[u8] = b"AMQP\x03\x01\0\0";
const SASL_FRAME: u8 = 1;
const QUEUE: &str = "q";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// `shop` has a password, `billing` has its hash, and `device` needs a certificate.
const USERS: [&str; 5] = ["shop", "billing", "device", "unknown", ""];
const PASSWORDS: [&str; 3] = ["shop-secret", "billing-secret", ""];
const MECHANISMS: [&str; 4] = ["PLAIN", "EXTERNAL", "ANONYMOUS", "plain"];

/// A hash with the lowest cost, which the server reads from the hash itself.
static BILLING_HASH: LazyLock<String> = LazyLock::new(|| {
    let params = Params::new(Params::MIN_M_COST, Params::MIN_T_COST, Params::MIN_P_COST, None);
    let params = params.expect("the minimum parameters are valid");
    let hasher = Argon2::new(Algorithm::Argon2id, Version::V0x13, params);
    hasher.hash_password(PASSWORDS[1].as_bytes()).expect("failed to hash a password").to_string()
});

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    allows_anonymous: bool,
    handshakes: [Handshake<'a>; 2],
}

#[derive(Arbitrary, Debug)]
struct Handshake<'a> {
    certificate_name: Option<u8>,
    omits_sasl_header: bool,
    /// Each operation writes its bytes in chunks of this size plus 1.
    chunk_size: u8,
    first_operation: Operation<'a>,
    further_operations: [Option<Operation<'a>>; 4],
}

#[derive(Arbitrary, Debug)]
enum Operation<'a> {
    Init { mechanism: u8, response: Option<Response<'a>>, mutation: Option<Mutation> },
    Response(Response<'a>, Option<Mutation>),
    Header { is_sasl: bool, mutation: Option<Mutation> },
    Frame { frame_type: u8, body: &'a [u8] },
    Bytes(&'a [u8]),
    RunIteration,
    AdvanceSeconds(u8),
}

#[derive(Arbitrary, Debug)]
enum Response<'a> {
    Plain { user: u8, password: u8, requested_user: Option<u8>, suffix: Option<&'a [u8]> },
    External(u8),
    Bytes(&'a [u8]),
}

impl Response<'_> {
    fn encode_bytes(&self) -> Vec<u8> {
        match *self {
            Self::Plain { user, password, requested_user, suffix } => {
                let requested_user = requested_user.map_or("", |user| select_text(&USERS, user));
                let (user, password) =
                    (select_text(&USERS, user), select_text(&PASSWORDS, password));
                let text = format!("{requested_user}\0{user}\0{password}");
                [text.as_bytes(), suffix.unwrap_or_default()].concat()
            }
            Self::External(user) => select_text(&USERS, user).into(),
            Self::Bytes(bytes) => bytes.to_vec(),
        }
    }
}

fuzz_target!(|input: Input<'_>| {
    let broker = Broker::in_memory();
    let user = User::new(Permissions::all());
    let mut builder = Server::builder(&broker)
        .user(USERS[0], PASSWORDS[0])
        .user_with(USERS[1], user.clone().password_hash(&*BILLING_HASH))
        .user_with(USERS[2], user);
    if input.allows_anonymous {
        builder = builder.allow_anonymous();
    }
    let mut server = builder.start_simulation().expect("the settings are valid");
    // The second handshake finds the digests that the first has cached.
    for handshake in &input.handshakes {
        check_handshake(&broker, &mut server, handshake, input.allows_anonymous);
    }
});

fn check_handshake(
    broker: &Broker,
    server: &mut SimulatedServer,
    handshake: &Handshake<'_>,
    allows_anonymous: bool,
) {
    let certificate_name = handshake.certificate_name.map(|name| select_text(&USERS, name));
    let key = server.accept_connection(certificate_name);
    let sent_bytes = write_handshake(server, key, handshake);
    let is_permitted = |user: Option<&str>| match user {
        None => allows_anonymous,
        Some(user) if USERS[..3].contains(&user) && Some(user) == certificate_name => true,
        Some(user) => USERS.into_iter().zip(&PASSWORDS[..2]).any(|(name, password)| {
            let credentials = format!("\0{name}\0{password}");
            name == user
                && sent_bytes.windows(credentials.len()).any(|part| part == credentials.as_bytes())
        }),
    };

    run_until_idle(server);
    let output = server.read_output(key);
    let output = split_output(&output);
    let is_admitted = output.contains(&AMQP_HEADER);
    assert!(
        !is_admitted || is_permitted(None) || USERS.iter().any(|user| is_permitted(Some(user))),
        "a client without valid credentials was admitted"
    );
    if !is_admitted {
        server.advance_time(HANDSHAKE_TIMEOUT);
        run_until_idle(server);
        assert!(server.is_closed(key), "the connection is open after handshake_timeout");
    } else if output[0] == SASL_HEADER && !sent_bytes.ends_with(AMQP_HEADER) {
        server.write_input(key, AMQP_HEADER);
    }
    send_message(server, key);
    server.drop_socket(key);
    run_until_idle(server);
    assert!(server.is_closed(key), "the connection is open after the loss of its socket");

    let queue = Queue::new(QUEUE).expect("the name is valid");
    for message in broker.browse(&queue, "").into_iter().flatten() {
        let user = message.expect("failed to browse").property_as::<String>("JMSXUserID");
        let user = user.expect("JMSXUserID must be a string");
        assert!(is_admitted && is_permitted(user.as_deref()), "the client has sent as {user:?}");
        broker.purge(&queue).expect("failed to purge the queue");
    }
}

/// Returns the bytes that were written.
fn write_handshake(server: &mut SimulatedServer, key: usize, handshake: &Handshake<'_>) -> Vec<u8> {
    let mut sent_bytes = Vec::new();
    if !handshake.omits_sasl_header {
        server.write_input(key, SASL_HEADER);
    }
    let further_operations = handshake.further_operations.iter().flatten();
    for operation in [&handshake.first_operation].into_iter().chain(further_operations) {
        let (mut bytes, mutation) = match *operation {
            Operation::Init { mechanism, ref response, mutation } => {
                let init = SaslInit {
                    mechanism: select_text(&MECHANISMS, mechanism).into(),
                    initial_response: response.as_ref().map(|value| value.encode_bytes().into()),
                    hostname: None,
                };
                (encode_frame(SASL_FRAME, 0, &encode_value(&init)), mutation)
            }
            Operation::Response(ref response, mutation) => {
                let response = SaslResponse { response: response.encode_bytes().into() };
                (encode_frame(SASL_FRAME, 0, &encode_value(&response)), mutation)
            }
            Operation::Header { is_sasl, mutation } => {
                (if is_sasl { SASL_HEADER } else { AMQP_HEADER }.to_vec(), mutation)
            }
            Operation::Frame { frame_type, body } => (encode_frame(frame_type, 0, body), None),
            Operation::Bytes(bytes) => (bytes.to_vec(), None),
            Operation::RunIteration => {
                server.run_iteration();
                continue;
            }
            Operation::AdvanceSeconds(seconds) => {
                server.advance_time(Duration::from_secs(seconds.into()));
                continue;
            }
        };
        if let Some(mutation) = mutation {
            mutation.apply_to(&mut bytes);
        }
        for chunk in bytes.chunks(usize::from(handshake.chunk_size) + 1) {
            server.write_input(key, chunk);
        }
        sent_bytes.extend(bytes);
    }
    sent_bytes
}

fn send_message(server: &mut SimulatedServer, key: usize) {
    let payload = encode_section(AMQP_VALUE_SECTION, &"text");
    for body in [
        encode_value(&create_open("client")),
        encode_value(&create_begin()),
        encode_value(&create_attach(Role::Sender, None, Target::from(QUEUE).into())),
        [encode_value(&create_transfer(0, 0)), payload].concat(),
    ] {
        server.write_input(key, &encode_frame(AMQP_FRAME, 0, &body));
    }
    run_until_idle(server);
}
