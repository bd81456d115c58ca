//! Pauses, delays, retries and unfinished receives across a restart.

use std::time::SystemTime;

use nookmq::{AckMode, Broker, Consumer, Message, Topic};

use crate::common::*;
use crate::restart_fixture::*;

fn subscribe_durably(fixture: &BrokerFixture) -> TestResult<Consumer> {
    Ok(fixture.sender.consumer(&Topic::new("prices")?).shared_durable("audit").create()?)
}

#[test]
fn paused_queue_stays_paused_until_resumed() -> TestResult {
    for shutdown in SHUTDOWNS {
        for texts in [&["before"][..], &[]] {
            let store = RestartFixture::new(Broker::builder())?;
            store.fixture.send_messages(texts.iter().copied());
            store.fixture.broker.pause(&store.fixture.queue)?;

            let store = store.restart_broker(shutdown)?.restart_broker(shutdown)?;
            store.fixture.send_messages(["after"]);
            assert!(store.fixture.get_queue_stats().paused, "{shutdown:?}");
            assert!(store.fixture.receive_all_texts().is_empty());
            store.fixture.broker.resume(&store.fixture.queue)?;

            let store = store.restart_broker(shutdown)?;
            assert_eq!(store.fixture.receive_all_texts(), [texts, &["after"]].concat());
        }
    }
    Ok(())
}

#[test]
fn paused_subscription_stays_paused_until_resumed() {
    let prepare = |fixture: &BrokerFixture| {
        let consumer = subscribe_durably(fixture)?;
        fixture.sender.send(&Topic::new("prices")?, "price")?;
        Ok(fixture.broker.pause(consumer.queue_name().unwrap().clone())?)
    };
    run_across_restarts(Broker::builder(), prepare, |fixture| {
        let consumer = subscribe_durably(fixture)?;
        assert_no_delivery(&consumer);
        fixture.broker.resume(consumer.queue_name().unwrap().clone())?;
        assert_eq!(receive_all_texts(&consumer), ["price"]);
        Ok(())
    });
}

/// Restarts at 1970 with a retry and a delay of 100 seconds each. Also returns their start time.
fn restart_at_epoch(shutdown: Shutdown) -> TestResult<(RestartFixture, SystemTime)> {
    let store = RestartFixture::new(Broker::builder())?;
    let start_time = store.fixture.clock.now();
    store.fixture.send_messages(["retried"]);
    let consumer = store.fixture.create_consumer(AckMode::Individual);
    receive_expected(&consumer, "retried").retry_after(100 * SECOND)?;
    store.fixture.send_messages([Message::text("delayed").with_delay(100 * SECOND)]);
    let store = store.restart_with_downtime(shutdown, |clock| clock.set(SystemTime::UNIX_EPOCH))?;
    Ok((store, start_time))
}

fn assert_waits_end_after(fixture: &BrokerFixture, seconds: u32) {
    fixture.clock.advance((seconds - 1) * SECOND);
    assert!(fixture.receive_all_texts().is_empty());
    fixture.clock.advance(SECOND);
    assert_eq!(fixture.receive_all_texts(), ["retried", "delayed"]);
}

#[test]
fn waits_after_restart_at_1970_do_not_exceed_original_length() -> TestResult {
    for shutdown in SHUTDOWNS {
        assert_waits_end_after(&restart_at_epoch(shutdown)?.0.fixture, 100);
    }
    Ok(())
}

#[test]
fn clock_correction_after_restart_at_1970_recomputes_waits() -> TestResult {
    for shutdown in SHUTDOWNS {
        let (store, start_time) = restart_at_epoch(shutdown)?;
        store.fixture.clock.set(start_time + 90 * SECOND);
        assert_waits_end_after(&store.fixture, 10);

        let (store, start_time) = restart_at_epoch(shutdown)?;
        store.fixture.clock.set(start_time + 1000 * SECOND);
        assert_eq!(store.fixture.receive_all_texts(), ["retried", "delayed"]);
    }
    Ok(())
}

#[test]
fn oldest_age_is_correct_for_delays_that_ended_during_downtime() -> TestResult {
    for shutdown in SHUTDOWNS {
        for (delays, expected_seconds) in [([90, 0], 100), ([90, 30], 70)] {
            let store = RestartFixture::new(Broker::builder())?;
            let create_message = |seconds| Message::empty().with_delay(seconds * SECOND);
            store.fixture.send_messages(delays.map(create_message));

            let store =
                store.restart_with_downtime(shutdown, |clock| clock.advance(100 * SECOND))?;
            let stats = store.fixture.get_queue_stats();
            assert_eq!((stats.ready, stats.oldest_age), (2, Some(expected_seconds * SECOND)));
        }
    }
    Ok(())
}

#[cfg(feature = "async")]
mod unfinished_receive {
    use std::pin::Pin;
    use std::sync::Arc;
    use std::sync::mpsc::{Sender, channel};
    use std::task::{Context, Wake, Waker};

    use futures_lite::StreamExt;

    use super::*;

    struct ChannelWaker(Sender<()>);

    impl Wake for ChannelWaker {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }

    /// Whenever the future of `receive` is woken, a crash before its next poll must lose nothing.
    fn assert_crash_between_polls_loses_nothing(
        receive: impl Fn(Consumer) -> Pin<Box<dyn Future<Output = ()>>>,
    ) -> TestResult {
        let store = RestartFixture::new(Broker::builder().cache_size(0))?;
        let consumer = store.fixture.create_consumer(AckMode::Auto);
        let count_messages_after_crash = || -> TestResult<u64> {
            let copy = copy_store(store.directory.path())?;
            Ok(Broker::open(copy.path())?.queue_stats(&store.fixture.queue)?.depth())
        };
        let mut suspension_count = 0;
        // A receive whose disk operations finish while it spins does not suspend.
        wait_until(|| {
            store.fixture.send_messages(["job"]);
            let (wake_sender, wakeups) = channel();
            let waker = Waker::from(Arc::new(ChannelWaker(wake_sender)));
            let mut future = receive(consumer.clone());
            while future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                receive_with_timeout(&wakeups);
                assert_eq!(count_messages_after_crash().unwrap(), 1);
                suspension_count += 1;
            }
            suspension_count >= 6
        });
        Ok(())
    }

    #[test]
    fn crash_before_receive_async_returns_loses_no_message() -> TestResult {
        assert_crash_between_polls_loses_nothing(|consumer| {
            Box::pin(async move { _ = consumer.receive_async().await.unwrap() })
        })
    }

    #[test]
    fn crash_before_stream_yields_loses_no_message() -> TestResult {
        assert_crash_between_polls_loses_nothing(|consumer| {
            Box::pin(async move { _ = consumer.stream().next().await.unwrap().unwrap() })
        })
    }
}
