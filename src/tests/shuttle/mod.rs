//! The real locking and wake-up code, under thread schedules that shuttle generates.
//!
//! Long timeouts never elapse here, so a lost wake-up appears as a deadlock, as does a thread that
//! outlives its broker. `NOOKMQ_SHUTTLE_EFFORT` multiplies the number of schedules.

mod adaptive_mutex;
mod cancellation;
mod capacity;
mod closing;
mod disk;
mod listeners;
mod patterns;
mod wakeups;

use std::sync::Arc;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner};

use crate::store::SimulatedDisk;
use crate::util::sync::thread::{self, JoinHandle};
use crate::{
    AckMode, Broker, BrokerSettings, ConnectionFactory, Consumer, ManualClock, Message, Policy,
    Queue, Session,
};

/// The bug depth for the PCT scheduler: the number of ordering constraints that it can combine.
const PCT_DEPTH: usize = 4;

fn explore_schedules(schedule_count: usize, test: impl Fn() + Copy + Send + Sync + 'static) {
    let read_env_number = |name| {
        std::env::var(name)
            .map_or(1, |text| text.parse::<usize>().expect("the variable must be an integer"))
    };
    let (schedule_count, seed) = (
        read_env_number("NOOKMQ_SHUTTLE_EFFORT") * schedule_count,
        read_env_number("NOOKMQ_SHUTTLE_SEED") as u64,
    );
    let mut config = Config::new();
    // Shuttle treats every atomic as sequentially consistent, and would warn about that on each
    // run.
    config.silence_warnings = true;
    config.stack_size = 512 << 10;
    Runner::new(RandomScheduler::new_from_seed(seed, schedule_count), config.clone()).run(test);
    Runner::new(PctScheduler::new_from_seed(seed, PCT_DEPTH, schedule_count), config).run(test);
}

fn run_in_memory(
    settings: fn() -> BrokerSettings,
    test: impl Fn(BrokerFixture) + Copy + Send + Sync + 'static,
) {
    explore_schedules(150, move || test(BrokerFixture::open(settings, None)));
}

fn run_on_disk(
    settings: fn() -> BrokerSettings,
    test: impl Fn(BrokerFixture) + Copy + Send + Sync + 'static,
) {
    explore_schedules(30, move || test(BrokerFixture::open(settings, Some(SimulatedDisk::new()))));
}

fn run_on_all_backends(
    settings: fn() -> BrokerSettings,
    test: impl Fn(BrokerFixture) + Copy + Send + Sync + 'static,
) {
    run_in_memory(settings, test);
    run_on_disk(settings, test);
}

fn create_default_settings() -> BrokerSettings {
    Broker::builder()
}

fn limit_queues_to_one_message() -> BrokerSettings {
    create_default_settings().policy(">", Policy::new().max_messages(1))
}

fn create_queue(name: &str) -> Queue {
    Queue::new(name).unwrap()
}

fn get_text(message: &Message) -> String {
    message.as_text().unwrap().to_owned()
}

fn sort_texts(mut texts: Vec<String>) -> Vec<String> {
    texts.sort();
    texts
}

fn join_all<T>(threads: impl IntoIterator<Item = JoinHandle<T>>) -> Vec<T> {
    let handles: Vec<_> = threads.into_iter().collect();
    handles.into_iter().map(|thread| thread.join().unwrap()).collect()
}

#[derive(Clone)]
struct BrokerFixture {
    broker: Broker,
    clock: ManualClock,
    disk: Option<SimulatedDisk>,
    /// Closing a handle makes its queue wake a waiter, which would hide a lost wake-up.
    retained_handles: Arc<std::sync::Mutex<Vec<Box<dyn Send>>>>,
}

impl BrokerFixture {
    fn open(settings: fn() -> BrokerSettings, disk: Option<SimulatedDisk>) -> Self {
        let clock = ManualClock::new();
        let settings = settings().clock(&clock).segment_size(4096);
        let broker = match &disk {
            Some(disk) => settings.open_on_disk(Arc::new(disk.clone())),
            None => settings.in_memory(),
        };
        Self { broker: broker.unwrap(), clock, disk, retained_handles: Arc::default() }
    }

    /// Opens another broker on the state of the disk after an immediate power loss.
    fn reopen_after_power_loss(&self) -> Self {
        Self::open(
            create_default_settings,
            self.disk.as_ref().map(|disk| disk.clone_after_power_loss(0)),
        )
    }

    /// Keeps `handle` open until the test ends.
    fn retain_handle<T: Clone + Send + 'static>(&self, handle: T) -> T {
        self.retained_handles.lock().unwrap().push(Box::new(handle.clone()));
        handle
    }

    fn create_factory(&self) -> ConnectionFactory {
        ConnectionFactory::new(&self.broker)
    }

    fn create_session(&self, mode: AckMode) -> Session {
        self.create_factory().create_session(mode).unwrap()
    }

    fn create_consumer(&self, mode: AckMode, name: &str) -> Consumer {
        self.create_session(mode).create_consumer(create_queue(name)).unwrap()
    }

    fn send_message(&self, name: &str, message: impl Into<Message>) {
        self.create_session(AckMode::Auto).send(create_queue(name), message).unwrap();
    }

    fn spawn_send(&self, name: &str, message: impl Into<Message>) -> JoinHandle<()> {
        let (producer, message) = (
            self.create_session(AckMode::Auto).create_producer(create_queue(name)).unwrap(),
            message.into(),
        );
        let producer = self.retain_handle(producer);
        thread::spawn(move || _ = producer.send(message).unwrap())
    }

    fn spawn_receive(&self, name: &str) -> JoinHandle<String> {
        let consumer = self.retain_handle(self.create_consumer(AckMode::Auto, name));
        thread::spawn(move || get_text(&consumer.receive().unwrap()))
    }

    fn browse_texts(&self, name: &str) -> Vec<String> {
        let browser = self.broker.browse(&create_queue(name), "").unwrap();
        browser.map(|message| get_text(&message.unwrap())).collect()
    }
}
