//! Typed producers, consumers and worker pools.

use std::collections::HashMap;
use std::sync::mpsc::channel;
use std::time::Instant;

use nookmq::{AckMode, Backoff, Broker, DeadLetterCause, Error, Message, Outcome::Done, Policy};
use serde::{Deserialize, Serialize};

use crate::common::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    customer: String,
    price: f64,
}

fn create_undecodable_messages() -> [Message; 4] {
    [r#""seven""#.into(), Message::empty(), Message::bytes(vec![0xff]), "7 7".into()]
}

#[track_caller]
fn assert_dead_lettered_on_first_delivery(fixture: &BrokerFixture) {
    let dead = fixture.browse_dead_letters();
    let expected_reasons = [
        "does not match the type",
        "neither text nor bytes",
        "line 1 column 1",
        "syntax error at line 1 column 3",
    ];
    assert_eq!(dead.len(), expected_reasons.len());
    for (message, error_text) in dead.iter().zip(expected_reasons) {
        let info = message.dead_letter_info().unwrap();
        assert!(
            matches!(&info.cause, DeadLetterCause::Rejected(reason) if reason.contains(error_text)),
            "{info:?}"
        );
        assert_eq!(info.deliveries, 1);
    }
    assert_eq!(fixture.broker.purge(fixture.get_dead_letter_queue()).unwrap(), 4);
}

#[test]
fn typed_value_round_trips_with_headers_and_is_omitted_from_debug() {
    run_on_all_backends(|fixture| {
        let producer =
            fixture.sender.create_producer(&fixture.queue)?.with_priority(7).typed::<Order>();
        let producer = producer.with_headers(|order, message| message.with_group(&order.customer));
        let order = Order { customer: "Zoë".into(), price: 1.0715660391465826e-75 };
        producer.send(&order)?;
        let delivery = fixture.create_consumer(AckMode::Auto).typed::<Order>().receive()?;
        assert_eq!(delivery.value(), &order);
        assert_eq!(
            (delivery.content_type(), delivery.group(), delivery.priority()),
            (Some("application/json"), Some("Zoë"), 7)
        );
        assert!(!format!("{delivery:?}").contains("price"));
        Ok(())
    });
}

#[test]
fn unencodable_deeply_nested_or_huge_json_returns_short_error() {
    assert_fails!(Message::json(&HashMap::from([((1, 2), 3)])), Error::Encode(_));
    assert_fails!(
        Message::text("[".repeat(1 << 20)).decode_json::<serde_json::Value>(),
        Error::Decode(_)
    );
    let error_text =
        Message::json(&"é".repeat(1 << 20)).unwrap().decode_json::<u32>().unwrap_err().to_string();
    assert!(error_text.len() < 400 && error_text.contains("line 1"), "{error_text}");
}

#[test]
fn typed_receive_dead_letters_undecodable_message_in_all_modes() {
    run_on_all_backends(|fixture| {
        for mode in ACK_MODES {
            let consumer = fixture.create_consumer(mode).typed::<u32>();
            fixture.send_messages(create_undecodable_messages());
            assert!(consumer.try_receive()?.is_none());
            consumer.untyped().session().close()?;
            assert_dead_lettered_on_first_delivery(fixture);
            assert_eq!(fixture.get_queue_stats().depth(), 0, "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn decoded_message_is_settled_according_to_ack_mode() {
    run_on_all_backends(|fixture| {
        for mode in ACK_MODES {
            let consumer = fixture.create_consumer(mode).typed::<u32>();
            fixture.send_messages([Message::text("x"), Message::bytes(b" 7\r\n".to_vec())]);
            assert_eq!(consumer.receive()?.into_value(), 7);
            consumer.untyped().session().close()?;
            let is_automatic = matches!(mode, AckMode::Auto | AckMode::DupsOk);
            assert_eq!(fixture.broker.purge(&fixture.queue)?, u64::from(!is_automatic), "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn typed_auto_delivery_owns_unit_until_dropped() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(["1", "2"].map(|text| Message::text(text).with_unit_of_order("u")));
        let (typed, other) = (
            fixture.create_consumer(AckMode::Auto).typed::<u32>(),
            fixture.create_consumer(AckMode::Auto),
        );
        let first = typed.receive()?;
        assert_no_delivery(&other);
        drop(first);
        receive_expected(&other, "2");
        Ok(())
    });
}

#[test]
fn typed_listener_and_pool_skip_undecodable_messages() {
    run_on_all_backends(|fixture| {
        let (done_sender, done_receiver) = channel();
        let check = || {
            fixture.send_messages(create_undecodable_messages());
            fixture.send_messages(["7"]);
            assert_eq!(receive_with_timeout(&done_receiver), 7);
            fixture.wait_for_stats(|stats| stats.depth() == 0);
            assert_dead_lettered_on_first_delivery(fixture);
        };
        for mode in ACK_MODES {
            let done_sender = done_sender.clone();
            let _listener =
                fixture.create_consumer(mode).typed::<u32>().listen(move |number, delivery| {
                    delivery.acknowledge()?;
                    Ok(done_sender.send(number)?)
                })?;
            check();
        }
        let workers = fixture.factory.workers(&fixture.queue).typed::<u32>().transacted();
        let _pool =
            workers.start(move |job| Ok(done_sender.send(job.into_value()).map(|()| Done)?))?;
        check();
        Ok(())
    });
}

#[test]
fn undecodable_dead_letter_stays_queued_without_busy_loop() {
    run_with_settings(
        Broker::builder().policy(">", Policy::new().backoff(Backoff::none())),
        |fixture| {
            fixture.sender.send(fixture.get_dead_letter_queue(), "x")?;
            fixture.sender.send(fixture.get_dead_letter_queue(), "7")?;
            let consumer =
                fixture.sender.create_consumer(fixture.get_dead_letter_queue())?.typed::<u32>();
            assert_eq!(consumer.receive()?.into_value(), 7);
            assert_eq!(get_texts(&fixture.browse_dead_letters()), ["x"]);
            Ok(())
        },
    );
}

/// Deserializing 0 panics with a division by zero.
#[derive(Deserialize)]
#[serde(from = "u32")]
struct Quotient(u32);

impl From<u32> for Quotient {
    fn from(divisor: u32) -> Self {
        Self(12 / divisor)
    }
}

#[test]
fn decoder_panic_dead_letters_message_and_pool_continues() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(["0", "4"]);
        let (quotient_sender, quotient_receiver) = channel();
        let workers = fixture.factory.workers(&fixture.queue).transacted();
        let pool = workers.typed::<Quotient>().start(move |job| {
            quotient_sender.send(job.value().0)?;
            Ok(Done)
        })?;
        assert_eq!(receive_with_timeout(&quotient_receiver), 3);
        pool.drain(TEST_TIMEOUT)?;

        fixture.send_messages(["0", "6"]);
        let consumer = fixture.create_consumer(AckMode::Auto).typed::<Quotient>();
        assert_eq!(consumer.receive()?.value().0, 2);
        assert_eq!(get_texts(&fixture.browse_dead_letters()), ["0", "0"]);
        Ok(())
    });
}

#[test]
fn typed_send_to_full_queue_respects_timeout() {
    run_with_policy(Policy::new().max_messages(1), |fixture| {
        let producer = fixture.sender.create_producer(&fixture.queue)?.typed::<u8>();
        producer.send_timeout(&1, MILLISECOND)?;
        let started = Instant::now();
        assert_fails!(producer.send_timeout(&2, 20 * MILLISECOND), Error::Full(_));
        // The default send timeout is 30 s.
        assert!((20 * MILLISECOND..30 * SECOND).contains(&started.elapsed()));
        let consumer = fixture.create_consumer(AckMode::Auto);
        std::thread::scope(|scope| {
            scope.spawn(|| producer.send_timeout(&3, TEST_TIMEOUT).unwrap());
            fixture.wait_for_stats(|stats| stats.waiting_senders == 1);
            receive_expected(&consumer, "1");
        });
        assert_eq!(receive_all_texts(&consumer), ["3"]);
        Ok(())
    });
}
