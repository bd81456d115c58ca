//! Compares the AMQP server with Artemis, using one third-party client. benches/README.md describes
//! the workloads.

#[path = "../common/mod.rs"]
mod common;
mod process;

use common::BenchResult;
use common::isolation::{capture_output, create_output_directory};
use common::jvm_pool::JvmPool;
use common::measurements::{Measurements, Metric, compute_medians};
use common::options::{self, Options};
use common::results::{ImplementationResult, Ratio, Results, Target, WorkloadResult};
use nookmq::{Broker, Server};
use process::ServerProcess;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

const USAGE: &str = "\
cargo bench --features server --bench server -- [WORKLOAD...] [OPTIONS]

  WORKLOAD         W24a to W24d; all of them by default
  --without-jvm    measure only nookmq
  --rounds N       rounds for each server (5)
  --warm-up N      seconds of warm-up for each Java process and workload (6)
  --json PATH      where to write the results (target/tmp/server.json)

Requires a C compiler and libqpid-proton11-dev, and for Artemis Java 25 and Maven 3.10.";

const SERVE_FLAG: &str = "--serve";
const MESSAGE_COUNT: u64 = 200_000;
const TARGETS: [(Metric, Target); 3] = [
    (Metric::Rate, Target::AtLeast(2.0)),
    (Metric::Cpu, Target::Speedup(3.0)),
    (Metric::Resident, Target::AtMost(0.1)),
];

struct Workload {
    name: &'static str,
    title: &'static str,
    connection_count: u64,
    durability: &'static str,
}

const WORKLOADS: [Workload; 4] = [
    Workload::new("W24a", "Non-durable, 1 connection", 1, "transient"),
    Workload::new("W24b", "Non-durable, 100 connections", 100, "transient"),
    Workload::new("W24c", "Durable, 1 connection", 1, "durable"),
    Workload::new("W24d", "Durable, 100 connections", 100, "durable"),
];

fn main() -> BenchResult {
    if let [_, flag, directory] = &env::args().collect::<Vec<_>>()[..]
        && flag == SERVE_FLAG
    {
        return serve_until_input_closes(directory);
    }
    let mut arguments = options::read_arguments(USAGE);
    let has_jvm = !arguments.contains("--without-jvm");
    let warm_up = Duration::from_secs(arguments.opt_value_from_str("--warm-up")?.unwrap_or(6));
    let options = Options::parse(arguments, 5)?;
    let is_selected = |workload: &&Workload| {
        options.names.is_empty() || options.names.contains(&workload.name.to_lowercase())
    };
    let client = compile_client()?;
    let servers = start_servers(has_jvm)?;
    let mut results = Vec::new();
    for workload in WORKLOADS.iter().filter(is_selected) {
        let result = workload.run_rounds(&client, &servers, warm_up, options.rounds)?;
        result.print();
        results.push(result);
    }
    if results.is_empty() {
        return Err("no workload matches the arguments; try --help".into());
    }
    Results::new(options.rounds, results).write(&options.json)
}

fn serve_until_input_closes(directory: &str) -> BenchResult {
    let broker = Broker::open(directory)?;
    let server = Server::builder(&broker).listen("amqp://127.0.0.1:0").allow_anonymous().start()?;
    println!("{}", server.url().trim_start_matches("amqp://"));
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

fn compile_client() -> BenchResult<PathBuf> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("server/client.c");
    let program = create_output_directory()?.join("proton-client");
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu23", "-O2", "-o"]).arg(&program).arg(source);
    capture_output(compiler.arg("-lqpid-proton"))?;
    Ok(program)
}

/// nookmq is first.
fn start_servers(has_jvm: bool) -> BenchResult<Vec<ServerProcess>> {
    let mut servers =
        vec![ServerProcess::start("nookmq", Command::new(env::current_exe()?).arg(SERVE_FLAG))?];
    if has_jvm {
        let pool = JvmPool::build()?;
        for (name, variant) in
            [("artemis/unbuffered", "unbuffered"), ("artemis/buffered", "buffered")]
        {
            // A small heap, because resident memory is compared.
            let mut command = pool.create_command(&["-Xmx512m"], "nookmq.bench.ArtemisServer");
            servers.push(ServerProcess::start(name, command.arg(variant))?);
        }
    }
    Ok(servers)
}

impl Workload {
    const fn new(
        name: &'static str,
        title: &'static str,
        connection_count: u64,
        durability: &'static str,
    ) -> Self {
        Self { name, title, connection_count, durability }
    }

    fn run_rounds(
        &self,
        client: &Path,
        servers: &[ServerProcess],
        warm_up: Duration,
        round_count: usize,
    ) -> BenchResult<WorkloadResult> {
        for server in &servers[1..] {
            let start = Instant::now();
            while start.elapsed() < warm_up {
                self.measure_round(client, server)?;
            }
        }
        let mut rounds = vec![Vec::new(); servers.len()];
        for round in 0..round_count {
            for index in (0..servers.len()).map(|offset| (round + offset) % servers.len()) {
                rounds[index].push(self.measure_round(client, &servers[index])?);
            }
        }
        let implementations =
            servers.iter().zip(rounds).map(|(server, rounds)| ImplementationResult {
                name: server.name.into(),
                medians: compute_medians(&rounds),
                rounds,
            });
        let mut result = WorkloadResult {
            name: self.name.into(),
            title: self.title.into(),
            implementations: implementations.collect(),
            ratios: Vec::new(),
        };
        let compute_ratio = |(metric, target)| {
            Some(Ratio {
                metric,
                reference: "artemis".into(),
                nookmq_value: result.get_best_median("nookmq", metric)?,
                reference_value: result.get_best_median("artemis", metric)?,
                target,
            })
        };
        result.ratios = TARGETS.into_iter().filter_map(compute_ratio).collect();
        Ok(result)
    }

    fn measure_round(&self, client: &Path, server: &ServerProcess) -> BenchResult<Measurements> {
        let counts = [self.connection_count, MESSAGE_COUNT / self.connection_count];
        let mut command = Command::new(client);
        command.args([&server.address, self.name]).args(counts.map(|count| count.to_string()));
        let before = server.read_usage()?;
        let output = capture_output(command.arg(self.durability))?;
        let after = server.read_usage()?;
        let (seconds, client_cpu_seconds) =
            output.trim().split_once(' ').ok_or("the client printed no result")?;
        let message_count = MESSAGE_COUNT as f64;
        Ok(Measurements::from([
            (Metric::Rate, message_count / seconds.parse::<f64>()?),
            (Metric::Cpu, (after.cpu_seconds - before.cpu_seconds) / message_count),
            (Metric::ClientCpu, client_cpu_seconds.parse::<f64>()? / message_count),
            (Metric::Resident, after.resident_bytes),
        ]))
    }
}
