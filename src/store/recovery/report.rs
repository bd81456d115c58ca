//! The result and the progress of a verification or a salvage.

use crate::error::StoreError;
use std::path::PathBuf;

const MAX_REPORTED_ERRORS: usize = 1000;

/// The result of [`verify_store`](crate::verify_store) or [`salvage_store`](crate::salvage_store).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StoreReport {
    /// The number of valid live entries: one for each message in each queue or subscription, and
    /// a few that describe the queues and subscriptions.
    pub entries: u64,
    /// The number of live entries whose body is corrupt or missing.
    pub damaged_entries: u64,
    /// The first 1,000 errors, each with its file and offset.
    pub problems: Vec<StoreError>,
    /// The number of errors that `problems` omits.
    pub more_problems: u64,
    /// The quarantine files, which contain corrupt bodies that a broker or this salvage removed.
    pub set_aside: Vec<PathBuf>,
}

impl StoreReport {
    /// Whether no error was found. Bodies that were quarantined earlier are not errors.
    pub fn is_sound(&self) -> bool {
        self.problems.is_empty()
    }

    pub(crate) fn record_error(&mut self, error: StoreError) {
        if self.problems.len() < MAX_REPORTED_ERRORS {
            self.problems.push(error);
        } else {
            self.more_problems += 1;
        }
    }
}

/// The progress of a verification or a salvage, in a unit that depends on the operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreProgress {
    /// The completed amount.
    pub done: u64,
    /// The total amount.
    pub total: u64,
}

/// Calls `callback` after each 2^20 units of progress, and at the end.
pub(crate) struct ProgressMeter<'a> {
    callback: &'a mut dyn FnMut(StoreProgress),
    progress: StoreProgress,
}

impl<'a> ProgressMeter<'a> {
    pub(crate) fn new(callback: &'a mut dyn FnMut(StoreProgress), total: u64) -> Self {
        Self { callback, progress: StoreProgress { done: 0, total } }
    }

    pub(crate) fn advance(&mut self, amount: u64) {
        let StoreProgress { done, total } = self.progress;
        self.progress.done = (done + amount).min(total);
        if done >> 20 != self.progress.done >> 20 {
            (self.callback)(self.progress);
        }
    }

    pub(crate) fn finish(mut self) {
        self.progress.done = self.progress.total;
        (self.callback)(self.progress);
    }
}
