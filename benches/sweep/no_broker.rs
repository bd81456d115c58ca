//! A flow with no broker: the same bodies, properties, queues, threads and depth on channels, with
//! a write and sync, or a round trip, wherever the flow needs a confirmation. It measures the
//! inherent cost of the work on this machine.

use crate::backend::Backend;
use crate::common::flow::Flow;
use crate::common::interfaces::{Interface, Order};
use crate::common::isolation::create_temp_directory;
use crate::common::measurements::Stopwatch;
use crate::common::sequence::SequenceText;
use crate::reasons::NO_PREFETCH_CONSUMER_COUNT;
use crossbeam_channel::{Receiver, Sender};
use nookmq::{AckMode, ConnectionFactory, Message, Topic};
use std::fs::File;
use std::hint::black_box;
use std::io::{Seek, Write};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

/// Small writes wrap around at this file size, as in a preallocated file. Larger writes append.
const RING_BYTES: usize = 1 << 18;

type Payload = Arc<(String, Vec<(String, String)>)>;
type ConfirmFn = Box<dyn FnMut(&[u8]) + Send>;

fn create_confirm_fn(backend: Backend, url: &str) -> ConfirmFn {
    match backend {
        Backend::Memory => Box::new(|_| ()),
        Backend::Disk => {
            let directory = create_temp_directory();
            let mut file = File::create(directory.path().join("log")).unwrap();
            Box::new(move |bytes| {
                let _directory_guard = &directory;
                file.write_all(bytes).unwrap();
                file.sync_data().unwrap();
                if bytes.len() < RING_BYTES && file.stream_position().unwrap() > RING_BYTES as u64 {
                    file.rewind().unwrap();
                }
            })
        }
        // The broker confirms a publication that has no subscribers, and does not store it.
        Backend::Amqp => {
            let factory = ConnectionFactory::from_url(url).unwrap();
            let session = factory.create_session(AckMode::Auto).unwrap();
            let producer = session.create_producer(Topic::new("unsubscribed").unwrap());
            let producer = producer.unwrap();
            Box::new(move |bytes| _ = producer.send(Message::bytes(bytes)).unwrap())
        }
    }
}

/// Returns the function that a consumer calls for each delivery.
fn create_settle_fn(flow: Flow, backend: Backend, url: &str) -> ConfirmFn {
    let has_many_consumers =
        flow.subscribers.unwrap_or(flow.destinations) >= NO_PREFETCH_CONSUMER_COUNT;
    if flow.settles_each() || (backend == Backend::Amqp && has_many_consumers) {
        return create_confirm_fn(backend, url);
    }
    if (backend, flow.interface) != (Backend::Disk, Interface::Async) {
        return Box::new(|_| ());
    }
    // Each delivery must be logged, and an async task delegates that write to another thread.
    let ((request_sender, request_receiver), (response_sender, response_receiver)) =
        (mpsc::channel(), mpsc::channel());
    thread::spawn(move || request_receiver.iter().try_for_each(|()| response_sender.send(())));
    Box::new(move |_| {
        request_sender.send(()).unwrap();
        response_receiver.recv().unwrap()
    })
}

/// Sends `count` messages, and returns the seconds per delivery.
pub fn measure_cost(flow: Flow, backend: Backend, url: &str, count: u64) -> f64 {
    let queues = flow.subscribers.unwrap_or(flow.destinations);
    let deliveries = count * flow.subscribers.unwrap_or(1);
    let channel = |_| match flow.depth {
        Some(depth) => crossbeam_channel::bounded(depth as usize),
        None => crossbeam_channel::unbounded(),
    };
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..queues).map(channel).unzip();
    let receivers_per_thread = match flow.interface {
        Interface::Pool => 1,
        _ => receivers.len(),
    };
    let (confirm, filled) = (create_confirm_fn(backend, url), OnceLock::new());
    let stopwatch = thread::scope(|scope| {
        for receivers in receivers.chunks(receivers_per_thread) {
            let (settle, filled) = (create_settle_fn(flow, backend, url), &filled);
            scope.spawn(move || {
                if flow.depth.is_some() {
                    filled.wait();
                }
                receive_payloads(flow, receivers, settle);
            });
        }
        let stopwatch = Stopwatch::start();
        send_payloads(flow, senders, count, confirm, &filled);
        stopwatch
    });
    stopwatch.get_elapsed_seconds() / deliveries as f64
}

fn send_payloads(
    flow: Flow,
    senders: Vec<Sender<Payload>>,
    count: u64,
    mut confirm: ConfirmFn,
    filled: &OnceLock<()>,
) {
    let (mut sequence_text, mut unconfirmed) = (SequenceText::new(flow.body), Vec::new());
    for number in 0..count {
        let text = match flow.interface {
            Interface::Typed => {
                serde_json::to_string(&Order { text: sequence_text.format_text(number) }).unwrap()
            }
            _ => sequence_text.format_text(number).to_owned(),
        };
        let properties = (0..flow.properties).map(|_| ("colour".into(), "blue".into()));
        if flow.batched_sends {
            unconfirmed.extend_from_slice(text.as_bytes());
            if (number + 1).is_multiple_of(flow.get_commit_batch_size()) || number + 1 == count {
                confirm(&unconfirmed);
                unconfirmed.clear();
            }
        }
        let payload = Arc::new((text, properties.collect()));
        match flow.subscribers {
            Some(_) => senders.iter().for_each(|sender| sender.send(payload.clone()).unwrap()),
            None => senders[number as usize % senders.len()].send(payload).unwrap(),
        }
        if flow.depth == Some(number + 1) {
            filled.get_or_init(|| ());
        }
    }
}

fn receive_payloads(flow: Flow, receivers: &[Receiver<Payload>], mut settle: ConfirmFn) {
    for payload in receivers.iter().cycle().map_while(|receiver| receiver.recv().ok()) {
        if flow.interface == Interface::Typed {
            black_box(serde_json::from_str::<Order<String>>(&payload.0).unwrap());
        }
        black_box(SequenceText::parse_number(&payload.0));
        settle(b"settled");
    }
}
