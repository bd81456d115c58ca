//! The durability of a drained pool's acknowledgements.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::simulated_disk::SimulatedDisk;
use crate::{AckMode, Broker, ConnectionFactory, Outcome, Queue, Result};

#[test]
fn acknowledgements_survive_power_loss_after_drain() -> Result<()> {
    let (disk, queue) = (SimulatedDisk::new(), Queue::new("jobs")?);
    let factory = ConnectionFactory::new(&Broker::builder().open_on_disk(Arc::new(disk.clone()))?);
    factory.create_session(AckMode::Auto)?.send(&queue, "job")?;
    let (done_sender, done_receiver) = mpsc::channel();
    let workers = factory.workers(&queue);
    let pool = workers.start(move |_| Ok(done_sender.send(()).map(|()| Outcome::Done)?))?;
    done_receiver.recv().unwrap();

    pool.drain(Duration::from_secs(60))?;

    for disk in Vec::from_iter((0..16).map(|seed| disk.clone_after_power_loss(seed))) {
        let broker = Broker::builder().open_on_disk(Arc::new(disk))?;
        assert_eq!(broker.queue_stats(&queue)?.depth(), 0);
    }
    Ok(())
}
