//! crossbeam-channel as a queue, as a queue of whole batches, and as a topic.

use super::ChannelMessage;
use crate::workloads::{COMMIT_BATCH_SIZE, Channel, Receiver, Sender};
use crossbeam_channel as channel;
use std::cell::RefCell;
use std::sync::Arc;
use std::{mem, vec};

/// `None` is unbounded.
pub type Capacity = Option<usize>;

pub struct Queue<T>(channel::Sender<T>, channel::Receiver<T>);

impl<T> Queue<T> {
    fn new(capacity: Capacity) -> Self {
        let (sender, receiver) = capacity.map_or_else(channel::unbounded, channel::bounded);
        Self(sender, receiver)
    }
}

pub fn create_queue(capacity: Capacity) -> impl Channel {
    Queue::<ChannelMessage>::new(capacity)
}

impl Channel for Queue<ChannelMessage> {
    fn create_sender(&self) -> impl Sender {
        self.0.clone()
    }

    fn create_receiver(&self) -> impl Receiver {
        self.1.clone()
    }
}

impl Sender for channel::Sender<ChannelMessage> {
    fn send(&mut self, text: &str) {
        channel::Sender::send(self, ChannelMessage::new(text)).unwrap();
    }
}

impl Receiver for channel::Receiver<ChannelMessage> {
    fn receive(&mut self) -> u64 {
        self.recv().unwrap().get_sequence_number()
    }
}

/// Sends each commit as one `Vec`.
pub fn create_batch_queue(capacity: Capacity) -> impl Channel {
    Queue::<Vec<ChannelMessage>>::new(capacity)
}

struct Batcher(channel::Sender<Vec<ChannelMessage>>, Vec<ChannelMessage>);
struct Unbatcher(channel::Receiver<Vec<ChannelMessage>>, vec::IntoIter<ChannelMessage>);

impl Channel for Queue<Vec<ChannelMessage>> {
    fn create_sender(&self) -> impl Sender {
        Batcher(self.0.clone(), Vec::new())
    }

    fn create_receiver(&self) -> impl Receiver {
        Unbatcher(self.1.clone(), vec::IntoIter::default())
    }
}

impl Sender for Batcher {
    fn send(&mut self, text: &str) {
        self.1.push(ChannelMessage::new(text));
    }

    fn commit(&mut self) {
        self.0
            .send(mem::replace(&mut self.1, Vec::with_capacity(COMMIT_BATCH_SIZE as usize)))
            .unwrap();
    }
}

impl Receiver for Unbatcher {
    fn receive(&mut self) -> u64 {
        loop {
            match self.1.next() {
                Some(message) => return message.get_sequence_number(),
                None => self.1 = self.0.recv().unwrap().into_iter(),
            }
        }
    }
}

/// A channel for each subscriber, all sharing one copy of a message.
pub fn create_topic(capacity: Capacity) -> impl Channel {
    Topic(capacity, RefCell::default())
}

type Subscribers = Vec<channel::Sender<Arc<ChannelMessage>>>;
struct Topic(Capacity, RefCell<Subscribers>);

impl Channel for Topic {
    fn create_sender(&self) -> impl Sender {
        self.1.borrow().clone()
    }

    fn create_receiver(&self) -> impl Receiver {
        let Queue(sender, receiver) = Queue::new(self.0);
        self.1.borrow_mut().push(sender);
        receiver
    }
}

impl Sender for Subscribers {
    fn send(&mut self, text: &str) {
        let message = Arc::new(ChannelMessage::new(text));
        self.iter().for_each(|subscriber| subscriber.send(Arc::clone(&message)).unwrap());
    }
}

impl Receiver for channel::Receiver<Arc<ChannelMessage>> {
    fn receive(&mut self) -> u64 {
        self.recv().unwrap().get_sequence_number()
    }
}
