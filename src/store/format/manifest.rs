//! The file that records where the log starts and which segments must exist.

use super::record::MAX_ID;
use crate::error::StoreError;
use crate::store::io::Result;
use crate::store::io::directory::{FileName, StoreDirectory, StoreFile};

const MAGIC: &[u8; 8] = b"nookmq\r\n";
/// Format 2 is a superset of format 1, so the manifest update at opening is the whole migration.
const FORMAT_VERSION: u32 = 2;
/// Two copies, a page apart, are overwritten alternately, so one is valid even on a full disk.
const COPY_OFFSETS: [usize; 2] = [0, 4096];
/// Magic, format version, checksum and fields. Optional fields may follow this prefix.
const COPY_BYTES: usize = 16 + 8 * 8;
/// The index stores a position in 56 bits.
pub(crate) const MAX_POSITION: u64 = 1 << 55;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Manifest {
    /// Incremented for every write of a copy, to identify the newer copy.
    pub(crate) generation: u64,
    /// Random for each store, so that no payload can be mistaken for a frame.
    pub(crate) salt: u32,
    /// The start position of the oldest segment.
    pub(crate) files_start: u64,
    /// Contiguous segments must exist up to this position.
    pub(crate) files_end: u64,
    /// The position of the first frame.
    pub(crate) start: u64,
    /// The log is known to be durable up to this position.
    pub(crate) synced_position: u64,
    /// Lower ids have been allocated.
    pub(crate) next_id: u64,
    /// Whether the store was closed normally, so that no frame follows `synced_position`.
    pub(crate) is_closed: bool,
}

impl Manifest {
    fn encode(&self) -> Vec<u8> {
        let mut bytes = [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), &[0; 4]].concat();
        let fields = [
            self.generation,
            self.salt.into(),
            self.files_start,
            self.files_end,
            self.start,
            self.synced_position,
            self.next_id,
            self.is_closed.into(),
        ];
        bytes.extend(fields.into_iter().flat_map(u64::to_le_bytes));
        let checksum = compute_checksum(&bytes);
        bytes[12..16].copy_from_slice(&checksum);
        bytes
    }

    /// Returns the format version and the fields, if the magic and the checksum are valid.
    fn decode(bytes: &[u8]) -> Option<(u32, Self)> {
        if !bytes.starts_with(MAGIC) || bytes[12..16] != compute_checksum(bytes) {
            return None;
        }
        let field = |index: usize| u64::from_le_bytes(bytes[16..].as_chunks().0[index]);
        let manifest = Self {
            generation: field(0),
            salt: field(1) as u32,
            files_start: field(2),
            files_end: field(3),
            start: field(4),
            synced_position: field(5),
            next_id: field(6),
            is_closed: field(7) != 0,
        };
        Some((u32::from_le_bytes(*bytes[8..].first_chunk()?), manifest))
    }

    fn is_consistent(&self) -> bool {
        [self.files_start, self.start, self.synced_position, self.files_end, MAX_POSITION]
            .is_sorted()
            && (1..=MAX_ID).contains(&self.next_id)
    }
}

fn compute_checksum(copy: &[u8]) -> [u8; 4] {
    crc32fast::hash(&[&copy[..12], &copy[16..]].concat()).to_le_bytes()
}

pub(crate) struct ManifestFile {
    file: StoreFile,
    current: Manifest,
    /// The copy that is known to be valid on disk, which is overwritten last.
    durable_copy_index: usize,
}

impl ManifestFile {
    /// Atomically creates an empty store in an empty directory.
    pub(crate) fn create(directory: &StoreDirectory) -> Result<()> {
        let salt = uuid::Uuid::new_v4().as_fields().0;
        let copy = Manifest { salt, next_id: 1, is_closed: true, ..Manifest::default() }.encode();
        let mut bytes = copy.clone();
        bytes.resize(COPY_OFFSETS[1], 0);
        bytes.extend(copy);
        let file = directory.create_file(FileName::NewManifest)?;
        file.write_at(0, &bytes)?;
        file.sync()?;
        directory.rename_file(FileName::NewManifest, FileName::Manifest)
    }

    pub(crate) fn open(directory: &StoreDirectory) -> Result<Self> {
        let file = directory.open_file(FileName::Manifest)?;
        let mut bytes = vec![0; file.len()?.min((COPY_OFFSETS[1] + COPY_BYTES) as u64) as usize];
        file.read_at(0, &mut bytes)?;
        let copies = COPY_OFFSETS.iter().enumerate().filter_map(|(index, &offset)| {
            Some((index, Manifest::decode(bytes.get(offset..offset + COPY_BYTES)?)?))
        });
        // After a failed sync, the newer copy may be valid only in the page cache.
        let oldest = copies.clone().min_by_key(|(_, (_, copy))| copy.generation);
        let durable_copy_index = oldest.map_or(0, |(index, _)| index);
        let path = directory.get_file_path(FileName::Manifest);
        match copies.max_by_key(|(_, (format, copy))| (*format, copy.generation)) {
            Some((_, (found, _))) if found > FORMAT_VERSION => {
                Err(StoreError::NewerFormat { file: path, found, supported: FORMAT_VERSION })
            }
            Some((_, (_, current))) if current.is_consistent() => {
                Ok(Self { file, current, durable_copy_index })
            }
            _ => Err(StoreError::Damaged {
                file: path,
                offset: 0,
                what: "neither copy of the manifest is valid",
            }),
        }
    }

    pub(crate) fn get(&self) -> Manifest {
        self.current
    }

    /// Updates both copies durably, so that corruption of one never restores an older state.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut Manifest)) -> Result<()> {
        change(&mut self.current);
        for _ in COPY_OFFSETS {
            self.current.generation = self.current.generation.saturating_add(1);
            let copy_index = 1 - self.durable_copy_index;
            self.file.write_at(COPY_OFFSETS[copy_index] as u64, &self.current.encode())?;
            self.file.sync()?;
            self.durable_copy_index = copy_index;
        }
        Ok(())
    }
}
