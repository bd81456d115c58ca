//! Authentication, permissions, and the rules that close a server by default.

use std::io::Write;

use fe2o3_amqp_types::definitions::AmqpError;
use fe2o3_amqp_types::messaging::{Properties, Target};
use fe2o3_amqp_types::sasl::SaslCode;
use nookmq::{Broker, Permissions, Server, ServerBuilder, User};

use crate::raw_client::*;
use crate::server_fixture::*;

#[track_caller]
fn assert_start_error(configure: impl FnOnce(ServerBuilder) -> ServerBuilder, expected: &str) {
    let error = configure(Server::builder(&Broker::in_memory())).start().unwrap_err().to_string();
    assert!(error.contains(expected) && !error.contains("secret"), "{error}");
}

#[test]
fn insecure_or_invalid_settings_fail_before_listening() {
    assert_start_error(|builder| builder.allow_anonymous(), "at least 1 listener");
    assert_start_error(
        |builder| builder.listen(LOOPBACK_URL),
        "requires a user, or allow_anonymous",
    );
    assert_start_error(|builder| builder.listen("amqps://127.0.0.1:0"), "requires tls.certificate");
    for url in ["amqp://0.0.0.0:0", "amqp://[::]:0"] {
        assert_start_error(|builder| builder.listen(url).user("shop", "secret"), "not on loopback");
    }
    for url in ["amqp://shop:secret@127.0.0.1:0", "tcp://127.0.0.1:0", "127.0.0.1", "unix://"] {
        assert_start_error(|builder| builder.listen(url).allow_anonymous(), "the URL is not valid");
    }
    let user = User::new(Permissions::all()).password_hash("secret");
    assert_start_error(
        |builder| builder.listen(LOOPBACK_URL).user_with("shop", user),
        "not an Argon2 hash",
    );
    assert_start_error(
        |builder| builder.listen(LOOPBACK_URL).user("shop", ""),
        "must not be empty",
    );
    let user = User::new(Permissions::new().send(">.a"));
    assert_start_error(
        |builder| builder.listen(LOOPBACK_URL).user_with("shop", user),
        "last segment",
    );
}

#[test]
fn debug_output_hides_passwords() {
    let builder =
        Server::builder(&Broker::in_memory()).listen("amqp://a:secret@host").user("shop", "secret");
    assert!(!format!("{builder:?}").contains("secret"));
}

#[test]
fn only_correct_password_authenticates() {
    let hashed_user =
        User::new(Permissions::all()).password_hash(nookmq::hash_password("other").unwrap());
    let fixture = ServerFixture::with_server(|builder| {
        let builder = builder.user("shop", "secret").user_with("hashed", hashed_user);
        builder.user_with("certificate", User::new(Permissions::all()))
    });
    for (user, password, expected) in [
        ("shop", "secret", SaslCode::Ok),
        ("shop", "other", SaslCode::Auth),
        ("hashed", "secret", SaslCode::Auth),
        ("hashed", "other", SaslCode::Ok),
        ("hashed", "other", SaslCode::Ok),
        ("hashed", "secret", SaslCode::Auth),
        ("certificate", "", SaslCode::Auth),
        ("unknown", "secret", SaslCode::Auth),
    ] {
        assert_eq!(
            RawClient::connect(fixture.server.url()).authenticate_user(user, password),
            expected,
            "{user}"
        );
    }
}

#[test]
fn server_with_users_rejects_clients_without_credentials() {
    let fixture = ServerFixture::with_server(|builder| builder.user("shop", "secret"));
    for (mechanism, response) in
        [("ANONYMOUS", &b""[..]), ("EXTERNAL", b"shop"), ("PLAIN", b"admin\0shop\0secret")]
    {
        let mut client = RawClient::connect(fixture.server.url());
        assert_eq!(
            client.authenticate(mechanism, response),
            (vec!["PLAIN".to_owned()], SaslCode::Auth)
        );
        assert!(client.read_to_end().is_empty());
    }
    let mut client = RawClient::connect(fixture.server.url());
    client.stream.write_all(AMQP_HEADER).unwrap();
    assert_eq!(client.read_to_end(), SASL_HEADER);
}

#[test]
fn user_id_is_authenticated_user_and_never_claimed_user() {
    let fixture =
        ServerFixture::with_server(|builder| builder.user("shop", "secret").allow_anonymous());
    let properties =
        Properties { user_id: Some(b"admin".to_vec().into()), ..Properties::default() };
    let application_properties = std::collections::BTreeMap::from([("JMSXUserID", "admin")]);
    let payload =
        [serde_amqp::to_vec(&properties).unwrap(), encode_section(0x74, &application_properties)]
            .concat();
    let user_client = RawClient::open_as_user(fixture.server.url(), "shop", "secret");
    for (mut client, expected) in [(user_client, Some("shop".into())), (fixture.connect(), None)] {
        let sender = client.attach_sender(QUEUE).unwrap();
        client.send_payload(&sender, &payload).unwrap();
        let receiver = client.attach_receiver(QUEUE).unwrap();
        assert!(!client.drain_link(&receiver)[0].payload.windows(5).any(|bytes| bytes == b"admin"));
        client.close();
        assert_eq!(fixture.receive_all(QUEUE)[0].property("JMSXUserID"), expected);
    }
}

#[test]
fn permissions_apply_to_links_relayed_messages_and_wildcards() {
    let user =
        User::new(Permissions::new().send("orders.>").consume("prices.*")).password("secret");
    let fixture = ServerFixture::with_server(|builder| builder.user_with("shop", user));
    let mut client = RawClient::open_as_user(fixture.server.url(), "shop", "secret");
    client.attach_sender("orders.eu").unwrap();
    assert_condition(client.attach_sender("prices.eu"), AmqpError::UnauthorizedAccess);
    assert_condition(client.attach_receiver("orders.eu"), AmqpError::UnauthorizedAccess);
    client.attach_link(create_receiver_attach(create_topic_source("prices.*"))).unwrap();
    assert_condition(
        client.attach_link(create_receiver_attach(create_topic_source("prices.>"))),
        AmqpError::UnauthorizedAccess,
    );

    let relay = client.attach_link(create_sender_attach(Target::default())).unwrap();
    let mut send_to = |address: &str| {
        let properties = Properties { to: Some(address.into()), ..Properties::default() };
        client.send_payload(&relay, &serde_amqp::to_vec(&properties).unwrap())
    };
    send_to("orders.eu").unwrap();
    assert_condition(send_to("prices.eu"), AmqpError::UnauthorizedAccess);
    assert!(fixture.receive_all("prices.eu").is_empty());
}

#[test]
fn temporary_capability_does_not_bypass_permissions() {
    let fixture = ServerFixture::with_server(|builder| {
        builder.allow_anonymous().anonymous_permissions(Permissions::new())
    });
    fixture.send_locally(["private"]);
    let mut client = fixture.connect();
    for capability in ["temporary-queue", "temporary-topic"] {
        let capabilities = create_symbols(&[capability]);
        let target = Target { capabilities: capabilities.clone(), ..QUEUE.into() };
        assert_condition(client.attach_link(create_sender_attach(target)), AmqpError::NotFound);
        let source = fe2o3_amqp_types::messaging::Source { capabilities, ..QUEUE.into() };
        assert_condition(client.attach_link(create_receiver_attach(source)), AmqpError::NotFound);
    }
}

#[test]
fn changing_durable_subscription_requires_administer_permission() {
    let reader = User::new(Permissions::new().consume(">").administer("own")).password("secret");
    let fixture = ServerFixture::with_server(|builder| {
        builder.user("admin", "secret").user_with("reader", reader)
    });
    let [mut admin, mut reader] = ["admin", "reader"]
        .map(|user| RawClient::open_as_user(fixture.server.url(), user, "secret"));
    let attach = create_durable_attach("prices", "audit");
    assert_condition(reader.attach_link(attach.clone()), AmqpError::UnauthorizedAccess);
    let link = admin.attach_link(attach.clone()).unwrap();
    admin.detach_link(link, false).unwrap();

    assert_condition(
        reader.attach_link(create_durable_attach("own", "audit")),
        AmqpError::UnauthorizedAccess,
    );
    let link = reader.attach_link(attach.clone()).unwrap();
    assert_condition(reader.detach_link(link, true), AmqpError::UnauthorizedAccess);
    assert!(reader.attach_link(attach).is_ok());
}

#[cfg(unix)]
#[test]
fn unix_socket_is_private_replaces_only_stale_socket_and_is_removed() {
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::{UnixListener, UnixStream};

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("nookmq.sock");
    let start_server = || {
        Server::builder(&Broker::in_memory()).listen(format!("unix://{}", path.display())).start()
    };
    std::fs::write(&path, "not a socket").unwrap();
    assert!(start_server().is_err());
    std::fs::remove_file(&path).unwrap();
    drop(UnixListener::bind(&path).unwrap());
    // A process that another test is starting inherits the listener until its exec.
    crate::common::wait_until(|| UnixStream::connect(&path).is_err());

    let server = start_server().unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(start_server().is_err());
    let mut client = RawClient::from_stream(UnixStream::connect(&path).unwrap());
    assert_eq!(client.authenticate("ANONYMOUS", b"").1, SaslCode::Ok);
    client.open_connection("test", &[], None).unwrap();
    client.attach_sender(QUEUE).unwrap();
    client.close();
    server.shutdown();
    assert!(!path.exists());
}
