//! Events that report a loss of messages or of other events.

use nookmq::{Broker, Event, Policy, Topic, WhenFull};

use crate::common::*;
use crate::restart_fixture::*;

#[test]
fn missed_events_are_reported_without_later_event() {
    let policy = Policy::new().max_messages(1).when_full(WhenFull::DropOldest);
    run_in_memory(create_settings(policy), |fixture| {
        let events = fixture.broker.events();
        fixture.send_messages(["reading"; 1 + 1024 + 7]);
        for _ in 0..1024 {
            assert!(matches!(events.try_recv()?, Event::Dropped { count: 1, .. }));
        }
        assert!(matches!(events.recv_timeout(TEST_TIMEOUT)?, Event::Missed(7)));
        Ok(())
    });
}

#[test]
fn redefined_subscription_reports_discarded_messages() {
    let subscribe = |fixture: &BrokerFixture, topic, selector| {
        let topic = Topic::new(topic)?;
        fixture.sender.consumer(&topic).selector(selector).shared_durable("audit").create()
    };
    for (topic, selector) in [("wages", ""), ("prices", "amount > 1")] {
        let prepare = move |fixture: &BrokerFixture| {
            subscribe(fixture, "prices", "")?.close()?;
            fixture.sender.send(&Topic::new("prices")?, "first")?;
            Ok(fixture.sender.send(&Topic::new("prices")?, "second")?)
        };
        run_across_restarts(Broker::builder(), prepare, move |fixture| {
            let events = fixture.broker.events();
            subscribe(fixture, "prices", "")?.close()?;
            assert!(events.is_empty());

            let consumer = subscribe(fixture, topic, selector)?;
            let event = events.try_recv()?;
            let Event::SubscriptionReplaced { queue, discarded } = &event else {
                panic!("{event:?}")
            };
            assert_eq!((Some(queue), *discarded), (consumer.queue_name(), 2));
            Ok(())
        });
    }
}

#[cfg(feature = "serde")]
#[test]
fn decoder_panic_does_not_leak_body_into_reason_or_events() {
    #[derive(serde::Deserialize)]
    #[serde(from = "String")]
    struct CardNumber;

    impl From<String> for CardNumber {
        fn from(text: String) -> Self {
            panic!("invalid card number {text}")
        }
    }

    run_on_all_backends(|fixture| {
        let events = fixture.broker.events();
        fixture.send_messages([r#""4111-1111""#]);
        let consumer = fixture.create_consumer(nookmq::AckMode::Auto).typed::<CardNumber>();
        assert!(consumer.try_receive()?.is_none());

        let cause = fixture.browse_dead_letters()[0].dead_letter_info().unwrap().cause.clone();
        for report in [format!("{cause:?}"), format!("{:?}", events.try_recv()?)] {
            assert!(report.contains("panicked") && !report.contains("4111"), "{report}");
        }
        Ok(())
    });
}
