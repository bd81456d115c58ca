use std::fmt;
use std::sync::Arc;
use std::task::{Wake, Waker};

use crossbeam_channel::{Receiver, Sender};

use super::Consumer;
use crate::client::backend::BackendWaiter;
use crate::util::sync::Mutex;

/// Lets one thread wait on several consumers and crossbeam channels in one `select!`.
/// [`Consumer::watch`] returns it.
///
/// A watch consumes no message and does not delay other consumers. It keeps its consumer open until
/// it is dropped.
///
/// ```
/// use crossbeam_channel::select;
/// use nookmq::{AckMode, ConnectionFactory, Queue};
///
/// let session = ConnectionFactory::from_url("mem://")?.create_session(AckMode::Auto)?;
/// let orders = session.create_consumer(Queue::new("orders")?)?;
/// let refunds = session.create_consumer(Queue::new("refunds")?)?;
/// let (_stop, stopped) = crossbeam_channel::bounded::<()>(1);
/// session.send(refunds.destination(), "refund 7")?;
///
/// let (order_watch, refund_watch) = (orders.watch(), refunds.watch());
/// let delivery = select! {
///     recv(order_watch.ready()) -> _ => orders.try_receive()?,
///     recv(refund_watch.ready()) -> _ => refunds.try_receive()?,
///     recv(stopped) -> _ => None,
/// };
/// assert_eq!(delivery.unwrap().as_text(), Some("refund 7"));
/// # Ok::<(), nookmq::Error>(())
/// ```
pub struct Watch {
    consumer: Consumer,
    waiter: Mutex<BackendWaiter>,
    waker: Waker,
    ready_receiver: Receiver<()>,
}

struct ChannelWaker(Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        // A full channel already contains a notification.
        let _ = self.0.try_send(());
    }
}

impl Consumer {
    /// Creates a [`Watch`] for waiting on this consumer in crossbeam's `select!`. Each waiting
    /// thread needs its own watch.
    pub fn watch(&self) -> Watch {
        let (ready_sender, ready_receiver) = crossbeam_channel::bounded(1);
        Watch {
            consumer: self.clone(),
            waiter: Mutex::new(BackendWaiter::new_observer()),
            waker: Arc::new(ChannelWaker(ready_sender)).into(),
            ready_receiver,
        }
    }
}

impl Watch {
    /// Returns a channel that receives one `()` when [`Consumer::try_receive`] would return a
    /// message or an error. Another consumer may still receive the message first.
    ///
    /// Call this method again before each wait.
    pub fn ready(&self) -> &Receiver<()> {
        let consumer = &self.consumer.0;
        // Discard the notification of an earlier wait.
        let _ = self.ready_receiver.try_recv();
        let readiness = consumer.receiver.poll_ready(&mut self.waiter.lock(), &self.waker);
        if readiness.is_ready() {
            self.waker.wake_by_ref();
        } else {
            consumer.session.connection.warn_if_never_started();
        }
        &self.ready_receiver
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.consumer.0.receiver.unregister_waiter(self.waiter.get_mut());
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(&self.consumer).finish()
    }
}
