//! `Broker::explain`: why a queue's messages are not being delivered.

use std::thread;

use nookmq::{AckMode, Blocker, Broker, Message, Policy, Reason};

use crate::common::*;

/// Formats the queue's reasons, with consumer and session ids replaced by `_`.
fn format_reasons(fixture: &BrokerFixture) -> Vec<String> {
    let mask_consumer_ids = |reason: &Reason| {
        let text = reason.to_string();
        match text.split_once(" (session ").zip(text.rsplit_once(')')) {
            Some(((before, _), (_, after))) => {
                format!("{}_{after}", before.trim_end_matches(char::is_numeric))
            }
            None => text,
        }
    };
    fixture.broker.explain(&fixture.queue).unwrap().reasons.iter().map(mask_consumer_ids).collect()
}

#[test]
fn explain_tracks_queue_from_empty_to_delivering() {
    run_on_all_backends(|fixture| {
        assert_eq!(format_reasons(fixture), ["the queue is empty", "the queue has no consumer"]);
        fixture.send_messages(["m"]);
        let connection = fixture.factory.create_connection_with_client_id("till\n1")?;
        let consumer =
            connection.create_session(AckMode::Client)?.create_consumer(&fixture.queue)?;
        assert_eq!(
            format_reasons(fixture),
            ["the connection of consumer _ was never started; call Connection::start"]
        );
        assert!(
            fixture.broker.explain(&fixture.queue)?.to_string().contains(r#"client "till\n1""#)
        );
        connection.stop()?;
        assert_eq!(format_reasons(fixture), ["the connection of consumer _ is stopped"]);
        connection.start()?;
        fixture.broker.pause(&fixture.queue)?;
        assert_eq!(format_reasons(fixture), ["the queue is paused; call Broker::resume"]);
        fixture.broker.resume(&fixture.queue)?;
        assert_eq!(format_reasons(fixture), ["1 message ready, and no consumer is asking for one"]);
        fixture.clock.advance(SECOND);
        receive_expected(&consumer, "m");
        fixture.clock.advance(90 * SECOND);
        consumer.close()?;
        assert_eq!(
            format_reasons(fixture),
            [
                "the queue has no consumer",
                "consumer _ holds 1 message unsettled, and has held some for 90s"
            ]
        );
        Ok(())
    });
}

#[test]
fn explain_reports_blocker_of_each_unit() {
    run_with_policy(Policy::new().park_units(true), |fixture| {
        let (consumer, uncommitted_session) = (
            fixture.create_consumer(AckMode::Individual),
            fixture.create_session(AckMode::Transacted),
        );
        uncommitted_session.send(&fixture.queue, create_unit_message("U1"))?;
        fixture.send_messages([create_unit_message("D1").with_delay(60 * SECOND)]);
        fixture.send_messages(
            ["P1", "P2", "H1", "H2", "H3", "H4", "H5", "R1", "R2", "R3", "U2"]
                .map(create_unit_message),
        );
        receive_expected(&consumer, "P1").dead_letter("no")?;
        let _unsettled = receive_expected(&consumer, "H1");
        receive_expected(&consumer, "R1").retry_after(10 * SECOND)?;
        fixture.clock.advance(4 * SECOND);
        assert_eq!(
            format_reasons(fixture),
            [
                "consumer _ holds 1 message unsettled, and has held some for 4s",
                r#"unit "P", with 1 message waiting, is parked; call Broker::resume_unit"#,
                r#"unit "H", with 4 messages waiting, is held by consumer _"#,
                r#"unit "R", with 3 messages waiting, is behind a message that waits to be retried"#,
                r#"unit "U", with 2 messages waiting, is behind a send that is not yet committed"#,
                r#"unit "D", with 1 message waiting, is behind a delayed message that is due in 56s"#,
                "1 message waiting to be retried; the first is due in 6s",
                "1 message delayed; the first is due in 56s",
            ]
        );
        Ok(())
    });
}

#[test]
fn explain_counts_messages_matching_no_selector() {
    run_on_all_backends(|fixture| {
        let red = fixture.sender.create_consumer_with_selector(&fixture.queue, "colour = 'red'")?;
        fixture.send_messages(
            ["blue", "red", "blue"]
                .map(|colour| Message::text(colour).with_property("colour", colour)),
        );
        assert_eq!(
            format_reasons(fixture)[0],
            "no consumer's selector matches 2 of the 3 messages examined"
        );
        receive_expected(&red, "red");
        assert_eq!(
            format_reasons(fixture),
            ["no consumer's selector matches 2 of the 2 messages examined"]
        );
        let _unfiltered_consumer = fixture.create_consumer(AckMode::Auto);
        assert_eq!(
            format_reasons(fixture),
            ["2 messages ready, and no consumer is asking for one"]
        );
        Ok(())
    });
}

#[test]
fn explain_reports_group_owner_exclusive_consumer_and_blocked_senders() {
    run_with_policy(Policy::new().max_messages(2), |fixture| {
        let owner = fixture.create_consumer(AckMode::Auto);
        fixture.send_messages(["g1", "g2"].map(|text| Message::text(text).with_group("g")));
        receive_expected(&owner, "g1");
        assert!(
            format_reasons(fixture)
                .contains(&r#"group "g", with 1 message waiting, is held by consumer _"#.into())
        );
        let exclusive_consumer = fixture.sender.consumer(&fixture.queue).exclusive().create()?;
        assert!(
            format_reasons(fixture).contains(&"only the exclusive consumer _ may receive".into())
        );
        thread::scope(|scope| {
            scope.spawn(|| fixture.send_messages(["fits", "waits"]));
            fixture.wait_for_stats(|stats| stats.waiting_senders == 1);
            assert!(
                format_reasons(fixture)
                    .contains(&"the queue is full, with 1 send waiting for capacity".into())
            );
            receive_expected(&exclusive_consumer, "g2");
        });
        Ok(())
    });
}

#[test]
fn explain_lists_ten_units_with_largest_backlog() {
    run_in_memory(Broker::builder(), |fixture| {
        let create_delayed_message =
            |unit: usize| Message::empty().with_unit_of_order(unit.to_string()).with_delay(SECOND);
        fixture.send_messages((0..20_000).chain([19_999, 19_999, 7]).map(create_delayed_message));
        let explanation = fixture.broker.explain(&fixture.queue)?;
        let units = explanation.reasons.iter().filter_map(|reason| match reason {
            Reason::Unit { name, waiting, .. } => Some((name.as_str(), *waiting)),
            _ => None,
        });
        let units: Vec<_> = units.collect();
        assert_eq!((units.len(), &units[..2]), (10, &[("19999", 3), ("7", 2)][..]));
        assert!(
            explanation
                .to_string()
                .ends_with("20003 messages delayed; the first is due in 1s\n- and 19990 more")
        );
        Ok(())
    });
}

#[test]
fn explain_counts_group_messages_with_other_blockers() {
    run_on_all_backends(|fixture| {
        let owner = fixture.create_consumer(AckMode::Client);
        fixture.send_messages(
            ["A1", "A2", "A3", "B1"].map(|name| create_unit_message(name).with_group("g")),
        );
        fixture.send_messages([Message::text("later").with_group("g").with_delay(SECOND)]);
        let format_group_reason =
            |count| format!(r#"group "g", with {count} messages waiting, is held by consumer _"#);
        receive_expected(&owner, "A1");
        assert!(
            format_reasons(fixture).contains(&format_group_reason(4)),
            "{:?}",
            format_reasons(fixture)
        );
        owner.session().recover()?;
        assert!(
            format_reasons(fixture).contains(&format_group_reason(5)),
            "{:?}",
            format_reasons(fixture)
        );
        Ok(())
    });
}

#[test]
fn explain_reports_unowned_group_awaiting_retry() {
    run_on_all_backends(|fixture| {
        fixture.send_messages(["g1", "g2"].map(|text| Message::text(text).with_group("g")));
        receive_expected(&fixture.create_consumer(AckMode::Individual), "g1")
            .retry_after(SECOND)?;
        assert_eq!(
            format_reasons(fixture)[1],
            r#"group "g", with 2 messages waiting, is behind a message that waits to be retried"#
        );
        Ok(())
    });
}

#[test]
fn explain_omits_units_and_groups_that_block_nothing() {
    run_on_all_backends(|fixture| {
        let exclusive_consumer = (fixture.create_session(AckMode::Client).consumer(&fixture.queue))
            .exclusive()
            .create()?;
        fixture.send_messages([create_unit_message("A1").with_group("taken")]);
        receive_expected(&exclusive_consumer, "A1");
        fixture
            .send_messages([create_unit_message("B1"), Message::text("free").with_group("free")]);
        assert_eq!(
            format_reasons(fixture),
            [
                "2 messages ready, and no consumer is asking for one",
                "consumer _ holds 1 message unsettled, and has held some for 0ns"
            ]
        );
        assert_eq!(fixture.broker.explain(&fixture.queue)?.omitted, 0);
        Ok(())
    });
}

#[test]
fn explain_lists_exclusive_consumer_first_and_uses_only_its_selector() {
    run_on_all_backends(|fixture| {
        let connections = [(); 2].map(|()| fixture.factory.create_connection().unwrap());
        let _standby_consumers = connections.each_ref().map(|connection| {
            let session = connection.create_session(AckMode::Auto).unwrap();
            session.create_consumer(&fixture.queue).unwrap()
        });
        connections[1].stop()?;
        let exclusive_consumer = fixture.sender.consumer(&fixture.queue).selector("colour = 'red'");
        let _exclusive_consumer = exclusive_consumer.exclusive().create()?;
        fixture.send_messages(["ordinary"]);
        assert_eq!(
            format_reasons(fixture),
            [
                "no consumer's selector matches 1 of the 1 message examined",
                "only the exclusive consumer _ may receive",
                "the connection of consumer _ was never started; call Connection::start",
                "the connection of consumer _ is stopped",
            ]
        );
        Ok(())
    });
}

#[test]
fn explain_reports_consumer_with_in_flight_message_as_unit_owner() {
    run_on_all_backends(|fixture| {
        let (other, session) =
            (fixture.create_consumer(AckMode::Client), fixture.create_session(AckMode::Client));
        let _idle = session.create_consumer(&fixture.queue)?;
        let owner = session.create_consumer_with_selector(&fixture.queue, "colour IS NULL")?;
        fixture.send_messages([
            "ordinary".into(),
            create_unit_message("A1"),
            create_unit_message("A2"),
        ]);
        receive_expected(&other, "ordinary");
        receive_expected(&owner, "A1");
        let reasons = fixture.broker.explain(&fixture.queue)?.reasons;
        let reported_selector = reasons.into_iter().find_map(|reason| match reason {
            Reason::Unit { blocker: Blocker::HeldBy(consumer), .. } => consumer.selector,
            _ => None,
        });
        assert_eq!(reported_selector, owner.selector().map(ToString::to_string));
        Ok(())
    });
}
