//! tokio's broadcast and mpsc channels, between tasks on its multi-threaded runtime.

use super::ChannelMessage;
use crate::common::measurements::{Measurements, Stopwatch};
use crate::common::sequence::{BODY_BYTES, SequenceText};
use crate::workloads::{Channel, PUBLICATION_BYTES, Receiver, SUBSCRIBER_COUNT, Sender};
use std::sync::Arc;
use tokio::runtime::Runtime;
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;

/// Times the tasks that `spawn` starts. `deliveries` is their total number of deliveries.
pub fn measure_tasks(deliveries: u64, spawn: impl FnOnce(&mut JoinSet<()>)) -> Measurements {
    Runtime::new().unwrap().block_on(async {
        let mut tasks = JoinSet::new();
        let stopwatch = Stopwatch::start();
        spawn(&mut tasks);
        tasks.join_all().await;
        stopwatch.get_throughput(deliveries)
    })
}

/// Has capacity for the whole run, because a full broadcast channel drops messages.
pub fn create_broadcast(count: u64) -> broadcast::Sender<Arc<ChannelMessage>> {
    broadcast::Sender::new(count as usize)
}

impl Channel for broadcast::Sender<Arc<ChannelMessage>> {
    fn create_sender(&self) -> impl Sender {
        self.clone()
    }

    fn create_receiver(&self) -> impl Receiver {
        self.subscribe()
    }
}

impl Sender for broadcast::Sender<Arc<ChannelMessage>> {
    fn send(&mut self, text: &str) {
        assert!(broadcast::Sender::send(self, Arc::new(ChannelMessage::new(text))).is_ok());
    }
}

impl Receiver for broadcast::Receiver<Arc<ChannelMessage>> {
    fn receive(&mut self) -> u64 {
        self.blocking_recv().unwrap().get_sequence_number()
    }
}

pub fn measure_broadcast_tasks(count: u64) -> Measurements {
    let mut topic = create_broadcast(count);
    measure_tasks(count * SUBSCRIBER_COUNT, |tasks| {
        for _ in 0..SUBSCRIBER_COUNT {
            let mut subscriber = topic.subscribe();
            tasks.spawn(async move {
                for number in 0..count {
                    assert_eq!(subscriber.recv().await.unwrap().get_sequence_number(), number);
                }
            });
        }
        let mut sequence_text = SequenceText::new(PUBLICATION_BYTES);
        (0..count).for_each(|number| Sender::send(&mut topic, sequence_text.format_text(number)));
    })
}

pub fn measure_bounded_mpsc(count: u64) -> Measurements {
    let (sender, mut receiver) = mpsc::channel(1024);
    measure_tasks(count, |tasks| {
        tasks.spawn(async move {
            let mut sequence_text = SequenceText::new(BODY_BYTES);
            for number in 0..count {
                sender.send(ChannelMessage::new(sequence_text.format_text(number))).await.unwrap();
            }
        });
        tasks.spawn(async move {
            for number in 0..count {
                assert_eq!(receiver.recv().await.unwrap().get_sequence_number(), number);
            }
        });
    })
}

pub fn measure_unbounded_mpsc(count: u64) -> Measurements {
    let (sender, mut receiver) = mpsc::unbounded_channel::<ChannelMessage>();
    measure_tasks(count, |tasks| {
        tasks.spawn(async move {
            for number in 0..count {
                assert_eq!(receiver.recv().await.unwrap().get_sequence_number(), number);
            }
        });
        // A task that never yields would block the receiver on its worker thread.
        tasks.spawn_blocking(move || {
            let mut sequence_text = SequenceText::new(BODY_BYTES);
            (0..count).for_each(|number| {
                sender.send(ChannelMessage::new(sequence_text.format_text(number))).unwrap()
            });
        });
    })
}
