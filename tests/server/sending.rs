//! Transfers from a client, and credit.

use fe2o3_amqp_types::definitions::{AmqpError, LinkError, Role};
use fe2o3_amqp_types::messaging::{Header, Properties, Released, Source, Target, TargetArchetype};
use nookmq::{AckMode, Broker, ConnectionFactory, Limits, Policy, ServerBuilder};
use serde_amqp::Value;

use crate::common::{create_queue, wait_until};
use crate::raw_client::*;
use crate::server_fixture::*;

#[test]
fn unmodelled_body_and_footer_pass_through_unchanged() {
    let fixture = ServerFixture::new();
    let mut client = fixture.connect();
    let body = encode_body(&Value::List(vec![Value::Ulong(u64::MAX), Value::Symbol("a".into())]));
    let footer = encode_section(0x78, &create_fields([("digest", Value::Ubyte(7))]));
    let sections = [body, footer].concat();
    let sender = client.attach_sender(QUEUE).unwrap();
    assert_eq!(client.send_payload(&sender, &sections), Ok(ACCEPTED));
    let receiver = client.attach_receiver(QUEUE).unwrap();
    assert!(client.drain_link(&receiver)[0].payload.ends_with(&sections));
}

#[test]
fn confirmed_durable_messages_survive_restart() {
    let directory = tempfile::tempdir().unwrap();
    let open_fixture = || {
        ServerFixture::with_broker(
            Broker::open(&directory).unwrap(),
            ServerBuilder::allow_anonymous,
        )
    };
    let texts: Vec<_> = (0..50).map(|index| index.to_string()).collect();
    let fixture = open_fixture();
    let mut client = fixture.connect();
    let sender = client.attach_sender(QUEUE).unwrap();
    let header = serde_amqp::to_vec(&Header { durable: true, ..Header::default() }).unwrap();
    let ids: Vec<_> = (texts.iter())
        .map(|text| client.start_send(&sender, &[header.clone(), encode_body(text)].concat(), None))
        .collect();
    for id in ids {
        assert_eq!(client.wait_for_outcome(id), Ok(ACCEPTED));
    }
    client.close();
    fixture.broker.close().unwrap();

    let fixture = open_fixture();
    let mut client = fixture.connect();
    let receiver = client.attach_receiver(QUEUE).unwrap();
    assert_eq!(client.drain_texts(&receiver), texts);
}

#[test]
fn anonymous_relay_routes_by_to_address() {
    let fixture = ServerFixture::new();
    let mut client = fixture.connect();
    let relay = client.attach_link(create_sender_attach(Target::default())).unwrap();
    for address in ["a", "b", "a"] {
        let properties = Properties { to: Some(address.into()), ..Properties::default() };
        client.send_payload(&relay, &serde_amqp::to_vec(&properties).unwrap()).unwrap();
    }
    assert_condition(client.send_text(&relay, "no address"), AmqpError::InvalidField);
    assert_eq!(["a", "b"].map(|name| fixture.receive_all(name).len()), [2, 1]);
}

#[test]
fn full_queue_withholds_credit_without_blocking_other_links() {
    let fixture = ServerFixture::with_policy(Policy::new().max_messages(1));
    let mut client = fixture.connect();
    let (sender, other_sender) =
        (client.attach_sender(QUEUE).unwrap(), client.attach_sender("other").unwrap());
    fixture.send_locally(["first"]);
    let ids: Vec<_> = (0..64)
        .map(|index| client.start_send(&sender, &encode_body(&index.to_string()), None))
        .collect();

    client.send_text(&other_sender, "unaffected").unwrap();
    assert!(!ids.iter().any(|id| client.has_outcome(*id)));
    let mut echo_request = client.create_flow(&sender, 0);
    echo_request.echo = true;
    client.write_frame(&echo_request);
    assert_eq!(client.wait_for_flow(&sender).link_credit, Some(0));

    let consumer = fixture.session.create_consumer(create_queue(QUEUE)).unwrap();
    assert_eq!(consumer.receive().unwrap().as_text(), Some("first"));
    for (index, id) in ids.into_iter().enumerate() {
        assert_eq!(consumer.receive().unwrap().as_text(), Some(&*index.to_string()));
        assert_eq!(client.wait_for_outcome(id), Ok(ACCEPTED));
    }
    assert!(client.wait_for_flow(&sender).link_credit > Some(0));
}

#[test]
fn cancelled_send_to_full_queue_is_rejected_and_never_enqueued() {
    let fixture = ServerFixture::with_policy(Policy::new().max_messages(1));
    let mut client =
        RawClient::open_container(fixture.server.url(), "test", &[EXTENSIONS]).unwrap();
    let sender = client.attach_sender(QUEUE).unwrap();
    fixture.send_locally(["first"]);
    let [cancelled, retained] =
        ["cancelled", "retained"].map(|text| client.start_send(&sender, &encode_body(&text), None));
    client.write_disposition(Role::Sender, cancelled, Released {}.into(), false);
    let error =
        assert_condition(client.wait_for_outcome(cancelled), AmqpError::ResourceLimitExceeded);
    assert!(error.description.unwrap().starts_with("queue work is full") && error.info.is_some());

    let mut texts = fixture.receive_all_texts();
    client.wait_for_outcome(retained).unwrap();
    texts.extend(fixture.receive_all_texts());
    assert_eq!(texts, ["first", "retained"]);
}

#[test]
fn waiting_send_of_lost_client_is_discarded() {
    let fixture = ServerFixture::with_policy(Policy::new().max_messages(1));
    let mut client = fixture.connect();
    let sender = client.attach_sender(QUEUE).unwrap();
    fixture.send_locally(["first"]);
    client.start_send(&sender, &encode_body(&"waiting"), None);
    client.synchronize(&sender);
    assert_eq!(fixture.get_queue_stats().waiting_senders, 1);
    drop(client);
    wait_until(|| fixture.get_queue_stats().waiting_senders == 0);
    assert_eq!(fixture.receive_all_texts(), ["first"]);
}

#[test]
fn invalid_message_is_rejected_and_link_remains_usable() {
    let broker = Broker::builder().limits(Limits::new().message_size(1000)).in_memory().unwrap();
    let fixture = ServerFixture::with_broker(broker, ServerBuilder::allow_anonymous);
    let mut client = fixture.connect();
    let sender = client.attach_sender(QUEUE).unwrap();
    for size in [2000, 3 << 20] {
        assert_condition(
            client.send_text(&sender, &"x".repeat(size)),
            LinkError::MessageSizeExceeded,
        );
    }
    assert_condition(client.send_payload(&sender, b"\0\x53\x77\xb1\xff"), AmqpError::DecodeError);
    client.send_text(&sender, "valid").unwrap();
    assert_eq!(fixture.receive_all_texts(), ["valid"]);
}

#[test]
fn temporary_queue_accepts_other_senders_and_only_its_own_consumers() {
    let fixture = ServerFixture::new();
    let (mut owner, mut other) = (fixture.connect(), fixture.connect());
    let creator = owner
        .attach_link(create_sender_attach(Target { dynamic: true, ..Target::default() }))
        .unwrap();
    let Some(TargetArchetype::Target(Target { address: Some(address), .. })) =
        creator.response.target.as_deref().cloned()
    else {
        panic!("expected the address of the temporary queue");
    };
    let sender = other.attach_sender(&address).unwrap();
    other.send_text(&sender, "reply").unwrap();
    assert_condition(other.attach_receiver(&address), AmqpError::NotFound);
    let receiver = owner.attach_receiver(&address).unwrap();
    assert_eq!(owner.drain_texts(&receiver), ["reply"]);

    assert_condition(owner.detach_link(creator, true), AmqpError::ResourceLocked);
    owner.detach_link(receiver, true).unwrap();
    assert_condition(other.send_text(&sender, "late"), AmqpError::NotFound);
    assert_condition(other.attach_sender(&address), AmqpError::NotFound);
}

#[test]
fn reply_reaches_dynamic_source_without_kind_annotation() {
    let fixture = ServerFixture::new();
    let remote_factory = ConnectionFactory::from_url(fixture.server.url()).unwrap();
    let remote_session = remote_factory.create_session(AckMode::Auto).unwrap();
    let mut client = fixture.connect();
    let sender = client.attach_sender(QUEUE).unwrap();
    for session in [&fixture.session, &remote_session] {
        for capability in ["queue", "topic"] {
            let capabilities = create_symbols(&[capability]);
            let source = Source { dynamic: true, capabilities, ..Source::default() };
            let receiver = client.attach_link(create_receiver_attach(source)).unwrap();
            let reply_to = receiver.response.source.as_ref().unwrap().address.clone();
            let properties = Properties { reply_to, ..Properties::default() };
            let payload = [serde_amqp::to_vec(&properties).unwrap(), encode_body(&"request")];
            client.send_payload(&sender, &payload.concat()).unwrap();

            let request = session.create_consumer(create_queue(QUEUE)).unwrap().receive().unwrap();
            let reply_to = request.reply_to().unwrap();
            assert!(reply_to.is_temporary());
            assert_eq!(reply_to.is_topic(), capability == "topic");
            session.send(reply_to, "reply").unwrap();
            client.grant_credit(&receiver, 1);
            assert_eq!(client.wait_for_delivery(&receiver).unwrap().get_text(), "reply");
        }
    }
}
