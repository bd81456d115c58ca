//! Message counters.

use std::ops::AddAssign;

macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Message counters since a queue was created, or a broker was opened.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        #[cfg_attr(feature = "serde", derive(serde::Serialize))]
        pub struct Counts {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl AddAssign for Counts {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counts! {
    /// Messages that were enqueued: sent, moved to this queue, or recovered from disk.
    sent,
    /// Messages that were consumed.
    acknowledged,
    /// Deliveries that failed and were requeued.
    returned,
    /// Messages that were moved to a dead-letter queue.
    dead,
    /// Messages that expired.
    expired,
    /// Messages that were dropped from a full queue, or replaced by a later value.
    dropped,
    /// Messages that were purged, cancelled or redriven, or whose queue was deleted.
    removed,
    /// Sends that were discarded as duplicates. `sent` does not include them.
    duplicates,
}
