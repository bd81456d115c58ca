//! Reads bodies through a cache of read-ahead windows, which grow under sequential access.

use super::write_ahead_log::WriteAheadLog;
use crate::store::format::body::{self, ChecksumStatus};
use crate::store::index::entry_index::BodyPositions;
use crate::store::io::Result;
use crate::util::sync::Mutex;
use std::sync::Arc;

const MAX_WINDOW_COUNT: usize = 32;
const MIN_WINDOW_BYTES: u64 = 1 << 12;
const MAX_WINDOW_BYTES: u64 = 1 << 16;

/// A cached range of the log. Written bytes never change, so a window is never stale.
struct ReadWindow {
    start: u64,
    bytes: Vec<u8>,
}

impl ReadWindow {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// Returns the body at `position`, if the window contains all of it.
    #[inline]
    fn get_body(&self, position: u64) -> Option<&[u8]> {
        let offset = usize::try_from(position.checked_sub(self.start)?).ok()?;
        let remainder = self.bytes.get(offset..)?;
        let size = body::read_declared_size(remainder.get(..body::HEADER_BYTES)?);
        remainder.get(..usize::try_from(size).ok()?)
    }
}

/// A body whose header, at least, is in `window`.
struct LoadedBody {
    window: Arc<ReadWindow>,
    position: u64,
}

impl LoadedBody {
    #[inline]
    fn verify_checksum(self, salt: u32) -> Option<Self> {
        let status =
            body::verify_checksum(salt, self.position, self.window.get_body(self.position)?);
        (status == ChecksumStatus::Valid).then_some(self)
    }

    /// Returns the payload, or the rest of the window if the declared size is impossible.
    #[inline]
    fn get_payload(&self) -> &[u8] {
        let remainder = &self.window.bytes[(self.position - self.window.start) as usize..];
        &self.window.get_body(self.position).unwrap_or(remainder)[body::HEADER_BYTES..]
    }
}

#[inline]
fn pass_bodies<R>(
    payload: &LoadedBody,
    annotation: Option<&LoadedBody>,
    read: impl FnOnce(&[u8], &[u8]) -> R,
) -> R {
    read(payload.get_payload(), annotation.map_or(&[], LoadedBody::get_payload))
}

/// Calls `load` with the current positions of the entry `id`, unless it is neither live nor retained.
fn load_entry<T>(
    log: &WriteAheadLog,
    id: u64,
    load: impl Fn(BodyPositions) -> Result<T>,
) -> Result<Option<T>> {
    let find_positions = || log.tail.lock().index.get_body_positions(id);
    while let Some(positions) = find_positions() {
        log.check_running()?;
        log.write_up_to(positions.payload.max(positions.annotation.unwrap_or(0)) + 1)?;
        match load(positions) {
            Ok(loaded) => return Ok(Some(loaded)),
            // Compaction copied a body meanwhile, and its old segment was deleted or reused.
            Err(_) if find_positions() != Some(positions) => {}
            Err(error) => return log.check_running().and(Err(error)),
        }
    }
    Ok(None)
}

#[derive(Default)]
pub(crate) struct BodyReader {
    /// The most recently used window is last.
    windows: Mutex<Vec<Arc<ReadWindow>>>,
}

impl BodyReader {
    /// Verifies the payload and the annotation of a live or retained entry, and passes them to `read`.
    pub(crate) fn read_payload<R>(
        &self,
        log: &WriteAheadLog,
        id: u64,
        read: impl FnOnce(&[u8], &[u8]) -> R,
    ) -> Result<Option<R>> {
        let load_body = |position| {
            let window = self.load_window(log, position)?;
            let error = || log.segments.create_corrupt_body_error(position);
            LoadedBody { window, position }.verify_checksum(log.salt).ok_or_else(error)
        };
        let bodies = load_entry(log, id, |positions| {
            Ok((load_body(positions.payload)?, positions.annotation.map(load_body).transpose()?))
        })?;
        Ok(bodies.map(|(payload, annotation)| pass_bodies(&payload, annotation.as_ref(), read)))
    }

    /// Reads an entry whose bodies are cached and have valid checksums.
    #[inline]
    pub(crate) fn read_cached_payload<R>(
        &self,
        log: &WriteAheadLog,
        id: u64,
        read: impl FnOnce(&[u8], &[u8]) -> R,
    ) -> Option<R> {
        log.check_running().ok()?;
        let positions = log.tail.lock().index.get_body_positions(id)?;
        let find_body = |position| {
            LoadedBody { window: self.find_cached_window(position)?, position }
                .verify_checksum(log.salt)
        };
        let annotation = match positions.annotation {
            Some(position) => Some(find_body(position)?),
            None => None,
        };
        Some(pass_bodies(&find_body(positions.payload)?, annotation.as_ref(), read))
    }

    /// Returns an entry's payload without verifying its checksum.
    pub(crate) fn read_unverified(&self, log: &WriteAheadLog, id: u64) -> Result<Option<Vec<u8>>> {
        load_entry(log, id, |BodyPositions { payload: position, .. }| {
            Ok(LoadedBody { window: self.load_window(log, position)?, position }
                .get_payload()
                .to_vec())
        })
    }

    #[inline]
    fn find_cached_window(&self, position: u64) -> Option<Arc<ReadWindow>> {
        let mut windows = self.windows.lock();
        let index = windows.iter().rposition(|window| window.get_body(position).is_some())?;
        windows[index..].rotate_left(1);
        windows.last().cloned()
    }

    /// Returns a window with the complete body, or with its start if its declared size is impossible.
    fn load_window(&self, log: &WriteAheadLog, position: u64) -> Result<Arc<ReadWindow>> {
        if let Some(window) = self.find_cached_window(position) {
            return Ok(window);
        }
        let mut windows = self.windows.lock();
        let precedes_position = |window: &Arc<ReadWindow>| {
            (window.start..window.end() + MIN_WINDOW_BYTES).contains(&position)
        };
        let previous_window =
            windows.iter().rposition(precedes_position).map(|index| windows.remove(index));
        drop(windows);
        let requested_bytes = previous_window
            .as_ref()
            .map_or(MIN_WINDOW_BYTES, |window| 2 * window.bytes.len() as u64);
        let mut bytes =
            previous_window.and_then(Arc::into_inner).map_or_else(Vec::new, |window| window.bytes);

        let available_bytes = log.written_position() - position;
        let read_len =
            requested_bytes.clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES).min(available_bytes) as usize;
        bytes.resize(read_len, 0);
        log.segments.read(position, &mut bytes)?;
        let size = body::read_declared_size(&bytes);
        if (read_len as u64 + 1..=available_bytes).contains(&size) {
            bytes.reserve_exact(size as usize - read_len);
            bytes.resize(size as usize, 0);
            log.segments.read(position + read_len as u64, &mut bytes[read_len..])?;
        }

        let window = Arc::new(ReadWindow { start: position, bytes });
        if window.bytes.len() as u64 <= MAX_WINDOW_BYTES {
            let mut windows = self.windows.lock();
            if windows.len() == MAX_WINDOW_COUNT {
                windows.remove(0);
            }
            windows.push(Arc::clone(&window));
        }
        Ok(window)
    }
}
