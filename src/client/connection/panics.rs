//! Isolates the crate's threads from panics in the application's code.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Calls the application's code, and converts a panic into a description with the panic message.
#[inline]
pub(crate) fn catch_panic<T>(callback: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(callback)).map_err(|payload| {
        let message = payload
            .downcast_ref::<&str>()
            .copied()
            .or(payload.downcast_ref::<String>().map(String::as_str))
            .unwrap_or("(the panic payload is not a string)");
        let description = format!("panicked: {message}");
        // The payload's destructor can panic too. The second payload is leaked, to end the chain.
        if let Err(second_payload) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
            mem::forget(second_payload);
        }
        description
    })
}
