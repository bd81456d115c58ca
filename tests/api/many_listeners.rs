//! A session with more listeners than it polls actively.

use std::sync::mpsc;

use nookmq::{AckMode, ConnectionFactory, Listener, Queue, Session};

use crate::common::TEST_TIMEOUT;

const LISTENER_COUNT: usize = 200;

fn create_indexed_queue(index: usize) -> Queue {
    Queue::new(format!("queue-{index}")).unwrap()
}

struct ListenerFixture {
    factory: ConnectionFactory,
    session: Session,
    listeners: Vec<Listener>,
    index_receiver: mpsc::Receiver<usize>,
}

impl ListenerFixture {
    /// Delivers one message to each listener, after which most listeners are idle.
    fn new() -> Self {
        let factory = ConnectionFactory::from_url("mem://").unwrap();
        let session = factory.create_session(AckMode::Auto).unwrap();
        let (index_sender, index_receiver) = mpsc::channel();
        let listen = |index| {
            let (consumer, index_sender) = (
                session.create_consumer(create_indexed_queue(index)).unwrap(),
                index_sender.clone(),
            );
            consumer.listen(move |_| Ok(index_sender.send(index)?)).unwrap()
        };
        let listeners = (0..LISTENER_COUNT).map(listen).collect();
        let fixture = Self { factory, session, listeners, index_receiver };
        (0..LISTENER_COUNT).for_each(|index| fixture.assert_listener_receives(index));
        fixture
    }

    fn assert_listener_receives(&self, index: usize) {
        self.session.send(create_indexed_queue(index), "hello").unwrap();
        assert_eq!(self.index_receiver.recv_timeout(TEST_TIMEOUT), Ok(index));
    }

    fn assert_all_handlers_dropped(&self) {
        assert_eq!(
            self.index_receiver.recv_timeout(TEST_TIMEOUT),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
    }
}

#[test]
fn listeners_receive_only_from_their_own_queues() {
    let (fixture, mut random) = (ListenerFixture::new(), fastrand::Rng::with_seed(1));
    (0..2000).for_each(|_| fixture.assert_listener_receives(random.usize(..LISTENER_COUNT)));
}

#[test]
fn stopping_some_listeners_keeps_others_running() {
    let mut fixture = ListenerFixture::new();
    while fixture.listeners.len() > 1 {
        fixture.listeners.pop();
        fixture.assert_listener_receives(0);
    }
    fixture.listeners.clear();
    fixture.assert_all_handlers_dropped();
}

#[test]
fn session_close_stops_all_listeners() {
    let fixture = ListenerFixture::new();
    fixture.session.close().unwrap();
    fixture.assert_all_handlers_dropped();
}

#[test]
fn listeners_receive_messages_sent_while_connection_was_stopped() {
    let fixture = ListenerFixture::new();
    fixture.session.connection().stop().unwrap();
    (0..LISTENER_COUNT)
        .for_each(|index| _ = fixture.session.send(create_indexed_queue(index), "hello").unwrap());
    fixture.session.connection().start().unwrap();
    let mut indexes: Vec<_> = (0..LISTENER_COUNT)
        .map(|_| fixture.index_receiver.recv_timeout(TEST_TIMEOUT).unwrap())
        .collect();
    indexes.sort_unstable();
    assert!(indexes.into_iter().eq(0..LISTENER_COUNT));
}

#[test]
fn busy_session_does_not_withhold_messages_from_other_session() {
    let fixture = ListenerFixture::new();
    let ((started_sender, started_receiver), (release_sender, release_receiver)) =
        (mpsc::channel(), mpsc::channel::<()>());
    let slow = fixture.session.create_consumer(create_indexed_queue(LISTENER_COUNT)).unwrap();
    let _slow = slow.listen(move |_| {
        started_sender.send(())?;
        Ok(release_receiver.recv_timeout(2 * TEST_TIMEOUT)?)
    });
    fixture.session.send(create_indexed_queue(LISTENER_COUNT), "blocks the session").unwrap();
    started_receiver.recv().unwrap();

    let other = fixture.factory.create_session(AckMode::Auto).unwrap();
    let (index_sender, index_receiver) = mpsc::channel();
    for index in 0..LISTENER_COUNT {
        let (consumer, index_sender) =
            (other.create_consumer(create_indexed_queue(index)).unwrap(), index_sender.clone());
        let broker = fixture.factory.broker().unwrap();
        let count_waiting_consumers =
            || broker.queue_stats(create_indexed_queue(index)).unwrap().waiting_consumers;
        let initial_count = count_waiting_consumers();
        let _listener = consumer.listen(move |_| Ok(index_sender.send(index)?)).unwrap();
        while count_waiting_consumers() == initial_count {
            std::thread::yield_now();
        }
        other.send(create_indexed_queue(index), "hello").unwrap();
        assert_eq!(index_receiver.recv_timeout(TEST_TIMEOUT), Ok(index));
    }
    release_sender.send(()).unwrap();
}
