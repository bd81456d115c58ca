//! The server on a simulated disk whose syncs are blocked or fail.

#[allow(dead_code, reason = "the test target `server` uses the rest")]
#[path = "../../../tests/server/raw_client.rs"]
mod raw_client;

use std::sync::Arc;

use fe2o3_amqp_types::definitions::AmqpError;
use fe2o3_amqp_types::messaging::Header;
use raw_client::*;

use crate::amqp::protocol::conditions::decode_error;
use crate::store::SimulatedDisk;
use crate::{Broker, Error, Server};

/// More than the maximum number of event loops, so that every loop has a waiting connection.
const CONNECTION_COUNT: usize = 20;

fn start_server(disk: &SimulatedDisk) -> Server {
    let broker = Broker::builder().open_on_disk(Arc::new(disk.clone())).unwrap();
    Server::builder(&broker).listen("amqp://127.0.0.1:0").allow_anonymous().start().unwrap()
}

/// Sends a durable message, in a transaction if `is_transacted`. Returns the sender and the id of
/// the delivery that the sync confirms.
fn start_durable_send(client: &mut RawClient, is_transacted: bool) -> (RawLink, u32) {
    let sender = client.attach_sender("stored").unwrap();
    let payload = serde_amqp::to_vec(&Header { durable: true, ..Header::default() }).unwrap();
    if !is_transacted {
        let id = client.start_send(&sender, &payload, None);
        return (sender, id);
    }
    let coordinator = client.attach_coordinator();
    let transaction = client.declare_transaction(&coordinator).unwrap();
    client.start_send(&sender, &payload, Some(&transaction));
    (sender, client.start_discharge(&coordinator, &transaction, false))
}

#[test]
fn sends_and_commits_wait_for_shared_sync_without_blocking_other_traffic() {
    let disk = SimulatedDisk::new();
    let server = start_server(&disk);
    disk.set_syncs_blocked(true);
    let sends: Vec<_> = (0..CONNECTION_COUNT)
        .map(|index| {
            let mut client = RawClient::open_anonymous(server.url());
            let (sender, id) = start_durable_send(&mut client, index % 2 == 0);
            client.synchronize(&sender);
            (client, sender, id)
        })
        .collect();
    disk.wait_for_blocked_sync();

    let mut other = RawClient::open_anonymous(server.url());
    let sender = other.attach_sender("transient").unwrap();
    other.send_text(&sender, "a").unwrap();
    let [transient, stored] =
        ["transient", "stored"].map(|name| other.attach_receiver(name).unwrap());
    let counts = [other.drain_link(&transient).len(), other.drain_link(&stored).len()];
    let mut confirmed_count = 0;
    let sends: Vec<_> = (sends.into_iter())
        .map(|(mut client, sender, id)| {
            client.synchronize(&sender);
            confirmed_count += usize::from(client.has_outcome(id));
            (client, id)
        })
        .collect();
    let previous_sync_count = disk.sync_count();
    // Unblocked before the assertions, or a failure could not shut the server down.
    disk.set_syncs_blocked(false);
    assert_eq!((counts, confirmed_count), ([1, 0], 0));

    for (mut client, id) in sends {
        assert_eq!(client.wait_for_outcome(id), Ok(ACCEPTED));
    }
    let sync_count = (disk.sync_count() - previous_sync_count) as usize;
    assert!(sync_count < CONNECTION_COUNT / 2, "{sync_count} syncs");
    assert_eq!(other.drain_link(&stored).len(), CONNECTION_COUNT);
}

#[test]
fn failed_sync_reports_unknown_outcome() {
    for is_transacted in [false, true] {
        let disk = SimulatedDisk::new();
        let server = start_server(&disk);
        let mut client = RawClient::open_container(server.url(), "test", &[EXTENSIONS]).unwrap();
        disk.set_syncs_blocked(true);
        let (sender, id) = start_durable_send(&mut client, is_transacted);
        client.synchronize(&sender);
        disk.wait_for_blocked_sync();
        disk.inject_power_loss_at(disk.operation_count());
        disk.set_syncs_blocked(false);
        let error = assert_condition(client.wait_for_outcome(id), AmqpError::InternalError);
        assert!(matches!(decode_error(&error), Some(Error::OutcomeUnknown(_))), "{error:?}");
    }
}
