//! The cases of the parameter sweep: the baseline, and the baseline with one parameter changed.

use crate::backend::Backend;
use crate::common::flow::Flow;
use crate::common::interfaces::Interface;
use crate::common::measurements::Metric;
use crate::no_broker;
use crate::operations::{self, Operation};

use std::time::Duration;

/// A measurement is repeated with more messages until it lasts this many seconds.
const MIN_DURATION_SECONDS: f64 = 0.1;

#[derive(Clone, Copy)]
pub enum CaseKind {
    Flow(Flow),
    Operation(Operation),
}

pub struct BenchmarkCase {
    pub backend: Backend,
    /// `BACKEND/INTERFACE/DIMENSION`, which the sizes of one dimension share.
    pub series: String,
    pub name: String,
    pub dimension: &'static str,
    pub size: Option<u64>,
    pub kind: CaseKind,
}

fn iterate_powers_of_ten(from: u64, to: u64) -> impl Iterator<Item = u64> {
    std::iter::successors(Some(from), |size| Some(size * 10)).take_while(move |size| *size <= to)
}

pub fn list_cases() -> Vec<BenchmarkCase> {
    let mut cases = Vec::new();
    for backend in [Backend::Memory, Backend::Disk, Backend::Amqp] {
        for interface in Interface::ALL {
            add_flows(&mut cases, backend, interface);
        }
        add_operations(&mut cases, backend);
    }
    cases
}

fn add_flows(cases: &mut Vec<BenchmarkCase>, backend: Backend, interface: Interface) {
    let baseline = Flow { batched_sends: backend != Backend::Memory, ..Flow::baseline(interface) };
    let mut add = |dimension, value: &dyn ToString, flow| {
        cases.push(BenchmarkCase::new(
            backend,
            &interface.to_string(),
            dimension,
            &value.to_string(),
            CaseKind::Flow(flow),
        ));
    };
    add("plain", &"", baseline);
    for body in [0, 1_000, 10_000, 100_000, 1_000_000, 16 << 20] {
        add("body", &body, Flow { body, ..baseline });
    }
    for properties in [0, 5, 50] {
        add("properties", &properties, Flow { properties, ..baseline });
    }
    add("priorities", &"mixed", Flow { mixed_priorities: true, ..baseline });
    add("expiry", &"on", Flow { time_to_live: Some(Duration::from_secs(3600)), ..baseline });
    add("delay", &"on", Flow { delay: Some(Duration::from_millis(1)), ..baseline });
    for &mode in &interface.modes()[1..] {
        add("ack", &format!("{mode:?}").to_lowercase(), Flow { mode, ..baseline });
    }
    for threads in [2, 8, 64] {
        add("threads", &threads, Flow { threads, ..baseline });
    }
    // At larger sizes the remote broker's own cost dominates.
    let scale = if backend == Backend::Amqp { 100 } else { 1 };
    // A pool serves one destination, and has a thread of its own.
    let max_size = if interface == Interface::Pool { 1_000 } else { u64::MAX };
    for destinations in iterate_powers_of_ten(10, max_size.min(100_000 / scale)) {
        add("destinations", &destinations, Flow { destinations, ..baseline });
    }
    for subscribers in iterate_powers_of_ten(1, max_size.min(10_000 / scale)) {
        add("subscribers", &subscribers, Flow { subscribers: Some(subscribers), ..baseline });
    }
    for depth in iterate_powers_of_ten(1, 10_000_000 / scale) {
        add("depth", &depth, Flow { depth: Some(depth), ..baseline });
    }
}

fn add_operations(cases: &mut Vec<BenchmarkCase>, backend: Backend) {
    let is_remote = backend == Backend::Amqp;
    let scale = if is_remote { 100 } else { 1 };
    let administrative = if is_remote { &[][..] } else { &operations::ADMIN_OPERATIONS };
    let on_messages = operations::MESSAGE_OPERATIONS
        .iter()
        .chain(administrative)
        .map(|operation| (operation, 1_000_000 / scale));
    for ((name, operation), max_size) in on_messages
        .chain(operations::HANDLE_OPERATIONS.iter().map(|operation| (operation, 100_000 / scale)))
    {
        for size in iterate_powers_of_ten(max_size / 100, max_size) {
            cases.push(BenchmarkCase::new(
                backend,
                "operation",
                name,
                &size.to_string(),
                CaseKind::Operation(*operation),
            ));
        }
    }
}

impl BenchmarkCase {
    fn new(
        backend: Backend,
        interface: &str,
        dimension: &'static str,
        value: &str,
        kind: CaseKind,
    ) -> Self {
        let series = format!("{backend}/{interface}/{dimension}");
        let name = if value.is_empty() { series.clone() } else { format!("{series}={value}") };
        Self { backend, series, name, dimension, size: value.parse().ok(), kind }
    }

    /// Returns the name of the baseline case that this case is compared with.
    pub fn get_baseline_name(&self) -> String {
        let interface = match self.kind {
            CaseKind::Flow(flow) if self.dimension != "plain" => flow.interface,
            _ => Interface::Blocking,
        };
        format!("{}/{interface}/plain", self.backend)
    }

    /// Whether the size is that of one message, as opposed to a number of messages or handles.
    pub fn has_message_size(&self) -> bool {
        matches!(self.dimension, "body" | "properties")
    }

    pub fn has_handle_count(&self) -> bool {
        operations::HANDLE_OPERATIONS.iter().any(|(name, _)| *name == self.dimension)
    }

    /// Returns the seconds per delivery, message or handle.
    pub fn measure_cost(&self, url: &str) -> f64 {
        match self.kind {
            CaseKind::Operation(operation) => {
                let size = self.size.expect("an operation has a size");
                operation(&self.backend.open(url, 0).factory, size / 10);
                operation(&self.backend.open(url, size).factory, size) / size as f64
            }
            CaseKind::Flow(flow) => measure_for_min_duration(flow, |count| {
                let handle = self.backend.open(url, flow.depth.unwrap_or(0));
                flow.run(&handle.factory, count)[&Metric::Rate].recip()
            }),
        }
    }

    /// Like `measure_cost`, for the same flow with no broker.
    pub fn measure_no_broker_cost(&self, url: &str) -> f64 {
        let CaseKind::Flow(flow) = self.kind else { panic!("only a flow can run with no broker") };
        measure_for_min_duration(flow, |count| {
            no_broker::measure_cost(flow, self.backend, url, count)
        })
    }
}

fn measure_for_min_duration(flow: Flow, measure_count: impl Fn(u64) -> f64) -> f64 {
    let depth = flow.depth.unwrap_or(0);
    // A pool has a thread per destination, and each thread's first waits are not representative.
    let messages_per_destination =
        if flow.interface == Interface::Pool && flow.destinations > 1 { 100 } else { 4 };
    let mut count = depth.max(messages_per_destination * flow.destinations).max(flow.threads);
    loop {
        let cost = measure_count(count);
        let seconds = cost * (count * flow.subscribers.unwrap_or(1)) as f64;
        if seconds >= MIN_DURATION_SECONDS {
            return cost;
        }
        count = (count as f64 * (1.5 * MIN_DURATION_SECONDS / seconds).clamp(2.0, 30.0)) as u64;
    }
}
