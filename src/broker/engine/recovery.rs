//! Rebuilding an engine from its store.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::clock_steps::RecoveredSchedule;
use super::log_commit::SyncWaker;
use super::{Engine, EngineGuard, QueueLease};
use crate::broker::capacity::{CapacityCharge, get_overhead_bytes};
use crate::broker::dispatch::{
    Backlog, DeliverySchedule, Entry, EntryCharge, EntryPosition, EvictionReason, LastValueState,
    OrderingKeys, SortKey, UnitInsertPosition, estimate_constraint_bytes,
};
use crate::broker::persistence::{
    CONSUMED_COUNT, Journal, MessageSummary, QueueStateRecord, Record, decode_stored_message,
    read_record,
};
use crate::broker::queue::QueueShared;
use crate::broker::routing::SubscriptionDefinition;
use crate::error::{Error, Result, StoreError};
use crate::message::{ContentRef, codec};
use crate::names::{Destination, DestinationKind, QueueName};
use crate::settings::{BrokerSettings, DEFAULT_DEAD_LETTER_QUEUE};
use crate::store::{DeliveryState, Disk, EntryId, RecoveredEntry, Store, StoreOptions};
use crate::util::sync::thread;
use crate::util::varint::ByteReader;

/// A dropped broker that served tasks closes in the background, so a locked store may soon be free.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(5);

impl EngineGuard {
    pub(crate) fn open_store(settings: BrokerSettings, disk: Arc<dyn Disk>) -> Result<Self> {
        let engine = Engine::new(settings, true)?;
        let mut recovery = Recovery {
            engine: &engine,
            queues: Vec::new(),
            index_by_owner: HashMap::default(),
            last_owner: None,
            obsolete_ids: Vec::new(),
            deferred_records: Vec::new(),
            origins: HashMap::default(),
            redriven_value_ids: HashSet::default(),
            schedules: Vec::new(),
            clock_offset_millis: engine.get_clock_offset(),
            now_millis: engine.clock.get_unix_millis(),
        };
        // Closed before the leases are dropped, so that no queue removes its records.
        let store = recovery.open_store(&disk).inspect_err(|_| engine.stop_serving())?;
        recovery.start_journal(store);
        Ok(Self(engine))
    }
}

struct Recovery<'a> {
    engine: &'a Arc<Engine>,
    /// Each queue, with the charge of its messages.
    queues: Vec<(QueueLease, CapacityCharge)>,
    index_by_owner: HashMap<u64, usize>,
    /// The latest lookup in `index_by_owner`.
    last_owner: Option<(u64, usize)>,
    obsolete_ids: Vec<EntryId>,
    deferred_records: Vec<DeferredRecord>,
    /// The origins of dead letters, by their encoded names.
    origins: HashMap<Box<[u8]>, Option<QueueLease>>,
    /// The redriven messages that have a last-value key.
    redriven_value_ids: HashSet<NonZeroU64>,
    schedules: Vec<RecoveredSchedule>,
    clock_offset_millis: i128,
    now_millis: u64,
}

/// A record of a last-value queue that is restored once the store is open. Either it is a message
/// that was stored under another policy, whose key must be read from its body, or it follows one.
struct DeferredRecord {
    id: EntryId,
    owner: u64,
    metadata: Box<[u8]>,
    delivery_state: DeliveryState,
}

impl Recovery<'_> {
    fn open_store(&mut self, disk: &Arc<dyn Disk>) -> Result<Store> {
        let settings = &self.engine.settings;
        let options = StoreOptions {
            segment_bytes: settings.segment_size.unwrap_or(StoreOptions::default().segment_bytes),
            disk_limit: settings.disk_limit,
        };
        let start = Instant::now();
        let mut restore_result = Ok(());
        let open_result = loop {
            let result = Store::open(disk.clone(), options, |entry| {
                if restore_result.is_ok()
                    && let Err(error) = self.restore_entry(&entry)
                {
                    restore_result = Err(error);
                }
            });
            if !matches!(result, Err(StoreError::Locked { .. })) || start.elapsed() >= LOCK_TIMEOUT
            {
                break result;
            }
            thread::sleep(LOCK_RETRY_INTERVAL);
        };
        restore_result?;
        let store = open_result?;
        self.restore_deferred_records(&store)?;
        Ok(store)
    }

    #[inline]
    fn restore_entry(&mut self, entry: &RecoveredEntry<'_>) -> Result<()> {
        let create_error = || Error::UnreadableRecord(entry.id.get());
        match read_record(entry.meta, entry.owner).ok_or_else(create_error)? {
            Record::Message(_) if entry.delivery_state.delivery_count == CONSUMED_COUNT => {
                self.obsolete_ids.push(entry.id)
            }
            Record::Message(ref mut summary) => {
                let index = self.get_queue_index(entry.owner)?;
                let queue = &self.queues[index].0;
                summary.apply_last_value(&queue.policy);
                if queue.is_last_value_queue()
                    && (summary.keys.last_value.is_none() || !self.deferred_records.is_empty())
                {
                    self.defer_record(entry);
                } else {
                    self.restore_message(index, entry.id, entry.delivery_state, summary);
                }
            }
            Record::Queue(name) => {
                let queue = self.engine.lease_queue(&name).map_err(|_| create_error())?;
                self.define_queue(queue, entry.id);
            }
            Record::Subscription(record) => {
                let definition = SubscriptionDefinition::from_record(&record);
                let name = QueueName::Durable(record.name);
                let queue = self.engine.get_or_create_queue(name, record.topic)?;
                self.engine.subscriptions.lock().insert_subscription(queue.clone(), definition);
                self.define_queue(queue, entry.id);
            }
            Record::QueueState(QueueStateRecord::Superseded { .. })
                if !self.deferred_records.is_empty() =>
            {
                self.defer_record(entry);
            }
            Record::QueueState(record) => self.restore_queue_state(entry.id, entry.owner, record),
        }
        Ok(())
    }

    fn defer_record(&mut self, entry: &RecoveredEntry<'_>) {
        self.deferred_records.push(DeferredRecord {
            id: entry.id,
            owner: entry.owner,
            metadata: entry.meta.into(),
            delivery_state: entry.delivery_state,
        });
    }

    fn restore_queue_state(&mut self, id: EntryId, owner: u64, record: QueueStateRecord<'_>) {
        let Some((queue, _)) = self.index_by_owner.get(&owner).map(|index| &self.queues[*index])
        else {
            return self.obsolete_ids.push(id);
        };
        let backlog = &mut queue.state.lock().backlog;
        let obsolete_id =
            self.engine.duplicate_key_budget.track_update(queue, |records| match record {
                QueueStateRecord::DuplicateKey { key, inserted_at_millis } => {
                    let millis = inserted_at_millis.unwrap_or(self.now_millis);
                    records.duplicate_keys.insert(
                        key,
                        millis,
                        Some(id),
                        queue.policy.duplicate_window,
                    )
                }
                QueueStateRecord::ParkedUnit(unit) => {
                    backlog.park_unit(unit);
                    records.parked_unit_ids.insert(unit.to_owned(), id)
                }
                QueueStateRecord::Paused => {
                    backlog.is_paused = true;
                    records.paused_id.replace(id)
                }
                QueueStateRecord::Superseded { key, store_id } => {
                    if let Some((position, waiting_id)) = find_waiting_value(backlog, key)
                        && waiting_id == store_id
                    {
                        backlog.evict_entry(position, EvictionReason::Superseded);
                    } else if backlog.evicted.iter().rev().any(|evicted| {
                        evicted.reason == EvictionReason::DeliveriesExhausted
                            && evicted.entry.store_id == Some(store_id)
                    }) {
                        // The message becomes a dead letter, which must not count as the latest value.
                        return records.superseded_ids.insert(store_id, id);
                    }
                    Some(id)
                }
                QueueStateRecord::DeadValue { key, sequence } => records
                    .dead_values
                    .insert(key.to_owned(), (sequence, Some(id)))
                    .and_then(|(_, id)| id),
            });
        self.obsolete_ids.extend(obsolete_id);
    }

    fn define_queue(&mut self, queue: QueueLease, id: EntryId) {
        // Only a salvaged store defines a name twice. The later definition wins.
        self.obsolete_ids.extend(queue.records.lock().definition_id.replace(id));
        self.index_by_owner.insert(id.get(), self.queues.len());
        self.queues.push((queue, CapacityCharge::default()));
    }

    #[inline]
    fn get_queue_index(&mut self, owner: u64) -> Result<usize> {
        if let Some((last_owner, index)) = self.last_owner
            && last_owner == owner
        {
            return Ok(index);
        }
        if !self.index_by_owner.contains_key(&owner) {
            // A salvage has lost the queue's definition, so its messages go to `DLQ`.
            let orphan_queue = QueueName::Queue(Destination::new_unchecked(
                DestinationKind::Queue,
                DEFAULT_DEAD_LETTER_QUEUE,
            ));
            self.index_by_owner.insert(owner, self.queues.len());
            self.queues.push((self.engine.lease_queue(&orphan_queue)?, CapacityCharge::default()));
        }
        Ok(self.last_owner.insert((owner, self.index_by_owner[&owner])).1)
    }

    fn restore_deferred_records(&mut self, store: &Store) -> Result<()> {
        for message in std::mem::take(&mut self.deferred_records) {
            let mut summary = match read_record(&message.metadata, message.owner) {
                Some(Record::Message(summary)) => summary,
                Some(Record::QueueState(record)) => {
                    self.restore_queue_state(message.id, message.owner, record);
                    continue;
                }
                _ => return Err(Error::UnreadableRecord(message.id.get())),
            };
            let index = self.get_queue_index(message.owner)?;
            let queue = &self.queues[index].0;
            summary.apply_last_value(&queue.policy);
            if summary.keys.last_value.is_none() {
                summary.keys.last_value =
                    read_last_value(store, message.id, queue)?.map(Into::into);
            }
            self.restore_message(index, message.id, message.delivery_state, &summary);
        }
        Ok(())
    }

    /// The queue's effects are not applied until the journal exists.
    #[inline]
    fn restore_message(
        &mut self,
        queue_index: usize,
        id: EntryId,
        delivery_state: DeliveryState,
        summary: &MessageSummary<'_>,
    ) {
        let (queue, total_charge) = &mut self.queues[queue_index];
        let DeliveryState { delivery_count, retry_at_millis, retry_delay_millis } = delivery_state;
        let is_retry = retry_at_millis > self.now_millis;
        // No wait exceeds its original length, however far the clock has been set back.
        let deadline = if is_retry {
            Some((retry_at_millis, (retry_delay_millis > 0).then_some(retry_delay_millis)))
        } else {
            (summary.delayed_until > self.now_millis && delivery_count == 0)
                .then_some((summary.delayed_until, summary.delay_millis))
        };
        let deadline = deadline.map(|(at_millis, max_millis)| {
            let remaining_millis =
                (at_millis - self.now_millis).min(max_millis.unwrap_or(u64::MAX));
            (at_millis, self.engine.clock.get_deadline_after(remaining_millis))
        });
        // A crash ended its last delivery, or `max_deliveries` has been lowered.
        let is_exhausted = queue.policy.is_last_delivery(delivery_count);
        let has_elapsed_delay = summary.delayed_until != 0 && (is_retry || deadline.is_none());
        let schedule = match deadline {
            Some((_, nanos)) if is_retry => Some(DeliverySchedule::Retry(nanos)),
            Some((_, nanos)) => Some(DeliverySchedule::Delay(nanos)),
            // Any schedule gives the entry a position by which it can be addressed.
            None => (is_exhausted || has_elapsed_delay).then_some(DeliverySchedule::Retry(0)),
        };
        let is_scheduled = deadline.is_some() || has_elapsed_delay;
        let constraint_bytes =
            estimate_constraint_bytes(&summary.keys, is_scheduled, summary.expires_at != 0);
        let mut charge = EntryCharge::new(get_overhead_bytes(true, constraint_bytes), false);
        *total_charge += CapacityCharge::new(1, charge.bytes.into());
        if let Some((encoded_name, sequence)) = summary.origin {
            if !self.origins.contains_key(encoded_name) {
                let name = codec::read_queue_name(&mut ByteReader(encoded_name));
                self.origins.insert(
                    encoded_name.into(),
                    name.and_then(|name| self.engine.lease_queue(&name).ok()),
                );
            }
            if let Some(origin) = &self.origins[encoded_name] {
                // A redrive must find the origin's later messages behind this one.
                origin.state.lock().backlog.raise_next_sequence(sequence + 1);
                charge.set_origin_index(self.engine.charge_origin(
                    origin,
                    &queue.destination,
                    charge.bytes,
                ));
            }
        }
        let entry = Entry {
            sort_key: SortKey::new(summary.priority, 0),
            content: ContentRef::default(),
            store_id: NonZeroU64::new(id.get()),
            expires_at: summary.expires_at,
            size: summary.size,
            delivery_count,
            charge,
        };
        let state = &mut *queue.state.lock();
        let reservation = (summary.keys.unit.zip(summary.unit_sequence)).map(|(unit, sequence)| {
            state.backlog.reserve_unit_position(unit, UnitInsertPosition::At(sequence))
        });
        let mut yields_to_present_value = summary.is_redrive;
        if let Some(key) = &summary.keys.last_value {
            // A tool without the policy may have redriven several values, the latest of them last.
            if summary.is_redrive {
                self.redriven_value_ids.extend(entry.store_id);
                yields_to_present_value = find_waiting_value(&state.backlog, key)
                    .is_none_or(|(_, store_id)| !self.redriven_value_ids.contains(&store_id));
            }
            self.obsolete_ids
                .extend(queue.records.lock().dead_values.remove(&**key).and_then(|(_, id)| id));
        }
        let Some(position) =
            state.push_entry(entry, &summary.keys, reservation, schedule, yields_to_present_value)
        else {
            return;
        };
        if has_elapsed_delay {
            state.backlog.record_elapsed_delay(position, summary.delayed_until);
        }
        if is_exhausted {
            state.backlog.evict_entry(position, EvictionReason::DeliveriesExhausted);
        } else if let Some((deliver_at_millis, deliver_at_nanos)) = deadline {
            self.schedules.push(RecoveredSchedule {
                queue: Arc::downgrade(queue),
                position,
                deliver_at_millis,
                deliver_at_nanos,
            });
        }
    }

    fn start_journal(self, store: Store) {
        let engine = self.engine;
        let sync_waker = Arc::new(SyncWaker(Arc::downgrade(engine))).into();
        let journal =
            Journal::new(store, engine.settings.cache_size, engine.clock.clone(), sync_waker);
        let journal = engine.journal.get_or_init(|| journal);
        for (queue, charge) in &self.queues {
            queue.overcommit_capacity(*charge);
        }
        engine.reclaim_credit_if_overcommitted();
        for (queue, _) in &self.queues {
            while !engine.handle_queue_timer(queue) {}
        }
        // After the evictions, because a record of supersession must outlast its message.
        if !self.obsolete_ids.is_empty() {
            // A stopped store reports its error on its next use.
            _ = journal.append_without_sync(|frame| {
                for id in self.obsolete_ids {
                    frame.remove_entry(id);
                }
            });
        }
        engine.process_deferred_moves();
        engine.evict_excess_duplicate_keys();
        engine.watch_clock_steps(self.schedules, self.clock_offset_millis);
    }
}

/// Returns the position and the store id of the waiting message that has the last-value `key`.
fn find_waiting_value(backlog: &Backlog, key: &str) -> Option<(EntryPosition, NonZeroU64)> {
    let LastValueState::Waiting(position) = backlog.find_last_value(key)? else { return None };
    Some((position, backlog.peek_entry(position)?.store_id?))
}

/// Returns `None` for a corrupt body, which the receive that dequeues it reports.
fn read_last_value(store: &Store, id: EntryId, queue: &QueueShared) -> Result<Option<String>> {
    let decode_key = |payload: &[u8], annotation: &[u8]| {
        let message = decode_stored_message(payload, annotation, &queue.destination)?;
        Some(OrderingKeys::from_message(&message, &queue.policy).last_value?.into_owned())
    };
    match store.read_payload(id, decode_key) {
        Err(StoreError::DamagedBody { .. }) => Ok(None),
        result => Ok(result?.flatten()),
    }
}
