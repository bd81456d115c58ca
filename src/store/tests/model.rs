//! A reference model of the contents that a store may have after a crash, and shared helpers.

use crate::error::StoreError;
use crate::store::log::maintenance;
use crate::store::{
    DeliveryState, EntryId, FrameBuilder, LogPosition, RecoveredEntry, SimulatedDisk, Store,
    StoreOptions,
};
use crossbeam_channel::{Receiver, Sender};
use fastrand::Rng;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Wake, Waker};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct ModelStoreEntry {
    pub(super) owner: u64,
    pub(super) meta: Vec<u8>,
    pub(super) payload: Vec<u8>,
    pub(super) annotation: Vec<u8>,
    pub(super) delivery_state: DeliveryState,
}

pub(super) type StoreContents = BTreeMap<EntryId, ModelStoreEntry>;

pub(super) const TINY_SEGMENTS: StoreOptions =
    StoreOptions { segment_bytes: 512, disk_limit: None };

/// Opens a store without a maintenance thread, and does not read its payloads.
pub(super) fn open_without_payloads(
    disk: &SimulatedDisk,
    options: StoreOptions,
) -> Result<(Store, StoreContents), StoreError> {
    let mut contents = StoreContents::new();
    let store = Store::open_without_maintenance(Arc::new(disk.clone()), options, |entry| {
        assert!(
            contents.last_key_value().is_none_or(|(&last, _)| last < entry.id),
            "entry ids must ascend, got {:?}",
            entry.id
        );
        let RecoveredEntry { owner, delivery_state, .. } = entry;
        contents.insert(
            entry.id,
            ModelStoreEntry {
                owner,
                meta: entry.meta.to_vec(),
                delivery_state,
                ..Default::default()
            },
        );
    })?;
    Ok((store, contents))
}

/// Opens a store without a maintenance thread, and reads all payloads.
pub(super) fn open_store(
    disk: &SimulatedDisk,
    options: StoreOptions,
) -> Result<(Store, StoreContents), StoreError> {
    let (store, mut contents) = open_without_payloads(disk, options)?;
    for (&id, entry) in &mut contents {
        (entry.payload, entry.annotation) =
            read_bodies(&store, id)?.expect("a recovered entry must be live");
    }
    Ok((store, contents))
}

/// An entry's payload and annotation.
type EntryBodies = (Vec<u8>, Vec<u8>);

pub(super) fn read_bodies(store: &Store, id: EntryId) -> Result<Option<EntryBodies>, StoreError> {
    store.read_payload(id, |payload, annotation| (payload.to_vec(), annotation.to_vec()))
}

/// Opens the store, reads all entries and closes the store.
pub(super) fn read_contents(disk: &SimulatedDisk, options: StoreOptions) -> StoreContents {
    open_store(disk, options).unwrap().1
}

/// Runs maintenance jobs until none remains.
pub(super) fn run_maintenance(store: &Store) {
    assert!(
        (0..100_000).any(|_| !maintenance::run_next_job(&store.log)),
        "maintenance did not finish within 100000 jobs"
    );
}

/// The contents after each frame. Recovery must return one of them, and none that is older than
/// the last confirmed frame.
#[derive(Clone)]
pub(super) struct StoreModel {
    history: Vec<StoreContents>,
    written_index: usize,
    synced_index: usize,
}

impl StoreModel {
    pub(super) fn new() -> Self {
        Self { history: vec![StoreContents::new()], written_index: 0, synced_index: 0 }
    }

    pub(super) fn get_latest_contents(&self) -> &StoreContents {
        &self.history[self.history.len() - 1]
    }

    pub(super) fn allows_after_power_loss(&self, recovered: &StoreContents) -> bool {
        self.history[self.synced_index..].contains(recovered)
    }

    pub(super) fn allows_after_process_crash(&self, recovered: &StoreContents) -> bool {
        self.history[self.written_index..].contains(recovered)
    }

    /// The contents that opening returns are durable.
    pub(super) fn restart_from(&mut self, recovered: StoreContents) {
        *self = Self { history: vec![recovered], written_index: 0, synced_index: 0 };
    }

    /// Opens the store, makes `call_count` random calls or stops at an error, and simulates a crash.
    pub(super) fn run_workload(
        &mut self,
        disk: &SimulatedDisk,
        seed: u64,
        call_count: usize,
    ) -> Result<(), StoreError> {
        let mut rng = Rng::with_seed(seed);
        let mut store = self.reopen(disk)?;
        let result =
            (0..call_count).try_for_each(|_| self.run_random_call(disk, &mut store, &mut rng));
        store.simulate_crash();
        result
    }

    fn reopen(&mut self, disk: &SimulatedDisk) -> Result<Store, StoreError> {
        let (store, recovered) = open_store(disk, TINY_SEGMENTS)?;
        assert!(
            self.allows_after_process_crash(&recovered),
            "the model does not allow {recovered:?} after a process crash"
        );
        self.restart_from(recovered);
        Ok(store)
    }

    fn run_random_call(
        &mut self,
        disk: &SimulatedDisk,
        store: &mut Store,
        rng: &mut Rng,
    ) -> Result<(), StoreError> {
        let latest = self.history.len() - 1;
        match rng.u8(..42) {
            0..18 => drop(self.append_random_frame(store, rng)?),
            18..23 => {
                store.write_up_to(store.end_position())?;
                self.written_index = latest;
            }
            23..29 => {
                store.sync_up_to(store.end_position())?;
                self.written_index = latest;
                self.synced_index = latest;
            }
            29..36 => drop(maintenance::run_next_job(&store.log)),
            36..38 => {
                if let Some((&id, entry)) = rng.choice(self.get_latest_contents()) {
                    assert_entry_is_readable(store, id, entry)?;
                }
            }
            40 => {
                let (_guard, snapshot) =
                    (store.retain_removed_entries(), self.get_latest_contents().clone());
                self.append_random_frame(store, rng)?;
                maintenance::run_next_job(&store.log);
                for (&id, entry) in &snapshot {
                    assert_eq!(read_bodies(store, id)?.unwrap().0, entry.payload);
                }
            }
            41 => maintenance::handle_tick(&store.log, &mut store.synced_position().0),
            38 => {
                store.simulate_crash();
                *store = self.reopen(disk)?;
            }
            _ => {
                store.close()?;
                self.written_index = latest;
                self.synced_index = latest;
                *store = self.reopen(disk)?;
            }
        }
        Ok(())
    }

    /// Appends a frame with 1 to 4 random changes.
    pub(super) fn append_random_frame(
        &mut self,
        store: &Store,
        rng: &mut Rng,
    ) -> Result<LogPosition, StoreError> {
        let mut next = self.get_latest_contents().clone();
        let (position, ()) = store.append_frame(|frame| {
            for _ in 0..rng.usize(1..5) {
                apply_random_change(frame, &mut next, rng);
            }
        })?;
        self.history.push(next);
        Ok(position)
    }
}

fn assert_entry_is_readable(
    store: &Store,
    id: EntryId,
    entry: &ModelStoreEntry,
) -> Result<(), StoreError> {
    assert_eq!(read_bodies(store, id)?, Some((entry.payload.clone(), entry.annotation.clone())));
    Ok(())
}

/// Applies a put, a delivery state, an annotation, a move or a removal to `frame` and `contents`.
fn apply_random_change(frame: &mut FrameBuilder<'_>, contents: &mut StoreContents, rng: &mut Rng) {
    let random_id = rng.choice(contents.keys()).copied();
    // The oldest entry is never removed, so that compaction has an entry to copy.
    let is_oldest = random_id.as_ref() == contents.keys().next();
    match (random_id, rng.usize(..10 + contents.len())) {
        (Some(id), 3..5) => {
            let delivery_state = DeliveryState {
                delivery_count: [1, 2, 255, u32::MAX][rng.usize(..4)],
                retry_at_millis: [0, rng.u64(..)][rng.usize(..2)],
                retry_delay_millis: [0, rng.u64(..)][rng.usize(..2)],
            };
            frame.set_delivery_state(id, delivery_state);
            contents.entry(id).and_modify(|entry| entry.delivery_state = delivery_state);
        }
        (Some(id), 5..7) => {
            let annotation = generate_bytes(rng, 40);
            frame.set_annotation(id, &annotation);
            contents.entry(id).and_modify(|entry| entry.annotation = annotation);
        }
        (Some(id), 7..10) if !is_oldest => {
            let (owner, meta) = (rng.u64(..300), generate_bytes(rng, 6));
            let moved_id = frame.move_entry(id, owner, &meta).unwrap();
            frame.remove_entry(id);
            let payload = contents.remove(&id).unwrap().payload;
            contents.insert(
                moved_id,
                ModelStoreEntry { owner, meta, payload, ..ModelStoreEntry::default() },
            );
        }
        (Some(id), 10..) if !is_oldest => {
            frame.remove_entry(id);
            contents.remove(&id);
        }
        _ => {
            let owners: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.u64(..300)).collect();
            let meta = generate_bytes(rng, 6);
            let max_len = if rng.u8(..20) == 0 { 1200 } else { 60 };
            let payload = generate_bytes(rng, max_len);
            let first_id = frame.put_entries(&owners, &meta, |buffer| buffer.extend(&payload));
            for (id, owner) in (first_id.get()..).zip(owners) {
                let (meta, payload) = (meta.clone(), payload.clone());
                let entry = ModelStoreEntry { owner, meta, payload, ..ModelStoreEntry::default() };
                contents.insert(EntryId::from_nonzero(id), entry);
            }
        }
    }
}

fn generate_bytes(rng: &mut Rng, max_len: usize) -> Vec<u8> {
    (0..rng.usize(..=max_len)).map(|_| rng.u8(..)).collect()
}

/// Appends one entry.
pub(super) fn put_entry(store: &Store, payload: &[u8]) -> EntryId {
    store
        .append_frame(|frame| frame.put_entries(&[7], b"meta", |buffer| buffer.extend(payload)))
        .unwrap()
        .1
}

/// Appends one entry and waits until it is durable.
pub(super) fn put_and_sync(store: &Store, payload: &[u8]) -> EntryId {
    let id = put_entry(store, payload);
    store.sync_up_to(store.end_position()).unwrap();
    id
}

/// Moves an entry to `owner` in one frame, and returns its new id.
pub(super) fn move_entry(store: &Store, id: EntryId, owner: u64) -> EntryId {
    let build = |frame: &mut FrameBuilder<'_>| {
        frame.remove_entry(id);
        frame.move_entry(id, owner, b"meta").expect("the source must be live")
    };
    store.append_frame(build).unwrap().1
}

pub(super) fn remove_entry(store: &Store, id: EntryId) {
    store.append_frame(|frame| frame.remove_entry(id)).unwrap();
}

/// Returns the payloads in `contents` as text.
pub(super) fn get_payload_texts(contents: &StoreContents) -> Vec<&str> {
    contents.values().map(|entry| std::str::from_utf8(&entry.payload).unwrap()).collect()
}

/// Creates a waker that sends to the returned channel.
pub(super) fn create_channel_waker() -> (Waker, Receiver<()>) {
    struct ChannelSignal(Sender<()>);
    impl Wake for ChannelSignal {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (sender, receiver) = crossbeam_channel::unbounded();
    (Arc::new(ChannelSignal(sender)).into(), receiver)
}
