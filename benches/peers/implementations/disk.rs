//! The durable peers: a queue table in SQLite, and a raw write and sync.

use crate::common::isolation::create_temp_directory;
use crate::common::measurements::{Measurements, Stopwatch};
use crate::common::sequence::{BODY_BYTES, SequenceText};
use crate::workloads::{COMMIT_BATCH_SIZE, Channel, Receiver, Sender};
use rusqlite::Connection;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::Mutex;

/// Uses one connection behind a mutex, which is faster than a connection per thread contending for
/// the file lock.
pub struct Sqlite {
    connection: Mutex<Connection>,
    transacted: bool,
}

impl Sqlite {
    pub fn open(directory: &Path, transacted: bool) -> Self {
        let connection = Connection::open(directory.join("queue.db")).unwrap();
        let setup_sql =
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
            CREATE TABLE IF NOT EXISTS queue (id INTEGER PRIMARY KEY, body TEXT, colour TEXT)";
        connection.execute_batch(setup_sql).unwrap();
        Self { connection: Mutex::new(connection), transacted }
    }
}

impl Channel for Sqlite {
    fn create_sender(&self) -> impl Sender {
        self
    }

    fn create_receiver(&self) -> impl Receiver {
        Reader { queue: self, rows: VecDeque::new(), last_received_id: 0 }
    }
}

impl Sender for &Sqlite {
    fn send(&mut self, text: &str) {
        let connection = self.connection.lock().unwrap();
        if self.transacted && connection.is_autocommit() {
            connection.execute_batch("BEGIN").unwrap();
        }
        let mut insert =
            connection.prepare_cached("INSERT INTO queue (body, colour) VALUES (?, ?)").unwrap();
        insert.execute((text, "blue")).unwrap();
    }

    fn commit(&mut self) {
        let connection = self.connection.lock().unwrap();
        if !connection.is_autocommit() {
            connection.execute_batch("COMMIT").unwrap();
        }
    }
}

/// Reads the rows of one commit with one query, and deletes them with one statement.
struct Reader<'a> {
    queue: &'a Sqlite,
    rows: VecDeque<(i64, String, String)>,
    last_received_id: i64,
}

impl Receiver for Reader<'_> {
    fn receive(&mut self) -> u64 {
        if self.rows.is_empty() {
            let connection = self.queue.connection.lock().unwrap();
            let mut select = connection
                .prepare_cached("SELECT * FROM queue WHERE id > ? ORDER BY id LIMIT ?")
                .unwrap();
            let rows = select
                .query_map((self.last_received_id, COMMIT_BATCH_SIZE as i64), |row| row.try_into())
                .unwrap();
            self.rows.extend(rows.map(Result::<(i64, String, String), _>::unwrap));
        }
        let (id, body, _) = self.rows.pop_front().expect("the queue table must have a row");
        self.last_received_id = id;
        SequenceText::parse_number(&body)
    }

    fn commit(&mut self) {
        let connection = self.queue.connection.lock().unwrap();
        connection
            .prepare_cached("DELETE FROM queue WHERE id <= ?")
            .unwrap()
            .execute([self.last_received_id])
            .unwrap();
    }
}

/// Writes each text into a file that is already zeroed and synced, and syncs its data.
pub fn measure_raw_sync(count: u64) -> Measurements {
    let directory = create_temp_directory();
    let path = directory.path().join("log");
    let mut file = File::create(&path).unwrap();
    // Page by page: one large write leaves large pages in the cache, which are slower to sync.
    (0..=count as usize * BODY_BYTES / 4096).for_each(|_| file.write_all(&[0; 4096]).unwrap());
    file.sync_all().unwrap();
    file.rewind().unwrap();
    let mut sequence_text = SequenceText::new(BODY_BYTES);
    let stopwatch = Stopwatch::start();
    for number in 0..count {
        file.write_all(sequence_text.format_text(number).as_bytes()).unwrap();
        file.sync_data().unwrap();
    }
    let measurements = stopwatch.get_throughput(count);
    let written = fs::read_to_string(path).unwrap();
    (0..count).for_each(|number| {
        assert_eq!(
            SequenceText::parse_number(&written[number as usize * BODY_BYTES..][..BODY_BYTES]),
            number
        )
    });
    measurements
}
