//! Calls the error listener on a dedicated thread, so that it can use or close its connection.

use std::cell::OnceCell;
use std::sync::Arc;

use crossbeam_channel::Sender;

use crate::error::Error;
use crate::util::sync::thread;

/// Further errors are dropped while this many are queued for the listener.
const MAX_QUEUED_ERRORS: usize = 4096;

pub(crate) type ErrorCallback = Arc<dyn Fn(Error) + Send + Sync>;

/// The thread starts on the first error and exits after the notifier is dropped.
pub(super) struct ErrorNotifier {
    error_callback: ErrorCallback,
    sender: OnceCell<Sender<Error>>,
}

impl ErrorNotifier {
    pub(super) fn new(error_callback: ErrorCallback) -> Self {
        Self { error_callback, sender: OnceCell::new() }
    }

    pub(super) fn notify_listener(&self, error: Error) {
        let sender = self.sender.get_or_init(|| {
            let (sender, errors) = crossbeam_channel::bounded(MAX_QUEUED_ERRORS);
            let error_callback = self.error_callback.clone();
            let thread = thread::Builder::new().name("nookmq-amqp-errors".to_owned());
            // A spawn failure could only be reported through the thread itself.
            let _ = thread.spawn(move || errors.into_iter().for_each(&*error_callback));
            sender
        });
        let _ = sender.try_send(error);
    }
}
