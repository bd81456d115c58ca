//! The workload definitions: implementations, message counts and targets.

use crate::common::flow::Flow;
use crate::common::interfaces::Interface;
use crate::common::isolation::create_temp_directory;
use crate::common::measurements::{Measurements, Metric, compute_quantile};
use crate::common::results::Target::{self, AtLeast, AtMost, Speedup};
use crate::compaction::measure_send_during_compaction;
use crate::implementations::crossbeam::{self, Capacity};
use crate::implementations::disk::{Sqlite, measure_raw_sync};
use crate::implementations::nookmq::{self as nookmq_workloads, NookmqChannel, OrderUnitChannel};
use crate::implementations::tokio;
use crate::workloads::{
    Channel, StreamConfig, measure_drain, measure_fan_out, measure_low_rate_cpu,
    measure_memory_usage, measure_round_trips, measure_send_then_receive, measure_stream,
    measure_time_to_first_message,
};
use Metric::{Cpu, First, Idle, Memory, P50, P99, Rate};
use nookmq::{Broker, ConnectionFactory};
use std::path::Path;

/// Takes the number of messages and, for a remote workload, the broker's URL.
type Measurement = Box<dyn Fn(u64, &str) -> Measurements>;

pub enum Runner {
    Rust(Measurement),
    /// The long-lived Java process of this name.
    Java(&'static str),
}

pub struct Implementation {
    /// `FAMILY` or `FAMILY/CONFIGURATION`. A family is compared by its best configuration.
    pub name: String,
    pub count: u64,
    pub runner: Runner,
}

#[derive(Clone, Copy)]
pub enum Reference {
    Peer(&'static str),
    /// nookmq's own result in an earlier workload.
    Workload(&'static str),
    /// The smallest value that the measurement can distinguish from zero.
    Resolution(f64),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Rust implementations also run on mimalloc.
    Allocating,
    Ordinary,
    /// Against a broker in another process.
    Remote,
    /// Too large to run more than three times, and with no warm-up.
    Large,
}

pub struct Workload {
    pub name: &'static str,
    pub title: &'static str,
    pub kind: Kind,
    pub metrics: &'static [Metric],
    pub implementations: Vec<Implementation>,
    pub targets: Vec<(Metric, Reference, Target)>,
    count: u64,
}

fn define_workload(
    name: &'static str,
    title: &'static str,
    kind: Kind,
    metrics: &'static [Metric],
    count: u64,
) -> Workload {
    Workload { name, title, kind, metrics, implementations: Vec::new(), targets: Vec::new(), count }
}

impl Workload {
    fn add_implementation(mut self, name: &str, count: u64, runner: Runner) -> Self {
        self.implementations.push(Implementation { name: name.to_owned(), count, runner });
        self
    }

    fn add_rust(self, name: &str, run: impl Fn(u64) -> Measurements + 'static) -> Self {
        let count = self.count;
        self.add_implementation(name, count, Runner::Rust(Box::new(move |count, _| run(count))))
    }

    fn add_crossbeam(self, family: &str, run: fn(Capacity, u64) -> Measurements) -> Self {
        self.add_rust(&format!("{family}/bounded"), move |count| run(Some(1024), count))
            .add_rust(&format!("{family}/unbounded"), move |count| run(None, count))
    }

    /// Java peers get fewer messages, so that their rounds last about half a second.
    fn add_java(self, process: &'static str, configurations: &[&str], count: u64) -> Self {
        let add_implementation = |workload: Self, configuration| {
            workload.add_implementation(
                &format!("jvm/{process}{configuration}"),
                count,
                Runner::Java(process),
            )
        };
        configurations.iter().fold(self, add_implementation)
    }

    fn add_java_brokers(self, classic: u64, artemis: u64) -> Self {
        self.add_java("classic", &["-sync", "-async"], classic).add_java("artemis", &[""], artemis)
    }

    fn add_persistent_java_brokers(self, classic: u64, artemis: u64) -> Self {
        self.add_java("classic", &["-sync", "-async"], classic).add_java(
            "artemis",
            &["-unbuffered", "-buffered"],
            artemis,
        )
    }

    fn add_remote_clients(self, run: fn(NookmqChannel, u64) -> Measurements) -> Self {
        let count = self.count;
        self.add_implementation(
            "nookmq",
            count,
            Runner::Rust(Box::new(move |count, url| run(NookmqChannel::remote(url), count))),
        )
        .add_implementation("qpid-jms", count, Runner::Java("qpid"))
        .add_peer_target(Cpu, "qpid-jms", AtMost(0.5))
    }

    fn add_peer_target(self, metric: Metric, family: &'static str, target: Target) -> Self {
        self.add_target(metric, Reference::Peer(family), target)
    }

    fn add_target(mut self, metric: Metric, reference: Reference, target: Target) -> Self {
        self.targets.push((metric, reference, target));
        self
    }
}

const MILLION: u64 = 1_000_000;
/// Differences under 30% are within measurement noise.
const WITHIN_NOISE: Target = AtLeast(0.7);

pub fn list_workloads() -> Vec<Workload> {
    [
        define_memory_workloads(),
        define_disk_workloads(),
        define_resource_workloads(),
        define_routing_workloads(),
        define_interface_workloads(),
        define_amqp_workloads(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn define_memory_workloads() -> Vec<Workload> {
    use Kind::Allocating;
    vec![
        define_workload("W1", "One thread sends, then receives", Allocating, &[Rate], 2 * MILLION)
            .add_rust("nookmq", |count| {
                measure_send_then_receive(&NookmqChannel::in_memory(), count)
            })
            .add_crossbeam("crossbeam", |capacity, count| {
                measure_send_then_receive(&crossbeam::create_queue(capacity), count)
            })
            .add_java("classic", &["-direct"], 150_000)
            .add_java_brokers(20_000, 15_000)
            .add_peer_target(Rate, "jvm", AtLeast(25.0))
            .add_peer_target(Rate, "crossbeam", AtLeast(0.6)),
        define_workload("W2", "1 producer → 1 consumer", Allocating, &[Rate], MILLION)
            .add_rust("nookmq", |count| {
                measure_stream(&NookmqChannel::in_memory(), StreamConfig::ONE_TO_ONE, count)
            })
            .add_crossbeam("crossbeam", |capacity, count| {
                measure_stream(&crossbeam::create_queue(capacity), StreamConfig::ONE_TO_ONE, count)
            })
            .add_java_brokers(150_000, 100_000)
            .add_peer_target(Rate, "jvm", AtLeast(30.0))
            .add_peer_target(Rate, "crossbeam", AtLeast(2.0)),
        define_workload("W3", "4 producers → 4 consumers", Allocating, &[Rate], MILLION)
            .add_rust("nookmq", |count| {
                measure_stream(&NookmqChannel::in_memory(), StreamConfig::FOUR_TO_FOUR, count)
            })
            .add_crossbeam("crossbeam", |capacity, count| {
                measure_stream(
                    &crossbeam::create_queue(capacity),
                    StreamConfig::FOUR_TO_FOUR,
                    count,
                )
            })
            .add_java_brokers(150_000, 100_000)
            .add_peer_target(Rate, "jvm", AtLeast(30.0))
            .add_peer_target(Rate, "crossbeam", AtLeast(2.0)),
        define_workload("W4", "1 → 1, transacted, 100 per commit", Allocating, &[Rate], MILLION)
            .add_rust("nookmq", |count| {
                measure_stream(
                    &NookmqChannel::in_memory().transacted(true),
                    StreamConfig::TRANSACTED,
                    count,
                )
            })
            .add_crossbeam("crossbeam", |capacity, count| {
                measure_stream(&crossbeam::create_queue(capacity), StreamConfig::TRANSACTED, count)
            })
            .add_rust("crossbeam-batches", |count| {
                measure_stream(
                    &crossbeam::create_batch_queue(Some(10)),
                    StreamConfig::TRANSACTED,
                    count,
                )
            })
            .add_java_brokers(150_000, 100_000)
            .add_peer_target(Rate, "jvm", AtLeast(30.0))
            .add_peer_target(Rate, "crossbeam", AtLeast(2.0)),
        define_workload("W5", "Topic, 1 → 8, 1 KiB, in deliveries", Allocating, &[Rate], 200_000)
            .add_rust("nookmq", |count| {
                measure_fan_out(&NookmqChannel::in_memory().create_topic(), count)
            })
            .add_crossbeam("crossbeam", |capacity, count| {
                measure_fan_out(&crossbeam::create_topic(capacity), count)
            })
            .add_rust("tokio-broadcast/threads", |count| {
                measure_fan_out(&tokio::create_broadcast(count), count)
            })
            .add_rust("tokio-broadcast/tasks", tokio::measure_broadcast_tasks)
            .add_java_brokers(40_000, 20_000)
            .add_peer_target(Rate, "jvm", AtLeast(25.0))
            .add_peer_target(Rate, "tokio-broadcast", AtLeast(5.0))
            .add_peer_target(Rate, "crossbeam", AtLeast(1.0)),
        define_workload("W6", "Request and reply", Allocating, &[P50, P99], 100_000)
            .add_rust("nookmq", |count| {
                measure_nookmq_round_trips(NookmqChannel::in_memory(), count)
            })
            .add_crossbeam("crossbeam", |capacity, count| {
                measure_round_trips(
                    &crossbeam::create_queue(capacity),
                    &crossbeam::create_queue(capacity),
                    count,
                )
            })
            .add_java("classic", &["-direct"], 10_000)
            .add_java_brokers(6_000, 6_000)
            .add_peer_target(P50, "jvm", Speedup(30.0))
            .add_peer_target(P99, "jvm", Speedup(30.0))
            .add_peer_target(P50, "crossbeam", AtMost(2.0))
            .add_peer_target(P99, "crossbeam", AtMost(2.0)),
    ]
}

fn measure_nookmq_round_trips(requests: NookmqChannel, count: u64) -> Measurements {
    measure_round_trips(&requests, &requests.create_reply_channel(), count)
}

/// Sends into a new store, reopens it and drains it. Returns the measurements of both phases.
fn measure_send_and_drain<C: Channel>(
    open: fn(&Path, bool) -> C,
    producers: u64,
    transacted: bool,
    count: u64,
) -> [Measurements; 2] {
    let directory = create_temp_directory();
    let send_results = measure_stream(
        &open(directory.path(), transacted),
        StreamConfig { producers, consumers: 0, transacted },
        count,
    );
    [send_results, measure_drain(&open(directory.path(), true), producers, count)]
}

fn measure_reopen(count: u64) -> Measurements {
    let directory = create_temp_directory();
    measure_stream(
        &NookmqChannel::open(directory.path(), true),
        StreamConfig { consumers: 0, ..StreamConfig::TRANSACTED },
        count,
    );
    [(First, measure_time_to_first_message(|| NookmqChannel::open(directory.path(), false), false))]
        .into()
}

fn define_disk_workloads() -> Vec<Workload> {
    use Kind::{Large, Ordinary};
    let get_send_results = |[send_results, _]: [Measurements; 2]| send_results;
    let get_drain_results = |[_, drain_results]: [Measurements; 2]| drain_results;
    vec![
        define_workload("W7a", "Persistent, 1 producer", Ordinary, &[Rate], 2_000)
            .add_rust("nookmq", move |count| {
                get_send_results(measure_send_and_drain(NookmqChannel::open, 1, false, count))
            })
            .add_rust("bare-sync", measure_raw_sync)
            .add_rust("sqlite", move |count| {
                get_send_results(measure_send_and_drain(Sqlite::open, 1, false, count))
            })
            .add_persistent_java_brokers(1_500, 1_500)
            .add_peer_target(Rate, "jvm", AtLeast(2.0))
            .add_peer_target(Rate, "bare-sync", AtLeast(0.9)),
        define_workload("W7b", "Persistent, 16 producers", Ordinary, &[Rate], 16_000)
            .add_rust("nookmq", move |count| {
                get_send_results(measure_send_and_drain(NookmqChannel::open, 16, false, count))
            })
            .add_rust("sqlite", move |count| {
                get_send_results(measure_send_and_drain(Sqlite::open, 16, false, count / 4))
            })
            .add_persistent_java_brokers(8_000, 8_000)
            .add_peer_target(Rate, "jvm", AtLeast(2.5))
            .add_peer_target(Rate, "sqlite", AtLeast(8.0)),
        define_workload("W7c", "Persistent, 100 per commit", Ordinary, &[Rate], 100_000)
            .add_rust("nookmq", move |count| {
                get_send_results(measure_send_and_drain(NookmqChannel::open, 1, true, count))
            })
            .add_rust("sqlite", move |count| {
                get_send_results(measure_send_and_drain(Sqlite::open, 1, true, count))
            })
            .add_java("classic", &["-sync"], 15_000)
            .add_java("artemis", &["-unbuffered", "-buffered"], 40_000)
            .add_peer_target(Rate, "jvm", AtLeast(10.0))
            .add_peer_target(Rate, "sqlite", AtLeast(1.5)),
        define_workload("W7d", "Drain from disk, 100 per commit", Ordinary, &[Rate], 100_000)
            .add_rust("nookmq", move |count| {
                get_drain_results(measure_send_and_drain(NookmqChannel::open, 1, true, count))
            })
            .add_rust("sqlite", move |count| {
                get_drain_results(measure_send_and_drain(Sqlite::open, 1, true, count))
            })
            .add_java("classic", &["-sync"], 15_000)
            .add_java("artemis", &["-unbuffered", "-buffered"], 40_000)
            .add_peer_target(Rate, "jvm", AtLeast(10.0))
            .add_peer_target(Rate, "sqlite", AtLeast(2.0)),
        define_workload("W7e", "Reopen with 1 M messages", Large, &[First], MILLION)
            .add_rust("nookmq", measure_reopen)
            .add_java("classic", &["-sync"], MILLION)
            .add_java("artemis", &["-buffered"], MILLION)
            .add_peer_target(First, "jvm", AtMost(2.0)),
        define_workload(
            "W7f",
            "Persistent, 1 producer, during compaction",
            Large,
            &[Rate],
            128_000,
        )
        .add_rust("nookmq", measure_send_during_compaction)
        .add_target(Rate, Reference::Workload("W7a"), AtLeast(0.7)),
    ]
}

fn measure_startup(count: u64) -> Measurements {
    let mut startup_seconds: Vec<_> =
        (0..count).map(|_| measure_time_to_first_message(NookmqChannel::in_memory, true)).collect();
    [(First, compute_quantile(&mut startup_seconds, 0.5))].into()
}

fn define_resource_workloads() -> Vec<Workload> {
    vec![
        define_workload("W8", "Queue of 1 M messages", Kind::Large, &[Memory], MILLION)
            .add_rust("nookmq", |count| measure_memory_usage(&NookmqChannel::in_memory(), count))
            .add_rust("crossbeam/unbounded", |count| {
                measure_memory_usage(&crossbeam::create_queue(None), count)
            })
            .add_java("classic", &["-sync"], MILLION)
            .add_java("artemis", &[""], MILLION)
            .add_peer_target(Memory, "jvm", AtMost(0.45))
            .add_peer_target(Memory, "crossbeam", AtMost(1.0)),
        define_workload("W9", "Broker startup", Kind::Ordinary, &[First], 1_000)
            .add_rust("nookmq", measure_startup)
            .add_java_brokers(21, 11)
            .add_peer_target(First, "jvm", Speedup(40.0)),
    ]
}

fn define_routing_workloads() -> Vec<Workload> {
    use Kind::Ordinary;
    use Reference::Workload as Earlier;
    vec![
        define_workload("W10", "1,000 subscribers with `id = N`", Ordinary, &[Rate], MILLION)
            .add_rust("nookmq", |count| {
                nookmq_workloads::measure_selective_subscribers(1_000, count)
            })
            .add_java("classic", &["-direct", "-async"], 15_000)
            .add_java("artemis", &[""], 5_000)
            .add_peer_target(Rate, "jvm", AtLeast(100.0)),
        define_workload("W10x10", "10,000 subscribers with `id = N`", Ordinary, &[Rate], MILLION)
            .add_rust("nookmq", |count| {
                nookmq_workloads::measure_selective_subscribers(10_000, count)
            })
            .add_target(Rate, Earlier("W10"), WITHIN_NOISE),
        define_workload(
            "W11",
            "Selector behind 100,000 messages",
            Ordinary,
            &[First, Rate],
            MILLION,
        )
        .add_rust("nookmq", |count| {
            nookmq_workloads::measure_selector_behind_backlog(100_000, count)
        })
        .add_java("classic", &["-sync"], 10)
        .add_java("artemis", &[""], 5_000)
        .add_peer_target(First, "jvm", Speedup(8.0))
        .add_target(Rate, Earlier("W1"), AtLeast(0.5)),
        define_workload(
            "W11x10",
            "Selector behind 1,000,000 messages",
            Ordinary,
            &[First, Rate],
            MILLION,
        )
        .add_rust("nookmq", |count| {
            nookmq_workloads::measure_selector_behind_backlog(MILLION, count)
        })
        .add_target(First, Earlier("W11"), AtMost(13.0))
        .add_target(Rate, Earlier("W11"), WITHIN_NOISE),
        define_workload(
            "W12",
            "10,000 units of order, 4 → 4, client ack",
            Ordinary,
            &[Rate],
            MILLION,
        )
        .add_rust("nookmq", |count| {
            measure_stream(&OrderUnitChannel::new(10_000), StreamConfig::FOUR_TO_FOUR, count)
        })
        .add_java_brokers(100_000, 80_000)
        .add_peer_target(Rate, "jvm", AtLeast(10.0))
        .add_target(Rate, Earlier("W3"), AtLeast(1.0 / 3.0)),
        define_workload(
            "W12x10",
            "100,000 units of order, 4 → 4, client ack",
            Ordinary,
            &[Rate],
            MILLION,
        )
        .add_rust("nookmq", |count| {
            measure_stream(&OrderUnitChannel::new(100_000), StreamConfig::FOUR_TO_FOUR, count)
        })
        .add_target(Rate, Earlier("W12"), WITHIN_NOISE),
    ]
}

fn define_interface_workloads() -> Vec<Workload> {
    let interfaces = define_workload(
        "interfaces",
        "1 → 1 through each interface",
        Kind::Ordinary,
        &[Rate],
        MILLION / 2,
    );
    let add_implementation = |workload: Workload, interface: Interface| {
        workload.add_rust(&format!("nookmq/{interface}"), move |count| {
            Flow::baseline(interface).run(&ConnectionFactory::new(&Broker::in_memory()), count)
        })
    };
    vec![
        Interface::ALL.into_iter().fold(interfaces, add_implementation),
        define_workload("W13", "Async, 1 → 1 on tokio", Kind::Allocating, &[Rate], MILLION)
            .add_rust("nookmq", nookmq_workloads::measure_async_stream)
            .add_rust("tokio-mpsc/bounded", tokio::measure_bounded_mpsc)
            .add_rust("tokio-mpsc/unbounded", tokio::measure_unbounded_mpsc)
            .add_peer_target(Rate, "tokio-mpsc", AtLeast(1.0)),
        define_workload("W14", "1,000 messages/s, then idle", Kind::Ordinary, &[Cpu, Idle], 250)
            .add_rust("nookmq", |count| measure_low_rate_cpu(&NookmqChannel::in_memory(), count))
            .add_crossbeam("crossbeam", |capacity, count| {
                measure_low_rate_cpu(&crossbeam::create_queue(capacity), count)
            })
            .add_peer_target(Cpu, "crossbeam", AtMost(2.0))
            .add_target(Idle, Reference::Resolution(10e-6), AtMost(1.0)),
    ]
}

fn define_amqp_workloads() -> Vec<Workload> {
    use Kind::Remote;
    vec![
        define_workload("W15a", "Over AMQP to Artemis, 1 → 1", Remote, &[Rate, Cpu], 40_000)
            .add_remote_clients(|queue, count| {
                measure_stream(&queue, StreamConfig::ONE_TO_ONE, count)
            })
            .add_peer_target(Rate, "qpid-jms", AtLeast(1.0)),
        define_workload(
            "W15b",
            "Over AMQP to Artemis, 100 per commit",
            Remote,
            &[Rate, Cpu],
            30_000,
        )
        .add_remote_clients(|queue, count| {
            measure_stream(&queue.transacted(true), StreamConfig::TRANSACTED, count)
        })
        .add_peer_target(Rate, "qpid-jms", AtLeast(1.0)),
        define_workload(
            "W15c",
            "Over AMQP to Artemis, request and reply",
            Remote,
            &[P50, P99, Cpu],
            3_000,
        )
        .add_remote_clients(measure_nookmq_round_trips)
        .add_peer_target(P50, "qpid-jms", Speedup(1.0))
        .add_peer_target(P99, "qpid-jms", Speedup(1.0)),
    ]
}

/// Runs the measurement that `WORKLOAD IMPLEMENTATION URL` identifies, after a shorter warm-up run.
pub fn measure(arguments: &[String]) -> Measurements {
    let [name, implementation_name, url] = arguments else {
        panic!("expected WORKLOAD IMPLEMENTATION URL")
    };
    let workload = list_workloads()
        .into_iter()
        .find(|workload| workload.name == name)
        .expect("unknown workload name");
    let implementation = workload
        .implementations
        .iter()
        .find(|implementation| implementation.name == *implementation_name);
    let Some(Implementation { runner: Runner::Rust(run), count, .. }) = implementation else {
        panic!("{name} has no Rust implementation {implementation_name}");
    };
    if workload.kind != Kind::Large {
        run(count / 5, url);
    }
    run(*count, url)
}
