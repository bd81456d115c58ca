use std::io::{BufRead, Write};

use super::Broker;
use crate::error::{ImportError, TransferError, Transferred};
use crate::export;

/// Export and import in the JSON Lines format that `docs/command.md` describes.
///
/// ```
/// use nookmq::{AckMode, Broker, ConnectionFactory, Queue};
///
/// let (old, new, orders) = (Broker::in_memory(), Broker::in_memory(), Queue::new("orders")?);
/// let id = ConnectionFactory::new(&old).create_session(AckMode::Auto)?.send(&orders, "order 1")?;
///
/// let mut lines = Vec::new();
/// old.export(&mut lines)?;
/// assert_eq!(new.import(&lines[..])?.messages, 1);
/// assert_eq!(new.browse(&orders, "")?.next().unwrap()?.id(), Some(id));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl Broker {
    /// Writes every queue and durable subscription to `output`, with its messages, duplicate keys
    /// and parked Units-of-Order. The call changes nothing, and loads one body at a time.
    ///
    /// The output is a consistent snapshot, also while clients send and receive. It includes the
    /// messages that are in flight.
    ///
    /// # Errors
    ///
    /// Fails if `output` fails or a stored message is corrupt. The output then lacks its final
    /// line, so an import detects that it is truncated.
    pub fn export(&self, output: impl Write) -> Result<Transferred, TransferError> {
        export::export_items(self.engine(), output)
    }

    /// Appends the messages that [`export`](Self::export) wrote to this broker's queues.
    ///
    /// Each message retains its id, headers and delivery count, and gets this broker's default
    /// delivery mode. On disk, every message is synced when the call returns. After a crash, a
    /// prefix of the lines has been imported.
    ///
    /// A message whose id is already in its queue is skipped and not counted, so repeating an
    /// interrupted import resumes it. A message that has since left its queue is added again.
    ///
    /// # Errors
    ///
    /// Stops at the first line that is malformed, exceeds the broker's limits, targets a full
    /// queue, or defines a subscription that exists with a different definition. The preceding
    /// lines remain imported.
    pub fn import(&self, input: impl BufRead) -> Result<Transferred, ImportError> {
        export::import_items(self.engine(), input)
    }
}
