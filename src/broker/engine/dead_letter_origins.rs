//! Charging dead letters to the queues that they came from.
//!
//! A queue whose messages keep failing therefore fills its own limit, not the whole broker.

use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::Engine;
use super::batch::PendingEnqueue;
use crate::broker::capacity::{CapacityCharge, ResourceUsage};
use crate::broker::queue::QueueShared;
use crate::names::Destination;

/// The queues that have dead letters, which refer to them by index.
#[derive(Default)]
pub(super) struct DeadLetterOrigins {
    /// Each queue, with the bytes that are charged to it.
    queues: Slab<(Arc<QueueShared>, u64)>,
    index_by_queue_id: HashMap<u64, usize>,
}

impl Engine {
    pub(super) fn charge_dead_letter(&self, enqueue: &mut PendingEnqueue) {
        let entry = &mut enqueue.entry;
        if let Some(origin) =
            enqueue.move_options.as_ref().and_then(|options| options.dead_letter_origin.as_ref())
        {
            let bytes =
                if entry.store_id.is_some() { enqueue.overhead_bytes } else { entry.charge.bytes };
            entry.charge.set_origin_index(self.charge_origin(
                origin,
                &enqueue.queue.destination,
                bytes,
            ));
        }
    }

    /// Charges `bytes` in `dead_letter_queue` to `origin`, which stays registered until they are
    /// released. Returns the origin's index.
    pub(super) fn charge_origin(
        &self,
        origin: &Arc<QueueShared>,
        dead_letter_queue: &Destination,
        bytes: u32,
    ) -> u32 {
        let mut state = origin.state.lock();
        state.dead_letter_bytes += u64::from(bytes);
        state.dead_letter_queue = Some(dead_letter_queue.clone());
        origin.overcommit_capacity(CapacityCharge {
            usage: ResourceUsage::new(0, bytes.into()),
            budget_bytes: 0,
        });
        drop(state);
        let DeadLetterOrigins { queues, index_by_queue_id } = &mut *self.dead_letter_origins.lock();
        let index = *index_by_queue_id
            .entry(origin.id)
            .or_insert_with(|| queues.insert((origin.clone(), 0)));
        queues[index].1 += u64::from(bytes);
        index as u32
    }

    #[cold]
    pub(super) fn release_origin(self: &Arc<Self>, index: u32, bytes: u64) {
        let mut origins = self.dead_letter_origins.lock();
        let (origin, charged_bytes) = &mut origins.queues[index as usize];
        let origin = origin.clone();
        *charged_bytes -= bytes;
        if *charged_bytes == 0 {
            origins.queues.remove(index as usize);
            origins.index_by_queue_id.remove(&origin.id);
        }
        drop(origins);
        self.update_queue(&origin, |state| {
            state.dead_letter_bytes -= bytes;
            state.released_capacity.usage.bytes += bytes;
            if state.dead_letter_bytes == 0 {
                state.dead_letter_queue = None;
                if origin.is_last_value_queue() && self.check_open().is_ok() {
                    self.update_records(&origin, |records, frame| records.clear_dead_values(frame));
                }
            }
        });
    }
}
