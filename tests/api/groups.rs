//! Message groups: closing, retries, and the `max_idle_groups` limit.

use nookmq::{AckMode, Message, Policy};

use crate::common::*;

/// Creates a text message whose group is the first letter of `name`: `A1` is in group `A`.
fn create_group_message(name: &str) -> Message {
    Message::text(name).with_group(&name[..1])
}

#[test]
fn negative_group_sequence_closes_group_on_settlement() {
    run_on_all_backends(|fixture| {
        let (first, second) =
            (fixture.create_consumer(AckMode::Client), fixture.create_consumer(AckMode::Auto));
        fixture.send_messages([
            create_group_message("A1"),
            create_group_message("A2").with_group_sequence(-1),
            create_group_message("A3"),
            create_group_message("A4"),
        ]);
        receive_expected(&first, "A1").acknowledge()?;
        assert_no_delivery(&second);
        let closing_delivery = receive_expected(&first, "A2");
        assert_no_delivery(&second);

        closing_delivery.acknowledge()?;
        receive_expected(&second, "A3");
        assert_no_delivery(&first);
        Ok(())
    });
}

#[test]
fn group_reopened_before_close_is_settled_keeps_its_consumer() {
    run_on_all_backends(|fixture| {
        let (first, second) =
            (fixture.create_consumer(AckMode::Individual), fixture.create_consumer(AckMode::Auto));
        fixture.send_messages([
            create_group_message("A1").with_group_sequence(-1),
            create_group_message("A2"),
            create_group_message("A3"),
        ]);
        let (closing_delivery, reopening_delivery) =
            (receive_expected(&first, "A1"), receive_expected(&first, "A2"));
        closing_delivery.acknowledge()?;
        assert_no_delivery(&second);

        reopening_delivery.acknowledge()?;
        receive_expected(&first, "A3");
        Ok(())
    });
}

#[test]
fn retry_blocks_only_its_own_group() {
    run_on_all_backends(|fixture| {
        let consumer = fixture.create_consumer(AckMode::Individual);
        fixture.send_messages(["A1", "A2", "B1"].map(create_group_message));
        receive_expected(&consumer, "A1").retry_after(SECOND)?;
        receive_expected(&consumer, "B1").acknowledge()?;
        assert_no_delivery(&consumer);

        fixture.clock.advance(SECOND);
        receive_expected(&consumer, "A1").acknowledge()?;
        receive_expected(&consumer, "A2");
        Ok(())
    });
}

#[test]
fn max_idle_groups_evicts_oldest_idle_group_and_no_active_group() {
    run_with_policy(Policy::new().max_idle_groups(2), |fixture| {
        let (first, second) =
            (fixture.create_consumer(AckMode::Individual), fixture.create_consumer(AckMode::Auto));
        fixture.send_messages(["X1", "A1", "B1", "C1"].map(create_group_message));
        let _unsettled_delivery = receive_expected(&first, "X1");
        for name in ["A1", "B1", "C1"] {
            receive_expected(&first, name).acknowledge()?;
        }
        fixture.send_messages(["X2", "A2", "B2", "C2"].map(create_group_message));
        assert_eq!(receive_all_texts(&second), ["A2"]);
        Ok(())
    });
}

#[test]
fn priority_applies_within_group() {
    run_on_all_backends(|fixture| {
        fixture.send_messages([
            create_group_message("A1"),
            create_group_message("A2").with_priority(9),
        ]);
        assert_eq!(fixture.receive_all_texts(), ["A2", "A1"]);
        Ok(())
    });
}

#[test]
fn first_selector_after_stats_query_matches_non_head_group_message() {
    run_on_all_backends(|fixture| {
        fixture.send_messages([
            create_group_message("A1"),
            create_group_message("A2").with_property("selected", true),
        ]);
        assert_eq!(fixture.get_queue_stats().depth(), 2);
        let session = fixture.create_session(AckMode::Auto);
        let consumer = session.create_consumer_with_selector(&fixture.queue, "selected")?;
        receive_expected(&consumer, "A2");
        Ok(())
    });
}

#[test]
fn first_selector_matches_non_head_group_message() {
    run_on_all_backends(|fixture| {
        fixture.send_messages([
            create_group_message("A1"),
            create_group_message("A2").with_property("selected", true),
        ]);
        let selector_consumer =
            fixture.sender.create_consumer_with_selector(&fixture.queue, "selected")?;
        receive_expected(&selector_consumer, "A2");
        Ok(())
    });
}
