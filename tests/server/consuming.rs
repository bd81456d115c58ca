//! Deliveries to a client, their settlement, and subscriptions.

use std::time::Duration;

use fe2o3_amqp_types::definitions::{self, AmqpError, Role};
use fe2o3_amqp_types::messaging::{DistributionMode, Rejected, Released, Source};
use fe2o3_amqp_types::performatives::{Attach, Flow};
use nookmq::{Broker, DeadLetterCause, ManualClock, Message, QueueName, ServerBuilder, Topic};
use serde_amqp::Value;
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;

use crate::common::wait_until;
use crate::raw_client::*;
use crate::server_fixture::*;

fn create_unit_message(text: &str) -> Message {
    Message::text(text).with_unit_of_order("unit")
}

fn create_selector_source(selector: &str) -> Source {
    let descriptor = Descriptor::Code(0x0000_468c_0000_0004);
    let filter = Value::Described(Box::new(Described { descriptor, value: selector.into() }));
    Source { filter: create_fields([("selector", filter)]), ..QUEUE.into() }
}

#[test]
fn waiting_consumers_receive_in_rotation() {
    let fixture = ServerFixture::new();
    let mut consumers = [(); 2].map(|()| {
        let mut client = fixture.connect();
        let link = client.attach_receiver(QUEUE).unwrap();
        client.grant_credit(&link, 100);
        client.synchronize(&link);
        (client, link)
    });
    for (index, text) in ["1", "2", "3", "4"].into_iter().enumerate() {
        fixture.send_locally([text]);
        let (client, link) = &mut consumers[index % 2];
        assert_eq!(client.wait_for_delivery(link).unwrap().get_text(), text);
    }
}

#[test]
fn drained_consumer_retains_its_position_in_rotation() {
    let fixture = ServerFixture::new();
    let mut client = fixture.connect();
    let links = [(); 2].map(|()| client.attach_receiver(QUEUE).unwrap());
    for link in &links {
        client.grant_credit(link, 100);
    }
    // Qpid JMS drains a link whenever a receive times out, and then restores its credit.
    assert!(client.drain_link(&links[0]).is_empty());
    client.grant_credit(&links[0], 100);
    client.synchronize(&links[0]);

    fixture.send_locally(["1"]);
    wait_until(|| fixture.get_queue_stats().in_flight == 1);
    assert_eq!(client.drain_texts(&links[0]), ["1"]);
}

#[test]
fn not_in_selector_skips_property_that_is_not_a_string() {
    let fixture = ServerFixture::new();
    fixture.send_locally([
        Message::text("number").with_property("region", 0),
        Message::text("listed").with_property("region", "eu"),
        Message::text("unlisted").with_property("region", "us"),
    ]);
    let mut client = fixture.connect();
    let source = create_selector_source("region NOT IN ('eu')");
    let link = client.attach_link(create_receiver_attach(source)).unwrap();
    assert_eq!(client.drain_texts(&link), ["unlisted"]);
}

#[test]
fn delivery_stops_at_credit_limit() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["1", "2", "3"]);
    let mut client = fixture.connect();
    let link = client.attach_receiver(QUEUE).unwrap();
    client.grant_credit(&link, 2);
    client.synchronize(&link);
    assert_eq!(fixture.receive_all_texts(), ["3"]);
}

#[test]
fn outcomes_acknowledge_requeue_and_dead_letter() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["accepted", "released", "failed", "rejected"]);
    let mut client = fixture.connect();
    let link = client.attach_receiver(QUEUE).unwrap();
    let error = definitions::Error::new(AmqpError::DecodeError, "bad order".to_owned(), None);
    let states = [
        ACCEPTED,
        Released {}.into(),
        create_modified(true, None),
        Rejected { error: Some(error) }.into(),
    ];
    for (delivery, state) in client.drain_link(&link).iter().zip(states) {
        assert!(client.settle_with_confirmation(delivery, state).settled);
    }
    let redeliveries: Vec<_> = client
        .drain_link(&link)
        .iter()
        .map(|delivery| (delivery.get_text(), delivery.get_failure_count()))
        .collect();
    assert_eq!(redeliveries, [("released".to_owned(), 0), ("failed".to_owned(), 1)]);
    let dead_letters = fixture.receive_all("DLQ.work");
    assert_eq!(
        dead_letters[0].dead_letter_info().unwrap().cause,
        DeadLetterCause::Rejected("bad order".into())
    );
}

#[test]
fn retry_annotation_delays_redelivery() {
    for (has_failed, expected_failure_count) in [(true, 1), (false, 0)] {
        let clock = ManualClock::new();
        let broker = Broker::builder().clock(&clock).in_memory().unwrap();
        let fixture = ServerFixture::with_broker(broker, ServerBuilder::allow_anonymous);
        fixture.send_locally(["a"]);
        let mut client = fixture.connect();
        let link = client.attach_receiver(QUEUE).unwrap();
        let delivery = client.drain_link(&link).remove(0);
        let annotations = create_fields([("x-opt-nookmq-retry-after", Value::Long(5_000_000_000))]);
        client.settle_with_confirmation(&delivery, create_modified(has_failed, annotations));
        clock.advance(Duration::from_secs(4));
        assert!(client.drain_link(&link).is_empty());
        clock.advance(Duration::from_secs(1));
        assert_eq!(client.drain_link(&link)[0].get_failure_count(), expected_failure_count);
    }
}

#[test]
fn unsettled_messages_are_released_on_close_and_failed_on_socket_loss() {
    for (is_closed_cleanly, expected_count) in [(true, 1), (false, 2)] {
        let fixture = ServerFixture::new();
        fixture.send_locally(["1", "2"]);
        let mut client = fixture.connect();
        let link = client.attach_receiver(QUEUE).unwrap();
        assert_eq!(client.drain_link(&link).len(), 2);
        if is_closed_cleanly {
            client.close()
        } else {
            drop(client)
        }
        wait_until(|| fixture.get_queue_stats().in_flight == 0);
        let counts: Vec<_> =
            fixture.receive_all(QUEUE).iter().map(Message::delivery_count).collect();
        assert_eq!(counts, [expected_count; 2]);
    }
}

#[test]
fn prefetching_jms_session_receives_whole_unit_and_others_none() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["1", "2", "3", "4"].map(create_unit_message));
    let [(mut first, first_link), (mut second, second_link)] = [(); 2].map(|()| {
        let mut client = RawClient::connect(fixture.server.url());
        client
            .open_connection("test", &[], create_fields([("product", "QpidJMS".into())]))
            .unwrap();
        let link = client.attach_receiver(QUEUE).unwrap();
        (client, link)
    });
    first.grant_credit(&first_link, 2);
    first.synchronize(&first_link);
    assert!(second.drain_link(&second_link).is_empty());
    assert_eq!(first.drain_texts(&first_link), ["1", "2", "3", "4"]);
    first.close();
    assert_eq!(second.drain_texts(&second_link), ["1", "2", "3", "4"]);
}

#[test]
fn other_clients_receive_one_message_of_unit_at_a_time() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["1", "2"].map(create_unit_message));
    let mut client = fixture.connect();
    let link = client.attach_receiver(QUEUE).unwrap();
    let [delivery] = &client.drain_link(&link)[..] else { panic!("expected 1 delivery") };

    let retain_unit =
        create_modified(false, create_fields([("x-opt-nookmq-retain-unit", true.into())]));
    assert!(!client.settle_with_confirmation(delivery, retain_unit).settled);
    assert!(client.drain_link(&link).is_empty());
    client.write_disposition(Role::Receiver, delivery.id, Released {}.into(), true);
    assert_eq!(client.drain_texts(&link), ["2"]);
}

#[test]
fn exclusive_consumer_fails_over_after_close_and_settlement() {
    let fixture = ServerFixture::new();
    fixture.send_locally(["1", "2"]);
    let mut client = fixture.connect();
    let [active, standby] = [(); 2].map(|()| {
        let properties = create_fields([("nookmq:exclusive", true.into())]);
        client.attach_link(Attach { properties, ..create_receiver_attach(QUEUE) }).unwrap()
    });
    assert!(client.drain_link(&standby).is_empty());
    client.grant_credit(&active, 1);
    let delivery = client.wait_for_delivery(&active).unwrap();
    let properties = create_fields([("nookmq:status", "closed".into())]);
    client.write_frame(&Flow { properties, ..client.create_flow(&active, 0) });
    assert!(client.drain_link(&standby).is_empty());
    client.write_disposition(Role::Receiver, delivery.id, ACCEPTED, true);
    assert_eq!(client.drain_texts(&standby), ["2"]);
}

#[test]
fn browser_applies_selector_and_consumes_nothing() {
    let fixture = ServerFixture::new();
    fixture.send_locally(
        (0..600).map(|index| Message::text(index.to_string()).with_property("n", index)),
    );
    let mut client = fixture.connect();
    let source = Source {
        distribution_mode: Some(DistributionMode::Copy),
        ..create_selector_source("n >= 100")
    };
    let link = client.attach_link(create_receiver_attach(source)).unwrap();
    assert_eq!(
        client.drain_texts(&link),
        (100..600).map(|index| index.to_string()).collect::<Vec<_>>()
    );
    assert_eq!(fixture.receive_all(QUEUE).len(), 600);
    assert_condition(
        client.attach_link(create_receiver_attach(create_selector_source("n =="))),
        AmqpError::InvalidField,
    );
}

#[test]
fn durable_subscription_survives_detach_and_is_deleted_by_close() {
    let fixture = ServerFixture::new();
    let mut client = fixture.connect();
    let link = client.attach_link(create_durable_attach("prices", "audit")).unwrap();
    client.detach_link(link, false).unwrap();
    fixture.session.send(Topic::new("prices").unwrap(), "1").unwrap();
    let link = client.attach_link(create_durable_attach("prices", "audit")).unwrap();
    assert_eq!(client.drain_texts(&link), ["1"]);
    client.detach_link(link, false).unwrap();

    let lookup = Attach { source: None, ..create_durable_attach("", "audit") };
    let link = client.attach_link(lookup.clone()).unwrap();
    assert!(fixture.broker.queue_stats(QueueName::durable(Some("test"), "audit")).is_ok());
    client.detach_link(link, true).unwrap();
    assert_condition(client.attach_link(lookup), AmqpError::NotFound);
}

#[test]
fn global_subscription_is_shared_across_client_ids() {
    let fixture = ServerFixture::new();
    let [(mut first, first_link), (mut second, second_link)] = ["a", "b"].map(|client_id| {
        let mut client =
            RawClient::open_container(fixture.server.url(), client_id, &[SOLE_CONNECTION]).unwrap();
        let source = Source {
            capabilities: create_symbols(&["topic", "shared", "global"]),
            .."prices".into()
        };
        let attach =
            Attach { name: "audit|global-volatile1".into(), ..create_receiver_attach(source) };
        let link = client.attach_link(attach).unwrap();
        (client, link)
    });
    fixture.session.send(Topic::new("prices").unwrap(), "1").unwrap();
    assert_eq!(first.drain_texts(&first_link), ["1"]);
    assert!(second.drain_link(&second_link).is_empty());
}

#[test]
fn client_id_is_unique_until_its_connection_closes() {
    let fixture = ServerFixture::new();
    let open_client =
        || RawClient::open_container(fixture.server.url(), "shop", &[SOLE_CONNECTION]);
    let first = open_client().unwrap();
    assert_condition(open_client(), AmqpError::InvalidField);
    first.close();
    assert!(open_client().is_ok());
}

#[test]
fn rejected_stored_messages_beyond_retained_size_become_dead_letters() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::builder().cache_size(0).open(&directory).unwrap();
    let fixture = ServerFixture::with_broker(broker, ServerBuilder::allow_anonymous);
    fixture.send_locally(vec![Message::bytes(vec![7; 5 << 20]); 3]);
    let mut client = fixture.connect();
    let link = client.attach_receiver(QUEUE).unwrap();
    let reason = "x".repeat(200);
    for delivery in client.drain_link(&link) {
        let error = definitions::Error::new(AmqpError::DecodeError, Some(reason.clone()), None);
        client.settle_with_confirmation(&delivery, Rejected { error: Some(error) }.into());
    }
    wait_until(|| fixture.get_queue_stats().counts.dead == 3);
    let dead_letters = fixture.receive_all("DLQ.work");
    let bodies: Vec<_> = dead_letters.iter().map(|message| message.as_bytes().unwrap()).collect();
    assert!(bodies == [&vec![7; 5 << 20]; 3]);
    for dead_letter in &dead_letters {
        let cause = &dead_letter.dead_letter_info().unwrap().cause;
        assert_eq!(*cause, DeadLetterCause::Rejected(reason.clone()));
    }
}
