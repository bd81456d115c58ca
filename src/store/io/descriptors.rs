//! Opening a new segment while the process is out of file descriptors.
//!
//! An appended frame cannot be rolled back, so its write must not fail for a transient cause. The
//! log first closes an idle or reserved descriptor, and otherwise retries until `RETRY_TIMEOUT`.

use super::Result;
use crate::error::StoreError;
use crate::util::sync::{Instant, thread};
use std::time::Duration;

/// The errors for the per-process and the system-wide limit. The values are equal on every Unix.
pub(crate) const EMFILE: i32 = 24;
const ENFILE: i32 = 23;

/// Two for a sync that spans two segments, one for a reader and one for maintenance.
pub(crate) const RESERVED_DESCRIPTOR_COUNT: usize = 4;
const RETRY_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 30 });
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) fn is_descriptor_exhaustion(error: &StoreError) -> bool {
    let StoreError::Io { cause, .. } = error else {
        return false;
    };
    cfg!(unix) && matches!(cause.raw_os_error(), Some(EMFILE | ENFILE))
}

/// Calls `write`, and retries until `RETRY_TIMEOUT` while it fails for lack of a descriptor.
pub(crate) fn retry_write(mut write: impl FnMut() -> Result<()>) -> Result<()> {
    let mut start_time = None;
    loop {
        match write() {
            Err(error)
                if is_descriptor_exhaustion(&error)
                    && start_time.get_or_insert_with(Instant::now).elapsed() < RETRY_TIMEOUT =>
            {
                thread::sleep(RETRY_INTERVAL)
            }
            other => return other,
        }
    }
}
