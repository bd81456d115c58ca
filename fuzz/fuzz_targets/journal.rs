//! Writes a store in the format of `docs/store-format.md`, with valid checksums around the input's
//! records, so that the input reaches the decoders. Then verifies, salvages, opens and drains the
//! store.

#![no_main]

use libfuzzer_sys::fuzz_target;
use nookmq::{AckMode, Broker, ConnectionFactory, QueueName, salvage_store, verify_store};
use std::fs;
use std::path::Path;

const SALT: u32 = 0x5a17_5a17;
const SEGMENT_BYTES: usize = 1024;
/// The definition of the queue `q`.
const QUEUE_META: &[u8] = b"\x01\x00\x00\x01q";
/// The metadata and payload of a message, without their optional fields.
const MESSAGE_META: &[u8] = b"\x00";
const PAYLOAD_START: &[u8] = b"\x00\x040123456789abcdef\x01\x00\x00\x00\x01q";

fuzz_target!(|input: &[u8]| {
    let temp = tempfile::tempdir().expect("failed to create a directory");
    let (store, salvaged) = (temp.path().join("store"), temp.path().join("salvaged"));
    write_store(&store, Input(input));
    let verified = verify_store(&store, |_| {})
        .expect("corruption must be reported, not returned as an error");
    let salvage_report =
        salvage_store(&store, &salvaged, |_| {}).expect("salvage_store must accept any store");
    assert_eq!(verified.entries, salvage_report.entries);
    let after = verify_store(&salvaged, |_| {}).expect("verify_store must accept a salvaged store");
    assert!(after.is_sound() && after.entries == salvage_report.entries);
    drain_store(&store);
});

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn read_byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn read_bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.read_byte() % 128).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }
}

fn compute_checksum(seed: u32, parts: &[&[u8]]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_le_bytes()
}

#[derive(Default)]
struct Log {
    frames: Vec<u8>,
    bodies: Vec<u8>,
    records: Vec<u8>,
    last_id: u8,
}

impl Log {
    /// Appends a put record. Every number is below 128, so each varint is one byte.
    fn append_put(&mut self, owner: u8, meta: &[u8], payload: &[u8]) {
        let (meta, payload) = (&meta[..meta.len().min(127)], &payload[..payload.len().min(127)]);
        self.last_id = (self.last_id + 1) % 128;
        self.records.extend([
            1,
            self.last_id,
            1,
            owner % 128,
            payload.len() as u8,
            meta.len() as u8,
        ]);
        self.records.extend(meta);
        self.append_body(payload);
    }

    fn append_body(&mut self, payload: &[u8]) {
        let seed = SALT ^ (self.frames.len() + 24 + self.bodies.len()) as u32;
        let len = (payload.len() as u32).to_le_bytes();
        self.bodies.extend([&compute_checksum(seed, &[&len, payload]), &len, payload].concat());
    }

    fn end_frame(&mut self, unsynced: u8) {
        let (bodies, records) =
            (std::mem::take(&mut self.bodies), std::mem::take(&mut self.records));
        if !records.is_empty() {
            let seed = SALT ^ self.frames.len() as u32;
            let sizes =
                records.len() as u128 | (bodies.len() as u128) << 32 | u128::from(unsynced) << 80;
            let sizes = sizes.to_le_bytes();
            let checksum = compute_checksum(seed, &[&sizes, &records]);
            self.frames
                .extend([&seed.to_le_bytes()[..], &checksum, &sizes, &bodies, &records].concat());
        }
    }
}

fn write_store(directory: &Path, mut input: Input<'_>) {
    let mut log = Log::default();
    log.append_put(0, QUEUE_META, &[]);
    log.end_frame(0);
    let is_closed = input.read_byte() % 2;
    while !input.0.is_empty() {
        match input.read_byte() % 9 {
            0 => log.append_put(input.read_byte(), input.read_bytes(), input.read_bytes()),
            1 => {
                let meta = [MESSAGE_META, input.read_bytes()].concat();
                log.append_put(1, &meta, &[PAYLOAD_START, input.read_bytes()].concat());
            }
            2 => log.append_put(1, b"\x00\x00\x04\x10", input.read_bytes()),
            3 => log.records.extend(input.read_bytes()),
            4 => log.append_body(input.read_bytes()),
            5 => log.end_frame(input.read_byte()),
            6 => {
                let payload = input.read_bytes();
                log.records.extend([6, 1, payload.len() as u8]);
                log.append_body(payload);
            }
            7 => {
                let position = [input.read_byte() | 0x80, input.read_byte() % 8];
                let (id, role) = (input.read_byte() % 128, input.read_byte() % 2);
                log.records.extend([7, 5, id, role, position[0], position[1], 24]);
            }
            _ => {
                let offset = log.frames.len().saturating_sub(1 + usize::from(input.read_byte()));
                log.frames[offset] ^= input.read_byte();
            }
        }
    }
    log.end_frame(0);

    let synced = log.frames.len() as u64 * u64::from(is_closed);
    log.frames.resize(log.frames.len().next_multiple_of(SEGMENT_BYTES), 0);
    fs::create_dir(directory).expect("failed to create a directory");
    for (start, segment) in (0..).step_by(SEGMENT_BYTES).zip(log.frames.chunks(SEGMENT_BYTES)) {
        fs::write(directory.join(format!("{start:016x}.journal")), segment)
            .expect("failed to write a store file");
    }
    let fields = [1, SALT.into(), 0, log.frames.len() as u64, 0, synced, 1, is_closed.into()];
    let (head, fields) = (b"nookmq\r\n\x02\x00\x00\x00", fields.map(u64::to_le_bytes).concat());
    let manifest = [&head[..], &compute_checksum(0, &[head, &fields]), &fields].concat();
    fs::write(directory.join("nookmq.manifest"), manifest).expect("failed to write a store file");
}

/// Opens and drains the store. Any call may fail, but none may panic or hang.
fn drain_store(directory: &Path) {
    let Ok(broker) = Broker::builder().segment_size(SEGMENT_BYTES as u64).open(directory) else {
        return;
    };
    let session = ConnectionFactory::new(&broker)
        .create_session(AckMode::Auto)
        .expect("failed to create a session");
    for queue in broker.stats().expect("the broker must be open").queues {
        if let QueueName::Queue(name) = &queue.name
            && let Ok(consumer) = session.create_consumer(name)
        {
            for _ in 0..queue.depth() {
                if let Ok(Some(delivery)) = consumer.try_receive() {
                    let _ = format!(
                        "{delivery:?} {:?}",
                        (delivery.expiration(), delivery.delivery_time())
                    );
                    delivery.properties().for_each(drop);
                }
            }
        }
    }
    broker.close().expect("an opened store must close");
}
