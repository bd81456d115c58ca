//! Sends arbitrary frames from two clients to a server. Each client starts with a session, links
//! and a transaction, and its frames are valid unless the input corrupts them, so that the input
//! reaches the engine.

#![no_main]

mod client;
#[path = "../common/mod.rs"]
mod common;
mod input;

use std::time::Duration;

use client::Client;
use common::run_until_idle;
use input::{ADDRESSES, Control, Input, Operation};
use libfuzzer_sys::fuzz_target;
use nookmq::{Broker, Limits, ManualClock, Policy, Server, ServerLimits};

fuzz_target!(|input: Input<'_>| {
    let clock = ManualClock::new();
    // Short inputs reach these limits.
    let broker = Broker::builder()
        .clock(&clock)
        .accept_persistent(true)
        .limits(Limits::new().message_size(4096))
        .policy(ADDRESSES[0], Policy::new().max_messages(3))
        .policy(ADDRESSES[1], Policy::new().max_deliveries(2).park_units(true))
        .in_memory()
        .expect("the broker's settings are valid");
    let limits = ServerLimits::new().sessions(2).links(8).transactions(3).frame_size(1024);
    let builder = Server::builder(&broker).allow_anonymous().limits(limits);
    let server = &mut builder.start_simulation().expect("the server's settings are valid");

    let mut clients: [Option<Client>; 2] = [None, None];
    for (index, operation) in &input.operations {
        let index = usize::from(*index);
        if clients[index].as_ref().is_some_and(|client| server.is_closed(client.key)) {
            clients[index] = None;
        }
        let client =
            clients[index].get_or_insert_with(|| Client::connect(server, &input.options[index]));
        match operation {
            Operation::Frame(frame) => client.write_frame(server, frame, None),
            Operation::PipelinedFrames(frames) => {
                for frame in frames {
                    client.write_frame(server, frame, None);
                }
            }
            Operation::UnprocessedFrame(frame) => {
                client.write_frame(server, frame, None);
                continue;
            }
            Operation::CorruptFrame(frame, mutation) => {
                client.write_frame(server, frame, Some(*mutation))
            }
            Operation::Control(control) => match control {
                Control::AdvanceSeconds(seconds) => {
                    clock.advance(Duration::from_secs((*seconds).into()));
                    server.advance_time(Duration::from_secs((*seconds).into()));
                }
                Control::DropSocket => server.drop_socket(client.key),
                Control::ShutDown => server.request_shutdown(client.key),
                Control::WriteBytes(bytes) => server.write_input(client.key, bytes),
            },
        }
        run_until_idle(server);
        for client in clients.iter_mut().flatten() {
            client.read_frames(server);
        }
    }

    for client in clients.iter_mut().flatten() {
        server.drop_socket(client.key);
        run_until_idle(server);
        client.read_frames(server);
        assert!(server.is_closed(client.key), "a connection is open without its socket");
    }
    assert_resources_released(&broker);
});

/// Checks that the closed connections have left only messages and durable subscriptions.
fn assert_resources_released(broker: &Broker) {
    for queue in broker.stats().expect("the broker must be open").queues {
        let usage = (queue.in_flight, queue.consumers, queue.waiting_senders);
        assert!(usage == (0, 0, 0) && !queue.destination.is_temporary(), "{queue:?}");
        broker.purge(queue.name).expect("failed to purge a queue");
    }
    for queue in broker.stats().expect("the broker must be open").queues {
        assert_eq!((queue.depth(), queue.bytes), (0, 0), "{queue:?}");
    }
}
