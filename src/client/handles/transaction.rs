use std::ops::Deref;

use super::Session;
use crate::error::{CommitError, Error, Result};
use crate::util::sync::atomic::Ordering;

/// A guard for a session's current transaction. It dereferences to the [`Session`].
///
/// Dropping the guard rolls back the transaction without waiting for the disk. A crash before the
/// commit also rolls it back.
///
/// ```
/// use nookmq::{AckMode, ConnectionFactory, Queue};
///
/// let session = ConnectionFactory::from_url("mem://")?.create_session(AckMode::Transacted)?;
/// let ledger = Queue::new("ledger")?;
///
/// let transfer = |amount: &str| -> Result<(), Box<dyn std::error::Error>> {
///     let transaction = session.begin()?;
///     transaction.send(&ledger, format!("debit {amount}"))?;
///     let amount: u32 = amount.parse()?;
///     transaction.send(&ledger, format!("credit {amount}"))?;
///     Ok(transaction.commit()?)
/// };
/// assert!(transfer("ten").is_err());
/// assert!(transfer("10").is_ok());
/// assert_eq!(session.create_browser(&ledger)?.count(), 2);
/// # Ok::<(), nookmq::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a transaction rolls it back"]
pub struct Transaction<'a> {
    session: &'a Session,
    should_roll_back: bool,
}

impl<'a> Transaction<'a> {
    pub(super) fn begin(session: &'a Session) -> Result<Self> {
        session.0.check_transacted()?;
        if session.0.has_transaction_guard.swap(true, Ordering::Acquire) {
            return Err(Error::IllegalState(
                "the session already has a Transaction guard, and transactions do not nest; pass that guard instead of calling begin",
            ));
        }
        Ok(Self { session, should_roll_back: true })
    }

    /// Cancels the rollback on drop, and returns the session.
    fn cancel_rollback(&mut self) -> &'a Session {
        self.should_roll_back = false;
        self.session
    }

    /// Commits the transaction as [`Session::commit`] does.
    pub fn commit(mut self) -> Result<(), CommitError> {
        self.cancel_rollback().commit()
    }

    /// Rolls back the transaction as [`Session::rollback`] does.
    pub fn rollback(mut self) -> Result<()> {
        self.cancel_rollback().rollback()
    }

    /// The async version of [`commit`](Self::commit).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future before its first poll rolls back. After the first poll the commit runs
    /// to completion.
    #[cfg(feature = "async")]
    pub async fn commit_async(mut self) -> Result<(), CommitError> {
        self.cancel_rollback().commit_async().await
    }

    /// The async version of [`rollback`](Self::rollback).
    ///
    /// # Cancel safety
    ///
    /// The transaction is rolled back even if the future is dropped.
    #[cfg(feature = "async")]
    pub async fn rollback_async(mut self) -> Result<()> {
        self.cancel_rollback().rollback_async().await
    }
}

impl Deref for Transaction<'_> {
    type Target = Session;

    fn deref(&self) -> &Session {
        self.session
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        // A closed session also rolls back, because a listener that closed it may still commit.
        if self.should_roll_back {
            self.session.0.roll_back();
        }
        self.session.0.has_transaction_guard.store(false, Ordering::Release);
    }
}
