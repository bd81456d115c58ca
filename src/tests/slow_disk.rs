//! Async tasks and their destructors perform no disk I/O on the runtime's thread.

use std::sync::Arc;
use std::time::Instant;

use futures_lite::StreamExt;
use futures_lite::future::{block_on, poll_once, yield_now};

use crate::client::session::ERROR_RETRY_DELAY as PAUSE_AFTER_ERROR;
use crate::store::SimulatedDisk;
use crate::util::sync::thread;
use crate::{AckMode, Broker, ConnectionFactory, Error, Message, Outcome, Queue, Result};

fn open_factory(disk: &SimulatedDisk) -> Result<ConnectionFactory> {
    let broker = Broker::builder().cache_size(0).open_on_disk(Arc::new(disk.clone()))?;
    Ok(ConnectionFactory::new(&broker))
}

/// Runs `test` on a single-threaded runtime, and asserts that its thread never accesses `disk`.
fn run_on_single_thread(
    disk: &SimulatedDisk,
    test: impl Future<Output = Result<()>> + Send + 'static,
) {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let runner = thread::spawn(move || runtime.block_on(test));
    let id = runner.thread().id();
    runner.join().unwrap().unwrap();
    assert!(!disk.was_used_by(id), "the runtime's thread used the disk");
}

#[test]
fn runtime_is_not_blocked_while_send_commit_and_acknowledge_await_sync() -> Result<()> {
    let (disk, queue) = (SimulatedDisk::new(), Queue::new("q")?);
    let factory = open_factory(&disk)?;
    let (session, transacted) = (
        factory.create_session(AckMode::Individual)?,
        factory.create_session(AckMode::Transacted)?,
    );
    session.send(&queue, "old")?;
    let (consumer, disk_handle) = (session.create_consumer(&queue)?, disk.clone());
    run_on_single_thread(&disk, async move {
        let delivery = consumer.receive_async().await?;
        transacted.send_async(&queue, "committed").await?;
        disk_handle.set_syncs_blocked(true);
        let waiting = [
            tokio::spawn(async move { Ok(session.send_async(&queue, "sent").await.map(drop)?) }),
            tokio::spawn(async move { Ok(transacted.commit_async().await?) }),
            tokio::spawn(async move { delivery.acknowledge_async().await }),
        ];
        tokio::spawn(async {
            for _ in 0..1000 {
                yield_now().await
            }
        })
        .await
        .unwrap();
        disk_handle.wait_for_blocked_sync();
        assert!(waiting.iter().all(|task| !task.is_finished()));
        assert!(poll_once(consumer.receive_async()).await.is_none());
        disk_handle.set_syncs_blocked(false);
        for task in waiting {
            task.await.unwrap()?;
        }
        let (sent, committed) = (consumer.receive_async().await?, consumer.receive_async().await?);
        assert_eq!((sent.as_text(), committed.as_text()), (Some("sent"), Some("committed")));

        Ok(())
    });
    Ok(())
}

#[test]
fn async_receive_dead_letter_and_drop_do_no_io_on_runtime_thread() -> Result<()> {
    let (disk, queue) = (SimulatedDisk::new(), Queue::new("q")?);
    let (factory, disk_handle) = (open_factory(&disk)?, disk.clone());
    run_on_single_thread(&disk, async move {
        let session = factory.create_session(AckMode::Individual)?;
        for number in 0..4 {
            session
                .send_async(
                    &queue,
                    Message::bytes(vec![0; 100_000]).with_property("number", number),
                )
                .await?;
        }
        let (filtered, unfiltered) = (
            session.create_consumer_with_selector(&queue, "number = 2")?,
            session.create_consumer(&queue)?,
        );
        filtered.receive_async().await?.dead_letter_async("rejected").await?;
        let (done_sender, mut done_receiver) = tokio::sync::mpsc::unbounded_channel();
        let pool = factory.workers(&queue).selector("number = 3").start_tasks(
            tokio::spawn,
            move |_| {
                std::future::ready(done_sender.send(()).map(|()| Outcome::Done).map_err(Into::into))
            },
        )?;
        done_receiver.recv().await;
        pool.drain_async(std::time::Duration::MAX).await?;

        disk_handle.set_syncs_blocked(true);
        let transacted = factory.create_session(AckMode::Transacted)?;
        let transaction = transacted.begin()?;
        let _uncommitted = transaction.create_consumer(&queue)?.receive_async().await?;
        let _unsettled = unfiltered.receive_async().await?;
        assert!(poll_once(session.send_async(&queue, "cancelled at the disk")).await.is_none());
        Ok(())
    });
    // Every handle has been dropped while the last sync is still blocked.
    disk.wait_for_blocked_sync();
    disk.set_syncs_blocked(false);
    Ok(())
}

#[cfg(feature = "serde")]
#[test]
fn typed_receive_cancelled_at_any_poll_loses_no_message() -> Result<()> {
    let queue = Queue::new("q")?;
    let session = open_factory(&SimulatedDisk::new())?.create_session(AckMode::Auto)?;
    let consumer = session.create_consumer(&queue)?.typed::<u32>();
    for number in 0..60 {
        session.send(&queue, number.to_string())?;
        let mut receive = Box::pin(consumer.receive_async());
        let mut remaining_polls: u32 = number % 4;
        let received =
            block_on(std::future::poll_fn(|context| match receive.as_mut().poll(context) {
                std::task::Poll::Pending if remaining_polls == 0 => None.into(),
                polled => {
                    remaining_polls = remaining_polls.saturating_sub(1);
                    polled.map(Some)
                }
            }));
        drop(receive);
        let delivery = received.unwrap_or_else(|| consumer.receive())?;
        assert_eq!((*delivery.value(), delivery.delivery_count()), (number, 1));
    }
    assert!(consumer.try_receive()?.is_none());
    Ok(())
}

#[test]
fn stream_on_stopped_store_backs_off_and_ends_on_session_close() -> Result<()> {
    let (disk, queue) = (SimulatedDisk::new(), Queue::new("q")?);
    let session = open_factory(&disk)?.create_session(AckMode::Auto)?;
    session.send(&queue, "stored")?;
    disk.inject_power_loss_at(disk.operation_count());
    session.send(&queue, "stops the store").unwrap_err();
    let mut stream = session.create_consumer(&queue)?.stream();
    let mut assert_next_is_error = || {
        assert!(matches!(block_on(stream.next()), Some(Err(Error::Store(_)))));
    };
    let started = Instant::now();
    assert_next_is_error();
    assert_next_is_error();
    assert!(started.elapsed() >= PAUSE_AFTER_ERROR);
    assert!(block_on(poll_once(stream.next())).is_none());
    // Closing may report the store error.
    let _ = session.close();
    assert!(matches!(block_on(poll_once(stream.next())), Some(None)));
    Ok(())
}
