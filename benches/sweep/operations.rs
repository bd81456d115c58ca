//! Operations other than send and receive. Each returns its duration in seconds for `size` messages
//! or handles, and checks its effect.

use crate::common::isolation::generate_unique_name;
use crate::common::measurements::Stopwatch;
use crate::common::sequence::{fill_queue, get_sequence_number};
use nookmq::{AckMode, ConnectionFactory, Consumer, Queue, Session, Topic};

pub type Operation = fn(&ConnectionFactory, u64) -> f64;

pub const MESSAGE_OPERATIONS: [(&str, Operation); 4] = [
    ("rollback", measure_rollback),
    ("recover", measure_recover),
    ("browse", measure_browse),
    ("close", measure_close),
];
/// These need an embedded broker.
pub const ADMIN_OPERATIONS: [(&str, Operation); 3] = [
    ("purge", measure_purge),
    ("redrive", measure_redrive),
    ("close-broker", measure_close_broker),
];
pub const HANDLE_OPERATIONS: [(&str, Operation); 5] = [
    ("create-session", measure_create_sessions),
    ("create-consumer", measure_create_consumers),
    ("create-subscriber", measure_create_subscribers),
    ("close-sessions", measure_close_sessions),
    ("close-consumers", measure_close_consumers),
];

fn measure_duration<T>(action: impl FnOnce() -> T) -> (f64, T) {
    let stopwatch = Stopwatch::start();
    let result = action();
    (stopwatch.get_elapsed_seconds(), result)
}

fn create_filled_queue(factory: &ConnectionFactory, size: u64) -> Queue {
    let queue = Queue::new(generate_unique_name("operation")).unwrap();
    fill_queue(factory, &queue, 0..size, |message| message);
    queue
}

fn open_consumer(factory: &ConnectionFactory, queue: &Queue, mode: AckMode) -> Consumer {
    factory.create_session(mode).unwrap().create_consumer(queue).unwrap()
}

fn receive_all(consumer: &Consumer, size: u64) {
    (0..size).for_each(|expected| {
        assert_eq!(get_sequence_number(&consumer.receive().unwrap()), expected)
    });
}

/// Times `requeue` on a session that has every message in flight.
fn measure_requeue(
    factory: &ConnectionFactory,
    size: u64,
    mode: AckMode,
    requeue: fn(&Session) -> nookmq::Result<()>,
) -> f64 {
    let queue = create_filled_queue(factory, size);
    let first_consumer = open_consumer(factory, &queue, mode);
    receive_all(&first_consumer, size);
    let (seconds, ()) = measure_duration(|| requeue(&first_consumer.session()).unwrap());
    drop(first_consumer);
    receive_all(&open_consumer(factory, &queue, AckMode::DupsOk), size);
    seconds
}

fn measure_rollback(factory: &ConnectionFactory, size: u64) -> f64 {
    measure_requeue(factory, size, AckMode::Transacted, Session::rollback)
}

fn measure_recover(factory: &ConnectionFactory, size: u64) -> f64 {
    measure_requeue(factory, size, AckMode::Client, Session::recover)
}

fn measure_close(factory: &ConnectionFactory, size: u64) -> f64 {
    measure_requeue(factory, size, AckMode::Client, Session::close)
}

fn measure_browse(factory: &ConnectionFactory, size: u64) -> f64 {
    let queue = create_filled_queue(factory, size);
    let session = factory.create_session(AckMode::Auto).unwrap();
    let numbers = || {
        session
            .create_browser(&queue)
            .unwrap()
            .map(|message| get_sequence_number(&message.unwrap()))
    };
    measure_duration(|| assert!(numbers().eq(0..size))).0
}

fn measure_purge(factory: &ConnectionFactory, size: u64) -> f64 {
    let queue = create_filled_queue(factory, size);
    measure_duration(|| assert_eq!(factory.broker().unwrap().purge(&queue).unwrap(), size)).0
}

fn measure_redrive(factory: &ConnectionFactory, size: u64) -> f64 {
    let queue = create_filled_queue(factory, size);
    let rejecter = open_consumer(factory, &queue, AckMode::Transacted);
    (0..size).for_each(|_| rejecter.receive().unwrap().dead_letter("to be redriven").unwrap());
    rejecter.session().commit().unwrap();
    let dead = Queue::new(format!("DLQ.{}", queue.as_ref().name())).unwrap();
    let (seconds, redriven) =
        measure_duration(|| factory.broker().unwrap().redrive(&dead, "").unwrap());
    assert_eq!(redriven.moved, size);
    receive_all(&rejecter, size);
    seconds
}

fn measure_close_broker(factory: &ConnectionFactory, size: u64) -> f64 {
    create_filled_queue(factory, size);
    measure_duration(|| factory.broker().unwrap().close().unwrap()).0
}

/// Returns the seconds to create `size` handles, and the seconds to close their connection.
fn measure_handles<T>(
    factory: &ConnectionFactory,
    size: u64,
    create: impl Fn(&Session) -> nookmq::Result<T>,
) -> [f64; 2] {
    let session = factory.create_session(AckMode::Auto).unwrap();
    let (create_seconds, handles) =
        measure_duration(|| (0..size).map(|_| create(&session).unwrap()).collect::<Vec<_>>());
    let (close_seconds, ()) = measure_duration(|| {
        session.connection().close().unwrap();
        drop(handles);
    });
    [create_seconds, close_seconds]
}

fn measure_sessions(factory: &ConnectionFactory, size: u64) -> [f64; 2] {
    measure_handles(factory, size, |session| session.connection().create_session(AckMode::Auto))
}

fn measure_consumers(factory: &ConnectionFactory, size: u64) -> [f64; 2] {
    let queue = Queue::new(generate_unique_name("operation")).unwrap();
    measure_handles(factory, size, |session| session.create_consumer(&queue))
}

fn measure_create_sessions(factory: &ConnectionFactory, size: u64) -> f64 {
    measure_sessions(factory, size)[0]
}

fn measure_close_sessions(factory: &ConnectionFactory, size: u64) -> f64 {
    measure_sessions(factory, size)[1]
}

fn measure_create_consumers(factory: &ConnectionFactory, size: u64) -> f64 {
    measure_consumers(factory, size)[0]
}

fn measure_close_consumers(factory: &ConnectionFactory, size: u64) -> f64 {
    measure_consumers(factory, size)[1]
}

fn measure_create_subscribers(factory: &ConnectionFactory, size: u64) -> f64 {
    let topic = Topic::new(generate_unique_name("operation")).unwrap();
    measure_handles(factory, size, |session| session.create_consumer(&topic))[0]
}
