//! Message and transaction ids.

use std::cell::Cell;
use std::fmt;
use std::num::NonZeroU64;

use uuid::Uuid;

const PREFIX: &str = "ID:";
const TEXT_LEN: usize = PREFIX.len() + uuid::fmt::Hyphenated::LENGTH;

/// The id of a message (`JMSMessageID`), which is unique across sessions, brokers and restarts. It
/// is formatted as `ID:` followed by a UUID. An id that another AMQP client assigned retains its
/// text.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MessageId(pub(crate) MessageIdRepr);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum MessageIdRepr {
    Native([u64; 2]),
    Foreign(Box<str>),
}

impl MessageId {
    /// Calls `callback` with the id's text, without allocating.
    pub(crate) fn with_text<R>(&self, callback: impl FnOnce(&str) -> R) -> R {
        match &self.0 {
            MessageIdRepr::Native([high, low]) => {
                let mut text = [0; TEXT_LEN];
                let (prefix, uuid) = text.split_at_mut(PREFIX.len());
                prefix.copy_from_slice(PREFIX.as_bytes());
                Uuid::from_u64_pair(*high, *low).hyphenated().encode_lower(uuid);
                callback(std::str::from_utf8(&text).expect("a UUID is ASCII"))
            }
            MessageIdRepr::Foreign(text) => callback(text),
        }
    }
}

/// Parses the text that `Display` produces. Every string is a valid id.
impl From<&str> for MessageId {
    fn from(text: &str) -> Self {
        text.strip_prefix(PREFIX)
            .and_then(|uuid| Uuid::try_parse(uuid).ok())
            .filter(|uuid| !uuid.is_nil())
            .map(|uuid| Self(MessageIdRepr::Native(uuid.as_u64_pair().into())))
            .filter(|id| id.with_text(|canonical| canonical == text))
            .unwrap_or_else(|| Self(MessageIdRepr::Foreign(text.into())))
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_text(|text| f.pad(text))
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_text(|text| fmt::Debug::fmt(text, f))
    }
}

/// The value of the properties `JMSXProducerTXID` and `JMSXConsumerTXID`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TransactionId(pub(crate) NonZeroU64);

#[cfg(feature = "serde")]
impl TransactionId {
    /// Parses the text that `Display` produces.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        NonZeroU64::new(u64::from_str_radix(text.strip_prefix("TX:")?, 16).ok()?).map(Self)
    }
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TX:{:016x}", self.0)
    }
}

/// Generates a session's message and transaction ids.
///
/// Generating a UUID costs more than a send. The high half of a message id is therefore random per
/// session, and the low half is a thread-local counter with a random start, which needs no atomic.
pub(crate) struct IdGenerator {
    high: u64,
    first_transaction: TransactionId,
}

thread_local! {
    static ID_COUNTER: Cell<u64> = const { Cell::new(0) };
}

impl IdGenerator {
    pub(crate) fn new() -> Self {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        let first_transaction = TransactionId(NonZeroU64::new(low).unwrap_or(NonZeroU64::MIN));
        Self { high, first_transaction }
    }

    #[inline]
    pub(crate) fn generate_message_id(&self) -> MessageId {
        let low = match ID_COUNTER.get() {
            0 => Uuid::new_v4().as_u64_pair().1,
            last => last + 1,
        };
        ID_COUNTER.set(low);
        MessageId(MessageIdRepr::Native([self.high, low]))
    }

    /// Returns the id of the transaction that follows `completed_count` earlier ones in the
    /// session.
    #[inline]
    pub(crate) fn get_transaction_id(&self, completed_count: u64) -> TransactionId {
        TransactionId(self.first_transaction.0.saturating_add(completed_count))
    }
}
