//! Listeners, with `close` and `stop` called from the handler and from other threads.

use std::sync::Arc;

use shuttle::sync::mpsc;

use super::closing::CLOSE_FUNCTIONS;
use super::{
    create_default_settings, create_queue, get_text, join_all, run_in_memory, run_on_all_backends,
    sort_texts,
};
use crate::util::sync::atomic::{AtomicBool, Ordering};
use crate::util::sync::{Mutex, thread};
use crate::{AckMode, Consumer, Listener};

/// A listener that records whether its handler is running, and whether it ran after being stopped.
struct MonitoredListener {
    listener: Listener,
    is_running: Arc<AtomicBool>,
    is_stopped: Arc<AtomicBool>,
    ran_after_stop: Arc<AtomicBool>,
}

impl MonitoredListener {
    fn start(consumer: &Consumer) -> Self {
        let flags: [Arc<AtomicBool>; 3] = Default::default();
        let [is_running, is_stopped, ran_after_stop] = flags.clone();
        let listener = consumer.listen(move |_| {
            is_running.store(true, Ordering::SeqCst);
            ran_after_stop.fetch_or(is_stopped.load(Ordering::SeqCst), Ordering::SeqCst);
            is_running.store(false, Ordering::SeqCst);
            Ok(())
        });
        let [is_running, is_stopped, ran_after_stop] = flags;
        Self { listener: listener.unwrap(), is_running, is_stopped, ran_after_stop }
    }

    fn assert_stopped(self, concurrent_action: impl FnOnce()) {
        self.is_stopped.store(true, Ordering::SeqCst);
        assert!(!self.is_running.load(Ordering::SeqCst));
        concurrent_action();
        drop(self.listener);
        assert!(!self.ran_after_stop.load(Ordering::SeqCst));
    }
}

#[test]
fn listener_does_not_run_after_stop_or_close_returns() {
    let stop: fn(&_, &Consumer) = |_, consumer| consumer.session().connection().stop().unwrap();
    for stop_or_close in CLOSE_FUNCTIONS.into_iter().take(3).chain([stop]) {
        run_in_memory(create_default_settings, move |fixture| {
            let consumer = fixture.create_consumer(AckMode::Auto, "q");
            let (monitored, sender) =
                (MonitoredListener::start(&consumer), fixture.spawn_send("q", "a"));
            stop_or_close(&fixture, &consumer);
            monitored.assert_stopped(|| sender.join().unwrap());
            let stats = fixture.broker.stats().unwrap();
            assert_eq!(stats.counts.acknowledged + fixture.browse_texts("q").len() as u64, 1);
        });
    }
}

#[test]
fn dropped_listener_forwards_wakeup() {
    run_in_memory(create_default_settings, |fixture| {
        let (consumer, (event_sender, event_receiver)) =
            (fixture.retain_handle(fixture.create_consumer(AckMode::Auto, "q")), mpsc::channel());
        let listener =
            consumer.listen(move |delivery| Ok(event_sender.send(get_text(delivery))?)).unwrap();
        let (successor, sender) = (fixture.spawn_receive("q"), fixture.spawn_send("q", "a"));
        drop(listener);
        sender.join().unwrap();
        event_receiver.iter().for_each(|handled| fixture.send_message("q", handled));
        assert_eq!(successor.join().unwrap(), "a");
    });
}

#[test]
fn listener_started_while_previous_stops_receives_message() {
    run_in_memory(create_default_settings, |fixture| {
        let session = fixture.create_session(AckMode::Auto);
        let old = session.create_consumer(create_queue("old")).unwrap().listen(|_| Ok(())).unwrap();
        let threads = [thread::spawn(move || drop(old)), fixture.spawn_send("new", "a")];
        let (event_sender, event_receiver) = mpsc::channel();
        let _new = session
            .create_consumer(create_queue("new"))
            .unwrap()
            .listen(move |delivery| Ok(event_sender.send(get_text(delivery))?))
            .unwrap();
        assert_eq!(event_receiver.recv().unwrap(), "a");
        join_all(threads);
    });
}

#[test]
fn busy_session_forwards_wakeup_of_second_listener() {
    run_in_memory(create_default_settings, |fixture| {
        let session = fixture.create_session(AckMode::Auto);
        let (event_sender, event_receiver) = mpsc::channel();
        let (unblock_sender, signal_receiver) = mpsc::channel();
        let second_event_sender = event_sender.clone();
        let _busy = session
            .create_consumer(create_queue("slow"))
            .unwrap()
            .listen(move |_| Ok(signal_receiver.recv()?))
            .unwrap();
        let _second = session
            .create_consumer(create_queue("q"))
            .unwrap()
            .listen(move |delivery| Ok(event_sender.send(get_text(delivery))?))
            .unwrap();
        let _idle = fixture
            .create_consumer(AckMode::Auto, "q")
            .listen(move |delivery| Ok(second_event_sender.send(get_text(delivery))?))
            .unwrap();
        join_all([
            fixture.spawn_send("slow", "x"),
            fixture.spawn_send("q", "a"),
            fixture.spawn_send("q", "b"),
        ]);
        let received = sort_texts(event_receiver.iter().take(2).collect());
        unblock_sender.send(()).unwrap();
        assert_eq!(received, ["a", "b"]);
    });
}

#[test]
fn listener_closing_own_handles_settles_message_once() {
    for close in CLOSE_FUNCTIONS.into_iter().take(3) {
        run_on_all_backends(create_default_settings, move |fixture| {
            let consumer = fixture.create_consumer(AckMode::Transacted, "in");
            let (event_sender, event_receiver) = mpsc::channel();
            let (handler_handle, handler_fixture) = (consumer.clone(), fixture.clone());
            let listener = consumer.listen(move |delivery| {
                handler_handle.session().send(create_queue("out"), delivery)?;
                event_sender.send(())?;
                close(&handler_fixture, &handler_handle);
                Ok(())
            });
            fixture.send_message("in", "a");
            event_receiver.recv().unwrap();
            consumer.session().connection().close().unwrap();
            assert_eq!(
                (fixture.browse_texts("in").len(), fixture.browse_texts("out").len()),
                (0, 1)
            );
            drop(listener.unwrap());
        });
    }
}

#[test]
fn listener_dropping_last_broker_handle_does_not_deadlock() {
    run_on_all_backends(create_default_settings, |fixture| {
        fixture.send_message("q", "a");
        let guard = Arc::new(Mutex::new(None));
        let (event_sender, event_receiver) = mpsc::channel();
        let (handler_handle, mut locked_guard) = (guard.clone(), guard.lock());
        let listener = fixture.create_consumer(AckMode::Auto, "q").listen(move |delivery| {
            drop(handler_handle.lock().take());
            Ok(event_sender.send(get_text(delivery))?)
        });
        *locked_guard = Some(listener.unwrap());
        drop((locked_guard, fixture));
        assert_eq!(event_receiver.iter().collect::<Vec<_>>(), ["a"]);
    });
}

#[test]
fn listeners_closing_each_others_connections_do_not_deadlock() {
    run_in_memory(create_default_settings, |fixture| {
        let consumers = ["left", "right"].map(|name| fixture.create_consumer(AckMode::Auto, name));
        let (event_sender, event_receiver) = mpsc::channel();
        fixture.send_message("left", "a");
        fixture.send_message("right", "b");
        let listeners = [0, 1].map(|index| {
            let (other, event_sender) =
                (consumers[1 - index].session().connection(), event_sender.clone());
            consumers[index].listen(move |_| {
                other.close()?;
                Ok(event_sender.send(())?)
            })
        });
        drop(event_sender);
        event_receiver.recv().unwrap();
        drop(listeners);
        let handled = 1 + event_receiver.iter().count();
        assert_eq!(
            handled + fixture.browse_texts("left").len() + fixture.browse_texts("right").len(),
            2
        );
    });
}

#[test]
fn broker_close_terminates_listeners() {
    run_on_all_backends(create_default_settings, |fixture| {
        let (signal_sender, signal_receiver) = mpsc::channel();
        let _listener = fixture
            .create_consumer(AckMode::Auto, "q")
            .listen(move |_| Ok(signal_sender.send(())?))
            .unwrap();
        fixture.send_message("q", "a");
        fixture.broker.close().unwrap();
        assert!(signal_receiver.iter().count() <= 1);
    });
}

#[test]
fn session_with_many_idle_listeners_wakes_for_each() {
    // Enough listeners that the session polls only those that were woken.
    super::explore_schedules(40, || {
        let fixture = super::BrokerFixture::open(create_default_settings, None);
        let (session, (event_sender, event_receiver)) =
            (fixture.create_session(AckMode::Auto), mpsc::channel());
        let mut listeners = Vec::from_iter((0..10).map(|index| {
            let (consumer, event_sender) = (
                session.create_consumer(create_queue(&index.to_string())).unwrap(),
                event_sender.clone(),
            );
            consumer.listen(move |delivery| Ok(event_sender.send(get_text(delivery))?)).unwrap()
        }));
        let senders = ["0", "9"].map(|name| fixture.spawn_send(name, name));
        listeners.remove(1).stop();
        assert_eq!(sort_texts(event_receiver.iter().take(2).collect()), ["0", "9"]);
        join_all(senders);
    });
}
