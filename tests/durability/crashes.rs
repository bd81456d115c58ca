//! Recovery after a process is killed.

use crate::child::{self, Child};
use crate::common::{create_queue, create_session};
use crate::{browse_texts, select_size};
use nookmq::{AckMode, Backoff, Broker, DeadLetterCause, Error, Message, Policy, StoreError};
use std::collections::BTreeSet;
use std::path::Path;
use std::thread;
#[cfg(unix)]
use std::time::{Duration, Instant};

fn park_until_killed() -> ! {
    loop {
        thread::park();
    }
}

#[test]
fn message_is_dead_lettered_after_three_process_crashes() {
    let open = |directory: &Path| {
        Broker::builder().policy(">", Policy::new().max_deliveries(3)).open(directory).unwrap()
    };
    if let Some(directory) = child::get_store_directory() {
        let consumer = create_session(&open(&directory), AckMode::Client)
            .create_consumer(create_queue("q"))
            .unwrap();
        child::report_to_parent(consumer.try_receive().unwrap().unwrap().delivery_count());
        park_until_killed();
    }
    let temp_directory = tempfile::tempdir().unwrap();
    create_session(&open(temp_directory.path()), AckMode::Auto)
        .send(create_queue("q"), Message::text("poison"))
        .unwrap();
    for count in ["1", "2", "3"] {
        assert_eq!(Child::start(temp_directory.path()).next().unwrap(), count);
    }
    let broker = open(temp_directory.path());
    assert!(browse_texts(&broker, "q").is_empty());
    let consumer =
        create_session(&broker, AckMode::Auto).create_consumer(create_queue("DLQ.q")).unwrap();
    let dead = consumer.try_receive().unwrap().unwrap();
    assert_eq!(dead.as_text(), Some("poison"));
    assert_eq!(dead.dead_letter_info().unwrap().cause, DeadLetterCause::TooManyDeliveries);
}

#[test]
fn store_is_locked_until_owning_process_exits() {
    if let Some(directory) = child::get_store_directory() {
        let _broker = Broker::open(directory).unwrap();
        child::report_to_parent("open");
        park_until_killed();
    }
    let temp_directory = tempfile::tempdir().unwrap();
    let mut first = Child::start(temp_directory.path());
    first.next().unwrap();
    assert!(matches!(
        Broker::open(temp_directory.path()),
        Err(Error::Store(StoreError::Locked { .. }))
    ));
    first.kill();
    Broker::open(temp_directory.path()).unwrap();
}

fn open_pipeline(directory: &Path) -> Broker {
    let policy = Policy::new().backoff(Backoff::none()).max_deliveries(u32::MAX);
    Broker::builder()
        .segment_size(8192)
        .cache_size(4096)
        .policy(">", policy)
        .open(directory)
        .unwrap()
}

/// Runs three threads: one fills `in`, one copies each message from `in` to `left` and `right`, and
/// one drains `left`. Messages stay in `right`, so that compaction has live entries to copy.
fn run_pipeline(broker: &Broker) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let (session, run_id) =
                (create_session(broker, AckMode::Transacted), fastrand::u64(..));
            for batch in 0..u64::MAX {
                let texts: Vec<_> =
                    (0..8).map(|index| format!("{run_id}-{batch}-{index}")).collect();
                texts.iter().for_each(|text| {
                    _ = session.send(create_queue("in"), Message::text(text)).unwrap()
                });
                session.commit().unwrap();
                texts.iter().for_each(|text| child::report_to_parent(format!("sent {text}")));
            }
        });
        scope.spawn(|| {
            let session = create_session(broker, AckMode::Transacted);
            let consumer = session.create_consumer(create_queue("in")).unwrap();
            loop {
                for _ in 0..8 {
                    let input = consumer.receive().unwrap();
                    for name in ["left", "right"] {
                        session
                            .send(create_queue(name), Message::text(input.as_text().unwrap()))
                            .unwrap();
                    }
                }
                session.commit().unwrap();
            }
        });
        let consumer =
            create_session(broker, AckMode::Auto).create_consumer(create_queue("left")).unwrap();
        loop {
            child::report_to_parent(format!(
                "received {}",
                consumer.receive().unwrap().as_text().unwrap()
            ));
        }
    });
}

#[test]
fn random_process_kills_lose_and_duplicate_no_messages() {
    if let Some(directory) = child::get_store_directory() {
        child::report_to_parent("opening now");
        return run_pipeline(&open_pipeline(&directory));
    }
    let (temp_directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (mut sent, mut received, mut previous_unreported_count) =
        (BTreeSet::new(), BTreeSet::new(), 0);
    for round in 0..select_size(25, 600) {
        let mut child = Child::start(temp_directory.path());
        let report_count = if round % 4 == 3 { 1 } else { rng.usize(1..150) };
        let mut reports: Vec<_> = child.by_ref().take(report_count).collect();
        assert_eq!(reports.len(), report_count, "the child exited before it was killed");
        // This random delay varies the point at which the child is killed.
        thread::sleep(std::time::Duration::from_micros(rng.u64(..3000)));
        child.kill();
        reports.extend(child);
        for (verb, text) in reports.iter().filter_map(|line| line.split_once(' ')) {
            match verb {
                "sent" => assert!(sent.insert(text.to_owned())),
                "received" => {
                    assert!(received.insert(text.to_owned()), "{text} was received twice")
                }
                _ => {}
            }
        }
        let broker = open_pipeline(temp_directory.path());
        let [input, left, right] = ["in", "left", "right"].map(|name| browse_texts(&broker, name));
        let stored_texts: BTreeSet<_> = input.iter().chain(&right).cloned().collect();
        assert_eq!(
            stored_texts.len(),
            input.len() + right.len(),
            "a message is in both `in` and `right`"
        );
        assert!(stored_texts.is_superset(&sent), "a confirmed send is lost");
        assert!(
            input.len() % 8 == 0 && right.len() % 8 == 0,
            "a transaction was partially applied"
        );
        assert!(right.ends_with(&left) && !left.iter().any(|text| received.contains(text)));
        // The kill can occur between an automatic acknowledgement and its report.
        let unreported_count = right.len() - left.len() - received.len();
        assert!(
            unreported_count <= previous_unreported_count + 1,
            "a message was lost from `left`"
        );
        previous_unreported_count = unreported_count;
    }
    assert!(!received.is_empty());
}

#[cfg(unix)]
#[test]
fn broker_sends_and_receives_after_descriptor_exhaustion() {
    if let Some(directory) = child::get_store_directory() {
        let settings = Broker::builder().segment_size(4096).cache_size(0);
        let broker = settings.open(directory).unwrap();
        let session = create_session(&broker, AckMode::Auto);
        let _open_files: Vec<_> =
            std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        for _ in 0..100 {
            session.send(create_queue("q"), "x".repeat(1000)).unwrap();
        }
        let consumer = session.create_consumer(create_queue("q")).unwrap();
        // A read can fail while a background job temporarily uses the last descriptor.
        let deadline = Instant::now() + Duration::from_secs(60);
        let received =
            std::iter::repeat_with(|| consumer.receive()).take_while(|_| Instant::now() < deadline);
        assert_eq!(received.flatten().take(60).count(), 60);
        broker.close().unwrap();
        return child::report_to_parent("done");
    }
    let temp_directory = tempfile::tempdir().unwrap();
    let reports: Vec<_> = Child::start_with_descriptor_limit(temp_directory.path()).collect();
    assert_eq!(reports, ["done"]);
    assert_eq!(browse_texts(&Broker::open(temp_directory.path()).unwrap(), "q").len(), 40);
}
