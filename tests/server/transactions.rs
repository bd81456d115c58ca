//! Declare, discharge and transactional states.

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::{Accepted, Released};
use fe2o3_amqp_types::transaction::{TransactionError, TransactionId};
use nookmq::{Message, Policy};

use crate::common::wait_until;
use crate::raw_client::*;
use crate::server_fixture::*;

struct TransactedClient {
    client: RawClient,
    coordinator: RawLink,
    sender: RawLink,
    transaction: TransactionId,
}

impl TransactedClient {
    fn new(fixture: &ServerFixture, capabilities: &[&str]) -> Self {
        let mut client =
            RawClient::open_container(fixture.server.url(), "test", capabilities).unwrap();
        let coordinator = client.attach_coordinator();
        let sender = client.attach_sender(QUEUE).unwrap();
        let transaction = client.declare_transaction(&coordinator).unwrap();
        Self { client, coordinator, sender, transaction }
    }

    fn start_send(&mut self, payload: &[u8]) -> u32 {
        self.client.start_send(&self.sender, payload, Some(&self.transaction))
    }

    fn send_with_property(&mut self, text: &str, name: &str, value: &str) {
        let properties = encode_section(0x74, &std::collections::BTreeMap::from([(name, value)]));
        let id = self.start_send(&[properties, encode_body(&text)].concat());
        self.client.wait_for_outcome(id).unwrap();
    }

    /// Receives every available message and accepts it in the transaction.
    fn accept_all(&mut self, is_settled: bool) -> (RawLink, Vec<RawDelivery>) {
        let link = self.client.attach_receiver(QUEUE).unwrap();
        let deliveries = self.client.drain_link(&link);
        for delivery in &deliveries {
            let state = create_transactional_state(&self.transaction, Some(Accepted {}.into()));
            self.client.write_disposition(Role::Receiver, delivery.id, state, is_settled);
        }
        (link, deliveries)
    }

    fn discharge(&mut self, fail: bool) -> AmqpResult<()> {
        self.client.discharge_transaction(&self.coordinator, &self.transaction, fail).map(drop)
    }
}

#[test]
fn commit_applies_and_rollback_reverts_sends_and_acknowledgements() {
    for (fail, expected) in [(false, ("output", 1)), (true, ("input", 2))] {
        let fixture = ServerFixture::new();
        fixture.send_locally(["input"]);
        let mut client = TransactedClient::new(&fixture, &[]);
        client.accept_all(true);
        client.send_with_property("output", "n", "1");
        assert!(fixture.receive_all(QUEUE).is_empty());
        client.discharge(fail).unwrap();
        let [message] = &fixture.receive_all(QUEUE)[..] else { panic!("expected 1 message") };
        assert_eq!((message.as_text().unwrap(), message.delivery_count()), expected);
        assert_condition(client.discharge(false), TransactionError::UnknownId);
    }
}

#[test]
fn rollback_returns_unsettled_delivery_to_its_link() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["input"]);
    let mut client = TransactedClient::new(&fixture, &[]);
    let (_, deliveries) = client.accept_all(false);
    client.discharge(true).unwrap();
    assert_eq!(fixture.get_queue_stats().in_flight, 1);
    client.client.settle_with_confirmation(&deliveries[0], Released {}.into());
    assert_eq!(fixture.receive_all(QUEUE)[0].delivery_count(), 1);
}

#[test]
fn transaction_of_lost_client_is_rolled_back() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["input"]);
    let mut client = TransactedClient::new(&fixture, &[]);
    client.accept_all(true);
    client.send_with_property("output", "n", "1");
    drop(client);
    wait_until(|| fixture.get_queue_stats().in_flight == 0);
    assert_eq!(fixture.receive_all_texts(), ["input"]);
}

#[test]
fn transacted_send_reserves_its_position_in_unit() {
    let fixture = ServerFixture::new();
    let mut client = TransactedClient::new(&fixture, &[]);
    client.send_with_property("first", "JMS_BEA_UnitOfOrder", "unit");
    fixture.send_locally([Message::text("second").with_unit_of_order("unit")]);
    assert!(fixture.receive_all(QUEUE).is_empty());
    client.discharge(false).unwrap();
    assert_eq!(fixture.receive_all_texts(), ["first", "second"]);
}

#[test]
fn duplicate_is_discarded_and_rest_of_transaction_commits() {
    let fixture = ServerFixture::new();
    let mut client = TransactedClient::new(&fixture, &[]);
    for (text, key) in [("1", "a"), ("2", "a"), ("3", "b")] {
        client.send_with_property(text, "_AMQ_DUPL_ID", key);
    }
    client.discharge(false).unwrap();
    assert_eq!(fixture.receive_all_texts(), ["1", "3"]);
}

#[test]
fn commit_waits_for_send_to_full_queue() {
    let fixture = ServerFixture::with_policy(Policy::new().max_messages(1));
    fixture.send_locally(["first"]);
    let mut client = TransactedClient::new(&fixture, &[]);
    client.start_send(&encode_body(&"second"));
    let TransactedClient { mut client, coordinator, transaction, .. } = client;
    let commit_id = client.start_discharge(&coordinator, &transaction, false);
    client.synchronize(&coordinator);
    assert!(!client.has_outcome(commit_id));
    let mut texts = fixture.receive_all_texts();
    client.wait_for_outcome(commit_id).unwrap();
    texts.extend(fixture.receive_all_texts());
    assert_eq!(texts, ["first", "second"]);
}

#[test]
fn rollback_rejects_send_that_waits_for_capacity() {
    let fixture = ServerFixture::with_policy(Policy::new().max_messages(1));
    fixture.send_locally(["first"]);
    let mut client = TransactedClient::new(&fixture, &[]);
    let id = client.start_send(&encode_body(&"second"));
    client.discharge(true).unwrap();
    assert!(client.client.wait_for_outcome(id).is_err());
    assert_eq!(fixture.receive_all_texts(), ["first"]);
}

#[test]
fn transaction_may_replace_message_of_full_queue() {
    let fixture = ServerFixture::with_policy(Policy::new().max_messages(1));
    fixture.send_locally(["input"]);
    let mut client = TransactedClient::new(&fixture, &[]);
    client.accept_all(false);
    client.send_with_property("output", "n", "1");
    client.discharge(false).unwrap();
    assert_eq!(fixture.receive_all_texts(), ["output"]);
}

#[test]
fn rejected_send_fails_commit_unless_client_has_extensions() {
    for capabilities in [&[][..], &[EXTENSIONS]] {
        let fixture = ServerFixture::new();
        let mut client = TransactedClient::new(&fixture, capabilities);
        client.send_with_property("valid", "n", "1");
        client.start_send(b"invalid");
        let result = client.discharge(false);
        assert_eq!(fixture.receive_all(QUEUE).len(), capabilities.len());
        if capabilities.is_empty() {
            assert_condition(result, TransactionError::Rollback);
        }
    }
}
