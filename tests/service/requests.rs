//! Request and reply.

use std::thread;

use nookmq::{AckMode, Error, Message, Outcome::Done, Policy};

use crate::common::*;

#[test]
fn concurrent_requests_receive_their_own_replies() {
    run_on_all_backends(|fixture| {
        let _servers = fixture.factory.workers(&fixture.queue).concurrency(3).start(|request| {
            request.reply(format!("re {}", get_text(&request)))?;
            Ok(Done)
        })?;
        let requestor = &fixture.factory.create_requestor(&fixture.queue)?;
        thread::scope(|scope| {
            for client in 0..6 {
                scope.spawn(move || {
                    for request_text in (0..20).map(|number| format!("{client}.{number}")) {
                        let reply = requestor.request(&*request_text, TEST_TIMEOUT).unwrap();
                        assert_eq!(get_text(&reply), format!("re {request_text}"));
                    }
                });
            }
        });
        Ok(())
    });
}

#[test]
fn late_duplicate_and_uncorrelated_replies_are_discarded() {
    run_on_all_backends(|fixture| {
        let (requestor, server) = (
            fixture.factory.create_requestor(&fixture.queue)?,
            fixture.create_consumer(AckMode::Auto),
        );
        assert_fails!(requestor.request("late", MILLISECOND), Error::TimedOut("a reply"));
        let late_request = receive_expected(&server, "late");
        let replies = late_request.reply_to().unwrap();
        for _ in 0..100 {
            fixture.sender.reply(&late_request, "too late")?;
            fixture.sender.send(replies, "uncorrelated")?;
        }
        wait_until(|| fixture.broker.queue_stats(replies).unwrap().depth() == 0);
        assert!(format!("{requestor:?}").contains("awaited_ids: 0"));

        let request_thread = thread::spawn(move || requestor.request("next", TEST_TIMEOUT));
        let next_request = server.receive()?;
        fixture.sender.reply(&late_request, "too late")?;
        // Simulates a responder that copies the request's correlation id.
        fixture.sender.send(
            replies,
            Message::text("expected").with_correlation_id(next_request.correlation_id().unwrap()),
        )?;
        assert_eq!(get_text(&request_thread.join().unwrap()?), "expected");
        assert_eq!(
            fixture.list_queue_names(),
            ["queue work"],
            "dropping the requestor must delete its reply queue"
        );
        Ok(())
    });
}

#[test]
fn closing_requestor_or_broker_fails_pending_request() {
    run_on_all_backends(|fixture| {
        for sent in 1..=2 {
            let requestor = fixture.factory.create_requestor(&fixture.queue)?;
            let clone = requestor.clone();
            let request_thread = thread::spawn(move || clone.request("m", 10 * TEST_TIMEOUT));
            fixture.wait_for_stats(|stats| stats.ready == sent);
            if sent == 1 {
                requestor.close()?
            } else {
                fixture.broker.close()?
            }
            assert_fails!(request_thread.join().unwrap(), Error::Closed(_));
        }
        Ok(())
    });
}

#[test]
fn request_timeout_includes_wait_for_capacity() {
    run_with_policy(Policy::new().max_messages(1), |fixture| {
        fixture.send_messages(["first"]);
        assert_fails!(
            fixture.factory.create_requestor(&fixture.queue)?.request("m", MILLISECOND),
            Error::Full(_)
        );
        assert_eq!(fixture.receive_all_texts(), ["first"]);
        Ok(())
    });
}
