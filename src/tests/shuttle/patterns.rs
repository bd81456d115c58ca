//! Worker pools and requestors.

use std::sync::Arc;
use std::time::Duration;

use shuttle::sync::mpsc;

use super::{
    create_default_settings, create_queue, get_text, join_all, run_in_memory, run_on_all_backends,
    sort_texts,
};
use crate::util::sync::{Mutex, thread};
use crate::{AckMode, Capacity, Error, Message, Outcome};

const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

#[test]
fn pool_drain_completes_or_releases_each_message() {
    for timeout in [Duration::ZERO, LONG_TIMEOUT] {
        run_on_all_backends(create_default_settings, move |fixture| {
            let pool = fixture
                .create_factory()
                .workers(create_queue("in"))
                .concurrency(2)
                .transacted()
                .start(|job| {
                    job.send(create_queue("out"), job.message().clone())?;
                    Ok(Outcome::Done)
                });
            fixture.send_message("in", "a");
            fixture.send_message("in", "b");
            pool.unwrap().drain(timeout).unwrap();
            // Only an interrupted job is flagged as redelivered.
            let selector = format!("JMSXDeliveryCount > {}", if timeout.is_zero() { 2 } else { 1 });
            // A worker that the timeout interrupted may still have a message in flight.
            while timeout.is_zero()
                && fixture.broker.queue_stats(&create_queue("in")).unwrap().in_flight > 0
            {
                thread::yield_now();
            }
            assert_eq!(
                sort_texts([fixture.browse_texts("in"), fixture.browse_texts("out")].concat()),
                ["a", "b"]
            );
            assert!(fixture.broker.browse(&create_queue("in"), selector).unwrap().next().is_none());
        });
    }
}

#[test]
fn pool_preserves_unit_order_after_handler_failure() {
    run_in_memory(create_default_settings, |fixture| {
        let (event_sender, event_receiver) = mpsc::channel();
        let event_sender = Arc::new(Mutex::new(event_sender));
        let pool =
            fixture.create_factory().workers(create_queue("q")).concurrency(2).start(move |job| {
                event_sender.lock().send(get_text(&job))?;
                if job.redelivered() {
                    Ok(Outcome::Done)
                } else {
                    Err("first attempt fails".into())
                }
            });
        for name in ["a", "b"] {
            fixture.send_message("q", Message::text(name).with_unit_of_order("unit"));
        }
        assert_eq!(event_receiver.iter().take(4).collect::<Vec<_>>(), ["a", "a", "b", "b"]);
        pool.unwrap().drain(LONG_TIMEOUT).unwrap();
    });
}

#[test]
fn broker_close_stops_worker_that_is_paused_after_full_send() {
    run_in_memory(create_default_settings, |fixture| {
        let (call_sender, call_receiver) = mpsc::channel();
        let call_sender = Mutex::new(call_sender);
        let pool = fixture.create_factory().workers(create_queue("q")).start(move |_| {
            call_sender.lock().send(())?;
            Err(Error::Full(Capacity::Memory).into())
        });
        fixture.send_message("q", "a");
        call_receiver.recv().unwrap();
        fixture.broker.close().unwrap();
        // The channel disconnects when the worker drops the handler.
        while call_receiver.recv().is_ok() {}
        assert_eq!(pool.unwrap().drain(LONG_TIMEOUT).unwrap().interrupted, 0);
    });
}

#[test]
fn concurrent_requests_receive_matching_replies() {
    run_in_memory(create_default_settings, |fixture| {
        let requestor = fixture.create_factory().create_requestor(create_queue("q")).unwrap();
        let request_threads = ["a", "b"].map(|name| {
            let requestor = requestor.clone();
            thread::spawn(move || get_text(&requestor.request(name, LONG_TIMEOUT).unwrap()))
        });
        let server = fixture.create_consumer(AckMode::Auto, "q");
        for _ in 0..2 {
            let request = server.receive().unwrap();
            server.session().reply(&request, get_text(&request)).unwrap();
        }
        assert_eq!(join_all(request_threads), ["a", "b"]);
    });
}

#[test]
fn pending_request_fails_on_close() {
    for should_close_broker in [false, true] {
        run_in_memory(create_default_settings, move |fixture| {
            let requestor = fixture.create_factory().create_requestor(create_queue("q")).unwrap();
            let request_thread = requestor.clone();
            let request_thread = thread::spawn(move || request_thread.request("a", LONG_TIMEOUT));
            if should_close_broker { fixture.broker.close() } else { requestor.close() }.unwrap();
            assert!(matches!(request_thread.join().unwrap(), Err(Error::Closed(_))));
        });
    }
}
