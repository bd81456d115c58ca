//! `Consumer::watch`: readiness notification through a channel.

use std::thread;

use crossbeam_channel::{bounded, select};
use nookmq::{AckMode, Error, Message, Queue};

use crate::common::*;

#[test]
fn select_over_two_watches_and_channel_receives_all_messages() {
    run_on_all_backends(|fixture| {
        let other = Queue::new("other")?;
        let consumers =
            [fixture.create_consumer(AckMode::Auto), fixture.sender.create_consumer(&other)?];
        let watches = [consumers[0].watch(), consumers[1].watch()];
        let (channel_sender, channel_receiver) = bounded(1);
        let mut counts = [0; 3];
        thread::scope(|scope| {
            scope.spawn(|| (0..100).for_each(|_| channel_sender.send(()).unwrap()));
            scope.spawn(|| fixture.send_messages(["m"; 100]));
            scope.spawn(|| (0..100).for_each(|_| _ = fixture.sender.send(&other, "m").unwrap()));
            while counts != [100; 3] {
                select! {
                    recv(watches[0].ready()) -> _ => counts[0] += receive_all_texts(&consumers[0]).len(),
                    recv(watches[1].ready()) -> _ => counts[1] += consumers[1].try_receive().unwrap().iter().len(),
                    recv(channel_receiver) -> _ => counts[2] += 1,
                    default(TEST_TIMEOUT) => panic!("select timed out with counts {counts:?}"),
                }
            }
        });
        Ok(())
    });
}

#[test]
fn watch_signals_only_when_receive_would_return() {
    run_on_all_backends(|fixture| {
        let consumer =
            fixture.sender.create_consumer_with_selector(&fixture.queue, "JMSPriority = 9")?;
        let watch = consumer.watch();
        fixture.send_messages([Message::text("late").with_priority(9).with_delay(SECOND)]);
        let ready = watch.ready();
        assert!(ready.is_empty());
        fixture.clock.advance(SECOND);
        assert_eq!(ready.len(), 1);
        receive_expected(&consumer, "late");
        assert!(watch.ready().is_empty());
        consumer.close()?;
        assert_eq!(ready.len(), 1);
        assert_fails!(consumer.try_receive(), Error::Closed(_));
        Ok(())
    });
}

#[test]
fn unread_watch_does_not_consume_receiver_wakeup() {
    run_on_all_backends(|fixture| {
        let (watch, consumer) = (
            fixture.create_consumer(AckMode::Auto).watch(),
            fixture.create_consumer(AckMode::Auto),
        );
        assert!(watch.ready().is_empty());
        let receiver_thread = thread::spawn(move || consumer.receive());
        fixture.wait_for_stats(|stats| stats.waiting_consumers == 2);
        fixture.send_messages(["m"]);
        assert_eq!(get_text(&receiver_thread.join().unwrap().unwrap()), "m");
        Ok(())
    });
}
